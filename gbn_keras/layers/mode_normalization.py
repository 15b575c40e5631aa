"""Mode Normalization (Deecke, Murray and Bilen, 2019)."""

from typing import Any

import keras
from keras import ops

from gbn_keras.backend import Tensor
from gbn_keras.errors import require_count
from gbn_keras.layers import moments
from gbn_keras.layers.gates import Shape


@keras.saving.register_keras_serializable("gbn_keras")
class ModeNormalization(keras.Layer):
    """Batch normalization over modes that the layer finds by itself.

    Each example is assigned to the modes by `g = softmax(dense(channel means))`. The output is
    `gamma * sum_k g[k] * (x - mean[k]) / sqrt(variance[k] + epsilon) + beta`, where a mode's
    moments are weighted by `g` in training and are moving averages at inference.

    Args:
        num_modes: The number of modes. With one, this is batch normalization.
        momentum: Of the moving statistics.
        epsilon: Added to the variance.
        synchronized: Whether batch moments span all `tf.distribute` replicas.
    """

    def __init__(
        self,
        num_modes: int = 2,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        *,
        synchronized: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count("num_modes", num_modes)
        self.num_modes = num_modes
        self.momentum = float(momentum)
        self.epsilon = float(epsilon)
        self.synchronized = synchronized

    def build(self, shape: Shape) -> None:
        exact = {"dtype": "float32", "autocast": False}
        self.gamma = self.add_weight(name="gamma", shape=shape[-1:], initializer="ones", **exact)
        self.beta = self.add_weight(name="beta", shape=shape[-1:], initializer="zeros", **exact)
        table = (self.num_modes, shape[-1])
        moving = {"shape": table, "trainable": False, "aggregation": "mean", **exact}
        self.moving_mean = self.add_weight(name="moving_mean", initializer="zeros", **moving)
        self.moving_variance = self.add_weight(name="moving_variance", initializer="ones", **moving)
        self.gate = keras.layers.Dense(
            self.num_modes, dtype="float32", name="gate", trainable=self.trainable
        )
        self.gate.build((None, shape[-1]))

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        logits = self.gate(moments.example_moments(features)[0])
        assignment = ops.softmax(logits) if self.num_modes > 1 else ops.ones_like(logits)
        mean, variance = self.moving_mean, self.moving_variance
        if training and self.trainable:
            batch = moments.group_moments(features, assignment, self.synchronized)
            moments.update_moving(self.moving_mean, self.moving_variance, batch, self.momentum)
            mean, variance = batch.mean, batch.variance
        scale = ops.rsqrt(ops.add(variance, self.epsilon)) * self.gamma
        shift = ops.matmul(assignment, -scale * mean) + self.beta
        return moments.scale_and_shift(features, ops.matmul(assignment, scale), shift)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_modes": self.num_modes,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "synchronized": self.synchronized,
        }
