"""When the guard goes back to earlier weights, and its state in older files."""

import keras
import numpy as np
import pytest

from gbn_keras.fitting.collapse import CollapseGuard
from tests.helpers import compiled, dense_net, flat_weights
from training.runs import checkpoints


@pytest.mark.parametrize(
    ("images", "earlier", "last", "goes_back"),
    [
        # Right images: clean, under one step, and under several.
        (100, (80, 55, 45), (90, 80, 2), True),
        (100, (80, 20, 12), (70, 30, 0), True),
        (56, (19, 12, 3), (36, 20, 2), False),
        (56, (36, 12, 5), (36, 20, 2), False),  # within noise
        (1000, (340, 200, 100), (640, 360, 20), False),  # 8 points for 30
    ],
)
def test_it_goes_back_for_a_sure_gain_that_outweighs_the_loss(images, earlier, last, goes_back):
    classifier = dense_net()
    guard, kept = CollapseGuard(classifier), flat_weights(classifier)
    guard.inspect(*np.divide(earlier, images), images, 1)
    classifier.set_weights([each + 1 for each in classifier.get_weights()])
    guard.inspect(*np.divide(last, images), images, 2)
    assert ("weights of epoch 1" in guard.settle(may_restore=True)) == goes_back
    assert np.array_equal(flat_weights(classifier), kept) == goes_back


def test_older_files_load_and_still_go_back_after_a_collapse(tmp_path, monkeypatch):
    model = compiled(dense_net(), "fast")
    model.guard.inspect(0.8, 0.55, 0.45, 100, 1)
    model.guard.inspect(0.9, 0.8, 0.02, 100, 2)
    older = model.guard.variables[: len(model.classifier.weights) + 5]

    def save_older(self, store):
        for index, variable in enumerate(older):
            store[str(index)] = variable

    with monkeypatch.context() as patch:
        patch.setattr(CollapseGuard, "save_own_variables", save_older)
        model.save(tmp_path / "older.keras")
        patch.setattr(CollapseGuard, "variables", older)
        checkpoints.write(tmp_path, checkpoints.snapshot(model), checkpoints.Position(""))
    resumed = compiled(dense_net(), "fast")
    checkpoints.restore(resumed, checkpoints.newest_intact(tmp_path))
    for each in (resumed, keras.saving.load_model(tmp_path / "older.keras")):
        assert not each.guard.images.numpy()
        assert "weights of epoch 1" in each.guard.settle(may_restore=True)
