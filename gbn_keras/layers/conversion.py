"""Turns a model's batch normalization into gated or mode normalization."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import keras
from keras import ops
from keras.layers import BatchNormalization

from gbn_core.errors import InputError, require_choice, require_count
from gbn_core.names import GATE_LAYOUTS
from gbn_keras.backend import Tensor
from gbn_keras.choosing.method import gated_layers_for, gates_for
from gbn_keras.layers.anatomy import refuse_if_certified
from gbn_keras.layers.gated_batch_normalization import GatedBatchNormalization
from gbn_keras.layers.gates import SharedGate
from gbn_keras.layers.inspection import all_layers, is_graph, is_wrapper
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.threat import ThreatModel

ALL_NORMS_DOMAINS = 4

# Indices, "auto", or None for all.
GatedLayers = Iterable[int] | str | None

_KEPT_SETTINGS = (
    "name",
    "momentum",
    "epsilon",
    "center",
    "scale",
    "synchronized",
    "gamma_regularizer",
    "beta_regularizer",
    "activity_regularizer",
)


def convert(
    keras_model: keras.Model,
    num_domains: int | None = None,
    *,
    threat: ThreatModel | None = None,
    gates: str = "auto",
    gated_layers: GatedLayers = "auto",
    gating: str = "soft",
    normalization: str = "gbn",
) -> keras.Model:
    """An independent, uncompiled copy of a model, with its batch normalization gated.

    Every branch starts from the weights and statistics of the layer that it replaces, so the copy
    has the same outputs whatever its untrained gates say. Layers keep their names, settings,
    dtype policies and frozen state.

    Args:
        keras_model: A built Functional or Sequential model, which may hold others.
        num_domains: The number of branches: one for clean images and one for each norm. By
            default the threat's, or else 4.
        threat: What the copy will be trained against.
        gates: `"pooled"`, `"conv"` or `"fc"` in every gated layer; `"paper"`, which is conv in
            the first and FC in the rest; `"shared"`, one conv gate that they all read; `"noise"`,
            one gate on the images' finest detail; or `"auto"`, which is noise at a photo's radii
            and pooled at a digit's. Without a threat, small grey images are taken for digits.
        gated_layers: Which BatchNormalization layers to replace, counted from 0 in the order of
            `summary(expand_nested=True)`. None is all, and `"auto"` is the first for a noise gate
            and otherwise all.
        gating: `"soft"` mixes the branches; `"hard"` takes the likeliest.
        normalization: `"gbn"`, or `"mn"` for `ModeNormalization` with two modes.
    """
    require_choice("normalization", normalization, ("gbn", "mn"))
    num_domains = _branches(num_domains, threat)
    check_gate_options(num_domains, gates, gating)
    if not isinstance(keras_model, keras.Model):
        raise InputError(f"`convert` takes a keras.Model; got {type(keras_model).__name__}.")
    if not keras_model.built and not is_wrapper(keras_model):
        raise InputError(f"{keras_model.name} is not built. Call it on a batch, then convert it.")
    if gates == "auto":
        is_gated = normalization == "gbn"
        gates = suited_gates(keras_model, threat, gated_layers) if is_gated else "pooled"
    if _is_auto(gated_layers):
        gated_layers = gated_layers_for(gates)
    if is_wrapper(keras_model):
        options: Any = {"gates": gates, "gated_layers": gated_layers, "gating": gating}
        inner = convert(keras_model.model, num_domains, normalization=normalization, **options)
        return keras_model.around(inner)
    chosen = choose_layers(keras_model, gated_layers)
    _require_convertible(keras_model, chosen)

    replacements: dict[int, keras.Layer] = {}
    for position, old in enumerate(chosen):
        settings = {name: getattr(old, name) for name in _KEPT_SETTINGS}
        settings["dtype"] = old.dtype_policy
        replacements[id(old)] = (
            GatedBatchNormalization(num_domains, _gate_at(position, gates), gating, **settings)
            if normalization == "gbn"
            else ModeNormalization(**settings)
        )
    converted = with_replacements(keras_model, replacements, reads_images=gates == "noise")
    for old in chosen:
        _fill_branches(old, replacements[id(old)])
    return converted


def suited_gates(model: keras.Model, threat: ThreatModel | None, indices: GatedLayers) -> str:
    """The gates that `"auto"` stands for."""
    inner = model.model if is_wrapper(model) else model
    if not is_graph(inner):
        return "pooled"
    chosen = choose_layers(inner, gated_layers_for("noise") if _is_auto(indices) else indices)
    # Behind preprocessing, or inside a nested model, a gate would not get the images in [0, 1].
    is_standardised = inner is not model and model.preprocessing.stated.keys() - {
        "output",
        "returns",
    }
    nested = [each for layer in inner.layers for each in all_layers(layer)[1:]]
    sees_images = not is_standardised and not any(layer in nested for layer in chosen)
    return gates_for(threat, tuple(inner.inputs[0].shape[1:]), sees_images)


def can_convert(model: keras.Model) -> bool:
    """Whether it has batch normalization, and `convert` can replace all of it."""
    inner = model.model if is_wrapper(model) else model
    found = _batch_normalizations(inner)
    return bool(found) and not _obstacles(inner, found)


def _is_auto(indices: GatedLayers) -> bool:
    return isinstance(indices, str) and indices == "auto"


def _branches(num_domains: int | None, threat: ThreatModel | None) -> int:
    if threat is None:
        return ALL_NORMS_DOMAINS if num_domains is None else num_domains
    if not isinstance(threat, ThreatModel):
        raise InputError(f"`threat` must be a gbn.ThreatModel; got {threat!r}.")
    return threat.num_domains if num_domains is None else num_domains


def with_replacements(
    model: keras.Model, replacements: dict[int, keras.Layer], reads_images: bool = False
) -> keras.Model:
    """A copy of the model and its weights, with new layers for those whose `id` is a key.

    `reads_images` says whether a shared gate looks at the input, or at its first reader's features.
    """
    cloner = _Cloner(replacements, reads_images)
    copy = cloner.clone(model)
    # Freezing a model freezes all that is in it, so its layers have the last word.
    originals = [layer for layer in all_layers(model) if id(layer) in cloner.copies]
    for old in originals:
        cloner.copies[id(old)].trainable = old.trainable
    for old in originals:
        if id(old) not in replacements and not is_graph(old):
            _copy_state(old, cloner.copies[id(old)])
    return copy


def check_gate_options(num_domains: int, gates: str, gating: str) -> None:
    require_count("num_domains", num_domains)
    require_choice("gates", gates, GATE_LAYOUTS)
    require_choice("gating", gating, ("soft", "hard"))


def choose_layers(model: keras.Model, indices: GatedLayers) -> list[BatchNormalization]:
    """The model's BatchNormalization layers at `indices`, in the model's order."""
    found = _batch_normalizations(model)
    if not found:
        refuse_if_certified(model)
        raise InputError(
            f"{model.name} has no BatchNormalization layer to convert. Add some, or put "
            "gbn.GatedBatchNormalization in the model yourself."
        )
    if indices is None:
        return found
    wanted: list[Any] = list(indices) if isinstance(indices, Iterable) else []
    if not wanted or not all(_is_index(index, len(found)) for index in wanted):
        raise InputError(
            f"`gated_layers` must be a list of indices from 0 to {len(found) - 1}, because "
            f"{model.name} has {len(found)} normalization layers; got {indices!r}."
        )
    return [found[index] for index in sorted(set(wanted))]


def _is_index(value: Any, count: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < count


def _batch_normalizations(root: keras.Layer) -> list[BatchNormalization]:
    return [layer for layer in all_layers(root) if isinstance(layer, BatchNormalization)]


def _gate_at(position: int, layout: str) -> str | None:
    if layout == "paper":
        return "fc" if position else "conv"
    return None if layout in ("shared", "noise") else layout


def _opaque_layers(root: keras.Layer) -> Iterator[keras.Layer]:
    if not is_graph(root):
        yield root
        return
    for layer in root.layers:
        yield from _opaque_layers(layer)


def _obstacles(model: keras.Model, chosen: list[BatchNormalization]) -> list[str]:
    hidden_in = {
        id(inner): outer
        for outer in _opaque_layers(model)
        for inner in all_layers(outer)
        if inner is not outer
    }
    return [
        f"{layer.name} (index {index}) {obstacle}"
        for index, layer in enumerate(_batch_normalizations(model))
        if layer in chosen and (obstacle := _obstacle(layer, hidden_in.get(id(layer))))
    ]


def _require_convertible(model: keras.Model, chosen: list[BatchNormalization]) -> None:
    if problems := _obstacles(model, chosen):
        raise InputError(
            f"Cannot convert {model.name}: {'; '.join(problems)}. Leave such layers out of "
            "`gated_layers`, or put gbn.GatedBatchNormalization in their place yourself."
        )


def _obstacle(layer: BatchNormalization, owner: keras.Layer | None) -> str | None:
    if owner is not None:
        return f"is inside {owner.name}, a {type(owner).__name__} whose code cannot be rewritten"
    if type(layer).call is not BatchNormalization.call:
        return f"is a {type(layer).__name__} with a `call` of its own"
    if layer.axis not in (-1, len(layer.input.shape) - 1):
        return f"normalizes axis {layer.axis}, which is not the last"
    if layer.renorm or layer.gamma_constraint or layer.beta_constraint:
        return "uses renorm or a constraint"
    return None


class _Cloner:
    """Copies a model's structure, each layer once however often it is used."""

    def __init__(self, replacements: dict[int, keras.Layer], reads_images: bool) -> None:
        self.copies, self.reads_images = dict(replacements), reads_images
        self.has_shared_gate = False

    def clone(self, layer: keras.Operation) -> keras.Operation:
        if id(layer) not in self.copies:
            is_nested = isinstance(layer, keras.Model) and is_graph(layer)
            self.copies[id(layer)] = self._clone_graph(layer) if is_nested else _clone_leaf(layer)
        return self.copies[id(layer)]

    def _clone_graph(self, model: keras.Model) -> keras.Model:
        if not isinstance(model, keras.Sequential):
            return self._rewire(keras.Model(model.input, model.output, name=model.name))
        layers = [self.clone(layer) for layer in model.layers]
        if any(map(_reads_shared_gate, layers)):
            return self._rewire(keras.Model(model.inputs[0], model.outputs[0], name=model.name))
        first = model.inputs[0]
        # Under a mixed policy, Keras gives it a 16-bit input. Its first layer casts anyway.
        dtype = "float32" if first.dtype in ("float16", "bfloat16") else first.dtype
        inputs = keras.Input(batch_shape=first.shape, dtype=dtype, name=first.name)
        return keras.Sequential([inputs, *layers], name=model.name)

    def _rewire(self, model: keras.Model) -> keras.Model:
        probabilities = images = None

        def call(layer: keras.Operation, *inputs: Tensor, **options: Any) -> Tensor:
            nonlocal probabilities, images
            if images is None:
                images = keras.tree.flatten([inputs, options])[0]
            is_ours = isinstance(layer, GatedBatchNormalization | ModeNormalization)
            if is_ours and options.pop("mask", None) is not None:
                raise InputError(
                    f"Cannot convert {layer.name}, which is given a mask. "
                    "Leave it out of `gated_layers`."
                )
            if _reads_shared_gate(layer) and not isinstance(inputs[0], list | tuple):
                if probabilities is None:
                    probabilities = self._make_shared_gate(layer)(
                        images if self.reads_images else inputs[0]
                    )
                return layer([inputs[0], probabilities], **options)
            return layer(*inputs, **options)

        return keras.models.clone_model(model, clone_function=self.clone, call_function=call)

    def _make_shared_gate(self, reader: GatedBatchNormalization) -> SharedGate:
        if self.has_shared_gate:
            raise InputError(
                f"A shared gate cannot reach {reader.name}, because the gated layers are in "
                "different nested models. Use gates='pooled', or choose `gated_layers` in one."
            )
        self.has_shared_gate = True
        if self.reads_images:
            # In 16 bits the images would lose the detail that the gate looks for.
            return SharedGate(reader.num_domains, "noise", name="noise_gate", dtype="float32")
        return SharedGate(reader.num_domains, name="shared_gate", dtype=reader.dtype_policy)


