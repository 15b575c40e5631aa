"""A run that names only its data: what is chosen, what flags override, and what is kept."""

import math
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import keras
import numpy as np
import pytest
from keras import layers

import gbn_keras as gbn
from gbn_core.metadata import Metadata
from gbn_keras.calling.keras_file import save_keras
from tests.commands.tools import history, refused, report, weights, write_project
from tests.data.helpers import noise, save_folder, save_image, save_npz
from tests.helpers import write_resnet_file
from training import run
from training.choices import completed
from training.cluster import Cluster
from training.data import load_data
from training.recipes import Recipe, left_to_the_clock, read_recipe, sweep_runs
from training.runs import assembly, memory, pipeline, progress
from training.runs.announcement import describe_model
from training.runs.budget import Forecast, examples_left
from training.runs.folder import recipe_for, remaining, store_recipe
from training.runs.timing import AttackTiming, TrainingTiming


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)


def folder_of(root, shape, count=12):
    save_folder(root / "images", [f"{n % 2}/{n}.png" for n in range(count)], shape)
    return str(root / "images")


def choice(data, recipe=None, **flags):
    wanted = recipe_for(Path("no run"), recipe, flags | {"data": data})
    return completed(wanted, Cluster(), [])[0]


@pytest.mark.parametrize(
    ("stored", "size"),
    [
        ((90, 130, 3), [64, 64]),
        ((32, 40, 3), [32, 40]),
        ((70, 70), [64, 64]),
        ((16, 1024, 3), [8, 512]),
    ],
)
def test_photos_get_a_backbone_and_radii_for_their_size(tmp_path, stored, size):
    recipe = choice(folder_of(tmp_path, stored))
    values = math.prod(size) * math.prod(stored[2:])
    assert (recipe.model, recipe.image_size, recipe.minutes) == ("resnet18", size, 20)
    assert (recipe.method, recipe.suite, recipe.resize) == ("fast", "standard", "stretch")
    expected = np.array([values / 8, 0.3 * values**0.5, 1]) * 4 / 255
    np.testing.assert_allclose(list(recipe.radii.values()), expected)


@pytest.mark.parametrize(("side", "stride", "last_map"), [(32, 2, 4), (33, None, 3)])
def test_small_photos_get_a_stem_that_keeps_their_detail(tmp_path, side, stride, last_map):
    data = folder_of(tmp_path, (side, side, 3))
    recipe = choice(data, weights="none")
    model = assembly.make_classifier(recipe, assembly.make_method(recipe), load_data(data), None)
    assert (recipe.stem_stride, model.layers[-2].input.shape[1]) == (stride, last_map)
    assert choice(data, stem_stride=4).stem_stride == 4


@pytest.mark.parametrize(
    ("side", "flags", "optimizer"),
    [
        (32, {}, "muon"),
        (32, {"weights": "imagenet"}, "muon"),
        (32, {"model": "resnet18"}, "muon"),
        (32, {"model": "resnet20"}, "adam"),
        (33, {}, "muon"),
        (33, {"weights": "imagenet"}, "adam"),
        (32, {"weights": "none"}, "adam"),
        (32, {"optimizer": "adam"}, "adam"),
        (32, {"method": "certified"}, "adam"),
    ],
)
def test_muon_is_chosen_by_the_start_and_the_size(tmp_path, side, flags, optimizer):
    assert choice(folder_of(tmp_path, (side, side, 3)), **flags).optimizer == optimizer


@pytest.mark.parametrize(
    ("side", "flags", "share"),
    [(64, [], 0.5), (64, ["--erase", "0"], 0), (64, ["--optimizer", "adam"], 0), (32, [], 0)],
)
def test_larger_photos_are_partly_erased_from_the_robust_weights(
    tmp_path, monkeypatch, side, flags, share
):
    recipes = []
    monkeypatch.setattr(pipeline, "run_pipeline", lambda recipe, *_: recipes.append(recipe))
    data = folder_of(tmp_path, (side, side, 3))
    assert run.main(["--data", data, "--out", str(tmp_path / "run"), *flags]) == 0
    assert [each.erase for each in recipes] == [share]


