"""The settings of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from site_interp.errors import OptionError, require_count, require_known, require_positive

MAX_NEW_TOKENS = 20
TOKEN_BUDGET = 16_384
SHARED_STEPS = 1000
SEEDS = 5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How SITE is fitted. The defaults are the paper's."""

    n_prompts: int = 50
    """Few-shot prompts averaged into the task embedding (M)."""
    n_shots: int = 10
    """Demonstrations in each of those prompts (N)."""
    steps: int = 400
    """Adam steps."""
    lr: float = 0.2
    """Learning rate."""
    batch_size: int = 1
    """Training examples a step."""
    checkpoint_every: int = 50
    """Steps between checkpoints."""
    n_valid: int = 100
    """Validation examples that choose the checkpoint."""
    loss: Literal["first_token", "answer", "line"] = "first_token"
    """Train on the answer's first token, on all its tokens, or on those and the end of its line."""
    head_budget: int | None = None
    """Choose exactly this many heads, each injected fully, in place of soft gates."""

    def __post_init__(self) -> None:
        if self.loss not in ("first_token", "answer", "line"):
            raise OptionError(f"loss must be first_token, answer or line, not {self.loss!r}.")
        for name in ("n_prompts", "batch_size", "checkpoint_every", "n_valid", "n_shots", "steps"):
            require_count(name, getattr(self, name), 0 if name in ("n_shots", "steps") else 1)
            vars(self)[name] = int(getattr(self, name))
        if self.head_budget is not None:
            require_count("head_budget", self.head_budget)
            vars(self)["head_budget"] = int(self.head_budget)
        require_positive("lr", self.lr)
        vars(self)["lr"] = float(self.lr)

    def check_shape(self, layers: int, heads: int) -> None:
        """Refuse what a model of this shape cannot do."""
        if (self.head_budget or 0) > layers * heads:
            raise OptionError(
                f"head_budget is {self.head_budget}, but there are only {layers * heads} heads."
            )


def to_recipe(options: Mapping[str, Any]) -> Recipe:
    require_known(options, vars(Recipe()), "SITE")
    return Recipe(**options)
