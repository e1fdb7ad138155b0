"""Accuracy as the shots, the prompts and the template change."""

import numpy as np
import pandas as pd

from site_interp.viz.comparisons import baseline_note, caption
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import Panels, colour, error_bars
from site_interp.viz.tables import Cell, Table, estimate, ranked

_HEADINGS = {"shots": "Shots N", "prompts": "Prompts M", "template": "Template"}
_METHODS = ("0-shot", "few-shot", "SITE")


def ablations(scores: pd.DataFrame) -> Section:
    """From `studies.ablations`."""
    parts = dict(list(scores.groupby("ablation", sort=False)))
    charts = {"ablation_shots_by_task": _shots(parts["shots"])} if "shots" in parts else {}
    tables = {f"ablation_{name}": _table(part, _HEADINGS[name]) for name, part in parts.items()}
    return Section("Ablations", charts, tables)


def _shots(scores: pd.DataFrame) -> Chart:
    rows = scores[(scores["level"] == "task") & (scores["method"] != "0-shot")]
    names, shots = list(rows["task"].unique()), np.sort(rows["value"].unique())
    panels = Panels(names, "Shots N", "Accuracy (%)", height=230)
    for i, name in enumerate(names):
        for method, label, dash in (("few-shot", "N-shot", "dash"), ("SITE", "SITE", "solid")):
            own = rows[(rows["task"] == name) & (rows["method"] == method)].sort_values("value")
            panels.add(
                i,
                label,
                x=np.log1p(own["value"]),
                y=100 * own["accuracy"],
                error_y=error_bars(own),
                line={"color": colour(method), "dash": dash},
                mode="lines+markers",
                customdata=own[["value", "n"]],
                hovertemplate="N = %{customdata[0]}: %{y:.1f}% of n = %{customdata[1]}",
            )
    panels.figure.update_xaxes(tickvals=np.log1p(shots), ticktext=shots)
    panels.figure.update_yaxes(range=[-3, 103])
    text = "N-shot prompting, and SITE refitted on N-shot embeddings, with 95% intervals."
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
                [*labels, *ranked([rows.loc[m] for m in _METHODS]), estimate(site, "gain")]
            )
        blocks.append(block)
    start = f"Mean accuracy (%) of {scores['model'].iloc[0]}, with SITE refitted in each row."
    header = ["Tasks", heading, "n", *_METHODS, "SITE - few-shot"]
    return Table(caption(start, scores), header, blocks, scores)
