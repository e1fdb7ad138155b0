"""What is the smallest set of heads that does the task?

The dense fit is the run's ordinary SITE fit. A sparse fit adds the penalty λ·Σα to its loss, and
the path is the series of sparse fits at several values of λ. Each sparse fit gives a candidate set
of heads, and validation items choose one candidate as the short list. `short_lists` gives the rule.
"""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from site_interp import display
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.errors import OptionError, TaskWarning
from site_interp.methods.method import Failed, Fit
from site_interp.runs.run import Run
from site_interp.runs.store import Probe, Trial, derived
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import Analysis, labelled, prompted, successes
from site_interp.studies.statistics import compare, with_intervals
from site_interp.viz.analyses.short_lists import draw_sparse_heads

DEFAULT = HeadSearch()


@dataclass(frozen=True)
class ShortList:
    """A small set of heads for one task, with the validation scores by which it was chosen."""

    injection: Injection
    """The injection whose α is 1 for the heads of the list, and 0 for the others."""
    fit: Injection
    """The sparse fit that gave the list.

    For a `budgeted` list, this is the sparse fit with the fewest heads among those that had too
    many.
    """
    valid_accuracy: float
    """The validation accuracy of `injection`."""
    dense_valid_accuracy: float
    """The validation accuracy of the dense fit, which is the run's ordinary SITE fit."""
    keeps: bool
    """Whether the list keeps the share `HeadSearch.keep` of the dense fit's validation accuracy."""
    valid_loss: float
    """The mean loss of the answer's first token on the validation items, under `injection`."""
    budgeted: bool
    """Whether the list was fitted to a fixed number of heads, and not with a penalty λ."""
    valid_exact: float = math.nan
    """The validation accuracy of `injection`, by exact match."""
    dense_valid_exact: float = math.nan
    """The validation accuracy of the dense fit, by exact match."""

    @property
    def heads(self) -> list[str]:
        """The names of the list's heads, such as `L12H3`."""
        return self.injection.heads()

    @property
    def sparsity(self) -> float:
        """The strength λ of the penalty with which `fit` was fitted."""
        return self.fit.recipe["sparsity"]

    def _repr_html_(self) -> str:
        facts = {
            "λ": "none: a budget" if self.budgeted else self.sparsity,
            "validation accuracy": f"{self.valid_accuracy:.1%}",
            "dense": f"{self.dense_valid_accuracy:.1%}",
            "heads": " ".join(self.heads),
        }
        title = f"{self.fit.recipe['task']}: {len(self.heads)} heads"
        return display.card(title, facts, display.head_map(self.injection.alpha.tolist()))


def short_lists(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT
) -> dict[str, ShortList | Failed]:
    """Find a small set of heads that does each task, and return a `ShortList` by task name.

    1. SITE is fitted with λ·Σα added to its loss, once for each λ in `search.sparsities`. These are
       the sparse fits. The run's ordinary SITE fit is called the dense fit.
    2. Each sparse fit's heads with α > 0.5 are a candidate. A penalty cannot aim at a length, so if
       some candidates are longer than `search.max_heads` allows, one more candidate is fitted with
       a `head_budget` of that length.
    3. The short list is the smallest candidate that is short enough and that, injected fully, keeps
       the share `search.keep` of the dense fit's validation accuracy. If no candidate does, the
       short list is the one with the lowest validation loss among those that are short enough.

    Test items play no part in the choice. A task that failed gets a `Failed` in place of a list.
    """
    return {
        name: found if isinstance(found, Failed) else _choose(found, search)
        for name, found in _candidates(run, tasks, search).items()
    }


def listed(run: Run, tasks: Sequence[Task], search: HeadSearch) -> list[tuple[Task, ShortList]]:
    """Return each task that has a short list, together with that list."""
    found = successes(short_lists(run, tasks, search))
    return [(task, found[task.name]) for task in tasks if task.name in found]


def head_sets(
    run: Run, tasks: Sequence[Task], search: HeadSearch, given: Mapping[str, Injection] | None
) -> list[tuple[Task, Injection]]:
    """Return each task with a hard injection: its `given` one, or by default its short list."""
    if given is None:
        return [(task, short_list.injection) for task, short_list in listed(run, tasks, search)]
    if not isinstance(given, Mapping) or not all(isinstance(x, Injection) for x in given.values()):
        raise OptionError(
            "heads must be a dict of injections by task name, such as the result of needed_heads."
        )
    named = by_name(tasks)
    if unknown := [name for name in given if name not in named]:
        raise OptionError(
            f"heads has {unknown[0]!r}, which is none of the tasks. Remove that entry, or add the "
            "task."
        )
    return [(task, given[name].hard()) for name, task in named.items() if name in given]


