"""Which heads were chosen?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from site_interp.data.task import Task
from site_interp.edits.injection import Injection
from site_interp.runs.run import Run
from site_interp.studies.analysis import Analysis


def alpha_distribution(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """A row for each task, layer and head, with its alpha. A task that failed has no rows."""
    return _by_head({n: i for n, i in run.injections(tasks).items() if isinstance(i, Injection)})


def shared_alpha(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """The task-agnostic α, in the form of `alpha_distribution`."""
    fitted = [i for i in run.shared(tasks).values() if isinstance(i, Injection)]
    return _by_head({"task-agnostic": fitted[0]} if fitted else {})


def _by_head(injections: dict[str, Injection]) -> pd.DataFrame:
    rows = [
        (name, layer, head, float(alpha))
        for name, injection in injections.items()
        for (layer, head), alpha in np.ndenumerate(injection.alpha.numpy())
    ]
    return pd.DataFrame(rows, columns=["task", "layer", "head", "alpha"])


ALPHAS = Analysis("alpha_distribution", alpha_distribution, draw="alpha_distribution", place=2)
