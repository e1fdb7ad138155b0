"""Reading every head's output at the last token of prompts."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.templates import Template
from site_interp.edits.architecture import head_shape
from site_interp.edits.hooks import Z, z_name
from site_interp.engine.cache import StopPass
from site_interp.engine.memory import within_memory
from site_interp.engine.running import running
from site_interp.engine.tree import Pass, PrefixTree, batches
from site_interp.errors import OptionError
from site_interp.models.borrowing import hooked, require_bridge
from site_interp.models.tokens import Prompter, Tokens
from site_interp.progress import progress_bar
from site_interp.settings.recipe import TOKEN_BUDGET

Heads = Float[Tensor, "prompt layer head d_head"]


@within_memory
def capture_heads(
    model: TransformerBridge,
    prompts: Sequence[str],
    *,
    bos: bool | None = None,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
) -> Heads:
    """`hook_z` at the last token of each finished prompt, in fp32 on the CPU."""
    encoded = _encode(model, prompts, bos)
    with running(model, token_budget):
        heads = torch.empty(len(encoded), *head_shape(model), dtype=torch.float32, device="cpu")
        for indices, found in _capture(model, encoded, token_budget, progress):
            heads[indices] = found
    return heads


def task_embedding(
    model: TransformerBridge,
    prompts: Sequence[str],
    *,
    bos: bool | None = None,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
) -> Float[Tensor, "layer head d_head"]:
    """The mean of `capture_heads` over the prompts."""
    return mean_heads(model, [_encode(model, prompts, bos)], token_budget, progress)[0]


@within_memory
def mean_heads(
    model: TransformerBridge, groups: Sequence[Sequence[Tokens]], token_budget: int, progress: bool
) -> Float[Tensor, "group layer head d_head"]:
    """The mean over each group of prompts. Groups share whatever their prompts have in common."""
    sizes = torch.tensor([len(group) for group in groups])
    owner = torch.arange(len(groups)).repeat_interleave(sizes)
    prompts = [prompt for group in groups for prompt in group]
    with running(model, token_budget):
        total = torch.zeros(len(groups), *head_shape(model), dtype=torch.float64)
        for indices, found in _capture(model, prompts, token_budget, progress):
            total.index_add_(0, owner[indices], found.double())
    return (total / sizes.view(-1, 1, 1, 1)).float()


def _encode(model: TransformerBridge, prompts: Sequence[str], bos: bool | None) -> list[Tokens]:
    require_bridge(model)
    texts = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise OptionError("prompts must be a list of one or more strings.")
    prompter = Prompter(model, Template(bos=bos))
    return [prompter.encode(text, f"Prompt {i}") for i, text in enumerate(texts, start=1)]


def _capture(
    model: TransformerBridge, prompts: Sequence[Tokens], token_budget: int, progress: bool
) -> Iterator[tuple[list[int], Heads]]:
    with progress_bar("Capturing heads", len(prompts), progress, "prompt") as bar:
        # Nothing is built on these prompts later, so a small tree does as well as a large one.
        for indices, size in batches(prompts, token_budget // 2):
            with PrefixTree(model, size, token_budget) as tree:
                paths, passes = tree.insert([prompts[i] for i in indices])
                ends = np.array([path[-1] for path in paths])
                for one in passes:
                    span = one.layout.span  # in a new tree, a token's number is its slot
                    inside = ((ends >= span.start) & (ends < span.stop)).nonzero()[0]
                    if len(inside):
                        yield [indices[i] for i in inside], _read(one, ends[inside] - span.start)
                        bar.update(len(inside))
                    else:
                        one.run(cache_only=True)


def _read(one: Pass, cells: np.ndarray) -> Heads:
    model, chosen = one.tree.model, torch.from_numpy(cells)
    found: list[Tensor] = []

    def read(z: Z, hook: Any, *, last: bool) -> None:
        found.append(z.flatten(0, 1)[chosen].to("cpu", torch.float32))
        if last:
            raise StopPass

    layers = model.cfg.n_layers
    with hooked(model, [(z_name(i), partial(read, last=i == layers - 1)) for i in range(layers)]):
        one.run()
    return torch.stack(found, dim=1)
