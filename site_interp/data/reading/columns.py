"""Find the columns that hold a task's examples, its inputs alone, or a pair's prompts and answers.

A task's columns have a few usual names. Other tools name a pair's in many ways, from few words, so
those are read word by word: `patch_prefix` is a corrupt prompt, `corrupted_answer` a wrong answer,
and `correct_idx` an answer's id.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from numbers import Integral
from typing import Any

from site_interp.data.pairs import Pair
from site_interp.data.reading.text import listed, option, plain, warn_of_guess
from site_interp.data.task import USUAL_COLUMNS
from site_interp.errors import TaskError
from site_interp.settings import ReadOptions

Names = Sequence[object]

_USUAL_NAMES = {
    "input": {name for name, _ in USUAL_COLUMNS},
    "output": {name for _, name in USUAL_COLUMNS},
}
_USUAL_NUMBER = {"input": "1", "output": "2"}

_CLEAN = {"clean", "base", "original"}
_CORRUPT = {"corrupt", "corrupted", "patch", "patched", "counterfactual"}
_PROMPT = {"prompt", "prefix", "text", "input", "sentence"}
_RIGHT = {"correct", "right", "gold", "true"}
_WRONG = {"wrong", "incorrect", "distractor", "foil", "false"}
_ANSWER = {"answer", "label", "target", "completion", "output"}
_IDS = {"idx", "id", "index", "indice"}
_FORMS = {"token", "str", "string", "text", "word", *_IDS}  # how an answer is written
_DETAILS = {"type", "kind", "category", "position", "pos", "length", "count", "prob", "logit"}


class ColumnFinder(ABC):
    """A finder gives each role, such as input or output, a column. A place is a column's index."""

    needed: tuple[str, ...]
    """The roles that must have a column."""
    keeps_rows = False
    """Whether every row is kept, even a blank one, and with its other columns."""
    tells_numbers = False
    """Whether JSON's numbers must be told from text that spells a number."""
    drops_spaces = False
    """Whether the spaces that a cell starts with mean nothing."""

    def __init__(self, options: ReadOptions, **columns: str | None) -> None:
        """Make a finder. `columns` holds, for each role, the column that an option names."""
        self.options = options
        self.given = {role: name for role, name in columns.items() if name is not None}
        self.details: Mapping[Any, Any] = {}
        """What stands beside the records, where those were under a key."""

    @abstractmethod
    def places(self, names: Names, where: str) -> list[int]:
        """Return the places of the wanted columns, in the order of their roles."""

    @abstractmethod
    def _advice(self, names: Names, where: str) -> str:
        """Return the message for a table in which a needed column has no usual name."""

    def is_header(self, names: Names) -> bool:
        candidates = self._candidates(names)
        return all(candidates[role] for role in (*self.needed, *self.given))

    def may_do_as_header(self, names: Names) -> bool:
        """Tell whether these names will serve, where no row is a full header."""
        return False

    def not_found(self, names: Names, where: str) -> TaskError:
        for name in self.given.values():
            if not _places_named(names, name):
                return _no_column(names, name, where)
        return TaskError(self._advice(names, where))

    def starts_like_header(self, first_row: Names) -> bool:
        return self.is_header(first_row)

    def knows(self, names: Names) -> bool:
        """Tell whether values with these names should be taken by name, and not in their order."""
        return self.is_header(names)

    def late_columns(self, first: Sequence[str], names: Names) -> list[str]:
        """Return the optional columns in a record's `names` that the `first` record lacked."""
        return []

    def named(self, record: Any, where: str) -> Any:
        """Return a record without names as a dict, if its values stand in a fixed order."""
        return record

    def _candidates(self, names: Names) -> dict[str, list[int]]:
        """Return, for each role, the places that it could have."""
        found = {}
        for role in self.needed:
            usual = _USUAL_NAMES[role]
            if not self.options.header:
                usual = usual | {_USUAL_NUMBER[role]}
            if role in self.given:
                found[role] = _places_named(names, self.given[role])
            else:
                found[role] = [i for i, name in enumerate(names) if plain(name) in usual]
        return found


