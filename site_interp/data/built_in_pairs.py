"""The built-in pairs: IOI, greater-than and induction.

The first two are behaviours whose circuits in GPT-2 small are published. Their sentences are
model-written. The published heads serve to score a method, and never to choose anything.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from site_interp.data.pairs import Pair, Pairs, Positions, RandomTokens, TokenId, words_in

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
_YEARS = range(3, 99)  # GPT-2 reads each " 17YY" as the two tokens " 17" and "YY"
_SAID = 12  # random tokens, before some of them are said again
_SAID_AGAIN = range(5, 11)  # how many of them may be said again


def ioi_pairs(count: int = 96, seed: int | str = 0) -> Pairs:
    """Draw sentences in which one of two people gives something to the other.

    The corrupt prompt has three other names.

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
    """Draw sentences in which something lasted from 17YY to a later year.

    The corrupt prompt has the year 1701.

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


def induction_pairs(count: int = 96, seed: int | str = 0) -> Pairs:
    """Draw random tokens that are said, and then said again in part. The next token is the answer.

    The corrupt prompt replaces the token before the answer's first mention, so that no earlier
    token matches the last one. The numbers stand for tokens that are drawn for the model in use.
    """
    stream = random.Random(f"{seed}/induction")
    rows = []
    for _ in range(count):
        start = int(stream.random() * 10**9)
        opening, *said, spare = range(start, start + _SAID + 2)
        again = _pick(stream, _SAID_AGAIN)
        clean = [opening, *said, *said[:again]]
        corrupt = clean.copy()
        corrupt[again] = spare
        rows.append(Pair(RandomTokens(clean), RandomTokens(corrupt), TokenId(said[again])))
    return Pairs.of("induction", rows)


@dataclass(frozen=True)
class KnownCircuit:
    """A behaviour of GPT-2 small, with the heads that were published for it."""

    pairs: Callable[..., Pairs]
    """The function that draws its pairs, which is called as `pairs(count, seed)`."""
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

BUILT_IN_PAIRS = {name: known.pairs for name, known in CIRCUITS.items()}
BUILT_IN_PAIRS["induction"] = induction_pairs


def _pick(stream: random.Random, choices: Sequence[T]) -> T:
    return choices[int(stream.random() * len(choices))]
