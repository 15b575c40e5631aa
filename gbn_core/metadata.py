"""What travels with a model in each of its files."""

import contextlib
import dataclasses
import json
import operator
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from gbn_core.errors import InputError
from gbn_core.migrations import require_known_format

FORMAT = 1
FORMAT_KEY = "gbn_keras_format"
# In an ONNX file: for each gated layer, the names of its branch weights and its gate's logits.
GATES_KEY = "gbn_keras_gates"
FILE_NAME = "gbn_keras.json"
# TensorFlow sets this folder aside for other programs' files.
SAVED_MODEL_FILE = Path("assets.extra", FILE_NAME)


def names_a_gate(name: str) -> bool:
    """Whether a node or variable is part of a gated layer, in an export without our metadata."""
    pattern = r"gated_batch_normalization|(shared|noise)_gate|(norm|bn)[^/]*/gate(_\d+)?/"
    return bool(re.search(pattern, name))


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Facts about a classifier that its weights do not tell. `None` means not known.

    Attributes:
        class_names: In the order of the logits.
        threat: The radius in each norm that the classifier was trained to resist.
        resize_rule: How image files were brought to `image_shape`.
        image_shape: `(height, width, channels)`.
        gating: `"soft"` or `"hard"`; `None` if the classifier has no gates.
        bit_depth: How many bits the values of its 16-bit training files used, if it had any.
    """

    class_names: tuple[str, ...] | None = None
    threat: dict[str, float] | None = None
    resize_rule: str | None = None
    image_shape: tuple[int, int, int] | None = None
    gating: str | None = None
    bit_depth: int | None = None
    # Whether it was read from a file of ours. An export that has it takes images and gives logits.
    is_stored: bool = dataclasses.field(default=False, compare=False)

    def to_fields(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["is_stored"]
        if self.bit_depth is None:
            del fields["bit_depth"]
        return {FORMAT_KEY: FORMAT, "input_range": [0.0, 1.0], **fields}

    def to_json(self) -> str:
        return json.dumps(self.to_fields(), indent=2)

    def to_properties(self) -> dict[str, str]:
        """For ONNX, which stores strings: each field as JSON."""
        return {key: json.dumps(value) for key, value in self.to_fields().items()}

    @classmethod
    def from_json(cls, text: str | bytes, source: Path) -> Self:
        import pydantic

        with _reading(source):
            version = operator.index(json.loads(text)[FORMAT_KEY])
        require_known_format(f"The metadata in {source}", version, FORMAT)
        with _reading(source):
            stored = pydantic.TypeAdapter(cls).validate_json(text)
        return dataclasses.replace(stored, is_stored=True)

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], source: Path) -> Self:
        if FORMAT_KEY not in properties:
            return cls()
        # Other programs may have added properties, which need not be JSON.
        keys = [*cls().to_fields(), "bit_depth"]
        with _reading(source):
            ours = {key: json.loads(properties[key]) for key in keys if key in properties}
        return cls.from_json(json.dumps(ours), source)


def marked_gates(properties: Mapping[str, str], source: Path) -> list[tuple[str, str]]:
    with _reading(source):
        pairs = json.loads(properties.get(GATES_KEY, "[]"))
        return [(str(weights), str(logits)) for weights, logits in pairs]


@contextlib.contextmanager
def _reading(source: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The metadata in {source} is damaged. Save or export the model again."
        ) from error
