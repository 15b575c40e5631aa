"""The weights that a photo model starts from, at the same steps, on held-out training images.

    python -m benchmarks.methods.starts flowers/ hand-signs.zip cifar10.npz

Each start tries the same learning rates in the short run, and takes its best into the long one.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

from benchmarks.manual.tables import photo_starts
from benchmarks.measurements import Results
from benchmarks.methods.trials import chosen, trial

STARTS = ("imagenet", "tiny-imagenet")
RATES = (0.003, 0.008, 0.02)
# What two cores give a run of 5 minutes, and one of 20.
SHORT, LONG = 120, 600
HELD_OUT, MOST_IMAGES = 400, 5000


@functools.cache
def _shared_settings(data: str) -> dict[str, Any]:
    """Those of ImageNet's start, so that the other gains nothing from being tuned further."""
    return chosen({"data": data, "weights": "imagenet"})[0].model_dump(
        include={"optimizer", "erase"}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=STARTS)
    parser.add_argument("--results", type=Path, default=Path("runs/photo-starts.json"))
    arguments = parser.parse_args()
    results = Results(arguments.results, {"held_out": HELD_OUT, "most_images": MOST_IMAGES})

    def measured(data: str, start: str, steps: int, rate: float) -> dict[str, float]:
        name = f"{Path(data).stem}/{steps}/{start}/{rate}"
        keys = {"data": data, "weights": start, "learning_rate": rate}
        keys |= {"train_examples": MOST_IMAGES} | _shared_settings(data)
        return results.get(name, trial, keys, HELD_OUT, steps)

    cases = [(data, start) for data in arguments.data for start in arguments.starts]
    best = {
        case: max(RATES, key=lambda rate: measured(*case, SHORT, rate)["union"]) for case in cases
    }
    for case, rate in best.items():
        measured(*case, LONG, rate)
    print(photo_starts(results.known), end="")


if __name__ == "__main__":
    main()
