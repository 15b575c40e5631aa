"""The arguments that several commands share: a model, how to call it, and how to evaluate it."""

import argparse
import dataclasses
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from gbn_cli.commands import Parser
from gbn_core.errors import InputError, brief
from gbn_core.locating import FORMS
from gbn_core.names import NORMS, SUITES
from gbn_core.pixels import RESIZE_RULES, published_resize
from gbn_core.preprocessing import RETURNS, Preprocessing

PREPROCESSING_KEYS = tuple(field.name for field in dataclasses.fields(Preprocessing))


def add_model_arguments(parser: Parser) -> None:
    """Adds MODEL and the flags that say how to open and call it, for `loading.model_of`."""
    parser.add_argument("model", metavar="MODEL", type=Path, help=FORMS)
    parser.add_argument(
        "--classes",
        metavar="FILE",
        type=Path,
        help="a text file with a class on each line, in the order of the model's outputs",
    )
    parser.add_argument(
        "--trust", action="store_true", help="open a model that may touch files or run code"
    )
    add_import_argument(parser)
    add_preprocessing_flags(parser)
    parser.add_argument(
        "--bgr",
        action=argparse.BooleanOptionalAction,
        help="the model takes blue, green and red; --mean and --std are then in that order",
    )


def add_preprocessing_flags(parser: Parser) -> None:
    parser.add_argument(
        "--scale",
        type=float,
        metavar="S",
        help="the model takes (images * S - mean) / std, with images in [0, 1]",
    )
    for flag in ("--mean", "--std"):
        parser.add_number_list(flag, metavar="R G B", help="one number, or one for each channel")
    parser.add_argument(
        "--channels-first",
        action=argparse.BooleanOptionalAction,
        help="of the model's input; by default read from its shape",
    )
    parser.add_argument("--output", metavar="NAME", help="or index, of one of the model's outputs")
    parser.add_argument("--returns", choices=RETURNS, help="by default found out")


def preprocessing_of(settings: object) -> Preprocessing:
    """From parsed arguments or a recipe."""
    given = {key: getattr(settings, key, None) for key in PREPROCESSING_KEYS}
    return Preprocessing(**{key: value for key, value in given.items() if value is not None})


def as_flags(preprocessing: Preprocessing) -> list[str]:
    words = []
    for key, value in preprocessing.stated.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return words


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
    add_resize_argument(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="fixes all that is random")


def add_resize_argument(parser: argparse.ArgumentParser) -> None:
    def rule(text: str) -> str:
        if text not in RESIZE_RULES and not published_resize(text):
            raise argparse.ArgumentTypeError(f"must be {', '.join(RESIZE_RULES)}; got {text}")
        return text

    parser.add_argument(
        "--resize",
        type=rule,
        metavar="|".join(RESIZE_RULES),
        help="how an image of another shape is brought to size; a model stores its rule",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--import` as the list `arguments.imports`."""
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="first import this module, which registers your own layers; may be repeated",
    )


def import_modules(names: Iterable[str]) -> None:
    """Imports the user's modules, looking in the current folder first as `python -m` does."""
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        for name in names:
            _import(name)
    finally:
        # Left there, a user's own `training.py` or `export.py` would shadow these packages.
        sys.path.remove(folder)


def _import(name: str) -> None:
    if name.endswith(".py") or "/" in name:
        raise InputError(
            f"--import takes a module's name, such as my_layers for ./my_layers.py; got {name}."
        )
    try:
        importlib.import_module(name)
    except Exception as error:  # The user's module may fail in any way.
        raise InputError(
            f"Cannot import {name} ({type(error).__name__}: {brief(error)}). Check that "
            f'`python -c "import {name}"` works in this folder.'
        ) from error
