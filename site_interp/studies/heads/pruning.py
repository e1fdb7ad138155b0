"""Cutting a set of heads to a length, by what each is worth beside the others.

α is no guide to that: the gates of the heads that a fit chose are all near 1.
"""

from collections.abc import Sequence

from site_interp.data.task import Task
from site_interp.interventions.injection import Injection
from site_interp.studies.requests import Failed, Probe
from site_interp.studies.run import Run

_ITEMS = 40


def pruned(
    run: Run, sets: Sequence[tuple[Task, Injection]], length: int
) -> list[Injection | Failed]:
    """Each hard injection with at most `length` heads.

    A round leaves out one head at a time, on the first training examples, and drops those whose
    absence raises the loss least: a tenth of the set at most.
    """
    found: list[Injection | Failed] = [own for _, own in sets]
    while long := {
        i: own
        for i, own in enumerate(found)
        if isinstance(own, Injection) and len(own.heads()) > length
    }:
        places = {i: own.alpha.nonzero().tolist() for i, own in long.items()}
        probes = [
            Probe(sets[i][0], [_without(own, [p]) for p in places[i]], split="train", limit=_ITEMS)
            for i, own in long.items()
        ]
        for (i, own), losses in zip(long.items(), run.measure(probes), strict=True):
            if isinstance(losses, Failed):
                found[i] = losses
                continue
            count = min(len(places[i]) - length, max(1, len(places[i]) // 10))
            least = losses.mean(1).argsort(stable=True)[:count]
            found[i] = _without(own, [places[i][n] for n in least])
    return found


def _without(injection: Injection, heads: list[list[int]]) -> Injection:
    alpha = injection.alpha
    for layer, head in heads:
        alpha[layer, head] = 0
    return injection.replace(alpha=alpha)
