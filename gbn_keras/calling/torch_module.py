"""A PyTorch module as a source. It runs in PyTorch, and so do its gradients."""

import contextlib
import functools
import itertools
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from keras import ops
from torch.overrides import TorchFunctionMode

from gbn_core.errors import brief
from gbn_core.last_operation import IMAGES, LastOperation, last_operation_of
from gbn_core.source import named_outputs
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.source import Answer, Query, TensorSource, digest_of
from gbn_keras.gradients import SkipPreprocessing, SoftenedActivations, StraightThrough, on_torch

_in_use = threading.RLock()
# Where a caller may have allowed TensorFloat-32 or bfloat16 in place of float32.
_KERNELS = (
    torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn,
    torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn,
)  # fmt: skip


class TorchSource(TensorSource):
    usually_channels_first = has_own_backward = True

    def __init__(self, module: Any) -> None:
        self.module, self.name = module, f"The module {type(module).__name__}"

    def _tensor(self, inputs: np.ndarray) -> torch.Tensor:
        """On the module's device, and in its precision."""
        weights = itertools.chain(self.module.parameters(), self.module.buffers())
        like = next((each for each in weights if each.is_floating_point()), None)
        return (
            torch.tensor(inputs, dtype=torch.float32) if like is None else like.new_tensor(inputs)
        )

    @functools.cached_property
    def _recording_scripts(self) -> list[tuple[torch.nn.Module, Any]]:
        scripts = (m for m in self.module.modules() if isinstance(m, torch.jit.ScriptModule))
        return [(each, found) for each in scripts if (found := on_torch.recording_forward(each))]

    def _outputs(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        with contextlib.ExitStack() as stack:
            if inputs.requires_grad:
                for script, forward in self._recording_scripts:
                    stack.callback(vars(script).__setitem__, "forward", script.forward)
                    vars(script)["forward"] = forward
                stack.enter_context(on_torch.Recording())
            # The module may change its argument in place.
            return named_outputs(self.module(inputs.clone()))

    def _values(self, inputs: torch.Tensor, query: Query) -> torch.Tensor:
        with _Activations() if query.wants_scores else contextlib.nullcontext() as seen:
            outputs = self._outputs(inputs)[query.output]
        scores = None if seen is None else seen.scores_behind(outputs)
        return (outputs if scores is None else scores).reshape(len(inputs), -1).float()

    def run(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        with _evaluating(self.module, records=False):
            tensor = self._tensor(inputs)
            outputs = self._outputs(tensor.byte() if self.takes_bytes else tensor)
        return {
            name: _array(each.float() if each.is_floating_point() else each)
            for name, each in outputs.items()
        }

    def _forward(self, query: Query, inputs: np.ndarray) -> np.ndarray:
        with _evaluating(self.module, records=False):
            values = [_array(self._values(batch, query)) for batch in self._batches(inputs)]
        return np.concatenate(values)[: len(inputs)]

    def _backward(self, query: Query, inputs: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        gradients: list[torch.Tensor] = []
        with _evaluating(self.module):
            for batch, weights in zip(self._batches(inputs), self._batches(upstream), strict=True):
                with on_torch.backward_pass(query.backward, batch.requires_grad_()):
                    values = self._values(batch, query)
                # A module that cuts its gradient has none, and another backward pass may find one.
                is_cut = not values.requires_grad
                found = (
                    [None]
                    if is_cut
                    else torch.autograd.grad(values, batch, weights.float(), allow_unused=True)
                )
                gradients.append(torch.zeros_like(batch) if found[0] is None else found[0])
        return _array(torch.cat(gradients).float())[: len(inputs)]

    def _batches(self, array: np.ndarray) -> tuple[torch.Tensor, ...]:
        size = self.fixed_batch or len(array)
        filled = np.resize(array, (len(array) + -len(array) % size, *array.shape[1:]))
        return tuple(self._tensor(batch) for batch in np.split(filled, len(filled) // size))

    def call(self, inputs: Tensor, query: Query) -> Answer:
        if isinstance(query.backward, SoftenedActivations):
            return Answer(
                self._softened(inputs, query, query.backward.softness), query.wants_scores
            )
        forward, backward = (functools.partial(f, query) for f in (self._forward, self._backward))
        return Answer(backend.call_host(forward, inputs, query.width, backward), query.wants_scores)

    def _softened(self, inputs: Tensor, query: Query, softness: Tensor) -> Tensor:
        """The softness is a tensor of the trace, so it reaches the host as one more column."""
        shape = (-1, *inputs.shape[1:])

        def forward(rows: np.ndarray) -> np.ndarray:
            return self._forward(query, rows[:, :-1].reshape(shape))

        def backward(rows: np.ndarray, upstream: np.ndarray) -> np.ndarray:
            softened = query._replace(backward=SoftenedActivations(float(rows[0, -1])))
            gradient = self._backward(softened, rows[:, :-1].reshape(shape), upstream)
            return np.pad(gradient.reshape(len(rows), -1), [(0, 0), (0, 1)])

        flat = ops.reshape(inputs, (-1, math.prod(shape[1:])))
        rows = ops.concatenate([flat, ops.zeros_like(flat[:, :1]) + softness], axis=1)
        return backend.call_host(forward, rows, query.width, backward)

    def gradient_obstacle(self, inputs: np.ndarray, query: Query) -> str | None:
        try:
            self._backward(query, inputs, np.ones((len(inputs), query.width), "float32"))
            with _evaluating(self.module):
                is_cut = not self._values(
                    self._tensor(inputs).requires_grad_(), query
                ).requires_grad
        except RuntimeError as error:
            return f"taking one failed ({brief(error)})"
        return "it is cut off" if is_cut and not self.hidden_gradients(inputs, query) else None

    def hidden_gradients(self, inputs: np.ndarray, query: Query) -> set[str]:
        found = set()
        for kind in (StraightThrough(), SkipPreprocessing()):
            # A module that leaves PyTorch for NumPy refuses an input that wants a gradient.
            with contextlib.suppress(RuntimeError), _evaluating(self.module):
                images = self._tensor(inputs).requires_grad_()
                with on_torch.backward_pass(kind, images) as mode:
                    if self._values(images, query).requires_grad and mode.applies:
                        found.add(kind.name)
        return found

    def digest(self) -> str:
        module = self.module
        tensors = {**module.state_dict(), **getattr(module, "stored_tensors", {})}.values()
        return digest_of(
            _array(each.float())
            for each in tensors
            if isinstance(each, torch.Tensor) and not each.is_quantized
        )

    def last_operation(self, inputs: np.ndarray, output: str) -> LastOperation:
        def describe(node: Any) -> tuple[str, list[Any]]:
            if getattr(node, "variable", None) is images:
                return IMAGES, []
            before = [each for each, _ in node.next_functions if each is not None]
            return re.sub(r"Backward\d*$", "", type(node).__name__), before

        with _evaluating(self.module):
            images = self._tensor(inputs).requires_grad_()
            last = self._outputs(images)[output].grad_fn
        return "unknown" if last is None else last_operation_of(last, describe)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module, records: bool = True) -> Iterator[None]:
    """Out of training and in true float32, whatever the caller has set for itself.

    Args:
        records: Whether gradients are wanted.
    """
    with _in_use, contextlib.ExitStack() as stack:
        # A module from `torch.export` has no `eval`, and a frozen one no `training`.
        changes: list[tuple[Any, str, Any]] = [
            (m, "training", False) for m in module.modules() if getattr(m, "training", False)
        ]
        changes += [(k, "fp32_precision", "ieee") for k in _KERNELS if k.fp32_precision != "none"]
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(records))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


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
