"""This module draws where the embeddings come from, and the heads' roles beside their kinds."""

import pandas as pd
import plotly.graph_objects as go

from site_interp.data.heads import ROLES, with_errors
from site_interp.viz.charts import BLUE, GREY, error_bars, heatmap, styled
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Cell, Table, both_estimates, estimate, percent, plain_table

_ABOUT = """\
A head's output is a sum over the tokens that it reads. So a task's embedding is a sum over the \
parts of its few-shot prompts: the first token, the demonstrations' inputs and answers, the \
template, the query, and the last token (END). A part's worth is its share of the fall in loss \
when the needed heads are injected, by an integrated gradient on training examples. The exact test \
injects the embedding less that part, on test items."""
_ABOUT_INDUCTION = """\
The needed heads are then set beside the induction heads, which continue a sequence that the \
prompt has shown before. Each set was ablated in few-shot prompts, with and without the members of \
the other set. A set that hurts more than as many random heads do is one that the model uses when \
it learns from demonstrations."""


def embedding_sources(
    sources: pd.DataFrame,
    tests: pd.DataFrame | None = None,
    kinds: pd.DataFrame | None = None,
    induction: pd.DataFrame | None = None,
) -> Section:
    """Draw what `studies.embedding_sources` returns, with any of the results that go with it.

    Args:
        tests: What `studies.source_tests` returns.
        kinds: What `studies.kinds_by_role` returns.
        induction: What `studies.induction_tests` returns.
    """
    charts = {"worth_by_part": _worth_chart(sources)}
    tables = {"needed_sources": _heads_table(sources)}
    about = _ABOUT
    if tests is not None and len(tests):
        caption = "The needed heads were injected with the embedding less one part."
        charts["source_tests_mean"] = _bars(tests, caption)
        tables["source_tests"] = _tests_table(tests, caption)
    if kinds is not None:
        tables["kinds_by_role"] = _kinds_table(kinds)
    if induction is not None and len(induction):
        caption = "Each set of heads was ablated at the last token of few-shot prompts."
        charts["induction_tests_mean"] = _bars(induction, caption)
        tables["induction_tests"] = _tests_table(induction, caption)
        about += f"\n\n{_ABOUT_INDUCTION}"
    return Section("Where the embedding comes from", charts, tables, about, "embedding_sources")


def _worth_chart(sources: pd.DataFrame) -> Chart:
    worth = sources.pivot_table("worth", "task", "part", aggfunc="sum", sort=False)
    shares = worth.div(worth.sum(axis=1), axis=0)
    if len(shares) > 1:
        by_part = worth.sum()
        shares.loc["all tasks"] = by_part / by_part.sum()
    caption = "A cell is one part's share of the worth of a task's embedding in its needed heads."
    shares = shares.rename_axis(index="Task", columns="Part that was read")
    chart = heatmap(shares, title="Share of the worth", caption=caption, centre=0)
    chart.figure.update_layout(width=360 + 66 * shares.shape[1])
    return chart


def _heads_table(sources: pd.DataFrame) -> Table:
    needed = sources[sources["role"] == "needed"]
    count = sources["task"].nunique()
    by_head = needed.groupby("name")
    worth = (by_head["worth"].sum() / count).nlargest(15)
    attention = needed.groupby(["name", "part"])["attention"].mean()
    parts = [attention[name].idxmax() for name in worth.index]
    columns = {
        "Head": worth.index,
        "Attends most to": parts,
        "Attention (%)": percent(attention[list(zip(worth.index, parts, strict=True))]),
        "Tasks that need it": by_head["task"].nunique().loc[worth.index],
        "Worth": worth.map("{:.2f}".format),
    }
    caption = (
        f"These needed heads have the highest worth, which is in nats of the first token's "
        f"loss and is a mean over {count} tasks. The CSV has each needed head of each task, part "
        "by part."
    )
    return plain_table(caption, columns, needed, text_columns=2)


def _bars(tests: pd.DataFrame, caption: str) -> Chart:
    means = tests[tests["level"] == "all"]
    figure = go.Figure()
    own = {"name": "These heads", "marker_color": BLUE, "error_y": error_bars(means)}
    figure.add_bar(x=means["method"], y=100 * means["accuracy"], **own)
    if "random" in means:
        name = "As many random heads"
        figure.add_bar(x=means["method"], y=100 * means["random"], name=name, marker_color=GREY)
    figure.update_traces(hovertemplate="%{x}: %{y:.1f}%<extra></extra>")
    figure.update_yaxes(title="Accuracy (%)", range=[0, 103], showgrid=True)
    caption += f" The bars are means of {means['tasks'].max()} tasks, with 95% intervals."
    return Chart(styled(figure, 820, 380), caption, means)


def _tests_table(tests: pd.DataFrame, caption: str) -> Table:
    means = tests[tests["level"] == "all"]
    header = ["Setting", "Accuracy / exact (%)", "Change (points)"]
    rows = []
    for _, row in means.iterrows():
        change = Cell("") if pd.isna(row["gain"]) else estimate(row, "gain")
        rows.append([Cell(row["method"]), both_estimates(row), change])
    if "random" in means:
        header += ["Heads", "With random heads (%)"]
        sizes = means["heads"].map("{:.0f}".format).replace("nan", "")
        for cells, *texts in zip(rows, sizes, percent(means["random"], missing=""), strict=True):
            cells += map(Cell, texts)
    caption += (
        f" The figures are means of {means['tasks'].max()} tasks, with {means['n'].max():,} test "
        "items in all. Brackets give the 95% interval. The CSV has each task."
    )
    return Table(caption, header, [rows], tests)


def _kinds_table(kinds: pd.DataFrame) -> Table:
    by_kind = kinds.groupby("kind", sort=False)
    means = by_kind.mean(numeric_only=True)
    columns = {"Kind": means.index.str.replace("_", " ")}
    for role in ROLES[::-1]:  # A role that no head has gets empty cells.
        columns[role.capitalize()] = means[role].map("{:.3f}".format).replace("nan", "")
    columns["AUROC"] = with_errors(means["auroc"], by_kind["auroc"].sem())
    caption = (
        "For each kind of head, the table gives the mean score of the heads in each role, over "
        f"{kinds['task'].nunique()} tasks. AUROC is the chance that a needed head scores higher "
        "than a spared head, and ± gives its standard error over the tasks."
    )
    return plain_table(caption, columns, kinds)
