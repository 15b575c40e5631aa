"""The training step (the paper's Algorithm 2, for any method) and the validation step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks import PGD
from gbn_keras.attacks.losses import is_right
from gbn_keras.backend import Tensor
from gbn_keras.fitting import objective, tying
from gbn_keras.inputs import unit_range
from gbn_keras.layers.inspection import all_layers
from gbn_keras.layers.routing import Routing, routing
from gbn_keras.methods.base import Examples
from gbn_keras.methods.step import Step
from gbn_keras.methods.training_classifier import TrainingClassifier

VALIDATION_STEPS = 10


class Hits(NamedTuple):
    """Which examples were right, for the accuracy of this name; and which of them count."""

    name: str
    values: Tensor
    counted: Tensor | None = None


def learn(model: Any, data: Any) -> dict[str, Tensor]:
    """Makes the method's examples, and updates the classifier and its gates on them."""
    step = training_step(model, data, model.clock.step)
    batches = model.method.examples(step)
    if not batches:
        loss, _ = _update(
            model, step, lambda: (step.total_loss(model.method.loss(step, {}), []), ())
        )
        return {"loss": _tracked_loss(model, step, loss)}
    images, domains = joined(step, batches)

    def batch_loss() -> tuple[Tensor, Any]:
        together, penalties, gates = training_pass(model, step, images, domains)
        logits = dict(zip(batches, _split(together, len(batches)), strict=True))
        losses = model.method.loss(step, logits)
        for gate in gates.gate_logits:
            mistakes = model.method.gate_loss(domains, gate)
            losses += sum(_split(mistakes, len(batches))) / len(batches)
        return step.total_loss(losses, penalties), (logits, gates.gate_logits)

    loss, (logits, gate_logits) = _update(model, step, batch_loss)
    if model.gate_tally is not None:
        model.gate_tally.count(domains, gate_logits)
    hits = [
        hit
        for name, batch in batches.items()
        for hit in _hits(model, name, batch.domain, is_right(logits[name], step.labels))
    ]
    hits += [Hits("gate", is_right(gate, domains)) for gate in gate_logits]
    return _logs(model, data, step, loss, hits, logits.get("clean", next(iter(logits.values()))))


def training_step(model: Any, data: Any, number: Any, may_fuse: bool = True) -> Step:
    step = make_step(model, data, number)
    step.classifier = dataclasses.replace(step.classifier, may_fuse=may_fuse)
    warmup = model.clock.warmup(model.method.warmup_length(model.clock.epochs))
    step.warmup = model.method.robustness * warmup
    # Margins offset learning by heart. They would only skew a network whose slopes are bounded.
    if model.class_margins and not model.method.certifies:
        loss, margins = step.loss, ops.convert_to_tensor(list(model.class_margins), "float32")
        step.loss = lambda logits: loss(logits - margins)
    return step


def joined(step: Step, batches: dict[str, Examples]) -> tuple[Tensor, Tensor]:
    """The images of all the batches, and the domain of each."""
    images = ops.concatenate([ops.stop_gradient(batch.images) for batch in batches.values()])
    return images, ops.concatenate([step.labels * 0 + batch.domain for batch in batches.values()])


def training_pass(
    model: Any, step: Step, images: Tensor, domains: Tensor
) -> tuple[Tensor, list[Tensor], Routing]:
    """Moves the statistics, and returns the logits, the penalties and the record of the gates."""
    is_gated = model.method.normalization == "gbn"
    branches = tying.branches_of(model, domains)
    with routing(branches, record_gates=is_gated) as gates:
        gates.remix = tying.mixture_of(model, step)
        logits, penalties = step.classifier.training_logits(images)
    if not is_gated:  # Frozen gates may have run, and have nothing to learn.
        gates.gate_logits.clear()
    return logits, penalties, gates


def _update(model: Any, step: Step, loss_and_extra: Callable[[], Any]) -> tuple[Tensor, Any]:
    """Takes one step down the loss, and returns what the function did."""

    def scaled_loss() -> tuple[Tensor, Any]:
        loss, extra = loss_and_extra()
        return model.optimizer.scale_loss(loss), (loss, extra)

    model.clock.set_learning_rate(model.optimizer)
    model.memory.before_update(step, model.optimizer)
    weights = model.classifier.trainable_weights
    others = [*model.classifier.non_trainable_variables, *model.optimizer.variables]
    statistics = [(each, ops.copy(each)) for each in _unguarded_statistics(model)]
    gradients, results = backend.weight_gradients(scaled_loss, weights, others)
    backend.apply_gradients(model.optimizer, step.usable(gradients), weights)
    for variable, before in statistics:
        variable.assign(ops.where(ops.isfinite(variable), ops.copy(variable), before))
    tying.follow_the_first_branch(model)
    if model.average is not None:
        model.average.update()
    model.clock.step.assign_add(1)
    return results


