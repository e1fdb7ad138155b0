"""Do we find what the paper reports?"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from site_interp.data import paper
from site_interp.data.task import Task
from site_interp.runs.run import Run
from site_interp.studies.analysis import Analysis
from site_interp.studies.comparisons import main_results, main_trials
from site_interp.studies.transfer import cross_task


def beside_paper(
    run: Run, tasks: Sequence[Task], methods: Sequence[Any] = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The means of `main_results`, and those cells of `cross_task` that the paper gives.

    `paper` is the accuracy that it reports on `paper_model`, which is the run's if it has that one.
    """
    scores = main_results(run, tasks, methods)
    model = paper.nearest_model(run.model_name)
    reported = paper.means(model)
    means = scores[scores["level"] != "task"]
    theirs = [reported.get(key) for key in zip(means["method"], means["kind"], strict=True)]
    means = means.assign(paper=pd.Series(theirs, means.index, float) / 100, paper_model=model)

    cells = [
        (task, source, accuracy / 100)
        for task, (own, *others) in paper.TRANSFER.items()
        for source, accuracy in ((task, own), *others)
    ]
    transfer = pd.DataFrame(cells, columns=["task", "alpha_from", "paper"])
    transfer = transfer.merge(cross_task(run, tasks)).assign(paper_model=paper.MAIN_MODEL)
    return means.reset_index(drop=True), transfer


BESIDE_PAPER = Analysis(
    "beside_paper", beside_paper, draw="beside_paper", trials=main_trials, group="paper", place=0
)
