"""The one way to ask for a fit."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from site_interp.data.task import Task, require_task
from site_interp.data.templates import Template, TemplateLike
from site_interp.edits.injection import Embedding
from site_interp.errors import OptionError, require_count
from site_interp.settings.recipe import Recipe, RecipeLike, to_recipe


@dataclass(frozen=True)
class Failed:
    """Stands where a result could not be computed."""

    message: str


@dataclass(frozen=True, eq=False)
class Fit:
    """One fit, to ask `fit_all` or a `Run` for. What is not given is theirs.

    A method's function gets one with everything filled in.
    """

    task: Task
    _: KW_ONLY
    method: Any = "site"
    """A built-in method's name, a `Method`, or a method's function."""
    recipe: RecipeLike | None = None
    template: TemplateLike | None = None
    seed: int | None = None
    sparsity: float = 0.0
    embedding: Embedding | Failed | None = None
    """To inject in place of the task's own."""
    stored_embedding: Embedding | Failed | None = None
    """The task's own, which a run supplies from its folder."""

    def __post_init__(self) -> None:
        require_task(self.task)
        if self.recipe is not None:
            vars(self)["recipe"] = to_recipe(self.recipe)
        require_count("seed", self.seed or 0, 0)
        if not 0 <= self.sparsity < math.inf:
            raise OptionError(f"sparsity must be zero or more, not {self.sparsity!r}.")
        if self.embedding is not None and not isinstance(self.embedding, Failed):
            embedding = torch.as_tensor(self.embedding).detach().to("cpu", torch.float32)
            if not embedding.isfinite().all():
                raise OptionError(
                    f"The embedding for {self.task.name} holds NaN or infinite values."
                )
            vars(self)["embedding"] = embedding

    @property
    def options(self) -> Mapping[str, Any]:
        """The method's own."""
        return getattr(self.method, "options", {})


@dataclass(frozen=True, eq=False, kw_only=True)
class FitSpec(Fit):
    """A `Fit` whose seed is 0 unless it is given."""

    seed: int = 0


class FilledFit(Fit):
    """For the type checker: a `Fit` as a method gets it."""

    recipe: Recipe
    template: Template
    seed: int
