"""`gbn-predict`, and the manual's lines for a service of one's own."""

import ast
import csv
import os
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

from gbn_core.pixels import FULL_DECODE_CROP
from tests.commands.tools import refused
from tests.helpers import ROOT
from training import predict
from training.data import read_image

COMMAND = ["m.onnx", "--returns", "logits"]
COLOURS = ("red", "lime", "blue")
SURE = f"{np.e / (np.e + 2):.3f}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """With a model whose classes are red, green and blue."""
    monkeypatch.chdir(tmp_path)
    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["x"], ["logits"], axes=[1, 2], keepdims=0)],
        "colours",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 8, 8, 3])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["n", 3])],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    (tmp_path / "new" / "sub").mkdir(parents=True)
    return tmp_path


def paint(path, label):
    Image.new("RGB", (9, 12), COLOURS[label]).save(path, "png")


def test_a_folder_is_searched_and_odd_names_keep_to_their_lines(folder, capsys):
    names = ["B.PNG", "a\tb\n.png", os.fsdecode(b"caf\xe9.png"), "sub/ü 1.png"]
    for number, name in enumerate([*names, ".hidden.png"]):
        paint(folder / "new" / name, number % 3)
    (folder / "new" / "notes.txt").write_text("no image")
    assert predict.main([*COMMAND, "new"]) == 0
    printed = capsys.readouterr()
    shown = ["B.PNG", r"a\tb\n.png", r"caf\udce9.png", names[3]]
    assert printed.out.splitlines() == [f"new/{e}\t{n % 3}\t{SURE}" for n, e in enumerate(shown)]
    assert "new/notes.txt" in printed.err


def test_bad_files_are_named_and_shift_no_other_files_answer(folder, capsys):
    for number in range(140):
        paint(f"new/{number:03}.png", number % 3)
    bad = [3, *range(64, 128)]  # The second batch has no sound file.
    for number in bad:
        os.truncate(f"new/{number:03}.png", number % 50)
    os.mkfifo("pipe.png")
    assert predict.main([*COMMAND, "new", "gone.png", "pipe.png"]) == 2
    printed = capsys.readouterr()
    sound = [number for number in range(140) if number not in bad]
    assert printed.out.splitlines() == [f"new/{n:03}.png\t{n % 3}\t{SURE}" for n in sound]
    named = [*(f"new/{number:03}.png" for number in bad), "gone.png", "pipe.png"]
    assert all(name in printed.err for name in named) and "67 of the 142" in printed.err


def test_the_csv_has_a_row_for_every_file_and_replaces_nothing(folder, capsys):
    names = ["=1+1.png", 'a,"b"\r.png']
    for label, name in enumerate(names):
        paint(name, label)
    (folder / "empty.png").touch()
    assert predict.main([*COMMAND, *names, "empty.png", "--csv", "out.csv"]) == 2
    with (folder / "out.csv").open(newline="") as stream:
        *rows, last = csv.reader(stream)
    assert rows == [
        ["file", "class", "probability", "error"],
        ["'=1+1.png", "0", SURE, ""],
        [names[1], "1", SURE, ""],
    ]
    assert last[:3] == ["empty.png", "", ""] and "damaged" in last[3]
    assert "already exists" in refused(predict.main, capsys, *COMMAND, "--csv", *names)
    for nothing in ("new", "gone.png"):
        assert f"no image file at {nothing}" in refused(predict.main, capsys, *COMMAND, nothing)


def test_a_file_of_classes_names_the_answers(folder, capsys):
    paint("a.png", 2)
    (folder / "names.txt").write_text("\n".join(COLOURS))
    assert predict.main([*COMMAND, "--classes", "names.txt", "a.png"]) == 0
    assert capsys.readouterr().out == f"a.png\tblue\t{SURE}\n"
    (folder / "names.txt").write_text("red\nlime\n")
    assert "2 names" in refused(predict.main, capsys, *COMMAND, "--classes", "names.txt", "a.png")


def test_the_manuals_lines_give_the_pixels_of_our_loader(folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)
    [code] = (ast.parse(block) for block in blocks if "def as_input" in block)
    kinds, names = (ast.Import, ast.ImportFrom, ast.FunctionDef), {}
    exec("\n".join(ast.unparse(each) for each in code.body if isinstance(each, kinds)), names)

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 4), "uint8"))
    colour, sideways = noise.convert("RGB"), Image.Exif()
    sideways[0x0112] = 6
    noise.save("new/transparent.png")
    colour.save("new/small.jpg")
    colour.resize((1300, 800)).save("new/large.jpg", exif=sideways)
    colour.convert("CMYK").save("new/print.jpg")
    colour.convert("L").save("new/grey.png")
    colour.convert("P").save("new/palette.gif", transparency=0)
    colour.save("new/turned.tif", exif=sideways)
    colour.resize((20, 16)).save("new/exact.bmp")
    colour.resize((200, 1)).save("new/strip.webp")
    for path in folder.glob("new/*.*"):
        for rule in ("crop", "stretch", "pad", FULL_DECODE_CROP, None):
            for shape in ((16, 20, 3), (90, 50, 1)):
                found = names["as_input"](path, {"image_shape": shape, "resize_rule": rule})
                expected = read_image(path, shape, rule or "crop")[None]
                np.testing.assert_array_equal(found, expected, f"{path} {rule}", strict=True)
