"""Pairs of prompts: a clean one on which a model does something, and a corrupt one without it.

Two sets are built in, for behaviours whose circuits in GPT-2 small are published. Their sentences
are model-written. The published heads serve to score a method, and never to choose.
"""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, overload

from site_interp import display
from site_interp.errors import TaskError

CIRCUITS_MODEL = "openai-community/gpt2"
T = TypeVar("T")

# Each of these is one token of GPT-2's, after a space.
_NAMES = [
    "Mary",
    "John",
    "Tom",
    "James",
    "Anna",
    "Paul",
    "Sarah",
    "David",
    "Laura",
    "Mark",
    "Emma",
    "Peter",
    "Kate",
    "Daniel",
    "Alice",
    "Robert",
    "Lisa",
    "Michael",
    "Rachel",
    "Steve",
    "Amy",
    "Kevin",
    "Jane",
    "Brian",
    "Susan",
    "Eric",
    "Helen",
    "Adam",
    "Julia",
    "Ryan",
]
_PLACES = ["store", "park", "school", "office", "station", "garden", "hospital", "restaurant"]
_THINGS = ["drink", "book", "ball", "ring", "snack", "pen", "key", "gift"]
_IOI_SENTENCES = (
    "When {a} and {b} went to the {place}, {giver} gave a {thing} to",
    "After {a} and {b} arrived at the {place}, {giver} handed a {thing} to",
    "While {a} and {b} waited at the {place}, {giver} passed a {thing} to",
)
_EVENTS = [
    "war",
    "siege",
    "reign",
    "feud",
    "voyage",
    "famine",
    "alliance",
    "campaign",
    "dispute",
    "expedition",
    "truce",
]
_YEARS = list(range(3, 99))  # GPT-2 reads each " 17YY" as the two tokens " 17" and "YY"


class TokenId(int):
    """An answer that is given as a token of the model's tokenizer, and not as text."""


Answer = str | TokenId
Answers = Answer | tuple[Answer, ...]
"""A metric is averaged over several."""


class Pair(NamedTuple):
    """Two prompts, and the answers that are read after them."""

    clean: str
    corrupt: str | None
    answer: Answers
    wrong: Answers | None = None


Positions = Mapping[str, slice | int]
"""By name: some characters of the clean prompt, or a token's number without BOS."""


def each_of(answers: Answers | None) -> tuple[Answer, ...]:
    if answers is None:
        return ()
    return tuple(answers) if isinstance(answers, tuple | list) else (answers,)


class UnspacedPair(Pair):
    """One whose answers follow its prompts as written, even in a list picked from `Pairs`."""


@dataclass(frozen=True, repr=False)
class Pairs(Sequence[Pair]):
    """What `load_pairs` returns. It can be indexed, sliced and looped over."""

    name: str
    rows: tuple[Pair, ...]
    places: tuple[str, ...]
    """Where each stands in its source, such as `row 7`."""
    space: bool = True
    """Whether a space joins prompt and answer, where neither has one."""
    positions: tuple[Positions, ...] = field(default=(), compare=False)
    """For each pair, the tokens that have names. The last one is always `END`."""

    @classmethod
    def of(cls, name: str, rows: Iterable[Pair], space: bool = True) -> "Pairs":
        """Numbered from 1."""
        listed = tuple(rows)
        return cls(name, listed, tuple(f"pair {i + 1}" for i in range(len(listed))), space)

    def __post_init__(self) -> None:
        if not self.rows:
            raise TaskError(f"{self.name} has no pairs.")
        kind = Pair if self.space else UnspacedPair
        vars(self)["rows"] = tuple(kind(*row) for row in self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int) -> Pair: ...
    @overload
    def __getitem__(self, index: slice) -> "Pairs": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.at(range(len(self))[index])
        return self.rows[index]

    def at(self, numbers: Sequence[int]) -> "Pairs":
        """Those with these numbers, which keep their named positions."""
        rows = tuple(self.rows[i] for i in numbers)
        places = tuple(self.places[i] for i in numbers)
        positions = tuple(self.positions[i] for i in numbers) if self.positions else ()
        return Pairs(self.name, rows, places, self.space, positions)

    @property
    def position_names(self) -> list[str]:
        names = self.positions[0] if self.positions else ()
        return [*(name for name in names if name.upper() != "END"), "END"]

    @property
    def has_token_ids(self) -> bool:
        """Whether its answers are ids, which mean something to one tokenizer alone."""
        return isinstance(each_of(self.rows[0].answer)[0], TokenId)

    def joined(self, prompt: str, answer: str) -> str:
        """The answer as it follows the prompt."""
        if not self.space or answer.lstrip(" ")[:1].isspace():
            return answer
        if prompt.endswith(" "):
            return answer.lstrip(" ")
        return answer if prompt[-1:].isspace() else " " + answer.lstrip(" ")

    def named(self, numbers: Sequence[int]) -> str:
        """Some of the pairs, for a message."""
        more = f" and {len(numbers) - 10:,} more" if len(numbers) > 10 else ""
        return ", ".join(self.places[i] for i in numbers[:10]) + more

    def __repr__(self) -> str:
        return f"Pairs({self.name!r}, {len(self)} pairs)"

    def _repr_html_(self) -> str:
        first = display.table(Pair._fields, self.rows[:5])
        return display.card(self.name, {"pairs": len(self)}, first)


