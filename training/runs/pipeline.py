"""A run from data to report. Every part can be repeated after a kill."""

import time
from pathlib import Path
from typing import Literal

import keras

import gbn_keras as gbn
from gbn_cli.loading import load_model
from gbn_core.destination import write_text
from gbn_core.errors import InputError
from gbn_core.metadata import Metadata
from gbn_core.migrations import model_to_resume_with
from gbn_core.names import BACKBONES
from gbn_core.predictor import describe_guesses
from gbn_keras.calling.keras_file import save_keras
from gbn_keras.choosing.balance import rarest_first
from gbn_keras.evaluation.evaluate import Task
from gbn_keras.export.writing import export_as
from gbn_keras.rewriting import float32_rules, rewrite
from training import folders
from training.cluster import Cluster
from training.data import Data, Split, left_out_table, stratified_sample
from training.recipes import Recipe, from_toml, to_toml
from training.reporting.assessment import Assessment
from training.run_data import data_of, held_out
from training.runs import assembly, checkpoints
from training.runs.announcement import describe_forecast, describe_model
from training.runs.budget import Forecast, examples_left
from training.runs.compiled_steps import CompiledSteps
from training.runs.folder import store_recipe
from training.runs.loop import Loop
from training.runs.memory import require_room
from training.runs.precision import fastest_precision, in_precision
from training.runs.timing import time_attacks, time_training

EXPORTS: dict[Literal["onnx", "saved_model"], str] = {
    "saved_model": "saved_model",
    "onnx": "model.onnx",
}


def run_pipeline(
    recipe: Recipe, folder: Path, cluster: Cluster, data: Data | None, began: float
) -> None:
    """`data` is None if it must first be fitted to a starting model. `began` is monotonic time."""
    keras.utils.set_random_seed(recipe.seed)
    has_begun = bool(
        cluster.from_chief(b"yes" if checkpoints.exist(folder / "checkpoints") else b"")
    )
    with cluster.scope():
        method = assembly.make_method(recipe)
        # A checkpoint replaces every weight, so a run that has one needs only the layers.
        layers_only = {"weights": "none", "model": model_to_resume_with(recipe.model)}
        to_build = recipe.model_copy(update=layers_only) if has_begun else recipe
        start = assembly.starting_model(to_build)
        data = data or data_of(recipe, start, cluster)
        train_on, validation = held_out(data, recipe)
        classifier = assembly.make_classifier(to_build, method, data, start)
    trial_shape = None if start is None else data.image_shape
    if recipe.precision == "auto":
        fastest = fastest_precision(classifier, cluster.gpu_details(), trial_shape)
        recipe = recipe.model_copy(
            update={"precision": cluster.from_chief(fastest.encode()).decode()}
        )

    train = _sample(train_on, recipe)
    if not cluster.gpu_details():
        require_room(
            recipe, method, classifier, data.image_shape, min(recipe.batch_size, len(train))
        )
    to_attack = min(recipe.examples, len(data.test))

    trained = in_precision(classifier, recipe.precision, trial_shape)
    with cluster.scope():
        threat = gbn.ThreatModel(**recipe.training_radii)
        model = gbn.AdversarialModel(trained, threat, method, seed=recipe.seed)
        model.build((None, *data.image_shape))
        model.compile(assembly.make_optimizer(recipe))
    steps, forecast = CompiledSteps(model, cluster), None
    is_timed = bool(recipe.to_fit) if has_begun else recipe.to_fit is not None
    attacks = time_attacks(classifier, recipe, train) if is_timed else None
    if attacks is not None and not has_begun:
        timing = time_training(steps, recipe, train, attacks)
        counts = len(train), len(validation), to_attack, len(data.class_names)
        forecast = Forecast(timing, attacks, time.monotonic() - began, *counts)
        recipe = _agreed(forecast.fitted(recipe), cluster)
        train = _sample(train_on, recipe)
    if recipe.balance and model.balance_for(train.labels) is not None:
        steps = CompiledSteps(model, cluster)  # Those that were timed hold no margins.
    cluster.say(
        f"Device: {cluster.describe()}. Precision: {recipe.precision}.\n"
        f"{describe_model(recipe, classifier, method)}\n"
        f"It trains on {len(train):,} of the training images, and validates on "
        f"{len(validation):,} others."
    )
    if start is not None and (guesses := describe_guesses(model.attacked.summary())):
        cluster.say(guesses)
    if start is not None and assembly.has_other_classes(start, data):
        cluster.say("The data has other classes than the model, which gets a new last layer.")
    if hint := cluster.unused_gpu():
        cluster.say(hint)
    if forecast is not None:
        cluster.say(describe_forecast(recipe, forecast))
    # It checks the checkpoint, which must pass before a shorter run's results move aside.
    loop = Loop(steps, recipe, train, validation, folder)
    began -= loop.position.seconds + sum(row["seconds"] for row in loop.position.history)
    if cluster.is_chief:
        store_recipe(folder, recipe)
        if data.left_out:
            write_text(folder / "left_out.csv", left_out_table(data))
    warnings = loop.run()

    classifier = rewrite(classifier, float32_rules(classifier))
    if cluster.is_chief:
        metadata = metadata_for(recipe, data)
        warnings += _save_and_export(classifier, metadata, folder)
    if attacks is not None and recipe.to_fit:
        elapsed, history = time.monotonic() - began, loop.position.history
        count = examples_left(recipe, attacks, elapsed, history, len(data.test))
        recipe = _agreed(recipe.model_copy(update={"examples": count, "to_fit": []}), cluster)
        if cluster.is_chief:
            store_recipe(folder, recipe)
        if recipe.examples < to_attack:
            cluster.say(f"There is time to attack {recipe.examples} of the test images.")
    # A backbone's features fill memory, and larger batches are no quicker on a CPU.
    batch_size = recipe.batch_size if recipe.model in BACKBONES else Task.batch_size
    assessment = Assessment(
        folder,
        cluster,
        recipe,
        data,
        recipe.data_rules,
        model_path=folder,
        gate_accuracies=model.gate_accuracies,
    )
    task = assessment.task(classifier, recipe.radii, batch_size=batch_size, is_just_trained=True)
    assessment.run(task, warnings)

    if cluster.is_chief:
        print(folders.listing(folder))


def metadata_for(recipe: Recipe, data: Data) -> Metadata:
    described = data.class_names, recipe.radii, data.resize_rule, data.image_shape
    return Metadata(*described, bit_depth=data.bit_depth)


def _sample(split: Split, recipe: Recipe) -> Split:
    count = recipe.train_examples or len(split)
    if recipe.balance:  # A rare class keeps all its images for as long as it can.
        return split.take(rarest_first(split.labels)[:count])
    return stratified_sample(split, count, recipe.seed)


def _agreed(recipe: Recipe, cluster: Cluster) -> Recipe:
    """The chief's, since each machine has its own clock."""
    return from_toml(cluster.from_chief(to_toml(recipe).encode()).decode(), "the recipe")


def _save_and_export(classifier: keras.Model, metadata: Metadata, folder: Path) -> list[str]:
    """Returns a warning for each export that the model does not allow; the run goes on."""
    if not (folder / "model.keras").exists():
        save_keras(classifier, folder / "model.keras", metadata)
    if keras.backend.backend() != "tensorflow":
        onnx = folder / EXPORTS["onnx"]
        print(
            "The model is saved as model.keras, and not exported: that needs TensorFlow. Where it "
            f"is installed, run: KERAS_BACKEND=tensorflow gbn-export {folder} --onnx {onnx}"
        )
        return []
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
