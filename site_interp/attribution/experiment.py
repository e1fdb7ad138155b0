"""An experiment: all that decides the runs on some pairs, but for what is replaced in them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Batch, component_hooks
from site_interp.attribution.batch_pass import Values
from site_interp.data.heads import rounding_note
from site_interp.data.pairs import Pairs
from site_interp.data.parts import CONTINUATION, ordered_parts
from site_interp.data.prompts import without_replacement
from site_interp.edits.batch import Placed
from site_interp.edits.interventions import Intervention, runs_alone
from site_interp.engine.cases import Case, chunks, require_names
from site_interp.engine.pair_metrics import PairMetric, logit_diff
from site_interp.engine.token_budget import batch_tokens, current_budget
from site_interp.models.bridges import model_dtype
from site_interp.models.hook_points import BLOCK_IN, NamedHook
from site_interp.models.packing import packed_weights
from site_interp.models.placement import dtype_name
from site_interp.models.tokens import Prompter

_REPAYS_PACKING = 500  # tokens of pairs
_MOST_PAIRS = 128  # in one batch


@dataclass(frozen=True)
class Experiment:
    """`Setup.experiment` makes one. It is a context, whose end frees the batch that it holds."""

    model: TransformerBridge
    prompter: Prompter
    pairs: Pairs
    cases: Sequence[Case]
    """The pairs as tokens."""
    metric: PairMetric
    ablation: str
    base: str
    """The side whose run is changed: `clean` or `corrupt`."""
    edits: dict[str, Intervention | None]
    """The edit under which each side runs."""
    averaged: Sequence[Case]
    """The cases that mean ablation takes its means over, which `at` leaves as they are."""
    watch: Callable[..., list[NamedHook]] = component_hooks
    """Gives the hooks by which an unpatched run keeps the values that can be replaced."""
    reads_all_logits: bool = False
    """Whether the job reads more of a patched run's logits than the metric does, as KL does."""
    is_ungrouped: bool = False
    """Whether each query head has keys and values of its own, as edges need."""
    means: Values = field(default_factory=dict)
    """Under mean ablation, these have a row for each of `Sequences.kinds`."""
    _held: dict[tuple[int, ...], Batch] = field(default_factory=dict)
    _exits: ExitStack = field(default_factory=ExitStack, init=False)

    def __enter__(self) -> "Experiment":
        if sum(case.size for case in self.cases) >= _REPAYS_PACKING:
            self._exits.enter_context(packed_weights(self.model.blocks))
        return self

    def __exit__(self, *error: object) -> None:
        self._release()
        self._exits.close()

    @property
    def reads_only_answers(self) -> bool:
        """Whether a patched run is read only at the logits of its answers and wrong answers."""
        is_difference = self.metric.function is logit_diff and not self.metric.reads_whole_answers
        return is_difference and not self.reads_all_logits

    @property
    def direction(self) -> int:
        """A score is how much worse noising makes the metric, or how much better denoising does."""
        return self.metric.sign * (-1 if self.base == "clean" else 1)

    @property
    def has_two_inputs(self) -> bool:
        """Whether the replacements come from other prompts."""
        return self.ablation == "resample" and self.cases[0].pair.corrupt is not None

    @property
    def runs_whole(self) -> bool:
        """Whether nothing may be skipped, as an edit's later hook may use what an earlier saw."""
        return runs_alone(self.edits[self.base])

    @property
    def batch_tokens(self) -> int:
        return batch_tokens(self.model, self.is_ungrouped)

    @property
    def longest_prompt(self) -> int:
        return max(len(case.clean) for case in self.averaged)

    @property
    def shape(self) -> tuple[int, int]:
        """The layers, and the components of each: its heads and its MLP."""
        return self.model.cfg.n_layers, self.model.cfg.n_heads + 1

    @property
    def rounding(self) -> str:
        """A warning about the noise of rounding, if the model runs in 16 bits."""
        return rounding_note(dtype_name(model_dtype(self.model)))

    def parts(self) -> list[str]:
        """Return the parts that the prompts have."""
        require_names(self.cases)
        parts = ordered_parts(case.line_up for case in self.cases)
        is_continued = any(case.continuations != [()] for case in self.cases)
        return [*parts, CONTINUATION] if is_continued else parts

    def at(self, numbers: Sequence[int]) -> "Experiment":
        """Return the experiment on the pairs with these numbers alone."""
        cases = [self.cases[i] for i in numbers]
        return dataclasses.replace(self, pairs=self.pairs.at(numbers), cases=cases)

    def watching(self, watch: Callable[..., list[NamedHook]], **changes: Any) -> "Experiment":
        """Return a new experiment on the same pairs, whose unpatched runs keep other values."""
        return dataclasses.replace(self, watch=watch, means={}, _held={}, **changes)

    def sample(self, count: int, seed: int) -> "Experiment":
        """Return the experiment on up to `count` of its pairs, drawn at random."""
        total = len(self.cases)
        return self.at(sorted(without_replacement(total, min(count, total), seed, "sample")))

    def batches(self) -> Iterator[Batch]:
        """Yield the pairs in batches. Asking for a batch ends the use of the one before it.

        The latest batch is kept. So where all pairs fit into one, its unpatched runs are made once.
        """
        if self.ablation == "mean" and not self.means:
            self.means.update(self._means())
        yield from self._batches_of(self.cases)

    def _batches_of(self, cases: Sequence[Case]) -> Iterator[Batch]:
        for some in chunks(cases, self.batch_tokens, _MOST_PAIRS):
            key = (current_budget(), *map(id, some))
            if key not in self._held:
                self._release()
                self._held[key] = Batch(self, some)
            yield self._held[key]

    def portions(self) -> Iterator[tuple[Batch, Sequence[int]]]:
        """Yield batches, each with the numbers that this experiment's pairs have in it.

        If the latest batch holds all of the pairs, and perhaps others, no new batch is made.
        """
        for (budget, *held), batch in list(self._held.items()):
            numbers = {case: number for number, case in enumerate(held)}
            if budget == current_budget() and all(id(case) in numbers for case in self.cases):
                yield batch, [numbers[id(case)] for case in self.cases]
                return
        for batch in self.batches():
            yield batch, range(len(batch.cases))

    def drawn(self, size: int, seed: int, step: str) -> Iterator[tuple[Batch, Sequence[int]]]:
        """Draw pairs for one step of a fit, and yield their `portions`.

        The token budget decides how the pairs are batched, and never which they are.
        """
        if len(chunks(self.cases, self.batch_tokens, _MOST_PAIRS)) == 1:
            next(self.portions())  # one batch then serves every step
        total = len(self.cases)
        return self.at(without_replacement(total, min(total, size), seed, step)).portions()

    def _means(self) -> Values:
        """Return the mean of each value over the clean prompts, for each kind of token."""
        count = self.longest_prompt + max(case.size for case in self.averaged)
        sums: Values = {}
        counts = torch.zeros(count)
        for batch in self._batches_of(self.averaged):
            counted = torch.from_numpy(batch.tokens.counted)
            kinds = torch.from_numpy(batch.source_rows)
            counts += torch.bincount(kinds[counted], minlength=count)
            size = int(kinds.max()) + 1
            members = Placed(((torch.arange(size)[:, None] == kinds) & counted).float())
            for key, x in batch.own.values.items():
                if key[1] != BLOCK_IN:
                    if key not in sums:
                        sums[key] = x.new_zeros(count, *x.shape[1:], dtype=torch.float32)
                    sums[key][:size] += torch.tensordot(members.on(x), x.float(), dims=1)
        divisors = Placed(counts.clamp(min=1)[:, None, None])
        return {key: x / divisors.on(x) for key, x in sums.items()}

    def _release(self) -> None:
        for batch in self._held.values():
            batch.release()
        self._held.clear()
