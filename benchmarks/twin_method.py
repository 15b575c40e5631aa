"""The control that tells the gates' share in gbn-hardened from that of its attacks and loss."""

import keras

import gbn_keras as gbn


@keras.saving.register_keras_serializable("benchmarks")
class PlainTwin(gbn.methods.HardenedGBN):
    normalization = "bn"
