"""Trains the robust start on, to give a larger network's embedding of each image under attack.

    python -m benchmarks.methods.distillation RECIPE.toml runs/teacher.npy runs/distilled

`teacher` writes the embeddings. The student's last layer gives them beside its logits, and
`model.keras` keeps the logits alone. The same command goes on with a run that was killed.
"""

import argparse
import functools
from dataclasses import dataclass, replace
from pathlib import Path

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np
from keras import ops

from benchmarks.methods.trials import full_batches
from gbn_keras.attacks.ascent import finite
from gbn_keras.attacks.objectives import Objective
from gbn_keras.backend import Tensor
from gbn_keras.calling.keras_file import save_keras
from gbn_keras.gradients import Exact, GradientResult
from gbn_keras.layers.last_layer import with_new_last_layer
from gbn_keras.methods import Fast
from gbn_keras.methods.base import Examples
from gbn_keras.methods.step import Step
from training.data import digest, hold_out, load_data
from training.recipes import Recipe, from_toml
from training.runs import assembly, checkpoints
from training.runs.pipeline import metadata_for
from training.runs.precision import fastest_precision, in_precision

# Of the share of the embeddings' variance that is missed, beside the labels' cross-entropy.
EMBEDDING_WEIGHT = 20.0
# The embedding's outputs lie this far below the logits, so that no softmax notices them.
DEPTH = 50.0
# The root mean square of the kernels that the default learning rates were tuned on.
KERNEL_SCALE = 0.16


class _StepOnWholeLoss(Step):
    """An attack on the class alone would leave the other features undefended."""

    def value_and_grad(
        self, points: Tensor, labels: Tensor, domain: int | Tensor | None = None
    ) -> GradientResult:
        if labels is not self.labels:  # A later l1 step, which has only some of the rows.
            return super().value_and_grad(points, labels, domain)
        objective = Objective(lambda outputs, gates, data: self.loss(outputs), labels)
        found = self.classifier.value_and_grad(Exact(), objective, points)
        return found._replace(gradient=finite(found.gradient))


@dataclass(frozen=True, kw_only=True)
class Distilling(Fast):
    def examples(self, step: Step) -> dict[str, Examples]:
        return super().examples(_StepOnWholeLoss(**vars(step)))


def targets_of(labels: np.ndarray, classes: int, embeddings: np.ndarray) -> np.ndarray:
    """One-hot labels, and then each part of the embeddings at a mean variance of 1."""
    centred = embeddings - embeddings.mean(0)
    scaled = centred / np.sqrt(np.square(centred).mean((0, 2), keepdims=True))
    one_hot = np.eye(classes, dtype="float32")[labels]
    return np.concatenate([one_hot, scaled.reshape(len(labels), -1) - DEPTH], 1)


def distillation_loss(targets: Tensor, outputs: Tensor, classes: int) -> Tensor:
    mistake = ops.categorical_crossentropy(
        targets[:, :classes], outputs[:, :classes], from_logits=True
    )
    missed = ops.mean(ops.square(outputs - targets)[:, classes:], axis=1)
    return mistake + EMBEDDING_WEIGHT * missed


def with_outputs(classifier: keras.Model, count: int) -> keras.Model:
    """Its last layer cut short, or lengthened by outputs that stay at `-DEPTH`."""
    kernel, bias = classifier.layers[-1].get_weights()
    added = max(count - len(bias), 0)
    model = with_new_last_layer(classifier, count)
    model.layers[-1].set_weights(
        [
            np.pad(kernel[:, :count], [(0, 0), (0, added)]),
            np.pad(bias[:count], (0, added), constant_values=-DEPTH),
        ]
    )
    return model


def rescale_kernels(classifier: keras.Model) -> None:
    """Weight decay shrinks the kernels, and a user's learning rate then moves them too far.

    The statistics of the BN behind each follow it, so no output changes.
    """
    makers = {id(layer.output): layer for layer in classifier.layers}
    for layer in classifier.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            kernel = makers[id(layer.input)].kernel
            factor = KERNEL_SCALE / np.sqrt(np.square(kernel.numpy()).mean())
            kernel.assign(factor * kernel.numpy())
            layer.moving_mean.assign(factor * layer.moving_mean.numpy())
            variance = factor**2 * (layer.moving_variance.numpy() + layer.epsilon)
            layer.moving_variance.assign(variance - layer.epsilon)


def distil(recipe: Recipe, embeddings: np.ndarray, folder: Path) -> None:
    data, start = load_data(recipe.data), assembly.model_to_fine_tune(recipe)
    classes = len(data.class_names)
    targets = targets_of(data.train.labels, classes, embeddings)
    rest, held = hold_out(data.train, recipe.validation_examples, recipe.seed)
    row_at = dict(zip(data.train.positions, range(len(targets)), strict=True))
    rest, held = (
        replace(part, labels=np.array([row_at[at] for at in part.positions]))
        for part in (rest, held)
    )
    student = with_outputs(start.function, targets.shape[1])
    model = gbn.AdversarialModel(
        in_precision(student, fastest_precision(student, [])),
        gbn.ThreatModel(**recipe.training_radii),
        Distilling(**vars(assembly.make_method(recipe))),
        seed=recipe.seed,
    )
    optimizer = assembly.make_optimizer(recipe)
    optimizer.exclude_from_weight_decay([student.layers[-1].bias])
    model.compile(optimizer, loss=functools.partial(distillation_loss, classes=classes))
    folder.mkdir(parents=True, exist_ok=True)
    saved = checkpoints.newest_intact(folder / "checkpoints")
    position = checkpoints.restore(model, saved) if saved else checkpoints.Position(digest(held))

    def save(epoch: int, logs: dict[str, float]) -> None:
        position.epoch = epoch + 1
        position.history.append(dict(logs))
        # A run that is killed after its last epoch repeats it, since `fit` must end the training.
        if position.epoch < recipe.epochs:
            checkpoints.write(folder / "checkpoints", checkpoints.snapshot(model), position)

    stream = full_batches(rest, recipe, range(position.epoch, recipe.epochs))
    model.fit(
        ((images, targets[rows]) for images, rows in stream),
        epochs=recipe.epochs,
        initial_epoch=position.epoch,
        steps_per_epoch=len(rest) // recipe.batch_size,
        validation_data=(held.images(slice(None)), targets[held.labels]),
        validation_freq=recipe.validate_every,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=save)],
    )
    classifier = with_outputs(student, classes)
    rescale_kernels(classifier)
    save_keras(classifier, folder / "model.keras", metadata_for(recipe, data))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("recipe", "embeddings", "out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    recipe = from_toml(arguments.recipe.read_text(), str(arguments.recipe))
    distil(recipe, np.load(arguments.embeddings), arguments.out)


if __name__ == "__main__":
    main()
