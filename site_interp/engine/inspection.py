"""Looking inside one head: where it attends, and which tokens an output of it favours."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.engine.cache import StopPass
from site_interp.engine.state import hooked
from site_interp.engine.support import running
from site_interp.engine.tokens import Tokens
from site_interp.engine.tree import PrefixTree
from site_interp.errors import ModelError


def last_token_attention(
    model: TransformerBridge, prompt: Tokens, layer: int, token_budget: int
) -> Float[Tensor, "head pos"]:
    """One layer's attention from the prompt's last token."""
    found: list[Tensor] = []

    def read(pattern: Float[Tensor, "1 head 1 pos"], hook: Any) -> None:
        found.append(pattern[0, :, 0].to("cpu", torch.float32))
        raise StopPass

    with running(model, token_budget), PrefixTree(model, len(prompt), token_budget) as tree:
        _, passes = tree.extend(tree.prefill([prompt[:-1]]), prompt[-1:])
        with hooked(model, [(f"blocks.{layer}.attn.hook_pattern", read)]):
            next(passes).run()
    if not found:
        raise ModelError(f"Layer {layer} of this model gives no attention pattern.")
    return found[0]


def written_by(
    model: TransformerBridge, layer: int, z: Float[Tensor, "head d_head"]
) -> Float[Tensor, " d_model"]:
    """z · W_O, without the bias. The projection is called, since its weight may be quantised."""
    table = model.original_model.get_input_embeddings().weight
    both = torch.stack([z, torch.zeros_like(z)]).flatten(1).unsqueeze(0).to(table)
    with_bias, bias = model.blocks[layer].attn.o(both)[0].to("cpu", torch.float32)
    return with_bias - bias


def direct_logits(
    model: TransformerBridge, layer: int, head: int, z: Float[Tensor, " d_head"], token_budget: int
) -> Float[Tensor, " vocab"]:
    """The logit lens: `z` through the head's output projection, the final norm and the unembedding.

    Biases are taken off, and the result has mean zero.
    """
    block, table = model.blocks[layer], model.original_model.get_input_embeddings().weight
    outputs = torch.zeros(model.cfg.n_heads, len(z))
    outputs[head] = z
    with running(model, token_budget):
        written = written_by(model, layer, outputs).to(table)
        written = torch.stack([written, torch.zeros_like(written)]).unsqueeze(0)
        if hasattr(block, "ln1_post"):  # Gemma norms what attention writes
            written = block.ln1_post(written)
        logits = model.unembed(model.ln_final(written))[0].to("cpu", torch.float32)
    change = logits[0] - logits[1]
    return change - change.mean()
