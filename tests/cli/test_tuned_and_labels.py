"""--recipe tuned, from a file of labelled rows to a file of answers."""

import csv
import json
import re
from pathlib import Path

import pandas as pd
import pytest

import site_interp as si
from site_interp.cli import fit, main
from tests import released, tiny

QUICK = [f"--{name.replace('_', '-')}={value}" for name, value in tiny.QUICK.items()]
LABELS = ("=late", "lost box")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch, model_folder, task):
    monkeypatch.chdir(tmp_path)
    rows = [f"{x},{LABELS[i % 2]}\n" for i, (x, _) in enumerate(task.train[:60])]
    Path("mine.csv").write_text("input,output\n" + "".join(rows))
    return f"--model={model_folder}"


def test_fit_evaluate_and_generate_hold_to_the_labels(model, model_folder, capsys):
    assert main(["fit", "mine.csv", model, *QUICK, "--recipe", "tuned", "--lr=0.2"]) == 0
    printed = capsys.readouterr().out
    injection = si.Injection.load("mine.safetensors")
    wanted = {"lr": 0.2, "steps": 4, "batch_size": 16, "tail": True}  # 0.2 is the paper's rate
    assert {name: injection.recipe[name] for name in wanted} == wanted
    bridge, task = si.load_model(model_folder), si.load_task("mine.csv")
    assert "On 4 validation examples, all held to its 2 labels" in printed
    for name, edit, shots in (("0-shot", None, 0), ("2-shot", None, 2), ("fitted", injection, 0)):
        asked = {"split": "valid", "limit": 4, "n_shots": shots, "demo_sets": 5, "labels": True}
        found = si.evaluate(bridge, task, edit, **asked)
        assert re.search(rf"{name} +{found.accuracy:.1%} +{found.exact_accuracy:.1%}", printed)

    given = "--injection=mine.safetensors"
    for more, held in (([given], True), ([given, "--labels=off"], False), ([], False)):
        assert main(["evaluate", "mine.csv", model, *more]) == 0
        assert ("held to 2 labels" in capsys.readouterr().out) == held
    assert main(["generate", "cat", "dog", given, model, "--out=a.csv"]) == 0
    assert main(["generate", "cat", "dog", given, model, "--out=a.jsonl"]) == 0
    expected = si.generate(bridge, ["cat", "dog"], injection, probabilities=True)
    records = list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    pd.testing.assert_frame_equal(pd.DataFrame(records), expected)
    rows = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["p(=late)"]) for row in rows] == expected["p(=late)"].tolist()
    assert main(["inspect", "mine.safetensors"]) == 0
    assert re.search("every later one(?s:.*)'lost box'", capsys.readouterr().out)


@pytest.mark.parametrize(("fitted", "warns"), [("wrong", True), ("right", False)])
def test_a_fit_that_prompting_beats_gets_a_warning(task, monkeypatch, capsys, fitted, warns):
    def evaluate(model, task, edit=None, n_shots=0, **_):
        answer = fitted if edit else "right" if n_shots else "none"
        exact = answer == "right"
        rows = pd.DataFrame([{"input": "x", "target": "right", "answer": answer, "exact": exact}])
        return si.Evaluation(task.name, exact, exact, 1, n_shots, None, rows)

    monkeypatch.setattr(si, "evaluate", evaluate)
    edit = tiny.random_injection(tiny.pair("llama").model)
    fit.print_validation(None, task, edit, si.Recipe(), False)
    out, err = capsys.readouterr()
    assert (
        ("10-shot prompting does better" in err)
        == ("'x' gave 'wrong', not 'right'" in out)
        == warns
    )


def test_generate_takes_a_task_or_a_few_rows_as_demonstrations(model, model_folder, capsys):
    bridge, task = si.load_model(model_folder), si.load_task("mine.csv")
    Path("few.csv").write_text("input,output\nhot,cold\ntall,short\n")
    for flags, options in (
        (["--demonstrations=few.csv"], {"demonstrations": [("hot", "cold"), ("tall", "short")]}),
        (["--demonstrations=mine.csv", "--n-shots=3"], {"demonstrations": task, "n_shots": 3}),
        (["--demonstrations=mine.csv", "--labels=on"], {"demonstrations": task, "labels": True}),
    ):
        assert main(["generate", "cat", model, *flags]) == 0
        assert capsys.readouterr().out == si.generate(bridge, ["cat"], **options)[0] + "\n"
    assert main(["generate", "cat", model, "--demonstrations=few.csv", "--out=few.csv"]) == 1
    assert main(["generate", "cat", model, "--labels=on"]) == 1


def test_evaluate_takes_a_scorer(model, capsys):
    Path("mine.py").write_text("def size(answer, target):\n    return len(target)\n")
    assert main(["evaluate", "mine.csv", model, "--scorer=mine.py:size"]) == 0
    mean = pd.Series([len(y) for _, y in si.load_task("mine.csv").test]).mean()
    assert re.search(rf"token F1 .*\nmine.py:size: {mean:.4g}\n", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["study", "--short-lists", "--sparse-steps=2", "--sparsities=0.1", "--seeds=2"],
        ["sweep", "--seeds", "0", "1"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.extra
def test_studies_and_sweeps_take_the_recipe(model, command):
    options = [*QUICK, "--batch-size=2", "--limit=2", "--formats", "html"]
    if command[0] == "study":
        options.append("--shared-steps=2")
    assert (
        main([*command, model, "--tasks", "mine.csv", "demo-past", "--recipe=tuned", *options]) == 0
    )
    assert si.studies.open_run("runs", tasks=["mine.csv"])[0].recipe.tail
    for path in Path("results").glob("*.md"):
        if re.search(
            "cross_task|necessity|short_lists|faithfulness_area|sweep.md|main_results.md", path.name
        ):
            rows = path.read_text().split("--:")[-1]
            assert re.search(r"\d\S* / \S*\d", rows) or "all tie" in rows, path.name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tuned_recipe", "labelling", "alpha_by_recipe", "alternatives"])
@pytest.mark.extra
def test_the_recipes_scripts_write_their_tables(model, name, monkeypatch):
    tiny.cut_recipes(monkeypatch)
    options = [model, "--tasks", "mine.csv", "--limit=3", "--formats", "html"]
    if name == "alternatives":
        options += ["--fv-prompts=2", "--fv-effect-prompts=1", "--mtv-steps=1", "--lora-lrs=0.01"]
        options += ["--tasks", "mine.csv", "demo-past", "--timed=1"]
    assert released.script(name, options) == 0
    table = Path(f"results/{name}.md").read_text()
    assert {"alternatives": "LoRA", "alpha_by_recipe": "Complement"}.get(name, "SITE") in table
    if name == "alternatives":
        assert released.script(name, options) == 0  # and times nothing again
        assert Path(f"results/{name}.md").read_text() == table
