"""The fused kernel changes no result, and gives way to any hook that it would pass by."""

import pytest
import torch

import site_interp as si
from site_interp.models import attention
from site_interp.models.hook_points import hook_points
from tests import tiny

pytestmark = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="it is used on a CPU alone")
PROMPTS = ["Q: cat\nA: cats\n\nQ: dog\nA:", "Q: cat\nA:", "one two three four five"]


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []
    usual = attention._fused_forward
    monkeypatch.setattr(attention, "_fused_forward", lambda own: calls.append(1) or usual(own))
    return calls


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_it_gives_the_bridges_own_heads(name, fused_calls):
    model = tiny.pair(name).model
    found = si.capture_heads(model, PROMPTS, bos=False)
    assert bool(fused_calls) == (name in ("gpt2", "llama", "mistral", "mixtral", "qwen3"))
    for prompt, heads in zip(PROMPTS, found, strict=True):
        cache = model.run_with_cache(torch.tensor([tiny.tokenizer().encode(prompt)]))[1]
        tiny.close(heads, torch.stack([cache[f"blocks.{i}.attn.hook_z"][0, -1] for i in (0, 1)]))


@pytest.mark.parametrize("switch", ["scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn"])
def test_an_unusual_gpt2_keeps_its_own_attention(switch, fused_calls):
    config = tiny.CONFIGS["gpt2"]()
    setattr(config, switch, True)
    found = si.capture_heads(tiny.pair_of(tiny.plain_model(config)).model, PROMPTS)
    assert found.isfinite().all() and not fused_calls


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
def test_every_hook_within_attention_acts_as_without_it(name, monkeypatch):
    model = tiny.pair(name).model
    points = [point for point in hook_points(model) if point.startswith("blocks.0.attn.")]
    switched_off = ("hook_result", "_input", "hook_attn_in")
    points = [point for point in points if not point.endswith(switched_off)]
    assert "blocks.0.attn.hook_pattern" in points

    found = tiny.heads_under_each_hook(model, points, PROMPTS)
    monkeypatch.setattr(attention, "_can_fuse", lambda own: False)
    tiny.close(found, tiny.heads_under_each_hook(model, points, PROMPTS))
