"""Small files that claim to be huge are refused by a process with little memory and time."""

import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from gbn_core.errors import InputError
from tests.data.helpers import noise, save_folder, save_image, save_npz
from training.data import limits, load_data

CAPPED_LOADER = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from gbn_core.errors import InputError
from training.data import load_data
messages = {}
for source in sys.argv[1:]:
    try:
        load_data(source)
    except InputError as error:
        messages[source.rpartition("/")[2]] = str(error)
assert "tensorflow" not in sys.modules
print(json.dumps(messages))
"""


def folder_claiming(root, side):
    save_folder(root, ["a/0.png", "a/1.png", "b/0.png"])
    path = save_image(root / "b/huge.png", noise(2, 2))
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)


def zip_claiming(path, size):
    with zipfile.ZipFile(path, "w") as archive:
        for name in "a/0.png", "a/1.png", "b/0.png":
            archive.writestr(name, "")
            archive.getinfo(name).file_size = size


def npz_claiming(path, count):
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, 32, 32)}
    with zipfile.ZipFile(path, "w") as archive:
        for key in "x_train", "y_train", "x_test", "y_test":
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, header)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_oversized_input_is_refused_quickly_and_without_tensorflow(tmp_path):
    folder_claiming(tmp_path / "wide", 17_000)
    folder_claiming(tmp_path / "vast", 1_000_000)
    zip_claiming(tmp_path / "total.zip", 2**40)
    zip_claiming(tmp_path / "member.zip", 2**30)
    npz_claiming(tmp_path / "limit.npz", 2**30)
    npz_claiming(tmp_path / "memory.npz", 2**21)
    with zipfile.ZipFile(tmp_path / "bzip2.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/0.png", "")
    expected = {
        "wide": "huge.png is 17000x17000, past the limit of 256,000,000 pixels",
        "vast": "huge.png is past the limit of 256,000,000 pixels",
        "total.zip": "3,072.00 GiB, past the limit of 256 GiB",
        "member.zip": "1.00 GiB, past the limit of 0.25 GiB",
        "limit.npz": "4,096.00 GiB, past the limit of 32 GiB",
        "memory.npz": "does not fit in memory",
        "bzip2.zip": "other than deflate",
    }
    result = subprocess.run(
        [sys.executable, "-c", CAPPED_LOADER, *(str(tmp_path / name) for name in expected)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
    messages = json.loads(result.stdout)
    for name, message in expected.items():
        assert message in messages[name]


def test_a_size_that_cannot_fit_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 4 * limits.GIB)
    save_folder(tmp_path / "set", ["a/0.png", "a/1.png", "b/0.png"])
    for source in str(tmp_path / "set"), save_npz(tmp_path):
        with pytest.raises(InputError, match=r"At 15000x15000, .* 4.0 GiB are free.*--image-size"):
            load_data(source, (15_000, 15_000))


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/outer/inner",
            {
                "outer/inner/memory.max": "max",
                "outer/memory.max": "1000",
                "outer/memory.current": "700",
                "outer/memory.stat": "anon 600\ninactive_file 100\n",
            },
        ),
        (
            "4:memory:/hidden",
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "600"},
        ),
    ],
)
def test_available_memory_is_within_the_containers_limit(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    assert limits.available_memory() == 400
