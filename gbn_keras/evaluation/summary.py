"""A report, from the record."""

from collections.abc import Iterator, Mapping

import numpy as np

from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation import diagnosis
from gbn_keras.evaluation.report import AttackResult, Report
from gbn_keras.evaluation.runner import Runner, StageResult
from gbn_keras.evaluation.state import Evaluation
from gbn_keras.evaluation.suites import SMALLEST_RADIUS, Stage
from gbn_keras.threat import ThreatModel

EARLIER = "earlier"
MOST_ROUTED = 1024


class RecordedExamples(Mapping[str, np.ndarray]):
    """`Report.adversarial`, read from the record as it is asked for."""

    def __init__(self, evaluation: Evaluation, radii: dict[str, float]) -> None:
        self.evaluation, self.radii = evaluation, radii

    def rows(self, norm: str, rows: np.ndarray) -> np.ndarray:
        return self.evaluation.examples(norm, self.radii[norm], rows).reshape(
            -1, *self.evaluation.images.shape
        )

    def __getitem__(self, norm: str) -> np.ndarray:
        whole = np.empty((len(self.evaluation.images), *self.evaluation.images.shape), "float32")
        for rows in self.evaluation.images.chunks():
            whole[rows] = self.rows(norm, rows)
        return whole

    def __iter__(self) -> Iterator[str]:
        return iter(self.radii)

    def __len__(self) -> int:
        return len(self.radii)


def report_of(
    runner: Runner, suite: str, threat: ThreatModel, white_box: Classifier, warnings: list[str]
) -> Report:
    evaluation, plan = runner.evaluation, runner.plan
    radii = {norm: threat.radii[norm] for norm in runner.results}
    smallest = {norm: evaluation.smallest(norm) for norm in radii}
    broken = {norm: evaluation.is_broken(norm, radius) for norm, radius in radii.items()}
    results = [result for own in runner.results.values() for result in own]
    rows = [row for norm in radii for row in _rows(runner, norm, broken[norm])]
    masks = {(each.stage.norm, each.stage.name): each.broken for each in results}
    ranked = [row for row in rows if row.name not in (EARLIER, SMALLEST_RADIUS)]
    lacking, few = diagnosis.absent_classes(evaluation.labels, evaluation.classifier.num_classes)
    survives = {norm: evaluation.is_correct & ~broken[norm] for norm in radii}
    cut_short = [_untried(e.stage, e.untried, "time") for e in results if e.untried]
    without_gradient = [
        _untried(stage, count, "gradient")
        for stage in plan.untried
        if (count := int(survives[stage.norm].sum()))
    ]
    is_unattacked = np.zeros_like(evaluation.is_correct)
    for norm, own in runner.results.items():
        is_tried = np.any([e.attacked for e in own], 0) | runner.spared.get(norm, False)
        is_unattacked |= survives[norm] & ~is_tried
    return Report(
        suite=suite,
        suite_version=plan.suite.version,
        radii=threat.radii,
        seed=runner.seed,
        data_digest=evaluation.images.digest(evaluation.labels),
        attacks=rows,
        warnings=[
            *_out_of_time(cut_short, int(is_unattacked.sum())),
            *plan.warnings,
            *warnings,
            *diagnosis.ranking_warnings(ranked, masks, len(evaluation.labels)),
            *lacking,
        ],
        notes=[*_notes(runner, results), *_inherited(runner, broken), *plan.notes, *few],
        labels=evaluation.labels,
        is_correct=evaluation.is_correct,
        survives=survives,
        adversarial=RecordedExamples(evaluation, radii),  # type: ignore[arg-type]
        predictions={"clean": evaluation.predicted}
        | {
            norm: np.where(broken[norm], smallest[norm].predicted, evaluation.predicted)
            for norm in radii
        },
        routing=_routing(evaluation, white_box, radii, broken) if white_box.num_domains > 1 else {},
        convention=evaluation.classifier.summary(),
        smallest_radius={
            norm: np.where(
                evaluation.is_correct, _reported(each.distances, broken[norm], radii[norm]), 0.0
            )
            for norm, each in smallest.items()
        },
        eight_bit=evaluation.classifier.is_eight_bit,
        untried=[*cut_short, *without_gradient],
        unattacked=int(is_unattacked.sum()),
        has_skipped_attacks=plan.has_skipped_attacks or bool(plan.untried),
        is_cascade=plan.suite.is_cascade,
        names_one_class=False,
        has_useless_gradients=False,
        test=None,
        certified_radius={},
        test_certified=None,
    )


