"""Labels image files. It prints a line for each: file, class and probability, between tabs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from export.commands import Parser, UsageError, run_command
from export.loading import add_model_arguments, import_modules, load_model, locate_model
from training.recipes import Recipe, overridden

BATCH = 64


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("gbn-predict", __doc__)
    add_model_arguments(parser)
    parser.add_argument("images", metavar="IMAGE", nargs="+", type=Path, help="an image file")
    parser.add_argument("--image-size", metavar="HxW", help="for a model that takes any size")
    return run_command(parser, _run, argv)


def _run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from training.data import read_image
    from training.model_data import image_shape_for, size_for

    locate_model(arguments.model)
    for path in arguments.images:
        if not path.is_file():
            raise UsageError(f"{path} is not a file. Give the paths of image files.")
    wanted = overridden(Recipe(), {"image_size": arguments.image_size}).image_size
    import_modules(arguments.imports)
    model = load_model(arguments.model)
    size = size_for(model, wanted)
    if size is None:
        raise UsageError(f"{model.path} takes images of any size. Choose one with --image-size.")
    shape = (*size, image_shape_for(model)[2] or 3)

    probes = model.predict(np.random.default_rng(0).random((8, *shape), "float32").round())
    for at in range(0, len(arguments.images), BATCH):
        paths = arguments.images[at : at + BATCH]
        outputs = model.predict(np.stack([read_image(path, shape) for path in paths]))
        for path, row in zip(paths, _probabilities(outputs, probes), strict=True):
            names = model.metadata.class_names or range(len(row))
            print(f"{path}\t{names[row.argmax()]}\t{row.max():.3f}")


def _probabilities(outputs: Any, probes: Any) -> Any:
    """The outputs on `probes` help to tell whether the model ends in a softmax or sigmoid."""
    import numpy as np
    from scipy import special

    seen = np.concatenate([outputs, probes]).reshape(len(outputs) + len(probes), -1)
    is_bounded = seen.min() >= 0 and seen.max() <= 1
    outputs = seen[: len(outputs)]
    if seen.shape[1] == 1:
        positive = outputs if is_bounded else special.expit(outputs)
        return np.concatenate([1 - positive, positive], axis=1)
    is_softmax = is_bounded and np.allclose(seen.sum(1), 1, atol=1e-3)
    return outputs if is_softmax else special.softmax(outputs, axis=1)


if __name__ == "__main__":
    sys.exit(main())
