"""Mode Normalization (Deecke, Murray and Bilen, 2019)."""

from typing import Any

import keras
from keras import ops

from gbn_core.errors import require_count
from gbn_keras.backend import Tensor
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
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.
        synchronized: Whether batch moments span all `tf.distribute` replicas.
        gamma_regularizer: Applied to `gamma`, which the modes share.
        beta_regularizer: Likewise for `beta`.
    """

    def __init__(
        self,
        num_modes: int = 2,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        *,
        center: bool = True,
        scale: bool = True,
        synchronized: bool = False,
        gamma_regularizer: Any = None,
        beta_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count("num_modes", num_modes)
        self.num_modes = num_modes
        self.momentum = float(momentum)
        self.epsilon = float(epsilon)
        self.center = center
        self.scale = scale
        self.synchronized = synchronized
        self.gamma_regularizer = keras.regularizers.get(gamma_regularizer)
        self.beta_regularizer = keras.regularizers.get(beta_regularizer)

    def build(self, shape: Shape) -> None:
        exact = {"dtype": "float32", "autocast": False}

        def learned(name: str, initializer: str, regularizer: Any) -> keras.Variable:
            return self.add_weight(
                name=name,
                shape=shape[-1:],
                initializer=initializer,
                regularizer=regularizer,
                **exact,
            )

        self.gamma = learned("gamma", "ones", self.gamma_regularizer) if self.scale else None
        self.beta = learned("beta", "zeros", self.beta_regularizer) if self.center else None
        table = (self.num_modes, shape[-1])
        moving = {"shape": table, "trainable": False, "aggregation": "mean", **exact}
        self.moving_mean = self.add_weight(name="moving_mean", initializer="zeros", **moving)
        self.moving_variance = self.add_weight(name="moving_variance", initializer="ones", **moving)
        self.gate = keras.layers.Dense(
            self.num_modes, dtype="float32", name="gate", trainable=self.trainable
        )
        self.gate.build((None, shape[-1]))

    def call(self, features: Tensor, training: bool = False) -> Tensor:
        means, _ = moments.example_moments(features)
        return moments.scale_and_shift(features, *self.factors(features, means, training))

    def factors(self, features: Tensor, means: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """Each example's scale and shift."""
        logits = self.gate(means)
        assignment = ops.softmax(logits) if self.num_modes > 1 else ops.ones_like(logits)
        mean, variance = self.moving_mean, self.moving_variance
        if training and self.trainable:
            batch = moments.group_moments(features, assignment, self.synchronized)
            moments.update_moving(self.moving_mean, self.moving_variance, batch, self.momentum)
            mean, variance = batch.mean, batch.variance
        scale = ops.rsqrt(ops.add(variance, self.epsilon))
        if self.gamma is not None:
            scale = scale * self.gamma
        shift = ops.matmul(assignment, -scale * mean)
        if self.beta is not None:
            shift = shift + self.beta
        return ops.matmul(assignment, scale), shift

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_modes": self.num_modes,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
            "synchronized": self.synchronized,
            "gamma_regularizer": keras.saving.serialize_keras_object(self.gamma_regularizer),
            "beta_regularizer": keras.saving.serialize_keras_object(self.beta_regularizer),
        }
