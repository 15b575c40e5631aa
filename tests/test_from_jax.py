import keras
import numpy as np
import onnxruntime
import pytest

import export
from tests.helpers import ROOT, FixedBatch, batch, compiled, flat_weights, gated_net
from tests.on_jax.kinks import softened_gradients

SAVED = ROOT / ".venv-jax" / "results" / "stepped.keras"
SOFTENED = SAVED.with_name("softened.npz")


@pytest.mark.skipif(not SAVED.exists(), reason="`make test-jax` writes the model")
def test_jax_made_the_same_update_and_its_file_exports(tmp_path):
    model, (images, labels) = compiled(gated_net(), FixedBatch()), batch()
    model.fit(images, labels, verbose=0)
    from_jax = keras.saving.load_model(SAVED)
    np.testing.assert_allclose(flat_weights(from_jax), flat_weights(model.classifier), atol=1e-5)
    session = onnxruntime.InferenceSession(export.to_onnx(from_jax, tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(None, {"images": images})[0], model(images), atol=1e-4)


@pytest.mark.skipif(not SOFTENED.exists(), reason="`make test-jax` writes the gradients")
def test_jax_softens_as_tensorflow_does():
    from_jax = np.load(SOFTENED)
    for name, gradient in softened_gradients().items():
        np.testing.assert_allclose(from_jax[name], gradient, 1e-3, 1e-5, err_msg=name)
