import re
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from plotly.callbacks import Points

import site_interp as si
from site_interp.explorer.maps import HeadMap
from site_interp.explorer.task_labels import alpha_cells
from tests import planted, tiny
from tests import reference_attention as plain

NOTEBOOK = Path(__file__).parents[2] / "analyses" / "head_roles.ipynb"
NASTY = "<script>a&b</script>"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return planted.run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def explorer(run):
    tasks = planted.tasks()
    return si.explorer.Explorer(run, tasks, si.studies.short_lists(run, tasks[:1], planted.SEARCH))


@pytest.fixture(scope="module")
def kernel():
    """One for both notebooks, since loading the libraries is much of a notebook's time."""
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


def outputs_of(notebook, kernel, folder):
    """Run it in that folder, with none of the last notebook's names."""
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd -q {folder}"))
    client = NotebookClient(notebook, km=kernel, timeout=300)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_a_click_shows_that_heads_card(explorer):
    explorer.map.data[0]._dispatch_on_click(Points(xs=[1], ys=[5]), None)
    assert (explorer.card.name, explorer.card.subject) == ("L1H5", "seven")
    assert explorer.card.writes["token"][0] == "7"
    assert explorer.map.data[0].z[5][1] == pytest.approx(explorer.card.alphas["alpha"][0])


def test_the_answer_follows_the_threshold_and_the_task(explorer):
    assert "the 3 dotted heads: <b><code>7" in explorer.answer.value
    explorer.threshold.value = 1
    assert "the 0 dotted heads: <b><code>0" in explorer.answer.value
    explorer.threshold.value, explorer.fit.value, explorer.task.value = 0.5, "dense", "three"
    assert "<b><code>3" in explorer.answer.value and explorer.card.subject == "three"


def test_an_error_is_shown_and_the_explorer_goes_on_with_the_typed_input(explorer):
    assert "Expected: <code>7" in explorer.answer.value
    explorer.text.value = "1" * 3000
    assert "context holds" in explorer.status.value and not explorer.answer.value
    explorer.text.value = ""
    explorer.task.value = "three"
    assert "dense fit is shown" in explorer.status.value and "<code>3" in explorer.answer.value
    explorer.text.value = "typed"
    explorer.task.value = "seven"
    assert explorer.text.value == "typed" and "Expected" not in explorer.answer.value


def test_one_head_can_be_switched_and_the_card_follows_the_dotted_heads(explorer):
    def injected():
        return "not injected" in explorer.card.removal["setting"][0]

    whole, head = injected(), explorer.head.value
    assert explorer.switch.value and "sparse fit" in explorer._card.layout.title.text
    assert "penalty" in explorer._about.value
    explorer.switch.value = False
    assert "the 2 dotted heads" in explorer.answer.value and head not in explorer.injection.heads()
    explorer.threshold.value = 1
    assert whole and not injected() and not explorer.switch.value
    explorer.switch.value = True
    assert explorer.injection.heads() == [head]


def test_a_failed_transfer_opens_first_and_one_restored_head_mends_it(tmp_path):
    run = planted.reading_run(tmp_path)
    explorer = si.explorer.TransferExplorer(run, planted.reading_tasks(), planted.SEARCH)

    def right(column):
        rows = explorer.answers
        return (rows[column].str[0] == rows["output"]).tolist()

    assert (explorer.task.value, explorer.donor.value) == ("read", "ignore")
    assert explorer.card.name == explorer.head.value == planted.READER
    assert explorer.card.removal["cost"][0] < -20  # it is better left alone than injected
    assert (explorer.map.data[-1].x[0], explorer.donor_map.data[-1].y[0]) == (1, 3)
    assert all(right("own")) and not right("donor")[0] and not right("restored")[0]
    explorer.switch.value = True
    assert all(right("restored")) and "With 1 restored" in explorer.answer.value
    explorer.reset.click()
    assert right("restored") == right("donor") and not explorer.switch.value
    explorer.restore.click()
    assert all(right("restored")) and len(explorer.map.data[1].x) == 10

    def click(donor, task):
        explorer.heatmap.data[0]._dispatch_on_click(Points(xs=[donor], ys=[task]), None)

    click("read", "read")
    assert "another task" in explorer.status.value
    click("α = 0.5 (control)", "read")
    assert "control is no task" in explorer.status.value
    click("read", "ignore")
    assert explorer.card.subject == explorer.blame["task"][0] == "ignore"
    assert not explorer.map.data[1].x and not explorer._explanation.layout.visibility


