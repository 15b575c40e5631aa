"""A run from data to report. Every part can be repeated after a kill."""

import time
from pathlib import Path
from typing import Literal

import keras

import gbn_keras as gbn
from export.loading import load_model
from gbn_core.caller import describe_guesses
from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from gbn_keras.evaluation.evaluate import Task
from gbn_keras.export.keras_file import save_keras
from gbn_keras.export.writing import export_as
from gbn_keras.layers.inspection import computing_in
from training import folders
from training.cluster import Cluster
from training.data import Data, describe_resize, digest, hold_out, stratified_sample
from training.data.selection import attack_order
from training.model_data import data_for
from training.recipes import Recipe, from_toml, to_toml
from training.recipes.schema import BACKBONES
from training.reporting.assessment import Assessment, images_of
from training.runs import assembly, checkpoints
from training.runs.announcement import describe_forecast, describe_model
from training.runs.budget import Forecast, examples_left
from training.runs.folder import store_recipe
from training.runs.loop import Loop
from training.runs.pace import attack_pace, training_pace
from training.runs.precision import fastest_precision, training_in
from training.runs.replicas import ReplicatedSteps

EXPORTS: dict[Literal["onnx", "saved_model"], str] = {
    "saved_model": "saved_model",
    "onnx": "model.onnx",
}


def carry_out(
    recipe: Recipe, folder: Path, cluster: Cluster, data: Data | None, began: float
) -> None:
    """`data` is None if it must first be fitted to a starting model. `began` is monotonic time."""
    keras.utils.set_random_seed(recipe.seed)
    has_begun = bool(cluster.from_chief(bytes(checkpoints.exist(folder / "checkpoints"))))
    recipe = assembly.with_settled_weights(recipe, cluster)
    with cluster.strategy.scope():
        method = assembly.make_method(recipe)
        start = assembly.starting_model(recipe)
        data = data or data_for(recipe.data, recipe.image_size, start)
        # A checkpoint replaces every weight, so a run that has one needs no download.
        drawn = recipe.model_copy(update={"weights": "none"}) if has_begun else recipe
        classifier = assembly.make_classifier(drawn, method, data, start)
    trial_shape = None if start is None else data.image_shape
    if recipe.precision == "auto":
        fastest = fastest_precision(classifier, cluster.gpu_details(), trial_shape)
        recipe = recipe.model_copy(
            update={"precision": cluster.from_chief(fastest.encode()).decode()}
        )

    held = min(recipe.validation_examples, max(len(data.train) // 10, 1))
    rest, validation = hold_out(data.train, held, recipe.seed)
    train = stratified_sample(rest, recipe.train_examples or len(rest), recipe.seed)
    if not len(validation) or not len(data.test):
        raise InputError(f"{recipe.data} has too few images to validate and test. Add more.")
    order = attack_order(data.test)
    test = order.first(recipe.examples)
    digest(test)  # A damaged test image should not wait for the end of training.

    with training_in(classifier, recipe.precision, trial_shape):
        with cluster.strategy.scope():
            threat = gbn.ThreatModel(**recipe.training_radii)
            model = gbn.AdversarialModel(classifier, threat, method, seed=recipe.seed)
            model.build((None, *data.image_shape))
            model.compile(assembly.make_optimizer(recipe))
        if model.num_classes != len(data.class_names):
            raise InputError(
                f"The model has {model.num_classes} classes and the data has "
                f"{len(data.class_names)}. Give the model a last layer that fits the data."
            )
        steps, forecast = ReplicatedSteps(model, cluster), None
        is_timed = bool(recipe.to_fit) if has_begun else recipe.to_fit is not None
        attacks = attack_pace(classifier, recipe, train) if is_timed else None
        if attacks is not None and not has_begun:
            pace = training_pace(steps, recipe, train, attacks)
            counts = len(train), len(validation), len(test), len(data.class_names)
            forecast = Forecast(pace, attacks, time.monotonic() - began, *counts)
            recipe = _agreed(forecast.fitted(recipe), cluster)
            train = stratified_sample(rest, recipe.train_examples or len(rest), recipe.seed)
        cluster.say(
            f"Device: {cluster.describe()}. Precision: {recipe.precision}.\n"
            f"{describe_model(recipe, classifier, method)}\n"
            f"Data: {recipe.data}, {len(train):,} training and {len(validation):,} validation "
            f"images in {len(data.class_names)} classes. {describe_resize(data) or ''}".rstrip()
        )
        if start is not None and (guesses := describe_guesses(model.adapter.summary())):
            cluster.say(guesses)
        if hint := cluster.unused_gpu():
            cluster.say(hint)
        if forecast is not None:
            cluster.say(describe_forecast(recipe, forecast))
        # It checks the checkpoint, which must pass before a shorter run's results move aside.
        loop = Loop(steps, recipe, train, validation, folder)
        began -= loop.position.seconds + sum(row["seconds"] for row in loop.position.history)
        if cluster.is_chief:
            store_recipe(folder, recipe)
        warnings = loop.run()

    with computing_in(classifier, "float32"):
        if cluster.is_chief:
            metadata = Metadata(data.class_names, recipe.radii, data.resize_rule, data.image_shape)
            warnings += _save_and_export(classifier, metadata, folder)
        if attacks is not None and recipe.to_fit:
            count = examples_left(recipe, attacks, time.monotonic() - began, loop.position.history)
            recipe = _agreed(recipe.model_copy(update={"examples": count, "to_fit": []}), cluster)
            if cluster.is_chief:
                store_recipe(folder, recipe)
            if recipe.examples < len(test):
                cluster.say(f"There is time to attack {recipe.examples} of the test images.")
            test = test.take(slice(recipe.examples))
        # A backbone's features fill memory, and larger batches are no quicker on a CPU.
        batch_size = recipe.batch_size if recipe.model in BACKBONES else Task.batch_size
        threat, images = gbn.ThreatModel(**recipe.radii), images_of(test)
        task = Task(
            classifier,
            images,
            test.labels,
            threat,
            recipe.suite,
            recipe.seed,
            batch_size,
            is_just_trained=True,
        )
        Assessment(
            folder=folder,
            cluster=cluster,
            data=recipe.data,
            dataset=data,
            order=order,
            model_path=folder / "model.keras",
            gate_accuracies=model.gate_accuracies,
            minutes=recipe.minutes,
        ).run(task, warnings)
    if cluster.is_chief:
        print(folders.listing(folder))


def _agreed(recipe: Recipe, cluster: Cluster) -> Recipe:
    """The chief's, since each machine has its own clock."""
    return from_toml(cluster.from_chief(to_toml(recipe).encode()).decode(), "the recipe")


def _save_and_export(classifier: keras.Model, metadata: Metadata, folder: Path) -> list[str]:
    """Returns a warning for each export that the model does not allow; the run goes on."""
    if not (folder / "model.keras").exists():
        save_keras(classifier, folder / "model.keras", metadata)
    # The file has plain variables, where the classifier's may be mirrored.
    saved, warnings = load_model(folder / "model.keras").function, []
    for kind, name in EXPORTS.items():
        if not (folder / name).exists():
            print(f"Exporting {name}", flush=True)
            try:
                export_as(kind, saved, folder / name, metadata)
            except InputError as error:
                warnings.append(f"There is no {name}. {error}")
    return warnings
