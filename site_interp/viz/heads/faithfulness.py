"""Accuracy against the number of heads injected, and with heads ablated."""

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
from site_interp.viz.tables import Cell, Table, percent, places, plain_table

_LINES = {
    "dense α": (BLUE, "solid"),
    "sparse α": (GREEN, "solid"),
    "causal effect": (ORANGE, "dash"),
    "gradient": (PINK, "dashdot"),
    "FV indirect effect": (RED, "longdash"),
    "random": (GREY, "dot"),
}
_OWN = [("black", "solid"), (SKY, "solid"), ("black", "dash"), (SKY, "dash"), ("black", "dot")]


def faithfulness(curves: pd.DataFrame, necessity: pd.DataFrame | None = None) -> Section:
    """From `studies.faithfulness` and, if given, `studies.necessity`."""
    charts, tables = {}, {}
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
    return Section("Are the heads enough, and are they needed?", charts, tables)


def _curves(curves: pd.DataFrame) -> go.Figure:
    names, scores = list(curves["task"].unique()), list(curves["score"].unique())
    own = [score for score in scores if score not in _LINES]
    lines = _LINES | {score: _OWN[i % len(_OWN)] for i, score in enumerate(own)}
    panels = Panels(names or [""], "Heads injected", "Accuracy (%)", height=190)
    if len(names) == 1:
        panels.width, panels.height = 680, 440
    for (name, score), line in curves.groupby(["task", "score"], sort=False):
        panels.add(
            names.index(name),
            score,
            x=np.log1p(line["heads"]),
            y=100 * line["accuracy"],
            mode="lines+markers" if len(names) == 1 else "lines",
            line=dict(zip(("color", "dash"), lines[score], strict=True)),
            customdata=line[["heads", "n"]],
            hovertemplate="%{customdata[0]} heads: %{y:.1f}% of n = %{customdata[1]}",
        )
    count_axis(panels.figure, max(curves["heads"], default=1))
    panels.figure.update_yaxes(range=[-3, 103])
    return panels.finish()


def _areas(curves: pd.DataFrame) -> Table:
    areas = curves.pivot_table("area", "task", "score", "first", sort=False, dropna=False)

    def row(name: str, values: pd.Series) -> list[Cell]:
        return [Cell(name), *map(Cell, percent(values), [""] * len(values), places(values))]

    return Table(
        "The area under each curve: mean test accuracy (%) over log(1 + heads). Bold: best; "
        "underlined: second best.",
        ["Task", *areas.columns],
        [[row(name, own) for name, own in areas.iterrows()], [row("Mean", areas.dropna().mean())]],
        areas.reset_index(allow_duplicates=True),
    )


def _necessity(rows: pd.DataFrame) -> tuple[Chart, Table]:
    shots, draws = rows[["shots", "draws"]].iloc[0]
    spread = {"array": 100 * (rows["most"] - rows["random"]), "thickness": 1, "width": 2}
    spread["arrayminus"] = 100 * (rows["random"] - rows["least"])
    names, figure = rows["task"].map(for_plotly), go.Figure()
    for label, column, colour, error in (
        (f"{shots}-shot", "intact", ORANGE, None),
        ("Random heads ablated", "random", GREY, spread),
        ("Short list ablated", "chosen", GREEN, None),
    ):
        figure.add_bar(
            x=names, y=100 * rows[column], name=label, marker_color=colour, error_y=error
        )
    figure.update_xaxes(type="category", tickangle=-35, automargin=True)
    figure.update_yaxes(title="Accuracy (%)", range=[0, 103], showgrid=True)
    text = (
        f"Test accuracy (%) of {shots}-shot prompts, with heads at the last token set to their "
        f"mean over other tasks. Random: the mean and range of {draws} sets from the same layers. "
        + baseline_note(rows)
    )
    means = rows[["intact", "chosen", "random"]].mean()
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "n": rows["n"],
        "Intact": percent(rows["intact"]),
        "Short list": percent(rows["chosen"]),
        "Random": percent(rows["random"]),
        "Range": percent(rows["least"]) + " to " + percent(rows["most"]),
        "p": rows["p"].map("{:.2f}".format),
    }
    last = ["Mean", f"{rows['heads'].mean():.1f}", str(rows["n"].sum()), *percent(means), "", ""]
    chart = Chart(styled(figure, max(560, 140 + 70 * len(rows)), 460), text, rows)
    return chart, plain_table(text, columns, rows, last)
