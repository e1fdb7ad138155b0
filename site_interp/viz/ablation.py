"""Accuracy as the shots, the prompts and the template change."""

import numpy as np
import pandas as pd

from site_interp.viz.comparisons import baseline_note, caption
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import Panels, colours, error_bars
from site_interp.viz.tables import Cell, Table, both_accuracies, estimate

_HEADINGS = {"shots": "Shots N", "prompts": "Prompts M", "template": "Template"}
_METHODS = ("0-shot", "few-shot", "SITE")
_TEXT = """\
SITE was fitted again with one setting changed at a time: the solved examples in each of the \
embedding's prompts (shots, N), the number of those prompts (M), and their wording (the \
template). A flat line or column means that the setting hardly matters."""


def ablations(scores: pd.DataFrame) -> Section:
    """From `studies.ablations`."""
    parts = dict(list(scores.groupby("ablation", sort=False)))
    charts = {"ablation_shots_by_task": _shots(parts["shots"])} if "shots" in parts else {}
    tables = {f"ablation_{name}": _table(part, _HEADINGS[name]) for name, part in parts.items()}
    return Section("Ablations", charts, tables, _TEXT, "ablations")


def _shots(scores: pd.DataFrame) -> Chart:
    rows = scores[(scores["level"] == "task") & (scores["method"] != "0-shot")]
    names = list(rows["task"].unique())
    shots = np.sort(rows["value"].unique())
    panels = Panels(names, "Shots N", "Accuracy (%)", height=230)
    for i, name in enumerate(names):
        for method, dash in (("few-shot", "dash"), ("SITE", "solid")):
            line = rows[(rows["task"] == name) & (rows["method"] == method)].sort_values("value")
            panels.add(
                i,
                method,
                x=np.log1p(line["value"]),
                y=100 * line["accuracy"],
                error_y=error_bars(line),
                line={"color": colours(_METHODS)[method], "dash": dash},
                mode="lines+markers",
                customdata=line[["value", "n"]],
                hovertemplate="Shots: %{customdata[0]}<br>Accuracy: %{y:.1f}%<br>"
                "Test items: %{customdata[1]}",
            )
    panels.figure.update_xaxes(tickvals=np.log1p(shots), ticktext=shots)
    panels.figure.update_yaxes(range=[-3, 103])
    text = "Prompting with N examples, and SITE refitted on N-shot embeddings, with 95% intervals."
    return Chart(panels.finish(), f"{text} {baseline_note(scores)}", rows)


def _table(scores: pd.DataFrame, heading: str) -> Table:
    blocks = []
    for kind, part in scores[scores["level"] != "task"].groupby("kind", sort=False):
        block = []
        for value, group in part.groupby("value"):
            rows = group.set_index("method")
            site = rows.loc["SITE"]
            labels = [Cell(f"{kind} ({site['tasks']})"), Cell(str(value)), Cell(str(site["n"]))]
            block.append(
                [*labels, *both_accuracies([rows.loc[m] for m in _METHODS]), estimate(site, "gain")]
            )
        blocks.append(block)
    start = (
        f"Mean accuracy / exact accuracy (%) of {scores['model'].iloc[0]}, refitted in each row."
    )
    header = ["Tasks", heading, "n", *_METHODS, "SITE - few-shot"]
    return Table(caption(start, scores), header, blocks, scores)
