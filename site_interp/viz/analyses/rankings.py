"""Drawing the results of `studies/rankings.py`."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from site_interp.viz.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    RED,
    SKY,
    Panels,
    styled,
)
from site_interp.viz.comparisons import baseline_note, count_range
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Cell, Table, for_plotly, percent, places, plain_table, with_exact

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
_SHOWN_AS = {"dense α": "SITE's α"}
_ABOUT = """\
The heads were ranked by several scores. The first is SITE's α, and the second is the α of the \
sparse fit that gave the task's short list of heads. The third is a head's causal effect, which \
is how much the loss falls when that head alone is injected. The fourth is the gradient's \
estimate of that effect. The top heads of each ranking were injected, and no others. If a curve \
rises early, its score ranks the important heads first.

The bars ask whether the heads are needed. In prompts that have examples, the short list's heads \
were ablated, which here means that their outputs were set to their means over other tasks. If \
that lowers the accuracy more than ablating as many random heads does, then the model uses these \
heads when it learns from examples."""


def draw_faithfulness(curves: pd.DataFrame, necessity: pd.DataFrame | None = None) -> Section:
    """Return a section with each score's accuracy curve, and with the effect of ablating heads.

    `curves` is the result of `studies.faithfulness`. The optional `necessity` is the result of
    `studies.necessity`.
    """
    charts = {}
    tables = {}
    if len(curves):
        whole = curves.groupby("task").filter(lambda rows: rows["area"].notna().all())
        points = whole.groupby(["score", "heads"], sort=False)
        mean = points.agg(accuracy=("accuracy", "mean"), n=("n", "sum")).reset_index()
        text = "Each curve shows the test accuracy when only a score's top heads are injected. "
        text += "The random score is the sparse α, shuffled within each layer."
        title = f"Mean of {whole['task'].nunique()} tasks"
        charts["faithfulness"] = Chart(_curve_panels(mean.assign(task=title)), text, mean)
        charts["faithfulness_by_task"] = Chart(_curve_panels(curves), text, curves)
        tables["faithfulness_area"] = _area_table(curves)
    if necessity is not None:
        ablated = necessity_section(necessity, "Short list", "necessity")
        charts |= ablated.charts
        tables |= ablated.tables
    title = "Are the heads enough, and are they needed?"
    return Section(title, charts, tables, _ABOUT, "faithfulness")


def _curve_panels(curves: pd.DataFrame) -> go.Figure:
    users = [score for score in curves["score"].unique() if score not in _LINES]
    lines = _LINES | dict(zip(users, itertools.cycle(_USERS_LINES)))
    panels = Panels(curves["task"], "Heads injected", "Accuracy (%)", height=190)
    if curves["task"].nunique() == 1:
        panels.enlarge(440)
    mode = "lines+markers" if len(panels.names) == 1 else "lines"
    for (task, score), points in curves.groupby(["task", "score"], sort=False):
        colour, dash = lines[score]
        look = {"mode": mode, "line_color": colour, "line_dash": dash}
        panels.add_accuracy(task, _SHOWN_AS.get(score, score), points, "heads", "Heads", **look)
    most = max(curves["heads"], default=1)
    ticks = [0, *(4**power for power in range(8) if 2 * 4**power <= most), most]
    span = [-0.15, np.log1p(most) + 0.15]
    panels.figure.update_xaxes(tickvals=np.log1p(ticks), ticktext=ticks, range=span, tickangle=0)
    panels.figure.update_yaxes(range=[-3, 103])
    panels.width += 170
    beside = {"orientation": "v", "x": 1.02, "y": 1, "yref": "paper"}
    return panels.finish(legend=beside).update_layout(margin={"t": 35, "r": 200})


