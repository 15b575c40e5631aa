"""Brings the architecture in an `.h5` file of Keras 2 to the form that Keras 3 reads."""

import contextlib
import json
import operator
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from gbn_core.errors import InputError

_KERNEL = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Keras 2 wrote these, and they have no effect at inference.
_IDLE_ARGUMENTS = {
    "DepthwiseConv1D": _KERNEL,
    "DepthwiseConv2D": _KERNEL,
    "SeparableConv1D": _KERNEL,
    "SeparableConv2D": _KERNEL,
    "Conv2DTranspose": ("groups",),
    "SpatialDropout2D": ("noise_shape", "trainable", "batch_input_shape"),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
}
_MODELS = ("Functional", "Model", "Sequential")
_FUNCTIONS = (
    "__operators__.add", "__operators__.getitem", "math.add", "math.subtract", "math.multiply",
    "math.truediv", "math.divide", "math.reduce_mean", "math.reduce_max", "math.reduce_sum",
    "math.sigmoid", "math.l2_normalize", "nn.bias_add", "nn.relu", "nn.relu6", "nn.silu",
    "nn.gelu", "nn.softmax", "cast", "clip_by_value", "concat", "expand_dims", "reshape",
    "image.resize", "compat.v1.transpose", "compat.v1.squeeze", "compat.v1.pad",
)  # fmt: skip
_TENSOR = "gbn_keras_tensor"


@keras.saving.register_keras_serializable("gbn_keras")
class TensorFlowCall(keras.Layer):
    """A function of TensorFlow's that Keras 2 stored as a layer, as for `images / 255`.

    Args:
        arguments: In JSON, the first argument and those by name, with a marker for each input.
    """

    def __init__(self, function: str, arguments: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if function not in _FUNCTIONS:
            raise InputError(
                f"The model calls tf.{function} as a layer, which Keras 3 cannot read. Export it "
                "from Keras 2 as a SavedModel."
            )
        self.function, self.arguments = function, arguments

    def call(self, inputs: Any) -> Any:
        import tensorflow as tf

        def revived(value: dict[str, Any]) -> Any:
            if _TENSOR in value:
                return keras.tree.flatten(inputs)[value[_TENSOR]]
            if value.keys() == {"start", "stop", "step"}:
                return slice(value["start"], value["stop"], value["step"])
            special = {"__tuple__": tuple(value.get("items", ())), "__ellipsis__": ...}
            return special.get(value.get("class_name", ""), value)

        first, named = json.loads(self.arguments, object_hook=revived)
        return operator.attrgetter(self.function)(tf)(first, **named)


@contextlib.contextmanager
def upgraded(path: Path) -> Iterator[Path]:
    """`path`, or a temporary copy if Keras 2 wrote it."""
    stored = {}
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            stored = {key: file.attrs.get(key) for key in ("keras_version", "model_config")}
    if not stored.get("model_config") or str(stored["keras_version"]).lstrip("b'")[0] != "2":
        yield path
        return
    model = json.loads(stored["model_config"])
    _upgrade(model)
    # Keras warns of each argument that it has renamed.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        copy = shutil.copyfile(path, Path(folder, "model.h5"))
        with h5py.File(copy, "r+") as file:
            file.attrs["model_config"] = json.dumps(model)
        yield copy


def _upgrade(layer: dict[str, Any]) -> None:
    if isinstance(layer["config"], list):  # A Sequential model before Keras 2.2.3.
        layer["config"] = {"layers": layer["config"]}
    # The last releases name modules that are gone.
    if layer.pop("module", None) and ">" in (layer.get("registered_name") or ""):
        layer["class_name"] = layer["registered_name"]
    kind, config = layer["class_name"], layer["config"]
    for names in (layer, config):
        if "name" in names:
            names["name"] = _name(names["name"])
    for argument in ("rng_type", *_IDLE_ARGUMENTS.get(kind, ())):
        config.pop(argument, None)
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        _as_call(layer)
    elif isinstance(config.get("axis"), list) and len(config["axis"]) > 1:
        layer["module"] = "keras.layers"  # Without it, Keras would drop the axes.
    if kind in _MODELS:
        # Keras 3 would hand this down to every layer, and then read the weights in another order.
        config.pop("trainable", None)
        for inner in config["layers"]:
            _upgrade(inner)
        if kind != "Sequential":
            _relink(config)


def _name(name: str) -> str:
    return name.replace("/", "--")


def _is_link(value: Any) -> bool:
    """A tensor is stored as its layer's name, the number of the call, and that of the output."""
    return isinstance(value, list) and list(map(type, value[:3])) == [str, int, int]


def _links(value: Any) -> list[list[Any]]:
    if _is_link(value):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [link for part in parts for link in _links(part)]


def _as_call(layer: dict[str, Any]) -> None:
    [node] = layer["inbound_nodes"]
    links: list[list[Any]] = []

    def marked(value: Any) -> Any:
        if _is_link(value) and value[0] != "_CONSTANT_VALUE":
            links.append([*value[:3], {}])
            return {_TENSOR: len(links) - 1}
        if isinstance(value, dict):
            return {key: marked(each) for key, each in value.items()}
        if isinstance(value, list):
            return value[2] if value[:1] == ["_CONSTANT_VALUE"] else list(map(marked, value))
        return value

    named = (node if isinstance(node[0], str) else node[0])[3]
    config = {key: layer["config"][key] for key in ("name", "function")}
    config["arguments"] = json.dumps([marked(node), marked(named)])
    layer.update(class_name="gbn_keras>TensorFlowCall", config=config, inbound_nodes=[links])


def _relink(config: dict[str, Any]) -> None:
    """Keras 2 counted the building of a nested model as its first call."""
    kinds = {layer["name"]: layer["class_name"] for layer in config["layers"]}
    inner = _links([layer["inbound_nodes"] for layer in config["layers"]])
    ends = _links([config["input_layers"], config["output_layers"]])
    for key in ("input_layers", "output_layers"):
        # Keras 2 took a list of one for the tensor itself.
        if isinstance(config[key], list) and len(config[key]) == 1:
            [config[key]] = config[key]
    for link in inner + ends:
        link[0] = _name(link[0])
    for name in (name for name, kind in kinds.items() if kind in _MODELS):
        first = min(1, *(link[1] for link in inner + ends if link[0] == name))
        # Keras 3 still counts so among the outputs, but only for a Functional model.
        for link in inner + (ends if kinds[name] == "Sequential" else []):
            link[1] -= first if link[0] == name else 0
