"""Checks on two logical CPUs, which must be set up before TensorFlow starts: run as a script."""

import sys
from pathlib import Path

import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

import keras  # noqa: E402
import numpy as np  # noqa: E402
from keras import layers  # noqa: E402

import gbn_keras as gbn  # noqa: E402
from tests.commands.tools import report, write_project  # noqa: E402
from tests.helpers import FixedBatch, batch, compiled, dense_net, flat_weights, gated_net, lengths  # noqa: E402
from tests.test_lag import IMAGES, LABELS, shifted_net  # noqa: E402
from training import evaluate, run  # noqa: E402
from training.reporting import sharing  # noqa: E402

STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
LINF = gbn.ThreatModel(linf=0.1)


def assert_mirrored(model):
    for weight in model.classifier.weights:
        first, second = STRATEGY.experimental_local_results(weight.value)
        assert np.isfinite(first).all() and (first.numpy() == second.numpy()).all(), weight.path


def a_synchronized_step_equals_one_device():
    def trained(strategy):
        with strategy.scope():
            model = compiled(gated_net(synchronized=True), FixedBatch())
        # The last batch is one example, so one replica's share is empty.
        logs = model.fit(*batch(9), batch_size=8, shuffle=False, verbose=0).history
        return model, logs

    (one, expected), (two, logs) = trained(tf.distribute.get_strategy()), trained(STRATEGY)
    np.testing.assert_allclose(
        flat_weights(two.classifier), flat_weights(one.classifier), atol=1e-4
    )
    for name in ("loss", "clean_accuracy", "gate_accuracy"):
        np.testing.assert_allclose(logs[name], expected[name], rtol=1e-4)


def statistics_stay_equal_and_finite():
    for make, method in [
        (lambda: gated_net(2), gbn.methods.GBN(steps=2, averaging=0.5, schedule="cosine")),
        (
            lambda: dense_net(layers.BatchNormalization()),
            gbn.methods.RAMP(steps=2, projection=True),
        ),
        (lambda: gated_net(2), gbn.methods.FastGBN()),
    ]:
        with STRATEGY.scope():
            model = compiled(make(), method, LINF)
        before = flat_weights(model.classifier)
        model.fit(*batch(9), batch_size=8, verbose=0)
        assert_mirrored(model)
        assert (flat_weights(model.classifier) != before).mean() > 0.8


def lagging_statistics_are_renewed_on_both():
    with STRATEGY.scope():
        model = compiled(shifted_net(layers.BatchNormalization(synchronized=True)), "fast", LINF)
        model.fit(IMAGES, LABELS, epochs=2, validation_data=(IMAGES, LABELS), verbose=0)
    assert_mirrored(model)
    assert model.history.history["val_clean_accuracy"][-1] > 0.9


def an_overflow_on_the_second_replica_skips_the_step():
    keras.config.set_dtype_policy("mixed_float16")
    with STRATEGY.scope():
        model = compiled(dense_net(), "vanilla", LINF)
    keras.config.set_dtype_policy("float32")
    before, scale = flat_weights(model.classifier), model.optimizer.dynamic_scale.numpy()
    weights = np.repeat([1e-3, 1e6], 4)
    model.fit(*batch(8), sample_weight=weights, batch_size=8, shuffle=False, verbose=0)
    assert (flat_weights(model.classifier) == before).all()
    assert model.optimizer.dynamic_scale.numpy() == scale / 2
    model.fit(*batch(8), sample_weight=np.full(8, 1e-3), batch_size=8, verbose=0)
    assert_mirrored(model)
    assert (flat_weights(model.classifier) != before).any()


def replicas_draw_different_noise():
    from gbn_keras.fitting.steps import make_step

    with STRATEGY.scope():
        model = compiled(dense_net(), gbn.methods.AVG(steps=1, step_sizes={"linf": 1e-9}), LINF)
    attack = tf.function(
        lambda: STRATEGY.run(
            lambda: make_step(model, tuple(map(tf.constant, batch())), 0).attack("linf")
        )
    )
    first, second = STRATEGY.experimental_local_results(attack())
    assert lengths("linf", first, second.numpy()).min() > 0.01


def the_commands_use_both(folder):
    devices, side_by_side = set(), sharing._side_by_side

    def watched(jobs, cluster):
        def noting(job):
            return lambda: (devices.add(tf.constant(0.0).device), job())[1]

        return side_by_side([noting(job) for job in jobs], cluster)

    sharing._side_by_side = watched
    assert run.main([write_project(folder), "--linf", "0.25", "--out", str(folder / "run")]) == 0
    assert "2 replicas" in report(folder / "run")["settings"]["device"]
    assert len(devices) == 2 and 0 < report(folder / "run")["union"] < 1
    assert (
        evaluate.main([str(folder / "run"), "--suite", "pgd", "--out", str(folder / "again")]) == 0
    )
    assert report(folder / "again")["norms"] == report(folder / "run")["norms"]


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    # Two strategies in one process would mix up their collectives.
    if sys.argv[1] == "fit":
        a_synchronized_step_equals_one_device()
        statistics_stay_equal_and_finite()
        lagging_statistics_are_renewed_on_both()
        replicas_draw_different_noise()
        an_overflow_on_the_second_replica_skips_the_step()
    else:
        the_commands_use_both(Path(sys.argv[2]))
    print("all checks ran")
