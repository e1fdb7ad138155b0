"""Read CSV, TSV and Excel's xlsx files. A cell's value is the text that a spreadsheet shows.

Either kind becomes a grid: its non-empty rows, numbered as a spreadsheet shows them. The header is
the first of the top rows that has the wanted columns. A file's delimiter is the one that gives the
widest header or, failing that, rows of one width.
"""

import csv
import datetime
import decimal
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice, zip_longest
from typing import Any

from site_interp.data.reading.columns import ColumnFinder, numbered
from site_interp.data.reading.rows import Row, Rows, split_in, splits_among
from site_interp.data.reading.text import (
    MAX_BYTES,
    MAX_COLUMNS,
    MAX_ROWS,
    MAX_UNPACKED_BYTES,
    option,
    plain,
    require_rows,
    warn_of_guess,
)
from site_interp.errors import SiteError, TaskError

TOP_ROWS = 30  # non-empty rows among which a header is looked for
SEPARATOR_LINE = re.compile(r"sep=([^\n\"])$", re.MULTILINE)  # as Excel reads it
_START_LENGTH = 1_000_000  # characters from which the delimiter is found
_NUMBER_FORMAT = re.compile(r"(#,#*)?#*(0+)(\.0+)?(%?)")
_UNCOMPUTED = re.compile(rb'<c r="\w+"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')

_GridRow = tuple[int, Sequence[Any]]
"""A row of the grid holds its number and its cells."""


def read_delimited(text: str, finder: ColumnFinder, where: str, tabs_first: bool) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))  # its default is 128 KB
    delimiter = finder.options.delimiter
    if stated := SEPARATOR_LINE.match(text):
        delimiter = delimiter or stated[1]
        text = text[stated.end() :]
    start = text[:_START_LENGTH]
    delimiter = delimiter or _find_delimiter(start, finder, where, tabs_first)
    spaced = _is_typed_with_spaces(start, delimiter, finder, where)
    dialect = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    if delimiter == "\t" and '"' in text and not _quotes_hold(text, dialect, where):
        dialect["quoting"] = csv.QUOTE_NONE
    if text.count("\n") > MAX_ROWS:
        with suppress(csv.Error):
            rows = islice(_csv_rows(text, **dialect), MAX_ROWS + 2)
            require_rows(sum(1 for _ in rows) - 1, where)
    return _from_grid(_csv_grid(text, dialect, where), finder, where, delimited=True)


def read_workbook(content: bytes, finder: ColumnFinder, where: str) -> list[Rows]:
    all_sheets = _open_sheets(content, where)
    sheets = _chosen_sheets(all_sheets, finder, where)
    parts = []
    for sheet in sheets:
        place = f"{where}, sheet {sheet.title!r}" if len(all_sheets) > 1 else where
        part = _from_grid(_sheet_grid(sheet, place), finder, place, delimited=False)
        parts.append(part._replace(split=split_in(sheet.title) if len(sheets) > 1 else None))
    return parts


def _from_grid(grid: Iterator[_GridRow], finder: ColumnFinder, where: str, delimited: bool) -> Rows:
    """Return the wanted columns of the rows under the header."""
    top = list(islice(grid, TOP_ROWS))
    start = _require_header(top, finder, where)
    first_number, names = top[start]
    if finder.options.header:
        body = chain(top[start + 1 :], grid)
    else:
        names = numbered(names)
        body = chain(top, grid)
    if len(names) > MAX_COLUMNS:
        raise TaskError(f"{where} has more than {MAX_COLUMNS:,} columns, which is the limit.")
    places = finder.places(names, where)
    if any(all(map(plain, _cells_at(places, cells))) for _, cells in top[:start]):
        warn_of_guess(
            f"{where}: row {first_number} was taken as the header, and the rows above it "
            f"were left out. If they are examples, give {option('header')}."
        )
    rows = _body_rows(body, names, places, finder, where, delimited)
    if finder.keeps_rows and len(names) == 1:
        rows = _with_blank_rows(rows, first_number)
    return Rows(where, "row", rows)


def _require_header(top: list[_GridRow], finder: ColumnFinder, where: str) -> int:
    """Return the header's place among the top rows, or 0 if no header is expected."""
    if not top:
        raise TaskError(f"{where} is empty.")
    start = _header_place(top, finder) if finder.options.header else 0
    if start is None and finder.may_do_as_header(top[0][1]):
        return 0
    if start is None:
        fullest = max((cells for _, cells in top[:4]), key=_count_filled)
        raise finder.not_found(fullest, where)
    return start


def _header_place(top: list[_GridRow], finder: ColumnFinder) -> int | None:
    return next((i for i, (_, cells) in enumerate(top) if finder.is_header(cells)), None)


def _count_filled(cells: Sequence[Any]) -> int:
    return len([cell for cell in cells if plain(cell)])


def _cells_at(places: list[int], cells: Sequence[Any]) -> list[Any]:
    return [cells[i] if i < len(cells) else "" for i in places]


