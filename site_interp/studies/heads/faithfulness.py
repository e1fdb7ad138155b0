"""Are the top heads of a score enough for the task, and are the chosen heads needed for it?"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from site_interp.data.task import Task
from site_interp.edits.injection import Alpha, Injection, highest
from site_interp.errors import OptionError, require_count
from site_interp.runs.requests import Trial
from site_interp.runs.run import Run
from site_interp.settings.head_search import HeadSearch
from site_interp.studies.analysis import Analysis
from site_interp.studies.comparisons import labelled, prompted
from site_interp.studies.heads.contrasts import neutral_means, same_layers
from site_interp.studies.heads.scores import EFFECT_ITEMS, builtin_scores
from site_interp.studies.heads.sparse import DEFAULT, listed

_CURVE = ["task", "score", "heads", "n", "accuracy", "least", "most"]
_NECESSITY = ["task", "heads", "n", "intact", "chosen", "random", "least", "most", "p"]
_NECESSITY += ["exact_intact", "exact_chosen", "exact_random"]


def faithfulness(
    run: Run,
    tasks: Sequence[Task],
    search: HeadSearch = DEFAULT,
    *,
    scores: Mapping[str, Any] | None = None,
    fv: bool = False,
    draws: int = 3,
    items: int = EFFECT_ITEMS,
) -> pd.DataFrame:
    """Test accuracy with the top `heads` of each `score` injected hard, and the curve's `area`.

        faithfulness(run, tasks, scores={"mine": tensor})   # or {"mine": {task name: tensor}}

    The scores are those of `head_scores`, your own [layer, head] ones, and `random`: the sparse α
    shuffled within each layer, as the mean of `draws` draws, with their `least` and `most`.
    `area` is the mean accuracy over log(1 + heads), so that short lists weigh most. With `fv`,
    function vectors are fitted, and their indirect effect is a score too. Columns that start with
    `exact` are the same by exact match.
    """
    require_count("draws", draws)
    fitted = {
        n: injection
        for n, injection in run.injections(tasks).items()
        if isinstance(injection, Injection)
    }
    given = {
        name: _given({} if scores is None else scores, name, fit) for name, fit in fitted.items()
    }
    found = builtin_scores(run, tasks, search, items, fv)
    trials = []
    for task in (task for task in tasks if task.name in found):
        built_in = found[task.name]
        fit = fitted[task.name]
        if taken := sorted({*built_in, "random"} & set(given[task.name])):
            raise OptionError(f"The score {taken[0]!r} is built in; give yours another name.")
        rankings = [*built_in.items(), *given[task.name].items()]
        rankings += [
            ("random", same_layers(built_in["sparse α"], run.seed, d)) for d in range(draws)
        ]
        for name, grid in rankings:
            for k in _counts(grid.numel()):
                labels = {"score": name, "heads": k}
                injection = fit.replace(alpha=highest(grid, k))
                trials.append(Trial(task, injection, exact=None, labels=labels))
    if not trials:
        return labelled(
            run, pd.DataFrame(columns=[*_CURVE, "exact_accuracy", "area", "exact_area"])
        )
    points = run.score(trials).groupby(["task", "score", "heads"], sort=False)
    curves = points.agg(
        n=("n", "min"),
        accuracy=("accuracy", "mean"),
        least=("accuracy", "min"),
        most=("accuracy", "max"),
        exact_accuracy=("exact_accuracy", lambda draws: draws.mean(skipna=False)),
    ).reset_index()
    for column, name in (("accuracy", "area"), ("exact_accuracy", "exact_area")):
        areas = curves.groupby(["task", "score"])[["heads", column]].apply(_area).rename(name)
        curves = curves.join(areas, on=["task", "score"])
    return labelled(run, curves)


def necessity(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, *, draws: int = 19
) -> pd.DataFrame:
    """Few-shot test accuracy `intact`, and with heads mean-ablated at the prompt's last token.

    The heads are the short list (`chosen`), or as many from the same layers (`random`, the mean of
    `draws` draws, with their `least` and `most`). Their outputs become the mean over the other
    tasks' few-shot prompts. `p` is the share of the sets, the chosen one among them, that hurt at
    least as much as it does, so it cannot be below 1 / (draws + 1). Columns that start with
    `exact` are the same by exact match.
    """
    require_count("draws", draws)
    lists = listed(run, tasks, search)
    means = neutral_means(run, tasks)
    shots = run.recipe.n_shots
    trials = []
    for task, short_list in lists:
        ablated = short_list.injection.replace(embedding=means[task.name])
        sets = [ablated.alpha, *(same_layers(ablated.alpha, run.seed, d) for d in range(draws))]
        trials.append(prompted(task, shots))
        trials += [Trial(task, ablated.replace(alpha=a), n_shots=shots, exact=None) for a in sets]
    scores = run.score(trials)
    rows = []
    for task, short_list in lists:
        part = scores[scores["task"] == task.name]
        if part["n"].all():
            intact, chosen, *random = part["accuracy"]
            p = (1 + sum(value <= chosen for value in random)) / (1 + draws)
            spread = np.mean(random), min(random), max(random)
            exact = part["exact_accuracy"].to_numpy()
            start = task.name, len(short_list.heads), part["n"].min()
            rows.append((*start, intact, chosen, *spread, p, *exact[:2], exact[2:].mean()))
    return labelled(run, pd.DataFrame(rows, columns=_NECESSITY).assign(shots=shots, draws=draws))


def _counts(total: int) -> list[int]:
    """None, the powers of two, a tenth and all."""
    powers = (2**i for i in range(math.ceil(math.log2(total * 0.75))))
    return sorted({0, *powers, total // 10, total})


def _area(curve: pd.DataFrame) -> float:
    x = np.log1p(curve["heads"].to_numpy())
    y = curve.iloc[:, 1].to_numpy()
    return float(np.diff(x) @ (y[1:] + y[:-1]) / (2 * x[-1]))


def _given(scores: Mapping[str, Any], task: str, fit: Injection) -> dict[str, Alpha]:
    if not isinstance(scores, Mapping):
        raise OptionError('scores must be a dict by name, such as {"mine": tensor}.')
    found = {}
    for name, value in scores.items():
        if isinstance(value, Mapping) and task not in value:
            raise OptionError(f"The score {name!r} has no entry for the task {task}.")
        of_task = value[task] if isinstance(value, Mapping) else value
        try:
            grid = (
                of_task.detach().cpu()
                if torch.is_tensor(of_task)
                else torch.tensor(np.array(of_task))
            )
        except (TypeError, ValueError):
            grid = torch.zeros(0)
        if grid.shape != fit.alpha.shape or grid.isnan().any():
            raise OptionError(
                f"The score {name!r} must hold a number for each head, as [layer, head] = "
                f"{list(fit.alpha.shape)}, and no NaN."
            )
        found[str(name)] = grid.double()
    return found


def _ask(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, methods: Sequence[Any] = ()
) -> tuple[pd.DataFrame, ...]:
    return faithfulness(run, tasks, search, fv="fv" in methods), necessity(run, tasks, search)


FAITHFULNESS = Analysis("faithfulness", _ask, draw="faithfulness", group="head_roles", place=10)
