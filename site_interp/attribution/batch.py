"""Some pairs on one prefix tree, with their unpatched runs, ready to be run under any hooks.

Up to their first difference the two prompts have the same activations, so those tokens are computed
once and never patched. A batch makes its unpatched runs when it is built. Every later pass can then
read any of their values.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from site_interp.attribution.batch_pass import (
    COMPONENT_POINTS,
    BatchPass,
    Keep,
    Outcome,
    Values,
)
from site_interp.attribution.sequences import Sequences
from site_interp.edits.batch import TokenMap
from site_interp.engine.cases import Case, chunks
from site_interp.engine.rows import Variants
from site_interp.engine.tree import NO_PATH, PrefixTree, tree_size
from site_interp.models.hook_points import BLOCK_IN, NamedHook, hook_name
from site_interp.models.shortcuts import note_block_outputs

if TYPE_CHECKING:
    from site_interp.attribution.experiment import Experiment


def component_hooks(one_pass: BatchPass, keep: Keep) -> list[NamedHook]:
    """Return hooks that keep every head's z and every MLP's output."""
    keys = itertools.product(range(one_pass.batch.model.cfg.n_layers), COMPONENT_POINTS)
    return [(hook_name(*key), partial(keep, key)) for key in keys]


class Unpatched(NamedTuple):
    """One side's run, as the model makes it."""

    outcome: Outcome
    values: Values


