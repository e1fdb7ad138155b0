"""Fitting gates of which exactly k are open.

A penalty on Σα lets a fit lean on many half-open gates, which is lost when they are made hard. Here
Σα is held to a budget, which falls from half the heads to k over the first 40% of the steps. From
then on the model runs with the top k heads injected hard, and the gradient passes straight through
to the soft gates. Logits are kept within bounds, so that no head is in or out for good, and the
learning rate falls over the last 40%, so that the set settles.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.edits.injection import highest

Gates = Float[Tensor, "problem layer head"]
_PHASE = 0.4
_BOUNDS = (-6.0, 4.0)


class Budget:
    def __init__(self, heads: int, steps: int) -> None:
        self._heads = heads
        self._steps = steps
        self._taken = 0

    def training(self, logits: Gates) -> Gates:
        """The gates of the current step."""
        soft = _rival_gates(logits)
        if self._taken / self._steps <= _PHASE:
            return soft
        return hard_gates(logits, self._heads) + (soft - soft.detach())

    def optimizer(self, params: list[Tensor], lr: float) -> torch.optim.Optimizer:
        adam = torch.optim.Adam(params, lr=lr, betas=(0.9, 0.99))
        logits = params[0]
        self._taken = 0  # a fit that ran out of memory starts again

        def after_step(*_: Any) -> None:
            self._taken += 1
            done = self._taken / self._steps
            adam.param_groups[0]["lr"] = lr * min(1, (1 - done) / _PHASE + 0.05)
            spare = max(0, logits[0].numel() / 2 - self._heads) * max(0, 1 - done / _PHASE) ** 3
            logits.data = summing_to(logits.data, self._heads + spare).clamp(*_BOUNDS)

        adam.register_step_post_hook(after_step)
        return adam


def gates_summing_to(logits: Gates, total: float) -> Gates:
    """sigmoid(logits − τ), with each problem's τ such that they sum to `total`."""
    return _rival_gates(logits + (summing_to(logits.detach(), total) - logits.detach()))


def _rival_gates(logits: Gates) -> Gates:
    """Their sigmoid, with a gradient in which opening one gate closes the others."""
    slope = logits.detach().sigmoid() * (-logits.detach()).sigmoid()
    level = (slope * logits).sum((1, 2), keepdim=True) / slope.sum((1, 2), keepdim=True)
    return (logits - (level - level.detach())).sigmoid()


def hard_gates(logits: Gates, heads: int) -> Gates:
    return torch.stack([highest(problem, heads) for problem in logits.detach().cpu()]).to(logits)


def summing_to(logits: Gates, total: float) -> Gates:
    """Each problem's logits, shifted so that its gates sum to `total`. Found by bisection."""
    low = logits.amin((1, 2), keepdim=True) - 20
    high = logits.amax((1, 2), keepdim=True) + 20
    for _ in range(30):
        middle = (low + high) / 2
        over = (logits - middle).sigmoid().sum((1, 2), keepdim=True) > total
        low = middle.where(over, low)
        high = high.where(over, middle)
    return logits - middle