def test_an_attribution_opens_and_its_heads_can_be_ablated():
    model = planted.pair().model
    pairs = si.load_pairs([(f"{x}7<b>", f"{x}3<b>", "7", "3") for x in "jqxz"], space=False)
    found = si.attribute(model, pairs, method="patch", check=False)
    explorer = si.explorer.AttributionExplorer(model, pairs, found)
    assert explorer.card.name in planted.CARRIERS and explorer.card.direct["logit"][0] > 0
    assert "&lt;b&gt;" in explorer.answer.value and not explorer.status.value.count("Working")
    explorer.switch.value = True
    fall = (explorer.answers["metric"] - explorer.answers["metric_ablated"]).mean()
    assert fall == pytest.approx(found.heads.max().item(), abs=1e-3)
    explorer.top.value = 2
    assert set(explorer.ablated) == set(planted.CARRIERS)
    assert explorer.answers["metric_ablated"].mean() < 0 < explorer.answers["metric"].mean()
    explorer.ablate([])
    assert explorer.answers["metric_ablated"].equals(explorer.answers["metric"])


def marked_heads(trace):
    """Return the (x, y) cells of a map that have a mark."""
    return {(round(x), round(y)) for x, y in zip(trace.x, trace.y, strict=True)}


def label_at(figure, x, y):
    """Return the legend's entry for the colour of a cell."""
    cells = figure.data[0]
    return cells.colorbar.ticktext[cells.z[y][x]]


def test_a_map_of_alpha_marks_the_roles_and_can_be_coloured_by_part(explorer, run):
    roles = si.studies.head_roles(run, planted.tasks()[:1])
    for role, trace in (("needed", 3), ("spared", 4)):
        own = roles[roles["role"] == role]
        assert marked_heads(explorer.map.data[trace]) == set(
            zip(own["layer"], own["head"], strict=True)
        )
    assert (1, 5) in marked_heads(explorer.map.data[3]) and explorer.map.data[0].text[5][
        1
    ] == "needed"
    alphas = explorer.map.data[0].z
    explorer.colour.value = "part that is read"
    assert label_at(explorer.map, 1, 5) == "template"  # even attention, and most tokens lie there
    explorer.colour.value = "α"
    assert explorer.map.data[0].z == alphas and not explorer.map.data[0].colorbar.ticktext


def test_an_attributions_map_is_marked_and_coloured_and_its_prompt_is_shaded(model, reference):
    pairs = [("12 <q:", "34 <q:", "s", "c"), ("56 <j:", "78 <j:", "c", "s")]
    found = si.attribute(model, pairs, check=False)
    explorer = si.explorer.AttributionExplorer(model, pairs, found, marked={"L1H6": "a note"})
    assert (
        marked_heads(explorer.map.data[3]) == {(6, 1)}
        and explorer.map.data[0].text[1][6] == "a note"
    )
    explorer.colour.value = "part that is read"
    for row in si.attribute_attention(model, pairs, check=False).by_head().head(5).itertuples():
        assert label_at(explorer.map, row.head, row.layer) == row.reads

    explorer.head.value, explorer.pair.value = "L1H2", 2
    explorer.token.value = 3
    pattern = plain.run(reference, reference.tokenizer.encode(pairs[1][0])).patterns[1][2]
    weights = re.findall(r'title="([\d.]+)"', explorer._prompt.value)
    assert list(map(float, weights)) == pytest.approx(pattern[3].tolist(), abs=1e-3)
    assert "&lt;" in explorer._prompt.value and explorer._prompt.value.count("outline") == 1


def test_a_kind_has_one_colour_on_every_map():
    colours = []
    for labels in (["copying", "copying", "induction"], ["induction", "", "copying"]):
        figure = HeadMap.of(alpha_cells(), 1, 3, layers_down=True)
        figure.draw(torch.zeros(1, 3), torch.zeros(1, 3).bool(), (0, 0), np.array([labels]))
        assert [label_at(figure, x, 0) for x in range(3)] == [label or "none" for label in labels]
        cells = figure.data[0]
        colours.append(cells.colorscale[2 * cells.z[0][labels.index("induction")]][1])
    assert colours[0] == colours[1]


