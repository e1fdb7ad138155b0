"""Drawing the results of `studies/comparisons.py`."""

import pandas as pd

from site_interp.viz.charts import alpha_maps
from site_interp.viz.comparisons import (
    Difference,
    baseline_note,
    by_kind,
    method_bars,
    method_table,
    model_labels,
)
from site_interp.viz.section import Chart, Section

_ABOUT_MAIN = """\
The model answered each task's test items in several ways: with no solved example in the prompt \
(0-shot), with several solved examples (few-shot), and with no solved example but under SITE or \
another fitted method. Higher bars are better.

Read both panels. If a method has high accuracy and low exact accuracy, its answers start well \
but then go on past the right answer."""


def draw_main_results(scores: pd.DataFrame, *, name: str = "main_results") -> Section:
    """Return a section with bars and tables of each method's accuracy.

    `scores` is the result of `studies.main_results`. If it joins the results of several models, the
    tables and the bars by kind show the first model, and one more chart compares the models. The
    names of the section's files start with `name`.
    """
    first = scores[scores["model"] == scores["model"].iloc[0]]
    few_shot = [method for method in first["method"].unique() if method.endswith("-shot")][-1]
    tables = {
        name: method_table(first, Difference("SITE", "gain", f"SITE - {few_shot}")),
        f"{name}_exact": method_table(first, exact_alone=True),
    }
    charts = {f"{name}_by_kind": by_kind(first)}
    if scores["model"].nunique() > 1:
        charts["models" if name == "main_results" else f"{name}_models"] = _models_chart(scores)
    return Section("SITE against prompting", charts, tables, _ABOUT_MAIN, name)


def _models_chart(scores: pd.DataFrame) -> Chart:
    means = scores[scores["level"] == "all"].reset_index(drop=True)
    labels = model_labels(means["model"])
    if means["tasks"].nunique() > 1:
        labels = labels + " (" + means["tasks"].astype(str) + " tasks)"
    caption = (
        "The bars show each model's mean accuracy over tasks. Error bars are 95% intervals. "
        f"{baseline_note(scores)}"
    )
    return Chart(method_bars(means, labels), caption, scores)


_ABOUT_HARD = """\
Each α was rounded to 0 or 1 (hard), and then flipped (complement), with no new fit. If hard \
injection stays near SITE's accuracy while the complement falls, then the choice of heads is what \
matters, and the exact values of their gates do not."""


def draw_hard_injection(scores: pd.DataFrame) -> Section:
    """Return a section that compares SITE with hard injection and with its complement.

    `scores` is the result of `studies.hard_injection`.
    """
    names = {"soft": "SITE"}
    methods = [method for method in scores["method"].unique() if method != "complement"]
    gap = Difference("hard", "gap", "hard - complement")
    charts = {"hard_injection_by_kind": by_kind(scores, names)}
    tables = {
        "hard_injection": method_table(scores, methods=methods, names=names),
        "hard_complement": method_table(scores, gap, methods=["hard", "complement"]),
    }
    title = "Hard injection and its complement"
    return Section(title, charts, tables, _ABOUT_HARD, "hard_injection")


_ABOUT_AGNOSTIC = """\
One α was fitted on all the tasks together (task-agnostic), and each task kept its own embedding. \
In the map, a bright head is one whose output is replaced under this α."""


def draw_task_agnostic(scores: pd.DataFrame, alpha: pd.DataFrame) -> Section:
    """Return a section with the accuracy of the α that all tasks share, and a map of that α.

    `scores` is the result of `studies.task_agnostic`, and `alpha` is the result of
    `studies.shared_alpha`.
    """
    charts = {"task_agnostic_by_kind": by_kind(scores)}
    if len(alpha):
        caption = "The map shows the one α that was fitted on all the tasks."
        charts["task_agnostic_alpha"] = Chart(alpha_maps(alpha), caption, alpha)
    tables = {"task_agnostic": method_table(scores, means_alone=True)}
    text = f"{_ABOUT_AGNOSTIC} {_about_gap(scores)}"
    return Section("One α for all tasks", charts, tables, text, "task_agnostic")


def _about_gap(scores: pd.DataFrame) -> str:
    own, shared = scores.groupby("method")["examples"].first()[["SITE", "task-agnostic"]]
    text = (
        f"The shared fit drew about {shared:,.0f} examples of each task, and SITE drew up to "
        f"{own:,.0f}."
    )
    if shared < own:
        return (
            f"{text} So a gap to SITE may come from less training, as well as from sharing heads."
        )
    return f"{text} So a gap to SITE is what a task gains from choosing its own heads."
