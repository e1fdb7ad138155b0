"""A pass in which any edges are cut. It serves circuits and the gates that are fitted on edges.

Readers without listed edges go through the model's own norm and projections. The others get their
own. A pass that is run again starts at the first block that is cut otherwise than in its last run.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from site_interp.attribution.batch import Batch
from site_interp.attribution.batch_pass import (
    COMPONENT_POINTS,
    BatchPass,
    Key,
    Outcome,
    Value,
    by_part,
)
from site_interp.attribution.changes import Changes, NormedChanges
from site_interp.attribution.cut import Cut, Edges, without_dead_ends, without_unfed
from site_interp.attribution.edge_experiment import EMBEDDING, added_at, added_change
from site_interp.attribution.experiment import Experiment
from site_interp.data.edges import Stop
from site_interp.engine.token_budget import edge_tokens
from site_interp.models.architecture import input_device
from site_interp.models.hook_points import BLOCK_IN, HEADS, MLP_OUT, NamedHook, hook_name
from site_interp.models.shortcuts import (
    all_of,
    mlp_only_at,
    skipping_attention,
    skipping_blocks,
    skipping_projection,
)
from site_interp.models.wiring import Given, Stream, Wiring


def may_skip(experiment: Experiment) -> bool:
    """Tell whether a source without a kept edge can be left out of a run.

    It cannot where some token has no partner, since no edge is cut at such a token.
    """
    if experiment.runs_whole:
        return False
    has_partners = (len(case.line_up.partners) == len(case.clean) for case in experiment.cases)
    return experiment.ablation != "resample" or all(has_partners)


def cut_of(experiment: Experiment, wiring: Wiring, kept: Edges, lists_kept: bool = False) -> Cut:
    """Prepare a circuit's cut, without the edges that lie on no path from input to logits.

    Under mean and zero ablation, dropping those edges changes the result, and MIB drops them.
    Under resampling they are dropped only where that changes nothing, to save work.
    """
    skips = may_skip(experiment)
    is_positional = experiment.has_two_inputs and all(
        len(case.clean) == len(case.corrupt) for case in experiment.cases
    )
    if experiment.ablation != "resample" or (skips and is_positional):
        kept = without_unfed(wiring.graph, kept)
    if skips:
        kept = without_dead_ends(wiring.graph, kept)
    device = input_device(experiment.model)
    return Cut.of(
        wiring.graph,
        kept,
        device,
        may_skip=skips,
        all_sources=wiring.norms_heads,
        lists_kept=lists_kept,
    )


def edge_passes(
    batch: Batch, wiring: Wiring, cases: Sequence[int] | None = None
) -> Iterator["EdgePass"]:
    """Yield passes that are small enough to hold every source's change."""
    for one_pass in batch.passes(cases, gradients=True, most_tokens=edge_tokens(batch.model)):
        yield EdgePass(one_pass, wiring)


