"""An image classification data set of TensorFlow Datasets, by name."""

import difflib
import io
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gbn_core.errors import InputError
from training.data import network
from training.data.arrays import Arrays, data_from_arrays
from training.data.decoding import as_displayed, decode, open_image
from training.data.limits import MAX_ARRAY_BYTES, STREAM_INSTEAD, check_bytes
from training.data.ordering import choose_test, name_hashes
from training.data.request import Request
from training.data.resizing import shape_for
from training.data.split import Data, ImageShape

_NAME = re.compile(r"(?P<family>[a-z][a-z0-9_]*)(/[\w.-]+)?(:[\d.*]+)?")
_ALTERNATIVES = (
    "Pass `mnist-sample` (packaged), an .npz file with x_train, y_train, x_test and y_test, or a "
    "folder of class folders."
)
_READ_BATCH = 256


def accepts(request: Request) -> bool:
    name = _NAME.fullmatch(request.source)
    is_file_name = request.path.suffix.lower() in (".npz", ".zip", ".csv")
    return name is not None and not is_file_name and not Path(name["family"]).is_dir()


def load(request: Request) -> Data:
    builder = _builder(request.source)
    image, label = _supervised_features(builder, request.source)
    if not builder.is_prepared():
        _prepare(builder, request.source)

    test_split = _test_split(builder, request.source) or (None if request.split else "train")
    # Images of mixed sizes are resized as they are read, since they must fit one array.
    shape = _common_shape(request, builder) if None in image.shape else None
    splits = {"train", test_split or "train"} if request.need_train else {test_split or "train"}
    count = sum(builder.info.splits[split].num_examples for split in splits)
    check_bytes(
        request.source, count * math.prod(shape or image.shape), MAX_ARRAY_BYTES, STREAM_INSTEAD
    )

    arrays = {split: _read(builder, split, shape, request.resize) for split in splits}
    tested = f"its {test_split} split" if test_split else "about a fifth of its train split"
    unused = set(builder.info.splits) - {"train", test_split}
    if test_split is None:
        test_split = "test"
        arrays["train"], arrays["test"] = _set_test_aside(arrays["train"])
    train = arrays["train"] if request.need_train and test_split != "train" else None
    data = data_from_arrays(
        request,
        train,
        arrays[test_split],
        label.names,
        layout=f"TensorFlow Datasets: test images from {tested}.",
        left_out=dict.fromkeys(unused, "a split that is unlabelled or not needed"),
    )
    if shape is None:
        return data
    return replace(data, resized="Images of mixed sizes", test=replace(data.test, reader_for=None))


def _builder(name: str) -> Any:
    # Or TFDS would look for a cloud metadata server, and for community data sets in a bucket.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    logging.getLogger("absl").addFilter(_is_not_about_unprepared_data)
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        try:
            return tfds.builder(name)
        except tfds.core.registered.DatasetNotFoundError as error:
            known = [*tfds.list_builders(), "mnist-sample", *map(str, Path().iterdir())]
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            hint = f"Did you mean {nearest[0]}? " if nearest else ""
            raise InputError(
                f"{name} does not exist, as a path or as a TensorFlow Datasets name. "
                f"{hint}{_ALTERNATIVES}"
            ) from error
        except (ValueError, AssertionError) as error:
            raise InputError(
                f"{name} does not exist as a path, and TensorFlow Datasets refuses it: {error} "
                "Check the part after the data set's name."
            ) from error


def _is_not_about_unprepared_data(record: logging.LogRecord) -> bool:
    """TFDS warns about every data set that is simply not downloaded yet."""
    return "has no dataset_info.json" not in record.getMessage()


def _supervised_features(builder: Any, name: str) -> tuple[Any, Any]:
    import tensorflow_datasets as tfds

    keys = builder.info.supervised_keys or ()
    if len(keys) == 2 and all(isinstance(key, str) for key in keys):
        image, label = (builder.info.features[key] for key in keys)
        if isinstance(image, tfds.features.Image) and isinstance(label, tfds.features.ClassLabel):
            return image, label
    raise InputError(
        f"{name} in TensorFlow Datasets does not pair each image with one class. "
        "Name an image classification data set, such as mnist or cifar10."
    )


def _prepare(builder: Any, name: str) -> None:
    import tensorflow_datasets as tfds

    # With no network, TFDS itself retries for minutes.
    urls = _still_to_download(builder)
    if urls and not builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not network.any_reachable(urls):
        raise InputError(
            f"{name} is not prepared in {builder.data_dir_root}, and {urls[0]} cannot be reached. "
            f"Connect to the network, put that file in {builder.data_dir_root}/downloads/manual, "
            f"or set TFDS_DATA_DIR to a prepared copy. {_ALTERNATIVES}"
        )
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    # Each data set's own code runs here, and may fail in any way.
    except Exception as error:
        raise InputError(
            f"TensorFlow Datasets could not prepare {name}: {error}\n{_ALTERNATIVES}"
        ) from error


