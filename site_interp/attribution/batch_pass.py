"""One forward pass over some runs of a batch: its tokens, their replacements, and its outcome."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from site_interp.attribution.sequences import Sequences
from site_interp.edits.batch import Placed
from site_interp.engine.rows import Logits
from site_interp.engine.tree import Pass
from site_interp.models.hook_points import HEADS, MLP_OUT, NamedHook, hooked
from site_interp.models.shortcuts import all_of, mlp_only_at, unembedding_only

if TYPE_CHECKING:
    from site_interp.attribution.batch import Batch

COMPONENT_POINTS = (HEADS, MLP_OUT)
Key = tuple[int, str]
"""A layer, and a point in it."""
Value = Float[Tensor, "token part width"]
"""An activation with a row for each token. A part is a head, and other points have one part."""
Values = dict[Key, Value]
Keep = Callable[..., None]
"""Called as `keep(key, activation)`, it stores the activation of a pass's tokens."""


def by_part(x: Float[Tensor, "lane width ..."]) -> Float[Tensor, "cell part width"]:
    return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])


class Outcome(NamedTuple):
    """What a metric reads of some runs."""

    logits: Logits
    """The logits after each prompt's last token."""
    answers: Float[Tensor, " run"]
    """The weighted log-probability of each run's whole answers, if its case has any."""

    @classmethod
    def of(cls, by_case: Mapping[int, tuple[Tensor, ...]]) -> "Outcome":
        """Join each case's logits and answers, in the order of the cases."""
        return cls(*map(torch.stack, zip(*(by_case[i] for i in sorted(by_case)), strict=True)))

    def at(self, runs: Sequence[int]) -> "Outcome":
        return Outcome(self.logits[list(runs)], self.answers[list(runs)])


