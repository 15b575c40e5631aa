"""Runs an evaluation into a folder."""

import dataclasses
import json
import math
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gbn_keras as gbn
from export.arguments import as_flags
from gbn_core.convention import Convention
from training.cluster import Cluster
from training.formats import replacing, write_text
from training.reporting.journal import FolderJournal
from training.reporting.page import render_page


@dataclass(frozen=True)
class Assessment:
    folder: Path
    cluster: Cluster
    threat: gbn.ThreatModel
    suite: str
    seed: int
    data: str
    class_names: Sequence[str]
    model_path: Path
    twin_path: Path | None = None
    batch_size: int = 128
    saves_examples: bool = False
    imports: Sequence[str] = ()
    gate_accuracies: Sequence[float] = ()
    convention: Convention = Convention()  # noqa: RUF009  (it is frozen)

    def run(
        self,
        classifier: Any,
        images: np.ndarray,
        labels: np.ndarray,
        warnings: list[str],
        twin: Any = None,
    ) -> None:
        """`warnings` are added to the evaluator's own."""
        journal = self.folder / "evaluation"
        report = gbn.evaluate(
            classifier,
            images,
            labels,
            self.threat,
            self.suite,
            seed=self.seed,
            batch_size=self.batch_size,
            twin=twin,
            verbose=self.cluster.is_chief,
            journal=FolderJournal(journal, self.cluster),
        )
        if not self.cluster.is_chief:
            return
        report = dataclasses.replace(report, warnings=[*warnings, *report.warnings])
        if self.saves_examples:
            self._save_examples(report, images)
        weights = sum(math.prod(each.shape) for each in classifier.weights)
        summary = report.to_dict() | {
            "class_names": list(self.class_names),
            "weights": weights or None,
            "settings": self._settings(images),
        }
        if self.gate_accuracies:
            summary["gate_accuracies"] = list(self.gate_accuracies)
        write_text(self.folder / "report.html", render_page(summary, report, images))
        # Last, because it marks the folder as finished.
        write_text(self.folder / "report.json", json.dumps(summary, indent=2))
        shutil.rmtree(journal, ignore_errors=True)
        print(report, flush=True)

    def _save_examples(self, report: gbn.Report, images: np.ndarray) -> None:
        arrays: dict[str, Any] = {"images": images, "labels": report.labels, **report.adversarial}
        arrays |= {f"{norm}_broken": ~alive for norm, alive in report.survives.items()}
        with replacing(self.folder / "adversarial.npz") as stream:
            np.savez_compressed(stream, **arrays)

    def _settings(self, images: np.ndarray) -> dict[str, str]:
        flags = {
            "data": self.data,
            "image-size": "x".join(map(str, images.shape[1:3])),
            **self.threat.radii,
            "suite": self.suite,
            "examples": len(images),
            "seed": self.seed,
            "batch-size": self.batch_size,
            "twin": self.twin_path,
        }
        pairs = [*flags.items(), *(("import", name) for name in self.imports), ("out", "DIR")]
        words = [
            word for flag, value in pairs if value is not None for word in (f"--{flag}", str(value))
        ]
        return {
            "model": str(self.model_path),
            "data": self.data,
            "command": shlex.join(
                ["gbn-evaluate", str(self.model_path), *as_flags(self.convention), *words]
            ),
            "device": self.cluster.describe(),
            "gbn-keras": gbn.__version__,
            "keras": keras.__version__,
            "tensorflow": tf.__version__,
        }
