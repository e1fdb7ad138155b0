"""How well does an injection do, beside prompting and beside its own variants?

Each study returns a row for every method and every task, kind and all tasks (`level`), with n,
accuracy and exact_accuracy, their intervals, and a paired difference.
"""

import gc
from collections.abc import Iterable, Sequence

import pandas as pd

from site_interp.data.task import Task
from site_interp.interventions.injection import Injection
from site_interp.studies.requests import Trial, derived
from site_interp.studies.run import Run
from site_interp.studies.summaries import compare


def main_results(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """0-shot, few-shot and SITE. `gain` is over the few-shot baseline."""
    return _against_prompting(run, main_trials(run, tasks))


def across_models(
    runs: Iterable[Run], tasks: Sequence[Task]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The main results of each run's model, and the tasks that failed.

    Pass a generator of runs, so that each model is freed before the next is loaded.
    """
    frames: list[pd.DataFrame] = []
    failures: dict[str, str] = {}
    for run in runs:
        where = f" on {run.model_name}" if frames else ""
        frames.append(main_results(run, tasks))
        failures |= {name + where: message for name, message in run.failures.items()}
        del run
        gc.collect()  # a bridge is full of reference cycles
    return pd.concat(frames, ignore_index=True), failures


def task_agnostic(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """The main results, and one α shared by all tasks. `gain` is over the few-shot baseline."""
    return _against_prompting(run, agnostic_trials(run, tasks))


def hard_injection(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """The baselines, soft, hard and complement. `gap` is over the complement."""
    return labelled(run, compare(run.score(hard_trials(run, tasks)), "complement", "gap"))


def main_trials(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    fitted = run.injections(tasks)
    own = [Trial(task, fitted[task.name], labels={"method": "SITE"}) for task in tasks]
    return _baselines(run, tasks) + own


def agnostic_trials(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    own, shared = main_trials(run, tasks), run.shared(tasks)
    return own + [Trial(t, shared[t.name], labels={"method": "task-agnostic"}) for t in tasks]


def hard_trials(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    fitted = run.injections(tasks)
    changes = {
        "soft": Injection.replace,
        "hard": Injection.hard,
        "complement": Injection.complement,
    }
    return _baselines(run, tasks) + [
        Trial(task, derived(fitted[task.name], change), labels={"method": method})
        for task in tasks
        for method, change in changes.items()
    ]


def prompted(task: Task, n_shots: int) -> Trial:
    return Trial(task, n_shots=n_shots, labels={"method": f"{n_shots}-shot"})


def labelled(run: Run, frame: pd.DataFrame) -> pd.DataFrame:
    """Say which model gave the results, and how the baseline drew its demonstrations."""
    frame.insert(0, "model", run.model_name)
    shared = f"{run.demo_sets} shared sets" if run.demo_sets else "fresh for each item"
    return frame.assign(demonstrations=shared)


def _baselines(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    return [prompted(task, n) for task in tasks for n in dict.fromkeys((0, run.recipe.n_shots))]


def _against_prompting(run: Run, trials: list[Trial]) -> pd.DataFrame:
    return labelled(run, compare(run.score(trials), f"{run.recipe.n_shots}-shot"))
