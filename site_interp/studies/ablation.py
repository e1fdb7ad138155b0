"""How much do the number of shots, the number of prompts and the template matter?"""

import dataclasses
from collections.abc import Sequence

import pandas as pd

from site_interp.data.task import Task, by_name
from site_interp.data.templates import PAPER_TEMPLATES, to_template
from site_interp.errors import OptionError
from site_interp.methods.request import Fit
from site_interp.runs.requests import Trial
from site_interp.runs.run import Run
from site_interp.studies.analysis import Analysis
from site_interp.studies.comparisons import labelled
from site_interp.studies.summaries import compare


def ablations(
    run: Run,
    tasks: Sequence[Task],
    *,
    shots: Sequence[int] = (0, 1, 2, 5, 10, 30, 100),
    prompts: Sequence[int] = (1, 3, 5, 10, 50),
    templates: Sequence[int] = tuple(PAPER_TEMPLATES),
) -> pd.DataFrame:
    """The main results, refitted with one setting (`ablation`) changed to each `value`.

    The method `few-shot` has `value` shots in the shots ablation, and the recipe's elsewhere.
    """
    recipe = run.recipe
    listed = list(by_name(tasks).values())
    settings = [("shots", n, dataclasses.replace(recipe, n_shots=n), None) for n in shots]
    settings += [("prompts", m, dataclasses.replace(recipe, n_prompts=m), None) for m in prompts]
    worded = {n: dataclasses.replace(run.template, pair=to_template(n).pair) for n in templates}
    changed = [*settings, *(("template", n, recipe, template) for n, template in worded.items())]
    if not changed:
        raise OptionError("There is nothing to ablate: shots, prompts and templates are all empty.")
    asked = [
        (
            {"ablation": name, "value": value},
            varied.n_shots,
            Fit(task, recipe=varied, template=template),
        )
        for name, value, varied, template in dict.fromkeys(changed)
        for task in listed
    ]
    trials = []
    for (labels, n_shots, fit), fitted in zip(asked, run.fits([f for *_, f in asked]), strict=True):
        methods = (("0-shot", None, 0), ("few-shot", None, n_shots), ("SITE", fitted, 0))
        trials += [
            Trial(fit.task, i, n_shots=n, template=fit.template, labels=labels | {"method": method})
            for method, i, n in methods
        ]
    groups = run.score(trials).groupby(["ablation", "value"], sort=False)
    compared = {key: compare(group, "few-shot") for key, group in groups}
    frame = pd.concat(compared, names=["ablation", "value"]).reset_index(["ablation", "value"])
    return labelled(run, frame.reset_index(drop=True))


ABLATIONS = Analysis("ablations", ablations, draw="ablations", group="ablations", place=8)
