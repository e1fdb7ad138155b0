"""Charts and tables of head roles: their maps, their five tests, and how well seeds agree."""

import pandas as pd
import plotly.graph_objects as go

from site_interp.data.heads import ROLE_TESTS, ROLES
from site_interp.viz.charts import BLUE, GREY, ORANGE, error_bars, head_panels, styled
from site_interp.viz.comparisons import count_range
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Cell, Table, both_estimates, percent, plain_table

_COLOURS = {"spared": ORANGE, "free": "#EEE", "needed": BLUE}
_ABOUT = """\
Each task was fitted twice more: once with every gate pressed down, and once with every gate \
pressed up. A head is needed if its gate stays open in both fits, and spared if its gate stays \
shut in both. The other heads are free. These roles make three claims: the task fails without the \
set of needed heads, it fails if the spared heads are injected, and the α of the free heads is \
noise.

Five tests check these claims on items that the fits never saw. The first three inject the needed \
heads alone, all but the spared heads, and the needed heads with a random half of the free heads. \
In these tests, the accuracy should stay near SITE's. The last two start from SITE's hard gates, \
and turn the needed heads off or the spared heads on. In these tests, the accuracy should fall to \
the 0-shot level.

Each test is shown beside a control, which is the same test on as many random heads of each \
layer. Do not trust a task's roles if its tests fail."""


def head_roles(
    roles: pd.DataFrame, tests: pd.DataFrame | None = None, agreement: pd.DataFrame | None = None
) -> Section:
    """Return a section with each task's map of head roles, their tests, and the seeds' agreement.

    `roles` is the result of `studies.head_roles`. The optional `tests` and `agreement` are the
    results of `studies.role_tests` and `studies.role_agreement`.
    """
    charts = {}
    tables = {}
    if len(roles):
        caption = "Each map shows the role of every head in one task."
        charts["head_roles"] = Chart(_role_maps(roles), caption, roles)
        if tests is not None:
            charts["role_tests_mean"] = _tests_chart(tests)
            tables["role_tests"] = _tests_table(tests)
    if agreement is not None and len(agreement):
        tables["role_agreement"] = _agreement_table(agreement)
    return Section("Head roles", charts, tables, _ABOUT, "head_roles")


def _role_maps(roles: pd.DataFrame) -> go.Figure:
    panels = head_panels(roles)
    for task, rows in roles.groupby("task", sort=False):
        grid = rows.pivot(index="head", columns="layer", values="role")
        panels.figure.add_heatmap(
            z=grid.map(ROLES.index).to_numpy(),
            text=grid.to_numpy(),
            coloraxis="coloraxis",
            hovertemplate="L%{x}H%{y}: %{text}<extra></extra>",
            **panels.place(task),
        )
    bands = [(end / 3, _COLOURS[role]) for i, role in enumerate(ROLES) for end in (i, i + 1)]
    bar = {"tickvals": [0, 1, 2], "ticktext": ROLES, "ticks": "", "thickness": 14}
    bar |= {"lenmode": "pixels", "len": 100, "y": 1, "yanchor": "top"}
    axis = {"colorscale": bands, "cmin": -0.5, "cmax": 2.5, "colorbar": bar}
    return panels.finish(coloraxis=axis)


def _tests_chart(tests: pd.DataFrame) -> Chart:
    means = tests[tests["level"] == "all"]
    drawn = means[means["method"].isin(ROLE_TESTS)]
    figure = go.Figure()
    figure.add_bar(
        x=means["method"],
        y=100 * means["accuracy"],
        error_y=error_bars(means),
        name="As fitted",
        marker_color=BLUE,
    )
    figure.add_bar(x=drawn["method"], y=100 * drawn["random"], name="Random", marker_color=GREY)
    figure.update_traces(hovertemplate="%{x}: %{y:.1f}%")
    figure.update_yaxes(title="Accuracy (%)", range=[0, 103], showgrid=True)
    caption = (
        f"The bars show the mean accuracy of {means['tasks'].max()} tasks in each test. Error "
        "bars are 95% intervals."
    )
    return Chart(styled(figure, 820, 380), caption, means)


def _tests_table(tests: pd.DataFrame) -> Table:
    methods = ["0-shot", "SITE", *ROLE_TESTS]

    def scores(name: str, rows: pd.DataFrame) -> list[Cell]:
        return [Cell(name), *(both_estimates(rows.loc[method]) for method in methods)]

    def shares(name: str, values: pd.Series) -> list[Cell]:
        return [Cell(name), *map(Cell, percent(values[methods], missing=""))]

    each = tests[tests["level"] == "task"].set_index("method").groupby("task", sort=False)
    blocks = []
    for task, rows in each:
        block = [scores(task, rows), shares("random", rows["random"])]
        if (rows["verdict"] == "fails").any():
            block.append([Cell("verdict"), *map(Cell, rows["verdict"][methods])])
        blocks.append(block)
    means = tests[tests["level"] == "all"].set_index("method")
    last = [scores(f"Mean ({means['tasks'].max()})", means), shares("random", means["random"])]
    last += [shares("Gain kept", means["kept"]), shares("random", means["random_kept"])]
    n = count_range(tests.loc[tests["level"] == "task", "n"])
    caption = (
        "The table gives the accuracy / exact accuracy (%) in the five tests. Brackets hold 95% "
        f"intervals, and each task has n = {n} items. Here SITE fits nothing but α. A “random” "
        "row repeats the row above it with as many random heads of each layer. “Gain kept” is "
        "the share (%) of SITE's gain over 0-shot that a test keeps. The first three tests must "
        "keep over half of that gain, and the last two must keep under half."
    )
    return Table(caption, ["Task", *methods], [*blocks, last], tests)


def _agreement_table(agreement: pd.DataFrame) -> Table:
    columns = {"Task": agreement["task"].unique()}
    last = ["Mean"]
    for role, rows in agreement.groupby("role", sort=False):
        shown = {
            role.capitalize(): (rows["heads"], "{:.0f}"),
            f"κ, {role}": (rows["kappa"], "{:.2f}"),
        }
        if role == "spared":
            shown["Opposed"] = rows["opposed"], "{:.1f}"
        for heading, (values, pattern) in shown.items():
            columns[heading] = values.map(pattern.format)
            last.append(pattern.format(values.mean()))
    caption = (
        "The table counts the heads in each role, and shows how well "
        f"{agreement['seeds'].iloc[0]} seeds agree on them. Cohen's κ is 1 if two seeds find the "
        "same heads, and 0 if they overlap by chance. “Opposed” is the mean number of heads that "
        "one seed needs and another spares. The counts of roles are from the first seed. The "
        "embeddings of the other seeds may average fewer prompts."
    )
    return plain_table(caption, columns, agreement, last)
