import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

import gbn_keras as gbn
from tests.certificates.tools import images, linear_net, randomized


def test_the_onnx_file_gives_the_radii_until_it_is_edited(tmp_path):
    model, x = randomized(gbn.models.lipschitz_net((45, 13, 3), 4), 0.002), images(5, (45, 13, 3))
    path = gbn.export.to_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    assert [each.name for each in session.get_outputs()] == ["logits", "certified_radii"]
    expected = np.stack(list(gbn.certify(model, x).values()), 1)
    assert expected.min() > 0
    np.testing.assert_allclose(session.run(None, {"images": x})[1], expected, rtol=1e-3)
    np.testing.assert_allclose(gbn.certify(path, x)["linf"], expected[:, 2], rtol=1e-3)
    # The model clips, so the proof holds beyond [0, 1] too.
    far, clipped = (session.run(None, {"images": each}) for each in (9 * x, (9 * x).clip(0, 1)))
    np.testing.assert_array_equal(far[1], clipped[1])
    logits, radii = session.run(None, {"images": np.nan * x})
    assert np.isfinite(logits).all() or not (radii > 0).any()

    edited = onnx.load(path)
    assert {node.domain for node in edited.graph.node} == {""}
    weight = max(edited.graph.initializer, key=lambda each: np.prod(each.dims))
    rounded = onnx.numpy_helper.to_array(weight).astype("float16").astype("float32")
    weight.CopyFrom(onnx.numpy_helper.from_array(rounded, weight.name))
    onnx.save(edited, path)
    with pytest.raises(gbn.InputError, match="not as it was exported"):
        gbn.certify(path, x)


def test_the_saved_model_gives_the_radii_until_it_is_edited(tmp_path):
    (model, _), x = linear_net("l2"), images()
    path = gbn.export.to_saved_model(model, tmp_path / "saved")
    loaded = tf.saved_model.load(path)
    found = loaded.signatures["serving_default"](images=x)["certified_radii"]
    np.testing.assert_allclose(found[:, 0], gbn.certify(model, x)["l1"], rtol=1e-4)
    np.testing.assert_allclose(loaded.serve(x), model(x), atol=1e-6)
    np.testing.assert_array_equal(gbn.certify(path, x)["l1"], found[:, 0])

    model.layers[1].kernel.assign(2 * model.layers[1].kernel)
    for file in (gbn.export.to_saved_model(model, tmp_path / "other") / "variables").iterdir():
        file.replace(path / "variables" / file.name)
    with pytest.raises(gbn.InputError, match="not as it was exported"):
        gbn.certify(path, x)


def test_a_preprocessed_model_is_exported_without_radii(tmp_path, capsys):
    path = gbn.export.to_onnx(gbn.wrap(linear_net("l2")[0], std=0.1), tmp_path / "model.onnx")
    assert [each.name for each in onnx.load(path).graph.output] == ["logits"]
    assert "gets no certified_radii" in capsys.readouterr().err
