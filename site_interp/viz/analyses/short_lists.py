"""Drawing the results of `studies/short_lists.py`."""

from functools import partial

import pandas as pd

from site_interp.viz.charts import BLUE, GREEN, GREY, Panels
from site_interp.viz.comparisons import Difference, by_kind, count_range, method_table
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Table, plain_table, with_exact

_ABOUT = """\
SITE usually leaves many gates wide open. To find a few heads that are enough, SITE was fitted \
again with a penalty on open gates, at several strengths λ. Each such sparse fit gives a set of \
heads. One small set, the short list, is then chosen on validation items.

The bars compare the short list with SITE, and with the same number of heads taken from the top \
of SITE's α. The small plots follow each task's accuracy as the set grows. Each plot has its own \
axes."""


def draw_sparse_heads(scores: pd.DataFrame, path: pd.DataFrame) -> Section:
    """Return a section with the short lists' accuracies, and with the candidates for each list.

    `scores` is the result of `studies.sparse_heads`, and `path` is the result of
    `studies.sparse_path`.
    """
    names = {"dense": "SITE", "top dense α": "SITE's top heads"}
    charts = {"sparse_heads_by_kind": by_kind(scores, names)}
    tables = {}
    if path["chosen"].any():
        charts["sparse_path"] = _path_chart(path[path["n"] > 0])
        tables["short_lists"] = _lists_table(path)
    gain = Difference("short list", "gain", "short list - SITE")
    tables["sparse_heads"] = method_table(scores, gain, names=names)
    tables["sparse_heads_exact"] = method_table(scores, exact_alone=True, names=names)
    return Section("A short list of heads", charts, tables, _ABOUT, "sparse_heads")


def _path_chart(path: pd.DataFrame) -> Chart:
    panels = Panels(path["task"], "Heads injected", "Accuracy (%)", height=220)
    for task, rows in path.groupby("task", sort=False):
        _add_path(panels, task, rows.sort_values("heads"))
    panels.figure.update_yaxes(nticks=5)
    text = (
        "Each point is a candidate set of heads, injected fully. The short list is chosen on "
        "validation items."
    )
    return Chart(panels.finish(legend_traceorder="normal"), text, path)


def _add_path(panels: Panels, task: str, rows: pd.DataFrame) -> None:
    dense = rows[rows["sparsity"] == 0].iloc[0]
    sparse = rows[rows["sparsity"] > 0]
    chosen = rows[rows["chosen"]]
    x = sparse["heads"]
    hover = "Heads: %{x}<br>Accuracy: %{y:.1f}%"
    add = partial(panels.add, task, x=x, mode="lines", hovertemplate=hover)
    add(
        "95% interval",
        x=[*x, *x[::-1]],
        y=[*100 * sparse["low"], *100 * sparse["high"][::-1]],
        fill="toself",
        fillcolor="rgba(0,158,115,0.12)",
        line_width=0,
        hovertemplate=None,
        hoverinfo="skip",
    )
    level = [100 * dense["accuracy"]] * 2
    dashed = {"color": BLUE, "dash": "dash"}
    ends = [x.min(), x.max()]
    add("SITE, test", x=ends, y=level, line=dashed, hovertemplate="Accuracy: %{y:.1f}%")
    dotted = {"color": GREY, "dash": "dot", "width": 1.5}
    add("Sparse fits, validation", y=100 * sparse["valid_accuracy"], line=dotted)
    tested = 100 * sparse["accuracy"]
    add("Sparse fits, test", y=tested, mode="lines+markers", line_color=GREEN, marker_size=4)
    diamond = {"color": "black", "symbol": "diamond", "size": 9}
    add("Short list", x=chosen["heads"], y=100 * chosen["accuracy"], mode="markers", marker=diamond)


def _lists_table(path: pd.DataFrame) -> Table:
    dense = path[path["sparsity"] == 0].set_index("task").filter(like="valid_")
    rows = path[path["chosen"]].join(dense.add_prefix("dense_"), on="task")
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "λ": rows["sparsity"].map("{:g}".format).mask(rows["budgeted"], "budget"),
        "SITE (%)": with_exact(rows["dense_valid_accuracy"], rows["dense_valid_exact"]),
        "Short list (%)": with_exact(rows["valid_accuracy"], rows["valid_exact"]),
        "Keeps the share": rows["keeps"].map({True: "yes", False: "no"}),
    }
    return plain_table(
        "The table gives the length of each task's short list, out of the model's "
        f"{path['heads'].max()} heads, and the validation accuracy / exact accuracy (%) on n = "
        f"{count_range(rows['valid_n'])} items. The last column says whether the list keeps the "
        f"required share of SITE's accuracy. The mean length is {rows['heads'].mean():.1f}. The "
        "CSV file names the heads.",
        columns,
        rows,
    )
