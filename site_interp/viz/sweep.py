"""A sweep's means, by model and template."""

import pandas as pd

from site_interp.viz.comparisons import baseline_note, model_labels
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import method_bars
from site_interp.viz.tables import Cell, Table


def sweep(scores: pd.DataFrame) -> Section:
    """From `studies.sweep`. The tables' CSVs hold every row."""
    note = (
        "Means over tasks, and then over seeds, with the lowest and the highest seed. A seed's "
        f"mean leaves out its tasks that failed. {baseline_note(scores)}"
    )
    tables = {
        "sweep": _table(scores, "accuracy", f"Accuracy (%). {note}"),
        "sweep_exact": _table(scores, "exact_accuracy", f"Exact accuracy (%). {note}"),
    }
    means = _over_seeds(scores, "accuracy")
    labels = model_labels(means["model"]) + ", template " + means["template"]
    return Section("Sweep", {"sweep_means": Chart(method_bars(means, labels), note, means)}, tables)


def _over_seeds(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    groups = scores[scores["level"] == "all"].groupby(["model", "template", "method"], sort=False)
    columns = {"accuracy": "mean", "low": "min", "high": "max", "seeds": "count"}
    found = groups.agg(
        tasks=("tasks", "min"), n=("n", "min"), **{k: (metric, how) for k, how in columns.items()}
    )
    return found.reset_index()


def _table(scores: pd.DataFrame, metric: str, caption: str) -> Table:
    means, rows = _over_seeds(scores, metric), []
    for names, own in means.groupby(["model", "template"], sort=False):
        row = [Cell(str(text)) for text in (*names, own["tasks"].min(), own["seeds"].min())]
        for mean in own.itertuples():
            spread = f"[{100 * mean.low:.1f}, {100 * mean.high:.1f}]" if mean.seeds > 1 else ""
            row.append(Cell(f"{100 * mean.accuracy:.1f}" if mean.seeds else "failed", spread))
        rows.append(row)
    header = ["Model", "Template", "Tasks", "Seeds", *means["method"].unique()]
    return Table(caption, header, [rows], scores, text_columns=2)
