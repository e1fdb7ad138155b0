"""This module draws a head's card: its sentences, and a plot of each table that backs them."""

import html
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from site_interp.data.cards import HeadCard, quoted
from site_interp.viz.charts import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, styled
from site_interp.viz.tables import for_plotly

_WIDTH = 900
_LINE = 125  # A line of the summary has at most this many characters.
_LINE_HEIGHT = 18
_ROW_HEIGHT = 235
_ATTENDED_TOKENS = 8


def head_card(card: HeadCard) -> go.Figure:
    """Draw a card from `studies.head_card` or `si.pair_card`, under its summary.

    Every error bar is one standard error.
    """
    titles = ["Where it reads", "What it writes", "What removing it costs", "Its kind"]
    titles.append("Its attention on one prompt")
    titles.append("Its α in every task" if card.alphas is not None else "What it adds directly")
    figure = make_subplots(
        3, 2, subplot_titles=titles, horizontal_spacing=0.2, vertical_spacing=0.13
    )
    figure.update_annotations(font_size=13)
    _draw_reads(figure, card.reads)
    writes = card.writes
    colours = [BLUE if change > 0 else RED for change in writes["change"]]
    title = "Weighted change of log-probability"
    labels = writes["token"].map(quoted)
    _bars(figure, (1, 2), labels, writes["change"], writes["error"], title, colours)
    removal = card.removal
    labels = removal["setting"].map(lambda text: textwrap.fill(text, 28))
    _bars(figure, (2, 1), labels, removal["cost"], removal["error"], card.cost_unit, GREEN)
    kinds = card.kinds
    title = "Score on random text"
    _bars(figure, (2, 2), kinds["kind"], kinds["share"], kinds["error"], title, PINK)
    figure.update_xaxes(range=[0, 1], row=2, col=2)
    most = card.attention.nlargest(_ATTENDED_TOKENS, "weight")
    labels = most["token"].map(quoted) + " at " + most["position"].astype(str)
    title = f"Attention from {card.attention_from}"
    _bars(figure, (3, 1), labels, most["weight"], None, title, ORANGE)
    _draw_last(figure, card)
    return _under_summary(figure, card)


def pair_card(card: HeadCard) -> go.Figure:
    """Draw a card from `si.pair_card`. There is one kind of card, so this is `head_card`."""
    return head_card(card)


def _draw_reads(figure: go.Figure, reads: pd.DataFrame) -> None:
    parts = list(reads.groupby("part", sort=False)["attention"].max().nlargest(7).index)
    for (setting, rows), colour in zip(
        reads.groupby("setting", sort=False), (ORANGE, SKY), strict=False
    ):
        rows = rows.set_index("part").reindex(parts)
        own = {"name": for_plotly(setting), "showlegend": True, "offsetgroup": setting}
        title = "Share of its attention"
        _bars(figure, (1, 1), parts, rows["attention"], rows["error"], title, colour, **own)
    figure.update_xaxes(range=[0, 1.02], row=1, col=1)


def _draw_last(figure: go.Figure, card: HeadCard) -> None:
    if card.alphas is not None:
        alphas = card.alphas.sort_values("alpha", ascending=False)
        colours = [BLUE if task == card.subject else GREY for task in alphas["task"]]
        title = "α in each task's fit"
        _bars(figure, (3, 2), alphas["task"], alphas["alpha"], None, title, colours)
        figure.update_xaxes(range=[0, 1], row=3, col=2)
        figure.update_yaxes(showticklabels=len(alphas) <= 14, row=3, col=2)
    elif card.direct is not None:
        direct = card.direct
        _bars(figure, (3, 2), direct["token"], direct["logit"], direct["error"], "Logit", BLUE)


def _under_summary(figure: go.Figure, card: HeadCard) -> go.Figure:
    # A line must not end inside a quoted token, or between a figure and its error.
    unbroken = re.sub("“[^”]*”| ± ", lambda match: match[0].replace(" ", "\u00a0"), card.summary)
    lines = [for_plotly(line) for line in textwrap.wrap(unbroken, _LINE, break_on_hyphens=False)]
    top = 85 + _LINE_HEIGHT * len(lines)
    corner = {"xref": "paper", "yref": "paper", "x": 0, "y": 1, "xanchor": "left", "yanchor": "top"}
    place = {"xshift": -180, "yshift": top - 40, "showarrow": False, "align": "left"}
    figure.add_annotation(text="<br>".join(lines), font_size=14, **corner, **place)
    about = f"in {card.subject}, {card.fit} fit" if card.fit else f"on {card.subject}"
    title = {"text": for_plotly(f"{card.name} {about}"), "x": 0.012, "y": 1, "pad": {"t": 12}}
    legend = {"orientation": "v", "x": 0.4, "xanchor": "right", "yref": "paper", "y": 0.76}
    legend |= {"yanchor": "bottom", "font": {"size": 11}, "bgcolor": "rgba(0,0,0,0)"}
    margin = {"l": 190, "t": top, "b": 50}
    height = top + 3 * _ROW_HEIGHT + 30
    return styled(
        figure, _WIDTH, height, title=title | {"yanchor": "top"}, margin=margin, legend=legend
    )


def _bars(
    figure: go.Figure,
    place: tuple[int, int],
    labels: Sequence[str],
    values: pd.Series,
    errors: pd.Series | None,
    x_title: str,
    colour: Any,
    **trace: Any,
) -> None:
    """Add horizontal bars to the plot at (row, column). Their labels may repeat."""
    row, col = place
    positions = list(range(len(labels)))
    texts = ["<br>".join(map(for_plotly, label.split("\n"))) for label in labels]
    if errors is not None:
        trace["error_x"] = {"array": errors, "thickness": 1, "width": 2}
    hover = "%{customdata}: %{x:.3f}<extra></extra>"
    trace = {"showlegend": False, "customdata": texts, "hovertemplate": hover} | trace
    figure.add_bar(
        y=positions, x=values, orientation="h", marker_color=colour, row=row, col=col, **trace
    )
    ticks = {"tickvals": positions, "ticktext": texts, "ticks": ""}
    figure.update_yaxes(autorange="reversed", tickfont_size=11, row=row, col=col, **ticks)
    title = {"text": for_plotly(x_title), "font": {"size": 12}, "standoff": 4}
    figure.update_xaxes(title=title, tickfont_size=11, exponentformat="none", row=row, col=col)


def attention_text(tokens: Sequence[str], weights: np.ndarray, query: int = -1) -> str:
    """Return a prompt as HTML. Each token is shaded by its attention, and the query is outlined."""
    spans = []
    waiting = 0.0  # Tokens that hold only the start of a character pass their weight on.
    for place, (token, weight) in enumerate(zip(tokens, weights, strict=True)):
        waiting += weight
        if token:
            shade = min(1, (waiting / max(weights)) ** 0.5)
            outline = ";outline:1px solid #222" if place == query % len(tokens) else ""
            style = f"background:rgba(230,159,0,{shade:.2f}){outline}"
            text = html.escape(token).replace("\n", "↵")
            spans.append(f'<span title="{waiting:.3f}" style="{style}">{text}</span>')
            waiting = 0
    style = "font-family:monospace;white-space:pre-wrap;line-height:1.6;max-width:860px"
    return f'<div style="{style};max-height:16em;overflow:auto;padding:2px">{"".join(spans)}</div>'