def _choose(candidates: list[ShortList], search: HeadSearch) -> ShortList:
    longest = search.longest(candidates[0].fit.alpha.numel())
    short = [candidate for candidate in candidates if len(candidate.heads) <= longest]
    if keeping := [candidate for candidate in short if candidate.keeps]:
        return min(keeping, key=lambda candidate: (len(candidate.heads), -candidate.valid_accuracy))
    # The loss is steadier than accuracy on few items.
    return min(short, key=lambda candidate: candidate.valid_loss)


def _candidates(
    run: Run, tasks: Sequence[Task], search: HeadSearch
) -> dict[str, list[ShortList] | Failed]:
    """Return each task's candidates, scored on validation items, or else its first failure."""
    if run.recipe.tail or run.recipe.offset_lr:
        warnings.warn(
            "Short lists are fitted with gates alone, but this recipe's dense fits also have an "
            "offset or a tail, so the two cannot be compared. Use the paper's recipe for short "
            "lists.",
            stacklevel=3,
        )
    named = by_name(tasks)
    dense = run.injections(tasks)
    found = _sparse_fits(run, named, dense, search)
    paths = successes(found)
    trials = []
    probes = []
    for name, path in paths.items():
        sets = [fit.hard() for fit in path]
        for injection in (None, dense[name], *sets):
            trials.append(Trial(named[name], injection, split="valid", exact=None))
        probes.append(Probe(named[name], sets, split="valid", limit=run.recipe.n_valid))
    measured = run.measure(probes)
    scores = run.score(trials)
    for (name, path), losses in zip(paths.items(), measured, strict=True):
        rows = scores[scores["task"] == name]
        if isinstance(losses, Failed):
            found[name] = losses
        elif not rows["n"].all():
            found[name] = Failed(rows["error"].max())
        else:
            found[name] = _scored_path(name, path, rows, losses, search)
    return found


def _sparse_fits(
    run: Run, tasks: dict[str, Task], dense: dict[str, Injection | Failed], search: HeadSearch
) -> dict[str, Any]:
    """Return each task's fit at every λ, or else its failure.

    If any of a task's fits has too many heads, a fit to a budget of heads comes last.
    """
    paths: dict[str, Any] = {}
    for name, dense_fit in dense.items():
        paths[name] = dense_fit if isinstance(dense_fit, Failed) else []

    def extend_paths(fits: list[Fit]) -> None:
        for fit, result in zip(fits, run.fits(fits), strict=True):
            path = paths[fit.task.name]
            if isinstance(path, list):
                paths[fit.task.name] = result if isinstance(result, Failed) else [*path, result]

    recipe = search.recipe(run.recipe)
    grid = itertools.product(successes(paths), search.sparsities)
    extend_paths([Fit(tasks[name], recipe=recipe, sparsity=sparsity) for name, sparsity in grid])
    budgeted = []
    for name, path in successes(paths).items():
        if _too_long(path, search):
            budget = search.longest(path[0].alpha.numel())
            budgeted.append(Fit(tasks[name], recipe=search.recipe(run.recipe, budget)))
    extend_paths(budgeted)
    return paths


def _too_long(fits: list[Injection], search: HeadSearch) -> list[Injection]:
    return [fit for fit in fits if len(fit.heads()) > search.longest(fit.alpha.numel())]


def _scored_path(
    name: str,
    path: list[Injection],
    scores: pd.DataFrame,
    losses: Float[Tensor, "fit item"],
    search: HeadSearch,
) -> list[ShortList]:
    """Return a scored candidate for each fit of `path`.

    `scores` has a row for no injection, a row for the dense fit, and then a row for each fit of
    `path`.
    """
    unaided, dense, *sparse = scores.itertuples()
    least = search.keep * dense.accuracy - 1e-9
    if unaided.accuracy and unaided.accuracy >= least:
        warnings.warn(
            f"{name}: the model keeps {search.keep:.0%} of the dense fit's validation accuracy "
            f"with no injection at all ({unaided.accuracy:.1%}), so the list says little. To find "
            "the heads behind what a model does already, use si.attribute.",
            TaskWarning,
            stacklevel=4,
        )
    longer = sorted(_too_long(path, search), key=lambda fit: len(fit.heads()))
    candidates = []
    for i, (fit, score) in enumerate(zip(path, sparse, strict=True)):
        budgeted = i == len(search.sparsities)
        candidate = ShortList(
            injection=fit.hard(),
            fit=longer[0] if budgeted else fit,
            valid_accuracy=score.accuracy,
            dense_valid_accuracy=dense.accuracy,
            keeps=score.accuracy >= least,
            valid_loss=losses[i].mean().item(),
            budgeted=budgeted,
            valid_exact=score.exact_accuracy,
            dense_valid_exact=dense.exact_accuracy,
        )
        candidates.append(candidate)
    return candidates


