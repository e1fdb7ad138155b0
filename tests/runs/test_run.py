import dataclasses
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch

import site_interp as si
from site_interp.runs import model_source
from site_interp.runs import scores as scoring
from site_interp.studies import Failed, Fit, Trial
from tests import hub, tiny

RECIPE = si.Recipe(**tiny.QUICK)
SETTINGS = {"recipe": RECIPE, "limit": 4, "shared_steps": 4, "progress": False}


def stored(folder):
    """Each result's file, and when it was written."""
    kinds = ("embeddings", "fits", "evaluations")
    return {p: p.stat().st_mtime_ns for kind in kinds for p in (folder / kind).glob("[!.]*")}


def test_a_run_gives_what_the_functions_give(tmp_path, model, tasks):
    run = si.Run(tmp_path, model, seed=2, template=2, **SETTINGS)
    options = {"seed": 2, "template": 2, **tiny.QUICK}
    for mine, direct in (
        (run.injections(tasks), si.fit_many(model, tasks, **options)),
        (run.shared(tasks), si.fit_shared(model, sorted(tasks, key=lambda t: t.name), **options)),
    ):
        for name, injection in mine.items():
            tiny.close(injection.embedding, direct[name].embedding)
            tiny.close(injection.checkpoints[4], direct[name].checkpoints[4], 1e-3)
            assert injection.recipe == direct[name].recipe


def test_scores_are_those_of_evaluate(tmp_path, model, task):
    own = tiny.random_injection(model)
    settings = [(own, 0), (None, 0), (None, 2)]
    answers = [
        si.evaluate(model, task, i, n_shots=n, limit=6).examples["answer"] for i, n in settings
    ]
    targets = [answers[i % 3][i][: 2 if i < 3 else None].strip() or "none" for i in range(6)]
    rigged = si.Task(
        "t", task.train, task.valid, zip([x for x, _ in task.test], targets, strict=False)
    )
    scores = si.Run(tmp_path, model).score([Trial(rigged, i, n_shots=n) for i, n in settings])
    for row, (injection, n) in zip(scores.itertuples(), settings, strict=True):
        expected = si.evaluate(model, rigged, injection, n_shots=n).examples
        assert row.correct.tolist() == expected["correct"].tolist()
        assert row.exact.tolist() == expected["exact"].tolist()
        assert row.correct.any()


def test_tasks_of_one_name_are_not_mixed_up(tmp_path, model, task):
    shorter = dataclasses.replace(task, test=task.test[:2])
    scores = si.Run(tmp_path, model, **SETTINGS).score([Trial(task), Trial(shorter)])
    assert scores["n"].tolist() == [4, 2]


def test_a_non_finite_trial_fails_alone(tmp_path, model, task):
    huge = si.Injection(torch.full((2, 8, 6), 3e38), torch.ones(2, 8))
    scores = si.Run(tmp_path, model, **SETTINGS).score([Trial(task), Trial(task, huge)])
    assert scores["n"].tolist() == [4, 0]
    assert "NaN" in scores["error"][1]


def test_redrawing_loads_no_model_even_where_it_is_gone(tmp_path, tasks, monkeypatch):
    folder = tiny.save_model(tmp_path / "model")
    first = si.studies.cross_task(si.Run(tmp_path / "run", folder, **SETTINGS), tasks)
    monkeypatch.setattr(model_source, "load_model", lambda *a, **k: pytest.fail("loaded"))
    for change in (lambda: None, lambda: shutil.rmtree(folder)):
        change()
        again = si.studies.cross_task(si.Run(tmp_path / "run", folder, **SETTINGS), tasks)
        pd.testing.assert_frame_equal(again, first)


@pytest.mark.parametrize(
    "change",
    [
        {"recipe": dataclasses.replace(RECIPE, n_prompts=2)},
        {"recipe": dataclasses.replace(RECIPE, n_shots=3)},
        {"recipe": dataclasses.replace(RECIPE, lr=0.1)},
        {"template": 2},
        {"template": si.Template(bos=True)},
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"limit": 3},
        {"demo_sets": 1},
        "data",
        "scoring",
        "weights",
    ],
    ids=str,
)
def test_no_stale_result_is_reused(tmp_path, task, change):
    model = tiny.save_model(tmp_path / "model")
    si.studies.main_results(si.Run(tmp_path / "used", model, **SETTINGS), [task])
    before = stored(tmp_path / "used")
    if change == "data":
        task = dataclasses.replace(task, train=task.train[::-1])
    elif change == "scoring":
        task = si.load_task(task, case_sensitive=True)
    elif change == "weights":
        tiny.save_model(model, seed=1)
    settings = SETTINGS | (change if isinstance(change, dict) else {})
    used, new = (si.Run(tmp_path / name, model, **settings) for name in ("used", "new"))
    pd.testing.assert_frame_equal(*(si.studies.main_results(run, [task]) for run in (used, new)))
    tiny.close(*(run.injections([task])[task.name].checkpoints[4] for run in (used, new)), 0)
    assert stored(tmp_path / "used").items() > before.items()


def test_a_task_that_fails_is_marked_and_the_others_go_on(tmp_path, model, task):
    long = si.load_task([("1" * 300, str(i)) for i in range(20)], name="long")
    unchecked = si.Task("no-valid", task.train, [], task.test)
    for _ in range(2):
        run = si.Run(tmp_path, model, **SETTINGS)
        scores = si.studies.task_agnostic(run, [long, unchecked, task]).set_index(
            ["task", "method"]
        )
        assert list(run.failures) == ["long", "no-valid"] and "context" in run.failures["long"]
        assert isinstance(run.fits([Fit(long)])[0], Failed)
        assert scores.loc["long", "n"].tolist() == [4, 0, 0, 0]
        assert scores.loc[task.name, "n"].tolist() == [4] * 4
        assert scores.query("level == 'all'")["tasks"].tolist() == [1] * 4


