"""Methods side by side: the main results, hard injection and the task-agnostic α."""

from collections.abc import Mapping, Sequence

import pandas as pd

from site_interp.viz.alphas import alpha_maps
from site_interp.viz.bars import method_bars
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Cell, Table, both_accuracies, estimate, ranked

_MARKS = "Brackets: 95% interval over the n test items. Bold: best; underlined: second best."
_SOFT = {"soft": "SITE"}
_MAIN = """\
Each task's test items were answered with no solved example in the prompt, with several, and \
with none but under SITE or another fitted method. Higher bars are better.

Read both panels. A method that is high on accuracy and low on exact accuracy starts its answers \
well, and then goes on writing."""
_HARD = """\
Each α was rounded to 0 or 1 (hard), and then flipped (complement), with no new fit. If hard \
stays near SITE while the complement falls, then what matters is which heads were chosen, and \
not the exact values of their gates."""
_AGNOSTIC = """\
One α was fitted on all the tasks together (task-agnostic), and each task kept its own \
embedding. The gap to SITE is what a task gains from choosing its own heads. In the map, a \
bright head is one that this α replaces."""


def main_results(scores: pd.DataFrame, *, name: str = "main_results") -> Section:
    """From `studies.main_results`. With several models' frames joined, tables are of the first.

    The files' names start with `name`.
    """
    first = scores[scores["model"] == scores["model"].iloc[0]]
    methods = list(first["method"].unique())
    prompted = [method for method in methods if method.endswith("-shot")][-1]
    tables = {
        name: method_table(first, methods, ("SITE", "gain", f"SITE - {prompted}")),
        f"{name}_exact": method_table(first, methods, exact_alone=True),
    }
    charts = {f"{name}_by_kind": by_kind(first)}
    if scores["model"].nunique() > 1:
        means = scores[scores["level"] == "all"].reset_index(drop=True)
        names = model_labels(means["model"])
        counts = (
            "" if means["tasks"].nunique() == 1 else " (" + means["tasks"].astype(str) + " tasks)"
        )
        caption = f"The means of each model, with 95% intervals. {baseline_note(scores)}"
        charts["models" if name == "main_results" else f"{name}_models"] = Chart(
            method_bars(means, names + counts), caption, scores
        )
    return Section("SITE against prompting", charts, tables, _MAIN, name)


def hard_injection(scores: pd.DataFrame) -> Section:
    """From `studies.hard_injection`."""
    methods = [method for method in scores["method"].unique() if method != "complement"]
    gap = ("hard", "gap", "hard - complement")
    return Section(
        "Hard injection and its complement",
        {"hard_injection_by_kind": by_kind(scores, _SOFT)},
        {
            "hard_injection": method_table(scores, methods, names=_SOFT),
            "hard_complement": method_table(scores, ["hard", "complement"], gap),
        },
        _HARD,
        "hard_injection",
    )


def task_agnostic(scores: pd.DataFrame, alpha: pd.DataFrame) -> Section:
    """From `studies.task_agnostic` and `studies.shared_alpha`."""
    methods = list(scores["method"].unique())
    charts = {"task_agnostic_by_kind": by_kind(scores)}
    if len(alpha):
        caption = "The one α that was fitted on all the tasks."
        charts["task_agnostic_alpha"] = Chart(alpha_maps(alpha), caption, alpha)
    table = method_table(scores, methods, levels=("kind", "all"))
    return Section(
        "One α for all tasks", charts, {"task_agnostic": table}, _AGNOSTIC, "task_agnostic"
    )


def method_table(
    scores: pd.DataFrame,
    methods: Sequence[str],
    difference: tuple[str, str, str] | None = None,
    *,
    exact_alone: bool = False,
    levels: Sequence[str] = ("task", "kind", "all"),
    names: Mapping[str, str] | None = None,
) -> Table:
    """A row a task or mean, a column a method. `difference` is (method, column, heading).

    `names` has the methods that are shown under another name than they have in the scores.
    """
    shown = scores[scores["level"].isin(levels)]
    blocks = []
    for kind in sorted(shown["kind"].unique(), key=lambda kind: (kind == "all", kind)):
        for _, part in shown[shown["kind"] == kind].groupby("level", sort=False):
            block = []
            for _, group in part.groupby("task"):
                rows = group.set_index("method")
                cells = [Cell(_row_name(group.iloc[0])), Cell(str(rows["n"].max()))]
                found = [rows.loc[method] for method in methods]
                cells += ranked(found, "exact_accuracy") if exact_alone else both_accuracies(found)
                if difference:
                    cells.append(estimate(rows.loc[difference[0]], difference[1]))
                block.append(cells)
            blocks.append(block)
    what = "Exact accuracy" if exact_alone else "Accuracy / exact accuracy"
    paired = " The difference is of accuracy, paired by item." if difference else ""
    headings = [(names or {}).get(method, method) for method in methods]
    return Table(
        caption(f"{what} (%) of {scores['model'].iloc[0]}.{paired}", scores),
        ["Task", "n", *headings, *(difference[2:] if difference else ())],
        blocks,
        scores[scores["method"].isin(methods)],
        repeats=exact_alone,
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
        note += f" Other methods depart from their defaults in: {scores['settings'].iloc[0]}."
    return note


def _row_name(row: pd.Series) -> str:
    return row["task"] if row["level"] == "task" else f"Mean, {row['kind']} ({row['tasks']})"


def by_kind(scores: pd.DataFrame, names: Mapping[str, str] | None = None) -> Chart:
    means = scores[scores["level"] != "task"].reset_index(drop=True)
    labels = means["kind"] + " (" + means["tasks"].astype(str) + " tasks)"
    text = f"Means by kind of task, with 95% intervals. {baseline_note(scores)}".strip()
    return Chart(
        method_bars(means.assign(method=means["method"].replace(names or {})), labels), text, means
    )
