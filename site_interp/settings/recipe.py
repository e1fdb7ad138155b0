"""The settings of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from site_interp.errors import OptionError, require_count, require_positive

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
        require_positive("lr", self.lr)
        vars(self)["lr"] = float(self.lr)

    def check_shape(self, layers: int, heads: int) -> None:
        """Refuse what a model of this shape cannot do."""
        if (self.head_budget or 0) > layers * heads:
            raise OptionError(
                f"head_budget is {self.head_budget}, but there are only {layers * heads} heads."
            )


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
        require_positive("mtv_lr", self.mtv_lr)
        vars(self)["mtv_lr"] = float(self.mtv_lr)

    def check_shape(self, layers: int, heads: int) -> None:
        """Refuse what a model of this shape cannot do."""
        if (self.fv_heads or 0) > layers * heads:
            raise OptionError(
                f"fv_heads is {self.fv_heads}, but there are only {layers * heads} heads."
            )
        if isinstance(self.fv_layer, int) and self.fv_layer >= layers:
            raise OptionError(
                f"fv_layer is {self.fv_layer}, but the model has blocks 0 to {layers - 1}."
            )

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
