"""The limits that every reader keeps, and how readers word their messages."""

import warnings

from site_interp.errors import TaskError, TaskWarning

MAX_BYTES = 500_000_000
MAX_UNPACKED_BYTES = 2_000_000_000  # of an xlsx file
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2_000
MAX_DEPTH = 50
MAX_FIELD = 100_000  # characters of one input or answer


def option(name: str) -> str:
    """An option as Python and the command spell it, for messages."""
    flags = {"header": "header=False (--no-header)", "lines": "lines=True (--lines)"}
    return flags.get(name, f"{name}= (--{name.replace('_', '-')})")


def warn_of_guess(message: str) -> None:
    """Say what was guessed, where a wrong guess would change the task."""
    warnings.warn(message, TaskWarning, stacklevel=2)


def require_rows(count: int, where: str) -> None:
    if count > MAX_ROWS:
        raise TaskError(
            f"{where} has more than {MAX_ROWS:,} rows, which is the limit. A fit reads a few "
            "thousand at most, so take a sample."
        )


def require_field(text: str, where: str) -> None:
    if len(text) > MAX_FIELD:
        raise TaskError(
            f"{where} has a value of more than {MAX_FIELD:,} characters, which is the limit. "
            "Shorten it, or look for a missing line break or quote."
        )
