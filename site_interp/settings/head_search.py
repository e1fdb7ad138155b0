"""The settings of the search for a short list of heads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real

from site_interp.errors import OptionError, require_count, require_positive
from site_interp.settings.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class HeadSearch:
    """How a task's short list of heads is found, on the embedding of its dense fit."""

    keep: float = 0.98
    """The share of the dense fit's validation accuracy that the list must keep."""
    max_heads: int | None = None
    """The longest list. By default a tenth of the model's heads, and at least 10."""
    sparsities: tuple[float, ...] = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.08)
    """The path: values of λ, each of which adds λ·Σα to the loss of one fit."""
    sparse_steps: int = 100
    """Adam steps of those fits."""
    sparse_lr: float = 0.3
    """Their learning rate."""
    sparse_batch_size: int = 8
    """Their training examples a step."""
    seed_prompts: int = 10
    """Where seeds are compared, the most prompts M in the embedding of each further seed."""

    def __post_init__(self) -> None:
        if not (isinstance(self.keep, Real) and 0 < float(self.keep) <= 1):
            raise OptionError(f"keep must be above 0 and at most 1, not {self.keep!r}.")
        require_count("seed_prompts", self.seed_prompts)
        require_count("max_heads", 1 if self.max_heads is None else self.max_heads)
        path = self.sparsities if isinstance(self.sparsities, Iterable) else ()
        values = [float(v) if isinstance(v, Real) else math.nan for v in path]
        if not values or not all(0 < value < math.inf for value in values):
            raise OptionError(f"sparsities must list positive numbers, not {self.sparsities!r}.")
        vars(self)["sparsities"] = tuple(sorted(set(values)))
        require_count("sparse_steps", self.sparse_steps)
        require_count("sparse_batch_size", self.sparse_batch_size)
        require_positive("sparse_lr", self.sparse_lr)

    def longest(self, total: int) -> int:
        """The most heads of a list, in a model that has `total`."""
        return self.max_heads or max(10, total // 10)

    def recipe(self, dense: Recipe, head_budget: int | None = None) -> Recipe:
        """Of the sparse fits, of α alone and with four checkpoints. A budget doubles the steps."""
        steps = self.sparse_steps * (2 if head_budget else 1)
        return replace(
            dense.gates_alone(),
            head_budget=head_budget,
            steps=steps,
            lr=self.sparse_lr,
            batch_size=self.sparse_batch_size,
            checkpoint_every=-(-steps // 4),
        )