class TaskColumns(ColumnFinder):
    """This finder looks for the input, the output, and the split if there is one."""

    needed = ("input", "output")

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options, input=options.input_column, output=options.output_column)

    def places(self, names: Names, where: str) -> list[int]:
        if not self.is_header(names):
            raise self.not_found(names, where)
        inputs, outputs = self._candidates(names).values()
        if self.options.header and "input" not in self.given:
            has_more_columns = len(set(map(plain, names)) - {"", "split"}) > 2
            if pair := _usual_pair(names, inputs, outputs):
                inputs, outputs = pair
            elif has_more_columns and not self.given and len(inputs) == len(outputs) == 1:
                raise self.not_found(names, where)
        places = [_only(inputs, names, "input", where), _only(outputs, names, "output", where)]
        if inputs == outputs:
            raise TaskError(f"{where}: the input column and the output column are the same.")
        split_column = self.options.split_column
        splits = [i for i in _places_named(names, split_column or "split") if i not in places]
        if split_column and not splits:
            raise _no_column(names, split_column, where)
        return places + splits[:1]

    def late_columns(self, first: Sequence[str], names: Names) -> list[str]:
        is_new = "split" in map(plain, names) and "split" not in map(plain, first)
        return ["split"] if is_new and len(first) == 2 else []

    def _advice(self, names: Names, where: str) -> str:
        if len(names) == 1:
            return (
                f"{where} seems to have one column, {listed(names)}, and a task needs two. If "
                f"another character parts them, give {option('delimiter')}."
            )
        return _lacks_usual_names(names, self.needed, where)

    def _candidates(self, names: Names) -> dict[str, list[int]]:
        """Find the candidates. If an option names one of two columns, the other needs no name."""
        found = super()._candidates(names)
        if len(self.given) == 1:
            (given,) = self.given
            other = "output" if given == "input" else "input"
            rest = [i for i, name in enumerate(names) if plain(name) and i not in found[given]]
            found[other] = rest if len(rest) == 1 else [i for i in found[other] if i in rest]
        return found


class InputColumns(ColumnFinder):
    """This finder looks for the input alone."""

    needed = ("input",)
    keeps_rows = True
    tells_numbers = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options, input=options.input_column)

    def places(self, names: Names, where: str) -> list[int]:
        """Return the input's place.

        Among several columns, being the first or being named `source` does not make one the input.
        """
        inputs = self._candidates(names)["input"]
        if not inputs:
            raise self.not_found(names, where)
        known = [name for name in map(plain, names) if name]
        is_lone_source = [plain(names[i]) for i in inputs] == ["source"] and "target" not in known
        if not self.given and len(known) > 1 and (is_lone_source or not self.options.header):
            raise TaskError(
                f"{where} has the columns {listed(names)}. Give {option('input_column')} for the "
                f"one with the inputs, or {option('lines')} if each whole line is an input."
            )
        return [_only(inputs, names, "input", where)]

    def _advice(self, names: Names, where: str) -> str:
        advice = _lacks_usual_names(names, self.needed, where)
        return f"{advice} If each whole line is an input, give {option('lines')}."


