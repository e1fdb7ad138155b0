"""Nothing is tested on an input that helped to fit it or to choose it."""

import dataclasses
import warnings
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import site_interp as si
from site_interp.attribution import circuit_evaluation
from site_interp.cli import main
from site_interp.data.built_in_pairs import BUILT_IN_PAIRS
from site_interp.data.held_out import new_pairs, split_pairs
from site_interp.data.pairs import Pair
from tests import planted, tiny

QUIET = {"check": False, "progress": False}
ROWS = [*planted.reading_tasks()[0].train, *planted.reading_tasks()[0].test]
TARGET = si.Task("target", ROWS[:16], ROWS[16:20], ROWS[20:30])
RECIPE = planted.RECIPE.with_options({"n_shots": 4, "steps": 10, "checkpoint_every": 10})


def donor(name, seen):
    """Return a task that is fitted on these test items of the target, one of them to validate."""
    *trained, validated = [(TARGET.test[i].input, "7") for i in seen]
    fresh = [(f"{name[0]}{x}", "7") for x, _ in ROWS[:12]]
    return si.Task(name, fresh[:6] + trained, [*fresh[6:8], validated], fresh[8:])


FEW, OTHERS, MOST = donor("few", [0, 1]), donor("others", [1, 5, 9]), donor("most", range(6))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return si.Run(folder, planted.pair().model, recipe=RECIPE, progress=False)


def accuracy(run, name, left_out):
    """Return the target's accuracy under a task's α, on the test items that are not left out."""
    fits = run.injections([TARGET, FEW, OTHERS])
    mixed = fits["target"].replace(alpha=fits[name].alpha)
    kept = [item for number, item in enumerate(TARGET.test) if number not in left_out]
    answers = si.generate(run.model, [x for x, _ in kept], mixed, max_new_tokens=1)
    return sum(given == y for given, (_, y) in zip(answers, kept, strict=True)) / len(kept)


def test_a_row_leaves_out_what_its_donors_saw_or_leaves_their_cells_empty(run):
    tasks = [TARGET, FEW, OTHERS, MOST]
    scores = si.studies.cross_task(run, tasks)
    row = scores[scores["task"] == "target"].set_index("alpha_from")
    assert row["n"].tolist() == [6, 6, 6, 0] and row["seen"].tolist() == [0, 2, 3, 6]
    expected = [accuracy(run, name, {0, 1, 5, 9}) for name in row.index[:3]]
    assert row["accuracy"][:3].tolist() == pytest.approx(expected)
    text = si.viz.cross_task(scores).text
    assert "4 in target" in text and "most was fitted on 6 of the 10 test inputs" in text

    with pytest.warns(si.TaskWarning, match="That cell is empty"):
        matrix = si.transfer_matrix(run.model, [TARGET], run.injections(tasks), progress=False)
    assert matrix.loc["target"].tolist() == pytest.approx(row["accuracy"].tolist(), nan_ok=True)


def test_a_donor_is_refused_if_it_saw_what_the_tasks_own_fit_left(run):
    leaky = dataclasses.replace(TARGET, name="leaky", train=TARGET.train + TARGET.test[:6])
    scores = si.studies.cross_task(run, [leaky, FEW, donor("rest", range(6, 10))])
    row = scores[scores["task"] == "leaky"]
    assert row["n"].tolist() == [4, 4, 0] and set(row["left_out"]) == {6}


def test_the_papers_tasks_keep_their_items_and_the_report_counts_the_overlap(run):
    scores = si.studies.cross_task(run, [dataclasses.replace(TARGET, paper_scoring=True), MOST])
    assert scores["n"][scores["task"] == "target"].tolist() == [10, 10]
    assert "6 for target with the α of most" in si.viz.cross_task(scores).text


def test_blame_is_tested_on_what_the_donor_did_not_see(run):
    search = si.HeadSearch(role_steps=2)
    why = si.studies.explain_transfer(run, TARGET, OTHERS, search, sizes=[2], draws=1).iloc[0]
    assert why["n"] == 7
    assert why["donor_accuracy"] == pytest.approx(accuracy(run, "others", {1, 5, 9}))
    assert why["own_accuracy"] == pytest.approx(accuracy(run, "target", {1, 5, 9}))
    with pytest.raises(si.TaskError, match="fair test"):
        si.studies.explain_transfer(run, TARGET, MOST, search)


