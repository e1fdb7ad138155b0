"""Drawing the results of `studies/transfer.py`."""

from typing import Literal

import pandas as pd

from site_interp.errors import OptionError
from site_interp.viz.section import Section
from site_interp.viz.tables import Cell, Table, both_estimates, both_ranked, plain_table, with_exact
from site_interp.viz.transfer import cluster_order, mark_kinds, transfer_chart

_NAMED_TIES = 4
_ABOUT = """\
Each task kept its own embedding, and was given the α of every task in turn. A row is the task \
that was tested, a column the task whose α it got, and the diagonal is SITE itself.

The last column is the control: α = 0.5 at every head, which nobody trained. A row that is bright \
there works with almost any heads, so its other bright cells say little. Only a cell that beats \
its control shows that the other task's heads help."""
_ABOUT_TUNED = """\
These fits are of the tuned recipe. So every cell and the control keep the row's own offsets and \
tail, which were trained."""


def draw_cross_task(scores: pd.DataFrame, *, order: Literal["kind", "cluster"] = "kind") -> Section:
    """Draw the result of `studies.cross_task`.

    With `order="kind"`, the tasks are ordered by kind and name. With `"cluster"`, tasks that
    transfer alike stand together.
    """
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
    paragraphs = [_ABOUT]
    if "tuned" in scores and scores["tuned"].any():
        paragraphs.append(_ABOUT_TUNED)
    paragraphs.append(_about_overlaps(scores))
    others = scores[(scores["task"] != scores["alpha_from"]) & scores["accuracy"].notna()]
    if "control" in scores and len(others):
        tables["cross_task_control"] = _control_table(scores, others)
        paragraphs.append(_findings(others))
    text = "\n\n".join(filter(None, paragraphs))
    return Section("Transfer between tasks", charts, tables, text, "cross_task")


def _about_overlaps(scores: pd.DataFrame) -> str:
    """Say what was done about the test inputs that a donor's α was fitted on."""
    if "seen" not in scores:
        return ""
    others = scores[(scores["task"] != scores["alpha_from"]) & (scores["seen"] > 0)]
    sentences = []
    if len(rows := others[others["left_out"] > 0].drop_duplicates("task")):
        counts = ", ".join(f"{row.left_out:,} in {row.task}" for row in rows.itertuples())
        sentences.append(
            f"Test inputs that some α was fitted on were left out of their whole row: {counts}."
        )
    sentences += [text for text in others["error"] if "fair test" in text]
    if len(kept := others[(others["left_out"] == 0) & (others["n"] > 0)]):
        most = kept.loc[kept["seen"].idxmax()]
        sentences.append(
            f"The paper's tasks are scored as the paper scores them. So in {len(kept):,} cells, "
            "the task's test split has inputs that the donor's α was fitted on: "
            f"{kept['seen'].sum():,} in all, and {most['seen']:,} for {most['task']} with the α of "
            f"{most['alpha_from']}."
        )
    return " ".join(sentences)


def _findings(others: pd.DataFrame) -> str:
    """Sum up the cells off the diagonal in a few sentences."""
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
        "the other tasks' α. Better and Worse count the other tasks whose α beats the control, or "
        "falls below it, beyond noise."
    )
    return plain_table(caption, columns, rows.rename_axis("task").reset_index(), last)


def _extremes_table(scores: pd.DataFrame, names: list[str], best: bool) -> Table:
    count = min(3, len(names))
    chosen = [_extremes(scores[scores["task"] == name], count, best) for name in names]
    blocks = []
    for name, extremes in zip(names, chosen, strict=True):
        ties = [tie for _, tie in extremes.groupby("accuracy", sort=False)]
        rows = [tie.iloc[0].mask(tie.nunique() > 1) for tie in ties]
        cells = both_ranked(rows) if best else map(both_estimates, rows)
        block: list[list[Cell]] = []
        for tie, cell in zip(ties, cells, strict=True):
            label = "" if block else name
            block.append([Cell(label), Cell(_donors(tie)), Cell(str(tie["n"].iloc[0])), cell])
        blocks.append(block or [[Cell(name), Cell("failed"), Cell(""), Cell("")]])
    marks = " The best is bold, and the second best is underlined." if best else ""
    caption = (
        f"For each task, the {count} tasks whose α serves it {'best' if best else 'worst'}, and "
        "any that tie with them. Tied tasks share a row, which gives their exact accuracy only if "
        f"that is the same too. Brackets give the 95% interval over the n test items.{marks}"
    )
    header = ["Task", "α from", "n", "Accuracy / exact (%)"]
    return Table(caption, header, blocks, pd.concat(chosen), text_columns=2)


def _extremes(rows: pd.DataFrame, count: int, best: bool) -> pd.DataFrame:
    """Return one task's best or worst rows, with all the rows that tie with those."""
    ranks = rows["accuracy"].rank(method="min", ascending=not best)
    chosen = rows[ranks <= count].assign(foreign=rows["task"] != rows["alpha_from"])
    keys = ["accuracy", "foreign", "alpha_from"]
    return chosen.sort_values(keys, ascending=[not best, best, True]).drop(columns="foreign")


def _donors(tie: pd.DataFrame) -> str:
    names = list(tie["alpha_from"])
    if len(names) <= _NAMED_TIES:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1} more (see the CSV)"
