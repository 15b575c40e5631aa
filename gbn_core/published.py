"""Reads the class names and the preprocessing that other tools store with a model."""

import ast
import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gbn_core.pixels import PublishedResize
from gbn_core.preprocessing import Preprocessing

_KEYS_OF_NAMES = ("id2label", "class_names", "names", "classes", "labels")
_PILLOWS_NUMBERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# These do more than their settings say.
_IRREGULAR = ("EfficientNet", "Levit", "PoolFormer", "Perceiver", "ImageGPT")


def class_names_in(stored: Mapping[str, Any]) -> tuple[str, ...] | None:
    """From a list or a dict by number, which may be written out as JSON or as Python."""
    for names in map(stored.get, _KEYS_OF_NAMES):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                names = parse(names) if isinstance(names, str) else names
        if isinstance(names, dict):
            by_number = {str(number): name for number, name in names.items()}
            names = [by_number.get(str(number)) for number in range(len(names))]
        if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
            is_unnamed = all(name == f"LABEL_{number}" for number, name in enumerate(names))
            return None if is_unnamed else tuple(names)
    return None


def config_beside(model: Path, name: str) -> dict[str, Any]:
    """Of an ONNX export from transformers, which the hub keeps in a subfolder."""
    folders = model.parents[: 2 if model.parent.name == "onnx" else 1]
    files = [folder / name for folder in folders if (folder / name).is_file()]
    return json.loads(files[0].read_bytes()) if files else {}


def processor_settings(config: dict[str, Any]) -> tuple[Preprocessing, int | None, str | None]:
    """What a `preprocessor_config.json` says: the values, a square input's side, and the rule."""
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    if "size" not in config or kind.startswith(_IRREGULAR):
        return Preprocessing(), None, None
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = map(config.get, ("image_mean", "image_std"))
    if not config.get("do_normalize", True):
        mean = std = None
    is_bgr = bool(config.get("do_flip_channel_order"))
    values = Preprocessing(round(255 * factor, 6), mean, std, bgr=is_bgr)
    size, crop = config["size"], config.get("crop_size") if config.get("do_center_crop") else None
    if not isinstance(size, dict) or len({*size.values()} - {None}) != 1:
        return values, None, None
    fit, scaled = (
        "crop" if size.get("shortest_edge") else "stretch",
        max(filter(None, size.values())),
    )
    side = (crop["height"] if isinstance(crop, dict) else crop) or scaled
    if config.get("crop_pct"):
        # ConvNeXt's processor stretches from this size on.
        fit, scaled = ("crop", int(side / config["crop_pct"])) if side < 384 else ("stretch", side)
    interpolation = _PILLOWS_NUMBERS[config.get("resample", 2)]
    return values, side, PublishedResize(fit, side / scaled, interpolation, "floor").rule
