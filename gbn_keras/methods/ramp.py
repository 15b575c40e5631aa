"""RAMP (Jiang and Singh, 2024)."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from gbn_keras import backend
from gbn_keras.attacks.losses import divergence, margin
from gbn_keras.backend import Tensor
from gbn_keras.choosing.method import FEWEST_EPOCHS_TO_BLEND
from gbn_keras.layers.inspection import float_weights
from gbn_keras.methods.base import Examples, Method
from gbn_keras.methods.memory import Memory
from gbn_keras.methods.step import Step


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class RAMP(Method):
    """Each example's worse loss in l1 and linf, plus a term that pairs their predictions.

    A threat without those two uses its first and last norm.

    Args:
        pairing: The weight of KL(linf prediction || l1 prediction), which is averaged over the
            examples that survive linf.
        projection: Whether each epoch ends by blending in the part of a clean epoch that agrees
            with it. That halves the epoch's own change, so by default only a run of 30 epochs or
            more has it. With `averaging`, the average follows the steps, and so sees each blend
            only in the next epoch.
    """

    attack: str = "apgd"
    pairing: float = 2.0
    projection: bool | None = None

    def make_memory(self, classifier: keras.Model) -> Memory:
        if self.projection is False:
            return Memory()
        return CleanWeights(classifier, 0 if self.projection else FEWEST_EPOCHS_TO_BLEND)

    def examples(self, step: Step) -> dict[str, Examples]:
        extremes = dict.fromkeys((step.threat.norms[0], step.threat.norms[-1]))
        return {norm: Examples(step.attack(norm)) for norm in extremes}

    def loss(self, step: Step, logits: dict[str, Tensor]) -> Tensor:
        sparse, dense = logits[step.threat.norms[0]], logits[step.threat.norms[-1]]
        survives = ops.cast(margin(dense, step.labels) < 0, "float32")
        totals = ops.stack([ops.sum(survives), ops.sum(ops.ones_like(survives))])
        survivors, count = ops.unstack(backend.sum_over_replicas(totals), 2)
        drift = survives * divergence(dense, sparse) * count / ops.maximum(survivors, 1.0)
        return ops.maximum(step.loss(sparse), step.loss(dense)) + self.pairing * drift


class CleanWeights(Memory):
    """A second copy of the weights, which trains on the same batches without attack.

    From an epoch's start `w`, with adversarial change `a` and clean change `c`, each tensor ends
    the epoch at `w + a / 2 + max(0, cos(a, c)) * c / 2`.
    """

    def __init__(self, classifier: keras.Model, fewest_epochs: int) -> None:
        super().__init__()
        self.fewest_epochs, self.blends = fewest_epochs, not fewest_epochs
        self.originals = lambda: float_weights(classifier)
        self.starts = [self.add_state(weight.shape) for weight in self.originals()]
        self.clean = [self.add_state(weight.shape, "mean") for weight in self.originals()]

    def _split(self, trainable: bool) -> list[tuple[keras.Variable, keras.Variable]]:
        pairs = zip(self.originals(), self.clean, strict=True)
        return [pair for pair in pairs if pair[0].trainable == trainable]

    def on_compile(self, optimizer: keras.Optimizer) -> None:
        own = type(optimizer).from_config(optimizer.get_config())
        own.build([clean_weight for _, clean_weight in self._split(trainable=True)])
        # Behind a function, the optimizer stays out of saved files; its variables are tracked.
        self.own_optimizer = lambda: own
        self.optimizer_state = list(own.variables)

    def optimizer_variables(self) -> list[keras.Variable]:
        return self.optimizer_state

    def begin_run(self, epochs: int) -> None:
        self.blends = epochs >= self.fewest_epochs

    def begin_epoch(self) -> None:
        for weight, start, clean_weight in zip(
            self.originals(), self.starts, self.clean, strict=True
        ):
            start.assign(weight.numpy())
            clean_weight.assign(weight.numpy())

    def before_update(self, step: Step, optimizer: keras.Optimizer) -> None:
        own, learned, moving = self.own_optimizer(), self._split(True), self._split(False)
        if isinstance(optimizer.learning_rate, keras.Variable):
            own.learning_rate = ops.convert_to_tensor(optimizer.learning_rate)

        def clean_loss(values: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            state = [
                (each, ops.copy(each)) for each in step.classifier.model.non_trainable_variables
            ]
            state += [(weight, value) for (weight, _), value in zip(learned, values, strict=True)]
            state += [(weight, ops.copy(clean_weight)) for weight, clean_weight in moving]
            with keras.StatelessScope(state, collect_losses=True) as scope:
                logits, penalties = step.classifier.training_logits(step.images)
                loss = step.total_loss(step.loss(logits), penalties)
            return own.scale_loss(loss), [scope.get_current_value(weight) for weight, _ in moving]

        clean = [clean_weight for _, clean_weight in learned]
        gradients, statistics = backend.input_gradient(
            clean_loss, [ops.copy(clean_weight) for clean_weight in clean]
        )
        backend.apply_gradients(own, step.usable(gradients), clean)
        for (_, clean_weight), values in zip(moving, statistics, strict=True):
            clean_weight.assign(ops.where(ops.isfinite(values), values, ops.copy(clean_weight)))

    def end_epoch(self) -> None:
        if not self.blends:
            return
        for weight, start, clean_weight in zip(
            self.originals(), self.starts, self.clean, strict=True
        ):
            adversarial, clean = ops.subtract(weight, start), ops.subtract(clean_weight, start)
            lengths = ops.sqrt(ops.sum(ops.square(adversarial)) * ops.sum(ops.square(clean)))
            agreement = ops.relu(ops.sum(adversarial * clean) / ops.maximum(lengths, 1e-30))
            weight.assign(ops.add(start, adversarial / 2 + agreement * clean / 2))

    # A saved model is between epochs, where the clean weights hold nothing that the next one needs.
    def save_own_variables(self, store: Any) -> None:
        return

    def load_own_variables(self, store: Any) -> None:
        return
