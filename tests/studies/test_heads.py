"""Short lists and cards, on a model whose answer is known and against the plain reference."""

import dataclasses
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import site_interp as si
from site_interp.data.prompts import demonstrations
from site_interp.runs import model_source
from site_interp.studies import Fit, Probe, controls, task_pairs
from site_interp.studies.seeds import kappa
from tests import planted, tiny
from tests.planted import CARRIERS, NOISY, SEARCH

KNOWN = sorted([*CARRIERS, NOISY])
SETTINGS = {"recipe": si.Recipe(**tiny.QUICK), "limit": 3, "progress": False}


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    return planted.run(tmp_path_factory.mktemp("run")), planted.tasks()


def test_the_sparse_fit_finds_the_heads_that_carry_the_task(known):
    for own in si.studies.short_lists(*known, SEARCH).values():
        assert (own.heads, own.sparsity, own.keeps) == (KNOWN, 0.02, True)
    means = si.studies.sparse_heads(*known, SEARCH).query("level == 'all'").set_index("method")
    assert means.loc[["0-shot", "dense", "short list"], "accuracy"].tolist() == [0, 1, 1]
    assert means["heads"].tolist() == [3] * 4


def test_the_path_shows_every_candidate_and_a_list_that_falls_short_says_so(known):
    path = si.studies.sparse_path(*known, SEARCH).query("task == 'seven'")
    columns = ["sparsity", "heads", "chosen", "valid_accuracy", "accuracy"]
    assert path[columns].to_numpy().tolist() == [
        [0, 16, False, 1, 1],
        [0.02, 3, True, 1, 1],
        [20, 0, False, 0, 0],
    ]
    capped = si.studies.short_lists(*known, dataclasses.replace(SEARCH, max_heads=2))["seven"]
    assert len(capped.heads) <= 2 and not capped.keeps


def test_a_fit_to_a_budget_finds_the_known_heads(known):
    run, tasks = known
    recipe = SEARCH.recipe(run.recipe, head_budget=3)
    for own in run.fits([Fit(task, recipe=recipe) for task in tasks]):
        assert own.heads() == KNOWN and own.alpha.sum() == 3


def test_a_path_with_no_short_set_falls_back_on_the_budget(known):
    search = dataclasses.replace(SEARCH, sparsities=(1e-9,), max_heads=3)
    for own in si.studies.short_lists(*known, search).values():
        assert (own.heads, own.budgeted, own.keeps) == (KNOWN, True, True)
        assert len(own.fit.heads()) > 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"head_budget": 17}, "only 16 heads"), ({"head_budget": 2, "sparsity": 1}, "not both")],
)
def test_a_budget_that_makes_no_sense_is_refused(model, task, options, cause):
    with pytest.raises(si.OptionError, match=cause):
        si.fit(model, task, **tiny.QUICK, **options)


def test_effects_and_gradients_are_those_of_the_reference(each, task, tmp_path):
    run, own = si.Run(tmp_path, each.model, token_budget=40), tiny.random_injection(each.model)
    rows, items = [own, own.top(0), tiny.random_injection(each.model, 1)], task.valid[:5]
    probes = [Probe(task, rows, split="valid", limit=5, of=of) for of in ("loss", "gradient")]
    for injection, losses, gradient in zip(rows, *run.measure(probes), strict=True):
        alpha = injection.alpha.requires_grad_()
        expected = torch.stack([each.reference.loss(e, injection.embedding, alpha) for e in items])
        expected.mean().backward()
        tiny.close(losses, expected.detach())
        tiny.close(gradient, alpha.grad)


def test_each_score_ranks_the_known_heads_first(known):
    run, tasks = known
    scores = si.studies.head_scores(*known, SEARCH, items=3).query("task == 'seven'")
    for name in ("sparse α", "causal effect", "gradient"):
        best = scores[scores["score"] == name].nlargest(3, "value")
        assert sorted(f"L{row.layer}H{row.head}" for row in best.itertuples()) == KNOWN
    embedding, alone = run.injections(tasks)["seven"].embedding, torch.zeros(2, 8)
    alone[1, 5] = 1
    before, after = (
        planted.pair().reference.validation_loss(tasks[0].valid[:3], embedding, alpha)
        for alpha in (None, alone)
    )
    found = scores.query("score == 'causal effect' and layer == 1 and head == 5")["value"]
    assert found.item() == pytest.approx(before - after, abs=1e-3)


