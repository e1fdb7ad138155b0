"""Pick a task, click a head, and try the chosen heads on an input."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from site_interp.data.cards import HeadCard
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.engine.generation import generate
from site_interp.errors import TaskError
from site_interp.explorer.maps import Labels
from site_interp.explorer.panel import NARROW, WRAPPING, Panel
from site_interp.explorer.task_labels import ABOUT_MARKS, alpha_cells, mark_roles, task_labels
from site_interp.methods.method import Failed
from site_interp.runs.run import Run
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import successes
from site_interp.studies.short_lists import DEFAULT, ShortList
from site_interp.studies.task_cards import head_card

_ABOUT_FITS = {
    "sparse": "SITE fitted with a penalty on open gates, so that few stay open.",
    "short list": "The few heads of a sparse fit that are enough for the task, each fully open.",
    "dense": "SITE fitted as usual. About half of the gates end up open.",
}


class Explorer(Panel):
    """Explore a layer × head map of α, with the clicked head's card and the model's answer.

        Explorer(run, tasks)                                    # the dense fits
        Explorer(run, tasks, studies.short_lists(run, tasks))   # and the sparse ones and lists

    The map marks each head's role, which `search` finds. It can be coloured by α, by each head's
    kind, or by the part of a few-shot prompt that each head reads.

    The controls `task`, `fit`, `head`, `colour`, `switch`, `threshold`, `text` and `token` can be
    set from code through their `value`. `card` holds the numbers on show, and `reset.click()`
    undoes every switch.
    """

    def __init__(
        self,
        run: Run,
        tasks: Sequence[Task],
        short_lists: Mapping[str, ShortList | Failed] | None = None,
        *,
        search: HeadSearch = DEFAULT,
    ) -> None:
        self._search = search
        self._run = run
        self._tasks = by_name(tasks)
        dense = successes(run.injections(tasks))
        if not dense:
            raise TaskError(f"No task has a fit to explore: {run.failures}")
        lists = successes(short_lists or {})
        fits = {
            "sparse": {name: found.fit for name, found in lists.items()},
            "short list": {name: found.injection for name, found in lists.items()},
            "dense": dense,
        }
        self._fits = {name: by_task for name, by_task in fits.items() if by_task}
        shape = next(iter(dense.values())).alpha.shape
        self._make_controls(shape, "Inject this head", alpha_cells(), "α")
        self.task = widgets.Dropdown(options=list(dense), description="Task")
        self.fit = widgets.Dropdown(options=list(self._fits), description="Fit", **NARROW)
        self.threshold = widgets.FloatSlider(
            0.5, min=0, max=1, step=0.01, description="α above", continuous_update=False
        )
        self.text = widgets.Text(description="Input", continuous_update=False)
        self._about = widgets.HTML()
        self._switched: dict[tuple[int, int], bool] = {}
        self._example = ""
        top = widgets.HBox([self.task, self.fit, self.head, self.colour, self.reset], **WRAPPING)
        trial = widgets.HBox([self.threshold, self.switch, self.text])
        super().__init__(
            [top, self._about, self.map, trial, self.status, self.answer, self._about_head]
        )

        shown = (self._draw_map, self._show_answer, self._show_card)
        everything = (self._switched.clear, self._settle_fit, self._start_task, self._mark, *shown)
        self._watch(self.task, *everything)
        self._watch(self.fit, self._switched.clear, self._settle_fit, *shown)
        self._watch(self.head, self._draw_map, self._show_card)
        self._watch(self.colour, self._draw_map)
        self._watch(self.threshold, self._switched.clear, *shown)
        self._watch(self.switch, self._switch, *shown)
        self._on_click(self.reset, self._switched.clear, *shown)
        self._watch(self.text, self._show_answer)
        self._update(everything)

    @property
    def injection(self) -> Injection:
        """The task's embedding, injected hard into the dotted heads.

        A head is dotted if its α is above the threshold, unless the user has switched it.
        """
        dotted = self._shown.alpha > self.threshold.value
        for head, value in self._switched.items():
            dotted[head] = value
        return self._shown.replace(alpha=dotted)

    @property
    def _shown(self) -> Injection:
        return self._fits[self.fit.value][self.task.value]

    def _switch(self) -> None:
        self._switched[self._place] = self.switch.value

    def _settle_fit(self) -> None:
        if self.task.value not in self._fits[self.fit.value]:
            self.fit.value = "dense"
            raise TaskError(f"{self.task.value} has no short list here, so its dense fit is shown.")

    def _start_task(self) -> None:
        """Put the new task's example in the input box, unless the user has typed there."""
        example = self._tasks[self.task.value].items("valid")[0].input
        if self.text.value in (self._example, ""):
            self.text.value = example
        self._example = example
        self.head.value = self._shown.top(1).heads()[0]

    def _mark(self) -> None:
        mark_roles(self.map, self._run, self._tasks[self.task.value], self._search)

    def _labels(self, by: str) -> Labels:
        return task_labels(by, self._run, self._tasks[self.task.value], self._shown)

    def _draw_map(self) -> None:
        self._about.value = f"<b>{self.fit.value.capitalize()}:</b> {_ABOUT_FITS[self.fit.value]} "
        self._about.value += f"Dotted heads are injected. {ABOUT_MARKS}"
        self._draw(self._shown.alpha, self.injection.alpha > 0)

    def _show_answer(self) -> None:
        self.answer.value = ""
        chosen = self.injection
        injected = self._answer_under(chosen)
        plain = self._answer_under(chosen.top(0))
        self.answer.value = (
            f"With the {len(chosen.heads())} dotted heads: <b><code>{injected}</code></b> &emsp; "
            f"With none: <code>{plain}</code>"
        )
        task = self._tasks[self.task.value]
        if expected := dict((*task.train, *task.valid, *task.test)).get(self.text.value):
            self.answer.value += f" &emsp; Expected: <code>{html.escape(expected)}</code>"

    def _answer_under(self, injection: Injection) -> str:
        options: dict[str, Any] = {"token_budget": self._run.token_budget, "progress": False}
        return html.escape(generate(self._run.model, [self.text.value], injection, **options)[0])

    def _make_card(self) -> HeadCard:
        return head_card(
            self._run,
            list(self._tasks.values()),
            self.task.value,
            self.head.value,
            fits=self._fits[self.fit.value],
            fit_name=self.fit.value,
            injected=self.injection,
            search=self._search,
        )
