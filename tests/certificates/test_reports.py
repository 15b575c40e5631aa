import csv
import json

import numpy as np
import pytest
from PIL import Image

import gbn_keras as gbn
from gbn_keras.evaluation.proofs import BrokenCertificate
from tests.certificates.tools import closed_form, images, linear_net, shrink_constant
from tests.commands.tools import write_project
from tests.helpers import batch, compiled, dense_net, flat_weights
from training import evaluate, predict, run
from training.runs.precision import in_precision


def linear_case(norm):
    """At this radius half of the images are robust. The first is wrong when clean."""
    (model, gradient), x = linear_net(norm), images(12)
    distances = closed_form(norm, gradient, x)
    labels = (distances > 0).astype(int)
    labels[0] = 1 - labels[0]
    radius = float(np.median(np.abs(distances)))
    return model, x, labels, gbn.ThreatModel(**{norm: radius}), np.abs(distances[1:]) > radius


def test_a_tight_proof_meets_the_attacks_and_spares_them():
    model, x, labels, threat, is_robust = linear_case("linf")
    report, share = gbn.evaluate(model, x, labels, threat, "pgd"), is_robust.sum() / 12
    assert report.certified == report.to_dict()["certified"] == {"linf": share, "union": share}
    assert (report.union, report.unattacked, report.warnings) == (share, 0, [])
    assert report.attacks[0].attacked == (~is_robust).sum()
    assert f"{share:.1%} to {share:.1%}" in str(report)


def test_a_trainer_and_its_file_have_the_proof_of_their_classifier(tmp_path):
    classifier, x, labels, threat, is_robust = linear_case("l2")
    model, path = gbn.AdversarialModel(classifier, threat), tmp_path / "trainer.keras"
    model.save(path)
    for each in (model, path, gbn.wrap(model)):
        np.testing.assert_allclose(gbn.certify(each, x)["l2"], gbn.certify(classifier, x)["l2"])
        assert gbn.evaluate(each, x, labels, threat, "none").certified["l2"] == is_robust.sum() / 12

    class Louder(gbn.AdversarialModel):
        def call(self, images, training=False):
            return 9 * super().call(images, training)

    with pytest.raises(gbn.InputError, match="part of another model"):
        gbn.certify(Louder(classifier, threat), x)


def test_a_model_without_a_proof_has_no_certified_figure():
    report = gbn.evaluate(dense_net(), *batch(), gbn.ThreatModel(l2=0.1), "none")
    assert report.certified is None and report.to_dict()["certified"] is None


@pytest.mark.slow
def test_the_standard_suite_refutes_a_constant_that_is_too_small(monkeypatch, tmp_path):
    norm = "l1"
    model, x, labels, threat, _ = linear_case(norm)
    report = gbn.evaluate(model, x, labels, threat, curves=True, record=tmp_path)
    assert report.attacks[0].attacked == 11
    assert (report.smallest_radius[norm] >= report.certified_radius[norm]).all()
    shrink_constant(monkeypatch, norm, 0.9)
    with pytest.raises(BrokenCertificate, match="inside the certified radius"):
        gbn.evaluate(model, x, labels, threat, curves=True, record=tmp_path)


def test_an_example_in_the_record_refutes_a_false_certificate(monkeypatch, tmp_path):
    model, x, labels, threat, _ = linear_case("l2")
    gbn.evaluate(model, x, labels, threat, "pgd", record=tmp_path)
    shrink_constant(monkeypatch, "l2", 0.5)
    with pytest.raises(BrokenCertificate, match="inside the certified radius"):
        gbn.evaluate(model, x, labels, threat, "none", record=tmp_path)


def test_a_step_in_bfloat16_has_nearly_the_loss_of_one_in_float32():
    classifier, data = gbn.models.lipschitz_net((8, 8, 3), 3), batch(6, (8, 8, 3))
    exact, rounded = (
        compiled(each, "certified", gbn.ThreatModel(2, 0.5, 0.04), rate=0.0).test_on_batch(*data)[0]
        for each in (classifier, in_precision(classifier, "mixed_bfloat16"))
    )
    assert rounded == pytest.approx(exact, rel=0.02)


