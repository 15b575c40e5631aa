"""The manual's code runs, and what it points to exists."""

import functools
import importlib
import re
import shlex
import tomllib

import keras
import numpy as np
import onnxruntime
import pytest

import gbn_keras as gbn
from benchmarks.manual.tables import PAGES, RESULTS, rebuilt
from tests.helpers import ROOT
from training.data import load_data
from training.recipes import Recipe, from_toml, overridden, read_recipe

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def check_readme(names):
    assert names["report"].examples == 4
    images = names["x_test"][..., None].astype("float32") / 255
    [logits] = onnxruntime.InferenceSession("model.onnx").run(["logits"], {"images": images})
    np.testing.assert_allclose(logits, names["classifier"](images), atol=1e-4)


def check_training(names):
    assert set(names["history"].history) == {"loss", "clean_accuracy", "linf_accuracy"}
    assert int(names["model"].optimizer.iterations) == 4
    assert np.isfinite(names["history"].history["loss"]).all()


def check_models(names):
    inputs = ((names["images"] - [0.5, 0.4, 0.4]) / 0.25).transpose(0, 3, 1, 2)
    shares = keras.ops.softmax(names["logits"])[:, 1:]
    np.testing.assert_allclose(shares, names["own"](inputs), atol=1e-5)
    images = np.random.default_rng(0).random((2, 32, 32, 3), "float32")
    np.testing.assert_allclose(names["gated"](images), names["plain"](images), atol=1e-5)


def check_photos(names):
    assert len(names["model"].gate_accuracies) == 1


def check_deploying(names):
    assert names["metadata"]["class_names"][7] == "7"
    np.testing.assert_allclose(names["logits"], names["classifier"](names["images"]), atol=1e-4)


def check_several_machines(names):
    assert names["model"].optimizer.iterations.numpy() == 1


def check_analysis(names):
    assert names["confusion"]["linf"][0, 3] > names["confusion"]["clean"][0, 3]


def check_api(names):
    assert len(names["seen"].gate_logits) == 4
    assert not np.allclose(names["through_gates"], names["through_linf_branch"])


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
@pytest.mark.slow
def test_the_python_runs(page, tmp_path, monkeypatch):
    data = load_data("mnist-sample")
    splits = [
        ((split.images(slice(count))[..., 0] * 255).round().astype("uint8"), split.labels[:count])
        for split, count in ((data.train, 131), (data.test, 4))
    ]
    monkeypatch.setattr(keras.datasets.mnist, "load_data", lambda: splits)
    evaluate = functools.partial(gbn.evaluate, suite="pgd")
    monkeypatch.setattr(gbn, "evaluate", lambda *arguments, suite: evaluate(*arguments))
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in blocks(page):
        exec(block, names)
    globals()[f"check_{page.stem.lower().replace('-', '_')}"](names)


def commands():
    for page in PAGES:
        lines = "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
        lines += re.findall(r"`(gbn-\w+ [^`]*)`", page.read_text())
        yield from (line for line in lines if line.partition(" ")[0] in SCRIPTS)


def test_the_commands_parse_and_their_recipes_exist(monkeypatch):
    """Most would train for hours; `tests/commands` runs each at a small size."""
    lines = [line for line in commands() if not line.endswith("--model")]
    assert len(lines) > 20
    for line in lines:
        script, *words = shlex.split(line, comments=True)
        module = importlib.import_module(SCRIPTS[script].partition(":")[0])
        monkeypatch.setattr(module, "run_command", lambda parser, _, argv: parser.parse_args(argv))
        arguments = vars(module.main(words))
        if script == "gbn-train":
            flags = {key: arguments.get(key) for key in Recipe.model_fields}
            recipe = overridden(read_recipe(arguments["recipe"] or "default"), flags)
            assert recipe.method in ("auto", *gbn.methods.METHODS)


def test_the_recipes_are_valid():
    recipes = [from_toml(block, page.name) for page in PAGES for block in blocks(page, "toml")]
    assert any(recipe.sweep for recipe in recipes)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_tables_are_those_of_the_stored_results(page):
    """`python -m benchmarks.manual.tables` rebuilds them."""
    assert rebuilt(page.read_text()) == page.read_text()


def test_the_index_lists_every_result():
    listed = re.findall(r"(?m)^\| `(\S+\.json)`", (RESULTS / "README.md").read_text())
    assert sorted(listed) == sorted(path.name for path in RESULTS.glob("*.json"))


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    modules = (gbn, gbn.analysis, gbn.attacks, gbn.gradients, gbn.methods, gbn.models, gbn.export)
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"`(gbn\.)?{name}\b", manual)] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_flag_is_in_the_manual(script, monkeypatch):
    module = importlib.import_module(SCRIPTS[script].partition(":")[0])
    monkeypatch.setattr(module, "run_command", lambda parser, *_: parser.format_usage())
    flags = set(re.findall(r"--[\w-]+", module.main([])))
    shown = {flag for page in PAGES for flag in re.findall(r"--[\w-]+", page.read_text())}
    assert flags
    assert flags - shown == set()


def test_every_recipe_key_is_in_the_manual():
    text = (ROOT / "docs" / "recipes.md").read_text()
    assert [key for key in Recipe.model_fields if not re.search(rf"`\[?{key}\b", text)] == []


def test_the_architecture_names_real_files():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(paths) > 10
    roots = (ROOT, ROOT / "gbn_keras")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_map_of_the_paper_names_real_code():
    text = (ROOT / "docs" / "paper.md").read_text()
    places = re.findall(r"(?:`(\w+)` in )?`(\w+/\w+\.py)`", text)
    assert len(places) > 10
    for function, path in places:
        assert f"def {function}" in (ROOT / "gbn_keras" / path).read_text()
