"""Puts a recipe's model and images in a folder, for `benchmarks.train_on_jax` on another machine.

    python -m benchmarks.packing pretrained-mnist --data mnist.npz --folder gpu
    KERAS_BACKEND=jax python -m benchmarks.train_on_jax gpu    # there
    python -m benchmarks.packing pretrained-mnist --data mnist.npz --folder gpu --finish

`--finish` turns the trained weights into `model.keras`, as gbn-train would have saved it.
"""

import argparse
import json
from pathlib import Path

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from benchmarks import plain_twin, stored_images
from gbn_keras.export.keras_file import save_keras
from training.data import Data, hold_out, stratified_sample
from training.model_data import data_for
from training.recipes import Recipe, read_recipe
from training.runs import assembly
from training.runs.pipeline import metadata_for

KEYS = {"seed", "epochs", "batch_size", "crop", "flip", "precision", "validate_every"}


def classifier_of(recipe: Recipe, data: Data) -> keras.Model:
    method, start = assembly.make_method(recipe), assembly.starting_model(recipe)
    return assembly.make_classifier(recipe, method, data, start)


def pack(recipe: Recipe, data: Data, folder: Path, jpeg_step: int | None) -> None:
    classifier = classifier_of(recipe, data)
    parts = {
        "classifier": classifier,
        "method": assembly.make_method(recipe),
        "optimizer": assembly.make_optimizer(recipe),
    }
    job = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
    job |= {"radii": recipe.training_radii, **recipe.model_dump(include=KEYS)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.json").write_text(json.dumps(job))
    # Initializers are in the job. These weights come from elsewhere.
    if recipe.model not in gbn.models.ARCHITECTURES or recipe.initializer != "keras":
        classifier.save_weights(folder / "start.weights.h5")
    else:
        fixed = {str(n): w.numpy() for n, w in enumerate(classifier.weights) if not w.trainable}
        np.savez_compressed(folder / "fixed.npz", allow_pickle=False, **fixed)
    held = min(recipe.validation_examples, max(len(data.train) // 10, 1))
    rest, validation = hold_out(data.train, held, recipe.seed)
    train = stratified_sample(rest, recipe.train_examples or len(rest), recipe.seed)
    for name, split, step in (("train", train, jpeg_step), ("validation", validation, None)):
        images = (split.images(slice(None)) * 255).round().astype("uint8")
        stored_images.write(folder / f"{name}.npz", images, split.labels, step)


def finish(recipe: Recipe, data: Data, folder: Path) -> Path:
    classifier = classifier_of(recipe, data)
    with np.load(folder / "trained.npz") as trained:
        classifier.set_weights(list(trained.values()))
    return save_keras(classifier, folder / "model.keras", metadata_for(recipe, data))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe")
    parser.add_argument("--data", required=True, help="any form that gbn-train takes")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--twin", action="store_true", help="gbn-hardened with plain BN")
    parser.add_argument("--jpeg-step", type=int, help="shrinks the training images, at a loss")
    parser.add_argument("--finish", action="store_true")
    arguments = parser.parse_args(argv)
    gbn.methods.METHODS[plain_twin.NAME] = plain_twin.PlainTwin
    recipe = (plain_twin.twin_of if arguments.twin else read_recipe)(arguments.recipe)
    data = data_for(arguments.data, recipe.image_size, assembly.starting_model(recipe))
    keras.utils.set_random_seed(recipe.seed)
    if arguments.finish:
        print(finish(recipe, data, arguments.folder))
    else:
        pack(recipe, data, arguments.folder, arguments.jpeg_step)


if __name__ == "__main__":
    main()