def _untried(stage: Stage, images: int, lacking: str) -> dict[str, object]:
    return {"norm": stage.norm, "name": stage.name, "images": images, "lacking": lacking}


def _reported(distances: np.ndarray, is_broken: np.ndarray, radius: float) -> np.ndarray:
    """Whole levels can measure a rounding error more than the radius that they fill."""
    return np.where(is_broken, np.minimum(distances, radius), distances)


def _rows(runner: Runner, norm: str, broken: np.ndarray) -> list[AttackResult]:
    robust, rows = runner.evaluation.is_correct.copy(), []
    for result in runner.results[norm]:
        if result.untried and not runner.plan.suite.is_cascade:
            continue  # Images that it never attacked would count as having resisted it.
        stage = result.stage
        count = min(stage.most_examples or len(robust), len(robust))
        left = robust if runner.plan.suite.is_cascade else result.targets
        rows.append(
            AttackResult(
                norm,
                stage.name,
                stage.access,
                accuracy=float((left & ~result.broken)[:count].mean()),
                examples=count,
                added=int((robust & result.broken).sum()),
                settings=[attack.settings() for attack in stage.attacks],
                attacked=int(result.attacked.sum()),
                passes=round(result.passes),
            )
        )
        robust &= ~result.broken
    if added := int((robust & broken).sum()):
        accuracy = float((robust & ~broken).mean())
        rows.append(AttackResult(norm, EARLIER, "record", accuracy, len(robust), added, [], 0, 0))
    return rows


def _out_of_time(untried: list[dict[str, object]], unattacked: int) -> list[str]:
    if not untried:
        return []
    by_norm: dict[object, list[str]] = {}
    for each in untried:
        by_norm.setdefault(each["norm"], []).append(str(each["name"]))
    listing = "; ".join(f"in {norm}: {', '.join(names)}" for norm, names in by_norm.items())
    never = f" {unattacked} images that count as robust were not attacked at all in some norm."
    return [
        f"Time ran out, so the figures are too high. Left untried on some images, {listing}."
        f"{never if unattacked else ''} Repeat it with the same record to go on."
    ]


def _notes(runner: Runner, results: list[StageResult]) -> list[str]:
    classifier, total = runner.evaluation.classifier, len(runner.evaluation.labels)
    notes = [caveat] if (caveat := runner.plan.suite.caveat) else []
    if (output_type := classifier.output_type).returns == "probabilities":
        is_exact = classifier.has_exact_logits
        used = "its logits" if is_exact else "its logarithm, which can underflow"
        activation = "softmax" if output_type.sums_to_one else "sigmoid"
        notes.append(f"The model ends in a {activation}; the attacks used {used}.")
    if classifier.is_eight_bit:
        notes.append("Only 8-bit examples count, so an attacker with finer values may do better.")
    for result in results:
        name = f"{result.stage.name} in {result.stage.norm}"
        if (count := result.stage.most_examples or total) < total:
            notes.append(f"{name} is slow and attacked only the first {count} of {total} images.")
        if result.without_start:
            notes.append(f"{name} found no starting point for {result.without_start} images.")
    return notes


def _inherited(runner: Runner, broken: dict[str, np.ndarray]) -> list[str]:
    """Says so if the figures are lower than those of this suite alone may be."""
    counts = {}
    for norm, own in runner.results.items():
        by_this_suite = np.any([each.attacked & each.broken for each in own], axis=0)
        if count := int((broken[norm] & ~by_this_suite).sum()):
            counts[norm] = count
    if not counts:
        return []
    listing = ", ".join(f"{count} in {norm}" for norm, count in counts.items())
    return [
        f"Some images ({listing}) count as broken by examples that the record holds from another "
        "suite, version, radius or seed. This suite alone may give higher figures."
    ]


def _routing(
    evaluation: Evaluation,
    white_box: Classifier,
    radii: dict[str, float],
    broken: dict[str, np.ndarray],
) -> dict[str, list[list[float]]]:
    def mean(norm: str | None, rows: np.ndarray) -> list[list[float]]:
        chunks = list(evaluation.images.chunks(rows[:MOST_ROUTED]))
        points = (
            evaluation.examples(norm, radii[norm], each) if norm else evaluation.images[each]
            for each in chunks
        )
        return diagnosis.mean_routing(white_box, points)

    return {"clean": mean(None, np.arange(len(evaluation.labels)))} | {
        norm: mean(norm, np.flatnonzero(broken[norm])) for norm in radii if broken[norm].any()
    }
