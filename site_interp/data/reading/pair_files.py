"""Pairs of prompts, from whatever tasks load from."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from site_interp.data.circuits import CIRCUITS
from site_interp.data.pairs import Pair, Pairs, UnspacedPair
from site_interp.data.reading.columns import ColumnFinder, listed, plain
from site_interp.data.reading.files import read_table
from site_interp.data.reading.limits import require_field
from site_interp.data.reading.objects import read_object
from site_interp.data.reading.tables import Rows, is_blank
from site_interp.data.reading.text import read_bytes
from site_interp.data.task import as_text
from site_interp.errors import TaskError, require_flag, require_known
from site_interp.files import PathLike, to_path
from site_interp.settings.reading import ReadOptions

_OPTIONS = ("header", "delimiter", "encoding", "sheet")
_NEAR = {"corrupt": ("corrupt",), "wrong": ("wrong", "incorrect")}  # how other names for them start


def load_pairs(
    source: PathLike | Iterable[Any], *, space: bool | None = None, **reading: Any
) -> Pairs:
    """Pairs with the columns `clean`, `answer` and, optionally, `corrupt` and `wrong`.

        load_pairs("ioi")   # or "greater-than": 96 generated pairs
        load_pairs([{"clean": "France's capital is", "corrupt": "Italy's capital is",
                     "answer": "Paris", "wrong": "Rome"}])

    Args:
        source: A CSV, TSV, JSON, JSON Lines or xlsx file, a DataFrame, or a list of dicts or of
            (clean, corrupt, answer, wrong) tuples.
        space: By default one space joins a prompt and its answer, unless either has one there.
            False joins them as written.
        reading: header, delimiter, encoding or sheet, as for `load_task`. Without a header, the
            columns are clean, corrupt, answer and wrong, in that order.
    """
    require_known(reading, _OPTIONS, "A file of pairs")
    require_flag("space", False if space is None else space)
    if isinstance(source, str) and source in CIRCUITS:
        source = CIRCUITS[source].pairs()
    if isinstance(source, Pairs):
        return source if space is None else Pairs(source.name, source.rows, source.places, space)
    finder = _PairColumns(ReadOptions.of(reading))
    if isinstance(source, str | os.PathLike):
        path = to_path(source)
        if not path.is_file():
            raise TaskError(
                f"There is no file {path}. The built-in pairs are {listed([*CIRCUITS])}."
            )
        name = path.stem
        parts = read_table(read_bytes(path), path, finder)
    else:
        name = "pairs"
        if isinstance(source, Mapping) and all(isinstance(v, str) for v in source.values()):
            source = [source]
        elif isinstance(source, Sequence | Iterator):
            source = list(source)
            if space is None and any(isinstance(row, UnspacedPair) for row in source):
                space = False
        parts = read_object(source, finder, name)
    found = dict(row for part in parts for row in _pairs_of(part, finder, len(parts) > 1))
    pairs = Pairs(name, tuple(found.values()), tuple(found), space is not False)
    for role in ("corrupt", "wrong"):
        lacking = [i for i, pair in enumerate(pairs) if getattr(pair, role) is None]
        if 0 < len(lacking) < len(pairs):
            raise TaskError(
                f"{name}: {role} is empty in {pairs.named(lacking)}. Fill it in every row or none."
            )
    return pairs


@dataclass(frozen=True)
class _PairColumns(ColumnFinder):
    roles: list[str] = field(default_factory=list)
    """Those of the columns that were found, in order."""

    def is_header(self, names: Sequence[object]) -> bool:
        return {"clean", "answer"} <= set(self._names(names))

    def places(self, names: Sequence[object], where: str) -> list[int]:
        known = self._names(names)
        if not self.is_header(names):
            raise self.not_found(names, where)
        roles = [role for role in Pair._fields if role in known]
        if twice := [role for role in roles if known.count(role) > 1]:
            raise TaskError(f"{where} has several columns named {twice[0]}. Rename all but one.")
        if self.roles not in ([], roles):
            raise TaskError(f"{where} has the columns {roles}, and another part has {self.roles}.")
        starts = tuple(start for role in self.lacking(roles) for start in _NEAR[role])
        if near := [name for name in known if name.startswith(starts)]:
            raise TaskError(
                f"{where} has a column {near[0]!r}. Name it corrupt or wrong, if it is."
            )
        self.roles[:] = roles
        return list(map(known.index, roles))

    def lacking(self, found: Sequence[str]) -> set[str]:
        return set(_NEAR) - set(map(plain, found))

    def named(self, record: Any, where: str) -> Any:
        if isinstance(record, Mapping):
            return record
        if isinstance(record, str) or not isinstance(record, Sized) or len(record) not in (3, 4):
            raise TaskError(f"{where} is no (clean, corrupt, answer, wrong): {record!r:.60}.")
        return dict(zip(Pair._fields, record, strict=False))  # type: ignore[call-overload]

    def not_found(self, names: Sequence[object], where: str) -> TaskError:
        return TaskError(
            f"{where} has the columns {listed(names)}. Pairs need the columns clean and answer, "
            "and may have corrupt and wrong."
        )

    def _names(self, names: Sequence[object]) -> list[str]:
        return list(map(plain, names) if self.options.header else Pair._fields[: len(names)])


def _pairs_of(part: Rows, finder: _PairColumns, among_others: bool) -> Iterable[tuple[str, Pair]]:
    for number, values in part.rows:
        where = f"{part.where}, {part.unit} {number}"
        texts: dict[str, Any] = {"corrupt": None}
        for role, value in zip(finder.roles, values, strict=True):
            if isinstance(value, float) and value.is_integer():  # as pandas has it beside a gap
                value = int(value)
            if not is_blank(value) or (role in ("answer", "wrong") and value == "\n"):
                texts[role] = as_text(value, where, role)
                require_field(texts[role], where)
            elif role in ("clean", "answer"):
                raise TaskError(f"{where}: {role} is empty.")
        yield where if among_others else f"{part.unit} {number}", Pair(**texts)
