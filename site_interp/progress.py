"""The one style of progress bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SHOWN = ContextVar("progress", default=True)


@contextmanager
def showing_progress(show: bool) -> Iterator[None]:
    """Bars inside the block are shown only if this block and all around it allow that."""
    before = _SHOWN.set(bool(show) and _SHOWN.get())
    try:
        yield
    finally:
        _SHOWN.reset(before)


def progress_bar(label: str, total: int | None, unit: str = "it", *, show: bool = True) -> Any:
    """A tqdm bar that clears itself, and that updates seldom when it goes to a log file."""
    from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        disable=not (show and _SHOWN.get()),
        leave=False,
        mininterval=0.1 if watched else 30,
        maxinterval=60,
    )
