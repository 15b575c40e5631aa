"""Which of a suite's stages can run on a model, and what its symptoms add to them."""

import dataclasses
from dataclasses import dataclass, field

from gbn_core.errors import InputError
from gbn_keras import backend
from gbn_keras.attacks import Attack, Square
from gbn_keras.attacks.smallest import SmallestRadius
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.diagnosis import Symptoms
from gbn_keras.evaluation.identity import short_name
from gbn_keras.evaluation.jobs import Job
from gbn_keras.evaluation.suites import SUITES, Stage, Suite, detour_stages, kind_of
from gbn_keras.threat import ThreatModel

# For a random model: the passes that each step averages, and those that score an image.
SAMPLES, VOTES = 8, 15
_ANSWERED = {
    "straight-through": "rounds, thresholds or stops its gradient",
    "past-front": "changes the image before its first layer",
}


@dataclass
class Plan:
    suite: Suite
    is_judge_safe: bool
    stages: list[tuple[Stage, list[Job]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_skipped_attacks: bool = False

    @property
    def is_thread_safe(self) -> bool:
        """A user's function or another library's attack may not be."""
        return (
            all(
                job.source.is_thread_safe and job.attack.is_thread_safe
                for _, jobs in self.stages
                for job in jobs
            )
            and self.is_judge_safe
        )


def plan_for(
    name: str,
    threat: ThreatModel,
    judge: Classifier,
    inside: Classifier,
    symptoms: Symptoms,
    curves: bool = False,
) -> Plan:
    """`inside` is the model whose gates and gradients can be reached: the twin, or the judge."""
    plan = Plan(SUITES[name], judge.is_thread_safe)
    is_open = judge.is_differentiable and judge.attacked.has_exact_logits
    # A twin is quicker than a file's translation, and its layers can be seen.
    is_open &= inside is judge or not (judge.attacked.source.is_copy or plan.suite.is_adaptive)
    twin = "" if inside is judge else f"twin {short_name(inside)}"
    surrogate = "" if judge.surrogate is None else f"surrogate {short_name(judge.surrogate)}"

    def add(stage: Stage, source: Classifier) -> None:
        helper = " ".join(
            filter(None, [twin * (source is not judge), surrogate * _uses_surrogate(stage)])
        )
        draws_in = plan.suite.is_adaptive and stage.is_within_radius and not symptoms.is_random
        jobs = [
            Job(stage.name, *pair, source, helper, draws_in) for pair in enumerate(stage.attacks)
        ]
        if any(job.attack.cost(source) for job in jobs):
            plan.stages.append((stage, jobs))

    for norm, radius in threat.radii.items():
        stages = plan.suite.stages(norm, radius, inside)
        if plan.suite.is_adaptive:
            plan.has_skipped_attacks |= not symptoms.can_smooth and any(map(_is_smoothed, stages))
            stages = _answering(stages, symptoms, bool(surrogate), is_thorough=name != "quick")
        for stage in stages:
            if stage.access == "gate-aware" and inside.num_domains < 2:
                plan.has_skipped_attacks |= inside.real.source.hides_gates
                continue
            if lack := stage.attacks[0].unavailable():
                plan.warnings.append(f"The attack {stage.name} was skipped: it {lack}.")
                plan.has_skipped_attacks = True
            elif stage.access in ("black-box", "transfer") or (
                stage.access == "white-box" and is_open
            ):
                add(stage, judge)
            elif inside.is_differentiable:
                add(stage, inside)
            else:
                plan.has_skipped_attacks = True
                if open_to_all := [each for each in stage.attacks if each.access == "black-box"]:
                    add(Stage(stage.name, tuple(open_to_all)), judge)
        if stages and norm not in {stage.norm for stage, _ in plan.stages}:
            raise InputError(
                f"The {name} suite has no attack in every norm for a model without gradients "
                f"({judge.attacked.obstacle}). Use quick or standard, or give its Keras twin."
            )
        if curves:
            kinds = tuple(map(kind_of, _guides(inside, symptoms)))
            search = SmallestRadius(norm, radius, gradients=kinds)
            search = search.averaged(SAMPLES) if symptoms.is_random else search
            add(Stage("smallest-radius", (search,), is_within_radius=False), inside)
    _remark(plan, judge, inside, symptoms)
    return plan


def _uses_surrogate(stage: Stage) -> bool:
    return any(each.name == "surrogate" for each in stage.attacks[0].gradients)


def _is_smoothed(stage: Stage) -> bool:
    return any(each.name == "softened-activations" for each in stage.attacks[0].gradients)


def _guides(inside: Classifier, symptoms: Symptoms) -> tuple[str, ...]:
    own = ("model", *["smoothed"] * symptoms.can_smooth, *["soft-gates"] * (inside.num_domains > 1))
    borrowed = ["surrogate"] * (inside.surrogate is not None)
    return (*symptoms.detours, *borrowed, *(own if inside.is_differentiable else ()))


def _answering(
    stages: list[Stage], symptoms: Symptoms, has_surrogate: bool, is_thorough: bool
) -> list[Stage]:
    """The stages, with what answers a model's hidden gradients or its randomness."""
    norm, radius = stages[0].norm, stages[0].attacks[0].radius
    guides = [*symptoms.detours, *["surrogate"] * has_surrogate]
    added = [stage for guide in guides for stage in detour_stages(norm, radius, guide, is_thorough)]
    stages = [*stages[:2], *added, *stages[2:]]
    if not symptoms.can_smooth:
        stages = [each for each in stages if not _is_smoothed(each)]
    if symptoms.has_flat_gradient:
        # The margins that rank the images mean little then.
        stages = [
            dataclasses.replace(each, attacks=(_longer(each.attacks[0]),), patience=None)
            if each.name == "square"
            else each
            for each in stages
        ]
    if not symptoms.is_random:
        return stages
    return [
        dataclasses.replace(each, attacks=tuple(one.averaged(SAMPLES) for one in each.attacks))
        for each in stages
        if each.attacks[0].gradient or each.name == "square"
    ]


def _longer(square: Attack) -> Attack:
    assert isinstance(square, Square)
    return dataclasses.replace(square, queries=max(square.queries, 500))


def _remark(plan: Plan, judge: Classifier, inside: Classifier, symptoms: Symptoms) -> None:
    if plan.stages and not inside.is_differentiable:
        ran = (
            "black-box and transfer" if plan.suite.is_adaptive and judge.surrogate else "black-box"
        )
        plan.warnings.append(
            f"Only {ran} attacks ran, because the model gives no gradients: "
            f"{inside.attacked.obstacle}. They are weak, so the figures are too high. Give the "
            "model in another form, such as Keras or PyTorch, or a surrogate, to add other attacks."
        )
    if inside is judge and judge.real.source.hides_gates:
        plan.warnings.append(
            "The model has gates, and in an export they are out of reach, so no gate-aware attack "
            "ran and the figures are too high. Add --twin (`twin=`) with its Keras model."
        )
    if not plan.suite.is_adaptive:
        plan.notes += ["Only quick and standard attack through a surrogate."] * bool(
            judge.surrogate
        )
        return
    plan.notes += [
        f"The model {_ANSWERED[each]}, so {each} attacks were added." for each in symptoms.detours
    ]
    if symptoms.is_random:
        plan.notes.append(
            f"Gradients were averaged over {SAMPLES} passes, and an image's class is the one that "
            f"the model gave it most often in {VOTES} passes."
        )
    if not backend.HAS_DETOURS and not inside.attacked.source.has_own_detours:
        plan.notes.append(
            "Smoothed and straight-through gradients need TensorFlow, and may find more."
        )
