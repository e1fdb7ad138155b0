"""From a file's bytes to its text."""

import json
import re
from pathlib import Path

import charset_normalizer

from site_interp.data.reading.options import MAX_BYTES, doubt, option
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
    name = encoding or json.detect_encoding(content)  # by the mark, or by where the zero bytes are
    try:
        text = content.decode(name)
    except UnicodeError as error:
        if encoding or name != "utf-8":
            raise TaskError(
                f"{where} is not {name} text ({error}). Check {option('encoding')}."
            ) from None
        text = _windows(content, where)
    if "\0" in text:
        raise TaskError(
            f"{where} holds zero bytes, so it is no text. Save it as CSV, TSV, JSON, JSON Lines "
            f"or xlsx, or give {option('encoding')}."
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _windows(content: bytes, where: str) -> str:
    """Any bytes read as some Windows-1252 text, so it is believed only if it looks Western."""
    if b"\0" in content:
        return "\0"
    sample = b"\n".join([line for line in content[: 10**7].split() if not line.isascii()][:500])
    text = content.decode("cp1252", "replace")
    if re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]", sample):
        number = content.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
        raise TaskError(
            f"{where} looks like UTF-8, but line {number} is damaged or in another encoding. Mend "
            f"that line, or give {option('encoding')}."
        )
    if "\ufffd" in text or re.search(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}", sample):
        guess = charset_normalizer.from_bytes(sample).best()
        raise TaskError(
            f"{where} is not UTF-8, UTF-16 or Western Windows-1252 text. Save it as UTF-8, or give "
            f"{option('encoding')}{f'; it may be {guess.encoding}' if guess else ''}."
        )
    word = sample.partition(b"\n")[0][:40].decode("cp1252")
    doubt(
        f"{where} is not UTF-8, and was read as Windows-1252, which gives {word!r}. If that is "
        f"wrong, give {option('encoding')}."
    )
    return text
