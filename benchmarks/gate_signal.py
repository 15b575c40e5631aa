"""Why pooled gates stay near chance on photos: what a gate can learn from each kind of input.

Each gate is trained alone, for the same steps, to name the domains of `gbn-fast`'s examples.
"""

import argparse
import json

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np
from keras import layers

from gbn_keras import backend
from gbn_keras.fitting.steps import make_step
from gbn_keras.layers.gates import ChannelStatistics, FineDetail
from training.data import load_data

IMAGES, JUDGED, EPOCHS = 2048, 512, 20


def accuracy(features: np.ndarray, domains: np.ndarray, is_standardised: bool) -> float:
    """The mean over the domains, on images that the gate has not seen."""
    front = [layers.BatchNormalization(momentum=0.9)] if is_standardised else []
    gate = keras.Sequential([*front, layers.Dense(128, "relu"), layers.Dense(4)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    gate.compile(keras.optimizers.Adam(0.003), loss, steps_per_execution=8)
    gate.fit(features[JUDGED:], domains[JUDGED:], 64, EPOCHS, verbose=0)
    named, domains = np.asarray(gate(features[:JUDGED])).argmax(1), domains[:JUDGED]
    return round(float(np.mean([(named[domains == each] == each).mean() for each in range(4)])), 3)


def signal(source: str, size: int, linf: float) -> dict[str, float]:
    keras.utils.set_random_seed(0)
    data = load_data(source, (size, size))
    classifier = gbn.models.backbone(
        "resnet18", data.image_shape, len(data.class_names), "bn", stages=2
    )
    model = gbn.AdversarialModel(
        classifier, gbn.ThreatModel.for_images(data.image_shape, linf), "fast"
    )
    model.compile()
    stem = keras.Model(classifier.input, classifier.get_layer("conv1").output)

    def inputs(x: np.ndarray, y: np.ndarray, number: np.int32) -> tuple[backend.Tensor, ...]:
        (examples,) = model.method.examples(make_step(model, (x, y), number)).values()
        images = examples.images
        return examples.domain, ChannelStatistics()(stem(images)), FineDetail()(images)

    compiled = backend.compile_function(inputs)
    parts = [
        compiled(data.train.images(rows), data.train.labels[rows], np.int32(rows.start))
        for rows in (slice(at, at + 128) for at in range(0, IMAGES, 128))
    ]
    domains, pooled, detail = (np.concatenate(each) for each in zip(*parts, strict=True))
    return {
        "pooled": accuracy(pooled, domains, is_standardised=False),
        "pooled, standardised": accuracy(pooled, domains, is_standardised=True),
        "noise": accuracy(detail, domains, is_standardised=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("cifar10")
    arguments = parser.parse_args()
    rows = {
        "photos, 64x64, linf 4/255": signal(arguments.photos, 64, 4 / 255),
        "cifar10, linf 8/255": signal(arguments.cifar10, 32, 8 / 255),
    }
    print(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
