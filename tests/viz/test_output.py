"""Figures, tables and the report, of tasks whose names and examples are hostile to every format."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import site_interp as si
from site_interp.viz.tables import Cell, Table, ranked
from tests import planted, tiny

NASTY = "<script>window.hacked=1</script> a&b_c 5% $x$"
FORMULA = "=1+1 | [é中]{\\"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    nouns = si.load_task("demo-plural").train[:30]
    tasks = [
        si.load_task([(f"{NASTY} {x}", "s & <b>_%") for x, _ in nouns], name=NASTY),
        si.load_task([(x, "s") for x, _ in nouns], name=FORMULA),
        si.load_task([("1" * 300, "s")] * 20, name="007"),
        si.load_task("demo-third"),
    ]
    options = {"recipe": si.Recipe(**tiny.QUICK), "limit": 3, "shared_steps": 2, "progress": False}
    run = si.Run(tmp_path_factory.mktemp("run"), tiny.pair("llama").model, **options)
    studies, viz = si.studies, si.viz
    main = studies.main_results(run, tasks)
    sections = [
        viz.main_results(pd.concat([main, main.assign(model=NASTY)])),
        viz.cross_task(studies.cross_task(run, tasks)),
        viz.cross_task(studies.cross_task(run, tasks), order="cluster"),
        viz.hard_injection(studies.hard_injection(run, tasks)),
        viz.task_agnostic(studies.task_agnostic(run, tasks), studies.shared_alpha(run, tasks)),
        viz.alpha_distribution(studies.alpha_distribution(run, tasks)),
        viz.training_dynamics(studies.training_dynamics(run, tasks)),
        viz.ablations(studies.ablations(run, tasks, shots=[0, 1], prompts=[1], templates=[1])),
    ]
    asked = run, tasks, si.HeadSearch(sparsities=(0.01,), sparse_steps=2, max_heads=3, role_steps=2)
    curves = studies.faithfulness(*asked, scores={NASTY: np.ones((2, 8))}, draws=1, items=2)
    times, overlap = (study(*asked, seeds=2) for study in (studies.stability, studies.seed_overlap))
    pair = studies.compare_tasks(run, *tasks[:2], asked[2], seeds=2)
    similarity = studies.task_similarity(run, tasks)
    roles, needed = studies.head_roles(*asked), studies.needed_heads(*asked)
    needs = studies.head_content(run, tasks, heads=needed, items=2)
    ablated = studies.necessity(run, tasks, heads=needed, draws=1)
    sections += [
        viz.head_roles(roles, studies.role_tests(*asked), studies.role_agreement(*asked, seeds=2)),
        viz.role_details(roles, needs, studies.spared_attention(*asked), ablated),
        viz.explain_transfer(studies.explain_transfer(run, *tasks[:2], asked[2])),
        viz.sparse_heads(studies.sparse_heads(*asked), studies.sparse_path(*asked)),
        viz.faithfulness(curves, studies.necessity(*asked, draws=2)),
        viz.content_controls(studies.content_controls(run, tasks), studies.head_content(*asked)),
        viz.stability(times, overlap, studies.null_alphas(run, tasks)),
        viz.compare_tasks(pair, studies.task_overlap(*asked, seeds=2)),
        viz.task_similarity(similarity, studies.predicts_transfer(similarity)),
    ]
    return run, tasks, sections


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program("chromium", "google-chrome"))


CHARTS_FIT = """[...document.querySelectorAll("figure")].every(figure => {
    const frame = figure.getBoundingClientRect();
    const chart = figure.querySelector(".main-svg").getBoundingClientRect();
    const caption = figure.querySelector("figcaption").getBoundingClientRect();
    return chart.right <= frame.right + 1 && Math.abs(chart.bottom - caption.top) < 5;
})"""


@pytest.mark.slow
def test_the_attribution_page_explains_itself(model, tmp_path, browser):
    pairs = [("<b>12:", "<b>34:", "s", "c"), ("<b>56:", "<b>78:", "c", "s")]
    found = si.attribute(model, pairs)
    si.viz.write_report(si.viz.attribution(found), path := tmp_path / "page.html", about_site=False)
    with browser.new_page(offline=True, viewport={"width": 900, "height": 800}) as page:
        page.goto(path.as_uri())
        page.wait_for_function(CHARTS_FIT, timeout=10_000)
        text = page.inner_text("body")
    best = found.to_frame().iloc[0]
    for wanted in (
        "Clean: “<b>12:”\nCorrupt: “<b>34:”",
        f"{found.runs['clean'].mean():.3f} on clean runs",
        f"{found.runs['corrupt'].mean():.3f} on corrupt runs",
        "the answer's logit less the wrong answer's",
        "Integrated gradient: The metric's mean slope",
        "Exact effect: How much worse",
        f"{best['name']}\t{best['score']:+.3f} ± {best['error']:.3f}\t{best['effect']:+.3f}",
    ):
        assert wanted in text


@pytest.mark.slow
def test_the_offline_heatmap_tells_a_cells_value_interval_and_control(tmp_path, browser):
    scores = si.studies.cross_task(planted.reading_run(tmp_path / "run"), planted.reading_tasks())
    si.viz.save(si.viz.cross_task(scores), tmp_path, formats=["html"])
    cell = scores.query("task == 'read' and alpha_from == 'ignore'").iloc[0]
    with browser.new_page(offline=True) as page:
        page.goto((tmp_path / "cross_task.html").as_uri())
        box = page.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + box["width"] / 6, box["y"] + 0.75 * box["height"])
        text = page.locator(".hovertext").text_content()
    assert f"Accuracy: {cell['accuracy']:.1%} (95% interval: {cell['low']:.1%} to " in text
    assert "α from: ignore" in text and f"Control: {cell['control']:.1%}" in text


def test_save_takes_a_card_a_figure_or_one_section(model, tmp_path):
    pairs = [("12:", "34:", "s", "c")]
    found = si.attribute(model, pairs, candidates=0)
    card, section = si.pair_card(model, pairs, found, "L1H2"), si.viz.attribution(found)
    for given, name in (
        (card, "L1H2_pairs.html"),
        (si.viz.pair_card(card), "figure_1.html"),
        (section, "attribution.html"),
    ):
        assert tmp_path / name in si.viz.save(given, tmp_path, formats=["html"])
    with pytest.raises(si.OptionError, match="Attribution is no section"):
        si.viz.save(found, tmp_path)


@pytest.mark.slow
def test_the_report_opens_offline_and_shows_users_text_as_text(study, tmp_path, browser):
    run, tasks, sections = study
    path = tmp_path / "report.html"
    si.viz.write_report(sections, path, title=NASTY, tasks=tasks, failures=run.failures)
    charts = sum(len(section.charts) for section in sections)
    with browser.new_page(offline=True) as page:
        faults, requests = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_function(f"document.querySelectorAll('.plot-container').length == {charts}")
        assert page.evaluate("window.hacked") is None
        assert page.inner_text("h1") == NASTY
        assert {NASTY, FORMULA, "007"} <= set(page.locator(".ytick text").all_text_contents())
        assert NASTY in page.locator(".annotation-text").all_text_contents()
        cells = page.locator("td").all_text_contents()
        assert {NASTY, "failed", *tasks[0].test[0]} <= set(cells)
        assert "context holds 512" in page.inner_text(".failures")
        buttons = page.locator(".modebar-btn").evaluate_all("b => b.map(one => one.dataset.title)")
        assert "Zoom" in buttons and not [title for title in buttons if "Share" in title]
        assert tasks[3].description in cells
        terms = page.locator(".terms dt").all_text_contents()
        assert {"α", "hard", "complement", "accuracy", "exact accuracy"} <= set(terms)
        assert not {"soft", "dense", "own"} & set(
            page.locator("th, .legendtext").all_text_contents()
        )
        for width in (900, 1024):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_function(CHARTS_FIT, timeout=10_000)
        assert not faults
        assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [
            path.as_uri()
        ]


def test_every_table_compiles(study, tmp_path, program):
    long = Table(
        NASTY,
        ["a"],
        [[[Cell("[x]*")], *([Cell(chr(code))] for code in range(0x460))]],
        pd.DataFrame(),
    )
    sections = [*study[2], si.viz.Section("", tables={"long": long})]
    tables = {
        path.name for path in si.viz.save(sections, tmp_path, formats=()) if path.suffix == ".tex"
    }
    body = "".join(rf"\input{{{name}}}\clearpage" for name in tables)
    start = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    (tmp_path / "all.tex").write_text(start + body + r"\end{document}")
    command = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    latex = (tmp_path / "main_results.tex").read_text()
    assert all(word in latex for word in (r"a\&b\_c", r"5\%", r"\$x\$"))


def test_csv_and_markdown_keep_text_as_text(study):
    table = study[2][0].tables["main_results"]
    names = pd.read_csv(io.StringIO(table.to_csv()), dtype=str)["task"]
    assert {NASTY, "'" + FORMULA, "007"} <= set(names)
    markdown = table.to_markdown()
    assert r"&lt;/script&gt; a&amp;b\_c 5% \$x\$" in markdown
    assert r"| =1+1 \| \[é中\]{\\ |" in markdown


def test_the_best_and_second_best_are_marked():
    values = [0.2, 0.9, 0.5, 0.5, float("nan")]
    cells = ranked([pd.Series({"accuracy": value, "low": 0, "high": 1}) for value in values])
    assert [cell.rank for cell in cells] == [0, 1, 2, 2, 0]
    table = Table("", list("abcde"), [[cells]], pd.DataFrame())
    assert r"\textbf{90.0}" in table.to_latex() and r"\underline{50.0}" in table.to_latex()
    assert "**90.0**" in table.to_markdown() and "| failed |" in table.to_markdown()


def test_heatmaps_and_extremes_show_the_right_cells():
    names = ["a", "b", "c", "d"]
    twin = {"a": "c", "c": "a", "b": "d", "d": "b"}
    cells = [
        (t, s, 0.8 if s == t else 0.6 if s == twin[t] else ord(s) / 1000)
        for t in names
        for s in names
    ]
    scores = pd.DataFrame(cells, columns=["task", "alpha_from", "accuracy"])
    scores = scores.assign(kind="k", n=10, low=0, high=1, relative=scores["accuracy"] / 0.8)
    section = si.viz.cross_task(scores)
    assert section.charts["cross_task"].figure.data[0].z[0] == pytest.approx([80, 9.8, 60, 10])
    assert section.tables["cross_task_top"].data["alpha_from"][:3].tolist() == ["a", "c", "d"]
    assert section.tables["cross_task_bottom"].data["alpha_from"][:3].tolist() == ["b", "d", "c"]
    order = (
        si.viz.cross_task(scores, order="cluster").charts["cross_task_clustered"].figure.data[0].x
    )
    assert twin[order[0]] == order[1]


def transfer(accuracies):
    """Each task scores these under the α's of a, b, c and so on."""
    names = list("abcdefg")[: len(accuracies)]
    cells = [(task, *pair) for task in names for pair in zip(names, accuracies, strict=True)]
    scores = pd.DataFrame(cells, columns=["task", "alpha_from", "accuracy"])
    return si.viz.cross_task(
        scores.assign(kind="k", n=10, low=0, high=1, relative=scores["accuracy"] / 0.5)
    )


