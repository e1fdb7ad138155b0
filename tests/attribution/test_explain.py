"""Explanations, on a model in which the right one is known, and against plain patching."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import site_interp as si
from site_interp.attribution import explain as explaining
from site_interp.cli import main
from site_interp.data.held_out import split_pairs
from tests import planted, tiny
from tests import reference_patching as plain
from tests.attribution.test_circuits import QUIET, READING

ROWS = [(f"{a}1{b}2q", f"{a}3{b}4q", "s", "c") for a in "jqxz" for b in "bdf"]


@pytest.fixture(scope="module")
def story():
    return si.explain(planted.pair().model, READING, steps=5, **QUIET)


def test_the_planted_head_is_the_whole_explanation(story):
    assert story.heads[["name", "at", "reads", "group"]].to_numpy().tolist() == [
        [planted.READER, "END", "diff1", 1]
    ]
    assert story.sentences == [
        "At END, head L1H3 reads diff1, and writes to the logits in favour of the answer."
    ]
    assert story.links[["source", "reader", "into"]].to_numpy().tolist() == [
        [1, "logits", "logits"]
    ]
    shares = story.tests.set_index("run")["faithfulness"]
    found = [
        story.faithfulness,
        story.groups["lost"][0],
        shares["knocked out"],
        shares["random set"],
    ]
    assert found == pytest.approx([1, 1, 0, 0], abs=0.05)
    assert (story.n, story.n_fitted, story.size_rule) == (4, 8, "smallest")
    assert "The MLPs were left running" in str(story)


@pytest.mark.parametrize("name", ["llama", "neox"])
def test_its_figures_are_those_of_plain_patching_on_pairs_that_it_held_out(name, monkeypatch):
    """The model is new and deep, so its first patched runs take every shortcut at once."""
    config = tiny.CONFIGS[name]()
    config.num_hidden_layers = 4
    model, reference = tiny.pair_of(tiny.plain_model(config))
    splits = []
    split = explaining._split
    monkeypatch.setattr(
        explaining, "_split", lambda *args: splits.append(split(*args)) or splits[0]
    )
    story = si.explain(model, si.load_pairs(ROWS), size=12, steps=3, draws=0, **QUIET)
    fitted, tested = (experiment.pairs for experiment in splits[0])
    assert len(tested) == story.n and not set(fitted) & set(tested)

    def logits(pair, nodes):
        parts = si.line_up(model, [pair])["part"]
        source = plain.unchanged(reference, pair.corrupt)[1]

        def change(component, values):
            if component[1] == "mlp":
                return values
            kept = torch.tensor([(*component, part) in nodes for part in parts])
            return values.where(kept[:, None].to(values.device), source[component])

        return plain.run(reference, pair.clean, change)[0]

    nodes = set(story.heads[["layer", "head", "at"]].itertuples(index=False, name=None))
    gains = []
    kls = []
    for pair in tested:
        runs = [plain.unchanged(reference, pair.clean)[0], logits(pair, nodes), logits(pair, ())]
        whole, own, empty = (plain.logit_diff(reference, pair, run) for run in runs)
        gains.append([own - empty, whole - empty])
        kls.append(
            (runs[0].softmax(-1) * (runs[0].log_softmax(-1) - runs[1].log_softmax(-1))).sum()
        )
    own, whole = torch.tensor(gains).mean(0)
    assert len(nodes) == 12
    expected = [(own / whole).item(), torch.tensor(kls).mean().item()]
    assert [story.faithfulness, story.kl] == pytest.approx(expected, abs=1e-3, rel=1e-3)


def test_a_link_is_the_sum_of_its_edges(model):
    pairs = si.load_pairs([(f"{a}{b}1", f"{a}{b}2", "s", "c") for a in "jq" for b in "bdf"])
    story = si.explain(model, pairs, size=16, steps=1, draws=0, **QUIET)  # all differ at END alone
    fitted = [pair for pair in pairs if pair not in split_pairs(pairs, 2, 0)[1]]
    edges = si.attribute_edges(model, fitted, **QUIET).to_frame().set_index("edge")["score"]
    names = "a" + story.heads["layer"].astype(str) + ".h" + story.heads["head"].astype(str)
    members = names.groupby(story.heads["group"]).agg(list)
    assert {"q", "logits"} <= set(story.links["into"])
    for link in story.links.itertuples():
        readers = [f"{name}<{link.into}>" for name in members.get(link.reader, [])] or ["logits"]
        total = sum(edges.get(f"{a}->{b}", 0) for a in members[link.source] for b in readers)
        assert link.score == pytest.approx(total, abs=1e-3)


def test_no_link_of_the_diagram_crosses_a_box(model):
    story = si.explain(model, ROWS, size=40, steps=1, draws=0, **QUIET)
    figure = si.viz.explanation(story).charts["explanation"].figure
    boxes = [shape for shape in figure.layout.shapes if shape.layer != "below"]
    links = [trace for trace in figure.data if len(trace.x) > 1]
    main = story.main_links
    assert len(links) == (main["source"] != main["reader"]).sum() > 5
    for link in links:
        places = np.linspace(0, len(link.x) - 1, 2000)
        x, y = (np.interp(places, range(len(own)), own) for own in (link.x, link.y))
        for box in boxes:
            assert not ((box.x0 < x) & (x < box.x1) & (box.y0 < y) & (y < box.y1)).any()


def test_it_says_so_where_no_small_set_keeps_the_behaviour(model, monkeypatch):
    monkeypatch.setattr(explaining, "_MOST_KL", -1)
    story = si.explain(model, ROWS, steps=1, draws=0, **QUIET)
    assert (story.size_rule, len(story.heads)) == ("readable", 40)
    assert "No set of up to 80 nodes kept" in " ".join(str(story).split())
    assert not set(story.left_out[["name", "at"]].itertuples(index=False)) & set(
        story.heads[["name", "at"]].itertuples(index=False)
    )


def test_a_task_is_explained_on_validation_items_and_tested_on_test_items(model, task):
    story = si.explain(model, task, n_shots=2, size=5, steps=1, limit=3, draws=0, **QUIET)
    assert any(story.examples["clean"][0].endswith(f"Q: {x}\nA:") for x, _ in task.test)
    assert set(story.heads["at"]) <= {"answers", "inputs", "template", "query", "END"}


def test_bad_arguments_are_refused(model):
    with pytest.raises(si.TaskError, match="four at the least"):
        si.explain(model, ROWS[:3], **QUIET)
    with pytest.raises(si.OptionError, match=r"there are only \d+ nodes"):
        si.explain(model, ROWS, size=9999, **QUIET)


def test_the_command_prints_the_sentences_and_writes_the_tables(
    story, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(si, "load_model", lambda *args, **options: planted.pair().model)
    pd.DataFrame(list(READING)).to_csv("pairs.csv", index=False)
    assert main(["explain", "pairs.csv", "--no-space", "--steps=5"]) == 0
    page = Path("explanation/explanation.html").read_text()
    assert story.sentences[0] in capsys.readouterr().out and story.sentences[0] in page
    assert not re.search(r'<script[^>]* src="http', page)
    assert pd.read_csv("explanation/heads.csv")["name"].tolist() == [planted.READER]


@pytest.mark.extra
def test_ioi_in_gpt2_has_the_published_groups():
    story = si.explain(si.load_model("openai-community/gpt2"), si.load_pairs("ioi"))
    assert len(story.heads) <= 45 and len(story.groups) <= 14
    assert story.faithfulness == pytest.approx(0.92, abs=0.03)  # as the README says
    assert story.kl <= 0.2
    places = story.groups.query("score > 0").set_index(["at", "reads"])["group"]
    published = [("END", "IO"), ("END", "S2"), ("S2", "S1+1"), ("S2", "S1"), ("S1+1", "S1")]
    assert set(published) <= set(places.index)
    links = story.main_links[["source", "reader", "into"]].to_numpy().tolist()
    assert [places["END", "S2"], places["END", "IO"], "q"] in links
