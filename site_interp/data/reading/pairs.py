"""Pairs of prompts, from whatever tasks load from."""

import ast
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from site_interp.data.pairs import (
    CIRCUITS,
    Answer,
    Answers,
    Pair,
    Pairs,
    Positions,
    TokenId,
    UnspacedPair,
    each_of,
    words_in,
)
from site_interp.data.reading.columns import PairColumns, holds_ids, role_of, words_of
from site_interp.data.reading.files import read_table
from site_interp.data.reading.records import read_object
from site_interp.data.reading.rows import is_blank
from site_interp.data.reading.text import listed, option, read_bytes, require_field
from site_interp.data.task import as_text
from site_interp.errors import OptionError, TaskError, require_flag, require_known
from site_interp.files import PathLike, to_path
from site_interp.settings import ReadOptions

_OPTIONS = ("header", "delimiter", "encoding", "sheet")
_POSITION = "position "  # starts the role of a column that names a token
_SPACES = " \u00a0"
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+""")


def load_pairs(
    source: PathLike | Iterable[Any],
    *,
    clean_column: str | None = None,
    corrupt_column: str | None = None,
    answer_column: str | None = None,
    wrong_column: str | None = None,
    space: bool | None = None,
    positions: Sequence[str] | Mapping[str, int] | None = None,
    **reading: Any,
) -> Pairs:
    """Pairs with the columns `clean`, `answer` and, optionally, `corrupt` and `wrong`.

        load_pairs("ioi")   # or "greater-than": 96 generated pairs
        load_pairs("ioi.csv", corrupt_column="corrupted_hard")
        load_pairs([{"clean": "France's capital is", "corrupt": "Italy's capital is",
                     "answer": "Paris", "wrong": "Rome"}])

    The usual other names work too, such as `corrupted`, `clean_prefix`, `correct` and
    `patch_answer`. A column named like `correct_idx` holds token ids. A cell may list several
    answers, over which metrics are averaged.

    Args:
        source: A CSV, TSV, JSON, JSON Lines or xlsx file, a DataFrame, or a list of dicts or of
            (clean, corrupt, answer, wrong) tuples.
        clean_column: The column of the clean prompts, if its name leaves that open.
        corrupt_column: That of the corrupt prompts.
        answer_column: That of the answers.
        wrong_column: That of the wrong answers.
        space: By default one space joins a prompt and its answer, and spaces around a cell mean
            nothing. False takes and joins them as written. Between two digits it must be given.
        positions: Names for some tokens. Either columns, such as `["IO", "S1", "S2"]`, that each
            hold a word of the clean prompt; those with the same word take its mentions in turn.
            Or token numbers, such as `{"S2": 9}`, from 0 and without BOS. By default a JSON
            file's `word_idxs`, which suit the tokenizer that they were counted with.
        reading: header, delimiter, encoding or sheet, as for `load_task`. Without a header, the
            columns are clean, corrupt, answer and wrong, in that order.
    """
    require_known(reading, _OPTIONS, "A file of pairs")
    require_flag("space", space, optional=True)
    if isinstance(source, str) and source in CIRCUITS:
        source = CIRCUITS[source].pairs()
    columns, numbers = _columns_and_numbers(positions)
    if isinstance(source, Pairs):
        if columns:
            raise OptionError(f"{source.name} has no other columns. Give positions as numbers.")
        if numbers:
            source = dataclasses.replace(source, positions=(numbers,) * len(source))
        return source if space is None else dataclasses.replace(source, space=space)
    if isinstance(source, Mapping) and _is_one_pair(source):
        source = [source]
    elif isinstance(source, Sequence | Iterator) and not isinstance(source, str):
        source = list(source)
        if space is None and any(isinstance(row, UnspacedPair) for row in source):
            space = False
        elif space is None and all(isinstance(row, Pair) for row in source):
            space = True
    finder = PairColumns(
        ReadOptions.of(reading),
        drops_spaces=space is not False,
        clean=clean_column,
        corrupt=corrupt_column,
        answer=answer_column,
        wrong=wrong_column,
        **{_POSITION + column: column for column in columns},
    )
    name, found, named = _read(source, finder)
    if positions is None:
        with suppress(OptionError):  # outside auto-circuit's files, it may mean something else
            numbers = _columns_and_numbers(finder.details.get("word_idxs"))[1]
    named = [words or numbers for words in named]
    pairs = Pairs(name, tuple(found.values()), tuple(found), space is not False, tuple(named))
    _require_alike(pairs)
    if not finder.options.header and not finder.given:
        _require_no_index(pairs)
    if space is None:
        _require_clear_joins(pairs)
    return pairs


def _columns_and_numbers(positions: Any) -> tuple[list[str], dict[str, int]]:
    if positions is None:
        return [], {}
    if isinstance(positions, Mapping):
        if all(re.fullmatch(r"-?\d{1,9}", str(number)) for number in positions.values()):
            return [], {str(name): int(number) for name, number in positions.items()}
    elif isinstance(positions, list | tuple) and all(isinstance(name, str) for name in positions):
        return list(positions), {}
    raise OptionError(
        'positions must be a list of columns, or token numbers by name, such as {"S2": 9}.'
    )


def _is_one_pair(source: Mapping[Any, Any]) -> bool:
    has_prompt = any(role_of(k) == "clean" and isinstance(v, str) for k, v in source.items())
    return has_prompt or all(isinstance(value, str) for value in source.values())


def _read(source: Any, finder: PairColumns) -> tuple[str, dict[str, Pair], list[Positions]]:
    """The source's name, its pairs by their places, and the words that its columns name."""
    if isinstance(source, str | os.PathLike):
        path = to_path(source)
        if not path.is_file():
            raise TaskError(f"There is no file {path}. The built-in pairs are {listed(CIRCUITS)}.")
        name = path.stem
        parts = read_table(read_bytes(path), path, finder)
    else:
        name = "pairs"
        parts = read_object(source, finder, name)
    found = {}
    named = []
    for part in parts:
        for number, values, _ in part.rows:
            where = part.at(number)
            place = where if len(parts) > 1 else f"{part.unit} {number}"
            cells = dict(zip(finder.found, values, strict=True))
            if not _repeats_header(cells, finder):
                words = _take_words(cells, where)
                found[place] = _to_pair(cells, finder, where)
                named.append(words_in(found[place].clean, words, where))
    return name, found, named


