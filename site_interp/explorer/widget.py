"""Pick a task, click a head, and try the chosen heads on an input."""

import functools
import html
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go

from site_interp.data.heads import HeadCard, head_name, parse_head
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.engine.generation import generate
from site_interp.errors import SiteError, TaskError
from site_interp.methods.request import Failed
from site_interp.runs.run import Run
from site_interp.studies.heads.cards import head_card
from site_interp.studies.heads.sparse import ShortList
from site_interp.viz.heads import card as card_plot
from site_interp.viz.style import RED, SCALE, styled


class Explorer(widgets.VBox):
    """A layer × head map of α, the card of the head that is clicked, and the model's answer.

        Explorer(run, tasks)                                    # the dense fits
        Explorer(run, tasks, studies.short_lists(run, tasks))   # and the sparse ones and lists

    The controls `task`, `fit`, `head`, `threshold` and `text` can be set from code through their
    `value`, and `card` holds the numbers on show.
    """

    def __init__(
        self,
        run: Run,
        tasks: Sequence[Task],
        short_lists: Mapping[str, ShortList | Failed] | None = None,
    ) -> None:
        self._run = run
        self._tasks = by_name(tasks)
        dense = {n: fit for n, fit in run.injections(tasks).items() if isinstance(fit, Injection)}
        if not dense:
            raise TaskError(f"No task has a fit to explore: {run.failures}")
        lists = {
            n: found for n, found in (short_lists or {}).items() if isinstance(found, ShortList)
        }
        fits = {
            "sparse": {name: found.fit for name, found in lists.items()},
            "short list": {name: found.injection for name, found in lists.items()},
            "dense": dense,
        }
        self._fits = {name: by_task for name, by_task in fits.items() if by_task}
        layers, heads = next(iter(dense.values())).alpha.shape
        names = [head_name(layer, head) for layer in range(layers) for head in range(heads)]
        narrow = {"layout": {"width": "220px"}}
        self.task = widgets.Dropdown(options=list(dense), description="Task")
        self.fit = widgets.Dropdown(options=list(self._fits), description="Fit", **narrow)
        self.head = widgets.Dropdown(options=names, description="Head", **narrow)
        self.threshold = widgets.FloatSlider(
            0.5, min=0, max=1, step=0.01, description="α above", continuous_update=False
        )
        self.text = widgets.Text(description="Input", continuous_update=False)
        self.answer = widgets.HTML()
        self.status = widgets.HTML()
        self._prompt = widgets.HTML()
        self.card: HeadCard | None = None
        self.map = _empty_map()
        self._card = go.FigureWidget()
        self._busy = False
        rows = [[self.task, self.fit, self.head], [self.threshold, self.text]]
        top, trial = map(widgets.HBox, rows)
        super().__init__([top, self.map, trial, self.answer, self.status, self._card, self._prompt])

        self.map.data[0].on_click(self._clicked)
        shown = (self._draw_map, self._show_answer, self._show_card)
        everything = (self._settle_fit, self._start_task, *shown)
        for control, steps in (
            (self.task, everything),
            (self.fit, (self._settle_fit, *shown)),
            (self.head, (self._draw_map, self._show_card)),
            (self.threshold, (self._draw_map, self._show_answer)),
            (self.text, (self._show_answer,)),
        ):
            control.observe(functools.partial(self._update, steps), "value")
        self._update(everything)

    @property
    def injection(self) -> Injection:
        """The task's embedding, injected hard into the heads above the threshold."""
        return self._shown.replace(alpha=self._shown.alpha > self.threshold.value)

    @property
    def _shown(self) -> Injection:
        return self._fits[self.fit.value][self.task.value]

    def _update(self, steps: Sequence[Callable[[], None]], change: Any = None) -> None:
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
            self.status.value = f'<span style="color:{RED}">{html.escape(message)}</span>'

    def _clicked(self, trace: Any, points: Any, state: Any) -> None:
        if points.xs:
            self.head.value = head_name(int(points.xs[0]), int(points.ys[0]))

    def _settle_fit(self) -> None:
        if self.task.value not in self._fits[self.fit.value]:
            self.fit.value = "dense"
            raise TaskError(f"{self.task.value} has no short list here, so its dense fit is shown.")

    def _start_task(self) -> None:
        self.text.value = self._tasks[self.task.value].items("valid")[0].input
        self.head.value = self._shown.top(1).heads()[0]

    def _draw_map(self) -> None:
        alpha = self._shown.alpha
        chosen = self.injection.alpha.nonzero()
        layer, head = parse_head(self.head.value, *alpha.shape)
        heatmap, dots, frame = self.map.data
        with self.map.batch_update():
            heatmap.z = alpha.T.tolist()
            dots.x, dots.y = chosen.T.tolist()
            frame.x = [layer + side for side in (-0.5, 0.5, 0.5, -0.5, -0.5)]
            frame.y = [head + side for side in (-0.5, -0.5, 0.5, 0.5, -0.5)]
            self.map.update_xaxes(range=[-0.5, alpha.shape[0] - 0.5])
            self.map.update_yaxes(range=[-0.5, alpha.shape[1] - 0.5])

    def _show_answer(self) -> None:
        self.answer.value = ""
        run = self._run
        chosen = self.injection
        options: dict[str, Any] = {"token_budget": run.token_budget, "progress": False}
        injected, plain = (
            html.escape(generate(run.model, [self.text.value], injection, **options)[0])
            for injection in (chosen, chosen.top(0))
        )
        self.answer.value = (
            f"With the {len(chosen.heads())} dotted heads: <b><code>{injected}</code></b> &emsp; "
            f"With none: <code>{plain}</code>"
        )

    def _show_card(self) -> None:
        self.card = None
        self._card.data = []
        self._prompt.value = ""
        tasks = list(self._tasks.values())
        fits = self._fits[self.fit.value]
        self.card = head_card(self._run, tasks, self.task.value, self.head.value, fits=fits)
        figure = card_plot.head_card(self.card)
        self._card.layout = figure.layout
        self._card.add_traces(figure.data)
        self._prompt.value = card_plot.attention_text(self.card)


def _empty_map() -> go.FigureWidget:
    heatmap = go.Heatmap(
        colorscale=SCALE,
        zmin=0,
        zmax=1,
        colorbar={"title": "α", "thickness": 14},
        hovertemplate="Head: L%{x}H%{y}<br>α: %{z:.3f}<extra></extra>",
    )
    dots = go.Scatter(mode="markers", marker={"color": "black", "size": 4}, hoverinfo="skip")
    frame = go.Scatter(mode="lines", line={"color": RED, "width": 3}, hoverinfo="skip")
    figure = go.FigureWidget([heatmap, dots, frame])
    figure.update_xaxes(title="Layer", fixedrange=True).update_yaxes(title="Head", fixedrange=True)
    return styled(figure, 860, 270, showlegend=False, margin={"l": 60, "r": 20, "t": 15, "b": 45})
