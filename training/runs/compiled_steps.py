"""A model's training and validation steps, compiled once for all devices and machines."""

from collections.abc import Callable
from typing import Any

from gbn_keras import AdversarialModel, backend
from gbn_keras.backend import Tensor
from training.cluster import Cluster

Step = Callable[[tuple[Tensor, Tensor]], dict[str, Tensor]]


class CompiledSteps:
    """Each step takes images, labels and votes, and returns its logs and the votes.

    The votes come back summed over the replicas, so that all machines decide alike.
    """

    def __init__(self, model: AdversarialModel, cluster: Cluster) -> None:
        self.model, self.cluster = model, cluster
        compiled = self._on_jax if cluster.strategy is None else self._on_replicas
        self.learn, self.validate = compiled(model.learn), compiled(model.validate)

    def _on_replicas(self, step: Step) -> Callable[..., Any]:
        import tensorflow as tf

        strategy, replicas = self.cluster.strategy, self.cluster.replicas
        if self.model.jit_compile:
            step = tf.function(step, jit_compile=True, autograph=False)

        def share(images: Tensor, labels: Tensor, votes: Tensor) -> Any:
            rows = slice(backend.replica_index(), None, replicas)
            return step((images[rows], labels[rows])), backend.sum_over_replicas(votes)

        def everywhere(*batch: Tensor) -> Any:
            return strategy.experimental_local_results(strategy.run(share, batch))[0]

        return backend.compile_function(everywhere)

    def _on_jax(self, step: Step) -> Callable[..., Any]:
        """A compiled function cannot change variables there, so it returns their new values."""
        parts = [self.model.variables, *self.model.training_state().values()]
        variables = list({id(each): each for part in parts for each in part}.values())
        compiled = backend.compile_function(
            lambda *batch: (step(batch), [each.value for each in variables]), variables
        )

        def run(images: Tensor, labels: Tensor, votes: Tensor) -> Any:
            logs, values = compiled(images, labels)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            # JAX sorts a dictionary, and the loss should come first.
            return {"loss": logs["loss"], **logs}, votes

        return run
