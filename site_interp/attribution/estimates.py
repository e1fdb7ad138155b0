"""Each component's score on each pair: by patching it, or from the gradient."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from site_interp.attribution.batch import Batch
from site_interp.errors import OptionError

WHOLE_PROMPT = 0
Scores = Float[Tensor, "case place layer component"]
"""Place 0 is the whole prompt. Where scores are by position, place 1 + p is the p-th of those."""
Table = Float[Tensor, "place layer component"]
"""The mean of `Scores` over the cases, or its standard error."""


def by_patching(batch: Batch, chosen: Bool[Tensor, "layer component"], n_positions: int) -> Scores:
    """Exact scores of the chosen components, and 0 for the others."""
    scores = torch.zeros(len(batch.cases), 1 + n_positions, *chosen.shape, dtype=torch.float64)
    layers, components = chosen.nonzero().T
    masks = torch.zeros(len(layers), *chosen.shape, dtype=torch.bool)
    masks[torch.arange(len(layers)), layers, components] = True
    before = batch.metric(batch.own.logits, range(len(batch.cases))).cpu().double()
    scores[:, WHOLE_PROMPT, layers, components] = (batch.patched(masks) - before).T
    for place in range(n_positions):
        if (tokens := batch.marked(place)).any():
            scores[:, 1 + place, layers, components] = (batch.patched(masks, tokens) - before).T
    return scores * batch.experiment.direction


def by_gradient(batch: Batch, points: int, n_positions: int) -> Scores:
    """The gradient along each component's way from its own value to the source's.

    With no `points` it is read at the base run. Otherwise it is the mean over so many evenly spaced
    runs, in which every component stands that far along its way.
    """
    shape = batch.experiment.shape
    total = torch.zeros(len(batch.owner), *shape, dtype=torch.float64)
    batch.prepare()
    shares = [(i + 0.5) / points for i in range(points)] if points else [0.0]
    for share in shares:
        for one_pass in batch.passes(batch.base, range(len(batch.cases)), gradients=True):
            weights = torch.full((len(one_pass.token), *shape), share, device=batch.tree.device)
            with torch.enable_grad():
                hooks = batch.blending_hooks(one_pass, weights.requires_grad_(), pinned=True)
                values = batch.metric(one_pass.logits(hooks), one_pass.reading.items)
                (gradient,) = torch.autograd.grad(differentiable(values).sum(), weights)
            total.index_add_(0, one_pass.token, gradient.cpu().double() / len(shares))

    scores = torch.zeros(len(batch.cases), 1 + n_positions, *shape, dtype=torch.float64)
    scores[:, WHOLE_PROMPT].index_add_(0, batch.owner, total)
    for place in range(n_positions):
        tokens = batch.marked(place)
        scores[:, 1 + place].index_add_(0, batch.owner[tokens], total[tokens])
    return scores * batch.experiment.direction


def differentiable(values: Tensor) -> Tensor:
    if not values.requires_grad:
        raise OptionError('This metric has no gradient. Use method="patch" (--method patch).')
    return values