class PairColumns(ColumnFinder):
    """This finder looks for the fields of `Pair`, and for any other columns that are asked for."""

    needed = ("clean",)
    tells_numbers = True

    def __init__(self, options: ReadOptions, drops_spaces: bool, **columns: str | None) -> None:
        """Make a finder. `found` will name each role's column, in the order of `places`."""
        super().__init__(options, **columns)
        self.drops_spaces = drops_spaces
        self.found: dict[str, str] = {}

    def places(self, names: Names, where: str) -> list[int]:
        too_many = self._are_numbered(names) and len(names) > len(Pair._fields) and not self.given
        if too_many or not (self.is_header(names) or self.may_do_as_header(names)):
            raise self.not_found(names, where)
        places = {}
        for role, candidates in self._candidates(names).items():
            if len(candidates) > 1:
                rivals = [names[i] for i in candidates]
                cure = _cure_for_rivals(set(map(plain, rivals)), role)
                raise TaskError(
                    f"{where} has several columns that could be {role}: {listed(rivals)}. {cure}."
                )
            if candidates:
                places[role] = candidates[0]
        fields = [place for role, place in places.items() if role in Pair._fields]
        if len(set(fields)) < len(fields):
            raise TaskError(f"{where}: two options name the same column. Give each its own column.")
        if self.found and list(self.found) != list(places):
            raise TaskError(
                f"{where} has the columns {list(places)}, and another part has {list(self.found)}."
            )
        self.found = {role: str(names[place]) for role, place in places.items()}
        for place, name in enumerate(names):
            if place not in places.values():
                self._check_unused(str(name), where)
        return list(places.values())

    def is_header(self, names: Names) -> bool:
        """Tell whether there are clean prompts, and answers or corrupt prompts to go with them."""
        found = self._candidates(names)
        is_named = not (self.options.header and self._are_numbered(names))
        has_more = bool(found["answer"] or (found["corrupt"] and is_named))
        return has_more and super().is_header(names)

    def may_do_as_header(self, names: Names) -> bool:
        """Accept clean prompts alone, if an option names them or if no other column is left."""
        used = set().union(*self._candidates(names).values())
        is_alone = all(place in used for place, name in enumerate(names) if plain(name))
        has_all = super().is_header(names)
        return has_all and (is_alone or "clean" in self.given) and not self._are_numbered(names)

    def starts_like_header(self, first_row: Names) -> bool:
        """Judge a first row by its prompts alone, since `true` and `false` may well be answers."""
        names_prompt = any(role_of(cell) in ("clean", "corrupt") for cell in first_row[:2])
        return names_prompt or self.is_header(first_row)

    def knows(self, names: Names) -> bool:
        return any(map(role_of, names)) or self.is_header(names)

    def late_columns(self, first: Sequence[str], names: Names) -> list[str]:
        new = [str(name) for name in names if plain(name) not in map(plain, first)]
        return [name for name in new if role_of(name) not in (None, *self.found)]

    def named(self, record: Any, where: str) -> Any:
        has_values = isinstance(record, Sized) and not isinstance(record, str)
        values = list(record) if has_values else []
        if len(values) > 3 and isinstance(values[0], Integral):  # a DataFrame's index
            del values[0]
        if len(values) not in (2, 3, 4):
            raise TaskError(f"{where} is no (clean, corrupt, answer, wrong): {record!r:.60}.")
        return dict(zip(Pair._fields, values, strict=False))

    def _advice(self, names: Names, where: str) -> str:
        return (
            f"{where} has the columns {listed(names)}. Pairs need clean, with answer or corrupt, "
            f"and may have wrong. Give {option('clean_column')}, {option('answer_column')} and so "
            f"on, or {option('header')} if no row names the columns. If there are only clean "
            "prompts, name their column alone."
        )

    def _candidates(self, names: Names) -> dict[str, list[int]]:
        """Find candidates by an option, or else by the field's name, or else by a usual name."""
        asked = {role: _places_named(names, name) for role, name in self.given.items()}
        taken = set().union(*(asked.get(role, ()) for role in Pair._fields))
        if self._are_numbered(names):
            names = () if self.given else Pair._fields[: len(names)]
        free = [(i, name) for i, name in enumerate(names) if i not in taken]
        found = {}
        for role in Pair._fields:
            exact = [i for i, name in free if plain(name) == role]
            usual = [i for i, name in free if role_of(name) == role]
            found[role] = asked.get(role, exact or usual)
        return found | asked

    def _are_numbered(self, names: Names) -> bool:
        """Tell whether the columns have only numbers, and no names."""
        if [name for name in names if isinstance(name, str)] == numbered(names):
            return True
        return not self.options.header and not set(names) <= set(Pair._fields)

    def _check_unused(self, name: str, where: str) -> None:
        """Refuse, or warn of, an unused column that may hold corrupt prompts or answers."""
        if re.fullmatch(r"_\d+", name) and len(self.found) < len(Pair._fields):
            raise TaskError(
                f"{where} has a column {name}, whose name itertuples() has lost. Pass the "
                "DataFrame itself."
            )
        role = _resembled_role(name)
        was_passed_over = role == "wrong" and "answer" in self.given and role_of(name) == "answer"
        if role is None or role in self.given or was_passed_over:
            return
        if role not in self.found and len(self.given) < len(self.found):
            raise TaskError(
                f"{where} has a column {name!r}. Give {option(role + '_column')} if it "
                f"holds the {role} ones. If not, remove it, or name every column that you use."
            )
        warn_of_guess(
            f"{where}: the column {name!r} was left out, and {listed(self.found.values())} were "
            f"read. To read it, give {option(role + '_column')}."
        )


