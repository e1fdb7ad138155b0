"""Two behaviours whose circuits in GPT-2 small are published, and generators of pairs for them.

The sentences are model-written. The published heads serve to score a method, and never to choose.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from site_interp.data.pairs import Pair, Pairs

MODEL = "openai-community/gpt2"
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
_IOI = (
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


def ioi_pairs(count: int = 96, seed: int | str = 0) -> Pairs:
    """One of two people gives something: to the other. The corrupt prompt has three others."""
    stream = random.Random(f"{seed}/ioi")
    rows = []
    for number in range(count):
        receiver, giver, *others = sorted(_NAMES, key=lambda _: stream.random())[:5]
        first, second = (receiver, giver) if number % 2 else (giver, receiver)
        form = _IOI[number % len(_IOI)]
        scene = {"place": _one(stream, _PLACES), "thing": _one(stream, _THINGS)}
        clean = form.format(a=first, b=second, giver=giver, **scene)
        corrupt = form.format(a=others[0], b=others[1], giver=others[2], **scene)
        rows.append(Pair(clean, corrupt, receiver, giver))
    return Pairs.of("ioi", rows)


def greater_than_pairs(count: int = 96, seed: int | str = 0) -> Pairs:
    """Something lasted from 17YY to a later year. The corrupt prompt has 1701.

    The answer is YY + 1, and the wrong one YY − 1.
    """
    stream = random.Random(f"{seed}/greater-than")
    rows = []
    for _ in range(count):
        year = _one(stream, _YEARS)
        form = f"The {_one(stream, _EVENTS)} lasted from the year 17{{:02}} to the year 17"
        rows.append(Pair(form.format(year), form.format(1), f"{year + 1:02}", f"{year - 1:02}"))
    return Pairs.of("greater-than", rows, space=False)


@dataclass(frozen=True)
class Circuit:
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
        cells = ((n.split("."), role) for role, names in self.roles.items() for n in names.split())
        return {(int(layer), int(head)): role for (layer, head), role in cells}


CIRCUITS = {
    "ioi": Circuit(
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
    "greater-than": Circuit(
        greater_than_pairs,
        "later_years",
        {"main": "5.1 5.5 6.9 7.10 8.8 8.11 9.1", "feeding": "0.1 0.3 0.5"},
        "Hanna et al. 2023",
    ),
}


def _one(stream: random.Random, choices: list[T]) -> T:
    return choices[int(stream.random() * len(choices))]
