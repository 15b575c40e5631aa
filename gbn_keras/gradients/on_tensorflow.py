"""The backward passes of `gradients.backward`, for a model that TensorFlow traces.

They go by the names of the graph's operations, since only the graph shows a rounding that a custom
layer holds. Each `function` maps flattened images to `(losses, extra)`.
"""

import contextlib
import contextvars
import math
import re
from collections import deque
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gbn_keras.backend import ESTIMATED, private

Function = Callable[..., Any]

# Each passes no gradient, though its output follows its input.
_STEPS = {
    "Round", "Rint", "Floor", "Ceil", "Sign", "FloorDiv", "StopGradient", "PreventGradient",
    "PyFunc", "PyFuncStateless",
}  # fmt: skip
_FALLING = {"Less", "LessEqual", "LogicalNot"}
_COMPARING = {"Greater", "GreaterEqual", "Less", "LessEqual"}
_OF_NO_PIXEL = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_AFFINE = {
    "Identity", "Reshape", "Transpose", "Squeeze", "ExpandDims", "EnsureShape", "Add", "AddV2",
    "Sub", "Mul", "RealDiv", "BiasAdd", "Cast", "ReverseV2",
}  # fmt: skip

_RESIZING = re.compile("Conv|Pool|Pad|Resize|MatMul|Slice|Concat|Mean|Sum|Max$")

_softness: contextvars.ContextVar[tf.Tensor] = contextvars.ContextVar("softness")


def _between(images: tf.Tensor, outputs: tf.Tensor) -> list[tf.Tensor]:
    """The tensors that carry the images to the outputs, in the order in which they are computed."""
    needed, waiting = {outputs.ref()}, [outputs]
    while waiting:
        tensor = waiting.pop()
        for each in () if tensor is images else tensor.op.inputs:
            if each.ref() not in needed:
                needed.add(each.ref())
                waiting.append(each)
    carrying = {images.ref(): images}
    for operation in images.graph.get_operations():
        if operation.type not in _OF_NO_PIXEL and any(
            e.ref() in carrying for e in operation.inputs
        ):
            carrying |= {each.ref(): each for each in operation.outputs if each.ref() in needed}
    return list(carrying.values())


def _steps(path: list[tf.Tensor]) -> list[tuple[tf.Tensor, tf.Tensor, Any]]:
    """Each tensor that passes no gradient, the one to pass it to, and the slope between them."""
    carrying, found = {each.ref() for each in path}, []
    for tensor in path[1:]:
        operation = tensor.op
        if not tensor.dtype.is_floating or ESTIMATED in operation.name:
            continue
        before = [each for each in operation.inputs if each.ref() in carrying]
        if operation.type not in _STEPS and any(each.dtype.is_floating for each in before):
            continue
        slope: Any = 1.0
        if operation.type in ("Select", "SelectV2"):
            slope = operation.inputs[1] - operation.inputs[2]
        elif operation.type == "FloorDiv":
            slope = 1 / operation.inputs[1]
        if source := _float_before(tensor, carrying):
            found.append((tensor, source[0], slope * source[1]))
    return found


def _float_before(tensor: tf.Tensor, carrying: set[Any]) -> tuple[tf.Tensor, float] | None:
    """The nearest float tensor that `tensor` follows value by value, and in which direction."""
    waiting = deque([(tensor, 1.0)])
    while waiting:
        later, sign = waiting.popleft()
        for place, each in enumerate(later.op.inputs):
            if each.ref() not in carrying or not _spreads_to(each.shape, tensor.shape):
                continue
            is_falling = (later.op.type in _FALLING) != (later.op.type in _COMPARING and place == 1)
            if each.dtype.is_floating:
                return each, -sign if is_falling else sign
            waiting.append((each, -sign if is_falling else sign))
    return None


def _spreads_to(small: tf.TensorShape, large: tf.TensorShape) -> bool:
    if small.rank is None or large.rank is None:  # A Python function's result has no known shape.
        return True
    return small.rank == large.rank and all(
        a in (b, 1) for a, b in zip(small[1:], large[1:], strict=True)
    )


def _shape_of_one(tensor: tf.Tensor) -> tuple[int | None, ...]:
    """The ONNX interpreter keeps the file's own batch of one image as a second axis."""
    shape = tuple(tensor.shape[1:]) if tensor.shape.rank else ()
    return shape[1:] if len(shape) in (2, 4) and shape[0] == 1 else shape


def _last_image(path: list[tf.Tensor], image_shape: tuple[int, ...]) -> tf.Tensor | None:
    """The last tensor with a value for each of the image's that more than scaling has made."""
    flat = path[0].shape[1]
    shapes = [image_shape, (image_shape[-1], *image_shape[:-1])]
    if image_shape[-1] == 1:
        shapes += [(flat,), image_shape[:-1]]
    is_resized, last = {path[0].ref(): False}, None
    for tensor in path[1:]:
        before = [each for each in tensor.op.inputs if each.ref() in is_resized]
        is_resized[tensor.ref()] = bool(_RESIZING.search(tensor.op.type)) or any(
            is_resized[each.ref()] for each in before
        )
        # Scaling and rearranging keep their true gradient.
        follows_one = len(before) == 1 and before[0].dtype.is_floating
        is_affine = tensor.op.type in _AFFINE and follows_one
        # A loop or a Python function does not tell the shape of its result.
        may_fit = not is_resized[tensor.ref()] and tensor.shape.is_compatible_with(
            (None, *image_shape)
        )
        fits = _shape_of_one(tensor) in shapes
        last = tensor if tensor.dtype.is_floating and (fits or may_fit) and not is_affine else last
    return last


