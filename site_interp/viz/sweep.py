"""A sweep's means, by model and template."""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from site_interp.viz.bars import method_bars
from site_interp.viz.comparisons import baseline_note, model_labels
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Cell, Table, estimate

_TEXT = """\
Every method was fitted and tested for each model, template and seed. A bar is the mean over \
tasks and seeds. Here the error bar runs from the lowest seed to the highest."""


def sweep(scores: pd.DataFrame) -> Section:
    """From `studies.sweep`. The tables' CSVs hold every row."""
    note = (
        "Means over tasks, and then over seeds, with the lowest and the highest seed. A seed's "
        f"mean leaves out its tasks that failed. {baseline_note(scores)}"
    )
    means = _over_seeds(scores)
    tables = {
        "sweep": _table(scores, _both, f"Accuracy / exact accuracy (%). {note}"),
        "sweep_exact": replace(_table(scores, _exact, f"Exact accuracy (%). {note}"), repeats=True),
    }
    labels = model_labels(means["model"]) + ", template " + means["template"]
    charts = {"sweep_means": Chart(method_bars(means, labels), note, means)}
    return Section("Sweep", charts, tables, _TEXT, "sweep")


def _over_seeds(scores: pd.DataFrame) -> pd.DataFrame:
    groups = scores[scores["level"] == "all"].groupby(["model", "template", "method"], sort=False)
    found = groups.agg(
        tasks=("tasks", "min"),
        n=("n", "min"),
        accuracy=("accuracy", "mean"),
        low=("accuracy", "min"),
        high=("accuracy", "max"),
        seeds=("accuracy", "count"),
        exact_accuracy=("exact_accuracy", "mean"),
        exact_low=("exact_accuracy", "min"),
        exact_high=("exact_accuracy", "max"),
    )
    return found.reset_index()


def _cell(mean: pd.Series, metric: str) -> Cell:
    cell = estimate(mean, metric)
    return cell if mean["seeds"] > 1 else Cell(cell.text)


def _exact(mean: pd.Series) -> Cell:
    return _cell(mean, "exact_accuracy")


def _both(mean: pd.Series) -> Cell:
    return replace(_cell(mean, "accuracy"), beside=_exact(mean) if mean["seeds"] else None)


def _table(scores: pd.DataFrame, cell: Callable[[pd.Series], Cell], caption: str) -> Table:
    means = _over_seeds(scores)
    rows = []
    for names, group in means.groupby(["model", "template"], sort=False):
        labels = [Cell(str(text)) for text in (*names, group["tasks"].min(), group["seeds"].min())]
        rows.append(labels + [cell(mean) for _, mean in group.iterrows()])
    header = ["Model", "Template", "Tasks", "Seeds", *means["method"].unique()]
    return Table(caption, header, [rows], scores, text_columns=2)