def _body_rows(
    body: Iterable[_GridRow],
    names: Sequence[Any],
    places: list[int],
    finder: ColumnFinder,
    where: str,
    delimited: bool,
) -> Iterator[Row]:
    """Yield the rows. A `delimited` row with more cells than the header is refused as miscut."""
    width = len(names)
    drops_headers = finder.options.header and not finder.keeps_rows
    header = [str(names[i]) for i in places]
    lengths: dict[int, int] = {}  # each number of cells, with the first row that has it
    for number, cells in body:
        values = _cells_at(places, cells)
        if not delimited:
            values = [_shown_text(value, where) for value in values]
        elif len(cells) > width and "".join(cells[width:]).strip():
            lines = f", or give {option('lines')} for whole lines" if finder.keeps_rows else ""
            raise TaskError(
                f"{where}, row {number}, has {len(cells)} values for {width} columns. Put text "
                f"that holds the delimiter in double quotes{lines}."
            )
        if values == header and drops_headers:
            warn_of_guess(f"{where}, row {number}, repeats the header, and was left out.")
            continue
        lengths.setdefault(len(cells), number)
        others = _other_columns(names, cells, places) if finder.keeps_rows else ()
        yield number, values, others
    if delimited and len(lengths) > 1:
        length = next(length for length in reversed(lengths) if length != width)
        warn_of_guess(
            f"{where}, row {lengths[length]}, has {length} values for {width} columns. Check "
            "that none is missing, and that text with the delimiter in it is in double quotes."
        )


def _other_columns(
    names: Sequence[Any], cells: Sequence[Any], taken: list[int]
) -> list[tuple[str, str]]:
    """Return a row's other values by name. An empty cell under no name is only padding."""
    return [
        (str(name).strip() or str(place + 1), str(cell))
        for place, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""))
        if place not in taken and (plain(name) or str(cell).strip())
    ]


def _with_blank_rows(rows: Iterable[Row], last_number: int) -> Iterator[Row]:
    """Put the empty rows back, since in a table of one column each is a blank input."""
    for number, values, others in rows:
        for skipped in range(last_number + 1, number):
            yield skipped, [""], ()
        yield number, values, others
        last_number = number


def _csv_rows(text: str, **dialect: Any) -> Iterator[_GridRow]:
    """Number all rows, including the empty ones. `dialect` holds the options of `csv.reader`."""
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="\n")  # StringIO takes 4×
    return enumerate(csv.reader(lines, **dialect), start=1)


def _csv_grid(text: str, dialect: dict[str, Any], where: str) -> Iterator[_GridRow]:
    number = 0
    try:
        for number, cells in _csv_rows(text, **dialect):
            if "".join(cells).strip():
                yield number, cells
    except csv.Error as error:
        raise TaskError(
            f"{where}, row {number + 1}, has a stray or unclosed double quote ({error}). Put the "
            'whole value in quotes, and write a quote inside it as "".'
        ) from None


def _csv_top(start: str, delimiter: str, skip_spaces: bool = True) -> list[_GridRow]:
    rows = _csv_rows(start, delimiter=delimiter, skipinitialspace=skip_spaces)
    filled = ((number, cells) for number, cells in rows if "".join(cells).strip())
    return list(islice(filled, TOP_ROWS))


def _find_delimiter(start: str, finder: ColumnFinder, where: str, tabs_first: bool) -> str:
    header_widths = {}
    widths = {}
    for mark in "\t,;" if tabs_first else ",;\t":
        top = _csv_top(start, mark)
        widths[mark] = [len(cells) for _, cells in top]
        if (place := _header_place(top, finder)) is not None:
            header_widths[mark] = widths[mark][place]
    if header_widths and finder.options.header:
        return max(header_widths, key=header_widths.__getitem__)
    even = [mark for mark, found in widths.items() if len(set(found)) == 1 and found[0] > 1]
    if "\t" in even:
        return "\t"
    if len(even) > 1 and not finder.options.header:
        raise TaskError(
            f"{where} could be cut at commas or at semicolons. Give {option('delimiter')}."
        )
    if even:
        return even[0]
    return max(widths, key=lambda mark: len(widths[mark]) - widths[mark].count(1))  # most rows cut


def _is_typed_with_spaces(start: str, delimiter: str, finder: ColumnFinder, where: str) -> bool:
    """Tell whether a space follows each delimiter, as in "a, b".

    The header decides. Where leading spaces mean nothing, the second column can decide too.
    """
    top = _csv_top(start, delimiter)
    header_number, _ = top[_require_header(top, finder, where)]
    as_written = dict(_csv_top(start, delimiter, skip_spaces=False))
    if _start_with_spaces(as_written.get(header_number, [])[1:]):
        return True
    below = [cells for number, cells in as_written.items() if number > header_number]
    has_quotes = any(cell.startswith(' "') for row in below for cell in row)
    if _start_with_spaces([row[0] for row in below if row]) and not has_quotes:  # they are meant
        return False
    return finder.drops_spaces and _start_with_spaces([row[1] for row in below if len(row) > 1])


