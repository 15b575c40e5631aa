"""A network whose logits prove a radius in l1, l2 and linf."""

import math
from collections.abc import Sequence

import keras
from keras import layers

from gbn_core.errors import require_count
from gbn_core.names import LIPSCHITZ
from gbn_keras.layers.lipschitz import Fold, Lengths, Patches, Pixels
from gbn_keras.models.parts import checked_shape

# Patches along each side. With more of them averaged, l1 would be easier than linf for nothing.
GRID = 8
STEM_WIDTH, WIDTH = 48, 64
# The logits must be steep, since the features are means that move little.
HEAD_GAIN = 3.0


def lipschitz_net(input_shape: Sequence[int], num_classes: int) -> keras.Model:
    """A classifier for the method `"certified"` and for `gbn.certify`. It is always float32.

    It reads 8x8 patches of any image, each averaged down to about 4x4 pixels.
    """
    shape = checked_shape(input_shape)
    require_count("num_classes", num_classes, minimum=2)
    patch, cell = zip(*map(_patch_and_cell, shape[:2]), strict=True)
    size = [GRID * cells * pixels for cells, pixels in zip(patch, cell, strict=True)]
    body = [
        Pixels(size, cell),
        Patches(STEM_WIDTH, patch),
        # Lengths measure texture whatever its phase, which folds learn only slowly.
        Lengths(kept=18, group=6),
        Patches(STEM_WIDTH),
        Fold(),
        Fold(),
    ]
    for _ in range(int(math.log2(GRID))):
        body += [Patches(WIDTH, (2, 2), averages=True), Fold()]
    steep = keras.initializers.VarianceScaling(HEAD_GAIN**2)
    model = keras.Sequential(
        [
            keras.Input(shape, dtype="float32", name="images"),
            *body,
            Fold(),
            layers.Flatten(dtype="float32"),
            layers.Dense(
                int(num_classes), kernel_initializer=steep, dtype="float32", name="logits"
            ),
        ],
        name=LIPSCHITZ,
    )
    model.dtype_policy = "float32"
    return model


def _patch_and_cell(side: int) -> tuple[int, int]:
    """The cells along a patch and the pixels along a cell, with the least padding."""
    pixels = math.ceil(side / GRID)
    cells = min((4, 5, 3), key=lambda count: -pixels % count) if pixels > 2 else pixels
    return cells, math.ceil(pixels / cells)
