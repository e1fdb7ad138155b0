"""Runs that share their work give what each would give alone."""

from contextlib import nullcontext

import pytest
import torch

import site_interp as si
from site_interp.attribution import batch, estimates, patching
from site_interp.attribution.patching import patched
from site_interp.attribution.setup import Setup
from site_interp.models import shortcuts
from site_interp.models.hook_points import hooked
from tests import reference_patching as plain
from tests import tiny
from tests.tiny import close

PAIRS = si.load_pairs([("Q: 123:", "Q: 453:", "s", "c"), ("Q: 908:", "Q: 917:", "c", "b")])
LAYERS = 5


def deep(name):
    config = tiny.CONFIGS[name]()
    config.num_hidden_layers = LAYERS
    return tiny.pair_of(tiny.plain_model(config))


def branching_masks(components):
    """Sets of replaced components, each of which follows an earlier set up to some layer."""
    draws = torch.Generator().manual_seed(0)
    masks = [torch.zeros(LAYERS, components, dtype=torch.bool)]
    for number in range(24):
        share = (0.1, 0.7, 0.95, 1.0)[number % 4]
        mask = torch.rand(LAYERS, components, generator=draws) < share
        mask[:, -1] &= torch.rand(LAYERS, generator=draws) < 0.2
        mask[: number % LAYERS] = masks[number // 2][: number % LAYERS]
        masks.append(mask)
    return torch.stack([*masks, masks[3]])


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_runs_that_start_from_each_other_equal_a_plain_loop(name):
    model, reference = deep(name)
    masks = branching_masks(model.cfg.n_heads + 1)
    components = plain.components(reference)

    def alone(mask, pair):
        replaced = [c for c, is_in in zip(components, mask.flatten(), strict=True) if is_in]
        return plain.logit_diff(reference, pair, plain.patched(reference, *pair[:2], replaced))

    expected = torch.tensor([[alone(mask, pair) for pair in PAIRS] for mask in masks])
    for budget in (16_384, 512, 64):
        with si.engine.running(model, budget), Setup().experiment(model, PAIRS) as experiment:
            found = torch.cat([patched(one, masks) for one in experiment.batches()], dim=1)
        close(found.float(), expected, 2e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("point", ["mlp.hook_out", "mlp.out.hook_out"])
def test_gradients_go_through_a_hook_that_was_left_on_an_mlp(name, point, monkeypatch):
    model = tiny.pair(name).model

    def scores():
        return si.attribute(model, PAIRS, method="gradient", candidates=0, check=False).scores

    scores()  # the model's first job checks it, which needs no hook
    with hooked(model, [(f"blocks.0.{point}", lambda x, hook: x.tanh())]):
        found = scores()
        monkeypatch.setattr(estimates, "mlp_for_gradient_only", lambda _: nullcontext())
        close(found, scores())


def with_one_head_left(model):
    masks = torch.ones(1, model.cfg.n_layers, model.cfg.n_heads + 1, dtype=torch.bool)
    masks[..., -1] = False
    masks[:, -1, 0] = False
    with si.engine.running(model), Setup().experiment(model, PAIRS) as experiment:
        return torch.cat([patched(one, masks) for one in experiment.batches()], dim=1)


def test_replaced_heads_pass_a_torch_hook_on_the_output_projection(model, monkeypatch):
    layer = model.blocks[0].attn.o.original_component
    with layer.register_forward_pre_hook(lambda _, args: (0.5 * args[0],)):
        found = with_one_head_left(model)
        monkeypatch.setattr(patching, "writing_only", lambda *_: nullcontext())
        close(found, with_one_head_left(model))


def test_the_shortcuts_of_fp32_are_not_taken_under_autocast(model):
    block = model.blocks[0]
    no_heads = torch.zeros(model.cfg.n_heads, dtype=torch.bool)
    with torch.autocast("cpu"):
        assert isinstance(shortcuts.writing_only(block, no_heads, None), nullcontext)
        assert isinstance(shortcuts.mlp_for_gradient_only(block), nullcontext)
        assert isinstance(shortcuts.unembedding_only(model, [3]), nullcontext)


def test_a_search_runs_its_unpatched_prompts_once(model, monkeypatch):
    made = []
    start = batch.Batch.__init__
    monkeypatch.setattr(batch.Batch, "__init__", lambda *a: made.append(len(a[2])) or start(*a))
    pairs = [(f"Q: {100 + i}:", f"Q: {700 - i}:", "s", "c") for i in range(60)]
    si.find_circuit(model, pairs, steps=3, check=False, token_budget=16_384)
    assert made.count(60) == 1 and not {40, 20, 4} & set(made)
