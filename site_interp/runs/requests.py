"""What a study asks of a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from site_interp.data.task import Task
from site_interp.data.templates import Template, TemplateLike
from site_interp.edits.injection import Embedding, Injection
from site_interp.settings.recipe import Baselines, Method, Recipe


@dataclass(frozen=True)
class Failed:
    """Stands where a result could not be computed."""

    message: str


@dataclass(frozen=True, eq=False)
class Fit:
    """A fit to ask a run for. What is not given is the run's own."""

    task: Task
    _: KW_ONLY
    method: Method = "site"
    recipe: Recipe | None = None
    template: TemplateLike | None = None
    seed: int | None = None
    sparsity: float = 0.0
    embedding: Embedding | Failed | None = None
    """To inject in place of the task's own."""


@dataclass(frozen=True, eq=False)
class FitJob:
    """A `Fit` with the run's settings filled in."""

    task: Task
    recipe: Recipe
    template: Template
    seed: int
    sparsity: float
    embedding: Embedding | Failed | None
    method: Method
    baselines: Baselines


@dataclass(frozen=True)
class Trial:
    """An evaluation to ask a run for. Its `labels` become columns of the result."""

    task: Task
    injection: Injection | Failed | None = None
    _: KW_ONLY
    n_shots: int = 0
    template: TemplateLike | None = None
    split: Literal["valid", "test"] = "test"
    """The run's `limit` test items, or its recipe's `n_valid` validation items."""
    exact: bool = True
    """Whether to score exact accuracy too, which takes a token more for every right answer."""
    labels: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Probe:
    """The first-token loss of some items under several injections, to ask a run for.

    The result is each `loss`, as [injection, item], or the `gradient` of their mean by α, as
    [injection, layer, head]. Items with shots share one set of demonstrations.
    """

    task: Task
    injections: Sequence[Injection]
    _: KW_ONLY
    split: Literal["train", "valid", "test"]
    limit: int
    n_shots: int = 0
    of: Literal["loss", "gradient"] = "loss"


def derived(
    fitted: Injection | Failed, change: Callable[[Injection], Injection]
) -> Injection | Failed:
    """`change(fitted)`, or the failure as it is."""
    return fitted if isinstance(fitted, Failed) else change(fitted)
