"""The token budget: set once for a job, and halved when memory runs out.

The budget changes speed and rounding and nothing else, so the work in flight is simply done again.
A model remembers the budget that worked in place of the one asked for, and later jobs start there.
"""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch

from site_interp.engine.footprint import default_budget
from site_interp.errors import (
    MEMORY_ADVICE,
    OutOfMemoryError,
    SiteError,
    ran_out_of_memory,
    require_count,
)
from site_interp.settings.recipe import TOKEN_BUDGET, AutomaticBudget

_BUDGET = ContextVar("token_budget", default=TOKEN_BUDGET)
_LOWERED = "_site_interp_budgets"
_LOWEST = 64
Job = TypeVar("Job", bound=Callable[..., Any])


def current_budget() -> int:
    """The number of tokens whose keys and values may be held at once."""
    return _BUDGET.get()


def budget_for(model: Any, asked: int | None = None) -> int:
    """The one asked for, or that of the job around this one, or else the model's default."""
    budget = current_budget() if asked is None else asked
    return default_budget(model) if isinstance(budget, AutomaticBudget) else budget


@contextmanager
def budgeted(token_budget: int) -> Iterator[None]:
    require_count("token_budget", token_budget)
    before = _BUDGET.set(token_budget)
    try:
        yield
    finally:
        _BUDGET.reset(before)


def within_memory(job: Job) -> Job:
    """For a function whose first argument is the model, and that can be started again."""

    @functools.wraps(job)
    def retrying(model: Any, *args: Any, **kwargs: Any) -> Any:
        asked = budget_for(model)
        budget = vars(model).get(_LOWERED, {}).get(asked, asked)
        while True:
            try:
                with budgeted(budget):
                    result = job(model, *args, **kwargs)
                break
            except Exception as error:
                if isinstance(error, SiteError) or not ran_out_of_memory(error):
                    raise
            gc.collect()  # only now has the error let go of all that the job held
            torch.cuda.empty_cache()
            if budget <= _LOWEST:
                raise OutOfMemoryError(
                    f"Out of memory, even with a token budget of {budget}. {MEMORY_ADVICE}"
                )
            budget //= 2
            warnings.warn(f"Out of memory; going on with a token budget of {budget}.", stacklevel=2)
        if budget != asked:
            vars(model).setdefault(_LOWERED, {})[asked] = budget
        return result

    return cast(Job, retrying)
