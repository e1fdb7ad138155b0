"""The basic kinds of chart, and the style that they share.

The Okabe-Ito colours and the viridis scale are used because colour-blind readers can tell them
apart.
"""

import itertools
import math
from collections.abc import Iterable
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import sample_colorscale
from plotly.subplots import make_subplots

from site_interp.viz.section import Chart
from site_interp.viz.tables import for_plotly, interval_columns

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
SKY = "#56B4E9"
GREY = "#8C8C8C"
RED = "#D55E00"
SCALE = "Viridis"
PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False}
_FONT = {"family": "Helvetica, Arial, Liberation Sans, sans-serif", "size": 13, "color": "#222"}
_UPLOAD_BUTTONS = ["sendChartToCloud", "sendDataToCloud"]
_METHOD_COLOURS = {"0-shot": GREY, "SITE": BLUE}
_SPARE_COLOURS = [SKY, GREEN, PINK, RED, "#F0E442", "#222222"]
_CATEGORY_AXIS = {"type": "category", "dtick": 1, "ticks": "", "showline": False}


def styled(figure: go.Figure, width: int, height: int, **layout: Any) -> go.Figure:
    """Apply the common style to the figure, then apply `layout`, and return the figure."""
    figure.update_layout(
        template="simple_white",
        font=_FONT,
        modebar_remove=_UPLOAD_BUTTONS,  # A figure may be shown without PLOTLY_CONFIG.
        width=width,
        height=height,
        margin={"l": 70, "r": 20, "t": 40, "b": 55},
        legend={"orientation": "h", "yref": "container", "y": 1, "yanchor": "top", "x": 0},
    )
    return figure.update_layout(**layout)


def add_footnote(figure: go.Figure, text: str) -> None:
    """Write a remark under a figure, so that a static image says it too."""
    corner = {"xref": "paper", "yref": "paper", "x": 0, "y": 0, "xanchor": "left", "yanchor": "top"}
    if text:
        figure.add_annotation(text=for_plotly(text), showarrow=False, font_color="#555", **corner)


def script_of(name: str) -> str:
    """Return the JavaScript of a file in this package, for `Chart.script`."""
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def colours(methods: Iterable[str]) -> dict[str, str]:
    """Return a colour for each method.

    0-shot is grey, few-shot is orange and SITE is blue. Other methods take the spare colours in
    order.
    """
    spare = itertools.cycle(_SPARE_COLOURS)
    found = {}
    for method in dict.fromkeys(methods):
        usual = ORANGE if method.endswith("-shot") else None
        found[method] = _METHOD_COLOURS.get(method, usual) or next(spare)
    return found


class Panels:
    """A grid of small plots with shared axis titles. Each distinct name gets one plot, in order."""

    def __init__(
        self, names: Iterable[str], x_title: str, y_title: str, *, height: int = 150, **spec: Any
    ) -> None:
        self.names = list(dict.fromkeys(names)) or [""]
        self.columns, width = _columns_and_width(len(self.names))
        rows = math.ceil(len(self.names) / self.columns)
        self.width = width * self.columns + 130
        self.height = height * rows + 130
        self.figure = make_subplots(
            rows,
            self.columns,
            subplot_titles=[for_plotly(name) for name in self.names],
            horizontal_spacing=(70 if spec else 40) / self.width,
            vertical_spacing=55 / self.height,
            specs=[[spec] * self.columns] * rows,
            x_title=x_title,
            y_title=y_title,
        )
        self.figure.update_annotations(font_size=13)
        self._hover = f"{x_title}: %{{x}}<br>{y_title}: %{{y:.4~g}}"

    def place(self, panel: str) -> dict[str, int]:
        row, column = divmod(self.names.index(panel), self.columns)
        return {"row": row + 1, "col": column + 1}

    def add(self, panel: str, label: str, *, secondary_y: bool = False, **trace: Any) -> None:
        """Add a trace, by default a scatter, to one panel.

        Traces with the same label share one entry in the legend.
        """
        usual = {"type": "scatter", "hovertemplate": self._hover, "name": for_plotly(label)}
        trace.update(legendgroup=label, showlegend=panel == self.names[0])
        self.figure.add_trace(usual | trace, secondary_y=secondary_y, **self.place(panel))

    def add_accuracy(
        self, panel: str, label: str, rows: pd.DataFrame, count: str, of: str, **trace: Any
    ) -> None:
        """Add a line of accuracy against log(1 + count) to one panel.

        `count` names the column that holds the counts. `of` is the counts' label in the hover text,
        such as "Heads".
        """
        hover = of + ": %{customdata[0]}<br>Accuracy: %{y:.1f}%<br>Test items: %{customdata[1]}"
        trace.update(x=np.log1p(rows[count]), y=100 * rows["accuracy"])
        self.add(panel, label, customdata=rows[[count, "n"]], hovertemplate=hover, **trace)

    def enlarge(self, height: int) -> None:
        """Make the figure larger, for a grid that has only one panel."""
        self.width = 760
        self.height = height

    def finish(self, **layout: Any) -> go.Figure:
        self.figure.update_xaxes(tickfont_size=11).update_yaxes(tickfont_size=11)
        margin = {"l": 75, "r": 30, "t": 60, "b": 65}
        return styled(self.figure, self.width, self.height, margin=margin, **layout)


