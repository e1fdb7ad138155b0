"""Pairs, or a task in their place, as tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from site_interp.data.pairs import Pair, Pairs
from site_interp.data.reading.pair_files import load_pairs
from site_interp.data.sampling import demonstrations, without_replacement
from site_interp.data.task import Example, Task
from site_interp.models.tokens import Prompter, Tokens

TASK_ITEMS = 50


class Case(NamedTuple):
    pair: Pair
    clean: Tokens
    corrupt: Tokens
    """The clean prompt again, where the pair has no corrupt one."""
    answer: int
    wrong: int | None


def as_pairs(source: Any, prompter: Prompter, limit: int | None, n_shots: int, seed: int) -> Pairs:
    """A task gives its validation items. With shots, the corrupt prompt has their answers moved."""
    if not isinstance(source, Task):
        return load_pairs(source)[:limit]
    rows = []
    for number, (x, y) in enumerate(source.items("valid", limit or TASK_ITEMS)):
        shots = demonstrations(source, n_shots, seed, number)
        order = without_replacement(len(shots), len(shots), seed, f"pairs/{number}")
        donors = dict(zip(order, order[1:] + order[:1], strict=True))  # no shot keeps its own
        moved = [Example(shot.input, shots[donors[i]].output) for i, shot in enumerate(shots)]
        corrupt = prompter.text(x, moved) if shots else None
        rows.append(Pair(prompter.text(x, shots), corrupt, prompter.written(y)))
    places = tuple(f"valid example {i + 1}" for i in range(len(rows)))
    return Pairs(source.name, tuple(rows), places, space=False)


def encoded(pairs: Pairs, prompter: Prompter) -> list[Case]:
    cases = []
    for pair, place in zip(pairs, pairs.places, strict=True):

        def first_token(answer: str, prompt: str = pair.clean) -> int:
            return prompter.continuation(prompt, pairs.joined(prompt, answer))[0]

        clean = prompter.encode(pair.clean, f"{pairs.name}, {place}: the clean prompt")
        corrupt = clean
        if pair.corrupt is not None:
            corrupt = prompter.encode(pair.corrupt, f"{pairs.name}, {place}: the corrupt prompt")
        wrong = None if pair.wrong is None else first_token(pair.wrong)
        cases.append(Case(pair, clean, corrupt, first_token(pair.answer), wrong))
    return cases


def chunks(cases: Sequence[Case], tokens: int, most: int = 128) -> list[list[Case]]:
    """Runs of cases, in order, with about so many tokens each. One that is larger goes alone."""
    found: list[list[Case]] = []
    size = tokens
    for case in cases:
        length = max(len(case.clean), len(case.corrupt))
        if size + length > tokens or len(found[-1]) == most:
            found.append([])
            size = 0
        found[-1].append(case)
        size += length
    return found
