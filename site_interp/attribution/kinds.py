"""What kind of head is each head? The classic tests need no task, no pairs and no fit.

Four kinds are read from the attention on random tokens that are said twice. Two more are read from
what a head writes when it attends to one token alone (Wang et al. 2022).
"""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.heads import KINDS, head_name
from site_interp.data.prompts import Template, without_replacement
from site_interp.engine.activations import through
from site_interp.engine.attention_weights import attended
from site_interp.engine.jobs import running
from site_interp.engine.passes import StopPass
from site_interp.engine.token_budget import within_memory
from site_interp.models.architecture import input_device
from site_interp.models.hook_points import BLOCK_IN, BLOCK_OUT, HEADS, hook_name, hooked
from site_interp.models.shortcuts import skipping_blocks
from site_interp.models.tokens import Prompter, Tokens

_SEQUENCES = 4
_LENGTH = 25
_TOP = 5
Samples = Float[Tensor, "sample layer head kind"]
"""Each head's value in the test of each of `KINDS`, for each of the random tokens."""


def head_kinds(
    model: TransformerBridge,
    *,
    seed: int = 0,
    token_budget: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Score every head for six well-known kinds of behaviour. Each score lies between 0 and 1.

        head_kinds(model).nlargest(5, "induction")

    The result has a row for each head, with its `name`, `layer` and `head`. The model reads four
    sequences of 25 random tokens, each said twice, after BOS where the tokenizer has one. Four
    scores are the mean attention from a token of the second half:

    - `induction` is the attention to the token after that token's first occurrence.
    - `previous_token` is the attention to the token just before it.
    - `duplicate_token` is the attention to its first occurrence.
    - `first_token` is the attention to position 0, where many heads rest when they are idle.

    For the other two scores, the head reads one of those 100 tokens alone, as it stands after the
    first block. The head's output then goes straight to the unembedding:

    - `copying` is the share of the tokens that are then among the 5 highest logits.
    - `suppressing` is the share of the tokens that are among the 5 lowest logits. Tokens that the
      model never predicts can fill those places, as Pythia's runs of spaces do, so a score of 0
      does not rule suppression out.

    Args:
        seed: Decides which random tokens are drawn.
    """
    with running(model, token_budget, progress):
        return kinds_frame(kind_samples(model, seed).mean(0))


def kinds_frame(means: Float[Tensor, "layer head kind"]) -> pd.DataFrame:
    """Return the table of `head_kinds`, from each head's mean score for each kind."""
    layer, head = np.indices(means.shape[:2]).reshape(2, -1)
    frame = pd.DataFrame({"name": map(head_name, layer, head), "layer": layer, "head": head})
    return frame.join(pd.DataFrame(means.flatten(0, 1).numpy(), columns=list(KINDS)))


@within_memory
def kind_samples(
    model: TransformerBridge, seed: int = 0, only: tuple[int, int] | None = None
) -> Samples:
    """Run the tests on all heads, or on `only` one head. Call this inside `running`."""
    prompter = Prompter(model, Template())
    bos = prompter.tokenizer.bos_token_id
    start = prompter.leading or (() if bos is None else (bos,))
    ordinary = prompter.ordinary_tokens()
    length = min(_LENGTH, len(ordinary), (prompter.context - len(start)) // 2)
    draws = (
        without_replacement(len(ordinary), length, seed, f"kinds/{i}") for i in range(_SEQUENCES)
    )
    halves = [tuple(ordinary[i] for i in drawn) for drawn in draws]
    layers = range(only[0], only[0] + 1) if only else range(model.cfg.n_layers)
    heads = slice(only[1], only[1] + 1) if only else slice(None)
    attention = _attention(model, start, halves, layers)[:, :, heads]
    writing = _writing(prompter, model, start, halves, layers, heads)
    return torch.cat([attention, writing], dim=-1)


def _attention(
    model: TransformerBridge, start: Tokens, halves: list[Tokens], layers: range
) -> Samples:
    """Return the attention that each token of a second half gives to each kind's target."""
    prompts = [start + half + half for half in halves]
    length = len(halves[0])
    found = []
    for token in attended(model, prompts, layers=layers, every_token=True):
        position = token.weights.shape[-1] - 1
        earlier = position - length  # the place of this token's first occurrence
        if earlier >= len(start):
            # The targets are those of induction, previous_token, duplicate_token and first_token.
            found.append(token.weights[..., [earlier + 1, position - 1, earlier, 0]])
    return torch.stack(found)


def _writing(
    prompter: Prompter,
    model: TransformerBridge,
    start: Tokens,
    halves: list[Tokens],
    layers: range,
    heads: slice,
) -> Samples:
    """Tell, for each token and head, whether that token is among the highest and lowest logits."""
    device = input_device(model)
    prompts = torch.tensor([start + half for half in halves], device=device)
    streams = _stopped_at(model, prompts, hook_name(0, BLOCK_OUT))[:, len(start) :].flatten(0, 1)
    tokens = prompts[:, len(start) :].reshape(-1, 1)
    found = []
    for layer in layers:
        # A token that stands alone can only attend to itself.
        entry = (hook_name(layer, BLOCK_IN), lambda x, hook: streams[:, None].to(x))
        with skipping_blocks(model, layer), hooked(model, [entry]):
            z = _stopped_at(model, tokens, hook_name(layer, HEADS))[:, 0]
        for head in range(model.cfg.n_heads)[heads]:
            # The unembedding may have more rows than the tokenizer has tokens.
            logits = _direct_logits(model, layer, head, z)[:, : prompter.size]
            own = logits.gather(1, tokens.to(logits.device))
            ranks = torch.stack([(logits > own).sum(1), (logits < own).sum(1)], dim=1)
            found.append((ranks < _TOP).to(device))
    return torch.stack(found, dim=1).unflatten(1, (len(layers), -1)).cpu().float()


def _direct_logits(
    model: TransformerBridge, layer: int, head: int, z: Float[Tensor, "token head d_head"]
) -> Float[Tensor, "token vocab"]:
    """Send one head's z through its output projection, the final norm and the unembedding."""
    block = model.blocks[layer]
    alone = torch.zeros(len(z) + 1, *z.shape[1:], dtype=z.dtype, device=z.device)
    alone[:-1, head] = z[:, head]
    with_bias = through(model, block.attn.o, alone.flatten(1)[None])
    # Some blocks, such as Gemma's, norm what the heads write before they add it to the stream.
    norms = [block.ln1_post] if hasattr(block, "ln1_post") else []
    x = with_bias[:, :-1] - with_bias[:, -1:]
    for norm in (*norms, model.ln_final):
        has_weights = next(norm.parameters(), None) is not None  # OLMo's norms have none.
        x = through(model, norm, x) if has_weights else norm(x)
    return through(model, model.unembed, x)[0]


def _stopped_at(model: TransformerBridge, tokens: Tensor, point: str) -> Tensor:
    """Run a plain pass as far as a hook point, and return the activation there."""
    found = []

    def stop(x: Tensor, hook: Any) -> None:
        found.append(x)
        raise StopPass

    with suppress(StopPass), hooked(model, [(point, stop)]):
        model.original_model(input_ids=tokens, use_cache=False, output_attentions=False)
    return found[0]
