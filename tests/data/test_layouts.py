import hashlib
import json
import os
import shutil
import zipfile

import pytest

from gbn_core.errors import InputError
from tests.data.helpers import save_folder
from training.data import load_data

PETS = ("cats", "dogs")


def fill(*folders, count=3):
    return [f"{folder}/{number}.png" for folder in folders for number in range(count)]


def pets(*folders):
    return fill(*(f"{folder}/{name}" for folder in folders for name in PETS))


def labelled(data, split):
    labels = [data.class_names[label] for label in split.labels]
    return dict(zip(split.file_names(), labels, strict=True))


def by_pet(names):
    return {name: next(pet for pet in PETS if pet in name.lower()) for name in names}


def loaded(root, names, **options):
    save_folder(root, names)
    return load_data(str(root), **options)


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("training_set", "test_set", []),
        ("training_set/training_set", "test_set/test_set", []),
        ("seg_train/seg_train", "seg_test/seg_test", fill("seg_pred/seg_pred")),
        ("train/train", "test/test", []),
        ("Train", "Test", pets("Valid")),
        ("Training Data", "Testing Data", pets("Validation Data")),
        ("train_images", "val_images", fill("test_images")),
        ("TrainSet", "testset", []),
        ("train2017", "val2017", []),
        ("1_train", "3_test", pets("2_val")),
        ("train", "dev", []),
        ("train", "eval", []),
        ("train", "hold-out", pets("dev")),
        ("train/images", "test/images", []),
        ("pets_train", "final_test", []),
        ("archive/v1/data/train", "archive/v1/data/test", ["archive/cover.png"]),
        ("data/train", "data/test", fill("figures")),
        ("test_data/train", "test_data/test", []),
        ("train/train", "test", pets("train/val")),
        ("train", "test", pets("train_augmented", "extra") + fill("samples")),
        ("train", "val", fill("test")),
        ("train", "val", fill("test/unknown")),
        ("train", "val", fill("test/test")),
        ("train", "val", fill("test/0")),
        ("train", "test", fill("test/unlabeled", "single_prediction")),
        ("images", "test", []),
    ],
)
def test_splits_are_found_under_any_usual_name(tmp_path, train, test, unused):
    data = loaded(tmp_path, pets(train, test) + unused)
    assert labelled(data, data.train) == by_pet(pets(train))
    assert labelled(data, data.test) == by_pet(pets(test))
    assert set(data.left_out) == set(unused)
    assert f"{train}/" in data.layout
    again = load_data(str(tmp_path), class_names=PETS, need_train=False)
    assert again.test.file_names() == data.test.file_names()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("{}/train", "{}/test"),
        ("train_{}", "test_{}"),
        ("{}", "test/{}"),
        ("{0}/{0}_train", "{0}/{0}_test"),
        ("x/{}/Train", "x/{}/val"),
    ],
)
def test_splits_may_lie_below_or_beside_the_classes(tmp_path, train, test):
    train, test = (fill(*map(pattern.format, PETS)) for pattern in (train, test))
    data = loaded(tmp_path, train + test)
    assert (labelled(data, data.train), labelled(data, data.test)) == (by_pet(train), by_pet(test))
    again = load_data(str(tmp_path), class_names=PETS, need_train=False)
    assert again.test.file_names() == data.test.file_names()


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown", "test/test", "test1", "pred"])
def test_an_unlabelled_test_folder_gives_way_to_our_split(tmp_path, unlabelled):
    data = loaded(tmp_path, pets("train") + fill(unlabelled))
    assert labelled(data, data.train) | labelled(data, data.test) == by_pet(pets("train"))
    assert all("unlabelled" in data.left_out[name] for name in fill(unlabelled))


