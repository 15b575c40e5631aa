"""An export's marked gates, against those of its Keras model."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import gbn_keras as gbn
from gbn_core.metadata import GATES_KEY
from gbn_keras.calling.wrapped import classifier_of
from gbn_keras.gradients import SoftenedActivations, SoftenedGates, ThroughBranch
from gbn_keras.layers.gates import SharedGate
from tests.calling.tools import IMAGES, SHAPE, THREAT

POINTS = IMAGES[:5].reshape(5, -1)


@pytest.fixture(scope="module")
def model():
    """With a soft and a hard gate of their own, and one that two layers share."""
    x = images = keras.Input(SHAPE)
    shared = SharedGate(3, "pooled")(images)
    for gating in ("soft", "hard"):
        x = gbn.GatedBatchNormalization(3, "pooled", gating)(layers.Conv2D(4, 2)(x))
        x = layers.ReLU()(gbn.GatedBatchNormalization(3, None, gating)([x, shared]))
    model = keras.Model(images, layers.Dense(3)(layers.Flatten()(x)))
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(random.normal("gamma" in weight.name, 0.5, weight.shape))
    return model


@pytest.fixture(scope="module")
def exports(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {
        "onnx": gbn.export.to_onnx(model, folder / "model.onnx"),
        "saved_model": gbn.export.to_saved_model(model, folder / "saved_model"),
    }


def loss(logits, gates, data):
    return logits[:, 0] + sum(gate[:, 1] for gate in gates) / len(gates)


def test_an_export_gives_every_gradient_of_its_keras_model(model, exports):
    source, *others = (classifier_of(each, IMAGES) for each in (model, *exports.values()))
    assert [(each.num_domains, each.source.hides_gates) for each in others] == [(3, False)] * 2
    for kind in SoftenedGates(3.0), ThroughBranch(np.arange(5) % 3), SoftenedActivations():
        expected = kind(source, loss, POINTS, ())
        for export in others:
            for ours, theirs in zip(kind(export, loss, POINTS, ()), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_the_marks_add_no_output(exports):
    assert [each.name for each in onnx.load(exports["onnx"]).graph.output] == ["logits"]


def test_an_export_that_lacks_a_mark_is_not_evaluated_completely(exports, tmp_path):
    stored, path = onnx.load(exports["onnx"]), tmp_path / "model.onnx"
    [marks] = (each for each in stored.metadata_props if each.key == GATES_KEY)
    marks.value = marks.value.replace('[["', '[["renamed', 1)
    onnx.save(stored, path)
    assert classifier_of(path, IMAGES).source.hides_gates
    stored.metadata_props.remove(marks)
    onnx.save(stored, path)
    report = gbn.evaluate(path, IMAGES[:2], [0, 1], THREAT, "pgd")
    assert not report.is_complete and any("--twin" in each for each in report.warnings)