WORKER = """if True:
    import sys, torch, site_interp as si
    from site_interp.methods import fitting
    torch.set_num_threads(1)
    fitting.GROUP_SIZE = 2
    recipe = si.Recipe(n_prompts=3, n_shots=2, steps=4, checkpoint_every=2, n_valid=4)
    run = si.Run(sys.argv[1], sys.argv[2], recipe=recipe, limit=4, shared_steps=4, progress=False)
    run.model, si.studies.prepare  # which are loaded now, so that it starts when the test does
    print(flush=True)
    sys.stdin.read()
    si.studies.prepare(run, si.load_tasks("builtin"))"""


@pytest.mark.slow
def test_two_processes_share_a_folder_and_one_is_killed(tmp_path, model_folder, monkeypatch):
    def kill_at_the_first_fit():
        seen = {}
        while not any(path.parent.name == "fits" for path in seen):
            assert other.poll() is None
            seen = stored(folder) | seen
            time.sleep(0.002)
        other.kill()
        return seen

    folder, tasks = tmp_path / "run", si.load_tasks("builtin")
    command = [sys.executable, "-c", WORKER, folder, model_folder]
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other,
        monkeypatch.context() as patch,
    ):
        patch.setattr("site_interp.methods.fitting.GROUP_SIZE", 2)
        run = si.Run(folder, model_folder, **SETTINGS)
        other.stdout.readline()  # it is ready
        other.stdin.close()  # and starts
        killed = pool.submit(kill_at_the_first_fit)
        si.studies.prepare(run, tasks)
        seen = killed.result()
    finished = stored(folder)
    assert finished.items() > seen.items()  # nothing that was done was done again

    alone, resumed = (si.Run(f, model_folder, **SETTINGS) for f in (tmp_path / "alone", folder))
    expected = si.studies.alpha_distribution(alone, tasks), si.studies.cross_task(alone, tasks)
    monkeypatch.setattr(scoring, "verdicts", None)
    pd.testing.assert_frame_equal(
        si.studies.alpha_distribution(resumed, tasks), expected[0], atol=1e-3
    )
    pd.testing.assert_frame_equal(si.studies.cross_task(resumed, tasks), expected[1])
    assert stored(folder) == finished


def test_an_interrupted_run_resumes_where_it_stopped(tmp_path, model, tasks, monkeypatch):
    asked, verdicts = [], scoring.verdicts

    def interrupted_once(model, questions, *rest):
        asked.append(questions.task.name)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return verdicts(model, questions, *rest)

    monkeypatch.setattr(scoring, "verdicts", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        si.studies.cross_task(si.Run(tmp_path, model, **SETTINGS), tasks)
    before = stored(tmp_path)
    si.studies.cross_task(si.Run(tmp_path, model, **SETTINGS), tasks)
    assert asked == [tasks[i].name for i in (0, 1, 1, 2)]
    assert stored(tmp_path).items() > before.items()


def test_a_newer_or_damaged_folder_is_refused(tmp_path, model, task):
    run = si.Run(tmp_path, model, **SETTINGS)
    run.score([Trial(task)])
    next((tmp_path / "evaluations").iterdir()).write_text("{")
    with pytest.raises(si.StorageError, match=r"damaged.*Delete it"):
        run.score([Trial(task)])
    (tmp_path / "run.json").write_text(
        json.dumps({"format": "site-interp run", "format_version": 3})
    )
    with pytest.raises(si.StorageError, match="Upgrade"):
        si.Run(tmp_path, model)


def test_a_folder_of_format_1_opens_whole(tmp_path, task, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "run-1", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_source, "load_model", lambda *a, **k: pytest.fail("loaded"))
    run = si.Run("run", "tiny-model", **SETTINGS)
    assert si.studies.task_agnostic(run, [task])["n"].tolist() == [4] * 8
    tiny.close(run.embeddings([Fit(task)])[0], run.injections([task])[task.name].embedding, 0)


def test_a_folder_opens_at_the_revision_that_it_was_made_with(tmp_path, task, monkeypatch):
    def assert_nothing_is_fitted_again(**options):
        run, tasks = si.studies.open_run(folder, **options)
        assert (run.store.source.revision, run.store.source.dtype) == ("step1", "bfloat16")
        assert tasks == [task] and run.pending([Fit(task)]) is None

    files = {}
    for seed, revision in enumerate(("main", "step1")):
        for file in tiny.save_model(tmp_path / revision, seed=seed).iterdir():
            files[f"owner/model/{revision}/{file.name}"] = file.read_bytes()
    folder = tmp_path / "run"
    with hub.serving(files, monkeypatch, tmp_path / "cache"):
        first = si.Run(folder, "owner/model", revision="step1", dtype="bfloat16", **SETTINGS)
        first.injections([task])
        assert_nothing_is_fitted_again()

        (path,) = folder.glob("models/*.json")
        note = first.store.folder.read("models", path.stem)
        of_earlier_release = {name: value for name, value in note.items() if name != "revision"}
        first.store.folder.write("models", path.stem, of_earlier_release)
        with pytest.raises(si.StorageError, match="does not say which one"):
            si.studies.open_run(folder)
        assert_nothing_is_fitted_again(revision="step1")

        first.store.folder.write("models", path.stem, note)
        si.Run(folder, "owner/model", **SETTINGS).injections([task])
        with pytest.raises(si.StorageError, match=r"several revisions.*'step1', None"):
            si.studies.open_run(folder)
        assert_nothing_is_fitted_again(revision="step1")
        assert si.studies.open_run(folder, revision=None)[0].pending([Fit(task)]) is None
