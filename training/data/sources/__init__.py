"""The forms of `--data`. A source is a module with `accepts(request)` and `load(request)`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from gbn_core.errors import InputError
from gbn_core.migrations import DataRules, data_rules_for
from gbn_core.pixels import FULL_DECODE_CROP, check_pixels
from training.data.first_release import folders as first_release_folders
from training.data.request import Request
from training.data.resizing import check_rule
from training.data.sources import (
    idx,
    image_files,
    label_csv,
    mnist_sample,
    npz,
    tfds,
    tiny_imagenet,
)
from training.data.split import Data, ImageShape

# The first that accepts a request loads it.
SOURCES = (
    mnist_sample,
    npz,
    first_release_folders,
    tiny_imagenet,
    idx,
    image_files,
    label_csv,
    tfds,
)


def load_data(
    source: str,
    image_size: tuple[int, int] | None = None,
    *,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    need_train: bool = True,
    choose_size: Callable[[ImageShape], tuple[int, int]] | None = None,
    resize: str = "crop",
    rules: int = DataRules.CURRENT,
    bit_depth: int | None = None,
    split: bool = True,
) -> Data:
    """Opens and checks a data set, and raises `InputError` for anything wrong with it.

    Args:
        source: `mnist-sample`, an `.npz`, a folder or zip of class folders or IDX files, a CSV
            of file names and labels or a folder that holds one, Tiny-ImageNet, or a TensorFlow
            Datasets name.
        image_size: (height, width) to bring the images to. By default the source decides.
        channels: The channel count to bring them to. By default the source decides.
        class_names: An existing model's classes, which the labels then follow.
        need_train: If false, `train` is empty, and training images are not required. Any that
            there are still keep their copies out of the test.
        choose_size: Without `image_size`: from the images' usual shape to the size to use.
        resize: `crop`, `stretch` or `pad`, or the rule that a model stores.
        rules: A `DataRules`. The older ones serve the runs and models of the first release.
        bit_depth: How many bits the values of 16-bit files use. By default the files decide.
        split: If false, a source without a test split is all test images.
    """
    if not source:
        raise InputError("The data source is empty. Pass `mnist-sample`, a path or a name.")
    if image_size is not None:
        if min(image_size) < 1:
            raise InputError(f"The image size {image_size} is empty. Pass one such as 32x32.")
        check_pixels("The image size", *image_size)
    check_rule(resize)
    if rules == DataRules.FIRST_RELEASE:
        resize = FULL_DECODE_CROP
    names = tuple(class_names) if class_names else None
    request = Request(
        source,
        image_size,
        channels,
        names,
        need_train,
        choose_size,
        resize,
        data_rules_for(rules, resize),
        bit_depth,
        split,
    )
    for candidate in SOURCES:
        if candidate.accepts(request):
            return _loaded(candidate.load, request)
    problem = "is not in a known form" if request.path.exists() else "does not exist"
    raise InputError(
        f"{source} {problem}. Pass `mnist-sample`, an .npz file, a folder or zip of class "
        "folders or IDX files, a CSV of file names and labels, Tiny-ImageNet, or a TensorFlow "
        "Datasets name."
    )


def _loaded(load: Callable[[Request], Data], request: Request) -> Data:
    data = load(request)
    if (
        request.need_train
        or request.rules == DataRules.FIRST_RELEASE
        or data.test.names is not None
    ):
        return data
    # Arrays are compared in memory. Training arrays that cannot be used have trained nothing.
    with suppress(InputError):
        return replace(load(replace(request, need_train=True)), train=data.train)
    return data
