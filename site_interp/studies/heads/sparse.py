"""What is the smallest set of heads that does the task?

Each λ of a path gives a fit, and its heads with α > 0.5 are a candidate. If some are longer than a
list may be, a fit to a budget of that length is one more candidate. The short list is the smallest
candidate that, injected hard, keeps the asked share of the dense fit's validation accuracy, or else
the one with the lowest validation loss. Test items play no part in the choice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from site_interp import display
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.methods.request import Failed, Fit
from site_interp.runs.requests import Probe, Trial, derived
from site_interp.runs.run import Run
from site_interp.settings.head_search import HeadSearch
from site_interp.studies.comparisons import labelled, prompted
from site_interp.studies.summaries import compare, with_intervals

DEFAULT = HeadSearch()


@dataclass(frozen=True)
class ShortList:
    """A set of heads for one task."""

    injection: Injection
    """α is 1 for the heads of the list, and 0 for the others."""
    fit: Injection
    """The sparse fit that it came from, or for a `budgeted` list the nearest longer one."""
    valid_accuracy: float
    dense_valid_accuracy: float
    keeps: bool
    """Whether it keeps the asked share of the dense fit's validation accuracy."""
    valid_loss: float
    budgeted: bool
    """Whether it was fitted to a budget of heads, and not with a λ."""

    @property
    def heads(self) -> list[str]:
        return self.injection.heads()

    @property
    def sparsity(self) -> float:
        return self.fit.recipe["sparsity"]

    def _repr_html_(self) -> str:
        facts = {"λ": "none: a budget" if self.budgeted else self.sparsity}
        facts |= {"validation accuracy": f"{self.valid_accuracy:.1%}"}
        facts |= {"dense": f"{self.dense_valid_accuracy:.1%}", "heads": " ".join(self.heads)}
        title = f"{self.fit.recipe['task']}: {len(self.heads)} heads"
        return display.card(title, facts, display.head_map(self.injection.alpha.tolist()))


def short_lists(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT
) -> dict[str, ShortList | Failed]:
    """Each task's short list. Where no short candidate keeps the share, the best by loss."""
    return {
        name: found if isinstance(found, Failed) else _choose(found, search)
        for name, found in _candidates(run, tasks, search).items()
    }


def listed(run: Run, tasks: Sequence[Task], search: HeadSearch) -> list[tuple[Task, ShortList]]:
    """The tasks that have a short list, each with it."""
    found = short_lists(run, tasks, search)
    return [(task, own) for task in tasks if isinstance(own := found[task.name], ShortList)]


