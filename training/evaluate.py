"""Attacks a classifier, and writes its report. Repeated, it does only the work that is missing."""

import argparse
import contextlib
import functools
import inspect
import json
import math
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gbn_cli.arguments import (
    add_evaluation_flags,
    add_model_arguments,
    as_flags,
    preprocessing_of,
)
from gbn_cli.commands import Parser, run_command
from gbn_cli.loading import LoadedModel, load_model, model_of
from gbn_core.destination import write_text
from gbn_core.errors import InputError
from gbn_core.locating import locate_model
from gbn_core.names import NORMS
from gbn_core.preprocessing import Preprocessing
from training import folders, requirements
from training.cluster import Cluster
from training.recipes import Recipe, overridden, read_recipe
from training.reporting import settings as stored


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-evaluate", __doc__)
    add_model_arguments(parser)
    add_evaluation_flags(parser)
    parser.epilog = "Defaults: the model's own radii, the standard suite, 1000 examples, seed 0."
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the report and the record (report-MODEL-DATA)"
    )
    parser.add_argument(
        "--black-box",
        action="store_true",
        help="go on although the model gives no gradients; the figures are then too high",
    )
    parser.add_argument(
        "--twin",
        type=Path,
        metavar="KERAS_MODEL",
        help="for an older export, whose gates are not marked: the .keras file or run that it was "
        "made from. The attacks run on that, and MODEL verifies their examples",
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
        help="exit with status 3 if clean, union, certified or a norm's accuracy is lower or "
        "unsound; may be repeated",
    )
    parser.add_argument("--save-examples", action="store_true", help="write adversarial.npz too")
    parser.add_argument(
        "--batch-size", type=int, default=128, metavar="N", help="lower it if memory runs out"
    )
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    preprocessing_of(arguments)
    if arguments.minutes is not None and not 0 < arguments.minutes < math.inf:
        raise InputError(f"--minutes must be a positive number; got {arguments.minutes:g}.")
    for path in filter(None, (arguments.model, arguments.twin, arguments.surrogate)):
        locate_model(path)
    if arguments.twin and locate_model(arguments.twin)[0] != "keras":
        raise InputError(f"{arguments.twin} is an export. Give the .keras file or the run folder.")
    config = arguments.model / "config.toml"
    run = read_recipe(config, has_run=True) if config.is_file() else None
    if arguments.data is None and run is None:
        raise InputError("Say which images to attack: add --data.")
    names = ("data", *NORMS, "suite", "examples", "image_size", "seed", "batch_size")
    defaults = Recipe(suite="standard", examples=1000)
    if run is not None:
        defaults = overridden(defaults, {"data": run.data, **run.radii})
    settings = overridden(defaults, {name: getattr(arguments, name) for name in names})

    cluster, folder = Cluster(), arguments.out or _usual_folder(arguments.model, settings.data)
    with contextlib.ExitStack() as stack:
        if cluster.is_chief:
            if not stored.may_hold_an_evaluation(folder):
                raise InputError(f"{folder} is not empty. Choose another --out.")
            stack.enter_context(folders.locked(folder))
        with cluster.reporting_failures():
            _evaluate(arguments, settings, run, folder, cluster, began)
        if cluster.is_chief and (report := stored.read_report(folder)):
            requirements.enforce(arguments.require, report, arguments.black_box)


def _usual_folder(model: Path, data: str) -> Path:
    names = (Path(name).resolve().stem for name in (model, data))
    return Path(re.sub(r"[^\w.-]+", "-", "-".join(["report", *names])))


