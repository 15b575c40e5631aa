"""`report.html` and `images.csv`, against NumPy on a linear model."""

import csv
import datetime
import hashlib
import html
import re

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

from gbn_core.names import NORMS
from gbn_keras.evaluation.report import AttackResult, written_radius
from gbn_keras.evaluation.suites import SUITES, Traits
from tests.calling.tools import IMAGES, expected_logits, linear
from tests.commands.tools import report
from training import compare, evaluate
from training.reporting.attack_table import attack_rows, line_on
from training.reporting.confusion import confusion

PIXELS = (IMAGES * 255).round().astype("uint8")
ANSWERS = expected_logits(PIXELS / 255).argmax(1)
LABELS = np.r_[(ANSWERS[:2] + 1) % 3, ANSWERS[2:]]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    for number, label in enumerate(LABELS):
        path = folder / "photos" / "test" / str(label) / f"{number}\r<i>.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[number]).save(path)
    linear().save(folder / "model.keras")
    flags = ["--data", folder / "photos", "--linf", "4/255", "--suite", "pgd", "--save-examples"]
    assert (
        evaluate.main(list(map(str, [folder / "model.keras", *flags, "--out", folder / "a"]))) == 0
    )
    return folder / "a"


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def test_the_statement_says_what_was_tested_and_what_was_not(out):
    page, found = (out / "report.html").read_text(), report(out)
    statement = text_of(page[page.index("<h1>") : page.index("Accuracy by class")])
    digest = hashlib.sha256((out.parent / "model.keras").read_bytes()).hexdigest()
    day = datetime.date.fromisoformat(re.search(r"Date(\S+)", statement)[1])
    assert abs(day - datetime.date.today()).days <= 1 and found["model_sha256"] == digest
    for said in (
        digest,
        "6\N{MULTIPLICATION SIGN}5",
        "linf 4/255: every pixel by up to 4 of 255",
        f"the model classified {found['union']:.1%} of 24 test images",
        f"Without attack, it classified {22 / 24:.1%}",
        "not the strongest attacks",
        "does not cover",
    ):
        assert said in statement
    assert "--linf 4/255 " in found["settings"]["command"] and "<i>.png" not in page


def test_the_matrices_count_the_models_answers(out):
    saved, page = np.load(out / "adversarial.npz"), (out / "report.html").read_text()
    tables = re.findall(r'class="matrix">.*?</table>', page, re.DOTALL)
    for table, name in zip(tables, ("images", "linf"), strict=True):
        counts = [int(cell or 0) for cell in re.findall(r"<td style[^>]*>(\d*)<", table)]
        expected = confusion_matrix(saved["labels"], expected_logits(saved[name]).argmax(1))
        assert counts == expected.ravel().tolist() and np.trace(expected) < 24


def test_a_carriage_return_stays_in_its_cell(out):
    with (out / "images.csv").open(newline="") as stream:
        files = [row["file"] for row in csv.DictReader(stream)]
    assert sorted(files) == sorted(f"test/{label}/{n}\r<i>.png" for n, label in enumerate(LABELS))
    assert compare.main([str(out)]) == 0


def test_a_matrix_of_many_classes_shows_the_worst_and_loses_none_of_their_images():
    labels = np.arange(5000) % 1000
    answers = np.where(labels % 100 == 7, np.arange(5000) // 5, labels)
    matrix = confusion(labels, answers)
    assert not matrix.is_whole and len(matrix.columns) < 20
    assert {label % 100 for label in matrix.rows} == {7}
    whole = confusion_matrix(labels, answers)
    for label, counts in matrix.rows.items():
        assert counts[:-1] == whole[label, matrix.columns].tolist() and sum(counts) == 5


def test_every_attack_has_a_line_and_one_without_images_has_no_row():
    for suite in SUITES.values():
        for norm in NORMS:
            for stage in suite.stages(norm, 0.1, Traits(True, True, False)):
                assert len(line_on([[each.settings() for each in stage.attacks]])) > 15
    settings = [{"attack": "PGD", "steps": 5, "gradient": "surrogate"}]
    ran = {"l1": {"a": 2, "c": 1, "d": 0}, "l2": {"a": 2, "b": 1, "c": 0, "d": 0}}
    rows = attack_rows(
        [
            AttackResult(norm, name, "white-box", 0.5, 4, 0, settings, count, 9)
            for norm, own in ran.items()
            for name, count in own.items()
        ]
    )
    assert [(row.name, *row.by_norm) for row in rows] == [
        ("a", "l1", "l2"),
        ("b", "l2"),
        ("c", "l1"),
    ]
    assert rows[0].line.endswith("guided by another model, in 5 steps.")


def test_radii_are_written_as_people_write_them():
    for norm, text, radius in [
        ("linf", "8/255", np.float32(8 / 255)),
        ("linf", "0.5/255", 0.5 / 255),
        ("linf", "0.2", 0.2),
        ("linf", "0.031", 0.031),
        ("l2", "36/255", 36 / 255),
        ("l2", "0.5", 0.5),
        ("l1", "24.09", 6144 / 255),
    ]:
        assert written_radius(norm, float(radius)) == text
