"""Refits on other embeddings, and each chosen head's role."""

import pandas as pd
import plotly.graph_objects as go

from site_interp.viz.comparisons import by_kind, method_table
from site_interp.viz.escaping import for_plotly
from site_interp.viz.section import Chart, Section
from site_interp.viz.style import BLUE, GREY, ORANGE, SKY, styled
from site_interp.viz.tables import plain_table

_ROLES = {"content": BLUE, "generic": SKY, "silenced": ORANGE, "unclear": GREY}
_NAMES = {"own": "SITE"}
_MEANING = (
    "Content: only the task's own embedding gives half of the head's benefit. Generic: the other "
    "tasks' mean does too. Silenced: zero does. Unclear: no benefit that a 95% interval can show."
)
_TEXT = """\
Replacing a head's output does two things: it puts the task's mean in, and it takes out what the \
head would have written. To tell them apart, α was fitted again on embeddings that lack the \
task: zeros, the mean of prompts with no examples, another task's, and that of examples with \
shuffled answers.

The nearer such a bar comes to SITE's, the less the gain owes to the embedding's content. The \
second chart asks the same of each head in a task's short list."""


def content_controls(scores: pd.DataFrame, roles: pd.DataFrame | None = None) -> Section:
    """From `studies.content_controls` and, if given, `studies.head_content`."""
    charts = {"content_controls_by_kind": by_kind(scores, _NAMES)}
    tables = {
        "content_controls": method_table(scores, list(scores["method"].unique()), names=_NAMES)
    }
    if roles is not None and len(roles):
        counts = pd.crosstab(roles["task"], roles["role"])
        counts = counts.reindex(roles["task"].unique(), columns=list(_ROLES), fill_value=0)
        text = f"The heads of each short list, by role. {_MEANING}"
        charts["head_roles"] = Chart(_bars(counts), text, roles)
        columns = {"Task": counts.index} | {role.capitalize(): counts[role] for role in _ROLES}
        last = ["All", *map(str, counts.sum())]
        tables["head_role_counts"] = plain_table(text, columns, counts.reset_index(), last)
        columns = {"Task": roles["task"], "Head": roles["name"], "Role": roles["role"]}
        for change in ("released", "zeroed", "neutral"):
            values = roles[[change, f"{change}_low", f"{change}_high"]].to_numpy()
            columns[change.capitalize()] = ["{:.2f} [{:.2f}, {:.2f}]".format(*v) for v in values]
        text = (
            "The rise in first-token loss when one head of the list is left alone (released), "
            "zeroed, or given the other tasks' mean (neutral), with paired 95% intervals."
        )
        tables["head_content"] = plain_table(text, columns, roles, text_columns=3)
    return Section("Content, or silence?", charts, tables, _TEXT, "content_controls")


def _bars(counts: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    names = [for_plotly(name) for name in counts.index]
    for role, colour in _ROLES.items():
        figure.add_bar(y=names, x=counts[role], name=role, marker_color=colour, orientation="h")
    figure.update_traces(hovertemplate="Task: %{y}<br>Heads: %{x}")
    figure.update_yaxes(type="category", autorange="reversed", automargin=True, dtick=1)
    figure.update_xaxes(title="Heads of the short list")
    return styled(figure, 680, 130 + 28 * len(names), barmode="stack", legend_traceorder="normal")
