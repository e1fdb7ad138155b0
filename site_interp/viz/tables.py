"""Tables, written as CSV, Markdown or booktabs LaTeX. Users' text stays text in every format."""

import html
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from site_interp.files import spreadsheet_safe

_PAGE_LINES = 40  # past which LaTeX must be able to break the table across pages
_LINE_CHARACTERS = 86  # that fit across the article class's text, in the tables' small type
_COLUMN_GAP = 2  # in characters
_SMALL_TYPE = 0.8  # the width of a note's character, as a share of the text's
# A cell's line may end after a space, but not within an interval or after `±`.
_WORD = re.compile(r"(?:[\[(][-+\d][^\])]{0,24}[\])]|± |[^ ])+ *| +")

# What LaTeX can set with no font packages: ASCII, the usual accents and signs, and Greek.
_PLAIN_LATEX = re.compile(
    "[ -~ßæÆøØœŒłŁ×–—α-ωΓΔΘΛΞΠΣΦΨΩ±−≤≥≈→←↔…·“”‘’§¶†‡¿¡°²³½£€©\u00a0]"
    "|[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]"
)


_LATEX_SIGNS = {"|": r"\textbar{}", "↵": r"\ensuremath{\hookleftarrow}", "√": r"\ensuremath{\surd}"}


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    """A remark, such as an interval, that is set in smaller type after the text."""
    rank: int = 0
    """The rank is 1 for the best value of its row, 2 for the second best, and else 0."""
    beside: "Cell | None" = None
    """A second value, shown after a slash."""

    def parts(self) -> list["Cell"]:
        return [self, self.beside] if self.beside else [self]

    def notes(self) -> str:
        return " / ".join(part.note for part in self.parts() if part.note)


@dataclass(frozen=True)
class Table:
    """A table holds rows of text, which can be written as Markdown and LaTeX, and their data."""

    caption: str
    header: Sequence[str]
    blocks: Sequence[Sequence[Sequence[Cell]]]
    """Groups of rows, with a rule between groups."""
    data: pd.DataFrame
    """The numbers that the table was made from."""
    text_columns: int = 1
    """How many columns, from the left, hold text and not numbers."""
    repeats: bool = False
    """Whether another table of the same section shows everything that this table shows."""

    def to_csv(self) -> str:
        return to_csv(self.data)

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def to_markdown(self) -> str:
        rule = [":--" if i < self.text_columns else "--:" for i in range(len(self.header))]
        rows = [map(_markdown_cell, row) for row in itertools.chain(*self.blocks)]
        lines = [f"| {' | '.join(row)} |" for row in [map(for_markdown, self.header), rule, *rows]]
        return "\n".join([for_markdown(self.caption), "", *lines, ""])

    def to_latex(self) -> str:
        """Return a fragment to `\\input`. It needs the packages booktabs and longtable.

        Where the table would be wider than an article's text, its widest cells are broken
        into lines.
        """
        columns = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        caption = rf"\caption{{{for_latex(self.caption)}}}"
        widths = self._widths()
        forms = list(zip(columns, widths, strict=True))
        head = [r"\toprule", _latex_rows([list(map(Cell, self.header))], forms, "b"), r"\midrule"]
        body = "\n\\midrule\n".join(_latex_rows(rows, forms, "t") for rows in self.blocks if rows)
        small = r"\scriptsize\setlength{\tabcolsep}{3pt}"
        rows = itertools.chain(*self.blocks)
        heights = [max(map(len, map(_latex_lines, row, widths)), default=1) for row in rows]
        if sum(heights) > _PAGE_LINES:
            start = [r"\begingroup" + small, rf"\begin{{longtable}}{{{columns}}}", caption + r" \\"]
            head = [*head, r"\endfirsthead", *head, r"\endhead"]
            end = [r"\end{longtable}", r"\endgroup"]
        else:
            tabular = rf"\begin{{tabular}}{{{columns}}}"
            start = [r"\begin{table}[htbp]\centering" + small, caption + r"\smallskip", tabular]
            end = [r"\end{tabular}", r"\end{table}"]
        needs = r"% Needs \usepackage{booktabs,longtable}"
        return "\n".join([needs, *start, *head, body, r"\bottomrule", *end, ""])

    def _widths(self) -> list[int]:
        """Return how many characters each column's lines may have, to fit the table on a page."""
        widths = []
        least = []
        for place, heading in enumerate(self.header):
            cells = [row[place] for row in itertools.chain(*self.blocks) if place < len(row)]
            sizes = [_latex_widths(cell) for cell in (Cell(heading), *cells)]
            least.append(max(narrowest for narrowest, _ in sizes))
            widths.append(max(whole for _, whole in sizes))
        for _ in range(sum(widths) + _COLUMN_GAP * len(widths) - _LINE_CHARACTERS):
            slack = [width - narrowest for width, narrowest in zip(widths, least, strict=True)]
            if any(slack[1:]):  # The first column names the rows, so it is broken last.
                slack[0] = 0
            loosest = slack.index(max(slack))
            widths[loosest] = max(least[loosest], widths[loosest] - 1)
        return widths


