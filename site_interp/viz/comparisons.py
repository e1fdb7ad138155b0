"""Methods side by side: the main results, hard injection and the task-agnostic α."""

from collections.abc import Sequence

import pandas as pd

from site_interp.viz.alphas import alpha_maps
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import method_bars
from site_interp.viz.tables import Cell, Table, estimate, ranked

_MARKS = "Brackets: 95% interval over the n test items. Bold: best; underlined: second best."


def main_results(scores: pd.DataFrame, *, name: str = "main_results") -> Section:
    """From `studies.main_results`. With several models' frames joined, tables are of the first.

    The files' names start with `name`.
    """
    first = scores[scores["model"] == scores["model"].iloc[0]]
    methods = list(first["method"].unique())
    prompted = [method for method in methods if method.endswith("-shot")][-1]
    tables = {
        name: method_table(first, methods, ("SITE", "gain", f"SITE - {prompted}")),
        f"{name}_exact": method_table(first, methods, metric="exact_accuracy"),
    }
    charts = {f"{name}_by_kind": by_kind(first)}
    if scores["model"].nunique() > 1:
        means = scores[scores["level"] == "all"].reset_index(drop=True)
        names = model_labels(means["model"])
        counts = (
            "" if means["tasks"].nunique() == 1 else " (" + means["tasks"].astype(str) + " tasks)"
        )
        caption = f"Mean accuracy of each model, with 95% intervals. {baseline_note(scores)}"
        charts["models" if name == "main_results" else f"{name}_models"] = Chart(
            method_bars(means, names + counts), caption, scores
        )
    return Section("SITE against prompting", charts, tables)


def hard_injection(scores: pd.DataFrame) -> Section:
    """From `studies.hard_injection`."""
    methods = [method for method in scores["method"].unique() if method != "complement"]
    gap = ("hard", "gap", "Gap")
    return Section(
        "Hard injection and its complement",
        {"hard_injection_by_kind": by_kind(scores)},
        {
            "hard_injection": method_table(scores, methods),
            "hard_complement": method_table(scores, ["hard", "complement"], gap),
        },
    )


def task_agnostic(scores: pd.DataFrame, alpha: pd.DataFrame) -> Section:
    """From `studies.task_agnostic` and `studies.shared_alpha`."""
    methods = list(scores["method"].unique())
    charts = {"task_agnostic_by_kind": by_kind(scores)}
    if len(alpha):
        caption = "The one α that was fitted on all the tasks."
        charts["task_agnostic_alpha"] = Chart(alpha_maps(alpha), caption, alpha)
    table = method_table(scores, methods, levels=("kind", "all"))
    return Section("One α for all tasks", charts, {"task_agnostic": table})


def method_table(
    scores: pd.DataFrame,
    methods: Sequence[str],
    difference: tuple[str, str, str] | None = None,
    *,
    metric: str = "accuracy",
    levels: Sequence[str] = ("task", "kind", "all"),
) -> Table:
    """A row a task or mean, a column a method. `difference` is (method, column, heading)."""
    shown = scores[scores["level"].isin(levels)]
    blocks = []
    for kind in sorted(shown["kind"].unique(), key=lambda kind: (kind == "all", kind)):
        for _, part in shown[shown["kind"] == kind].groupby("level", sort=False):
            block = []
            for _, group in part.groupby("task"):
                rows = group.set_index("method")
                cells = [Cell(_row_name(group.iloc[0])), Cell(str(rows["n"].max()))]
                cells += ranked([rows.loc[method] for method in methods], metric)
                if difference:
                    cells.append(estimate(rows.loc[difference[0]], difference[1]))
                block.append(cells)
            blocks.append(block)
    what = "Accuracy" if metric == "accuracy" else "Exact accuracy"
    paired = " The difference is paired by item." if difference else ""
    return Table(
        caption(f"{what} (%) of {scores['model'].iloc[0]}.{paired}", scores),
        ["Task", "n", *methods, *(difference[2:] if difference else ())],
        blocks,
        scores[scores["method"].isin(methods)],
    )


def caption(start: str, scores: pd.DataFrame) -> str:
    failed = " Means leave out the tasks that failed." if (scores["n"] == 0).any() else ""
    return f"{start} {_MARKS} {baseline_note(scores)}".strip() + failed


def model_labels(models: pd.Series) -> pd.Series:
    """Each model's last name, where that tells them apart."""
    short = models.str.rstrip("/").str.split("/").str[-1]
    return short if short.nunique() == models.nunique() else models


def baseline_note(scores: pd.DataFrame) -> str:
    """How the baselines were run. Empty where no method is one."""
    if "method" in scores and not scores["method"].str.fullmatch(r"([1-9]\d*|few)-shot").any():
        return ""
    note = f"Few-shot demonstrations: {scores['demonstrations'].iloc[0]}."
    if "settings" in scores:
        note += f" FV and MTV depart from their defaults in: {scores['settings'].iloc[0]}."
    return note


def _row_name(row: pd.Series) -> str:
    return row["task"] if row["level"] == "task" else f"Mean, {row['kind']} ({row['tasks']})"


def by_kind(scores: pd.DataFrame) -> Chart:
    means = scores[scores["level"] != "task"].reset_index(drop=True)
    labels = means["kind"] + " (" + means["tasks"].astype(str) + " tasks)"
    text = f"Mean accuracy by kind of task, with 95% intervals. {baseline_note(scores)}".strip()
    return Chart(method_bars(means, labels), text, means)
