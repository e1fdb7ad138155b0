"""What a user can say about a file, and the limits that every reader keeps."""

import codecs
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from site_interp.errors import OptionError, TaskError, TaskWarning, require_flag

MAX_BYTES = 500_000_000
MAX_UNPACKED_BYTES = 2_000_000_000  # of an xlsx file
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2_000
MAX_DEPTH = 50
MAX_FIELD = 100_000  # characters of one input or answer


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Needed only where a file leaves something open, and then an error names the one to give."""

    input_column: str | None = None
    """The column of the inputs, if it has none of the usual names."""
    output_column: str | None = None
    """The column of the answers."""
    split_column: str | None = None
    """A column that says train, valid or test. By default the one named split, if there is one."""
    header: bool = True
    """Whether a row names the columns. Without one, they are named 1, 2, 3 and so on."""
    delimiter: str | None = None
    """By default whichever of comma, semicolon and tab fits."""
    encoding: str | None = None
    """By default UTF-8, UTF-16 or Windows-1252, whichever fits."""
    sheet: str | None = None
    """The sheet of an xlsx file."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ReadOptions":
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise OptionError(
                f"Unknown option {unknown[0]!r}. A file's options are {', '.join(known)}."
            )
        return cls(**given)

    def __post_init__(self) -> None:
        require_flag("header", self.header)
        if self.delimiter in ("\\t", "tab"):
            vars(self)["delimiter"] = "\t"
        mark = self.delimiter
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            raise OptionError(f"delimiter must be one character, such as | or \\t, not {mark!r}.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, TypeError, UnicodeError):
            raise OptionError(f"There is no text encoding named {self.encoding!r}.") from None


def option(name: str) -> str:
    """An option as Python and the command spell it, for messages."""
    flags = {"header": "header=False (--no-header)", "lines": "lines=True (--lines)"}
    return flags.get(name, f"{name}= (--{name.replace('_', '-')})")


def doubt(message: str) -> None:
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
