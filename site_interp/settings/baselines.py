"""The options of Function Vectors and MTV, as flags and as an argument of `Run`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from site_interp.errors import OptionError, require_count, require_positive
from site_interp.settings.recipe import Recipe, in_use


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
        for field in dataclasses.fields(self):
            name = field.name
            value = getattr(self, field.name)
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
            return in_use(vars(recipe))
        shared = ["n_shots", "n_valid"] + ["n_prompts"] * (method == "mtv")
        settings = {name: value for name, value in vars(self).items() if name.startswith(method)}
        return {name: getattr(recipe, name) for name in shared} | settings
