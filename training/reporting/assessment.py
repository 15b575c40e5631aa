"""Runs an evaluation into a folder."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import math
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

import gbn_keras as gbn
from gbn_core import migrations
from gbn_core.destination import replacing, write_text
from gbn_core.errors import InputError
from gbn_core.locating import locate_model
from gbn_keras.calling.wrapped import parts_of
from gbn_keras.evaluation.clean_pass import WholeTest
from gbn_keras.evaluation.evaluate import Task
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.record import Record
from gbn_keras.evaluation.report import written_radius
from gbn_keras.evaluation.state import Evaluation
from gbn_keras.evaluation.summary import RecordedExamples
from training.cluster import Cluster
from training.data import Data, Split, describe_resize
from training.data.selection import AttackOrder, attack_order
from training.recipes.schema import Recipe, parse_radius
from training.reporting.export_check import checked_on
from training.reporting.image_table import image_table
from training.reporting.page import render_page
from training.reporting.saved_examples import save_examples
from training.reporting.sharing import ClusterExecutor

# Of a budget, what the whole test set's clean pass may take before the attacks.
CLEAN_PASS_SHARE, CLEAN_PASS_LEAST_SECONDS = 0.2, 5.0


def _images_of(split: Split) -> Images:
    return Images(split.images, len(split), split.image_shape)


@dataclass(frozen=True)
class Assessment:
    """
    Attributes:
        settings: They name the data, the suite, the seed and the number of images to attack.
        rules: The `DataRules` that order the test set.
        model_path: As the user would give it. For a run's folder, the report is of its ONNX file.
        findings: Sentences on how the labels were mapped and the preprocessing was found.
        flags: The words of the command that would repeat it, beyond those of the task.
    """

    folder: Path
    cluster: Cluster
    settings: Recipe
    dataset: Data
    rules: int
    model_path: Path
    findings: Sequence[str] = ()
    flags: Sequence[str] = ()
    saves_examples: bool = False
    gate_accuracies: Sequence[float] = ()

    @functools.cached_property
    def order(self) -> AttackOrder:
        return attack_order(self.dataset.test, self.rules)

    def task(self, model: Any, radii: dict[str, float], **options: Any) -> Task:
        """On the first images of `order`. `options` are those of `Task`."""
        test, settings = self.order.first(self.settings.examples), self.settings
        threat = gbn.ThreatModel(**radii)
        return Task(
            model, _images_of(test), test.labels, threat, settings.suite, settings.seed, **options
        )

    def run(
        self,
        task: Task,
        warnings: Sequence[str] = (),
        began: float | None = None,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """
        Args:
            warnings: Added to the evaluator's own.
            began: The monotonic time from which a budget counts.
            on_start: Called on the chief, once the record has accepted the model and the images.
        """

        def start(evaluation: Evaluation) -> None:
            if self.cluster.is_chief:
                on_start()
            # Only the chief could read them, and the machines' records must stay equal.
            if self.cluster.size == 1:
                for found in migrations.examples_outside_record(self.folder):
                    evaluation.adopt(*found)
                migrations.remove_batch_files(self.folder)

        if self.cluster.is_chief:
            task = dataclasses.replace(task, verbose=True, test=self._whole_test(task))
        began = time.monotonic() if began is None else began
        with contextlib.closing(self._record()) as record:
            report = task.run(record, ClusterExecutor(self.cluster), began, start)
            if self.cluster.is_chief:
                self._write(task, report, warnings)

    def _whole_test(self, task: Task) -> WholeTest:
        minutes = task.minutes or self.settings.minutes or math.inf
        test, seconds = self.order.first(), 60 * minutes * CLEAN_PASS_SHARE
        return WholeTest(_images_of(test), test.labels, max(seconds, CLEAN_PASS_LEAST_SECONDS))

    def _data_notes(self, count: int) -> list[str]:
        notes = [self.order.note(count), *self.dataset.notes]
        if left_out := len(self.dataset.left_out):
            notes.append(
                f"Files or copies left out of the data: {left_out}. left_out.csv gives the reasons."
            )
        return list(filter(None, notes))

    def _record(self) -> Record:
        """The chief's. The other machines work on copies."""
        if self.cluster.size == 1:
            return Record(self.folder, is_folder_locked=True)
        try:
            own = Record(self.folder, is_folder_locked=True) if self.cluster.is_chief else None
        except InputError:
            self.cluster.from_chief(b"")
            raise
        if not (content := self.cluster.from_chief(own.as_bytes() if own else b"")):
            raise InputError("The chief cannot open its record; see its message.")
        return own or Record.from_bytes(content)

    def _write(self, task: Task, report: gbn.Report, warnings: Sequence[str]) -> None:
        examples: Any = report.adversarial
        assert isinstance(examples, RecordedExamples)
        export, check = self.model_path / "model.onnx", None
        if (self.model_path / "config.toml").is_file() and export.is_file():
            report, check = checked_on(export, report, examples, _images_of(self.order.first()))
        report = dataclasses.replace(
            report,
            warnings=list(dict.fromkeys([*warnings, *report.warnings])),
            notes=[*self._data_notes(report.examples), *report.notes],
        )
        rows = self.order.rows[: report.examples]
        files, class_names = self.order.first(len(rows)).file_names(), self.dataset.class_names
        weights = sum(math.prod(each.shape) for each in task.model.weights)
        summary = report.to_dict() | {
            **_named(export if check else self.model_path, task),
            "export_check": check,
            "image_shape": list(task.images.shape),
            "findings": list(self.findings),
            "class_names": list(class_names),
            "weights": weights or None,
            "settings": self._settings(task),
        }
        if self.gate_accuracies:
            summary["gate_accuracies"] = list(self.gate_accuracies)
        # What an earlier call wrote must still match the report.
        if (saved := self.folder / "adversarial.npz").exists() or self.saves_examples:
            save_examples(saved, report, examples, rows if self.order.is_stratified else None)
        plot = None
        if task.curves or report.certified:
            from training.reporting.curves import curves_png  # Matplotlib is slow to import.

            plot = curves_png(report, task.curves)
            with replacing(self.folder / "curves.png") as stream:
                stream.write(plot)
        else:
            (self.folder / "curves.png").unlink(missing_ok=True)
        table = image_table(report, examples.evaluation, rows, files, class_names)
        write_text(self.folder / "images.csv", table)
        page = render_page(
            summary, report, examples, rows, files, plot, describe_resize(self.dataset)
        )
        write_text(self.folder / "report.html", page)
        # Last, because it marks the folder as finished.
        write_text(self.folder / "report.json", json.dumps(summary, indent=2))
        print(report, flush=True)
        if check:
            print(f"Checked on {export}, whose SHA-256 is {summary['model_sha256']}.", flush=True)

    def _settings(self, task: Task) -> dict[str, str]:
        values = {
            "data": self.settings.data,
            "image-size": "x".join(map(str, task.images.shape[:2])),
            **{norm: _exactly(norm, radius) for norm, radius in task.threat.radii.items()},
            "suite": task.suite,
            "examples": len(task.images),
            "seed": task.seed,
            "batch-size": task.batch_size,
        }
        words = [word for flag, value in values.items() for word in (f"--{flag}", str(value))]
        switches = {"--curves": task.curves, "--8-bit": task.eight_bit}
        words += [flag for flag, is_on in switches.items() if is_on]
        command = ["gbn-evaluate", str(self.model_path), *words, *self.flags, "--out", "DIR"]
        backend = keras.backend.backend()
        return {
            "model": str(self.model_path),
            "data": self.settings.data,
            "command": shlex.join(command),
            "device": self.cluster.describe(),
            "gbn-keras": gbn.__version__,
            "keras": keras.__version__,
            backend: importlib.import_module(backend).__version__,
        }


def _exactly(norm: str, radius: float) -> str:
    written = written_radius(norm, radius)
    return written if parse_radius(written) == radius else str(radius)


def _named(given: Path, task: Task) -> dict[str, Any]:
    """The model's short name, and its files with their SHA-256, the main one first."""
    source, path = parts_of(task.model)[0], locate_model(given)[1]
    files = source.files() if hasattr(source, "files") else [path]
    if path.is_dir() and files == [path]:
        files = sorted(filter(Path.is_file, path.rglob("*")), key=lambda e: (-e.stat().st_size, e))
    digests = []
    for file in files:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        digests.append({"name": file.name, "sha256": digest})
    name = Path(*path.parts[-2:]) if given.exists() else given
    return {"model": str(name), "model_sha256": digests[0]["sha256"], "model_files": digests}
