"""Excel's xlsx files. A cell is the text that Excel shows for it."""

import datetime
import decimal
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openpyxl

from site_interp.data.reading.columns import ColumnFinder, plain
from site_interp.data.reading.limits import (
    MAX_COLUMNS,
    MAX_UNPACKED_BYTES,
    option,
    require_rows,
    warn_of_guess,
)
from site_interp.data.reading.splits import split_in, splits_among
from site_interp.data.reading.tables import TOP, Numbered, Rows, from_grid, header_place
from site_interp.errors import SiteError, TaskError

_NUMBER = re.compile(r"(#,#*)?#*(0+)(?:\.(0+))?(%?)")

_UNCOMPUTED = re.compile(rb'<c r="\w+"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


class _Cell:
    """Not text. Its spelling must be certain only if it is an input or an answer."""

    def __init__(self, cell: Any) -> None:
        self.cell = cell

    def __str__(self) -> str:
        try:
            return _spell(self, "")
        except TaskError:
            return str(self.cell.value).removesuffix(" 00:00:00")


def read_workbook(content: bytes, finder: ColumnFinder, where: str) -> list[Rows]:
    with _guarded(where):
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise TaskError(f"{where} unpacks to over {MAX_UNPACKED_BYTES // 10**9} GB, the limit.")
        parts = [name for name in archive.namelist() if name.startswith("xl/worksheets/sheet")]
        if any(_UNCOMPUTED.search(archive.open(name).read(10**6)) for name in parts):
            warn_of_guess(
                f"{where} has formulas without results, which read as empty. Save it from Excel."
            )
        with warnings.catch_warnings(action="ignore"):  # about styles that openpyxl would drop
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    sheets = _chosen(book.worksheets, finder, where)
    found = []
    for sheet in sheets:
        place = f"{where}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else where
        rows = from_grid(_grid(sheet, place), finder, place, lambda cell, p=place: _spell(cell, p))  # type: ignore[misc]
        found.append(rows._replace(split=split_in(sheet.title) if len(sheets) > 1 else None))
    return found


def _chosen(sheets: list[Any], finder: ColumnFinder, where: str) -> list[Any]:
    """The sheet that is asked for, the one that has the columns, or those named after splits."""
    titles = ", ".join(repr(sheet.title) for sheet in sheets)
    if finder.options.sheet is not None:
        named = [sheet for sheet in sheets if plain(sheet.title) == plain(finder.options.sheet)]
        if not named:
            raise TaskError(f"{where} has no sheet {finder.options.sheet!r}; it has {titles}.")
        return named[:1]
    tops = {sheet: list(itertools.islice(_grid(sheet, where), TOP)) for sheet in sheets}
    filled = [sheet for sheet in sheets if tops[sheet]] or sheets[:1]
    fitting = [sheet for sheet in filled if header_place(tops[sheet], finder) is not None] or filled
    if finder.answers and any(split_in(sheet.title) for sheet in fitting):
        fitting = [sheet for sheet in filled if sheet in fitting or split_in(sheet.title)]
    fitting = [sheet for sheet in fitting if sheet.sheet_state == "visible"] or fitting
    splits = splits_among({sheet: sheet.title for sheet in fitting})
    if len(fitting) == 1 or (finder.answers and len(splits) == len(fitting)):
        return fitting
    raise TaskError(f"{where} has the sheets {titles}. Give {option('sheet')}.")


def _grid(sheet: Any, where: str) -> Iterator[Numbered]:
    sheet.reset_dimensions()  # programs state them wrongly, and openpyxl would pad or cut to them
    with _guarded(where):
        for number, row in enumerate(sheet.iter_rows(), start=1):
            require_rows(number, where)
            if len(row) > MAX_COLUMNS:
                raise TaskError(
                    f"{where}, row {number}, is past the limit of {MAX_COLUMNS:,} columns."
                )
            cells = [_content(cell) for cell in row]
            if any(isinstance(cell, _Cell) or cell.strip() for cell in cells):
                yield number, cells


def _content(cell: Any) -> str | _Cell:
    if cell.value is None:
        return ""
    if cell.data_type == "e" or not isinstance(cell.value, str):
        return _Cell(cell)
    return re.sub("(\r|_x000D_)\n?", "\n", cell.value)


def _spell(content: str | _Cell, where: str) -> str:
    if isinstance(content, str):
        return content
    cell = content.cell
    value = cell.value
    shape = cell.number_format.replace("\\", "").removesuffix(";@").lower()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if shape in ("general", "@"):
            return f"{value:.15g}".upper()
        if match := _NUMBER.fullmatch(shape):
            return _number(value, *match.groups(""))
    if isinstance(value, datetime.datetime) and shape == "yyyy-mm-dd":
        return value.date().isoformat()
    what = f"the error {value}" if cell.data_type == "e" else f"{value} in the format {shape!r}"
    raise TaskError(
        f"{where}: the cell {cell.coordinate} holds {what}, and what text that stands for is "
        "unclear. Enter it as text, or save the sheet as CSV."
    )


def _number(value: float, thousands: str, whole: str, places: str, percent: str) -> str:
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        number = decimal.Decimal(f"{value:.15g}").scaleb(2 if percent else 0)
        width = len(whole) + bool(places) + len(places) + (number < 0)
        return f"{number:0{width}{',' * bool(thousands)}.{len(places)}f}{percent}"


@contextmanager
def _guarded(where: str) -> Iterator[None]:
    try:
        yield
    except SiteError:
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have their own
        raise TaskError(
            f"{where} is damaged, or is no xlsx file ({error}). Save it again as xlsx or CSV."
        ) from error
