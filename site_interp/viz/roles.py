"""Head roles: their maps, their five tests, and how far seeds agree."""

import pandas as pd
import plotly.graph_objects as go

from site_interp.data.heads import ROLE_TESTS, ROLES
from site_interp.viz.charts import BLUE, GREY, ORANGE, Panels, error_bars, styled
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Cell, Table, both_estimates, percent, plain_table

_COLOURS = {"spared": ORANGE, "free": "#EEE", "needed": BLUE}
_ABOUT = """\
Each task was fitted twice more, with every gate pressed down and with every gate pressed up. The \
heads that stay open under both are needed, and those that stay shut under both are spared. The \
others are free. The claim is that the task fails without the needed heads as a set, or with the \
spared ones, and that the α of the free ones is noise.

Five tests put that to items that the fits never saw. In the first three the accuracy should \
stay near SITE's, and in the last two it should fall to 0-shot's. Do not trust a task's roles \
where its tests fail. Each stands beside the same test on as many random heads of each layer."""


def head_roles(
    roles: pd.DataFrame, tests: pd.DataFrame | None = None, agreement: pd.DataFrame | None = None
) -> Section:
    """From `studies.head_roles` and, if given, `role_tests` and `role_agreement`."""
    charts = {}
    tables = {}
    if len(roles):
        charts["head_roles"] = Chart(_role_maps(roles), "Each head's role in each task.", roles)
        if tests is not None:
            charts["role_tests_mean"] = _tests_chart(tests)
            tables["role_tests"] = _tests_table(tests)
    if agreement is not None and len(agreement):
        tables["role_agreement"] = _agreement_table(agreement)
    return Section("Head roles", charts, tables, _ABOUT, "head_roles")


def _role_maps(roles: pd.DataFrame) -> go.Figure:
    panels = Panels(roles["task"], "Layer", "Head")
    if len(panels.names) == 1:
        panels.enlarge(340)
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
    caption = f"The five tests, as means of {means['tasks'].max()} tasks, with 95% intervals."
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
    caption = (
        "Accuracy / exact accuracy (%) in the five tests, with 95% intervals. SITE is the fit of "
        "α alone. Random: the accuracy with as many random heads of each layer. Gain kept: the "
        "share of what SITE gains over 0-shot. A test fails on the wrong side of one half of that."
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
        f"The heads in each role, and how far {agreement['seeds'].iloc[0]} seeds agree. κ is 1 "
        "for the same heads, and 0 for chance. Opposed: heads that one seed needs and another "
        "spares. The further seeds average fewer prompts for their embeddings."
    )
    return plain_table(caption, columns, agreement, last)