def _still_to_download(builder: Any) -> list[str]:
    """The addresses whose files were neither fetched by hand nor kept from an earlier download."""
    downloads = Path(builder.data_dir_root, "downloads")
    kept = set()
    for record in [*downloads.glob("*.INFO"), *downloads.glob(f"{builder.name}/*.INFO")]:
        if record.with_suffix("").exists():
            with suppress(OSError, ValueError):
                kept.update(json.loads(record.read_bytes()).get("urls", ()))
    files = {
        url: info.filename or ""
        for url, info in (builder.url_infos or {}).items()
        if url.startswith(("http:", "https:"))
    }
    missing = [
        url
        for url, file in files.items()
        if url not in kept and not (downloads / "manual" / file).is_file()
    ]
    # The addresses are those of all configurations, and this one may need no more.
    return [] if len(builder.BUILDER_CONFIGS) > 1 and len(missing) < len(files) else missing


def _test_split(builder: Any, name: str) -> str | None:
    splits = builder.info.splits
    if "train" not in splits:
        raise InputError(
            f"{name} has the splits {', '.join(splits)} and none called train. {_ALTERNATIVES}"
        )
    for split in ("test", "validation"):
        # Competitions publish their test images with the label -1.
        if split in splits and next(_examples(builder, split, encoded=True))[1].min() >= 0:
            return split
    return None


def _examples(builder: Any, split: str, *, encoded: bool) -> Iterator[Any]:
    """Yields batches of (images, labels) in stored order."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    decoders = {builder.info.supervised_keys[0]: tfds.decode.SkipDecoding()} if encoded else None
    is_array_record = builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD
    batches = _array_record_batches if is_array_record else _stream_batches
    try:
        yield from batches(builder, split, decoders)
    except (tf.errors.OpError, OSError, RuntimeError, IndexError) as error:
        raise InputError(
            f"{builder.data_dir} is damaged. Delete that folder, and it will be prepared again."
        ) from error


def _stream_batches(builder: Any, split: str, decoders: Any) -> Iterator[Any]:
    import tensorflow_datasets as tfds

    examples = builder.as_dataset(
        split=split,
        as_supervised=True,
        shuffle_files=False,
        decoders=decoders,
        read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
    )
    yield from examples.batch(_READ_BATCH).as_numpy_iterator()


def _array_record_batches(builder: Any, split: str, decoders: Any) -> Iterator[Any]:
    """`tfds.data_source` prepares this format, which `as_dataset` cannot read."""
    image_key, label_key = builder.info.supervised_keys
    source = builder.as_data_source(split, decoders=decoders)
    for start in range(0, len(source), _READ_BATCH):
        batch = source.__getitems__(range(start, min(start + _READ_BATCH, len(source))))
        images = [example[image_key] for example in batch]
        labels = np.array([example[label_key] for example in batch])
        yield (images if decoders else np.stack(images)), labels


def _common_shape(request: Request, builder: Any) -> ImageShape:
    sizes: Counter[tuple[int, int]] = Counter()
    for content in next(_examples(builder, "train", encoded=True))[0]:
        with open_image(io.BytesIO(content), f"an image of {builder.name}") as image:
            width, height = as_displayed(image, "L").size
        sizes[height, width] += 1
    stored_channels = builder.info.features[builder.info.supervised_keys[0]].shape[-1]
    channels = request.channels or (1 if stored_channels == 1 else 3)
    return shape_for(request, sizes, channels)


def _read(builder: Any, split: str, shape: ImageShape | None, rule: str) -> Arrays:
    name = f"an image of {builder.name}"
    images, labels = [], []
    for batch, batch_labels in _examples(builder, split, encoded=shape is not None):
        if shape:
            batch = np.stack([decode(io.BytesIO(content), name, shape, rule) for content in batch])
        images.append(batch)
        labels.append(batch_labels)
    return Arrays(np.concatenate(images), np.concatenate(labels))


def _set_test_aside(arrays: Arrays) -> tuple[Arrays, Arrays]:
    images, labels = arrays
    is_test = choose_test(name_hashes(map(str, range(len(labels)))), labels)
    return Arrays(images[~is_test], labels[~is_test]), Arrays(images[is_test], labels[is_test])
