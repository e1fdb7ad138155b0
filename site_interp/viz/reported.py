"""Our accuracies beside those that the paper reports."""

import dataclasses

import pandas as pd

from site_interp.data.paper import TASKS
from site_interp.viz.frames import table
from site_interp.viz.section import Section
from site_interp.viz.tables import Table

_TEXT = """\
Each accuracy that was measured here stands beside the one that the paper reports. They compare \
only if the model, the tasks and the recipe are the paper's."""


def beside_paper(means: pd.DataFrame, transfer: pd.DataFrame) -> Section:
    """From `studies.beside_paper`."""
    counts = means["kind"].map(TASKS | {"all": sum(TASKS.values())}).astype("Int64")
    tasks = means["tasks"].astype(str) + (" of " + counts.astype("string")).fillna("")
    rows = {"Kind": means["kind"], "Tasks": tasks, "Method": means["method"]}
    tables = {"beside_paper": _table(rows, means, "Means over tasks")}
    if len(transfer):
        rows = {"Task": transfer["task"], "α from": transfer["alpha_from"]}
        what = "A task under its own α, and under the paper's best and worst other one"
        tables["beside_paper_transfer"] = _table(rows, transfer, what)
    return Section("Beside the paper", tables=tables, text=_TEXT, name="beside_paper")


def _shown(rows: dict[str, pd.Series], scores: pd.DataFrame) -> pd.DataFrame:
    def percent(column: str) -> pd.Series:
        return scores[column].map(lambda x: "" if pd.isna(x) else f"{100 * x:.1f}")

    interval = " [" + percent("low") + ", " + percent("high") + "]"
    return pd.DataFrame(
        rows
        | {
            "Here": (percent("accuracy") + interval).where(scores["n"] > 0, "failed"),
            f"Paper, {scores['paper_model'].iloc[0]}": percent("paper"),
            "Here, exact": percent("exact_accuracy"),
        }
    )


def _table(rows: dict[str, pd.Series], scores: pd.DataFrame, what: str) -> Table:
    found = table(_shown(rows, scores), f"{what}, in percent, with 95% intervals.")
    return dataclasses.replace(found, data=scores, text_columns=len(rows))
