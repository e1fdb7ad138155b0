"""Computing a frozen model's linear layers quickly on a CPU.

Torch's linear layer calls a BLAS library, which leaves half of an AMD processor idle. Torch also
ships oneDNN, which does not, but has no backward pass for it. A frozen weight needs only the
input's gradient, and that is the same routine on the weight's transpose. Both can read the weight
where it lies, or a packed copy of it (`packing.py`). On an Intel processor torch's routine takes
the gradient, since oneDNN is slower there on a transpose, above all where the width is a power of
two. Without AVX-512, torch's routine also takes every product of many rows.

The choice follows a rule and is never timed, so that a seed gives the same bits each time. The
routines of oneDNN are private to torch. If a release lacks one, torch's own product serves.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd import forward_ad
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from site_interp.models.architecture import replaced_attribute
from site_interp.models.half_weights import HalfLayer, Weight, needs_gradient

_SMALLEST = 2**16  # numbers in a weight; below that, the call costs more than it saves
_LARGEST_BLOCK = 2**25 - 2**16
_PACKED_FOR_ROWS = 256
PACKED = "_site_interp_packed"
"""The attribute in which a layer has its packed copy."""
# An older torch does not name the processor.
_PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_ON_INTEL = "Intel" in _PROCESSOR.get("cpu_name", "")
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 48
_FEW_ROWS_IF_SUITED = 320
_ROUTINES = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")

# oneDNN, and torch's wrapper of it, each keep a kernel of half a megabyte for every number of rows
# that they meet, up to 1,024. They read these limits at their first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "128")


class TwoWays(NamedTuple):
    """A linear layer as two functions, each of which may have a packed copy of the weight."""

    product: Callable[[Float[Tensor, "*rows d_in"]], Float[Tensor, "*rows d_out"]]
    gradient: Callable[[Float[Tensor, "*rows d_out"]], Float[Tensor, "*rows d_in"]]


def suits_onednn(weight: Tensor) -> bool:
    """Tell whether this processor has a oneDNN kernel for the weight."""
    if not (
        type(weight) is nn.Parameter  # and so not quantised
        and weight.is_cpu
        and weight.numel() >= _SMALLEST
        and _has_onednn()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    ):
        return False
    if weight.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return weight.dtype == torch.float32


def _has_onednn() -> bool:
    """Tell whether torch has the routines that we call, and `torch.backends` allows them."""
    is_allowed = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_allowed) and all(hasattr(torch.ops.mkldnn, name) for name in _ROUTINES)


@contextmanager
def fast_products(model: nn.Module) -> Iterator[None]:
    """Use oneDNN in the model's plain linear layers, and torch's GELU, for the block's length."""
    forwards: dict[nn.Module, Any] = {}
    for layer in model.modules():
        if "forward" in vars(layer):  # someone else's, such as accelerate's
            continue
        if type(layer) in (nn.Linear, Conv1D) and suits_onednn(layer.weight):  # type: ignore[arg-type]
            forwards[layer] = partial(_forward, layer)
        elif type(layer) is NewGELUActivation:
            forwards[layer] = partial(_gelu, layer)
    # glibc keeps as much freed memory as twice the largest block that it has seen, up to this size.
    # Without that, every large product waits for fresh pages.
    torch.empty(_LARGEST_BLOCK, dtype=torch.uint8, device="cpu")
    with ExitStack() as stack:
        for layer, forward in forwards.items():
            stack.enter_context(replaced_attribute(layer, "forward", forward))
        yield


def is_fast(layer: nn.Module) -> bool:
    """Tell whether `fast_products` has taken over this layer."""
    return getattr(vars(layer).get("forward"), "func", None) is _forward


def pack(weight: Weight) -> Weight:
    return torch.ops.mkldnn._reorder_linear_weight(_dense(weight.detach()), _PACKED_FOR_ROWS)


def _dense(weight: Weight) -> Weight:
    """Copy a slice, such as a part of a fused weight, on which oneDNN is very slow."""
    if weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous():
        return weight
    return weight.contiguous() if weight.stride(1) == 1 else weight.T.contiguous().T


def product(
    x: Float[Tensor, "*rows d_in"], weight: Weight, bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "*rows d_out"]:
    """Compute `torch.nn.functional.linear` by oneDNN, without gradients."""
    return torch.ops.mkldnn._linear_pointwise(x, _dense(weight), bias, "none", [], "")


def linear(
    x: Float[Tensor, "*rows d_in"], weight: Weight, bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "*rows d_out"]:
    """Compute a linear layer, by oneDNN where that is quicker and no gradient is wanted."""
    if needs_gradient(x) or not _suits_any_onednn(weight):
        return nn.functional.linear(x, weight, bias)
    return product(x.contiguous(), weight, bias)


