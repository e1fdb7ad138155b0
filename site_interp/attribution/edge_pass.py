"""A pass in which any edges are cut. Its one hook serves circuits, path patching and gates alike.

A cut edge adds to its reader's input the *change* of its source: what would replace that source's
output, less its output in this run. `cut` has a weight for each [source, reader], from 0 to 1.

The source `input` is whatever no head or MLP wrote, so it includes what an edit adds to the stream.
Its change is thus the *gap* between the two runs' streams, less the changes of the other sources.

Within a layer, the readers that are cut alike go through the model's own norm and projections. Only
the others get their own. A pass that is run again starts at the first block that is cut otherwise.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Batch, BatchPass, Experiment, by_part
from site_interp.attribution.setup import Setup
from site_interp.data.edges import HEAD_READERS, Stop
from site_interp.data.pairs import Pairs
from site_interp.edits.batch import Placed
from site_interp.edits.interventions import check_edits
from site_interp.engine.rows import Logits
from site_interp.models.bridges import skipping_blocks
from site_interp.models.hook_points import BLOCK_IN, HEADS, NamedHook, hook_name
from site_interp.models.wiring import Key, Wiring, projection_point

Cut = Float[Tensor, "source reader"]
Stream = Float[Tensor, "cell d_model"]


@contextmanager
def edge_experiment(
    model: TransformerBridge, pairs: Any, setup: Setup
) -> Iterator[tuple[Experiment, Pairs]]:
    """Use it inside `running`."""
    check_edits([setup.edit], model, setup.allow_other_model)  # while the model has its own shapes
    wiring = Wiring(model)
    with wiring.ungrouped():
        yield setup.experiment(model, pairs, wiring)


def edge_passes(batch: Batch, cases: Sequence[int] | None = None) -> Iterator["EdgePass"]:
    """They are as small as those with gradients, since they hold every source's change."""
    batch.prepare()
    numbers = range(len(batch.cases)) if cases is None else cases
    for one_pass in batch.passes(batch.base, numbers, gradients=True):
        yield EdgePass(batch, one_pass)


