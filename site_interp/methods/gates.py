"""The parameters that SITE fits, and the edits and injections that are built from them.

The paper's recipe has one logit for each head, and the head's gate α is the sigmoid of that logit.
The tuned recipe adds two things, and α scales both of them.

- An **offset** to each head's embedding. It is fitted in units of that embedding's root mean
  square, so that one rate suits every head and every model.
- A **tail**, for generated tokens. It has an embedding of its own, the mean at answer tokens, with
  its own offset, and a logit for the share of α that applies there.

A **budget** opens exactly k gates. A penalty on Σα would let a fit rely on many half-open gates,
whose effect is lost when the gates are rounded to 0 or 1. So Σα is held to a budget, which falls
from half the heads to k over the first 40% of the steps. From then on the model runs with the top k
heads fully injected, and the gradient passes straight through to the soft gates. Logits are kept
within bounds, so that any head can still enter or leave the set. The learning rate falls over the
last 40% of the steps, so that the set settles.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.edits.builtin import ReplaceHeads, chain
from site_interp.edits.edit import Edit
from site_interp.edits.injection import Embedding, Injection, TunedInjection, highest
from site_interp.settings import Recipe

Params = dict[str, Tensor]
_TAIL_LOGIT = -1.0

Gates = Float[Tensor, "problem layer head"]
_PHASE = 0.4
_BOUNDS = (-6.0, 4.0)


class Gating:
    """The parameters of several problems, with one row for each. A *problem* is one α to fit.

    Each task of a problem has an embedding. An injection holds no gradients, so training runs
    `ReplaceHeads` in its place.

    Args:
        owners: The number of the problem that each task belongs to.
        tails: Each task's mean head outputs at answer tokens. It is empty if no tail is fitted.
    """

    def __init__(
        self,
        recipe: Recipe,
        owners: Sequence[int],
        embeddings: Sequence[Embedding],
        tails: Sequence[Embedding],
        device: torch.device,
    ) -> None:
        self._recipe = recipe
        self._owners = owners
        self._means = [embedding.to(device) for embedding in embeddings]
        self._tails = [tail.to(device) for tail in tails]
        self._budget = Budget(recipe.head_budget, recipe.steps) if recipe.head_budget else None
        closed = torch.zeros_like(self._means[0][..., 0])
        self._prompt_edits = [ReplaceHeads(value=mean, gate=closed) for mean in self._means]
        self._tail_edits = [
            ReplaceHeads(value=t, gate=closed, scope="generated") for t in self._tails
        ]

    def start(self) -> Params:
        offsets = self._means[0].new_zeros(self._owners[-1] + 1, *self._means[0].shape)
        params = {"logits": torch.zeros_like(offsets[..., 0])}
        if self._recipe.offset_lr and any(mean.any() for mean in self._means):
            params["offset"] = offsets
        if self._tails:
            params["tail_logits"] = params["logits"] + _TAIL_LOGIT
        if self._tails and self._recipe.offset_lr:
            params["tail_offset"] = offsets
        return params

    def edits(self, params: Params) -> list[Edit]:
        """Return one edit for each task."""
        return self._edits(params, self._alphas(params["logits"]))

    def training_edits(self, params: Params) -> list[Edit]:
        """Return the edits to train with. They differ from `edits` only under a budget of heads."""
        if self._budget is None:
            return self.edits(params)
        return self._edits(params, self._budget.training(params["logits"]))

    def optimizer(self, params: list[Tensor], lr: float) -> torch.optim.Optimizer:
        if self._budget:
            return self._budget.optimizer(params, lr)
        adam = torch.optim.Adam(params, lr=lr, betas=self._recipe.betas)
        if after := self._recipe.decay_after:
            decay = torch.optim.lr_scheduler.LambdaLR(
                adam, lambda taken: min(1, math.sqrt(after / (taken + 1)))
            )
            adam.register_step_post_hook(lambda *_: decay.step())
        return adam

    def injection(
        self, task: int, checkpoints: dict[int, Params], best_step: int, **record: Any
    ) -> Injection:
        """Return the task's injection at its best step, with every checkpoint in its record."""
        row = self._owners[task]
        stages = {}
        for step, params in checkpoints.items():
            own = {name: p[row].to(self._means[task].device) for name, p in params.items()}
            stages[step] = self._tensors(task, own)
            stages[step]["alpha"] = self._alphas(own["logits"][None])[0]
        record["checkpoints"] = {step: stage["alpha"] for step, stage in stages.items()}
        best = stages[best_step]
        if not (self._tails or self._recipe.offset_lr):
            return Injection(best["embedding"], best["alpha"], **record)
        earlier = {
            name: torch.stack([stage[name] for stage in stages.values()])
            for name in best
            if name != "alpha"
        }
        return TunedInjection(**best, earlier=earlier, **record)

    def _alphas(self, logits: Gates) -> Gates:
        budget = self._recipe.head_budget
        return hard_gates(logits, budget) if budget else logits.sigmoid()

    def _tensors(self, task: int, own: Params) -> Params:
        """Return the injection's tensors other than α, from one problem's parameters."""

        def moved(mean: Embedding, name: str) -> Embedding:
            # Adam moves every parameter at the gates' rate, so the offset is scaled to its own.
            rate = self._recipe.offset_lr / self._recipe.lr
            return mean + rate * _size(mean) * own[name] if name in own else mean

        found = {"embedding": moved(self._means[task], "offset")}
        if self._tails:
            tail = moved(self._tails[task], "tail_offset")
            return found | {"tail_embedding": tail, "tail_gate": own["tail_logits"].sigmoid()}
        if self._recipe.offset_lr:
            closed = torch.zeros_like(own["logits"])
            return found | {"tail_embedding": self._means[task] * 0, "tail_gate": closed}
        return found

    def _edits(self, params: Params, alphas: Gates) -> list[Edit]:
        rows = {name: tensor.unbind() for name, tensor in (params | {"alpha": alphas}).items()}
        edits = []
        for task, problem in enumerate(self._owners):
            own = {name: found[problem] for name, found in rows.items()}
            tensors = self._tensors(task, own)
            moved = {"value": tensors["embedding"]} if "offset" in own else {}
            edit: Edit = self._prompt_edits[task].replace(gate=own["alpha"], **moved)
            if self._tails:
                gate = own["alpha"] * tensors["tail_gate"]
                edit = chain(
                    edit, self._tail_edits[task].replace(gate=gate, value=tensors["tail_embedding"])
                )
            edits.append(edit)
        return edits