def _columns_and_width(panels: int) -> tuple[int, int]:
    if panels <= 12:
        return min(panels, 3), 310
    return (4, 250) if panels <= 16 else (6, 205)


def error_bars(rows: pd.DataFrame, metric: str = "accuracy") -> dict[str, Any]:
    """Return plotly's error bars, in percent, for the 95% interval of each row's `metric`."""
    low, high = interval_columns(metric)
    return {
        "array": 100 * (rows[high] - rows[metric]),
        "arrayminus": 100 * (rows[metric] - rows[low]),
        "thickness": 1,
        "width": 3,
    }


def tick_step(count: int) -> int | None:
    """Return the `dtick` of an axis that has this many layers or heads.

    On a short axis, plotly would put ticks between the whole numbers. On a longer one it may
    choose the step itself, so the result is None.
    """
    return 1 if count <= 5 else None


def head_panels(heads: pd.DataFrame, height: int = 150) -> Panels:
    """Return an empty layer × head panel for each task, from a row for each task and head."""
    panels = Panels(heads["task"], "Layer", "Head", height=height)
    if len(panels.names) == 1:
        panels.enlarge(340)
    panels.figure.update_xaxes(dtick=tick_step(heads["layer"].nunique()))
    panels.figure.update_yaxes(dtick=tick_step(heads["head"].nunique()))
    return panels


def alpha_maps(alphas: pd.DataFrame, column: str = "alpha", title: str = "α") -> go.Figure:
    """Return a layer × head heatmap for each task, of a column whose values are from 0 to 1."""
    panels = head_panels(alphas, height=150 if alphas["task"].nunique() > 9 else 190)
    hover = "Head: L%{x}H%{y}<br>" + title + ": %{z:.3f}<extra></extra>"
    for task, rows in alphas.groupby("task", sort=False):
        grid = rows.pivot(index="head", columns="layer", values=column).to_numpy()
        place = panels.place(task)
        panels.figure.add_heatmap(z=grid, coloraxis="coloraxis", hovertemplate=hover, **place)
    bar = {"title": title, "thickness": 14, "lenmode": "pixels", "len": 200}
    bar |= {"y": 1, "yanchor": "top"}
    return panels.finish(coloraxis={"colorscale": SCALE, "cmin": 0, "cmax": 1, "colorbar": bar})


