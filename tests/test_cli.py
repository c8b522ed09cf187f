import errno
import itertools
import json
import os
from pathlib import Path

import pandas as pd
import pytest
from reference import line, line_fit, line_frame

import jaxbql as bql
from jaxbql.cli import main

MODEL = """
import jaxbql as bql

@bql.model(theta=dict(mean=bql.Real(0.0), slope=bql.Real(0.0), s=bql.Positive(1.0)), eta=bql.Diagonal(sd=dict(b=1.0)))
def line(theta, eta, subject):
    return bql.Normal(theta.mean + theta.slope * subject.time + eta.b, sd=theta.s)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    line_frame().assign(ID=lambda f: "=1+" + f.ID.astype(str)).rename(columns={"DV": "LEVEL"}).to_csv(
        "study.csv", index=False
    )
    return tmp_path


def test_fit_writes_results_and_does_not_overwrite_them(folder, capsys):
    command = ["fit", "model.py", "study.csv", "--read", "dv=LEVEL", "--out", "out"]
    assert main(command) == 0 and "Converged." in capsys.readouterr().out
    estimates = pd.read_csv("out/estimates.csv", index_col=0).estimate
    assert estimates.to_dict() == pytest.approx(line_fit(line_frame())[0], abs=1e-3)
    assert (
        pd.read_csv("out/npde.csv").ID[0]
        == pd.read_csv("out/individuals.csv").ID[0]
        == pd.read_csv("out/etas.csv").ID[0]
        == "'=1+1"
    )
    assert main([*command, "--method", "m2"]) == 2 and "--overwrite" in capsys.readouterr().err
    assert json.loads((folder / "out/fit.json").read_text())["method"] == "m3"
    assert main([*command, "--method", "m2", "--overwrite"]) == 0
    assert (
        json.loads((folder / "out/fit.json").read_text())["method"] == "m2"
        and not (folder / "out/omission.csv").exists()
    )


COMMAND = ["fit", "model.py", "study.csv", "--read", "dv=LEVEL", "--out", "out", "--overwrite"]


def old_results(folder):
    (folder / "out").mkdir()
    for name in ("fit.json", "estimates.csv", "vpc.csv", "report.html"):
        (folder / "out" / name).write_text("old")
    return {path.name: "old" for path in (folder / "out").iterdir()}


def test_ctrl_c_during_the_diagnostics_leaves_the_new_fit_and_nothing_old(folder, monkeypatch):
    def interrupted(fit):
        raise KeyboardInterrupt

    old_results(folder)
    monkeypatch.setattr(bql.Fit, "diagnostics", interrupted)
    assert main(COMMAND) == 130
    assert sorted(path.name for path in (folder / "out").iterdir()) == ["estimates.csv", "etas.csv", "fit.json"]
    assert bql.load_fit("out/fit.json", line, bql.read_data("study.csv", dv="LEVEL")).converged


@pytest.mark.parametrize(("call", "failing"), [("open", 2), ("replace", 2), ("replace", 6)])
def test_a_disk_error_leaves_the_old_results_whole(folder, monkeypatch, capsys, call, failing):
    before, real, calls = old_results(folder), getattr(os, call), itertools.count(1)

    def full(path, *args, **options):
        if "out" in Path(path).parts and next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, *args, **options)

    monkeypatch.setattr(os, call, full)
    assert main(COMMAND) == 2 and "No space left" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in (folder / "out").iterdir()} == before


def test_a_fit_that_fails_still_writes_its_report_and_exits_with_1(folder):
    (folder / "model.py").write_text(MODEL.replace("+ eta.b", "+ (2 + eta.b) ** 0.5"))
    assert main(["fit", "model.py", "study.csv", "--read", "dv=LEVEL", "--out", "out"]) == 1
    assert "NOT converged. An integral failed" in (folder / "out/report.html").read_text("utf-8")


def test_demo(folder, capsys):
    (folder / "jaxbql-demo").mkdir()
    assert main(["demo"]) == 0 and "m4-omit" in capsys.readouterr().out
    assert "<h2>Estimates (SE) by BQL method" in (folder / "jaxbql-demo-2/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        (MODEL, ["missing.csv"], "missing.csv"),
        (MODEL, ["study.csv"], "dv="),
        (MODEL, ["study.csv", "--read", "dv=LEVEL", "--method", "m4"], "m4-beal"),
        (MODEL.replace("theta.s)", "theta.sd)"), ["study.csv", "--read", "dv=LEVEL"], "theta.sd"),
        (MODEL.replace("eta.b", "jnp.exp(eta.b)"), ["study.csv"], "model.py line 6: name 'jnp'"),
        (MODEL + "def (", ["study.csv"], "SyntaxError"),
        (MODEL + "other = line.fix('s')", ["study.csv"], "2 models"),
    ],
)
def test_bad_input_gives_one_message(folder, capsys, source, arguments, words):
    (folder / "model.py").write_text(source)
    assert main(["fit", "model.py", *arguments]) == 2
    message = capsys.readouterr().err
    assert words in message and message.count("\n") == 1


def test_a_fit_that_runs_out_of_time_is_saved_and_goes_on(folder, capsys):
    assert main([*COMMAND, "--time-limit", "1e-9"]) == 1 and "--start out/fit.json" in capsys.readouterr().out
    assert not (folder / "out/report.html").exists()
    assert main([*COMMAND[:5], "--start", "out/fit.json", "--tolerance", "0.01"]) == 0
    assert "a tolerance of 0.01" in capsys.readouterr().out
