"""Read pairs of prompts from the same kinds of files and objects as tasks."""

import ast
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

from site_interp.data.built_in_pairs import BUILT_IN_PAIRS
from site_interp.data.pairs import (
    Answer,
    Answers,
    Pair,
    Pairs,
    Positions,
    Prompt,
    RandomTokens,
    SpacedPair,
    TokenId,
    UnspacedPair,
    each_of,
    words_in,
)
from site_interp.data.parts import END
from site_interp.data.reading.columns import PairColumns, holds_ids, role_of, words_of
from site_interp.data.reading.files import read_table
from site_interp.data.reading.records import JsonNumber, read_object
from site_interp.data.reading.rows import is_blank
from site_interp.data.reading.text import listed, option, read_bytes, require_field
from site_interp.data.task import as_text
from site_interp.errors import OptionError, TaskError, require_flag, require_known
from site_interp.files import PathLike, to_path
from site_interp.settings import ReadOptions

_OPTIONS = ("header", "delimiter", "encoding", "sheet", "key")
_POSITION = "position "  # starts the role of a column that names a token
_PROMPTS = ("clean", "corrupt")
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
    """Load pairs of prompts. Their columns are `clean`, `corrupt`, `answer` and `wrong`.

        load_pairs("ioi")   # or "greater-than", or "induction": 96 generated pairs
        load_pairs("ioi.csv", corrupt_column="corrupted_hard")
        load_pairs([{"clean": "France's capital is", "corrupt": "Italy's capital is",
                     "answer": "Paris", "wrong": "Rome"}])
        load_pairs([{"clean": [464, 2068], "corrupt": [464, 3105], "answer": 7586}])

    Only `clean` is always needed. The ablations `mean` and `zero` need no corrupt prompts, the
    metric `nll` needs no wrong answers, and the metric `kl` needs no answers at all.

    Other usual names of the columns work too, such as `corrupted`, `clean_prefix`, `correct` and
    `patch_answer`. A cell may list several answers, and metrics are then averaged over them.

    A prompt that is a list of numbers holds token ids, which are used exactly as given. A number
    that answers such a prompt is an id too. In a spreadsheet, a column holds ids if its name says
    so, as `clean_ids` and `correct_idx` do.

    Args:
        source: A CSV, TSV, JSON, JSON Lines or xlsx file, a DataFrame, or a list of dicts or of
            (clean, corrupt, answer, wrong) tuples.
        clean_column: The column of the clean prompts, if the names leave that open.
        corrupt_column: The column of the corrupt prompts.
        answer_column: The column of the answers.
        wrong_column: The column of the wrong answers.
        space: By default, one space joins a prompt and its answer where a writer would put one.
            There is none after a special token, or within a script that is written without
            spaces. Stray spaces around a cell are dropped. True always joins with a space, and
            False takes both as they are written. Between two digits, you must choose.
        positions: Names for some tokens. Give either columns, such as `["IO", "S1", "S2"]`, or
            token numbers, such as `{"S2": 9, "names": [1, 3]}`, counted from 0 and without BOS.
            Each such column holds a word of the clean prompt, and its name covers every mention of
            that word. Columns that hold the same word take its mentions in turn. By default, the
            names are a JSON file's `word_idxs`, which are checked against the model's tokenizer.
        reading: `header`, `delimiter`, `encoding`, `sheet` or `key`, as for `load_task`. Without a
            header, the columns are clean, corrupt, answer and wrong, in that order.
    """
    require_known(reading, _OPTIONS, "A file of pairs")
    require_flag("space", space, optional=True)
    if isinstance(source, str) and source in BUILT_IN_PAIRS:
        source = BUILT_IN_PAIRS[source]()
    columns, numbers = _columns_and_numbers(positions)
    if isinstance(source, Pairs):
        if columns:
            raise OptionError(f"{source.name} has no other columns. Give positions as numbers.")
        if numbers:
            renamed = (numbers,) * len(source)
            source = dataclasses.replace(source, positions=renamed, _counted_length=None)
        if space is None:
            return source
        return dataclasses.replace(source, space=space, _always_space=space)
    was_loaded = False
    if isinstance(source, Mapping) and _is_one_pair(source):
        source = [source]
    elif isinstance(source, Sequence | Iterator) and not isinstance(source, str):
        source = list(source)
        was_loaded = all(isinstance(row, Pair) for row in source)
        if space is None and any(isinstance(row, UnspacedPair | SpacedPair) for row in source):
            space = not any(isinstance(row, UnspacedPair) for row in source)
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
    counted_length = None
    if positions is None:
        numbers, counted_length = _numbers_of_file(finder.details)
    pairs = Pairs(
        name,
        tuple(found.values()),
        tuple(found),
        space=space is not False,
        positions=tuple(words or numbers for words in named),
        _always_space=bool(space),
        _counted_length=counted_length,
    )
    _require_alike(pairs)
    if isinstance(pairs[0].clean, str):
        if not finder.options.header and not finder.given:
            _require_no_index(pairs)
        if space is None and not was_loaded:
            _require_clear_text(pairs)
    return pairs


