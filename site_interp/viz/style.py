"""The one look of all figures: Okabe-Ito colours and viridis, both safe for colour blindness."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from site_interp.viz.escaping import for_plotly

BLUE, ORANGE, GREEN, PINK, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#8C8C8C",
)
RED = "#D55E00"
SCALE = "Viridis"
_METHODS = {
    "0-shot": GREY,
    "SITE": BLUE,
    "soft": BLUE,
    "hard": SKY,
    "complement": PINK,
    "task-agnostic": GREEN,
    "FV": PINK,
    "MTV": GREEN,
    "dense": BLUE,
    "top dense α": SKY,
    "short list": GREEN,
    "own": BLUE,
    "zero": SKY,
    "zero-shot mean": GREEN,
    "other task": PINK,
    "shuffled labels": RED,
}


def colour(method: str) -> str:
    """A method has one colour everywhere. Any few-shot baseline is orange."""
    return _METHODS.get(method, ORANGE)


def styled(figure: go.Figure, width: int, height: int, **layout: Any) -> go.Figure:
    figure.update_layout(
        template="simple_white",
        font={
            "family": "Helvetica, Arial, Liberation Sans, sans-serif",
            "size": 13,
            "color": "#222",
        },
        width=width,
        height=height,
        margin={"l": 70, "r": 20, "t": 40, "b": 55},
        legend={"orientation": "h", "yref": "container", "y": 1, "yanchor": "top", "x": 0},
    )
    return figure.update_layout(**layout)


class Panels:
    """A grid of small plots, one a name, with shared axis titles."""

    def __init__(
        self, names: Sequence[str], x_title: str, y_title: str, *, height: int = 150, **spec: Any
    ) -> None:
        self.columns = min(len(names), 3 if len(names) <= 9 else 4 if len(names) <= 16 else 6)
        self.rows = -(-len(names) // self.columns)
        wide = {4: 250, 6: 205}.get(self.columns, 310)
        self.width, self.height = wide * self.columns + 130, height * self.rows + 130
        self.figure = make_subplots(
            self.rows,
            self.columns,
            subplot_titles=[for_plotly(name) for name in names],
            horizontal_spacing=(70 if spec else 40) / self.width,
            vertical_spacing=55 / self.height,
            specs=[[spec] * self.columns] * self.rows,
            x_title=x_title,
            y_title=y_title,
        )
        self.figure.update_annotations(font_size=13)

    def place(self, index: int) -> dict[str, int]:
        return {"row": index // self.columns + 1, "col": index % self.columns + 1}

    def add(self, index: int, name: str, **trace: Any) -> None:
        """A trace, by default a scatter, whose one entry in the legend stands for all panels."""
        legend = {"name": for_plotly(name), "legendgroup": name, "showlegend": index == 0}
        self.figure.add_trace({"type": "scatter", **legend, **trace}, **self.place(index))

    def finish(self, **layout: Any) -> go.Figure:
        self.figure.update_xaxes(tickfont_size=11).update_yaxes(tickfont_size=11)
        margin = {"l": 75, "r": 30, "t": 60, "b": 65}
        return styled(self.figure, self.width, self.height, margin=margin, **layout)


def count_axis(figure: go.Figure, most: int) -> None:
    """Label x axes that hold log(1 + count)."""
    ticks = [0, *(4**power for power in range(8) if 2 * 4**power <= most), most]
    span = [-0.15, np.log1p(most) + 0.15]
    figure.update_xaxes(tickvals=np.log1p(ticks), ticktext=ticks, range=span, tickangle=0)


def error_bars(rows: pd.DataFrame) -> dict[str, Any]:
    """The 95% interval of each row's accuracy, in percent."""
    return {
        "array": 100 * (rows["high"] - rows["accuracy"]),
        "arrayminus": 100 * (rows["accuracy"] - rows["low"]),
        "thickness": 1,
        "width": 3,
    }


def method_bars(rows: pd.DataFrame, labels: pd.Series, x_title: str = "") -> go.Figure:
    """Accuracy as a group of bars for each label, one bar a method, with its value above."""
    figure = go.Figure()
    groups, methods = list(labels.unique()), list(rows["method"].unique())
    width = 0.8 / len(methods)
    for i, method in enumerate(methods):
        own = rows[rows["method"] == method]
        x = labels[own.index].map(groups.index) + (i - (len(methods) - 1) / 2) * width
        y = 100 * own["accuracy"]
        figure.add_bar(
            x=x,
            y=y,
            width=width,
            name=method,
            marker_color=colour(method),
            error_y=error_bars(own),
            customdata=own["n"],
            hovertemplate="%{y:.1f}% of n = %{customdata}",
        )
        figure.add_scatter(
            x=x,
            y=100 * own["high"].fillna(0),
            text=["failed" if pd.isna(value) else f"{value:.1f}" for value in y],
            mode="text",
            textposition="top center",
            showlegend=False,
            hoverinfo="skip",
        )
    ticks = {"tickvals": list(range(len(groups))), "ticktext": [for_plotly(g) for g in groups]}
    figure.update_xaxes(title=x_title, range=[-0.5, len(groups) - 0.5], **ticks)
    figure.update_yaxes(title="Accuracy (%)", range=[0, 108], showgrid=True)
    wide = max(520, 120 + len(groups) * max(190, 48 * len(methods)))
    return styled(figure, wide, 400, barmode="overlay")
