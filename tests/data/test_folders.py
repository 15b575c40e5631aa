import hashlib
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from gbn_core.errors import InputError
from tests.data.helpers import bytes_of, noise, save_folder, save_image, save_npz
from training.data import describe_resize, digest, load_data

TINY_IMAGENET = Path(__file__).parents[3] / "shared/data/tiny-imagenet-8.zip"


def files(classes, count=3, under=""):
    return [f"{under}{name}/{number}.png" for name in classes for number in range(count)]


def sha256(name):
    return hashlib.sha256(name.encode()).hexdigest()


def contents(split):
    return set(map(bytes, bytes_of(split)))


def zipped(folder):
    return shutil.make_archive(str(folder), "zip", folder.parent, folder.name)


def test_files_come_in_hash_order_and_equal_the_same_arrays(tmp_path):
    pixels = save_folder(
        tmp_path / "set", files("abc", under="train/") + files("abc", under="test/")
    )
    order = sorted(files("abc"), key=sha256)
    images = np.stack([pixels[f"test/{name}"] for name in order])
    labels = np.array(["abc".index(name[0]) for name in order])
    data = load_data(str(tmp_path / "set"))
    np.testing.assert_array_equal(bytes_of(data.test), images)
    np.testing.assert_array_equal(data.test.labels, labels)
    assert "6x8 RGB" in describe_resize(data)
    for same in zipped(tmp_path / "set"), save_npz(tmp_path, x_test=images, y_test=labels):
        assert digest(load_data(same).test) == digest(data.test)


def test_a_flat_folder_is_split_by_hash(tmp_path):
    pixels = save_folder(tmp_path, files(["bus", "train"], 40))
    expected = {bytes(x) for name, x in pixels.items() if int(sha256(name), 16) < 2**256 / 5}
    data = load_data(str(tmp_path))
    assert data.class_names == ("bus", "train")
    assert contents(data.test) == expected
    assert contents(data.train) == set(map(bytes, pixels.values())) - expected
    assert contents(load_data(str(tmp_path), need_train=False).test) == expected


def test_small_classes_reach_both_sides(tmp_path):
    save_folder(tmp_path, files(range(11), 2) + files([11], 1))
    data = load_data(str(tmp_path))
    assert data.class_names == tuple(map(str, range(12)))
    assert sorted(data.train.labels) == list(range(12))
    assert sorted(data.test.labels) == list(range(11))


@pytest.mark.parametrize("pack", [str, zipped])
def test_an_untidy_folder_equals_a_tidy_one(tmp_path, pack):
    names = files(["caf\u00e9", "dog"], under="train/") + files(["dog"], under="test/")
    pixels = save_folder(tmp_path / "tidy", names, shape=(6, 8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number, (name, grey) in enumerate(pixels.items()):
        name = name.replace("\u00e9", "e\u0301").replace("test", "Val").replace("2.png", "2.PNG")
        turned = Image.fromarray(np.rot90(grey)).convert({0: "P", 1: "RGBA"}.get(number, "L"))
        save_image(tmp_path / "untidy" / name, turned, exif=exif)
    for junk in [
        "train/dog/._0.png",
        "train/dog/Thumbs.db",
        "train/dog/notes.txt",
        ".DS_Store",
        "preview.png",
        "train/.ipynb_checkpoints/0.png",
        "train/__MACOSX/dog/0.png",
        "test/unlabelled.png",
    ]:
        (tmp_path / "untidy" / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "untidy" / junk).write_text("junk")
    (tmp_path / "untidy/train/empty").mkdir()

    tidy, untidy = load_data(str(tmp_path / "tidy")), load_data(pack(tmp_path / "untidy"))
    assert (untidy.class_names, untidy.image_shape) == (("caf\u00e9", "dog"), (6, 8, 1))
    assert untidy.test.labels.tolist() == [1, 1, 1]
    assert contents(untidy.train) == contents(tidy.train)
    assert contents(untidy.test) == contents(tidy.test)


def test_links_are_followed_but_not_in_circles(tmp_path):
    save_folder(tmp_path, files(["set/a", "elsewhere"]))
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    data = load_data(str(tmp_path / "set"))
    assert (data.class_names, len(data.train) + len(data.test)) == (("a", "b"), 6)


def test_default_shape_is_the_most_common_size_scaled_down(tmp_path):
    save_folder(tmp_path, files("ab"), shape=(96, 128))
    save_image(tmp_path / "a/colour.jpg", noise(300, 20, 3))
    assert load_data(str(tmp_path)).image_shape == (48, 64, 3)
    assert load_data(str(tmp_path), (5, 7), channels=1).train.images([0]).shape == (1, 5, 7, 1)


def test_labels_follow_the_model(tmp_path):
    save_folder(tmp_path, files(["cat"], 1, "test/") + files(["eel"], 2, "test/"))

    def labels(class_names):
        data = load_data(str(tmp_path), class_names=class_names, need_train=False)
        return sorted(data.test.labels)

    assert labels(["eel", "dog", "cat"]) == [0, 0, 2]
    assert labels(["0", "1"]) == [0, 1, 1]
    for other in ["cat", "dog"], ["0", "1", "2"]:
        with pytest.raises(InputError, match=r"does not know: .*'eel'"):
            labels(other)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no images"),
        (["1.png"], "none in a class folder"),
        (files(["train", "test"]), "have no class folders"),
        (files("a"), "only the class 'a'"),
        (files("ab", 1), "too few images"),
        (files("ab", under="test/"), "test images only"),
    ],
)
def test_unusable_layouts_are_refused(tmp_path, names, message):
    save_folder(tmp_path, names)
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path))


