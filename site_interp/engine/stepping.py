"""One more token on many paths, each under its own variant."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.engine.layout import Path
from site_interp.engine.memory import within_memory
from site_interp.engine.tree import PrefixTree, batches
from site_interp.engine.variants import Variants
from site_interp.models.borrowing import hooked
from site_interp.models.tokens import Tokens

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


@within_memory
def target_losses(
    model: TransformerBridge,
    prompts: Sequence[Tokens],
    targets: Sequence[Tokens],
    variants: Variants,
    token_budget: int,
    loss: Callable[[Logits, Tensor], Float[Tensor, " row"]] | None = None,
) -> Float[Tensor, "prompt variant"]:
    """The summed cross-entropy, or `loss`, of each prompt's targets, under every variant.

    Variants act on the last prompt token alone.
    """
    count, longest = variants.count, max(map(len, targets))
    losses = torch.zeros(len(prompts) * count)
    for indices, size in batches([p[:-1] for p in prompts], token_budget, count * longest):
        with PrefixTree(model, size, token_budget) as tree:
            prefixes = tree.prefill([prompts[i][:-1] for i in indices])
            rows = [(i, variant) for i in indices for variant in range(count)]
            paths = [prefix for prefix in prefixes for _ in range(count)]
            for place in range(longest):
                live = [n for n, (i, _) in enumerate(rows) if place < len(targets[i])]
                rows, paths = [rows[n] for n in live], [paths[n] for n in live]
                given = [targets[i][place - 1] if place else prompts[i][-1] for i, _ in rows]
                wanted = torch.tensor([targets[i][place] for i, _ in rows])
                cells = torch.tensor([i * count + variant for i, variant in rows])
                chosen = [variant for _, variant in rows]
                paths, passes = step(tree, paths, given, None if place else variants, chosen)
                for span, logits in passes:
                    losses[cells[span]] += (loss or cross_entropy)(logits, wanted[span]).cpu()
    return losses.view(-1, count)


def cross_entropy(logits: Logits, targets: Tensor) -> Float[Tensor, " row"]:
    """In fp32, whatever the model's dtype."""
    return torch.nn.functional.cross_entropy(
        logits.float(), targets.to(logits.device), reduction="none"
    )
