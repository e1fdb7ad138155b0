"""Halving the token budget when memory runs out.

The budget changes speed and rounding and nothing else, so the work in flight is simply done again.
A model remembers the budget that worked in place of the one asked for, and later jobs start there.
"""

import functools
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch

from site_interp.errors import MEMORY_ADVICE, OutOfMemoryError, ran_out_of_memory, require_count

_LOWERED = "_site_interp_budgets"
_LOWEST = 64
P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Attempt:
    """A `with` block that swallows running out of memory, and so lets go of all that it held."""

    budget: int
    failed: bool = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self.failed = ran_out_of_memory(error)
        return self.failed


def attempts(model: Any, token_budget: int) -> Iterator[Attempt]:
    """Attempts under lower and lower budgets, until one does not run out of memory."""
    require_count("token_budget", token_budget)
    lowered = getattr(model, "__dict__", {}).get(_LOWERED, {})
    attempt = Attempt(lowered.get(token_budget, token_budget))
    yield attempt
    while attempt.failed:
        gc.collect()
        torch.cuda.empty_cache()
        if attempt.budget <= _LOWEST:
            raise OutOfMemoryError(
                f"Out of memory, even with a token budget of {attempt.budget}. {MEMORY_ADVICE}"
            )
        attempt = Attempt(attempt.budget // 2)
        warnings.warn(
            f"Out of memory; going on with a token budget of {attempt.budget}.", stacklevel=2
        )
        yield attempt
        if not attempt.failed:
            vars(model).setdefault(_LOWERED, {})[token_budget] = attempt.budget


def within_memory(job: Callable[P, T]) -> Callable[P, T]:
    """For a function of `model` and `token_budget` that can be started again."""
    signature = inspect.signature(job)

    @functools.wraps(job)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        for attempt in attempts(call.arguments["model"], call.arguments["token_budget"]):
            call.arguments["token_budget"] = attempt.budget
            with attempt:
                result = job(*call.args, **call.kwargs)
        return result

    return retrying