class EdgePass:
    """Some whole prompts of a batch, to be run under one cut after another."""

    def __init__(self, batch: Batch, one_pass: BatchPass) -> None:
        assert batch.experiment.wiring is not None
        self.batch = batch
        self.one_pass = one_pass
        self.cases = one_pass.reading.items
        self.wiring = batch.experiment.wiring
        self.graph = graph = self.wiring.graph
        shape = len(graph.sources), len(one_pass.token), graph.d_model
        self.changes = torch.empty(shape, device=batch.tree.device)
        """[source, cell, d_model], in the last run. The row of `input` is not used."""
        self.streams: dict[Key, Stream] = {}
        """At each stop in the last run, before any edge into it was cut."""
        self._stops = {self.wiring.key(stop): stop for stop in graph.stops}
        self._replaceable = Placed(batch.replaceable[one_pass.token, None, None])
        self._entries: dict[int, Tensor] = {}  # each block's input
        self._live: dict[int, Tensor] = {}  # by their first row: the changes that have gradients
        self._sums = {1: self.changes.new_zeros(())}  # of the changes above each such row
        self._own: dict[str, tuple[Tensor, Tensor]] = {}  # by hook point: heads, and their values
        self._last: Cut | None = None

    def logits(self, cut: Cut) -> Logits:
        """Of the prompts, under a cut that lies on the CPU."""
        first = self._first_block(cut)
        self._last = cut

        def enter(layer: int, x: Tensor, hook: Any) -> Tensor:
            if layer > first or layer not in self._entries:
                self._entries[layer] = x.clone()
            return self._entries[layer].clone()

        names = [hook_name(layer, BLOCK_IN) for layer in range(self.graph.n_layers)]
        names.append(self.wiring.point(self.graph.stops[-1]))
        before = [(name, partial(enter, layer)) for layer, name in enumerate(names)]
        with skipping_blocks(self.batch.model, first), self.one_pass.trimmed():
            return self.one_pass.logits(self.hooks(cut), before)

    def hooks(self, cut: Cut) -> list[NamedHook]:
        """They come after any edit's."""
        placed = Placed(cut)

        def watch(key: Key, x: Tensor) -> Tensor | None:
            if key in self._stops:
                return self._read(self._stops[key], placed, x)
            self._write(key, x)
            return None

        def replace(name: str, x: Float[Tensor, "lane width head d_head"], hook: Any) -> Tensor:
            if name not in self._own:
                return x
            heads, values = self._own.pop(name)
            by_head = x.flatten(0, 1).transpose(0, 1)
            by_head = by_head.index_put((heads.to(x.device),), values.to(x))
            return by_head.transpose(0, 1).reshape(x.shape)

        layers = range(self.graph.n_layers)
        names = [projection_point(layer, kind) for layer in layers for kind in HEAD_READERS]
        return [*self.wiring.hooks(watch), *((name, partial(replace, name)) for name in names)]

    def gap(self, stop: Stop) -> Stream:
        """What would replace the stream there, less the stream of the last run."""
        key = self.wiring.key(stop)
        return self._change(key, self.streams[key][:, None])[:, 0]

    def _change(self, key: Key, x: Float[Tensor, "cell part width"]) -> Tensor:
        other = self.one_pass.of(self.batch.source[key]).to(x.device)
        return (other.float() - x.float()) * self._replaceable.on(x)

    def _write(self, key: Key, x: Tensor) -> None:
        layer, point = key
        change = self._change(key, by_part(x))
        if point == HEADS:
            row = self.graph.sources[f"a{layer}.h0"]
            change = self.wiring.head_outputs(layer, change)
        else:
            row = self.graph.sources[f"m{layer}"]
            change = change.transpose(0, 1)
        change = change.to(self.changes.device)
        self.changes[row : row + len(change)] = change.detach()
        self._sums[row + len(change)] = self._sums[row] + change.sum(0)
        if change.requires_grad:
            self._live[row] = change

    def _read(self, stop: Stop, cut: Placed, x: Tensor) -> Tensor:
        """The input of the stop's usual readers. Any others get their q, k or v here."""
        self.streams[self.wiring.key(stop)] = x.flatten(0, 1).to(self.changes)
        columns = cut.tensor[: stop.n_sources, stop.readers]
        alike = (columns[:, :, None] == columns[:, None, :]).all(0)
        usual = alike.sum(1).argmax(keepdim=True)
        others = (~alike[usual[0]]).nonzero().flatten()
        if len(others):
            normed = self.wiring.normed(stop.layer, self._inputs(stop, cut, others).to(x.device))
            kinds = others // self.graph.n_heads
            counts = kinds.bincount(minlength=len(HEAD_READERS)).tolist()
            parts = zip(HEAD_READERS, normed.split(counts), others.split(counts), strict=True)
            for kind, inputs, readers in parts:
                if len(readers):
                    heads = readers % self.graph.n_heads
                    weight, bias = self.wiring.projection(stop.layer, kind, heads)
                    values = torch.baddbmm(bias, inputs, weight.mT)
                    self._own[projection_point(stop.layer, kind)] = heads, values
        return self._inputs(stop, cut, usual).to(x).view_as(x)

    def _inputs(
        self, stop: Stop, cut: Placed, readers: Int[Tensor, " reader"]
    ) -> Float[Tensor, "reader cell d_model"]:
        """Of some of the stop's readers: from either run's stream, whichever is nearer."""
        places = slice(stop.n_sources), stop.readers.start + readers
        stream = self.streams[self.wiring.key(stop)]
        gap = self.gap(stop)
        usual = float(cut.tensor[places].mean() > 0.5)
        start = stream + usual * gap
        differs = cut.tensor[places] != usual
        if not differs.any():
            return start.expand(len(readers), -1, -1)
        weights = cut.on(stream)[places].T - usual
        of_input = gap - self._sums[stop.n_sources]
        inputs = torch.addcmul(start, weights[:, :1, None], of_input).contiguous()
        weights = weights[:, 1:]
        changes = self.changes[1 : stop.n_sources]
        used = differs[1:].any(1).nonzero().flatten()
        if not weights.requires_grad and len(used) < len(changes) / 3:
            return _AddChanges.apply(inputs, weights[:, used], (changes[used], []))
        live = {row - 1: part for row, part in self._live.items() if row < stop.n_sources}
        return _AddChanges.apply(inputs, weights, (changes, list(live)), *live.values())

    def _first_block(self, cut: Cut) -> int:
        """The first whose readers are cut otherwise than in the last run."""
        if self._last is None or self.batch.runs_whole:
            return 0
        differs = (cut != self._last) & torch.from_numpy(self.graph.is_edge)
        stops = (stop for stop in self.graph.stops if differs[:, stop.readers].any())
        return next(stops, self.graph.stops[-1]).layer


class _AddChanges(torch.autograd.Function):
    """inputs + weights @ changes, where the changes lie in one tensor that autograd does not see.

    Their gradients go to the `parts` that were copied there. Stacking those anew at each stop would
    take most of a fit's time and memory.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor, held: Any, *parts: Tensor) -> Tensor:
        ctx.changes, rows = held
        ctx.rows = [slice(row, row + len(part)) for row, part in zip(rows, parts, strict=True)]
        ctx.save_for_backward(weights)
        ctx.mark_dirty(inputs)
        inputs.view(len(inputs), -1).addmm_(weights, ctx.changes.flatten(1))
        return inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weights,) = ctx.saved_tensors
        flat = gradient.flatten(1)
        product = torch.mul if len(flat) == 1 else torch.mm  # the same for one reader, and quicker
        by_part = [product(weights[:, rows].T, flat) for rows in ctx.rows]
        by_part = [part.view(-1, *gradient.shape[1:]) for part in by_part]
        return gradient, flat @ ctx.changes.flatten(1).T, None, *by_part
