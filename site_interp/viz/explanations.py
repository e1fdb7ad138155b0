"""Drawing an explanation: the prompt's parts as columns, the layers upward, and groups as boxes."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from site_interp.data.cards import figure as with_error
from site_interp.data.cards import quoted
from site_interp.data.edges import LOGITS, usual_spelling
from site_interp.data.heads import about_metric, with_errors
from site_interp.display import shortened
from site_interp.errors import OptionError
from site_interp.viz.charts import BLUE, GREEN, RED, add_footnote, script_of, styled
from site_interp.viz.circuits import tests_table
from site_interp.viz.heads import about_pair
from site_interp.viz.routing import ROW_GAP, Box, Router
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Table, for_plotly, plain_table

# All sizes are in pixels.
_HEAD = (56, 18)
_HEADS_A_ROW = 2
_BOX_WIDTH = _HEADS_A_ROW * _HEAD[0] + 20
_TITLE = 22
_LANE = _BOX_WIDTH + 36
_LEAST_WIDTH = 760
_FOOT = 62
_LINKS = {  # each one's name, colour and dash
    "q": ("Into queries", RED, "solid"),
    "k": ("Into keys", GREEN, "dash"),
    "v": ("Into values", BLUE, "dot"),
    LOGITS: ("Into the logits", "#555555", "solid"),
}
_ABOUT = """\
A node is a head at one part of the prompt. L9H6 is head 6 of layer 9, counted from 0, and END is \
the last token. The nodes below run as usual. Every other head, at every other part, is given its \
replacement, which by default is its output on the corrupt prompt. Nodes that run at the same part \
and read the same part form a group. A link is the sum of the scores of the edges from one group \
into another."""


def explanation(
    story: Any, *, marked: Mapping[Any, str] | None = None, marked_by: str = ""
) -> Section:
    """Draw what `si.explain` returns. In a page, a click on a head shows where it reads.

    The table of groups compares them with the notes of the `marked` heads, such as published names.
    `marked_by` says where those notes come from.
    """
    if not hasattr(story, "sentences"):
        raise OptionError("viz.explanation takes what si.explain returns.")
    notes = {usual_spelling(head): note for head, note in (marked or {}).items()}
    numbered = "\n".join(f"{i}. {text}" for i, text in enumerate(story.sentences, start=1))
    paragraphs = [_ABOUT, about_pair(story.examples.iloc[0]), numbered, *story.findings]
    paragraphs.append(about_metric(story.metric))
    tables = {
        "explanation_groups": _groups_table(story, notes, marked_by),
        "explanation_tests": tests_table(story),
        "explanation_links": _links_table(story),
    }
    charts = {"explanation": _diagram(story)}
    return Section("The explanation", charts, tables, "\n\n".join(paragraphs), "explanation")


def _diagram(story: Any) -> Chart:
    boxes, columns = _layout(story)
    width = max(right for _, right in columns.values())
    height = max(box.top for box in boxes.values()) + 8
    figure = go.Figure()
    _draw_columns(figure, story, columns, height)
    _draw_links(figure, story.main_links, boxes, width)
    places = _draw_groups(figure, story, boxes)
    remark = (
        f"Faithfulness {with_error(story.faithfulness, story.faithfulness_error)} and KL "
        f"{with_error(story.kl, story.kl_error)} on {story.n} held-out pairs. The MLPs run as "
        "usual."
    )
    if len(story.main_links) < len(story.links):
        remark += f" The {len(story.main_links)} main links of {len(story.links)} are drawn."
    add_footnote(figure, remark)
    figure.update_xaxes(visible=False, range=[0, width], fixedrange=True)
    figure.update_yaxes(visible=False, range=[0, height], fixedrange=True)
    centres = {part: (left + right) / 2 for part, (left, right) in columns.items()}
    meta = {"heads": _readings(story, places), "columns": centres, "foot": _FOOT}
    margin = {"l": 10, "r": 10, "t": 34, "b": 26}
    figure = styled(figure, int(width) + 20, int(height) + 60, margin=margin, meta=meta)
    caption = (
        "Each column is a part of the prompt, with one pair's text. Each box is a group of heads "
        "that run at that part, and later layers stand higher. An orange box works against the "
        "answer. Wider links have higher scores. Click a head to see where it reads."
    )
    return Chart(figure, f"{caption} {remark}", story.heads, script_of("explanation.js"))


def _layout(story: Any) -> tuple[dict[Any, Box], dict[str, tuple[float, float]]]:
    """Return each group's box and the logits', and the left and right edges of each part's column.

    A group stands one level above the highest earlier group that feeds it, and never below an
    earlier group of its column. Groups of one level stand side by side.
    """
    groups = story.groups.set_index("group")
    links = story.main_links
    levels: dict[int, int] = {}
    for group, at in groups["at"].items():
        feeding = [x for x in links["source"][links["reader"] == group] if x in levels]
        beside = [levels[other] for other in levels if groups["at"][other] == at]
        level = max([0, *beside, *(levels[source] + 1 for source in feeding)])
        levels[group] = level + (beside.count(level) >= 2)
    groups["level"] = pd.Series(levels)
    rows = np.ceil(groups["heads"].str.split().str.len() / _HEADS_A_ROW)
    groups["height"] = _TITLE + 6 + _HEAD[1] * rows
    heights = groups.groupby("level")["height"].max()
    ceilings = _FOOT + 14 - ROW_GAP + (heights + ROW_GAP).cumsum()

    lanes = groups.groupby(["at", "level"]).size().groupby("at").max()
    shown = [part for part in story.parts if part in {*groups["at"], *groups["reads"]}]
    widths = lanes.reindex(shown).fillna(0.5) * _LANE
    widths += max(0, _LEAST_WIDTH - widths.sum()) / len(widths)
    columns = {part: (right - widths[part], right) for part, right in widths.cumsum().items()}
    boxes: dict[Any, Box] = {}
    for (part, level), row in groups.groupby(["at", "level"]):
        bottom = ceilings[level] - heights[level]
        for place, (group, height) in enumerate(row["height"].items()):
            x = sum(columns[part]) / 2 + (place - (len(row) - 1) / 2) * _LANE
            boxes[group] = Box(x, bottom, _BOX_WIDTH, height, ceilings[level])
    last = sum(columns.get("END", columns[shown[-1]])) / 2
    bottom = ceilings.max() + ROW_GAP
    boxes[LOGITS] = Box(last, bottom, _BOX_WIDTH, 26, bottom + 26)
    return boxes, columns


def _draw_columns(
    figure: go.Figure, story: Any, columns: Mapping[str, tuple[float, float]], height: float
) -> None:
    for number, (part, (left, right)) in enumerate(columns.items()):
        fill = "#F3F3F3" if number % 2 else "#FAFAFA"
        column = Box((left + right) / 2, 0, right - left, height, ceiling=height)
        _draw_box(figure, column, fill, fill, layer="below")
        text = quoted(shortened(story.parts[part].strip(" "), int(column.width / 8) - 3))
        label = f"<b>{for_plotly(part)}</b><br>{for_plotly(text)}"
        figure.add_annotation(x=column.x, y=_FOOT / 2, text=label, showarrow=False)


def _draw_groups(
    figure: go.Figure, story: Any, boxes: Mapping[Any, Box]
) -> list[tuple[float, float]]:
    """Draw the boxes, and return the place of each node's label, in the order of `story.heads`."""
    places: list[tuple[float, float]] = []
    for group in story.groups.itertuples():
        box = boxes[group.group]
        fill, line = ("#FDEBE0", RED) if group.score < 0 else ("#E3F0F9", BLUE)
        _draw_box(figure, box, fill, line)
        title = f"<b>{group.group}. Reads {for_plotly(shortened(group.reads, 11))}</b>"
        y = box.top - _TITLE / 2 - 1
        figure.add_annotation(x=box.x, y=y, text=title, showarrow=False, font_size=12)
        names = group.heads.split()
        for number, name in enumerate(names):
            row, place = divmod(number, _HEADS_A_ROW)
            in_row = min(_HEADS_A_ROW, len(names) - row * _HEADS_A_ROW)
            x = box.x + (place - (in_row - 1) / 2) * _HEAD[0]
            y = box.bottom + 4 + (row + 0.5) * _HEAD[1]
            label = {"text": name, "name": str(len(places)), "captureevents": True, "font_size": 12}
            figure.add_annotation(x=x, y=y, showarrow=False, **label)
            places.append((x, y))
    box = boxes[LOGITS]
    _draw_box(figure, box, "#E4E4E4", "#555555")
    y = box.bottom + box.height / 2
    figure.add_annotation(x=box.x, y=y, text="<b>Logits</b>", showarrow=False)
    return places


