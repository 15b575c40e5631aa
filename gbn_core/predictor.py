"""How a model is called on images of one shape: what was stated, and the rest found out."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

from gbn_core.errors import InputError, brief
from gbn_core.last_operation import LastOperation
from gbn_core.layout import Layout, possible_layouts
from gbn_core.output_type import OutputType, guess_returns, sums_to_one
from gbn_core.pixels import check_pixels
from gbn_core.preprocessing import Preprocessing, how_to_state
from gbn_core.source import Source, in_batches

BATCH_SIZE = 128
_CHANNELS_LAST, _LOGITS = Layout(False, 3), OutputType("logits", ())


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """Calls `source` on float32 images in [0, 1], channels-last or flattened. `of` builds one.

    Attributes:
        batch_size: The most images that the model is given at once.
        probes: Flattened synthetic images, from which the rest was found out.
        output: The name of the output that is read.
        guessed: The arguments of the preprocessing that were found out.
    """

    source: Source
    preprocessing: Preprocessing
    image_shape: tuple[int, ...]
    batch_size: int
    probes: np.ndarray = dataclasses.field(repr=False)
    layout: Layout = _CHANNELS_LAST
    output: str = "0"
    output_type: OutputType = _LOGITS
    guessed: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        source: Source,
        preprocessing: Preprocessing,
        image_shape: tuple[int, ...],
        batch_size: int = BATCH_SIZE,
    ) -> Self:
        check_pixels(f"{source.name}'s input", *(*image_shape, 1)[:2])
        guessed: tuple[str, ...] = ()
        values = preprocessing.scale, preprocessing.mean, preprocessing.std
        # To say that such a model takes bytes is to leave their meaning to its calibration.
        is_calibrated = source.quantizes_input and source.preprocessing.has_values
        if is_calibrated and values in ((None, None, None), (255, None, None)):
            guessed = tuple(source.preprocessing.stated)
            preprocessing = dataclasses.replace(preprocessing, scale=None)
        preprocessing = preprocessing.over(source.preprocessing)
        preprocessing.require_channels(image_shape[-1] if len(image_shape) == 3 else 1)
        if source.takes_bytes:
            _require_bytes(source.name, preprocessing)
        noise = np.random.default_rng(0).random((6, math.prod(image_shape)), "float32")
        probes = np.concatenate([noise, noise.round(), 0 * noise[:1], 0 * noise[:1] + 1])
        found = cls(source, preprocessing, image_shape, batch_size, probes, guessed=guessed)
        found, outputs = found._with_layout()
        found = found._with_output(outputs)
        return found._with_output_type(outputs[found.output].shape[1:])

    def preprocessed(self, **changes: Any) -> Self:
        """With another `scale`, `mean`, `std` or `bgr`. Nothing is found out anew."""
        changed = dataclasses.replace(self.preprocessing, **changes)
        return dataclasses.replace(self, preprocessing=changed)

    @property
    def num_classes(self) -> int:
        return self.output_type.num_classes

    def inputs(self, images: Any, ops: Any = np) -> Any:
        """What the model is given. `ops` may be `keras.ops`."""
        if len(images.shape) == 2:
            images = ops.reshape(images, (-1, *self.image_shape))
        values = self.layout.arranged(self.preprocessing.standardized(images), ops)
        if not self.source.takes_bytes:
            return values
        levels = ops.round(ops.clip(values, 0, 255))
        if ops is np:
            return levels
        return ops.stop_gradient(levels) + (values - ops.stop_gradient(values))

    def first_inputs(self) -> np.ndarray:
        """A small batch. One of a single image could lose its axis to a `squeeze()`."""
        count = self.source.fixed_batch or min(2, self.batch_size)
        images = np.resize(self.probes, (count, *self.image_shape))
        return np.ascontiguousarray(self.inputs(images))

    def outputs(self, images: np.ndarray) -> np.ndarray:
        """The model's own, as float32 `(batch, width)`."""
        outputs = self._unchecked_outputs(images)
        self.output_type.require_possible(self.source.name, outputs)
        return outputs

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        return self.output_type.logits(self.outputs(images))

    def summary(self) -> dict[str, Any]:
        """The whole preprocessing as JSON holds it, and which parts of it were guessed."""
        found = {
            "channels_first": self.layout.is_channels_first,
            # Keras numbers its layers anew in each process, and one output needs no name.
            "output": self.output if "output" in self.guessed else self.preprocessing.output,
            "returns": self.output_type.returns,
        }
        whole = {"scale": 1.0, "mean": None, "std": None} | self.preprocessing.stated | found
        if not self.preprocessing.bgr:
            whole.pop("bgr", None)
        return whole | {"guessed": list(self.guessed)}

    def _unchecked_outputs(self, images: np.ndarray) -> np.ndarray:
        def run(batch: np.ndarray) -> np.ndarray:
            outputs = self.source.run(np.ascontiguousarray(self.inputs(batch)))[self.output]
            return outputs.astype("float32").reshape(len(batch), -1)

        fixed = self.source.fixed_batch
        return in_batches(run, fixed or self.batch_size, images, is_exact=bool(fixed))

    def _with(self, name: str, value: Any, guess: str | None) -> Self:
        guessed = (*self.guessed, guess) if guess else self.guessed
        return dataclasses.replace(self, guessed=guessed, **{name: value})

    def _with_layout(self) -> tuple[Self, dict[str, np.ndarray]]:
        """Also returns every output for `first_inputs`."""
        source, stated = self.source, self.preprocessing.channels_first
        running, errors = [], []
        layouts = possible_layouts(source, stated, self.image_shape)
        inputs = [dataclasses.replace(self, layout=each).first_inputs() for each in layouts]
        for layout, batch in zip(layouts, inputs, strict=True):
            try:
                running.append((layout, source.run(batch)))
            except (InputError, MemoryError):
                raise
            except Exception as error:  # Each framework has its own ways to refuse an input.
                errors.append(error)
            if running and source.usually_channels_first is not None:
                break
        if not running:
            raise InputError(
                f"{source.name} does not run on a batch of shape "
                f"{inputs[0].shape}: {brief(errors[0])}. Check the images' "
                f"size and channels, and {how_to_state('channels_first')}."
            ) from errors[0]
        channels = self.image_shape[2] if len(self.image_shape) == 3 else 1
        if len(running) > 1:
            raise InputError(
                f"{source.name} takes inputs of shape {source.input_shape}, which may have their "
                f"channels first or last. Say which with {how_to_state('channels_first')}, or "
                "--no-channels-first."
            )
        [(layout, outputs)] = running
        has_order = layout.is_channels_first or (layout.rank == 1 and channels > 1)
        guess = "channels_first" if stated is None and has_order else None
        return self._with("layout", layout, guess), outputs

    def _with_output(self, outputs: dict[str, np.ndarray]) -> Self:
        name, stated, names = self.source.name, self.preprocessing.output, list(outputs)
        listing = ", ".join(f"{key} {outputs[key].shape[1:]}" for key in names) or "no array"
        count = len(self.first_inputs())
        scores = [
            key
            for key, each in outputs.items()
            if each.shape[:1] == (count,) and sum(size > 1 for size in each.shape[1:]) <= 1
            if each.dtype.kind not in "OUS"
        ]
        if stated is None:
            floats = [key for key in scores if outputs[key].dtype.kind not in "iub"] or scores
            chosen = ["logits"] if "logits" in floats else floats
            if len(chosen) > 1:
                raise InputError(
                    f"{name} has several outputs: {listing}. Choose one with "
                    f"{how_to_state('output')}."
                )
        else:
            indices = {str(index): names[index] for index in range(-len(names), len(names))}
            by_name = {key: key for key in names} if isinstance(stated, str) else {}
            if (found := (indices | by_name).get(str(stated))) is None:
                raise InputError(
                    f"{name} has no output {stated!r}; it has {listing}. Give "
                    f"{how_to_state('output')} one of these names, or its index from 0."
                )
            chosen = [found] if found in scores else []
        if not chosen:
            raise InputError(
                f"{name} must return a score for each class, of shape (batch, classes); for one "
                f"image it returns {listing}."
            )
        is_guess = stated is None and len(names) > 1
        return self._with("output", chosen[0], "output" if is_guess else None)

    def _with_output_type(self, shape: tuple[int, ...]) -> Self:
        stated = self.preprocessing.returns or self.source.known_returns
        if stated == "logits":
            return self._with("output_type", OutputType(stated, shape), None)
        name, outputs = self.source.name, self._unchecked_outputs(self.probes)

        @functools.cache
        def last_operation() -> LastOperation:
            return self.source.last_operation(self.first_inputs(), self.output)

        def far() -> np.ndarray:
            signed = np.concatenate([self.probes - 0.5, 0.5 - self.probes])
            try:
                with np.errstate(all="ignore"):
                    return self._unchecked_outputs(np.concatenate([10 * signed, 1000 * signed]))
            except Exception:  # A model may refuse what is no image.
                return outputs

        found = OutputType(stated or guess_returns(name, outputs, far, last_operation), shape)
        if found.returns == "probabilities":
            # A quantised softmax rounds its many small values, mostly to 0.
            is_one_softmax = last_operation() == "softmax" and (outputs.sum(1) < 1.5).all()
            is_whole = sums_to_one(outputs) or bool(is_one_softmax and found.width > 1)
            found = dataclasses.replace(
                found,
                sums_to_one=is_whole and last_operation() != "sigmoid",
                is_activation=last_operation() in ("softmax", "sigmoid"),
            )
        found.require_possible(name, outputs)
        return self._with("output_type", found, None if stated else "returns")


def _require_bytes(name: str, preprocessing: Preprocessing) -> None:
    values = preprocessing.standardized(np.array([[0], [1]], "float32"))
    if values.min() < -0.5 or values.max() > 255.5:
        raise InputError(
            f"{name} takes uint8 inputs, and its stated preprocessing gives values from "
            f"{values.min():.3g} to {values.max():.3g}. Leave out the scale, mean and deviation, "
            "since such a model standardises its pixels itself."
        )


def describe_guesses(summary: dict[str, Any]) -> str:
    """A line for `Predictor.summary`; empty if all was stated."""
    guesses = ", ".join(f"{name}={summary.get(name)!r}" for name in summary.get("guessed", ()))
    return guesses and f"Guessed about the model: {guesses}. gbn.wrap or a flag overrides that."