def validate(model: Any, data: Any) -> dict[str, Tensor]:
    """Scores the real model, gates and all, clean and under the same attacks every epoch."""
    step = make_step(model, data, -1)
    # Validation is too short to repay XLA's compilation.
    step.classifier = dataclasses.replace(step.classifier, may_fuse=False)
    logits = {"clean": step.logits(step.images)}
    for norm in model.threat.norms if model.method.attacks_in_validation else ():
        logits[norm] = step.logits(step.run(PGD(norm, 0, steps=VALIDATION_STEPS, early_stop=True)))
    clean = is_right(logits["clean"], step.labels)
    hits = {name: clean * is_right(batch, step.labels) for name, batch in logits.items()}
    if model.method.attacks_in_validation:
        hits["union"] = ops.min(ops.stack(list(hits.values())), axis=0)
    if model.method.certifies:
        hits["certified"] = clean * model.method.is_certified(step, logits["clean"])
    scored = list(logits.values()) if model.method.is_adversarial else [logits["clean"]]
    losses = sum(map(step.loss, scored)) / len(scored)
    if versions := model.method.one_step_examples(step):
        answers = _split(step.logits(ops.concatenate(versions)), len(versions))
        survivals = [clean, *(is_right(batch, step.labels) for batch in answers)]
        hits["one_step"] = ops.min(ops.stack(survivals), axis=0)
    loss = step.total_loss(losses, step.classifier.penalties)
    return _logs(model, data, step, loss, [Hits(*each) for each in hits.items()], logits["clean"])


def _hits(model: Any, name: str, domain: int | Tensor, right: Tensor) -> list[Hits]:
    if not ops.is_tensor(domain) or not domain.shape:  # type: ignore[union-attr]
        return [Hits(name if name in model.accuracies else "adversarial", right)]
    return [
        Hits(kind, right, ops.cast(ops.equal(domain, number), "float32"))
        for number, kind in enumerate(("clean", *model.threat.norms))
    ]


def unpacked(data: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Images, labels and weights, out of any list or dict that names the one input and output."""
    images, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
    return (
        objective.only_item(images, "input"),
        objective.only_item(labels, "set of labels"),
        objective.only_item(weights, "set of sample weights"),
    )


def make_step(model: Any, data: Any, number: Any) -> Step:
    images, labels, weights = unpacked(data)
    images = unit_range(images)
    if not model.built:
        with backend.eagerly():
            model.build(tuple(images.shape))
    seed = backend.fold_seed(model.seed % 2**31, ops.convert_to_tensor(number))
    classifier, loss = model.attacked, objective.only_item(model.example_loss(), "loss")
    objective.require_unrounded(labels, classifier, loss)
    classes = objective.class_numbers(labels, model.num_classes)
    weights = 1.0 if weights is None else ops.reshape(ops.cast(weights, "float32"), (-1,))
    return Step(
        images=images,
        labels=classes,
        threat=model.threat,
        loss=lambda logits: objective.example_losses(loss, labels, logits, classifier),
        warmup=1.0,
        memory=model.memory,
        method=model.method,
        classifier=TrainingClassifier(classifier, tuple(images.shape[1:])),
        weights=model.loss_weight * objective.reduced_weights(loss, weights, classes),
        seed=backend.fold_seed(seed, backend.replica_index()),
    )


def _split(together: Tensor, parts: int) -> list[Tensor]:
    size = ops.shape(together)[0] // parts
    return [together[part * size : (part + 1) * size] for part in range(parts)]


def _unguarded_statistics(model: Any) -> list[keras.Variable]:
    """Those that an empty share of a batch, or a float16 overflow, would turn to NaN for good."""
    if backend.replica_count() == 1 and model.compute_dtype != "float16":
        return []
    return [
        variable
        for layer in all_layers(model.classifier)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for variable in (layer.moving_mean, layer.moving_variance)
    ]


def _tracked_loss(model: Any, step: Step, loss: Tensor) -> Tensor:
    tracker = next(metric for metric in model.metrics if metric.name == "loss")
    tracker.update_state(backend.sum_over_replicas(loss), sample_weight=step.count)
    return tracker.result()


def _logs(
    model: Any, data: Any, step: Step, loss: Tensor, hits: list[Hits], logits: Tensor
) -> dict[str, Tensor]:
    _tracked_loss(model, step, loss)
    for name, values, counted in hits:
        model.accuracies[name].update_state(values, counted)
    _, labels, weights = unpacked(data)
    outputs = ops.reshape(
        model.attacked.own_outputs(logits), (-1, *model.attacked.output_type.shape)
    )
    results = model.compute_metrics(step.images, labels, outputs, weights)
    for metric in (model.accuracies[hit.name] for hit in hits if hit.counted is not None):
        # A step's logs have fixed names, and Keras gives 0 as the mean of no examples.
        results[metric.name] = ops.where(metric.count > 0, results[metric.name], math.nan)
    used = {hit.name for hit in hits}
    unused = {metric.name for name, metric in model.accuracies.items() if name not in used}
    return {name: value for name, value in results.items() if name not in unused}
