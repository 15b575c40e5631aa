"""A short run on photos. It is judged on held-out training images, so it may set a default."""

import functools
import itertools
import time
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from training.choices import completed
from training.cluster import Cluster
from training.data import Data, Split, hold_out, stratified_sample
from training.data.batches import batches
from training.recipes import Recipe, from_toml, overridden
from training.runs import assembly
from training.runs.precision import fastest_precision, in_precision


def chosen(keys: dict[str, Any]) -> tuple[Recipe, Data]:
    """The recipe that `gbn-train` would make of these keys, and its data."""
    return completed(overridden(from_toml("", "an empty recipe"), keys), Cluster(), [])


def trial(keys: dict[str, Any], held_out: int, steps: int) -> dict[str, float]:
    """Trains as `gbn-train` would with these keys of a recipe, for this many steps."""
    recipe, data = chosen(keys)
    rest, held = hold_out(data.train, held_out, recipe.seed)
    train = stratified_sample(rest, recipe.train_examples or len(rest), recipe.seed)
    keras.utils.set_random_seed(recipe.seed)
    classifier = assembly.make_classifier(recipe, assembly.make_method(recipe), data, None)
    began = time.process_time()
    _train(classifier, recipe, train, steps)
    seconds = round(time.process_time() - began)
    return _accuracies(classifier, held, recipe.radii) | {"seconds": seconds}


def _train(classifier: keras.Model, recipe: Recipe, train: Split, steps: int) -> None:
    of_epoch = functools.partial(batches, train, recipe.batch_size, **recipe.batch_options)
    stream = (
        batch
        for epoch in itertools.count()
        for batch in of_epoch(epoch=epoch)
        if len(batch[1]) == recipe.batch_size
    )
    model = gbn.AdversarialModel(
        in_precision(classifier, fastest_precision(classifier, [])),
        gbn.ThreatModel(**recipe.training_radii),
        assembly.make_method(recipe.model_copy(update={"balance": False})),
        seed=recipe.seed,
    )
    model.compile(assembly.make_optimizer(recipe))
    # Validation data that is never due spares the check for a collapse.
    unused = train.images(slice(2)), train.labels[:2]
    model.fit(stream, steps_per_epoch=steps, validation_data=unused, validation_freq=2, verbose=0)


def _accuracies(classifier: keras.Model, held: Split, radii: dict[str, float]) -> dict[str, float]:
    """At a photo's radii, l2 hardly adds to linf and l1."""
    x, y = held.images(slice(None)), held.labels
    robust = classifier.predict(x, verbose=0).argmax(1) == y
    clean = float(robust.mean())
    for norm in ("linf", "l1"):
        if robust.any():
            robust[robust] = _survives(classifier, x[robust], y[robust], norm, radii[norm])
    return {"clean": clean, "union": float(robust.mean())}


def _survives(
    model: keras.Model, x: np.ndarray, y: np.ndarray, norm: str, radius: float
) -> np.ndarray:
    """One run of `ShrinkingPGD`, as in the first stage of `standard`."""
    start_radius = {"l1": 3.5, "linf": 1.25}[norm]
    attack = gbn.attacks.ShrinkingPGD(norm, radius, start_radius=start_radius, sparse=True)
    return model.predict(attack(model, x, y), verbose=0).argmax(1) == y
