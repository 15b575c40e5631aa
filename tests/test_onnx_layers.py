"""Each stock layer and activation matches in ONNX Runtime, or is refused by name."""

import numpy as np
import onnxruntime
import pytest

import gbn_keras as gbn
from tests.stock_layers import ACTIVATIONS, IMAGES, LAYERS, model_of

REFUSED = {
    "Resizing lanczos": "Resizing",
    "Resizing antialiased": "Resizing",
    "Resizing area": "Resizing",
    "Resizing bicubic": "Resizing",
    "Discretization": "Discretization",
    "Bidirectional": "GRU",
}
EXPORTED = [name for name in ACTIVATIONS | LAYERS if name not in REFUSED]
GROUPS = [EXPORTED[start : start + 16] for start in range(0, len(EXPORTED), 16)]


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]} to {names[-1]}")
def test_stock_layers_match(names, tmp_path):
    model = model_of([(ACTIVATIONS | LAYERS)[name] for name in names])
    session = onnxruntime.InferenceSession(gbn.export.to_onnx(model, tmp_path / "model.onnx"))
    [logits] = session.run(["logits"], {"images": IMAGES})
    np.testing.assert_allclose(logits, model(IMAGES, training=False), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_by_name(name, tmp_path):
    with pytest.raises(gbn.InputError, match=rf"Replace the layer \w+ \({REFUSED[name]}"):
        gbn.export.to_onnx(model_of([LAYERS[name]]), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
