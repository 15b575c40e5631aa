"""`backend.detours`, for a PyTorch module."""

import re
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_STEPS = ("round", "floor", "ceil", "trunc", "sign")
_FALLING = ("lt", "le", "less")
_AFFINE = re.compile(
    r"(add|sub|mul|div|truediv|rsub|view|reshape|flatten|permute|transpose|contiguous|clone|to"
    r"|float|double|half|squeeze|unsqueeze|dropout)$"
)


def _name(function: Any) -> str:
    """Of `torch.round`, `Tensor.round_`, `Tensor.__gt__` and `aten.round.default` alike."""
    return getattr(function, "__name__", "").partition(".")[0].strip("_")


def _valued(value: torch.Tensor, path: torch.Tensor) -> torch.Tensor:
    """`value`, with the gradient of `path`."""
    return value.detach() + (path - path.detach())


class Detour(TorchFunctionMode):
    """Changes the backward pass of what runs within it.

    Attributes:
        applies: Whether it has found something to go around.
    """

    def __init__(self, kind: str, images: torch.Tensor, softness: float) -> None:
        super().__init__()
        self.kind, self.images, self.softness = kind, images, softness
        self.applies = self._has_entered = self._is_bent = False
        # For a result that has no gradient, the tensor that it follows. Both are kept alive.
        self._follows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, options = _name(func), kwargs or {}
        if not args or not isinstance(args[0], torch.Tensor):
            return func(*args, **options)
        if self.kind == "past-front":
            return self._past_front(name, func, args, options)
        if self.kind == "smoothed":
            return self._smoothed(name, func, args, options)
        return self._straight_through(name, func(*args, **options), args[0])

    def _past_front(self, name: str, func: Any, args: tuple[Any, ...], options: Any) -> Any:
        first = args[0]
        is_image = first.numel() == self.images.numel()
        if name in ("conv2d", "convolution", "linear") and is_image and not self._has_entered:
            self._has_entered, self.applies = True, self._is_bent or not first.requires_grad
            return func(_valued(first, self.images.reshape(first.shape)), *args[1:], **options)
        result = func(*args, **options)
        self._is_bent |= is_image and isinstance(result, torch.Tensor) and not _AFFINE.match(name)
        return result

    def _straight_through(self, name: str, result: Any, first: torch.Tensor) -> Any:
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

    def _smoothed(self, name: str, func: Any, args: tuple[Any, ...], options: Any) -> Any:
        values = args[0]
        if not values.requires_grad or values.ndim < 2:
            return func(*args, **options)
        if name == "max_pool2d" and isinstance(result := func(*args, **options), torch.Tensor):
            share = min(self.softness, 1.0)
            spread = functional.adaptive_avg_pool2d(values, result.shape[-2:])
            return _valued(result, (1 - share) * result + share * spread)
        if name not in ("relu", "relu6", "hardtanh", "sigmoid", "tanh"):
            return func(*args, **options)
        plain = values.detach()
        width = self.softness * plain.abs().mean(tuple(range(1, plain.ndim)), keepdim=True) + 1e-20
        if name in ("sigmoid", "tanh"):
            height = 1.0 if name == "sigmoid" else 2.0
            path = height * torch.sigmoid(values / width.clamp(min=1 / height))
        else:
            given = (
                {"min_val": -1, "max_val": 1}
                | dict(zip(("min_val", "max_val"), args[1:3], strict=False))
                | options
            )
            bounds = {"relu": (0, torch.inf), "relu6": (0, 6)}.get(
                name, (given["min_val"], given["max_val"])
            )
            below, above = (
                torch.nan_to_num(functional.softsign((plain - each) / width), nan=-1.0)
                for each in bounds
            )
            path = values * (below - above) / 2
        # On a copy, since the function may work in place.
        return _valued(func(plain.clone(), *args[1:], **options), path)
