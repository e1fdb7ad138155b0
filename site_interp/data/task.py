"""A task: input-output pairs in three splits, of which the test split is kept unseen.

A fit records a digest of each input of its train and valid splits. Adding rows to a file deals all
its rows into new splits. The digests then still tell which test items the fit has seen.
"""

import dataclasses
import functools
import hashlib
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

from site_interp import display
from site_interp.errors import OptionError, TaskError, TaskWarning, require_count, require_flag
from site_interp.files import digest

SPLITS = ("train", "valid", "test")
USUAL_COLUMNS = [
    ("input", "output"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("source", "target"),
    ("text", "label"),
]
_DIGEST_BYTES = 8


class Example(NamedTuple):
    """An input, and its right answer."""

    input: str
    output: str


Examples = tuple[Example, ...]


@dataclass(frozen=True, init=False, repr=False)
class Task:
    """A task holds examples in `train`, `valid` and `test`, and says how answers are scored.

        task = Task.from_pairs([("hot", "cold"), ("tall", "short"), ...], name="opposites")

    `case_sensitive` defaults to whether most answers differ from their inputs only by case.
    `paper_scoring` turns on the extra leniency that the paper gives its own 57 tasks.
    """

    name: str
    train: tuple[Example, ...]
    valid: tuple[Example, ...]
    test: tuple[Example, ...]
    case_sensitive: bool
    kind: str
    description: str
    paper_scoring: bool

    def __init__(
        self,
        name: str,
        train: Iterable[Any],
        valid: Iterable[Any],
        test: Iterable[Any],
        *,
        case_sensitive: bool | None = None,
        kind: str = "custom",
        description: str = "",
        paper_scoring: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise OptionError(f"A task's name must be some text, not {name!r}.")
        as_text(name, "A task", "name")
        require_flag("case_sensitive", case_sensitive, optional=True)
        require_flag("paper_scoring", paper_scoring)
        splits = {
            split: to_examples(rows, f"{name}, {split} split")
            for split, rows in zip(SPLITS, (train, valid, test), strict=True)
        }
        if case_sensitive is None:
            case_sensitive = differs_by_case(splits["train"] + splits["valid"] + splits["test"])
        vars(self).update(
            splits,
            name=name,
            case_sensitive=case_sensitive,
            kind=kind,
            description=description,
            paper_scoring=paper_scoring,
        )

    @classmethod
    def from_pairs(cls, pairs: Iterable[Any], *, name: str = "task", **options: Any) -> "Task":
        """Split pairs 70/9/21 as the paper does, with equal inputs in one split.

        Other options are those of `Task`.
        """
        examples = to_examples(pairs, name)
        train, valid, test = three_splits(examples, by_input=has_four_inputs(examples))
        if not (train and valid and test):
            raise TaskError(
                f"{name} has {len(examples)} examples; three splits need at least 4, "
                "and a fit wants 30 or more."
            )
        return cls(name, train, valid, test, **options)

    def items(self, split: str, limit: int | None = None) -> tuple[Example, ...]:
        """Return the first `limit` examples of a split. The split must not be empty."""
        if split not in SPLITS:
            raise OptionError(f"split must be one of {', '.join(SPLITS)}, not {split!r}.")
        require_count("limit", limit, optional=True)
        examples: tuple[Example, ...] = getattr(self, split)
        if not examples:
            raise TaskError(f"{self.name} has no examples in its {split} split.")
        return examples[:limit]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the examples and their splits."""
        return digest(self.train, self.valid, self.test)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{split}={len(getattr(self, split))}" for split in SPLITS)
        return f"Task({self.name!r}, {sizes})"

    def _repr_html_(self) -> str:
        facts = {"kind": self.kind, **{split: len(getattr(self, split)) for split in SPLITS}}
        facts["case"] = "counts" if self.case_sensitive else "ignored"
        title = f"{self.name}: {self.description}" if self.description else self.name
        return display.card(title, facts, display.table(Example._fields, self.train[:5]))


def differs_by_case(examples: Examples) -> bool:
    """Tell whether most answers differ from their inputs only by case."""
    pairs = ((x.strip(), y.strip()) for x, y in examples)
    recased = sum(1 for x, y in pairs if x != y and x.casefold() == y.casefold())
    return 2 * recased > len(examples)


def by_name(tasks: Iterable[Task]) -> dict[str, Task]:
    """Index tasks by name, refusing an empty list and duplicate names."""
    if isinstance(tasks, Task | str):
        raise OptionError("Pass a list of tasks, not one task.")
    if not isinstance(tasks, Iterable):
        raise OptionError(f"Pass a list of tasks, not {tasks!r:.60}.")
    named: dict[str, Task] = {}
    for task in tasks:
        require_task(task)
        if task.name in named:
            raise OptionError(f"Two tasks are named {task.name!r}; give each its own name.")
        named[task.name] = task
    if not named:
        raise OptionError("The list of tasks is empty.")
    return named


def require_task(task: object) -> None:
    if not isinstance(task, Task):
        raise OptionError(f"Expected a Task, not a {type(task).__name__}; see load_task.")


def to_examples(rows: Iterable[Any], source: str) -> tuple[Example, ...]:
    """Read (input, output) pairs or {"input", "output"} records; errors count rows from 1."""
    examples = []
    for number, row in enumerate(rows, start=1):
        if type(row) is Example and _is_plain(*row):
            examples.append(row)
            continue
        where = f"{source}, example {number}"
        if number == 1 and type(row) in (tuple, list) and _is_header(row):
            continue
        if isinstance(row, Mapping):
            if "input" not in row or "output" not in row:
                raise TaskError(f'{where} needs the keys "input" and "output"; it has {list(row)}.')
            row = (row["input"], row["output"])
        if not isinstance(row, tuple | list) or len(row) != 2:
            raise TaskError(f"{where} is not an (input, output) pair: {row!r:.60}.")
        example = Example(as_text(row[0], where, "input"), as_text(row[1], where, "output"))
        if not example.output.strip():
            raise TaskError(f"{where} has an empty answer.")
        examples.append(example)
    return tuple(examples)


def _is_header(row: Sequence[object]) -> bool:
    return tuple(str(cell).strip().casefold() for cell in row) in USUAL_COLUMNS


def _is_plain(x: object, y: object) -> bool:
    """Tell quickly whether an example needs no further check, as most examples do not."""
    return type(x) is str and type(y) is str and x.isascii() and y.isascii() and bool(y.strip())


def as_text(value: object, where: str, field: str) -> str:
    """Return text as it is, and a number or boolean as Python writes it. Refuse anything else."""
    if isinstance(value, Number) and not _is_nan(value):
        return str(value)
    if not isinstance(value, str):
        raise TaskError(f"{where}: the {field} must be text, not {value!r:.60}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TaskError(f"{where}: the {field} holds half of a surrogate pair.") from None
    return str(value)


def _is_nan(number: Number) -> bool:
    """Test for NaN. Unlike `math.isnan`, this takes complex numbers and integers of any size."""
    return number != number


def has_four_inputs(examples: Sequence[Example]) -> bool:
    """Tell whether there are four distinct inputs.

    Three splits need that many. With fewer, equal inputs cannot be kept in one split.
    """
    return len({example.input.strip() for example in examples}) >= 4


def three_splits(examples: Examples, *, by_input: bool) -> tuple[Examples, Examples, Examples]:
    """Return the train, valid and test splits."""
    held_out, train = hold_out(examples, by_input=by_input)
    valid, test = hold_out(held_out, by_input=by_input)
    return train, valid, test


def hold_out(
    examples: Sequence[Example], part: int = 3, whole: int = 10, *, by_input: bool
) -> tuple[Examples, Examples]:
    """Split as the paper does. Return a fixed permutation's first 30%, rounded up, and the rest.

    With `by_input` it is the distinct inputs that are permuted. Each repeat then follows its
    input, at the end of that part.
    """
    import numpy as np

    distinct = examples
    repeats = []
    if by_input:
        firsts: dict[str, Example] = {}
        for example in examples:
            if example.input.strip() in firsts:
                repeats.append(example)
            else:
                firsts[example.input.strip()] = example
        distinct = list(firsts.values())
    order = np.random.RandomState(32).permutation(len(distinct)).tolist()
    cut = math.ceil(part * len(distinct) / whole)
    held = [distinct[i] for i in order[:cut]]
    rest = [distinct[i] for i in order[cut:]]
    held_inputs = {example.input.strip() for example in held} if repeats else set()
    for example in repeats:
        side = held if example.input.strip() in held_inputs else rest
        side.append(example)
    return tuple(held), tuple(rest)


def input_digests(task: Task) -> bytes:
    """Return the digests of the inputs of a task's train and valid splits, joined together."""
    digests = {_input_digest(example.input) for example in task.train + task.valid}
    return b"".join(sorted(digests))


def merged_digests(records: Iterable[bytes]) -> bytes:
    """Merge several records of `input_digests` into one."""
    distinct = set(records) - {b""}
    return distinct.pop() if len(distinct) == 1 else b"".join(sorted(_digests_in(distinct)))


def trained_items(task: Task, records: Iterable[bytes]) -> set[int]:
    """Return the numbers of the test items whose inputs are in any record of `input_digests`."""
    if not (trained := _digests_in(set(records))):
        return set()
    return {i for i, example in enumerate(task.test) if _input_digest(example.input) in trained}


def without_trained(task: Task, records: Iterable[bytes]) -> Task:
    """Return the task without the test items whose inputs are in any of these records."""
    if not (trained := trained_items(task, records)):
        return task
    kept = [example for number, example in enumerate(task.test) if number not in trained]
    if not kept:
        raise TaskError(
            f"{task.name}: all {len(task.test):,} test inputs were in a fit's train or valid "
            "split, so there is nothing to test on. Add other inputs."
        )
    return dataclasses.replace(task, test=tuple(kept))


def say_left_out(whole: Task, kept: Task) -> None:
    if count := len(whole.test) - len(kept.test):
        warnings.warn(
            f"{whole.name}: {count:,} of {len(whole.test):,} test items were left out, since their "
            "inputs were in a fit's train or valid split.",
            TaskWarning,
            stacklevel=3,
        )


def _input_digest(text: str) -> bytes:
    return hashlib.blake2b(text.strip().encode(), digest_size=_DIGEST_BYTES).digest()


def _digests_in(records: Iterable[bytes]) -> set[bytes]:
    digests: set[bytes] = set()
    for record in records:
        digests.update(record[i : i + _DIGEST_BYTES] for i in range(0, len(record), _DIGEST_BYTES))
    return digests