@pytest.mark.extra
def test_the_ioi_notebook_runs(kernel, model_folder, tmp_path):
    notebook = nbformat.read(NOTEBOOK.with_name("ioi_heads.ipynb"), 4)
    notebook.cells[
        1
    ].source += f"\nMODEL, PAIRS, HELD_OUT = {str(model_folder)!r}, PAIRS[:2], PAIRS[:2]"
    notebook.cells[1].source += "\nPAIRS = HELD_OUT = [(*pair[:2], 's', 'c') for pair in PAIRS]"
    notebook.cells[1].source += "\nPAIRS, STEPS = si.load_pairs(PAIRS, positions={'a': 3}), 2"
    outputs = outputs_of(notebook, kernel, tmp_path)
    kinds = [kind for output in outputs for kind in output.get("data", ())]
    assert kinds.count("application/vnd.plotly.v1+json") == 4
    assert any("of the top 16 heads are published" in output.get("text", "") for output in outputs)
    assert any("Straight to the logits" in str(output.get("data")) for output in outputs)


def test_without_widgets_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.delitem(sys.modules, "site_interp.explorer", raising=False)
    with pytest.raises(si.SiteError, match="notebook"):
        __import__("site_interp.explorer")


def test_objects_display_users_text_as_text(model):
    task = si.load_task([(NASTY, NASTY)] * 20, name=NASTY)
    injection = si.fit(model, task, **tiny.QUICK)
    for shown in (task, injection, si.evaluate(model, task, injection, split="valid")):
        assert "&lt;script&gt;a&amp;b" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()
    assert injection._repr_html_().count("<rect") == 16


def test_the_notebook_runs_and_then_opens_its_folder(kernel, model_folder, tmp_path):
    small = f"""
MODEL, RECIPE = {str(model_folder)!r}, si.Recipe(**{tiny.QUICK})
SEARCH = si.HeadSearch(role_steps=2)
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
    outputs = outputs_of(notebook, kernel, tmp_path)
    kinds = [kind for output in outputs for kind in output.get("data", ())]
    assert kinds.count("application/vnd.plotly.v1+json") >= 4
    assert "application/vnd.jupyter.widget-view+json" in kinds
    assert outputs[-1].text == "True True\n"


def test_one_button_switches_all_heads_back(model, task, tmp_path):
    explorer = si.explorer.Explorer(si.Run(tmp_path, model, recipe=si.Recipe(**tiny.QUICK)), [task])
    before = explorer.injection.heads()
    for head in ("L0H0", "L1H1"):
        explorer.head.value = head
        explorer.switch.value = not explorer.switch.value
    assert set(explorer.injection.heads()) ^ set(before) == {"L0H0", "L1H1"}
    explorer.reset.click()
    assert explorer.injection.heads() == before


def test_a_map_that_loads_while_the_answers_are_computed_has_its_dots(
    model, task, tmp_path, monkeypatch
):
    dots = []

    def note_the_dots(explorer):
        dots.append(len(explorer.map._widget_data[1].get("x", ())))

    monkeypatch.setattr(si.explorer.Explorer, "_show_answer", note_the_dots)
    explorer = si.explorer.Explorer(si.Run(tmp_path, model, recipe=si.Recipe(**tiny.QUICK)), [task])
    before = len(explorer.map.data[1].x)
    explorer.switch.value = not explorer.switch.value
    assert before != dots[-1] == len(explorer.map.data[1].x)


def test_the_explorer_adds_exact_effects_that_an_attribution_lacks(model):
    pairs = [("12:", "34:", "s", "c")]
    found = si.attribute(model, pairs, candidates=0)
    exact = si.attribute(model, pairs, method="patch").heads[found.top(1)[0]]
    card = si.explorer.AttributionExplorer(model, pairs, found).card
    assert card.effect == pytest.approx(exact.item(), abs=1e-4) and card.effect != card.score
