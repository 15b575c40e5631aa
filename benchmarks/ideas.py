"""Tries ways to harden GBN in short runs, scored on validation images. It can be resumed."""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import keras
from keras import ops
from tabulate import tabulate

import gbn_keras as gbn
from benchmarks.models import PAPER_THREAT
from benchmarks.plain_twin import PlainTwin
from gbn_keras.attacks import losses
from gbn_keras.backend import Tensor
from gbn_keras.layers.fast_paths import fast_inference
from gbn_keras.methods import Examples, Method, Step
from training.data import Split, hold_out, load_data
from training.runs.precision import fastest_precision, training_in

TRAINING_IMAGES, VALIDATION_IMAGES = 25_600, 300
MOSTLY_L1 = {"l1": 18, "l2": 7, "linf": 5}


@dataclass(frozen=True, kw_only=True)
class SteeringPGD(gbn.attacks.PGD):
    """On every other example it also pulls all gates toward a branch."""

    def objective(self, network: Any, problem: Any, point: Tensor) -> tuple[Tensor, Tensor]:
        with gbn.routing() as seen, fast_inference(network.classifier, network.is_fused):
            logits = network.forward(point, training=False)
        pulls = [losses.logit_of(ops.log_softmax(gate), problem.aim) for gate in seen.gate_logits]
        return self.loss(logits, problem.labels) + sum(pulls) / len(pulls), logits


@dataclass(frozen=True, kw_only=True)
class Trial(Method):
    """GBN attacked through its gates, with a switch for each further idea."""

    on_mixture: bool = False
    misrouting: float = 0.0
    steering: bool = False
    gate_weight: float = 1.0
    worst_case: bool = False
    pairing: float = 0.0

    normalization = "gbn"

    def examples(self, step: Step) -> dict[str, Examples]:
        attack = self._steered if self.steering else Step.attack
        attacked = {
            norm: Examples(attack(step, norm), step.threat.domain(norm))
            for norm in step.threat.norms
        }
        return {"clean": Examples(step.images, 0), **attacked}

    def _steered(self, step: Step, norm: str) -> Tensor:
        # An aim beyond the last branch pulls nowhere.
        aims = 2 * step.threat.num_domains * step.uniform(ops.shape(step.labels))
        problem = step.problem(norm)._replace(aim=ops.cast(aims, "int32"))
        attack = SteeringPGD(norm, 0, steps=self.steps_in(norm))
        return step.as_images(attack.maximize(step.learner, problem, step.fresh_seed()))

    def mixture(self, step: Step, own: Tensor, gated: Tensor) -> Tensor:
        weights = gated if self.on_mixture else own
        if not self.misrouting:
            return weights
        count, domains = ops.shape(own)[0], step.threat.num_domains
        drawn = ops.one_hot(ops.cast(domains * step.uniform((count,)), "int32"), domains)
        return ops.where(step.uniform((count, 1)) < self.misrouting, drawn, weights)

    def gate_loss(self, domains: Tensor, logits: Tensor) -> Tensor:
        return self.gate_weight * super().gate_loss(domains, logits)

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        if not self.worst_case:
            return super().loss(step, logits)
        worst = ops.max(ops.stack(list(map(step.loss, logits.values()))), axis=0)
        survives = ops.cast(losses.margin(logits["linf"], step.labels) < 0, "float32")
        drift = survives * losses.divergence(logits["linf"], logits["l1"])
        return worst + self.pairing * drift / ops.maximum(ops.mean(survives), 1 / step.count)


class Idea(NamedTuple):
    method: Method
    architecture: str = "convnet"


LOUD = gbn.methods.HardenedGBN(quiet=False)
HARDENED = replace(LOUD, steps=MOSTLY_L1, shrink=False)
WORST = Trial(on_mixture=True, worst_case=True)
IDEAS = {
    "through-gates": Idea(Trial()),
    "misrouting": Idea(Trial(misrouting=0.3)),
    "mixture": Idea(Trial(on_mixture=True)),
    "mixture-steering": Idea(Trial(on_mixture=True, steering=True)),
    "mixture-light-gates": Idea(Trial(on_mixture=True, gate_weight=0.1)),
    "mixture-apgd": Idea(Trial(on_mixture=True, attack="apgd")),
    "mixture-worst": Idea(WORST),
    "bands": Idea(Trial(on_mixture=True), "bandnet"),
    "bands-worst-pgd": Idea(replace(WORST, steps=MOSTLY_L1, step_sizes={"l1": 4.0}), "bandnet"),
    "bands-worst-apgd": Idea(HARDENED, "bandnet"),
    "bands-worst-apgd-pairing": Idea(
        replace(WORST, attack="apgd", steps=MOSTLY_L1, pairing=1.0), "bandnet"
    ),
    "bands-avg": Idea(gbn.methods.AVG(), "bandnet"),
    "bands-plain-worst-apgd": Idea(PlainTwin(steps=MOSTLY_L1, shrink=False), "bandnet"),
    "lenet-gbn": Idea(gbn.methods.GBN(), "lenet"),
    "lenet-hardened": Idea(LOUD, "lenet"),
    "lenet-hardened-mostly-l1": Idea(replace(LOUD, steps=MOSTLY_L1), "lenet"),
    "lenet-hardened-quiet": Idea(gbn.methods.HardenedGBN(), "lenet"),
}


def trained(idea: Idea, train: Split) -> keras.Model:
    keras.utils.set_random_seed(0)
    method = replace(idea.method, warmup_epochs=0.3, schedule="one-cycle")
    build, train = gbn.models.ARCHITECTURES[idea.architecture], train.take(slice(TRAINING_IMAGES))
    classifier = build(
        train.image_shape, 10, method.normalization, method.num_domains(PAPER_THREAT)
    )
    with training_in(classifier, fastest_precision(classifier, [])):
        model = gbn.AdversarialModel(classifier, PAPER_THREAT, method, seed=0)
        model.compile(keras.optimizers.Adam(0.003))
        model.fit(train.images(slice(None)), train.labels, batch_size=64, verbose=0)
    return classifier


def table(folder: Path) -> str:
    rows = []
    for name in IDEAS:
        if (path := folder / f"{name}.json").exists():
            report = json.loads(path.read_text())
            shares = [report["clean"], *(each["accuracy"] for each in report["norms"].values())]
            rows.append([name, *(100 * share for share in (*shares, report["union"]))])
    return tabulate(rows, ["Trial", "Clean", *PAPER_THREAT.norms, "Union"], "github", ".1f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="all of MNIST, in any form of --data")
    parser.add_argument("--only", nargs="*", choices=IDEAS, default=IDEAS)
    parser.add_argument("--out", type=Path, default=Path("runs/ideas"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    train, validation = hold_out(load_data(arguments.data).train, VALIDATION_IMAGES, seed=0)
    for name in arguments.only:
        if not (path := arguments.out / f"{name}.json").exists():
            classifier = trained(IDEAS[name], train)
            images = validation.images(slice(None))
            report = gbn.evaluate(classifier, images, validation.labels, PAPER_THREAT, "quick")
            path.write_text(json.dumps(report.to_dict()))
            print(name, report, flush=True)
    print(table(arguments.out))


if __name__ == "__main__":
    main()
