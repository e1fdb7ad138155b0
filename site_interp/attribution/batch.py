"""Some pairs on one prefix tree, ready to be run with any components replaced.

Up to their first difference the two prompts have the same activations, so those tokens are computed
once and never patched. A run that replaces nothing below some block starts at that block.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.batch import Placed, TokenMap
from site_interp.edits.interventions import Intervention
from site_interp.engine.cases import Case, chunks
from site_interp.engine.pair_metrics import PairMetric
from site_interp.engine.rows import Logits, Reading, Row, Variants, advance
from site_interp.engine.token_budget import current_budget
from site_interp.engine.tree import PrefixTree, tree_size
from site_interp.models.bridges import last_mlp_only_at, skipping_blocks
from site_interp.models.hook_points import BLOCK_IN, HEADS, MLP_OUT, NamedHook, hook_name, hooked
from site_interp.models.wiring import Key, Wiring

COMPONENT_POINTS = (HEADS, MLP_OUT)
Values = dict[Key, Float[Tensor, "token part width"]]
"""By layer and point, a row for each token. A part is a head; other points have one part."""


def columns(point: str) -> slice:
    """A point's components, among those of a layer."""
    return slice(0, -1) if point == HEADS else slice(-1, None)


def by_part(x: Float[Tensor, "lane width ..."]) -> Float[Tensor, "cell part width"]:
    return x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])


@dataclass(frozen=True)
class Experiment:
    """All that decides the runs, but for the components that are replaced."""

    model: TransformerBridge
    cases: Sequence[Case]
    metric: PairMetric
    ablation: str
    base: str
    """`clean` or `corrupt`."""
    edits: dict[str, Intervention | None]
    """Under which the `clean` and the `corrupt` prompts run."""
    means: Values = field(default_factory=dict)
    """For mean ablation, a row for each of `Batch.kinds`."""
    wiring: Wiring | None = None
    """Where edges are replaced, and not components. It says which values a run keeps."""

    @property
    def direction(self) -> int:
        """A score is how much worse noising makes the metric, or how much better denoising does."""
        return self.metric.sign * (-1 if self.base == "clean" else 1)

    @property
    def has_two_inputs(self) -> bool:
        """Whether the replacements come from other prompts."""
        return self.ablation == "resample" and self.cases[0].pair.corrupt is not None

    @property
    def shape(self) -> tuple[int, int]:
        return self.model.cfg.n_layers, self.model.cfg.n_heads + 1

    @property
    def fits_one_batch(self) -> bool:
        return len(chunks(self.cases, _batch_tokens())) == 1

    def batches(
        self, cases: Sequence[Case] | None = None, share: float = 1
    ) -> Generator["Batch", None, None]:
        """Each has at most that `share` of the usual tokens."""
        for some in chunks(self.cases if cases is None else cases, int(share * _batch_tokens())):
            batch = Batch(self, some)
            with batch.tree:
                yield batch


def _batch_tokens() -> int:
    """A batch holds several activations of each token, and so gets a share of the budget."""
    return current_budget() // 8


class Unpatched(NamedTuple):
    """A run of one side's prompts."""

    logits: Logits
    """At each prompt's last token."""
    values: Values


class BatchPass(NamedTuple):
    """One pass, and what stands in each of its places."""

    reading: Reading
    run: Int[Tensor, " cell"]
    """The number of the run, among those that were asked for."""
    token: Int[Tensor, " cell"]
    """The token's number among those of the batch's prompts that are not shared."""
    placed: Placed
    """`token`, for hooks."""
    edit_hooks: list[NamedHook]

    def of(self, values: Float[Tensor, "token part width"]) -> Float[Tensor, "cell part width"]:
        return values[self.placed.on(values)]

    def trimmed(self) -> AbstractContextManager[None]:
        """In it, the last MLP runs only at the tokens that are read."""
        if self.edit_hooks:  # which may lie inside that MLP, and expect every token there
            return nullcontext()
        cells = torch.from_numpy(self.reading.cells)
        return last_mlp_only_at(self.reading.forward.tree.model, cells)

    def logits(self, after: Sequence[NamedHook], before: Sequence[NamedHook] = ()) -> Logits:
        """Of the prompts that end in this pass. The hooks run after, or before, any edit's."""
        with hooked(self.reading.forward.tree.model, [*before, *self.edit_hooks, *after]):
            return self.reading.logits().float()


