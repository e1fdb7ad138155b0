"""Any DataFrame as a table or a heatmap, and any analysis as a section."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import plotly.graph_objects as go

from site_interp.calling import call_with
from site_interp.errors import OptionError
from site_interp.viz.escaping import for_plotly
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import SCALE, styled, write_values
from site_interp.viz.tables import Table, plain_table

if TYPE_CHECKING:
    from site_interp.studies.analysis import Analysis


def draw(analysis: "Analysis", frames: Sequence[pd.DataFrame], **options: Any) -> Section:
    """The section of an analysis, from `analysis.frames(run, tasks)`.

    Its `draw` function gets those of the options that it names.
    """
    function: Any = analysis.draw
    if isinstance(function, str):
        function = getattr(importlib.import_module(__package__), function)
    if function is None:
        names = [analysis.name + f"_{i + 1}" * (i > 0) for i in range(len(frames))]
        tables = [table(frame, analysis.title or analysis.name) for frame in frames]
        drawn = Section("", tables=dict(zip(names, tables, strict=True)))
    else:
        drawn = call_with(function, *frames, **options)
    if isinstance(drawn, Chart):
        drawn = Section("", {analysis.name: drawn})
    if not isinstance(drawn, Section):
        raise OptionError(f"{analysis.name}: draw must return a Section or a Chart.")
    title = analysis.title or drawn.title or analysis.name
    text = analysis.text or drawn.text
    return dataclasses.replace(drawn, name=analysis.name, title=title, text=text)


def table(frame: pd.DataFrame, caption: str = "") -> Table:
    """A table of any DataFrame, with its index unless that only counts the rows."""
    counts = frame.index.names == [None] and pd.api.types.is_integer_dtype(frame.index)
    data = frame.reset_index(drop=counts).rename(columns=str)
    texts = data.map(lambda value: f"{value:.4g}" if isinstance(value, float) else value)
    words = (~data.dtypes.map(pd.api.types.is_numeric_dtype).astype(bool)).cummin().sum()
    return plain_table(caption, dict(texts.items()), data, text_columns=int(words))


def heatmap(
    matrix: pd.DataFrame, *, title: str, caption: str = "", centre: float | None = None
) -> Chart:
    """A heatmap of any DataFrame of numbers. Its index's and columns' names label the axes.

    `title` says what the numbers are. With a `centre`, lower values are red and higher ones blue.
    """
    y_title, x_title = (for_plotly(str(axis.name or "")) for axis in matrix.axes)
    y, x = ([for_plotly(str(label)) for label in axis] for axis in matrix.axes)
    title = for_plotly(title)
    cells = go.Heatmap(
        x=x,
        y=y,
        z=matrix.to_numpy(float),
        colorscale=SCALE,
        colorbar={"title": {"text": title, "side": "right"}, "thickness": 16},
        hovertemplate=f"{y_title or 'Row'}: %{{y}}<br>{x_title or 'Column'}: %{{x}}<br>"
        f"{title}: %{{z:.3f}}<extra></extra>",
    )
    if centre is not None:
        reach = (matrix - centre).abs().max(axis=None) or 1
        cells.update(colorscale="RdBu", zmin=centre - reach, zmax=centre + reach)
    figure = go.Figure(cells)
    axis = {"type": "category", "dtick": 1, "ticks": "", "showline": False, "automargin": True}
    figure.update_xaxes(title=x_title, **axis)
    figure.update_yaxes(title=y_title, autorange="reversed", **axis)
    if max(matrix.shape) <= 32:
        write_values(figure, "{:.2f}" if matrix.abs().max(axis=None) < 10 else "{:.3g}")
    width = 300 + len(x) * (34 if len(x) <= 32 else 16)
    figure = styled(figure, width, 160 + 26 * len(y), plot_bgcolor="#CCC")
    return Chart(figure, caption, matrix.rename(columns=str).reset_index(allow_duplicates=True))
