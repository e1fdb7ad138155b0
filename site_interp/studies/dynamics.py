"""How do validation loss and test accuracy move during a fit?"""

from collections.abc import Sequence

import pandas as pd

from site_interp.data.task import Task
from site_interp.methods.request import Failed
from site_interp.runs.requests import Trial
from site_interp.runs.run import Run
from site_interp.studies.analysis import Analysis
from site_interp.studies.comparisons import labelled, prompted
from site_interp.studies.summaries import with_intervals


def training_dynamics(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """For each task, a SITE row at every checkpoint's `step`, and a few-shot baseline row."""
    return labelled(run, with_intervals(run.score(checkpoint_trials(run, tasks))))


def checkpoint_trials(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    fitted = run.injections(tasks)
    trials = []
    for task in tasks:
        injection = fitted[task.name]
        if isinstance(injection, Failed):
            trials.append(Trial(task, injection, labels=_labels(float("nan"), float("nan"))))
        else:
            losses = injection.history.set_index("step")["validation_loss"]
            trials += [
                Trial(task, injection.at_step(step), exact=None, labels=_labels(step, losses[step]))
                for step in injection.checkpoints
            ]
        trials.append(prompted(task, run.recipe.n_shots))
    return trials


def _labels(step: float, loss: float) -> dict[str, object]:
    return {"method": "SITE", "step": step, "validation_loss": loss}


DYNAMICS = Analysis(
    "training_dynamics",
    training_dynamics,
    draw="training_dynamics",
    trials=checkpoint_trials,
    place=7,
)