def _area_table(curves: pd.DataFrame) -> Table:
    areas = curves.pivot_table("area", "task", "score", "first", sort=False, dropna=False)
    exact = curves.pivot_table("exact_area", "task", "score", "first").reindex_like(areas)

    def row(name: str, lenient: pd.Series, exact: pd.Series) -> list[Cell]:
        cells = [Cell(name)]
        for text, rank, other in zip(percent(lenient), places(lenient), exact, strict=True):
            beside = None if pd.isna(other) else Cell(f"{100 * other:.1f}")
            cells.append(Cell(text, rank=rank, beside=beside))
        return cells

    rows = [row(task, areas.loc[task], exact.loc[task]) for task in areas.index]
    whole = areas.dropna()
    mean = row("Mean", whole.mean(), exact.loc[whole.index].mean(skipna=False))
    return Table(
        "The table gives the area under each curve, which is the mean test accuracy (%) over "
        "log(1 + heads). The area by exact accuracy follows the slash. Each task has n = "
        f"{count_range(curves['n'])} test items. The best area of a row is bold, and the second "
        "best is underlined.",
        ["Task", *(_SHOWN_AS.get(score, score) for score in areas)],
        [rows, [mean]],
        areas.reset_index(allow_duplicates=True),
    )


def necessity_section(rows: pd.DataFrame, chosen: str, stem: str) -> Section:
    """Return a chart and a table of the result of `necessity`.

    `chosen` is a label for the ablated heads, such as "Short list", and `stem` starts the files'
    names.
    """
    if rows.empty:
        return Section("")
    chart = _necessity_chart(rows, chosen)
    table = _necessity_table(rows, chosen, chart.caption)
    return Section("", {f"{stem}_by_task": chart}, {stem: table})


def _necessity_chart(rows: pd.DataFrame, chosen: str) -> Chart:
    shots, draws = rows[["shots", "draws"]].iloc[0]
    spread = {"array": 100 * (rows["most"] - rows["random"]), "thickness": 1, "width": 2}
    spread["arrayminus"] = 100 * (rows["random"] - rows["least"])
    figure = go.Figure()
    add = partial(figure.add_bar, x=rows["task"].map(for_plotly))
    add(y=100 * rows["intact"], name=f"{shots}-shot", marker_color=ORANGE)
    add(y=100 * rows["random"], name="Random heads ablated", marker_color=GREY, error_y=spread)
    add(y=100 * rows["chosen"], name=f"{chosen} ablated", marker_color=GREEN)
    figure.update_traces(hovertemplate="Task: %{x}<br>Accuracy: %{y:.1f}%")
    figure.update_xaxes(type="category", tickangle=-35, automargin=True)
    figure.update_yaxes(title="Accuracy (%)", range=[0, 103], showgrid=True)
    caption = (
        f"The values are the test accuracy (%) of {shots}-shot prompts. An ablated head's output "
        "at the last token is set to its mean over other tasks. For random heads, the mean and "
        f"the range of {draws} sets from the same layers are shown. " + baseline_note(rows)
    )
    return Chart(styled(figure, max(560, 140 + 70 * len(rows)), 460), caption, rows)


def _necessity_table(rows: pd.DataFrame, chosen: str, caption: str) -> Table:
    shown = ["intact", "chosen", "random"]
    exact = rows[[f"exact_{name}" for name in shown]].set_axis(shown, axis=1)
    means = with_exact(rows[shown].mean(), exact.mean(skipna=False))
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "n": rows["n"],
        "Intact": with_exact(rows["intact"], exact["intact"]),
        chosen: with_exact(rows["chosen"], exact["chosen"]),
        "Random": with_exact(rows["random"], exact["random"]),
        "Range": percent(rows["least"]) + " to " + percent(rows["most"]),
        "p": rows["p"].map("{:.2f}".format),
    }
    last = ["Mean", f"{rows['heads'].mean():.1f}", str(rows["n"].sum()), *means, "", ""]
    return plain_table(
        f"{caption} Exact accuracy follows the slash, and n counts the test items. The column p "
        "is the share of all sets, including the chosen set, that do at least as much harm as "
        "the chosen set.",
        columns,
        rows,
        last,
    )