def test_faithfulness_curves_and_their_areas(known):
    right = si.studies.short_lists(*known, SEARCH)["seven"].injection.alpha
    mine = {"right": right.numpy(), "wrong": {"seven": -right, "three": -right}}
    curves = si.studies.faithfulness(*known, SEARCH, scores=mine, items=3).query("task == 'seven'")
    by_score = curves.set_index(["score", "heads"])
    assert by_score.loc["right", "accuracy"].to_dict() == {0: 0, 1: 0, 2: 0, 4: 1, 8: 1, 16: 1}
    assert by_score.loc["wrong", "accuracy"].tolist() == [0, 0, 0, 0, 0, 1]
    areas = curves.groupby("score")["area"].first()
    assert areas["right"] == pytest.approx((np.log(5 / 3) / 2 + np.log(17 / 5)) / np.log(17))
    assert areas["sparse α"] == areas["causal effect"] == areas["right"] > areas["random"]


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ({"mine": torch.zeros(8, 2)}, r"\[2, 8\]"),
        ({"mine": "text"}, "a number for each head"),
        ({"mine": torch.full((2, 8), torch.nan)}, "NaN"),
        ({"mine": {"seven": torch.zeros(2, 8)}}, "no entry for the task three"),
        ({"random": torch.zeros(2, 8)}, "built in"),
        (torch.zeros(2, 8), "dict by name"),
    ],
)
def test_a_bad_score_is_refused(known, scores, cause):
    with pytest.raises(si.OptionError, match=cause):
        si.studies.faithfulness(*known, SEARCH, scores=scores, items=3)


def test_the_known_heads_are_needed_in_real_prompts(known):
    rows = si.studies.necessity(*known, SEARCH, draws=6)
    assert rows[["heads", "intact", "chosen", "most"]].to_numpy().tolist() == [[3, 1, 0, 1]] * 2
    assert rows["p"].tolist() == pytest.approx((1 + 6 * (1 - rows["random"])) / 7)


def test_random_heads_come_from_the_same_layers():
    chosen = (torch.rand(5, 9, generator=torch.Generator().manual_seed(0)) > 0.7).float()
    drawn = [controls.same_layers(chosen, 0, draw) for draw in range(3)]
    assert all(own.sum(1).equal(chosen.sum(1)) and not own.equal(chosen) for own in drawn)
    assert not drawn[0].equal(drawn[1])


def test_shuffled_labels_keep_the_inputs_and_the_answers(task):
    shuffled = controls.shuffled_labels(task, 0)
    for split in ("train", "valid"):
        (xs, ys), (inputs, outputs) = (zip(*t.items(split), strict=True) for t in (shuffled, task))
        assert xs == inputs and Counter(ys) == Counter(outputs) and ys != outputs


def test_content_is_told_from_silence(known):
    roles = si.studies.head_content(*known, SEARCH).query("task == 'three'")
    expected = dict.fromkeys(CARRIERS, "content") | {NOISY: "silenced"}
    assert dict(zip(roles["name"], roles["need"], strict=True)) == expected
    scores = si.studies.content_controls(*known).query("task == 'seven'")
    assert dict(zip(scores["method"], scores["accuracy"], strict=True)) == {
        "0-shot": 0,
        "own": 1,
        "zero": 0,
        "zero-shot mean": 0,
        "other task": 0,
        "shuffled labels": 1,  # the task has one answer
    }
    assert set(scores["other_task"]) == {"three"}


def test_a_runs_fit_with_its_own_seed_sparsity_or_embedding(tmp_path, model, task):
    run, zero = si.Run(tmp_path, model, **SETTINGS), torch.zeros(2, 8, 6)
    changes = [{}, {"seed": 3}, {"sparsity": 2.0}, {"embedding": zero}, {"embedding": zero + 1}]
    for change, found in zip(changes, run.fits([Fit(task, **c) for c in changes]), strict=True):
        expected = si.fit(model, task, **change, **tiny.QUICK)
        tiny.close(found.checkpoints[4], expected.checkpoints[4], 1e-3)
        assert found.recipe == expected.recipe


def test_every_seed_chooses_the_known_heads(known):
    times = si.studies.stability(*known, SEARCH, seeds=3).query("task == 'seven' and times > 0")
    assert dict(zip(times["name"], times["share"], strict=True)) == dict.fromkeys(KNOWN, 1)
    overlap = si.studies.seed_overlap(*known, SEARCH, seeds=3)
    assert overlap[["common", "chance", "kappa"]].to_numpy().tolist() == [[3, 9 / 16, 1]] * 6
    pair = si.studies.compare_tasks(known[0], *known[1], SEARCH, seeds=3)
    assert dict(zip(pair["name"], pair["verdict"], strict=True)) == dict.fromkeys(KNOWN, "shared")
    assert si.studies.task_overlap(*known, SEARCH, seeds=3)["kappa"].tolist() == [1] * 4


def test_the_null_is_a_fit_on_shuffled_labels(tmp_path, model, task):
    nulls = si.studies.null_alphas(si.Run(tmp_path, model, **SETTINGS), [task])
    for column, own in (("alpha", task), ("null", controls.shuffled_labels(task, 0))):
        expected = si.fit(model, own, recipe="paper", **tiny.QUICK).alpha.flatten().tolist()
        assert nulls[column].tolist() == pytest.approx(expected, abs=1e-3)


