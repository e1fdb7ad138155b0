"""What all explorers have: a map of heads, a set of dotted heads, a card, and a line of status."""

import functools
import html
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
from jaxtyping import Bool, Float
from torch import Tensor

from site_interp.data.cards import HeadCard, quoted
from site_interp.data.heads import head_name, parse_head
from site_interp.errors import SiteError
from site_interp.explorer.figures import LiveFigure
from site_interp.explorer.maps import HeadMap, Labels
from site_interp.progress import progress_to
from site_interp.viz.cards import attention_text, head_card
from site_interp.viz.charts import RED

Step = Callable[[], object]
NARROW = {"layout": {"width": "220px"}}
WRAPPING = {"layout": {"flex_flow": "row wrap"}}
KIND = "kind"
PART = "part that is read"
# An explorer is taller than the window, so its status stays in the window's corner.
_BADGE = (
    '<div style="position:fixed;bottom:40px;right:30px;z-index:1000;padding:4px 12px;'
    'background:#FFF3CD;color:#222;border:1px solid #E69F00">{}</div>'
)


class Panel(widgets.VBox):
    """The base class of the explorers.

    A subclass makes its own controls, and calls `_watch` to say which steps each control starts.
    """

    _layers_down = False
    """Whether the map has a row for each layer, as an attribution's map has. A map of α has a
    column for each layer."""

    def _make_controls(
        self, shape: Iterable[int], switch: str, cells: go.Heatmap, value: str
    ) -> None:
        """Make the shared controls.

        `switch` is the label of the checkbox, and `value` names what the map usually shows.
        """
        self._shape = tuple(shape)
        layers, heads = self._shape
        names = [head_name(layer, head) for layer in range(layers) for head in range(heads)]
        self.head = widgets.Dropdown(options=names, description="Head", **NARROW)
        self.colour = widgets.Dropdown(
            options=[value, KIND, PART], description="Colour by", **NARROW
        )
        self.token = widgets.Dropdown(description="From token")
        self.switch = widgets.Checkbox(description=switch, indent=False, **NARROW)
        self.reset = widgets.Button(description="Switch all back")
        self.answer = widgets.HTML()
        self.status = widgets.HTML()
        self.map = HeadMap.of(cells, layers, heads, self._layers_down)
        self.card: HeadCard | None = None
        self._card = LiveFigure()
        self._prompt = widgets.HTML()
        self._about_head = widgets.VBox([self._card, self.token, self._prompt])
        self._busy = False
        self._figures = [self.map, self._card]
        self.map.data[0].on_click(self._clicked)
        self._watch(self.token, self._shade_prompt)

    @property
    def _place(self) -> tuple[int, int]:
        """The layer and number of the head whose card is shown."""
        return parse_head(self.head.value, *self._shape)

    def _watch(self, control: widgets.Widget, *steps: Step) -> None:
        control.observe(functools.partial(self._update, steps), "value")

    def _on_click(self, button: widgets.Button, *steps: Step) -> None:
        button.on_click(functools.partial(self._update, steps))

    def _update(self, steps: Sequence[Step], change: Any = None) -> None:
        """Take the steps. An error in a widget's callback would be lost, so it is shown."""
        if self._busy:  # a step has set another control
            return
        self._busy = True
        self._show_progress("")
        message = ""
        try:
            for step in steps:
                try:
                    with progress_to(self._show_progress):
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

    def _show_progress(self, line: str) -> None:
        self.status.value = _BADGE.format(html.escape(f"Working… {line}"))

    def _clicked(self, trace: Any, points: Any, state: Any) -> None:
        if points.xs:
            self.head.value = head_name(*self.map.head_at(int(points.xs[0]), int(points.ys[0])))

    def _draw(
        self, values: Float[Tensor, "layer head"], dotted: Bool[Tensor, "layer head"]
    ) -> None:
        self.switch.value = bool(dotted[self._place])
        by_label = self.colour.value in (KIND, PART)
        self.map.draw(
            values, dotted, self._place, self._labels(self.colour.value) if by_label else None
        )

    def _show_card(self) -> None:
        """Show the head's card. The last card goes first, so that it does not stay on a failure."""
        self.card = None
        self._card.data = []
        self._card.layout.annotations = []
        self._prompt.value = ""
        self.card = self._make_card()
        figure = head_card(self.card)
        self._card.layout = figure.layout
        self._card.add_traces(figure.data)
        attention = self.card.attention
        self.token.options = [(f"{i}: {quoted(x)}", i) for i, x in enumerate(attention["token"])]
        self.token.value = self.card.attention_position
        self._shade_prompt()

    def _shade_prompt(self) -> None:
        if self.card is not None:
            query = self.token.value
            self._prompt.value = attention_text(
                self.card.attention["token"], self.card.pattern[query], query
            )

    def _make_card(self) -> HeadCard:
        raise NotImplementedError

    def _labels(self, by: str) -> Labels:
        """Return each head's kind, or the part that it reads."""
        raise NotImplementedError
