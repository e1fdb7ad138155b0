"""From each item's verdict to accuracies with intervals, by task and by kind."""

from typing import Any

import numpy as np
import pandas as pd

from site_interp.studies.intervals import mean_accuracy, mean_gain

_ACCURACY = ("accuracy", "low", "high")
_EXACT = ("exact_accuracy", "exact_low", "exact_high")


def with_intervals(scores: pd.DataFrame) -> pd.DataFrame:
    """`Run.score`'s rows, with the intervals of both accuracies in place of the verdicts."""

    def estimates(column: str, names: tuple[str, ...]) -> pd.DataFrame:
        found = [mean_accuracy([v]) if len(v) else (np.nan,) * 3 for v in scores[column]]
        return pd.DataFrame(found, scores.index, names)

    rest = scores.drop(columns=["correct", "exact", "accuracy", "exact_accuracy", "error"])
    parts = [rest, estimates("correct", _ACCURACY), scores[["error"]], estimates("exact", _EXACT)]
    return pd.concat(parts, axis=1)


def compare(scores: pd.DataFrame, baseline: str, column: str = "gain") -> pd.DataFrame:
    """Methods side by side: a row for each task, kind and all tasks (`level`), and each method.

    Means weigh tasks equally, and leave out a task that failed under any method. `column` holds the
    paired difference from the `baseline` method.
    """
    trials = {(row.task, row.method): row for row in scores.itertuples()}
    kinds = dict(zip(scores["task"], scores["kind"], strict=True))
    failed = set(scores["task"][scores["n"] == 0])
    groups = [("task", task, kind, [task]) for task, kind in kinds.items()]
    if len(set(kinds.values())) > 1:
        for kind in sorted(set(kinds.values())):
            groups.append(
                ("kind", "", kind, [t for t in kinds if kinds[t] == kind and t not in failed])
            )
    groups.append(("all", "", "all", [task for task in kinds if task not in failed]))

    rows = []
    for level, task, kind, members in groups:
        bases = [trials[member, baseline] for member in members]
        for method in scores["method"].unique():
            scored = [trials[member, method] for member in members]
            gain = (np.nan,) * 3
            if method != baseline and _scored(scored + bases):
                gain = mean_gain([t.correct for t in scored], [t.correct for t in bases])
            rows.append(
                {"level": level, "task": task, "kind": kind, "method": method, "tasks": len(scored)}
                | _estimates(scored)
                | dict(zip((column, f"{column}_low", f"{column}_high"), gain, strict=True))
                | {"error": scored[0].error if scored else "Every task failed."}
            )
    return pd.DataFrame(rows)


def _scored(trials: list[Any]) -> bool:
    return bool(trials) and all(trial.n for trial in trials)


def _estimates(trials: list[Any]) -> dict[str, float]:
    values = (np.nan,) * 6
    if _scored(trials):
        lenient = mean_accuracy([trial.correct for trial in trials])
        values = lenient + mean_accuracy([trial.exact for trial in trials])
    return {"n": sum(t.n for t in trials)} | dict(zip(_ACCURACY + _EXACT, values, strict=True))
