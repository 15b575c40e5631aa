"""Hugging Face models, against their own pipelines."""

import json

import numpy as np
import pytest
from PIL import Image

import gbn_keras as gbn
from gbn_core.locating import locate_model
from gbn_core.pixels import published_resize
from gbn_keras.calling.files import open_as
from training import evaluate, predict

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
NAMES = ("ant", "bee", "cat")
_random = np.random.default_rng(0)
PHOTOS = [
    Image.fromarray(_random.integers(0, 256, (*size, 3), "uint8"))
    for size in [(50, 77), (91, 60), (32, 32), (20, 27)]
]


def saved(folder, kind="ConvNext", model="ResNetForImageClassification", **settings):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(NAMES))
    )
    getattr(transformers, model)(config).save_pretrained(folder)
    settings = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    settings.setdefault("size", {"shortest_edge": 32})
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def assert_is_its_own_pipeline(path, name, photos, tolerance):
    metadata = open_as(*locate_model(path))[1]
    resize, (height, width, _) = published_resize(metadata.resize_rule), metadata.image_shape
    images = np.stack([resize.apply(each, height, width) for each in photos])
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    own = transformers.AutoModelForImageClassification.from_pretrained(name)
    expected = own(**inputs).logits.detach().numpy()
    wrapped = gbn.wrap(path)
    np.testing.assert_allclose(wrapped(images), expected, atol=tolerance * np.ptp(expected))
    return wrapped, metadata


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "rule"),
    [
        ("ConvNext", {"crop_pct": 0.8, "resample": 3}, "crop:0.8:bicubic:floor"),
        ("ViT", {"size": SQUARE}, "stretch:1:bilinear:floor"),
        ("DeiT", {"size": [40, 40], "crop_size": SQUARE}, "stretch:0.8:bicubic:floor"),
        ("MobileViT", {"crop_size": SQUARE}, None),
    ],
)
def test_a_folder_is_called_as_its_processor_says(kind, settings, rule, tmp_path):
    folder = saved(tmp_path, kind, **settings)
    wrapped, metadata = assert_is_its_own_pipeline(folder, folder, PHOTOS, 2e-3)
    assert tuple(wrapped.class_names) == NAMES and rule in (None, metadata.resize_rule)
    assert wrapped.source.preprocessing.bgr == (kind == "MobileViT")


def test_what_the_caller_states_wins(tmp_path):
    images, folder = _random.random((2, 32, 32, 3), "float32"), saved(tmp_path)
    own = transformers.AutoModelForImageClassification.from_pretrained(folder)
    expected = own(torch.tensor(images).permute(0, 3, 1, 2)).logits.detach()
    np.testing.assert_allclose(gbn.wrap(folder, scale=1)(images), expected, atol=1e-5)


def test_a_backbone_without_a_trained_head_is_refused(tmp_path):
    with pytest.raises(gbn.InputError, match="no weights for classifier"):
        gbn.wrap(saved(tmp_path, model="ResNetModel"))


def test_an_authors_code_never_runs(tmp_path):
    folder = saved(tmp_path)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.A", "AutoModelForImageClassification": "own.B"}
    (folder / "config.json").write_text(json.dumps(config))
    assert tuple(gbn.wrap(folder, trust=True).class_names) == NAMES
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(gbn.InputError, match="code from the hub, which is never run"):
        gbn.wrap(folder, trust=True)
    assert not (folder / "ran").exists()


def test_pickled_weights_need_trust(tmp_path):
    from safetensors.torch import load_file

    folder, images = saved(tmp_path), _random.random((2, 32, 32, 3), "float32")
    expected = gbn.wrap(folder)(images)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(gbn.InputError, match=r"pickle.*--trust"):
        gbn.wrap(folder)
    np.testing.assert_array_equal(gbn.wrap(folder, trust=True)(images), expected)


@pytest.mark.parametrize("name", ["hf:", "hf:resnet-50", "hf:../up", "hf:a/b/c"])
def test_a_name_needs_its_owner(name):
    with pytest.raises(gbn.InputError, match="hf:OWNER/NAME"):
        gbn.wrap(name)


@pytest.mark.slow
def test_a_model_by_name():
    name = "microsoft/resnet-50"
    try:
        wrapped, metadata = assert_is_its_own_pipeline(f"hf:{name}", name, PHOTOS[:2], 0.01)
    except gbn.InputError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("The model hub is out of reach.")
    assert metadata.resize_rule == "crop:0.875:bicubic:floor"
    assert wrapped.class_names[1] == "goldfish, Carassius auratus"


def test_a_long_strip_is_cut_without_scaling_all_of_it():
    strip = np.zeros((2, 4_000_000), "uint8")
    strip[:, 1_999_990:2_000_010] = 200
    found = published_resize("crop:0.875:bicubic:floor").apply(Image.fromarray(strip), 224, 224)
    np.testing.assert_array_equal(found, np.full((224, 224), 200))


def test_the_commands_take_it_by_name(tmp_path, monkeypatch, capsys):
    folder = saved(tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    monkeypatch.chdir(tmp_path)
    for photo, name in zip(PHOTOS, NAMES, strict=False):
        (tmp_path / "data" / name).mkdir(parents=True)
        photo.save(tmp_path / "data" / name / "photo.png")
    assert predict.main(["hf:some/model", "data"]) == 0
    expected = transformers.pipeline("image-classification", str(folder))(PHOTOS[:3], top_k=1)
    found = [line.split("\t")[1:] for line in capsys.readouterr().out.splitlines()]
    for (name, probability), [own] in zip(found, expected, strict=True):
        assert (name, float(probability)) == (own["label"], pytest.approx(own["score"], abs=2e-3))
    flags = ["--data", "data", "--linf", "4/255", "--suite", "none", "--surrogate", "hf:some/model"]
    assert evaluate.main(["hf:some/model", *flags]) == 0
