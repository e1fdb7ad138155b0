"""Calling a user's function with those optional arguments that it asks for by name."""

import inspect
from collections.abc import Callable
from typing import Any


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def call_with(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    wanted = list(inspect.signature(function).parameters)[len(args) :]
    return function(*args, **{name: value for name, value in offered.items() if name in wanted})
