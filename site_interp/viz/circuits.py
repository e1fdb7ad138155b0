"""A circuit: its diagram by layer, its curve by size, and its tests."""

import html
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from site_interp.data.edges import INPUT, LOGITS, layer_and_head, node_of, usual_spelling
from site_interp.errors import OptionError
from site_interp.viz.charts import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, styled
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Table, for_plotly, plain_table

_MOST_EDGES = 400
_NODE_ROWS = 20
_BOX = (58, 20)  # in pixels, as all of the diagram is
_KINDS = {  # each one's name, colour, and place along the foot of its reader's box
    "q": ("Into a query", RED, -0.33),
    "k": ("Into a key", GREEN, 0),
    "v": ("Into a value", BLUE, 0.33),
    "": ("Into an MLP or the logits", "#777777", 0),
}
_FILLS = (ORANGE, SKY, PINK, "#F0E442", "#7FCEB9", "#EAAE7F", "#B9A6DB")
_ABOUT = """\
A circuit is a set of edges. Each carries the output of the input, a head or an MLP to a later \
reader: a head's query, key or value, an MLP, or the logits. a9.h6 is head 6 of layer 9, counted \
from 0, and m0 is the first MLP. The circuit runs on the clean prompts, with all other edges cut."""
_ABOUT_TESTS = """\
Faithfulness is 1 where the metric is as in the whole model, and 0 where it is as with no edge at \
all. KL is how far the next token's distribution lies from the whole model's. To knock a circuit \
out is to cut its edges and keep the others. A good circuit is near 1 by itself, and leaves little \
when it is knocked out. ± gives the standard error over the pairs."""

Places = dict[str, tuple[float, float]]


def circuit(
    found: Any,
    curve: pd.DataFrame | None = None,
    *,
    marked: Mapping[tuple[int, int], str] | None = None,
) -> Section:
    """From a `Circuit`, or from `evaluate_circuit` for its tests too, and `faithfulness`.

    `marked` heads are coloured by their notes. Past 400 edges, only the first are drawn.
    """
    result = found if hasattr(found, "tests") else None
    given = result.circuit if result else found
    if not hasattr(given, "is_of_nodes"):
        raise OptionError("viz.circuit takes a Circuit, or what si.evaluate_circuit returns.")
    edges = given.to_frame()
    notes = {usual_spelling(head): note for head, note in (marked or {}).items()}
    charts = {"circuit": _diagram(edges, notes)}
    if curve is not None:
        if "kl" not in curve:
            raise OptionError("curve must be the faithfulness of edges, and not of heads.")
        charts["circuit_by_size"] = _curve(curve, len(edges))
    if result is None:
        return Section("The circuit", charts, {}, _ABOUT, "circuit")
    tables = {"circuit_tests": _tests(result)}
    if len(result.nodes):
        tables["circuit_nodes"] = _nodes(result.nodes, notes)
    text = "\n\n".join([_ABOUT, result.running, _ABOUT_TESTS])
    return Section("The circuit", charts, tables, text, "circuit")


def _diagram(edges: pd.DataFrame, notes: Mapping[str, str]) -> Chart:
    edges = edges.assign(target=edges["reader"].map(node_of).astype(str))
    shown = edges
    if len(edges) > _MOST_EDGES:  # first go those into nodes that nothing reads
        shown = edges[edges["target"].isin([*edges["source"], LOGITS])].head(_MOST_EDGES)
    places, width, height = _layout(shown)
    figure = go.Figure()
    _draw_edges(figure, shown, places)
    _draw_nodes(figure, shown, places, notes)
    figure.update_xaxes(visible=False, range=[0, width])
    figure.update_yaxes(visible=False, range=[0, height])
    margin = {"l": 10, "r": 10, "t": 70, "b": 10}
    caption = "From the input at the bottom to the logits. Queries, keys and values enter a head "
    caption += "at the left, middle and right. Click the legend to hide a kind of edge."
    if "score" in edges:
        caption += " Bolder edges rank higher."
    if len(shown) < len(edges):
        caption += f" Only {len(shown)} of the {len(edges):,} edges are drawn."
    figure = styled(figure, width + 20, height + 80, margin=margin, hovermode="closest")
    return Chart(figure, caption, edges.drop(columns="target"))


def _level(node: str) -> tuple[float, bool]:
    if node in (INPUT, LOGITS):
        return (-1 if node == INPUT else np.inf), False
    layer, head = layer_and_head(node)
    return layer, head is None