def test_the_method_needs_its_network():
    with pytest.raises(gbn.InputError, match=r"only gbn\.models\.lipschitz_net"):
        gbn.AdversarialModel(dense_net(), gbn.ThreatModel(l2=0.1), "certified")


def test_gates_are_refused_without_advice_that_would_void_the_proof():
    classifier = gbn.models.lipschitz_net((8, 8, 3), 3)
    with pytest.raises(gbn.InputError, match="with the method certified"):
        gbn.convert(classifier)
    with pytest.raises(gbn.InputError, match="with the method certified"):
        gbn.AdversarialModel(classifier, gbn.ThreatModel(l2=0.1), "gbn")


@pytest.mark.slow
def test_fit_learns_certificates_that_the_standard_suite_cannot_break():
    labels = np.arange(96) % 3
    x = images(96, (8, 8, 3)) + 0.25 * np.eye(3, dtype="float32")[labels, None, None]
    threat = gbn.ThreatModel(2, 0.5, 0.04)
    classifier = gbn.models.lipschitz_net((8, 8, 3), 3, threat)
    model = gbn.AdversarialModel(classifier, threat)
    assert isinstance(model.method, gbn.methods.Certified)
    model.compile("adam")
    history = model.fit(x, labels, 8, epochs=15, validation_split=0.25, verbose=0).history
    for kernel in (each.numpy() for each in classifier.weights[:-2] if each.name == "kernel"):
        np.testing.assert_allclose(np.linalg.svd(kernel)[1], 1, atol=1e-5)
    report = gbn.evaluate(classifier, x[-6:], labels[-6:], gbn.ThreatModel(linf=0.04), curves=True)
    assert report.certified["union"] == history["val_certified_accuracy"][-1] == 1
    for norm, found in report.smallest_radius.items():
        assert np.isfinite(found).all() and (found > report.certified_radius[norm]).all()


@pytest.mark.slow
def test_the_commands_train_resume_report_gate_and_predict(tmp_path, capsys):
    write_project(tmp_path)
    out, data = tmp_path / "run", ["--data", str(tmp_path / "data.npz"), "--suite", "none"]
    flags = [*data, "--method", "certified", "--linf", "0.02", "--epochs", "12"]
    flags += ["--batch-size", "8"]
    assert run.main([*flags, "--out", str(out)]) == 0
    report = json.loads((out / "report.json").read_text())
    assert report["certified"] == report["test_certified"] and report["certified"]["union"] > 0.8
    assert "What is proven" in (out / "report.html").read_text() and (out / "curves.png").exists()
    rows = list(csv.DictReader((out / "images.csv").read_text().splitlines()))
    shown = np.mean([float(row["linf_certified"]) > 0.02 for row in rows])
    assert shown == report["certified"]["linf"]

    whole = flat_weights(gbn.wrap(out))
    for name in ("model.keras", "report.json", max(out.glob("checkpoints/*"))):
        (out / name).unlink()
    assert run.main(["--out", str(out), "--resume"]) == 0
    assert "Resuming after 11 epoch" in capsys.readouterr().out
    np.testing.assert_array_equal(flat_weights(gbn.wrap(out)), whole)

    gate = [*data, "--require", "certified=0.8", "--out"]
    onnx, plain = str(out / "model.onnx"), str(tmp_path / "start.keras")
    assert evaluate.main([onnx, *gate, str(tmp_path / "a"), "--linf", "0.02"]) == 0
    assert evaluate.main([onnx, *gate, str(tmp_path / "b"), "--linf", "0.4"]) == 3
    assert evaluate.main([plain, *gate, str(tmp_path / "c"), "--linf", "0.02"]) == 2
    assert "has no proof" in capsys.readouterr().err

    image = np.load(tmp_path / "data.npz")["x_test"][:1]
    Image.fromarray(image[0, ..., 0]).save(tmp_path / "image.png")
    assert predict.main([onnx, str(tmp_path / "image.png")]) == 0
    printed = np.array(capsys.readouterr().out.split("\t")[3:], float)
    radii = np.concatenate(list(gbn.certify(onnx, image).values()))
    assert (printed <= radii).all() and (printed > 0.99 * radii).all()
