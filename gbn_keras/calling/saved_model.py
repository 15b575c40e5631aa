"""A TensorFlow SavedModel as a source."""

import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gbn_core.errors import InputError
from gbn_core.last_operation import LastOperation
from gbn_core.locating import untrusted
from gbn_core.metadata import SAVED_MODEL_FILE, Metadata, names_a_gate
from gbn_keras.backend import private
from gbn_keras.calling import gate_marks, graphs
from gbn_keras.calling.saved_model_safety import unsafe_operation
from gbn_keras.calling.source import Answer, Query, TensorSource, digest_of


class SavedModelSource(TensorSource):
    is_thread_safe, can_change = True, False

    def __init__(self, path: Path, trust: bool = False) -> None:
        if not trust and (operation := unsafe_operation(path)):
            raise untrusted(path, f"holds {operation}, which can touch files or run code")
        self.name, self.metadata = str(path), Metadata()
        if (path / SAVED_MODEL_FILE).exists():
            self.metadata = Metadata.from_json((path / SAVED_MODEL_FILE).read_bytes(), path)
        # It owns the variables, and so has to stay alive.
        self._program = tf.saved_model.load(str(path))
        signatures = dict(self._program.signatures)
        if "serving_default" not in signatures and len(signatures) != 1:
            raise InputError(
                f"{path} has no serving_default signature. Write it with `keras.Model.export`."
            )
        self._signature = signatures.get("serving_default") or signatures.popitem()[1]
        inputs = self._signature.structured_input_signature[1]
        self.declare(
            [(each.shape.rank and list(each.shape), each.dtype.name) for each in inputs.values()]
        )
        [(self._input_name, self._spec)] = inputs.items()
        self.known_returns = "logits" if self.metadata.is_stored else None
        self._has_gates = bool(self.metadata.gating) or (
            not self.metadata.is_stored
            and any(names_a_gate(each.name) for each in self._signature.variables)
        )

    @functools.cached_property
    def shows_gates(self) -> bool:  # type: ignore[override]
        is_open = self._has_gates and self._flat is not None
        return is_open and bool(gate_marks.marks_in(self._flat.graph))

    @property
    def hides_gates(self) -> bool:  # type: ignore[override]
        return self._has_gates and not self.shows_gates

    def _outputs(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(**{self._input_name: tf.cast(inputs, self._spec.dtype)})

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self._outputs(tf.constant(inputs))
        return {name: np.asarray(outputs[name]) for name in sorted(outputs)}

    def call(self, inputs: tf.Tensor, query: Query) -> Answer:
        is_inlined = query.backward is not None and self._flat is not None
        part = scores = self._scores(query.output) if query.wants_scores else None
        if part is None and (is_inlined or self.takes_bytes or self.shows_gates):
            part = private.pruned(self._flat, self._flat_output(query.output))

        def values(batch: tf.Tensor) -> tf.Tensor:
            batch = tf.cast(batch, (self._flat.inputs[0] if self.takes_bytes else self._spec).dtype)
            if self.shows_gates:
                found = gate_marks.routed(part, batch, is_inlined)
            elif is_inlined:
                found = private.inlined(part, batch)
            else:
                found = self._outputs(batch)[query.output] if part is None else part(batch)
            return tf.reshape(tf.cast(found, "float32"), (-1, query.width))

        if not (size := self.fixed_batch):
            return Answer(values(inputs), scores is not None)
        count = tf.shape(inputs)[0]
        filled = tf.gather(inputs, tf.range(count + -count % size) % count)
        batches = tf.map_fn(values, tf.reshape(filled, (-1, size, *inputs.shape[1:])))
        return Answer(tf.reshape(batches, (-1, query.width))[:count], scores is not None)

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        if keras.backend.backend() != "tensorflow":
            return "that needs the TensorFlow backend"
        if self.takes_bytes and self._flat is None:
            return "it computes on its uint8 input before it makes floats of it"
        return super().gradient_obstacle(inputs, query)

    @functools.cached_property
    def _flat(self) -> Any:
        """The signature as one graph of floats, which shows its last operations."""
        try:
            with tf.init_scope():
                flat = private.frozen(self._signature)
                return private.from_floats(flat) if self.takes_bytes else flat
        except Exception:  # Tables and other resources cannot become constants.
            return None

    def _flat_output(self, output: str) -> tf.Tensor:
        return self._flat.outputs[sorted(self._signature.structured_outputs).index(output)]

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        if self._flat is None or keras.backend.backend() != "tensorflow":
            return "unknown"
        return graphs.last_operation_between(self._flat.inputs[0], self._flat_output(output))

    def _scores(self, output: str) -> Any:
        with self._flat.graph.as_default():
            scores = graphs.scores_behind(self._flat_output(output))
        return None if scores is None else private.pruned(self._flat, scores)

    def digest(self) -> str:
        return digest_of(each.numpy() for each in self._signature.variables)
