"""Fused attention, for the passes in which no hook reads the attention scores or pattern.

TransformerLens computes attention step by step, so that scores and patterns have hook points. On a
CPU that takes a third of a long prompt's time: each step goes over all the scores again, and the
keys are copied for every query head. So when no hook is on those points, a block calls the model's
own attention module, with torch's fused kernel. The module's projections are still the bridge's, so
`hook_q`, `hook_k`, `hook_v` and `hook_z` work as usual. GPT-2's own module projects q, k and v in
one layer, past those hook points, so its few steps are written out here.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformers import AttentionInterface

from site_interp.models.architecture import replaced_attribute
from site_interp.models.shortcuts import all_of
from site_interp.models.wrappers import has_hooks

_NAME = "site_interp_fused"
_MODULES = ("LlamaAttention", "MistralAttention", "MixtralAttention", "Qwen3Attention")
"""The attention modules that are known to compute plain scaled dot-product attention."""
_SWITCHES = ("use_attn_result", "use_attn_in", "use_split_qkv_input")


def fused_attention(model: TransformerBridge) -> AbstractContextManager[None]:
    """Use fused attention where possible, for one pass with a 4D mask. Add the hooks first."""
    fused = filter(_can_fuse, (block.attn for block in model.blocks))
    return all_of(replaced_attribute(own, "forward", _fused_forward(own)) for own in fused)


def _fused_forward(attention: Any) -> Callable[..., tuple[Tensor, None]]:
    is_gpt2 = _is_plain_gpt2(attention.original_component)
    return partial(_gpt2_forward if is_gpt2 else _forward, attention)


def _is_plain_gpt2(module: Any) -> bool:
    if type(module).__name__ != "GPT2Attention" or module.training:
        return False
    is_unusual = module.scale_attn_by_inverse_layer_idx or module.reorder_and_upcast_attn
    return module.scale_attn_weights and not is_unusual


def _can_fuse(attention: Any) -> bool:
    module = attention.original_component
    if type(module).__name__ not in _MODULES and not _is_plain_gpt2(module):
        return False
    if "forward" in vars(attention):
        return False
    if any(getattr(attention.config, switch, False) for switch in _SWITCHES):
        return False
    kept = attention.hook_in, attention.hook_out
    skipped = [p for p in attention.children() if isinstance(p, HookPoint) and p not in kept]
    return not has_hooks(*skipped)


def _forward(attention: Any, hidden_states: Tensor, **options: Any) -> tuple[Tensor, None]:
    own = attention.original_component
    with replaced_attribute(own.config, "_attn_implementation_internal", _NAME):
        output, _ = own(attention.hook_in(hidden_states), **options)
    return attention.hook_out(output), None


def _gpt2_forward(
    attention: Any,
    hidden_states: Float[Tensor, "lane width d_model"],
    past_key_values: Any,
    attention_mask: Float[Tensor, "lane #head width key"],
    **unused: Any,
) -> tuple[Float[Tensor, "lane width d_model"], None]:
    own = attention.original_component
    x = attention.hook_in(hidden_states)
    by_head = *x.shape[:2], -1, own.head_dim
    projections = attention.q, attention.k, attention.v
    queries, keys, values = (layer(x).reshape(by_head).transpose(1, 2) for layer in projections)
    keys, values = past_key_values.update(keys, values, own.layer_idx)
    z, _ = _attend(own, queries, keys, values, attention_mask, own.head_dim**-0.5)
    return attention.hook_out(attention.o(z.flatten(2))), None


def _attend(
    module: nn.Module,
    queries: Float[Tensor, "lane head width d_head"],
    keys: Float[Tensor, "lane kv_head key d_head"],
    values: Float[Tensor, "lane kv_head key d_head"],
    mask: Float[Tensor, "lane #head width key"],
    scaling: float,
    **unused: Any,
) -> tuple[Float[Tensor, "lane width head d_head"], None]:
    """Compute attention. Query heads that share their keys run as one head with more queries."""
    lanes, heads, width, d_head = queries.shape
    key_heads = keys.shape[1]
    queries = queries.reshape(lanes, key_heads, -1, d_head)
    if mask.shape[1] > 1:
        mask = mask.reshape(lanes, key_heads, -1, mask.shape[-1])
    elif width > 1:
        mask = mask.repeat(1, 1, heads // key_heads, 1)
    z = nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
    return z.reshape(lanes, heads, width, d_head).transpose(1, 2), None


AttentionInterface.register(_NAME, _attend)