class Batch:
    """Some cases of an experiment, whose shared starts lie in one tree."""

    def __init__(self, experiment: "Experiment", cases: Sequence[Case]) -> None:
        self.experiment = experiment
        self.cases = cases
        self.model = experiment.model
        note_block_outputs(self.model)  # now, before any pass takes a shortcut
        self.base = experiment.base
        self.other_side = "corrupt" if self.base == "clean" else "clean"
        self.sides = {side: Sequences(cases, side) for side in ("clean", "corrupt")}
        self.tokens = self.sides[self.base]
        """The tokens of the run that is changed."""
        self._edits = {side: Variants(self.model, {0: e}) for side, e in experiment.edits.items()}
        resamples = experiment.ablation == "resample"
        shares = resamples and all(edit.shares_prefix(0) for edit in self._edits.values())
        prefixes = [case.clean[: case.shared_length if shares else 0] for case in cases]
        self._room = max(2 * experiment.batch_tokens, *(case.size for case in cases))
        self.tree = PrefixTree(self.model, tree_size(prefixes) + self._room)
        self._paths = self.tree.prefill(prefixes)

        starts = np.array(list(map(len, prefixes)))
        self.may_differ = self.tokens.position >= starts[self.tokens.owner]
        """Whether each base token lies past the shared start."""

        self.count_runs: Callable[[int], object] = int
        """Is told how many runs have ended, after each pass."""
        self.own = self._unpatched(self.base)
        self.other = self._unpatched(self.other_side) if resamples else None
        self.source: Values = experiment.means
        """The values that replace the base run's."""
        self.source_rows = self.tokens.kinds(experiment.longest_prompt)
        """Each base token's row in `source`. A token with −1 has no partner, and is never
        replaced."""
        if self.other:
            self.source = self.other.values
            self.source_rows = self.tokens.partners(self.sides[self.other_side])

    def release(self) -> None:
        """Free the batch's memory now, before the next batch is built."""
        self.tree.pool.stores.clear()
        for run in filter(None, (self.own, self.other)):
            run.values.clear()

    @contextmanager
    def counted_in(self, bar: Any) -> Iterator[None]:
        """Move a progress bar on by each run that ends in the block."""
        self.count_runs = bar.update
        try:
            yield
        finally:
            self.count_runs = int

    @property
    def clean(self) -> Outcome:
        """The outcome of the unpatched clean run."""
        return self.other.outcome if self.other and self.base == "corrupt" else self.own.outcome

    def metric(self, outcome: Outcome, cases: Sequence[int] | None = None) -> Float[Tensor, " run"]:
        """Return the metric of some runs, of the cases with these numbers or else of all."""
        metric = self.experiment.metric
        if metric.reads_whole_answers:
            return metric.sign * outcome.answers
        numbers = list(range(len(self.cases)) if cases is None else cases)
        clean = self.clean.logits[numbers] if metric.reads_clean_logits else None
        return metric(outcome.logits, [self.cases[i] for i in numbers], clean)

    def passes(
        self,
        cases: Sequence[int] | None = None,
        *,
        side: str | None = None,
        gradients: bool = False,
        most_tokens: int | None = None,
        from_start: bool = False,
    ) -> Iterator[BatchPass]:
        """Yield passes that make one run of each of these cases, by default of every case.

        Args:
            side: The prompts to run. By default they are the base prompts.
            gradients: Make passes that are small enough for a backward pass, and cut no run.
            most_tokens: Put no more tokens into a pass, unless one run has more.
            from_start: Run the shared start too, so that its tokens pass the hooks.
        """
        sequences = self.sides[side or self.base]
        paths = [NO_PATH] * len(self.cases) if from_start else self._paths
        widths = [
            len(sequences.tokens[own[0]]) - len(path)
            for own, path in zip(sequences.of_case, paths, strict=True)
        ]
        needs_rows = self._edits[sequences.side].needs_rows
        by_width = defaultdict(list)
        for run, case in enumerate(range(len(self.cases)) if cases is None else cases):
            size = widths[case] * len(sequences.of_case[case])
            by_width[widths[case] if needs_rows else None].append(_Run(run, case, size))
        for width, runs in by_width.items():
            for some in chunks(runs, min(self._room, most_tokens or self._room)):
                with self.tree.scratch():
                    yield from self._passes_of(some, sequences, paths, width, gradients)

    def _passes_of(
        self,
        runs: list["_Run"],
        sequences: Sequences,
        paths: Sequence[np.ndarray],
        width: int | None,
        gradients: bool,
    ) -> Iterator[BatchPass]:
        starts = []
        additions = []
        numbers = []
        for run in runs:
            start = len(paths[run.case])
            for sequence in sequences.of_case[run.case]:
                starts.append(paths[run.case])
                additions.append(sequences.tokens[sequence][start:])
                numbers.append(sequences.first[sequence] + start + np.arange(len(additions[-1])))
        sizes = [run.size for run in runs]
        is_uncut = gradients or self.experiment.metric.reads_whole_answers
        first_slot = self.tree.used
        _, passes = self.tree.extend(
            starts, additions, width=width, gradients=gradients, uncut=sizes if is_uncut else None
        )
        tokens = np.concatenate(numbers)
        run_of = np.repeat([run.number for run in runs], sizes)
        given = np.array([case.given for case in self.cases])
        for forward in passes:
            token = tokens[forward.layout.cells]
            after_prompt = sequences.after[token] + given[sequences.owner[token]]
            hooks = self._edits[sequences.side].hooks(TokenMap(np.zeros_like(token), after_prompt))
            run = run_of[forward.layout.cells].ravel()
            keys = tokens[np.maximum(forward.layout.keys - first_slot, 0)]
            yield BatchPass(self, sequences, forward, run, token.ravel(), keys, hooks)

    def _unpatched(self, side: str) -> Unpatched:
        values: Values = {}
        outcomes: dict[int, tuple[Tensor, ...]] = {}

        for one_pass in self.passes(side=side):
            keeping = partial(one_pass.keep, values)
            layers = range(self.model.cfg.n_layers if side == self.base else 0)
            # A later run may start at any block, from its input as it was before any edit.
            before = [(hook_name(i, BLOCK_IN), partial(keeping, (i, BLOCK_IN))) for i in layers]
            outcome = one_pass.outcome(self.experiment.watch(one_pass, keeping), before)
            outcomes.update(zip(one_pass.cases, zip(*outcome, strict=True), strict=True))
        return Unpatched(Outcome.of(outcomes), values)


class _Run(NamedTuple):
    number: int
    case: int
    size: int
    """The number of the run's tokens after the shared start."""
