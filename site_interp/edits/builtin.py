"""The usual edits. Each acts at the last prompt token unless it is given another `scope`."""

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.edits.edit import Edit
from site_interp.edits.hooks import blend, shift
from site_interp.edits.points import BLOCK_OUT, HEADS, MLP_OUT


class ScaleHeads(Edit):
    """Multiply each head's output by its `gate`, which is [layer, head]. A 0 is zero ablation."""

    point = HEADS
    gate: Float[Tensor, "layer head"]

    @staticmethod
    def apply(z: Float[Tensor, "... head d_head"], gate: Float[Tensor, "... head"]) -> Tensor:
        return z * gate[..., None]


class ReplaceHeads(Edit):
    """Put `value` in place of each head's output, as far as its `gate` is open.

        means = si.capture_heads(model, prompts).mean(0)
        ablated = si.ReplaceHeads(value=means, gate=chosen)   # mean ablation

    `value` is [layer, head, d_head], and `gate` [layer, head], from 0 to 1.
    """

    point = HEADS
    value: Float[Tensor, "layer head d_head"]
    gate: Float[Tensor, "layer head"]

    @staticmethod
    def apply(
        z: Float[Tensor, "... head d_head"],
        value: Float[Tensor, "... head d_head"],
        gate: Float[Tensor, "... head"],
    ) -> Tensor:
        return blend(z, value, gate.to(z.dtype))


class ScaleMLPs(Edit):
    """Multiply each MLP's output by its `gate`, which is [layer]. A 0 is zero ablation."""

    point = MLP_OUT
    gate: Float[Tensor, " layer"]

    @staticmethod
    def apply(x: Float[Tensor, "... d_model"], gate: Float[Tensor, "..."]) -> Tensor:
        return x * gate[..., None]


class ReplaceResidual(Edit):
    """Put `value` in place of each block's output, as far as its `gate` is open.

    `value` is [layer, d_model], and `gate` [layer], from 0 to 1.
    """

    point = BLOCK_OUT
    value: Float[Tensor, "layer d_model"]
    gate: Float[Tensor, " layer"]

    @staticmethod
    def apply(
        x: Float[Tensor, "... d_model"],
        value: Float[Tensor, "... d_model"],
        gate: Float[Tensor, "..."],
    ) -> Tensor:
        return torch.lerp(x, value.to(x.dtype), gate[..., None].to(x.dtype))


class ReplaceMLPs(ReplaceResidual):
    """Put `value` in place of each MLP's output, as far as its `gate` is open.

        means = si.capture(model, prompts, "hook_mlp_out").mean(0)
        ablated = si.ReplaceMLPs(value=means, gate=chosen)   # mean ablation

    `value` is [layer, d_model], and `gate` [layer], from 0 to 1.
    """

    point = MLP_OUT


class AddVector(Edit):
    """Add each layer's `vector`, which is [layer, d_model], to that block's output.

        steer = si.AddVector(vector=direction.expand(30, -1), layers=[10], scope="all")

    With `point=` it is added to the attention's output, the MLP's, or the block's input.
    """

    point = BLOCK_OUT
    vector: Float[Tensor, "layer d_model"]

    @staticmethod
    def apply(x: Float[Tensor, "... d_model"], vector: Float[Tensor, "... d_model"]) -> Tensor:
        return shift(x, vector)
