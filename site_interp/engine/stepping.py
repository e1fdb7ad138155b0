"""One more token on many paths, each under its own variant."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.engine.layout import Path
from site_interp.engine.state import hooked
from site_interp.engine.tokens import Tokens
from site_interp.engine.tree import PrefixTree, batches
from site_interp.engine.variants import Variants

Logits = Float[Tensor, "row vocab"]


def step(
    tree: PrefixTree,
    paths: Sequence[Path],
    tokens: Sequence[int],
    variants: Variants | None,
    chosen: Sequence[int],
) -> tuple[list[Path], Iterator[tuple[slice, Logits]]]:
    """The longer paths, and their logits pass by pass. Row i runs under variant `chosen[i]`."""
    longer, passes = tree.extend(paths, tokens, width=variants.width if variants else None)
    variant_of = np.array(chosen)

    def run() -> Iterator[tuple[slice, Logits]]:
        for one in passes:
            cells = one.layout.cells
            newest = np.zeros(len(cells), dtype=np.int64)
            with hooked(tree.model, variants.hooks(variant_of[cells], newest) if variants else []):
                logits = one.logits()
            yield one.layout.span, logits

    return longer, run()


def first_token_losses(
    model: TransformerBridge,
    prompts: Sequence[Tokens],
    targets: Sequence[int],
    variants: Variants,
    token_budget: int,
) -> Float[Tensor, "prompt variant"]:
    """The cross-entropy of each prompt's target under every variant."""
    count = variants.count
    losses = torch.empty(len(prompts), count)
    for indices, size in batches([prompt[:-1] for prompt in prompts], token_budget, count):
        with PrefixTree(model, size, token_budget) as tree:
            prefixes = tree.prefill([prompts[i][:-1] for i in indices])
            rows = np.repeat(indices, count)
            paths = [prefix for prefix in prefixes for _ in range(count)]
            last = [prompts[i][-1] for i in rows]
            wanted = torch.tensor([targets[i] for i in rows])
            _, passes = step(tree, paths, last, variants, list(range(count)) * len(indices))
            found = [cross_entropy(logits, wanted[span]).cpu() for span, logits in passes]
            losses[indices] = torch.cat(found).view(-1, count)
    return losses


def cross_entropy(logits: Logits, targets: Tensor) -> Float[Tensor, " row"]:
    """In fp32, whatever the model's dtype."""
    return torch.nn.functional.cross_entropy(
        logits.float(), targets.to(logits.device), reduction="none"
    )