def _take_words(cells: dict[str, Any], where: str) -> dict[str, str]:
    """Those of the columns that name positions, which leave the cells."""
    words = {}
    for role in [role for role in cells if role.startswith(_POSITION)]:
        value = cells.pop(role)
        if is_blank(value):
            raise TaskError(f"{where}: {role} is empty.")
        words[role.removeprefix(_POSITION)] = _text(value, where, role).strip()
    return words


def _repeats_header(cells: dict[str, Any], finder: PairColumns) -> bool:
    return all(str(cells[role]).strip() == name.strip() for role, name in finder.found.items())


def _to_pair(cells: dict[str, Any], finder: PairColumns, where: str) -> Pair:
    fields: dict[str, Any] = {"corrupt": None}
    typed_with_spaces = _is_indented(cells.get("corrupt")) and not _is_indented(cells["clean"])
    for role, value in cells.items():
        if typed_with_spaces and isinstance(value, str):
            value = value.lstrip(" ")
        is_prompt = role in ("clean", "corrupt")
        if is_blank(value) and (is_prompt or value != "\n"):  # a line break can be an answer
            if role in ("clean", "answer"):
                raise TaskError(f"{where}: {role} is empty.")
        elif is_prompt:
            text = _text(value, where, role)
            fields[role] = _without_stray_spaces(text) if finder.drops_spaces else text
        else:
            fields[role] = _answers(value, finder.found[role], where, role)
    return Pair(**fields)


def _is_indented(value: object) -> bool:
    return isinstance(value, str) and value.startswith(" ")


def _without_stray_spaces(prompt: str) -> str:
    """Spaces at its end are kept, since the answer may start with them."""
    if "\n" not in prompt:  # or else they may indent its first line
        prompt = prompt.lstrip(_SPACES)
    stem = prompt.rstrip(_SPACES)
    indents_answer = stem.endswith("\n")
    return prompt if indents_answer or stem == prompt else stem + " "


