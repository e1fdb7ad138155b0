"""Each component's score on each pair, by patching it or from the gradient, and their means."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Batch
from site_interp.attribution.batch_pass import BatchPass
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.patching import blending_hooks, patched
from site_interp.engine.metrics import require_finite
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError
from site_interp.models.shortcuts import all_of, mlp_for_gradient_only
from site_interp.progress import progress_bar

WHOLE_PROMPT = 0
Scores = Float[Tensor, "case place layer component"]
"""Place 0 is the whole prompt. Where scores are by position, place 1 + p is the p-th of those."""
Table = Float[Tensor, "place layer component"]
"""The mean of `Scores` over the cases, or its standard error."""
Places = Sequence[str | int]
"""Positions that are scored apart. Each is a token's number, a part or a name."""


def by_patching(batch: Batch, chosen: Bool[Tensor, "layer component"], places: Places) -> Scores:
    """Return the exact effects of the chosen components, and 0 for the others."""
    scores = torch.zeros(len(batch.cases), 1 + len(places), *chosen.shape, dtype=torch.float64)
    layers, components = chosen.nonzero().T
    masks = torch.zeros(len(layers), *chosen.shape, dtype=torch.bool)
    masks[torch.arange(len(layers)), layers, components] = True
    before = batch.metric(batch.own.outcome).cpu().double()
    scores[:, WHOLE_PROMPT, layers, components] = (patched(batch, masks) - before).T
    only_there = torch.stack([torch.zeros_like(masks), masks], dim=1)
    for number, place in enumerate(places, start=1):
        if (tokens := batch.tokens.at(place) & batch.may_differ).any():
            scores[:, number, layers, components] = (
                patched(batch, only_there, tokens * 1) - before
            ).T
    return scores * batch.experiment.direction


def by_gradient(batch: Batch, points: int, places: Places) -> Scores:
    """Return the metric's slope along each component's way to its replacement."""
    by_token = slopes(batch, points)
    owner = torch.from_numpy(batch.tokens.owner)
    scores = by_token.new_zeros(len(batch.cases), 1 + len(places), *batch.experiment.shape)
    scores[:, WHOLE_PROMPT].index_add_(0, owner, by_token)
    for number, place in enumerate(places, start=1):
        tokens = torch.from_numpy(batch.tokens.at(place))
        scores[:, number].index_add_(0, owner[tokens], by_token[tokens])
    return scores


def slopes(batch: Batch, points: int) -> Float[Tensor, "token layer component"]:
    """Return each component's score at each token, by the gradient."""
    total = torch.zeros(len(batch.tokens), *batch.experiment.shape, dtype=torch.float64)
    for one_pass, share in on_the_way(batch, points):
        shape = len(one_pass.token), *batch.experiment.shape
        weights = torch.full(shape, share, device=batch.tree.device, requires_grad=True)
        with torch.enable_grad():
            hooks = blending_hooks(one_pass, weights, pinned=True)
            (gradient,) = torch.autograd.grad(summed_metric(one_pass, hooks), weights)
        total.index_add_(0, one_pass.placed.tensor, gradient.cpu().double())
    return total * batch.experiment.direction / max(points, 1)


def on_the_way(batch: Batch, points: int) -> Iterator[tuple[BatchPass, float]]:
    """Yield each pass at which a gradient is read, with how far all components have moved in it.

    The `points` lie in the middles of equal stretches of the way. With none, nothing moves.
    """
    shares = [(i + 0.5) / points for i in range(points)] or [0.0]
    for one_pass in batch.passes(gradients=True):
        yield from ((one_pass, share) for share in shares)


def summed_metric(one_pass: BatchPass, hooks: Sequence[Any]) -> Float[Tensor, ""]:
    """Run a pass under pinned `blending_hooks`, and return the sum of its runs' metrics."""
    # Those hooks overwrite each MLP's output, but an edit's hook could read it before them.
    blocks = [] if one_pass.edit_hooks else one_pass.batch.model.blocks
    with one_pass.trimmed(), all_of(map(mlp_for_gradient_only, blocks)):
        return differentiable(one_pass.batch.metric(one_pass.outcome(hooks), one_pass.cases)).sum()


def differentiable(values: Tensor) -> Tensor:
    if not values.requires_grad:
        raise OptionError('This metric has no gradient. Use method="patch" (--method patch).')
    return values


@within_memory
def over_pairs(
    model: TransformerBridge,
    experiment: Experiment,
    label: str,
    score: Callable[..., Iterable[Tensor]],
    *args: Any,
    runs: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return the mean over the pairs of `score(batch, *args)`, and its standard error.

    The function gives a tensor for each pair of the batch. Only running sums of those are kept.
    `runs` says how many runs the function makes of each pair, for the progress bar.
    """
    count = len(experiment.cases)
    total = squares = torch.zeros((), dtype=torch.float64)
    with progress_bar(label, count * runs, "run") as bar:
        for batch in experiment.batches():
            with batch.counted_in(bar):
                for scores in score(batch, *args):
                    total = total + scores.double()
                    squares = squares + scores.double().square()
    mean = require_finite(total / count)
    variance = (squares / count - mean.square()).clamp(min=0) / (count - 1)
    return mean.float(), variance.sqrt().float()
