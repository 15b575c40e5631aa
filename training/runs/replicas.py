"""A model's training and validation steps, compiled once for all devices and machines."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gbn_keras import AdversarialModel, backend
from training.cluster import Cluster


class ReplicatedSteps:
    """Each step takes images, labels and two votes. The votes come back summed over replicas."""

    def __init__(self, model: AdversarialModel, cluster: Cluster) -> None:
        self.model, self.cluster = model, cluster
        self.learn = self._on_replicas(model.train_step)
        self.validate = self._on_replicas(model.test_step)

    def _on_replicas(self, step: Callable[[Any], Any]) -> Callable[..., Any]:
        strategy = self.cluster.strategy
        replicas = strategy.num_replicas_in_sync
        if self.model.jit_compile:
            step = tf.function(step, jit_compile=True, autograph=False)

        def share(images: tf.Tensor, labels: tf.Tensor, votes: tf.Tensor) -> Any:
            rows = slice(backend.replica_index(), None, replicas)
            return step((images[rows], labels[rows])), backend.sum_over_replicas(votes)

        def everywhere(*batch: tf.Tensor) -> Any:
            return strategy.experimental_local_results(strategy.run(share, batch))[0]

        return backend.compile_function(everywhere)
