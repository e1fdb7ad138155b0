"""Function Vectors and MTV against their plain versions."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch

import site_interp as si
from site_interp.data.prompts import demonstrations, training_draws
from site_interp.methods.function_vectors import drawn_examples
from site_interp.methods.mtv import drawn_masks
from tests import planted, released, tiny
from tests import reference_baselines as plain

FV = {"method": "fv", "n_shots": 3, "n_valid": 4, "fv_prompts": 3, "fv_effect_prompts": 2}
MTV = {"method": "mtv", "n_shots": 2, "n_valid": 3, "n_prompts": 2, "mtv_steps": 3}


def changed(reference, fitted):
    if fitted.method == "fv":
        return partial(plain.adding, reference, fitted.vector, fitted.layer)
    return lambda start: reference.injected(fitted.embedding, fitted.alpha, slice(start, None))


def test_the_function_vector_is_the_references(each, task):
    model, reference = each
    with pytest.warns(si.TaskWarning, match="no validation item right"):
        fitted = si.fit(model, task, fv_heads=3, **FV)
    clean, shuffled = (
        [drawn_examples(task, task.valid[:4], 3, 0, purpose, i) for i in range(count)]
        for purpose, count in (("means", 3), ("effect", 2))
    )
    assert any(example not in task.train for example in shuffled[0][:3] + shuffled[1][:3])
    means = reference.embedding(clean)
    effect = plain.indirect_effect(reference, means, shuffled)
    tiny.close(fitted.embedding, means)
    tiny.close(fitted.indirect_effect / effect.abs().max(), effect / effect.abs().max(), 5e-3)
    tiny.close(fitted.vector, plain.function_vector(reference, means, effect, 3), 1e-3)


def test_only_items_that_the_model_gets_right_are_kept():
    (model, reference), task = planted.pair(), planted.tasks()[0]
    valid = [task.valid[0], ("jb", "3"), task.valid[1], ("jd", "3")]
    mixed = si.Task("t", task.train, valid, task.test)
    fitted = si.fit(model, mixed, **FV | {"n_shots": 10})
    right = [
        reference.reply(reference.prompt(x, demonstrations(mixed, 10, 0, i)), new_tokens=1) == y
        for i, (x, y) in enumerate(valid)
    ]
    assert fitted.recipe["kept"] == sum(right) == 2
    assert (len(fitted.heads()), fitted.layer) == (10, 0)


def test_the_best_layer_has_the_lowest_validation_loss(model, reference, task):
    fitted, losses = si.fit(model, task, fv_layer="best", **FV), []
    for layer in range(2):
        with plain.adding(reference, fitted.vector, layer, -1):
            losses.append(reference.validation_loss(task.valid[:4], None, None))
    assert losses[fitted.layer] == min(losses) < max(losses)


@pytest.mark.parametrize(
    ("name", "token_budget"), [("llama", 40), ("gpt2", 16384), ("gemma3", 999)]
)
def test_mtv_is_the_references(name, task, token_budget):
    model, reference = tiny.pair(name)
    fitted = si.fit(model, task, token_budget=token_budget, **MTV)
    examples = [task.train[i] for _, i in itertools.islice(training_draws([len(task.train)], 0), 3)]
    chances = plain.mtv_probabilities(
        reference, fitted.embedding, examples, lambda step, p: drawn_masks(p, 32, 0, str(step))
    )
    tiny.close(fitted.checkpoints[3], chances, 2e-3)
    masks = drawn_masks(chances, 10, 0, "final")
    best = min(masks, key=partial(reference.validation_loss, task.valid[:3], fitted.embedding))
    assert fitted.alpha.equal(best)


def test_mtv_finds_the_known_heads():
    fitted = si.fit(
        planted.pair().model, planted.tasks()[0], method="mtv", n_prompts=2, mtv_steps=40
    )
    assert {*planted.CARRIERS, planted.NOISY} <= set(fitted.heads())
    assert drawn_masks(torch.full((30, 30), 0.2), 4, 0, "").mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("options", [FV, MTV], ids=["fv", "mtv"])
def test_every_generated_token_is_changed_however_it_is_used(each, task, options, tmp_path):
    model, reference = each
    si.fit(model, task, **options).save(tmp_path / "file")
    fitted, prompt = si.Injection.load(tmp_path / "file"), reference.prompt("garden")
    expected = plain.generate(reference, prompt, changed(reference, fitted), 5)
    tokens = reference.tokens(prompt)
    for cache in (True, False):
        with fitted.attach(model):
            settings = {"do_sample": False, "stop_at_eos": False, "verbose": False}
            found = model.generate(tokens, max_new_tokens=5, use_past_kv_cache=cache, **settings)
        assert found[0, -5:].tolist() == expected
    assert model.run_with_hooks(tokens, fwd_hooks=fitted.hooks())[0, -1].argmax() == expected[0]
    text = reference.tokenizer.decode(list(itertools.takewhile((1).__ne__, expected)), True)
    answer = text.strip().partition("\n")[0].strip()
    assert si.generate(model, ["garden", "a"], fitted, max_new_tokens=5)[0] == answer


def test_rows_of_one_batch_may_have_different_methods(model, reference, task):
    rows = [si.fit(model, task, **FV), tiny.random_injection(model), si.fit(model, task, **MTV)]
    tokens, settings = reference.tokens("Q: a\nA:"), {"do_sample": False, "max_new_tokens": 4}
    with si.attach(model, rows):
        together = model.original_model.generate(tokens.repeat(3, 1), **settings)
    for row, own in zip(together, rows, strict=True):
        with own.attach(model):
            assert row.tolist() == model.original_model.generate(tokens, **settings)[0].tolist()


@pytest.mark.slow
def test_they_are_columns_of_the_main_results_and_the_table_names_cheaper_settings(tmp_path):
    cheap = {"mtv": {"mtv_steps": 40}, "fv": {"fv_prompts": 2, "fv_effect_prompts": 1}}
    methods = {name: si.METHODS[name].with_options(**own) for name, own in cheap.items()}
    model, task = planted.pair().model, planted.tasks()[0]
    run = si.Run(tmp_path, model, recipe=planted.RECIPE, limit=4, progress=False)
    scores = si.studies.main_results(run, [task], list(methods.values()))
    found = scores.query("level == 'task'").set_index("method")["accuracy"]
    for method, own in cheap.items():
        direct = si.fit(model, task, method=method, recipe=planted.RECIPE, **own)
        stored = run.injections([task], method=methods[method])[task.name]
        assert stored.heads() == direct.heads() and stored.recipe == direct.recipe
        assert found[method.upper()] == si.evaluate(model, task, direct, limit=4).accuracy
    table = si.viz.main_results(scores).tables["main_results"]
    assert table.header[2:] == ["0-shot", "10-shot", "FV", "MTV", "SITE", "SITE - 10-shot"]
    assert "fv_prompts=2, fv_effect_prompts=1" in table.caption and found["MTV"] == 1
    ranked = si.studies.head_scores(run, [task], planted.SEARCH, items=1, fv=methods["fv"])
    effect = (
        run.injections([task], method=methods["fv"])[task.name].indirect_effect.flatten().tolist()
    )
    assert ranked.query("score == 'FV indirect effect'")["value"].tolist() == effect


def test_runtime_marks_what_it_extrapolates(tmp_path, model, task):
    run = si.Run(tmp_path, model, recipe=si.Recipe(**tiny.QUICK), limit=4)
    times = si.studies.runtime(
        run, task, counts=[2, 50], methods=[*released.cheap_methods(), "site"]
    )
    assert times["method"].unique().tolist() == ["0-shot", "2-shot", "FV", "MTV", "SITE"]
    assert times["measured"].tolist() == (times["prompts"] <= 4).tolist()
    far = times[times["prompts"] == 50]
    assert far["seconds"].tolist() == pytest.approx(far["setup"] + 50 * far["per_prompt"])
    assert (far["stored_bytes"] > 0).tolist() == (far["setup"] > 0).tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "lora"}, "one of site, fv, mtv"),
        ({"method": "fv", "steps": 3}, "Unknown option 'steps'"),
        ({"mtv_steps": 3}, "Unknown option 'mtv_steps'"),
        ({"method": "mtv", "sparsity": 0.1}, "SITE alone"),
        ({"method": "mtv", "mtv_masks": 1}, "at least 2"),
        ({"method": "fv", "fv_layer": 2}, "blocks 0 to 1"),
    ],
)
def test_an_option_that_would_be_ignored_or_cannot_hold_is_refused(model, task, options, cause):
    with pytest.raises(si.OptionError, match=cause):
        si.fit(model, task, **options)


def test_a_function_vector_has_no_gates_to_change(model, task):
    with pytest.raises(si.OptionError, match="no gates"):
        si.fit(model, task, **FV).hard()


def test_a_relabelled_method_keeps_the_checks_of_its_options():
    method = si.METHODS["fv"].with_options(fv_layer=5)
    relabelled = dataclasses.replace(method, label="Late FV")
    assert relabelled.declared_options == method.declared_options
    with pytest.raises(si.OptionError, match="fv_prompts must be"):
        relabelled.with_options(fv_prompts=0)
    with pytest.raises(si.OptionError, match="blocks 0 to 1"):
        relabelled.check_shape(2, 4)
    assert dataclasses.replace(method, options={"rank": 1}).declared_options is None
