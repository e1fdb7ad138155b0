"""This module draws a clickable map of all heads, which is coloured by a number or by a label."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float
from torch import Tensor

from site_interp.data.heads import KINDS, main_kinds
from site_interp.data.parts import TASK_PARTS
from site_interp.explorer.figures import LiveFigure
from site_interp.viz.charts import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, styled, tick_step
from site_interp.viz.tables import for_plotly

Labels = np.ndarray
"""A text for each [layer, head]. An empty text is no label."""
_LABEL_COLOURS = (
    BLUE,
    ORANGE,
    GREEN,
    PINK,
    SKY,
    "#F0E442",
    "#8C564B",
    GREY,
    "#7FCEB9",
    "#B9A6DB",
    "#EAAE7F",
)
_MARKS = ("triangle-up", "triangle-down")
_HEAT, _DOTS, _FRAME, _FIRST_MARK = range(4)  # These are the numbers of a map's traces.


class HeadMap(LiveFigure):
    """A map of all heads.

    Its traces are the cells, the dots, the frame of the chosen head, and two kinds of mark.
    """

    @classmethod
    def of(cls, cells: go.Heatmap, layers: int, heads: int, layers_down: bool) -> "HeadMap":
        """Make an empty map. With `layers_down` it has a row for each layer, and else a column."""
        quiet: dict[str, Any] = {"mode": "markers", "hoverinfo": "skip"}
        edge = {"color": "white", "width": 1}
        dots = go.Scatter(marker={"color": "black", "size": 5, "line": edge}, **quiet)
        frame = go.Scatter(mode="lines", line={"color": RED, "width": 3}, hoverinfo="skip")
        shape = {"color": "white", "size": 8, "line": {"color": "black", "width": 1}}
        marks = [go.Scatter(marker=shape | {"symbol": symbol}, **quiet) for symbol in _MARKS]
        figure = cls([cells, dots, frame, *marks])
        figure._layers_down = layers_down
        figure._usual = {key: cells[key] for key in ("colorscale", "zmin", "zmax", "hovertemplate")}
        figure._bar = cells.colorbar.to_plotly_json()
        layer_axis = {"title": "Layer", "fixedrange": True, "dtick": 1 + layers // 40}
        head_axis = {"title": "Head", "fixedrange": True, "range": [-0.5, heads - 0.5]}
        if layers_down:
            figure.update_xaxes(**head_axis, dtick=1)
            figure.update_yaxes(**layer_axis, range=[layers - 0.5, -0.5])
            side = 28 if max(heads, layers) <= 16 else 16
            size = max(460, 210 + side * heads), max(270, 60 + side * layers)
        else:
            figure.update_xaxes(**layer_axis, range=[-0.5, layers - 0.5])
            figure.update_yaxes(**head_axis, dtick=tick_step(heads))
            size = 860, 270
        return styled(figure, *size, showlegend=False, margin={"l": 60, "r": 20, "t": 15, "b": 45})

    def head_at(self, x: int, y: int) -> tuple[int, int]:
        """Return the (layer, head) that is drawn at a point of the map."""
        return (y, x) if self._layers_down else (x, y)

    def draw(
        self,
        values: Float[Tensor, "layer head"],
        dotted: Bool[Tensor, "layer head"],
        chosen: tuple[int, int],
        labels: Labels | None = None,
    ) -> None:
        """Colour the heads by their values, or by `labels` if those are given."""
        x, y = self.head_at(*chosen)
        cells = self.data[_HEAT]
        with self.batch_update():
            if labels is None:
                cells.update(self._usual, z=self._laid_out(values.numpy()).tolist())
                cells.colorbar = self._bar
            else:
                self._colour_by(self._laid_out(labels))
            self._put(_DOTS, dotted.numpy())
            self.data[_FRAME].x = [x + side for side in (-0.5, 0.5, 0.5, -0.5, -0.5)]
            self.data[_FRAME].y = [y + side for side in (-0.5, -0.5, 0.5, 0.5, -0.5)]

    def mark(self, notes: Labels, marked: Sequence[Bool[np.ndarray, "layer head"]]) -> None:
        """Give each head a note in its hover, and put ▲ on the first set and ▼ on any second."""
        with self.batch_update():
            self.data[_HEAT].text = np.vectorize(for_plotly)(self._laid_out(notes)).tolist()
            for number, heads in enumerate(marked):
                self._put(_FIRST_MARK + number, heads, shift=-0.27)

    def _laid_out(self, by_head: np.ndarray) -> np.ndarray:
        return by_head if self._layers_down else by_head.T

    def _put(self, trace: int, heads: Bool[np.ndarray, "layer head"], shift: float = 0) -> None:
        y, x = np.nonzero(self._laid_out(heads))
        self.data[trace].x = (x + shift).tolist()
        self.data[trace].y = (y + (shift if self._layers_down else -shift)).tolist()

    def _colour_by(self, labels: Labels) -> None:
        colour_of = {"": "#EEEEEE"} | _label_colours(labels)
        names = list(colour_of)
        colours = colour_of.values()
        bands = [(end / len(names), x) for i, x in enumerate(colours) for end in (i, i + 1)]
        cells = self.data[_HEAT]
        head = "L%{y}H%{x}" if self._layers_down else "L%{x}H%{y}"
        cells.update(
            z=np.vectorize(names.index)(labels).tolist(),
            hovertext=np.vectorize(for_plotly)(labels).tolist(),
            hovertemplate=f"Head: {head}<br>%{{hovertext}}<br>%{{text}}<extra></extra>",
            colorscale=bands,
            zmin=-0.5,
            zmax=len(names) - 0.5,
        )
        texts = [for_plotly(name) or "none" for name in names]
        cells.colorbar = {"tickvals": list(range(len(names))), "ticktext": texts, "thickness": 14}


def _label_colours(labels: Labels) -> dict[str, str]:
    """Give each label a colour. A kind, or a task's part, has the same colour on every map."""
    present = list(pd.Series(labels[labels != ""]).value_counts().index)
    known = [kind.replace("_", " ") for kind in KINDS], TASK_PARTS
    order = next((names for names in known if set(present) <= set(names)), present)
    colours = zip(order, itertools.cycle(_LABEL_COLOURS))
    return {name: colour for name, colour in colours if name in present}


def kind_labels(kinds: pd.DataFrame) -> Labels:
    """Return each head's main kind, from the table of `head_kinds`."""
    mains = [main_kinds(row) for row in kinds[list(KINDS)].to_dict("records")]
    labels = np.array([own[0].replace("_", " ") if own else "" for own in mains], dtype=object)
    return labels.reshape(kinds["layer"].nunique(), -1)