def numbered(columns: Sized) -> list[str]:
    """Return the names of columns that have none, which are 1, 2, 3 and so on."""
    return [str(i + 1) for i in range(len(columns))]


def words_of(name: object) -> set[str]:
    """Return a name's words without case or plurals, so `wrongAnswers` equals `Wrong answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", plain(spaced))}


def holds_ids(name: object) -> bool:
    return bool(words_of(name) & _IDS)


def role_of(name: object) -> str | None:
    """Return the field of `Pair` that a column of this name holds, if there is one."""
    words = words_of(name)
    stem = words - {"id", "token"} if "id" in words and str(name).endswith("s") else words
    if stem and stem <= _CLEAN | _PROMPT:
        return "clean"
    if stem & _CORRUPT and stem <= _CORRUPT | _PROMPT:
        return "corrupt"
    words -= _FORMS
    if words & (_ANSWER | _RIGHT) and words <= _ANSWER | _RIGHT | _CLEAN:
        return "answer"
    is_wrong = words & _WRONG or (words & _CORRUPT and words & _ANSWER)
    if is_wrong and words <= _ANSWER | _WRONG | _CORRUPT:
        return "wrong"
    return None


def _resembled_role(name: str) -> str | None:
    """Return the optional field that a column may hold, if it was not taken for another field."""
    if words_of(name) & _DETAILS:
        return None
    if any(word in plain(name) for word in (*_ANSWER, *_WRONG, "correct")):
        return "wrong"
    return "corrupt" if any(word in plain(name) for word in _CORRUPT) else None


def _places_named(names: Names, wanted: object) -> list[int]:
    exact = [i for i, name in enumerate(names) if str(name) == str(wanted)]
    return exact or [i for i, name in enumerate(names) if plain(name) == plain(wanted)]


def _usual_pair(
    names: Names, inputs: list[int], outputs: list[int]
) -> tuple[list[int], list[int]] | None:
    """Return the one usual pair of input and output columns among the candidates.

    Beside another input column, a column named `source` only says where a row came from.
    """
    inputs = [i for i in inputs if plain(names[i]) != "source"] or inputs
    pairs = [
        ([i], [j])
        for i, j in itertools.product(inputs, outputs)
        if (plain(names[i]), plain(names[j])) in USUAL_COLUMNS
    ]
    return pairs[0] if len(pairs) == 1 else None


def _only(candidates: list[int], names: Names, role: str, where: str) -> int:
    if len(candidates) > 1:
        rivals = [names[i] for i in candidates]
        cure = _cure_for_rivals(set(map(str, rivals)), role)
        raise TaskError(
            f"{where} has several columns that could be the {role}: {listed(rivals)}. {cure}."
        )
    return candidates[0]


def _cure_for_rivals(spellings: set[str], role: str) -> str:
    return "Rename all but one" if len(spellings) == 1 else f"Give {option(role + '_column')}"


def _no_column(names: Names, name: str, where: str) -> TaskError:
    return TaskError(f"{where} has no column {name!r}; it has {listed(names)}.")


def _lacks_usual_names(names: Names, roles: Sequence[str], where: str) -> str:
    options = " and ".join(option(f"{role}_column") for role in roles)
    return (
        f"{where}: the columns {listed(names)} lack the usual names, such as input and "
        f"output. Give {options}, or {option('header')} if no row names the columns."
    )
