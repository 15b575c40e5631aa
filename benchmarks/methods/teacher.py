"""What DINOv2 (Oquab et al., 2024) sees in each training image, for `distillation` to learn.

python -m benchmarks.methods.teacher tiny-imagenet-200.zip runs/teacher.npy
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from gbn_keras.models.backbones import DEVIATION, MEAN
from training.data import load_data

TEACHER = "facebook/dinov2-small"
# Eight patches a side. Its own 224 would cost four times as much, for images of 64.
SIDE = 112
BATCH_SIZE = 50


@torch.inference_mode()
def embeddings(teacher: torch.nn.Module, images: np.ndarray) -> np.ndarray:
    """The class token and the mean patch, as `(images, 2, width)`."""
    standardised = torch.from_numpy((images - MEAN) / DEVIATION).float().permute(0, 3, 1, 2)
    enlarged = torch.nn.functional.interpolate(standardised, SIDE, mode="bicubic")
    tokens = teacher(enlarged.bfloat16()).last_hidden_state.float()
    return torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    train = load_data(arguments.data).train
    teacher = AutoModel.from_pretrained(TEACHER, dtype=torch.bfloat16).eval()
    batches = (slice(start, start + BATCH_SIZE) for start in range(0, len(train), BATCH_SIZE))
    np.save(
        arguments.out, np.concatenate([embeddings(teacher, train.images(at)) for at in batches])
    )


if __name__ == "__main__":
    main()
