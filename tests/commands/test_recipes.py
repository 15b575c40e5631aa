import resource
import tomllib
import typing
from types import SimpleNamespace

import numpy as np
import pytest

import gbn_keras as gbn
from gbn_core import names
from gbn_core.errors import InputError
from gbn_keras.evaluation.suites import SUITES
from gbn_keras.methods.schedules import SCHEDULES
from tests.commands.tools import finish, start
from tests.helpers import ROOT
from training.recipes import (
    Recipe,
    from_toml,
    overridden,
    packaged_names,
    read_recipe,
    schema,
    sweep_runs,
    to_toml,
)
from training.runs.assembly import make_classifier, make_method


def test_random_recipes_survive_the_round_trip():
    random = np.random.default_rng(0)
    for _ in range(200):
        keys = {
            "seed": int(random.integers(2**31)),
            "data": "".join(random.choice(list("ab \"'\\é\n#="), 6)),
            "l1": float(10 ** random.uniform(-9, 3)),
            "linf": f"{random.integers(1, 255)}/255",
            "steps": {"l1": int(random.integers(1, 99))} if random.random() < 0.5 else 7,
            "random_start": [True, False, random.random()][random.integers(3)],
            "image_size": f"{random.integers(1, 99)}x{random.integers(1, 99)}",
            "method_options": {"beta": random.random()},
        }
        recipe = Recipe(**{key: value for key, value in keys.items() if random.random() < 0.6})
        assert from_toml(to_toml(recipe), "test") == recipe


def test_the_papers_recipes_have_its_settings():
    recipes = {name: read_recipe(name) for name in packaged_names() if name.startswith("paper")}
    settings = {
        (r.model, r.epochs, r.learning_rate, r.weight_decay, *r.radii.values())
        for r in recipes.values()
    }
    assert settings == {
        ("lenet", 40, 0.1, 0, 10, 2, 0.3),
        ("resnet20", 40, 0.01, 0, 12, 0.5, 0.03),
        ("vgg16", 40, 0.01, 0, 12, 0.5, 0.03),
        ("wide_resnet", 40, 0.01, 0, 12, 0.5, 0.03),
        ("resnet34", 20, 0.01, 0.0005, 12, 0.5, 0.03),
    }


@pytest.mark.parametrize("name", ["first-run", "paper-mnist"])
def test_every_method_fits_the_packaged_recipes(name):
    for method, kind in gbn.methods.METHODS.items():
        recipe = overridden(read_recipe(name), {"method": method, "train_norms": ["linf"]})
        assert type(make_method(recipe)) is kind


def test_the_papers_rivals_get_their_own_settings_by_flag_and_in_a_sweep():
    paper = read_recipe("paper-mnist")
    trades, pat = (overridden(paper, {"method": each}) for each in ("trades", "pat"))
    assert (list(trades.training_radii), trades.batch_norm, pat.steps) == (["linf"], False, 10)
    assert overridden(paper, {}).batch_norm
    swept = paper.model_copy(update={"sweep": {"method": ["trades", "pat"]}})
    assert list(sweep_runs(overridden(swept, {})).values()) == [trades, pat]
    flagged = sweep_runs(overridden(swept, {"train_norms": ["l2"]})).values()
    assert [each.train_norms for each in flagged] == [["l2"], ["l2"]]


def built(name):
    recipe = overridden(read_recipe(name), {})
    data = SimpleNamespace(image_shape=(28, 28, 1), class_names=range(10))
    return make_classifier(recipe, make_method(recipe), data, None)


def test_the_published_networks_have_their_sizes_and_first_weights():
    model = built("published-msd")
    assert model.count_params() == 3_274_634
    for layer in filter(lambda layer: layer.weights, model.layers):
        bound = np.prod(layer.kernel.shape[:-1]) ** -0.5
        assert layer.kernel.numpy().std() == pytest.approx(bound / 3**0.5, rel=0.1)
        assert 0.5 * bound < abs(layer.bias.numpy()).max() <= bound


def test_the_kernel_penalty_is_weight_decay_of_the_kernels_alone():
    model = built("published-eat")
    kernels = [each.numpy() for each in model.weights if each.name == "kernel"]
    assert sum(each.size for each in kernels) == pytest.approx(11.16e6, rel=0.01)
    expected = 0.0005 / 2 * sum(np.square(each).sum() for each in kernels)
    assert float(sum(model.losses)) == pytest.approx(expected, rel=1e-4)


def test_the_schema_and_the_manual_know_every_name():
    assert set(names.SUITES) == set(SUITES)
    assert set(typing.get_args(schema.ScheduleName)) == set(SCHEDULES)
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("training.md", "recipes.md"))
    assert [
        key for key in [*Recipe.model_fields, *gbn.methods.METHODS] if f"`{key}`" not in manual
    ] == []


def test_naming_a_radius_replaces_the_threat_and_steps_follow():
    recipe = overridden(read_recipe("paper-mnist"), {"linf": "51/255"})
    assert recipe.radii == {"linf": 0.2}
    assert recipe.step_sizes == pytest.approx({"linf": 0.01 * 2 / 3})


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    text = 'epochs = 2\nlinf = "8/255"\ndata = "images"\n'
    (tmp_path / "images").mkdir()
    (tmp_path / "plain.toml").write_text(text)
    (tmp_path / "windows.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    recipe = read_recipe(tmp_path / "windows.toml")
    assert recipe == read_recipe(tmp_path / "plain.toml")
    assert tomllib.loads(to_toml(recipe))["data"] == str(tmp_path / "images")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs = 2", "`epocs` is unknown. Did you mean `epochs`"),
        ('epochs = "2"', "epochs should be a valid integer"),
        ("epochs = 0", "epochs should be greater"),
        ("linf = 8", "8/255"),
        ("l2 = -1", "8/255"),
        ("l2 = true", "positive number"),
        ("learning_rate = nan", "finite"),
        ('image_size = "big"', "32x32"),
        ('linf = 0.1\ntrain_norms = ["l1"]', "l1, which has no radius"),
        ("steps = { l3 = 1 }", "l1, l2 and linf"),
        ("format = 3\nnovelty = 1", "format 3.*Upgrade"),
        ('schedule = "slow"', "or a list of .epoch, factor. points"),
        ("linf = 0.1\ntrain_radii = { l1 = 2 }", "l1, which has no radius"),
        ("[with_method.msd]\nlinf = 0.1", "cannot change linf"),
        ("[with_method.msd]\nepocs = 2", "In with_method.msd, .*`epocs` is unknown"),
        ("epochs =", "not valid TOML"),
    ],
)
def test_a_bad_recipe_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        from_toml(text, "mine.toml")


def test_a_huge_recipe_is_refused_within_a_memory_and_time_cap(tmp_path):
    with (tmp_path / "huge.toml").open("wb") as stream:
        stream.truncate(2**33)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    process = start("-m", "training.run", "huge.toml", cwd=tmp_path, preexec_fn=cap)
    assert "larger than 1 MiB" in finish(process, status=2)
