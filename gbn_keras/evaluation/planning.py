"""Which of a suite's stages apply to a model, and on what each of them runs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from gbn_core.errors import InputError
from gbn_keras.attacks.smallest import SmallestRadius
from gbn_keras.calling.classifier import Classifier
from gbn_keras.evaluation.identity import short_name
from gbn_keras.evaluation.jobs import Job
from gbn_keras.evaluation.suites import SMALLEST_RADIUS, SUITES, Stage, Suite, Traits
from gbn_keras.gradients import (
    Exact,
    Gradient,
    SkipPreprocessing,
    SoftenedActivations,
    SoftenedGates,
    StraightThrough,
    Surrogate,
)
from gbn_keras.threat import ThreatModel

# For a random model: the passes that each step averages, and those that decide an image's class.
SAMPLES, VOTES = 8, 15
_WHY_ADDED = {
    "straight-through": "rounds, thresholds or stops its gradient",
    "skip-preprocessing": "changes the image before its first layer",
}
# The search for the smallest radius takes those in turn that apply to the model.
_SEARCH_GRADIENTS = (
    StraightThrough(),
    SkipPreprocessing(),
    Surrogate(),
    Exact(),
    SoftenedActivations(),
    SoftenedGates(),
)


@dataclass
class Plan:
    """
    Attributes:
        stages: Those that will run, each with a job for each of its attacks.
        untried: Those that apply to the model, but whose gradient cannot be taken.
        has_skipped_attacks: Whether a stage was left out for lack of gradients, gates or a package.
    """

    suite: Suite
    stages: list[tuple[Stage, list[Job]]] = field(default_factory=list)
    untried: list[Stage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_skipped_attacks: bool = False

    @property
    def gradient_names(self) -> set[str]:
        return {gradient.name for stage, _ in self.stages for gradient in stage.gradients}


@dataclass
class Planner:
    """
    Attributes:
        classifier: The model under evaluation.
        white_box: The model whose gates and gradients are used: the source model, if one is given.
        has_flat_gradient: Whether the exact gradient fails on a notable share of the images.
        try_gradient: Takes a gradient once, and returns why that failed, if it did.
    """

    classifier: Classifier
    white_box: Classifier
    has_flat_gradient: bool = False
    try_gradient: Callable[[Gradient], str | None] = lambda gradient: None

    def __post_init__(self) -> None:
        source, surrogate = self.white_box, self.classifier.surrogate
        self._source_name = "" if source is self.classifier else f"source {short_name(source)}"
        self._surrogate_name = "" if surrogate is None else f"surrogate {short_name(surrogate)}"
        self._obstacles: dict[str, str | None] = {}

    def plan(self, suite: str, threat: ThreatModel, curves: bool = False) -> Plan:
        plan, model = Plan(SUITES[suite]), self.white_box
        traits = Traits(model.image_shape[-1] == 3, model.is_differentiable, self.has_flat_gradient)
        for norm, radius in threat.radii.items():
            stages = plan.suite.stages(norm, radius, traits)
            for place, stage in enumerate(stages):
                if runnable := self._runnable(stage, plan):
                    self._add(runnable, place, plan)
            if stages and norm not in {stage.norm for stage, _ in plan.stages}:
                raise InputError(
                    f"The {suite} suite has no attack in every norm for a model without gradients "
                    f"({self.classifier.obstacle}). Use quick or standard, or give its Keras "
                    "source model as `twin`."
                )
            if curves:
                search = SmallestRadius(norm, radius, gradients=self.gradients())
                self._add(Stage(SMALLEST_RADIUS, (search,)), len(stages), plan)
        plan.has_skipped_attacks |= bool(plan.stages) and model.source.hides_gates
        plan.warnings += self._warnings(plan)
        plan.notes += self._notes(plan)
        return plan

    def _runnable(self, stage: Stage, plan: Plan) -> Stage | None:
        """The stage, or as much of it as can run. What the model loses by that goes into `plan`."""
        model, first = self.white_box, stage.attacks[0]
        if stage.access == "gate-aware" and model.num_domains < 2:
            return None
        if stage.access == "transfer":
            return None if model.surrogate is None else stage
        if lack := first.unavailable():
            plan.warnings.append(f"The attack {stage.name} was skipped: it {lack}.")
            plan.has_skipped_attacks = True
            return None
        if stage.access != "black-box" and not model.is_differentiable:
            plan.has_skipped_attacks = True
            rest = tuple(each for each in stage.attacks if each.access == "black-box")
            return Stage(stage.name, rest) if rest else None
        if first.gradient is None:
            return stage
        if self._obstacle(first.gradient):
            plan.untried.append(stage)
            return None
        return stage if first.gradient.applies_to(model) else None

    def _obstacle(self, gradient: Gradient) -> str | None:
        """Why the backend cannot take this kind of gradient of a model that has gradients."""
        if gradient.name not in self._obstacles:
            found = gradient.obstacle(self.white_box)
            if not found and gradient.applies_to(self.white_box):
                found = self.try_gradient(gradient)
            self._obstacles[gradient.name] = found
        return self._obstacles[gradient.name]

    def gradients(self) -> tuple[Gradient, ...]:
        """Those that can be taken of the model, and have something to go around."""
        model = self.white_box
        return tuple(
            each
            for each in _SEARCH_GRADIENTS
            if not each.obstacle(model) and each.applies_to(model) and not self._obstacle(each)
        )

    def _add(self, stage: Stage, place: int, plan: Plan) -> None:
        if self.classifier.votes > 1:
            averaged = tuple(attack.averaged(SAMPLES) for attack in stage.attacks)
            stage = dataclasses.replace(stage, attacks=averaged)
        # A source model is quicker than a file's translation, and its layers can be seen.
        needs_only_logits = stage.is_within_radius and stage.access in ("black-box", "transfer")
        attacked = self.classifier if needs_only_logits else self.white_box
        helpers = [] if attacked is self.classifier else [self._source_name]
        if _uses_surrogate(stage):
            helpers.append(self._surrogate_name)
        jobs = [
            Job(attack, attacked, " ".join(helpers), (place, number))
            for number, attack in enumerate(stage.attacks)
        ]
        # A stage that aims at unlikely classes has nothing to do where there are few.
        if any(job.cost for job in jobs):
            plan.stages.append((stage, jobs))

    def _warnings(self, plan: Plan) -> list[str]:
        warnings = []
        for obstacle in dict.fromkeys(filter(None, self._obstacles.values())):
            names = [name for name, each in self._obstacles.items() if each == obstacle]
            warnings.append(
                f"The {' or '.join(names)} gradient could not be taken ({obstacle}). The attacks "
                "through it are untried, so the figures may be too high."
            )
        if plan.stages and not self.white_box.is_differentiable:
            has_transfer = any(_uses_surrogate(stage) for stage, _ in plan.stages)
            warnings.append(
                f"Only {'black-box and transfer' if has_transfer else 'black-box'} attacks ran, "
                f"because the model gives no gradients: {self.white_box.obstacle}. They are weak, "
                "so the figures are too high. Give the model in another form, such as Keras or "
                "PyTorch, or a surrogate, to add other attacks."
            )
        if self.white_box.source.hides_gates:
            warnings.append(
                "The model has gates that are out of reach in this file, so no gate-aware attack "
                "ran and the figures are too high. Export it again with gbn-export, which marks "
                "them, or add --twin (`twin=`) with its source model in Keras."
            )
        return warnings

    def _notes(self, plan: Plan) -> list[str]:
        used = plan.gradient_names
        notes = [
            f"The model {reason}, so {name} attacks were added."
            for name, reason in _WHY_ADDED.items()
            if name in used
        ]
        if self.classifier.surrogate is not None and Surrogate.name not in used:
            notes.append("Only quick and standard attack through a surrogate.")
        if self.classifier.votes > 1:
            averaged = f" Gradients were averaged over {SAMPLES} passes." if used else ""
            notes.append(
                f"An image's class is the one that the model gave it most often in {VOTES} "
                f"passes.{averaged}"
            )
            if single := dict.fromkeys(
                stage.name
                for stage, _ in plan.stages
                if stage.access == "white-box" and not stage.gradients
            ):
                notes.append(
                    f"These attacks followed single passes' gradients: {', '.join(single)}."
                )
        return notes


def _uses_surrogate(stage: Stage) -> bool:
    return any(gradient.access == "transfer" for gradient in stage.gradients)