def _start_with_spaces(cells: Sequence[str]) -> bool:
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


def _quotes_hold(text: str, dialect: dict[str, Any], where: str) -> bool:
    """Tell whether a TSV file's quotes enclose values.

    Spreadsheets quote values in TSV. Most programs do not, and a quote is then an ordinary
    character.
    """
    try:
        rows = _csv_rows(text, **dialect)
        odd = [n for n, cells in rows if any("\n" in cell and "\t" in cell for cell in cells)]
    except csv.Error:
        return False
    if odd:
        warn_of_guess(
            f"{where}, row {odd[0]}, has a quoted value with tabs and line breaks in it. If those "
            "are rows of their own, and the quotes plain text, save the file as CSV or xlsx."
        )
    return True


def _open_sheets(content: bytes, where: str) -> list[Any]:
    import openpyxl  # which is slow to import

    with _reporting_damage(where):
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
    return book.worksheets


def _chosen_sheets(sheets: list[Any], finder: ColumnFinder, where: str) -> list[Any]:
    """Return the sheet that is asked for, the one with the columns, or those named after splits."""
    titles = ", ".join(repr(sheet.title) for sheet in sheets)
    if finder.options.sheet is not None:
        named = [sheet for sheet in sheets if plain(sheet.title) == plain(finder.options.sheet)]
        if not named:
            raise TaskError(f"{where} has no sheet {finder.options.sheet!r}; it has {titles}.")
        return named[:1]
    may_be_splits = not finder.keeps_rows
    tops = {sheet: list(islice(_sheet_grid(sheet, where), TOP_ROWS)) for sheet in sheets}
    filled = [sheet for sheet in sheets if tops[sheet]] or sheets[:1]
    with_header = [sheet for sheet in filled if _header_place(tops[sheet], finder) is not None]
    fitting = with_header or filled
    if may_be_splits and any(split_in(sheet.title) for sheet in fitting):
        fitting = [sheet for sheet in filled if sheet in fitting or split_in(sheet.title)]
    fitting = [sheet for sheet in fitting if sheet.sheet_state == "visible"] or fitting
    splits = splits_among({sheet: sheet.title for sheet in fitting})
    if len(fitting) == 1 or (may_be_splits and len(splits) == len(fitting)):
        return fitting
    raise TaskError(f"{where} has the sheets {titles}. Give {option('sheet')}.")


def _sheet_grid(sheet: Any, where: str) -> Iterator[_GridRow]:
    sheet.reset_dimensions()  # programs state them wrongly, and openpyxl would pad or cut to them
    with _reporting_damage(where):
        for number, row in enumerate(sheet.iter_rows(), start=1):
            require_rows(number, where)
            if len(row) > MAX_COLUMNS:
                raise TaskError(
                    f"{where}, row {number}, is past the limit of {MAX_COLUMNS:,} columns."
                )
            cells = [_cell_content(cell) for cell in row]
            if any(isinstance(cell, _NotText) or cell.strip() for cell in cells):
                yield number, cells


class _NotText:
    """A cell that holds a number, a date or the like.

    Its spelling must be certain only if it is in a wanted column.
    """

    def __init__(self, cell: Any) -> None:
        self.cell = cell

    def __str__(self) -> str:
        try:
            return _shown_text(self, "")
        except TaskError:
            return str(self.cell.value).removesuffix(" 00:00:00")


def _cell_content(cell: Any) -> str | _NotText:
    if cell.value is None:
        return ""
    if cell.data_type == "e" or not isinstance(cell.value, str):
        return _NotText(cell)
    return re.sub("(\r|_x000D_)\n?", "\n", cell.value)


def _shown_text(content: str | _NotText, where: str) -> str:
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
        if match := _NUMBER_FORMAT.fullmatch(shape):
            return _shown_number(value, *match.groups(""))
    if isinstance(value, datetime.datetime) and shape == "yyyy-mm-dd":
        return value.date().isoformat()
    what = f"the error {value}" if cell.data_type == "e" else f"{value} in the format {shape!r}"
    raise TaskError(
        f"{where}: the cell {cell.coordinate} holds {what}, and what text that stands for is "
        "unclear. Enter it as text, or save the sheet as CSV."
    )


def _shown_number(value: float, thousands: str, whole: str, fraction: str, percent: str) -> str:
    """Write a number in a format such as `#,##0.00%`, given as `#,##`, `0`, `.00` and `%`."""
    comma = "," if thousands else ""
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        number = decimal.Decimal(f"{value:.15g}").scaleb(2 if percent else 0)
        sign = "-" if number < 0 else ""
        width = len(sign + whole + fraction)
        return f"{number:0{width}{comma}.{fraction.count('0')}f}{percent}"


@contextmanager
def _reporting_damage(where: str) -> Iterator[None]:
    try:
        yield
    except SiteError:
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each have their own
        raise TaskError(
            f"{where} is damaged, or is no xlsx file ({error}). Save it again as xlsx or CSV."
        ) from error