class EdgePass:
    """Some whole prompts of a batch, to be run under one cut after another."""

    def __init__(self, one_pass: BatchPass, wiring: Wiring) -> None:
        self.one_pass = one_pass
        self.batch = one_pass.batch
        self.cases = one_pass.cases
        self.wiring = wiring
        self.graph = wiring.graph
        self._entries: dict[int, Tensor] = {}  # each block's input in the last run
        self._outputs: dict[Key, Value] = {}  # and its heads' z and its MLP's output
        self._signatures: list[bytes] = []

    def outcome(self, cut: Cut) -> Outcome:
        """Run the prompts under a cut."""
        same = [a == b for a, b in zip(cut.signatures[:-1], self._signatures, strict=False)]
        first = 0 if self.batch.experiment.runs_whole else [*same, False].index(False)
        self._signatures = cut.signatures

        def enter(layer: int, x: Tensor, hook: Any) -> Tensor:
            if layer > first or layer not in self._entries:
                self._entries[layer] = x.clone()
            return self._entries[layer].clone()

        names = [hook_name(layer, BLOCK_IN) for layer in range(self.graph.n_layers)]
        names.append(self.wiring.point(self.graph.stops[-1]))
        before = [(name, partial(enter, layer)) for layer, name in enumerate(names)]
        hooks = self.hooks(cut, cut.weights.float(), first)
        with skipping_blocks(self.batch.model, first), self.shortcuts(cut):
            return self.one_pass.outcome(hooks, before)

    def shortcuts(self, cut: Cut) -> AbstractContextManager[None]:
        """Return a context in which the model leaves out what this cut never reads."""
        if not cut.skips:
            return self.one_pass.trimmed()
        contexts = []
        for block, writers in zip(self.wiring.blocks, cut.writers, strict=True):
            if writers.n_heads:
                contexts += [skipping_projection(*own) for own in self.wiring.projections(block)]
            else:
                contexts.append(skipping_attention(block))
            is_trimmed = not (writers.has_mlp and writers.mlp_at_all_tokens)
            if is_trimmed and not self.one_pass.edits_inside_mlps:
                contexts.append(mlp_only_at(block, self.one_pass.read_cells, writers.has_mlp))
        return all_of(contexts)

    def hooks(self, cut: Cut, weights: Tensor, first: int = 0) -> list[NamedHook]:
        """Return the hooks of one run, which come after any edit's.

        `weights` takes the place of the cut's own. The blocks below `first` are not run, and keep
        their outputs of the last run.
        """
        signed = -weights if cut.lists_kept else weights
        shapes = [readers.shape for readers in cut.readers]
        blocks = signed.split([readers * sources for readers, sources in shapes])
        embedded = self.one_pass.own(EMBEDDING)
        kind = NormedChanges if self.wiring.norms_heads else Changes
        changes = kind(self.wiring, len(cut.sources), embedded[:, 0])
        changes.write(self._change(EMBEDDING, embedded).transpose(0, 1))

        def write(key: Key, x: Value) -> None:
            layer, point = key
            writers = cut.writers[layer]
            if point == HEADS and writers.n_heads:
                start = self.one_pass.replacement(key) if cut.lists_kept else x
                changes.write_heads(layer, writers.heads, self._change(key, x), start)
            elif point == MLP_OUT and writers.has_mlp:
                changes.write(self._change(key, x).transpose(0, 1))

        def watch(key: Key, x: Tensor, hook: Any) -> None:
            self._outputs[key] = by_part(x).detach()
            write(key, by_part(x))

        def read(stop: Stop, stream: Stream) -> Given:
            number = 2 * stop.layer + (not stop.is_attention and stop.layer < self.graph.n_layers)
            readers = cut.readers[number]
            start = stream.to(embedded.device)
            if cut.lists_kept:
                start = self._with_all_cut(number, start)
            if not readers.shape[0]:
                return Given(start)
            block = blocks[number].view(readers.shape)
            added = added_change(self.one_pass, stop)
            return changes.read(stop.layer, readers, block, start, added)

        keys = [(layer, p) for layer in range(self.graph.n_layers) for p in COMPONENT_POINTS]
        for key in keys[: len(COMPONENT_POINTS) * first]:
            write(key, self._outputs.get(key))  # type: ignore[arg-type]
        watching = [(hook_name(*key), partial(watch, key)) for key in keys]
        return [*self.wiring.reading_hooks(read), *watching]

    def _change(self, key: Key, x: Value) -> Value:
        change = self.one_pass.replacement(key).to(x) - x
        return self.one_pass.where_replaceable(change)

    def _with_all_cut(self, number: int, stream: Stream) -> Stream:
        """Return a stop's stream with every edge cut. A token without a partner keeps its own."""
        if self.one_pass.replaceable.tensor.all():
            return self._cut_streams[number]
        return self._cut_streams[number].where(
            self.one_pass.replaceable.on(stream)[:, None], stream
        )

    @cached_property
    def _cut_streams(self) -> list[Stream]:
        """The sum of the sources' replacements at each stop. Biases are never cut."""
        replacement = self.one_pass.replacement
        stream = replacement(EMBEDDING)[:, 0].to(self.wiring.dtype)
        streams = []
        with torch.no_grad():
            for layer in range(self.graph.n_layers):
                heads_sum = partial(self.wiring.heads_sum, layer)
                total = self.one_pass.projected((layer, "sum of heads"), heads_sum)[:, 0]
                attended = stream + self.wiring.added_by_heads(layer, total).to(stream)
                streams += [stream, stream if self.graph.parallel_attn_mlp else attended]
                stream = attended + replacement((layer, MLP_OUT))[:, 0].to(stream)
        streams.append(stream)
        for number, stop in enumerate(self.graph.stops):
            if added_at(stop) in self.batch.source:
                streams[number] = streams[number] + replacement(added_at(stop))[:, 0].to(stream)
        return streams