@pytest.mark.parametrize("method", ["fast", "gbn-fast", "eat"])
@pytest.mark.parametrize(("epochs", "is_long"), [(5000, False), (5001, True)])
def test_a_long_fast_run_takes_dense_l1_steps_and_keeps_them(tmp_path, method, epochs, is_long):
    data = folder_of(tmp_path, (16, 16, 3))
    store_recipe(tmp_path, choice(data, method=method, epochs=epochs, batch_size=1000))
    trained_with = assembly.make_method(read_recipe(tmp_path / "config.toml"))
    assert getattr(trained_with, "dense_l1", False) == (is_long and method != "eat")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", (True, 2, 1.0)),
        ("noise = 2.0", (True, 2, 2.0)),
        ("dense_l1 = false", (False, 3, 1.0)),
        ("l1_steps = 1", (False, 1, 1.0)),
    ],
)
def test_a_recipes_own_options_stand_in_a_long_run(tmp_path, given, expected):
    path = tmp_path / "long.toml"
    path.write_text(f'format = 2\nmethod = "fast"\nepochs = 9000\n[method_options]\n{given}\n')
    data = folder_of(tmp_path, (16, 16, 3))
    recipe = choice(data, str(path))
    method = assembly.make_method(recipe)
    assert (method.dense_l1, method.l1_steps, method.noise) == expected
    store_recipe(tmp_path, recipe)
    assert recipe_for(tmp_path, str(path), {"data": data}) == recipe
    path.write_text(path.read_text() + "reach = 0.5\n")
    with pytest.raises(gbn.InputError, match="changed settings: method_options"):
        recipe_for(tmp_path, str(path), {"data": data})


@pytest.mark.parametrize(("name", "is_bound"), [("tiny-imagenet", True), ("mnist", False)])
def test_a_run_names_the_terms_of_the_packaged_model_that_it_starts_from(name, is_bound):
    recipe, classifier = Recipe(model=f"pretrained:{name}"), gbn.models.pretrained(name)
    text = describe_model(recipe, classifier, gbn.methods.Fast())
    assert ("for research only" in text) == is_bound


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ({}, "tiny-imagenet"),
        ({"weights": "auto", "stages": 2, "method": "gbn-fast"}, "tiny-imagenet"),
        ({"weights": "imagenet"}, "imagenet"),
        ({"stages": 4}, "imagenet"),
        ({"image_size": 65}, "imagenet"),
        ({"method": "vanilla"}, "imagenet"),
    ],
)
def test_photos_start_from_the_robust_weights_where_those_fit(tmp_path, flags, weights):
    assert choice(folder_of(tmp_path, (70, 70, 3)), **flags).weights == weights


def test_digits_get_gates_and_several_attack_steps():
    recipe = choice("mnist-sample")
    assert (recipe.model, recipe.method, recipe.gates) == ("lenet", "gbn-hardened", "pooled")
    assert (recipe.radii, recipe.flip) == ({"l1": 10, "l2": 2, "linf": 0.3}, False)


def test_small_grey_images_are_photos_and_get_several_steps_only_at_large_radii(tmp_path):
    data = folder_of(tmp_path, (28, 28))
    assert (choice(data).linf, choice(data).method) == (4 / 255, "fast")
    assert choice(data, linf="0.3").method == "gbn-hardened"


def test_the_method_suits_the_radii_that_robustness_gives(tmp_path):
    data = folder_of(tmp_path, (28, 28))
    recipe = choice(data, robustness=3.0)
    assert (recipe.linf, recipe.method, recipe.gates) == (4 / 255, "gbn-hardened", "pooled")
    assert assembly.make_method(recipe).robustness == 3
    with pytest.raises(gbn.InputError, match="`robustness` of 4 takes the linf radius beyond 1"):
        choice(data, robustness=4.0, linf="0.3")


def test_unequal_classes_are_balanced(tmp_path):
    assert choice(save_npz(tmp_path, y_train=np.minimum(np.arange(12), 2))).balance
    assert not choice(save_npz(tmp_path)).balance


def test_a_rare_class_is_not_drawn_until_it_is_known_by_heart(tmp_path):
    arrays = {"x_train": noise(100, 6, 8, 3), "y_train": np.arange(100) < 10, "y_test": np.ones(6)}
    # An epoch draws each of its 10 images five times.
    assert choice(save_npz(tmp_path, **arrays)).epochs == 30 / 5


