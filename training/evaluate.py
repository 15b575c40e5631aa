"""Attacks a classifier, and writes report.json and report.html. Repeat it to go on after a kill."""

import argparse
import contextlib
import hashlib
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from export.arguments import add_model_arguments, convention_of, import_modules
from export.loading import LoadedModel, load_model
from gbn_core.commands import Parser, run_command
from gbn_core.convention import Convention
from gbn_core.errors import InputError
from gbn_core.locating import is_pretrained, locate_model
from training import folders
from training.arguments import add_evaluation_flags
from training.cluster import Cluster
from training.formats import write_text
from training.recipes import Recipe, overridden, read_recipe
from training.recipes.schema import NORMS

SETTINGS = "settings.json"


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-evaluate", __doc__)
    add_model_arguments(parser)
    add_evaluation_flags(parser)
    parser.epilog = "Defaults: the model's own radii, the standard suite, 1000 examples, seed 0."
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="for the report")
    parser.add_argument(
        "--twin",
        type=Path,
        metavar="KERAS_MODEL",
        help="for an export that has gates: the .keras file or run that it was made from, which "
        "brings the attacks on the gates; MODEL judges their examples",
    )
    parser.add_argument("--save-examples", action="store_true", help="write adversarial.npz too")
    parser.add_argument(
        "--batch-size", type=int, default=128, metavar="N", help="lower it if memory runs out"
    )
    parser.add_argument("--resume", action="store_true", help="accepted; it always resumes")
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    convention_of(arguments)
    for path in filter(None, (arguments.model, arguments.twin)):
        locate_model(path)
    config = arguments.model / "config.toml"
    run = read_recipe(config) if config.is_file() else None
    if arguments.data is None and run is None:
        raise InputError("Say which images to attack: add --data.")
    names = ("data", *NORMS, "suite", "examples", "image_size", "seed", "batch_size")
    defaults = Recipe(suite="standard", examples=1000)
    if run is not None:
        defaults = overridden(defaults, {"data": run.data, **run.radii})
    settings = overridden(defaults, {name: getattr(arguments, name) for name in names})
    has_radii = run is not None or any(getattr(arguments, norm) for norm in NORMS)

    cluster, folder = Cluster(), arguments.out
    with contextlib.ExitStack() as stack:
        if cluster.is_chief:
            if folders.contents(folder) and not (folder / SETTINGS).is_file():
                raise InputError(f"{folder} is not empty. Choose another --out.")
            stack.enter_context(folders.locked(folder))
        import_modules(arguments.imports)
        with cluster.reporting_failures():
            _evaluate(arguments, settings, has_radii, cluster)


def _evaluate(
    arguments: argparse.Namespace, settings: Recipe, has_radii: bool, cluster: Cluster
) -> None:
    import gbn_keras as gbn
    from gbn_keras.attacks.victim import victim_of
    from gbn_keras.evaluation.evaluate import data_digest
    from gbn_keras.evaluation.suites import SUITES
    from gbn_keras.inputs import checked_labels
    from training.model_data import data_for
    from training.reporting.assessment import Assessment
    from training.runs.assembly import keras_model

    convention = convention_of(arguments)
    with cluster.strategy.scope():
        model = load_model(arguments.model, convention)
        # An export keeps its model's scale and statistics, but not its layout or its outputs.
        shared = Convention(convention.scale, convention.mean, convention.std)
        twin = keras_model(arguments.twin, shared) if arguments.twin else None
        classifier = model.function
    radii = settings.radii if has_radii else model.metadata.threat
    if not radii:
        raise InputError(
            f"{model.path} stores no radii. Add --l1, --l2 or --linf, such as --linf 8/255."
        )
    data = data_for(settings.data, settings.image_size, model, need_train=False)
    test = data.test.take(slice(settings.examples))
    images = test.images(slice(None))
    victim = victim_of(classifier, images.shape[1:], settings.batch_size)
    checked_labels(test.labels, len(images), victim.num_classes)

    folder = arguments.out
    identity = {
        "model": _file_digest(model.path),
        "twin": twin and _file_digest(twin.path),
        "data": data_digest(images, test.labels),
        "radii": radii,
        "suite": [settings.suite, SUITES[settings.suite].version],
        "seed": settings.seed,
        "imports": [
            _file_digest(Path(inspect.getfile(sys.modules[name]))) for name in arguments.imports
        ],
        "convention": convention.stated or None,
        "release": gbn.__version__,
        "save_examples": arguments.save_examples,
    }
    is_finished = cluster.is_chief and _claim(folder, identity)
    if cluster.from_chief(bytes(is_finished)):
        cluster.say(f"This evaluation is finished: see {folder / 'report.html'}")
        return
    cluster.say(f"Device: {cluster.describe()}. Precision: float32.")
    if hint := cluster.unused_gpu():
        cluster.say(hint)
    Assessment(
        folder=folder,
        cluster=cluster,
        threat=gbn.ThreatModel(**radii),
        suite=settings.suite,
        seed=settings.seed,
        data=settings.data,
        class_names=data.class_names,
        model_path=_as_given(arguments.model, model),
        twin_path=_as_given(arguments.twin, twin) if twin else None,
        batch_size=settings.batch_size,
        saves_examples=arguments.save_examples,
        imports=arguments.imports,
        convention=convention,
    ).run(classifier, images, test.labels, warnings=[], twin=twin.function if twin else None)
    if cluster.is_chief:
        print(folders.listing(folder))


def _as_given(argument: Path, model: LoadedModel) -> Path:
    return argument if is_pretrained(argument) else model.path


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _claim(folder: Path, identity: dict[str, Any]) -> bool:
    """Marks the folder as this evaluation's, and says whether that is finished."""
    if (folder / SETTINGS).is_file():
        stored = json.loads((folder / SETTINGS).read_bytes())
        if changed := [key for key, value in identity.items() if stored.get(key) != value]:
            raise InputError(
                f"{folder} holds an evaluation that differs in {', '.join(changed)}. "
                "Choose another --out."
            )
        folders.remove_drafts(folder)
    else:
        write_text(folder / SETTINGS, json.dumps(identity, indent=2))
    return (folder / "report.json").is_file()


if __name__ == "__main__":
    sys.exit(main())
