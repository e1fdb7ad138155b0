"""This explorer shows the card of any head of an attribution, and ablates any set of heads."""

import html
from collections.abc import Iterable, Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp import display
from site_interp.attribution.ablation import ablated_answers, head_scores
from site_interp.attribution.attention import attribute_attention
from site_interp.attribution.attribute import SHOWN_HEADS, with_effects
from site_interp.attribution.cards import pair_card
from site_interp.attribution.kinds import head_kinds
from site_interp.attribution.positions import without_unusable_names
from site_interp.attribution.result import Attribution
from site_interp.data.cards import HeadCard
from site_interp.data.heads import (
    SCORE_MEANINGS,
    head_name,
    parse_head,
    score_columns,
    score_title,
)
from site_interp.data.parts import END
from site_interp.data.task import Task
from site_interp.engine.jobs import running
from site_interp.explorer.maps import Labels, kind_labels
from site_interp.explorer.panel import KIND, NARROW, WRAPPING, Panel
from site_interp.viz.charts import colour_bar, diverging

_ANSWERED_PAIRS = 16
_SHOWN_ANSWERS = 5
_READ_PAIRS = 32
_LEAST_SCORE = 0.03  # A head gets no label if its score is below this share of the highest.


class AttributionExplorer(Panel):
    """Show a layer × head map of an attribution, a head's card, and the answers under ablation.

        AttributionExplorer(model, pairs, si.attribute(model, pairs))

    The map can be coloured by score, by each head's kind, or by the part that each head reads.
    `marked` gives some heads a note, such as their published role. Those heads get a ▲, and the
    note shows when the mouse is over them. Under the card, one prompt is shaded by the head's
    attention from any token that you pick.

    The controls `head`, `colour`, `switch`, `top`, `pair`, `position` and `token` can be set from
    code through their `value`, and `ablate` chooses all the ablated heads at once. `reset.click()`
    switches all heads back. The top heads' exact effects are computed if the attribution has none.

    `card` holds the card on show. `answers` has a row for each of the first 16 pairs, with its
    `clean` prompt and its `answer`. Its columns `metric` and `token` hold the metric and the
    likeliest token of the model as it is, and `metric_ablated` and `token_ablated` hold them with
    the chosen heads ablated.
    """

    _layers_down = True

    def __init__(
        self,
        model: TransformerBridge,
        pairs: Any,
        found: Attribution,
        *,
        marked: Mapping[Any, str] | None = None,
    ) -> None:
        self._model = model
        self._labels_by: dict[str, Labels] = {}
        self._ablated = torch.zeros_like(head_scores(model, found), dtype=torch.bool)
        self._pairs, parts = _with_parts(model, pairs, found)
        if not found.patched.any():
            found = with_effects(model, self._pairs, found, SHOWN_HEADS)
        self._found = found
        title = score_title(found.method)
        heatmap = go.Heatmap(
            diverging(found.heads.abs().max().item()),
            colorbar=colour_bar(title, thickness=14),
            hovertemplate="Head: L%{y}H%{x}<br>" + title + ": %{z:+.3f}<br>%{text}<extra></extra>",
        )
        self._make_controls(found.heads.shape, "Ablate this head", heatmap, "score")
        notes = np.full(self._shape, "", dtype=object)
        for head, text in (marked or {}).items():
            notes[parse_head(head, *self._shape)] = text
        self.map.mark(notes, [notes != ""])
        self.head.value = head_name(*found.top(1)[0])
        self.top = widgets.BoundedIntText(
            0, max=found.heads.numel(), description="Ablate top", **NARROW
        )
        self.pair = widgets.BoundedIntText(
            1, min=1, max=len(found.runs), description="Pair", **NARROW
        )
        self.position = widgets.Dropdown(
            options=parts, value=END, description="From part", **NARROW
        )
        self.answers = pd.DataFrame()
        note = widgets.HTML(_how_to_read(found, bool(marked)))
        columns = score_columns(found.to_frame().dropna(subset="head").head(SHOWN_HEADS))
        highest = widgets.HTML(display.table(list(columns), zip(*columns.values(), strict=True)))
        controls = widgets.HBox(
            [self.head, self.colour, self.switch, self.top, self.pair, self.position, self.reset],
            **WRAPPING,
        )
        scores = widgets.HBox([self.map, highest], **WRAPPING)
        super().__init__([note, controls, self.status, scores, self.answer, self._about_head])

        changed = (self._draw_map, self._show_answers)
        self._watch(self.head, self._draw_map, self._show_card)
        self._watch(self.switch, self._switch, self._forget_top, *changed)
        self._watch(self.top, self._take_top, *changed)
        self._on_click(self.reset, self._ablated.zero_, self._forget_top, *changed)
        self._watch(self.colour, self._draw_map)
        self._watch(self.pair, self._show_card)
        self._watch(self.position, self._show_card)
        self._update((self._draw_map, self._show_answers, self._show_card))

    @property
    def ablated(self) -> list[str]:
        """The names of the ablated heads, such as `L9H9`. The map shows a dot on each of them."""
        return [head_name(*head) for head in self._ablated.nonzero().tolist()]

    def ablate(self, heads: Iterable[str | tuple[int, int]]) -> None:
        """Ablate these heads, and no others."""
        self._choose([parse_head(name, *self._shape) for name in heads])
        self._update((self._forget_top, self._draw_map, self._show_answers))

    def _forget_top(self) -> None:
        """Clear the control `top`, since the ablated heads are no longer the top ones."""
        self.top.value = 0

    def _choose(self, heads: Iterable[tuple[int, int]]) -> None:
        self._ablated[:] = False
        for head in heads:
            self._ablated[head] = True

    def _switch(self) -> None:
        self._ablated[self._place] = self.switch.value

    def _take_top(self) -> None:
        self._choose(self._found.top(self.top.value))

    def _draw_map(self) -> None:
        self._draw(self._found.heads, self._ablated)

    def _labels(self, by: str) -> Labels:
        if by not in self._labels_by:
            self._labels_by[by] = (
                kind_labels(head_kinds(self._model)) if by == KIND else self._parts_read()
            )
        return self._labels_by[by]

    def _parts_read(self) -> Labels:
        """Label each head whose score is large enough to tell by the part that it reads."""
        options = vars(self._found.setup).copy()
        options["limit"] = min(_READ_PAIRS, len(self._found.runs))
        heads = attribute_attention(self._model, self._pairs, check=False, **options).by_head()
        heads = heads[heads["total"].abs() >= _LEAST_SCORE * heads["total"].abs().max()]
        labels = np.full(self._shape, "", dtype=object)
        labels[heads["layer"], heads["head"]] = heads["reads"]
        return labels

    def _show_answers(self) -> None:
        self.answer.value = ""
        setup = self._found.setup
        rows = ablated_answers(self._model, self._pairs, setup, self._ablated, _ANSWERED_PAIRS)
        self.answers = rows
        changed = rows["token"] != rows["token_ablated"]
        shown = pd.concat([rows[changed], rows[~changed]]).head(_SHOWN_ANSWERS)
        lines = []
        for row in shown.itertuples():
            prompt = row.clean if len(row.clean) <= 70 else "…" + row.clean[-70:]
            lines.append((prompt, row.answer, repr(row.token), repr(row.token_ablated)))
        table = display.table(["Prompt", "Expected", "Likeliest token", "When ablated"], lines)
        self.answer.value = (
            f"On the first {len(rows)} pairs, {html.escape(self._found.metric)} is "
            f"{rows['metric'].mean():.3f} in the model as it is, and "
            f"<b>{rows['metric_ablated'].mean():.3f}</b> with the {len(self.ablated)} dotted heads "
            f"ablated. The likeliest token changes in {changed.sum()} of those pairs.{table}"
        )

    def _make_card(self) -> HeadCard:
        place = {"pair": self.pair.value - 1, "position": self.position.value}
        return pair_card(self._model, self._pairs, self._found, self.head.value, **place)


def _with_parts(model: TransformerBridge, pairs: Any, found: Attribution) -> tuple[Any, list[str]]:
    """Return the task or the loaded pairs, and the parts that attention can be shown from."""
    with running(model), found.setup.experiment(model, pairs, replaces=False) as given:
        experiment = without_unusable_names(given)
        in_clean = [
            part
            for part in experiment.parts()
            if any(case.line_up.tokens_at(part) for case in experiment.cases)
        ]
    return pairs if isinstance(pairs, Task) else experiment.pairs, in_clean


def _how_to_read(found: Attribution, has_marks: bool) -> str:
    signed = "Blue heads help the answer, and red ones work against it."
    text = signed if found.signed else "Darker heads matter more."
    ablation = html.escape(found.setup.ablation)
    text += f" Click a head for its card. Dotted heads are ablated ({ablation})."
    if has_marks:
        text += " A head with a ▲ has a note, which shows when the mouse is over it."
    for method in dict.fromkeys([found.method, "patch"]):
        text += f"<br><b>{score_title(method)}:</b> {SCORE_MEANINGS[method]}"
    return f"{text}<br>{found.rounding}"
