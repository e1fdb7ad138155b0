"""Keeping users' text as text, in each format."""

import html
import re

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex


def for_plotly(text: str) -> str:
    """Plotly reads some tags, and `$` starts mathematics."""
    return html.escape(_one_line(text), quote=False).replace("$", "&#36;")


def for_markdown(text: str) -> str:
    marked = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", _one_line(text))
    return html.escape(marked, quote=False)


def for_latex(text: str) -> str:
    """For pdfLaTeX. A character that it lacks is written as its code point."""
    return unicode_to_latex(
        _one_line(text), unknown_char_policy="unihex", unknown_char_warning=False
    )


def to_csv(frame: pd.DataFrame) -> str:
    """Without the index. Text that a spreadsheet would run as a formula gets a leading `'`."""

    def inert(value: object) -> object:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky else value

    safe = frame.map(inert).rename(columns=inert)
    return safe.to_csv(index=False, float_format="%.4f", lineterminator="\n")


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)
