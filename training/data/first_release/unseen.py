"""The test images that a model of the first release has not been trained on."""

from dataclasses import replace

import numpy as np

from training.data.split import Data, Split


def without_training_files(data: Data, first_test: Split) -> Data:
    """The first release saw no split in some layouts, and trained on most of their test files."""
    assert first_test.names is not None
    trained = set(first_test.names.tolist()) - set(first_test.file_names())
    is_unseen = np.array([name not in trained for name in data.test.file_names()], bool)
    reason = "a training image as the model's release split this data"
    left_out = dict.fromkeys(data.test.take(np.flatnonzero(~is_unseen)).file_names(), reason)
    fault = None if is_unseen.any() else f"Every test image is {reason}. Give other images."
    return replace(
        data,
        test=data.test.take(np.flatnonzero(is_unseen)),
        left_out=data.left_out | left_out,
        test_fault=data.test_fault or fault,
    )
