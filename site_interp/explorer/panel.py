"""What all explorers have: a map of heads, a set of dotted ones, a card, and a line for errors."""

import copy
import functools
import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch
import traitlets
from jaxtyping import Bool, Float
from torch import Tensor

from site_interp.data.heads import HeadCard, PairCard, head_name, parse_head
from site_interp.errors import SiteError
from site_interp.viz.charts import RED, styled
from site_interp.viz.heads import attention_text, card_figure

Step = Callable[[], object]
NARROW = {"layout": {"width": "220px"}}

# anywidget gives a widget's code two seconds to load, and after that drops every message to it.
# plotly's 5 MB can take longer. So this small module loads in its place, and fetches plotly's
# when a figure is first drawn, once for the page. All figures read it from one unseen widget, since
# a reloaded page must fetch every widget's state at once.
LOADER = """
export default {
  async render(view) {
    const holder = await view.model.widget_manager.get_model(view.model.get("_plotly_holder"));
    globalThis.siteInterpPlotly ??= import(
      URL.createObjectURL(new Blob([holder.get("value")], { type: "text/javascript" }))
    );
    const widget = (await globalThis.siteInterpPlotly).default();
    widget.initialize(view);
    return widget.render(view);
  },
};
"""


class Panel(widgets.VBox):
    """A subclass makes its own controls, and says with `_watch` what each one sets off."""

    _layers_down = False
    """Whether the map has a row a layer, as an attribution's has. A map of α has a column."""

    def _make_controls(self, shape: Iterable[int], switch: str, heatmap: go.Heatmap) -> None:
        self._shape = tuple(shape)
        layers, heads = self._shape
        names = [head_name(layer, head) for layer in range(layers) for head in range(heads)]
        self.head = widgets.Dropdown(options=names, description="Head", **NARROW)
        self.switch = widgets.Checkbox(description=switch, indent=False, **NARROW)
        self.reset = widgets.Button(description="Switch all back")
        self.answer = widgets.HTML()
        self.status = widgets.HTML()
        self.map = empty_map(heatmap, layers, heads, self._layers_down)
        self.card: HeadCard | PairCard | None = None
        self._card = LiveFigure()
        self._prompt = widgets.HTML()
        self._busy = False
        self._figures = [self.map, self._card]
        self.map.data[0].on_click(self._clicked)

    @property
    def _place(self) -> tuple[int, int]:
        """The layer and number of the head whose card is shown."""
        return parse_head(self.head.value, *self._shape)

    def _watch(self, control: widgets.Widget, *steps: Step) -> None:
        control.observe(functools.partial(self._update, steps), "value")

    def _on_reset(self, *steps: Step) -> None:
        self.reset.on_click(functools.partial(self._update, steps))

    def _update(self, steps: Sequence[Step], change: Any = None) -> None:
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
                    # A figure that is still loading misses plotly's messages, and must not wait
                    # for its state until a slow step has ended.
                    for figure in self._figures:
                        figure.keep_for_reload()
        finally:
            self._busy = False
            self.status.value = f'<span style="color:{RED}">{html.escape(message)}</span>'

    def _clicked(self, trace: Any, points: Any, state: Any) -> None:
        if points.xs:
            x, y = int(points.xs[0]), int(points.ys[0])
            self.head.value = head_name(y, x) if self._layers_down else head_name(x, y)

    def _draw(
        self, values: Float[Tensor, "layer head"], dotted: Bool[Tensor, "layer head"]
    ) -> None:
        self.switch.value = bool(dotted[self._place])
        self._draw_on(self.map, values, dotted)

    def _draw_on(
        self,
        figure: "LiveFigure",
        values: Float[Tensor, "layer head"],
        dotted: Bool[Tensor, "layer head"],
    ) -> None:
        layer, head = self._place
        x, y = head, layer
        if not self._layers_down:
            x, y = layer, head
            values, dotted = values.T, dotted.T
        heatmap, dots, frame = figure.data[:3]
        with figure.batch_update():
            heatmap.z = values.tolist()
            dots.y, dots.x = torch.nonzero(dotted).T.tolist()
            frame.x = [x + side for side in (-0.5, 0.5, 0.5, -0.5, -0.5)]
            frame.y = [y + side for side in (-0.5, -0.5, 0.5, 0.5, -0.5)]

    def _show_card(self) -> None:
        """The last card goes first, so that it does not stay if the new one fails."""
        self.card = None
        self._card.data = []
        self._prompt.value = ""
        self.card = self._make_card()
        figure = card_figure(self.card)
        self._card.layout = figure.layout
        self._card.add_traces(figure.data)
        self._prompt.value = attention_text(self.card)

    def _make_card(self) -> HeadCard | PairCard:
        raise NotImplementedError


@functools.cache
def _plotly_code() -> widgets.Label:
    return widgets.Label(str(go.FigureWidget._esm))


class LiveFigure(go.FigureWidget):
    _esm = LOADER
    _plotly_holder = traitlets.Unicode().tag(sync=True)

    @traitlets.default("_plotly_holder")
    def _id_of_holder(self) -> str:
        if _plotly_code().comm is None:  # the user has closed all widgets
            _plotly_code.cache_clear()
        return _plotly_code().model_id

    def keep_for_reload(self) -> None:
        """plotly sends changes as messages, and a reloaded page gets only the state set here."""
        self._widget_layout = copy.deepcopy(self._layout_obj._props)
        self._widget_data = copy.deepcopy(self._data)


def empty_map(heatmap: go.Heatmap, layers: int, heads: int, layers_down: bool) -> LiveFigure:
    marker = {"color": "black", "size": 5, "line": {"color": "white", "width": 1}}
    dots = go.Scatter(mode="markers", marker=marker, hoverinfo="skip")
    frame = go.Scatter(mode="lines", line={"color": RED, "width": 3}, hoverinfo="skip")
    figure = LiveFigure([heatmap, dots, frame])
    layer_axis = {"title": "Layer", "fixedrange": True, "dtick": 1 + layers // 40}
    head_axis = {"title": "Head", "fixedrange": True, "range": [-0.5, heads - 0.5]}
    if layers_down:
        figure.update_xaxes(**head_axis, dtick=1)
        figure.update_yaxes(**layer_axis, range=[layers - 0.5, -0.5])
        side = 28 if max(heads, layers) <= 16 else 16
        size = max(420, 170 + side * heads), max(270, 60 + side * layers)
    else:
        figure.update_xaxes(**layer_axis, range=[-0.5, layers - 0.5])
        figure.update_yaxes(**head_axis)
        size = 860, 270
    return styled(figure, *size, showlegend=False, margin={"l": 60, "r": 20, "t": 15, "b": 45})
