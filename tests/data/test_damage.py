import csv
import io
from dataclasses import replace

import pytest

from gbn_core.errors import InputError
from tests.data.helpers import noise, save_folder, save_image, save_npz
from training.data import describe_data, left_out_table, load_data

DAMAGED = ["a/cut.jpg", "b/cut.png", "b/empty.jpg"]


def write_damaged(root, sound):
    save_folder(root, [f"{'ab'[n % 2]}/{n}.png" for n in range(sound)])
    for name, kept in zip(DAMAGED, [900, 900, 0], strict=True):
        path = save_image(root / name, noise(64, 64, 3))
        path.write_bytes(path.read_bytes()[:kept])


def test_one_percent_is_skipped_and_listed(tmp_path):
    write_damaged(tmp_path, 297)
    data = load_data(str(tmp_path))
    assert data.left_out == dict.fromkeys(DAMAGED, "damaged or unreadable")
    assert len(data.train) + len(data.test) == 297
    assert f"Left out, damaged or unreadable (3): {', '.join(DAMAGED)}" in describe_data(data)
    assert load_data(str(tmp_path), need_train=False).test.file_names() == data.test.file_names()


def test_more_is_one_refusal_that_names_them_all(tmp_path):
    write_damaged(tmp_path, 296)
    with pytest.raises(InputError, match="3 of the 299 image files") as refusal:
        load_data(str(tmp_path))
    assert all(name in str(refusal.value) for name in DAMAGED)


def test_damaged_training_files_do_not_stop_an_evaluation(tmp_path):
    write_damaged(tmp_path / "train", 2)
    save_image(tmp_path / "test/a/0.png", noise(64, 64, 3))
    assert len(load_data(str(tmp_path), need_train=False).test) == 1


def test_the_screen_shows_a_few_names_and_the_table_all(tmp_path):
    left_out = {f"{n}.png": f"reason {n % 500}" for n in range(5000)}
    left_out |= {"=1+1.png": "odd", "caf\udce9\r.png": "odd"}
    data = replace(load_data(save_npz(tmp_path)), layout="Arrays.", left_out=left_out)
    said = describe_data(data)
    assert said.startswith(
        "Arrays.\n12 training and 6 test images in 3 classes:\n  0: 4 training, 2"
    )
    assert len(said) < 2000
    rows = list(csv.reader(io.StringIO(left_out_table(data).encode().decode())))
    assert len(rows) == 5003
    assert rows[-2:] == [["'=1+1.png", "odd"], [r"caf\udce9\r.png", "odd"]]