def test_a_tasks_circuits_and_curves_are_tested_on_its_unseen_test_items(model):
    asked = set()

    def metric(logits, targets, examples):
        asked.update(pair.clean.split("Q: ")[-1].removesuffix("\nA:") for pair in examples)
        return logits[:, 7]

    def inputs_of(job, *args, **options):
        asked.clear()
        return job(model, task, *args, progress=False, **options), set(asked)

    task = dataclasses.replace(TARGET, test=(*TARGET.test[:3], TARGET.valid[0], TARGET.train[0]))
    options = {"n_shots": 2, "metric": metric, "check": False}
    circuit, searched = inputs_of(si.find_circuit, size=9, steps=1, **options)
    found, scored = inputs_of(si.attribute, candidates=0, **options)
    assert searched == scored == set(dict(TARGET.valid))
    for job, ranking, more in [
        (si.evaluate_circuit, circuit, {"draws": 0, "by_node": False}),
        (si.faithfulness, circuit.ranking, {"ks": [9]}),
        (si.faithfulness, found, {"ks": [2]}),
    ]:
        with pytest.warns(si.TaskWarning, match="2 of 5 test items were left out"):
            assert inputs_of(job, ranking, **more)[1] == set(dict(TARGET.test[:3]))


PROMPTS = st.sampled_from([*"abcdefgh", "a ", "b "])


@settings(max_examples=60)
@given(st.lists(st.tuples(PROMPTS, PROMPTS), min_size=4, max_size=24), st.integers(0, 3))
def test_no_repeat_or_mirror_image_falls_on_both_sides_of_a_split(sides, seed):
    pairs = si.Pairs.of("pairs", [Pair(*own, "s") for own in sides])
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            fitted, tested = split_pairs(pairs, len(pairs) // 4, seed)
        except si.TaskError:
            assert len({clean.strip() for clean, _ in sides}) <= 2
            return
    for ours in fitted:
        for theirs in tested:
            assert ours.clean.strip() != theirs.clean.strip()
            assert {x.strip() for x in ours[:2]} != {x.strip() for x in theirs[:2]}
    assert len(fitted) + len(tested) == len(pairs) or "left out" in str(said[0].message)


@pytest.mark.parametrize("name", BUILT_IN_PAIRS)
@pytest.mark.parametrize("seed", [0, 1])
def test_built_in_test_pairs_are_new(name, seed):
    draw = BUILT_IN_PAIRS[name]
    cleans = {pair.clean for pair in new_pairs(draw, draw(seed=seed), 48, seed)}
    assert len(cleans) == 48 and not cleans & {pair.clean for pair in draw(seed=seed)}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run a command on some pairs. Return its status, and the pairs that each job was given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(si, "load_model", lambda *args, **options: tiny.pair("llama").model)
    calls = []

    def watch(owner, name):
        job = getattr(owner, name)

        def watched(model, pairs, *args, **options):
            calls.append((name, [pair[:2] for pair in pairs]))
            return job(model, pairs, *args, **options)

        monkeypatch.setattr(owner, name, watched)

    for name in ("attribute", "faithfulness", "find_circuit"):
        watch(si, name)
    watch(circuit_evaluation, "held_out_experiment")

    def run(name, rows, *flags):
        pd.DataFrame(rows, columns=Pair._fields).to_csv("pairs.csv", index=False)
        return main([name, "pairs.csv", *flags]), calls

    return run


PAIRS = [(f"{i} j:", f"{i} k:", "s", "c") for i in range(6)]
MIRRORED = [*PAIRS, *PAIRS[:2], *((b, a, d, c) for a, b, c, d in PAIRS)]


def test_attribute_scores_all_pairs_and_tests_a_ranking_of_half_on_the_rest(command):
    status, ((_, scored), (_, ranked), (job, tested)) = command("attribute", MIRRORED)
    assert (status, job, len(scored)) == (0, "faithfulness", len(MIRRORED))
    assert sorted(ranked + tested) == sorted(scored)
    assert not set(map(frozenset, ranked)) & set(map(frozenset, tested))
    assert f"tested on {len(tested)} others" in Path("attribution/attribution.html").read_text()


def test_circuit_never_tests_on_a_fitted_pair_with_its_sides_swapped(command):
    status, ((_, fitted), (_, tested)) = command("circuit", MIRRORED, "--steps=1", "--size=3")
    assert status == 0 and fitted and tested
    assert not set(map(frozenset, fitted)) & set(map(frozenset, tested))


def test_circuit_keeps_the_rows_that_share_a_clean_prompt_and_keeps_them_together(command):
    rows = [(clean, f"{clean[0]} {x}:", "s", "c") for clean, *_ in PAIRS for x in "kq"]
    status, ((_, fitted), (_, tested), *_) = command("circuit", rows, "--steps=1", "--size=3")
    assert status == 0 and sorted(fitted + tested) == sorted(row[:2] for row in rows)
    assert not dict(fitted).keys() & dict(tested).keys()


@pytest.mark.parametrize("fault", [("9 j:", "9 k:", "s", "s"), ("9" * 600, "9 k:", "s", "c")])
def test_circuit_finds_an_unscorable_test_row_before_the_search(command, fault, capsys):
    rows = [(f"{i} j:", f"{i} k:", "s", "c") for i in range(8)]
    tested = split_pairs(si.load_pairs(rows), 2, seed=0)[1][0]
    number = rows.index(tested)
    rows[number] = fault
    assert command("circuit", rows) == (1, [])
    assert f"row {number + 2}" in capsys.readouterr().err
