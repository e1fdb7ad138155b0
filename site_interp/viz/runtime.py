"""Total time against the number of test prompts."""

import math

import pandas as pd
import plotly.graph_objects as go

from site_interp.viz.comparisons import baseline_note
from site_interp.viz.escaping import for_plotly
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import colours, styled
from site_interp.viz.tables import plain_table

_TEXT = """\
Each method was fitted anew on one task, and timed. A line starts at the time of its fit, and \
rises with each prompt. Where it crosses the few-shot line, the fit has paid for itself."""


def runtime(times: pd.DataFrame) -> Section:
    """From `studies.runtime`."""
    figure = go.Figure()
    methods = times.groupby("method", sort=False)
    for method, rows in methods:
        symbols = rows["measured"].map({True: "circle", False: "circle-open"})
        figure.add_scatter(
            x=rows["prompts"],
            y=rows["seconds"],
            name=for_plotly(method),
            hovertemplate="Test prompts: %{x:,}<br>Total time: %{y:,.1f} s",
            line={"color": colours(times["method"])[method], "width": 1.5},
            marker={"symbol": symbols, "size": 9},
        )
    figure.update_xaxes(title="Test prompts (open points are extrapolated)", type="log", dtick=1)
    figure.update_yaxes(title="Total time (s)", type="log", dtick=1, showgrid=True)

    first = methods.first()
    columns = {"Method": first.index, "Setup (s)": first["setup"].map("{:.1f}".format)}
    for count, rows in times.groupby("prompts"):
        mark = "" if rows["measured"].all() else "*"
        columns[f"{count:,}{mark}"] = rows["seconds"].map("{:,.1f}".format)
    columns["Break-even"] = first["break_even"].map(_count)
    columns["Peak (GB)"] = (first["peak_bytes"] / 1e9).map("{:.2f}".format)
    columns["File (KB)"] = [f"{size / 1000:,.0f}" if size else "" for size in first["stored_bytes"]]
    model, task, device = times[["model", "task", "device"]].iloc[0]
    text = (
        f"Total seconds by the number of test prompts: {model} on {task}, on {device}. Counts with "
        "a star are extrapolated from the largest measured one. Break-even is the count from which "
        f"a method is quicker than few-shot prompting, at those rates. {baseline_note(times)}"
    )
    chart = Chart(styled(figure, 640, 440), text, times)
    tables = {"runtime": plain_table(text, columns, times)}
    return Section("Runtime", {"runtime_by_prompts": chart}, tables, _TEXT, "runtime")


def _count(value: float) -> str:
    return "" if pd.isna(value) else "never" if math.isinf(value) else f"{math.ceil(value):,}"
