"""A recipe that is packed for another machine trains there, and comes back as a model."""

import json

import numpy as np
import pytest

import gbn_keras as gbn
from benchmarks import packing, stored_images, train_on_jax
from export.loading import load_model
from gbn_keras.layers.inspection import gated_layers

RECIPE = """
choose = false
model = "bandnet"
method = "gbn-hardened"
linf = 0.1
steps = 1
epochs = 2
batch_size = 16
train_examples = 32
validation_examples = 10
validate_every = 3
averaging = 0.5
crop = 1
"""


def packed(folder, *flags):
    (folder.parent / "recipe.toml").write_text(RECIPE)
    recipe = str(folder.parent / "recipe.toml")
    packing.main([recipe, "--data", "mnist-sample", "--folder", str(folder), *flags])
    return folder


@pytest.mark.slow
def test_two_pieces_give_the_model_of_one(tmp_path, monkeypatch):
    monkeypatch.setitem(gbn.methods.METHODS, "plain-twin", None)  # Packing adds it.
    whole, pieces = packed(tmp_path / "whole"), packed(tmp_path / "pieces")
    assert train_on_jax.train(whole)["finished"]
    assert [train_on_jax.train(pieces, minutes=0)["finished"] for _ in range(2)] == [False, True]
    one, two = (
        load_model(packed(each, "--finish") / "model.keras").function for each in (whole, pieces)
    )
    for ours, theirs in zip(one.get_weights(), two.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    fresh = gbn.models.bandnet((28, 28, 1), 10, num_domains=2)
    assert (one.get_layer("bands").kernel.numpy() == fresh.get_layer("bands").kernel.numpy()).all()
    assert gated_layers(one)[-1].beta.numpy().any()
    twin = json.loads((packed(tmp_path / "twin", "--twin") / "job.json").read_text())
    assert twin["method"]["class_name"] == "PlainTwin" and "Gated" not in str(twin["classifier"])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("jpeg_step", "most_error"), [(None, 0), (3, 2)])
def test_images_come_back_in_order(tmp_path, channels, jpeg_step, most_error):
    images = np.random.default_rng(0).integers(256, size=(7, 8, 16, channels), dtype="uint8")
    stored_images.write(tmp_path / "images.npz", images, np.arange(7), jpeg_step)
    found, labels = stored_images.read(tmp_path / "images.npz")
    assert labels.tolist() == list(range(7))
    assert np.sqrt(np.mean(np.square(found - images.astype(float)))) <= most_error


def test_an_epoch_has_each_image_once_shifted_and_perhaps_mirrored():
    images = np.random.default_rng(0).integers(1, 256, size=(200, 4, 5, 2), dtype="uint8")
    job = {"crop": 1, "flip": True, "batch_size": 50, "seed": 0}
    batches, seen, rows = train_on_jax.Augmented(images, np.arange(200), job), set(), []
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    for index in range(len(batches)):
        for image, row in zip(*batches[index], strict=True):
            [change] = [
                (top, left, way)
                for top, left, way in np.ndindex(3, 3, 2)
                if (padded[row, top : top + 4, left : left + 5][:, :: 1 - 2 * way] == image).all()
            ]
            seen.add(change)
            rows.append(row)
    assert len(seen) == 18 and sorted(rows) == list(range(200))
    batches.on_epoch_end()
    assert batches[0][1].tolist() != rows[:50]
