"""An attribution: the map of its scores, its top components and its faithfulness."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from site_interp.viz.escaping import for_plotly
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import BLUE, GREY, styled
from site_interp.viz.tables import plain_table

_SHOWN = 20
_TEXT = """\
Each attention head and each MLP was scored by how much it matters to the answer. Its output on \
the clean prompt was replaced, and the change in the metric was measured or estimated. {colours} \
L9H6 is head 6 of layer 9, counted from 0.

Faithfulness tests the ranking: the top heads are kept, and all other heads are replaced. At 1 \
the metric is as in the whole model, and at 0 as with every head replaced. A good ranking rises \
long before a random one. It can pass 1, because some heads work against the answer."""
_COLOURS = {
    True: "A blue component helps the answer, and a red one works against it.",
    False: "A darker component matters more, whether it helps the answer or works against it.",
}


def attribution(
    scores: pd.DataFrame,
    curve: pd.DataFrame | None = None,
    *,
    metric: str = "",
    marked: Mapping[tuple[int, int], str] | None = None,
) -> Section:
    """From `Attribution.to_frame()` and `faithfulness`. `marked` heads get a frame and a note."""
    signed = "signed" not in scores or bool(scores["signed"].all())
    unit = " (unsigned)" if not signed else f" ({metric})" if metric else ""
    caption = "Each head's and each MLP's score. The heads set the colours' range."
    caption += " Framed: the published heads." * bool(marked)
    charts = {"attribution": Chart(_map(scores, f"Score{unit}", marked or {}), caption, scores)}
    if curve is not None:
        caption = "The share of the metric that is kept when only the top heads are left."
        charts["attribution_faithfulness"] = Chart(_curve(curve), caption, curve)
    top = scores.head(_SHOWN)
    columns = {
        "Component": top["name"],
        f"Score{unit}": top["score"].map(("{:+.3f}" if signed else "{:.3f}").format),
        "Standard error": top["error"].map("{:.3f}".format),
        "Patched": top["patched"].map({True: "yes", False: "no"}),
    }
    caption = "The components of highest absolute score. A score that was not patched is estimated."
    tables = {"attribution_top": plain_table(caption, columns, top)}
    text = _TEXT.format(colours=_COLOURS[signed])
    return Section("Which heads do this?", charts, tables, text, "attribution")


def _map(scores: pd.DataFrame, title: str, marked: Mapping[tuple[int, int], str]) -> go.Figure:
    heads = int(scores["head"].max()) + 1
    placed = scores.assign(column=scores["head"].fillna(heads).astype(int))
    grids = {
        c: placed.pivot(index="layer", columns="column", values=c)
        for c in ("score", "error", "name")
    }
    notes = grids["name"] + " ± " + grids["error"].map("{:.3f}".format)
    for (layer, head), note in marked.items():
        notes.loc[layer, head] += f" ({for_plotly(note)})"
    reach = scores["score"][scores["head"].notna()].abs().max() or 1
    figure = go.Figure(
        go.Heatmap(
            z=grids["score"].to_numpy(),
            text=notes.to_numpy(),
            colorscale="RdBu",
            zmin=-reach,
            zmax=reach,
            colorbar={"title": {"text": for_plotly(title), "side": "right"}, "thickness": 16},
            hovertemplate="%{z:+.3f}<br>%{text}<extra></extra>",
        )
    )
    line = {"color": "#222", "width": 1.5}
    frames = [
        {
            "type": "rect",
            "x0": head - 0.46,
            "x1": head + 0.46,
            "y0": layer - 0.46,
            "y1": layer + 0.46,
        }
        | {"line": line, "fillcolor": "rgba(0,0,0,0)", "opacity": 1}
        for layer, head in marked
    ]
    figure.add_vline(heads - 0.5, line={"color": "white", "width": 5}, opacity=1)
    figure.layout.shapes = [*figure.layout.shapes, *frames]  # over that gap
    axis = {"ticks": "", "showline": False}
    figure.update_xaxes(
        title="Head", tickvals=[*range(heads + 1)], ticktext=[*range(heads), "MLP"], **axis
    )
    layers = len(grids["score"])
    figure.update_yaxes(title="Layer", dtick=1, autorange="reversed", **axis)
    side = 32 if max(heads, layers) <= 16 else 20
    return styled(figure, max(420, 190 + side * (heads + 1)), max(260, 95 + side * layers))


def _curve(curve: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for column, name, colour in (
        ("faithfulness", "This ranking", BLUE),
        ("random", "Random", GREY),
    ):
        if column in curve:
            figure.add_scatter(x=curve["k"], y=curve[column], name=name, line_color=colour)
    figure.update_traces(
        mode="lines+markers", hovertemplate="Heads: %{x}<br>Faithfulness: %{y:.2f}"
    )
    figure.update_xaxes(title="Heads kept").update_yaxes(title="Faithfulness", showgrid=True)
    return styled(figure, 600, 380)