@pytest.mark.parametrize(
    ("accuracies", "best", "worst"),
    [
        ([1, 1, 1, 1, 1, 0.5], ["a, b, c, d, e"], ["f", "b, c, d, e, a"]),
        ([1, 0.5, 0.5, 0.5, 0.5, 0], ["a", "b, c, d, e"], ["f", "b, c, d, e"]),
        ([1, 1, 0.6, 0.5, 0, 0], ["a, b", "c"], ["e, f", "d"]),
    ],
)
def test_tied_donors_share_a_row_and_none_is_dropped(accuracies, best, worst):
    tables = transfer(accuracies).tables
    for name, expected in (("cross_task_top", best), ("cross_task_bottom", worst)):
        donors = tables[name].data.query("task == 'a'")["alpha_from"]
        assert ", ".join(donors) == ", ".join(expected)
        shown = [f"{x[0]} and 4 more (see the CSV)" if len(x) > 12 else x for x in expected]
        assert [row[1].text for row in tables[name].blocks[0]] == shown


def test_a_heatmaps_numbers_stand_out_and_agree_with_its_hover():
    cells, numbers = transfer([0, 0.5, 1]).charts["cross_task_relative"].figure.data
    assert numbers.text[:3] == ("0", "100", "200") and "%{z:.0f}%" in cells.hovertemplate
    assert list(numbers.textfont.color[:3]) == ["white", "black", "black"]


