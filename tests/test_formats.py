"""What users stored with a release opens in every later one. Never regenerate these fixtures."""

import json
import shutil
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import gbn_keras as gbn
from gbn_cli.loading import load_model
from gbn_core.migrations import model_to_resume_with
from tests.commands.tools import history, refused, report, weights
from tests.helpers import ROOT, THREAT, batch, dense_net
from training import compare, run
from training.recipes import from_toml, read_recipe
from training.runs import assembly, checkpoints, pipeline
from training.runs.folder import recipe_for

STORED = ROOT / "tests" / "fixtures" / "format-1"
# Written by release 5935fd8. To keep it small, the three largest kernels were then set to zero.
REMOVED_NAMES = ROOT / "tests" / "fixtures" / "removed-names"


@pytest.fixture
def unfinished(tmp_path):
    """The stored run as it was after its first epoch."""
    folder = shutil.copytree(STORED, tmp_path / "copy") / "run"
    for path in [folder / "report.json", folder / "model.keras", *folder.glob("*/epoch-00002*")]:
        path.unlink()
    return folder


def test_the_gated_model_gives_its_recorded_logits():
    images = np.load(STORED / "data.npz")["x_test"] / np.float32(255)
    classifier = keras.saving.load_model(STORED / "run" / "model.keras")
    np.testing.assert_allclose(classifier(images), np.load(STORED / "logits.npy"), atol=1e-5)
    assert load_model(STORED / "run").metadata.threat == {"linf": 0.15}


def test_the_recipe_and_the_report_open(capsys):
    recipe = read_recipe(STORED / "run" / "config.toml")
    assert (recipe.method, recipe.radii, recipe.averaging) == ("gbn", {"linf": 0.15}, 0.5)
    assert compare.main([str(STORED / "run"), "--format", "csv"]) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("gbn,1,")


def test_the_checkpoint_resumes_to_the_stored_model(unfinished):
    assert run.main(["--out", str(unfinished), "--resume"]) == 0
    assert history(unfinished)[0] == history(STORED / "run")[0]
    # Loosely: on another CPU, rounding can flip an attack's sign, and Adam magnifies that.
    assert np.median(np.abs(weights(unfinished) - weights(STORED / "run"))) < 2e-3


def test_optimizer_state_is_found_by_name_in_whatever_order_keras_lists_it(tmp_path, monkeypatch):
    def with_adam():
        model = gbn.AdversarialModel(dense_net(), THREAT, gbn.methods.RAMP(steps=1))
        model.compile("adam")
        return model

    trained, fresh = with_adam(), with_adam()
    trained.fit(*batch(), verbose=0)
    checkpoints.write(tmp_path, checkpoints.snapshot(trained), checkpoints.Position(""))
    in_pairs = list(fresh.optimizer.variables)
    by_kind = sorted(in_pairs, key=lambda each: "momentum" in each.name)
    with monkeypatch.context() as patch:
        patch.setattr(keras.optimizers.Adam, "variables", by_kind)
        checkpoints.restore(fresh, checkpoints.newest_intact(tmp_path))
    for group in (lambda m: m.optimizer.variables, lambda m: m.memory.optimizer_variables()):
        for expected, found in zip(group(trained), group(fresh), strict=True):
            assert expected.numpy().any() and (expected.numpy() == found.numpy()).all()


def test_a_newer_checkpoint_is_refused_by_name(unfinished, capsys):
    (path,) = unfinished.glob("checkpoints/*")
    np.savez(path, header=np.array(json.dumps({"format": 3})))
    assert f"{path} has format 3" in refused(run.main, capsys, "--out", unfinished, "--resume")


def test_a_saved_adversarial_model_opens_and_trains_on():
    model = keras.saving.load_model(STORED / "adversarial.keras")
    images, labels = batch()
    np.testing.assert_allclose(model(images), np.load(STORED / "adversarial.npy"), atol=1e-5)
    model.fit(images, labels, verbose=0)
    assert (int(model.optimizer.iterations), len(model.gate_accuracies)) == (2, 1)


@pytest.fixture
def with_removed_names(tmp_path):
    return shutil.copytree(REMOVED_NAMES, tmp_path / "copy")


