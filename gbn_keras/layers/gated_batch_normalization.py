"""The Gated Batch Normalization layer."""

from typing import Any, Self

import keras
from keras import ops

from gbn_core.errors import InputError, require_choice, require_count
from gbn_keras.backend import Tensor
from gbn_keras.layers import gates, moments
from gbn_keras.layers.routing import current_routing, one_hot, softmax


@keras.saving.register_keras_serializable("gbn_keras")
class GatedBatchNormalization(keras.Layer):
    """Batch normalization with one branch for each domain, mixed by a gate.

    Branch k computes `gamma[k] * (x - mean[k]) / sqrt(variance[k] + epsilon) + beta[k]`.

    In training, `routing(domains)` says which branch each example takes; `AdversarialModel` does
    that for you. A branch uses the moments of its own examples, and updates
    `moving = momentum * moving + (1 - momentum) * batch`.

    At inference the output is `sum_k g[k] * branch_k(x)` with the moving statistics, where
    `g = softmax(gate(x))`. A layer that is not `trainable` always uses its moving statistics.

    Args:
        num_domains: The number of branches. Domain 0 is clean.
        gate: `"pooled"`, `"conv"`, `"fc"`, or a layer from features to `num_domains` logits.
            With `None` the layer is called on `[features, probabilities]`; see `SharedGate`.
        gating: `"soft"` mixes the branches; `"hard"` takes the likeliest.
        momentum: Of the moving statistics. The paper's alpha is `1 - momentum`.
        epsilon: Added to the variance.
        center: Whether to add `beta`.
        scale: Whether to multiply by `gamma`.
        synchronized: Whether batch moments span all `tf.distribute` replicas.
        gamma_regularizer: Applied to all branches' `gamma` together.
        beta_regularizer: Likewise for `beta`.

    Features are channels-last, of rank 2 or more.
    """

    def __init__(
        self,
        num_domains: int = 4,
        gate: str | keras.Layer | None = "pooled",
        gating: str = "soft",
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
        # Without autocast, a shared gate's probabilities arrive in float32.
        super().__init__(**{**kwargs, "autocast": False})
        require_count("num_domains", num_domains)
        require_choice("gating", gating, ("soft", "hard"))
        if gate is not None and not isinstance(gate, keras.Layer):
            require_choice("gate", gate, gates.GATES)
        if not 0 <= momentum <= 1:
            raise InputError(f"`momentum` must be between 0 and 1; got {momentum}.")
        if not epsilon > 0:
            raise InputError(f"`epsilon` must be positive; got {epsilon}.")
        self.num_domains = int(num_domains)
        self.gate_kind = gate if isinstance(gate, str) else None
        self.gate = None if isinstance(gate, str) else gate
        self.gating = gating
        self.momentum = float(momentum)
        self.epsilon = float(epsilon)
        self.center = center
        self.scale = scale
        self.synchronized = synchronized
        self.gamma_regularizer = keras.regularizers.get(gamma_regularizer)
        self.beta_regularizer = keras.regularizers.get(beta_regularizer)

    @property
    def _takes_probabilities(self) -> bool:
        return self.gate is None and self.gate_kind is None

    def build(self, input_shape: Any) -> None:
        shape = self._feature_shape(input_shape)
        table = {"shape": (self.num_domains, shape[-1]), "dtype": "float32", "autocast": False}

        def learned(name: str, initializer: str, regularizer: Any) -> keras.Variable:
            return self.add_weight(
                name=name, initializer=initializer, regularizer=regularizer, **table
            )

        self.gamma = learned("gamma", "ones", self.gamma_regularizer) if self.scale else None
        self.beta = learned("beta", "zeros", self.beta_regularizer) if self.center else None
        moving = {"trainable": False, "aggregation": "mean", **table}
        self.moving_mean = self.add_weight(name="moving_mean", initializer="zeros", **moving)
        self.moving_variance = self.add_weight(name="moving_variance", initializer="ones", **moving)
        if self.gate_kind is not None:
            self.gate = gates.make_gate(self.gate_kind, shape, self.num_domains, self.dtype_policy)
        if self.gate is not None:
            logits = self.gate(keras.KerasTensor((None, *shape[1:]), self.compute_dtype))
            self._require_one_per_domain("The gate's output", logits.shape)
            if not self.trainable:
                self.gate.trainable = False

    def _feature_shape(self, input_shape: Any) -> gates.Shape:
        is_pair = isinstance(input_shape[0], list | tuple)
        if is_pair != self._takes_probabilities:
            raise InputError(
                "Call the layer on [features, probabilities] if gate=None, and on the features "
                f"alone otherwise; got input shape {input_shape}."
            )
        if is_pair:
            self._require_one_per_domain("The second input", input_shape[1])
        shape = tuple(input_shape[0] if is_pair else input_shape)
        if len(shape) < 2 or shape[-1] is None:
            raise InputError(f"Features need a batch axis and known channels; got shape {shape}.")
        return shape

    def _require_one_per_domain(self, subject: str, shape: gates.Shape) -> None:
        if tuple(shape[1:]) != (self.num_domains,):
            raise InputError(
                f"{subject} must have shape (batch, {self.num_domains}), one value for each "
                f"domain; got {shape}."
            )

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        features = ops.cast(inputs[0] if self._takes_probabilities else inputs, self.compute_dtype)
        return moments.scale_and_shift(features, *self.factors(inputs, training))

    def factors(self, inputs: Tensor, training: bool, gate: Any = None) -> tuple[Tensor, Tensor]:
        """Each example's scale and shift. `gate` is a faster form of the layer's own."""
        features, probabilities = inputs if self._takes_probabilities else (inputs, None)
        features = ops.cast(features, self.compute_dtype)
        route = current_routing()
        is_learning = bool(training) and self.trainable
        if is_learning and not route.is_forced and self.num_domains > 1:
            raise InputError(
                f"{self.name} cannot train without knowing each example's domain. Train through "
                "gbn.AdversarialModel, or call the model inside `with gbn.routing(domains):`."
            )
        logits = None
        if route.needs_gates and self.gate is None:
            logits = gates.logits_behind(probabilities)
        elif route.needs_gates:
            logits = gates.run_gate(self.gate if gate is None else gate, features, bool(training))
        if (weights := route.branch_weights(logits, self.num_domains, self.name)) is None:
            weights = self._chosen_weights(logits, probabilities)
        if route.mark is not None and self.num_domains > 1:
            weights = route.mark(weights, logits)
        mean, variance = self.moving_mean, self.moving_variance
        if is_learning:
            membership = ops.broadcast_to(weights, (ops.shape(features)[0], self.num_domains))
            batch = moments.group_moments(features, membership, self.synchronized)
            moments.update_moving(self.moving_mean, self.moving_variance, batch, self.momentum)
            mean, variance = batch.mean, batch.variance
        if route.remix is not None and logits is not None:
            weights = route.remix(weights, softmax(logits))
            # A domain with no example, or a single value, would blow up those of other domains.
            has_spread = ops.greater(variance, 0)
            mean = ops.where(has_spread, mean, self.moving_mean.value)
            variance = ops.where(has_spread, variance, self.moving_variance.value)
        scale, shift = self.branch_factors(mean, variance)
        # Equation 3 is linear in the gate, so the factors are mixed and not the outputs.
        return ops.matmul(weights, scale), ops.matmul(weights, shift)

    def branch_factors(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Each branch as `scale * x + shift`, both `(num_domains, channels)`."""
        scale = ops.rsqrt(ops.add(variance, self.epsilon))
        if self.gamma is not None:
            scale = scale * self.gamma
        shift = -scale * mean
        return scale, shift if self.beta is None else shift + self.beta

    def _chosen_weights(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        if self.gating == "hard":
            return one_hot(_likeliest(logits), self.num_domains)
        return ops.cast(probabilities, "float32") if self.gate is None else softmax(logits)

    def compute_output_shape(self, input_shape: Any) -> gates.Shape:
        return self._feature_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {
            **super().get_config(),
            "num_domains": self.num_domains,
            "gate": self.gate_kind or serialize(self.gate),
            "gating": self.gating,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
            "synchronized": self.synchronized,
            "gamma_regularizer": serialize(self.gamma_regularizer),
            "beta_regularizer": serialize(self.beta_regularizer),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        gate = config["gate"]
        if isinstance(gate, dict):
            gate = keras.saving.deserialize_keras_object(gate)
        return cls(**{**config, "gate": gate})


def _likeliest(logits: Tensor) -> Tensor:
    # `ops.argmax` works on the floats' bits, which ONNX cannot express.
    count = logits.shape[-1]
    is_largest = ops.equal(logits, ops.max(logits, axis=-1, keepdims=True))
    return ops.min(ops.where(is_largest, ops.arange(count), count), axis=-1)