def _evaluate(
    arguments: argparse.Namespace,
    settings: Recipe,
    run: Recipe | None,
    folder: Path,
    cluster: Cluster,
    began: float,
) -> None:
    from gbn_keras.certificates.certify import certifier_of
    from gbn_keras.evaluation.evaluate import usual_threat
    from gbn_keras.evaluation.suites import SUITES
    from gbn_keras.inputs import checked_labels
    from training.audit import Audit
    from training.data import describe_data, left_out_table
    from training.model_data import resize_rule_for
    from training.reporting.assessment import Assessment

    with cluster.scope():
        model = model_of(arguments)
    has_radii = run is not None or any(getattr(arguments, norm) for norm in NORMS)
    radii = settings.radii if has_radii else model.metadata.threat
    if not radii and not arguments.curves:
        raise InputError(
            f"{model.path} stores no radii. Add --l1, --l2 or --linf, such as --linf 8/255."
        )
    own = b""
    if cluster.is_chief:
        of_run = run.data_rules if run else None
        own = bytes([stored.data_rules(folder, of_run), stored.finds_out(folder)])
    rules, finds_out = cluster.from_chief(own)
    asked = settings.data, settings.image_size, arguments.resize
    audit = Audit.of(model, *asked, rules, bool(finds_out), is_renamed=bool(arguments.classes))
    data, preprocessing = audit.data, preprocessing_of(arguments)
    if audit.model is not model:
        model, preprocessing = audit.model, audit.model.preprocessing
    cluster.say("\n".join([*audit.findings, describe_data(data)]))
    implied = Preprocessing() if model.source.takes_bytes else model.source.preprocessing
    with cluster.scope():
        source, surrogate = (
            _helper(path, preprocessing.over(implied), arguments.trust)
            for path in (arguments.twin, arguments.surrogate)
        )
        functions = [each and each.function for each in (model, source, surrogate)]
    flags = as_flags(preprocessing) + [
        word for name in arguments.imports for word in ("--import", name)
    ]
    if arguments.resize or data.resize_rule != resize_rule_for(model, None):
        flags += ["--resize", data.resize_rule]
    flags += ["--classes", str(arguments.classes)] if arguments.classes else []
    switches = {"--trust": arguments.trust, "--black-box": arguments.black_box}
    flags += [flag for flag, is_on in switches.items() if is_on]
    for flag, helper in {"twin": source, "surrogate": surrogate}.items():
        flags += [f"--{flag}", str(getattr(arguments, flag))] if helper else []
    assessment = Assessment(
        folder,
        cluster,
        settings,
        data,
        rules,
        arguments.model,
        findings=audit.findings,
        flags=flags,
        saves_examples=arguments.save_examples,
    )
    radii = radii or usual_threat(data.image_shape).radii
    requirements.require_measurable(arguments.require, radii, settings.suite != "none")
    without_gradients = functools.partial(_require_black_box, arguments)
    task = assessment.task(
        functions[0],
        radii,
        batch_size=settings.batch_size,
        source_model=functions[1],
        surrogate=functions[2],
        curves=arguments.curves,
        eight_bit=arguments.eight_bit,
        minutes=arguments.minutes,
        on_useless_gradients=without_gradients,
    )
    classifier, white_box = task.classifiers()
    if "certified" in dict(arguments.require):
        certifier_of(classifier)  # It refuses a model without a proof, before any attack.
    labels = checked_labels(assessment.order.first().labels, len(data.test), classifier.num_classes)
    images, labels = task.images, labels[: len(task.images)]
    is_attacked = settings.suite != "none" or arguments.curves
    if is_attacked and white_box.obstacle:
        without_gradients(white_box.obstacle)

    modules = [Path(inspect.getfile(sys.modules[name])) for name in arguments.imports]
    wanted = {
        "model": stored.file_digest(*model.files()),
        "twin": source and stored.file_digest(*source.files()),
        "surrogate": surrogate and stored.file_digest(*surrogate.files()),
        "data": images.digest(labels),
        "examples": len(images),
        "radii": radii,
        "suite": [settings.suite, SUITES[settings.suite].version],
        "seed": settings.seed,
        "imports": list(map(stored.file_digest, modules)),
        "convention": preprocessing.stated or None,
        "save_examples": arguments.save_examples,
        "curves": arguments.curves or None,
        "eight_bit": arguments.eight_bit or None,
    }
    if rules > 1:
        wanted |= {"data_rules": rules, "test": stored.listing_digest(data.test)}
    if run and (export := arguments.model / "model.onnx").is_file():
        wanted["export"] = stored.file_digest(export)  # The report vouches for it.
    if finds_out:
        classes = arguments.classes and stored.file_digest(arguments.classes)
        wanted |= {"finds_out": True, "findings": audit.findings, "classes": classes}
    wanted = json.loads(json.dumps(wanted))
    if cluster.is_chief:
        stored.claim(folder, wanted, lambda count: images.digest(labels[:count]))
    is_finished = cluster.is_chief and stored.is_finished(folder, wanted)
    if cluster.from_chief(bytes(is_finished)):
        cluster.say(f"This evaluation is finished: see {folder / 'report.html'}")
        return
    cluster.say(f"Device: {cluster.describe()}. Precision: float32.")
    if hint := cluster.unused_gpu():
        cluster.say(hint)

    def on_start() -> None:
        stored.write(folder, wanted, is_finished=False)
        stored.set_aside_unless_continued(folder, task)
        if data.left_out:
            write_text(folder / "left_out.csv", left_out_table(data))
        else:
            (folder / "left_out.csv").unlink(missing_ok=True)

    assessment.run(task, audit.warnings, began=began, on_start=on_start)
    if cluster.is_chief:
        stored.write(folder, wanted, is_finished=True)
        print(folders.listing(folder))


def _require_black_box(arguments: argparse.Namespace, obstacle: str) -> None:
    if not arguments.black_box:
        raise InputError(
            f"{arguments.model} gives no usable gradients: {obstacle}. Attacks without them are "
            "weak, and their figures far too high. Give the model in another form, such as Keras "
            "or PyTorch with logits as its output, or add --black-box to go on all the same."
        )


def _helper(path: Path | None, used: Preprocessing, trust: bool) -> LoadedModel | None:
    """A source model or surrogate takes the model's pixels, unless its file states its own."""
    if path is None:
        return None
    loaded = load_model(path, trust=trust)
    if loaded.states_preprocessing:
        return loaded
    if loaded.source.preprocessing.has_values:  # Its input of bytes settles all but the colours.
        return replace(loaded, preprocessing=Preprocessing(bgr=used.bgr))
    shared = Preprocessing(used.scale, used.mean, used.std, bgr=used.bgr)
    return replace(loaded, preprocessing=shared)


if __name__ == "__main__":
    sys.exit(main())
