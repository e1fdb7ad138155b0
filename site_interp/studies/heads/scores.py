"""Ways to rank a task's heads. Each is a [layer, head] score, where higher matters more."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from site_interp.data.task import Task
from site_interp.edits.function_vector import FunctionVector
from site_interp.edits.injection import Alpha
from site_interp.methods.request import Failed
from site_interp.runs.requests import Probe
from site_interp.runs.run import Run
from site_interp.settings.head_search import HeadSearch
from site_interp.studies.heads.sparse import DEFAULT, listed

EFFECT_ITEMS = 20


def head_scores(
    run: Run,
    tasks: Sequence[Task],
    search: HeadSearch = DEFAULT,
    *,
    items: int = EFFECT_ITEMS,
    fv: bool = False,
) -> pd.DataFrame:
    """A row for each task, `score`, layer and head, with its `value`.

    - dense α: of the run's own fit.
    - sparse α: of the fit that gave the short list.
    - causal effect: the fall in loss when that head alone is injected.
    - gradient: the first-order estimate of that fall, from α = 0.
    - FV indirect effect, with `fv`: of the task's function vector.

    The loss is the first answer token's, over the first `items` validation examples.
    """
    rows = [
        (task, name, layer, head, float(value))
        for task, scores in builtin_scores(run, tasks, search, items, fv).items()
        for name, grid in scores.items()
        for (layer, head), value in np.ndenumerate(grid.numpy())
    ]
    return pd.DataFrame(rows, columns=["task", "score", "layer", "head", "value"])


def builtin_scores(
    run: Run, tasks: Sequence[Task], search: HeadSearch, items: int, fv: bool
) -> dict[str, dict[str, Alpha]]:
    """By task, and then by the score's name. A task that failed is left out."""
    dense = run.injections(tasks)
    lists = listed(run, tasks, search)
    probes = []
    for task, short_list in lists:
        everywhere = short_list.fit.top(short_list.fit.alpha.numel())
        probes += [
            Probe(task, [everywhere], split="valid", limit=items, of=f"attribution by {method}")
            for method in ("patch", "gradient")
        ]
    measured = run.measure(probes)
    scores = {}
    for (task, short_list), effect, gradient in zip(
        lists, measured[::2], measured[1::2], strict=True
    ):
        fit = dense[task.name]
        if isinstance(fit, Failed) or isinstance(effect, Failed) or isinstance(gradient, Failed):
            continue
        scores[task.name] = {
            "dense α": fit.alpha,
            "sparse α": short_list.fit.alpha,
            "causal effect": effect[0],
            "gradient": gradient[0],
        }
    for name, vector in run.injections(tasks, method="fv").items() if fv else ():
        if isinstance(vector, FunctionVector) and name in scores:
            scores[name]["FV indirect effect"] = vector.indirect_effect
        else:
            scores.pop(name, None)
    return scores
