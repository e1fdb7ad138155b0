"""The explorers in JupyterLab, on a server of the test's own, and pages beside their CSVs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import site_interp as si
from site_interp.cli import main
from tests import planted

pytestmark = pytest.mark.slow
WAIT = 120_000
CELL = """
import os, time, ipywidgets, site_interp as si
from tests import planted

run, tasks = planted.run("run"), planted.tasks()[:1]
pairs = si.load_pairs([(f"{x}7q", f"{x}3q", "7", "3") for x in "jq"], space=False)
found = si.attribute(run.model, pairs, check=False)
both = [si.explorer.AttributionExplorer(run.model, pairs, found), si.explorer.Explorer(run, tasks)]

def slowly(make_card=both[0]._make_card):
    while os.path.exists("busy"):
        time.sleep(0.05)
    return make_card()

both[0]._make_card = slowly
ipywidgets.VBox(both)"""
TRANSFER = """
si.explorer.TransferExplorer(planted.reading_run("run"), planted.reading_tasks(), planted.SEARCH)"""


@pytest.fixture
def address(tmp_path):
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, (CELL, TRANSFER)))
    )
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "a.ipynb")
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    env = os.environ | {name: str(tmp_path / name) for name in folders}
    # A cell that JupyterLab draws late after a reload may miss its widget, so none is drawn late.
    settings = tmp_path / "settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"windowingMode": "none"}))
    env["JUPYTERLAB_SETTINGS_DIR"] = str(tmp_path / "settings")
    env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--expose-app-in-browser",
    ]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            while not (found := list(tmp_path.glob("JUPYTER_RUNTIME_DIR/jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.1)
            info = json.loads(next(found[0].parent.glob("jpserver-*.json")).read_text())
            yield f"{info['url']}lab/tree/a.ipynb?token={info['token']}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program("chromium", "google-chrome"))


def hover_on(page, figure, across, down, naming=""):
    """Move the mouse to these shares of a figure's width and height, and return the hover."""
    box = figure.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    hover = figure.locator(".hovertext")
    expect(hover).to_contain_text(naming, timeout=WAIT)
    return hover.text_content().replace("−", "-")


def click_on(page, figure, across, down, naming=""):
    hover_on(page, figure, across, down, naming)
    page.mouse.down()
    page.mouse.up()


def click_while_the_kernel_is_busy(page, busy):
    """Neither the moves of the mouse nor the wait may part a click from the tick after it."""
    scores = page.locator(".js-plotly-plot").first
    busy.touch()
    click_on(page, scores, 1 / 16, 0.25, "L0H0")
    working = page.get_by_text("Working…")
    expect(working).to_be_visible(timeout=WAIT)
    click_on(page, scores, 15 / 16, 0.75, "L1H7")
    hover_on(page, scores, 5 / 16, 0.25, "L0H2")
    page.get_by_label("Ablate this head").check()
    size = page.viewport_size
    page.set_viewport_size(size | {"height": 600})
    page.get_by_text("The likeliest token changes").evaluate("text => text.scrollIntoView()")
    expect(working).to_be_in_viewport()
    page.set_viewport_size(size)
    busy.unlink()
    expect(page.get_by_text("with the 1 dotted heads ablated")).to_be_visible(timeout=WAIT)
    expect(page.locator(".gtitle").first).to_contain_text("L1H7 on pairs", timeout=WAIT)
    assert scores.evaluate("plot => [plot.data[1].x, plot.data[1].y]") == [[7], [1]]  # the dots


def follow_a_failed_transfer(page, cell):
    figures = cell.locator(".js-plotly-plot")
    first_answer = cell.locator("tr").nth(1).locator("td").last
    expect(cell).to_contain_text("The donor's α: ignore", timeout=WAIT)
    expect(first_answer).to_contain_text("✗", timeout=WAIT)
    cell.get_by_label("Restore this head").check()
    expect(first_answer).to_contain_text("✓", timeout=WAIT)
    click_on(page, figures.first, 0.5 / 3, 0.75)  # the task `ignore`, with the α of `read`
    expect(cell).to_contain_text("The donor's α: read", timeout=WAIT)
    expect(cell).not_to_contain_text("Working", timeout=WAIT)
    click_on(page, figures.nth(2), 0.25, 15 / 16)
    expect(figures.last.locator(".gtitle")).to_contain_text("L0H0", timeout=WAIT)
    expect(cell).not_to_contain_text("Working", timeout=WAIT)


