import tempfile

import numpy as np
import pytest

from tests.data.helpers import bytes_of, save_folder
from training.data import cache, load_data, scan

SIZE = 6 * 8 * 3


@pytest.mark.parametrize(
    ("in_memory", "in_all", "has_disk", "decoded_again"),
    [(100, 100, True, 0), (3, 100, True, 0), (3, 7, True, 3), (3, 100, False, 7)],
)
def test_files_are_decoded_once_within_the_bounds(
    tmp_path, monkeypatch, in_memory, in_all, has_disk, decoded_again
):
    names = [f"test/{n % 2}/{n}.png" for n in range(10)]
    pixels = save_folder(tmp_path, names)
    monkeypatch.setattr(cache, "MOST_BYTES_IN_MEMORY", in_memory * SIZE)
    monkeypatch.setattr(cache, "MOST_BYTES", in_all * SIZE)
    if not has_disk:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    decode, calls = scan.decode, []
    monkeypatch.setattr(scan, "decode", lambda *given: calls.append(1) or decode(*given))
    test = load_data(str(tmp_path), need_train=False).test
    first = bytes_of(test)
    assert sorted(each.tobytes() for each in first) == sorted(pixels[n].tobytes() for n in names)
    np.testing.assert_array_equal(bytes_of(test.take(slice(None, None, -1))), first[::-1])
    assert len(calls) == 2 * decoded_again
