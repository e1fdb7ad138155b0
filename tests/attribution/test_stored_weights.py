"""Edges where the weights are adapted, quantised or offloaded, and a stray sliding window."""

import peft
import pytest
import torch
import transformers as tf

import site_interp as si
from site_interp.models.matrices import matrix_of
from tests import tiny
from tests.attribution.test_scores import EVEN, PAIRS
from tests.reference import Reference

QUIET = {"check": False, "progress": False}
ON_DISK = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
ON_DISK |= {"model.layers": "disk"}


def with_large_biases():
    """As in Qwen2, a few biases of the queries and keys are far larger than any weight."""
    shape = tiny.SHAPE | {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.04}
    module = tiny.plain_model(tf.Qwen2Config(**shape, num_key_value_heads=2))
    for name, bias in module.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            bias.data[7::8] = 12
    return module.to(torch.bfloat16).float()


def saved(module, folder):
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def query_and_key_edges(folder, **loading):
    model = si.load_model(folder, **loading)
    edges = si.attribute_edges(model, PAIRS, method="gradient", **QUIET).to_frame()
    return edges[edges["reader"].str.contains("<[qk]>")].set_index("edge")["score"].sort_index()


def with_adapter(base, folder, strength):
    """Save a LoRA adapter of the queries and keys. Return the model with that adapter merged in."""
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj"])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        adapted = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), config)
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, strength)
    saved(adapted, folder)
    return adapted.merge_and_unload()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["lora", "nf4", "disk"])
def test_large_biases_do_not_round_the_weights_away(how, tmp_path):
    """The reference is a plain model in bf16, which has the same weights and so rounds alike."""
    module = with_large_biases()
    folder = saved(module, tmp_path / "base")
    loading = {"nf4": {"quantization": "nf4"}, "disk": {"device_map": ON_DISK}}.get(how, {})
    if how == "lora":
        module = with_adapter(folder, tmp_path / "adapter", strength=0)
        folder = tmp_path / "adapter"
    if how == "nf4":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for name, weight in module.named_parameters():
            if name.endswith("proj.weight"):
                weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
    plain = saved(module, tmp_path / "plain")
    expected = query_and_key_edges(plain, dtype="bfloat16", device="cpu")
    found = query_and_key_edges(folder, dtype="bfloat16", **loading)
    assert (found - expected).abs().sum() < 0.02 * expected.abs().sum()


@pytest.mark.slow
def test_an_adapters_edges_are_those_of_the_merged_model(tmp_path):
    base = saved(with_large_biases(), tmp_path / "base")
    merged = saved(with_adapter(base, tmp_path / "adapter", strength=0.1), tmp_path / "merged")
    before, expected, found = map(query_and_key_edges, (base, merged, tmp_path / "adapter"))
    assert (found - expected).abs().sum() < 0.01 * (before - expected).abs().sum()


class Unknown(torch.nn.Linear):
    """A layer whose weights can be found only by running it."""


def test_layers_of_an_unknown_kind_give_the_results_of_plain_ones():
    """The prompts have one length, so a run skips all that it can."""

    def results(kind):
        module = tiny.plain_model()
        for layer in module.model.layers.modules():
            if type(layer) is torch.nn.Linear:
                layer.__class__ = kind
        model = tiny.pair_of(module).model
        circuit = si.find_circuit(model, EVEN, size=60, steps=2, **QUIET)
        tested = si.evaluate_circuit(model, EVEN, circuit, draws=1, by_node=False)
        return (
            torch.tensor(tested.tests["metric"].tolist()),
            si.attribute(model, EVEN, method="patch", **QUIET).heads,
            si.attribute_edges(model, EVEN, **QUIET).scores,
            si.patch_paths(model, EVEN, to=["a1.h0<k>", "logits"], **QUIET).heads,
        )

    for found, expected in zip(results(Unknown), results(torch.nn.Linear), strict=True):
        tiny.close(found, expected, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layer_of_an_unknown_kind_gives_its_weights_beside_a_large_bias(dtype):
    layer = Unknown(64, 8).to(dtype).requires_grad_(False)
    layer.bias[::2] = 100
    weight, bias = matrix_of(layer, 64, dtype)
    tiny.close(weight.float(), layer.weight.float(), 1e-3)
    assert bias.equal(layer.bias)


def test_a_plain_layers_matrix_is_no_copy():
    layer = torch.nn.Linear(4, 4)
    assert matrix_of(layer, 4, torch.float32)[0].data_ptr() == layer.weight.data_ptr()


@pytest.mark.parametrize(
    "config",
    [
        tf.LlamaConfig(**tiny.SHAPE, sliding_window=3),
        tf.GPTNeoXConfig(**tiny.SHAPE, sliding_window=3),
        tf.Qwen2Config(**tiny.SHAPE, num_key_value_heads=2, sliding_window=3),
        tf.MistralConfig(**tiny.SHAPE, num_key_value_heads=2, sliding_window=3),
    ],
    ids=lambda config: config.model_type,
)
def test_a_sliding_window_counts_only_where_transformers_uses_it(config, tmp_path):
    model = si.load_model(tiny.save_model(tmp_path, config), device="cpu")
    reference = Reference(tf.AutoModelForCausalLM.from_pretrained(tmp_path), tiny.tokenizer())
    pair = ("1 2 3 4 5 6:", "7 2 3 4 5 6:", "s", "c")
    right, wrong = tiny.tokenizer().encode(" s c")
    runs = si.attribute(model, [pair], method="gradient", candidates=0, **QUIET).runs
    for side, prompt in zip(("clean", "corrupt"), pair, strict=False):
        logits = reference.last_logits(reference.tokens(prompt))
        assert runs[side][0] == pytest.approx((logits[right] - logits[wrong]).item(), abs=1e-3)
    expected = reference.head_outputs(pair[0])
    tiny.close(si.capture_heads(model, [pair[0]])[0], expected)
    assert si.generate(model, ["1 2 3"], max_new_tokens=6) == [
        reference.reply(reference.query("1 2 3"), expected, torch.zeros(2, 4), 6)
    ]