@pytest.mark.parametrize(
    "folders",
    [
        ["bus", "car", "train"],
        ["bus/2023", "bus/2024", "car/2023", "car/2024", "train/2023", "train/2024"],
        ["bus/city", "bus/school", "car/old", "car/new", "train/steam", "train/diesel"],
        ["beaker", "contest", "test_tube", "train"],
        ["freight_train/a", "freight_train/b", "toy_train"],
        ["invalid", "valid"],
        ["control", "test"],
        ["cats/batch1", "cats/batch2", "dogs/batch1", "dogs/batch2"],
        ["cats/cats", "dogs/dogs"],
        ["A", "B", "a", "b"],
    ],
)
def test_classes_named_like_splits_stay_classes(tmp_path, folders):
    data = loaded(tmp_path, fill(*folders))
    found = labelled(data, data.train) | labelled(data, data.test)
    assert found == {name: name.split("/")[0] for name in fill(*folders)}


def test_a_class_named_train_may_lie_in_a_split(tmp_path):
    data = loaded(tmp_path, fill("train/bus", "train/train", "test/bus", "test/train"))
    assert (data.class_names, len(data.train), len(data.test)) == (("bus", "train"), 6, 6)


def test_a_class_named_train_may_hold_splits(tmp_path):
    data = loaded(tmp_path, fill("bus/train", "train/train", "bus/test", "train/test"))
    assert set(labelled(data, data.train)) == set(fill("bus/train", "train/train"))
    assert labelled(data, data.test)["train/test/0.png"] == "train"


@pytest.mark.parametrize(("under", "unused"), [("", "unlabeled"), ("data/", "test")])
def test_unlabelled_images_beside_the_classes_are_no_class(tmp_path, under, unused):
    data = loaded(tmp_path, fill(f"{under}cats", f"{under}dogs", unused))
    assert (data.class_names, set(data.left_out)) == (PETS, set(fill(unused)))


def test_a_wrapper_named_like_a_class_is_no_class(tmp_path):
    data = loaded(tmp_path, pets("cats"), class_names=PETS, need_train=False)
    assert labelled(data, data.test) == {n: n.split("/")[1] for n in data.test.file_names()}


@pytest.mark.parametrize(
    ("names", "original", "copy"),
    [
        (pets("x/train", "x/test"), "x", "x/x"),
        (pets("x"), "x", "x/x"),
        (pets("x"), "x", "data/x"),
        (pets("train", "test"), "train", "train/train"),
    ],
)
def test_a_nested_copy_is_left_out(tmp_path, names, original, copy):
    tidy = loaded(tmp_path / "set", names)
    shutil.copytree(tmp_path / "set" / original, tmp_path / "copy")
    shutil.copytree(tmp_path / "copy", tmp_path / "set" / copy)
    data = load_data(str(tmp_path / "set"))
    assert labelled(data, data.train) == labelled(tidy, tidy.train)
    assert labelled(data, data.test) == labelled(tidy, tidy.test)
    assert set(data.left_out.values()) == {f"in a second copy of {original}/"}


@pytest.mark.parametrize(
    ("names", "readings"),
    [
        (pets("colour", "grey"), "'colour', 'grey'; or they are 'cats', 'dogs'"),
        (fill("bus", "car", "train/steam", "train/diesel"), "'bus', 'car', 'train'; or .*'steam'"),
        (fill("cats", "dogs", "test"), "'cats', 'dogs', 'test'; or .*unlabelled"),
        (pets("images") + fill("figures"), "'figures', 'images'; or they are 'cats', 'dogs'"),
        (pets("a/train", "a/test", "b/train", "b/test"), "is a/; or it is b/"),
        (pets("train1", "train2", "test"), "train1/; or they are in train2/"),
        (fill("cats/train", "cats/test", "dogs"), "'cats', each with .*; or .*'dogs'"),
        (fill(*PETS) + pets("more"), "'cats', 'dogs', 'more'; or they are 'cats', 'dogs'"),
    ],
)
def test_an_ambiguous_tree_is_refused_with_both_readings(tmp_path, names, readings):
    with pytest.raises(InputError, match=f"two ways: .*{readings}"):
        loaded(tmp_path, names)