def _layout(edges: pd.DataFrame) -> tuple[Places, int, int]:
    """Each node's centre, and the size of the whole. Nodes are drawn towards their neighbours."""
    neighbours: dict[str, list[str]] = defaultdict(list, {INPUT: [], LOGITS: []})
    for source, target in zip(edges["source"], edges["target"], strict=True):
        neighbours[source].append(target)
        neighbours[target].append(source)
    by_level = defaultdict(list)
    for node in sorted(neighbours, key=lambda node: (_level(node), node)):
        by_level[_level(node)].append(node)
    rows = list(by_level.values())
    width = max(900, (_BOX[0] + 14) * (max(map(len, rows)) + 1))
    across = dict.fromkeys(neighbours, 0.5)
    for _ in range(8):
        for number, row in enumerate(rows):
            row.sort(
                key=lambda node: np.mean([across[other] for other in neighbours[node] or [node]])
            )
            # Rows are shifted by turns, so that an edge seldom runs through a node that it skips.
            shift = 0.5 if row[0] in (INPUT, LOGITS) else 0.2 + 0.6 * (number * 0.618 % 1)
            across.update({node: (i + shift) / len(row) for i, node in enumerate(row)})
    step = max(34, min(60, 1100 // len(rows)))
    places = {
        node: (_BOX[0] + across[node] * (width - 2 * _BOX[0]), (number + 0.5) * step)
        for number, row in enumerate(rows)
        for node in row
    }
    return places, width, step * len(rows)


def _draw_edges(figure: go.Figure, edges: pd.DataFrame, places: Places) -> None:
    """One trace for each kind of edge and each third of the ranking."""
    kinds = edges["reader"].map(lambda reader: reader.partition("<")[2][:1])
    thirds = pd.Series(1, edges.index)
    if "score" in edges:
        thirds = (edges["score"].abs().rank(method="first") - 1) * 3 // len(edges)
    along = np.linspace(0, 1, 21)
    eased = along**2 * (3 - 2 * along)  # so that an edge leaves and arrives upright
    for (third, kind), some in edges.groupby([thirds.astype(int), kinds]):
        name, colour, port = _KINDS[kind]
        xs, ys, texts = [], [], []
        for edge in some.itertuples():
            x, y = places[edge.source]
            end_x, end_y = places[edge.target]
            xs += [*(x + (end_x + port * _BOX[0] - x) * eased).round(1), None]
            ys += [*np.linspace(y + _BOX[1] / 2, end_y - _BOX[1] / 2, len(along)).round(1), None]
            texts += [html.escape(edge.edge)] * (len(along) + 1)
        figure.add_scatter(
            x=xs,
            y=ys,
            text=texts,
            mode="lines",
            line={"color": colour, "width": (0.8, 1.3, 2.2)[third]},
            opacity=(0.45, 0.65, 0.85)[third],
            hovertemplate="%{text}<extra></extra>",
            name=name,
            legendgroup=name,
            legendrank=list(_KINDS).index(kind),
            showlegend=bool(third == thirds[kinds == kind].max()),
        )


def _draw_nodes(
    figure: go.Figure, edges: pd.DataFrame, places: Places, notes: Mapping[str, str]
) -> None:
    used = dict.fromkeys(note for node, note in notes.items() if node in places)
    fills = {note: _FILLS[number % len(_FILLS)] for number, note in enumerate(used)}
    for note, fill in fills.items():
        marker = {"color": fill, "symbol": "square", "size": 12}
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=for_plotly(note))
    boxes = []
    for node, (x, y) in places.items():
        box = {"x": x, "y": y, "text": node, "width": _BOX[0] - 4, "height": _BOX[1] - 4}
        fill = fills.get(notes.get(node, ""), "white" if node.startswith("a") else "#E4E4E4")
        readers = edges["reader"][edges["source"] == node]
        feeding = edges["source"][edges["target"] == node].unique()
        lines = [f"Reads: {' '.join(feeding[:12])}", f"Feeds: {' '.join(readers[:12])}"]
        box.update(bgcolor=fill, hovertext="<br>".join(map(html.escape, lines)))
        boxes.append(box | {"showarrow": False, "bordercolor": "#444", "font": {"size": 12}})
    figure.update_layout(annotations=boxes)


def _curve(curve: pd.DataFrame, size: int) -> Chart:
    figure = make_subplots(1, 2, horizontal_spacing=0.11)
    panels = [("faithfulness", "error", "random"), ("kl", "kl_error", "random_kl")]
    for column, (values, errors, random) in enumerate(panels, start=1):
        common = {"x": curve["k"], "row": 1, "col": column, "showlegend": column == 1}
        bars = {"array": curve[errors], "thickness": 1, "width": 3}
        own = {"name": "The top edges", "line_color": BLUE, "error_y": bars}
        figure.add_scatter(y=curve[values], **own, **common)
        if random in curve:
            figure.add_scatter(y=curve[random], name="Random edges", line_color=GREY, **common)
    figure.update_traces(
        mode="lines+markers", hovertemplate="%{x:,} edges: %{y:.3f}<extra></extra>"
    )
    figure.add_vline(size, line={"color": GREY, "dash": "dot", "width": 1}, opacity=1)
    figure.update_xaxes(title="Edges kept", type="log", nticks=10)
    figure.update_yaxes(showgrid=True, rangemode="tozero")
    figure.update_layout(yaxis_title="Faithfulness", yaxis2_title="KL")
    caption = "Circuits of other sizes, from the same ranking. The dotted line marks this one."
    return Chart(styled(figure, 900, 360), caption, curve)


def _tests(result: Any) -> Table:
    tests = result.tests
    columns = {
        "Run": tests["run"].str.capitalize(),
        "Faithfulness": _with_errors(tests["faithfulness"], tests["error"]),
        "KL": _with_errors(tests["kl"], tests["kl_error"]),
        result.metric: tests["metric"].map("{:.3f}".format),
    }
    return plain_table(f"Means over {result.n} pairs.", columns, tests)


def _nodes(nodes: pd.DataFrame, notes: Mapping[str, str]) -> Table:
    top = nodes.sort_values("lost", key=abs, ascending=False).head(_NODE_ROWS)
    columns = {"Node": list(top["node"])}
    if notes:
        columns["Marked as"] = [notes.get(node, "") for node in top["node"]]
    text_columns = len(columns)
    columns["Faithfulness lost"] = _with_errors(top["lost"], top["error"])
    columns["KL without it"] = list(top["kl"].map("{:.3f}".format))
    caption = "The circuit without one node, for the nodes that change it most."
    return plain_table(caption, columns, nodes, text_columns=text_columns)


def _with_errors(values: pd.Series, errors: pd.Series) -> list[str]:
    spreads = [f" ± {error:.3f}" if error > 0 else "" for error in errors]
    return [f"{value:z.3f}{spread}" for value, spread in zip(values, spreads, strict=True)]
