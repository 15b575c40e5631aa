"""Attacks a classifier, and writes its report. Repeated, it does only the work that is missing."""

import argparse
import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from export.arguments import add_model_arguments, as_flags, convention_of, import_modules
from export.loading import LoadedModel, load_model
from gbn_core.commands import Parser, run_command
from gbn_core.convention import Convention
from gbn_core.destination import write_text
from gbn_core.errors import InputError
from gbn_core.locating import is_pretrained, locate_model
from training import folders, requirements
from training.arguments import add_evaluation_flags
from training.cluster import Cluster
from training.recipes import Recipe, overridden, read_recipe
from training.recipes.schema import NORMS
from training.reporting import settings as stored


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-evaluate", __doc__)
    add_model_arguments(parser)
    add_evaluation_flags(parser)
    parser.epilog = "Defaults: the model's own radii, the standard suite, 1000 examples, seed 0."
    parser.add_argument(
        "--out", type=Path, metavar="DIR", required=True, help="for the report and the record"
    )
    parser.add_argument(
        "--twin",
        type=Path,
        metavar="KERAS_MODEL",
        help="for an export that has gates: the .keras file or run that it was made from, which "
        "brings the attacks on the gates; MODEL judges their examples",
    )
    parser.add_argument(
        "--surrogate",
        type=Path,
        metavar="MODEL",
        help="another model, whose gradients are tried too",
    )
    parser.add_argument(
        "--curves", action="store_true", help="search each image's smallest radius, and plot them"
    )
    parser.add_argument(
        "--8-bit", dest="eight_bit", action="store_true", help="count only what a PNG file can hold"
    )
    parser.add_argument("--minutes", type=float, metavar="N", help="stop attacking after these")
    parser.add_argument(
        "--require",
        type=requirements.requirement,
        action="append",
        default=[],
        metavar="NAME=FRACTION",
        help="exit with status 3 if clean, union or a norm's accuracy is lower; may be repeated",
    )
    parser.add_argument("--save-examples", action="store_true", help="write adversarial.npz too")
    parser.add_argument(
        "--batch-size", type=int, default=128, metavar="N", help="lower it if memory runs out"
    )
    parser.add_argument("--resume", action="store_true", help="accepted; it always resumes")
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    convention_of(arguments)
    if arguments.minutes is not None and not 0 < arguments.minutes < math.inf:
        raise InputError(f"--minutes must be a positive number; got {arguments.minutes:g}.")
    for path in filter(None, (arguments.model, arguments.twin, arguments.surrogate)):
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
            if not stored.may_hold_an_evaluation(folder):
                raise InputError(f"{folder} is not empty. Choose another --out.")
            stack.enter_context(folders.locked(folder))
        import_modules(arguments.imports)
        with cluster.reporting_failures():
            _evaluate(arguments, settings, has_radii, cluster, began)
        if cluster.is_chief:
            requirements.enforce(arguments.require, stored.read_json(folder / "report.json"))


