"""Keras's stock layers and activations, each as a function of (batch, 6, 6, 4) features."""

import inspect

import keras
import numpy as np
from keras import layers as L
from keras import ops

SHAPE = (6, 6, 4)


def rows(x):
    return L.Reshape((6, 24))(x)


def volume(x):
    return L.Reshape((6, 6, 2, 2))(x)


def frames(x):
    return L.Reshape((2, 3, 6, 4))(x)


def colour(x):
    return ops.sigmoid(x[..., :3])


def indices(x):
    return ops.cast(ops.sigmoid(x[:, 0, 0]) * 4, "int32")


def on(prepare, name, *arguments, **options):
    return lambda x: getattr(L, name)(*arguments, **options)(prepare(x))


def same(x):
    return x


def pair(x):
    return [rows(x), ops.tanh(rows(x))]


ACTIVATIONS = {
    name: (lambda x, function=function: L.Conv2D(4, 2, activation=function)(4 * x))
    for name, function in vars(keras.activations).items()
    if inspect.isfunction(function) and name not in ("get", "serialize", "deserialize", "threshold")
}
# Keras gives a layer with `glu` the wrong output shape.
ACTIVATIONS["glu"] = ops.glu
ACTIVATIONS["threshold"] = lambda x: keras.activations.threshold(x, 0.1, -1.0)

