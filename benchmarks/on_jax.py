"""Checks and times a training step on JAX, on a GPU if there is one. It needs no TensorFlow.

python -m benchmarks.on_jax pack --data photos/ --folder gpu    # where TensorFlow is installed
KERAS_BACKEND=jax python -m benchmarks.on_jax check --folder gpu
KERAS_BACKEND=jax python -m benchmarks.on_jax time --folder gpu
"""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import gbn_keras as gbn  # isort: skip  (it sets TensorFlow up)
import keras
import numpy as np

from benchmarks.timing import race

STAGES, BATCH = 3, 64
STEP_TOLERANCE = 0.02


def pack(source: str, size: int, folder: Path) -> None:
    """A batch, ImageNet's weights, and the step that TensorFlow makes from them."""
    import safetensors.numpy

    from gbn_keras.models.imagenet_weights import weights_file
    from training.data import load_data, stratified_sample

    data = load_data(source, (size, size))
    train = stratified_sample(data.train, BATCH, seed=0)
    stored = safetensors.numpy.load_file(weights_file("resnet18", "imagenet"))
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(
        {
            name: values.astype("float16")
            for name, values in stored.items()
            if not name.startswith(("layer4", "fc")) and values.ndim
        },
        folder / "weights.safetensors",
    )
    images = (train.images(slice(None)) * 255).round().astype("uint8")
    np.savez_compressed(folder / "images.npz", x=images, y=train.labels)
    np.save(folder / "step.npy", checked_step(folder))


def packed(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / "images.npz") as arrays:
        return arrays["x"], arrays["y"]


def make_model(folder: Path, method: gbn.methods.Method, optimizer: Any) -> gbn.AdversarialModel:
    x, y = packed(folder)
    classifier = gbn.models.backbone(
        "resnet18",
        x.shape[1:],
        int(y.max()) + 1,
        method.normalization,
        weights=folder / "weights.safetensors",
        stages=STAGES,
    )
    # Each backend has its own random numbers, so the new layers start from NumPy's.
    random = np.random.default_rng(0)
    for weight in classifier.weights:
        if weight.name == "kernel" and weight.ndim == 2:
            weight.assign(random.normal(0, weight.shape[0] ** -0.5, weight.shape))
    threat = gbn.ThreatModel.for_images(x.shape[1:])
    model = gbn.AdversarialModel(classifier, threat, method, seed=0)
    model.compile(optimizer)
    return model


class _Fixed(gbn.methods.FastGBN):
    """With nothing left to chance, so that two backends must make the same step."""

    def examples(self, step: gbn.methods.Step) -> dict[str, gbn.methods.Examples]:
        points = step.problem("l2").images
        gradient = step.gradient(points, 2)
        moved = points + 0.5 * gradient / keras.ops.norm(gradient, axis=1, keepdims=True)
        domains = keras.ops.mod(keras.ops.cumsum(step.labels * 0 + 1), 4)
        return {"mixed": gbn.methods.Examples(step.as_images(moved), domains)}


def checked_step(folder: Path) -> np.ndarray:
    """A sample of what one step adds to the weights."""
    model = make_model(folder, _Fixed(misrouting=0), keras.optimizers.SGD(0.1))

    def weights() -> np.ndarray:
        return np.concatenate(
            [each.numpy().ravel()[::16] for each in model.classifier.trainable_weights]
        )

    before = weights()
    model.train_on_batch(*packed(folder))
    return weights() - before


def check(folder: Path) -> dict[str, Any]:
    import jax

    # A GPU otherwise multiplies in TensorFloat-32.
    with jax.default_matmul_precision("highest"):
        found, expected = checked_step(folder), np.load(folder / "step.npy")
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not error < STEP_TOLERANCE:
        raise SystemExit(f"The step differs from TensorFlow's by {error:.1%}.")
    return {"relative difference from TensorFlow's step": error}


def timed(folder: Path) -> dict[str, Any]:
    import jax

    if importlib.util.find_spec("torch") is None:
        raise SystemExit("Timing needs PyTorch as the peer. Install torch.")
    import torch

    from benchmarks import torch_fast

    is_gpu = jax.default_backend() == "gpu"
    if is_gpu and not torch.cuda.is_available():
        raise SystemExit("JAX has a GPU and PyTorch has none. Install a CUDA build of torch.")
    x, y = packed(folder)
    images, ours, peers = x.astype("float32") / 255, {}, {}
    for policy in ("float32", "mixed_bfloat16")[: 1 + is_gpu]:
        keras.config.set_dtype_policy(policy)
        model = make_model(folder, gbn.methods.Fast(), keras.optimizers.Adam(weight_decay=0.05))
        ours[f"jax {policy}"] = lambda model=model: model.train_on_batch(images, y)
        peers[f"torch {policy}"] = torch_fast.stepper(
            images, y, model.threat.radii, STAGES, policy != "float32", "cuda" if is_gpu else "cpu"
        )
    return race("`fast` training step", ours, peers, rounds=20 if is_gpu else 3)  # type: ignore[arg-type]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("pack", "check", "time"))
    parser.add_argument("--folder", type=Path, required=True, help="inputs and results")
    parser.add_argument("--data", help="to pack: any form that gbn-train takes")
    parser.add_argument("--size", type=int, default=64)
    arguments = parser.parse_args()
    folder, part = arguments.folder, arguments.part
    if part == "pack":
        return pack(arguments.data or parser.error("pack needs --data"), arguments.size, folder)
    if keras.backend.backend() != "jax":
        parser.error("set KERAS_BACKEND=jax")
    import jax

    result = check(folder) if part == "check" else timed(folder)
    text = json.dumps({"device": jax.devices()[0].device_kind, **result}, indent=1)
    (folder / f"{part}.json").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
