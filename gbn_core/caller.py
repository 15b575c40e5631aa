"""How a model is called on images of one shape: what was stated, and the rest found out."""

import dataclasses
import functools
from typing import Any

import numpy as np

from gbn_core.convention import Convention, how_to_state
from gbn_core.endings import Ending
from gbn_core.errors import InputError, brief
from gbn_core.layout import Layout, possible_layouts
from gbn_core.reading import Reading, guess_returns, sums_to_one
from gbn_core.source import Source, in_pieces

BATCH_SIZE = 128


class Caller:
    """Calls `source` on channels-last float32 images in [0, 1], never more than `batch_size`.

    Attributes:
        output: The name of the output that is read.
        guessed: The arguments of the convention that were found out.
    """

    def __init__(
        self,
        source: Source,
        convention: Convention,
        image_shape: tuple[int, ...],
        batch_size: int = BATCH_SIZE,
    ) -> None:
        convention.require_channels(image_shape[-1] if len(image_shape) == 3 else 1)
        self.source, self.convention = source, convention
        self.image_shape, self.batch_size = image_shape, batch_size
        noise = np.random.default_rng(0).random((6, *image_shape), "float32")
        self.probes = np.concatenate([noise, noise.round(), 0 * noise[:1], 0 * noise[:1] + 1])
        self.guessed: list[str] = []
        self.layout, outputs = self._find_layout()
        self.output = self._find_output(outputs)
        self.reading = self._find_reading(outputs[self.output].shape[1:])

    def inputs(self, images: Any, ops: Any = np) -> Any:
        """What the model is given. `ops` may be `keras.ops`."""
        return self.layout.arranged(self.convention.standardized(images), ops)

    def outputs(self, images: np.ndarray) -> np.ndarray:
        """The model's own, as float32 `(batch, width)`."""
        outputs = self._unchecked_outputs(images)
        self.reading.require_possible(self.source.name, outputs)
        return outputs

    def predict_logits(self, images: np.ndarray) -> np.ndarray:
        return self.reading.logits(self.outputs(images))

    @functools.cached_property
    def ending(self) -> Ending:
        return self.source.ending(self.first_inputs(self.layout), self.output)

    @property
    def _first_count(self) -> int:
        return self.source.fixed_batch or min(2, self.batch_size)

    def first_inputs(self, layout: Layout) -> np.ndarray:
        """A small batch. One of a single image could lose its axis to a `squeeze()`."""
        images = np.resize(self.probes, (self._first_count, *self.image_shape))
        return np.ascontiguousarray(layout.arranged(self.convention.standardized(images), np))

    def summary(self) -> dict[str, Any]:
        """The whole convention as JSON holds it, and which parts of it were guessed."""
        found = {
            "channels_first": self.layout.is_channels_first,
            # Keras numbers its layers anew in each process, and one output needs no name.
            "output": self.output if "output" in self.guessed else self.convention.output,
            "returns": self.reading.returns,
        }
        defaults = dataclasses.asdict(Convention())
        return defaults | self.convention.stated | found | {"guessed": list(self.guessed)}

    def _unchecked_outputs(self, images: np.ndarray) -> np.ndarray:
        def run(batch: np.ndarray) -> np.ndarray:
            outputs = self.source.run(np.ascontiguousarray(self.inputs(batch)))[self.output]
            return outputs.astype("float32").reshape(len(batch), -1)

        fixed = self.source.fixed_batch
        return in_pieces(run, fixed or self.batch_size, images, is_exact=bool(fixed))

    def _find_layout(self) -> tuple[Layout, dict[str, np.ndarray]]:
        source, stated = self.source, self.convention.channels_first
        running, errors = [], []
        layouts = possible_layouts(source, stated, self.image_shape)
        for layout in layouts:
            try:
                running.append((layout, source.run(self.first_inputs(layout))))
            except (InputError, MemoryError):
                raise
            except Exception as error:  # Each framework has its own ways to refuse an input.
                errors.append(error)
            if running and source.usually_channels_first is not None:
                break
        if not running:
            raise InputError(
                f"{source.name} does not run on a batch of shape "
                f"{self.first_inputs(layouts[0]).shape}: {brief(errors[0])}. Check the images' "
                f"size and channels, and {how_to_state('channels_first')}."
            ) from errors[0]
        channels = self.image_shape[2] if len(self.image_shape) == 3 else 1
        if len(running) > 1:
            raise InputError(
                f"{source.name} takes inputs of shape {source.input_shape}, which may have their "
                f"channels first or last. Say which with {how_to_state('channels_first')}, or "
                "--no-channels-first."
            )
        layout = running[0][0]
        if stated is None and (layout.is_channels_first or (layout.rank == 1 and channels > 1)):
            self.guessed.append("channels_first")
        return running[0]

    def _find_output(self, outputs: dict[str, np.ndarray]) -> str:
        name, stated, names = self.source.name, self.convention.output, list(outputs)
        listing = ", ".join(f"{key} {outputs[key].shape[1:]}" for key in names) or "no array"
        count = self._first_count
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
            self.guessed += ["output"] * (len(names) > 1)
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
        return chosen[0]

    def _find_reading(self, shape: tuple[int, ...]) -> Reading:
        outputs = self._unchecked_outputs(self.probes)

        def far() -> np.ndarray:
            signed = np.concatenate([self.probes - 0.5, 0.5 - self.probes])
            try:
                with np.errstate(all="ignore"):
                    return self._unchecked_outputs(np.concatenate([10 * signed, 1000 * signed]))
            except Exception:  # A model may refuse what is no image.
                return outputs

        returns = self.convention.returns or self.source.known_returns
        if returns is None:
            returns = guess_returns(self.source.name, outputs, far, lambda: self.ending)
            self.guessed.append("returns")
        is_whole = returns == "probabilities" and sums_to_one(outputs) and self.ending != "sigmoid"
        reading = Reading(returns, shape, is_whole)
        reading.require_possible(self.source.name, outputs)
        return reading


def describe_guesses(summary: dict[str, Any]) -> str:
    """A line for `Caller.summary`; empty if all was stated."""
    guesses = ", ".join(f"{name}={summary[name]!r}" for name in summary.get("guessed", ()))
    return guesses and f"Guessed about the model: {guesses}. gbn.wrap or a flag overrides that."