def _draw_box(figure: go.Figure, box: Box, fill: str, line: str, **more: Any) -> None:
    half = box.width / 2
    sides = {"x0": box.x - half, "x1": box.x + half, "y0": box.bottom, "y1": box.top}
    outline = {"color": line, "width": 1.2}
    figure.add_shape(type="rect", fillcolor=fill, line=outline, opacity=1, **sides, **more)


def _draw_links(
    figure: go.Figure, links: pd.DataFrame, boxes: Mapping[Any, Box], width: float
) -> None:
    highest = links["score"].abs().max()
    links = links[links["source"] != links["reader"]]
    links = links.assign(
        start=_ports(links["source"], links["reader"], boxes),
        end=_ports(links["reader"], links["source"], boxes),
    )
    router = Router(list(boxes.values()), width)
    for into, (name, colour, dash) in _LINKS.items():
        own = links[links["into"] == into]
        line = {"color": colour, "dash": dash, "width": 2, "simplify": False}
        if len(own):
            figure.add_scatter(
                x=[None], y=[None], mode="lines", line=line, name=name, legendgroup=into
            )
        for link in own.itertuples():
            x, y = router.route(boxes[link.source], link.start, boxes[link.reader], link.end).T
            arrow = {"symbol": "triangle-up", "size": [0] * (len(x) - 1) + [11], "opacity": 1}
            hover = f"{link.source} → {link.reader}: {link.score:+.3f}"
            figure.add_scatter(
                x=x.round(1),
                y=y.round(1),
                mode="lines+markers",
                line=line | {"width": 1.2 + 3 * (abs(link.score) / highest) ** 0.5},
                marker=arrow | {"line_width": 0},
                hovertemplate=f"{hover}<extra>{name}</extra>",
                legendgroup=into,
                showlegend=False,
            )


