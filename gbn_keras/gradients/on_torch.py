"""The backward passes of `gradients.backward`, for a PyTorch module. They go by function names."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gbn_keras.gradients.backward import SkipPreprocessing, SoftenedActivations, StraightThrough
from gbn_keras.gradients.base import Gradient

_STEPS = ("round", "floor", "ceil", "trunc", "sign")
_FALLING = ("lt", "le", "less")
_AFFINE = re.compile(
    r"(add|sub|mul|div|truediv|rsub|view|reshape|flatten|permute|transpose|contiguous|clone|to"
    r"|float|double|half|squeeze|unsqueeze|dropout)$"
)
# For each function that bounds its input: its default bounds, and those that its arguments are.
_BOUNDING: dict[str, tuple[dict[str, float], tuple[str, ...]]] = {
    "relu6": ({"min": 0, "max": 6}, ()),
    "hardtanh": ({"min": -1, "max": 1}, ("min", "max")),
    **dict.fromkeys(("clamp", "clip"), ({}, ("min", "max"))),
    **dict.fromkeys(("clamp_min", "maximum", "max"), ({}, ("min",))),
    **dict.fromkeys(("clamp_max", "minimum", "min"), ({}, ("max",))),
}


def _name(function: Any) -> str:
    """Of `torch.round`, `Tensor.round_`, `Tensor.__gt__` and `aten.round.default` alike."""
    return getattr(function, "__name__", "").partition(".")[0].strip("_")


def _valued(value: torch.Tensor, path: torch.Tensor) -> torch.Tensor:
    """`value`, with the gradient of `path`."""
    return value.detach() + (path - path.detach())


def backward_pass(kind: Gradient | None, images: torch.Tensor) -> Any:
    """A context that changes the backward pass from `images` through what runs within it."""
    if isinstance(kind, SoftenedActivations):
        return _Softened(kind.softness)
    if isinstance(kind, StraightThrough):
        return _StraightThrough()
    if isinstance(kind, SkipPreprocessing):
        return _SkipPreprocessing(images)
    return contextlib.nullcontext()


class Recording(TorchFunctionMode):
    """Records gradients through a module's `no_grad` blocks, and past its inference tensors."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        follows_images = any(each.grad_fn for each in _tensors([*args, *kwargs.values()]))
        if follows_images:
            is_in_place = re.match(
                r"[^_]\w*_\b|__(setitem|i[a-z]+)__", getattr(func, "__name__", "")
            )
            # What PyTorch cannot record, such as a change of a weight, runs as it was written.
            with contextlib.suppress(RuntimeError), torch.inference_mode(False):
                kept = args[: bool(is_in_place)]
                named = {name: _usual(each) for name, each in kwargs.items()}
                return func(*kept, *map(_usual, args[len(kept) :]), **named)
        elif torch.is_inference_mode_enabled():
            with contextlib.suppress(RuntimeError), torch.inference_mode(False), torch.no_grad():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def recording_forward(script: Any) -> Any:
    """A TorchScript module's `forward` without what switches gradients off, if it has any such.

    `Recording` cannot see into compiled code.
    """
    if (graph := getattr(script, "inlined_graph", None)) is None:
        return None
    switches = graph.findAllNodes("aten::set_grad_enabled") + [
        node
        for kind in ("prim::Enter", "prim::Exit")
        for node in graph.findAllNodes(kind)
        if "grad_mode" in str(node.input().type())
    ]
    if not switches:
        return None
    for node in switches:
        node.destroy()
    return functools.partial(torch._C._create_function_from_graph("forward", graph), script._c)


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _usual(value: Any) -> Any:
    """A backward pass cannot keep a tensor that was made in inference mode, but it can a copy."""
    return value.clone() if isinstance(value, torch.Tensor) and value.is_inference() else value


