"""How a frozen model's linear layers are computed: quickly, exactly, and in little memory.

**On a CPU.** Torch's linear layer calls a BLAS library, which leaves half of an AMD processor idle.
Torch also ships oneDNN, which does not, but has no backward pass for it. A frozen weight needs only
the input's gradient, and that is the same routine on the weight's transpose. Both can read the
weight where it lies. A long job that cannot change the weights also packs a copy into oneDNN's own
layout, which gains most on a few rows. On an Intel processor torch's routine takes the gradient,
since oneDNN is slower there on a transpose, above all where the width is a power of two. Without
AVX-512, torch's routine also takes every product of many rows.

The choice follows a rule and is never timed, so that a seed gives the same bits each time.

A fit of a few rows a step holds its copy in 16 bits where that loses nothing (`half_weights.py`).
The routines of oneDNN are private to torch. If a release lacks one, torch's own product serves.

**Logits** are computed in fp32. bf16 holds a logit of 20 only to the nearest 0.125, which is more
than most heads add to it.

**Offloaded and packed weights** are fetched or unpacked for one call. Autograd would hold on to
each, and so to the whole model by the end of a pass. Instead, the call is made again in the
backward pass.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from transformer_lens.model_bridge import TransformerBridge
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from site_interp.models.architecture import own_weights, replaced_attribute
from site_interp.models.bridges import model_dtype
from site_interp.models.half_weights import TwoWays, fits_half, in_fp16

Weight = Float[Tensor, "d_out d_in"]
_SMALLEST = 2**16  # numbers in a weight; below that, the call costs more than it saves
_PACKED_BYTES = 600 * 10**6  # the most that the packed copies may take
_LARGEST_BLOCK = 2**25 - 2**16
_PACKED_FOR_ROWS = 256
_PACKED = "_site_interp_packed"
# An older torch does not name the processor.
_PROCESSOR: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_ON_INTEL = "Intel" in _PROCESSOR.get("cpu_name", "")
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 48
_FEW_ROWS_IF_PACKED = 128
_ROUTINES = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")

# oneDNN, and torch's wrapper of it, each keep a kernel of half a megabyte for every number of rows
# that they meet, up to 1,024. They read these limits at their first product.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "128")

_AT_ONCE = 2**21  # weights that are widened at a time, so that no whole copy is held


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


@contextmanager
def packed_weights(model: nn.Module, in_half: bool = False) -> Iterator[None]:
    """Inside `fast_products`, hold packed copies of as many weights as there is room for.

    Packing takes about as long as ten passes of one token. With `in_half`, a weight that fits 16
    bits is held that way, with its transpose for the gradient. That takes longer to prepare.
    """
    room = _PACKED_BYTES
    layers = []
    for layer in model.modules():
        if getattr(vars(layer).get("forward"), "func", None) is _forward:
            room -= matrix_view(layer).numel() * (4 if in_half else matrix_view(layer).itemsize)
            if room >= 0 and _PACKED not in vars(layer):
                layers.append(layer)
    with ExitStack() as stack:
        with ThreadPoolExecutor(2) as threads:  # the routine for 16 bits uses only one core
            copies = (
                threads.map(_in_half, layers) if in_half else map(pack, map(matrix_view, layers))
            )
            for layer, packed in zip(layers, copies, strict=True):
                stack.enter_context(replaced_attribute(layer, _PACKED, packed))
        yield


def _in_half(layer: Any) -> Weight | TwoWays:
    weight, bias = matrix_view(layer).detach(), layer.bias
    if weight.dtype == torch.bfloat16:
        forward = partial(product, weight=pack(weight), bias=bias)
        return TwoWays(forward, partial(product, weight=pack(weight.T)))
    return in_fp16(weight, bias) if fits_half(weight) else pack(weight)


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
    if (x.requires_grad and torch.is_grad_enabled()) or not _suits_any_onednn(weight):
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
    # GPT-2 stores its weights transposed, which suits oneDNN as well as a packed weight does.
    if _ON_INTEL or _suits_torch(gradient, weight.T.is_contiguous()) or not _has_onednn():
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
    packed = vars(layer).get(_PACKED, weight)
    in_half = isinstance(packed, TwoWays)
    if not in_half and _suits_torch(x, is_packed=packed is not weight):
        return type(layer).forward(layer, x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _packed_product(x, packed, bias)
    if in_half and x.dtype == torch.float32:
        return _Product.apply(x, (weight, packed, bias))
    # In two dimensions oneDNN's result is no view, so that a hook may change it in place.
    rows = _Product.apply(x.reshape(-1, x.shape[-1]), (weight, packed, bias))
    return rows.view(*x.shape[:-1], -1)


def _packed_product(
    x: Float[Tensor, "*rows d_in"], packed: Weight | TwoWays, bias: Tensor | None
) -> Float[Tensor, "*rows d_out"]:
    return packed.product(x) if isinstance(packed, TwoWays) else product(x, packed, bias)


def _suits_torch(x: Float[Tensor, "*rows d_in"], is_packed: bool = False) -> bool:
    """Tell whether torch's routine is as fast as oneDNN's on these rows."""
    if x.dtype == torch.bfloat16:  # for which torch calls oneDNN itself
        return not is_packed
    most = _FEW_ROWS_IF_PACKED if is_packed else _FEW_ROWS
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


@contextmanager
def fp32_logits(model: TransformerBridge) -> Iterator[None]:
    """Compute the logits in fp32. What follows them, such as Gemma's cap, then runs in fp32 too."""
    layer = model.unembed.original_component
    layer = getattr(layer, "base_layer", layer)  # an adapter adds its own part afterwards
    if model_dtype(model).itemsize >= 4 or type(layer) is not nn.Linear:
        yield
        return
    with layer.register_forward_hook(_unrounded):
        yield


def _unrounded(
    layer: nn.Linear, args: tuple[Tensor, ...], rounded: Float[Tensor, "*rows vocab"]
) -> Float[Tensor, "*rows vocab"]:
    """Return the logits in fp32. Their gradient goes through the model's own product."""
    weights = dict(own_weights(layer))
    x = args[0].detach().float()
    parts = weights["weight"].detach().split(max(1, _AT_ONCE // x.shape[-1]))
    exact = torch.cat([nn.functional.linear(x, part.to(x)) for part in parts], dim=-1)
    if "bias" in weights:
        exact += weights["bias"].detach().to(x)
    exact = exact.to(rounded.device)
    return exact + (rounded - rounded.detach()) if rounded.requires_grad else exact


def recompute_transient_weights(model: nn.Module) -> None:
    for module in model.modules():
        offloaded = any(w.is_meta and w.ndim > 1 for w in module.parameters(recurse=False))
        if offloaded or parametrize.is_parametrized(module):
            vars(module)["forward"] = partial(_recomputing, module.forward)


def _recomputing(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)):
        return forward(*args, **kwargs)

    def call(*args: Any) -> Any:
        with parametrize.cached():
            return forward(*args, **kwargs)

    with set_checkpoint_early_stop(False):  # a call that is cut short would not put its weight away
        return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)
