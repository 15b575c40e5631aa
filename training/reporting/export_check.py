"""Makes a run's report one of the ONNX file that ships, by giving it every image and example."""

import dataclasses
from pathlib import Path

import numpy as np

from gbn_cli.loading import load_model
from gbn_core.certified import exported_certifier
from gbn_core.errors import InputError
from gbn_core.predictor import Predictor
from gbn_keras import Report
from gbn_keras.calling.classifier import COMPARED_IMAGES, TRANSLATION_TOLERANCE
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.proofs import with_certificates
from gbn_keras.evaluation.report import CleanResult
from gbn_keras.evaluation.state import Evaluation
from gbn_keras.evaluation.summary import RecordedExamples


def checked_on(
    path: Path, report: Report, examples: RecordedExamples, test: Images
) -> tuple[Report, dict[str, int] | None]:
    """The report with that file's answers, and the counts of what it was given.

    The counts are None if the file is no export of the attacked model. A warning then says so.
    """
    assert report.test is not None
    try:
        export = _export_of(examples.evaluation, path)
        certifier = exported_certifier(export) if report.certified else None
    except InputError as error:
        warning = f"This report does not vouch for {path.name}. {error}"
        return dataclasses.replace(report, warnings=[*report.warnings, warning]), None

    def classes(points: np.ndarray) -> np.ndarray:
        return export.output_type.classes(export.outputs(points))

    classified = np.arange(len(report.test.predicted))
    clean = np.concatenate([classes(test[rows]) for rows in test.chunks(classified)])
    is_correct = clean[: report.examples] == report.labels
    predictions, given, resisted = {"clean": clean[: report.examples]}, 0, 0
    for norm, survives in report.survives.items():
        predictions[norm] = report.predictions[norm].copy()
        for rows in test.chunks(np.flatnonzero(report.is_correct & ~survives)):
            answers = classes(examples.rows(norm, rows))
            is_fooled = answers != report.labels[rows]
            predictions[norm][rows[is_fooled]] = answers[is_fooled]
            given, resisted = given + len(rows), resisted + int((~is_fooled).sum())
    differing, notes = int((clean != report.test.predicted).sum()), report.notes
    if differing or resisted:
        notes = [
            *notes,
            f"{path.name} answers otherwise than the attacked Keras model on {differing} of "
            f"{len(clean)} images, and resists {resisted} of {given} examples. Rounding decides "
            f"such near ties. The clean figures are those of {path.name}, and an image counts as "
            "robust only if it is so in both.",
        ]
    checked = dataclasses.replace(
        report,
        notes=notes,
        is_correct=is_correct,
        survives={norm: each & is_correct for norm, each in report.survives.items()},
        smallest_radius={
            norm: np.where(is_correct, each, 0.0) for norm, each in report.smallest_radius.items()
        },
        predictions=predictions,
        test=CleanResult(report.test.labels, clean),
    )
    if certifier is not None:  # A proof is of exact weights, so only the file's own will do.
        checked = with_certificates(checked, certifier, test)
    return checked, {"images": len(clean), "examples": given, "differing": differing + resisted}


def _export_of(evaluation: Evaluation, path: Path) -> Predictor:
    classifier, images = evaluation.classifier, evaluation.images[:COMPARED_IMAGES]
    export = load_model(path).predictor(classifier.image_shape)
    found = np.asarray(classifier.own_outputs(export.predict_logits(images)))
    expected = classifier.outputs(images)
    # The median, since a hard gate that is nearly tied may go either way on a rare image.
    gap = np.median(np.abs(found - expected).max(1)) if found.shape == expected.shape else np.inf
    if not gap <= TRANSLATION_TOLERANCE * max(1, np.abs(expected).max()):
        raise InputError("Its outputs are not those of the attacked model. Evaluate it by itself.")
    return export
