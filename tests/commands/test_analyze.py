import re

import keras
import numpy as np
import pytest
from PIL import Image

import gbn_keras as gbn
from gbn_core.metadata import Metadata
from gbn_keras.calling.keras_file import save_keras
from tests.commands.tools import refused, write_project
from training import analyze
from training.analysis.sections import Subject, sections
from training.recipes import read_recipe, to_toml

FOR_ANY_MODEL = {"steps", "radius", "fourier"}
FOR_NORMALIZATION = {"branch-statistics", "alignment", "mixtures", "theorem-1"}
FOR_GATES = {"gate-accuracy", "gate-confusion", "forced-branches", "soft-and-hard"}


def test_a_gated_run_gets_every_picture_on_one_page(tmp_path, capsys):
    recipe, run = read_recipe(write_project(tmp_path)), tmp_path / "<run>"
    assert "no config.toml" in refused(analyze.main, capsys, run)
    run.mkdir()
    (run / "config.toml").write_text(to_toml(recipe))
    assert "no model.keras yet" in refused(analyze.main, capsys, run)
    model = gbn.convert(keras.saving.load_model(tmp_path / "start.keras"), 2)
    save_keras(model, run / "model.keras", Metadata())
    assert "need 4 test images" in refused(analyze.main, capsys, run, "--examples", 3)

    assert analyze.main([str(run), "--examples", "8"]) == 0
    page = (run / "analysis" / "index.html").read_text()
    shown = re.findall(r' src="(.*?)\.png"', page)
    assert set(shown) == FOR_ANY_MODEL | FOR_NORMALIZATION | FOR_GATES
    assert "<run>" not in page and "&lt;run&gt; on the first 8 test images" in page
    for name in shown:
        assert np.array(Image.open(run / "analysis" / f"{name}.png")).std() > 5


@pytest.mark.parametrize(
    ("normalization", "expected"),
    [(None, FOR_ANY_MODEL), *((kind, FOR_ANY_MODEL | FOR_NORMALIZATION) for kind in ("bn", "mn"))],
)
def test_other_models_get_the_analyses_that_fit(normalization, expected):
    model = keras.Sequential([keras.Input((16, 16, 1)), keras.layers.Flatten()])
    if normalization:
        model = gbn.models.lenet((16, 16, 1), 2, normalization)
    subject = Subject(model, None, None, gbn.ThreatModel(l2=1), ("l2",))
    assert {section.name for section in sections(subject)} == expected


@pytest.mark.parametrize(
    ("trained", "num_domains", "branches", "own"),
    [
        (("l1", "linf"), 3, ["clean", "l1", "linf"], {"clean": 0, "l1": 1, "linf": 2}),
        (("l1", "linf"), 2, ["clean", "attacked"], {"clean": 0, "l1": 1, "linf": 1}),
    ],
)
def test_branches_are_named_for_the_norms_that_trained_them(trained, num_domains, branches, own):
    model = gbn.models.lenet((16, 16, 1), 2, num_domains=num_domains)
    subject = Subject(model, None, None, gbn.ThreatModel(1, 1, 0.1), trained)
    assert (subject.branches, subject.own_branch) == (branches, own)


@pytest.mark.parametrize(
    ("options", "legend"),
    [
        ({"normalization": "bn"}, ["plain"]),
        ({"normalization": "mn"}, ["mode 0", "mode 1"]),
        ({"num_domains": 2, "gates": "shared"}, ["clean", "attacked"]),
        ({"num_domains": 3, "gated_layers": [1]}, ["plain", "clean", "l1", "linf"]),
    ],
)
def test_every_kind_of_branch_has_its_own_entry(options, legend):
    model = gbn.models.lenet((16, 16, 1), 2, **options)
    subject = Subject(model, None, None, gbn.ThreatModel(l1=1, linf=0.1), ("l1", "linf"))
    figure = next(sections(subject)).draw()
    assert [text.get_text() for text in figure.legends[0].texts] == legend
