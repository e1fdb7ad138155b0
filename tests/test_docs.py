"""The docs name only what exists, and have the reference of the current code."""

import dataclasses
import functools
import inspect
import operator
import re
import runpy
import tomllib
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import site_interp as si
from tests import tiny

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs/api.md"
GUIDES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {REFERENCE})]
PAGES = [*GUIDES, ROOT / "CHANGELOG.md", REFERENCE]
CONTENTS = tomllib.loads((ROOT / "docs/api.toml").read_text(encoding="utf-8"))


@functools.cache
def anchors(page):
    """Return the anchors of a page's headings. As on GitHub, a repeated one gets a number."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{name}-{i}" if i else name for name, count in counts.items() for i in range(count)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_names_only_what_exists(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    known = set(re.findall(r"--[\w-]+", REFERENCE.read_text()))
    for code in re.findall(r"`(.+?)`", prose):
        for name in re.findall(r"\bsi\.([\w.]+)", code):
            operator.attrgetter(name)(si)
        if code.startswith("python -m benchmarks."):
            benchmark = code.split()[2].replace(".", "/")
            parameters = re.findall(r"(\w+): ", (ROOT / f"{benchmark}.py").read_text())
            known |= {f"--{name}" for name in parameters}
        for flag in re.findall(r"--[\w-]+", code):
            assert flag in known, flag
        if re.fullmatch(r"[\w/*]+\.py", code):
            folders = ("site_interp/**", "analyses", ".")
            assert any(any(ROOT.glob(f"{folder}/{code}")) for folder in folders), code


def test_the_api_reference_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert made["PAGE"].read_text() == made["page"](), "Run: python docs/make_api.py"


def columns_in(results):
    """Return the columns of each result that is a DataFrame, or of the DataFrames that it holds."""
    frames = {}
    for name, result in results.items():
        if isinstance(result, pd.DataFrame):
            frames[name] = result
            continue
        if hasattr(result, "to_frame"):
            frames[f"{name}.to_frame"] = result.to_frame()
        for field in dataclasses.fields(result) if dataclasses.is_dataclass(result) else ():
            if isinstance(value := getattr(result, field.name), pd.DataFrame):
                frames[f"{name}.{field.name}"] = value
    return {name: list(frame) for name, frame in frames.items()}


def listed_columns(section):
    """Return the reference's lists, with the columns of a table of scores written out."""
    scores = ", ".join(name for names in CONTENTS["scores"] for name in names.split(", "))
    return {
        name: re.split(r",\s+", columns.strip().replace("SCORES", scores))
        for name, columns in CONTENTS["columns"][section].items()
    }


def require_listed(section, results):
    found = {name: sorted(columns) for name, columns in columns_in(results).items()}
    assert {name: sorted(own) for name, own in listed_columns(section).items()} == found


@pytest.mark.slow
def test_the_reference_lists_the_columns_of_results(task):
    model = tiny.pair("gpt2").model
    pairs = si.load_pairs("ioi")[:6]
    found = si.attribute(model, pairs, by_position="named", points=1, candidates=0)
    attention = si.attribute_attention(model, pairs, points=1)
    edges = si.attribute_edges(model, pairs, points=1)
    results = {
        "list_tasks": si.list_tasks(),
        "line_up": si.line_up(model, pairs),
        "head_kinds": si.head_kinds(model),
        "faithfulness": si.faithfulness(model, pairs, found, ks=[1]),
        "Evaluation": si.evaluate(model, task, limit=1, max_new_tokens=1),
        "Attribution": found,
        "AttentionScores": attention,
        "AttentionScores.by_head": attention.by_head(),
        "HeadCard": si.pair_card(model, pairs, found, "L1H0"),
        "Explanation": si.explain(model, pairs, size=4, steps=1, draws=0),
        "EdgeScores": edges,
        "Circuit": edges.top(5),
        "CircuitResult": si.evaluate_circuit(model, pairs, edges.top(5), draws=0),
    }
    require_listed("si", results)


@pytest.mark.slow
@pytest.mark.extra
def test_the_reference_lists_the_columns_of_studies(tmp_path):
    """Every function of `studies` that returns a DataFrame is asked, on two short tasks."""
    loaded = si.load_tasks(["demo-past", "demo-plural"])
    tasks = [si.Task(one.name, one.train[:12], one.valid[:3], one.test[:3]) for one in loaded]
    run = si.Run(tmp_path, tiny.pair("gpt2").model, recipe=si.Recipe(**tiny.QUICK), shared_steps=2)
    search = si.HeadSearch(role_steps=2, sparse_steps=4, sparsities=(0.01,))
    arguments = {"run": run, "tasks": tasks, "search": search, "seeds": 2, "draws": 1}
    arguments |= {"task": tasks[0], "donor": tasks[1], "first": tasks[0], "second": tasks[1]}
    arguments |= {"shots": [1], "prompts": [1], "templates": [2], "counts": [1], "methods": []}
    arguments["roles"] = si.studies.head_roles(run, tasks, search)
    arguments["similarity"] = si.studies.task_similarity(run, tasks)
    results = {}
    for name in si.studies.__all__:
        function = getattr(si.studies, name)
        if not inspect.isfunction(function):
            continue
        signature = inspect.signature(function)
        if signature.return_annotation is pd.DataFrame:
            taken = {key: arguments[key] for key in signature.parameters if key in arguments}
            results[name] = function(**taken)
    require_listed("studies", results)