def test_a_run_from_the_removed_model_ends_from_its_own_folder(with_removed_names, monkeypatch):
    monkeypatch.setattr(pipeline, "EXPORTS", {})
    folder = with_removed_names / "run"
    (checkpoint,) = map(np.load, folder.glob("checkpoints/*"))
    assert run.main(["--out", str(folder), "--resume"]) == 0
    for index, weight in enumerate(keras.saving.load_model(folder / "model.keras").variables):
        np.testing.assert_array_equal(weight, checkpoint[f"classifier/{index}"])
    recipe = read_recipe(folder / "config.toml")
    assert (recipe.model, report(folder)["suite"]) == ("pretrained:mnist-1", "standard")
    assert assembly.make_method(recipe).attack == "shrinking-pgd"


def test_without_a_checkpoint_the_removed_model_is_asked_for(with_removed_names, capsys):
    folder = with_removed_names / "run"
    shutil.rmtree(folder / "checkpoints")
    for command in [folder, "--resume"], [folder.parent / "fresh", folder / "config.toml"]:
        assert "git show 5935fd8:" in refused(run.main, capsys, "--out", *command)


@pytest.mark.parametrize("flags", [{}, {"model": "pretrained:cifar10"}])
def test_a_run_from_the_first_cifar10_model_goes_on_with_that_models_layers(tmp_path, flags):
    (tmp_path / "config.toml").write_text('format = 1\nmodel = "pretrained:cifar10"\n')
    recipe = recipe_for(tmp_path, None, flags)
    start = load_model(model_to_resume_with(recipe.model))
    assert start.function.count_params() == 2_791_917  # As that model's card said.
    # Today's model has as many weights, but no pooling in its stem.
    assert any(isinstance(layer, keras.layers.MaxPooling2D) for layer in start.function.layers)
    assert start.metadata.class_names[0] == "airplane"
    with pytest.raises(gbn.InputError, match=r"5935fd8:\S+/cifar10\.keras > cifar10-1\.keras"):
        assembly.starting_model(recipe)
    assert read_recipe(tmp_path / "config.toml").model == "pretrained:cifar10"


def test_a_sweep_goes_on_in_its_own_folders_with_the_removed_models_file(
    with_removed_names, monkeypatch
):
    started = {}
    monkeypatch.setattr(
        pipeline, "run_pipeline", lambda recipe, folder, *_: started.update({folder.name: recipe})
    )
    file = with_removed_names / "mnist-1.keras"
    file.touch()
    sweep = with_removed_names / "sweep"
    assert run.main(["--out", str(sweep), "--resume", "--model", str(file)]) == 0
    assert {name: (each.attack, each.suite, each.model) for name, each in started.items()} == {
        "1-attack=pgd": ("pgd", "standard", str(file)),
        "2-attack=homing": ("shrinking-pgd", "standard", str(file)),
    }


def test_a_recipe_with_the_removed_architecture_builds_the_same_network():
    recipe = from_toml('format = 1\nmodel = "compact_resnet"\nlinf = 0.1', "a recipe")
    data = SimpleNamespace(image_shape=(8, 8, 3), class_names="abc")
    start = assembly.starting_model(recipe)
    model = assembly.make_classifier(recipe, assembly.make_method(recipe), data, start)
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.3, weight.shape))
    # What release 5935fd8 gives with these weights.
    assert (len(model.variables), model.count_params()) == (121, 2_907_645)
    logits = model(random.random((1, 8, 8, 3)))
    np.testing.assert_allclose(logits, [[2.54257, -13.37028, 17.61022]], atol=0.01)


def test_removed_names_are_read_in_a_methods_table_too():
    recipe = from_toml('[with_method.avg]\nattack = "homing"\nsuite = "standard-4"', "a recipe")
    assert recipe.with_method == {"avg": {"attack": "shrinking-pgd", "suite": "standard"}}


def test_a_saved_adversarial_model_gets_its_attacks_new_name():
    model = keras.saving.load_model(REMOVED_NAMES / "adversarial.keras")
    assert model.method.attack == "shrinking-pgd"