def _columns_and_numbers(positions: Any) -> tuple[list[str], dict[str, Any]]:
    if positions is None:
        return [], {}
    if isinstance(positions, Mapping):
        given = {str(name): each_of(value) for name, value in positions.items()}
        if all(re.fullmatch(r"(-?\d{1,9},)+", _with_commas(value)) for value in given.values()):
            numbers = {name: tuple(map(int, value)) for name, value in given.items()}
            return [], {name: own[0] if len(own) == 1 else own for name, own in numbers.items()}
    elif isinstance(positions, list | tuple) and all(isinstance(name, str) for name in positions):
        return list(positions), {}
    raise OptionError(
        'positions must be a list of columns, or token numbers by name, such as {"S2": 9}.'
    )


def _with_commas(numbers: Iterable[object]) -> str:
    return "".join(f"{number}," for number in numbers)


def _numbers_of_file(details: Mapping[Any, Any]) -> tuple[dict[str, Any], int | None]:
    """Return the `word_idxs` of an auto-circuit file, and the length that they were counted at."""
    numbers: dict[str, Any] = {}
    with suppress(OptionError):  # in other files, that key may mean something else
        numbers = _columns_and_numbers(details.get("word_idxs"))[1]
    if not numbers:
        return {}, None
    labels = details.get("seq_labels")
    length = len(labels) if isinstance(labels, list) else 0
    for name in ("end", END):  # in those files, it is the last token
        if isinstance(numbers.get(name), int):
            length = max(numbers.pop(name), -1) + 1 or length
    return numbers, length


def _is_one_pair(source: Mapping[Any, Any]) -> bool:
    has_prompt = any(role_of(k) == "clean" and isinstance(v, str) for k, v in source.items())
    return has_prompt or all(isinstance(value, str) for value in source.values())


def _read(source: Any, finder: PairColumns) -> tuple[str, dict[str, Pair], list[Positions]]:
    """Return the source's name, its pairs by their places, and the words that its columns name."""
    if isinstance(source, str | os.PathLike):
        path = to_path(source)
        if not path.is_file():
            raise TaskError(
                f"There is no file {path}. The built-in pairs are {listed(BUILT_IN_PAIRS)}."
            )
        name = path.stem
        parts = read_table(read_bytes(path), path, finder)
    else:
        name = "pairs"
        parts = read_object(source, finder, name)
    rows = {}
    for part in parts:
        for number, values, _ in part.rows:
            where = part.at(number)
            place = where if len(parts) > 1 else f"{part.unit} {number}"
            cells = dict(zip(finder.found, values, strict=True))
            if not _repeats_header(cells, finder):
                rows[place] = where, cells
    prompts = [cells[role] for _, cells in rows.values() for role in _PROMPTS if role in cells]
    keeps_indent = all(map(_is_indented, prompts))
    found = {}
    named = []
    for place, (where, cells) in rows.items():
        words = _take_words(cells, where)
        found[place] = _to_pair(cells, finder, where, keeps_indent)
        clean = found[place].clean
        if words and not isinstance(clean, str):
            raise OptionError("These prompts are token ids, so give positions as token numbers.")
        named.append(words_in(str(clean), words, where))
    return name, found, named


def _take_words(cells: dict[str, Any], where: str) -> dict[str, str]:
    """Remove the columns that name positions from the cells, and return their words."""
    words = {}
    for role in [role for role in cells if role.startswith(_POSITION)]:
        value = cells.pop(role)
        if is_blank(value):
            raise TaskError(f"{where}: {role} is empty.")
        words[role.removeprefix(_POSITION)] = _text(value, where, role).strip()
    return words


def _repeats_header(cells: dict[str, Any], finder: PairColumns) -> bool:
    return all(str(cells[role]).strip() == name.strip() for role, name in finder.found.items())


def _to_pair(cells: dict[str, Any], finder: PairColumns, where: str, keeps_indent: bool) -> Pair:
    """Read one row. `keeps_indent` says that every prompt of the source starts with a space."""
    fields: dict[str, Any] = {"corrupt": None, "answer": None}
    typed_with_spaces = _is_indented(cells.get("corrupt")) and not _is_indented(cells["clean"])
    for role, value in cells.items():
        if typed_with_spaces and isinstance(value, str):
            value = value.lstrip(" ")
        column = finder.found[role]
        if is_blank(value) and (role in _PROMPTS or value != "\n"):  # a line break is an answer
            if role == "clean" or (role == "answer" and "corrupt" not in cells):
                raise TaskError(f"{where}: {role} is empty.")
        elif role in _PROMPTS:
            prompt = _prompt(value, column, where, role)
            if isinstance(prompt, str) and finder.drops_spaces:
                prompt = _without_stray_spaces(prompt, keeps_indent)
            fields[role] = prompt
        else:
            follows_ids = not isinstance(fields["clean"], str)
            fields[role] = _answers(value, column, where, role, follows_ids)
    return Pair(**fields)


