"""The manual's Python runs."""

import functools
import re

import keras
import numpy as np

import gbn_keras as gbn
from tests.helpers import ROOT
from training.data import load_data


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme_trains_evaluates_exports_and_serves(tmp_path, monkeypatch):
    data = load_data("mnist-sample")
    splits = [
        ((split.images(slice(count))[..., 0] * 255).round().astype("uint8"), split.labels[:count])
        for split, count in ((data.train, 131), (data.test, 4))
    ]
    monkeypatch.setattr(keras.datasets.mnist, "load_data", lambda: splits)
    evaluate = functools.partial(gbn.evaluate, suite="pgd")
    monkeypatch.setattr(gbn, "evaluate", lambda *arguments, suite: evaluate(*arguments))
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("README.md"):
        exec(block, names)
    assert names["report"].examples == 4
    np.testing.assert_allclose(names["logits"], names["classifier"](names["images"]), atol=1e-4)


def test_a_users_own_method_trains():
    (block,) = blocks("docs/training.md")
    assert len(block.splitlines()) < 30
    names = {"__name__": "example"}
    exec(block, names)
    assert set(names["history"].history) == {"loss", "clean_accuracy", "linf_accuracy"}
    assert int(names["model"].optimizer.iterations) == 4
    assert np.isfinite(names["history"].history["loss"]).all()
