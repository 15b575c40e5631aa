"""Sees to it that inference ends as good as training was, and warns where it does not."""

import copy
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from scipy import stats

from gbn_keras.fitting import statistics
from gbn_keras.fitting.statistics import Inference

# Clean validation accuracy this far below training accuracy is not ordinary overfitting.
SUSPICIOUS_GAP = 0.2


def replayable(data: Any) -> tuple[Iterable[Any], Any]:
    """Batches of a data set to read after training, and the data set, still whole."""
    if isinstance(data, keras.utils.PyDataset):
        return _batches_of(data), data
    if hasattr(data, "as_numpy_iterator"):
        return _when_asked(data.as_numpy_iterator), data
    if inspect.isgenerator(data):
        head: list[Any] = []
        return head, _noting_the_first(data, head)
    return (), data


def _noting_the_first(batches: Iterator[Any], head: list[Any]) -> Iterator[Any]:
    for batch in statistics.leading_batches(batches, statistics.PROBED_IMAGES):
        head.append(copy.deepcopy(batch))  # A generator may fill the same arrays again.
        yield batch
    # `yield from` would close the user's generator with this one.
    for batch in batches:
        yield batch


def _batches_of(data: keras.utils.PyDataset) -> Iterator[Any]:
    yield from (data[index] for index in itertools.islice(itertools.count(), data.num_batches))


def _when_asked(make_iterator: Any) -> Iterator[Any]:
    yield from make_iterator()


def catch_up(
    classifier: keras.Model,
    logs: dict[str, float],
    last_statistics: bytes,
    renew: Callable[[], Inference | None],
    validate: Callable[[], dict[str, float]],
    say: Callable[[str], None] | None,
) -> tuple[dict[str, float], str | None]:
    """Renews the moving statistics after training, if they lag.

    Args:
        logs: Of the last epoch.
        last_statistics: Packed at its end. The classifier may have gone back to earlier ones since.
        renew: Calls `statistics.renew_if_lagging`.
        validate: Gives the validation figures again.

    Returns:
        The figures that replace the last epoch's, and a warning if inference is still far worse.
    """
    # A method that logs no accuracy feeds the classifier no examples.
    if not _training_accuracy(logs):
        return {}, None
    is_last_epoch = last_statistics == statistics.packed_statistics(classifier)
    inference, figures = renew() if classifier.non_trainable_weights else None, {}
    if inference and inference.is_renewed:
        if say:
            say(inference.describe())
        figures = validate()
    return figures if is_last_epoch else {}, gap_warning(logs | figures, inference)


class LagCallback(keras.callbacks.Callback):
    """`AdversarialModel.fit` runs this last, as another callback may bring back earlier weights.

    Args:
        batches: Of training images and labels.
        validation_data: As `fit` uses it.
        validation_steps: Likewise.
    """

    def __init__(
        self, batches: Iterable[Any], validation_data: Any, validation_steps: int | None
    ) -> None:
        super().__init__()
        self.batches = batches
        self.validation_data, self.validation_steps = validation_data, validation_steps

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.last_statistics = statistics.packed_statistics(self.model.classifier)

    def on_train_end(self, logs: Any = None) -> None:
        if not logs:
            return
        model = self.model
        figures, warning = catch_up(
            model.classifier,
            logs,
            self.last_statistics,
            lambda: statistics.renew_if_lagging(model, self.batches),
            lambda: self._validated([name for name in logs if name.startswith("val_")]),
            print if self.params["verbose"] else None,
        )
        for name, value in figures.items():
            model.history.history[name][-1] = value
        if warning:
            warnings.warn(warning, stacklevel=2)

    def _validated(self, names: list[str]) -> dict[str, float]:
        """NaN for a figure that cannot be had again, as from a generator that is used up."""
        data, steps, found = self.validation_data, self.validation_steps, {}
        if inspect.isgenerator(data):
            head = list(itertools.islice(data, 1))
            data = (each for each in itertools.chain(head, data)) if head else None
        if names and data is not None:
            found = self.model.evaluate(data, steps=steps, verbose=0, return_dict=True)
        return {name: found.get(name.removeprefix("val_"), math.nan) for name in names}


def _training_accuracy(logs: dict[str, float]) -> float:
    names = ("clean", "l1", "l2", "linf", "adversarial")
    return max(logs.get(f"{name}_accuracy", 0.0) for name in names)


def gap_warning(logs: dict[str, float], inference: Inference | None) -> str | None:
    """Goes by validation, or else by `inference` on training images."""
    training, clean = _training_accuracy(logs), logs.get("val_clean_accuracy", math.nan)
    if math.isnan(clean) and inference:
        # A small sample must not raise the warning by chance.
        highest = stats.binomtest(inference.right, inference.images).proportion_ci(0.99).high
        clean = inference.right / inference.images if highest < training else clean
    if not clean <= training - SUSPICIOUS_GAP:
        return None
    return (
        f"Inference is far worse than training: {clean:.0%} on clean images against "
        f"{training:.0%}. The model may overfit, or its gates may lag behind the weights. Train "
        "on more images, or for more steps."
    )
