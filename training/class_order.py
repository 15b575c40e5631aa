"""Whether a model's answers fit the data's classes far better under other labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from training.data.split import Labelling, Split

# A change must put right at least so many images, beyond those that it was free to choose.
_FEWEST_GAINED = 4
# Of the images that it moves, it must get this many times what they had, and this share.
_LEAST_FACTOR, _LEAST_SHARE = 3, 0.25
# For labels that rest on names, it must also gain this share of all images.
_LEAST_OVERALL_GAIN = 0.25
_MOVES_SHOWN = 6
_SORTINGS: dict[str, Callable[[str], str]] = {"as text": str, "regardless of case": str.casefold}
_SAMPLED, _FEWEST_A_CLASS = 64, 4


@dataclass(frozen=True)
class OtherOrder:
    """`fit` and `accuracy` are the shares of the images that are right with and without it."""

    description: str
    fit: float
    accuracy: float
    classes: int

    @property
    def is_good(self) -> bool:
        """Even an untrained model gives some classes an answer of their own."""
        return self.fit >= min((1 + 1 / self.classes) / 2, 8 / self.classes)

    @property
    def is_sweeping(self) -> bool:
        return self.fit - self.accuracy >= _LEAST_OVERALL_GAIN


def sample_for_order(test: Split, has_every_class: bool) -> Split:
    """Several images of each class that it has, since one image says nothing of its class."""
    random = np.random.default_rng(0)
    rows = random.permutation(len(test))
    classes = random.permutation(np.unique(test.labels))
    each = max(_FEWEST_A_CLASS, _SAMPLED // len(classes))
    taken = np.concatenate([rows[test.labels[rows] == label][:each] for label in classes])
    return test.take(taken if has_every_class else taken[:_SAMPLED])


def better_order(
    labelling: Labelling, labels: np.ndarray, predicted: np.ndarray
) -> OtherOrder | None:
    """The best of an offset, another way to sort the names, and any other assignment."""
    names = {label: name for name, label in labelling.labels.items()}
    count, is_right = len(labelling.names), predicted == labels
    offsets, counts = np.unique(predicted - labels, return_counts=True)
    offset = int(offsets[np.where(offsets == 0, 0, counts).argmax()])
    orders = {f"an offset of {offset:+d} from each label": np.arange(count) + offset}
    if len(names) == count:
        for way, key in _SORTINGS.items():
            ranked = sorted(range(count), key=lambda label: key(names[label]))
            orders[f"the order of their names sorted {way}"] = np.argsort(ranked)
    free = "another order"
    orders[free] = _best_assignment(labels, predicted, count)

    found = []
    for description, order in orders.items():
        fits, is_moved = predicted == order[labels], order[labels] != labels
        gaining = np.unique(labels[fits & is_moved])
        # An assignment can always fit one image of each class.
        new = fits[is_moved].sum() - (len(gaining) if description == free else 0)
        old = is_right[is_moved].sum()
        is_far_better = new >= max(_LEAST_FACTOR * old, old + _FEWEST_GAINED)
        if len(gaining) > 1 and is_far_better and fits[is_moved].mean() >= _LEAST_SHARE:
            moves = [f"{names[at]!r} is output {order[at]}" for at in gaining[:_MOVES_SHOWN]]
            more = " and so on" if len(gaining) > _MOVES_SHOWN else ""
            said = f"{description}, in which {', '.join(moves)}{more}"
            found.append(OtherOrder(said, float(fits.mean()), float(is_right.mean()), len(names)))
    return max(found, key=lambda other: other.fit, default=None)


def _best_assignment(labels: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    """Each label's output. A class moves only if most of its images say so, and not just one."""
    labels, predicted = labels[predicted >= 0], predicted[predicted >= 0]
    classes, rows = np.unique(labels, return_inverse=True)
    outputs = np.union1d(classes, predicted)
    confusion = np.zeros((len(classes), len(outputs)))
    np.add.at(confusion, (rows, np.searchsorted(outputs, predicted)), 1)
    rows, columns = optimize.linear_sum_assignment(confusion, maximize=True)
    new, old = confusion[rows, columns], confusion[rows, np.searchsorted(outputs, classes)]
    moves = (2 * new > confusion.sum(1)) & (new >= np.maximum(_LEAST_FACTOR * old, 2))
    order = np.arange(count)
    order[classes[moves]] = outputs[columns[moves]]
    return order
