"""Finds out which of the usual ways to prepare an image a model was trained with."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from gbn_core.errors import InputError
from gbn_core.predictor import Predictor
from gbn_core.preprocessing import USUAL_PREPROCESSING, Preprocessing
from training.data import Split
from training.data.labelling import IMAGENET_OUTPUTS

_GREY = {"MNIST's": Preprocessing(1, (0.1307,), (0.3081,))}
_FIRST_IMAGES, _ENOUGH_IMAGES = 16, 64
# In standard errors of the paired difference in loss.
_PERHAPS, _CLEARLY, _HOPELESSLY = 1.0, 2.5, 3.5
_SHARPNESSES = np.geomspace(0.05, 16, 40)
# No image costs more than one whose class gets this share of a guess's probability.
_LEAST_SHARE = 0.01


@dataclass(eq=False)
class Trial:
    """A way to call the model on a sample, with its logits for as many images as it has seen."""

    predictor: Predictor
    sample: Split

    def __post_init__(self) -> None:
        self._logits = np.empty((0, self.predictor.num_classes), np.float32)

    def extend(self, count: int) -> None:
        step, parts = self.predictor.batch_size, [self._logits]
        for start in range(len(self._logits), count, step):
            images = self.sample.images(slice(start, min(start + step, count)))
            try:
                with np.errstate(all="ignore"):
                    parts.append(self.predictor.predict_logits(images))
            except InputError:  # Pixels of a wrong scale can drive an output out of its range.
                parts.append(np.full((len(images), self.predictor.num_classes), np.nan))
        self._logits = np.concatenate(parts)

    @property
    def labels(self) -> np.ndarray:
        return self.sample.labels[: len(self._logits)]

    @property
    def predicted(self) -> np.ndarray:
        return np.where(np.isfinite(self._logits.max(1)), self._logits.argmax(1), -1)

    @property
    def right(self) -> int:
        return int((self.predicted == self.labels).sum())

    @property
    def accuracy(self) -> float:
        return self.right / len(self.labels)

    @property
    def is_informed(self) -> bool:
        """Whether it does clearly better than to name the commonest class for everything."""
        is_right = self.labels == self.predicted
        is_common = self.labels == np.bincount(self.labels).argmax()
        won, lost = (is_right & ~is_common).sum(), (is_common & ~is_right).sum()
        return bool(won - lost > 1.5 * np.sqrt(won + lost))

    def losses(self, count: int) -> np.ndarray:
        """Cross-entropy, which tells the candidates apart on far fewer images than accuracy does.

        It is taken at the best temperature, or larger pixels would win by mere confidence.
        """
        logits, labels = self._logits[:count].astype(float), self.labels[:count]
        logits = np.where(np.isfinite(logits).all(1, keepdims=True), logits, 0)
        logits -= logits.mean(1, keepdims=True)
        logits /= logits.std() or 1
        chances = [
            special.softmax(sharpness * logits, 1)[np.arange(count), labels]
            for sharpness in _SHARPNESSES
        ]
        return min(-np.log(np.maximum(chances, _LEAST_SHARE / logits.shape[1])), key=np.mean)


def usual_trials(predictor: Predictor, sample: Split, bgr: bool | None) -> dict[str, Trial]:
    """By name. The first is the predictor's own. A `bgr` that was stated holds for all."""
    channels, found = sample.image_shape[2], {}
    rgb = False if predictor.preprocessing.bgr else None  # It must override what the file implies.
    for name, usual in _candidates(channels, bgr).items():
        if not predictor.source.takes_bytes or (usual.scale, usual.mean) == (255, None):
            found[name] = predictor.preprocessed(
                scale=usual.scale, mean=usual.mean, std=usual.std, bgr=usual.bgr or rgb
            )
    pixels = np.linspace(0, 1, 2 * channels, dtype=np.float32).reshape(2, channels)
    own = predictor.preprocessing.standardized(pixels)
    same = (n for n in found if np.allclose(found[n].preprocessing.standardized(pixels), own))
    first = {next(same, "the stated preprocessing"): predictor}
    return {name: Trial(each, sample) for name, each in (first | found | first).items()}


