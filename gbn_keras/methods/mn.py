"""AVG on Mode Normalization (Deecke et al., 2019)."""

from dataclasses import dataclass

import keras

from gbn_keras.methods.avg import AVG


@keras.saving.register_keras_serializable("gbn_keras.methods")
@dataclass(frozen=True, kw_only=True)
class MN(AVG):
    """AVG, for a classifier with `ModeNormalization` layers."""

    normalization = "mn"
