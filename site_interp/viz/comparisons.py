"""Methods' accuracies side by side, as grouped bars and as tables."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from site_interp.viz.charts import colours, error_bars, styled
from site_interp.viz.section import Chart
from site_interp.viz.tables import (
    Cell,
    Table,
    both_ranked,
    estimate,
    for_plotly,
    percent,
    ranked,
)

_AXIS_TITLES = {"accuracy": "Accuracy (%)", "exact_accuracy": "Exact accuracy (%)"}


class Difference(NamedTuple):
    """A table's last column, which shows a paired difference in accuracy.

    The values come from the column `column` in the rows of `method`, and `heading` is their title.
    """

    method: str
    column: str
    heading: str


def method_table(
    scores: pd.DataFrame,
    difference: Difference | None = None,
    *,
    methods: Sequence[str] = (),
    exact_alone: bool = False,
    names: Mapping[str, str] | None = None,
    means_alone: bool = False,
) -> Table:
    """Return a table with a row for each task or mean, and a column for each method.

    `scores` has the form of `studies.main_results`. `methods` lists the methods to show, by default
    all of them. `names` maps a method's name in `scores` to the heading that is shown for it.
    `exact_alone` shows only exact accuracy, and `means_alone` leaves out the rows of single tasks.
    """
    methods = list(methods or scores["method"].unique())
    shown = scores[scores["level"] != "task"] if means_alone else scores
    blocks = []
    for kind in sorted(shown["kind"].unique(), key=lambda kind: (kind == "all", kind)):
        for level, part in shown[shown["kind"] == kind].groupby("level", sort=False):
            block = []
            for task, rows in part.groupby("task"):
                name = task if level == "task" else f"Mean, {kind} ({rows['tasks'].iloc[0]})"
                block.append([Cell(name), *method_cells(rows, methods, difference, exact_alone)])
            blocks.append(block)
    what = "exact accuracy" if exact_alone else "accuracy / exact accuracy"
    start = f"The table gives the {what} (%) of {scores['model'].iloc[0]}."
    header = ["Task", "n", *((names or {}).get(method, method) for method in methods)]
    if difference:
        start += " The last column is the difference in accuracy, paired by item."
        header.append(difference.heading)
    data = scores[scores["method"].isin(methods)]
    return Table(table_caption(start, scores), header, blocks, data, repeats=exact_alone)


def method_cells(
    rows: pd.DataFrame,
    methods: Sequence[str],
    difference: Difference | None,
    exact_alone: bool = False,
) -> list[Cell]:
    """Return the cells of one task or mean: its n, each method's score, and the difference."""
    by_method = rows.set_index("method")
    shown = [by_method.loc[method] for method in methods]
    cells = ranked(shown, "exact_accuracy") if exact_alone else both_ranked(shown)
    if difference:
        cells.append(estimate(by_method.loc[difference.method], difference.column))
    return [Cell(str(rows["n"].max())), *cells]


def table_caption(start: str, scores: pd.DataFrame) -> str:
    marks = (
        "Brackets hold 95% intervals over the n test items. The best score of a row is bold, and "
        "the second best is underlined."
    )
    failed = " Means leave out the tasks that failed." if (scores["n"] == 0).any() else ""
    return f"{start} {marks} {baseline_note(scores)}".strip() + failed


def baseline_note(scores: pd.DataFrame) -> str:
    """Return a caption's note on how demonstrations were drawn, and on changed options of methods.

    The note is empty if the scores list their methods and none of them is few-shot prompting.
    """
    if "method" in scores and not scores["method"].str.fullmatch(r"([1-9]\d*|few)-shot").any():
        return ""
    note = f"The few-shot demonstrations were {scores['demonstrations'].iloc[0]}."
    if "settings" in scores:
        note += f" Other methods depart from their defaults in {scores['settings'].iloc[0]}."
    return note


def count_range(counts: pd.Series) -> str:
    """Return a caption's n, such as "100" or "42 to 100". Failed rows, with n = 0, are ignored."""
    scored = sorted({int(count) for count in counts.dropna() if count}) or [0]
    return f"{scored[0]:,}" if len(scored) == 1 else f"{scored[0]:,} to {scored[-1]:,}"


def model_labels(models: pd.Series) -> pd.Series:
    """Return the last part of each model's name, or the full names if the last parts collide."""
    short = models.str.rstrip("/").str.split("/").str[-1]
    return short if short.nunique() == models.nunique() else models


def by_kind(scores: pd.DataFrame, names: Mapping[str, str] | None = None) -> Chart:
    """Return a bar chart of each method's mean accuracy on each kind of task.

    `names` renames methods, as in `method_table`.
    """
    means = scores[scores["level"] != "task"].reset_index(drop=True)
    labels = means["kind"] + " (" + means["tasks"].astype(str) + " tasks)"
    figure = method_bars(means.replace({"method": names or {}}), labels)
    caption = (
        "The bars show the mean test accuracy on each kind of task. Error bars are 95% intervals. "
        f"{baseline_note(scores)}"
    ).strip()
    return Chart(figure, caption, means)


def method_bars(rows: pd.DataFrame, labels: pd.Series) -> go.Figure:
    """Return a figure with a group of bars for each label, and a bar for each method.

    Accuracy is in the upper panel, and exact accuracy is in the lower panel.
    """
    figure = make_subplots(2, 1, vertical_spacing=0.1)
    groups = list(labels.unique())
    methods = colours(rows["method"])
    width = 0.8 / len(methods)
    for row, metric in enumerate(_AXIS_TITLES, start=1):
        for i, (method, colour) in enumerate(methods.items()):
            scores = rows[rows["method"] == method]
            x = labels[scores.index].map(groups.index) + (i - (len(methods) - 1) / 2) * width
            bars, values = _bars_and_values(scores, metric, x=x, legendgroup=method)
            bars.update(name=for_plotly(method), showlegend=row == 1)
            bars.update(width=width, marker_color=colour)
            figure.add_traces([bars, values], rows=row, cols=1)
        figure.update_yaxes(title=_AXIS_TITLES[metric], range=[0, 108], showgrid=True, row=row)
    ticks = {"tickvals": list(range(len(groups))), "ticktext": list(map(for_plotly, groups))}
    figure.update_xaxes(range=[-0.5, len(groups) - 0.5], **ticks)
    wide = max(520, 120 * len(methods), 120 + len(groups) * max(190, 48 * len(methods)))
    return styled(figure, wide, 570, barmode="overlay")


def _bars_and_values(scores: pd.DataFrame, metric: str, **both: Any) -> tuple[go.Bar, go.Scatter]:
    """Return one method's bars, and the numbers that are printed above their error bars."""
    y = 100 * scores[metric]
    errors = error_bars(scores, metric)
    hover = _AXIS_TITLES[metric] + ": %{y:.1f}<br>Test items: %{customdata}"
    bars = go.Bar(y=y, error_y=errors, customdata=scores["n"], hovertemplate=hover, **both)
    values = go.Scatter(
        y=(y + errors["array"]).fillna(0),
        text=list(percent(scores[metric])),
        mode="text",
        textposition="top center",
        showlegend=False,
        hoverinfo="skip",
        cliponaxis=False,
        **both,
    )
    return bars, values
