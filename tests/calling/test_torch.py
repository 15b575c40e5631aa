import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_keras.attacks.losses import margin
from gbn_keras.calling.wrapped import classifier_of
from tests.calling.tools import (
    IMAGES,
    LABELS,
    LOGITS,
    MEAN,
    STD,
    THREAT,
    channels_first,
    exact_survivors,
    survivors,
)

torch = pytest.importorskip("torch")
nn = torch.nn
FIRST = torch.tensor(IMAGES).permute(0, 3, 1, 2).contiguous()


def dense(scale=1):
    layer = nn.Linear(90, 3, bias=False)
    layer.weight.data = torch.tensor(scale * channels_first().T.copy())
    return layer


class Network(nn.Module):
    def __init__(self, is_batch_fixed=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.attention, self.head = nn.MultiheadAttention(4, 2, batch_first=True), nn.Linear(48, 3)
        self.shift, self.is_batch_fixed = torch.rand(3, 1, 1), is_batch_fixed

    def forward(self, x):
        x = self.stem(x.sub_(self.shift))
        x = torch.cat(x.chunk(2, 1)[::-1], 1).flatten(2).transpose(1, 2)
        x = self.attention(x, x, x)[0] if self.is_batch_fixed else x
        return {"scores": self.head(x.flatten(1)), "largest": x.max(1).values}


def saved(path, module, **options):
    torch.export.save(torch.export.export(module.eval(), (FIRST[:2].clone(),), **options), path)
    return path


@pytest.mark.parametrize(
    "module",
    [
        lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), dense()),
        lambda: nn.Sequential(nn.Flatten(), dense(300), nn.Softmax(1)).double(),
        dense,
    ],
)
def test_a_module_gets_exact_attacks_and_is_left_as_it_was(module):
    module = module()
    assert (survivors(module) == exact_survivors()).all()
    assert all(part.training for part in module.modules())
    assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("form", ["module", "any batch", "unused batch", "fixed batch"])
def test_a_module_and_its_file_give_pytorchs_logits_and_gradients(form, tmp_path):
    module = Network(form == "fixed batch").eval()
    options = {"dynamic_shapes": ({0: torch.export.Dim("n")},)} if form == "any batch" else {}
    model = module if form == "module" else saved(tmp_path / "model.pt2", module, **options)
    wrapped = gbn.wrap(model, mean=MEAN, std=STD, output="scores")
    point = FIRST[:5].clone().requires_grad_()
    mean, std = (torch.tensor(each)[:, None, None] for each in (MEAN, STD))
    logits = module((point - mean) / std)["scores"]
    np.testing.assert_allclose(wrapped(IMAGES[:5]), logits.detach(), atol=1e-5)
    # An attack keeps only a step that raises the margin, which cross-entropy's need not do.
    best = logits.topk(2)
    (best.values[:, 1] - best.values[:, 0]).sum().backward()
    attack = gbn.attacks.PGD("linf", 1e-3, steps=1, step_size=1e-3, random_start=False, loss=margin)
    moves = attack(wrapped, IMAGES[:5], best.indices[:, 0].numpy()) - IMAGES[:5]
    assert (np.sign(moves) == point.grad.sign().permute(0, 2, 3, 1).numpy()).mean() > 0.99


def test_a_module_that_cuts_its_gradient_is_attacked_through_the_cut():
    module = nn.Sequential(nn.Flatten(), dense())
    module.register_forward_hook(lambda module, inputs, outputs: outputs.detach())
    assert (survivors(module) == exact_survivors()).all()