class _Mode(TorchFunctionMode):
    applies = False  # whether it has found something to go around

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not args or not isinstance(args[0], torch.Tensor):
            return func(*args, **(kwargs or {}))
        return self.call(_name(func), func, args, kwargs or {})

    def call(self, name: str, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError


class _SkipPreprocessing(_Mode):
    def __init__(self, images: torch.Tensor) -> None:
        super().__init__()
        self._images, self._has_entered, self._is_bent = images, False, False

    def call(self, name: str, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        first = args[0]
        is_image = first.numel() == self._images.numel()
        if name in ("conv2d", "convolution", "linear") and is_image and not self._has_entered:
            self._has_entered, self.applies = True, self._is_bent or not first.requires_grad
            return func(_valued(first, self._images.reshape(first.shape)), *args[1:], **options)
        result = func(*args, **options)
        self._is_bent |= is_image and isinstance(result, torch.Tensor) and not _AFFINE.match(name)
        return result


class _StraightThrough(_Mode):
    def __init__(self) -> None:
        super().__init__()
        # For a result that has no gradient, the tensor that it follows. Both are kept alive.
        self._follows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, name: str, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        first, result = args[0], func(*args, **options)
        if not isinstance(result, torch.Tensor) or result.shape != first.shape:
            return result
        source = first if first.requires_grad else self._follows.get(id(first), (None, None))[1]
        if source is None or not torch.is_grad_enabled():
            return result
        if not result.is_floating_point():
            self._follows[id(result)] = result, -source if name in _FALLING else source
        elif name in _STEPS or not result.requires_grad:
            self.applies = True
            return _valued(result, source.to(result.dtype))
        return result


class _Softened(_Mode):
    def __init__(self, softness: float) -> None:
        super().__init__()
        self._softness = softness

    def call(self, name: str, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        tensors = [each for each in args[:2] if isinstance(each, torch.Tensor)]
        if not any(each.requires_grad and each.ndim > 1 for each in tensors):
            return func(*args, **options)
        if name == "max_pool2d":
            return self._max_pool(func, args, options)
        if (path := self._path(name, args, options)) is None:
            return func(*args, **options)
        with torch.no_grad():
            plain = func(args[0].clone(), *args[1:], **options)
        # Code may ignore the result of a function that works in place.
        is_in_place = options.get("inplace") or re.match(r"[a-z6_]+_\b", func.__name__)
        return args[0].copy_(_valued(plain, path)) if is_in_place else _valued(plain, path)

    def _path(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """A tensor whose gradient is the softened one, or None if the function has no kink."""
        if name not in ("sigmoid", "tanh", "relu", *_BOUNDING):
            return None
        values = args[0].clone()
        if name in ("sigmoid", "tanh"):
            height = 1.0 if name == "sigmoid" else 2.0
            return height * torch.sigmoid(values / self._width(values).clamp(min=1 / height))
        if name == "relu":
            return values * self._above(values, self._width(values))
        low, high = _bounds(name, args, options)
        if _is_number(low, 0) and _is_number(high, 6):
            width = self._width(values)
            return values * (self._above(values, width) - self._above(values - 6, width))
        # A bound on features is a kink. One on a few numbers guards a logarithm or a division.
        if (low is None and high is None) or (values.ndim < 3 and name != "hardtanh"):
            return None
        # The upper bound comes first, as in TensorFlow.
        for bound, sign in ((high, -1), (low, 1)):
            if bound is not None:
                lead = sign * (values - bound)
                share = self._above(lead, self._width(lead))
                exact = torch.where(lead >= 0, values, bound)
                values = _valued(exact, share * values + (1 - share) * bound)
        return values

    def _max_pool(self, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        largest = func(*args, **options)
        if not isinstance(largest, torch.Tensor):
            return largest
        names = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode")
        given = dict(zip(names, args, strict=False)) | options
        window = {name: given[name] for name in (*names[1:4], "ceil_mode") if given.get(name)}
        mean = functional.avg_pool2d(args[0], count_include_pad=False, **window)
        if mean.shape != largest.shape:  # An average has no dilation.
            mean = functional.adaptive_avg_pool2d(args[0], largest.shape[-2:])
        share = min(self._softness, 1.0)
        return _valued(largest, (1 - share) * largest + share * mean)

    def _width(self, values: torch.Tensor) -> torch.Tensor:
        usual = values.detach().abs().mean(tuple(range(1, values.ndim)), keepdim=True)
        return self._softness * usual + 1e-20

    @staticmethod
    def _above(values: torch.Tensor, width: torch.Tensor) -> torch.Tensor:
        return 0.5 + 0.5 * functional.softsign(values.detach() / width)


def _bounds(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    """The lower and the upper bound that a function puts on its first argument. None is none."""
    defaults, names = _BOUNDING[name]
    given = dict(zip(names, args[1:], strict=False)) | options
    if name in ("max", "min") and not isinstance(given.get(names[0]), torch.Tensor):
        return None, None  # It reduces along an axis.
    bounds = (given.get(f"{end}_val", given.get(end, defaults.get(end))) for end in ("min", "max"))
    low, high = (None if _is_number(each, -torch.inf, torch.inf) else each for each in bounds)
    return low, high


def _is_number(bound: Any, *numbers: float) -> bool:
    return isinstance(bound, int | float) and bound in numbers