@dataclass(frozen=True, repr=False)  # TransformerLens writes out the repr of every hook
class BatchPass:
    """One forward pass of a batch. A *cell* is one place in it, which holds one token."""

    batch: "Batch"
    sequences: Sequences
    forward: Pass
    run: Int[np.ndarray, " cell"]
    """The number of each cell's run, among those that were asked for."""
    token: Int[np.ndarray, " cell"]
    """The number of each cell's token, in `sequences`."""
    keys: Int[np.ndarray, "lane key"]
    """The token that each key belongs to. That holds for all keys only in a pass `from_start`."""
    edit_hooks: list[NamedHook]

    @cached_property
    def placed(self) -> Placed:
        """`token`, for hooks."""
        return Placed(torch.from_numpy(self.token))

    @cached_property
    def read(self) -> Int[np.ndarray, " read"]:
        """The cells whose logits a metric reads. The prompts' last tokens come first."""
        tokens = self.token[: self.forward.layout.count]
        after = self.sequences.after[tokens]
        counted = self.sequences.counted[tokens]
        return np.concatenate([np.flatnonzero(counted & own) for own in (after == 0, after > 0)])

    @cached_property
    def _ends(self) -> Int[np.ndarray, " run"]:
        return self.read[self.sequences.after[self.token[self.read]] == 0]

    @property
    def cases(self) -> list[int]:
        """The case of each run whose prompt ends in this pass."""
        return self.sequences.owner[self.token[self._ends]].tolist()

    @property
    def runs(self) -> list[int]:
        """The number of each run whose prompt ends in this pass."""
        return self.run[self._ends].tolist()

    @cached_property
    def replaceable(self) -> Placed:
        """Whether each cell can be replaced. A token without a partner keeps its own values."""
        return Placed(torch.from_numpy(self.batch.source_rows[self.token] >= 0))

    def where_replaceable(self, change: Value) -> Value:
        """Return a change with zeros in the cells that cannot be replaced."""
        if self.replaceable.tensor.all():
            return change
        return change * self.replaceable.on(change)[:, None, None]

    @cached_property
    def _source_rows(self) -> Placed:
        return Placed(torch.from_numpy(self.batch.source_rows[self.token].clip(min=0)))

    def keep(self, values: Values, key: Key, x: Tensor, hook: Any = None) -> None:
        """Store an activation of this pass's cells among the `values` of all tokens."""
        x = by_part(x)
        if key not in values:
            values[key] = x.new_zeros(len(self.sequences), *x.shape[1:])
        values[key][self.placed.on(x)] = x

    def own(self, key: Key) -> Value:
        """Return the unpatched base run's value in each cell."""
        values = self.batch.own.values[key]
        return values[self.placed.on(values)]

    def replacement(self, key: Key) -> Value:
        """Return the value that would replace it, in each cell that is `replaceable`."""
        if key not in self.batch.source:  # under zero ablation
            values = self.batch.own.values[key]
            return values.new_zeros(len(self.token), *values.shape[1:])
        values = self.batch.source[key]
        return values[self._source_rows.on(values)]

    def projected(self, key: Key, project: Callable[[Value], Tensor]) -> Value:
        """Return a layer's output projection of the replacement of its z, in each cell.

        `key` is the layer and a name for `project`. The batch keeps the result under that key.
        """
        layer, _ = key
        source = self.batch.source
        if (layer, HEADS) not in source:
            return project(self.replacement((layer, HEADS)))[:, None]
        if key not in source:
            source[key] = project(source[layer, HEADS])[:, None]
        return self.replacement(key)

    @cached_property
    def read_cells(self) -> Int[Tensor, " read"]:
        """`read`, on the model's device."""
        return torch.from_numpy(self.read).to(self.batch.tree.device)

    @property
    def edits_inside_mlps(self) -> bool:
        """Whether an edit has hooks that expect every token to go through an MLP."""
        return self.batch.experiment.runs_whole or any(".mlp." in n for n, _ in self.edit_hooks)

    def trimmed(self) -> AbstractContextManager[None]:
        """Return a context in which the end of the model computes only what is read."""
        batch = self.batch
        contexts = []
        if not self.edits_inside_mlps:
            last = batch.model.blocks[-1]
            contexts.append(mlp_only_at(last, self.read_cells, len(self.read) > 0))
        if batch.experiment.reads_only_answers and not self.edit_hooks:
            tokens = {token for case in batch.cases for token in (*case.answers, *case.wrongs)}
            contexts.append(unembedding_only(batch.model, sorted(tokens)))
        return all_of(contexts)

    def outcome(self, after: Sequence[NamedHook] = (), before: Sequence[NamedHook] = ()) -> Outcome:
        """Run the pass. The hooks run after, or before, the hooks of any edit."""
        with hooked(self.batch.model, [*before, *self.edit_hooks, *after]):
            return self.bare_outcome()

    def bare_outcome(self) -> Outcome:
        """Run the pass under the hooks that are on already, which must include `edit_hooks`."""
        logits = self.forward.logits(self.read).float()
        count = len(self._ends)
        self.batch.count_runs(count)
        if not self.batch.experiment.metric.reads_whole_answers:
            return Outcome(logits, logits.new_zeros(count))
        rows, targets, weights = (placed.on(logits) for placed in self._answer_tokens)
        return Outcome(logits[:count], weights @ logits.log_softmax(-1)[rows, targets])

    @cached_property
    def _answer_tokens(self) -> list[Placed]:
        """The logits' row that predicts each answer token, that token's id, and its weights."""
        row_of = {(self.run[cell], self.token[cell]): row for row, cell in enumerate(self.read)}
        entries: dict[tuple[int, int], Any] = defaultdict(lambda: np.zeros(len(self._ends), "f"))
        for number, end in enumerate(self._ends):
            case = self.sequences.owner[self.token[end]]
            continuations = self.batch.cases[case].continuations
            for tokens, weight in self.batch.cases[case].endings:
                for place, target in enumerate(tokens):
                    # Every token is read in the first sequence that has the tokens before it.
                    branch = [own[:place] for own in continuations].index(tokens[:place])
                    first = self.sequences.first[self.sequences.of_case[case]]
                    token = self.token[end] + first[branch] - first[0] + place
                    entries[row_of[self.run[end], token], target][number] += weight
        rows, targets = torch.tensor(list(entries)).T
        weights = torch.from_numpy(np.stack(list(entries.values()), axis=1))
        return [Placed(rows), Placed(targets), Placed(weights)]
