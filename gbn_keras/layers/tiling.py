from gbn_keras.rewriting.tiling import same_padding  # noqa: F401
