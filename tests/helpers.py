from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import gbn_keras as gbn

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT.parent / "shared" / "reference"
needs_reference = pytest.mark.skipif(not REFERENCE.exists(), reason="no reference models")

SHAPE = (5, 4, 1)
THREAT = gbn.ThreatModel(l1=1.0, l2=0.4, linf=0.1)
ORDERS = {"l1": 1, "l2": 2, "linf": np.inf}


def lengths(norm, found, images):
    change = (np.asarray(found, "float64") - images).reshape(len(images), -1)
    return np.linalg.norm(change, ORDERS[norm], axis=1)


def classes(model, images):
    return np.argmax(ops.convert_to_numpy(model(images)), axis=1)


def batch(count=12, shape=SHAPE, num_classes=3, seed=0):
    random = np.random.default_rng(seed)
    images = random.uniform(-0.2, 1.2, (count, *shape)).clip(0, 1).astype("float32")
    return images, random.integers(num_classes, size=count).astype("int32")


def dense_net(normalization=None, num_classes=3, **last):
    """Its weights come from NumPy, so they are the same in every process and backend."""
    model = keras.Sequential(
        [
            keras.Input(SHAPE),
            layers.Flatten(),
            layers.Dense(8),
            *([normalization] if normalization else []),
            layers.Activation("tanh"),
            layers.Dense(num_classes, **last),
        ]
    )
    random = np.random.default_rng(1)
    for weight in model.weights:
        if weight.name == "kernel":
            weight.assign(random.normal(0, 0.5, weight.shape))
    return model


def gated_net(num_domains=4, **options):
    return dense_net(gbn.GatedBatchNormalization(num_domains, **options))


def compiled(classifier, method="gbn", threat=THREAT, rate=0.1, seed=0, **options):
    model = gbn.AdversarialModel(classifier, threat, method, seed=seed)
    model.compile(keras.optimizers.SGD(rate), **options)
    return model


def flat_weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def fixed_versions(images):
    return [images, images * 0.5, images * images, 1 - images]


@keras.saving.register_keras_serializable("tests")
@dataclass(frozen=True, kw_only=True)
class FixedBatch(gbn.methods.GBN):
    """GBN with its attacks replaced by fixed changes."""

    def examples(self, step):
        versions = enumerate(fixed_versions(step.images))
        names = ("clean", "l1", "l2", "linf")
        return {names[domain]: gbn.methods.Examples(images, domain) for domain, images in versions}


def switch_model(gating="soft", sharpness=4.0):
    """Safe at linf 0.1 in branch 0, where the gate sends mid-grey images; wrong in branch 1.

    The gate reads the first pixel and the branches the second, so only an attack that moves the
    gate can win.
    """
    gate = layers.Dense(2)
    norm = gbn.GatedBatchNormalization(2, gate=gate, gating=gating)
    head = layers.Dense(2, use_bias=False)
    model = keras.Sequential([keras.Input((1, 2, 1)), layers.Flatten(), norm, head])
    gate.set_weights([np.array([[0, 100], [0, 0]]) * sharpness, np.array([0, -59.5]) * sharpness])
    norm.beta.assign([[0, 0], [0, -1]])
    head.set_weights([np.array([[0, 0], [1, -1]])])
    return model, np.full((8, 1, 2, 1), 0.5, "float32"), np.zeros(8, "int32")


def write_resnet_file(path, stages, classes=1000, blocks=2):
    """Random weights for the first stages of a ResNet-18, under timm's names."""
    import safetensors.numpy

    random, arrays = np.random.default_rng(0), {}

    def unit(convolution, norm, after, before, size):
        spread = 1 / (size * before**0.5)
        arrays[f"{convolution}.weight"] = random.normal(0, spread, (after, before, size, size))
        for name in ("weight", "running_var"):
            arrays[f"{norm}.{name}"] = random.uniform(0.5, 1.5, after)
        for name in ("bias", "running_mean"):
            arrays[f"{norm}.{name}"] = random.normal(0, 0.2, after)
        arrays[f"{norm}.num_batches_tracked"] = np.array(1)

    unit("conv1", "bn1", 64, 3, 7)
    width = 64
    for stage, block in np.ndindex(stages, blocks):
        name, before, width = f"layer{stage + 1}.{block}", width, 64 << stage
        unit(f"{name}.conv1", f"{name}.bn1", width, before, 3)
        unit(f"{name}.conv2", f"{name}.bn2", width, width, 3)
        if before != width:
            unit(f"{name}.downsample.0", f"{name}.downsample.1", width, before, 1)
    arrays["fc.weight"], arrays["fc.bias"] = (
        random.normal(size=shape) for shape in ((classes, width), classes)
    )
    safetensors.numpy.save_file({key: each.astype("float32") for key, each in arrays.items()}, path)
    return path
