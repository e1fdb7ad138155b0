"""This module draws the top heads' scores by the part that each runs at and the part it reads."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from site_interp.data.edges import usual_spelling
from site_interp.data.heads import about_metric, score_title, with_errors
from site_interp.errors import OptionError, require_count
from site_interp.viz.charts import heatmap
from site_interp.viz.heads import about_pair
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Table, percent, plain_table

_MOST_COLUMNS = 14
_ABOUT = """\
Each head's score was split by the part of the prompt that the head runs at, and by the part that \
it reads from there. "END → S2" is the attention from the last token to the part S2. A head's \
cells add up to its score. A blue cell helps the answer, and a red cell works against it.

A cell matters by pattern if the head looks elsewhere in the corrupt run. It matters by value if \
the head looks at the same place, and finds something else there. These are estimates from a \
gradient. si.knock_out gives the exact test of a cell."""


def attention(found: Any, *, top: int = 20, marked: Mapping[Any, str] | None = None) -> Section:
    """Draw what `si.attribute_attention` returns, as a map and a table of the `top` heads.

    `marked` gives some heads a note, such as their published role, which the table shows.
    """
    if not hasattr(found, "by_head"):
        raise OptionError("viz.attention takes what si.attribute_attention returns.")
    require_count("top", top)
    heads = found.by_head().head(top)
    notes = {usual_spelling(head): note for head, note in (marked or {}).items()}
    paragraphs = [
        _ABOUT,
        about_pair(found.examples.iloc[0]),
        about_metric(found.metric),
        found.rounding,
    ]
    charts = {"attention": _map(found, heads)}
    tables = {"attention_top": _table(found, heads, notes)}
    text = "\n\n".join(filter(None, paragraphs))
    return Section("Where do the heads read?", charts, tables, text, "attention")


def _map(found: Any, heads: pd.DataFrame) -> Chart:
    cells = found.to_frame()
    cells = cells[cells["name"].isin(heads["name"])]
    cells = cells.assign(cell=cells["at"] + " → " + cells["reads"])
    place = {part: number for number, part in enumerate(found.parts)}
    largest = cells.drop_duplicates("cell").head(_MOST_COLUMNS)
    columns = largest.sort_values(["at", "reads"], key=lambda parts: parts.map(place))["cell"]
    rows = heads.sort_values(["layer", "head"])["name"]
    matrix = cells.pivot(index="name", columns="cell", values="score").loc[rows]
    rest = matrix.drop(columns=columns).sum(axis=1).rename("all other cells")
    matrix = matrix[columns].join(rest).rename_axis(index="Head", columns="Runs at → reads")
    caption = (
        f"The map splits the scores of the top {len(heads)} heads, over {found.n:,} pairs, by "
        "where each head runs and what it reads. A cell that rounds to zero is left blank."
    )
    title = f"{score_title(found.method)} ({found.metric})"
    chart = heatmap(matrix + 0.0, title=title, caption=caption, centre=0)
    chart.figure.update_layout(width=260 + 46 * matrix.shape[1], height=210 + 24 * len(matrix))
    chart.figure.update_xaxes(tickangle=-45)
    for numbers in chart.figure.select_traces({"type": "scatter"}):
        numbers.text = [text if float(text) else "" for text in numbers.text]
    return chart


def _table(found: Any, heads: pd.DataFrame, notes: Mapping[str, str]) -> Table:
    columns = {"Head": heads["name"], "Runs at": heads["at"], "Reads": heads["reads"]}
    if notes:
        columns["Marked as"] = [notes.get(usual_spelling(name), "") for name in heads["name"]]
    text_columns = len(columns)
    columns["Attention (%)"] = percent(heads["attention"])
    columns["Score of the cell"] = with_errors(heads["score"], heads["error"], "+")
    columns["By pattern"] = heads["by_pattern"].map("{:+z.3f}".format)
    columns["By value"] = heads["by_value"].map("{:+z.3f}".format)
    columns["Head's score"] = heads["total"].map("{:+z.3f}".format)
    caption = (
        f"For each top head, the table gives the largest cell of its score's sign, in units of "
        f"{found.metric}. ± gives the standard error over the {found.n:,} pairs."
    )
    return plain_table(caption, columns, heads, text_columns=text_columns)