def test_a_module_that_leaves_pytorch_gets_black_box_attacks():
    module = nn.Sequential(nn.Flatten(), dense())
    module.register_forward_pre_hook(lambda module, inputs: torch.tensor(inputs[0].numpy()))
    report = gbn.evaluate(module, IMAGES, LABELS, THREAT, "quick")
    assert "Only black-box" in report.warnings[0] and report.clean == 1 > report.union


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def rewritten(path, change):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_no_pickle_or_text_in_a_file_is_run(tmp_path):
    trap, path = pickle.dumps(Trap(tmp_path / "ran")), tmp_path / "model.pt2"

    def with_traps(name, content):
        if name.endswith("model.json"):
            return json.dumps(json.loads(content) | {"guards_code": [f"open({tmp_path}/ran, 'w')"]})
        return trap if "sample_inputs" in name else content

    saved(path, nn.Sequential(nn.Flatten(), dense()))
    np.testing.assert_allclose(gbn.wrap(rewritten(path, with_traps))(IMAGES), LOGITS, atol=1e-4)
    for old, new, message in [
        (b"torch.ops.aten.linear.default", b"torch.os.system", "calls torch.os.system"),
        (b"torch.os.system", b"torch.ops.aten.save.default", "calls torch.ops.aten.save"),
        (b'"use_pickle": false', b'"use_pickle": true', "as a pickle"),
    ]:
        with pytest.raises(gbn.InputError, match=message):
            gbn.wrap(rewritten(path, lambda _, content, pair=(old, new): content.replace(*pair)))
    (tmp_path / "model.pth").write_bytes(trap)
    with pytest.raises(gbn.InputError, match=r"torch\.export\.save\(torch\.export\.export\("):
        gbn.wrap(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_a_module_is_neither_trained_nor_exported(tmp_path):
    wrapped = gbn.wrap(dense())
    with pytest.raises(gbn.InputError, match="not a Keras model"):
        gbn.AdversarialModel(wrapped, THREAT, "vanilla")
    with pytest.raises(gbn.InputError, match="not a Keras model"):
        gbn.export.to_onnx(wrapped, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "kink",
    [
        nn.ReLU6(True),
        nn.Hardtanh(-2, 3),
        nn.ReLU(True),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.MaxPool2d(2, dilation=2),
        lambda x: (x.clamp_(min=0), x)[1],
        lambda x: torch.max(x, x.flip(1) - 1),
        lambda x: torch.max(x, 1).values,
        lambda x: torch.ops.aten.clamp.default(x, None, 2),
        lambda x: torch.ops.aten.max_pool2d.default(x, [2, 2], []),
    ],
)
def test_a_softened_gradient_without_softness_is_the_true_one(kink):
    from gbn_keras.gradients import SoftenedActivations, on_torch

    point = (8 * torch.randn(2, 3, 4, 4, generator=torch.manual_seed(0))).requires_grad_()
    with on_torch.backward_pass(SoftenedActivations(0.0), point):
        softened = kink(point * 1)
    np.testing.assert_allclose(softened.detach(), kink(point.detach().clone()), atol=1e-6)
    found, expected = (
        torch.autograd.grad(each.sum(), point)[0] for each in (softened, kink(point * 1))
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_wrapped_module_that_gains_a_layer_is_looked_at_anew():
    module = nn.Sequential(nn.Flatten(), dense(300))
    wrapped = gbn.wrap(module)
    assert classifier_of(wrapped, IMAGES).output_type.returns == "logits"
    module.append(nn.Softmax(1))
    np.testing.assert_allclose(
        classifier_of(wrapped, IMAGES).predict_logits(IMAGES) / 300, LOGITS, atol=1e-4
    )


def test_a_head_that_squeezes_its_output_is_read():
    module = nn.Sequential(nn.Flatten(), dense())
    module.register_forward_hook(lambda module, inputs, outputs: outputs[:, :1].sigmoid().squeeze())
    np.testing.assert_allclose(gbn.wrap(module)(IMAGES[:1])[:, 1], LOGITS[:1, 0], atol=1e-4)


class TwoDetectors(torch.nn.Module):
    """Both say no to noise and to blank images, so probes cannot tell them apart."""

    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def forward(self, images):
        halves = [images.chunk(2, axis) for axis in (2, 3)]
        scores = [40 * (first - second).mean((2, 3)) - 20 for first, second in halves]
        return [self.finish(torch.sigmoid(each)) for each in scores]


@pytest.mark.parametrize("finish", [lambda x: x, torch.Tensor.double], ids=["same", "copied"])
def test_the_logits_are_those_of_the_chosen_head(finish):
    images = np.full((4, 8, 8, 1), 0.2, "float32")
    images[:, :4] = 0.8
    classifier = gbn.wrap(TwoDetectors(finish), output=0)
    np.testing.assert_allclose(classifier(images), [[0, 4]] * 4, atol=1e-4)
    report = gbn.evaluate(classifier, images, np.ones(4, int), gbn.ThreatModel(linf=0.06), "pgd")
    assert (report.clean, report.union) == (1, 0)