def ioi_pairs(count: int = 96, seed: int | str = 0) -> Pairs:
    """One of two people gives something: to the other. The corrupt prompt has three others.

    `IO` is the one who receives, `S1` the giver's first mention, and `S2` the second.
    """
    stream = random.Random(f"{seed}/ioi")
    rows = []
    positions = []
    for number in range(count):
        receiver, giver, *others = sorted(_NAMES, key=lambda _: stream.random())[:5]
        first, second = (receiver, giver) if number % 2 else (giver, receiver)
        form = _IOI_SENTENCES[number % len(_IOI_SENTENCES)]
        scene = {"place": _pick(stream, _PLACES), "thing": _pick(stream, _THINGS)}
        clean = form.format(a=first, b=second, giver=giver, **scene)
        corrupt = form.format(a=others[0], b=others[1], giver=others[2], **scene)
        rows.append(Pair(clean, corrupt, receiver, giver))
        positions.append(words_in(clean, {"IO": receiver, "S1": giver, "S2": giver}, "ioi"))
    return replace(Pairs.of("ioi", rows), positions=tuple(positions))


def greater_than_pairs(count: int = 96, seed: int | str = 0) -> Pairs:
    """Something lasted from 17YY to a later year. The corrupt prompt has 1701.

    The answer is YY + 1, and the wrong one YY − 1. `YY` also names that token.
    """
    stream = random.Random(f"{seed}/greater-than")
    rows = []
    positions: list[Positions] = []
    for _ in range(count):
        year = _pick(stream, _YEARS)
        start = f"The {_pick(stream, _EVENTS)} lasted from the year 17"
        clean = f"{start}{year:02} to the year 17"
        corrupt = f"{start}01 to the year 17"
        rows.append(Pair(clean, corrupt, f"{year + 1:02}", f"{year - 1:02}"))
        positions.append({"YY": slice(len(start), len(start) + 2)})
    return replace(Pairs.of("greater-than", rows, space=False), positions=tuple(positions))


def words_in(prompt: str, words: Mapping[str, str], where: str) -> Positions:
    """Where each name's word stands. Names that have the same word take its mentions in turn."""
    found: dict[str, slice] = {}
    for word in dict.fromkeys(words.values()):
        names = [name for name in words if words[name] == word]
        mentions = list(re.finditer(rf"(?<!\w){re.escape(word)}(?!\w)", prompt))
        if not mentions:  # a year's last digits, say, or a word of a script without spaces
            mentions = list(re.finditer(f"(?<![A-Za-z]){re.escape(word)}(?![A-Za-z])", prompt))
        if len(mentions) != len(names):
            raise TaskError(
                f"{where}: the clean prompt has {word!r:.40} {len(mentions)} times, and "
                f"{len(names)} positions name it ({', '.join(names)}). Each mention needs one."
            )
        found |= {name: slice(*at.span()) for name, at in zip(names, mentions, strict=True)}
    return {name: found[name] for name in words}


@dataclass(frozen=True)
class KnownCircuit:
    """A behaviour of GPT-2 small, with the heads that were published for it."""

    pairs: Callable[..., Pairs]
    """Called as `pairs(count, seed)`."""
    metric: str
    roles: dict[str, str]
    """The published heads, as layer.head, by their role."""
    credit: str

    @property
    def heads(self) -> dict[tuple[int, int], str]:
        """Each published head's role."""
        found = {}
        for role, names in self.roles.items():
            for name in names.split():
                layer, head = name.split(".")
                found[int(layer), int(head)] = role
        return found


CIRCUITS = {
    "ioi": KnownCircuit(
        ioi_pairs,
        "logit_diff",
        {
            "name mover": "9.6 9.9 10.0",
            "backup name mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
            "negative name mover": "10.7 11.10",
            "S-inhibition": "7.3 7.9 8.6 8.10",
            "induction": "5.5 5.8 5.9 6.9",
            "duplicate token": "0.1 0.10 3.0",
            "previous token": "2.2 4.11",
        },
        "Wang et al. 2022",
    ),
    "greater-than": KnownCircuit(
        greater_than_pairs,
        "later_years",
        {"main": "5.1 5.5 6.9 7.10 8.8 8.11 9.1", "feeding": "0.1 0.3 0.5"},
        "Hanna et al. 2023",
    ),
}


def _pick(stream: random.Random, choices: list[T]) -> T:
    return choices[int(stream.random() * len(choices))]
