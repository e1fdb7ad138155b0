"""How much of a failed transfer's loss its most blamed heads win back."""

import dataclasses
from dataclasses import dataclass

import pandas as pd

import site_interp as si
from site_interp.cli import StudyOptions, run_script
from site_interp.data.catalogue import TWELVE_SHORT
from site_interp.errors import require_count


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    search: si.HeadSearch = dataclasses.field(default_factory=si.HeadSearch)
    cells: int = 20
    """Failed cells drawn at random among the short tasks' rows, and as many among the others'."""
    restored: int = 10
    """Heads that get their own α back."""


def main(options: Options) -> int:
    require_count("cells", options.cells)
    tasks = {task.name: task for task in options.load_tasks()}
    run = options.open_run()
    scores = si.studies.cross_task(run, list(tasks.values()))
    failed = scores[scores["relative"] < 0.5]
    if failed.empty:
        print("No cell was scored at under half of its task's own accuracy.")
        return options.publish([], run.failures)
    sets = failed["task"].isin(TWELVE_SHORT).map({True: "short", False: "others"})
    drawn = failed.sample(frac=1, random_state=options.seed).groupby(sets).head(options.cells)
    involved = {*drawn["task"], *drawn["alpha_from"]}
    # Cell by cell, the roles would be fitted two tasks at a time, which is slower.
    si.studies.head_roles(run, [tasks[name] for name in sorted(involved)], options.search)
    rows = []
    for cell in drawn.itertuples():
        pair = tasks[cell.task], tasks[cell.alpha_from]
        why = si.studies.explain_transfer(run, *pair, options.search, sizes=[options.restored])
        top = why.head(options.restored)
        row = top.iloc[-1][["task", "donor", "own_accuracy", "donor_accuracy", "accuracy"]]
        row = {
            "set": sets[cell.Index],
            **row,
            **top.iloc[-1][["random", "won_back", "random_won_back"]],
        }
        rows.append(row | {role: (top["role"] == role).sum() for role in ("needed", "spared")})
    cells = pd.DataFrame(rows).sort_values(["set", "task", "donor"], ascending=[False, True, True])
    by_set = cells.groupby("set", sort=False)
    means = by_set.mean(numeric_only=True).round(3)
    means.insert(0, "drawn", by_set.size())
    means.insert(0, "failed", sets.value_counts())
    means["won_back_error"] = by_set["won_back"].sem().round(3)
    sums = by_set.sum(numeric_only=True)
    lost = sums["own_accuracy"] - sums["donor_accuracy"]
    means["of_summed_loss"] = ((sums["accuracy"] - sums["donor_accuracy"]) / lost).round(3)
    about = (
        f"Cells that keep under half of their task's own accuracy. With the {options.restored} "
        "most blamed heads restored, and as many random ones: the accuracy, and the share of the "
        "loss won back. Needed, spared: how many of the blamed heads have that role."
    )
    tables = {
        "failed_transfers": si.viz.table(
            means, f"{about} Means, one standard error, and the share of all the loss."
        ),
        "failed_transfer_cells": si.viz.table(cells, about),
    }
    return options.publish([si.viz.Section("Failed transfers", tables=tables)], run.failures)


if __name__ == "__main__":
    run_script(Options, main, __doc__, without=["method"])
