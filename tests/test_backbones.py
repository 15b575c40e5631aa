"""The backbones against a NumPy pass over the same file, and their ways of getting weights."""

import sys

import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

import gbn_keras as gbn
from gbn_keras.models.imagenet_weights import WeightsUnavailable, weights_file
from tests.helpers import batch, write_resnet_file


def numpy_logits(path, images, stages=4, stem_stride=4):
    """PyTorch's ResNet, channels first and in float64, with its depth read from the file."""
    stored = {
        key: value.astype("float64") for key, value in safetensors.numpy.load_file(path).items()
    }

    def windows(x, size, stride, fill=0):
        padded = np.pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, constant_values=fill)
        return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def unit(x, convolution, norm, stride=1):
        kernel = stored[f"{convolution}.weight"]
        x = np.tensordot(windows(x, kernel.shape[-1], stride), kernel, ((1, 4, 5), (1, 2, 3)))
        x = (x - stored[f"{norm}.running_mean"]) / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
        return (x * stored[f"{norm}.weight"] + stored[f"{norm}.bias"]).transpose(0, 3, 1, 2)

    x = ((images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    x = unit(x, "conv1", "bn1", min(stem_stride, 2)).clip(0)
    x = windows(x, 3, 2, -np.inf).max((4, 5)) if stem_stride == 4 else x
    for block in sorted({key[:8] for key in stored if "layer" <= key < f"layer{stages + 1}"}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in stored else (stride, 1)
        y = x
        for number, step in enumerate(strides, 1):
            y = unit(y.clip(0), f"{block}.conv{number}", f"{block}.bn{number}", step)
        if f"{block}.downsample.0.weight" in stored:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).clip(0)
    return x.mean((2, 3)) @ stored["fc.weight"].T + stored["fc.bias"]


@pytest.mark.parametrize(
    ("normalization", "shape", "stride"),
    [
        ("bn", (18, 23, 3), 4),
        ("gbn", (16, 16, 3), 2),
        ("bn", (8, 9, 3), 1),
        ("gbn", (9, 12, 1), 4),
    ],
)
def test_a_file_gives_the_logits_of_the_network_that_it_describes(
    tmp_path, normalization, shape, stride
):
    depth = {"stages": 2, "stem_stride": stride}
    path = write_resnet_file(tmp_path / "w.safetensors", stages=2, classes=7)
    model = gbn.models.backbone(
        "resnet18", shape, 7, normalization, gated_layers=None, weights=path, **depth
    )
    images, _ = batch(3, shape)
    expected = numpy_logits(path, images, **depth)
    np.testing.assert_allclose(model(images), expected, atol=1e-4 * np.abs(expected).max())
    model.save(tmp_path / "m.keras")
    path.unlink()
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "m.keras")(images), model(images)
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_imagenets_logits_are_kept(name):
    try:
        path = weights_file(name, "imagenet")
    except WeightsUnavailable:
        pytest.skip("the model hub cannot be reached")
    images, _ = batch(2, (64, 72, 3))
    model = gbn.models.backbone(name, (64, 72, 3), 1000, "bn")
    np.testing.assert_allclose(model(images), numpy_logits(path, images), atol=1e-3)


def test_other_classes_get_a_new_head_on_the_stored_trunk(tmp_path):
    path = write_resnet_file(tmp_path / "w.safetensors", stages=2, classes=7)
    model = gbn.models.backbone("resnet18", (8, 8, 3), 3, "bn", weights=path, stages=1)
    stored = safetensors.numpy.load_file(path)["layer1.1.conv2.weight"]
    np.testing.assert_array_equal(
        model.get_layer("layer1_1_conv2").kernel, stored.transpose(2, 3, 1, 0)
    )
    assert model.output_shape == (None, 3)


def test_the_robust_weights_give_the_pretrained_models_logits_without_the_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    images, _ = batch(2, (64, 64, 3))
    model = gbn.models.backbone("resnet18", (64, 64, 3), 200, weights="tiny-imagenet")
    expected = gbn.models.pretrained("tiny-imagenet")(images)
    np.testing.assert_allclose(model(images), expected, atol=1e-4)


def test_the_robust_weights_fit_other_images_classes_and_depths():
    options = {"weights": "tiny-imagenet", "stages": 2, "stem_stride": 2}
    model = gbn.models.backbone("resnet18", (20, 30, 1), 3, "bn", **options)
    stored = gbn.models.pretrained("tiny-imagenet")
    for layer in filter(lambda layer: layer.weights, model.layers[:-1]):
        np.testing.assert_equal(layer.get_weights(), stored.get_layer(layer.name).get_weights())
    assert model.output_shape == (None, 3)


def test_wrong_files_are_named(tmp_path):
    good = write_resnet_file(tmp_path / "good.safetensors", stages=1)
    (tmp_path / "cut").write_bytes(good.read_bytes()[:5000])
    cases = [
        ("resnet18", tmp_path / "absent", {}, "there is no file"),
        ("resnet18", tmp_path / "cut", {}, "damaged"),
        ("resnet50", good, {}, "does not hold the weights of resnet50"),
        ("resnet18", good, {"stages": 2}, "layer2.0"),
        ("resnet18", write_resnet_file(tmp_path / "deep", stages=1, blocks=3), {}, "layer1.2"),
        ("resnet18", "tiny-imagenet", {"stages": 4}, "up to 3 stages of resnet18; got 4"),
        ("resnet50", "tiny-imagenet", {}, "got 1 of resnet50"),
        ("resnet19", good, {}, "Did you mean 'resnet18'"),
        ("resnet18", good, {"stages": 5}, "from 1 to 4"),
    ]
    for name, weights, options, message in cases:
        with pytest.raises(gbn.InputError, match=message):
            gbn.models.backbone(name, (8, 8, 3), 2, weights=weights, **{"stages": 1, **options})
    with pytest.raises(gbn.InputError, match="1 or 3 channels"):
        gbn.models.backbone("resnet18", (8, 8, 4), 2, weights=good)


def test_a_download_is_used_again_without_asking_the_hub(tmp_path, monkeypatch):
    path = write_resnet_file(tmp_path / "w", stages=1)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert weights_file("resnet18", "imagenet") == path