@pytest.mark.parametrize(
    ("layers", "heads", "steps"), [(2, 12, (1, None)), (12, 2, (None, 1)), (1, 1, (1, 1))]
)
def test_a_short_axis_of_layers_or_heads_has_whole_ticks(layers, heads, steps):
    rows = [(task, *place) for task in "ab" for place in np.ndindex(layers, heads)]
    cells = pd.DataFrame(rows, columns=["task", "layer", "head"])
    pair = cells.assign(first="a", second="b", name="", verdict="shared")
    pair = pair.assign(seeds=2, in_first=2, in_second=2)
    for chart in (
        si.viz.head_roles(cells.assign(role="free")).charts["head_roles"],
        si.viz.alpha_distribution(cells.assign(alpha=0.5)).charts["alpha"],
        si.viz.compare_tasks(pair).charts["task_pair_map"],
    ):
        axes = zip(chart.figure.select_xaxes(), chart.figure.select_yaxes(), strict=True)
        assert {(x.dtick, y.dtick) for x, y in axes} == {steps}


def test_the_row_of_all_tasks_shares_out_their_summed_worth():
    rows = [("a", "answers", 3.0), ("a", "query", 1.0), ("b", "answers", 0.0), ("b", "query", 4.0)]
    sources = pd.DataFrame(rows, columns=["task", "part", "worth"])
    sources = sources.assign(name="L0H0", role="needed", attention=0.5)
    shares = si.viz.embedding_sources(sources).charts["worth_by_part"].data.set_index("Task")
    assert shares.loc["all tasks"].to_dict() == {"answers": 3 / 8, "query": 5 / 8}


