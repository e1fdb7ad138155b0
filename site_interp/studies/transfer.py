"""Do the heads chosen for one task serve another?

A bright cell does not show that they do, since some tasks work under almost any gates. So each cell
is also set against a control, α = 0.5 at every head, which is where a fit starts.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.edits.interventions import check_edits
from site_interp.engine import Questions, measure, running
from site_interp.errors import OptionError
from site_interp.methods.method import Failed
from site_interp.progress import progress_bar
from site_interp.runs.run import Run
from site_interp.runs.store import Trial, derived
from site_interp.studies.analysis import Analysis
from site_interp.studies.statistics import (
    Estimate,
    beyond_noise,
    chance_of_gain,
    mean_gain,
    with_intervals,
)
from site_interp.viz.section import Section
from site_interp.viz.tables import Cell, Table, both_estimates, both_ranked, plain_table, with_exact
from site_interp.viz.transfer import cluster_order, mark_kinds, transfer_chart


def cross_task(run: Run, tasks: Sequence[Task]) -> pd.DataFrame:
    """A row for each `task`, with its own embedding, under the α of each task (`alpha_from`).

    `relative` is the accuracy over the task's own, and NaN where that is zero. `control` is the
    task's accuracy with α = 0.5 at every head, which nobody trained, and `gain` the paired
    difference from that. A gain is `signal` if McNemar's exact test tells it from noise, at a false
    discovery rate of 5% over all the cells.
    """
    verdicts = run.score(transfer_trials(run, tasks))
    is_control = verdicts["alpha_from"].isna()
    cells = verdicts[~is_control].reset_index(drop=True)
    scores = with_intervals(cells).join(_against(cells, verdicts[is_control]))
    diagonal = scores[scores["task"] == scores["alpha_from"]].set_index("task")["accuracy"]
    relative = scores["accuracy"] / scores["task"].map(diagonal.where(diagonal > 0))
    scores.insert(list(scores.columns).index("error"), "relative", relative)
    return scores


def _against(cells: pd.DataFrame, controls: pd.DataFrame) -> pd.DataFrame:
    """For each cell, its task's control and its gain over that."""
    verdicts = dict(zip(controls["task"], controls["correct"], strict=True))
    rows = []
    for cell in cells.itertuples():
        gain = Estimate()
        p = np.nan
        if cell.n and len(verdicts[cell.task]):
            gain = mean_gain([cell.correct], [verdicts[cell.task]])
            p = chance_of_gain(cell.correct, verdicts[cell.task])
        rows.append(gain.columns("gain") | {"p": p})
    gains = pd.DataFrame(rows)
    names = {"accuracy": "control", "low": "control_low", "high": "control_high"}
    names |= {f"exact_{name}": f"exact_{renamed}" for name, renamed in names.items()}
    by_task = with_intervals(controls).set_index("task")[list(names)].rename(columns=names)
    beside = by_task.loc[cells["task"]].reset_index(drop=True)
    return beside.join(gains).assign(signal=beyond_noise(gains["p"]))


def transfer_trials(run: Run, tasks: Sequence[Task]) -> list[Trial]:
    """Those of the cells, and of each task's control, which has no `alpha_from`."""
    fitted = run.injections(tasks)

    def untrained(own: Injection) -> Injection:
        return own.replace(alpha=torch.full_like(own.alpha, 0.5))

    def mixed(target: Injection | Failed, other: Injection | Failed) -> Injection | Failed:
        if isinstance(target, Failed):
            return target
        return derived(other, lambda source: target.replace(alpha=source.alpha))

    trials = []
    for task in tasks:
        own = fitted[task.name]
        trials.append(Trial(task, derived(own, untrained), labels={"alpha_from": None}))
        for name, other in fitted.items():
            trials.append(Trial(task, mixed(own, other), labels={"alpha_from": name}))
    return trials


