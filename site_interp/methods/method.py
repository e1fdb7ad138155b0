"""`Method`, which is a way to fit an edit to a task, and `Fit`, the request that a method gets."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from site_interp.code_digest import is_built_in
from site_interp.data.prompts import Template, TemplateLike
from site_interp.data.task import Task, require_task
from site_interp.edits.edit import Edit
from site_interp.edits.injection import Embedding
from site_interp.errors import OptionError, SiteError, require_count, require_known
from site_interp.settings import Recipe, RecipeLike, to_recipe
from site_interp.user_code import accepts

if TYPE_CHECKING:  # a file that defines a method must load without TransformerLens
    from site_interp.engine import Effort, Lengths


@dataclass(frozen=True)
class Failed:
    """A placeholder for a result that could not be computed."""

    message: str
    """The reason why the result could not be computed."""


@dataclass(frozen=True, eq=False)
class Fit:
    """A request for one fit, which you pass to `fit_all` or to a `Run`.

    A recipe, template or seed that you leave out is taken from `fit_all` or the `Run`. A method's
    function receives a `Fit` in which those are all filled in.
    """

    task: Task
    """The task to fit."""
    _: KW_ONLY
    method: Any = "site"
    """A built-in method's name, a `Method`, or a method's function."""
    recipe: RecipeLike | None = None
    """The recipe: `paper`, `tuned` or a `Recipe`."""
    template: TemplateLike | None = None
    """The template in which the prompts are written."""
    seed: int | None = None
    """The seed of the fit's random draws."""
    sparsity: float = 0.0
    """The weight λ of the penalty λ·Σα in SITE's loss."""
    embedding: Embedding | Failed | None = None
    """An embedding to inject in place of the task's own."""
    stored_embedding: Embedding | Failed | None = None
    """The task's own embedding, which a run supplies from its folder."""

    def __post_init__(self) -> None:
        require_task(self.task)
        if self.recipe is not None:
            vars(self)["recipe"] = to_recipe(self.recipe)
        require_count("seed", self.seed, 0, optional=True)
        if not math.isfinite(self.sparsity):
            raise OptionError(f"sparsity must be a finite number, not {self.sparsity!r}.")
        if self.embedding is not None and not isinstance(self.embedding, Failed):
            embedding = torch.as_tensor(self.embedding).detach().to("cpu", torch.float32)
            if not embedding.isfinite().all():
                raise OptionError(
                    f"The embedding for {self.task.name} holds NaN or infinite values."
                )
            vars(self)["embedding"] = embedding

    @property
    def options(self) -> Mapping[str, Any]:
        """The method's own options, by name."""
        return getattr(self.method, "options", {})


@dataclass(frozen=True, eq=False, kw_only=True)
class FitSpec(Fit):
    """A `Fit` whose seed is 0 unless it is given."""

    seed: int = 0


class FilledFit(Fit):
    """The type of a `Fit` whose settings are all filled in. Only the type checker needs it."""

    recipe: Recipe
    template: Template
    seed: int


FitTogether = Callable[[Any, Sequence[FilledFit]], Sequence[Edit | SiteError]]


def training_effort(fit: FilledFit, lengths: "Lengths") -> "Effort":
    recipe = fit.recipe
    checkpoints = 1 + recipe.steps // recipe.checkpoint_every
    validated = checkpoints * len(fit.task.valid[: recipe.n_valid])
    return lengths.training(recipe.steps, recipe.batch_size, validated, recipe.loss)


@dataclass(frozen=True, eq=False)
class Method:
    """A way to fit an edit: a named function that takes a model and a `Fit`, and returns an edit.

        def fit_gates(model, fit):
            return si.fit_edit(model, fit.task, seed=fit.seed, template=fit.template, ...)

        GATES = si.Method("gates", fit_gates, label="MLP gates", options={"gate_lr": 0.1})

    You can pass a `Method` wherever a built-in method's name is accepted. A run stores each fit
    under a key that includes the function's code, so it fits again after you change the function.

    Args:
        name: The method's name, which is used in file names.
        fit: The function `fit(model, fit)`. Its `Fit` holds the task, seed, template, recipe and
            `options`.
        label: The method's name in tables and figures. The default is `name`.
        options: The method's own settings, with their defaults. Give a dict, or an instance of a
            dataclass, which can also check and describe them. Each option becomes a flag of the
            commands, unless another flag has its name, or it is in a dict and its default does not
            show its type.
        reads: The fields of `Recipe` that the method reads, and `sparsity` if it reads that. A run
            does not fit again when any other field changes.
        uses_embedding: Whether the method reads SITE's task embedding, which a run stores once.
        fit_together: A function of a model and a list of fits that returns their edits, for a
            method that is quicker on several fits at once. It returns an error in place of the edit
            of a fit that failed.
        effort: A function `effort(fit, lengths)` that returns an `si.engine.Effort`, from which a
            study estimates its time. The default is the effort of training by the recipe.
    """

    name: str
    fit: Callable[[Any, FilledFit], Edit] | None
    _: KW_ONLY
    label: str = ""
    options: Any = field(default_factory=dict)
    reads: Sequence[str] = tuple(vars(Recipe()))
    uses_embedding: bool = False
    fit_together: FitTogether | None = None
    effort: Callable[[FilledFit, "Lengths"], "Effort"] = training_effort
    _declared: InitVar[Any] = None  # `dataclasses.replace` hands the options' dataclass on in this

    def __post_init__(self, _declared: Any) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w-]+", self.name):
            raise OptionError(
                f"A method's name may hold only letters, digits, _ and -, not {self.name!r}."
            )
        if not accepts(self.function, "model", "fit"):
            raise OptionError(f"The method {self.name} needs a function of (model, fit).")
        require_known(self.reads, [*vars(Recipe()), "sparsity"], "A recipe")
        vars(self)["label"] = self.label or self.name
        if dataclasses.is_dataclass(self.options):
            vars(self).update(_declared=self.options, options=dict(vars(self.options)))
        elif _declared is not None and vars(_declared) == self.options:
            vars(self)["_declared"] = _declared

    @property
    def function(self) -> Any:
        """The function that does the work: `fit`, or `fit_together` where that is the only one."""
        return self.fit or self.fit_together

    @property
    def built_in_name(self) -> str:
        """The name of a built-in method, and an empty string for a method of your own."""
        return self.name if is_built_in(self.function) else ""

    def check_shape(self, layers: int, heads: int) -> None:
        """Call the options' own `check_shape`, if any, which may refuse a model of this shape."""
        if hasattr(self.declared_options, "check_shape"):
            self.declared_options.check_shape(layers, heads)

    @property
    def declared_options(self) -> Any:
        """The options as a dataclass, or None if they were given as a dict."""
        return vars(self).get("_declared")

    def with_options(self, **options: Any) -> "Method":
        """Return a copy of the method with other values for some of its own options."""
        require_known(options, self.options, self.label)
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()}
        if self.declared_options:
            changed = dataclasses.replace(self.declared_options, **plain)
        else:
            changed = {**self.options, **plain}
        return dataclasses.replace(self, options=changed)

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """Return every setting that the method reads: its fields of the recipe, and its options."""
        return {k: v for k, v in vars(recipe).items() if k in self.reads} | dict(self.options)

    def __repr__(self) -> str:
        return f"Method({self.name!r})"
