"""Calling a user's function with those optional arguments that it asks for by name."""

import inspect
from collections.abc import Callable
from typing import Any


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in _parameters(function)


def accepts(function: Any, *args: Any) -> bool:
    """Whether it can be called with so many arguments."""
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not say
        return True
    return True


def call_with(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    wanted = _parameters(function)[len(args) :]
    return function(*args, **{name: value for name, value in offered.items() if name in wanted})


def _parameters(function: Callable[..., Any]) -> list[str]:
    """A torch module names its own in `forward`."""
    return list(inspect.signature(getattr(function, "forward", function)).parameters)