BY_RANK = {"1D": rows, "2D": same, "3D": volume}
ARGUMENTS = {
    "Conv{}": (2, 2), "Conv{}Transpose": (2, 2), "SeparableConv{}": (2, 2),
    "DepthwiseConv{}": (2,), "MaxPooling{}": (2,), "AveragePooling{}": (2,),
    "AdaptiveMaxPooling{}": (2,), "AdaptiveAveragePooling{}": (2,), "GlobalMaxPooling{}": (),
    "GlobalAveragePooling{}": (), "UpSampling{}": (), "ZeroPadding{}": (),
    "SpatialDropout{}": (0.5,),
}  # fmt: skip
# Keras itself cannot run a Functional model with RandomCrop or Equalization at inference.
LAYERS = {
    name.format(rank): on(prepare, name.format(rank), *arguments)
    for name, arguments in ARGUMENTS.items()
    for rank, prepare in BY_RANK.items()
    if hasattr(L, name.format(rank))
}
LAYERS |= {
    name: on(pair, name)
    for name in (
        "Add", "AdditiveAttention", "Attention", "Average", "Concatenate", "Maximum", "Minimum",
        "Multiply", "Subtract",
    )
}  # fmt: skip
LAYERS |= {
    name: on(same, name)
    for name in (
        "ActivityRegularization", "BatchNormalization", "ELU", "Flatten", "Identity",
        "LayerNormalization", "LeakyReLU", "Masking", "PReLU", "RMSNormalization", "RandomFlip",
        "ReLU", "Softmax", "UnitNormalization",
    )
}  # fmt: skip
LAYERS |= {
    name: on(same, name, 0.2)
    for name in (
        "AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise", "RandomBrightness",
        "RandomContrast", "RandomRotation", "RandomZoom", "Rescaling",
    )
}  # fmt: skip
LAYERS |= {
    name: on(colour, name, factor=0.3, value_range=(0, 1))
    for name in (
        "AugMix", "RandAugment", "RandomColorDegeneration", "RandomElasticTransform",
        "RandomErasing", "RandomGaussianBlur", "RandomHue", "RandomInvert", "RandomSaturation",
        "RandomSharpness",
    )
}  # fmt: skip
LAYERS |= {
    name: on(colour, name)
    for name in (
        "CutMix", "MixUp", "RandomColorJitter", "RandomGrayscale", "RandomPerspective",
        "RandomShear",
    )
}  # fmt: skip
LAYERS["RandomPosterization"] = on(colour, "RandomPosterization", 4)
LAYERS |= {name: on(rows, name, 3) for name in ("GRU", "LSTM", "SimpleRNN")}
LAYERS |= {
    "Conv2D grouped": on(same, "Conv2D", 4, 3, groups=2),
    "Conv2D grouped, dilated": on(same, "Conv2D", 8, 2, groups=4, dilation_rate=2),
    "Conv1D grouped, causal": on(rows, "Conv1D", 4, 3, groups=2, padding="causal"),
    "Conv2D channels first": on(same, "Conv2D", 2, 2, data_format="channels_first"),
    "Conv2D dilated": on(same, "Conv2D", 2, 3, dilation_rate=2, padding="same"),
    "Conv2DTranspose strided": on(same, "Conv2DTranspose", 2, 3, 2, "same"),
    "DepthwiseConv2D doubled": on(same, "DepthwiseConv2D", 3, 2, "same", 2),
    "AveragePooling2D same": on(same, "AveragePooling2D", 3, 2, "same"),
    "MaxPooling2D channels first": on(same, "MaxPooling2D", 2, data_format="channels_first"),
    "UpSampling2D bilinear": on(same, "UpSampling2D", interpolation="bilinear"),
    "UpSampling2D bicubic": on(same, "UpSampling2D", interpolation="bicubic"),
    "Resizing": on(same, "Resizing", 4, 9),
    "Resizing nearest": on(same, "Resizing", 4, 9, "nearest"),
    "Resizing antialiased": on(same, "Resizing", 4, 3, antialias=True),
    "Resizing lanczos": on(same, "Resizing", 4, 9, "lanczos3"),
    "Resizing area": on(same, "Resizing", 4, 4, "area"),
    "Resizing bicubic": on(same, "Resizing", 4, 9, "bicubic"),
    "RNN": lambda x: L.RNN([L.LSTMCell(2), L.GRUCell(2)])(rows(x)),
    "ConvLSTM3D": on(L.Reshape((2, 3, 3, 2, 4)), "ConvLSTM3D", 2, 2),
    "Lambda": on(same, "Lambda", ops.square),
    "Pipeline": on(same, "Pipeline", [L.Rescaling(2.0), L.RandomFlip()]),
    "ReLU capped": on(same, "ReLU", 0.5, 0.1, 0.1),
    "CenterCrop": on(same, "CenterCrop", 3, 4),
    "RandomTranslation": on(same, "RandomTranslation", 0.1, 0.1),
    "Cropping1D": on(rows, "Cropping1D"),
    "Cropping2D": on(same, "Cropping2D", 1),
    "Cropping3D": on(volume, "Cropping3D", (1, 1, 0)),
    "Permute": on(same, "Permute", (3, 1, 2)),
    "RepeatVector": on(lambda x: x[:, 0, 0], "RepeatVector", 2),
    "Dense": on(same, "Dense", 3),
    "EinsumDense": on(rows, "EinsumDense", "abc,cd->abd", (6, 2)),
    "Dot": on(pair, "Dot", 2, normalize=True),
    "GroupNormalization": on(same, "GroupNormalization", 2),
    "Normalization": on(same, "Normalization", mean=0.2, variance=2.0),
    "SpectralNormalization": lambda x: L.SpectralNormalization(L.Dense(2))(x),
    "TimeDistributed": lambda x: L.TimeDistributed(L.Dense(2))(x),
    "Bidirectional": lambda x: L.Bidirectional(L.GRU(2))(rows(x)),
    "ConvLSTM1D": on(same, "ConvLSTM1D", 2, 2),
    "ConvLSTM2D": on(frames, "ConvLSTM2D", 2, 2),
    "MultiHeadAttention": lambda x: L.MultiHeadAttention(2, 3)(*pair(x)),
    "GroupQueryAttention": lambda x: L.GroupQueryAttention(3, 2, 1)(*pair(x)),
    "Embedding": on(indices, "Embedding", 5, 2),
    "CategoryEncoding": on(indices, "CategoryEncoding", 5),
    "Discretization": lambda x: ops.cast(L.Discretization([0.0, 0.3])(x), "float32"),
    "AutoContrast": on(colour, "AutoContrast", (0, 1)),
    "Solarization": on(colour, "Solarization", value_range=(0, 1)),
}


def model_of(functions):
    """Each function's values all reach the logits."""
    images = keras.Input(SHAPE)
    features = L.Rescaling(2.0, -1.0)(images)
    parts = [L.Dense(3)(L.Flatten()(function(features))) for function in functions]
    return keras.Model(images, parts[0] if len(parts) == 1 else L.Add()(parts))


IMAGES = np.random.default_rng(3).random((5, *SHAPE), "float32")
