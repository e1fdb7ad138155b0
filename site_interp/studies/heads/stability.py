"""Would another seed choose the same heads, and would noise choose heads too?"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool

from site_interp.data.heads import head_name
from site_interp.data.task import Task
from site_interp.edits.injection import Injection
from site_interp.errors import require_count
from site_interp.methods.request import Fit
from site_interp.runs.run import Run
from site_interp.settings.head_search import HeadSearch
from site_interp.settings.recipe import SEEDS
from site_interp.studies.analysis import Analysis
from site_interp.studies.heads.contrasts import shuffled_labels
from site_interp.studies.heads.sparse import DEFAULT, listed

Sets = Bool[np.ndarray, "seed layer head"]


def stability(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, *, seeds: int = SEEDS
) -> pd.DataFrame:
    """A row for each task and head: how many of the `seeds` chose it (`times`), and their share.

    Each seed draws its own embedding and examples, and is fitted at the short list's λ. It chooses
    the heads with α > 0.5. The first seed is the run's.
    """
    rows = [
        (task, head_name(layer, head), layer, head, seeds, int(times), times / seeds)
        for task, sets in seed_sets(run, tasks, search, seeds).items()
        for (layer, head), times in np.ndenumerate(sets.sum(0))
    ]
    return pd.DataFrame(rows, columns=["task", "name", "layer", "head", "seeds", "times", "share"])


def seed_overlap(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, *, seeds: int = SEEDS
) -> pd.DataFrame:
    """By task and pair of seeds: their mean `heads`, those in `common`, by `chance`, and κ."""
    rows = [
        (
            task,
            run.seed + i,
            run.seed + j,
            (a.sum() + b.sum()) / 2,
            int((a & b).sum()),
            _chance(a, b),
            kappa(a, b),
        )
        for task, sets in seed_sets(run, tasks, search, seeds).items()
        for (i, a), (j, b) in itertools.combinations(enumerate(sets), 2)
    ]
    columns = ["task", "seed", "other_seed", "heads", "common", "chance", "kappa"]
    return pd.DataFrame(rows, columns=columns)


def null_alphas(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """Each head's dense `alpha`, and its `null`: the α of the same fit on shuffled labels."""
    real = {
        name: injection
        for name, injection in run.injections(tasks).items()
        if isinstance(injection, Injection)
    }
    nulls = run.fits([Fit(shuffled_labels(t, run.seed)) for t in tasks if t.name in real])
    rows = [
        (task, layer, head, float(alpha), float(grid[layer, head]))
        for (task, injection), null in zip(real.items(), nulls, strict=True)
        if isinstance(null, Injection)
        for grid in [null.alpha]
        for (layer, head), alpha in np.ndenumerate(injection.alpha.numpy())
    ]
    return pd.DataFrame(rows, columns=["task", "layer", "head", "alpha", "null"])


def seed_sets(run: Run, tasks: Sequence[Task], search: HeadSearch, seeds: int) -> dict[str, Sets]:
    """The heads that each seed chooses, by task. A task that failed under any seed is left out."""
    require_count("seeds", seeds, 2)
    lists = listed(run, tasks, search)
    recipe = search.recipe(run.recipe)
    further = dataclasses.replace(recipe, n_prompts=min(recipe.n_prompts, search.seed_prompts))
    asked = [
        Fit(task, recipe=further if i else recipe, sparsity=short_list.sparsity, seed=run.seed + i)
        for task, short_list in lists
        for i in range(seeds)
    ]
    results = iter(run.fits(asked))
    found = {}
    for task, _ in lists:
        fits = [fit for fit in itertools.islice(results, seeds) if isinstance(fit, Injection)]
        if len(fits) == seeds:
            found[task.name] = np.stack([fit.alpha > 0.5 for fit in fits])
    return found


def kappa(first: Bool[np.ndarray, "layer head"], second: Bool[np.ndarray, "layer head"]) -> float:
    """Cohen's κ of two sets of heads: 1 if they are the same, and 0 if they overlap by chance."""
    chance = _chance(first, second)
    room = (first.sum() + second.sum()) / 2 - chance
    return float(((first & second).sum() - chance) / room) if room else math.nan


def _chance(first: np.ndarray, second: np.ndarray) -> float:
    return float(first.sum() * second.sum() / first.size)


def _ask(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, seeds: int = SEEDS
) -> tuple[pd.DataFrame, ...]:
    times = stability(run, tasks, search, seeds=seeds)
    return times, seed_overlap(run, tasks, search, seeds=seeds), null_alphas(run, tasks)


STABILITY = Analysis("stability", _ask, draw="stability", group="head_roles", place=12)
