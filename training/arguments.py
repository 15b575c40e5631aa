"""Flags that several commands share."""

import argparse

from gbn_core.pixels import RESIZE_RULES
from training.recipes.schema import NORMS, SUITES


def add_evaluation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        metavar="D",
        help="mnist-sample, a TensorFlow Datasets name, an .npz file, a folder of class folders, "
        "a CSV of file names and labels, or Tiny-ImageNet's zip or folder",
    )
    for norm in NORMS:
        parser.add_argument(
            f"--{norm}",
            metavar="R",
            help=f"the {norm} radius for pixels in [0, 1], as a number or a fraction; naming any "
            "radius replaces them all",
        )
    parser.add_argument("--suite", choices=SUITES, help="the attacks; publish standard's figures")
    parser.add_argument(
        "--examples",
        type=int,
        metavar="N",
        help="attack N test images: the first, or a stratified sample if the classes are not "
        "evenly mixed",
    )
    parser.add_argument("--image-size", metavar="HxW", help="bring the images to this size")
    parser.add_argument(
        "--resize",
        choices=RESIZE_RULES,
        help="how an image of another shape is brought to that size; a model stores its rule",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="fixes all that is random")
