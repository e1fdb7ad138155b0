"""Click a cell of the transfer heatmap, see the heads to blame, and restore them."""

import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
import torch

from site_interp import display
from site_interp.data.cards import HeadCard
from site_interp.data.heads import head_name
from site_interp.data.scoring import Scorer
from site_interp.data.task import Example, Task, by_name
from site_interp.edits.injection import Injection
from site_interp.engine.generation import generate
from site_interp.engine.questions import untrained
from site_interp.errors import OptionError, TaskError
from site_interp.explorer.figures import LiveFigure
from site_interp.explorer.maps import HeadMap, Labels
from site_interp.explorer.panel import KIND, PART, WRAPPING, Panel
from site_interp.explorer.task_labels import ABOUT_MARKS, alpha_cells, mark_roles, task_labels
from site_interp.runs.run import Run
from site_interp.runs.store import Trial
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import sound, successes
from site_interp.studies.blame import explain_transfer
from site_interp.studies.short_lists import DEFAULT
from site_interp.studies.task_cards import head_card
from site_interp.studies.transfer import cross_task, with_donors
from site_interp.viz.charts import RED
from site_interp.viz.tables import for_plotly
from site_interp.viz.transfer import transfer_chart

_BLAMED = 10
_BLAME = "<br>Blame: %{customdata:.3f}"
_ABOUT_ANSWERS = (
    "These are test inputs, and those that only the task's own α gets right come first. ✓ marks "
    "the exact answer. (✓) marks an answer that only starts with it, which the accuracy counts as "
    "right."
)
_INPUTS = 4
_SHOWN_CHARACTERS = 40


