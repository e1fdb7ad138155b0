"""An analysis is one file, in a user's code or in the package."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

import site_interp as si
from site_interp.cli import main
from site_interp.studies.analysis import built_in_analyses
from tests import tiny

SOURCE = """
import torch
import site_interp as si

def trials(run, tasks):
    edit = si.ScaleMLPs(gate=torch.zeros(2))
    return [si.studies.Trial(task, edit, labels={"edit": "<i>no MLPs</i>"}) for task in tasks]

def ask(run, tasks, seeds=0):
    return run.score(trials(run, tasks))[["task", "edit", "n", "accuracy"]].assign(seeds=seeds)

MINE = si.studies.Analysis("no_mlps", ask, trials=trials, title="No MLPs", text="All <b> zeroed.")
"""


@pytest.fixture
def flags(model_folder, tmp_path):
    recipe = [f"--{name.replace('_', '-')}={value}" for name, value in tiny.QUICK.items()]
    places = [f"--model={model_folder}", f"--run={tmp_path}/run", f"--out={tmp_path}/out"]
    return ["--tasks=demo-past", "--limit=3", "--formats=html", *recipe, *places]


@pytest.mark.slow
def test_a_users_file_joins_the_study(flags, tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(SOURCE)
    args = ["study", *flags, "--shared-steps=2", "--seeds=3", "--folders", f"--analysis={file}"]
    assert main(args) == 0
    found = pd.read_csv(tmp_path / "out/no_mlps/no_mlps.csv")
    assert found[["task", "n", "seeds"]].to_numpy().tolist() == [["demo-past", 3, 3]]
    page = (tmp_path / "out/report.html").read_text()
    assert "<p>All &lt;b&gt; zeroed.</p>" in page and "&lt;i&gt;no MLPs" in page
    for source, cause in (
        (SOURCE.replace('"no_mlps"', '"cross_task"'), "Two analyses are named"),
        (SOURCE.replace('"no_mlps"', '"../up"'), "letters, digits"),
        (SOURCE.replace(".assign(seeds=seeds)", ".to_dict()"), "one or more DataFrames"),
        ("", "defines no Analysis"),
        ("def (", "not valid Python"),
    ):
        file.write_text(source)
        assert main(args) == 1 and cause in capsys.readouterr().err


def test_a_module_of_the_package_is_found_by_itself(tmp_path, monkeypatch):
    before = [analysis.name for analysis in built_in_analyses()]
    (tmp_path / "added.py").write_text(SOURCE)
    monkeypatch.setattr(si.studies, "__path__", [*si.studies.__path__, str(tmp_path)])
    try:
        assert [analysis.name for analysis in built_in_analyses()] == [*before, "no_mlps"]
    finally:
        del sys.modules["site_interp.studies.added"], si.studies.added


def test_the_mlp_gates_script(flags, tmp_path, model_folder, monkeypatch):
    script = Path(__file__).parents[2] / "analyses/mlp_gates.py"
    monkeypatch.setattr(sys, "argv", [str(script), *flags])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    model, task = si.load_model(model_folder), si.load_task("demo-past")
    gates = si.fit(model, task, method=runpy.run_path(str(script))["GATES"], n_valid=4).gate
    written = pd.read_csv(tmp_path / "out/mlp_gates_by_layer.csv", index_col="Task")
    assert written.loc["demo-past"].tolist() == pytest.approx(gates.tolist(), abs=1e-3)
    assert "MLP gates" in set(pd.read_csv(tmp_path / "out/mlp_gates.csv")["method"])
    assert len(script.read_text().splitlines()) < 60
