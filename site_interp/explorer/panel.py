"""What both explorers have: a map of heads, a set of dotted ones, a card, and a line for errors."""

import functools
import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from site_interp.data.heads import head_name, parse_head
from site_interp.errors import SiteError
from site_interp.explorer.live_figure import LiveFigure
from site_interp.viz.style import RED, styled

Steps = Sequence[Callable[[], None]]
NARROW = {"layout": {"width": "220px"}}


class Panel(widgets.VBox):
    """A subclass makes its own controls, and says with `_watch` what each one sets off."""

    def _make_controls(self, shape: Iterable[int], switch: str, heatmap: go.Heatmap) -> None:
        layers, heads = self._shape = tuple(shape)
        names = [head_name(layer, head) for layer in range(layers) for head in range(heads)]
        self.head = widgets.Dropdown(options=names, description="Head", **NARROW)
        self.switch = widgets.Checkbox(description=switch, indent=False, **NARROW)
        self.answer = widgets.HTML()
        self.status = widgets.HTML()
        self.map = _empty_map(heatmap, layers, heads)
        self._card = LiveFigure()
        self._prompt = widgets.HTML()
        self._busy = False
        self.map.data[0].on_click(self._clicked)

    @property
    def _place(self) -> tuple[int, int]:
        """The layer and number of the head whose card is shown."""
        return parse_head(self.head.value, *self._shape)

    def _watch(self, control: widgets.Widget, *steps: Callable[[], None]) -> None:
        control.observe(functools.partial(self._update, steps), "value")

    def _update(self, steps: Steps, change: Any = None) -> None:
        """An error in a widget's callback would be lost, so it is shown."""
        if self._busy:  # a step has set another control
            return
        self._busy = True
        self.status.value = "<i>Working…</i>"
        message = ""
        try:
            for step in steps:
                try:
                    step()
                except SiteError as error:
                    message = str(error)
        finally:
            self._busy = False
            for figure in (self.map, self._card):
                figure.keep_for_reload()
            self.status.value = f'<span style="color:{RED}">{html.escape(message)}</span>'

    def _clicked(self, trace: Any, points: Any, state: Any) -> None:
        if points.xs:
            self.head.value = head_name(int(points.xs[0]), int(points.ys[0]))

    def _draw(
        self, values: Float[Tensor, "layer head"], dotted: Bool[Tensor, "layer head"]
    ) -> None:
        layer, head = self._place
        self.switch.value = bool(dotted[layer, head])
        heatmap, dots, frame = self.map.data
        with self.map.batch_update():
            heatmap.z = values.T.tolist()
            dots.x, dots.y = torch.nonzero(dotted).T.tolist()
            frame.x = [layer + side for side in (-0.5, 0.5, 0.5, -0.5, -0.5)]
            frame.y = [head + side for side in (-0.5, -0.5, 0.5, 0.5, -0.5)]

    def _draw_card(self, figure: go.Figure | None = None, prompt: str = "") -> None:
        """With no figure, it is cleared."""
        self._card.data = []
        self._prompt.value = prompt
        if figure is not None:
            self._card.layout = figure.layout
            self._card.add_traces(figure.data)


def _empty_map(heatmap: go.Heatmap, layers: int, heads: int) -> LiveFigure:
    marker = {"color": "black", "size": 5, "line": {"color": "white", "width": 1}}
    dots = go.Scatter(mode="markers", marker=marker, hoverinfo="skip")
    frame = go.Scatter(mode="lines", line={"color": RED, "width": 3}, hoverinfo="skip")
    figure = LiveFigure([heatmap, dots, frame])
    figure.update_xaxes(
        title="Layer", fixedrange=True, range=[-0.5, layers - 0.5], dtick=1 + layers // 40
    )
    figure.update_yaxes(title="Head", fixedrange=True, range=[-0.5, heads - 0.5])
    return styled(figure, 860, 270, showlegend=False, margin={"l": 60, "r": 20, "t": 15, "b": 45})
