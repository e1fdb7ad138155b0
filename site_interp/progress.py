"""The one style of progress bar."""

import sys
from typing import Any


def progress_bar(label: str, total: int | None, show: bool, unit: str = "it") -> Any:
    """A tqdm bar that clears itself, and that updates seldom when it goes to a log file."""
    from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        disable=not show,
        leave=False,
        mininterval=0.1 if watched else 30,
        maxinterval=60,
    )
