"""The short lists, and the paths that they were chosen from."""

from typing import Any

import pandas as pd

from site_interp.viz.comparisons import by_kind, method_table
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import BLUE, GREEN, GREY, Panels
from site_interp.viz.tables import Table, plain_table, with_exact

_NAMES = {"dense": "SITE", "top dense α": "SITE's top heads"}
_TEXT = """\
SITE usually leaves many gates wide open. To find a few that are enough, it was fitted again \
with a penalty on open gates (λ), at several strengths. Each such sparse fit gives a set of \
heads, and validation accuracy picks one small set: the short list.

The bars compare it with SITE, and with as many of the heads that SITE's α ranks highest. The \
small plots follow each task's accuracy as the set grows. Their axes differ."""


def sparse_heads(scores: pd.DataFrame, path: pd.DataFrame) -> Section:
    """From `studies.sparse_heads` and `studies.sparse_path`."""
    methods = list(scores["method"].unique())
    gap = ("short list", "gain", "short list - SITE")
    charts = {"sparse_heads_by_kind": by_kind(scores, _NAMES)}
    tables = {
        "sparse_heads": method_table(scores, methods, gap, names=_NAMES),
        "sparse_heads_exact": method_table(scores, methods, exact_alone=True, names=_NAMES),
    }
    if path["chosen"].any():
        charts["sparse_path"] = _path(path[path["n"] > 0])
        tables = {"short_lists": _lists(path)} | tables
    return Section("A short list of heads", charts, tables, _TEXT, "sparse_heads")


def _path(path: pd.DataFrame) -> Chart:
    names = list(path["task"].unique())
    panels = Panels(names, "Heads injected", "Accuracy (%)", height=220)
    hover = "Heads: %{x}<br>Accuracy: %{y:.1f}%"
    for i, name in enumerate(names):
        rows = path[path["task"] == name].sort_values("heads")
        sparse = rows[rows["sparsity"] > 0]
        chosen = rows[rows["chosen"]]
        x = sparse["heads"]
        traces: dict[str, dict[str, Any]] = {
            "95% interval": {
                "x": [*x, *x[::-1]],
                "y": [*100 * sparse["low"], *100 * sparse["high"][::-1]],
                "fill": "toself",
                "fillcolor": "rgba(0,158,115,0.12)",
                "line": {"width": 0},
                "hovertemplate": None,
                "hoverinfo": "skip",
            },
            "SITE, test": {
                "x": [x.min(), x.max()],
                "y": [100 * rows[rows["sparsity"] == 0]["accuracy"].iloc[0]] * 2,
                "line": {"color": BLUE, "dash": "dash"},
                "hovertemplate": "Accuracy: %{y:.1f}%",
            },
            "Sparse fits, validation": {
                "y": 100 * sparse["valid_accuracy"],
                "line": {"color": GREY, "dash": "dot", "width": 1.5},
            },
            "Sparse fits, test": {
                "y": 100 * sparse["accuracy"],
                "mode": "lines+markers",
                "line": {"color": GREEN},
                "marker": {"size": 4},
            },
            "Short list": {
                "x": chosen["heads"],
                "y": 100 * chosen["accuracy"],
                "mode": "markers",
                "marker": {"color": "black", "symbol": "diamond", "size": 9},
            },
        }
        for label, trace in traces.items():
            panels.add(i, label, **{"x": x, "mode": "lines", "hovertemplate": hover} | trace)
    panels.figure.update_yaxes(nticks=5)
    text = "Each candidate set, injected hard. The short list is chosen on validation accuracy."
    return Chart(panels.finish(legend_traceorder="normal"), text, path)


def _lists(path: pd.DataFrame) -> Table:
    dense = path[path["sparsity"] == 0].set_index("task").filter(like="valid_")
    rows = path[path["chosen"]].join(dense.add_prefix("dense_"), on="task")
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "λ": rows["sparsity"].map("{:g}".format).mask(rows["budgeted"], "budget"),
        "SITE (%)": with_exact(rows["dense_valid_accuracy"], rows.get("dense_valid_exact")),
        "Short list (%)": with_exact(rows["valid_accuracy"], rows.get("valid_exact")),
        "Keeps the share": rows["keeps"].map({True: "yes", False: "no"}),
    }
    return plain_table(
        f"Each task's short list, of the model's {path['heads'].max()} heads, and the validation "
        "accuracy that chose it, with exact accuracy after a slash. The mean length is "
        f"{rows['heads'].mean():.1f}. The CSV names the heads.",
        columns,
        rows,
    )
