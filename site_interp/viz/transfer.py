"""The transfer heatmap in its four views, from the rows of `studies.cross_task`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy.cluster import hierarchy

from site_interp.viz.charts import diverging, task_grid, write_values
from site_interp.viz.section import Chart
from site_interp.viz.tables import for_plotly, interval_columns

CONTROL = "α = 0.5 (control)"
_TITLES = {
    "accuracy": "Accuracy (%)",
    "exact_accuracy": "Exact accuracy (%)",
    "relative": "% of the task's own accuracy",
    "gain": "Gain over the control (points)",
}
_CAPTIONS = {
    "accuracy": ". A grey cell failed or has no fair test.",
    "exact_accuracy": ", by exact match. A grey cell failed or has no fair test.",
    "relative": (
        ", as a share of the diagonal. The colours stop at 100%. A grey cell failed or has no fair "
        "test, or its task scores zero with its own α."
    ),
    "gain": (
        ", less its accuracy with α = 0.5. A cell is coloured only if its gain is beyond noise, at "
        "a false discovery rate of 5%. A grey cell failed or has no fair test."
    ),
}


def task_matrix(
    scores: pd.DataFrame, column: str, names: Sequence[str], donors: Sequence[str] = ()
) -> pd.DataFrame:
    """Return a column of `cross_task` as [task, alpha_from]. The donors default to the tasks."""
    matrix = scores.pivot(index="task", columns="alpha_from", values=column)
    return matrix.loc[names, donors or names]


def transfer_chart(scores: pd.DataFrame, column: str, names: list[str]) -> Chart:
    """Draw the heatmap of the column `accuracy`, `exact_accuracy`, `relative` or `gain`."""
    donors = names
    if "control" in scores and column != "gain":
        scores = pd.concat([scores, _control_cells(scores)], ignore_index=True)
        donors = [*names, CONTROL]

    def grid(name: str) -> pd.DataFrame:
        return task_matrix(scores, name, names, donors)

    matrix = grid(column)
    shown = 100 * matrix
    colours: dict[str, Any] = {"zmin": 0, "zmax": 100}
    if column == "gain":
        shown = shown.where(grid("signal") | shown.isna(), 0)
        colours = diverging(100)
    figure = task_grid(shown, _TITLES[column])
    hover, details = _hover(scores, column)
    numbers = np.dstack([grid(name).to_numpy(np.float32) for name in details])
    figure.update_traces(colours, customdata=numbers, hovertemplate=hover)
    if "signal" in scores and column != "exact_accuracy":
        verdicts = {True: "beyond noise", False: "within noise"}
        figure.update_traces(text=grid("signal").map(lambda x: verdicts.get(x, "none")).to_numpy())
    if len(names) <= 15:
        write_values(figure, "{:z.0f}", 100 * matrix.to_numpy(float))
    if donors != names:
        figure.add_vline(x=len(names) - 0.5, line={"color": "white", "width": 4}, opacity=1)
    figure.update_layout(xaxis_title="α from", yaxis_title="Task evaluated")
    caption = "Each task (row) with its own embedding and another task's α (column)"
    return Chart(figure, caption + _CAPTIONS[column], matrix.reset_index(allow_duplicates=True))


def _control_cells(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each task's control as a row like a cell's. A control has no gain over itself."""
    own = scores[scores["task"] == scores["alpha_from"]]
    return own[["task", "n", "control", "exact_control"]].assign(
        alpha_from=CONTROL,
        accuracy=own["control"],
        low=own["control_low"],
        high=own["control_high"],
        exact_accuracy=own["exact_control"],
        exact_low=own["exact_control_low"],
        exact_high=own["exact_control_high"],
        relative=own["control"] / own["accuracy"].where(own["accuracy"] > 0),
        gain=0.0,
        gain_low=0.0,
        gain_high=0.0,
    )


def _hover(scores: pd.DataFrame, column: str) -> tuple[str, list[str]]:
    """Return the template of a cell's hover, and the columns that fill it in."""
    details: list[str] = []

    def number(name: str, form: str = ".1%") -> str:
        details.append(name)
        return f"%{{customdata[{len(details) - 1}]:{form}}}"

    def with_interval(name: str) -> str:
        low, high = interval_columns(name)
        return f"{number(name)} (95% interval: {number(low)} to {number(high)})"

    lines = ["Task: %{y}", "α from: %{x}"]
    if column == "relative":
        lines.append("Share of its accuracy with its own α: %{z:.0f}%")
    if column == "exact_accuracy":
        lines.append(f"Exact accuracy: {with_interval(column)}")
        if "exact_control" in scores:
            lines.append(f"Control: {number('exact_control')}")
    else:
        lines.append(f"Accuracy: {with_interval('accuracy')}")
        if "control" in scores:
            lines += [f"Control: {number('control')}", f"Gain: {with_interval('gain')}"]
            lines.append("Test of the gain: %{text}")
    lines.append(f"Test items: {number('n', 'd')}")
    return "<br>".join(lines) + "<extra></extra>", details


def cluster_order(scores: pd.DataFrame, names: list[str]) -> list[str]:
    """Order the tasks so that neighbours take α from, and give α to, the same tasks."""
    if len(names) < 3:
        return names
    relative = task_matrix(scores, "relative", names)
    values = relative.fillna(0).clip(upper=1).to_numpy()
    tree = hierarchy.linkage(np.hstack([values, values.T]), "ward", optimal_ordering=True)
    return list(relative.index[hierarchy.leaves_list(tree)])


def mark_kinds(figure: go.Figure, kinds: pd.Series) -> None:
    start = -0.5
    for kind, count in kinds.groupby(kinds, sort=False).size().items():
        where = {"x": start + count / 2, "y": 1, "yref": "paper", "yanchor": "bottom"}
        figure.add_annotation(text=for_plotly(kind), showarrow=False, **where)
        if start > 0:
            line = {"line": {"color": "white", "width": 2}, "opacity": 1}
            figure.add_hline(y=start, **line).add_vline(x=start, **line)
        start += count
