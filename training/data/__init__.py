"""Labelled images from every `--data` form. Importing this package loads no TensorFlow."""

from training.data.decoding import read_image
from training.data.resizing import RESIZE_RULE, describe_resize
from training.data.sampling import hold_out, stratified_sample
from training.data.sources import load_data
from training.data.split import Data, Split, digest

__all__ = [
    "RESIZE_RULE",
    "Data",
    "Split",
    "describe_resize",
    "digest",
    "hold_out",
    "load_data",
    "read_image",
    "stratified_sample",
]
