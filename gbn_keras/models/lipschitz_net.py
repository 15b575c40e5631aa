"""A network whose logits prove a radius in l1, l2 and linf."""

import math
from collections.abc import Sequence

import keras
from keras import layers

from gbn_core.errors import InputError, require_count
from gbn_core.names import LIPSCHITZ
from gbn_keras.layers.lipschitz import Filters, Fold, Patches, Pixels
from gbn_keras.models.parts import checked_shape
from gbn_keras.threat import ThreatModel

# Each merges four neighbouring positions, until one is left.
MERGES = 3
GRID = 2**MERGES
STEM_WIDTH, WIDTH = 32, 96
FEWEST_FILTERS = 8
# Learned filters weigh their pixels about this evenly.
EVENNESS = 0.88
# The logits must be steep, since the features are means that move little.
HEAD_GAIN = 3.0


def lipschitz_net(
    input_shape: Sequence[int], num_classes: int, threat: ThreatModel | None = None
) -> keras.Model:
    """A classifier for the method `"certified"` and for `gbn.certify`. It is always float32.

    It cuts any image into an 8x8 grid of patches, each averaged down to about 4x4 pixels.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: The number of logits.
        threat: The larger its l1 radius is beside the others, the less detail the network keeps.
            By default `ThreatModel.for_images(input_shape)`.
    """
    shape = checked_shape(input_shape)
    require_count("num_classes", num_classes, minimum=2)
    if not isinstance(threat, ThreatModel | None):
        raise InputError(f"`threat` must be a gbn.ThreatModel; got {threat!r}.")
    patch, cell = zip(*map(_patch_and_cell, shape[:2]), strict=True)
    size = [GRID * cells * pixels for cells, pixels in zip(patch, cell, strict=True)]
    filters, averages = _filters_and_averages(
        threat or ThreatModel.for_images(shape),
        image_values=math.prod(shape),
        padded_values=math.prod(size) * shape[2],
        most_filters=min(math.prod(patch) * shape[2], STEM_WIDTH),
    )
    body = [Pixels(size, cell), Filters(filters, patch), Patches(STEM_WIDTH), Fold(), Fold()]
    for merge in range(MERGES):
        body += [Patches(WIDTH, (2, 2), averages=merge >= MERGES - averages), Fold(), Fold()]
    steep = keras.initializers.VarianceScaling(HEAD_GAIN**2)
    model = keras.Sequential(
        [
            keras.Input(shape, dtype="float32", name="images"),
            *body,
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


def _filters_and_averages(
    threat: ThreatModel, image_values: int, padded_values: int, most_filters: int
) -> tuple[int, int]:
    """The filters on each patch, and the merges that average, for l1 to be no harder than the rest.

    With k filters on patches of n values and a averages, a change in l1 moves the features about
    `sqrt(k / n) / 2**a` as far as one in l2. Averages cost more accuracy, so they are kept few.
    """
    if threat.l1 is None:
        return most_filters, 0
    l2_radius = max(threat.l2 or 0, (threat.linf or 0) * math.sqrt(image_values))
    unaveraged = EVENNESS * (l2_radius / threat.l1) ** 2 * padded_values / GRID**2
    fewest = min(FEWEST_FILTERS, most_filters)
    for averages in range(MERGES + 1):
        if (filters := round(unaveraged * 4**averages)) >= fewest:
            return min(filters, most_filters), averages
    return fewest, MERGES
