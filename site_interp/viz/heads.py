"""Heads and MLPs: the map of an attribution with its faithfulness, and one head's card."""

import html
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from site_interp.data.heads import SCORE_MEANINGS, HeadCard, PairCard, score_columns, score_title
from site_interp.errors import OptionError
from site_interp.viz.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    colour_bar,
    diverging,
    heatmap,
    styled,
)
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import for_plotly, plain_table

_TABLE_ROWS = 20
_ATTENDED_TOKENS = 8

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
_ABOUT_METRICS = {
    "logit_diff": "the answer's logit less the wrong answer's. Higher is better.",
    "nll": "the answer's cross-entropy. Lower is better.",
    "kl": "the next token's divergence from the clean run's. Lower is better.",
    "later_years": "the probability of later years, less that of the others. Higher is better.",
}
_SIGNED = "A blue component helps the answer, and a red one works against it."
_UNSIGNED = "A darker component matters more, whether it helps the answer or works against it."


def attribution(
    scores: Any,
    curve: pd.DataFrame | None = None,
    *,
    metric: str = "",
    marked: Mapping[tuple[int, int], str] | None = None,
) -> Section:
    """From an `Attribution` or its `to_frame()`, and `faithfulness`.

    `marked` heads get a frame and a note. Scores by position get a head × position map.
    """
    about_pairs = []
    by_position = getattr(scores, "by_position", None)
    if hasattr(scores, "runs") and hasattr(scores, "heads"):
        metric = metric or scores.metric
        about_pairs = [_about_pair(scores.examples.iloc[0]), _about_runs(scores.runs, metric)]
        scores = scores.to_frame()
    if not isinstance(scores, pd.DataFrame) or not {"name", "score", "error"} <= set(scores):
        raise OptionError("viz.attribution takes what si.attribute returns, or its to_frame().")
    method = scores["method"].iloc[0] if "method" in scores else None
    signed = "signed" not in scores or scores["signed"].all()
    has_effects = "effect" in scores and scores["patched"].any()

    title = score_title(method) + (f" ({metric})" if metric and signed else "")
    caption = "Each head's and each MLP's score. The heads set the colours' range."
    if marked:
        caption += " Framed: the published heads."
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
    caption = "The components of highest absolute score."
    tables = {"attribution_top": plain_table(caption, score_columns(top), top)}
    return Section("Which heads do this?", charts, tables, "\n\n".join(paragraphs), "attribution")


def _about_pair(pair: pd.Series) -> str:
    def quoted(text: str) -> str:
        shown = text if len(text) <= 300 else f"{text[:150]} … {text[-150:]}"
        return "“" + shown.replace("\n", "↵") + "”"

    names = {"clean": "Clean", "corrupt": "Corrupt", "answer": "Answer", "wrong": "Wrong answer"}
    lines = [f"{name}: {quoted(pair[field])}" for field, name in names.items() if pair[field]]
    return "\n".join(["The first pair:", *lines, f"Scored: the token {pair['scored']}"])


def _about_runs(runs: pd.DataFrame, metric: str) -> str:
    meaning = _ABOUT_METRICS.get(metric, "a function of your own. Higher is better.")
    sides = [side for side in ("clean", "corrupt") if side in runs]
    means = " and ".join(f"{runs[side].mean():.3f} on {side} runs" for side in sides)
    return f"The metric is {metric}: {meaning} Over {len(runs):,} pairs, its mean is {means}."


def _score_map(
    scores: pd.DataFrame, title: str, marked: Mapping[tuple[int, int], str]
) -> go.Figure:
    """A row a layer: its heads, a gap, and its MLP."""
    heads = int(scores["head"].max()) + 1
    cells = scores.set_index(["layer", scores["head"].fillna(heads).astype(int)])
    notes = cells["name"] + " ± " + cells["error"].map("{:.3f}".format)
    if "effect" in cells:
        effects = cells["effect"].astype(float).map("<br>Exact effect: {:+.3f}".format)
        notes += effects.where(cells["effect"].notna(), "")
    figure = go.Figure()
    figure.add_vline(heads - 0.5, line={"color": "white", "width": 5}, opacity=1)
    outline = {"line": {"color": "#222", "width": 1.5}, "fillcolor": "rgba(0,0,0,0)", "opacity": 1}
    for (layer, head), note in marked.items():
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
    """A row for each of the top heads, by layer, and a column for each position."""
    top = scores.dropna(subset="head").head(_TABLE_ROWS).sort_values(["layer", "head"])
    labels = placed["position"].astype(str) + " " + placed["token"].map(repr)
    matrix = placed.assign(label=labels).pivot(index="name", columns="label", values="score")
    matrix = matrix.loc[top["name"], labels.unique()].rename_axis(index="Head", columns="Position")
    caption = "The top heads' scores at each position, which is shown with the first pair's token."
    chart = heatmap(matrix, title=title, caption=caption, centre=0)
    chart.figure.update_layout(width=260 + max(46 * matrix.shape[1], 300))
    return chart


def _faithfulness_chart(curve: pd.DataFrame) -> Chart:
    figure = go.Figure()
    lines = {"faithfulness": ("This ranking", BLUE), "random": ("Random", GREY)}
    for column, (name, colour) in lines.items():
        if column in curve:
            figure.add_scatter(x=curve["k"], y=curve[column], name=name, line_color=colour)
    hover = "Heads: %{x}<br>Faithfulness: %{y:.2f}"
    figure.update_traces(mode="lines+markers", hovertemplate=hover)
    figure.update_xaxes(title="Heads kept").update_yaxes(title="Faithfulness", showgrid=True)
    caption = "The share of the metric that is kept when only the top heads are left."
    return Chart(styled(figure, 600, 380), caption, curve)