def matmul(
    a: Float[Tensor, "rows inner"], b: Float[Tensor, "inner columns"]
) -> Float[Tensor, "rows columns"]:
    """Return `a @ b` without gradients, by oneDNN where that is quicker."""
    return linear(a, b.T)


def gradient_only(x: Float[Tensor, "*rows d_in"], weight: Weight) -> Float[Tensor, "*rows d_out"]:
    """Return zeros in place of a linear layer's result, which pass on that layer's gradient."""

    def zeros(x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], len(weight))

    return _Product.apply(x, (weight, TwoWays(zeros, partial(_gradient, weight=weight)), None))


def _gradient(gradient: Float[Tensor, "*rows d_out"], weight: Weight) -> Tensor:
    """Take a gradient back through a weight that is not packed."""
    if _ON_INTEL or _suits_torch(gradient, weight.T) or not _has_onednn():
        return gradient @ weight
    return product(gradient.contiguous(), weight.T)


def _suits_any_onednn(weight: Weight) -> bool:
    is_large = weight.dtype == torch.float32 and weight.numel() >= _SMALLEST // 2
    return is_large and weight.is_cpu and _HAS_AVX512 and _has_onednn()


def matrix_view(layer: Any) -> Weight:
    """Return a plain layer's weight as [d_out, d_in], without a copy."""
    return layer.weight.T if type(layer) is Conv1D else layer.weight


def _forward(layer: Any, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
    own, bias = layer.weight, layer.bias
    usual = x.dtype == own.dtype and x.numel() and not torch.is_autocast_enabled("cpu")
    trains = own.requires_grad or (bias is not None and bias.requires_grad)
    if not usual or trains or _is_transformed():
        return type(layer).forward(layer, x)
    weight = matrix_view(layer)
    packed = vars(layer).get(PACKED, weight)
    if isinstance(packed, HalfLayer):
        return packed.output(x)
    if not isinstance(packed, TwoWays) and _suits_torch(x, packed):
        return type(layer).forward(layer, x)
    if not needs_gradient(x):
        return _packed_product(x, packed, bias)
    # In two dimensions oneDNN's result is no view, so that a hook may change it in place.
    rows = _Product.apply(x.reshape(-1, x.shape[-1]), (weight, packed, bias))
    return rows.view(*x.shape[:-1], -1)


def _packed_product(
    x: Float[Tensor, "*rows d_in"], packed: Weight | TwoWays, bias: Tensor | None
) -> Float[Tensor, "*rows d_out"]:
    return packed.product(x) if isinstance(packed, TwoWays) else product(x, packed, bias)


def _suits_torch(x: Float[Tensor, "*rows d_in"], weight: Weight) -> bool:
    """Tell whether torch's routine is as fast as oneDNN's on these rows."""
    if x.dtype == torch.bfloat16:  # for which torch calls oneDNN itself
        return not weight.is_mkldnn
    is_suited = weight.is_mkldnn or weight.is_contiguous()  # oneDNN is slow on a transpose
    most = _FEW_ROWS_IF_SUITED if is_suited else _FEW_ROWS
    return not _HAS_AVX512 and x.numel() > most * x.shape[-1]


def _gelu(layer: Any, x: Float[Tensor, "*rows d_mlp"]) -> Float[Tensor, "*rows d_mlp"]:
    """Compute GPT-2's GELU, whose eight operations would take a fifth of its time on a CPU."""
    if x.dtype != torch.float32:  # other operations would round differently from the model's
        return type(layer).forward(layer, x)
    if x.is_cpu and not _is_transformed():
        return _Gelu.apply(x)
    return nn.functional.gelu(x, approximate="tanh")


class _Gelu(torch.autograd.Function):
    """GELU by a sigmoid, since (1 + tanh(u)) / 2 = sigmoid(2u), and torch's tanh is far slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        scale = 2 * math.sqrt(2 / math.pi)
        doubled = x.square().mul_(0.044715 * scale).add_(scale).mul_(x)
        return doubled.sigmoid_().mul_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward(gradient, *ctx.saved_tensors, approximate="tanh")


def _is_transformed() -> bool:
    """Tell whether `torch.func` or forward-mode derivatives are on, which oneDNN cannot serve."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


class _Product(torch.autograd.Function):
    """A product whose gradient reaches its input alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: tuple[Weight, Any, Tensor | None]) -> Tensor:
        ctx.weight, ctx.packed, bias = frozen
        return _packed_product(x, ctx.packed, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # a gradient of this gradient is wanted
            return gradient @ ctx.weight, None
        if isinstance(ctx.packed, TwoWays):
            return ctx.packed.gradient(gradient), None
        return _gradient(gradient, ctx.weight), None
