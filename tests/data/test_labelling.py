"""Which output each class of the data is, and the file that names the outputs."""

import json

import pytest

from gbn_cli.class_file import read_classes
from gbn_core.errors import InputError
from training.data.classes import placeholder_names
from training.data.labelling import match_classes, match_numbers

NAMED = {
    0: "tench, Tinca tinca",
    134: "crane",
    217: "English springer, English springer spaniel",
    264: "Cardigan, Cardigan Welsh corgi",
    474: "cardigan",
    517: "crane",
    638: "maillot",
    639: "maillot, tank suit",
}
IMAGENET = tuple(NAMED.get(label, f"thing {label}") for label in range(1000))
SYNSETS = {"n01440764": 0, "n02012849": 134, "n03126707": 517, "n15075141_toilet_tissue": 999}


@pytest.mark.parametrize(
    ("known", "expected", "basis"),
    [
        (IMAGENET, SYNSETS, "ImageNet synset"),
        (placeholder_names(1000), SYNSETS, "ImageNet synset"),
        (placeholder_names(1001), {k: v + 1 for k, v in SYNSETS.items()}, "ImageNet synset"),
        (IMAGENET, {"english_springer": 217, "Tinca tinca": 0, "tank-suit": 639}, "name"),
        (IMAGENET, {"Cardigan": 264, "cardigan": 474, "maillot": 638}, "name"),
        (IMAGENET, {"tench": 0, "517": 517}, "name and number"),
        (placeholder_names(10), {"0": 0, "3": 3, "007": 7}, "number"),
        (placeholder_names(3), {"1": 0, "2": 1, "3": 2}, "position"),
        (placeholder_names(2), {"n01440764": 0, "n03126707": 1}, "position"),
        (("n03126707 crane", "n01440764 tench"), {"n01440764": 1, "crane": 0}, "name"),
        (("0 dog", "1 cat"), {"cat": 1, "dog": 0}, "name"),
        (("1", "10", "2"), {"2": 2, "10": 1}, "name"),
    ],
)
def test_classes_get_their_outputs(known, expected, basis):
    labelling = match_classes("data", list(expected), known)
    assert (labelling.labels, labelling.basis) == (expected, basis)
    assert len(labelling.names) == len(known)


@pytest.mark.parametrize(
    ("known", "found", "message"),
    [
        (IMAGENET, ["crane", "tench"], "output 134 or 517"),
        (IMAGENET, ["tench", "Tinca tinca"], "does not know"),
        (IMAGENET, ["n01440764", "n00000001"], "does not know: 'n00000001'"),
        (placeholder_names(5), ["ant", "bee", "dog", "elk"], "4 classes, and the model has 5"),
        (placeholder_names(10), ["n01440764", "n03126707"], "does not know"),
        (placeholder_names(3), ["0", "3"], "does not know: '3'"),
        (("1", "2", "3"), ["0", "1"], "does not know: '0'"),
        (("0.5", "1.0"), ["5"], "does not know: '5'"),
        (("cat", "dog"), ["Hund", "Katze"], "does not know"),
    ],
)
def test_a_guess_is_refused_and_the_flag_is_named(known, found, message):
    with pytest.raises(InputError, match=f"{message}.*--classes"):
        match_classes("data", found, known)


def test_bare_numbers_are_labels_unless_the_names_list_them():
    assert match_numbers("data", [0, 2], ("c", "b", "a")).labels == {"0": 0, "2": 2}
    assert match_numbers("data", [1, 2, 3], ("3", "1", "2")).labels == {"1": 1, "2": 2, "3": 0}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "café\ndog, hound".encode()),
        ("a.txt", "\ufeffcafé \r\ndog, hound\r\n\r\n \r\n".encode()),
        ("a.txt", "café\r\ndog, hound\r\n".encode("utf-16")),
        ("a.json", json.dumps(["café", "dog, hound"]).encode()),
        ("a.json", json.dumps({"id2label": {"1": "dog, hound", "0": "café"}}).encode()),
    ],
)
def test_a_classes_file_is_read_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_classes(tmp_path / name) == ("café", "dog, hound")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"cat\n\ndog", "Line 2"),
        ("a.txt", b"cat,dog", "fewer than two"),
        ("a.txt", b"caf\xe9\ndog", "not UTF-8"),
        ("a.json", b'{"1": "cat", "2": "dog"}', "each number from 0"),
        ("missing.txt", None, "Cannot open"),
    ],
)
def test_a_bad_classes_file_is_refused(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path / name)
