"""Two tasks' heads side by side, and all tasks by likeness."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy.cluster import hierarchy

from site_interp.viz.escaping import for_plotly
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import BLUE, GREEN, GREY, ORANGE, SCALE, styled, write_values
from site_interp.viz.tables import plain_table
from site_interp.viz.transfer import task_grid

_VERDICTS = {
    "shared": (GREEN, "square"),
    "first only": (BLUE, "triangle-up"),
    "second only": (ORANGE, "triangle-down"),
    "unsettled": (GREY, "circle-open"),
}
_SHARED = """\
Each task's short list of heads was found again with several seeds. The first chart places the \
heads of two tasks, and marks those that both use, those that one uses, and those that the seeds \
leave unsettled.

The heatmap does this for all pairs, as Cohen's κ: 1 for the same heads, and 0 for chance. \
Compare a cell with the diagonal, which is how well a task agrees with itself."""
_SIMILAR = """\
The heatmap is the correlation between two tasks' α's, with like tasks placed together. The \
scatter asks whether that predicts transfer. Points that rise to the right, with Spearman's ρ \
near 1, would mean that tasks with like α's can use each other's. A Mantel p above 0.05 means \
that chance could give the pattern."""


def compare_tasks(pair: pd.DataFrame, overlap: pd.DataFrame | None = None) -> Section:
    """From `studies.compare_tasks` and, if given, `studies.task_overlap`."""
    charts = {}
    tables = {}
    if len(pair):
        first, second, seeds = pair[["first", "second", "seeds"]].iloc[0]
        labels = {"first only": f"{first} only", "second only": f"{second} only"}
        text = (
            f"Heads that any of {seeds} seeds chose for {first} or {second}. A head is one task's "
            "only where the counts differ by more than seed noise (Fisher's test, at 5%)."
        )
        charts["task_pair_map"] = Chart(_pair(pair, labels), text, pair)
        rows = pair[pair["verdict"] != "unsettled"].sort_values("verdict", kind="stable")
        columns = {"Head": rows["name"], "Verdict": rows["verdict"].replace(labels)}
        columns |= {f"Seeds, {first}": rows["in_first"], f"Seeds, {second}": rows["in_second"]}
        tables["task_pair"] = plain_table(text, columns, rows, text_columns=2)
    if overlap is not None and len(overlap):
        text = (
            "Cohen's κ between the heads chosen for two tasks, as a mean over pairs of seeds. The "
            "diagonal is the κ between one task's seeds, and so shows the seed noise."
        )
        matrix = overlap.pivot(index="task", columns="other", values="kappa")
        charts["task_overlap"] = _clustered(matrix, "κ", text)
    return Section("Shared and distinct heads", charts, tables, _SHARED, "compare_tasks")


def task_similarity(scores: pd.DataFrame, prediction: pd.DataFrame) -> Section:
    """From `studies.task_similarity`, and `studies.predicts_transfer` of that."""
    matrix = scores.pivot(index="task", columns="alpha_from", values="similarity")
    apart = matrix.mask(np.eye(len(matrix), dtype=bool))
    text = "The correlation of two tasks' α's, clustered. The diagonal is left out."
    charts = {"task_similarity": _clustered(apart, "Correlation", text)}
    pairs = scores[scores["task"] != scores["alpha_from"]].dropna(subset=["relative", "similarity"])
    if len(pairs):
        charts["similarity_and_transfer"] = _scatter(pairs, prediction.iloc[0])
    return Section("Tasks with like α's", charts, text=_SIMILAR, name="task_similarity")


def _pair(pair: pd.DataFrame, labels: dict[str, str]) -> go.Figure:
    figure = go.Figure()
    for verdict, (colour, symbol) in _VERDICTS.items():
        heads = pair[pair["verdict"] == verdict]
        figure.add_scatter(
            x=heads["layer"],
            y=heads["head"],
            mode="markers",
            name=f"{for_plotly(labels.get(verdict, verdict))} ({len(heads)})",
            marker={"color": colour, "symbol": symbol, "size": 7 if colour == GREY else 14},
            customdata=heads[["in_first", "in_second"]],
            hovertemplate="Head: L%{x}H%{y}<br>Seeds, first task: %{customdata[0]}<br>"
            "Seeds, second task: %{customdata[1]}<extra></extra>",
        )
    figure.update_xaxes(title="Layer", range=[-0.7, pair["layer"].max() + 0.7], tickformat="d")
    figure.update_yaxes(title="Head", range=[-0.7, pair["head"].max() + 0.7], tickformat="d")
    return styled(figure, 820, 380, showlegend=True)


def _clustered(matrix: pd.DataFrame, title: str, caption: str) -> Chart:
    """Average linkage on 1 − likeness."""
    if len(matrix) > 2:
        distances = 1 - matrix.fillna(0).to_numpy()[np.triu_indices(len(matrix), 1)]
        tree = hierarchy.linkage(distances.clip(min=0), "average", optimal_ordering=True)
        order = hierarchy.leaves_list(tree)
        matrix = matrix.iloc[order, order]
    heatmap = go.Heatmap(
        z=matrix.to_numpy(),
        colorscale=SCALE,
        hovertemplate="Tasks: %{y} and %{x}<br>" + title + ": %{z:.2f}<extra></extra>",
    )
    figure = task_grid(heatmap, list(matrix.index), title)
    if len(matrix) <= 12:
        write_values(figure, "{:.2f}")
    return Chart(figure, caption, matrix.reset_index(allow_duplicates=True))


def _scatter(pairs: pd.DataFrame, prediction: pd.Series) -> Chart:
    figure = go.Figure(
        go.Scatter(
            x=pairs["similarity"],
            y=100 * pairs["relative"],
            mode="markers",
            marker={"color": BLUE, "opacity": 0.6 if len(pairs) < 500 else 0.25, "size": 6},
            text=(pairs["task"] + ", with the α of " + pairs["alpha_from"]).map(for_plotly),
            hovertemplate="%{text}<br>Correlation: %{x:.2f}<br>Transfer: %{y:.0f}%<extra></extra>",
        )
    )
    figure.update_xaxes(title="Correlation of the two tasks' α's")
    figure.update_yaxes(title="Transfer (% of the task's own accuracy)")
    found = "too few pairs for a correlation"
    if pd.notna(prediction["rho"]):
        found = f"Spearman's ρ = {prediction['rho']:.2f}, Mantel p = {prediction['p']:.2g}"
    title = {"text": f"{prediction['pairs']:.0f} pairs: {found}", "font_size": 14}
    data = pairs[["task", "alpha_from", "similarity", "relative"]]
    caption = "A point is one task evaluated with another's α."
    return Chart(styled(figure, 620, 440, title=title), caption, data)
