"""Runs the project and other libraries in turn on the same work, and writes the ratios."""

import argparse
import json
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.manual.tables import memory, timings

PARTS = ("training", "fast", "pgd", "standard", "onnx", "radii", "scaling", "photos")
PACKAGES = (
    "tensorflow",
    "keras",
    "torch",
    "onnxruntime",
    "cleverhans",
    "foolbox",
    "adversarial-robustness-toolbox",
    "pyautoattack",
)
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def _attacked_models(arguments: argparse.Namespace) -> Iterator[tuple[Any, ...]]:
    """Name, model, images, labels and threat."""
    import keras

    import gbn_keras as gbn
    from tests import reference_models as models

    for name, shape, source, threat in (
        ("mnist_convex", (28, 28, 1), "mnist-sample", models.CONVEX_THREAT),
        ("cifar10_cnn_a", (32, 32, 3), arguments.cifar10, models.CNN_A_THREAT),
    ):
        if arguments.reference and source:
            model = models.reference_model(arguments.reference, name)
        else:
            keras.utils.set_random_seed(0)
            name, source = f"stand-in for {name}", "mnist-sample"
            model = models.briefly_trained(
                models.small_cnn(shape), gbn.ThreatModel(linf=0.1), "pgd"
            )
        yield name, model, *models.first_test_images(source, 128, shape), threat


def _rows(part: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    from benchmarks.speed import serving, steps, whole_commands

    rounds, device, count = arguments.rounds, arguments.device, arguments.examples
    if part == "training":
        return [steps.training_row(name, device, rounds) for name in steps.RECIPES]
    if part == "fast":
        return steps.fast_rows(device, 3 * rounds)
    if part == "photos":
        return whole_commands.photo_rows(arguments.photos) if arguments.photos else []
    if part == "onnx":
        return serving.onnx_rows(os.cpu_count() or 1, 3 * rounds)
    if part == "radii":
        return serving.radii_rows(os.cpu_count() or 1, 10 * rounds)
    if part == "scaling":
        return whole_commands.scaling_rows(arguments.cifar10)
    from benchmarks.speed import attacks  # The only part that needs the attack libraries.

    return [
        attacks.pgd_row(name, model, images, labels, threat.linf, 3 * rounds)
        if part == "pgd"
        else attacks.standard_row(
            name, model, images[:count], labels[:count], threat, device, max(rounds - 1, 1)
        )
        for name, model, images, labels, threat in _attacked_models(arguments)
    ]


def table(results: dict[str, Any]) -> str:
    return "\n".join([results["machine"] + "\n", timings({"": results}), memory({"": results})])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--reference", type=Path, help="the reference models; else stand-ins are trained"
    )
    parser.add_argument("--cifar10", metavar="NPZ", help="CIFAR-10 in its original order")
    parser.add_argument("--photos", type=Path, help="a folder of class folders, for its memory")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="other parts are kept"
    )
    parser.add_argument(
        "--avx2", action="store_true", help="hold both sides to AVX2, as an older CPU would"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--examples", type=int, default=32, help="for the standard suite, up to 128"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/speed.json"), help="and a .md beside it"
    )
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if arguments.avx2:
        os.environ.update(AVX2_ONLY)
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    import gbn_keras  # noqa: F401  (it sets TensorFlow up)
    from training.cluster import Cluster
    from training.runs.precision import cpu_has_bfloat16_units

    if arguments.device == "cuda" and not Cluster().gpu_details():
        parser.error('TensorFlow sees no GPU. Install "gbn-keras[gpu]".')
    units = "with" if cpu_has_bfloat16_units() else "without"
    machine = f"{_cpu_name()}, {os.cpu_count()} cores, {units} bfloat16 units"
    machine += ", held to AVX2" if arguments.avx2 else ""
    machine += f"; device: {Cluster().describe()}"
    earlier = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    results = {
        "machine": machine,
        "versions": {
            each.name: each.version for each in metadata.distributions() if each.name in PACKAGES
        },
        "parts": earlier["parts"] if earlier.get("machine") == machine else {},
    }
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.only:
        results["parts"][part] = _rows(part, arguments)
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        arguments.out.with_suffix(".md").write_text(table(results))
    print(table(results))


if __name__ == "__main__":
    main()