def heatmap(
    matrix: pd.DataFrame, *, title: str, caption: str = "", centre: float | None = None
) -> Chart:
    """Return a heatmap of any DataFrame of numbers, as a `Chart`.

    The names of the DataFrame's index and columns label the axes. `title` labels the colour bar, so
    it should say what the numbers are. If `centre` is given, values below it are red, and values
    above it are blue.
    """
    x_title = for_plotly(str(matrix.columns.name or ""))
    y_title = for_plotly(str(matrix.index.name or ""))
    hover = f"{y_title or 'Row'}: %{{y}}<br>{x_title or 'Column'}: %{{x}}<br>"
    hover += f"{for_plotly(title)}: %{{z:.3f}}<extra></extra>"
    figure = _labelled_cells(matrix, title, hovertemplate=hover)
    if centre is not None:
        figure.update_traces(diverging((matrix - centre).abs().max(axis=None), centre))
    figure.update_xaxes(title=x_title, automargin=True)
    figure.update_yaxes(title=y_title, automargin=True)
    if max(matrix.shape) <= 32:
        write_values(figure, "{:.2f}" if matrix.abs().max(axis=None) < 10 else "{:.3g}")
    rows, columns = matrix.shape
    figure = styled(figure, 300 + columns * (34 if columns <= 32 else 16), 160 + 26 * rows)
    return Chart(figure, caption, matrix.rename(columns=str).reset_index(allow_duplicates=True))


def task_grid(matrix: pd.DataFrame, title: str, **cells: Any) -> go.Figure:
    """Return a task × task heatmap, sized so that every name is legible. Missing cells are grey."""
    figure = _labelled_cells(matrix, title, colorbar_len=0.7, **cells)
    figure.update_xaxes(tickangle=-90, tickfont_size=12)
    figure.update_yaxes(tickfont_size=12)
    side = max(16 * len(matrix), 420)
    room = min(60 + 6 * max(map(len, matrix.index)), 400)
    margin = {"l": room, "b": room, "t": 40, "r": 110}
    return styled(figure, side + room + 110, side + room + 40, margin=margin)


def _labelled_cells(matrix: pd.DataFrame, title: str, **cells: Any) -> go.Figure:
    figure = go.Figure(layout={"plot_bgcolor": "#CCC"}).add_heatmap(
        x=[for_plotly(str(label)) for label in matrix.columns],
        y=[for_plotly(str(label)) for label in matrix.index],
        z=matrix.to_numpy(float),
        colorscale=SCALE,
        colorbar=colour_bar(title),
        **cells,
    )
    return figure.update_xaxes(_CATEGORY_AXIS).update_yaxes(_CATEGORY_AXIS, autorange="reversed")


def colour_bar(title: str, thickness: int = 16) -> dict[str, Any]:
    return {"title": {"text": for_plotly(title), "side": "right"}, "thickness": thickness}


def diverging(reach: float, centre: float = 0) -> dict[str, Any]:
    """Return heatmap colours from red at `centre - reach` to blue at `centre + reach`."""
    reach = reach or 1
    return {"colorscale": "RdBu", "zmin": centre - reach, "zmax": centre + reach}


def write_values(figure: go.Figure, pattern: str, printed: np.ndarray | None = None) -> None:
    """Write each cell's value on a heatmap, in black or white, whichever stands out more.

    `printed` holds the values to write, where those differ from the values that give the colours.
    """
    cells = figure.data[0]
    values = np.asarray(cells.z, dtype=float)
    rows, columns = np.isfinite(values).nonzero()
    if not len(rows):
        return
    shown = values[rows, columns]
    low = shown.min() if cells.zmin is None else cells.zmin
    high = shown.max() if cells.zmax is None else cells.zmax
    shares = np.interp(shown, [low, high], [0, 1]) if high > low else np.full(len(shown), 0.5)
    scale = [list(stop) for stop in cells.colorscale]
    behind = np.array(sample_colorscale(scale, list(shares), colortype="tuple"))
    luminance = behind**2.2 @ [0.2126, 0.7152, 0.0722]
    numbers = shown if printed is None else printed[rows, columns]
    figure.add_scatter(
        x=np.asarray(cells.x)[columns],
        y=np.asarray(cells.y)[rows],
        text=[pattern.format(number) for number in numbers],
        textfont={"color": np.where(luminance > 0.18, "black", "white"), "size": 12},
        mode="text",
        hoverinfo="skip",
        showlegend=False,
    )
    figure.update_xaxes(range=[-0.5, values.shape[1] - 0.5])
    figure.update_yaxes(range=[len(values) - 0.5, -0.5], autorange=False)
