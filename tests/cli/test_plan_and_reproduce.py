"""A study says what it will do, and `reproduce` sets our figures beside the paper's."""

import itertools
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

import site_interp as si
from site_interp import progress
from site_interp.cli import main
from site_interp.runs import model_source
from site_interp.studies import paper
from tests import released, tiny

LIGHT = ["--limit", "2", "--n-prompts", "1", "--steps", "2", "--n-valid", "2", "--formats", "html"]
TWO = ["--tasks", "demo-plural", "demo-past"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(text):
    lines = re.findall(r"(?m)^ +([\d,]+)  (.+?) +\d[^a-z]* (?:s|min)$", text)
    return {what: int(count.replace(",", "")) for count, what in lines}


def stored(kind):
    return len(list(Path("runs", kind).glob("*")))


def test_a_dry_run_loads_no_weights_and_writes_nothing(model_folder, capsys, monkeypatch):
    monkeypatch.setattr(model_source, "load_model", None)
    flags = [f"--model={model_folder}", *TWO, "--steps=60", "--dry-run"]
    assert main(["study", *flags]) == 0
    plan = planned(capsys.readouterr().out)
    assert plan["SITE fits of 60 steps"] == 2
    assert plan["task-agnostic fit of 1,000 steps (--shared-steps)"] == 1
    assert (
        main(
            [
                "study",
                *flags,
                "--ablations",
                "--head-roles",
                "--short-lists",
                "--role-steps=2",
                "--method",
                "fv",
                "i2cl",
            ]
        )
        == 0
    )
    plan = planned(capsys.readouterr().out)
    assert plan["SITE fits of 60 steps"] > 30 and plan["FV fits"] == plan["I2CL fits"] == 2
    assert (
        main(["sweep", *flags, "--models", "./absent", str(model_folder), "--seeds", "0", "1"]) == 0
    )
    out = capsys.readouterr().out
    assert planned(out)["SITE fits of 60 steps"] == 4 and "Not counted: ./absent" in out
    assert not list(Path().iterdir())


def test_the_plan_is_the_work_that_is_then_done_and_no_more(model_folder, capsys):
    flags = [f"--model={model_folder}", *TWO, *LIGHT]
    assert main(["sweep", *flags]) == 0
    plan = planned(capsys.readouterr().err)
    assert sum(plan.values()) == sum(map(stored, ("embeddings", "fits", "evaluations"))) == 10
    assert main(["study", *flags, "--shared-steps=2"]) == 0
    said = capsys.readouterr().err
    assert set(planned(said)) == {
        "task-agnostic fit of 2 steps (--shared-steps)",
        "0-shot evaluations",
    }
    assert main(["study", *flags, "--shared-steps=2", "--dry-run"]) == 0
    assert capsys.readouterr().out == "The run folder holds every result.\n"


def test_a_log_gets_a_few_plain_lines(model, task, capsys, monkeypatch):
    clock = itertools.count(step=20)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(progress, "_is_watched", lambda: False)
    with progress.progress_bar("Outer", 40) as bar:
        for _ in range(40):
            si.capture_heads(model, ["a", "b"])
            bar.update()
    assert capsys.readouterr().err == "".join(f"Outer: {n} of 40\n" for n in range(4, 41, 4))
    with progress.overall(4000):
        for _ in range(40):
            with progress.part_of_overall(lambda: 100):
                si.capture_heads(model, ["a", "b"])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 9 and all(re.match(r"\d+% done, about .* left", line) for line in lines)


@pytest.mark.parametrize(
    ("watched", "overall", "drawn"), [(False, 0, False), (True, 60, False), (True, 0, True)]
)
def test_the_weights_bar_is_only_for_a_terminal_with_no_other(
    model_folder, watched, overall, drawn, capsys, monkeypatch
):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    monkeypatch.setattr(progress, "_is_watched", lambda: watched)
    with progress.overall(overall):
        si.load_model(model_folder)
    assert ("Loading weights" in capsys.readouterr().err) == drawn


def test_a_terminal_gets_one_bar(model_folder, monkeypatch):
    bars = []
    made = progress.drawn_bar
    monkeypatch.setattr(progress, "_is_watched", lambda: True)
    monkeypatch.setattr(progress, "drawn_bar", lambda **o: bars.append(made(**o)) or bars[-1])
    assert main(["sweep", f"--model={model_folder}", *TWO, *LIGHT]) == 0
    assert [bar.n for bar in bars] == [pytest.approx(0.99)]


def test_the_papers_means_are_those_that_it_prints():
    means = paper.paper_means()
    printed = {"0-shot": 9.9, "10-shot": 76.7, "SITE": 90.0, "hard": 88.9}
    assert {method: round(means[method, "all"], 1) for method in printed} == printed
    assert paper.nearest_model("Qwen/Qwen3-8B/") == "Qwen3-8B"
    assert paper.nearest_model("openai-community/gpt2") == "Llama-3.1-8B"


@pytest.mark.slow
def test_reproduce_prints_our_figures_beside_the_papers_and_resumes(
    paper_data, model_folder, capsys, monkeypatch
):
    tasks = ["--tasks", "english-french", "english-german", "adjective_v_verb_5"]
    args = ["reproduce", f"--model={model_folder}", *tasks, *LIGHT, "--mtv-steps=1"]
    args += ["--fv-prompts=1", "--fv-effect-prompts=1", "--template", "{x}>{y}\\n"]
    assert main(args) == 0
    out = capsys.readouterr().out
    assert re.search(r"abstractive +2 of 29 +MTV +\d.*\] +74.4", out)
    assert re.search(r"english-french +english-german +\d.*\] +80.3", out)
    assert len(pd.read_csv("reproduction/cross_task.csv")) == 3
    assert "Beside the paper" in Path("reproduction/report.html").read_text()
    monkeypatch.setattr(model_source, "load_model", None)
    assert main(args) == 0 and capsys.readouterr().out == out


@pytest.mark.slow
@pytest.mark.extra
def test_the_figure_by_size_has_each_model_and_the_paper(
    model_folder, tmp_path, capsys, monkeypatch
):
    tiny.cut_recipes(monkeypatch, n_shots=10, batch_size=1)
    other = str(tiny.save_model(tmp_path / "other", "gpt2"))
    args = ["--models", str(model_folder), other, "--control", other, *TWO, "--limit=2"]
    args += ["--formats=html", "--control-steps=1", "--most-steps=2", "--template", "{x}>{y}\\n"]
    assert released.script("model_sizes", [*args, "--dry-run"]) == 0
    plans = map(planned, capsys.readouterr().out.split("Plan for"))
    jobs = sum(sum(plan.values()) for plan in plans)
    assert not Path("runs").exists()
    assert released.script("model_sizes", args) == 0
    assert jobs == sum(map(stored, ("embeddings", "fits", "evaluations")))
    rows = pd.read_csv("results/accuracy_by_size.csv")
    ours = rows[rows["source"] == "measured"]
    assert ours.groupby("model")["method"].nunique().tolist() == [8, 8]
    assert set(rows[rows["source"] == "paper"]["tasks"]) == {57}
    controls = pd.read_csv("results/size_controls.csv")
    assert set(controls["method"]) == {"0-shot", "own", "zero", "other task"}

    one = ["--models", other, "--add-to=results/accuracy_by_size.csv", *args[3:]]
    assert released.script("model_sizes", one) == 0
    pd.testing.assert_frame_equal(pd.read_csv("results/accuracy_by_size.csv"), rows)
    assert released.script("model_sizes", [*one, "--recipes=paper"]) == 0
    again = pd.read_csv("results/accuracy_by_size.csv")
    assert sorted(again.to_csv(index=False).splitlines()) == sorted(
        rows.to_csv(index=False).splitlines()
    )
    assert released.script("model_sizes", [*one, "--dtype=bfloat16"]) == 0
    mixed = pd.read_csv("results/accuracy_by_size.csv").query("source == 'measured'")
    assert set(zip(mixed["model"] == other, mixed["dtype"], strict=True)) == {
        (False, "float32"),
        (True, "bfloat16"),
    }
    assert released.script("model_sizes", [*one, "--tasks=demo-plural"]) == 1
    assert released.script("model_sizes", [*one, "--add-to=results/size_controls.csv"]) == 1


def test_an_earlier_mean_is_not_rounded_twice():
    script = runpy.run_path(str(released.ANALYSES / "model_sizes.py"))
    stored = [0.0145, 0.7805, 0.3975]  # 1 of 69, 32 of 41, and their mean of 0.39749
    rows = pd.DataFrame({"level": ["task", "task", "all"], "n": [69, 41, 110], "accuracy": stored})
    rows = rows.assign(model="m", method="tuned", exact_accuracy=stored)
    means = script["unrounded"](rows).iloc[-1][["accuracy", "exact_accuracy"]]
    assert means.tolist() == pytest.approx([(1 / 69 + 32 / 41) / 2] * 2, abs=1e-12)
