"""The settings of a fit."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

from site_interp.errors import OptionError, require_count

MAX_NEW_TOKENS = 20
TOKEN_BUDGET = 16_384
SHARED_STEPS = 1000
SEEDS = 5

Method = Literal["site", "fv", "mtv"]
METHOD_NAMES = {"fv": "FV", "mtv": "MTV", "site": "SITE"}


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
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise OptionError(f"lr must be a positive number, not {self.lr!r}.")
        vars(self)["lr"] = float(self.lr)


def to_recipe(options: Mapping[str, Any]) -> Recipe:
    return split_options("site", options)[0]


@dataclass(frozen=True, kw_only=True)
class Baselines:
    """How Function Vectors and MTV are fitted. N, n_valid and MTV's M are the recipe's."""

    fv_prompts: int = 100
    """Prompts in the heads' means."""
    fv_effect_prompts: int = 25
    """Prompts with shuffled labels in the indirect effect."""
    fv_demo_sets: int | None = None
    """Share this many demonstration sets when validation items are filtered, which is cheaper."""
    fv_heads: int | None = None
    """Heads in the vector. By default 2% of them, and at least 10."""
    fv_layer: int | Literal["best"] | None = None
    """Its block, or the best on validation. By default the one a third of the way up."""
    mtv_steps: int = 100
    """Adam steps."""
    mtv_lr: float = 0.1
    """Learning rate."""
    mtv_masks: int = 32
    """Masks a step."""
    mtv_final_masks: int = 10
    """Masks drawn at the end, of which the best on validation is kept."""

    def __post_init__(self) -> None:
        least = {"fv_layer": 0, "mtv_steps": 0, "mtv_masks": 2}
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if (
                name != "mtv_lr"
                and value != field.default
                and (name, value) != ("fv_layer", "best")
            ):
                require_count(name, value, least.get(name, 1))
                vars(self)[name] = int(value)
        vars(self)["mtv_lr"] = Recipe(lr=self.mtv_lr).lr

    def of(self, method: str, recipe: Recipe) -> dict[str, Any]:
        """Every setting that a method reads."""
        if method == "site":
            return dict(vars(recipe))
        shared = ["n_shots", "n_valid"] + ["n_prompts"] * (method == "mtv")
        own = {name: value for name, value in vars(self).items() if name.startswith(method)}
        return {name: getattr(recipe, name) for name in shared} | own


def split_options(method: str, options: Mapping[str, Any]) -> tuple[Recipe, Baselines]:
    """Refuses an option that the method would not read."""
    require_method(method)
    known = Baselines().of(method, Recipe())
    if unknown := [name for name in options if name not in known]:
        raise OptionError(
            f"Unknown option {unknown[0]!r}. {METHOD_NAMES[method]} has {', '.join(known)}."
        )
    own = {name: value for name, value in options.items() if name.startswith(method)}
    return Recipe(**{k: v for k, v in options.items() if k not in own}), Baselines(**own)


def require_method(method: str) -> None:
    if method not in METHOD_NAMES:
        raise OptionError(f"method must be site, fv or mtv, not {method!r}.")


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
        self.recipe(Recipe())

    def longest(self, total: int) -> int:
        """The most heads of a list, in a model that has `total`."""
        return self.max_heads or max(10, total // 10)

    def recipe(self, dense: Recipe, head_budget: int | None = None) -> Recipe:
        """Of the sparse fits, with four checkpoints. One to a budget takes twice the steps."""
        require_count("sparse_steps", self.sparse_steps)
        steps = self.sparse_steps * (2 if head_budget else 1)
        return replace(
            dense,
            head_budget=head_budget,
            steps=steps,
            lr=self.sparse_lr,
            batch_size=self.sparse_batch_size,
            checkpoint_every=-(-steps // 4),
        )
