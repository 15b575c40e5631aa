import csv
import io

import pytest

from gbn_cli.commands import Failure
from gbn_core.errors import InputError
from tests.commands.tools import refused, report, snapshot, write_project
from training import compare, run
from training.recipes import from_toml, overridden, packaged_names, read_recipe, sweep_runs
from training.runs import pipeline


def test_a_sweep_resumes_as_one_job_and_compares_as_a_table(tmp_path, monkeypatch, capsys):
    sweep = 'epochs = 1\nmethod = "vanilla"\n[sweep]\nlearning_rate = [0.02, 1e-9]\nseed = [0, 1]\n'
    recipe, out = write_project(tmp_path, sweep), tmp_path / "sweep"
    monkeypatch.setattr(pipeline, "EXPORTS", {})
    run_pipeline, calls = pipeline.run_pipeline, []

    def stopping_in_the_third(recipe, folder, *arguments):
        calls.append(folder.name)
        if len(calls) == 3:
            raise Failure(f"Go on with: --out {folder} --resume")
        run_pipeline(recipe, folder, *arguments)

    monkeypatch.setattr(pipeline, "run_pipeline", stopping_in_the_third)
    command = (recipe, "--suite", "none", "--out", out)
    assert f"--out {out} --resume" in refused(run.main, capsys, *command, status=1)
    assert "not finished" in refused(compare.main, capsys, out)
    assert "holds another run" in refused(run.main, capsys, *command)
    first = snapshot(out / calls[0])

    assert run.main(["--out", str(out), "--resume"]) == 0
    names = ["1-learning_rate=0.02-seed=0", "2-learning_rate=0.02-seed=1"]
    names += ["3-learning_rate=1e-09-seed=0", "4-learning_rate=1e-09-seed=1"]
    assert calls == [*names[:3], *names[2:]] and snapshot(out / names[0]) == first
    assert read_recipe(out / names[3] / "config.toml").seed == 1

    capsys.readouterr()
    assert compare.main([str(out), "--format", "csv"]) == 0
    rows = {row["method"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert [row["runs"] for row in rows.values()] == ["2", "2"]
    mean = sum(report(out / name)["clean"] for name in names[:2]) / 2
    assert float(rows["vanilla learning_rate=0.02"]["clean"]) == pytest.approx(mean)
    assert "changed settings" in refused(run.main, capsys, "--out", out, "--resume", "--l2", 5)

    write_project(tmp_path, sweep.replace("1e-9", "1e-9, 0.01"))
    assert run.main([*map(str, command), "--resume"]) == 0
    assert calls[5:] == ["5-learning_rate=0.01-seed=0", "6-learning_rate=0.01-seed=1"]


def test_a_flag_takes_its_key_out_of_the_sweep():
    recipe = from_toml("choose = false\n[sweep]\nseed = [0, 1]\nlinf = [0.1, 0.2]", "test")
    assert [run.radii for run in sweep_runs(overridden(recipe, {"seed": 4})).values()] == [
        {"l1": 10, "l2": 2, "linf": radius} for radius in (0.1, 0.2)
    ]
    assert overridden(recipe, {"seed": 4, "l2": 1}).sweep is None


def test_swept_radii_and_methods_act_as_their_flags_do():
    text = (
        "linf = 0.1\nstep_sizes = { linf = 0.01 }\nmethod = 'trades'\nmethod_options = { beta = 6 }"
    )
    recipe = from_toml(f"{text}\n[sweep]\nlinf = [0.4]\nmethod = ['trades', 'pgd']", "test")
    flagged = [overridden(recipe, {"linf": 0.4, "method": name}) for name in ("trades", "pgd")]
    assert list(sweep_runs(recipe).values()) == flagged
    assert flagged[1].step_sizes == pytest.approx({"linf": 0.04}) and not flagged[1].method_options


def test_folder_names_are_safe_and_distinct():
    names = list(sweep_runs(from_toml('[sweep]\ndata = ["../a/x", "b/x", "a:*?"]', "test")))
    assert names == ["1-data=x", "2-data=x", "3-data=a"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("gate = ['fc']", "`gate` is unknown. Did you mean `gates`"),
        ("gates = 'fc'", "list of values"),
        ("gates = []", "list of values"),
        ("epochs = [1, 0]", "In the sweep, epochs should be greater"),
        ("sweep = [1]", "cannot list sweeps"),
        (f"seed = {list(range(40))}\nepochs = {list(range(1, 41))}", "1,600 runs"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(table, message):
    with pytest.raises(InputError, match=message):
        from_toml(f"[sweep]\n{table}", "test")


def test_the_packaged_sweeps_have_several_runs():
    sweeps = [read_recipe(name) for name in packaged_names() if name.startswith("sweep")]
    assert len(sweeps) >= 3 and all(len(sweep_runs(recipe)) >= 3 for recipe in sweeps)
