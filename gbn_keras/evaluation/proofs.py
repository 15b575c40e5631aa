"""A model's certificates in an evaluation: what they spare the attacks, and add to the report."""

import dataclasses
from typing import Any

import numpy as np

from gbn_core.certified import Certifier, LostProof, NoProof
from gbn_core.errors import InputError
from gbn_core.names import NORMS
from gbn_keras.calling.keras_model import KerasSource
from gbn_keras.calling.wrapped import parts_of
from gbn_keras.certificates.certify import certifier_of
from gbn_keras.certificates.shares import certified_shares, covers
from gbn_keras.evaluation.images import Images
from gbn_keras.evaluation.report import Report
from gbn_keras.evaluation.state import Evaluation
from gbn_keras.threat import ThreatModel


class BrokenCertificate(InputError):
    """An example lies where the model's proof says that there is none."""


def _radii_of(
    certifier: Certifier, images: Images, is_correct: np.ndarray
) -> dict[str, np.ndarray]:
    """Of as many of the first images as `is_correct` covers. A wrong answer gets 0."""
    chunks = images.chunks(np.arange(len(is_correct)))
    radii = np.concatenate([certifier(images[rows]) for rows in chunks]).astype("float64")
    return dict(zip(NORMS, np.where(is_correct, radii.T, 0.0), strict=True))


def with_certificates(report: Report, certifier: Certifier, test: Images) -> Report:
    """`test` begins with the report's images."""
    whole = report.test if report.test and report.test.is_whole else None
    is_correct = whole.predicted == whole.labels if whole else report.is_correct
    radii = _radii_of(certifier, test, is_correct)
    return dataclasses.replace(
        report,
        certified_radius={norm: radii[norm][: report.examples] for norm in report.radii},
        test_certified=certified_shares(radii, report.radii) if whole else None,
    )


class Proofs:
    """It changes nothing for a model that has no proof."""

    def __init__(self, evaluation: Evaluation, model: Any, threat: ThreatModel) -> None:
        self._evaluation, self._threat = evaluation, threat
        self._certifier: Certifier | None = None
        self._notes: list[str] = []
        try:
            # The attacks run on a float32 copy, whose proof would not cover a mixed model.
            given = dataclasses.replace(evaluation.classifier, source=parts_of(model)[0])
            self._certifier = certifier_of(given)
        except LostProof as error:
            self._notes.append(str(error))
        except NoProof:
            pass
        self._radii: dict[str, np.ndarray] = {}
        if self._certifier is not None:
            radii = _radii_of(self._certifier, evaluation.images, evaluation.is_correct)
            self._radii = {norm: radii[norm] for norm in threat.norms}

    def spared(self) -> dict[str, np.ndarray]:
        """For each norm, the images that need no attack. An export's word is not taken for it."""
        if not isinstance(self._evaluation.classifier.source, KerasSource):
            return {}
        return {norm: covers(each, self._threat.radii[norm]) for norm, each in self._radii.items()}

    def added_to(self, report: Report, test: Images) -> Report:
        if self._certifier is None:
            return dataclasses.replace(report, notes=[*report.notes, *self._notes])
        self._require_unbroken()
        return with_certificates(report, self._certifier, test)

    def _require_unbroken(self) -> None:
        for norm, radii in self._radii.items():
            found = self._evaluation.smallest(norm)
            for row in np.flatnonzero((radii > 0) & (found.distances <= radii)):
                raise BrokenCertificate(
                    f"The certificate of image {row} is false: {found.attacks[row]} found an "
                    f"example at {norm} distance {found.distances[row]:.6g}, inside the certified "
                    f"radius of {radii[row]:.6g}. No report was made. Rely on none of this model's "
                    "certificates, and report this as a bug."
                )