def card_figure(card: HeadCard | PairCard) -> go.Figure:
    return head_card(card) if isinstance(card, HeadCard) else pair_card(card)


def head_card(card: HeadCard) -> go.Figure:
    """From `studies.head_card`: four plots of one head."""
    titles = [
        "α in every task",
        f"Attends to, in a {card.shots}-shot prompt",
        "Its embedding promotes",
        "Probability of the right first token",
    ]
    figure = make_subplots(
        2, 2, subplot_titles=titles, horizontal_spacing=0.26, vertical_spacing=0.2
    )
    alphas = card.alphas.sort_values("alpha", ascending=False)
    colours = [BLUE if task == card.task else GREY for task in alphas["task"]]
    _bars(figure, (1, 1), alphas["task"], alphas["alpha"], marker_color=colours)
    _attention_bars(figure, (1, 2), card)
    tokens = card.promoted["token"].map(repr)
    _bars(figure, (2, 1), tokens, card.promoted["logit"], "Logit", marker_color=PINK)
    removal = card.removal
    colours = [GREY if removed else GREEN for removed in removal["removed"]]
    shown = {"texttemplate": "%{x:.3f}", "textposition": "auto", "marker_color": colours}
    title = f"Mean of {removal['n'].iloc[0]} validation items"
    _bars(figure, (2, 2), removal["setting"], removal["probability"], title, **shown)
    figure.update_layout(xaxis_range=[0, 1], xaxis4_range=[0, 1])
    for trace, name in zip(figure.data, ("α", "Attention", "Logit", "Probability"), strict=True):
        trace.hovertemplate = name + ": %{x:.3f}<extra></extra>"
    height = 170 + 2 * max(170, 14 * len(alphas))
    title = for_plotly(f"{card.name} in {card.task}, {card.fit} fit")
    return _styled_card(figure, height, title=title, margin={"l": 150, "t": 70, "b": 50})


def pair_card(card: PairCard) -> go.Figure:
    """From `si.pair_card`: three plots of one head."""
    titles = ["Attends to", "Adds directly to the logit of", "Acts as a head of this kind"]
    figure = make_subplots(1, 3, subplot_titles=titles, horizontal_spacing=0.15)
    _attention_bars(figure, (1, 1), card)
    shown = {"texttemplate": "%{x:.2f}", "textposition": "auto"}
    direct = card.direct
    title = f"Mean of {direct['n'].iloc[0]} pairs"
    _bars(figure, (1, 2), direct["token"], direct["logit"], title, marker_color=PINK, **shown)
    kinds = card.kinds
    title = "Share of its attention"
    _bars(figure, (1, 3), kinds["kind"], kinds["share"], title, marker_color=GREEN, **shown)
    figure.update_layout(xaxis3_range=[0, 1])
    figure.update_traces(hovertemplate="%{x:.3f}<extra></extra>")
    title = f"{card.name} on {card.pairs}: {card.score:+.3f} ± {card.error:.3f} ({card.scored_by})"
    if not math.isnan(card.effect) and card.effect != card.score:
        title += f"; exact effect {card.effect:+.3f}"
    figure.update_layout(title_text=for_plotly(title), title_font_size=15)
    return _styled_card(figure, 310, margin={"l": 110, "t": 75, "b": 50})


def _styled_card(figure: go.Figure, height: int, **layout: Any) -> go.Figure:
    figure.update_annotations(font_size=13)
    return styled(figure, 860, height, showlegend=False, **layout)


def _attention_bars(figure: go.Figure, place: tuple[int, int], card: HeadCard | PairCard) -> None:
    most = card.attention.nlargest(_ATTENDED_TOKENS, "weight")
    labels = most["token"].map(repr) + " at " + most["position"].astype(str)
    origin = card.attention_from if isinstance(card, PairCard) else "the last token"
    title = for_plotly(f"Attention from {origin}")
    _bars(figure, place, labels, most["weight"], title, marker_color=ORANGE)


def _bars(
    figure: go.Figure,
    place: tuple[int, int],
    labels: pd.Series,
    values: pd.Series,
    x_title: str = "",
    **trace: Any,
) -> None:
    """Horizontal bars in the plot at (row, column). Labels may repeat."""
    row, col = place
    positions = list(range(len(labels)))
    figure.add_bar(y=positions, x=values, orientation="h", row=row, col=col, **trace)
    ticks = {"tickvals": positions, "ticktext": list(map(for_plotly, labels)), "ticks": ""}
    figure.update_yaxes(autorange="reversed", tickfont_size=11, row=row, col=col, **ticks)
    if x_title:
        figure.update_xaxes(title=x_title, title_font_size=12, row=row, col=col)


def attention_text(card: HeadCard | PairCard) -> str:
    """The card's prompt as HTML, with each token shaded by the attention that it gets."""
    strength = (card.attention["weight"] / card.attention["weight"].max()) ** 0.5
    spans = [
        f'<span title="{row.weight:.3f}" style="background:rgba(230,159,0,{shade:.2f})">'
        f"{html.escape(row.token).replace(chr(10), '↵')}</span>"
        for row, shade in zip(card.attention.itertuples(), strength, strict=True)
    ]
    style = "font-family:monospace;white-space:pre-wrap;line-height:1.6;max-width:860px"
    return f'<div style="{style};max-height:16em;overflow:auto">{"".join(spans)}</div>'
