"""A pass steps around idle wrappers, and every hook still acts as it does without that."""

from contextlib import nullcontext

import pytest
import torch

import site_interp as si
from site_interp.models.hook_points import hook_points, hooked
from site_interp.models.wrappers import without_idle_wrappers
from tests import tiny

PROMPTS = ["Q: cat\nA: cats\n\nQ: dog\nA:", "Q: cat\nA:"]


@pytest.mark.filterwarnings("ignore:.*(hook_scale|hook_normalized)")
@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_every_hook_on_a_norm_or_an_mlp_acts_as_usual(name, monkeypatch):
    model = tiny.pair(name).model
    points = [p for p in hook_points(model) if p.startswith(("blocks.0.mlp.", "blocks.0.ln"))]
    assert {"blocks.0.mlp.out.hook_in", "blocks.0.ln1.hook_scale"} <= set(points)

    found = tiny.heads_under_each_hook(model, points, PROMPTS)
    monkeypatch.setattr("site_interp.engine.tree.without_idle_wrappers", lambda _: nullcontext())
    tiny.close(found, tiny.heads_under_each_hook(model, points, PROMPTS))


def test_a_wrapper_stays_for_a_hook_before_its_backward_pass():
    model = tiny.pair("llama").model
    mlp = model.blocks[0].mlp.original_component
    wrapper = mlp.up_proj
    with wrapper.register_full_backward_pre_hook(lambda *_: None), without_idle_wrappers(model):
        assert mlp.up_proj is wrapper


@pytest.mark.parametrize("point", ["hook_mlp_in", "attn.hook_attn_in"])
def test_hook_points_that_a_norms_wrapper_feeds_still_act(point, monkeypatch):
    model = tiny.pair_of(tiny.plain_model(tiny.CONFIGS["gpt2"]())).model
    plain = si.capture_heads(model, PROMPTS)
    model.set_use_hook_mlp_in(point == "hook_mlp_in")
    model.set_use_attn_in(point != "hook_mlp_in")

    def heads():
        with hooked(model, [(f"blocks.0.{point}", lambda x, hook: x.flip(-1))]):
            return si.capture_heads(model, PROMPTS)

    found = heads()
    assert not torch.allclose(found, plain, atol=1e-3)
    monkeypatch.setattr("site_interp.engine.tree.without_idle_wrappers", lambda _: nullcontext())
    tiny.close(found, heads())


def test_the_wrappers_are_back_after_an_error():
    model = tiny.pair("llama").model
    mlp = model.blocks[0].mlp.original_component
    before = list(model.original_model.named_modules())
    with pytest.raises(KeyboardInterrupt), without_idle_wrappers(model):
        assert type(mlp.up_proj) is torch.nn.Linear
        assert model.blocks[0].original_component.mlp is mlp
        raise KeyboardInterrupt
    assert list(model.original_model.named_modules()) == before
