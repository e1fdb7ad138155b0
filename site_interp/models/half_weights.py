"""Weights that are held in 16 bits, and multiplied in fp32.

A product with a few rows spends most of its time reading the weight from memory. Nearly all
checkpoints are stored in 16 bits, so a model in fp32 can be read at half the size without loss.
FBGEMM, which torch ships, widens each number as it multiplies.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

_ROUTINES = ("linear_prepack_fp16", "linear_dynamic_fp16")
_ROWS_AT_ONCE = 512
_FP32_ROUNDING = 2**-24


def fits_half(weight: Float[Tensor, "d_out d_in"]) -> bool:
    """Tell whether torch can hold this weight in fp16, with no more error than fp32's rounding.

    The routines are private to torch, so a release may lack them.
    """
    has_routines = all(hasattr(torch.ops.quantized, name) for name in _ROUTINES)
    if not has_routines or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    if weight.dtype != torch.float32:
        return False
    errors = [(rows - rows.half()).norm() for rows in weight.split(_ROWS_AT_ONCE)]
    return bool(torch.stack(errors).norm() <= _FP32_ROUNDING * weight.norm())


class TwoWays(NamedTuple):
    """A linear layer as two functions. In 16 bits, each has a packed copy of the weight."""

    product: Callable[[Float[Tensor, "*rows d_in"]], Float[Tensor, "*rows d_out"]]
    gradient: Callable[[Float[Tensor, "*rows d_out"]], Float[Tensor, "*rows d_in"]]


def in_fp16(weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None) -> TwoWays:
    """Pack a weight that `fits_half`. The routine would clamp any other weight in place."""

    # The Python layer around the routine would take as long as a small product does.
    routine = torch.ops.quantized.linear_dynamic_fp16
    multiply = getattr(routine, "_op", routine)

    def packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        held = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
        return lambda x: multiply(x, held)

    return TwoWays(packed(weight, bias), packed(weight.T, None))
