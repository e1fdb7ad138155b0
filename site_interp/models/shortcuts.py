"""Leaving out, for one pass, the parts of a model whose results are known or are never read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import GatedMLPBridge, MLPBridge
from transformers.pytorch_utils import Conv1D

from site_interp.models.architecture import has_joint_norm, input_device, replaced_attribute
from site_interp.models.linear_layers import gradient_only, linear, matrix_view
from site_interp.models.wrappers import has_hooks

_MOST_HEADS = 0.7  # of a layer: with more, picking out their weights costs more than it saves
_GIVES_TUPLES = "_site_interp_blocks_give_tuples"


@contextmanager
def all_of(contexts: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def skipping_blocks(model: TransformerBridge, count: int) -> AbstractContextManager[None]:
    """Let the first `count` blocks do nothing. A hook must put the right input into the next."""
    note_block_outputs(model)

    def skip(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, None) if vars(model)[_GIVES_TUPLES] else hidden_states

    return all_of(replaced_attribute(b, "forward", skip) for b in list(model.blocks)[:count])


def skipping_attention(block: Any) -> AbstractContextManager[None]:
    """Let a block's attention give zeros. None of its hook points is passed."""

    def skip(hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return torch.zeros_like(hidden_states), None

    return replaced_attribute(block.attn, "forward", skip)


def skipping_projection(projection: Any, width: int) -> AbstractContextManager[None]:
    """Let one of attention's projections give zeros of this width. Its hook points still work."""

    def skip(x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], width)

    return replaced_attribute(projection.original_component, "forward", skip)


def projecting_only(
    model: TransformerBridge, block: Any, heads: Bool[Tensor, " head"]
) -> AbstractContextManager[None]:
    """Let a block compute the queries, keys and values of these heads, and zeros for the others.

    It does so on a CPU, for plain layers. A GPU would lose more by the extra steps than it gains.
    """
    norms_heads_together = any(has_joint_norm(block.attn, kind, model.cfg.d_head) for kind in "qk")
    if heads.float().mean() > _MOST_HEADS or norms_heads_together:
        return nullcontext()

    def some(layer: nn.Linear, x: Tensor) -> Tensor:
        by_head = layer.weight.unflatten(0, (-1, model.cfg.d_head))
        chosen = heads.view(len(by_head), -1).any(1)  # a key serves a whole group of heads
        output = x.new_zeros(*x.shape[:-1], *by_head.shape[:2])
        if chosen.any():
            rows = chosen.repeat_interleave(model.cfg.d_head)
            bias = None if layer.bias is None else layer.bias[rows]
            found = linear(x, by_head[chosen].flatten(0, 1), bias)
            output[..., chosen, :] = found.unflatten(-1, (-1, model.cfg.d_head))
        return output.flatten(-2)

    parts = block.attn.submodules
    layers = [getattr(parts.get(name), "original_component", None) for name in "qkv"]
    plain = [layer for layer in layers if type(layer) is nn.Linear and layer.weight.is_cpu]
    return all_of(replaced_attribute(layer, "forward", partial(some, layer)) for layer in plain)


def writing_only(
    block: Any, heads: Bool[Tensor, " head"], known: Callable[..., tuple[Tensor, Tensor]]
) -> AbstractContextManager[None]:
    """Let a block's output projection read only these heads, on a CPU and in fp32.

    `known(project)` returns a z that all the other heads have, and the projection of that z.
    """
    layer = block.attn.submodules["o"].original_component
    if not _is_plain(layer) or has_hooks(layer) or heads.float().mean() > _MOST_HEADS:
        return nullcontext()
    weight = matrix_view(layer)

    def some(x: Tensor) -> Tensor:
        z, output = known(partial(linear, weight=weight, bias=layer.bias))
        change = x.reshape(z.shape)[:, heads] - z[:, heads]
        by_head = weight.T.unflatten(0, (len(heads), -1))
        if heads.any():
            output = output[:, 0] + linear(change.flatten(1), by_head[heads].flatten(0, 1).T)
        return output.view(*x.shape[:-1], -1)

    return replaced_attribute(layer, "forward", some)


def mlp_for_gradient_only(block: Any) -> AbstractContextManager[None]:
    """Let an MLP's last layer give zeros with the right gradient. A hook must give the output.

    Add that hook afterwards. An MLP that has hooks already runs whole, since they would read zeros.
    """
    mlp: Any = getattr(block, "mlp", None)
    if type(mlp) not in (MLPBridge, GatedMLPBridge) or block.hook_mlp_out is not mlp.hook_out:
        return nullcontext()
    layer = getattr(mlp.submodules.get("out"), "original_component", None)
    if not _is_plain(layer) or has_hooks(*mlp.modules()):
        return nullcontext()
    return replaced_attribute(layer, "forward", partial(gradient_only, weight=matrix_view(layer)))


def _is_plain(layer: Any) -> bool:
    """Tell whether this is an ordinary linear layer that computes on the CPU and in fp32."""
    if type(layer) not in (nn.Linear, Conv1D) or type(layer.weight) is not nn.Parameter:
        return False
    is_fp32 = layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return layer.weight.is_cpu and is_fp32


def mlp_only_at(
    block: Any, cells: Int[Tensor, " read"], is_needed: bool = True
) -> AbstractContextManager[None]:
    """Let a block's MLP give zeros, but at these places in the flattened pass, if it is needed."""
    mlp = getattr(getattr(block, "mlp", None), "original_component", None)
    if mlp is None:
        return nullcontext()
    whole = mlp.forward
    gives_tuples = hasattr(mlp, "experts")  # as some mixtures of experts do

    def some(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or x.dim() != 3:  # the other arguments may have a row for each token
            return whole(x, *args, **kwargs)
        if not is_needed and not gives_tuples:
            return torch.zeros_like(x)
        rows = x.flatten(0, 1)
        places = cells.to(x.device) if len(cells) else cells.new_zeros(1).to(x.device)
        found = whole(rows[places][None])
        output, *rest = found if isinstance(found, tuple) else [found]
        spread = torch.zeros_like(rows, dtype=output.dtype)
        spread[places] = output[0].to(x.device)
        return (spread.view_as(x), *rest) if isinstance(found, tuple) else spread.view_as(x)

    return replaced_attribute(mlp, "forward", some)


def unembedding_only(model: TransformerBridge, tokens: list[int]) -> AbstractContextManager[None]:
    """Let the unembedding give these tokens' logits, and zeros for all others, on a CPU."""
    layer = model.unembed.original_component
    if type(layer) is not nn.Linear or not _is_plain(layer):
        return nullcontext()

    def some(x: Tensor) -> Tensor:
        bias = None if layer.bias is None else layer.bias[tokens]
        logits = x.new_zeros(*x.shape[:-1], len(layer.weight))
        logits[..., tokens] = nn.functional.linear(x, layer.weight[tokens], bias)
        return logits

    return replaced_attribute(layer, "forward", some)


def note_block_outputs(model: TransformerBridge) -> None:
    """Note whether the blocks return tuples, which differs between architectures.

    One token is run to see, so no shortcut may be in force.
    """
    if _GIVES_TUPLES not in vars(model):
        outputs: list[Any] = []
        with model.blocks[0].register_forward_hook(lambda *call: outputs.append(call[2])):
            model.original_model(
                input_ids=torch.zeros(1, 1, dtype=torch.long).to(input_device(model))
            )
        vars(model)[_GIVES_TUPLES] = isinstance(outputs[0], tuple)
