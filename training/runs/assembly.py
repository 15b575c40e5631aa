"""From a recipe to its data and its compiled model."""

import dataclasses
from pathlib import Path
from typing import Any

import keras

import gbn_keras as gbn
from gbn_cli.arguments import preprocessing_of
from gbn_cli.loading import LoadedModel, load_model
from gbn_core.errors import InputError, require_choice
from gbn_core.locating import is_pretrained, locate_model
from gbn_core.migrations import REMOVED_ARCHITECTURES, implied_method_options
from gbn_core.names import BACKBONES, GENERATIVE, LIPSCHITZ
from gbn_core.preprocessing import Preprocessing
from gbn_keras.calling.wrapped import WrappedModel
from gbn_keras.layers.inspection import all_layers, gated_layers
from gbn_keras.layers.last_layer import with_new_last_layer
from gbn_keras.methods import METHODS, Method
from gbn_keras.models.backbones import STEM_STRIDE
from gbn_keras.models.parts import Blueprint
from gbn_keras.models.wide_resnet import preactivated_resnet
from training.data import Data
from training.data.classes import placeholder_names
from training.recipes import Recipe
from training.recipes.schema import is_architecture
from training.runs.muon import Muon

_METHOD_KEYS = {field.name for field in dataclasses.fields(Method)}


def make_method(recipe: Recipe) -> Method:
    require_choice("method", recipe.method, METHODS)
    kind = METHODS[recipe.method]
    own = {
        field.name: field for field in dataclasses.fields(kind) if field.name not in _METHOD_KEYS
    }
    options: dict[str, Any] = (
        implied_method_options(recipe.method, recipe.data_rules) | recipe.method_options
    )
    for name, value in options.items():
        if name in _METHOD_KEYS:
            raise InputError(f"`{name}` is a key of its own. Move it out of method_options.")
        if name not in own:
            raise InputError(
                f"The method {recipe.method} has no option `{name}`. Its method_options are: "
                f"{', '.join(own) or 'none'}."
            )
        # An option that is chosen by default is a switch.
        default = True if own[name].default is None else own[name].default
        if name == "feature_model":
            options[name] = keras_model(str(value)).function
        elif isinstance(value, str) or isinstance(value, bool) != isinstance(default, bool):
            raise InputError(f"`{name}` must be a value like {default}; got {value!r}.")
    method = kind(**recipe.model_dump(include=_METHOD_KEYS, exclude_none=True), **options)
    method.check(gbn.ThreatModel(**recipe.training_radii))
    return method


def starting_model(recipe: Recipe) -> LoadedModel | None:
    """The model to fine-tune; None for an architecture's name."""
    return None if is_architecture(recipe.model) else model_to_fine_tune(recipe)


def model_to_fine_tune(recipe: Recipe) -> LoadedModel:
    model = recipe.model
    if not Path(model).exists() and not is_pretrained(model):
        raise InputError(
            f"There is no model {model}. Give a .keras file, a run folder, or one of "
            f"{', '.join((*BACKBONES, *gbn.models.ARCHITECTURES))}."
        )
    return keras_model(model, preprocessing_of(recipe))


def keras_model(path: str | Path, preprocessing: Preprocessing | None = None) -> LoadedModel:
    if locate_model(path)[0] != "keras":
        raise InputError(f"{path} is an export. Give the .keras file or the run folder.")
    return load_model(path, preprocessing or Preprocessing())


