"""A report, from the record."""

from collections.abc import Iterator, Mapping

import numpy as np

from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation import diagnosis
from gbn_keras.evaluation.campaign import Campaign, Course
from gbn_keras.evaluation.case import Case
from gbn_keras.evaluation.jobs import settings_of
from gbn_keras.evaluation.report import AttackResult, Report
from gbn_keras.threat import ThreatModel

EARLIER = "earlier"
MOST_ROUTED = 1024


class RecordedExamples(Mapping[str, np.ndarray]):
    """`Report.adversarial`, read from the record as it is asked for."""

    def __init__(self, case: Case, radii: dict[str, float]) -> None:
        self.case, self.radii = case, radii

    def rows(self, norm: str, rows: np.ndarray) -> np.ndarray:
        return self.case.examples(norm, self.radii[norm], rows).reshape(-1, *self.case.images.shape)

    def __getitem__(self, norm: str) -> np.ndarray:
        whole = np.empty((len(self.case.images), *self.case.images.shape), "float32")
        for rows in self.case.images.chunks():
            whole[rows] = self.rows(norm, rows)
        return whole

    def __iter__(self) -> Iterator[str]:
        return iter(self.radii)

    def __len__(self) -> int:
        return len(self.radii)


def report_of(
    campaign: Campaign, suite: str, threat: ThreatModel, inside: Classifier, warnings: list[str]
) -> Report:
    case, plan = campaign.case, campaign.plan
    radii = {norm: threat.radii[norm] for norm in campaign.courses}
    smallest = {norm: case.smallest(norm) for norm in radii}
    broken = {norm: case.is_broken(norm, radius) for norm, radius in radii.items()}
    courses = [course for own in campaign.courses.values() for course in own]
    rows = [row for norm in radii for row in _rows(campaign, norm, broken[norm])]
    masks = {(each.stage.norm, each.stage.name): each.broken for each in courses}
    ranked = [row for row in rows if row.name not in (EARLIER, "smallest-radius")]
    lacking, few = diagnosis.absent_classes(case.labels, case.judge.num_classes)
    untried = [
        {"norm": each.stage.norm, "name": each.stage.name, "images": each.untried}
        for each in courses
        if each.untried
    ]
    is_unattacked = np.zeros_like(case.is_correct)
    for norm, own in campaign.courses.items():
        is_unattacked |= case.is_correct & ~broken[norm] & ~np.any([e.attacked for e in own], 0)
    return Report(
        suite=suite,
        suite_version=plan.suite.version,
        radii=threat.radii,
        seed=campaign.seed,
        data_digest=case.images.digest(case.labels),
        attacks=rows,
        warnings=[
            *_out_of_time(untried, int(is_unattacked.sum())),
            *plan.warnings,
            *warnings,
            *diagnosis.ranking_warnings(ranked, masks, len(case.labels)),
            *lacking,
        ],
        notes=[*_notes(campaign, courses), *plan.notes, *few],
        labels=case.labels,
        is_correct=case.is_correct,
        survives={norm: case.is_correct & ~broken[norm] for norm in radii},
        adversarial=RecordedExamples(case, radii),  # type: ignore[arg-type]
        predictions={"clean": case.predicted}
        | {
            norm: np.where(broken[norm], smallest[norm].predicted, case.predicted) for norm in radii
        },
        routing=_routing(case, inside, radii, broken) if inside.num_domains > 1 else {},
        convention=case.judge.real.summary(),
        smallest_radius={
            norm: np.where(
                case.is_correct, _reported(each.distances, broken[norm], radii[norm]), 0.0
            )
            for norm, each in smallest.items()
        },
        eight_bit=case.judge.is_eight_bit,
        untried=untried,
        unattacked=int(is_unattacked.sum()),
        has_skipped_attacks=plan.has_skipped_attacks,
    )


def _reported(distances: np.ndarray, is_broken: np.ndarray, radius: float) -> np.ndarray:
    """Whole levels can measure a rounding error more than the radius that they fill."""
    return np.where(is_broken, np.minimum(distances, radius), distances)


def _rows(campaign: Campaign, norm: str, broken: np.ndarray) -> list[AttackResult]:
    standing, rows = campaign.case.is_correct.copy(), []
    for course in campaign.courses[norm]:
        if course.untried and not campaign.plan.suite.is_cascade:
            continue  # Images that it never met would count as having resisted it.
        stage = course.stage
        count = min(stage.most_examples or len(standing), len(standing))
        left = standing if campaign.plan.suite.is_cascade else course.targets
        rows.append(
            AttackResult(
                norm,
                stage.name,
                stage.access,
                accuracy=float((left & ~course.broken)[:count].mean()),
                examples=count,
                added=int((standing & course.broken).sum()),
                settings=list(map(settings_of, stage.attacks)),
                attacked=int(course.attacked.sum()),
                passes=round(course.passes),
            )
        )
        standing &= ~course.broken
    if added := int((standing & broken).sum()):
        accuracy = float((standing & ~broken).mean())
        rows.append(AttackResult(norm, EARLIER, "record", accuracy, len(standing), added, []))
    return rows


def _out_of_time(untried: list[dict[str, object]], unattacked: int) -> list[str]:
    if not untried:
        return []
    by_norm: dict[object, list[str]] = {}
    for each in untried:
        by_norm.setdefault(each["norm"], []).append(str(each["name"]))
    listing = "; ".join(f"in {norm}: {', '.join(names)}" for norm, names in by_norm.items())
    never = f" {unattacked} images that count as standing met no attack in some norm."
    return [
        f"Time ran out, so the figures are too high. Left untried on some images, {listing}."
        f"{never if unattacked else ''} Repeat it with the same record to go on."
    ]


def _notes(campaign: Campaign, courses: list[Course]) -> list[str]:
    judge, total = campaign.case.judge, len(campaign.case.labels)
    notes = [caveat] if (caveat := campaign.plan.suite.caveat) else []
    if (reading := judge.real.reading).returns == "probabilities":
        is_exact = judge.attacked.has_exact_logits
        used = "its logits" if is_exact else "its logarithm, which can underflow"
        ending = "softmax" if reading.sums_to_one else "sigmoid"
        notes.append(f"The model ends in a {ending}; the attacks used {used}.")
    if judge.is_eight_bit:
        notes.append("Only 8-bit examples count, so an attacker with finer values may do better.")
    for course in courses:
        name = f"{course.stage.name} in {course.stage.norm}"
        if (count := course.stage.most_examples or total) < total:
            notes.append(f"{name} is slow and attacked only the first {count} of {total} images.")
        if course.without_start:
            notes.append(f"{name} found no starting point for {course.without_start} images.")
    return notes


def _routing(
    case: Case, inside: Classifier, radii: dict[str, float], broken: dict[str, np.ndarray]
) -> dict[str, list[list[float]]]:
    def mean(norm: str | None, rows: np.ndarray) -> list[list[float]]:
        chunks = list(case.images.chunks(rows[:MOST_ROUTED]))
        points = (
            case.examples(norm, radii[norm], each) if norm else case.images[each] for each in chunks
        )
        return diagnosis.mean_routing(inside, points)

    return {"clean": mean(None, np.arange(len(case.labels)))} | {
        norm: mean(norm, np.flatnonzero(broken[norm])) for norm in radii if broken[norm].any()
    }
