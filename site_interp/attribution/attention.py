"""Where does each head read? This module splits a head's score by the parts of the prompt.

`attribute_attention` splits each head's score into *cells*. There is one cell for each part that
the head runs *at* (the queries) and each part that it *reads* (the keys). `attention_cells.py` has
the formulas. `knock_out.py` has the exact test, which forbids that attention and measures what is
lost. In both, a positive number means that the attention helps the answer.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp import display
from site_interp.attribution.attention_cells import CHANNELS, EDIT, by_cell, hooks_with_values
from site_interp.attribution.behaviour import gradient_method, unpatched_runs, warn_if_all_zero
from site_interp.attribution.estimates import over_pairs
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.positions import texts_of_parts
from site_interp.attribution.result import example_frame
from site_interp.attribution.setup import Setup
from site_interp.data.heads import head_name
from site_interp.data.parts import FIRST
from site_interp.engine.attention_weights import has_sinks
from site_interp.engine.jobs import running
from site_interp.errors import OptionError, require_count

POINTS = 3


@dataclass(frozen=True, repr=False, eq=False)
class AttentionScores:
    """The result of `attribute_attention`. A score is positive where that attention helps."""

    cells: pd.DataFrame
    """The table of `to_frame`, with one more column: `attention_error` is the standard error of
    `attention`."""
    parts: dict[str, str]
    """The parts of the prompts, in order, each with its text in one prompt."""
    method: str
    """The method that gave the scores, which is `integrated` or `gradient`."""
    metric: str
    """The metric's name."""
    n: int
    """The number of pairs."""
    examples: pd.DataFrame
    """The first pair, with the columns of `Attribution.examples`."""
    rounding: str = ""
    """A warning about the noise of rounding if the model ran in bfloat16, and else no text."""

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each head, each part that it runs `at` and each part that it `reads`.

        Such a row is called a cell. The rows are sorted by absolute score, and have these columns:

        - `name`, `layer` and `head` say which head the cell belongs to.
        - `at` is the part whose tokens attend, and `reads` is the part that they attend to. Under
          an edit, the cell that reads `edit` holds what the edit itself changes in the head.
        - `attention` is the weight that a token of `at` gives to all tokens of `reads` in the clean
          run. It is a mean over the pairs that have the part `at`.
        - `score` is the cell's share of the head's score, and `error` is its standard error.
        - `by_pattern` is the share of `score` that arises because the head's attention pattern
          differs between the clean and the corrupt run. `by_value` is the rest, which arises
          because the values that the head reads differ.
        """
        return self.cells.drop(columns="attention_error")

    def by_head(self) -> pd.DataFrame:
        """Return a row for each head, which says where the head runs and what it reads.

        The row is the head's largest cell among those that have the sign of the head's score. It
        has the columns of `to_frame`, and `total` is the head's score, which is the sum of all its
        cells. The rows are sorted by absolute total.
        """
        return strongest_cells(self.to_frame(), ["name"])

    def __repr__(self) -> str:
        top = self.by_head().head(10)[["name", "at", "reads", "attention", "score", "total"]]
        table = top.to_string(index=False, float_format="{:z.3f}".format)
        return f"{self._title}\n{table}\n{self.rounding}".strip()

    def _repr_html_(self) -> str:
        top = self.by_head().head(10).round(3)
        return display.card(
            self._title, {}, display.table(list(top), top.to_numpy()) + self.rounding
        )

    @property
    def _title(self) -> str:
        return f"Where the top heads read ({self.method}, {self.metric}, {self.n} pairs)"


def strongest_cells(cells: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return each group's largest cell of the sign of the group's `total` score."""
    total = cells.groupby(by)["score"].transform("sum")
    ranked = cells.assign(total=total, _along=cells["score"] * np.sign(total))
    ranked = ranked.sort_values(["_along", "attention"], ascending=False, kind="stable")
    first = ranked.drop_duplicates(by).drop(columns="_along")
    return first.sort_values("total", key=abs, ascending=False, kind="stable", ignore_index=True)


def attribute_attention(
    model: TransformerBridge,
    pairs: Any,
    *,
    method: str | None = None,
    points: int = POINTS,
    check: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> AttentionScores:
    """Split each head's score by the part of the prompt that it runs at and the part that it reads.

        attribute_attention(model, pairs).by_head().head(10)

    All of a head's cells add up to the score that `attribute` gives it by the same method.

    Args:
        pairs: Pairs or a task, as for `attribute`.
        method: `integrated` or `gradient`, as for `attribute`. The default is `integrated`, but
            `gradient` under zero ablation.
        points: The number of runs over which `integrated` averages the gradient.
        check: False leaves out the warnings that the pairs do not show the behaviour.
        options: `metric`, `ablation`, `edit` and the other options of `attribute` that say what is
            run.
    """
    setup = Setup.of(options, "attribute_attention")
    method = gradient_method(method, setup.ablation)
    require_count("points", points)
    if method == "gradient" and setup.metric == "kl" and setup.direction == "noising":
        raise OptionError("kl has no gradient at the clean run. Choose another method or metric.")
    with (
        running(model, token_budget, progress),
        setup.experiment(model, pairs, hooks_with_values) as experiment,
    ):
        parts = texts_of_parts(experiment)
        runs = unpatched_runs(model, experiment, check)
        cells = attention_cells(experiment, points if method == "integrated" else 0)
    warn_if_all_zero(torch.tensor(cells["score"].to_numpy()), runs)
    examples = example_frame(experiment.cases[:1], experiment.prompter)
    about = method, experiment.metric.name, len(runs), examples, experiment.rounding
    return AttentionScores(cells, parts, *about)


def attention_cells(
    experiment: Experiment, points: int, layers: range | None = None
) -> pd.DataFrame:
    """Return `AttentionScores.cells`. The experiment must keep values by `hooks_with_values`."""
    model = experiment.model
    layers = layers or range(model.cfg.n_layers)
    parts = experiment.parts()
    if has_sinks(model) and not parts[0].startswith(FIRST):  # a sink counts as a first token
        parts = [FIRST, *parts]
    tables = over_pairs(
        model, experiment, "Splitting scores", by_cell, points, parts, layers, runs=max(points, 1)
    )
    means, errors = (dict(zip(CHANNELS, table.numpy(), strict=True)) for table in tables)
    attention, attention_error = _where_there(means, errors, len(experiment.cases))
    is_possible = ((attention > 0) | (means["score"] != 0)).any(axis=(0, 1))
    index = np.nonzero(np.broadcast_to(is_possible, attention.shape))
    layer = index[0] + layers.start
    frame = pd.DataFrame(
        {
            "name": list(map(head_name, layer.tolist(), index[1].tolist())),
            "layer": layer,
            "head": index[1],
            "at": np.array(parts)[index[2]],
            "reads": np.array([*parts, EDIT])[index[3]],
            "attention": attention[index],
            "score": means["score"][index] + 0.0,
            "error": errors["score"][index],
            "by_pattern": means["by_pattern"][index] + 0.0,
            "by_value": means["by_value"][index] + 0.0,
            "attention_error": attention_error[index],
        }
    )
    return frame.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)


def _where_there(
    means: dict[str, np.ndarray], errors: dict[str, np.ndarray], n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the attention's mean and error over just the pairs that have the part `at`."""
    share = means["is_there"].clip(min=1 / n)
    mean = means["attention"] / share
    squares = (errors["attention"] ** 2 * (n - 1) + means["attention"] ** 2) / share
    others = np.round(share * n) - 1
    return mean, np.sqrt((squares - mean**2).clip(min=0) / np.where(others, others, np.nan))
