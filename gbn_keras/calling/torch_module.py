"""A PyTorch module as a source. It runs in PyTorch, and so do its gradients."""

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gbn_core.endings import IMAGES, Ending, ending_of
from gbn_core.errors import brief
from gbn_core.source import named_outputs
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.source import Answer, Query, TensorSource, digest_of
from gbn_keras.calling.torch_detours import Detour

_in_use = threading.RLock()


class TorchSource(TensorSource):
    usually_channels_first = has_own_detours = True
    _softness = 0.0

    def __init__(self, reference: Callable[[], Any]) -> None:
        self.reference, self._turn = reference, threading.Lock()
        self.name = f"The module {type(reference()).__name__}"

    def _tensor(self, inputs: np.ndarray) -> torch.Tensor:
        """On the module's device, and in its precision."""
        module = self.reference()
        weights = itertools.chain(module.parameters(), module.buffers())
        like = next((each for each in weights if each.is_floating_point()), torch.zeros(()))
        return torch.tensor(inputs, dtype=like.dtype, device=like.device)

    def _outputs(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        with _evaluating(self.reference()) as module:
            # The module may change its argument in place.
            return named_outputs(module(inputs.clone()))

    def _values(self, inputs: torch.Tensor, query: Query) -> torch.Tensor:
        with _Activations() if query.wants_scores else contextlib.nullcontext() as seen:
            outputs = self._outputs(inputs)[query.output]
        scores = None if seen is None else seen.scores_behind(outputs)
        return (outputs if scores is None else scores).reshape(len(inputs), -1).float()

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        with torch.no_grad():
            outputs = self._outputs(self._tensor(inputs))
        return {
            name: _array(each.float() if each.is_floating_point() else each)
            for name, each in outputs.items()
        }

    def _forward(self, query: Query, inputs: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return np.concatenate([_array(self._values(x, query)) for x in self._pieces(inputs)])[
                : len(inputs)
            ]

    def _backward(self, query: Query, inputs: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        gradients: list[torch.Tensor] = []
        with torch.enable_grad():
            for piece, weights in zip(self._pieces(inputs), self._pieces(upstream), strict=True):
                piece.requires_grad_()
                detour = query.detour and Detour(query.detour, piece, self._softness)
                with detour or contextlib.nullcontext():
                    values = self._values(piece, query)
                # A module that cuts its gradient has none, and a detour may find one.
                is_cut = not values.requires_grad
                found = (
                    [None]
                    if is_cut
                    else torch.autograd.grad(values, piece, weights.float(), allow_unused=True)
                )
                gradients.append(torch.zeros_like(piece) if found[0] is None else found[0])
        return _array(torch.cat(gradients).float())[: len(inputs)]

    def _pieces(self, array: np.ndarray) -> tuple[torch.Tensor, ...]:
        size = self.fixed_batch or len(array)
        filled = np.resize(array, (len(array) + -len(array) % size, *array.shape[1:]))
        return tuple(self._tensor(piece) for piece in np.split(filled, len(filled) // size))

    def call(self, inputs: Tensor, query: Query) -> Answer:
        forward, backward = (functools.partial(f, query) for f in (self._forward, self._backward))
        return Answer(backend.call_host(forward, inputs, query.width, backward), query.wants_scores)

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        try:
            self._backward(query, inputs, np.ones((len(inputs), query.width), "float32"))
            with torch.enable_grad():
                is_cut = not self._values(
                    self._tensor(inputs).requires_grad_(), query
                ).requires_grad
        except RuntimeError as error:
            return f"taking one failed ({brief(error)})"
        return "it is cut off" if is_cut and not self.own_detours(inputs, query) else None

    def own_detours(self, inputs: np.ndarray, query: Query) -> set[str]:
        found = set()
        for kind in ("straight-through", "past-front"):
            images = self._tensor(inputs).requires_grad_()
            # A module that leaves PyTorch for NumPy refuses an input that wants a gradient.
            with (
                contextlib.suppress(RuntimeError),
                torch.enable_grad(),
                Detour(kind, images, 0.0) as detour,
            ):
                found |= (
                    {kind}
                    if self._values(images, query).requires_grad and detour.applies
                    else set()
                )
        return found

    @contextlib.contextmanager
    def softened_by(self, softness: float) -> Iterator[None]:
        with self._turn:
            self._softness = softness
            yield

    def digest(self) -> str:
        module = self.reference()
        tensors = {**module.state_dict(), **getattr(module, "stored_tensors", {})}.values()
        return digest_of(
            _array(each.float())
            for each in tensors
            if isinstance(each, torch.Tensor) and not each.is_quantized
        )

    def ending(self, inputs: np.ndarray, output: str) -> Ending:
        images = self._tensor(inputs).requires_grad_()

        def describe(node: Any) -> tuple[str, list[Any]]:
            if getattr(node, "variable", None) is images:
                return IMAGES, []
            before = [each for each, _ in node.next_functions if each is not None]
            return re.sub(r"Backward\d*$", "", type(node).__name__), before

        with torch.enable_grad():
            last = self._outputs(images)[output].grad_fn
        return "unknown" if last is None else ending_of(last, describe)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Inference mode without TensorFloat-32. A module from `torch.export` has no `eval`."""
    with _in_use:
        training = [part for part in module.modules() if part.training]
        flags: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
        coarse = [each for each in flags if torch.cuda.is_initialized() and each.allow_tf32]
        try:
            _set(training, "training", False)
            _set(coarse, "allow_tf32", False)
            yield module
        finally:
            _set(training, "training", True)
            _set(coarse, "allow_tf32", True)


def _set(owners: list[Any], name: str, value: bool) -> None:
    for owner in owners:
        setattr(owner, name, value)


class _Activations(TorchFunctionMode):
    """Keeps what each softmax or sigmoid was given, and what it returned."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and re.match(r"_?(softmax|sigmoid)\b", getattr(func, "__name__", "")):
            self.calls.append((args[0], result))
        return result

    def scores_behind(self, outputs: torch.Tensor) -> torch.Tensor | None:
        """Another head may have run later. Saturated heads are equal, so identity comes first."""
        calls = [each for each in reversed(self.calls) if each[1].numel() == outputs.numel()]
        same = (scores for scores, result in calls if result.data_ptr() == outputs.data_ptr())
        equal = (
            scores
            for scores, result in calls
            if torch.allclose(result.to(outputs).flatten(), outputs.flatten(), 0, 0, equal_nan=True)
        )
        return next(itertools.chain(same, equal), None)
