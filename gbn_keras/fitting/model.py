"""The model that users call `fit` on."""

import dataclasses
import random
from typing import Any, Self

import keras
import numpy as np

from gbn_keras import backend
from gbn_keras.attacks.victim import victim_of
from gbn_keras.backend import Tensor
from gbn_keras.errors import InputError, require_choice, require_count
from gbn_keras.fitting import feeding, steps
from gbn_keras.fitting.collapse import CollapseGuard
from gbn_keras.fitting.epochs import EpochKeeper
from gbn_keras.fitting.gate_tally import GateTally
from gbn_keras.fitting.state import BestWeights, Clock, WeightAverage
from gbn_keras.inputs import checked_images, checked_labels, expected_shape, unit_range
from gbn_keras.layers.inspection import all_layers, gated_layers
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.methods import METHODS, Method
from gbn_keras.threat import ThreatModel

# Without validation images, this many training images show whether training has collapsed.
COLLAPSE_PROBES = 64


@keras.saving.register_keras_serializable("gbn_keras")
class AdversarialModel(backend.Trainer):
    """Trains `classifier` in place against `threat`. The attacks run inside the compiled step.

    The loss is cross-entropy unless `compile` is given another. Training logs `loss`,
    `clean_accuracy`, an accuracy for each kind of attack, and `gate_accuracy`. Validation runs the
    real gated model, clean and under 10-step PGD in each norm, and adds `val_union_accuracy`.
    Those figures guide training and overstate robustness: publish `gbn.evaluate`'s.

    Args:
        classifier: From images in [0, 1] to logits or probabilities.
        threat: The norms and radii to train on.
        method: A name in `gbn.methods.METHODS`, or a method object.
        seed: Of the attacks and the order of arrays. By default `keras.utils.set_random_seed`
            decides it.
    """

    def __init__(
        self,
        classifier: keras.Model,
        threat: ThreatModel,
        method: str | Method = "gbn",
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(classifier, keras.Model) or not isinstance(threat, ThreatModel):
            raise InputError("Call AdversarialModel(keras_model, gbn.ThreatModel(...)).")
        if not isinstance(method, Method):
            require_choice("method", method, METHODS)
            method = METHODS[method]()
        method.check(threat)
        # Keras scales a float16 loss only if the compiled model itself has the policy.
        is_half = any(layer.compute_dtype == "float16" for layer in all_layers(classifier))
        policy = "mixed_float16" if is_half else "float32"
        super().__init__(**{**kwargs, "dtype": policy, "autocast": False})
        self.classifier, self.threat, self.method = classifier, threat, method
        self.seed = random.randrange(2**31) if seed is None else seed
        require_count("seed", self.seed, minimum=0)
        self.clock = Clock(method.schedule)
        names = ("clean", *threat.norms, "adversarial", "union", "gate")
        names += ("one_step",) if method.can_collapse else ()
        self.accuracies = {
            name: keras.metrics.Mean(f"{name}_accuracy", "float32") for name in names
        }
        shape = expected_shape(classifier)
        if shape is not None and None not in shape:
            self.build((None, *shape))
        elif classifier.built or gated_layers(classifier):
            self._check_normalization()

    def build(self, input_shape: tuple[Any, ...]) -> None:
        if self.built:
            return
        victim = victim_of(self.classifier, tuple(input_shape[1:]))
        self._check_normalization()
        self.num_classes, self.has_one_output = victim.num_classes, victim.has_one_output
        self.gives_probabilities = victim.output_kind != "logits"
        method, classifier = self.method, self.classifier
        self.memory = method.make_memory(classifier)
        self.average = WeightAverage(classifier, method.averaging) if method.averaging else None
        self.best = BestWeights(classifier) if method.keep_best else None
        self.guard = CollapseGuard(classifier) if method.can_collapse else None
        has_gates = method.normalization == "gbn" and victim.num_domains > 1
        self.gate_tally = GateTally(victim.num_gates, victim.num_domains) if has_gates else None
        if self.compiled:
            self._prepare_optimizer()

    @property
    def gate_accuracies(self) -> list[float]:
        """Each gate's, on the last epoch's training examples, as the mean over the domains."""
        return self.gate_tally.accuracies() if self.built and self.gate_tally is not None else []

    def _prepare_optimizer(self) -> None:
        # Variables made during the first step would have it traced twice.
        with self.variable_scope():
            if not self.optimizer.built:
                self.optimizer.build(self.classifier.trainable_weights)
            self.memory.on_compile(self.optimizer)

    def _check_normalization(self) -> None:
        method, name = self.method, type(self.method).__name__
        needed = method.num_domains(self.threat)
        found = {layer.num_domains for layer in gated_layers(self.classifier)}
        if found - {needed} or (method.normalization == "gbn" and not found):
            has = f"num_domains={', '.join(map(str, sorted(found)))}" if found else "no gated layer"
            remedy = (
                f"Build it with num_domains={needed}, or gate a BatchNormalization model with "
                f"gbn.convert(model, num_domains={needed})."
                if method.normalization == "gbn"
                else f'Build it with normalization="{method.normalization}".'
            )
            raise InputError(
                f"{name} on {', '.join(self.threat.norms)} trains {needed} domain(s), and the "
                f"classifier has {has}. {remedy}"
            )
        has_modes = any(isinstance(each, ModeNormalization) for each in all_layers(self.classifier))
        if method.normalization == "mn" and not has_modes:
            raise InputError(
                f'{name} needs ModeNormalization layers. Build or convert with normalization="mn".'
            )

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        return self.classifier(unit_range(images), training=training)

    def compile(self, optimizer: Any = "adam", loss: Any = None, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The loss is applied to each example of each batch."""
        super().compile(optimizer, **kwargs)
        self.example_loss = lambda: loss
        if self.method.schedule != "constant" and not isinstance(
            self.optimizer.learning_rate, keras.Variable
        ):
            raise InputError(
                "The method and the optimizer both have a learning rate schedule. Keep one."
            )
        self.clock.base_rate.assign(0)
        if self.built:
            self._prepare_optimizer()

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        return config and {
            **config,
            "loss": keras.saving.serialize_keras_object(self.example_loss()),
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def learn(self, data: Any) -> dict[str, Tensor]:
        return steps.learn(self, data)

    def validate(self, data: Any) -> dict[str, Tensor]:
        return steps.validate(self, data)

    def _unused_metrics(self) -> list[str]:
        """Training and validation each fill only some of the accuracies."""
        return [metric.name for metric in self.accuracies.values() if not metric.count.numpy()]

    @property
    def metrics_names(self) -> list[str]:
        return [name for name in super().metrics_names if name not in self._unused_metrics()]

    def get_metrics_result(self) -> dict[str, Any]:
        results = super().get_metrics_result()
        unused = [] if backend.is_tracing(results) else self._unused_metrics()
        return {name: value for name, value in results.items() if name not in unused}

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: list[keras.callbacks.Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """As `keras.Model.fit`, for arrays (float in [0, 1] or uint8) and data sets."""
        x, y = self._checked(x, y)
        probe = None
        if self.method.can_collapse and validation_data is None and not validation_split:
            probe, x = ((x, y), x) if feeding.is_array(x) else feeding.peek(x)
        validation_batch_size = kwargs.pop("validation_batch_size", None) or batch_size or 32
        if feeding.is_array(x):
            arrays: tuple[Any, ...] = (x, y)
            if sample_weight is not None:
                arrays += (_weights(sample_weight, len(x)),)
            if validation_split and validation_data is None:
                kept = int(len(x) * (1 - validation_split))
                if not 0 < kept < len(x):
                    raise InputError(f"validation_split={validation_split} leaves one part empty.")
                validation_data = tuple(array[kept:] for array in arrays)
                arrays = tuple(array[:kept] for array in arrays)
            seed = [self.seed, int(self.clock.step.numpy())] if shuffle else None
            x = backend.feed(feeding.ShuffledArrays(arrays, batch_size or 32, seed))
            y = sample_weight = batch_size = None
            validation_split = 0.0
        if validation_data is None and (self.method.keep_best or self.method.schedule == "plateau"):
            raise InputError("`keep_best` and the plateau schedule need `validation_data`.")
        if probe is not None:
            validation_data = feeding.spread_sample(probe, COLLAPSE_PROBES)
        if isinstance(validation_data, tuple | list):
            images, labels, weights = keras.utils.unpack_x_y_sample_weight(tuple(validation_data))
            arrays = self._checked(images, labels)
            if feeding.is_array(images):
                arrays += () if weights is None else (_weights(weights, len(images)),)
                batches = feeding.ShuffledArrays(arrays, validation_batch_size, seed=None)
                validation_data = backend.feed(batches)
            else:
                validation_data = arrays[0]
        elif validation_data is not None:
            validation_data, _ = self._checked(validation_data, None)
        callbacks = keras.tree.flatten(callbacks or [])
        for callback in callbacks:
            # Keras knows which way is better only for the metrics given to `compile`.
            is_accuracy = str(getattr(callback, "monitor", "")).endswith("_accuracy")
            if is_accuracy and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"
        if verbose and self.method.caveat:
            print(self.method.caveat)
        return super().fit(
            x,
            y,
            batch_size,
            epochs,
            verbose,
            [EpochKeeper(hides_validation=probe is not None), *callbacks],
            validation_split,
            validation_data,
            False,
            class_weight,
            sample_weight,
            **kwargs,
        )

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`: the validation figures."""
        return super().evaluate(*self._checked(x, y), *args, **kwargs)

    def _checked(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Checks arrays whole, and a data set's first batch."""
        if not feeding.is_array(x):
            batch, x = feeding.peek(x)
            if batch:
                self._checked(*batch)
            return x, y
        if y is None:
            raise InputError("The images need labels: pass both x and y.")
        x = checked_images(x, expected_shape(self.classifier))
        if not self.built:
            with self.variable_scope():
                self.build((None, *x.shape[1:]))
        classes = checked_labels(y, len(x), self.num_classes)
        # A loss of the user's expects the labels in the user's form.
        return x, classes if not self.compiled or self.example_loss() is None else np.asarray(y)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "classifier": keras.saving.serialize_keras_object(self.classifier),
            "threat": dataclasses.asdict(self.threat),
            "method": keras.saving.serialize_keras_object(self.method),
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        parts = {
            name: keras.saving.deserialize_keras_object(config[name])
            for name in ("classifier", "method")
        }
        return cls(**{**config, **parts, "threat": ThreatModel(**config["threat"])})


def _weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = np.asarray(sample_weight, "float32").reshape(-1)
    if len(weights) != count or not np.isfinite(weights).all():
        raise InputError(f"`sample_weight` must hold one finite number for each of {count} images.")
    return weights
