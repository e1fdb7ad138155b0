"""The short lists, and the paths that they were chosen from."""

import pandas as pd

from site_interp.viz.comparisons import by_kind, method_table
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import BLUE, GREEN, GREY, Panels, error_bars
from site_interp.viz.tables import Table, percent, plain_table


def sparse_heads(scores: pd.DataFrame, path: pd.DataFrame) -> Section:
    """From `studies.sparse_heads` and `studies.sparse_path`."""
    methods = list(scores["method"].unique())
    gap = ("short list", "gain", "short list - dense")
    charts = {"sparse_heads_by_kind": by_kind(scores)}
    tables = {"sparse_heads": method_table(scores, methods, gap)}
    tables["sparse_heads_exact"] = method_table(scores, methods, metric="exact_accuracy")
    if path["chosen"].any():
        charts["sparse_path"] = _path(path[path["n"] > 0])
        tables = {"short_lists": _lists(path)} | tables
    return Section("A short list of heads", charts, tables)


def _path(path: pd.DataFrame) -> Chart:
    names = list(path["task"].unique())
    panels = Panels(names, "Heads injected", "Accuracy (%)", height=190)
    most = 1.05 * max(1, path["heads"][path["sparsity"] > 0].max())
    for i, name in enumerate(names):
        own = path[path["task"] == name].sort_values("heads")
        sparse, dense = own[own["sparsity"] > 0], own[own["sparsity"] == 0].iloc[0]
        chosen, x = own[own["chosen"]], sparse["heads"]
        traces = {
            "Dense fit, test": {
                "x": [0, most],
                "y": [100 * dense["accuracy"]] * 2,
                "mode": "lines",
                "line": {"color": BLUE, "dash": "dash"},
            },
            "Sparse fits, validation": {
                "x": x,
                "y": 100 * sparse["valid_accuracy"],
                "marker": {"color": GREY, "symbol": "x-thin", "line": {"width": 1, "color": GREY}},
            },
            "Sparse fits, test": {
                "x": x,
                "y": 100 * sparse["accuracy"],
                "error_y": error_bars(sparse) | {"width": 0},
                "marker": {"color": GREEN},
                "customdata": sparse[["heads", "sparsity"]],
                "hovertemplate": "%{customdata[0]} heads, λ = %{customdata[1]}: %{y:.1f}%",
            },
            "Short list": {
                "x": chosen["heads"],
                "y": 100 * chosen["accuracy"],
                "marker": {"color": "black", "symbol": "circle-open", "size": 13},
            },
        }
        for label, trace in traces.items():
            panels.add(i, label, **{"mode": "markers"} | trace)
    panels.figure.update_xaxes(range=[-0.03 * most, most])
    panels.figure.update_yaxes(range=[-4, 106])
    text = "Each candidate set, injected hard, with 95% intervals. The short list is chosen on "
    return Chart(panels.finish(), text + "validation accuracy.", path)


def _lists(path: pd.DataFrame) -> Table:
    dense = path[path["sparsity"] == 0].set_index("task")["valid_accuracy"]
    rows = path[path["chosen"]].assign(dense_valid_accuracy=lambda own: own["task"].map(dense))
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "λ": rows["sparsity"].map("{:g}".format).mask(rows["budgeted"], "budget"),
        "Dense (%)": percent(rows["dense_valid_accuracy"]),
        "Short list (%)": percent(rows["valid_accuracy"]),
        "Keeps the share": rows["keeps"].map({True: "yes", False: "no"}),
    }
    return plain_table(
        f"Each task's short list, of the model's {path['heads'].max()} heads, and the validation "
        f"accuracy that chose it. The mean length is {rows['heads'].mean():.1f}. The CSV names the "
        "heads.",
        columns,
        rows,
    )