def test_kappa_is_cohens():
    a, b = np.random.default_rng(0).random((2, 6, 9)) < [[[0.3]], [[0.5]]]
    chance = a.mean() * b.mean() + (1 - a.mean()) * (1 - b.mean())
    assert kappa(a, b) == pytest.approx(((a == b).mean() - chance) / (1 - chance))


def test_a_head_is_one_tasks_only_beyond_seed_noise(monkeypatch, tasks):
    counts = np.array([[5, 0, 4, 3, 2, 0], [1, 4, 3, 0, 2, 0]])
    sets = {i: np.arange(5).reshape(5, 1, 1) < row for i, row in enumerate(counts)}
    monkeypatch.setattr(task_pairs, "seed_sets", lambda *asked: sets)
    found = si.studies.compare_tasks(None, *tasks[:2])
    assert found["verdict"].tolist() == ["first only", "second only", "shared"] + ["unsettled"] * 2
    assert found["p"][0] == pytest.approx(2 * 6 / 252)


def test_similarity_and_how_well_it_predicts_transfer(known):
    alphas = [own.alpha.flatten() for own in known[0].injections(known[1]).values()]
    found = si.studies.task_similarity(*known)["similarity"][1]
    assert found == pytest.approx(np.corrcoef(*alphas)[0, 1])

    rng, names, apart = np.random.default_rng(0), list("abcdefgh"), ~np.eye(8, dtype=bool)
    alike = np.corrcoef(rng.random((8, 5)))
    index = pd.MultiIndex.from_product([names, names], names=["task", "alpha_from"])
    significant = []
    for weight in [1] + [0] * 12:
        transfer = weight * alike + rng.random((8, 8))
        frame = pd.DataFrame({"similarity": alike.ravel(), "relative": transfer.ravel()}, index)
        row = si.studies.predicts_transfer(frame.reset_index()).iloc[0]
        assert row["rho"] == pytest.approx(stats.spearmanr(alike[apart], transfer[apart])[0])
        significant.append(row["p"] < 0.05)
    assert significant[0] and sum(significant[1:]) <= 2


def test_the_card_of_a_carrier(known):
    card = si.studies.head_card(*known, "seven", "l1h5", search=planted.SEARCH)
    assert card.writes["token"][0] == "7" and "makes “7” more likely" in card.summary
    assert card.alphas["task"].tolist() == ["seven", "three"] and card.alphas["alpha"].min() > 0.9
    assert card.removal["cost"][[0, 1, 3]].min() > 50 and card.removal["error"].notna().all()
    assert card.summary.startswith("L1H5 is needed in seven")
    idle = si.studies.head_card(*known, "seven", (0, 0), search=planted.SEARCH)
    assert "it has no effect alone" in idle.summary
    with pytest.raises(si.OptionError, match="L0H0 to L1H7"):
        si.studies.head_card(*known, "seven", "L2H0")


def test_a_cards_attention_is_that_of_the_plain_model(each, task, tmp_path):
    run, plain = si.Run(tmp_path, each.model, **SETTINGS), each.reference
    card = si.studies.head_card(run, [task], task.name, "L1H2", search=si.HeadSearch(role_steps=1))
    tokens = plain.tokens(plain.prompt(task.valid[0].input, demonstrations(task, 2, 0, 0)))
    pattern = plain.model(input_ids=tokens, output_attentions=True).attentions[1][0, 2, -1]
    assert card.attention["weight"].tolist() == pytest.approx(pattern.tolist(), abs=1e-4)

    for _, reads in card.reads.groupby("setting"):
        assert reads["attention"].sum() == pytest.approx(1, abs=1e-3)


def test_any_folder_opens_without_its_settings(tmp_path, model_folder, tasks, monkeypatch):
    mine = si.load_task(tasks[0].train, name="mine")
    first = si.Run(tmp_path, model_folder, seed=4, template=3, **SETTINGS)
    expected = si.studies.alpha_distribution(first, [tasks[1], mine])
    first.fits([Fit(tasks[0], seed=1), Fit(tasks[2], sparsity=1.0)])
    monkeypatch.setattr(model_source, "load_model", lambda *a, **k: pytest.fail("loaded"))
    with pytest.warns(UserWarning, match="mine cannot be loaded by name"):
        assert si.studies.open_run(tmp_path)[1] == [tasks[1]]
    run, found = si.studies.open_run(tmp_path, tasks=[mine])
    pd.testing.assert_frame_equal(si.studies.alpha_distribution(run, found[::-1]), expected)
    with pytest.raises(si.StorageError, match="no run folder"):
        si.studies.open_run(tmp_path / "typo")
    with pytest.raises(si.StorageError, match="no fits of other"):
        si.studies.open_run(tmp_path, model="other")


@pytest.mark.parametrize(
    "options", [{"keep": 90}, {"sparsities": ()}, {"sparsities": 0.1}, {"sparse_steps": 0}]
)
def test_a_bad_search_is_refused(options):
    with pytest.raises(si.OptionError, match=next(iter(options))):
        si.HeadSearch(**options)
