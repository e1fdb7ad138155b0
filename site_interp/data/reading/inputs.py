"""Inputs without answers, from a file, a stream or a Python object.

A table keeps every row, and its other columns. Text that is no table has an input a line.
"""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from site_interp.data.reading.columns import ColumnFinder, plain
from site_interp.data.reading.delimited import SEPARATOR_LINE
from site_interp.data.reading.files import JSON_START, TABLE_SUFFIXES, is_binary, read_table
from site_interp.data.reading.limits import (
    MAX_BYTES,
    option,
    require_field,
    require_rows,
    warn_of_guess,
)
from site_interp.data.reading.objects import read_object
from site_interp.data.reading.tables import TOP, Rows, is_blank
from site_interp.data.reading.text import decode, read_bytes
from site_interp.data.task import as_text
from site_interp.errors import OptionError, TaskError, require_flag
from site_interp.files import to_path
from site_interp.settings.reading import ReadOptions

_STREAM = "Standard input"


class Input(NamedTuple):
    text: str
    others: Mapping[str, Any] = {}
    """The other columns of its row."""
    blank: bool = False
    """A row that keeps its place, and is not put to the model."""


def read_inputs(source: Any, reading: ReadOptions, lines: bool = False) -> list[Input]:
    """From a path or a Python object. With `lines`, any file has an input a line."""
    _check_lines(reading, lines)
    if isinstance(source, os.PathLike):
        path = to_path(source)
        return _from_content(read_bytes(path), path, reading, lines)
    if isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise OptionError(
            f"inputs must be a list of strings, a table or a pathlib.Path, not {source!r:.60}."
        )
    if isinstance(source, Mapping) and all(isinstance(v, str | Number) for v in source.values()):
        source = list(source)  # inputs with their answers, and no columns
    if not any(hasattr(source, mark) for mark in ("keys", "features")) or hasattr(source, "dtype"):
        source = list(source)
        if all(isinstance(text, str) for text in source):
            return [Input(as_text(x, f"Input {i}", "input")) for i, x in enumerate(source, start=1)]
    return _from_rows(read_object(source, ColumnFinder(reading, answers=False), "inputs"))


def stream_inputs(
    stream: io.BufferedIOBase, reading: ReadOptions, lines: bool = False
) -> Iterable[list[Input]]:
    """Lines, in batches as they arrive. Anything else is read whole, as a file is."""
    _check_lines(reading, lines)
    start = b""
    while not re.search(rb"[^\s\0].*[\r\n]", start) and (more := stream.read1()):
        start += more
        if len(start) > io.DEFAULT_BUFFER_SIZE:
            break
    encoding = reading.encoding or json.detect_encoding(start)
    text = codecs.getincrementaldecoder(encoding)("replace").decode(start)
    whole = stream.seekable() or "\ufffd" in text
    if not whole and (lines or not _is_table(start, reading, _STREAM)):
        return _as_they_arrive(stream, start, encoding)
    content = start + stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TaskError(f"{_STREAM} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    return [_from_content(content, Path(_STREAM), reading, lines)]


def _check_lines(reading: ReadOptions, lines: bool) -> None:
    require_flag("lines", lines)
    if lines and (reading.input_column or reading.delimiter or reading.sheet):
        raise OptionError(f"With {option('lines')} there are no columns or sheets to choose.")


def _from_content(content: bytes, path: Path, reading: ReadOptions, lines: bool) -> list[Input]:
    named = path.suffix.lower() in TABLE_SUFFIXES
    if not lines and (named or _is_table(content[:100_000], reading, str(path))):
        return _from_rows(read_table(content, path, ColumnFinder(reading, answers=False)))
    text = decode(content, reading.encoding, str(path))
    require_rows(text.count("\n"), str(path))
    return _from_lines(text.strip().split("\n") if text.strip() else [], str(path))


def _is_table(start: bytes, reading: ReadOptions, where: str) -> bool:
    """By the options or by how it starts. It warns where lines only might be a table."""
    if reading != ReadOptions(encoding=reading.encoding) or is_binary(start):
        return True
    text = start.decode(reading.encoding or json.detect_encoding(start), "replace")
    text = re.sub("\r\n?", "\n", text).lstrip("\ufeff")
    if JSON_START.match(text) or SEPARATOR_LINE.match(text):
        return True
    top = [line for line in text.split("\n") if line.strip()][:TOP]
    rows = [[cell.strip().strip('"') for cell in re.split("[,;\t]", line)] for line in top]
    is_header = ColumnFinder(reading, answers=False).is_header
    if any(len(row) > 1 and is_header(row) for row in rows):
        return True
    if not rows or plain(rows[0][0]) == "input":
        return bool(rows)
    cut_evenly = len({len(row) for row in rows}) == 1 and re.search(r"[,;\t]\S", top[0])
    holds_json = any(JSON_START.match(f"{line}\n") for line in top)
    if len(rows) > 1 and (is_header(rows[0]) or cut_evenly or holds_json):
        warn_of_guess(
            f"{where} was read as an input a line, starting with {top[0]!r:.40}. If it is a "
            f"table, give {option('input_column')}; if not, {option('lines')} ends this warning."
        )
    return False


def _from_rows(parts: Iterable[Rows]) -> list[Input]:
    found = []
    for part in parts:
        for number, (value, others) in part.rows:
            where = f"{part.where}, {part.unit} {number}"
            text = "" if is_blank(value) else as_text(value, where, "input")
            require_field(text, where)
            found.append(Input(text, _under_own_names(others), blank=not text))
    return found


def _under_own_names(others: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """A name that the output already has gets a number, as in answer_2."""
    named: dict[str, Any] = {}
    for given, value in others:
        name = str(given)
        count = 1
        while name in named or name in ("input", "answer"):
            count += 1
            name = f"{given}_{count}"
        named[name] = value
    return named


def _from_lines(lines: list[str], where: str) -> list[Input]:
    for line in lines:
        require_field(line, where)
    return [Input(text, blank=not text) for text in map(str.strip, lines)]


def _as_they_arrive(stream: io.BufferedIOBase, chunk: bytes, name: str) -> Iterator[list[Input]]:
    """Blank lines wait for a line with text, so that those at either end count for nothing."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    rest = ""
    started = False
    while True:
        try:
            rest += decoder.decode(chunk, final=not chunk) + ("" if chunk else "\n")
        except UnicodeError:
            raise TaskError(f"{_STREAM} is not {name} text. Give {option('encoding')}.") from None
        rest = rest if started else rest.lstrip("\ufeff").lstrip()
        *lines, unfinished = rest.split("\n")
        require_field(unfinished, _STREAM)
        count = max((i + 1 for i, line in enumerate(lines) if line.strip()), default=0)
        rest = "\n".join([*lines[count:], unfinished])
        started = started or bool(count)
        yield _from_lines(lines[:count], _STREAM)
        if not chunk:
            return
        chunk = stream.read1()
