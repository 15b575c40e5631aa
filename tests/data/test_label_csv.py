import shutil

import pytest

from gbn_core.errors import InputError
from tests.data.helpers import save_folder
from training.data import load_data

LABELS = ["cat", "dog", "dog", "cat", "cat", "dog"]


def images(folder="", count=6):
    return [f"{folder}{number}.png" for number in range(count)]


def expected(folder="", labels=LABELS):
    return dict(zip(images(folder, len(labels)), labels, strict=True))


def table(header, row="{n}.png,{label}", labels=LABELS):
    rows = [
        row.format(n=n, label=label, cat=int(label == "cat"), dog=int(label == "dog"))
        for n, label in enumerate(labels)
    ]
    return "\n".join([header, *rows]) + "\n"


def save(root, names, tables):
    save_folder(root, names)
    for name, text in tables.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(text.encode(errors="surrogateescape"))
    return str(root)


def labelled(data, *splits):
    return {
        name: data.class_names[label]
        for split in splits or (data.train, data.test)
        for name, label in zip(split.file_names(), split.labels, strict=True)
    }


@pytest.mark.parametrize(
    "text",
    [
        table("file,label"),
        table(""),
        table("0,1"),
        table("", "{label},{n}.png"),
        table("id,breed", "{n},{label}"),
        "\ufeff" + table("Datei;Klasse", "{n}.png;{label}").replace("\n", "\r\n"),
        table("sep=;\nfile;label", "{n}.png;{label}"),
        table("file\tlabel", "{n}.png\t{label}"),
        table("My pets,\n,\nfile,label", "{n}.png,{label}\n,\n"),
        table("path,label", "images\\{n}.png,{label}"),
        table("path,label", "./images/{n}.PNG, {label} "),
        table("path,label", "C:\\pets\\images\\{n}.png,{label}"),
        table(",file,species", "{n},{n}.png,{label}"),
        table(",id,species", "{n},{n},{label}"),
        table("file,class_id,class_name", "{n}.png,{dog},{label}"),
        table("file,label,owner,width", "{n}.png,{label},ann,8"),
        table("filename, cat, dog", "{n}.png, {cat}, {dog}"),
        table("file,label", "{n}.png,['{label}']"),
        table("file,label") + table("file,label"),
    ],
)
def test_a_csv_is_read_however_it_was_saved(tmp_path, text):
    folder = save(tmp_path / "set", images("images/"), {"labels.csv": text})
    data = load_data(f"{folder}/labels.csv")
    assert (labelled(data), data.left_out) == (expected("images/"), {})
    assert load_data(folder).test.file_names() == data.test.file_names()


def test_a_zip_is_split_as_its_folder_is(tmp_path):
    folder = save(tmp_path / "set", images(), {"labels.csv": table("file,label")})
    packed = load_data(shutil.make_archive(folder, "zip", tmp_path, "set"))
    assert packed.test.file_names() == [f"set/{n}" for n in load_data(folder).test.file_names()]


@pytest.mark.parametrize("name", ["train.csv", "labels.csv", "trainLabels.csv"])
def test_a_competition_is_read_without_its_sample_answers(tmp_path, name):
    tables = {
        name: table("id,label", "{n},{label}"),
        "test.csv": table("id", "{n}"),
        "sample_submission.csv": table("id,label", "{n},cat"),
    }
    data = load_data(save(tmp_path, images("train/") + images("test/"), tables))
    assert labelled(data) == expected("train/")
    assert set(data.left_out) == {*images("test/"), "test.csv", "sample_submission.csv"}


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("{}/_classes.csv", "filename, cat, dog", "{n}.png, {cat}, {dog}"),
        ("{}/metadata.csv", "file_name,label", "{n}.png,{label}"),
        ("{}.csv", "file,label", "{n}.png,{label}"),
    ],
)
def test_each_split_may_have_its_own_csv(tmp_path, name, header, row):
    labels = {"train": LABELS, "valid": LABELS, "test": LABELS[::-1]}
    tables = {name.format(split): table(header, row, labels[split]) for split in labels}
    data = load_data(save(tmp_path, images("train/") + images("valid/") + images("test/"), tables))
    assert labelled(data, data.train) == expected("train/")
    assert labelled(data, data.test) == expected("test/", LABELS[::-1])
    assert set(data.left_out) == set(images("valid/"))


@pytest.mark.parametrize(
    ("title", "train", "test"),
    [
        ("split", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("is_valid", "False", "True"),
    ],
)
def test_a_column_may_give_the_split(tmp_path, title, train, test):
    rows = [f"{n}.png,{label},{train if n < 4 else test}" for n, label in enumerate(LABELS)]
    data = load_data(save(tmp_path, images(), {"a.csv": "\n".join([f"file,kind,{title}", *rows])}))
    assert labelled(data, data.test) == {"4.png": "cat", "5.png": "dog"}
    assert len(data.train) == 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.csv", table("id,label", "{n},cat")),
        ("test.csv", table("id,owner", "{n},{label}")),
        ("classes.csv", "class_id,label\n0,dog\n1,cat"),
        ("names.csv", "id,name\n0,dog\n1,cat"),
    ],
)
def test_placeholders_and_other_facts_are_no_labels(tmp_path, name, text):
    tables = {"train.csv": table("id,label", "{n},{label}"), name: text}
    data = load_data(save(tmp_path, images("train/") + images("test/"), tables))
    assert labelled(data) == expected("train/")