def test_case_and_normal_form_do_not_make_classes(tmp_path):
    names = [*fill("train/Café", "train/Tea", "test/café", "test/TEA"), "train/tea/9.png"]
    data = loaded(tmp_path, names)
    assert data.class_names == ("Caf\u00e9", "Tea")
    assert sorted(data.train.labels) == [0, 0, 0, 1, 1, 1, 1]
    assert sorted(data.test.labels) == [0, 0, 0, 1, 1, 1]
    data = load_data(str(tmp_path), class_names=["tea", "x", "CAFE\u0301"], need_train=False)
    assert labelled(data, data.test)["test/TEA/0.png"] == "tea"
    assert sorted(data.test.labels) == [0, 0, 0, 2, 2, 2]


@pytest.mark.parametrize("tested", [["cat", "dog"], ["cats", "eels"]])
def test_test_classes_without_training_images_are_refused(tmp_path, tested):
    with pytest.raises(InputError, match=f"no training image: .*'{tested[1]}'"):
        loaded(tmp_path, pets("train") + fill(*(f"test/{name}" for name in tested)))


def test_every_unused_file_has_a_reason(tmp_path):
    save_folder(tmp_path, [*fill(*PETS), "cover.png"])
    for name in "cats/scan.dcm", "cats/Thumbs.db", ".DS_Store":
        (tmp_path / name).write_text("")
    assert load_data(str(tmp_path)).left_out == {
        "cover.png": "outside the class folders",
        "cats/scan.dcm": "not an image in a known format",
    }


def zip_with_stored_names(tmp_path, name, pattern):
    """`zipfile` flags any name that is not ASCII, so those are put in afterwards."""
    stand_in, path = "X" * len(name), tmp_path / "set.zip"
    names = fill(stand_in, "tea")
    save_folder(tmp_path / "files", names)
    with zipfile.ZipFile(path, "w") as archive:
        for file in names:
            content = (tmp_path / "files" / file).read_bytes()
            archive.writestr(pattern.format(*file.split("/")), content)
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), name))
    return str(path)


@pytest.mark.parametrize("pattern", ["{}/{}", "./photos/{}/{}", r"photos\{}\{}"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_are_read_as_they_were_written(tmp_path, pattern, encoding):
    data = load_data(zip_with_stored_names(tmp_path, "caf\u00e9".encode(encoding), pattern))
    assert (data.class_names, len(data.train) + len(data.test)) == (("caf\u00e9", "tea"), 6)


def test_names_that_are_not_utf8_can_be_stored(tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    data = loaded(tmp_path, [*fill(odd, "tea"), f"tea/{odd}.png", f"{odd}.png"])
    assert data.class_names == (r"caf\xe9", "tea")
    texts = [data.layout, data.left_out, data.train.file_names(), data.test.file_names()]
    json.dumps(texts, ensure_ascii=False).encode()
    assert len(data.train.images(slice(None))) + len(data.test) == 7


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (pets("training_set", "test_set"), ("test_set", "training_set")),
        (fill("train/Cat", "train/Dog", "test/cat"), ("Cat", "Dog", "cat")),
        (fill("bus/2023", "train/2023", "train/2024"), ("2023", "2024")),
    ],
)
def test_the_first_rules_keep_their_misreadings(tmp_path, names, classes):
    assert loaded(tmp_path, names, rules=1).class_names == classes


@pytest.mark.parametrize("rules", [1, 2])
def test_a_tidy_folder_has_one_order_and_split_under_all_rules(tmp_path, rules):
    names = fill(*PETS, count=30)
    data = loaded(tmp_path, [f"wrapper/{name}" for name in names], rules=rules)
    hashes = {f"wrapper/{n}": int(hashlib.sha256(n.encode()).hexdigest(), 16) for n in names}
    assert data.test.file_names() + data.train.file_names() == sorted(hashes, key=hashes.get)
    assert len(data.test) == sum(value < 2**256 / 5 for value in hashes.values())


def test_the_first_rules_keep_zip_names_as_they_were_misread(tmp_path):
    path = zip_with_stored_names(tmp_path, "caf\u00e9".encode(), "{}/{}")
    assert load_data(path, rules=1).class_names == ("caf\u251c\u2310", "tea")
