"""A module's true gradient, whatever the module and its caller have switched off."""

import contextlib

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_keras.calling.source import Query
from gbn_keras.calling.wrapped import classifier_of
from tests.calling.tools import IMAGES, LOGITS, channels_first

torch = pytest.importorskip("torch")
from tests.calling.test_torch import FIRST, dense, rewritten, saved  # noqa: E402


class Probe(torch.nn.Module):
    """Half of a linear model runs within `block`, so a gradient is left even if that hides one."""

    def __init__(self, block=contextlib.nullcontext):
        super().__init__()
        self.block, self.layer = block, dense(0.5)

    def forward(self, images):
        with self.block():
            features = torch.zeros_like(images)
            features[:] = images * torch.ones(1)
            half, other = self.layer(features.flatten(1)), features.sum()
        return half + self.layer(images.flatten(1)) + 0 * other


def assert_is_linear(model):
    classifier = classifier_of(model, IMAGES)
    assert classifier.is_differentiable
    np.testing.assert_allclose(classifier.predict_logits(IMAGES), LOGITS, atol=1e-4)
    found = classifier.source._backward(
        Query(classifier.output, 3), FIRST[:3].numpy(), np.eye(3, dtype="float32")
    )
    np.testing.assert_allclose(found.reshape(3, -1), channels_first().T, atol=1e-5)


@pytest.mark.parametrize("form", ["module", "file"])
@pytest.mark.parametrize(
    "block",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", enabled=False)],
    ids=["no_grad", "inference_mode", "autocast"],
)
def test_a_block_in_forward_hides_no_gradient(block, form, tmp_path):
    module = Probe(block)
    assert_is_linear(module if form == "module" else saved(tmp_path / "model.pt2", module))


def test_an_autocast_block_keeps_its_precision_in_a_file(tmp_path):
    module = Probe(lambda: torch.autocast("cpu", torch.bfloat16))
    expected = module(FIRST[:2]).detach().numpy()
    assert np.abs(expected - LOGITS[:2]).max() > 1e-3
    found = gbn.wrap(saved(tmp_path / "model.pt2", module))(IMAGES[:2])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Probe().requires_grad_(False),
        torch.inference_mode()(lambda: Probe()),
        lambda: torch.jit.freeze(torch.jit.trace(Probe().eval(), FIRST)),
    ],
    ids=["fixed weights", "inference weights", "frozen"],
)
def test_a_frozen_module_has_gradients(make):
    assert_is_linear(make())


class ScriptedProbe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.shown = dense(0.75), dense(0.25)

    def forward(self, images):
        flat = images.flatten(1)
        with torch.no_grad():
            part = self.hidden(flat)
        return part + self.shown(flat)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "around",
    [lambda script: script, torch.jit.freeze, lambda script: torch.nn.Sequential(script)],
    ids=["scripted", "frozen", "nested"],
)
def test_a_compiled_no_grad_block_hides_no_gradient(around):
    module = around(torch.jit.script(ScriptedProbe().eval()))
    assert_is_linear(module)
    images = FIRST[:1].clone().requires_grad_()
    [own] = torch.autograd.grad(module(images)[0, 0], images)
    np.testing.assert_allclose(own.flatten(), channels_first()[:, 0] / 4, atol=1e-5)


@pytest.mark.parametrize(
    "state", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_state_does_not_matter(state):
    module = Probe()
    with state():
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        assert_is_linear(module)
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == before


def test_coarse_kernels_are_off_only_during_a_call(request):
    kernels, module, seen = torch.backends.cuda.matmul, Probe(), set()
    request.addfinalizer(lambda: setattr(kernels, "fp32_precision", "none"))
    kernels.fp32_precision = "tf32"
    module.register_forward_pre_hook(lambda *_: seen.add(kernels.fp32_precision))
    assert_is_linear(module)
    assert (seen, kernels.fp32_precision) == ({"ieee"}, "tf32")


def test_a_backward_pass_of_the_modules_own_is_kept():
    class ThroughNumpy(torch.autograd.Function):
        @staticmethod
        def forward(context, images):
            return torch.tensor((images * 1).numpy())

        @staticmethod
        def backward(context, upstream):
            return upstream

    module = Probe()
    module.register_forward_pre_hook(lambda module, inputs: ThroughNumpy.apply(inputs[0]))
    assert_is_linear(module)


@pytest.mark.parametrize(
    "operator", ["from_file.default", "_unsafe_index.Tensor", "_print.default"]
)
def test_an_operator_off_the_list_needs_trust_even_inside_a_block(operator, tmp_path):
    def swapped(name, content):
        return content.replace(b"aten.ones.default", f"aten.{operator}".encode())

    path = rewritten(saved(tmp_path / "model.pt2", Probe(torch.no_grad)), swapped)
    with pytest.raises(gbn.InputError, match=f"calls torch.ops.aten.{operator}.*--trust"):
        gbn.wrap(path)


def test_trust_opens_a_file_with_a_rare_operator(tmp_path):
    module = Probe()
    module.register_forward_hook(lambda module, inputs, logits: logits @ torch.eye(3).inverse())
    with pytest.raises(gbn.InputError, match="inv"):
        gbn.wrap(path := saved(tmp_path / "model.pt2", module))
    assert_is_linear(gbn.wrap(path, trust=True))
