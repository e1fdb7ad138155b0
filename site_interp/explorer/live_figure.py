"""A plotly widget that works in a slow browser, and after the page is reloaded."""

import copy

import plotly.graph_objects as go
import traitlets

# anywidget gives a widget's code two seconds to load, and after that drops every message to it.
# plotly's 5 MB can take longer. So this small module loads in its place, and fetches plotly's
# when a figure is first drawn, once for the page.
LOADER = """
export default {
  async render(view) {
    globalThis.siteInterpPlotly ??= import(
      URL.createObjectURL(new Blob([view.model.get("_plotly_code")], { type: "text/javascript" }))
    );
    const widget = (await globalThis.siteInterpPlotly).default();
    widget.initialize(view);
    return widget.render(view);
  },
};
"""


class LiveFigure(go.FigureWidget):
    _esm = LOADER
    _plotly_code = traitlets.Unicode(str(go.FigureWidget._esm)).tag(sync=True)

    def keep_for_reload(self) -> None:
        """plotly sends changes as messages, and a reloaded page gets only the state set here."""
        self._widget_layout = copy.deepcopy(self._layout_obj._props)
        self._widget_data = copy.deepcopy(self._data)
