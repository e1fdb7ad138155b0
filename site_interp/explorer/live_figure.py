"""A plotly widget that the browser always gets whole."""

import copy

import plotly.graph_objects as go


class LiveFigure(go.FigureWidget):
    """It reaches the browser at its first `publish`.

    plotly opens an empty widget and sends the rest as changes. JupyterLab loses those that come
    while it loads the widget's code, and a reloaded page has none of them. Both show empty axes.
    """

    def open(self) -> None:
        """Left to `publish`."""

    def publish(self) -> None:
        """Make the figure as it stands the state that a page starts from."""
        self._widget_layout = copy.deepcopy(self._layout_obj._props)
        self._widget_data = copy.deepcopy(self._data)
        super().open()
