"""Do the heads chosen for one task serve another?"""

from collections.abc import Sequence

import pandas as pd

from site_interp.data.task import Task
from site_interp.edits.injection import Injection
from site_interp.methods.request import Failed
from site_interp.runs.requests import Trial, derived
from site_interp.runs.run import Run
from site_interp.studies.analysis import Analysis
from site_interp.studies.summaries import with_intervals


def cross_task(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """A row for each `task`, with its own embedding, under the α of each task (`alpha_from`).

    `relative` is the accuracy over the task's own, and NaN where that is zero.
    """
    scores = with_intervals(run.score(transfer_trials(run, tasks)))
    diagonal = scores[scores["task"] == scores["alpha_from"]].set_index("task")["accuracy"]
    relative = scores["accuracy"] / scores["task"].map(diagonal.where(diagonal > 0))
    scores.insert(list(scores.columns).index("error"), "relative", relative)
    return scores


def transfer_trials(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    fitted = run.injections(tasks)

    def mixed(target: Injection | Failed, other: Injection | Failed) -> Injection | Failed:
        if isinstance(target, Failed):
            return target
        return derived(other, lambda source: target.replace(alpha=source.alpha))

    return [
        Trial(task, mixed(fitted[task.name], other), exact=None, labels={"alpha_from": name})
        for task in tasks
        for name, other in fitted.items()
    ]


TRANSFER = Analysis("cross_task", cross_task, draw="cross_task", trials=transfer_trials, place=4)
