"""The settings of a fit."""

import math
from dataclasses import dataclass
from numbers import Real

from site_interp.errors import OptionError, require_count

MAX_NEW_TOKENS = 20
TOKEN_BUDGET = 16_384
SHARED_STEPS = 1000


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

    def __post_init__(self) -> None:
        for name in ("n_prompts", "batch_size", "checkpoint_every", "n_valid", "n_shots", "steps"):
            require_count(name, getattr(self, name), 0 if name in ("n_shots", "steps") else 1)
            vars(self)[name] = int(getattr(self, name))
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise OptionError(f"lr must be a positive number, not {self.lr!r}.")
        vars(self)["lr"] = float(self.lr)