def hidden_gradients(function: Function, image_shape: tuple[int, ...]) -> set[str]:
    """Which of "straight-through" and "skip-preprocessing" apply to a function of flat images."""
    spec = tf.TensorSpec((None, math.prod(image_shape)))
    traced = tf.function(function, autograph=False).get_concrete_function(spec)
    path = _between(traced.inputs[0], traced.outputs[0])
    applies = {
        "straight-through": bool(_steps(path)),
        "skip-preprocessing": _last_image(path, image_shape) is not None,
    }
    return {name for name in applies if applies[name]}


def straight_through(function: Function, images: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """As `input_gradient`, with each rounding, threshold or stop taken for the identity."""
    losses, extra = function(images := tf.identity(images))
    steps = _steps(_between(images, losses))
    wanted = [images, *(tensor for tensor, _, _ in steps)]
    totals = tf.gradients(losses, wanted, unconnected_gradients="none")
    while steps:
        (tensor, source, slope), upstream = steps.pop(), totals.pop()
        if upstream is None:
            continue
        passed = tf.cast(tf.convert_to_tensor(upstream) * slope, source.dtype)
        if tensor.shape.rank is not None and source.shape.rank is not None:
            spread = [axis for axis in range(1, source.shape.rank) if source.shape[axis] == 1]
            passed = tf.reduce_sum(passed, spread, keepdims=True)
        more = tf.gradients(source, wanted[: len(totals)], tf.reshape(passed, tf.shape(source)))
        totals = [
            b if a is None else a if b is None else a + b for a, b in zip(totals, more, strict=True)
        ]
    return tf.zeros_like(images) if totals[0] is None else totals[0], extra


def skip_preprocessing(
    function: Function, images: tf.Tensor, image_shape: tuple[int, ...]
) -> tuple[tf.Tensor, Any]:
    """As `input_gradient`, with all that turns one image into another taken for the identity."""
    losses, extra = function(images := tf.identity(images))
    last = _last_image(_between(images, losses), image_shape)
    [gradient] = tf.gradients(
        losses, images if last is None else last, unconnected_gradients="zero"
    )
    if gradient.shape.rank == 5:
        gradient = gradient[:, 0]
    if gradient.shape.rank == 4 and not gradient.shape.is_compatible_with((None, *image_shape)):
        gradient = tf.transpose(gradient, (0, 2, 3, 1))
    # A model of a fixed batch size has had its batch filled up.
    gradient = tf.cast(gradient[: tf.shape(images)[0]], "float32")
    return tf.reshape(gradient, tf.shape(images)), extra


def softening() -> contextlib.AbstractContextManager[None]:
    """The model, and not its loss, must be traced within this for `softened`."""
    return private.overriding_gradients(_SOFTENED)


def softened(function: Function, images: tf.Tensor, softness: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """As `input_gradient`, but a unit that is off or saturated passes some gradient too.

    Args:
        softness: A scalar. The kinks are spread over this share of their layer's usual value.
    """
    losses, extra = function(images := tf.identity(images))
    token = _softness.set(softness)
    try:
        return tf.gradients(losses, images, unconnected_gradients="zero")[0], extra
    finally:
        _softness.reset(token)


def _width(values: tf.Tensor) -> tf.Tensor:
    usual = tf.reduce_mean(tf.abs(values), tf.range(1, tf.rank(values)), keepdims=True)
    return tf.cast(_softness.get(), values.dtype) * usual + 1e-20


def _above(values: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return 0.5 + 0.5 * tf.nn.softsign(values / width)


def _soft_relu(operation: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    return upstream * _above(operation.inputs[0], _width(operation.inputs[0]))


def _soft_relu6(operation: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    values, width = operation.inputs[0], _width(operation.inputs[0])
    return upstream * (_above(values, width) - _above(values - 6, width))


def _soft_choice(operation: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor]:
    lead = operation.inputs[0] - operation.inputs[1]
    lead = lead if operation.type == "Maximum" else -lead
    # A bound on features is a kink. One on a few numbers guards a logarithm or a division.
    is_kink = len(_shape_of_one(lead)) > 1
    share = _above(lead, _width(lead)) if is_kink else tf.cast(lead >= 0, lead.dtype)
    shapes = [tf.shape(each) for each in operation.inputs]
    axes = tf.raw_ops.BroadcastGradientArgs(s0=shapes[0], s1=shapes[1])
    parts = zip((share, 1 - share), axes, shapes, strict=True)
    return [tf.reshape(tf.reduce_sum(upstream * part, a), shape) for part, a, shape in parts]


def _soft_squashing(operation: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    height = 1.0 if operation.type == "Sigmoid" else 2.0
    stretch = tf.maximum(_width(operation.inputs[0]), 1 / height)
    share = tf.sigmoid(operation.inputs[0] / stretch)
    return upstream * height * share * (1 - share) / stretch


def _soft_max_pool(operation: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    options = {
        name: operation.get_attr(name) for name in ("ksize", "strides", "padding", "data_format")
    }
    values, share = operation.inputs[0], tf.cast(tf.minimum(_softness.get(), 1.0), upstream.dtype)
    to_largest = tf.raw_ops.MaxPoolGrad(
        orig_input=values, orig_output=operation.outputs[0], grad=upstream * (1 - share), **options
    )
    to_all = tf.raw_ops.AvgPoolGrad(
        orig_input_shape=tf.shape(values), grad=upstream * share, **options
    )
    return to_largest + to_all


_SOFTENED = {
    "Relu": _soft_relu,
    "Relu6": _soft_relu6,
    "Maximum": _soft_choice,
    "Minimum": _soft_choice,
    "Sigmoid": _soft_squashing,
    "Tanh": _soft_squashing,
    "MaxPool": _soft_max_pool,
}