@dataclass
class _PathLabels:
    """The columns that `sparse_path` adds to a trial. A task that failed gets the defaults."""

    sparsity: float = 0.0
    heads: int = 0
    names: str = ""
    chosen: bool = False
    keeps: bool = False
    budgeted: bool = False
    valid_accuracy: float = math.nan
    valid_exact: float = math.nan


def sparse_path(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """Return the scores of every candidate for each task's short list, and of its dense fit.

    `short_lists` says how the candidates are found, and how one is chosen. The result has a row for
    each task's dense fit, and a row for each candidate, injected fully. The columns are:

    - `task`, `kind`: the task's name and kind.
    - `sparsity`: the candidate's λ, or 0 for the dense fit. A `budgeted` candidate is given the λ
      of the shortest candidate that was too long.
    - `heads`, `names`: the number of the candidate's heads, and their names. For the dense fit,
      `heads` counts all the model's heads, and `names` is empty.
    - `chosen`: whether the candidate is the short list.
    - `keeps`: whether it keeps the share `search.keep` of the dense fit's validation accuracy.
    - `budgeted`: whether it was fitted to a fixed number of heads, and not with a λ.
    - `valid_accuracy`, `valid_exact`, `valid_n`: its accuracy and exact accuracy on the validation
      items, and the number of those items.
    - `model`, `n`, `accuracy`, `low`, `high`, `exact_accuracy`, `exact_low`, `exact_high`, `error`,
      `demonstrations`: as in `main_results`. These scores are on test items.
    """
    dense = run.injections(tasks)
    trials = []
    for task, found in zip(tasks, _candidates(run, tasks, search).values(), strict=True):
        if isinstance(found, Failed):
            trials.append(Trial(task, found, labels=vars(_PathLabels())))
            continue
        chosen = _choose(found, search)
        labels = _PathLabels(
            heads=chosen.fit.alpha.numel(),
            keeps=True,
            valid_accuracy=chosen.dense_valid_accuracy,
            valid_exact=chosen.dense_valid_exact,
        )
        trials.append(Trial(task, dense[task.name], labels=vars(labels)))
        for candidate in found:
            labels = _PathLabels(
                sparsity=candidate.sparsity,
                heads=len(candidate.heads),
                names=" ".join(candidate.heads),
                chosen=candidate is chosen,
                keeps=candidate.keeps,
                budgeted=candidate.budgeted,
                valid_accuracy=candidate.valid_accuracy,
                valid_exact=candidate.valid_exact,
            )
            trials.append(Trial(task, candidate.injection, exact=None, labels=vars(labels)))
    scores = with_intervals(run.score(trials))
    valid_n = {task.name: len(task.valid[: run.recipe.n_valid]) for task in tasks}
    return labelled(run, scores.assign(valid_n=scores["task"].map(valid_n)))


def sparse_heads(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """Compare the test accuracy of each task's short list of heads with that of ordinary SITE.

    The result has the form of `main_results`. Besides `0-shot`, its methods are:

    - `dense`: the run's ordinary SITE fit. `gain` is the difference from this method.
    - `top dense α`: the heads with the highest α in that fit, as many as the short list has.
    - `short list`: the heads that `short_lists` finds.

    The last two are injected fully. The added column `heads` holds the short list's length, or the
    mean length in a row of several tasks.
    """
    dense = run.injections(tasks)
    lists = short_lists(run, tasks, search)
    sizes = {name: len(short_list.heads) for name, short_list in successes(lists).items()}
    trials = []
    for task in tasks:
        short_list = lists[task.name]
        as_many = partial(Injection.top, k=sizes.get(task.name, 0))
        methods = {
            "dense": dense[task.name],
            "top dense α": derived(dense[task.name], as_many),
            "short list": short_list if isinstance(short_list, Failed) else short_list.injection,
        }
        trials.append(prompted(task, 0))
        trials += [Trial(task, edit, labels={"method": name}) for name, edit in methods.items()]
    frame = compare(run.score(trials), "dense")
    counts = pd.Series(sizes, dtype=float)
    means = counts.groupby({task.name: task.kind for task in tasks}).mean().to_dict()
    pooled = frame["kind"].map(means | {"all": counts.mean()})
    heads = frame["task"].map(counts).where(frame["level"] == "task", pooled)
    return labelled(run, frame.assign(heads=heads))


def _ask(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> tuple[pd.DataFrame, ...]:
    return sparse_heads(run, tasks, search), sparse_path(run, tasks, search)


SPARSE = Analysis("sparse_heads", _ask, draw=draw_sparse_heads, group="short_lists", place=9)