def test_a_recipes_missing_keys_are_chosen_as_missing_flags_are(tmp_path):
    data, path = folder_of(tmp_path, (40, 40, 3)), tmp_path / "recipe.toml"
    path.write_text('model = "resnet18"\nepochs = 2\n')
    recipe = choice(data, str(path))
    assert recipe == choice(data, model="resnet18", epochs=2) and not recipe.is_open
    store_recipe(tmp_path, recipe)
    assert recipe_for(tmp_path, str(path), {"data": data}) == recipe
    with pytest.raises(gbn.InputError, match="linf"):
        recipe_for(tmp_path, str(path), {"data": data, "linf": "0.1"})


def test_a_recipe_of_format_1_keeps_its_defaults_and_its_run_keeps_its_data_rules(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('format = 1\nmethod = "ramp"\n')
    again, fresh = (recipe_for(each, str(path), {}) for each in (tmp_path, tmp_path / "new"))
    assert (again.data_rules, fresh.data_rules) == (1, 2)
    assert again.resize == "center-crop-bilinear" and assembly.make_method(again).projection
    for recipe in (again, fresh):
        assert (recipe.linf, recipe.suite, recipe.is_open) == (0.3, "quick", False)
    store_recipe(tmp_path, again)
    assert recipe_for(tmp_path, None, {}) == again


def test_the_later_runs_of_a_sweep_of_format_1_keep_its_data_rules(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('format = 1\n[sweep]\nmethod = ["avg", "ramp"]\n')
    name, planned = sweep_runs(recipe_for(tmp_path, str(path), {})).popitem()
    pending = remaining(tmp_path / name, planned)
    assert pending.data_rules == 1 and assembly.make_method(pending).projection


def test_the_table_of_a_chosen_method_applies_and_flags_win_over_it(tmp_path):
    data, path = folder_of(tmp_path, (8, 8, 3)), tmp_path / "recipe.toml"
    path.write_text('epochs = 2\n[with_method."fast gbn-fast"]\nepochs = 7\ncrop = 3\n')
    recipe = choice(data, str(path), crop=0)
    assert (recipe.epochs, recipe.crop, recipe.with_method) == (7, 0, None)
    store_recipe(tmp_path, recipe)
    assert recipe_for(tmp_path, str(path), {"data": data, "crop": 0}) == recipe


@pytest.mark.parametrize(("scale", "rate"), [(0, 0.001), (0.04, 0.002), (0.16, 0.008), (3, 0.008)])
def test_a_defended_model_with_small_weights_gets_a_lower_rate(tmp_path, scale, rate):
    kernels = {"kernel_initializer": keras.initializers.Constant(-scale)}
    stack = [layers.Conv2D(4, 3, **kernels), layers.Conv2D(4, 3, **kernels), layers.Flatten()]
    classifier = keras.Sequential([keras.Input((16, 16, 3)), *stack, layers.Dense(2)])
    data, model = folder_of(tmp_path, (16, 16, 3)), str(tmp_path / "model.keras")
    save_keras(classifier, Path(model), Metadata(threat={"linf": 0.01}))
    classifier.save(tmp_path / "own.keras")
    assert choice(data, model=str(tmp_path / "own.keras")).learning_rate == 0.008
    assert choice(data, model=model).learning_rate == rate
    assert choice(data, model=model, learning_rate=0.5).learning_rate == 0.5
    for method, expected in (("fast", rate), ("vanilla", 0.008)):
        store_recipe(tmp_path, Recipe(method=method))
        assert choice(data, model=str(tmp_path)).learning_rate == expected


def test_a_model_of_other_classes_gets_a_new_last_layer_and_keeps_the_rest(tmp_path):
    source = folder_of(tmp_path, (32, 32, 3))
    recipe = choice(source, model="pretrained:cifar10")
    start, method = assembly.starting_model(recipe), assembly.make_method(recipe)
    classifier = assembly.make_classifier(recipe, method, load_data(source), start)
    assert (
        gbn.AdversarialModel(classifier, gbn.ThreatModel(**recipe.radii), method).num_classes == 2
    )
    for old, new in zip(start.function.weights[:-2], classifier.weights[:-2], strict=True):
        np.testing.assert_array_equal(old, new)


def test_flags_win_over_choices(tmp_path):
    data = folder_of(tmp_path, (90, 90, 3))
    flags = {
        "model": "lenet",
        "method": "eat",
        "epochs": 20,
        "flip": False,
        "crop": 0,
        "examples": 3,
    }
    recipe = choice(data, image_size="32x32", linf="8/255", **flags)
    assert recipe.model_dump(include=set(flags)) == flags
    assert (recipe.radii, recipe.image_size, recipe.minutes) == ({"linf": 8 / 255}, [32, 32], None)
    named = choice(data, model="resnet50", minutes=5.0, epochs=2)
    assert (named.weights, named.stages) == (None, None)
    assert named.to_fit == ["examples", "train_examples", "validate_every"]


def test_a_gated_model_to_fine_tune_keeps_its_gates_and_size(tmp_path):
    gbn.models.lenet((16, 20, 3), 2).save(tmp_path / "start.keras")
    recipe = choice(folder_of(tmp_path, (40, 40, 3)), model=str(tmp_path / "start.keras"))
    assert (recipe.method, recipe.balance, recipe.image_size) == ("gbn-fast", False, [16, 20])


@pytest.fixture
def small_flags(tmp_path):
    data = folder_of(tmp_path, (16, 16, 3), count=60)
    return ["--data", data, "--stages", "1", "--out", str(tmp_path / "run")]


@pytest.mark.slow
def test_a_run_fits_its_minutes_and_resumes(small_flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    flags = [
        *small_flags,
        "--minutes",
        "0.01",
        "--weights",
        "none",
        "--batch-size",
        "4",
        "--suite",
        "pgd",
        "--linf",
        "0.1",
    ]
    assert run.main(flags) == 0
    said = capsys.readouterr().out
    before, _, _ = said.partition("Epoch 1/")
    for text in ("from nothing", "Estimated time", "cannot be cut to 0.01", "resnet18"):
        assert text in before
    stored = read_recipe(tmp_path / "run" / "config.toml")
    assert (stored.weights, stored.epochs, stored.train_examples) == ("none", 3, 4)
    assert report(tmp_path / "run")["examples"] == 8 and (tmp_path / "run" / "model.onnx").exists()

    assert run.main([*flags, "--resume"]) == 0
    assert "is finished" in capsys.readouterr().out
    assert "minutes (0.01 to 9.0)" in refused(run.main, capsys, *flags, "--resume", "--minutes", 9)


@pytest.mark.slow
def test_a_run_goes_on_without_its_weights_file(small_flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    path = write_resnet_file(tmp_path / "w.safetensors", stages=1)
    flags = [*small_flags, "--weights", str(path), "--suite", "none", "--method", "gbn-fast"]
    assert run.main([*flags, "--epochs", "4"]) == 0
    said = capsys.readouterr().out
    assert "Each gate's accuracy" in said and "1/2 - loss" in said
    assert len(report(tmp_path / "run")["gate_accuracies"]) == 1
    path.unlink()
    assert run.main(["--out", str(tmp_path / "run"), "--resume", "--epochs", "5"]) == 0
    validated = [not math.isnan(row["val_union_accuracy"]) for row in history(tmp_path / "run")]
    assert validated == [False, True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], ["--model", "resnet18", "--weights", "tiny-imagenet"]])
def test_a_run_from_the_robust_weights_needs_no_hub_and_resumes(
    tmp_path, monkeypatch, capsys, start
):
    monkeypatch.setattr(pipeline, "EXPORTS", {})
    data, folder = folder_of(tmp_path, (8, 8, 3), count=30), tmp_path / "run"
    flags = ["--data", data, *start, "--linf", "0.01"]
    flags += ["--learning-rate", "1e-6", "--suite", "none", "--out", str(folder), "--resume"]
    for epochs in "12":
        assert run.main([*flags, "--epochs", epochs]) == 0
    assert "for research only" in capsys.readouterr().out
    trained, packaged = (
        model.get_layer("layer3_1_conv2").kernel
        for model in (
            keras.saving.load_model(folder / "model.keras"),
            gbn.models.pretrained("tiny-imagenet"),
        )
    )
    np.testing.assert_allclose(trained, packaged, atol=1e-4)


@pytest.mark.slow
def test_timing_a_run_leaves_its_weights_as_they_would_be(tmp_path):
    recipe = write_project(tmp_path, "epochs = 2\n")
    for name, flags in (("plain", []), ("timed", ["--minutes", "600"])):
        assert run.main([recipe, "--suite", "none", "--out", str(tmp_path / name), *flags]) == 0
    np.testing.assert_array_equal(weights(tmp_path / "timed"), weights(tmp_path / "plain"))
    again = [recipe, "--suite", "none", "--minutes", "600", "--out", str(tmp_path / "timed")]
    assert run.main([*again, "--resume"]) == 0


def test_bad_images_and_flags_are_one_line_and_leave_nothing(
    small_flags, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(memory, "available_memory", lambda: 2**30)
    for flags, message in [
        (["--minutes", "0"], "minutes should be greater than 0"),
        (["--weights", "nowhere.safetensors"], "there is no file"),
        (["--weights", "imagenet"], "--weights none"),
        (["--weights", "none", "--image-size", "600", "--batch-size", "64"], "Lower --batch-size"),
        (["--model", "lenet"], "stages is for the models"),
    ]:
        assert message in refused(run.main, capsys, *small_flags, *flags)
    (tmp_path / "images" / "0" / "0.png").write_bytes(b"not an image")
    assert run.main(small_flags) == 2 and "0/0.png" in capsys.readouterr().err
    for name in "ab":
        save_image(tmp_path / "one" / name / "0.png", noise(8, 8, 3, seed=ord(name)))
    assert "too few" in refused(run.main, capsys, *small_flags, "--data", tmp_path / "one")
    assert not (tmp_path / "run").exists()


def test_arrays_with_other_channels_train_from_nothing(tmp_path):
    data = save_npz(tmp_path, x_train=noise(12, 6, 8, 4), x_test=noise(6, 6, 8, 4, seed=1))
    assert choice(data).weights == "none"


ATTACKS = AttackTiming(gradient=0, trace=0, setup=30, by_norm={"linf": 2 / 0.6})
FORECAST = Forecast(TrainingTiming(0, 0.01, 0.1, 0, 10), ATTACKS, 20, 2000, 100, 1000, 5)
OPEN = Recipe(epochs=50, examples=300, linf=0.1, to_fit=["validate_every"])


@pytest.mark.parametrize("minutes", [2, 5, 20, 200])
@pytest.mark.parametrize("images", [100, 2000, 10**6])
def test_a_plan_fills_its_minutes_and_does_not_pass_them(minutes, images):
    forecast = replace(FORECAST, train_images=images)
    plan = forecast.fitted(left_to_the_clock(OPEN.model_copy(update={"minutes": minutes}), {}))
    seconds = (
        60
        + plan.epochs * (plan.train_examples or images) * 0.01
        + math.ceil(plan.epochs / plan.validate_every) * 10
        + forecast.examples(plan) * 2
    )
    assert forecast.seconds(plan) == pytest.approx(seconds) and seconds <= 60 * minutes
    assert seconds > 50 * minutes or forecast.examples(plan) == 300
    assert plan.to_fit == ["examples"] and (plan.train_examples is None or plan.epochs == 3)


def test_slow_attacks_do_not_crowd_out_training():
    forecast = replace(FORECAST, attacks=replace(ATTACKS, setup=1000))
    plan = forecast.fitted(left_to_the_clock(OPEN.model_copy(update={"minutes": 10}), {}))
    seconds = plan.epochs * 2000 * 0.01 + math.ceil(plan.epochs / plan.validate_every) * 10
    assert plan.train_examples is None and 110 < seconds <= 0.25 * 600


def test_the_attacks_take_the_time_that_is_left():
    recipe = OPEN.model_copy(update={"minutes": 10, "to_fit": ["examples"]})
    rows = [{"val_clean_accuracy": 1.0, "val_linf_accuracy": 0.25}]
    counts = [examples_left(recipe, ATTACKS, elapsed, rows, 1000) for elapsed in (0, 427.5, 900)]
    assert counts == [300, 100, 8]
    assert examples_left(recipe.model_copy(update={"to_fit": []}), ATTACKS, 900, rows, 1000) == 300


def test_sgd_does_not_get_adams_decay(tmp_path):
    assert choice(save_npz(tmp_path), optimizer="sgd").weight_decay == 0.0005


@pytest.mark.parametrize(("is_nested", "gates"), [(False, "noise"), (True, "pooled")])
def test_a_model_of_any_size_or_nesting_gets_gates_that_it_can_hold(tmp_path, is_nested, gates):
    trunk = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.GlobalAveragePooling2D()]
    trunk = [keras.Sequential(trunk)] if is_nested else trunk
    head = [layers.BatchNormalization(), layers.Dense(3)]
    keras.Sequential([keras.Input((None, None, 3)), *trunk, *head]).save(tmp_path / "own.keras")
    source = save_npz(tmp_path)
    recipe = choice(source, model=str(tmp_path / "own.keras"), method="gbn-hardened")
    method, start = assembly.make_method(recipe), assembly.starting_model(recipe)
    classifier = assembly.make_classifier(recipe, method, load_data(source), start)
    images = noise(2, 9, 7, 3) / np.float32(255)
    np.testing.assert_allclose(classifier(images), start.function(images), atol=1e-5)
    assert recipe.gates == gates


def test_a_sweep_with_minutes_keeps_its_test_images_and_can_grow(tmp_path):
    (tmp_path / "sweep.toml").write_text("[sweep]\nseed = [0]\n")
    first = recipe_for(tmp_path, str(tmp_path / "sweep.toml"), {"minutes": 2.0})
    assert first.to_fit == ["epochs", "train_examples"]
    store_recipe(tmp_path, first)
    ((name, planned),) = sweep_runs(first).items()
    (tmp_path / name).mkdir()
    store_recipe(tmp_path / name, planned.model_copy(update={"train_examples": 500, "to_fit": []}))
    (longer,) = sweep_runs(recipe_for(tmp_path, None, {"epochs": 9})).values()
    pending = remaining(tmp_path / name, longer)
    assert (pending.epochs, pending.train_examples) == (9, 500)


def test_a_run_of_an_earlier_cifar10_recipe_goes_on_under_its_name(tmp_path):
    earlier = {"version": 1, "method": "gbn-fast", "stem_stride": None, "epochs": 36}
    store_recipe(
        tmp_path, recipe_for(tmp_path, "pretrained-cifar10", {}).model_copy(update=earlier)
    )
    assert (
        recipe_for(tmp_path, "pretrained-cifar10", {}).model_dump(include=set(earlier)) == earlier
    )


def test_a_run_of_format_1_goes_on_under_a_recipe_that_spells_out_its_options(tmp_path):
    from training.recipes import to_toml

    name, options = str(tmp_path / "recipe.toml"), {"reach": 1.25}
    (tmp_path / "recipe.toml").write_text(
        'format = 2\nchoose = false\nmethod = "fast"\n'
        "method_options = { reach = 1.25, l1_steps = 1, highest_spike = 0.5 }\n"
    )
    then = recipe_for(tmp_path, name, {}).model_copy(update={"method_options": options})
    text = to_toml(then).replace("format = 2", "format = 1").replace("data_rules = 2\n", "")
    (tmp_path / "config.toml").write_text(text)
    assert recipe_for(tmp_path, name, {}).method_options == options
    # Under today's format, the same options mean other defaults.
    (tmp_path / "config.toml").write_text(to_toml(then))
    with pytest.raises(ValueError, match="changed settings: method_options"):
        recipe_for(tmp_path, name, {})


def test_a_run_without_clean_examples_shows_no_accuracy_for_them(small_flags, tmp_path, capsys):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('method = "fast"\nmethod_options = { clean_share = 0 }\nweights = "none"\n')
    assert run.main([str(recipe), *small_flags, "--epochs", "1", "--suite", "none"]) == 0
    said = capsys.readouterr().out
    assert " linf_accuracy" in said and " clean_accuracy" not in said
