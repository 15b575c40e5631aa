"""Trains, exports and predicts with the installed commands, in the current folder.

`make test-wheel` runs it as a script.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

# Far enough apart that a sound model is right on every image, also under attack.
BRIGHTNESS = {"dark": 60, "light": 190}
RANDOM = np.random.default_rng(0)


def save_image(path, kind):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = BRIGHTNESS[kind] + RANDOM.integers(-30, 30, (16, 16, 3))
    Image.fromarray(pixels.astype("uint8")).save(path)


def output_of(line):
    name, *words = line.split()
    command = [Path(sys.executable).with_name(name), *words]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main():
    for kind in BRIGHTNESS:
        for number in range(60):
            save_image(f"photos/{kind}/{number}.png", kind)
    output_of(
        "gbn-train --data photos --out run --model lenet --method gbn-fast --linf 0.02 "
        "--epochs 6 --batch-size 8 --suite pgd"
    )
    union = json.loads(Path("run/report.json").read_text())["union"]
    assert union > 0.9, f"the union accuracy is {union}"

    output_of("gbn-export run --onnx exported.onnx")
    unseen = {"new/a.avif": "light", "new/b.jpg": "dark"}
    for path, kind in unseen.items():
        save_image(path, kind)
    for model in ("exported.onnx", "run/model.keras"):
        lines = output_of(f"gbn-predict {model} {' '.join(unseen)}").splitlines()
        assert dict(line.split("\t")[:2] for line in lines) == unseen, lines
    print(f"The wheel trains, exports and predicts on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    main()
