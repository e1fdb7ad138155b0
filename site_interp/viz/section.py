"""One study's figures and tables."""

from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go

from site_interp.viz.tables import Table


@dataclass(frozen=True)
class Chart:
    figure: go.Figure
    caption: str
    data: pd.DataFrame
    """The numbers behind it."""


@dataclass(frozen=True)
class Section:
    """Charts and tables, each under the name of its files."""

    title: str
    charts: dict[str, Chart] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
