"""Weights that are held in 16 bits, and multiplied in fp32.

A product with a few rows spends most of its time reading the weight from memory. Nearly all
checkpoints are stored in 16 bits, so a model in fp32 can be read at half the size without loss.
FBGEMM, which torch ships, widens each number as it multiplies.

Each call also has a fixed cost, which is as large as a small product's. So layers that read the
same input, such as the projections to q, k and v, are held and multiplied as one weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

Weight = Float[Tensor, "d_out d_in"]
Bias = Float[Tensor, " d_out"] | None
Inputs = Float[Tensor, "*rows d_in"]
Outputs = Float[Tensor, "*rows d_out"]
_ROUTINES = ("linear_prepack_fp16", "linear_dynamic_fp16")
_ROWS_AT_ONCE = 512
_FP32_ROUNDING = 2**-24


def fits_half(weight: Weight) -> bool:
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


class HalfLayer(NamedTuple):
    """One of some layers that are multiplied together."""

    joined: "_Joined"
    number: int

    def output(self, x: Inputs) -> Outputs:
        return self.joined.output(self.number, x)


def in_fp16(weights: list[Weight], biases: list[Bias]) -> list[HalfLayer]:
    """Pack layers that read the same input. Each weight must be one that `fits_half`."""
    joined = _Joined(weights, biases)
    return [HalfLayer(joined, number) for number in range(len(weights))]


def needs_gradient(x: Inputs) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Call(NamedTuple):
    """What a layer was called with. A hook may change any of it before the next layer's call."""

    x: Inputs
    values: Inputs
    history: object
    has_gradient: bool

    @classmethod
    def of(cls, x: Inputs) -> "_Call":
        return cls(x, x.detach().clone(), x.grad_fn, needs_gradient(x))

    def is_like(self, x: Inputs) -> bool:
        is_same = x is self.x and x.grad_fn is self.history
        return is_same and needs_gradient(x) == self.has_gradient and torch.equal(x, self.values)


class _Joined:
    """The first layer that is called computes the outputs of all, which wait for their layers."""

    def __init__(self, weights: list[Weight], biases: list[Bias]) -> None:
        self.weights = weights
        self._widths = list(map(len, weights))
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        pairs = zip(weights, biases, strict=True)
        bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in pairs])
        self._product = _packed(weight, bias if bias.any() else None)
        self.gradient = _packed(weight.T, None)
        self._waiting: dict[int, Outputs] = {}
        self._call: _Call | None = None

    def output(self, number: int, x: Inputs) -> Outputs:
        if not (number in self._waiting and self._call and self._call.is_like(x)):
            outputs = _Products.apply(x, self) if needs_gradient(x) else self.products(x)
            self._waiting = dict(enumerate(outputs))
            self._call = _Call.of(x) if len(outputs) > 1 else None
        output = self._waiting.pop(number)
        if not self._waiting:
            self._call = None
        return output

    def products(self, x: Inputs) -> tuple[Outputs, ...]:
        whole = self._product(x)
        if len(self._widths) == 1:
            return (whole,)
        split: Any = torch.split_with_sizes_copy  # whose type in torch is wrong
        return tuple(split(whole, self._widths, -1))


class _Products(torch.autograd.Function):
    """The products of joined layers, whose gradient reaches their input alone."""

    @staticmethod
    def forward(ctx: Any, x: Inputs, joined: _Joined) -> tuple[Outputs, ...]:
        # Keeping `joined`, which holds the outputs, would make a cycle that is never freed.
        ctx.weights = joined.weights
        ctx.gradient = joined.gradient
        return joined.products(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Outputs) -> tuple[Inputs, None]:
        whole = torch.cat(gradients, -1) if len(gradients) > 1 else gradients[0]
        if torch.is_grad_enabled():  # a gradient of this gradient is wanted
            return whole @ torch.cat(ctx.weights), None
        return ctx.gradient(whole), None


def _packed(weight: Weight, bias: Bias) -> Callable[[Inputs], Outputs]:
    """Pack a weight. The routine would clamp in place any weight that does not fit fp16."""
    held = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
    routine = torch.ops.quantized.linear_dynamic_fp16
    # The Python layer around the routine would take as long as a small product does.
    multiply = getattr(routine, "_op", routine)
    return lambda x: multiply(x, held)
