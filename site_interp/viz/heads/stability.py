"""How often each head is chosen, and α on real and on shuffled labels."""

import numpy as np
import pandas as pd

from site_interp.viz.alphas import alpha_maps
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import BLUE, GREY, Panels
from site_interp.viz.tables import Table, percent, plain_table

_BINS = np.linspace(0, 1, 11)
_TEXT = """\
The sparse fit behind each short list was repeated with other seeds. In the maps, a head that is \
bright was chosen by every seed, and one in between by some.

The histograms are a control: SITE was also fitted on examples with shuffled answers, where \
there is no task to learn. If those gates gather at 0 and 1 too, then gates near 0 and 1 are no \
evidence of a circuit."""


def stability(
    times: pd.DataFrame, overlap: pd.DataFrame, nulls: pd.DataFrame | None = None
) -> Section:
    """From `studies.stability`, `studies.seed_overlap` and, if given, `studies.null_alphas`."""
    charts = {}
    tables = {}
    if len(times):
        text = f"The share of {times['seeds'].iloc[0]} seeds that choose each head."
        charts["stability"] = Chart(alpha_maps(times, "share", "Share"), text, times)
        tables["seed_overlap"] = _overlap(times, overlap)
    if nulls is not None and len(nulls):
        charts["null_alpha"] = _histograms(nulls)
        tables["null_alpha_summary"] = _summary(nulls)
    return Section("Other seeds, and shuffled labels", charts, tables, _TEXT, "stability")


def _overlap(times: pd.DataFrame, overlap: pd.DataFrame) -> Table:
    rows = overlap.groupby("task", sort=False)[["heads", "common", "chance", "kappa"]].mean()
    rows.insert(1, "always", (times["share"] == 1).groupby(times["task"]).sum())
    headings = ["Heads", "In every seed", "In two seeds", "By chance", "κ"]
    formats = ["{:.0f}", "{:.0f}", "{:.1f}", "{:.1f}", "{:.2f}"]
    columns = {h: rows[c].map(f.format) for h, c, f in zip(headings, rows, formats, strict=True)}
    *counts, kappa = rows.mean()
    return plain_table(
        f"Heads that {times['seeds'].iloc[0]} seeds have in common. Cohen's κ is 1 for the same "
        "heads and 0 for chance; it and the counts beside it are means over pairs of seeds.",
        {"Task": rows.index} | columns,
        overlap,
        ["Mean", *(f"{count:.1f}" for count in counts), f"{kappa:.2f}"],
    )


def _histograms(nulls: pd.DataFrame) -> Chart:
    names = list(nulls["task"].unique())
    panels = Panels(names, "α", "Heads")
    for i, name in enumerate(names):
        gates = nulls[nulls["task"] == name]
        for label, column, colour in (("Real labels", "alpha", BLUE), ("Shuffled", "null", GREY)):
            counts = np.histogram(gates[column], _BINS)[0]
            panels.add(i, label, type="bar", x=_BINS[:-1] + 0.05, y=counts, marker_color=colour)
    panels.figure.update_traces(hovertemplate="α: within 0.05 of %{x:.2f}<br>Heads: %{y}")
    panels.figure.update_xaxes(range=[0, 1], dtick=0.5)
    text = "SITE's α, beside that of the same fit on shuffled labels."
    return Chart(panels.finish(barmode="group", bargap=0.1), text, nulls)


def _summary(nulls: pd.DataFrame) -> Table:
    gates = nulls.set_index("task")[["alpha", "null"]]
    marks = [
        (gates > 0.5).add_suffix("_selected"),
        ((gates - 0.5).abs() > 0.4).add_suffix("_binary"),
    ]
    rows = pd.concat([mark.groupby("task", sort=False).mean() for mark in marks], axis=1)
    headings = ["Selected, real", "Selected, shuffled", "Binary, real", "Binary, shuffled"]
    columns = {heading: percent(rows[c]) for heading, c in zip(headings, rows, strict=True)}
    return plain_table(
        "The share (%) of heads that are selected (α > 0.5), and that are near binary (α < 0.1 or "
        "α > 0.9), on real and on shuffled labels.",
        {"Task": rows.index} | columns,
        rows.reset_index(),
        ["Mean", *percent(rows.mean())],
    )
