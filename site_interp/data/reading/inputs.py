"""Inputs without answers, from a file or a stream."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from site_interp.data.reading.columns import Wanted
from site_interp.data.reading.files import TABLE_SUFFIXES, read_table
from site_interp.data.reading.options import MAX_BYTES, ReadOptions, option, require_rows
from site_interp.data.reading.tables import is_blank
from site_interp.data.reading.text import decode, read_bytes
from site_interp.data.task import as_text
from site_interp.errors import TaskError

_STREAM = "Standard input"


def read_inputs(path: Path, reading: ReadOptions) -> list[str]:
    """The input column of a table, or any other file's stripped lines. Empty ones are left out."""
    if path.suffix.lower() in TABLE_SUFFIXES or reading.input_column is not None:
        return _column(read_bytes(path), path, reading)
    text = decode(read_bytes(path), reading.encoding, str(path))
    require_rows(text.count("\n"), str(path))
    return [line.strip() for line in text.split("\n") if line.strip()]


def stream_inputs(stream: io.BufferedIOBase, reading: ReadOptions) -> Iterable[list[str]]:
    """Lines, in batches as they arrive. With an input column, the stream is a table, read whole."""
    if reading.input_column is None:
        return _lines(stream, reading.encoding)
    content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TaskError(
            f"{_STREAM} is larger than the limit of {MAX_BYTES // 10**6} MB for a table."
        )
    return [_column(content, Path(_STREAM), reading)]


def _column(content: bytes, path: Path, reading: ReadOptions) -> list[str]:
    return [
        as_text(values[0], f"{part.where}, {part.unit} {number}", "input")
        for part in read_table(content, path, Wanted(reading, answers=False))
        for number, values in part.rows
        if not is_blank(values[0])
    ]


def _lines(stream: io.BufferedIOBase, encoding: str | None) -> Iterator[list[str]]:
    chunk, rest = stream.read1(), ""
    name = encoding or json.detect_encoding(chunk)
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