class TransferExplorer(Panel):
    """Explore the transfer heatmap. A click on a cell shows the heads to blame for its result.

        TransferExplorer(run, tasks)

    The explorer opens on the cell that loses the most accuracy. In both tasks' maps, the ten most
    blamed heads have a ring. A head that is restored has the task's own α in place of the donor's,
    and has a dot.

    The maps mark each head's role, and can be coloured by kind or by the part that is read.

    The controls `task`, `donor`, `head`, `colour`, `switch` and `token` can be set from code
    through their `value`. `restore.click()` restores the ringed heads, and `reset.click()` undoes
    every switch. `blame`, `answers` and `card` hold the numbers on show.
    """

    def __init__(self, run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> None:
        self._run = run
        self._search = search
        self._fits = successes(run.injections(tasks))
        self._tasks = {name: task for name, task in by_name(tasks).items() if name in self._fits}
        if len(self._tasks) < 2:
            raise TaskError(f"Transfer needs two tasks that have a fit. {run.failures or ''}")
        self._names = list(self._tasks)
        scores = cross_task(run, list(self._tasks.values()))
        task, donor = _worst_cell(scores)
        self.heatmap = _heatmap(scores, self._names)
        self.heatmap.data[0].on_click(self._cell_clicked)
        shape = self._fits[task].alpha.shape
        self._restored = torch.zeros(shape, dtype=torch.bool)
        self._make_controls(shape, "Restore this head", alpha_cells(_BLAME), "α")
        self.donor_map = HeadMap.of(alpha_cells(_BLAME), shape[0], shape[1], layers_down=False)
        self.donor_map.data[0].on_click(self._clicked)
        ring = {"symbol": "circle-open", "size": 16, "color": RED, "line": {"width": 3}}
        for figure in (self.map, self.donor_map):
            figure.add_scatter(mode="markers", marker=ring, hoverinfo="skip")
            figure.update_layout(margin_t=35, title={"x": 0.07, "font_size": 14})
        self._figures += [self.heatmap, self.donor_map]
        self.task = widgets.Dropdown(options=self._names, value=task, description="Task")
        self.donor = widgets.Dropdown(options=self._names, value=donor, description="α from")
        self.restore = widgets.Button(description="Restore the ringed")
        self.blame = pd.DataFrame()
        self.answers = pd.DataFrame()
        self._finding = widgets.HTML()
        self._explanation = widgets.VBox(
            [
                self._finding,
                self.map,
                self.donor_map,
                widgets.HBox(
                    [self.head, self.colour, self.switch, self.restore, self.reset], **WRAPPING
                ),
                self.answer,
                self._about_head,
            ]
        )
        cell = widgets.HBox([self.task, self.donor, self.status])
        super().__init__([self.heatmap, cell, self._explanation])

        changed = (self._draw_maps, self._show_answers)
        self._watch(self.task, self._open_cell)
        self._watch(self.donor, self._open_cell)
        self._watch(self.head, self._draw_maps, self._show_card)
        self._watch(self.colour, self._draw_maps)
        self._watch(self.switch, self._switch, *changed)
        self._on_click(self.reset, self._restored.zero_, *changed)
        self._on_click(self.restore, self._restore_blamed, *changed)
        self._update([self._open_cell])

    @property
    def injection(self) -> Injection:
        """The task's embedding with the donor's α, except that restored heads have their own α."""
        own = self._fits[self.task.value]
        return own.replace(
            alpha=own.alpha.where(self._restored, self._fits[self.donor.value].alpha)
        )

    def _cell_clicked(self, trace: Any, points: Any, state: Any) -> None:
        def choose() -> None:
            names = {for_plotly(name): name for name in self._names}
            if points.xs[0] not in names:
                raise OptionError("The control is no task's α. Click another column.")
            self.task.value = names[points.ys[0]]
            self.donor.value = names[points.xs[0]]
            self._open_cell()

        if points.xs:
            self._update([choose])

    def _open_cell(self) -> None:
        """Explain the chosen cell. The last explanation is hidden first, in case this one fails."""
        self._explanation.layout.visibility = "hidden"
        task = self._tasks[self.task.value]
        donor = self._tasks[self.donor.value]
        x = self._names.index(donor.name)
        y = self._names.index(task.name)
        outline = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
        self.heatmap.layout.shapes[-1].update(outline)
        self.blame = explain_transfer(self._run, task, donor, self._search, sizes=[_BLAMED])
        self._restored.zero_()
        self.head.value = self.blame["name"][0]
        self._finding.value = _finding(self.blame)
        self._examples = self._telling_examples(task)
        self._fixed_answers = {
            "own": self._answers_under(self._fits[task.name]),
            "donor": self._answers_under(self.injection),
        }
        self._mark(self.map, "The task's own α", task.name)
        self._mark(self.donor_map, "The donor's α", donor.name)
        self._draw_maps()
        self._show_answers()
        self._show_card()
        self._explanation.layout.visibility = None

    def _telling_examples(self, task: Task) -> list[Example]:
        """Return some test items, with those first that only the task's own α gets right."""
        fit = self._fits[task.name]
        donor = self.donor.value
        mixed = sound(
            with_donors(task, fit, {donor: self._fits[donor]}, self._tasks.values())[donor]
        )
        own, borrowed = self._run.score([Trial(task, fit), Trial(task, mixed)])["correct"]
        order = np.argsort(~(own & ~borrowed), kind="stable")
        asked = untrained(task, "test", [mixed]).test
        return [asked[i] for i in order[:_INPUTS]]

    def _switch(self) -> None:
        self._restored[self._place] = self.switch.value

    def _restore_blamed(self) -> None:
        for row in self.blame.head(_BLAMED).itertuples():
            self._restored[row.layer, row.head] = True

    def _draw_maps(self) -> None:
        self._draw(self._fits[self.task.value].alpha, self._restored)
        by = self.colour.value
        labels = self._labels(by, self.donor.value) if by in (KIND, PART) else None
        self.donor_map.draw(self._fits[self.donor.value].alpha, self._restored, self._place, labels)

    def _labels(self, by: str, name: str = "") -> Labels:
        name = name or self.task.value
        return task_labels(by, self._run, self._tasks[name], self._fits[name])

    def _mark(self, figure: HeadMap, title: str, name: str) -> None:
        mark_roles(figure, self._run, self._tasks[name], self._search)
        ringed = self.blame.head(_BLAMED)
        blame = self.blame.pivot(index="head", columns="layer", values="blame")
        with figure.batch_update():
            figure.layout.title.text = for_plotly(f"{title}: {name}")
            figure.data[0].customdata = blame.to_numpy().tolist()
            figure.data[-1].x = ringed["layer"].tolist()
            figure.data[-1].y = ringed["head"].tolist()

    def _answers_under(self, injection: Injection) -> list[str]:
        inputs = [example.input for example in self._examples]
        options: dict[str, Any] = {"token_budget": self._run.token_budget, "progress": False}
        return generate(self._run.model, inputs, injection, **options)

    def _show_answers(self) -> None:
        self.answer.value = ""
        heads = [head_name(*head) for head in self._restored.nonzero().tolist()]
        restored = self._answers_under(self.injection) if heads else self._fixed_answers["donor"]
        self.answers = pd.DataFrame(self._examples).assign(**self._fixed_answers, restored=restored)
        lines = []
        for text, expected, *answers in self.answers.itertuples(index=False):
            scorer = Scorer.of(self._tasks[self.task.value], expected)
            marked = [
                f"{_verdict(scorer, x)} {display.shortened(x, _SHOWN_CHARACTERS)}" for x in answers
            ]
            lines.append((display.shortened(text, _SHOWN_CHARACTERS), expected, *marked))
        header = ["Input", "Expected", "Own α", "Donor's α", f"With {len(heads)} restored"]
        self.answer.value = _ABOUT_ANSWERS + display.table(header, lines)

    def _make_card(self) -> HeadCard:
        """Make the head's card under the donor's α.

        The card compares the larger of the two tasks' gates at this head with a shut gate.
        """
        own = self._fits[self.task.value]
        alpha = self._fits[self.donor.value].alpha
        alpha[self._place] = max(alpha[self._place], own.alpha[self._place])
        which = list(self._tasks.values()), self.task.value, self.head.value
        injected = own.replace(alpha=alpha)
        return head_card(
            self._run, *which, fit_name="donor's", injected=injected, search=self._search
        )


def _verdict(scorer: Scorer, answer: str) -> str:
    if scorer.exact(answer):
        return "✓"
    return "(✓)" if scorer.correct(answer) else "✗"


def _worst_cell(scores: pd.DataFrame) -> tuple[str, str]:
    """Return the task and the donor, off the diagonal, with the largest loss of accuracy."""
    is_own = scores["task"] == scores["alpha_from"]
    own = scores[is_own].set_index("task")["accuracy"]
    loss = scores["task"].map(own) - scores["accuracy"]
    worst = scores.loc[loss[~is_own].fillna(-1).idxmax()]
    return worst["task"], worst["alpha_from"]


def _heatmap(scores: pd.DataFrame, names: list[str]) -> LiveFigure:
    figure = LiveFigure(transfer_chart(scores, "accuracy", names).figure)
    outline = {"line": {"color": RED, "width": 3}, "fillcolor": "rgba(0,0,0,0)", "opacity": 1}
    figure.add_shape(type="rect", **outline)
    return figure.update_xaxes(fixedrange=True).update_yaxes(fixedrange=True)


def _finding(blame: pd.DataFrame) -> str:
    last = blame.dropna(subset="accuracy").iloc[-1]
    top = blame.head(last["rank"])
    heads = ", ".join(f"{row.name} ({row.role})" for row in top.itertuples())
    return (
        f"<b>{html.escape(last['task'])}</b> scores {last['own_accuracy']:.0%} with its own α, and "
        f"{last['donor_accuracy']:.0%} with that of <b>{html.escape(last['donor'])}</b>. Restoring "
        f"the {len(top)} ringed heads gives <b>{last['accuracy']:.0%}</b>, and as many random ones "
        f"{last['random']:.0%} ({last['n']} test items).<br>Most blamed first: {heads}. "
        f"{ABOUT_MARKS}"
    )
