"""A Hugging Face image classifier as a source. No code of its author's is fetched or run."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from PIL import Image

from gbn_core.errors import InputError, brief
from gbn_core.locating import HUB, is_on_hub, untrusted
from gbn_core.metadata import Metadata
from gbn_core.pixels import INTERPOLATIONS, PublishedResize
from gbn_core.preprocessing import Preprocessing
from gbn_core.published import class_names_in
from gbn_keras.calling.torch_module import TorchSource

_CONFIGS = ["config.json", "preprocessor_config.json", "processor_config.json"]
_WEIGHTS, _PICKLES = ["model*.safetensors*"], ["pytorch_model*.bin*"]
# In levels: the mean gap that two libraries' rounding leaves between the same resizing.
RESIZE_TOLERANCE = 1.0

Process = Callable[[Image.Image], np.ndarray]


class HubSource(TorchSource):
    can_change, known_returns = False, "logits"

    def __init__(self, path: Path, trust: bool = False) -> None:
        self._folder = _fetched(path, [*_CONFIGS, *_WEIGHTS])
        if not (self._folder / "config.json").is_file():
            raise InputError(
                f"There is no config.json for {path}. Either it is no model of transformers or "
                "timm, or the hub is out of reach and only a part of it was downloaded before."
            )
        if not self._files(_WEIGHTS):
            if not trust:
                raise untrusted(path, "has no .safetensors weights, and a pickle can run code")
            self._folder = _fetched(path, [*_CONFIGS, *_PICKLES])
        with _quiet():
            module, processor = _loaded(path, self._folder, bool(self._files(_WEIGHTS)))
        super().__init__(module.requires_grad_(False))
        self.name = str(path)

        def process(image: Image.Image) -> np.ndarray:
            batch = processor(image, return_tensors="pt")["pixel_values"]
            return batch[0].permute(1, 2, 0).numpy()

        self.preprocessing, shape = _values_of(process)
        if (resize := _resize_of(process, self.preprocessing, shape)) is None:
            raise InputError(
                f"{path} prepares its images in a way that cannot be followed here. Load it with "
                "transformers, and give gbn.wrap the module with its `mean` and `std`."
            )
        self.declare([((None, shape[2], *shape[:2]), "float32")])
        names = class_names_in({"id2label": module.config.id2label})
        self.metadata = Metadata(names, resize_rule=resize.rule, image_shape=shape)

    def _files(self, patterns: list[str]) -> list[Path]:
        return [file for pattern in patterns for file in sorted(self._folder.glob(pattern))]

    def files(self) -> list[Path]:
        """Its weights, and then its configs."""
        return (self._files(_WEIGHTS) or self._files(_PICKLES)) + self._files(_CONFIGS)


def _fetched(path: Path, patterns: list[str]) -> Path:
    if not is_on_hub(path):
        return path
    name = str(path).removeprefix(HUB)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub's HTTP client, and so its errors, change by release.
        raise InputError(
            f"Cannot download {name} from Hugging Face ({brief(error)}). Check its name and the "
            "network; a private model needs HF_TOKEN. A folder with its files serves as well."
        ) from error


def _loaded(path: Path, folder: Path, has_safetensors: bool) -> tuple[Any, Any]:
    """The module and its image processor."""
    options = {"trust_remote_code": False, "local_files_only": True}
    stored = json.loads((folder / "config.json").read_bytes())
    is_custom = "auto_map" in stored and stored.get("model_type") not in transformers.CONFIG_MAPPING
    if is_custom or stored.get("quantization_config"):  # Quantisers fetch kernels.
        raise InputError(
            f"{path} needs code from the hub, which is never run. Load it in your own Python, "
            "and give the module to gbn.wrap."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise InputError(f"{path} is a {config.model_type} model, not an image classifier.")
        module, loading = transformers.AutoModelForImageClassification.from_pretrained(
            folder,
            config=config,
            use_safetensors=has_safetensors,
            dtype=torch.float32,
            # Kernels are code from the hub, which transformers would fetch, or a config name.
            use_kernels=False,
            attn_implementation="eager",
            output_loading_info=True,
            **options,
        )
        # These would be drawn at random.
        if (missing := loading["missing_keys"]) or not config.num_labels:
            lack = f"weights for {min(missing)}" if missing else "classes"
            raise InputError(f"{path} is not a trained image classifier: it has no {lack}.")
        return module.eval(), transformers.AutoImageProcessor.from_pretrained(folder, **options)
    except ImportError as error:
        needed = "timm" if "architecture" in stored else "torchvision"
        raise InputError(f"{path} needs another package: pip install {needed}.") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """It reports in tables what is refused here in a sentence."""
    log = transformers.utils.logging
    level, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()


def _values_of(process: Process) -> tuple[Preprocessing, tuple[int, int, int]]:
    """Measured, since each kind of processor reads its settings in its own way. Also the shape."""
    images = [process(Image.new("RGB", (400, 300), name)) for name in ("black", "white", "red")]
    height, width, channels = images[0].shape
    black, white, red = (each[height // 2, width // 2].astype("float64") for each in images)
    scale = 255 if (white - black).min() > 50 else 1
    std = scale / (white - black)
    mean, std = (tuple(float(f"{n:.6g}") + 0 for n in each) for each in (-black * std, std))
    is_bgr = bool(((red - black) / (white - black)).argmax() == 2)
    return Preprocessing(scale, mean, std, True, bgr=is_bgr), (height, width, channels)


def _resize_of(
    process: Process, values: Preprocessing, shape: tuple[int, int, int]
) -> PublishedResize | None:
    """The rule that gives the processor's pixels for noise of several widths, if one does."""
    height, width, channels = shape
    random, side = np.random.default_rng(0), min(height, width)
    sizes = [(side * 4 // 3, side * 7 // 4 + more) for more in range(6)]
    probes = [Image.fromarray(random.integers(0, 256, size, "uint8")) for size in sizes]
    processed = [process(each.convert("RGB")) for each in probes]
    if any(each.shape != shape for each in processed):
        return None
    black, white = values.standardized(np.array([[0], [1]], "float32").repeat(channels, 1))[:, 0]
    wanted = [255 * (each[..., 0] - black) / (white - black) for each in processed]
    for scaled, interpolation, fit, centring in itertools.product(
        range(side, side * 3 // 2), INTERPOLATIONS, ("crop", "stretch"), ("floor", "round")
    ):
        resize = PublishedResize(fit, side / scaled, interpolation, centring)
        found = (np.asarray(resize.apply(each, height, width)) for each in probes)
        if all(np.abs(a - b).mean() < RESIZE_TOLERANCE for a, b in zip(found, wanted, strict=True)):
            return resize
    return None
