"""Looking inside one head: where it attends, and which tokens an output of it favours."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.offloaded import execution_device
from site_interp.engine.cache import StopPass
from site_interp.engine.jobs import running
from site_interp.engine.memory import within_memory
from site_interp.engine.tree import PrefixTree
from site_interp.errors import ModelError
from site_interp.models.borrowing import hooked, model_dtype
from site_interp.models.tokens import Tokens


@within_memory
def last_token_attention(
    model: TransformerBridge, prompt: Tokens, layer: int
) -> Float[Tensor, "head pos"]:
    """One layer's attention from the prompt's last token."""
    found: list[Tensor] = []

    def read(pattern: Float[Tensor, "1 head 1 pos"], hook: Any) -> None:
        found.append(pattern[0, :, 0].to("cpu", torch.float32))
        raise StopPass

    with running(model), PrefixTree(model, len(prompt)) as tree:
        _, passes = tree.extend(tree.prefill([prompt[:-1]]), [prompt[-1:]])
        with hooked(model, [(f"blocks.{layer}.attn.hook_pattern", read)]):
            next(passes).run()
    if not found:
        raise ModelError(f"Layer {layer} of this model gives no attention pattern.")
    return found[0]


def written_by(
    model: TransformerBridge, layer: int, z: Float[Tensor, "head d_head"]
) -> Float[Tensor, " d_model"]:
    """z · W_O, without the bias. The projection is called, since its weight may be quantised."""
    both = torch.stack([z, torch.zeros_like(z)]).flatten(1).unsqueeze(0)
    with_bias, bias = _through(model, [model.blocks[layer].attn.o], both)[0]
    return with_bias - bias


def direct_logits(
    model: TransformerBridge, layer: int, head: int, z: Float[Tensor, " d_head"]
) -> Float[Tensor, " vocab"]:
    """The logit lens: `z` through the head's output projection, the final norm and the unembedding.

    Biases are taken off, and the result has mean zero.
    """
    block = model.blocks[layer]
    norms = [block.ln1_post] if hasattr(block, "ln1_post") else []  # Gemma norms what heads write
    outputs = torch.zeros(model.cfg.n_heads, len(z))
    outputs[head] = z
    with running(model):
        written = written_by(model, layer, outputs)
        written = torch.stack([written, torch.zeros_like(written)]).unsqueeze(0)
        logits = _through(model, [*norms, model.ln_final, model.unembed], written)[0]
    change = logits[0] - logits[1]
    return change - change.mean()


def _through(
    model: TransformerBridge, parts: list[nn.Module], x: Float[Tensor, "1 pos d_in"]
) -> Float[Tensor, "1 pos d_out"]:
    """Call parts of the model in turn, each on its own device."""
    for part in parts:
        x = part(x.to(execution_device(part), model_dtype(model)))
    return x.to("cpu", torch.float32)
