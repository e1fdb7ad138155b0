"""Keep test data apart, so that nothing is tested on an input that helped to fit or choose it.

A pair counts as seen if another pair has the same clean prompt, or the same two prompts with their
sides exchanged. A task's item counts as seen if its input is in a train or valid split.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from site_interp.data.pairs import Pair, Pairs, Prompt
from site_interp.data.prompts import without_replacement
from site_interp.data.task import Task, trained_items
from site_interp.errors import TaskError, TaskWarning

Sides = tuple[Prompt, Prompt | None]


def _sides(pair: Pair) -> Sides:
    def bare(prompt: Prompt) -> Prompt:
        return prompt.strip() if isinstance(prompt, str) else prompt

    return bare(pair.clean), pair.corrupt and bare(pair.corrupt)


class Seen:
    """A set of pairs that also contains their repeats and their mirror images."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self._sides = set(map(_sides, pairs))
        self._cleans = {clean for clean, _ in self._sides}

    def __contains__(self, pair: Pair) -> bool:
        clean, corrupt = _sides(pair)
        return clean in self._cleans or (corrupt, clean) in self._sides


def split_pairs(pairs: Pairs, count: int, seed: int) -> tuple[Pairs, Pairs]:
    """Hold out about `count` random pairs. Return the pairs to fit on, and the pairs to test on."""
    fitted, tested = split_numbers(pairs, count, seed)
    return pairs.at(fitted), pairs.at(tested)


def split_numbers(pairs: Pairs, count: int, seed: int) -> tuple[list[int], list[int]]:
    """Do what `split_pairs` does, and return the pairs' numbers.

    Pairs with one clean prompt stay together. A held-out pair's mirror image joins it, unless its
    clean prompt has further pairs, which might bring the whole file along. Such a mirror image is
    left out of both sets, with a warning.
    """
    sides = list(map(_sides, pairs))
    by_clean = defaultdict(list)
    for number, (clean, _) in enumerate(sides):
        by_clean[clean].append(number)
    cleans = list(by_clean)
    tested: set[int] = set()
    for drawn in without_replacement(len(cleans), len(cleans), seed, "held out"):
        group = set(by_clean[cleans[drawn]])
        for corrupt in {sides[number][1] for number in group}:
            mirrors = by_clean.get(corrupt or "", [])
            if all(sides[number][1] == cleans[drawn] for number in mirrors):
                group.update(mirrors)
        if len(tested | group) <= max(count, len(pairs) // 2) or not tested:
            tested |= group
        if len(tested) >= count:
            break
    seen = Seen(pairs[number] for number in tested)
    fitted = [number for number, pair in enumerate(pairs) if pair not in seen]
    if not fitted:
        raise TaskError(
            f"{pairs.name} has too few different pairs to hold some out for a test. Add pairs "
            "with other clean prompts."
        )
    if dropped := sorted(set(range(len(pairs))) - tested - set(fitted)):
        warnings.warn(
            f"{pairs.name}: {len(dropped):,} pairs were left out of the fit, because each is a "
            f"test pair with its two sides exchanged. They are {pairs.named(dropped)}.",
            TaskWarning,
            stacklevel=2,
        )
    return fitted, sorted(tested)


def new_pairs(draw: Callable[..., Pairs], seen: Pairs, count: int, seed: int) -> Pairs:
    """Draw `count` built-in pairs that differ from each other and from the pairs already seen."""
    drawn = draw(4 * count, f"{seed}/held out")
    known = Seen(seen)
    by_clean: dict[Prompt, int] = {}
    for number, pair in enumerate(drawn):
        if pair not in known:
            by_clean.setdefault(pair.clean, number)
    return drawn.at(list(by_clean.values())[:count])


class Donors(NamedTuple):
    """How a row of a transfer matrix deals with the test inputs that its donors were fitted on."""

    shared: dict[str, int]
    """The number of the row's test inputs that each donor's fit saw."""
    refused: dict[str, str]
    """The donors whose cells stay empty, each with the reason."""
    left_out: int
    """How many test items the row leaves out."""


def fair_donors(task: Task, records: Mapping[str, bytes]) -> Donors:
    """Decide which donors' inputs can be left out of a task's row.

    `records` holds, by each task's name, the digests of the inputs that its fit saw. The inputs
    that the task's own fit saw are always left out. The donors that saw the fewest test inputs come
    next, and a donor is refused if the row would lose over half of its remaining items. The paper's
    tasks refuse no donor, since they leave out nothing.
    """
    seen = {name: trained_items(task, [record]) for name, record in records.items()}
    left_out = set(seen.get(task.name, ()))
    most = (len(task.test) + len(left_out)) / 2
    refused = {}
    for name in sorted(seen, key=lambda name: len(seen[name])):
        if task.paper_scoring or len(left_out | seen[name]) <= most:
            left_out |= seen[name]
        else:
            refused[name] = (
                f"The α of {name} was fitted on {len(seen[name]):,} of the {len(task.test):,} "
                f"test inputs of {task.name}, so too few items are left for a fair test."
            )
    shared = {name: len(items) for name, items in seen.items()}
    return Donors(shared, refused, 0 if task.paper_scoring else len(left_out))
