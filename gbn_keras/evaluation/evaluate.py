"""The evaluator's entry point."""

import hashlib
from typing import Any

import numpy as np

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras import backend
from gbn_keras.attacks.iterative import IterativeAttack
from gbn_keras.attacks.victim import Victim, victim_of
from gbn_keras.calling.measuring import measuring
from gbn_keras.calling.wrapped import as_classifier, images_for
from gbn_keras.evaluation import diagnosis
from gbn_keras.evaluation.campaign import Assignment, Campaign, Forgetful, Journal
from gbn_keras.evaluation.progress import progress_bar
from gbn_keras.evaluation.report import Report
from gbn_keras.evaluation.suites import SUITES, Stage, Suite
from gbn_keras.inputs import as_floats, checked_labels
from gbn_keras.threat import ThreatModel


def evaluate(
    classifier: Any,
    x: Any,
    y: Any,
    threat: ThreatModel,
    suite: str = "standard",
    *,
    seed: int = 0,
    batch_size: int = 128,
    twin: Any = None,
    verbose: bool = False,
    journal: Journal | None = None,
) -> Report:
    """Attacks the images in each norm of `threat`. One counts only if it survives every attack.

    Args:
        classifier: Anything that `gbn.wrap` takes or returns. One without gradients, such as a
            `gbn.BlackBox`, gets the black-box attacks.
        x: Channels-last images, float in [0, 1] or uint8.
        y: Class numbers, or one-hot.
        threat: The norms and radii.
        suite: `"standard"` (the figure to publish), `"quick"`, `"pgd"`, `"paper"` or `"none"`.
        seed: The same seed and batch size give the same report on one kind of CPU.
        batch_size: The most images that the model gets at once. Lower it if memory runs out.
        twin: The Keras model that `classifier` was exported from. Attacks that `classifier` does
            not allow run on the twin, and `classifier` judges their examples.
        verbose: Whether to show progress and the time left on standard error.
        journal: Stores finished work, so that an interrupted evaluation can go on.
    """
    require_choice("suite", suite, SUITES)
    require_count("seed", seed, minimum=0)
    require_count("batch_size", batch_size)
    if not isinstance(threat, ThreatModel):
        raise InputError(f"`threat` must be a gbn.ThreatModel; got {threat!r}.")
    classifier, twin = as_classifier(classifier), None if twin is None else as_classifier(twin)
    images = as_floats(images_for(classifier, x))
    with measuring(classifier, twin):
        judge = victim_of(classifier, images.shape[1:], batch_size)
        judge.confirm_copy(images)
        inside = judge if twin is None else victim_of(twin, judge.image_shape, batch_size)
        labels = checked_labels(y, len(images), judge.num_classes)
        options = (seed, batch_size, journal or Forgetful(), verbose)
        return _evaluate(judge, inside, images, labels, threat, suite, *options)


def _evaluate(
    judge: Victim,
    inside: Victim,
    images: np.ndarray,
    labels: np.ndarray,
    threat: ThreatModel,
    suite: str,
    seed: int,
    batch_size: int,
    journal: Journal,
    verbose: bool,
) -> Report:
    """`inside` is the model whose gates and gradients can be reached: the twin, or the judge."""
    flat = images.reshape(len(images), -1)
    clean = judge.decisions(flat)
    is_correct = clean == labels

    chosen = SUITES[suite]
    plan, warnings = _plan(chosen, threat, judge, inside)
    if inside is not judge:
        warnings += diagnosis.twin_warnings(judge, inside, flat)
    if chosen.stages("linf", 1.0, judge) and {each.stage.norm for each in plan} != set(
        threat.norms
    ):
        raise InputError(
            f"The {suite} suite has no attack in every norm for a model without gradients "
            f"({judge.attacked.obstacle}). Use the quick or standard suite, or give its Keras twin."
        )
    with progress_bar(verbose and bool(plan)) as on_progress:
        campaign = Campaign(
            judge, flat, labels, is_correct, plan, chosen.is_cascade, seed, batch_size,
            journal, on_progress, _can_overlap(judge, plan, journal),
        )  # fmt: skip
        campaign.run()

    warnings += diagnosis.model_warnings(judge, flat, float(is_correct.mean()))
    if plan and inside.is_differentiable and is_correct.any():
        warnings += diagnosis.gradient_warnings(inside, flat[is_correct], labels[is_correct])
    warnings += diagnosis.ranking_warnings(campaign.results, campaign.broken, len(labels))
    lacking, few = diagnosis.absent_classes(labels, judge.num_classes)
    attacked = campaign.adversarial
    routed = {"clean": flat} | {
        norm: attacked[norm][is_correct & ~alive] for norm, alive in campaign.survives.items()
    }
    return Report(
        suite=suite,
        suite_version=chosen.version,
        radii=threat.radii,
        seed=seed,
        data_digest=data_digest(images, labels),
        attacks=campaign.results,
        warnings=warnings + lacking,
        notes=_notes(chosen, judge, campaign) + few,
        labels=labels,
        is_correct=is_correct,
        survives=campaign.survives,
        adversarial={norm: found.reshape(images.shape) for norm, found in attacked.items()},
        predictions={"clean": clean} | {norm: judge.decisions(attacked[norm]) for norm in attacked},
        routing={
            name: diagnosis.mean_routing(inside, points)
            for name, points in routed.items()
            if inside.num_domains > 1 and len(points)
        },
        convention=judge.real.summary(),
    )