def _ports(own: pd.Series, others: pd.Series, boxes: Mapping[Any, Box]) -> pd.Series:
    """Spread the ends of each box's links along the box, in the order of their other ends."""
    by_box = others.map(lambda box: boxes[box].x).astype(float).groupby(own.astype(str))
    share = by_box.rank(method="first") / (by_box.transform("size") + 1) - 0.5
    return own.map(lambda box: boxes[box].x).astype(float) + (share * _BOX_WIDTH).round()


def _readings(story: Any, places: list[tuple[float, float]]) -> list[dict[str, Any]]:
    """Return, for the page's script, each node's place and where it reads."""
    found = []
    for node, place in zip(story.heads.itertuples(), places, strict=True):
        cells = story.cells[(story.cells["name"] == node.name) & (story.cells["at"] == node.at)]
        cells = cells.sort_values("attention", ascending=False)
        lines = [f"{node.name} at {node.at} has a score of {node.score:+.3f}. It reads:"]
        for cell in cells.itertuples():
            attention = with_error(cell.attention, cell.attention_error, ".0%")
            score = with_error(cell.score, cell.error, "+z.3f")
            lines.append(f"{cell.reads}: {attention} of its attention, for a score of {score}")
        shares = dict(zip(cells["reads"], cells["attention"].astype(float), strict=True))
        found.append({"place": place, "attention": shares, "text": "\n".join(lines)})
    return found


def _groups_table(story: Any, notes: Mapping[str, str], marked_by: str) -> Table:
    groups = story.groups
    columns = {"Group": groups["group"], "At": groups["at"], "Reads": groups["reads"]}
    columns["Heads"] = groups["heads"].map(
        lambda heads: textwrap.shorten(heads, 60, placeholder=" …")
    )
    caption = (
        "The groups, with their summed scores and what the set loses without each, by "
        f"{story.metric} over {story.n} held-out pairs. ± gives the standard error over the pairs."
    )
    if notes:
        heading = f"For comparison: {marked_by or 'marked as'}"
        columns[heading] = [_marks_of(heads, notes) for heads in groups["heads"]]
        caption += " The comparison played no part in finding the groups."
    text_columns = len(columns)
    columns["Score"] = groups["score"].map("{:+.2f}".format)
    columns["Faithfulness lost"] = with_errors(groups["lost"], groups["error"])
    columns["KL without it"] = with_errors(groups["kl"], groups["kl_error"])
    return plain_table(caption, columns, groups, text_columns=text_columns)


def _marks_of(heads: str, notes: Mapping[str, str]) -> str:
    marks = pd.Series([notes.get(usual_spelling(name)) for name in heads.split()], dtype=object)
    return ", ".join(f"{count} {note}" for note, count in marks.value_counts().items())


def _links_table(story: Any) -> Table:
    links = story.links
    columns = {"From group": links["source"], "To": links["reader"], "Into": links["into"]}
    columns["Score"] = links["score"].map("{:+z.3f}".format)
    caption = (
        f"Every link, with its score in units of {story.metric}. A positive link helps the answer."
    )
    return plain_table(caption, columns, links, text_columns=3)