@pytest.mark.parametrize("pack", [str, zipped])
@pytest.mark.parametrize(("name", "kept"), [("cut.jpg", 900), ("cut.png", 900), ("empty.png", 0)])
def test_a_damaged_image_is_named_on_loading(tmp_path, name, kept, pack):
    save_folder(tmp_path / "set", files("ab"))
    path = save_image(tmp_path / "set/b" / name, noise(64, 64, 3))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"set/b/{name}"):
        load_data(pack(tmp_path / "set"))


def test_a_damaged_archive_is_named(tmp_path):
    save_folder(tmp_path / "set", files("ab"))
    path = Path(zipped(tmp_path / "set"))
    good = path.read_bytes()
    inside = good.index(b"set/b/1.png") + 60
    path.write_bytes(good[:inside] + bytes(8) + good[inside + 8 :])
    with pytest.raises(InputError, match=r"set/b/1\.png in .*set\.zip is damaged"):
        load_data(str(path))
    path.write_bytes(good[:1000])
    with pytest.raises(InputError, match=r"set\.zip is damaged"):
        load_data(str(path))


@pytest.fixture
def tiny_imagenet(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for name in "train/n2/images/n2_0", "train/n1/images/n1_0", "test/images/test_0":
        save_image(root / f"{name}.JPEG", noise(8, 8))
    for number, shade in enumerate([200, 100, 200]):
        save_image(root / f"val/images/val_{number}.JPEG", np.full((8, 8), shade, np.uint8))
    (root / "wnids.txt").write_text("n2\nn1\n")
    (root / "val/val_annotations.txt").write_text(
        "val_1.JPEG\tn1\t0\t0\t7\t7\nval_0.JPEG\tn2\t0\t0\t7\t7\nval_2.JPEG\tn2\t0\t0\t7\t7\n"
    )
    return root


@pytest.mark.parametrize("pack", [str, zipped, lambda root: str(root.parent)])
def test_tiny_imagenet_takes_labels_from_its_annotations(tiny_imagenet, pack):
    data = load_data(pack(tiny_imagenet))
    assert (data.class_names, data.image_shape) == (("n1", "n2"), (8, 8, 3))
    assert (len(data.train), len(data.test)) == (2, 3)
    np.testing.assert_array_equal(bytes_of(data.test)[:, 0, 0, 2], 100 + 100 * data.test.labels)


def test_tiny_imagenet_needs_all_its_annotations(tiny_imagenet):
    annotations = tiny_imagenet / "val/val_annotations.txt"
    annotations.write_text("val_0.JPEG n2\nval_2.JPEG n2\n")
    with pytest.raises(InputError, match=r"no line for val_1\.JPEG"):
        load_data(str(tiny_imagenet))
    annotations.unlink()
    with pytest.raises(InputError, match=r"val_annotations\.txt is missing"):
        load_data(str(tiny_imagenet))


@pytest.mark.skipif(not TINY_IMAGENET.exists(), reason="needs Tiny-ImageNet")
def test_real_tiny_imagenet():
    data = load_data(str(TINY_IMAGENET), need_train=False)
    with zipfile.ZipFile(TINY_IMAGENET) as archive:
        assert data.class_names == tuple(
            sorted(archive.read("tiny-imagenet-200/wnids.txt").decode().split())
        )
    assert np.bincount(data.test.labels).tolist() == [50] * 8
    assert data.test.images(range(400)).shape == (400, 64, 64, 3)
