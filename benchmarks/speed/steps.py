"""Training steps at batch 64 against PyTorch: the paper's, and the one-gradient ones."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

import gbn_keras as gbn
from benchmarks.speed import torch_fast, torch_gbn
from benchmarks.speed.timing import Work, seconds, time_in_turn
from training.cluster import Cluster
from training.recipes import read_recipe
from training.runs.assembly import make_optimizer
from training.runs.precision import cpu_has_bfloat16_units, fastest_precision, in_precision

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
    return 2 * 2048**3 / min(seconds(product) for product in products for _ in range(6))


def operations_in_a_step(model: keras.Model, attack_steps: int) -> float:
    """In the trunk's products: two passes an attack step, and three for each of four batches."""
    forward = sum(
        2 * math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1])
        for layer in model.layers
        if hasattr(layer, "kernel")
    )
    return BATCH * forward * (2 * attack_steps + 3 * 4)


def training_row(name: str, device: str, rounds: int) -> dict[str, Any]:
    recipe_name, shape = RECIPES[name]
    recipe: Any = read_recipe(recipe_name)
    random = np.random.default_rng(0)
    images, labels = random.random((BATCH, *shape), "float32"), random.integers(10, size=BATCH)

    model = gbn.models.ARCHITECTURES[name](shape, 10, gates="paper")
    precision = fastest_precision(model, Cluster().gpu_details())
    method = gbn.methods.GBN(steps=recipe.steps, step_sizes=recipe.step_sizes, early_stop=False)
    attacks = [
        (radius, recipe.step_sizes[norm], recipe.steps[norm])
        for norm, radius in recipe.radii.items()
    ]
    references: dict[str, Work] = {
        f"torch {'bfloat16' if half else 'float32'}": torch_gbn.stepper(
            name, images, labels, attacks, half, device
        )
        for half in {False, device != "cpu" or cpu_has_bfloat16_units()}
    }
    threat = gbn.ThreatModel(**recipe.radii)
    trainer = gbn.AdversarialModel(in_precision(model, precision), threat, method)
    trainer.compile(make_optimizer(recipe.model_copy(update={"learning_rate": 0.001})))
    ours: dict[str, Work] = {precision: lambda: trainer.train_on_batch(images, labels)}
    row = time_in_turn(f"GBN training step, {name}", ours, references, rounds)
    rate = operations_in_a_step(model, sum(recipe.steps.values())) / row["seconds"][precision]
    return row | {"matrix_product_share": rate / matrix_product_rate(precision, device)}


def fast_rows(device: str, rounds: int) -> list[dict[str, Any]]:
    """ResNet-18 at 64x64: against PyTorch, and against training without attacks."""
    random, shape = np.random.default_rng(0), (64, 64, 3)
    images, labels = random.random((BATCH, *shape), "float32"), np.arange(BATCH) % 5
    threat = gbn.ThreatModel.for_images(shape)

    def ours(name: str, stages: int) -> dict[str, Work]:
        # The PyTorch reference takes one step in every norm.
        options: dict[str, Any] = {"l1_steps": 1} if "fast" in name else {}
        method = gbn.methods.METHODS[name](**options)
        model = gbn.models.backbone(
            "resnet18",
            shape,
            5,
            method.normalization,
            gated_layers=None,
            weights=None,
            stages=stages,
        )
        precision = fastest_precision(model, Cluster().gpu_details())
        trainer = gbn.AdversarialModel(in_precision(model, precision), threat, method)
        trainer.compile(keras.optimizers.Adam(weight_decay=0.05))
        return {f"{name}, {precision}": lambda: trainer.train_on_batch(images, labels)}

    def references(stages: int) -> dict[str, Work]:
        return {
            f"torch {'bfloat16' if half else 'float32'}": torch_fast.stepper(
                images, labels, threat.radii, stages, half, device
            )
            for half in {False, device != "cpu" or cpu_has_bfloat16_units()}
        }

    return [
        time_in_turn("`fast` step, ResNet-18", ours("fast", 4), references(4), rounds),
        time_in_turn("`fast` step, 3 stages of ResNet-18", ours("fast", 3), references(3), rounds),
        time_in_turn(
            "`gbn-fast` step with every layer gated",
            ours("gbn-fast", 4),
            ours("vanilla", 4),
            rounds,
        ),
    ]
