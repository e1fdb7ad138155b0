"""Computing a model's logits in fp32, whatever its dtype.

bf16 holds a logit of 20 only to the nearest 0.125, which is more than most heads add to it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from site_interp.models.architecture import own_weights
from site_interp.models.bridges import model_dtype

_AT_ONCE = 2**21  # weights that are widened at a time, so that no whole copy is held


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
