"""An ONNX file as a source: ONNX Runtime verifies, and a translation gives the gradients."""

import functools

import numpy as np

from gbn_core.errors import brief
from gbn_core.metadata import names_a_gate
from gbn_core.onnx_file import OnnxFile
from gbn_keras.backend import Tensor
from gbn_keras.calling.source import Answer, Query, TensorSource, digest_of
from gbn_keras.onnx_interpreter import Program, Untranslatable


class OnnxSource(OnnxFile, TensorSource):
    is_thread_safe = is_translation = True
    can_change = False

    @property
    def shows_gates(self) -> bool:  # type: ignore[override]
        """The translation tells, since a tool may have rewritten the graph after it was marked."""
        return any(program.gates for program in self._programs.values())

    @property
    def hides_gates(self) -> bool:  # type: ignore[override]
        return self._has_gates and not self.shows_gates

    @functools.cached_property
    def _has_gates(self) -> bool:
        if self.metadata.is_stored:
            return bool(self.metadata.gating)
        return any(names_a_gate(node.name) for node in self.nodes())

    @functools.cached_property
    def _programs(self) -> dict[tuple[object, ...], Program]:
        return {}

    def _program(self, shape: tuple[int, ...], output: str) -> Program:
        if (shape, output) not in self._programs:
            sample = np.random.default_rng(0).random((self.fixed_batch or 1, *shape))
            sample = (255 * sample if self.takes_bytes else sample).astype(self.input_dtype)
            program = Program(self.path, {self.input_name: sample}, output, self.marked_gates)
            self._programs[shape, output] = program
            self.is_approximate |= program.rounds
        return self._programs[shape, output]

    def call(self, inputs: Tensor, query: Query) -> Answer:
        return Answer(
            *self._program(tuple(inputs.shape[1:]), query.output)(inputs, query.wants_scores)
        )

    def digest(self) -> str:
        return digest_of(np.fromfile(path, "uint8") for path in self.files())

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        try:
            self._program(inputs.shape[1:], query.output)
        except Untranslatable as error:
            return str(error)
        except MemoryError:
            raise
        except Exception as error:  # The file runs, so this is no reason to refuse it.
            return f"it could not be copied ({brief(error)})"
        return super().gradient_obstacle(inputs, query)