def _can_overlap(judge: Victim, plan: list[Assignment], journal: Journal) -> bool:
    """One attack leaves a CPU's cores idle between kernels, and another norm's can fill them.

    A user's function or another library's attack may not be safe in threads, and several devices
    must keep in step.
    """
    is_ours = all(
        source.attacked.source.is_thread_safe and isinstance(attack, IterativeAttack)
        for stage, source in plan
        for attack in stage.attacks
    )
    return (
        is_ours
        and judge.real.source.is_thread_safe
        and journal.slots == 1
        and backend.has_spare_cores()
    )


def data_digest(images: np.ndarray, labels: np.ndarray) -> str:
    """Of float32 images and int32 labels."""
    digest = hashlib.sha256(str(images.shape).encode())
    for array in (images, labels):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _plan(
    suite: Suite, threat: ThreatModel, judge: Victim, inside: Victim
) -> tuple[list[Assignment], list[str]]:
    """The stages that can run, and warnings about those that should and cannot."""
    plan, warnings = [], []
    is_open = judge.is_differentiable and judge.attacked.has_exact_logits
    is_open &= inside is judge or not judge.attacked.source.is_copy
    for norm, radius in threat.radii.items():
        for stage in suite.stages(norm, radius, inside):
            if stage.access == "gate-aware" and inside.num_domains < 2:
                continue
            if lack := stage.attacks[0].unavailable():
                warnings.append(f"The attack {stage.name} was skipped: it {lack}.")
            elif stage.access == "black-box" or (stage.access == "white-box" and is_open):
                plan.append(Assignment(stage, judge))
            elif inside.is_differentiable:
                plan.append(Assignment(stage, inside))
            elif open_to_all := [each for each in stage.attacks if each.access == "black-box"]:
                plan.append(Assignment(Stage(stage.name, tuple(open_to_all)), judge))
    if plan and not inside.is_differentiable:
        warnings.append(
            "Only black-box attacks ran, because the model gives no gradients: "
            f"{inside.attacked.obstacle}. They are weak, so the figures are too high. Give the "
            "model in another form, such as Keras or PyTorch, to add the other attacks."
        )
    if inside is judge and judge.real.source.hides_gates:
        warnings.append(
            "The model has gates, and in an export they are out of reach, so no gate-aware attack "
            "ran and the figures are too high. Add --twin (`twin=`) with its Keras model."
        )
    return plan, warnings


def _notes(suite: Suite, judge: Victim, campaign: Campaign) -> list[str]:
    notes = [suite.caveat] if suite.caveat else []
    if (reading := judge.real.reading).returns == "probabilities":
        is_exact = judge.attacked.has_exact_logits
        used = "its logits" if is_exact else "its logarithm, which can underflow"
        ending = "softmax" if reading.sums_to_one else "sigmoid"
        notes.append(f"The model ends in a {ending}; the attacks used {used}.")
    total = len(campaign.labels)
    for row in campaign.results:
        if row.examples < total:
            notes.append(
                f"{row.name} in {row.norm} is slow and attacked only the first {row.examples} of "
                f"{total} images."
            )
        if count := campaign.without_start.get((row.norm, row.name)):
            notes.append(f"{row.name} in {row.norm} found no starting point for {count} images.")
    return notes
