"""This module draws an attribution as a map of heads and MLPs, with its faithfulness."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from site_interp.data.heads import (
    SCORE_MEANINGS,
    about_metric,
    parse_head,
    score_columns,
    score_title,
)
from site_interp.display import shortened
from site_interp.errors import OptionError
from site_interp.viz.charts import (
    BLUE,
    GREY,
    colour_bar,
    diverging,
    heatmap,
    styled,
)
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import for_plotly, plain_table

_TABLE_ROWS = 20

_ABOUT_SCORES = """\
Each attention head and each MLP was scored by how much it matters to the answer. That is found \
from pairs of prompts: a clean one, on which the model gives the answer, and a corrupt one, on \
which it does not. To replace a component is to give it, in the run on one prompt, the output that \
it has on the other (or its mean, or zero, under those ablations). {colours} L9H6 is head 6 of \
layer 9, counted from 0, and ± gives the standard error over the pairs."""
_ABOUT_FAITHFULNESS = """\
Faithfulness tests the ranking: the top heads are kept, and all other heads are replaced. At 1 \
the metric is as in the whole model, and at 0 as with every head replaced. A good ranking rises \
long before a random one. It can pass 1, because some heads work against the answer."""
_SIGNED = "A blue component helps the answer, and a red one works against it."
_UNSIGNED = "A darker component matters more, whether it helps the answer or works against it."


def attribution(
    scores: Any,
    curve: pd.DataFrame | None = None,
    *,
    metric: str = "",
    marked: Mapping[Any, str] | None = None,
    marked_by: str = "",
) -> Section:
    """Draw an attribution as a map of all heads and MLPs, with a table of the highest ones.

    An attribution with scores by position also gets a head × position map.

    Args:
        scores: An `Attribution`, or its `to_frame()`.
        curve: What `si.faithfulness` returns, which is drawn too.
        metric: The metric's name for the titles. An `Attribution` knows its own.
        marked: A note for some heads, such as their published role. Those heads get a frame.
        marked_by: Where those notes come from, for the caption.
    """
    about_pairs = []
    over = ""
    by_position = getattr(scores, "by_position", None)
    if hasattr(scores, "runs") and hasattr(scores, "heads"):
        metric = metric or scores.metric
        over = f" over {len(scores.runs):,} pairs"
        about_pairs = [about_pair(scores.examples.iloc[0]), _about_runs(scores.runs, metric)]
        about_pairs += [scores.rounding] if scores.rounding else []
        scores = scores.to_frame()
    if not isinstance(scores, pd.DataFrame) or not {"name", "score", "error"} <= set(scores):
        raise OptionError("viz.attribution takes what si.attribute returns, or its to_frame().")
    method = scores["method"].iloc[0] if "method" in scores else None
    signed = "signed" not in scores or scores["signed"].all()
    has_effects = "effect" in scores and scores["patched"].any()

    title = score_title(method) + (f" ({metric})" if metric and signed else "")
    caption = "The map shows each head's and each MLP's score. The heads set the colours' range."
    if marked:
        caption += f" The framed heads are marked{f' by {marked_by}' if marked_by else ''}."
    charts = {"attribution": Chart(_score_map(scores, title, marked or {}), caption, scores)}
    if by_position is not None:
        charts["attribution_by_position"] = _position_chart(by_position, scores, title)
    paragraphs = [_ABOUT_SCORES.format(colours=_SIGNED if signed else _UNSIGNED), *about_pairs]
    for shown in dict.fromkeys([method, "patch" if has_effects else None]):
        if shown:
            paragraphs.append(f"{score_title(shown)}: {SCORE_MEANINGS[shown]}")
    if curve is not None:
        charts["attribution_faithfulness"] = _faithfulness_chart(curve)
        paragraphs.append(_ABOUT_FAITHFULNESS)
    top = (scores[scores["patched"]] if has_effects else scores).head(_TABLE_ROWS)
    by = f", by {metric}" if metric else ""
    caption = (
        f"These are the components of highest absolute score{by}{over}. ± gives the standard "
        "error over the pairs."
    )
    tables = {"attribution_top": plain_table(caption, score_columns(top), top)}
    return Section("Which heads do this?", charts, tables, "\n\n".join(paragraphs), "attribution")


def about_pair(pair: pd.Series) -> str:
    """Return the text that shows a row of `Attribution.examples` on a page."""

    def quoted(text: str) -> str:
        shown = text if len(text) <= 300 else f"{text[:150]} … {text[-150:]}"
        return "“" + shown.replace("\n", "↵") + "”"

    names = {"clean": "Clean", "corrupt": "Corrupt", "answer": "Answer", "wrong": "Wrong answer"}
    lines = [f"{name}: {quoted(pair[field])}" for field, name in names.items() if pair[field]]
    if pair["scored"]:
        lines.append(f"Scored: {pair['scored']}")
    return "\n".join(["The first pair:", *lines])


def _about_runs(runs: pd.DataFrame, metric: str) -> str:
    sides = [side for side in ("clean", "corrupt") if side in runs]
    means = " and ".join(f"{runs[side].mean():.3f} on {side} runs" for side in sides)
    return f"{about_metric(metric)} Over {len(runs):,} pairs, its mean is {means}."


def _score_map(scores: pd.DataFrame, title: str, marked: Mapping[Any, str]) -> go.Figure:
    """Draw a row for each layer, which holds its heads, a gap, and its MLP."""
    heads = int(scores["head"].max()) + 1
    cells = scores.set_index(["layer", scores["head"].fillna(heads).astype(int)])
    notes = cells["name"] + " ± " + cells["error"].map("{:.3f}".format)
    if "effect" in cells:
        effects = cells["effect"].astype(float).map("<br>Exact effect: {:+.3f}".format)
        notes += effects.where(cells["effect"].notna(), "")
    figure = go.Figure()
    figure.add_vline(heads - 0.5, line={"color": "white", "width": 5}, opacity=1)
    outline = {"line": {"color": "#222", "width": 1.5}, "fillcolor": "rgba(0,0,0,0)", "opacity": 1}
    for name, note in marked.items():
        layer, head = parse_head(name, scores["layer"].nunique(), heads)
        notes.loc[layer, head] += f" ({for_plotly(note)})"
        sides = {"x0": head - 0.46, "x1": head + 0.46, "y0": layer - 0.46, "y1": layer + 0.46}
        figure.add_shape(type="rect", **sides, **outline)
    figure.add_heatmap(
        z=cells["score"].unstack().to_numpy(),
        text=notes.unstack().to_numpy(),
        colorbar=colour_bar(title),
        hovertemplate="%{z:+.3f}<br>%{text}<extra></extra>",
        **diverging(scores["score"][scores["head"].notna()].abs().max()),
    )
    axis = {"ticks": "", "showline": False}
    columns = [*range(heads), "MLP"]
    figure.update_xaxes(title="Head", tickvals=list(range(heads + 1)), ticktext=columns, **axis)
    figure.update_yaxes(title="Layer", dtick=1, autorange="reversed", **axis)
    layers = scores["layer"].nunique()
    side = 32 if max(heads, layers) <= 16 else 20
    return styled(figure, max(420, 190 + side * (heads + 1)), max(260, 95 + side * layers))


def _position_chart(placed: pd.DataFrame, scores: pd.DataFrame, title: str) -> Chart:
    """Draw a row for each of the top heads, by layer, and a column for each position."""
    top = scores.dropna(subset="head").head(_TABLE_ROWS).sort_values(["layer", "head"])
    tokens = placed["token"].map(lambda token: repr(shortened(token, 12)))
    labels = placed["position"].astype(str) + " " + tokens
    matrix = placed.assign(label=labels).pivot(index="name", columns="label", values="score")
    matrix = matrix.loc[top["name"], labels.unique()].rename_axis(index="Head", columns="Position")
    caption = "The map shows the top heads' scores at each position. Its labels quote one pair."
    chart = heatmap(matrix, title=title, caption=caption, centre=0)
    chart.figure.update_layout(width=260 + max(46 * matrix.shape[1], 300))
    return chart


def _faithfulness_chart(curve: pd.DataFrame) -> Chart:
    figure = go.Figure()
    figure.add_scatter(x=curve["k"], y=curve["faithfulness"], name="This ranking", line_color=BLUE)
    figure.update_traces(error_y={"array": curve["error"], "thickness": 1, "width": 3})
    if "random" in curve:
        figure.add_scatter(x=curve["k"], y=curve["random"], name="Random", line_color=GREY)
    hover = "Heads: %{x}<br>Faithfulness: %{y:.2f}"
    figure.update_traces(mode="lines+markers", hovertemplate=hover)
    figure.update_xaxes(title="Heads kept").update_yaxes(title="Faithfulness", showgrid=True)
    caption = (
        "Faithfulness is the share of the metric that is kept when only the top heads are left. "
        "The bars give its standard error over the pairs."
    )
    return Chart(styled(figure, 600, 380), caption, curve)