def _text(value: object, where: str, role: str) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas has it beside a gap
        value = int(value)
    text = as_text(value, where, role)
    require_field(text, where)
    return text


def _answers(cell: Any, column: str, where: str, role: str) -> Answers:
    values = _listed_in(cell, column, where)
    answers = tuple(_answer(value, column, where, role) for value in values)
    if not answers or "" in answers:
        raise TaskError(f"{where}: {role} is empty.")
    return answers if len(answers) > 1 else answers[0]


def _listed_in(cell: Any, column: str, where: str) -> Sequence[Any]:
    """In a spreadsheet, a list is written as Python, JSON or numpy writes it."""
    if hasattr(cell, "tolist") and hasattr(cell, "ndim") and cell.ndim > 0:
        return cell.tolist()
    if not isinstance(cell, str):
        return cell if isinstance(cell, list | tuple) else [cell]
    expects_list = holds_ids(column) or column.strip().endswith("s")
    items = _LIST_ITEM.findall(cell)
    is_list = re.fullmatch(r"\s*[\[(][\s,]*[\])]\s*", _LIST_ITEM.sub("", cell))
    is_plain_number = bool(items) and items[0].isdecimal() and not (expects_list and "[" in cell)
    if items and is_list and not is_plain_number:
        with suppress(ValueError, SyntaxError):
            return [item if item.isdecimal() else ast.literal_eval(item) for item in items]
    if expects_list and re.fullmatch(r"\s*\[.*,.*\]\s*", cell):
        raise TaskError(f"{where}: {cell!r:.40} looks like a list. Put each answer in quotes.")
    return [cell]


def _answer(value: object, column: str, where: str, role: str) -> Answer:
    if isinstance(value, TokenId):
        return value
    text = _text(value, where, role).rstrip(_SPACES)
    is_number = re.fullmatch(r"\s*(\d+)(\.0)?", text)
    if holds_ids(column):
        if not is_number:
            raise TaskError(
                f"{where}: by its name, the column {column!r} holds token ids, but it has "
                f"{text!r:.40}. If it holds text, rename it."
            )
        return TokenId(is_number[1])
    if is_number and "token" in words_of(column):
        raise TaskError(
            f"{where}: {text} in the column {column!r} could be text or a token id. Rename the "
            f"column {role} for text, or {role}_id for ids."
        )
    return text


def _require_alike(pairs: Pairs) -> None:
    for role in ("corrupt", "wrong"):
        lacking = [i for i, pair in enumerate(pairs) if getattr(pair, role) is None]
        if 0 < len(lacking) < len(pairs):
            raise TaskError(
                f"{pairs.name}: {role} is empty in {pairs.named(lacking)}. Fill it in every row "
                "or none."
            )
    kinds: set[type] = set()
    for pair in pairs:
        kinds.update(map(type, each_of(pair.answer) + each_of(pair.wrong)))
    if len(kinds) > 1:
        raise TaskError(
            f"{pairs.name} has token ids for some answers, and text for others. Choose columns of "
            f"one kind, with {option('answer_column')} and {option('wrong_column')}."
        )


def _require_no_index(pairs: Pairs) -> None:
    """Where columns are taken by their order, a saved index would shift them all."""
    if all(pair.clean.strip().isdecimal() for pair in pairs) and len(pairs[0].corrupt or "") > 9:
        raise TaskError(
            f"{pairs.name}: the clean prompts are numbers, as an index is. Give "
            f"{option('clean_column')}, {option('answer_column')} and so on."
        )


def _require_clear_joins(pairs: Pairs) -> None:
    """`17` and `45` may be one year, or two numbers."""
    for pair, place in zip(pairs, pairs.places, strict=True):
        for answer in each_of(pair.answer) + each_of(pair.wrong):
            if isinstance(answer, str) and pair.clean[-1].isdigit() and answer[0].isdigit():
                end = " ".join(pair.clean.split()[-3:])
                raise TaskError(
                    f"{pairs.name}, {place}: the prompt ends in a digit, and its answer starts "
                    f"with one. Give space=False (--no-space) for {end + answer!r:.40}, or "
                    f"space=True (--space) for {end + ' ' + answer!r:.40}."
                )
