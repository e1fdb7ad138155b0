"""Methods' accuracies as grouped bars."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from site_interp.viz.escaping import for_plotly
from site_interp.viz.style import colours, error_bars, styled

_TITLES = {"accuracy": "Accuracy (%)", "exact_accuracy": "Exact accuracy (%)"}


def method_bars(rows: pd.DataFrame, labels: pd.Series) -> go.Figure:
    """A group of bars for each label, and a bar for each method. Exact accuracy goes below."""
    metrics = [metric for metric in _TITLES if metric in rows]
    figure = make_subplots(len(metrics), 1, vertical_spacing=0.1)
    groups = list(labels.unique())
    methods = colours(rows["method"])
    width = 0.8 / len(methods)
    for row, metric in enumerate(metrics, start=1):
        for i, (method, colour) in enumerate(methods.items()):
            scores = rows[rows["method"] == method]
            x = labels[scores.index].map(groups.index) + (i - (len(methods) - 1) / 2) * width
            y = 100 * scores[metric]
            errors = error_bars(scores, metric)
            bars = go.Bar(
                x=x,
                y=y,
                width=width,
                name=for_plotly(method),
                legendgroup=method,
                showlegend=row == 1,
                marker_color=colour,
                error_y=errors,
                customdata=scores["n"],
                hovertemplate=f"{_TITLES[metric]}: %{{y:.1f}}<br>Test items: %{{customdata}}",
            )
            values = go.Scatter(
                x=x,
                y=(y + errors["array"]).fillna(0),
                text=["failed" if pd.isna(value) else f"{value:.1f}" for value in y],
                mode="text",
                textposition="top center",
                legendgroup=method,
                showlegend=False,
                hoverinfo="skip",
                cliponaxis=False,
            )
            figure.add_traces([bars, values], rows=row, cols=1)
        figure.update_yaxes(title=_TITLES[metric], range=[0, 108], showgrid=True, row=row)
    ticks = {"tickvals": list(range(len(groups))), "ticktext": list(map(for_plotly, groups))}
    figure.update_xaxes(range=[-0.5, len(groups) - 0.5], **ticks)
    wide = max(520, 120 * len(methods), 120 + len(groups) * max(190, 48 * len(methods)))
    return styled(figure, wide, 130 + 220 * len(metrics), barmode="overlay")