def likeliest_for(predictor: Predictor) -> str | None:
    """Few ImageNet models take [0, 1], yet it costs them too little for a small sample to show."""
    *sides, channels = predictor.image_shape
    if predictor.num_classes not in IMAGENET_OUTPUTS or min(sides) < 128 or channels != 3:
        return None
    return _in_words("ImageNet's" if predictor.layout.is_channels_first else "[-1, 1]")


def _in_words(name: str) -> str:
    return f"pixels in {name}" if name.startswith("[") else f"{name} standardisation"


def _candidates(channels: int, bgr: bool | None) -> dict[str, Preprocessing]:
    """Each that suits the channels, in both orders of colour."""
    found = {}
    for is_bgr in (False, True) if channels == 3 and bgr is None else (bool(bgr),):
        for name, usual in (USUAL_PREPROCESSING | (_GREY if channels == 1 else {})).items():
            step = 1 if is_bgr == bool(usual.bgr) else -1
            mean, std = (values and values[::step] for values in (usual.mean, usual.std))
            if len(mean or (0,)) in (1, channels):
                words = _in_words(name) + (", in BGR order" if is_bgr else "")
                found[words] = replace(usual, mean=mean, std=std, bgr=is_bgr or None)
    return found


class Search:
    """Runs trials on ever more images, and drops those that fall far behind, but for the first.

    Attributes:
        finishers: Those that saw their whole sample.
        best: The one with the least loss.
        winner: That one if it is clearly better than the first, and otherwise the first.
        rival: One that the images cannot rule out, if there is any.
    """

    def __init__(self, trials: dict[str, Trial], likeliest: str | None = None) -> None:
        """With a `likeliest`, the first has no claim: the best wins, unless that one is close."""
        self.trials, running = trials, list(trials)
        self.first = self.best = running[0]
        count, total = _FIRST_IMAGES // 2, len(trials[self.first].sample)
        while True:
            count = min(2 * count, total)
            for name in running:
                trials[name].extend(count)
            losses = {name: trials[name].losses(count) for name in running}
            self.best = min(running, key=lambda name: round(losses[name].mean(), 6))
            leads = {name: _lead(losses[self.best], losses[name]) for name in running}
            running = [name for name in running if name == self.first or leads[name] < _HOPELESSLY]
            is_faultless = trials[self.first].right == count >= _ENOUGH_IMAGES
            is_alone = {*running} == {self.first, self.best} and leads[self.first] >= _HOPELESSLY
            is_settled = is_alone and trials[self.best].right > trials[self.first].right + 4
            if count == total or len(running) == 1 or is_faultless or is_settled:
                break
        self.finishers = {name: trials[name] for name in losses}
        best, first = trials[self.best], trials[self.first]
        is_better = best.right > first.right and best.is_informed
        self.winner = self.best if is_better and leads[self.first] >= _CLEARLY else self.first
        if likeliest and best.is_informed and first.right < count:
            is_close = leads.get(likeliest, np.inf) < _PERHAPS
            takes_it = is_close and losses[likeliest].mean() < losses[self.first].mean()
            self.winner = likeliest if takes_it else self.best
        if self.winner == self.first:
            rivals = [self.best] if is_better and leads[self.first] >= _PERHAPS else []
        else:
            rivals = [n for n in losses if _lead(losses[self.winner], losses[n]) < _PERHAPS]
        self.rival = next((name for name in rivals if name != self.winner), None)

    def scores(self, name: str, other: str) -> str:
        trial = self.trials[name]
        return (
            f"With that it gets {trial.right} of {len(trial.labels)} clean images right, and "
            f"{self.trials[other].right} with {other}."
        )


def _lead(losses: np.ndarray, others: np.ndarray) -> float:
    gaps = others - losses
    return float(gaps.mean() * np.sqrt(len(gaps) - 1) / max(gaps.std(), 1e-4))