def test_every_section_explains_itself_and_every_hover_is_labelled(study):
    for section in study[2]:
        assert len(section.text.split()) > 25 and section.name
        for name, chart in section.charts.items():
            assert "sendChartToCloud" in chart.figure.layout.modebar.remove
            for trace in chart.figure.data:
                assert trace.hoverinfo == "skip" or ": " in trace.hovertemplate, name


def test_both_accuracies_stand_side_by_side():
    row = {"model": "m", "level": "all", "task": "", "kind": "all", "tasks": 1, "n": 9}
    row |= dict.fromkeys(["low", "exact_low", "gain", "gain_low", "gain_high"], 0)
    row |= {"high": 1, "exact_high": 1, "demonstrations": "fresh"}
    scores = pd.DataFrame(
        {"method": ["2-shot", "SITE"], "accuracy": [0.7, 1], "exact_accuracy": [0.6, 0]}
    ).assign(**row)
    section = si.viz.main_results(scores)
    (table,) = section.distinct_tables().values()
    assert "<ins>70.0</ins> / **60.0**" in table.to_markdown()
    assert r"\textbf{100.0} / \underline{0.0}" in table.to_latex()
    bars = section.charts["main_results_by_kind"].figure.select_traces({"type": "bar"})
    assert [bar.y[0] for bar in bars] == [70, 100, 60, 0]


def test_folders_hold_every_row_once(study, tmp_path):
    flat = si.viz.save(study[2], tmp_path / "flat", formats=())
    filed = si.viz.save(study[2], tmp_path / "filed", formats=(), folders=True)
    assert {path.parent.name for path in filed} == {section.name for section in study[2]}

    def tables(paths):
        frames = (
            pd.read_csv(path, dtype=str).fillna("") for path in paths if path.suffix == ".csv"
        )
        return [frozenset(frozenset(row.items()) for row in f.to_dict("records")) for f in frames]

    assert set().union(*tables(flat)) == set().union(*tables(filed))
    assert len(set(tables(filed))) == len(tables(filed)) < len(tables(flat))


@pytest.mark.slow
def test_static_images(study, tmp_path, program):
    program("chromium", "google-chrome")
    si.viz.save(study[2][1:2], tmp_path, formats=("png", "svg", "pdf"))
    for suffix, start in (("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")):
        assert (tmp_path / f"cross_task.{suffix}").read_bytes().startswith(start)
    assert "<script>" not in (tmp_path / "cross_task.svg").read_text()


@pytest.mark.parametrize("missing", ["exporter", "browser"])
def test_without_static_export_the_rest_is_written(study, tmp_path, monkeypatch, missing):
    if missing == "exporter":
        monkeypatch.setitem(sys.modules, "kaleido", None)
    else:
        monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no-browser"))
    with pytest.warns(UserWarning, match="No static images"):
        written = si.viz.save(study[2][1:2], tmp_path)
    assert {path.suffix for path in written} == {".csv", ".html", ".md", ".tex"}
