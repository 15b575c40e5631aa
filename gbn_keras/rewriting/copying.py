"""`rewrite`, which copies a model around its variables and lets rules change the copy."""

import contextlib
import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import keras

from gbn_keras import backend
from gbn_keras.backend import Tensor, private
from gbn_keras.layers.inspection import is_graph, is_wrapper
from gbn_keras.layers.routing import routing


class Rule:
    """One change to a model's copy. A rule overrides either method, or both."""

    def adapt(self, layer: keras.Layer, original: keras.Layer) -> None:
        """Changes `layer`, the copy of `original`, but never the variables that they share."""

    def merge(self, first: keras.Layer, second: keras.Layer) -> keras.Layer | None:
        """One new layer in place of two, where `first` makes the first input of `second`.

        It is called on the inputs of `first`, followed by any further inputs of `second`.
        """
        return None


def rewrite(model: keras.Model, rules: Sequence[Rule]) -> keras.Model:
    """A copy of `model` under `rules`, which reads and updates the model's own variables.

    The model is left as it is. Its other attributes, such as `trainable`, are copied as they are
    now. In a subclassed model or layer, each layer is adapted and none are merged. The result is
    the model itself if there are no rules, or if it is not built.
    """
    if not rules:
        return model
    untraced = backend.eagerly() if backend.is_tracing(()) else contextlib.nullcontext()
    # Keras may trace a layer to learn its shape, and the caller's routing must not record that.
    with untraced, routing(0):
        return _Copier(rules).copy(model)


class _Copier:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.copies: dict[tuple[int, bool], Any] = {}
        self.entered: set[int] = set()
        self.numbers = itertools.count()

    def copy(self, original: Any, is_enclosed: bool = False) -> Any:
        """Copies a layer once, however often it is used.

        Args:
            is_enclosed: Whether a layer's own code calls it, and so may count on its parts.
        """
        key = (id(original), is_enclosed and is_graph(original))
        if key in self.copies:
            return self.copies[key]
        if is_wrapper(original):
            return self.copies.setdefault(key, original.around(self.copy(original.model)))
        if not getattr(original, "built", True):
            return original
        has_graph = is_graph(original) and hasattr(original, "inputs")
        if has_graph and (not is_enclosed or _rounds_its_input(original)):
            layer = self.copies[key] = self._rebuilt(original, is_enclosed)
        else:
            layer = self.copies[key] = private.shallow_copy(original)
            private.replace_attributes(layer, self._in)
        if isinstance(layer, keras.Layer):
            for rule in self.rules:
                rule.adapt(layer, original)
        return layer

    def _rebuilt(self, model: keras.Model, is_enclosed: bool) -> keras.Model:
        if isinstance(model, keras.Sequential):
            rebuilt = self._sequential(model, is_enclosed)
        else:
            rebuilt = self._functional(model)
            rebuilt.output_names = list(model.output_names)
        is_mixed = model.compute_dtype != model.variable_dtype
        rebuilt.dtype_policy = f"mixed_{model.compute_dtype}" if is_mixed else model.compute_dtype
        rebuilt.activity_regularizer = model.activity_regularizer
        return rebuilt

    def _sequential(self, model: keras.Sequential, is_enclosed: bool) -> keras.Model:
        layers: list[keras.Layer] = []
        for original in model.layers:
            layer = self.copy(original, is_enclosed)
            if layers and not is_enclosed and (merged := self._merged(layers[-1], layer)):
                layers[-1] = merged
            else:
                layers.append(layer)
        first = model.inputs[0]
        dtype = "float32" if _rounds_its_input(model) else first.dtype
        inputs = keras.Input(batch_shape=first.shape, dtype=dtype, name=first.name)
        return keras.Sequential([inputs, *layers], name=model.name)

    def _functional(self, model: keras.Model) -> keras.Model:
        # For a tensor's id: the layer that made it, that layer's inputs, and the tensor itself.
        origins: dict[int, tuple[keras.Layer, list[Tensor], Tensor]] = {}

        def call(layer: keras.Operation, *arguments: Any, **options: Any) -> Any:
            if not isinstance(layer, keras.Layer) or len(arguments) != 1:
                return layer(*arguments, **options)
            inputs = keras.tree.flatten(arguments)
            stated = {name: value for name, value in options.items() if value is not None}
            is_plain = all(name == "training" and not value for name, value in stated.items())
            if is_plain and id(inputs[0]) in origins:
                first, before, _ = origins[id(inputs[0])]
                # If nothing else reads the output of `first`, Keras leaves it out of the model.
                if merged := self._merged(first, layer):
                    layer, inputs, options = merged, [*before, *inputs[1:]], stated
                    arguments = (inputs if len(inputs) > 1 else inputs[0],)
            outputs = layer(*arguments, **options)
            if not stated:
                origins[id(outputs)] = (layer, inputs, outputs)
            return outputs

        # A plain model on the same graph, since Keras would compile the clone of a compiled one.
        plain = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(plain, clone_function=self.copy, call_function=call)

    def _merged(self, first: keras.Layer, second: keras.Layer) -> keras.Layer | None:
        if first.activity_regularizer is not None or second.activity_regularizer is not None:
            return None
        for rule in self.rules:
            if (merged := rule.merge(first, second)) is not None:
                merged.name = f"{second.name}.merged{next(self.numbers)}"
                return merged
        return None

    def _in(self, value: Any) -> Any:
        """An attribute with copies in place of the layers in it. One that holds none is shared."""
        if isinstance(value, keras.Operation):
            return self.copy(value, is_enclosed=True)
        if id(value) in self.entered:
            return value
        self.entered.add(id(value))
        try:
            return self._in_parts(value)
        finally:
            self.entered.remove(id(value))

    def _in_parts(self, value: Any) -> Any:
        parts: list[Any]
        match value:
            case dict():
                parts = list(value.values())
            case list() | tuple():
                parts = list(value)
            case types.MethodType():
                parts = [value.__self__]
            case functools.partial():
                parts = [value.func, value.args, value.keywords]
            case types.FunctionType():
                parts = [_contents(cell) for cell in value.__closure__ or ()]
            case _:
                return private.with_operation(value, self._in)
        copies = [self._in(part) for part in parts]
        is_same = all(new is old for new, old in zip(copies, parts, strict=True))
        return value if is_same else _assembled(value, copies)


def _assembled(like: Any, parts: list[Any]) -> Any:
    match like:
        case dict():
            return dict(zip(like, parts, strict=True))
        case list():
            return parts
        case tuple():
            return type(like)(*parts) if hasattr(like, "_fields") else tuple(parts)
        case types.MethodType():
            return types.MethodType(like.__func__, parts[0])
        case functools.partial():
            return functools.partial(parts[0], *parts[1], **parts[2])
    cells = tuple(
        cell if part is _contents(cell) else types.CellType(part)
        for cell, part in zip(like.__closure__, parts, strict=True)
    )
    function = types.FunctionType(like.__code__, like.__globals__, None, like.__defaults__, cells)
    function.__kwdefaults__ = like.__kwdefaults__
    return functools.update_wrapper(function, like)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable was never assigned.
        return None


def _rounds_its_input(model: keras.Model) -> bool:
    """Keras gives a Sequential the input type of its first layer, which casts anyway."""
    return isinstance(model, keras.Sequential) and model.inputs[0].dtype in ("float16", "bfloat16")
