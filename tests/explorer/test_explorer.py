import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from plotly.callbacks import Points

import site_interp as si
from tests import planted, tiny

NOTEBOOK = Path(__file__).parents[2] / "analyses" / "head_roles.ipynb"
NASTY = "<script>a&b</script>"
pytestmark = pytest.mark.slow


@pytest.fixture
def explorer(tmp_path):
    run, tasks = planted.run(tmp_path), planted.tasks()
    return si.explorer.Explorer(run, tasks, si.studies.short_lists(run, tasks[:1], planted.SEARCH))


def test_a_click_shows_that_heads_card(explorer):
    explorer.map.data[0]._dispatch_on_click(Points(xs=[1], ys=[5]), None)
    assert (explorer.card.name, explorer.card.task) == ("L1H5", "seven")
    assert explorer.card.promoted["token"][0] == "7"
    assert explorer.map.data[0].z[5][1] == pytest.approx(explorer.card.alphas["alpha"][0])


def test_the_answer_follows_the_threshold_and_the_task(explorer):
    assert "the 3 dotted heads: <b><code>7" in explorer.answer.value
    explorer.threshold.value = 1
    assert "the 0 dotted heads: <b><code>0" in explorer.answer.value
    explorer.threshold.value, explorer.fit.value, explorer.task.value = 0.5, "dense", "three"
    assert "<b><code>3" in explorer.answer.value and explorer.card.task == "three"


def test_an_error_is_shown_and_the_explorer_goes_on(explorer):
    explorer.text.value = "1" * 3000
    assert "context holds" in explorer.status.value and not explorer.answer.value
    explorer.task.value = "three"
    assert "dense fit is shown" in explorer.status.value and "<code>3" in explorer.answer.value


def test_without_widgets_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.delitem(sys.modules, "site_interp.explorer", raising=False)
    with pytest.raises(si.SiteError, match="notebook"):
        __import__("site_interp.explorer")


def test_objects_display_users_text_as_text(model):
    task = si.load_task([(NASTY, NASTY)] * 20, name=NASTY)
    injection = si.fit(model, task, **tiny.QUICK)
    for shown in (task, injection, si.evaluate(model, task, injection)):
        assert "&lt;script&gt;a&amp;b" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()
    assert injection._repr_html_().count("<rect") == 16


def test_the_notebook_runs_and_then_opens_its_folder(model_folder, tmp_path):
    small = f"""
MODEL, SEEDS, RECIPE = {str(model_folder)!r}, 2, si.Recipe(**{tiny.QUICK})
SEARCH = si.HeadSearch(sparsities=(0.01,), sparse_steps=2)
TASKS = [si.load_task(si.load_task(name).train[:20], name=name + "s") for name in TASKS[:2]]
OWN_TASKS = TASKS"""
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    start = next(
        i for i, c in enumerate(notebook.cells) if "parameters" in c.metadata.get("tags", ())
    )
    notebook.cells[start].source += small
    again = "FOLDER = 'site-interp-demo/heads'\n" + notebook.cells[start + 1].source
    notebook.cells += map(
        nbformat.v4.new_code_cell, (again, "print(run.recipe == RECIPE, tasks == TASKS)")
    )
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    kinds = [kind for output in outputs for kind in output.get("data", ())]
    assert kinds.count("application/vnd.plotly.v1+json") >= 6
    assert "application/vnd.jupyter.widget-view+json" in kinds
    assert outputs[-1].text == "True True\n"