def sparse_path(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """A row for each task's dense fit (`sparsity` 0) and each candidate, with its test accuracy.

    `heads` counts a candidate's heads, `names` lists them, and `chosen` marks the short list. A
    candidate that is `budgeted` stands at the λ of the nearest longer one.
    """
    dense, trials = run.injections(tasks), []
    for task, found in zip(tasks, _candidates(run, tasks, search).values(), strict=True):
        labels = {"sparsity": 0.0, "heads": 0, "names": "", "chosen": False, "keeps": False}
        labels["budgeted"] = False
        if isinstance(found, Failed):
            trials.append(Trial(task, found, labels=labels | {"valid_accuracy": math.nan}))
            continue
        labels |= {"heads": found[0].fit.alpha.numel(), "keeps": True}
        labels |= {"valid_accuracy": found[0].dense_valid_accuracy}
        trials.append(Trial(task, dense[task.name], labels=labels))
        chosen = _choose(found, search)
        for own in found:
            labels = {"sparsity": own.sparsity, "heads": len(own.heads)}
            labels |= {"names": " ".join(own.heads), "chosen": own is chosen, "keeps": own.keeps}
            labels |= {"budgeted": own.budgeted, "valid_accuracy": own.valid_accuracy}
            trials.append(Trial(task, own.injection, exact=False, labels=labels))
    return labelled(run, with_intervals(run.score(trials)))


def sparse_heads(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """The short list beside the dense fit, and beside as many of the dense fit's top heads.

    In the form of `main_results`. `gain` is over the dense fit, and `heads` is the list's length.
    """
    dense, lists = run.injections(tasks), short_lists(run, tasks, search)
    sizes = {name: len(own.heads) for name, own in lists.items() if isinstance(own, ShortList)}
    trials = []
    for task in tasks:
        own, count = lists[task.name], sizes.get(task.name, 0)
        methods = {
            "dense": dense[task.name],
            "top dense α": derived(dense[task.name], lambda fit, k=count: fit.top(k)),  # type: ignore[misc]
            "short list": own if isinstance(own, Failed) else own.injection,
        }
        trials.append(prompted(task, 0))
        trials += [Trial(task, i, labels={"method": method}) for method, i in methods.items()]
    frame = compare(run.score(trials), "dense")
    counts = pd.Series(sizes, dtype=float)
    means = counts.groupby({task.name: task.kind for task in tasks}).mean().to_dict()
    pooled = frame["kind"].map(means | {"all": counts.mean()})
    heads = frame["task"].map(counts).where(frame["level"] == "task", pooled)
    return labelled(run, frame.assign(heads=heads))


def _candidates(
    run: Run, tasks: Sequence[Task], search: HeadSearch
) -> dict[str, list[ShortList] | Failed]:
    dense = run.injections(tasks)
    paths = _paths(run, tasks, dense, search)
    sets = {
        name: [(fit, fit.hard()) for fit in path]
        for name, path in paths.items()
        if isinstance(path, list)
    }
    named, nearest = by_name(tasks), {}
    length = search.longest(next((own[0][0].alpha.numel() for own in sets.values()), 0))
    for name, own in sets.items():
        if long := [fit for fit, _ in own if len(fit.heads()) > length]:
            nearest[name] = min(long, key=lambda fit: len(fit.heads()))
    cut = run.fits([Fit(named[name], recipe=search.recipe(run.recipe, length)) for name in nearest])
    failed = {name: path for name, path in paths.items() if isinstance(path, Failed)}
    for (name, fit), short in zip(nearest.items(), cut, strict=True):
        if isinstance(short, Failed):
            failed[name] = short
        else:
            sets[name].append((fit, short.hard()))

    trials = [
        Trial(named[name], injection, split="valid", exact=False)
        for name, own in sets.items()
        for injection in (dense[name], *(hard for _, hard in own))
    ]
    probes = [
        Probe(named[name], [hard for _, hard in own], split="valid", limit=run.recipe.n_valid)
        for name, own in sets.items()
    ]
    losses = dict(zip(sets, run.measure(probes), strict=True))
    found: dict[str, list[ShortList] | Failed] = {}
    for name, rows in run.score(trials).groupby("task") if trials else ():
        whole, *accuracies = rows["accuracy"]
        if isinstance(table := losses[name], Failed) or not rows["n"].all():
            failed[name] = table if isinstance(table, Failed) else Failed(rows["error"].max())
            continue
        least, path = search.keep * whole - 1e-9, len(search.sparsities)
        found[name] = [
            ShortList(hard, fit, score, whole, score >= least, table[i].mean().item(), i == path)
            for i, ((fit, hard), score) in enumerate(zip(sets[name], accuracies, strict=True))
        ]
    return {name: failed.get(name) or found[name] for name in named}


def _paths(
    run: Run, tasks: Sequence[Task], dense: dict[str, Injection | Failed], search: HeadSearch
) -> dict[str, list[Injection] | Failed]:
    """Each task's fit at every λ, or the first failure among those and its dense fit."""
    recipe = search.recipe(run.recipe)
    paths: dict[str, list[Injection] | Failed] = {
        name: own if isinstance(own, Failed) else [] for name, own in dense.items()
    }
    asked = [
        Fit(task, recipe=recipe, sparsity=sparsity)
        for task in tasks
        if isinstance(dense[task.name], Injection)
        for sparsity in search.sparsities
    ]
    for fit, result in zip(asked, run.fits(asked), strict=True):
        if isinstance(path := paths[fit.task.name], list):
            paths[fit.task.name] = result if isinstance(result, Failed) else [*path, result]
    return paths


def _choose(candidates: list[ShortList], search: HeadSearch) -> ShortList:
    short = [own for own in candidates if len(own.heads) <= search.longest(own.fit.alpha.numel())]
    if keeping := [own for own in short if own.keeps]:
        return min(keeping, key=lambda own: (len(own.heads), -own.valid_accuracy))
    return min(short, key=lambda own: own.valid_loss)  # steadier than accuracy on few items