class Batch:
    """Some cases of an experiment, whose shared starts lie in one tree.

    Its tokens are those of the base prompts past their shared starts, numbered case after case.
    """

    def __init__(self, experiment: Experiment, cases: Sequence[Case]) -> None:
        self.experiment = experiment
        self.cases = cases
        self.model = experiment.model
        self.base = experiment.base
        self._edits = {side: Variants(self.model, {0: e}) for side, e in experiment.edits.items()}
        self._given = np.array([case.given for case in cases])
        self._starts = np.zeros(len(cases), dtype=int)
        edits_share = all(edit.shares_prefix(0) for edit in self._edits.values())
        if experiment.ablation == "resample" and edits_share:
            self._starts = np.array([case.shared_length for case in cases])
        self._lengths = {
            side: np.array([len(getattr(c, side)) for c in cases]) for side in self._edits
        }
        prefixes = [case.clean[:start] for case, start in zip(cases, self._starts, strict=True)]
        longest = max(int(lengths.max()) for lengths in self._lengths.values())
        self._room = max(current_budget() // 4, longest)
        self.tree = PrefixTree(self.model, tree_size(prefixes) + self._room)
        self._paths = self.tree.prefill(prefixes)

        counts = self._lengths[self.base] - self._starts
        self.owner = torch.from_numpy(np.arange(len(cases)).repeat(counts))
        """The case of each of the base prompts' tokens."""
        spans = zip(self._starts.tolist(), self._lengths[self.base].tolist(), strict=True)
        self.position = torch.cat([torch.arange(start, end) for start, end in spans])
        """Each token's place in its prompt."""

    @property
    def kinds(self) -> Int[Tensor, " token"]:
        """Tokens of one kind share a mean: a prompt's first, or else those as far from the end."""
        to_end = torch.from_numpy(self._lengths[self.base])[self.owner] - self.position
        return to_end.where(self.position > 0, 0)

    def passes(
        self, side: str, runs: Sequence[int], gradients: bool = False
    ) -> Iterator[BatchPass]:
        """Each run is the prompt of the case with that number."""
        sizes = self._lengths[side] - self._starts
        last_token = sizes.cumsum() - 1
        case_of = np.array(runs)
        edit = self._edits[side]
        done = 0
        while done < len(runs):
            count = int(np.searchsorted(sizes[case_of[done:]].cumsum(), self._room, side="right"))
            rows = []
            for number in range(done, done + count):
                case = runs[number]
                prompt = getattr(self.cases[case], side)
                rows.append(Row(case, number, prompt, path=self._paths[case]))
            with self.tree.scratch():
                for reading in advance(
                    self.tree, rows, needs_rows=edit.needs_rows, gradients=gradients
                ):
                    run = reading.tokens.variant.ravel()
                    after = reading.tokens.after
                    token = torch.from_numpy(last_token[case_of[run]] + after.ravel())
                    after_prompt = after + self._given[case_of[reading.tokens.variant]]
                    hooks = edit.hooks(TokenMap(np.zeros_like(after), after_prompt))
                    if self.experiment.wiring:
                        self.experiment.wiring.require_room_for(hooks, after.shape)
                    yield BatchPass(reading, torch.from_numpy(run), token, Placed(token), hooks)
            done += count

    def unpatched(self, side: str, *, keeps: bool = False, entries: bool = False) -> Unpatched:
        """One side's run. It `keeps` the values that can be replaced, and the blocks' `entries`."""
        size = int((self._lengths[side] - self._starts).sum())
        values: Values = {}
        logits: dict[int, Tensor] = {}

        def keep(one_pass: BatchPass, key: Key, x: Tensor, hook: Any = None) -> None:
            x = by_part(x)
            if key not in values:
                values[key] = x.new_empty(size, *x.shape[1:])
            values[key][one_pass.placed.on(x)] = x

        def hooks(one_pass: BatchPass, points: Sequence[str]) -> list[NamedHook]:
            keys = itertools.product(range(self.model.cfg.n_layers), points)
            return [(hook_name(*key), partial(keep, one_pass, key)) for key in keys]

        wiring = self.experiment.wiring
        for one_pass in self.passes(side, range(len(self.cases))):
            before = hooks(one_pass, [BLOCK_IN]) if entries else []  # as it is before any edit
            after = hooks(one_pass, COMPONENT_POINTS) if keeps else []
            if keeps and wiring:
                after = wiring.hooks(partial(keep, one_pass))
            logits.update(zip(one_pass.reading.items, one_pass.logits(after, before), strict=True))
        return Unpatched(torch.stack([logits[i] for i in range(len(self.cases))]), values)

    @cached_property
    def own(self) -> Unpatched:
        """The base run, with its components' values and each block's input. Edges need none."""
        keeps = self.experiment.wiring is None
        return self.unpatched(self.base, keeps=keeps, entries=keeps)

    @cached_property
    def _partners(self) -> Int[Tensor, " token"]:
        """The place in the other prompt that stands for each token, or −1."""
        places = []
        for case, start in zip(self.cases, self._starts.tolist(), strict=True):
            partners = dict(case.partners)
            if self.base == "corrupt":
                partners = {corrupt: clean for clean, corrupt in case.partners}
            places += [partners.get(i, -1) for i in range(start, len(getattr(case, self.base)))]
        return torch.tensor(places)

    @cached_property
    def _other(self) -> Unpatched:
        """The other prompts' run, with its values lined up with the base tokens."""
        side = "corrupt" if self.base == "clean" else "clean"
        logits, values = self.unpatched(side, keeps=True)
        starts = torch.from_numpy(self._starts)
        sizes = torch.from_numpy(self._lengths[side]) - starts
        row_of_place_0 = sizes.cumsum(0) - sizes - starts
        rows = Placed((row_of_place_0[self.owner] + self._partners).where(self._partners >= 0, 0))
        for key, x in values.items():
            values[key] = x[rows.on(x)]
        return Unpatched(logits, values)

    @cached_property
    def source(self) -> Values:
        """What replaces each base token's components."""
        if self.experiment.ablation == "resample":
            return self._other.values
        if self.experiment.ablation == "mean":
            kinds = Placed(self.kinds)
            return {key: x[kinds.on(x)] for key, x in self.experiment.means.items()}
        zero = torch.zeros(1, 1, 1, device=self.tree.device).expand(len(self.owner), 1, 1)
        return defaultdict(lambda: zero)

    @property
    def replaceable(self) -> Bool[Tensor, " token"]:
        """A token with no partner in the other prompt keeps its own values."""
        if self.experiment.ablation == "resample":
            return self._partners >= 0
        return torch.ones_like(self.owner, dtype=torch.bool)

    @cached_property
    def clean_logits(self) -> Logits:
        return self.own.logits if self.base == "clean" else self._other.logits

    def prepare(self) -> None:
        """Make the unpatched runs now. Inside another pass they would overwrite its tokens."""
        _ = self.source
        if self.experiment.wiring is None or self.experiment.metric.reads_clean_logits:
            _ = self.own

    @property
    def runs_whole(self) -> bool:
        """Whether no block may be skipped, as a later hook may use what an earlier one has seen."""
        return self._edits[self.base].needs_rows

    def marked(self, place: int) -> Bool[Tensor, " token"]:
        """The tokens at one of the places that are scored apart."""
        pairs = zip(self.owner.tolist(), self.position.tolist(), strict=True)
        return torch.tensor([position in self.cases[i].marks[place] for i, position in pairs])

    def metric(self, logits: Logits, cases: Sequence[int]) -> Float[Tensor, " case"]:
        metric = self.experiment.metric
        clean = self.clean_logits[list(cases)] if metric.reads_clean_logits else None
        return metric(logits, [self.cases[i] for i in cases], clean)

    def blending_hooks(
        self,
        one_pass: BatchPass,
        weights: Float[Tensor, "#cell layer component"],
        *,
        used: Bool[Tensor, "layer component"] | None = None,
        pinned: bool = False,
    ) -> list[NamedHook]:
        """Move each component from its value towards the source's, by its weight.

        Patching has weights of 0 and 1, gates have fitted ones, and the gradient methods take the
        slope by the weights.

        Args:
            used: The components whose weights are not all zero, if that is known.
            pinned: Start from the unpatched run's value, whatever earlier blocks have changed. The
                gradient still flows back through those blocks.
        """
        device = self.tree.device
        weights = weights.to(device) * self.replaceable[one_pass.token, None, None].to(device)

        def move(key: Key, weight: Tensor, x: Tensor, hook: Any) -> Tensor:
            live = by_part(x).float()
            start = one_pass.of(self.own.values[key]).to(live) if pinned else live
            delta = one_pass.of(self.source[key]).to(live) - start
            value = start + weight.to(x.device)[..., None] * delta
            if pinned:
                value = value + (live - live.detach())  # which is zero, but carries the gradient
            return value.to(x.dtype).view_as(x)

        return [
            (hook_name(layer, point), partial(move, (layer, point), row[:, columns(point)]))
            for layer, row in enumerate(weights.unbind(1))
            for point in COMPONENT_POINTS
            if used is None or used[layer, columns(point)].any()
        ]

    def patched(
        self,
        masks: Bool[Tensor, "variant layer component"],
        tokens: Bool[Tensor, " token"] | None = None,
        read: Callable[[Logits, Sequence[int]], Tensor] | None = None,
    ) -> Float[Tensor, "variant case"]:
        """The metric, or what `read` gives, with each variant's components replaced.

        They are replaced at every token, or only at those `tokens`.
        """
        found = torch.zeros(len(masks), len(self.cases), dtype=torch.float64)
        self.prepare()
        first_blocks = masks.any(2).int().argmax(1)
        if self.runs_whole:
            first_blocks[:] = 0
        for block in first_blocks.unique().tolist():
            members = (first_blocks == block).nonzero().flatten()
            # With n members, run r is case r // n under member r % n.
            runs = np.arange(len(self.cases)).repeat(len(members)).tolist()
            used = masks[members].any(0)
            for one_pass in self.passes(self.base, runs):
                variant = members[one_pass.run % len(members)]
                weights = masks[variant]
                if tokens is not None:
                    weights = weights & tokens[one_pass.token, None, None]
                hooks = self.blending_hooks(one_pass, weights, used=used)
                logits = self._logits_from(block, one_pass, hooks)
                if cases := one_pass.reading.items:
                    ended = members[[run % len(members) for run in one_pass.reading.variants]]
                    found[ended, cases] = (read or self.metric)(logits, cases).cpu().double()
        return found

    def _logits_from(self, block: int, one_pass: BatchPass, hooks: list[NamedHook]) -> Logits:
        """Of a pass that starts at that block, with the unpatched run's input to it."""

        def enter(x: Tensor, hook: Any) -> Tensor:
            return one_pass.of(self.own.values[block, BLOCK_IN]).to(x).view_as(x)

        with skipping_blocks(self.model, block), one_pass.trimmed():
            return one_pass.logits(hooks, before=[(hook_name(block, BLOCK_IN), enter)])
