"""Labelled images from every `--data` form. Importing this package loads no TensorFlow."""

from training.data.decoding import read_image
from training.data.describing import describe_data, left_out_table
from training.data.resizing import describe_resize
from training.data.sampling import hold_out, stratified_sample
from training.data.sources import load_data
from training.data.split import Data, Split, digest, require_test

__all__ = [
    "Data",
    "Split",
    "describe_data",
    "describe_resize",
    "digest",
    "hold_out",
    "left_out_table",
    "load_data",
    "read_image",
    "require_test",
    "stratified_sample",
]