def _prompt(cell: Any, column: str, where: str, role: str) -> Prompt:
    """Read text, or token ids. In a spreadsheet, only a column's name can say that it holds ids."""
    if isinstance(cell, RandomTokens):
        return cell
    is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
    if not is_list and not holds_ids(column):
        return _text(cell, where, role)
    ids = _listed_in(cell, column, where)
    is_quoted = is_list and any(type(token) is str for token in ids)
    if is_quoted or not re.fullmatch(r"(\d{1,9},)+", _with_commas(ids)):
        raise TaskError(
            f"{where}: the {role} prompt must be text, or a list of token ids such as "
            f"[464, 2068]. It is {cell!r:.60}."
        )
    return tuple(map(int, ids))


def _is_indented(value: object) -> bool:
    return isinstance(value, str) and value.startswith(" ")


def _without_stray_spaces(prompt: str, keeps_indent: bool) -> str:
    """Drop a prompt's stray spaces. A final space is kept, since the answer may start with it."""
    if "\n" not in prompt and not keeps_indent:  # or else they may indent its first line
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


def _answers(cell: Any, column: str, where: str, role: str, follows_ids: bool) -> Answers:
    values = _listed_in(cell, column, where)
    answers = tuple(_answer(value, column, where, role, follows_ids) for value in values)
    if not answers or "" in answers:
        raise TaskError(f"{where}: {role} is empty.")
    return answers if len(answers) > 1 else answers[0]


def _listed_in(cell: Any, column: str, where: str) -> Sequence[Any]:
    """Return the values in a cell, which may spell a list as Python, JSON or numpy writes it."""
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


def _answer(value: object, column: str, where: str, role: str, follows_ids: bool) -> Answer:
    if isinstance(value, TokenId):
        return value
    if follows_ids and isinstance(value, Integral | JsonNumber) and str(value).isdecimal():
        return TokenId(value)
    text = _text(value, where, role).rstrip(_SPACES)
    is_number = re.fullmatch(r"\s*(\d+)(\.0)?", text)
    if holds_ids(column):
        if not is_number:
            raise TaskError(
                f"{where}: by its name, the column {column!r} holds token ids, but it has "
                f"{text!r:.40}. If it holds text, rename it."
            )
        return TokenId(is_number[1])
    if is_number and (follows_ids or "token" in words_of(column)):
        raise TaskError(
            f"{where}: {text} in the column {column!r} could be text or a token id. Rename the "
            f"column {role} for text, or {role}_id for ids."
        )
    return text


def _require_alike(pairs: Pairs) -> None:
    for role in ("corrupt", "answer", "wrong"):
        lacking = [i for i, pair in enumerate(pairs) if getattr(pair, role) is None]
        if 0 < len(lacking) < len(pairs):
            raise TaskError(
                f"{pairs.name}: {role} is empty in {pairs.named(lacking)}. Fill it in every row "
                "or none."
            )
    prompts = [prompt for pair in pairs for prompt in pair[:2] if prompt is not None]
    if len({isinstance(prompt, str) for prompt in prompts}) > 1:
        raise TaskError(
            f"{pairs.name} has token ids for some prompts, and text for others. Use one kind."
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
    """Refuse a saved index column, which would shift all columns that are taken by their order."""
    are_numbers = all(str(pair.clean).strip().isdecimal() for pair in pairs)
    if are_numbers and len(pairs[0].corrupt or "") > 9:
        raise TaskError(
            f"{pairs.name}: the clean prompts are numbers, as an index is. Give "
            f"{option('clean_column')}, {option('answer_column')} and so on."
        )


def _require_clear_text(pairs: Pairs) -> None:
    """Refuse what has two readings: `[464, 2068]` may be ids, and `17` and `45` may be one year."""
    rows = (f"{pair.clean}{pair.answer}" for pair in pairs)
    if all(re.fullmatch(r"\[[\d, ]*\d{3}[\d, ]*\]\d+", row) for row in rows):
        raise TaskError(
            f"{pairs.name}: the prompts could be text or token ids. For ids, name the columns "
            f"clean_ids, corrupt_ids and answer_id. For text, give {option('space')}."
        )
    for pair, place in zip(pairs, pairs.places, strict=True):
        clean = str(pair.clean)
        for answer in each_of(pair.answer) + each_of(pair.wrong):
            if isinstance(answer, str) and clean[-1].isdigit() and answer[0].isdigit():
                end = " ".join(clean.split()[-3:])
                raise TaskError(
                    f"{pairs.name}, {place}: the prompt ends in a digit, and its answer starts "
                    f"with one. Give space=False (--no-space) for {end + answer!r:.40}, or "
                    f"space=True (--space) for {end + ' ' + answer!r:.40}."
                )