def transfer_matrix(
    model: TransformerBridge,
    tasks: Iterable[Task],
    injections: Mapping[str, Injection],
    *,
    limit: int | None = None,
    metric: str = "accuracy",
    max_new_tokens: int | None = None,
    allow_other_model: bool = False,
    token_budget: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Each task (a row) with its own embedding and the α of each injection (a column).

    `injections` is keyed by name. It holds every task's own injection, and any others. `metric` is
    one of `measure`'s.
    """
    named = by_name(tasks)
    if not isinstance(injections, Mapping):
        raise OptionError("injections must be a dict by name, as fit_many returns.")
    if missing := [name for name in named if name not in injections]:
        raise OptionError(
            f"injections lacks {', '.join(missing)}: a row needs its task's own embedding."
        )
    for name, injection in injections.items():
        if not hasattr(injection, "alpha"):
            raise OptionError(
                f"A transfer matrix swaps α, and {name} has none: it is {injection!r:.60}. To "
                "compare any edits on a task, use measure."
            )
    options: dict[str, Any] = {"limit": limit, "max_new_tokens": max_new_tokens}
    rows = {}
    with (
        running(model, token_budget, progress),
        progress_bar("Transfer", len(named), "task") as bar,
    ):
        check_edits(list(injections.values()), model, allow_other_model)
        for name, task in named.items():  # a fault in the last should not wait for all the others
            Questions(task=task, template=injections[name].template, **options).check(model)
        for name, task in named.items():
            own = injections[name]
            mixed = {donor: own.replace(alpha=other.alpha) for donor, other in injections.items()}
            means = measure(model, task, mixed, metric=metric, allow_other_model=True, **options)
            rows[name] = means.to_numpy()
            bar.update()
    matrix = pd.DataFrame.from_dict(rows, orient="index", columns=list(injections))
    return matrix.rename_axis(index="task", columns="alpha_from")


_ABOUT = """\
Each task kept its own embedding, and was given the α of every task in turn. A row is the task \
that was tested, a column the task whose α it got, and the diagonal is SITE itself.

The last column is the control: α = 0.5 at every head, which nobody trained. A row that is bright \
there works with almost any heads, so its other bright cells say little. Only a cell that beats \
its control shows that the other task's heads help. Under the tuned recipe, every cell and the \
control keep the row's own offsets and tail, which were trained."""


def draw_cross_task(scores: pd.DataFrame, *, order: Literal["kind", "cluster"] = "kind") -> Section:
    """From `studies.cross_task`, with tasks ordered by kind and name, or by like transfer."""
    if order not in ("kind", "cluster"):
        raise OptionError(f"order must be 'kind' or 'cluster', not {order!r}.")
    kinds = scores.drop_duplicates("task").sort_values(["kind", "task"]).set_index("task")["kind"]
    names = list(kinds.index)
    tables = {
        "cross_task_top": _extremes_table(scores, names, best=True),
        "cross_task_bottom": _extremes_table(scores, names, best=False),
    }
    stem = "cross_task"
    if order == "cluster":
        names = cluster_order(scores, names)
        stem = "cross_task_clustered"
    views = {"": "accuracy", "_gain": "gain", "_exact": "exact_accuracy", "_relative": "relative"}
    charts = {
        stem + end: transfer_chart(scores, column, names)
        for end, column in views.items()
        if column in scores
    }
    if order == "kind":
        for chart in charts.values():
            mark_kinds(chart.figure, kinds)
    text = _ABOUT
    others = scores[(scores["task"] != scores["alpha_from"]) & scores["accuracy"].notna()]
    if "control" in scores and len(others):
        tables["cross_task_control"] = _control_table(scores, others)
        text += f"\n\n{_findings(others)}"
    return Section("Transfer between tasks", charts, tables, text, "cross_task")


def _findings(others: pd.DataFrame) -> str:
    """Of the cells off the diagonal."""
    means = others[["accuracy", "control", "exact_accuracy", "exact_control"]].mean()
    real = others["gain"][others["signal"]]
    return (
        f"Here another task's α scores {means['accuracy']:.1%} on average, and the control "
        f"{means['control']:.1%}. By exact match they score {means['exact_accuracy']:.1%} and "
        f"{means['exact_control']:.1%}. Of the {len(others):,} cells off the diagonal, "
        f"{(real > 0).sum():,} beat their control beyond noise, and {(real < 0).sum():,} fall "
        "below it."
    )


def _control_table(scores: pd.DataFrame, others: pd.DataFrame) -> Table:
    own = scores[scores["task"] == scores["alpha_from"]].set_index("task")
    real = others["gain"].where(others["signal"])
    rows = pd.DataFrame(
        {
            "own": own["accuracy"],
            "exact_own": own["exact_accuracy"],
            "control": own["control"],
            "exact_control": own["exact_control"],
            "others": others.groupby("task")["accuracy"].mean(),
            "exact_others": others.groupby("task")["exact_accuracy"].mean(),
            "better": (real > 0).groupby(others["task"]).sum(),
            "worse": (real < 0).groupby(others["task"]).sum(),
        }
    ).dropna()
    columns = {"Task": rows.index}
    last = ["Mean"]
    for name, heading in {"own": "Own α", "control": "Control", "others": "Others' α"}.items():
        exact = rows[f"exact_{name}"]
        columns[heading] = with_exact(rows[name], exact)
        last.append(f"{100 * rows[name].mean():.1f} / {100 * exact.mean():.1f}")
    for name in ("better", "worse"):
        columns[name.capitalize()] = rows[name].astype(int)
        last.append(f"{rows[name].mean():.1f}")
    caption = (
        "Accuracy / exact accuracy (%) under a task's own α, under α = 0.5, and as a mean under "
        "the other tasks'. Better, worse: how many of those differ from the control beyond noise."
    )
    return plain_table(caption, columns, rows.rename_axis("task").reset_index(), last)


def _extremes_table(scores: pd.DataFrame, names: list[str], best: bool) -> Table:
    count = min(3, len(names))
    chosen = [_extremes(scores[scores["task"] == name], count, best) for name in names]
    blocks = []
    for name, extremes in zip(names, chosen, strict=True):
        rows = [row for _, row in extremes[extremes["listed"]].iterrows()]
        cells = both_ranked(rows) if best else map(both_estimates, rows)
        block: list[list[Cell]] = []
        for row, cell in zip(rows, cells, strict=True):
            label = "" if block else name
            block.append([Cell(label), Cell(row["alpha_from"]), Cell(str(row["n"])), cell])
        blocks.append(block or [[Cell(name), Cell("none: all tie"), Cell(""), Cell("")]])
    marks = " Bold: best; underlined: second best." if best else ""
    caption = (
        f"For each task, up to {count} tasks whose α serves it {'best' if best else 'worst'}. "
        "A tie that would be among both the best and the worst is listed once at most. "
        f"Brackets: 95% interval over the n test items.{marks}"
    )
    header = ["Task", "α from", "n", "Accuracy / exact (%)"]
    return Table(caption, header, blocks, pd.concat(chosen), text_columns=2)


def _extremes(rows: pd.DataFrame, count: int, best: bool) -> pd.DataFrame:
    """One task's best or worst rows. Ties go to its own α among the best, and then by name.

    A tie that reaches both lists is not `listed` in both. It stays among the best if nothing beats
    it, or else among the worst if it beats nothing.
    """
    rows = rows.assign(foreign=rows["task"] != rows["alpha_from"])
    ordered = rows.sort_values(
        ["accuracy", "foreign", "alpha_from"], ascending=[not best, best, True]
    )
    first = ordered.head(count).drop(columns="foreign")
    values = ordered["accuracy"].dropna()
    torn = set(values[values.duplicated()]) & set(values.tail(count))
    if best:
        torn.discard(values.max())
    elif values.min() < values.max():
        torn.discard(values.min())
    return first.assign(listed=~first["accuracy"].isin(torn) & first["accuracy"].notna())


TRANSFER = Analysis("cross_task", cross_task, draw=draw_cross_task, trials=transfer_trials, place=4)
