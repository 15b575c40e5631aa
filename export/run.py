"""Exports a trained classifier to ONNX, to a SavedModel or to both, checked against Keras."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gbn_cli.arguments import add_model_arguments
from gbn_cli.commands import Parser, run_command
from gbn_cli.loading import model_of
from gbn_core.destination import require_free
from gbn_core.errors import InputError
from gbn_core.locating import locate_model


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-export", __doc__)
    add_model_arguments(parser)
    parser.add_argument("--onnx", metavar="FILE", type=Path, help="the ONNX file to create")
    parser.add_argument("--saved-model", metavar="DIR", type=Path, help="the SavedModel to create")
    return run_command(parser, _export, argv)


def _export(arguments: argparse.Namespace) -> None:
    _check_destinations(arguments.onnx, arguments.saved_model)
    if locate_model(arguments.model)[0] != "keras":
        raise InputError(
            f"{arguments.model} is already an export. Only a Keras model can be exported: give a "
            "run folder, or a .keras or .h5 file."
        )
    model = model_of(arguments)
    from gbn_keras.export.writing import export_as

    # The SavedModel goes first, so that the ONNX file may be placed inside it.
    if arguments.saved_model:
        export_as("saved_model", model.function, arguments.saved_model, model.metadata)
        print(f"Wrote {arguments.saved_model}; it agrees with Keras.")
    if arguments.onnx:
        export_as("onnx", model.function, arguments.onnx, model.metadata)
        print(f"Wrote {arguments.onnx}; it agrees with Keras in ONNX Runtime.")


def _check_destinations(onnx: Path | None, saved_model: Path | None) -> None:
    if not onnx and not saved_model:
        raise InputError("Nothing to write. Give --onnx FILE, --saved-model DIR or both.")
    if onnx and saved_model and saved_model.resolve().is_relative_to(onnx.resolve()):
        raise InputError(f"--onnx and --saved-model both need {onnx}. Give each its own path.")
    for path in filter(None, (onnx, saved_model)):
        require_free(path)
    if onnx and onnx.suffix.lower() != ".onnx":
        raise InputError(f"The other commands know ONNX files by their suffix. Use {onnx}.onnx.")


if __name__ == "__main__":
    sys.exit(main())
