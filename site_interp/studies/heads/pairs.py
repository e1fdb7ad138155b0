"""Do two tasks use the same heads, and do tasks with like α's serve each other?"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from site_interp.data.heads import head_name
from site_interp.data.task import Task
from site_interp.edits.injection import Injection
from site_interp.runs.run import Run
from site_interp.settings.head_search import HeadSearch
from site_interp.settings.recipe import SEEDS
from site_interp.studies.analysis import Analysis
from site_interp.studies.heads.sparse import DEFAULT
from site_interp.studies.heads.stability import Sets, kappa, seed_sets
from site_interp.studies.transfer import cross_task

_PERMUTATIONS = 2000


def compare_tasks(
    run: Run, first: Task, second: Task, search: HeadSearch = DEFAULT, *, seeds: int = SEEDS
) -> pd.DataFrame:
    """A row for each head that any seed chose for either task, with how often, and a `verdict`.

    A head is `first only` or `second only` where Fisher's two-sided test of the two counts gives
    `p` ≤ 0.05, which takes four seeds or more. Otherwise it is `shared` if most seeds chose it for
    both tasks, and else `unsettled`. Each task is fitted at its own list's λ.
    """
    sets = seed_sets(run, [first, second], search, seeds)
    rows = []
    counts = [chosen.sum(0) for chosen in sets.values()]
    for layer, head in np.argwhere(sum(counts)) if len(counts) == 2 else ():
        a, b = (int(count[layer, head]) for count in counts)
        p = stats.fisher_exact([[a, seeds - a], [b, seeds - b]]).pvalue
        verdict = "shared" if 2 * min(a, b) > seeds else "unsettled"
        if p <= 0.05:
            verdict = "first only" if a > b else "second only"
        where = (first.name, second.name, head_name(layer, head), layer, head)
        rows.append((*where, seeds, a, b, p, verdict))
    columns = ["first", "second", "name", "layer", "head", "seeds", "in_first", "in_second"]
    return pd.DataFrame(rows, columns=[*columns, "p", "verdict"])


def task_overlap(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, *, seeds: int = SEEDS
) -> pd.DataFrame:
    """For each `task` and `other`, the mean κ between their seeds' sets of heads.

    Where the two are one task, it is the κ between its seeds: the most that seed noise allows.
    """
    sets = seed_sets(run, tasks, search, seeds)

    def mean(first: Sets, second: Sets) -> float:
        pairs = itertools.permutations(range(seeds), 2)
        return float(np.mean([kappa(first[i], second[j]) for i, j in pairs]))

    rows = [(a, b, seeds, mean(sets[a], sets[b])) for a in sets for b in sets]
    return pd.DataFrame(rows, columns=["task", "other", "seeds", "kappa"])


def task_similarity(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """`cross_task`, with the `similarity` of the two tasks' dense α's: their correlation."""
    fitted = run.injections(tasks)
    alphas = {n: i.alpha.flatten().numpy() for n, i in fitted.items() if isinstance(i, Injection)}
    matrix = pd.DataFrame(alphas).corr().reindex(index=list(fitted), columns=list(fitted))
    scores = cross_task(run, tasks)
    pairs = zip(scores["task"], scores["alpha_from"], strict=True)
    return scores.assign(similarity=[matrix.at[a, b] for a, b in pairs])


def predicts_transfer(similarity: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """From `task_similarity`, one row: Spearman's `rho` of similarity and relative transfer.

    Pairs that share a task are not independent, so `p` is from Mantel's test, which relabels the
    tasks at random. Tasks that failed or score zero with their own α are left out.
    """
    diagonal = similarity[similarity["task"] == similarity["alpha_from"]]
    names = diagonal.dropna(subset=["relative", "similarity"])["task"]
    alike, transfer = (
        similarity.pivot(index="task", columns="alpha_from", values=column).loc[names, names]
        for column in ("similarity", "relative")
    )
    apart = ~np.eye(len(names), dtype=bool)
    rho = math.nan
    p = math.nan
    x, y = (matrix.to_numpy(dtype=float) for matrix in (alike, transfer))
    if len(names) > 2 and np.ptp(x[apart]) > 0 and np.ptp(y[apart]) > 0:
        ranks = np.zeros_like(x)
        wanted = stats.rankdata(y[apart])
        ranks[apart] = stats.rankdata(x[apart])
        rng = np.random.default_rng(seed)
        orders = [np.arange(len(x)), *(rng.permutation(len(x)) for _ in range(_PERMUTATIONS - 1))]
        found = np.array([np.corrcoef(ranks[np.ix_(o, o)][apart], wanted)[0, 1] for o in orders])
        rho = found[0]
        p = (found >= found[0] - 1e-12).mean()
    return pd.DataFrame([{"tasks": len(names), "pairs": apart.sum(), "rho": rho, "p": p}])


def _ask_similarity(run: Run, tasks: Sequence[Task]) -> tuple[pd.DataFrame, ...]:
    similarity = task_similarity(run, tasks)
    return similarity, predicts_transfer(similarity)


def _ask_shared(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, seeds: int = SEEDS
) -> tuple[pd.DataFrame, ...]:
    if len(tasks) < 2:
        return ()
    pair = compare_tasks(run, tasks[0], tasks[1], search, seeds=seeds)
    return pair, task_overlap(run, tasks, search, seeds=seeds)


SIMILARITY = Analysis("task_similarity", _ask_similarity, draw="task_similarity", place=5)
SHARED = Analysis("compare_tasks", _ask_shared, draw="compare_tasks", group="head_roles", place=13)
