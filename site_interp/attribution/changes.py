"""The changes of the sources in one run, and the inputs that readers get from them.

The changes lie in one tensor that autograd does not see, since stacking them anew at every stop
would take most of a fit's time and memory. Their gradients are summed in a second such tensor. A
reader's input is as large as the stream, and there are three for every head. So the backward pass
computes the inputs again. Only small inputs are kept for it, and only on a CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.attribution.cut import Readers
from site_interp.attribution.weighted_sums import add_rows_gradient, weighted_sums, weights_gradient
from site_interp.models.wiring import Given, Heads, Inputs, Stream, Wiring, Z

Weights = Float[Tensor, "*cell reader source"]
_KEPT_BYTES = 8_000_000  # of the inputs at one stop


class Changes:
    """Holds each listed source's change, in the order in which the sources run."""

    def __init__(self, wiring: Wiring, n_sources: int, like: Stream) -> None:
        self.wiring = wiring
        self.rows = like.new_empty(n_sources, *like.shape)
        self.gradients: Tensor | None = None
        self._count = 0
        # Each read and write depends on this, which makes autograd take them in reverse order.
        self._turn = like.new_zeros(())

    def write(self, changes: Float[Tensor, "source cell d_model"]) -> None:
        rows = slice(self._count, self._count + len(changes))
        self._count = rows.stop
        self._turn = _Write.apply(changes.to(self.rows), self._turn, self, rows)

    def write_heads(self, layer: int, heads: Heads, change: Z, start: Z) -> None:
        """Write the changes of some heads. `start` is the z of the stream that readers start at."""
        self.write(self.wiring.head_outputs(layer, heads, change))

    def read(
        self, layer: int, readers: Readers, weights: Weights, start: Stream, added: Stream | None
    ) -> Given:
        """Give each reader `start` plus its weighted sum of the changes so far.

        `added` is a further change of `input`, by what edits have added to the stream.
        """
        starts = start if added is None else start + (weights[:, :1, None] * added).to(start)
        weights = self._applied(weights).to(self.rows.dtype)
        results = _Read.apply(weights, starts, self._turn, self, layer, readers)
        if not readers.kinds:
            return Given(results[0][0])
        own = {kind: (heads, x) for (kind, heads, _), x in zip(readers.kinds, results, strict=True)}
        return Given(start, own)

    def _applied(self, weights: Weights) -> Weights:
        return weights

    def inputs(self, weights: Weights, start: Stream | Inputs) -> Inputs:
        rows = self.rows[: weights.shape[-1]]
        if weights.ndim == 3:
            mixed = torch.bmm(weights, rows.transpose(0, 1)).transpose(0, 1).contiguous()
        else:
            mixed = weighted_sums(weights, rows.flatten(1)).view(-1, *rows.shape[1:])
        return mixed.add_(start)

    def add_gradient(self, weights: Weights, gradient: Inputs) -> Weights:
        """Pass the gradient of some readers' inputs on to the changes. Return that of `weights`."""
        if self.gradients is None:
            self.gradients = torch.zeros_like(self.rows)
        rows, summed = (x[: weights.shape[-1]] for x in (self.rows, self.gradients))
        if weights.ndim == 3:
            summed.transpose(0, 1).baddbmm_(weights.mT, gradient.transpose(0, 1))
            return torch.bmm(gradient.transpose(0, 1), rows.permute(1, 2, 0))
        add_rows_gradient(summed.flatten(1), weights, gradient.flatten(1))
        return weights_gradient(weights, rows.flatten(1), gradient.flatten(1))


class NormedChanges(Changes):
    """The changes of all sources, in a model that norms the sum of each layer's heads.

    A reader gets the norm of its own patched sum. That sum is the starting sum plus the weighted
    changes, so its size follows from their inner products. Dividing by that size makes the weights
    differ from token to token. The starting sum is held as one more row after each layer's heads.
    """

    def __init__(self, wiring: Wiring, n_sources: int, like: Stream) -> None:
        super().__init__(wiring, n_sources + wiring.graph.n_layers, like)
        self._products: list[Float[Tensor, "cell row row"]] = []

    def write_heads(self, layer: int, heads: Heads, change: Z, start: Z) -> None:
        outputs = self.wiring.head_outputs(layer, None, change)
        rows = torch.cat([outputs, self.wiring.heads_sum(layer, start)[None]]).float()
        by_cell = rows.transpose(0, 1)
        self._products.append((by_cell @ by_cell.mT / rows.shape[-1]).to(self.rows.device))
        self.write(rows * self.wiring.gain(layer, rows))

    def _applied(self, weights: Weights) -> Weights:
        heads = self.wiring.graph.n_heads
        layers = min(len(self._products), weights.shape[1] // (heads + 1))
        if not layers:
            return weights
        padded = torch.nn.functional.pad(weights[:, 1:], (0, 1))[:, : layers * (heads + 1)]
        of_heads, of_mlps = padded.unflatten(1, (layers, -1)).split([heads, 1], dim=2)
        patched = torch.nn.functional.pad(of_heads, (0, 1), value=1)
        products = torch.stack(self._products[:layers], dim=1)
        sizes = torch.einsum("rlh,clhg,rlg->crl", patched, products, patched)
        eps = self.wiring.model.cfg.eps
        scales = (sizes.clamp(min=0) + eps).rsqrt()[..., None]
        usual = (products[:, None, :, -1, -1:] + eps).rsqrt()
        cells = len(products)
        by_layer = [of_heads * scales, scales - usual, of_mlps.expand(cells, -1, -1, -1)]
        of_input = weights[:, :1].expand(cells, -1, -1)
        applied = torch.cat([of_input, torch.cat(by_layer, dim=3).flatten(2)], dim=2)
        return applied[..., : weights.shape[1] + layers]


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, turn: Tensor, changes: Changes, rows: slice) -> Tensor:
        changes.rows[rows] = values
        ctx.place = changes, rows
        return turn.clone()

    @staticmethod
    def backward(ctx: Any, turn: Tensor) -> tuple[Tensor | None, ...]:
        changes, rows = ctx.place
        ctx.place = None
        return changes.gradients[rows], turn, None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Weights,
        start: Stream,
        turn: Tensor,
        changes: Changes,
        layer: int,
        readers: Readers,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weights, start, turn)
        ctx.place = changes, layer, readers
        inputs = changes.inputs(weights, start)
        if not readers.kinds:
            return (inputs,)
        ctx.inputs = inputs if inputs.is_cpu and inputs.nbytes <= _KEPT_BYTES else None
        parts = zip(readers.kinds, _by_kind(readers, inputs), strict=True)
        return tuple(changes.wiring.project(layer, *kind[:2], own) for kind, own in parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights, start, turn = ctx.saved_tensors
        changes, layer, readers = ctx.place
        ctx.place = None
        gradient = gradients[0]
        if readers.kinds:
            # This starts as the inputs, which each kind's gradient overwrites.
            gradient = changes.inputs(weights, start) if ctx.inputs is None else ctx.inputs
            ctx.inputs = None
            parts = zip(readers.kinds, _by_kind(readers, gradient), gradients, strict=True)
            for (kind, heads, _), own, after in parts:
                own.copy_(changes.wiring.pull_back(layer, kind, heads, own, after))
        of_start = gradient.sum_to_size(start.shape) if ctx.needs_input_grad[1] else None
        of_weights = changes.add_gradient(weights, gradient.contiguous())
        return of_weights, of_start, torch.zeros_like(turn), None, None, None


def _by_kind(readers: Readers, inputs: Inputs) -> Sequence[Inputs]:
    return inputs.split([count for *_, count in readers.kinds])
