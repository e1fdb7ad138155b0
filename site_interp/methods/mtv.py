"""Multimodal Task Vectors (Huang et al. 2024), as the SITE paper runs it.

The embedding is SITE's, but a head is either replaced or left alone, with a probability that
REINFORCE fits. A step draws one zero-shot example and several masks, which are variants on that
example's prefix, and moves the probabilities towards the masks of lower loss. Of some masks drawn
from the final probabilities, the one with the lowest validation loss is kept. It replaces its heads
at the last prompt token and at every generated token.
"""

import math
from collections.abc import Iterator

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.sampling import uniforms
from site_interp.data.task import Task
from site_interp.data.templates import Template
from site_interp.edits.injection import Alpha, Embedding, Injection
from site_interp.engine.layout import Path
from site_interp.engine.memory import within_memory
from site_interp.engine.probing import require_finite
from site_interp.engine.running import running
from site_interp.engine.stepping import cross_entropy, step, target_losses
from site_interp.engine.tree import PrefixTree, tree_size
from site_interp.engine.variants import Variants, gated
from site_interp.methods.gates import Item, Problem, how_many_fit
from site_interp.methods.record import record
from site_interp.models.borrowing import input_device
from site_interp.progress import progress_bar
from site_interp.settings.recipe import Baselines, Recipe

Masks = Float[Tensor, "mask layer head"]


@within_memory
def fit_mtv(
    model: TransformerBridge,
    task: Task,
    embedding: Embedding,
    template: Template,
    seed: int,
    recipe: Recipe,
    options: Baselines,
    token_budget: int,
    progress: bool,
) -> Injection:
    """Its `checkpoints` hold the final probabilities."""
    count, last = options.mtv_masks, options.mtv_steps
    with running(model, token_budget), progress_bar("Fitting MTV", last, progress, "step") as bar:
        drawing = Recipe(steps=last, n_valid=recipe.n_valid)
        problem = Problem.of(model, [task], template, drawing, seed, 0.0)
        placed = embedding[None].to(input_device(model))

        def variants(masks: Masks) -> Variants:
            return gated(placed, [0] * len(masks), masks.to(placed.device))

        logits = torch.full(embedding.shape[:2], -1.0, requires_grad=True)
        adam, history = torch.optim.Adam([logits], lr=options.mtv_lr), [math.nan]
        items = [item for _, item in problem.training]
        for number, (tree, prefix, item) in enumerate(_prefixed(model, items, count, token_budget)):
            masks = drawn_masks(_chances(logits), count, seed, str(number))
            _, passes = step(
                tree, [prefix] * count, item.prompt[-1:] * count, variants(masks), range(count)
            )
            wanted = torch.tensor(item.targets * count)
            losses = torch.cat([cross_entropy(found, wanted[span]).cpu() for span, found in passes])
            scores = (require_finite(losses) - losses.mean()) / (losses.std() + 0.001)
            adam.zero_grad()
            with torch.enable_grad():
                likelihood = torch.distributions.Bernoulli(_chances(logits)).log_prob(masks)
                (likelihood.sum((1, 2)) * scores).sum().backward()
            adam.step()
            history.append(losses.mean().item())
            bar.update()

        masks = drawn_masks(_chances(logits), options.mtv_final_masks, seed, "final")
        prompts, targets = zip(*problem.validation[0], strict=True)
        losses = target_losses(model, prompts, targets, variants(masks), token_budget).mean(0)
        validation = [math.nan] * last + [require_finite(losses).min().item()]
        return Injection(
            embedding,
            masks[losses.argmin()],
            method="mtv",
            history=pd.DataFrame(
                {"step": range(last + 1), "loss": history, "validation_loss": validation}
            ),
            checkpoints={last: _chances(logits)},
            **record(model, task, template, seed, options.of("mtv", recipe) | {"best_step": last}),
        )


def drawn_masks(chances: Alpha, count: int, seed: int, name: str) -> Masks:
    draws = torch.tensor(uniforms(count * chances.numel(), seed, f"mtv/{name}"))
    return (draws.view(count, *chances.shape) < chances).float()


def _chances(logits: Alpha) -> Alpha:
    return logits.sigmoid().clamp(0.001, 0.999)


def _prefixed(
    model: TransformerBridge, items: list[Item], room: int, token_budget: int
) -> Iterator[tuple[PrefixTree, Path, Item]]:
    """Each item with its prefix, computed ahead for as many items as the budget holds."""

    def size(some: list[Item]) -> int:
        return tree_size(item.prompt[:-1] for item in some) + room

    while items:
        count = how_many_fit(items, size, token_budget)
        window, items = items[:count], items[count:]
        with PrefixTree(model, size(window), token_budget) as tree:
            prefixes = tree.prefill([item.prompt[:-1] for item in window])
            for prefix, item in zip(prefixes, window, strict=True):
                with tree.scratch():
                    yield tree, prefix, item