def _size(embedding: Embedding) -> Tensor:
    """Return each head's root mean square. A head whose embedding is zero thus gets no offset."""
    return embedding.square().mean(-1, keepdim=True).sqrt()


class Budget:
    """The gates and the optimiser of a fit that must end with a given number of heads."""

    def __init__(self, heads: int, steps: int) -> None:
        self._heads = heads
        self._steps = max(steps, 1)  # a fit of no steps still asks for its first gates
        self._taken = 0

    def training(self, logits: Gates) -> Gates:
        """Return the gates of the current step."""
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
    """Return sigmoid(logits − τ), where each problem's τ makes its gates sum to `total`."""
    return _rival_gates(logits + (summing_to(logits.detach(), total) - logits.detach()))


def _rival_gates(logits: Gates) -> Gates:
    """Return the logits' sigmoid, with a gradient in which opening one gate closes the others."""
    slope = logits.detach().sigmoid() * (-logits.detach()).sigmoid()
    level = (slope * logits).sum((1, 2), keepdim=True) / slope.sum((1, 2), keepdim=True)
    return (logits - (level - level.detach())).sigmoid()


def hard_gates(logits: Gates, heads: int) -> Gates:
    return torch.stack([highest(problem, heads) for problem in logits.detach().cpu()]).to(logits)


def summing_to(logits: Gates, total: float) -> Gates:
    """Shift each problem's logits so that its gates sum to `total`. Bisection finds the shift."""
    low = logits.amin((1, 2), keepdim=True) - 20
    high = logits.amax((1, 2), keepdim=True) + 20
    for _ in range(30):
        middle = (low + high) / 2
        over = (logits - middle).sigmoid().sum((1, 2), keepdim=True) > total
        low = middle.where(over, low)
        high = high.where(over, middle)
    return logits - middle
