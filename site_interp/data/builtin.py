"""Six small tasks that need no download, made by rule from model-written word lists."""

from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

from site_interp.data.sampling import without_replacement
from site_interp.data.task import Task

Pairs = list[tuple[str, str]]
_LISTS = 200  # examples in each task that picks a word from a list


class Entry(NamedTuple):
    kind: str
    description: str
    pairs: Callable[[], Pairs]
    case_sensitive: bool = False


def _forms(file: str, column: int) -> Pairs:
    """Each word of a list with one of its inflections."""
    text = (resources.files(__package__) / "resources" / file).read_text(encoding="utf-8")
    return [(row[0], row[column]) for row in map(str.split, text.splitlines())]


def _initials() -> Pairs:
    return [(noun, noun[0].upper()) for noun, _ in _forms("nouns.txt", 1)]


def _picks(place: int) -> Pairs:
    nouns = [noun for noun, _ in _forms("nouns.txt", 1)]
    lists = (without_replacement(len(nouns), 3, place, f"list/{i}") for i in range(_LISTS))
    return [(", ".join(nouns[i] for i in three), nouns[three[place]]) for three in lists]


ENTRIES = {
    "demo-past": Entry("abstractive", "Put a verb in the past.", lambda: _forms("verbs.txt", 1)),
    "demo-ing": Entry("abstractive", "Give a verb's -ing form.", lambda: _forms("verbs.txt", 2)),
    "demo-plural": Entry("abstractive", "Give a noun's plural.", lambda: _forms("nouns.txt", 1)),
    "demo-initial": Entry("abstractive", "Give a noun's initial as a capital.", _initials, True),
    "demo-second": Entry("extractive", "Pick the second of three nouns.", lambda: _picks(1)),
    "demo-third": Entry("extractive", "Pick the third of three nouns.", lambda: _picks(2)),
}


def load(name: str) -> Task:
    entry = ENTRIES[name]
    return Task.from_pairs(
        entry.pairs(),
        name=name,
        kind=entry.kind,
        description=entry.description,
        case_sensitive=entry.case_sensitive,
    )
