"""The model that users call `fit` on."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from gbn_core.errors import InputError, require_choice, require_count
from gbn_core.predictor import describe_guesses
from gbn_core.source import Shape
from gbn_keras import backend
from gbn_keras.backend import Tensor
from gbn_keras.calling.wrapped import (
    WrappedModel,
    classifier_in_training,
    image_shape_of,
    images_for,
)
from gbn_keras.choosing.balance import are_unequal, class_margins
from gbn_keras.choosing.method import method_for
from gbn_keras.fitting import feeding, steps
from gbn_keras.fitting.collapse import CollapseGuard
from gbn_keras.fitting.epochs import EpochCallback
from gbn_keras.fitting.gate_tally import GateTally
from gbn_keras.fitting.lag import LagCallback, replayable
from gbn_keras.fitting.objective import class_numbers, only_item, require_trainable
from gbn_keras.fitting.rate_watch import watching_the_rate
from gbn_keras.fitting.state import BestWeights, Clock, WeightAverage
from gbn_keras.fitting.tying import require_tieable
from gbn_keras.inputs import as_array, unit_range
from gbn_keras.layers.anatomy import anatomy_of, refuse_if_certified
from gbn_keras.layers.inspection import all_layers, gated_layers
from gbn_keras.layers.mode_normalization import ModeNormalization
from gbn_keras.layers.routing import routing
from gbn_keras.layers.synthesis import Synthesis
from gbn_keras.methods import ABS, METHODS, Method
from gbn_keras.threat import ThreatModel

# Without validation images, this many training images show a collapse.
TRAINING_PROBES = 64


@keras.saving.register_keras_serializable("gbn_keras")
class AdversarialModel(backend.Trainer):
    """Trains `classifier` in place against `threat`. The attacks run inside the compiled step.

    The loss is cross-entropy unless `compile` is given another. Training logs `loss`,
    `clean_accuracy`, an accuracy for each kind of attack, and `gate_accuracy`. Validation runs the
    real gated model, clean and under 10-step PGD in each norm, and adds `val_union_accuracy`.
    Those figures guide training and overstate robustness: publish `gbn.evaluate`'s.

    Args:
        classifier: A Keras model, bare or from `gbn.wrap`.
        threat: The norms and radii to train on.
        method: A name in `gbn.methods.METHODS`, or a method object. `"auto"` chooses one that suits
            the radii, the images' size and the classifier, gated or not, and balances classes.
        seed: Of the attacks and the order of arrays. By default `keras.utils.set_random_seed`
            decides it.
    """

    def __init__(
        self,
        classifier: keras.Model,
        threat: ThreatModel,
        method: str | Method = "auto",
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(classifier, keras.Model) or not isinstance(threat, ThreatModel):
            raise InputError("Call AdversarialModel(keras_model, gbn.ThreatModel(...)).")
        if isinstance(classifier, WrappedModel) and classifier.model is None:
            raise InputError(f"{classifier.source.name} is not a Keras model, so it cannot train.")
        shape, is_chosen = image_shape_of(classifier), method == "auto"
        if is_chosen:
            method = _chosen_method(classifier, threat, shape)
        elif not isinstance(method, Method):
            require_choice("method", method, ("auto", *METHODS))
            method = METHODS[method]()
        method.check(threat)
        # Keras scales a float16 loss only if the compiled model itself has the policy.
        is_half = any(layer.compute_dtype == "float16" for layer in all_layers(classifier))
        policy = "mixed_float16" if is_half else "float32"
        super().__init__(**{**kwargs, "dtype": policy, "autocast": False})
        self.classifier, self.threat, self.method = classifier, threat, method
        self.is_method_chosen = is_chosen
        self.class_margins: tuple[float, ...] = ()
        self.seed = random.randrange(2**31) if seed is None else seed
        require_count("seed", self.seed, minimum=0)
        self.clock = Clock(method.schedule, method.patience)
        names = ("clean", *threat.norms, "adversarial", "union", "gate")
        self.accuracies = {
            name: keras.metrics.Mean(f"{name}_accuracy", "float32") for name in names
        }
        if shape is not None and None not in shape:
            self.build((None, *shape))
        elif classifier.built or gated_layers(classifier):
            self._check_normalization()

    def build(self, input_shape: tuple[Any, ...]) -> None:
        if self.built:
            return
        if isinstance(input_shape, dict) or isinstance(input_shape[0], list | tuple):
            [input_shape] = input_shape.values() if isinstance(input_shape, dict) else input_shape
        self.attacked: Any = classifier_in_training(self.classifier, tuple(input_shape[1:]))
        if self.is_method_chosen:  # Only now are the images' size and all the layers known.
            self.method = _chosen_method(self.classifier, self.threat, tuple(input_shape[1:]))
        self._check_normalization()
        if self.method.can_collapse:
            self.accuracies["one_step"] = keras.metrics.Mean("one_step_accuracy", "float32")
        if self.method.certifies:
            self.accuracies["certified"] = keras.metrics.Mean("certified_accuracy", "float32")
        self.num_classes = self.attacked.num_classes
        with routing() as seen:
            self.attacked.outputs(self.attacked.probes[:1])
        num_domains = max((gate.shape[-1] for gate in seen.gate_logits), default=0)
        method, classifier = self.method, self.classifier
        self.memory = method.make_memory(classifier)
        self.average = WeightAverage(classifier, method.averaging) if method.averaging else None
        self.best = BestWeights(classifier) if method.keep_best else None
        self.guard = CollapseGuard(classifier) if method.can_collapse else None
        has_gates = method.normalization == "gbn" and num_domains > 1
        self.gate_tally = GateTally(len(seen.gate_logits), num_domains) if has_gates else None
        if self.compiled:
            self._prepare_optimizer()

    @property
    def gate_accuracies(self) -> list[float]:
        """Each gate's, on the last epoch's training examples, as the mean over the domains."""
        return self.gate_tally.accuracies() if self.built and self.gate_tally is not None else []

    def training_state(self) -> dict[str, list[keras.Variable]]:
        """Every variable that a step or an epoch changes, by the name of its part."""
        parts = {
            "classifier": self.classifier,
            "optimizer": self.optimizer,
            "clock": self.clock,
            "memory": self.memory,
            "average": self.average,
            "best": self.best,
            "guard": self.guard,
            "gate_tally": self.gate_tally,
            **{f"metric-{metric.name}": metric for metric in self.metrics},
        }
        return {name: list(part.variables) for name, part in parts.items() if part is not None}

    # The epoch hooks, in the order in which `fit` and the run loop of gbn-train call them.

    def begin_training(self, epochs: int, steps_per_epoch: int | None) -> None:
        self.clock.set_length(epochs, steps_per_epoch, self.optimizer)
        self.memory.begin_run(epochs)

    def begin_epoch(self, epoch: int) -> None:
        if self.average is not None:
            self.average.show(False)
        self.clock.enter_epoch(epoch)
        self.memory.begin_epoch()
        if self.gate_tally is not None:
            self.gate_tally.begin_epoch()

    def end_epoch(self) -> None:
        """Comes before validation, which must see the weights that the epoch ends with."""
        self.clock.end_epoch()
        self.memory.end_epoch()
        if self.average is not None:
            self.average.show(True)

    def note_validation(self, epoch: int, logs: dict[str, float]) -> None:
        """Does nothing for an epoch that was not validated."""
        if "val_clean_accuracy" in logs:
            self.clock.note_accuracy(logs["val_clean_accuracy"], self.optimizer)
        if (union := logs.get("val_union_accuracy", logs.get("val_certified_accuracy"))) is None:
            return
        clean = logs["val_clean_accuracy"]
        if self.best is not None:
            self.best.offer(union, epoch + 1)
        if self.guard is not None:
            images = int(self.accuracies["union"].count.numpy())
            self.guard.inspect(clean, logs["val_one_step_accuracy"], union, images, epoch + 1)

    def end_training(self, say: Callable[[str], None] | None = None) -> list[str]:
        """Gives the classifier the weights that it should end with, and returns any warnings."""
        notes, warnings = [], []
        if self.best is not None and (epoch := self.best.restore()):
            notes.append(f"Keeping epoch {epoch}.")
        if self.guard is not None:
            warnings.append(self.guard.settle(may_restore=self.best is None))
        if self.gate_tally is not None and self.gate_accuracies:
            notes.append(self.gate_tally.summary())
            warnings.append(self.gate_tally.warning())
        if say and notes:
            say("\n".join(notes))
        return [warning for warning in warnings if warning]

    @property
    def has_collapsed(self) -> bool:
        """Whether the newest validation showed that training with one gradient has collapsed."""
        return self.built and self.guard is not None and self.guard.is_collapsed

    def _prepare_optimizer(self) -> None:
        # Variables made during the first step would have it traced twice.
        with self.variable_scope():
            if not self.optimizer.built:
                self.optimizer.build(self.classifier.trainable_weights)
            self.memory.on_compile(self.optimizer)
        if self.jit_compile and not self._xla_can_attack():
            self.jit_compile = False

    def _xla_can_attack(self) -> bool:
        """Keras needs no gradient in the images, and XLA lacks some, as that of resizing."""

        def gradient(images: Tensor) -> Tensor:
            with routing():
                return backend.input_gradient(lambda at: (self.attacked.logits(at), ()), images)[0]

        return backend.xla_compiles(gradient, self.attacked.probes[:2])

    def _check_normalization(self) -> None:
        method, name = self.method, type(self.method).__name__
        needed = method.num_domains(self.threat)
        found = {layer.num_domains for layer in gated_layers(self.classifier)}
        if method.tied_share:
            require_tieable(self.classifier)
        if method.normalization != "gbn" and method.tied_share == 1:
            found = set()
        if found - {needed} or (method.normalization == "gbn" and not found):
            refuse_if_certified(self.classifier)
            has = f"num_domains={', '.join(map(str, sorted(found)))}" if found else "no gated layer"
            remedy = (
                f"Build it with num_domains={needed}, or gate a BatchNormalization model with "
                f"gbn.convert(model, num_domains={needed}). Or leave `method` out."
                if method.normalization == "gbn"
                else f'Build it with normalization="{method.normalization}".'
            )
            if found and method.normalization == "gbn" and needed == self.threat.num_domains:
                remedy += f" To keep its gates, train on {max(found) - 1} norm(s)."
            raise InputError(
                f"{name} on {', '.join(self.threat.norms)} trains {needed} domain(s), and the "
                f"classifier has {has}. {remedy}"
            )
        is_generative = any(isinstance(each, Synthesis) for each in all_layers(self.classifier))
        if is_generative and not isinstance(method, ABS):
            raise InputError(f"Only the method abs can train analysis_by_synthesis; got {name}.")
        has_modes = any(isinstance(each, ModeNormalization) for each in all_layers(self.classifier))
        if method.normalization == "mn" and not has_modes:
            raise InputError(
                f'{name} needs ModeNormalization layers. Build or convert with normalization="mn".'
            )

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        source, images = self.attacked.source, unit_range(only_item(images, "input"))
        return self.classifier(source.packed(self.attacked.inputs(images, ops)), training=training)

    def compile(self, optimizer: Any = "adam", loss: Any = None, **kwargs: Any) -> None:
        """As `keras.Model.compile`. The loss is applied to each example of each batch."""
        for name in ("metrics", "weighted_metrics"):
            if isinstance(given := kwargs.get(name), dict):
                only_item(list(given), f"output's {name}")
                kwargs[name] = keras.tree.flatten(given)
        only_item(loss, "loss")
        weight = only_item(kwargs.get("loss_weights"), "loss weight")
        super().compile(optimizer, **kwargs)
        self.loss_weight = 1.0 if weight is None else float(weight)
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
        with routing():
            return steps.learn(self, data)

    def validate(self, data: Any) -> dict[str, Tensor]:
        with routing():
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
        x, y, first = self._checked(x, y)
        sample = None if first is None else feeding.spread_sample(first, TRAINING_PROBES)
        is_validated = validation_data is not None or bool(validation_split)
        probe = sample if self.method.can_collapse and not is_validated else None
        validation_batch_size = kwargs.pop("validation_batch_size", None) or batch_size or 32
        classes = None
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
            is_weighted = class_weight is not None or sample_weight is not None
            if self.method.balance and shuffle and not is_weighted:
                classes = ops.convert_to_numpy(class_numbers(arrays[1], self.num_classes))
            classes = self.balance_for(classes)
            x = backend.feed(feeding.ShuffledArrays(arrays, batch_size or 32, seed, classes))
            y = sample_weight = batch_size = None
            validation_split = 0.0
        else:
            self.balance_for(None)
        if validation_data is None and (self.method.keep_best or self.method.schedule == "plateau"):
            raise InputError("`keep_best` and the plateau schedule need `validation_data`.")
        if probe is not None:
            validation_data = probe
        if isinstance(validation_data, tuple | list):
            images, labels, weights = keras.utils.unpack_x_y_sample_weight(tuple(validation_data))
            arrays = self._checked(images, labels)[:2]
            if feeding.is_array(arrays[0]):
                arrays += () if weights is None else (_weights(weights, len(arrays[0])),)
                batches = feeding.ShuffledArrays(arrays, validation_batch_size, seed=None)
                validation_data = backend.feed(batches)
            else:
                validation_data = arrays[0]
        elif validation_data is not None:
            validation_data = self._checked(validation_data, None)[0]
        callbacks = keras.tree.flatten(callbacks or [])
        for callback in callbacks:
            # Keras knows which way is better only for the metrics given to `compile`.
            is_accuracy = str(getattr(callback, "monitor", "")).endswith("_accuracy")
            if is_accuracy and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"
        if verbose and self.is_method_chosen:
            print(f"Training with the method {type(self.method).__name__}, chosen for these radii.")
        if verbose and self.method.caveat:
            print(self.method.caveat)
        if verbose and self.built and (guesses := describe_guesses(self.attacked.summary())):
            print(guesses)
        first_callback = EpochCallback(hides_validation=probe is not None)
        replayed, x = replayable(x)
        last_callback = LagCallback(replayed, validation_data, kwargs.get("validation_steps"))
        with backend.reporting_requirements():
            return super().fit(
                x,
                y,
                batch_size,
                epochs,
                verbose,
                [
                    first_callback,
                    *watching_the_rate(callbacks, self.method.schedule),
                    last_callback,
                ],
                validation_split,
                validation_data,
                False,
                class_weight,
                sample_weight,
                **kwargs,
            )

    def balance_for(self, classes: np.ndarray | None) -> np.ndarray | None:
        """Sets the margins for these training labels, and returns them if they need balancing."""
        classes = classes if classes is not None and are_unequal(classes) else None
        margins = () if classes is None else class_margins(classes, self.num_classes)
        if margins != tuple(self.class_margins):
            # A compiled step holds them as constants.
            self.class_margins, self.train_function = margins, None
        return classes

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`: the validation figures."""
        with backend.reporting_requirements():
            return super().evaluate(*self._checked(x, y)[:2], *args, **kwargs)

    def _checked(self, x: Any, y: Any) -> tuple[Any, Any, tuple[np.ndarray, np.ndarray] | None]:
        """Checks arrays whole, and a data set's first batch. The last result is what it checked."""
        x, y = feeding.unnamed(x, "input"), feeding.unnamed(y, "set of labels")
        if not feeding.is_array(x):
            batch, x = feeding.peek(x)
            return x, y, batch and self._checked(*batch)[2]
        if y is None:
            raise InputError("The images need labels: pass both x and y.")
        x, y = images_for(self.classifier, x), as_array(y, "labels")
        if not self.built:
            with self.variable_scope():
                self.build((None, *x.shape[1:]))
        require_trainable(y, len(x), self.attacked, self.example_loss() if self.compiled else None)
        return x, y, (x, y)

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


def _chosen_method(classifier: keras.Model, threat: ThreatModel, shape: Shape | None) -> Method:
    name, arguments = method_for(threat, shape, anatomy_of(classifier))
    return METHODS[name](balance=True, **arguments)


def _weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = np.asarray(feeding.unnamed(sample_weight, "set of weights"), "float32").reshape(-1)
    if len(weights) != count or not np.isfinite(weights).all():
        raise InputError(f"`sample_weight` must hold one finite number for each of {count} images.")
    return weights