@pytest.mark.extra
def test_clicks_work_and_the_figures_survive_a_reload(address, browser, tmp_path):
    with browser.new_page(viewport={"width": 1400, "height": 4500}) as page:
        page.set_default_timeout(WAIT)
        page.on("dialog", lambda dialog: dialog.accept())
        errors = []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(address)
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        page.wait_for_function(f"{kernel}?.status == 'idle'")
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        maps = page.locator(".heatmaplayer image")
        titles = page.locator(".gtitle")
        expect(maps).to_have_count(5, timeout=WAIT)
        expect(titles).to_contain_text(["on pairs", "dense fit"], timeout=WAIT)

        click_while_the_kernel_is_busy(page, tmp_path / "busy")
        page.get_by_role("button", name="Switch all back").first.click()
        expect(page.get_by_text("with the 0 dotted heads ablated")).to_be_visible(timeout=WAIT)
        expect(page.get_by_role("columnheader", name="Exact effect")).to_be_visible()
        expect(page.locator(".ytitle").first).to_have_text("Layer")  # as in the static map

        follow_a_failed_transfer(page, page.locator(".jp-Cell").nth(1))

        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        page.reload()
        expect(titles).to_contain_text(["L1H7 on pairs", "dense fit"], timeout=WAIT)
        expect(maps).to_have_count(5, timeout=WAIT)
        assert page.locator(".barlayer .point").count() > 20
        outputs = page.locator(".jp-OutputArea-output").all_inner_texts()
        assert outputs[0] == ""  # a progress bar, which is gone
        assert not [text for text in outputs if "Error displaying" in text or "Loading" in text]
        assert not [error for error in errors if "anywidget" in error]


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """A file of pairs in the current folder. The commands run on the planted model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(si, "load_model", lambda *args, **options: planted.pair().model)
    rows = [f"{x}1q,{x}2q,7,3" for x in "jqxzbdfg"]
    Path("pairs.csv").write_text("\n".join(["clean,corrupt,answer,wrong", *rows]))
    return "pairs.csv"


def printed_rows(page, heading):
    """Return the cells of the table that has this heading, by the first cell of their row."""
    table = page.locator("table", has=page.locator("th", has_text=heading)).first
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return {first: rest for first, *rest in table.locator("tbody tr").evaluate_all(cells)}


def numbers(cells):
    return [float(part) for cell in cells for part in cell.split("±")]


def test_an_attributions_page_prints_what_its_csv_holds(browser, pairs, tmp_path):
    assert main(["attribute", pairs, "--no-space"]) == 0
    scores = pd.read_csv("attribution/attribution.csv", index_col="name")
    with browser.new_page(offline=True, viewport={"width": 1400, "height": 2500}) as page:
        page.goto((tmp_path / "attribution/attribution.html").as_uri())
        rows = printed_rows(page, "Exact effect")
        assert list(rows) == list(scores.index[scores["patched"]])
        for name, cells in rows.items():
            expected = scores.loc[name, ["score", "error", "effect", "effect_error"]].tolist()
            assert numbers(cells) == pytest.approx(expected, abs=6e-4)
        heads = page.locator(".js-plotly-plot").first
        hover = hover_on(page, heads, 3.5 / 9, 0.75, planted.READER)
        own = scores.loc[planted.READER]
        assert own["effect"] > 1 and hover.startswith(f"{own['score']:+.3f}")
        assert hover.endswith(f"± {own['error']:.3f}Exact effect: {own['effect']:+.3f}")


def test_the_gain_heatmap_prints_what_its_csv_holds(browser, tmp_path):
    """On so few items, a large gain is still within noise."""
    run = planted.reading_run(tmp_path / "run")
    scores = si.studies.cross_task(run, planted.reading_tasks()).set_index(["task", "alpha_from"])
    si.viz.save(si.viz.cross_task(scores.reset_index()), tmp_path, formats=["html"])
    gains = pd.read_csv(tmp_path / "cross_task_gain.csv", index_col="task").stack()
    assert (scores["gain"].abs()[~scores["signal"]] > 0.1).any()
    with browser.new_page(offline=True) as page:
        page.goto((tmp_path / "cross_task_gain.html").as_uri())
        expect(page.locator("h1")).to_have_text("Transfer between tasks")
        expect(page.locator("figcaption")).to_contain_text("beyond noise")
        expect(page.locator(".textpoint")).to_have_text([f"{100 * gain:z.0f}" for gain in gains])
        for number, ((task, donor), gain) in enumerate(gains.items()):
            place = (number % 2 + 0.5) / 2, (number // 2 + 0.5) / 2
            hover = hover_on(page, page, *place, f"Task: {task}α from: {donor}")
            verdict = "beyond" if scores["signal"][task, donor] else "within"
            assert f"Gain: {gain:.1%}" in hover and f"{verdict} noise" in hover


def test_a_circuits_page_works_offline(browser, pairs, tmp_path):
    assert main(["circuit", pairs, "--no-space", "--steps=2", "--size=2"]) == 0
    with browser.new_page(offline=True, viewport={"width": 1400, "height": 2500}) as page:
        faults = []
        page.on("pageerror", faults.append)
        page.on("requestfailed", faults.append)
        page.goto((tmp_path / "circuit/circuit.html").as_uri())
        diagram, curve = page.locator(".js-plotly-plot").all()
        expect(diagram.locator(".annotation-text")).to_have_text(["input", "L1H3", "logits"])
        lines = diagram.locator(".scatterlayer .js-line")
        expect(lines).to_have_count(2)
        box = lines.first.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(diagram.locator(".hovertext")).to_contain_text("a1.h3")
        expect(diagram.locator(".hovertext")).to_contain_text("->")
        diagram.locator(".traces", has_text="Into a value").locator(".legendtoggle").click()
        expect(lines).to_have_count(1)
        assert curve.locator(".point").count() >= 10
        expect(page.get_by_role("row", name="Knocked out").first).to_be_visible()
        tests = pd.read_csv("circuit/tests.csv", index_col="run")
        rows = printed_rows(page, "Run")
        assert list(rows) == list(tests.index.str.capitalize())
        for run, cells in rows.items():
            expected = tests.loc[run.lower(), ["faithfulness", "error", "kl", "kl_error", "metric"]]
            assert numbers(cells) == pytest.approx(expected.dropna().tolist(), abs=6e-4)
        assert not faults


@pytest.mark.parametrize(
    ("command", "page_name", "readout"),
    [("circuit", "circuit", "Edges into L1H3"), ("explain", "explanation", "L1H3 at END has")],
)
def test_a_click_on_a_head_says_what_it_reads(browser, pairs, command, page_name, readout):
    assert main([command, pairs, "--no-space", "--steps=2", "--size=2"]) == 0
    with browser.new_page(offline=True, viewport={"width": 1400, "height": 2500}) as page:
        page.goto(Path(page_name, f"{page_name}.html").resolve().as_uri())
        page.locator(".annotation-text", has_text=planted.READER).first.click(force=True)
        expect(page.locator(".picked")).to_contain_text(readout, timeout=WAIT)
