"""Bad input gets one clear error, before any real work."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as tf

import site_interp as si
from site_interp.cli import main
from tests import tiny


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("fit demo-past --method=fv --fv-layer=99", "fv_layer is 99"),
        ("fit demo-past --method=fv --fv-heads=99", "fv_heads is 99"),
        ("fit demo-past --head-budget=999", "head_budget is 999"),
        ("fit demo-past --method=mtv --mtv-lr=nan", "mtv_lr must"),
        ("fit demo-past --token-budget=0", "token_budget must"),
        ("fit lines.json", "Answers with a line break"),
        ("fit long.json", "past the context"),
        ("heads demo-past --sparse-lr=0", "sparse_lr must"),
        ("study --tasks demo-past --method fv --fv-layer=99", "fv_layer is 99"),
        ("study --tasks demo-past --head-budget=999", "head_budget is 999"),
        ("evaluate demo-past --limit=0", "limit must"),
        ("evaluate demo-past --n-shots=-1", "n_shots must"),
        ("evaluate demo-past --demo-sets=0", "demo_sets must"),
        ("attribute demo-past --task --space", "give --template"),
        ("circuit demo-past --task --no-space", "give --template"),
        ("explain ioi --no-space", "are for a file of pairs"),
        ("attribute ioi --line-up=0", "--line-up must"),
        ("generate caf\udce9", "not UTF-8"),
    ],
    ids=ascii,
)
@pytest.mark.slow
def test_it_is_refused_before_the_weights_load(args, cause, model_folder, monkeypatch, capsys):
    Path("lines.json").write_text(json.dumps([[str(i), "a\nb"] for i in range(40)]))
    Path("long.json").write_text(json.dumps([[f"{i} " + "word " * 19_000, "a"] for i in range(40)]))
    loader = tf.AutoModelForCausalLM
    monkeypatch.setattr(loader, "from_pretrained", lambda *a, **k: pytest.fail("loaded"))
    assert main([*args.split(), f"--model={model_folder}"]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_fit_stops_at_what_check_calls_an_error(model):
    task = si.load_task([(str(i), "a\nb") for i in range(40)])
    assert not si.check(model, task).ok
    with pytest.raises(si.TaskError, match="line break"):
        si.fit(model, task, **tiny.QUICK)


@pytest.mark.parametrize("count", [510, 100_000])
def test_too_many_new_tokens_are_blamed(model, count):
    with pytest.raises(si.ContextError, match="Lower max_new_tokens"):
        si.generate(model, ["a"], max_new_tokens=count)


def test_a_huge_prompt_is_refused_from_its_start(model):
    with pytest.raises(si.ContextError, match=r"Input 1 has over \d{4} tokens"):
        si.generate(model, ["x " * 5_000_000])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "site_interp", "tasks"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space" in done.stderr


@pytest.mark.parametrize("kind", ["None", "Task"])
def test_an_argument_of_the_wrong_kind_is_named(kind, model, task):
    wrong = None if kind == "None" else task
    for call in (
        lambda: si.load_tasks(None),
        lambda: si.generate(model, wrong),
        lambda: si.generate(wrong, ["a"]),
        lambda: si.generate(model, ["caf\udce9"]),
        lambda: si.capture_heads(model, wrong),
        lambda: si.fit_many(model, wrong),
        lambda: si.load_model(wrong),
        lambda: si.Run(wrong, model),
        lambda: si.Run("run", wrong),
        lambda: si.Injection.load(wrong),
        lambda: tiny.random_injection(model).save(wrong),
    ):
        with pytest.raises(si.SiteError):
            call()
    assert si.load_tasks(task) == [task] and not list(Path().iterdir())
