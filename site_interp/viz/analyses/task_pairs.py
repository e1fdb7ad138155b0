"""Drawing the results of `studies/task_pairs.py`."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy.cluster import hierarchy

from site_interp.viz.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    styled,
    task_grid,
    tick_step,
    write_values,
)
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import for_plotly, plain_table

_VERDICT_MARKERS = {
    "shared": (GREEN, "square"),
    "first only": (BLUE, "triangle-up"),
    "second only": (ORANGE, "triangle-down"),
    "unsettled": (GREY, "circle-open"),
}
_ABOUT_SHARED = """\
The sparse fit that gave each task's short list of heads was repeated with several seeds. The \
first chart shows the heads of two tasks by layer. It marks the heads that both tasks use, the \
heads that only one task uses, and the heads that the seeds leave unsettled.

The heatmap gives the overlap of every pair of tasks as Cohen's κ, which is 1 for the same heads \
and 0 for an overlap by chance. Compare each cell with the diagonal, which shows how well a \
task's own seeds agree."""


def draw_compare_tasks(pair: pd.DataFrame, overlap: pd.DataFrame | None = None) -> Section:
    """Return a section with two tasks' shared and distinct heads, and the overlap of all tasks.

    `pair` is the result of `studies.compare_tasks`. The optional `overlap` is the result of
    `studies.task_overlap`.
    """
    charts = {}
    tables = {}
    if len(pair):
        first, second, seeds = pair[["first", "second", "seeds"]].iloc[0]
        labels = {"first only": f"{first} only", "second only": f"{second} only"}
        text = (
            f"Each head was chosen for {first} or {second} by at least one of {seeds} seeds. A "
            "head is assigned to one task only if the two tasks' counts of seeds differ by more "
            "than noise (Fisher's exact test, at the 5% level)."
        )
        charts["task_pair_map"] = Chart(_verdict_map(pair, labels), text, pair)
        rows = pair[pair["verdict"] != "unsettled"].sort_values("verdict", kind="stable")
        columns = {"Head": rows["name"], "Verdict": rows["verdict"].replace(labels)}
        columns |= {f"Seeds, {first}": rows["in_first"], f"Seeds, {second}": rows["in_second"]}
        tables["task_pair"] = plain_table(text, columns, rows, text_columns=2)
    if overlap is not None and len(overlap):
        text = (
            "Each cell is Cohen's κ between the heads chosen for two tasks, as a mean over pairs "
            "of seeds. The diagonal is the κ between one task's own seeds, so it shows the noise "
            "of seeds."
        )
        matrix = overlap.pivot(index="task", columns="other", values="kappa")
        charts["task_overlap"] = _clustered_chart(matrix, "κ", text)
    return Section("Shared and distinct heads", charts, tables, _ABOUT_SHARED, "compare_tasks")


def _verdict_map(pair: pd.DataFrame, labels: dict[str, str]) -> go.Figure:
    figure = go.Figure()
    for verdict, (colour, symbol) in _VERDICT_MARKERS.items():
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
    layers, heads = pair[["layer", "head"]].max() + 1
    figure.update_xaxes(title="Layer", range=[-0.7, layers - 0.3], dtick=tick_step(layers))
    figure.update_yaxes(title="Head", range=[-0.7, heads - 0.3], dtick=tick_step(heads))
    return styled(figure, 820, 380, showlegend=True)


def _clustered_chart(matrix: pd.DataFrame, title: str, caption: str) -> Chart:
    """Return a heatmap whose tasks are ordered by average linkage on 1 − similarity."""
    if len(matrix) > 2:
        distances = 1 - matrix.fillna(0).to_numpy()[np.triu_indices(len(matrix), 1)]
        tree = hierarchy.linkage(distances.clip(min=0), "average", optimal_ordering=True)
        order = hierarchy.leaves_list(tree)
        matrix = matrix.iloc[order, order]
    hover = "Tasks: %{y} and %{x}<br>" + title + ": %{z:.2f}<extra></extra>"
    figure = task_grid(matrix, title, hovertemplate=hover)
    if len(matrix) <= 12:
        write_values(figure, "{:.2f}")
    return Chart(figure, caption, matrix.reset_index(allow_duplicates=True))


_ABOUT_SIMILARITY = """\
The heatmap shows the correlation between two tasks' α's, with similar tasks placed together. The \
scatter plot asks whether that correlation predicts transfer, which is how well a task does with \
the other task's α. If the points rise to the right, with Spearman's ρ near 1, then tasks with \
similar α's can use each other's α. A p-value above 0.05 in Mantel's permutation test means that \
chance could give the pattern."""


def draw_task_similarity(scores: pd.DataFrame, prediction: pd.DataFrame) -> Section:
    """Return a section with a heatmap of the tasks' similarity, and a plot of transfer against it.

    `scores` is the result of `studies.task_similarity`, and `prediction` is the result of
    `studies.predicts_transfer(scores)`.
    """
    matrix = scores.pivot(index="task", columns="alpha_from", values="similarity")
    apart = matrix.mask(np.eye(len(matrix), dtype=bool))
    text = (
        "Each cell is the correlation between two tasks' α's. The tasks are ordered by "
        "clustering, and the diagonal is left out."
    )
    charts = {"task_similarity": _clustered_chart(apart, "Correlation", text)}
    pairs = scores[scores["task"] != scores["alpha_from"]].dropna(subset=["relative", "similarity"])
    if len(pairs):
        charts["similarity_and_transfer"] = _transfer_scatter(pairs, prediction.iloc[0])
    return Section("Tasks with similar α's", charts, text=_ABOUT_SIMILARITY, name="task_similarity")


def _transfer_scatter(pairs: pd.DataFrame, prediction: pd.Series) -> Chart:
    figure = go.Figure().add_scatter(
        x=pairs["similarity"],
        y=100 * pairs["relative"],
        mode="markers",
        marker={"color": BLUE, "opacity": 0.6 if len(pairs) < 500 else 0.25, "size": 6},
        text=(pairs["task"] + ", with the α of " + pairs["alpha_from"]).map(for_plotly),
        hovertemplate="%{text}<br>Correlation: %{x:.2f}<br>Transfer: %{y:.0f}%<extra></extra>",
    )
    figure.update_xaxes(title="Correlation of the two tasks' α's")
    figure.update_yaxes(title="Transfer (% of the task's own accuracy)")
    found = "too few pairs for a correlation"
    if pd.notna(prediction["rho"]):
        found = f"Spearman's ρ = {prediction['rho']:.2f}, Mantel p = {prediction['p']:.2g}"
    title = {"text": f"{prediction['pairs']:.0f} pairs: {found}", "font_size": 14}
    data = pairs[["task", "alpha_from", "similarity", "relative"]]
    caption = "Each point is one task, evaluated with another task's α."
    return Chart(styled(figure, 620, 440, title=title), caption, data)
