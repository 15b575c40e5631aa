"""Labels image files. It prints a line for each: file, class and probability, between tabs.

For a model with a proof, its certified radii in l1, l2 and linf follow.

A file that cannot be read is named, the others are labelled all the same, and the status is 2.
"""

import argparse
import decimal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gbn_cli.arguments import add_model_arguments, add_resize_argument
from gbn_cli.commands import Parser, run_command
from gbn_cli.loading import LoadedModel, model_of
from gbn_core.certified import Certifier, LostProof, NoProof, exported_certifier
from gbn_core.destination import require_free, staged
from gbn_core.errors import InputError
from gbn_core.locating import locate_model
from gbn_core.names import NORMS
from gbn_core.pixels import FULL_DECODE_CROP, check_pixels
from gbn_core.predictor import Predictor, describe_guesses
from training.cells import csv_text, one_line
from training.recipes import Recipe, overridden

BATCH = 64
_DOWNWARD = decimal.Context(prec=4, rounding=decimal.ROUND_DOWN)


class Answer(NamedTuple):
    """A file's class, or else why it has none."""

    file: str
    name: str = ""
    probability: str = ""
    error: str = ""
    radii: tuple[str, ...] = ()


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-predict", __doc__)
    add_model_arguments(parser)
    parser.add_argument(
        "images",
        metavar="IMAGE",
        nargs="+",
        type=Path,
        help="an image file, or a folder, which is searched with its subfolders",
    )
    parser.add_argument(
        "--csv", type=Path, metavar="FILE", help="write the answers to this new file instead"
    )
    parser.add_argument("--image-size", metavar="HxW", help="for a model that takes any size")
    add_resize_argument(parser)
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    locate_model(arguments.model)
    if arguments.csv:
        require_free(arguments.csv)
    files = [file for path in arguments.images for file in _files_at(path)]
    if not any(file.exists() for file in files):
        raise InputError(
            f"There is no image file at {one_line(str(arguments.images[0]))}. Give image files, "
            "or folders that hold some."
        )
    size = overridden(Recipe(), {"image_size": arguments.image_size}).image_size
    model = model_of(arguments)
    rows, failures = [], 0
    for answer in _answers(model, files, size, arguments.resize):
        if answer.error:
            failures += 1
            print(one_line(answer.error), file=sys.stderr)
        if arguments.csv:
            rows.append(answer)
        elif not answer.error:
            print(*map(one_line, answer[:3]), *answer.radii, sep="\t")
    if arguments.csv:
        extra = [f"{norm}_certified" for norm in NORMS if any(row.radii for row in rows)]
        table = [["file", "class", "probability", "error", *extra]]
        table += [[*row[:4], *(row.radii or ["" for _ in extra])] for row in rows]
        with staged(arguments.csv) as draft:
            draft.write_bytes(csv_text(table).encode(errors="backslashreplace"))
    if failures:
        raise InputError(f"{failures:,} of the {len(files):,} files got no label; see above.")


def _files_at(path: Path) -> list[Path]:
    from training.data.decoding import IMAGE_SUFFIXES
    from training.data.file_trees import open_tree

    if not path.is_dir() or (tree := open_tree(path, raw_names=True)) is None:
        return [path]
    names = sorted(tree.names)
    if others := [name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)]:
        said = f"Left out, not named as images ({len(others):,}): {path / others[0]}"
        print(one_line(said) + (" and others" if others[1:] else ""), file=sys.stderr)
    return [path / name for name in names if name.lower().endswith(IMAGE_SUFFIXES)]


def _certifier(model: LoadedModel, predictor: Predictor) -> Certifier | None:
    try:
        if model.kind != "keras":
            return exported_certifier(predictor)
        from gbn_keras.certificates.certify import certifier_of

        return certifier_of(predictor)
    except LostProof as error:
        print(error, file=sys.stderr)
    except NoProof:
        pass
    return None


def _answers(
    model: LoadedModel, files: list[Path], size: Sequence[int] | None, resize: str | None
) -> Iterator[Answer]:
    import numpy as np

    from training.data import read_image
    from training.data.decoding import mode_for
    from training.data.limits import check_memory
    from training.data.survey import depth_of
    from training.data.threads import in_threads
    from training.model_data import class_names_for, file_shape_for, resize_rule_for

    shape, rule = file_shape_for(model, size), resize_rule_for(model, resize)
    check_pixels(f"The input of {model.path}", *shape[:2])
    check_memory(shape, len(files))
    mode_for(shape[2])
    depth = model.metadata.bit_depth
    must_guess = depth is None and rule != FULL_DECODE_CROP
    if must_guess and (depth := depth_of(str(file) for file in files if file.is_file())):
        print(f"Guessed about the 16-bit files: they hold {depth}-bit values.", file=sys.stderr)
    predictor = model.predictor(shape)
    kind, certifier = predictor.output_type, _certifier(model, predictor)
    names = class_names_for(model, kind.num_classes) or range(kind.num_classes)

    def read(file: Path) -> np.ndarray | str:
        if not file.is_file():  # Opening a pipe would wait for ever.
            return f"{file} is not a file. Check the path."
        try:
            return read_image(file, shape, rule, depth)
        except InputError as error:
            return str(error)

    for at in range(0, len(files), BATCH):
        batch = files[at : at + BATCH]
        images = in_threads(read, batch, "Reading")
        if sound := [image for image in images if not isinstance(image, str)]:
            outputs = predictor.outputs(np.stack(sound))
            radii = certifier(np.stack(sound)) if certifier else np.empty((len(sound), 0))
            found = zip(kind.classes(outputs), kind.confidences(outputs), radii, strict=True)
        for file, image in zip(map(str, batch), images, strict=True):
            if isinstance(image, str):
                yield Answer(file, error=image)
                continue
            number, confidence, own = next(found)
            if number < 0:
                yield Answer(file, error=f"{model.path} gives no number for {file}.")
            else:
                # Rounded down, since a radius must not claim more than is proven.
                shown = tuple(f"{_DOWNWARD.create_decimal(float(each)):f}" for each in own)
                yield Answer(file, str(names[number]), f"{confidence:.3f}", radii=shown)
    if guesses := describe_guesses(predictor.summary()):
        print(guesses, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
