"""What a study asks of a run."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from site_interp.data.recipe import Recipe
from site_interp.data.task import Task
from site_interp.data.templates import TemplateLike
from site_interp.interventions.injection import Injection


@dataclass(frozen=True)
class Fit:
    """A fit to ask a run for. What is not given is the run's own."""

    task: Task
    _: KW_ONLY
    recipe: Recipe | None = None
    template: TemplateLike | None = None


@dataclass(frozen=True)
class Failed:
    """Stands where a result could not be computed."""

    message: str


@dataclass(frozen=True)
class Trial:
    """An evaluation to ask a run for. Its `labels` become columns of the result."""

    task: Task
    injection: Injection | Failed | None = None
    _: KW_ONLY
    n_shots: int = 0
    template: TemplateLike | None = None
    exact: bool = True
    """Whether to score exact accuracy too, which takes a token more for every right answer."""
    labels: Mapping[str, Any] = field(default_factory=dict)


def derived(
    fitted: Injection | Failed, change: Callable[[Injection], Injection]
) -> Injection | Failed:
    """`change(fitted)`, or the failure as it is."""
    return fitted if isinstance(fitted, Failed) else change(fitted)
