"""Answers as text, CSV or JSON Lines. The user's other columns follow `input` and `answer`."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

from site_interp.data.reading.inputs import Input
from site_interp.data.reading.json_files import JsonNumber
from site_interp.files import spreadsheet_safe


def other_names(inputs: Iterable[Input]) -> list[str]:
    return list(dict.fromkeys(name for given in inputs for name in given.others))


def heading(form: str, others: Sequence[str]) -> str:
    return _csv([["input", "answer", *others]], csv.QUOTE_MINIMAL) if form == "csv" else ""


def written(batch: Iterable[tuple[Input, str]], form: str, others: Sequence[str]) -> str:
    if form == "text":
        return "".join(f"{answer}\n" for _, answer in batch)
    if form == "jsonl":
        return "".join(_json({"input": x.text, "answer": y, **x.others}) + "\n" for x, y in batch)
    rows = ([x.text, y, *(_cell(x.others.get(name)) for name in others)] for x, y in batch)
    return _csv(rows, csv.QUOTE_ALL)


def _csv(rows: Iterable[Sequence[str]], quoting: Any) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=quoting).writerows(
        map(spreadsheet_safe, r) for r in rows
    )
    return text.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else _json(value)


def _json(value: object) -> str:
    """As `json.dumps`, with numbers spelled as they were read."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value if isinstance(value, JsonNumber) else json.dumps(value)
