"""The explorers in JupyterLab, on a server of the test's own, and a circuit's page."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import site_interp as si
from site_interp.cli import main
from tests import planted

pytestmark = pytest.mark.slow
WAIT = 120_000
CELL = """
import ipywidgets, site_interp as si
from tests import planted

run, tasks = planted.run("run"), planted.tasks()[:1]
pairs = si.load_pairs([(f"{x}7q", f"{x}3q", "7", "3") for x in "jq"], space=False)
found = si.attribute(run.model, pairs, check=False)
both = [si.explorer.AttributionExplorer(run.model, pairs, found), si.explorer.Explorer(run, tasks)]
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


def click_on(page, figure, across, down):
    box = figure.locator(".nsewdrag").bounding_box()
    point = box["x"] + across * box["width"], box["y"] + down * box["height"]
    page.mouse.move(*point)
    figure.locator(".hovertext").wait_for()
    page.mouse.click(*point)


def follow_a_failed_transfer(page, cell):
    figures = cell.locator(".js-plotly-plot")
    first_answer = cell.locator("tr").nth(1).locator("td").last
    expect(cell).to_contain_text("The donor's α: ignore", timeout=WAIT)
    expect(first_answer).to_contain_text("✗")
    cell.get_by_label("Restore this head").check()
    expect(first_answer).to_contain_text("✓", timeout=WAIT)
    click_on(page, figures.first, 0.5 / 3, 0.75)  # the task `ignore`, with the α of `read`
    expect(cell).to_contain_text("The donor's α: read", timeout=WAIT)
    expect(cell).not_to_contain_text("Working", timeout=WAIT)
    click_on(page, figures.nth(2), 0.25, 15 / 16)
    expect(figures.last.locator(".gtitle")).to_contain_text("L0H0", timeout=WAIT)
    expect(cell).not_to_contain_text("Working", timeout=WAIT)


def test_clicks_work_and_the_figures_survive_a_reload(address, program):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium", "google-chrome"))
        page = browser.new_page(viewport={"width": 1400, "height": 4500})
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

        page.get_by_label("Ablate this head").check()
        expect(page.get_by_text("with the 1 dotted heads ablated")).to_be_visible(timeout=WAIT)
        page.get_by_role("button", name="Switch all back").first.click()
        expect(page.get_by_text("with the 0 dotted heads ablated")).to_be_visible(timeout=WAIT)
        expect(page.get_by_role("columnheader", name="Exact effect")).to_be_visible()
        expect(page.locator(".ytitle").first).to_have_text("Layer")  # as in the static map
        click_on(page, page.locator(".js-plotly-plot").first, 15 / 16, 0.75)
        expect(titles.first).to_contain_text("L1H7 on pairs", timeout=WAIT)

        follow_a_failed_transfer(page, page.locator(".jp-Cell").nth(1))

        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        page.reload()
        expect(titles).to_contain_text(["L1H7 on pairs", "dense fit"], timeout=WAIT)
        expect(maps).to_have_count(5)
        assert page.locator(".barlayer .point").count() > 20
        outputs = page.locator(".jp-OutputArea-output").all_inner_texts()
        assert outputs[0] == ""  # a progress bar, which is gone
        assert not [text for text in outputs if "Error displaying" in text or "Loading" in text]
        assert not [error for error in errors if "anywidget" in error]


def test_a_circuits_page_works_offline(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(si, "load_model", lambda *args, **options: planted.pair().model)
    rows = [f"{x}1q,{x}2q,7,3" for x in "jqxzbdfg"]
    Path("pairs.csv").write_text("\n".join(["clean,corrupt,answer,wrong", *rows]))
    assert main(["circuit", "pairs.csv", "--no-space", "--steps=2", "--size=2"]) == 0
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium", "google-chrome"))
        page = browser.new_page(offline=True, viewport={"width": 1400, "height": 2500})
        faults = []
        page.on("pageerror", faults.append)
        page.on("requestfailed", faults.append)
        page.goto((tmp_path / "circuit/circuit.html").as_uri())
        diagram, curve = page.locator(".js-plotly-plot").all()
        expect(diagram.locator(".annotation-text")).to_have_text(["input", "a1.h3", "logits"])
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
        assert not faults