def _evaluate(
    arguments: argparse.Namespace, settings: Recipe, has_radii: bool, cluster: Cluster, began: float
) -> None:
    import gbn_keras as gbn
    from gbn_keras.calling.classifier import victim_of
    from gbn_keras.evaluation.evaluate import Task, usual_threat
    from gbn_keras.evaluation.suites import SUITES
    from gbn_keras.inputs import checked_labels
    from training.data import describe_data, left_out_table, require_test
    from training.data.selection import attack_order
    from training.model_data import data_for
    from training.reporting.assessment import Assessment, images_of
    from training.runs.assembly import keras_model

    convention, folder = convention_of(arguments), arguments.out
    with cluster.strategy.scope():
        model = load_model(arguments.model, convention)
        twin = _helper(arguments.twin, convention, keras_model)
        surrogate = _helper(arguments.surrogate, convention, load_model)
        classifier, *helpers = (each and each.function for each in (model, twin, surrogate))
    radii = settings.radii if has_radii else model.metadata.threat
    if not radii and not arguments.curves:
        raise InputError(
            f"{model.path} stores no radii. Add --l1, --l2 or --linf, such as --linf 8/255."
        )
    rules = cluster.from_chief(bytes([stored.data_rules(folder)]) if cluster.is_chief else b"")[0]
    data = data_for(
        settings.data, settings.image_size, model, False, resize=arguments.resize, rules=rules
    )
    require_test(data)
    cluster.say(describe_data(data))
    order = attack_order(data.test, rules)
    test = order.first(settings.examples)
    images, radii = images_of(test), radii or usual_threat(data.image_shape).radii
    classes = victim_of(classifier, images.shape, settings.batch_size).num_classes
    labels = checked_labels(order.first().labels, len(data.test), classes)[: len(test)]
    requirements.require_measurable(arguments.require, radii, settings.suite != "none")
    task = Task(
        classifier,
        images,
        labels,
        gbn.ThreatModel(**radii),
        settings.suite,
        settings.seed,
        settings.batch_size,
        twin=helpers[0],
        surrogate=helpers[1],
        curves=arguments.curves,
        eight_bit=arguments.eight_bit,
        minutes=arguments.minutes,
    )
    task.victims()

    modules = [Path(inspect.getfile(sys.modules[name])) for name in arguments.imports]
    wanted = {
        "model": stored.file_digest(*getattr(model.source, "files", lambda: [model.path])()),
        "twin": twin and stored.file_digest(twin.path),
        "surrogate": surrogate and stored.file_digest(surrogate.path),
        "data": images.digest(labels),
        "examples": len(images),
        "radii": radii,
        "suite": [settings.suite, SUITES[settings.suite].version],
        "seed": settings.seed,
        "imports": list(map(stored.file_digest, modules)),
        "convention": convention.stated or None,
        "save_examples": arguments.save_examples,
        "curves": arguments.curves or None,
        "eight_bit": arguments.eight_bit or None,
    }
    if rules > 1:
        wanted |= {"data_rules": rules, "test": stored.listing_digest(data.test)}
    is_finished = cluster.is_chief and stored.claim(
        folder, wanted, lambda n: images.digest(labels[:n])
    )
    if cluster.from_chief(bytes(is_finished)):
        cluster.say(f"This evaluation is finished: see {folder / 'report.html'}")
        return
    cluster.say(f"Device: {cluster.describe()}. Precision: float32.")
    if hint := cluster.unused_gpu():
        cluster.say(hint)
    flags = as_flags(convention) + [
        word for name in arguments.imports for word in ("--import", name)
    ]
    flags += ["--resize", arguments.resize] if arguments.resize else []
    for flag, helper in {"twin": twin, "surrogate": surrogate}.items():
        flags += [f"--{flag}", str(_as_given(getattr(arguments, flag), helper))] if helper else []
    if cluster.is_chief and data.left_out:
        write_text(folder / "left_out.csv", left_out_table(data))
    elif cluster.is_chief:
        (folder / "left_out.csv").unlink(missing_ok=True)
    Assessment(
        folder=folder,
        cluster=cluster,
        data=settings.data,
        dataset=data,
        order=order,
        model_path=_as_given(arguments.model, model),
        flags=flags,
        saves_examples=arguments.save_examples,
        minutes=arguments.minutes,
    ).run(task, began=began)
    if cluster.is_chief:
        stored.finish(folder, wanted)
        print(folders.listing(folder))


def _helper(
    path: Path | None, stated: Convention, load: Callable[..., LoadedModel]
) -> LoadedModel | None:
    """A twin or surrogate takes the model's scale and statistics, unless it is one of ours."""
    if path is None:
        return None
    loaded, shared = load(path), Convention(stated.scale, stated.mean, stated.std)
    is_ours = loaded.metadata.is_stored or loaded.convention.stated
    return loaded if is_ours or not shared.stated else load(path, shared)


def _as_given(argument: Path, model: LoadedModel) -> Path:
    return argument if is_pretrained(argument) else model.path


if __name__ == "__main__":
    sys.exit(main())
