"""Which analyses fit a model, with their settings and captions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure

import gbn_keras as gbn
from gbn_keras import analysis
from gbn_keras.analysis.features import normalization_layers
from gbn_keras.layers.inspection import gated_layers
from training.analysis import plots

SHORT_STEPS = 20
RADIUS_SHARES = (0, 0.25, 0.5, 0.75, 1, 1.5, 2)


@dataclass
class Subject:
    """A run's model and test images. `trained_norms` are some of the threat's."""

    classifier: keras.Model
    images: np.ndarray
    labels: np.ndarray
    threat: gbn.ThreatModel
    trained_norms: tuple[str, ...]

    @property
    def task(self) -> tuple[keras.Model, np.ndarray, np.ndarray, gbn.ThreatModel]:
        return self.classifier, self.images, self.labels, self.threat

    @cached_property
    def examples(self) -> dict[str, np.ndarray]:
        return analysis.domain_examples(*self.task)

    @cached_property
    def layer_count(self) -> int:
        return len(normalization_layers(self.classifier))

    @cached_property
    def num_domains(self) -> int:
        return max((layer.num_domains for layer in gated_layers(self.classifier)), default=0)

    @property
    def branches(self) -> list[str]:
        if not self.num_domains:
            return []
        is_one_each = self.num_domains == 1 + len(self.trained_norms)
        return ["clean", *(self.trained_norms if is_one_each else ["attacked"])]

    @property
    def own_branch(self) -> dict[str, int]:
        """A norm that was not trained on has none."""
        names = ("clean", *self.trained_norms)
        return {name: min(number, self.num_domains - 1) for number, name in enumerate(names)}

    @cached_property
    def confusions(self) -> dict[str, dict[str, np.ndarray]]:
        fooling = analysis.gate_fooling_examples(*self.task, branches=self.own_branch)
        return {
            "PGD": analysis.gate_confusion(self.classifier, self.examples),
            "Gate fooling": analysis.gate_confusion(self.classifier, fooling),
        }


class Section(NamedTuple):
    name: str  # of its file
    title: str
    source: str
    caption: str
    draw: Callable[[], Figure]


def sections(subject: Subject) -> Iterator[Section]:
    if subject.layer_count:
        yield from _about_normalization(subject)
    if subject.num_domains > 1:
        yield from _about_gates(subject)
    yield from _about_any_model(subject)
    if subject.layer_count:
        yield from _about_mixtures(subject)


def _about_normalization(subject: Subject) -> Iterator[Section]:
    classifier, last = subject.classifier, subject.layer_count - 1
    yield Section(
        "branch-statistics",
        "Moving statistics",
        "Figures 1, 8 and 9",
        "Each branch's moving mean and variance, in up to 16 channels of each normalization layer. "
        "Branches that lie apart saw differently distributed features.",
        lambda: plots.branch_statistics(analysis.branch_statistics(classifier), subject.branches),
    )
    yield Section(
        "alignment",
        "Features before and after normalization",
        "Figure 3",
        "Each image appears once clean and once under PGD in each norm. Alignment is the share of "
        "the features' variance that lies between images and not between one image's versions: 1 "
        "if the versions coincide. Plain batch normalization cannot change it.",
        lambda: plots.alignment(
            {
                layer: analysis.feature_alignment(classifier, subject.examples, layer=layer)
                for layer in sorted({0, last // 2, last})
            },
            list(subject.examples),
        ),
    )


def _about_gates(subject: Subject) -> Iterator[Section]:
    yield Section(
        "gate-accuracy",
        "Gate accuracy",
        "Figure 4a and b",
        "How often each gate picks an image's own branch: under PGD on the model's output, and "
        "under an attack of the same radius that drives the gates to a wrong branch.",
        lambda: plots.gate_accuracy(subject.confusions, subject.own_branch),
    )
    yield Section(
        "gate-confusion",
        "Gate confusion",
        "Figure 4a and b",
        "The percentage of those images that each gate sends to each branch.",
        lambda: plots.gate_confusion(subject.confusions, subject.branches),
    )

    def forced() -> Figure:
        by_norm = analysis.forced_branch_accuracy(*subject.task)
        groups = {
            branch: {norm: shares[number] for norm, shares in by_norm.items()}
            for number, branch in enumerate(subject.branches)
        }
        return plots.grouped_accuracy(groups, "Branch that the attack goes through")

    yield Section(
        "forced-branches",
        "Attacks through one branch",
        "Table 2",
        "30-step PGD attacks one branch as if there were no gates, and the real model is scored.",
        forced,
    )
    yield Section(
        "soft-and-hard",
        "Soft against hard gating",
        "Table 13",
        "The same weights, with the branches mixed or with the likeliest alone. Each is attacked "
        "by 30-step APGD, directly and through softened gates. Hard gates hide more gradient.",
        lambda: plots.grouped_accuracy(analysis.gating_accuracy(*subject.task), "Gating"),
    )


def _about_any_model(subject: Subject) -> Iterator[Section]:
    data, radii = subject.task[:3], subject.threat.radii
    yield Section(
        "steps",
        "Accuracy against attack steps",
        "Table 11",
        "PGD from the image, with steps of a tenth of the radius. A flat end shows that this "
        "attack has converged, not that the model is robust: where the APGD figures below are "
        "lower, the model hides its gradients from PGD.",
        lambda: plots.accuracy_by_steps(analysis.accuracy_by_steps(*subject.task)),
    )

    def by_radius(norm: str) -> dict[float, float]:
        tried = {radii[norm] * share for share in RADIUS_SHARES}
        tried = {min(radius, 1.0) for radius in tried} if norm == "linf" else tried
        return analysis.accuracy_by_radius(*data, norm, tried, steps=SHORT_STEPS)

    yield Section(
        "radius",
        "Accuracy against radius",
        "",
        f"Under {SHORT_STEPS}-step APGD, also through softened gates if there are any. The dotted "
        "line is the run's radius.",
        lambda: plots.accuracy_by_radius({norm: by_radius(norm) for norm in radii}, radii),
    )
    amplitude = max(0.18, 2 * radii.get("linf", 0))
    yield Section(
        "fourier",
        "Fourier sensitivity",
        "Figure 7",
        f"The error rate when one plane wave of height {amplitude:.2g} is added to the images. Low "
        "frequencies are in the middle.",
        lambda: plots.fourier_sensitivity(
            *analysis.fourier_sensitivity(*data, amplitude=amplitude)
        ),
    )


def _about_mixtures(subject: Subject) -> Iterator[Section]:
    classifier, domains = subject.classifier, ("clean", *subject.threat.norms)
    even = dict.fromkeys(domains, 1.0)
    mixtures = {"as trained": None, "even mixture": even}
    mixtures |= {f"only {domain}": {domain: 1.0} for domain in domains}
    yield Section(
        "mixtures",
        "Statistics from other mixtures",
        "Appendix A.2",
        "The moving statistics of every branch are replaced by those of a mixture of domains, with "
        f"no retraining, and the model is attacked afresh by {SHORT_STEPS}-step APGD.",
        lambda: plots.grouped_accuracy(
            analysis.accuracy_by_mixture(
                classifier,
                subject.examples,
                subject.labels,
                subject.threat,
                mixtures,
                steps=SHORT_STEPS,
            ),
            "Source of the statistics",
        ),
    )
    yield Section(
        "theorem-1",
        "Theorem 1",
        "Appendix B",
        "How far each channel's statistics move when the mixture changes. Half of the images give "
        "the prediction, and the other half the measurement.",
        lambda: plots.mixture_gap(
            {
                domain: analysis.mixture_gap(classifier, subject.examples, even, {domain: 1.0})
                for domain in domains
            }
        ),
    )
