"""From a file's bytes to its text."""

import json
import math
from pathlib import Path

import charset_normalizer

from site_interp.data.reading.limits import MAX_BYTES, option, warn_of_guess
from site_interp.errors import TaskError


def read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            content = (
                b"" if size > MAX_BYTES else file.read(size or MAX_BYTES + 1)
            )  # a pipe has none
    except OSError as error:
        raise TaskError(f"Cannot read {path}: {error.strerror}.") from error
    if max(size, len(content)) > MAX_BYTES:
        raise TaskError(
            f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. A fit reads a few "
            "thousand rows at most, so take a sample."
        )
    return content


def decode(content: bytes, encoding: str | None, where: str) -> str:
    """Without a byte-order mark, and with every kind of line end as `\\n`."""
    name = encoding or json.detect_encoding(content)  # UTF-8, unless it starts as UTF-16 does
    try:
        text = content.decode(name)
    except UnicodeError as error:
        if encoding or name != "utf-8":
            raise TaskError(
                f"{where} is not {name} text ({error}). Check {option('encoding')}."
            ) from None
        text = _guessed(content, where)
    if "\0" in text:
        raise TaskError(
            f"{where} holds zero bytes, so it is no text. Save it as CSV, TSV, JSON, JSON Lines "
            f"or xlsx, or give {option('encoding')}."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _guessed(content: bytes, where: str) -> str:
    """Windows-1252 goes first, since short Western text fits a dozen encodings equally well."""
    words = [word for word in content.split() if not word.isascii()][:500]
    fitting = charset_normalizer.from_bytes(b" ".join(words), threshold=math.inf)
    western = any("cp1252" in match.could_be_from_charset for match in fitting)
    name = "cp1252" if western or not fitting else fitting[0].encoding
    warn_of_guess(
        f"{where} is not UTF-8, and was read as {'Windows-1252' if western else name}, which gives "
        f"{words[0][:40].decode(name, 'replace')!r}. If that is wrong, give {option('encoding')}."
    )
    return decode(content, name, where)
