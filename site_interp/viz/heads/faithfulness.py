"""Accuracy against the number of heads injected, and with heads ablated."""

import itertools

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from site_interp.viz.comparisons import baseline_note
from site_interp.viz.escaping import for_plotly
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    SKY,
    Panels,
    count_axis,
    styled,
)
from site_interp.viz.tables import Cell, Table, percent, places, plain_table, with_exact

_LINES = {
    "dense α": (BLUE, "solid"),
    "sparse α": (GREEN, "solid"),
    "causal effect": (ORANGE, "dash"),
    "gradient": (PINK, "dashdot"),
    "FV indirect effect": (RED, "longdash"),
    "random": (GREY, "dot"),
}
_USERS_LINES = [
    ("black", "solid"),
    (SKY, "solid"),
    ("black", "dash"),
    (SKY, "dash"),
    ("black", "dot"),
]
_NAMES = {"dense α": "SITE's α"}
_TEXT = """\
Several scores each rank the heads: SITE's α; the α of the sparse fit behind the short list; a \
head's causal effect, which is how much the loss falls when it alone is injected; and the \
gradient that estimates that effect. The top heads of each ranking were injected, and no others. \
A curve that rises early belongs to a score that puts the heads that matter first.

The bars ask the opposite. In prompts that have examples, the short list's heads were ablated: \
set to their mean over other tasks. If that hurts more than ablating as many random heads, the \
model uses these heads when it learns from examples."""


def faithfulness(curves: pd.DataFrame, necessity: pd.DataFrame | None = None) -> Section:
    """From `studies.faithfulness` and, if given, `studies.necessity`."""
    charts = {}
    tables = {}
    if len(curves):
        whole = curves[curves.groupby("task")["area"].transform(lambda a: a.notna().all())]
        points = whole.groupby(["score", "heads"], sort=False)
        mean = points.agg(accuracy=("accuracy", "mean"), n=("n", "sum")).reset_index()
        text = "Test accuracy with each score's top heads injected hard. Random heads come from "
        text += "the layers of the sparse α's."
        title = f"Mean of {whole['task'].nunique()} tasks"
        charts["faithfulness"] = Chart(_curves(mean.assign(task=title)), text, mean)
        charts["faithfulness_by_task"] = Chart(_curves(curves), text, curves)
        tables["faithfulness_area"] = _areas(curves)
    if necessity is not None and len(necessity):
        charts["necessity_by_task"], tables["necessity"] = _necessity(necessity)
    return Section(
        "Are the heads enough, and are they needed?", charts, tables, _TEXT, "faithfulness"
    )


def _curves(curves: pd.DataFrame) -> go.Figure:
    names = list(curves["task"].unique())
    scores = list(curves["score"].unique())
    users = [score for score in scores if score not in _LINES]
    lines = _LINES | dict(zip(users, itertools.cycle(_USERS_LINES)))
    panels = Panels(names or [""], "Heads injected", "Accuracy (%)", height=190)
    if len(names) == 1:
        panels.width = 760
        panels.height = 440
    for (name, score), line in curves.groupby(["task", "score"], sort=False):
        panels.add(
            names.index(name),
            _NAMES.get(score, score),
            x=np.log1p(line["heads"]),
            y=100 * line["accuracy"],
            mode="lines+markers" if len(names) == 1 else "lines",
            line=dict(zip(("color", "dash"), lines[score], strict=True)),
            customdata=line[["heads", "n"]],
            hovertemplate="Heads: %{customdata[0]}<br>Accuracy: %{y:.1f}%<br>"
            "Test items: %{customdata[1]}",
        )
    count_axis(panels.figure, max(curves["heads"], default=1))
    panels.figure.update_yaxes(range=[-3, 103])
    panels.width += 170
    beside = {"orientation": "v", "x": 1.02, "y": 1, "yref": "paper"}
    return panels.finish(legend=beside).update_layout(margin={"t": 35, "r": 200})


def _areas(curves: pd.DataFrame) -> Table:
    areas = curves.pivot_table("area", "task", "score", "first", sort=False, dropna=False)
    exact = areas * np.nan
    if "exact_area" in curves:
        exact = (
            curves.groupby(["task", "score"])["exact_area"].first().unstack().reindex_like(areas)
        )

    def row(name: str, values: pd.Series, beside: pd.Series) -> list[Cell]:
        cells = zip(percent(values), places(values), beside, strict=True)
        return [Cell(name)] + [
            Cell(text, rank=rank, beside=None if pd.isna(other) else Cell(f"{100 * other:.1f}"))
            for text, rank, other in cells
        ]

    return Table(
        "The area under each curve: mean test accuracy (%) over log(1 + heads), with exact "
        "accuracy after a slash. Bold: best; underlined: second best.",
        ["Task", *(_NAMES.get(score, score) for score in areas)],
        [
            [row(name, of_task, exact.loc[name]) for name, of_task in areas.iterrows()],
            [
                row(
                    "Mean",
                    areas.dropna().mean(),
                    exact.loc[areas.dropna().index].mean(skipna=False),
                )
            ],
        ],
        areas.reset_index(allow_duplicates=True),
    )


def _necessity(rows: pd.DataFrame) -> tuple[Chart, Table]:
    shots, draws = rows[["shots", "draws"]].iloc[0]
    spread = {"array": 100 * (rows["most"] - rows["random"]), "thickness": 1, "width": 2}
    spread["arrayminus"] = 100 * (rows["random"] - rows["least"])
    names = rows["task"].map(for_plotly)
    figure = go.Figure()
    for label, column, colour, error in (
        (f"{shots}-shot", "intact", ORANGE, None),
        ("Random heads ablated", "random", GREY, spread),
        ("Short list ablated", "chosen", GREEN, None),
    ):
        figure.add_bar(
            x=names, y=100 * rows[column], name=label, marker_color=colour, error_y=error
        )
    figure.update_traces(hovertemplate="Task: %{x}<br>Accuracy: %{y:.1f}%")
    figure.update_xaxes(type="category", tickangle=-35, automargin=True)
    figure.update_yaxes(title="Accuracy (%)", range=[0, 103], showgrid=True)
    text = (
        f"Test accuracy (%) of {shots}-shot prompts, with heads at the last token set to their "
        f"mean over other tasks. Random: the mean and range of {draws} sets from the same layers. "
        + baseline_note(rows)
    )
    shown = ["intact", "chosen", "random"]
    exact = rows.reindex(columns=[f"exact_{name}" for name in shown]).set_axis(shown, axis=1)
    means = with_exact(rows[shown].mean(), exact.mean(skipna=False))
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "n": rows["n"],
        "Intact": with_exact(rows["intact"], exact["intact"]),
        "Short list": with_exact(rows["chosen"], exact["chosen"]),
        "Random": with_exact(rows["random"], exact["random"]),
        "Range": percent(rows["least"]) + " to " + percent(rows["most"]),
        "p": rows["p"].map("{:.2f}".format),
    }
    last = ["Mean", f"{rows['heads'].mean():.1f}", str(rows["n"].sum()), *means, "", ""]
    chart = Chart(styled(figure, max(560, 140 + 70 * len(rows)), 460), text, rows)
    return chart, plain_table(f"{text} After a slash: exact accuracy.", columns, rows, last)