def _reads_shared_gate(layer: keras.Operation) -> bool:
    return isinstance(layer, GatedBatchNormalization) and not (layer.gate_kind or layer.gate)


def _clone_leaf(layer: keras.Operation) -> keras.Operation:
    try:
        return type(layer).from_config(layer.get_config())
    except (TypeError, ValueError, NotImplementedError) as error:
        if not getattr(layer, "variables", None):
            return layer  # A Lambda, say. Without state it can serve both models.
        raise InputError(
            f"Cannot copy {layer.name}, a {type(layer).__name__}. Give it a `get_config` that "
            "`from_config` accepts, and register the functions and classes that it holds."
        ) from error


def _fill_branches(old: BatchNormalization, new: keras.Layer) -> None:
    for name in ("gamma", "beta", "moving_mean", "moving_variance"):
        source, target = getattr(old, name), getattr(new, name)
        if source is not None:
            target.assign(ops.broadcast_to(ops.cast(source, target.dtype), target.shape))
            target.trainable = source.trainable


def _copy_state(old: keras.Layer, new: keras.Layer) -> None:
    if new is old or not old.weights:
        return
    if [weight.shape for weight in old.weights] != [weight.shape for weight in new.weights]:
        raise InputError(
            f"Cannot copy {old.name}: rebuilt from its `get_config` it has other weights. "
            "Make `get_config` return every argument of its constructor."
        )
    new.set_weights(old.get_weights())
    for source, target in zip(all_layers(old), all_layers(new), strict=False):
        target.trainable = source.trainable
        if isinstance(target, keras.layers.Normalization):
            target.finalize_state()  # It computes with a copy of its weights.
    for source, target in zip(old.weights, new.weights, strict=True):
        target.trainable = source.trainable