def make_classifier(
    recipe: Recipe, method: Method, data: Data, start: LoadedModel | None
) -> keras.Model:
    """Under Keras's global dtype policy, if it is new."""
    # A backbone or a file keeps its own weights and layers.
    if start is not None or recipe.model in (*BACKBONES, GENERATIVE):
        recipe = recipe.model_copy(update={"batch_norm": True, "initializer": "keras"})
    if not recipe.batch_norm and method.normalization != "bn":
        raise InputError(f"The method {recipe.method} needs normalization. Leave out batch_norm.")
    if recipe.model == GENERATIVE:
        return gbn.models.analysis_by_synthesis(data.image_shape, len(data.class_names))
    if recipe.model == LIPSCHITZ:
        threat = gbn.ThreatModel(**recipe.training_radii)
        return gbn.models.lipschitz_net(data.image_shape, len(data.class_names), threat)
    classifier = _normalized(recipe, method, data, start)
    if recipe.initializer == "pytorch":
        gbn.models.initialize_as_pytorch(classifier)
    for weight in classifier.trainable_weights if recipe.kernel_penalty else ():
        if weight.name == "kernel" and weight.regularizer is None:
            weight.regularizer = keras.regularizers.L2(recipe.kernel_penalty / 2)
    return classifier


def _normalized(
    recipe: Recipe, method: Method, data: Data, start: LoadedModel | None
) -> keras.Model:
    options: dict[str, Any] = {
        "normalization": method.normalization if recipe.batch_norm else "none",
        "num_domains": method.num_domains(gbn.ThreatModel(**recipe.training_radii)),
        "gates": recipe.gates,
        "gated_layers": recipe.gated_layers,
        "gating": recipe.gating,
    }
    if start is None:
        return _architecture(recipe, data, options | {"synchronized": recipe.synchronized})
    classifier = _for_classes(start, data)
    has_modes = any(isinstance(layer, gbn.ModeNormalization) for layer in all_layers(classifier))
    if method.normalization != "bn" and not gated_layers(classifier) and not has_modes:
        classifier = gbn.convert(classifier, **options)
    elif gated_layers(classifier) and (recipe.gates != "pooled" or recipe.gated_layers):
        raise InputError(f"{recipe.model} has its gates already. Leave out gates and gated_layers.")
    for layer in gated_layers(classifier):
        layer.gating = recipe.gating
    for layer in all_layers(classifier):
        if recipe.synchronized and hasattr(layer, "synchronized"):
            layer.synchronized = True
    return classifier


def _architecture(recipe: Recipe, data: Data, options: dict[str, Any]) -> keras.Model:
    sizes = data.image_shape, len(data.class_names)
    if recipe.model in BACKBONES:
        return gbn.models.backbone(
            recipe.model,
            *sizes,
            weights=None if recipe.weights == "none" else recipe.weights or "imagenet",
            stages=recipe.stages,
            stem_stride=recipe.stem_stride or STEM_STRIDE,
            **options,
        )
    if layout := REMOVED_ARCHITECTURES.get(recipe.model):
        return preactivated_resnet(Blueprint(recipe.model, *sizes, **options), **layout)
    return gbn.models.ARCHITECTURES[recipe.model](*sizes, **options)


def has_other_classes(start: LoadedModel, data: Data) -> bool:
    known, count = start.metadata.class_names, start.predictor(data.image_shape).num_classes
    return count != len(data.class_names) or known not in (
        None,
        data.class_names,
        placeholder_names(count),
    )


def _for_classes(start: LoadedModel, data: Data) -> keras.Model:
    classifier, count = start.function, len(data.class_names)
    if not has_other_classes(start, data):
        return classifier
    if not isinstance(classifier, WrappedModel):
        return with_new_last_layer(classifier, count)
    preprocessing = dataclasses.replace(classifier.preprocessing, returns="logits")
    return WrappedModel(with_new_last_layer(classifier.model, count), preprocessing)


def make_optimizer(recipe: Recipe) -> keras.Optimizer:
    if recipe.optimizer != "sgd":
        kind = Muon if recipe.optimizer == "muon" else keras.optimizers.Adam
        return kind(recipe.learning_rate, weight_decay=recipe.weight_decay or None)
    # Keras decays weights outside the momentum; papers quote a decay that goes through it.
    decay = recipe.weight_decay / (1 - recipe.momentum)
    return keras.optimizers.SGD(recipe.learning_rate, recipe.momentum, weight_decay=decay or None)