def table(frame: pd.DataFrame, caption: str = "") -> Table:
    """Make a table of any DataFrame. The index is shown, unless it only counts the rows."""
    only_counts = frame.index.names == [None] and pd.api.types.is_integer_dtype(frame.index)
    data = frame.reset_index(drop=only_counts).rename(columns=str)
    texts = data.map(lambda value: f"{value:.4g}" if isinstance(value, float) else value)
    numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in data.dtypes]
    text_columns = numeric.index(True) if any(numeric) else len(numeric)
    return plain_table(caption, dict(texts.items()), data, text_columns=text_columns)


def plain_table(
    caption: str,
    columns: Mapping[str, Iterable[object]],
    data: pd.DataFrame,
    last: Sequence[str] = (),
    text_columns: int = 1,
) -> Table:
    """Make a table without ranks from columns by heading. `last` is a final row under a rule."""
    rows = [[Cell(str(value)) for value in row] for row in zip(*columns.values(), strict=True)]
    blocks = [rows, [list(map(Cell, last))]] if last else [rows]
    return Table(caption, list(columns), blocks, data, text_columns)


def share_table(caption: str, shares: pd.DataFrame, headings: Sequence[str]) -> Table:
    """Make a table of fractions by task, as percentages, with the mean of each column."""
    columns = {"Task": shares.index}
    for heading, name in zip(headings, shares, strict=True):
        columns[heading] = percent(shares[name])
    return plain_table(caption, columns, shares.reset_index(), ["Mean", *percent(shares.mean())])


def interval_columns(column: str) -> tuple[str, str]:
    """Return the names of the columns that hold the ends of this column's interval."""
    prefix = {"accuracy": "", "exact_accuracy": "exact_"}.get(column, f"{column}_")
    return f"{prefix}low", f"{prefix}high"


def estimate(row: pd.Series, column: str = "accuracy", rank: int = 0) -> Cell:
    """Return a percentage with its interval. `column` holds an accuracy or a difference."""
    if pd.isna(row[column]):
        return Cell("failed")
    low, high = interval_columns(column)
    sign = "" if column.endswith("accuracy") else "+"
    interval = f"[{100 * row[low]:.1f}, {100 * row[high]:.1f}]"
    return Cell(f"{100 * row[column]:{sign}.1f}", interval, rank)


def ranked(rows: Sequence[pd.Series], column: str = "accuracy") -> list[Cell]:
    """Return estimates with the best two marked. Values that print alike share a mark."""
    ranks = places([row[column] for row in rows])
    return [estimate(row, column, rank) for row, rank in zip(rows, ranks, strict=True)]


def both_estimates(row: pd.Series, rank: int = 0, exact_rank: int = 0) -> Cell:
    """Return the accuracy, with the exact accuracy beside it where that was scored."""
    cell = estimate(row, "accuracy", rank)
    if pd.isna(row.get("exact_accuracy")):
        return cell
    return replace(cell, beside=estimate(row, "exact_accuracy", exact_rank))


def both_ranked(rows: Sequence[pd.Series]) -> list[Cell]:
    """Return each accuracy with its exact accuracy. The two kinds are ranked separately."""
    ranks = places(row["accuracy"] for row in rows)
    exact_ranks = places(row.get("exact_accuracy", math.nan) for row in rows)
    return list(map(both_estimates, rows, ranks, exact_ranks))


def places(fractions: Iterable[float]) -> list[int]:
    """Return 1 for the best value, 2 for the second best, and else 0. If all tie, all get 0."""
    shown = pd.Series([float(f"{100 * value:.1f}") for value in fractions])
    if shown.nunique() == 1 and shown.count() > 1:
        return [0] * len(shown)
    return [int(place) if place <= 2 else 0 for place in shown.rank(method="min", ascending=False)]


def percent(fractions: pd.Series, missing: str = "failed") -> pd.Series:
    return fractions.map(lambda value: missing if pd.isna(value) else f"{100 * value:.1f}")