def test_one_hot_classes_may_be_numbers(tmp_path):
    text = table("filename, 0, 1, Unlabeled", "{n}.png, {cat}, {dog}, 0") + "6.png, 0, 0, 1"
    data = load_data(save(tmp_path, images(count=7), {"_classes.csv": text}))
    assert (labelled(data), list(data.left_out)) == (expected(labels="011001"), ["6.png"])


def test_a_folder_of_figures_does_not_hide_the_csv(tmp_path):
    names = [*images("pets/"), "figures/plot.png"]
    data = load_data(save(tmp_path, names, {"labels.csv": table("file,label")}))
    assert (labelled(data), list(data.left_out)) == (expected("pets/"), ["figures/plot.png"])


def test_paths_may_give_the_split(tmp_path):
    text = table("file,label", "train/{n}.png,{label}\ntest/{n}.png,{label}")
    data = load_data(save(tmp_path, images("train/") + images("test/"), {"labels.csv": text}))
    assert labelled(data, data.test) == expected("test/")


def test_paths_may_lead_out_of_the_folder(tmp_path):
    save(tmp_path, images("a/"), {"b/labels.csv": table("file,label", "../a/{n}.png,{label}")})
    assert labelled(load_data(str(tmp_path / "b/labels.csv"))) == expected("../a/")
    assert labelled(load_data(str(tmp_path))) == expected("a/")


def test_folders_that_only_portion_the_images_are_no_classes(tmp_path):
    names = images("images_part_1/")[:3] + images("images_part_2/")[3:]
    data = load_data(save(tmp_path, names, {"meta.csv": table("image_id,dx", "{n},{label}")}))
    assert labelled(data) == dict(zip(names, LABELS, strict=True))


def test_class_folders_beside_a_csv(tmp_path):
    names = [f"{label}/{n}.png" for n, label in enumerate(LABELS)]
    for text in table("file,photographer", "{n}.png,ann"), table("file,label", "{n}.png,{dog}"):
        data = load_data(save(tmp_path, names, {"notes.csv": text}))
        assert (data.class_names, list(data.left_out)) == (("cat", "dog"), ["notes.csv"])
    save(tmp_path, [], {"notes.csv": table("file,label", labels="aaabbb")})
    with pytest.raises(InputError, match=r"two ways: .*'cat', 'dog'; or .*notes\.csv"):
        load_data(str(tmp_path))
    assert load_data(str(tmp_path / "notes.csv")).class_names == ("a", "b")


def test_a_csv_may_label_the_test_images_alone(tmp_path):
    names = images("Train/cat/") + images("Train/dog/") + images("Test/")
    text = table("Width,ClassId,Path", "8,{label},Test/{n}.png")
    data = load_data(save(tmp_path, names, {"Test.csv": text}))
    assert (labelled(data, data.test), len(data.train)) == (expected("Test/"), 12)


def test_a_few_bad_rows_are_skipped_and_listed(tmp_path):
    text = table("file,label", labels=["cat", "dog"] * 50) + "0.png,dog\n100.png,\n"
    save(tmp_path, images("train/", 102) + images("test/"), {"train.csv": text})
    (tmp_path / "train/1.png").unlink()
    data = load_data(str(tmp_path))
    assert set(labelled(data)) == set(images("train/", 100)[2:])
    assert "not there" in data.left_out["1.png"]
    assert "more than one label" in data.left_out["train/0.png"]
    assert all("unlabelled" in data.left_out[f"train/{n}.png"] for n in (100, 101))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("file,label") + "7.png,cat\n8.png,dog", r"2 of the 8 .*not there: '7\.png', '8"),
        ("9,cat\n" + table("", "{n},{label}"), "not there: '9'"),
        (table("file,label") + "0.png,dog", r"more than one label: '0\.png'"),
        (table("file,label", labels=[*LABELS[:5], "cat dog"]), "more than one label"),
        (table("file,label", "{n}.png,{label}|pet"), "more than one label"),
        (table("file,cat,dog", "{n}.png,1,{dog}"), "more than one label"),
        (table("file,species,owner", "{n}.png,{label},ann"), "could be 'species' or 'owner'"),
        (table("file,label", "{n}.png,{label},big"), "Line 2 .* more cells than the header"),
        (table("file,label", '{n}.png,"{label}'), "spans several lines"),
        (table("file,label,split", "{n}.png,{label},{dog}"), "Line 2 .* names no split"),
        (table("file,score", "{n}.png,0.12{n}"), "which are not classes"),
        (table("file,label", "{n}.png,caf\udce9"), "not UTF-8"),
        (table("file", "{n}.png"), "does not pair image files with labels"),
        ("", "does not pair image files with labels"),
    ],
)
def test_a_doubtful_csv_is_refused(tmp_path, text, message):
    save(tmp_path, images(), {"labels.csv": text})
    with pytest.raises(InputError, match=message):
        load_data(str(tmp_path / "labels.csv"))


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    save(tmp_path, images("a/") + images("b/"), {"labels.csv": table("file,label")})
    with pytest.raises(InputError, match=r"could be a/0\.png or b/0\.png"):
        load_data(str(tmp_path / "labels.csv"))
