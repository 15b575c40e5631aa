"""Training steps at batch 64 against PyTorch: the paper's, and the one-gradient ones."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

import gbn_keras as gbn
from benchmarks import torch_fast, torch_gbn
from benchmarks.timing import Work, race, seconds
from training.cluster import Cluster
from training.recipes import read_recipe
from training.runs.assembly import make_optimizer
from training.runs.precision import cpu_has_bfloat16_units, fastest_precision, training_in

BATCH = 64
RECIPES = {
    "lenet": ("paper-mnist", (28, 28, 1)),
    "resnet20": ("paper-cifar10-resnet20", (32, 32, 3)),
}


def matrix_product_rate(precision: str, device: str) -> float:
    """The machine's best floating-point operations a second, in TensorFlow or PyTorch."""
    dtype = precision.removeprefix("mixed_")
    ours, theirs = (
        tf.ones((2048, 2048), dtype),
        torch.ones(2048, 2048, dtype=getattr(torch, dtype), device=device),
    )
    products = [lambda: (ours @ ours)[0, 0].numpy(), lambda: (theirs @ theirs)[0, 0].item()]
    return 2 * 2048**3 / min(seconds(product) for product in products * 6)


def operations_in_a_step(classifier: keras.Model, attack_steps: int) -> float:
    """In the trunk's products: two passes an attack step, and three for each of four batches."""
    forward = sum(
        2 * math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in classifier.layers
        if hasattr(layer, "kernel")
    )
    return BATCH * forward * (2 * attack_steps + 3 * 4)


def training_row(name: str, device: str, rounds: int) -> dict[str, Any]:
    recipe_name, shape = RECIPES[name]
    recipe: Any = read_recipe(recipe_name)
    random = np.random.default_rng(0)
    images, labels = random.random((BATCH, *shape), "float32"), random.integers(10, size=BATCH)

    classifier = gbn.models.ARCHITECTURES[name](shape, 10, gates="paper")
    precision = fastest_precision(classifier, Cluster().gpu_details())
    method = gbn.methods.GBN(steps=recipe.steps, step_sizes=recipe.step_sizes, early_stop=False)
    attacks = [
        (radius, recipe.step_sizes[norm], recipe.steps[norm])
        for norm, radius in recipe.radii.items()
    ]
    peers: dict[str, Work] = {
        f"torch {'bfloat16' if half else 'float32'}": torch_gbn.stepper(
            name, images, labels, attacks, half, device
        )
        for half in {False, device != "cpu" or cpu_has_bfloat16_units()}
    }
    with training_in(classifier, precision):
        model = gbn.AdversarialModel(classifier, gbn.ThreatModel(**recipe.radii), method)
        model.compile(make_optimizer(recipe.model_copy(update={"learning_rate": 0.001})))
        ours: dict[str, Work] = {precision: lambda: model.train_on_batch(images, labels)}
        row = race(f"GBN training step, {name}", ours, peers, rounds)
    rate = operations_in_a_step(classifier, sum(recipe.steps.values())) / row["seconds"][precision]
    return row | {"matrix_product_share": rate / matrix_product_rate(precision, device)}


def fast_rows(device: str, rounds: int) -> list[dict[str, Any]]:
    """ResNet-18 at 64x64: against PyTorch, and against the project's other methods."""
    random, shape = np.random.default_rng(0), (64, 64, 3)
    images, labels = random.random((BATCH, *shape), "float32"), np.arange(BATCH) % 5
    threat = gbn.ThreatModel.for_images(shape)

    def ours(name: str, stages: int) -> dict[str, Work]:
        normalization = gbn.methods.METHODS[name].normalization
        classifier = gbn.models.backbone(
            "resnet18", shape, 5, normalization, gated_layers=None, weights=None, stages=stages
        )
        precision = fastest_precision(classifier, Cluster().gpu_details())
        model = gbn.AdversarialModel(classifier, threat, name)
        model.compile(keras.optimizers.Adam(weight_decay=0.05))

        def step() -> None:
            with training_in(classifier, precision):
                model.train_on_batch(images, labels)

        return {f"{name}, {precision}": step}

    def peers(stages: int) -> dict[str, Work]:
        return {
            f"torch {'bfloat16' if half else 'float32'}": torch_fast.stepper(
                images, labels, threat.radii, stages, half, device
            )
            for half in {False, device != "cpu" or cpu_has_bfloat16_units()}
        }

    gated = ours("gbn-fast", 4)
    return [
        race("`fast` step, ResNet-18", ours("fast", 4), peers(4), rounds),
        race("`fast` step, its first 3 stages", ours("fast", 3), peers(3), rounds),
        race("`gbn-fast` step with every layer gated", gated, ours("vanilla", 4), rounds),
        race("The same", gated, ours("gbn-hardened", 4), max(rounds // 4, 1)),
    ]