def with_exact(accuracies: pd.Series, exact: pd.Series) -> pd.Series:
    """Write percentages, each with its exact accuracy after a slash where that was scored."""
    return percent(accuracies) + (" / " + percent(exact)).where(exact.notna(), "")


def to_csv(frame: pd.DataFrame) -> str:
    """Return a frame as CSV, without its index and with no text that a spreadsheet would run."""
    safe = frame.rename(columns=spreadsheet_safe)
    for place, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(place, frame.iloc[:, place].map(spreadsheet_safe))
    return safe.to_csv(index=False, lineterminator="\n")


def for_plotly(text: str) -> str:
    """Escape text for plotly, which reads some HTML tags and takes `$` to start mathematics."""
    return html.escape(_one_line(text), quote=False).replace("$", "&#36;")


def for_markdown(text: str) -> str:
    marked = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", _one_line(text))
    return html.escape(marked, quote=False)


def for_latex(text: str) -> str:
    """Escape text for pdfLaTeX. A character that pdfLaTeX lacks is written as its code point."""
    return "".join(map(_latex_character, unicodedata.normalize("NFC", _one_line(text))))


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def _markdown_cell(cell: Cell) -> str:
    marks = ("{}", "**{}**", "<ins>{}</ins>")
    text = " / ".join(marks[part.rank].format(for_markdown(part.text)) for part in cell.parts())
    gap = "<br>" if cell.beside else " "
    return f"{text}{gap}<sub>{for_markdown(cell.notes())}</sub>" if cell.note else text


def _latex_rows(rows: Iterable[Sequence[Cell]], forms: list[tuple[str, int]], anchor: str) -> str:
    """Write rows. `forms` holds each column's alignment and width.

    A cell that is wider than its column is broken into lines. They hang from the top of their row
    if `anchor` is `t`, and stand on its bottom if it is `b`.
    """

    def written(cell: Cell, form: tuple[str, int]) -> str:
        align, width = form
        lines = _latex_lines(cell, width)
        if len(lines) == 1:
            return lines[0]
        stacked = lines[0] + r"\\" + (r"\\[-2pt]" if cell.note else r"\\").join(lines[1:])
        return rf"\begin{{tabular}}[{anchor}]{{@{{}}{align}@{{}}}}{stacked}\end{{tabular}}"

    return "\n".join(" & ".join(map(written, row, forms)) + r" \\" for row in rows)


def _length(text: str) -> int:
    """Return about how many digits would be as wide as this text."""
    return math.ceil(len(text) - sum(map(text.count, " .,;[]()-_il")) * 0.4)


def _words(text: str, width: int) -> Iterator[str]:
    """Cut a text where its lines may end. A word wider than `width` is cut after `_` and `/`."""
    for word in _WORD.findall(text):
        yield from [word] if _length(word.strip()) <= width else re.split("(?<=[_/])(?=\\w)", word)


def _latex_widths(cell: Cell) -> tuple[int, int]:
    """Return about how many characters wide a cell is when it is broken, and when it is not."""
    text = _length(" / ".join(part.text for part in cell.parts()))
    if cell == Cell(cell.text):
        return max((_length(word.strip()) for word in _words(cell.text, 0)), default=0), text
    note = math.ceil(_SMALL_TYPE * max(_length(part.note) for part in cell.parts()))
    return max(text, note), max(text, note) if cell.beside else text + note


def _latex_lines(cell: Cell, width: int) -> list[str]:
    if cell == Cell(cell.text):
        lines = [""]
        for word in _words(cell.text, width):
            if lines[-1] and _length(lines[-1] + word.rstrip()) > width:
                lines[-1:] = [lines[-1].rstrip(), ""]
            lines[-1] += word
        return [f"{{{for_latex(line)}}}" for line in lines]
    marks = ("", r"\textbf", r"\underline")
    text = " / ".join(f"{marks[part.rank]}{{{for_latex(part.text)}}}" for part in cell.parts())
    notes = [rf"{{\tiny {for_latex(part.note)}}}" for part in cell.parts() if part.note]
    if cell.beside or _latex_widths(cell)[1] > width:
        return [text, *notes]
    return ["~".join([text, *notes])]


def _latex_character(character: str) -> str:
    if character in _LATEX_SIGNS:
        return _LATEX_SIGNS[character]
    if _PLAIN_LATEX.fullmatch(unicodedata.normalize("NFD", character)):
        return unicode_to_latex(character, unknown_char_policy="unihex", unknown_char_warning=False)
    return rf"\texttt{{U+{ord(character):04X}}}"
