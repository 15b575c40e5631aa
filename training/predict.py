"""Labels image files. It prints a line for each: file, class and probability, between tabs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from gbn_cli.arguments import add_model_arguments, import_modules, preprocessing_of
from gbn_cli.commands import Parser, run_command
from gbn_cli.loading import load_model
from gbn_core.errors import InputError
from gbn_core.locating import locate_model
from gbn_core.pixels import FULL_DECODE_CROP, RESIZE_RULES
from gbn_core.predictor import describe_guesses
from training.recipes import Recipe, overridden

BATCH = 64


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-predict", __doc__)
    add_model_arguments(parser)
    parser.add_argument("images", metavar="IMAGE", nargs="+", type=Path, help="an image file")
    parser.add_argument("--image-size", metavar="HxW", help="for a model that takes any size")
    parser.add_argument(
        "--resize", choices=RESIZE_RULES, help="for a model that stores no rule (default: crop)"
    )
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from training.data import read_image
    from training.data.limits import check_memory, check_pixels
    from training.data.survey import depth_of
    from training.model_data import file_shape_for, resize_rule_for

    locate_model(arguments.model)
    for path in arguments.images:
        if not path.is_file():
            raise InputError(f"{path} is not a file. Give the paths of image files.")
    wanted = overridden(Recipe(), {"image_size": arguments.image_size}).image_size
    preprocessing = preprocessing_of(arguments)
    import_modules(arguments.imports)
    model = load_model(arguments.model, preprocessing)
    shape = file_shape_for(model, wanted)
    rule = resize_rule_for(model, arguments.resize)
    check_pixels(f"The input of {model.path}", *shape[:2])
    check_memory(shape, len(arguments.images))
    depth = model.metadata.bit_depth
    if (
        depth is None
        and rule != FULL_DECODE_CROP
        and (depth := depth_of(map(str, arguments.images)))
    ):
        print(f"Guessed about the 16-bit files: they hold {depth}-bit values.", file=sys.stderr)
    predictor = model.predictor(shape)
    output_type = predictor.output_type
    names = model.metadata.class_names or range(output_type.num_classes)
    for at in range(0, len(arguments.images), BATCH):
        paths = arguments.images[at : at + BATCH]
        outputs = predictor.outputs(
            np.stack([read_image(path, shape, rule, depth) for path in paths])
        )
        answers = zip(
            paths, output_type.classes(outputs), output_type.confidences(outputs), strict=True
        )
        for path, number, confidence in answers:
            if number < 0:
                raise InputError(f"{model.path} gives no number for {path}. Check its weights.")
            print(f"{path}\t{names[number]}\t{confidence:.3f}")
    if guesses := describe_guesses(predictor.summary()):
        print(guesses, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
