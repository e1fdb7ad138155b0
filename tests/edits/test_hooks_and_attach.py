import pytest
import torch

import site_interp as si
from tests import tiny
from tests.tiny import close

SHORT, LONG = [5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15, 16]
GREEDY = {"max_new_tokens": 5, "do_sample": False, "verbose": False, "stop_at_eos": False}


def batch(*rows):
    return torch.tensor(rows, device=tiny.DEVICE)


def padded(side):
    """Prompts of 3 and 9 tokens, their mask, and where each ends."""
    tokens = batch([2] * 6 + SHORT if side == "left" else SHORT + [2] * 6, LONG)
    return tokens, (tokens != 2).long(), [8 if side == "left" else 2, 8]


def expected_logits(reference, row, injection):
    with reference.injected(injection.embedding, injection.alpha):
        return reference.last_logits(batch(row))


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_is_injected_at_its_own_last_token(each, side):
    model, (tokens, mask, ends) = each.model, padded(side)
    first, second = (tiny.random_injection(model, seed) for seed in (0, 1))
    hooked = model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=first.hooks(ends))
    with si.attach(model, [first, second]):
        attached = model(tokens, attention_mask=mask)
    for i, (row, own) in enumerate(((SHORT, first), (LONG, second))):
        close(hooked[i, ends[i]], expected_logits(each.reference, row, first))
        close(attached[i, ends[i]], expected_logits(each.reference, row, own))


def test_attach_finds_the_end_of_each_string_in_a_batch(model):
    prompts = ["Q: a\nA:", "Q: a much longer input\nA:"]
    with tiny.random_injection(model).attach(model):
        together, alone = model(prompts), model(prompts[0])
    close(together[0, alone.shape[1] - 1], alone[0, -1])


def test_only_the_chosen_heads_slice_changes_under_grouped_queries(model):
    alpha = torch.zeros(2, 8)
    alpha[0, 5] = 1
    injection = tiny.random_injection(model).replace(alpha=alpha)
    assert injection.embedding.shape == (2, 8, 6)
    seen = []
    record = ("blocks.0.attn.hook_z", lambda z, hook: seen.append(z))
    store = {}
    hooks = [record, *injection.hooks(), record, *si.capture_hooks(store, 2)]
    model.run_with_hooks(batch(LONG), fwd_hooks=hooks)
    assert (seen[0] != seen[1]).any(-1).nonzero().tolist() == [[0, 8, 5]]
    close(store[0][0, 5], injection.embedding[0, 5])


def test_positions_outside_the_pass_are_refused(model):
    hooks = tiny.random_injection(model).hooks([3])
    with pytest.raises(si.OptionError, match="outside a pass of 3"):
        model.run_with_hooks(batch(SHORT), fwd_hooks=hooks)


@pytest.mark.parametrize("cache", [True, False])
def test_attach_injects_at_the_prompt_only_in_every_call(each, cache):
    model, reference = each
    injection = tiny.random_injection(model)
    with injection.attach(model):
        for prompt in ("a", "Q: garden\nA:", "Q: garden\nA: gate"):
            tokens = reference.tokens(prompt)
            output = model.generate(tokens, use_past_kv_cache=cache, **GREEDY)
            expected = reference.generate(prompt, injection.embedding, injection.alpha, 5)
            assert output[0, tokens.shape[1] :].tolist() == expected


@pytest.mark.parametrize("cache", [True, False])
def test_attach_follows_a_left_padded_batch_through_transformers_generate(model, cache):
    injection = tiny.random_injection(model)
    tokens, mask, _ = padded("left")
    options = {"max_new_tokens": 5, "do_sample": False, "use_cache": cache}
    with injection.attach(model):
        together = model.original_model.generate(tokens, attention_mask=mask, **options)
        alone = [model.generate(batch(row), **GREEDY)[0, -5:].tolist() for row in (SHORT, LONG)]
    assert together[:, -5:].tolist() == alone


def test_attach_leaves_nothing_behind(model, task):
    injection, before = tiny.random_injection(model), model(batch(LONG))
    with pytest.raises(si.OptionError, match="is attached"), injection.attach(model):
        si.evaluate(model, task)
    assert torch.equal(model(batch(LONG)), before)
    assert "generate" not in vars(model) | vars(model.original_model)
    assert si.evaluate(model, task, limit=1).n == 1


def test_a_row_count_that_differs_is_refused(model):
    with si.attach(model, [tiny.random_injection(model)] * 2):
        with pytest.raises(si.OptionError, match="2 injections are attached, for 1 rows"):
            model(batch(SHORT))
        model(batch(SHORT, SHORT))
