"""Classifiers from images in [0, 1] to float32 logits, each with a choice of normalization.

Every architecture but `lipschitz_net` takes the same arguments:

    input_shape: `(height, width, channels)`.
    num_classes: The number of logits.
    normalization: `"gbn"`, `"bn"` (stock BatchNormalization), `"mn"` (ModeNormalization) or
        `"none"`.
    num_domains, gates, gated_layers, gating: As for `gbn.convert`. The layers that
        `gated_layers` leaves out are BatchNormalization.
    synchronized: Whether batch moments span all `tf.distribute` replicas.
"""

from collections.abc import Callable

import keras

from gbn_core import names
from gbn_keras.models.backbones import backbone
from gbn_keras.models.bandnet import bandnet
from gbn_keras.models.convnet import convnet
from gbn_keras.models.initialization import initialize_as_pytorch
from gbn_keras.models.lenet import lenet
from gbn_keras.models.lipschitz_net import lipschitz_net
from gbn_keras.models.packaged import pretrained
from gbn_keras.models.resnet import resnet20, resnet34
from gbn_keras.models.synthesis import analysis_by_synthesis
from gbn_keras.models.vgg import vgg16
from gbn_keras.models.wide_lenet import wide_lenet
from gbn_keras.models.wide_resnet import preact_resnet18, wide_resnet

# The commands list the names without importing Keras.
ARCHITECTURES: dict[str, Callable[..., keras.Model]] = {
    name: globals()[name] for name in names.ARCHITECTURES
}

__all__ = [
    "ARCHITECTURES",
    "analysis_by_synthesis",
    "backbone",
    "bandnet",
    "convnet",
    "initialize_as_pytorch",
    "lenet",
    "lipschitz_net",
    "preact_resnet18",
    "pretrained",
    "resnet20",
    "resnet34",
    "vgg16",
    "wide_lenet",
    "wide_resnet",
]
