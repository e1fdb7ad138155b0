"""Inputs without answers, from a file or a stream."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from site_interp.data.reading.columns import Wanted, plain
from site_interp.data.reading.files import TABLE_SUFFIXES, read_table
from site_interp.data.reading.options import MAX_BYTES, ReadOptions, option, require_rows
from site_interp.data.reading.tables import is_blank
from site_interp.data.reading.text import decode, read_bytes
from site_interp.data.task import as_text
from site_interp.errors import TaskError

_STREAM = "Standard input"


def read_inputs(path: Path, reading: ReadOptions) -> list[str]:
    """The input column of a table, or any other file's stripped lines. Empty ones are left out."""
    if path.suffix.lower() in TABLE_SUFFIXES or _is_table(reading):
        return _column(read_bytes(path), path, reading)
    text = decode(read_bytes(path), reading.encoding, str(path))
    require_rows(text.count("\n"), str(path))
    return [line.strip() for line in text.split("\n") if line.strip()]


def stream_inputs(stream: io.BufferedIOBase, reading: ReadOptions) -> Iterable[list[str]]:
    """Lines, in batches as they arrive. A table, by its start or the options, is read whole."""
    start = stream.read1()
    encoding = reading.encoding or json.detect_encoding(start)
    first = start.decode(encoding, "replace").lstrip().partition("\n")[0]
    names = [name.strip('" \r') for name in re.split("[,;\t]", first)]
    header = Wanted(reading).is_header(names) or "input" in map(plain, names)
    if not (_is_table(reading) or header or re.match(r'PK\x03\x04|\[?\{\s*"', first)):
        return _lines(stream, start, encoding)
    content = start + stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TaskError(
            f"{_STREAM} is larger than the limit of {MAX_BYTES // 10**6} MB for a table."
        )
    return [_column(content, Path(_STREAM), reading)]


def _is_table(reading: ReadOptions) -> bool:
    return reading != ReadOptions(encoding=reading.encoding)


def _column(content: bytes, path: Path, reading: ReadOptions) -> list[str]:
    return [
        as_text(values[0], f"{part.where}, {part.unit} {number}", "input")
        for part in read_table(content, path, Wanted(reading, answers=False))
        for number, values in part.rows
        if not is_blank(values[0])
    ]


def _lines(stream: io.BufferedIOBase, chunk: bytes, name: str) -> Iterator[list[str]]:
    rest = ""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    while True:
        try:
            *lines, rest = (rest + decoder.decode(chunk, final=not chunk)).split("\n")
        except UnicodeError:
            raise TaskError(f"{_STREAM} is not {name} text. Give {option('encoding')}.") from None
        if len(rest) > 10**7:
            raise TaskError(f"{_STREAM} has a line of over 10 million characters.")
        yield [line.strip() for line in (lines if chunk else [*lines, rest]) if line.strip()]
        if not chunk:
            return
        chunk = stream.read1()
