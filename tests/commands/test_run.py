import errno
import hashlib
import html.parser
import os
import shutil
import tomllib

import filelock
import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import gbn_keras as gbn
from benchmarks.manual.packaging import package
from gbn_cli.loading import load_model
from gbn_core.errors import InputError
from gbn_keras.evaluation.runner import Runner
from tests.commands.tools import (
    finish,
    history,
    refused,
    report,
    snapshot,
    start,
    weights,
    write_project,
)
from tests.helpers import lengths
from training import evaluate, predict, run
from training.data import load_data
from training.runs.budget import Forecast
from training.runs.loop import Loop

NAMES = ["<b>=1+1", "bright & right"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for label, name in enumerate(NAMES):
        (folder / name).mkdir()
        for number in range(60):
            pixels = random.integers(0, 150, (32, 40, 3)) + 100 * label
            Image.fromarray(pixels.astype("uint8")).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    """A LeNet from a folder of images, trained in one norm and evaluated in two."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "recipe.toml").write_text(
        "choose = false\nsteps = 2\nbatch_size = 8\nepochs = 4\ncrop = 1\nflip = true\n"
    )
    flags = [
        "--data",
        str(photos),
        "--image-size",
        "16x20",
        "--l2",
        "0.5",
        "--linf",
        "51/255",
        "--train-norms",
        "l2",
    ]
    assert (
        run.main(
            [str(folder / "recipe.toml"), *flags, "--suite", "pgd", "--out", str(folder / "out")]
        )
        == 0
    )
    return folder / "out"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    keras.utils.set_random_seed(0)
    recipe = write_project(folder, 'epochs = 2\nschedule = "constant"\n')
    assert run.main([recipe, "--out", str(folder / "out")]) == 0
    return folder / "out"


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def test_the_run_folder_is_complete_and_consistent(trained, photos):
    names = {path.name for path in trained.iterdir()} - {".lock"}
    assert names == {
        "config.toml", "checkpoints", "history.csv", "model.keras", "model.onnx", "saved_model",
        "report.json", "report.html", "images.csv", "record.json", "record.sqlite",
    }  # fmt: skip
    assert [row["epoch"] for row in history(trained)] == [1, 2, 3, 4]
    assert tomllib.loads((trained / "config.toml").read_text())["precision"] == "float32"
    classifier, summary = keras.saving.load_model(trained / "model.keras"), report(trained)
    assert {layer.num_domains for layer in classifier.layers if hasattr(layer, "num_domains")} == {
        2
    }
    assert {norm: result["radius"] for norm, result in summary["norms"].items()} == {
        "l2": 0.5,
        "linf": 0.2,
    }
    assert any("PGD alone overstates" in note for note in summary["notes"])

    test = load_data(str(photos), (16, 20)).test
    session = onnxruntime.InferenceSession(trained / "model.onnx")
    (logits,) = session.run(["logits"], {"images": test.images(slice(None))})
    assert summary["clean"] == np.mean(logits.argmax(1) == test.labels) > 0.9


def test_the_report_vouches_for_the_onnx_file(trained):
    digest, summary = (
        hashlib.sha256((trained / "model.onnx").read_bytes()).hexdigest(),
        report(trained),
    )
    assert summary["model_sha256"] == digest and digest in (trained / "report.html").read_text()
    count = summary["examples"]
    broken = sum(
        count * (summary["clean"] - each["accuracy"]) for each in summary["norms"].values()
    )
    assert summary["export_check"] == {"images": count, "examples": round(broken), "differing": 0}


@pytest.mark.parametrize("is_near_tie", [True, False])
def test_an_onnx_file_that_answers_otherwise_is_noticed(tiny, copy, tmp_path, is_near_tie):
    """The file turns its logits round for one image, as a tied gate might, or for all."""
    data = np.load(tiny.parent / "data.npz")
    images, model = data["x_test"] / np.float32(255), onnx.load(copy / "model.onnx")
    [logits] = onnxruntime.InferenceSession(copy / "model.onnx").run(["logits"], {"images": images})
    image = images[np.flatnonzero(logits.argmax(1) == data["y_test"])[0]]
    for node in model.graph.node:
        node.output[:] = ["own" if name == "logits" else name for name in node.output]
    make, constants = onnx.helper.make_node, {"image": image, "near": 1e-3 if is_near_tie else 9}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()
    )
    model.graph.node.extend(
        [
            make("Sub", ["images", "image"], ["change"]),
            make("Flatten", ["change"], ["flat"]),
            make("ReduceL2", ["flat"], ["distance"], axes=[1]),
            make("Less", ["distance", "near"], ["is_near"]),
            make("Neg", ["own"], ["turned"]),
            make("Where", ["is_near", "turned", "own"], ["logits"]),
        ]
    )
    onnx.save(model, copy / "model.onnx")
    assert evaluate.main([str(copy), "--suite", "none", "--out", str(tmp_path / "a")]) == 0
    summary, named = report(tmp_path / "a"), "model.onnx" if is_near_tie else "model.keras"
    assert summary["model_sha256"] == hashlib.sha256((copy / named).read_bytes()).hexdigest()
    assert any("does not vouch" in each for each in summary["warnings"]) != is_near_tie
    assert any("on 1 of 20 images" in each for each in summary["notes"]) == is_near_tie
    lost = 0.05 if is_near_tie else 0
    assert summary["clean"] == summary["test_clean"] == pytest.approx(report(tiny)["clean"] - lost)


def test_the_page_stands_alone_and_class_names_stay_text(trained):
    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            links.extend(value for key, value in attributes if key in ("src", "href"))

        def handle_data(self, data):
            texts.append(data.strip())

    links, texts = [], []
    Reader().feed((trained / "report.html").read_text())
    assert links and all(link.startswith("data:image/png") for link in links)
    assert {*NAMES, "How the gates route", f"{report(trained)['union']:.1%}"} <= set(texts)


@pytest.mark.parametrize("model", ["", "model.keras", "model.onnx", "saved_model"])
def test_predict_labels_files_with_every_model_form(trained, photos, capsys, model):
    files = [str(photos / name / "0.png") for name in NAMES]
    assert predict.main([str(trained / model), *files]) == 0
    assert [line.split("\t")[:2] for line in capsys.readouterr().out.splitlines()] == list(
        map(list, zip(files, NAMES, strict=True))
    )


def test_evaluate_repeats_the_runs_report_and_saves_real_examples(trained, tmp_path):
    assert (
        evaluate.main([str(trained), "--suite", "pgd", "--save-examples", "--out", str(tmp_path)])
        == 0
    )
    again, first = report(tmp_path), report(trained)
    assert [again[key] for key in ("norms", "data_digest")] == [
        first[key] for key in ("norms", "data_digest")
    ]
    saved = np.load(tmp_path / "adversarial.npz")
    classifier = keras.saving.load_model(trained / "model.keras")
    is_right = (
        classifier.predict(saved["linf"], batch_size=3, verbose=0).argmax(1) == saved["labels"]
    )
    assert (is_right != saved["linf_broken"]).all()
    assert is_right.mean() == again["norms"]["linf"]["accuracy"] < 1
    assert lengths("linf", saved["linf"], saved["images"]).max() <= 0.2


@pytest.mark.parametrize(
    ("model", "has_twin"), [("model.onnx", False), ("saved_model", False), ("model.onnx", True)]
)
def test_exports_get_every_kind_of_attack(tiny, tmp_path, model, has_twin):
    flags = ["--data", str(tiny.parent / "data.npz"), "--suite", "quick", "--out", str(tmp_path)]
    assert (
        evaluate.main([str(tiny / model), *flags, *(["--twin", str(tiny)] if has_twin else [])])
        == 0
    )
    summary = report(tmp_path)
    assert {row["access"] for row in summary["attacks"]} == {"black-box", "white-box", "gate-aware"}
    assert summary["is_complete"]
    assert summary["union"] <= report(tiny)["union"] + 0.1 < 1


def test_an_interrupted_evaluation_goes_on_where_it_stopped(tiny, tmp_path, monkeypatch, capsys):
    stored, store = [], Runner._store

    def counting(self, stage, job, rows, found):
        store(self, stage, job, rows, found)
        stored.append((stage.norm, stage.name, job.place))
        if len(stored) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "_store", counting)
    command = [str(tiny), "--suite", "pgd", "--l2", "0.7", "--linf", "0.15", "--out"]
    assert evaluate.main([*command, str(tmp_path / "a")]) == 130
    assert evaluate.main([*command, str(tmp_path / "a")]) == 0
    assert len(stored) == len(set(stored)) == 4
    assert evaluate.main([*command, str(tmp_path / "b")]) == 0
    assert report(tmp_path / "a") == report(tmp_path / "b")


def test_the_stored_recipe_repeats_the_run_and_more_epochs_go_on(tiny, copy, tmp_path):
    assert run.main(["--out", str(copy), "--resume", "--epochs", "3"]) == 0
    assert (weights(copy / "after-2-epochs") == weights(tiny)).all()
    assert run.main([str(copy / "config.toml"), "--out", str(tmp_path / "whole")]) == 0
    np.testing.assert_allclose(weights(copy), weights(tmp_path / "whole"), atol=1e-5)
    assert history(copy) == history(tmp_path / "whole") and history(copy)[:2] == history(tiny)


def test_a_folder_is_never_overwritten(copy, capsys):
    before = snapshot(copy)
    assert "holds another run" in refused(run.main, capsys, "--out", copy)
    assert "not empty" in refused(evaluate.main, capsys, copy, "--out", copy)
    line = refused(run.main, capsys, "--out", copy, "--resume", "--seed", 3, "--epochs", 1)
    assert "seed (0 to 3), epochs (2 to 1)" in line
    with filelock.FileLock(copy / ".lock"):
        assert "Another process" in refused(run.main, capsys, "--out", copy, "--resume")
    assert run.main(["--out", str(copy), "--resume"]) == 0
    assert snapshot(copy) == before


def test_changed_images_are_refused_and_the_finished_run_stays(copy, tiny, tmp_path, capsys):
    arrays = dict(np.load(tiny.parent / "data.npz"))
    arrays["x_train"][:3, 0, 0] += 1
    np.savez(tmp_path / "data.npz", **arrays)
    config = copy / "config.toml"
    config.write_text(
        config.read_text().replace(str(tiny.parent / "data.npz"), str(tmp_path / "data.npz"))
    )
    before = snapshot(copy)
    assert "have changed" in refused(run.main, capsys, "--out", copy, "--resume", "--epochs", 3)
    assert snapshot(copy) == before


def test_a_model_for_any_size_keeps_the_runs_size_even_if_it_has_no_onnx_form(
    tmp_path, monkeypatch
):
    def impossible(*arguments):
        raise InputError("No such operator.")

    monkeypatch.setattr("gbn_keras.export.onnx_writer.write", impossible)
    recipe = write_project(tmp_path, 'method = "vanilla"\nepochs = 1\n')
    stack = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
    keras.Sequential([keras.Input((None, None, 1)), *stack]).save(tmp_path / "start.keras")
    out = tmp_path / "out"
    assert run.main([recipe, "--image-size", "4x5", "--suite", "none", "--out", str(out)]) == 0
    assert (
        load_model(out).metadata.image_shape
        == load_model(out / "saved_model").metadata.image_shape
        == (4, 5, 1)
    )
    assert "There is no model.onnx. No such operator." in report(out)["warnings"]


def test_a_cut_checkpoint_is_named_and_the_one_before_is_used(tiny, copy, capsys):
    for name in ("report.json", "model.keras"):
        (copy / name).unlink()
    older, newest = sorted((copy / "checkpoints").iterdir())
    os.truncate(newest, newest.stat().st_size // 2)
    assert run.main(["--out", str(copy), "--resume"]) == 0
    assert f"{newest} is damaged" in capsys.readouterr().err
    np.testing.assert_allclose(weights(copy), weights(tiny), atol=1e-5)

    (copy / "report.json").unlink()
    for path in (older, newest):
        os.truncate(path, 10)
    assert run.main(["--out", str(copy), "--resume"]) == 1
    assert "Every checkpoint" in capsys.readouterr().err


def test_a_full_disk_keeps_the_last_good_state(copy, monkeypatch, capsys):
    def half_written(stream, **arrays):
        stream.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = snapshot(copy / "checkpoints")
    monkeypatch.setattr(np, "savez", half_written)
    line = refused(run.main, capsys, "--out", copy, "--resume", "--epochs", 3, status=1)
    assert "No space left" in line and "--resume" in line
    assert snapshot(copy / "checkpoints") == before


def test_a_nan_loss_stops_the_run_and_spoils_no_checkpoint(tmp_path, capsys):
    recipe = write_project(
        tmp_path, 'optimizer = "sgd"\nweight_decay = 1e9\ncheckpoint_minutes = 0\n'
    )
    assert "NaN" in refused(run.main, capsys, recipe, "--out", tmp_path / "out", status=1)
    kept = [dict(np.load(path)) for path in (tmp_path / "out" / "checkpoints").iterdir()]
    assert kept and all(
        np.isfinite(each[key]).all() for each in kept for key in each.keys() - {"header"}
    )
    assert not (tmp_path / "out" / "model.keras").exists()


def test_fine_tuning_starts_from_the_models_weights(tiny, tmp_path):
    (tmp_path / "gentle.toml").write_text(
        'choose = false\nlearning_rate = 1e-9\nsteps = 1\nlinf = 0.1\nsuite = "none"\nepochs = 1\n'
    )
    flags = [
        "--model",
        str(tiny),
        "--data",
        str(tiny.parent / "data.npz"),
        "--precision",
        "mixed_bfloat16",
    ]
    assert run.main([str(tmp_path / "gentle.toml"), *flags, "--out", str(tmp_path / "out")]) == 0
    before, after = (
        keras.saving.load_model(each / "model.keras") for each in (tiny, tmp_path / "out")
    )
    assert isinstance(after.layers[2], gbn.GatedBatchNormalization)
    assert after.layers[1].compute_dtype == "float32"
    for old, new in zip(before.trainable_weights, after.trainable_weights, strict=True):
        np.testing.assert_allclose(new, old, atol=1e-6)


def test_a_model_named_by_a_relative_path_keeps_its_classes(tiny, tmp_path, monkeypatch):
    """As in a packaged recipe that follows another, whose path is read from the working folder."""
    write_project(tmp_path)
    named = tmp_path / "named.keras"
    package(tiny / "model.keras", named, ["ant", "bee", "cat"])
    recipe = tmp_path / "recipes" / "next.toml"
    recipe.parent.mkdir()
    recipe.write_text(
        'choose = false\ndata = "data.npz"\nmodel = "named.keras"\nsteps = 1\n'
        'linf = 0.1\nlearning_rate = 1e-9\nepochs = 1\nsuite = "none"\n'
    )
    monkeypatch.chdir(tmp_path)
    assert run.main([str(recipe), "--out", "out"]) == 0
    before, after = load_model(named), load_model(tmp_path / "out")
    assert after.metadata.class_names == ("ant", "bee", "cat")
    heads = [each.function.layers[-1].kernel for each in (before, after)]
    np.testing.assert_allclose(*heads, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--linf", "8"], "8/255"),
        (["--l2", "-1"], "8/255"),
        (["--method", "trade"], "Did you mean 'trades'"),
        (["--method", "pgd"], "--train-norms"),
        (["--model", "lenit"], "lenet"),
        (["--data", "./nowhere.npz"], "nowhere.npz"),
        (["--image-size", "8x8", "--model", "lenet"], "at least 16x16"),
        (["--epochs", "0"], "epochs"),
        (["--resume"], "no run"),
        (["nothing.toml"], "paper-mnist"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(tmp_path, capsys, flags, message):
    assert message in refused(run.main, capsys, *flags, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "module", ["training.run", "training.evaluate", "training.predict", "training.compare"]
)
def test_help_does_not_load_tensorflow(module):
    output = finish(start("-X", "importtime", "-m", module, "--help"))
    assert "usage: gbn-" in output and "| tensorflow" not in output and "| keras" not in output


def test_the_margins_are_those_of_the_sample_that_a_budget_leaves(tmp_path, monkeypatch):
    recipe = write_project(tmp_path, 'method = "vanilla"\nbalance = true\nepochs = 1\n')
    data = dict(np.load(tmp_path / "data.npz"))
    np.savez(tmp_path / "data.npz", **data | {"y_train": np.minimum(np.arange(110) // 10, 2)})
    cut, seen = {"train_examples": 50, "to_fit": []}, []

    def noting(loop):
        seen.append((loop.model.class_margins, np.bincount(loop.train.labels)))
        raise KeyboardInterrupt

    monkeypatch.setattr(Forecast, "fitted", lambda _, recipe: recipe.model_copy(update=cut))
    monkeypatch.setattr(Loop, "run", noting)
    assert run.main([recipe, "--minutes", "9", "--out", str(tmp_path / "out")]) == 130
    [(margins, sizes)] = seen
    assert sizes.sum() == 50
    np.testing.assert_allclose(margins, 7 * (sizes**-0.25 - sizes.max() ** -0.25))


def test_a_recipes_erasing_reaches_the_training_images(tmp_path, monkeypatch, capsys):
    seen, of_epoch = [], Loop._batches

    def watched(*arguments, **options):
        for images, labels in of_epoch(*arguments, **options):
            seen.extend(images)
            yield images, labels

    monkeypatch.setattr(Loop, "_batches", watched)
    recipe = write_project(tmp_path, "erase = 1\nepochs = 1\n")
    assert run.main([recipe, "--suite", "none", "--out", str(tmp_path / "run")]) == 0
    assert "erased in 100% of the images" in capsys.readouterr().out
    # Under 1% of the stored pixels are black.
    assert 0.12 < np.mean(np.array(seen) == 0) < 0.25
