import pytest
import torch
import transformers as tf
from transformer_lens.model_bridge import TransformerBridge

import site_interp as si
from site_interp.models.tokens import Prompter
from tests import tiny
from tests.reference import Reference


@pytest.mark.parametrize("bos", [False, True])
def test_a_folder_and_a_users_own_bridge_tokenize_as_the_checkpoint(tmp_path, bos):
    tiny.save_model(tmp_path, bos=bos)
    expected = Reference(tiny.plain_model(), tiny.tokenizer(bos)).head_outputs("Q: cat\nA:")
    other = Reference(tiny.plain_model(), tiny.tokenizer(not bos)).head_outputs("Q: cat\nA:")
    for model in (si.load_model(tmp_path), TransformerBridge.boot_transformers(str(tmp_path))):
        tiny.close(si.capture_heads(model, ["Q: cat\nA:"])[0], expected)
        tiny.close(si.capture_heads(model, ["Q: cat\nA:"], bos=not bos)[0], other)


def test_bf16_keeps_alpha_in_fp32_and_stays_near_fp32(model_folder, task):
    half, full = (si.load_model(model_folder, dtype=dtype) for dtype in ("bfloat16", torch.float32))
    assert {p.dtype for p in half.parameters()} == {torch.bfloat16}
    mine, exact = (si.fit(model, task, **tiny.QUICK) for model in (half, full))
    assert mine.alpha.dtype == torch.float32
    assert (mine.embedding - exact.embedding).norm() < 0.1 * exact.embedding.norm()
    assert mine.history["loss"][1] == pytest.approx(exact.history["loss"][1], rel=0.05)
    assert si.evaluate(half, task, exact, limit=2).n == 2  # the identity holds across dtypes


def test_loading_errors_say_why(tmp_path, model_folder):
    with pytest.raises(si.ModelError, match="Cannot load the model"):
        si.load_model(tmp_path)
    with pytest.raises(si.OptionError, match="no device cuda:99"):
        si.load_model(model_folder, device="cuda:99")
    with pytest.raises(si.OptionError, match="dtype"):
        si.load_model(model_folder, dtype="int8")
    with pytest.raises(si.ModelError, match="bridge"):
        si.generate(tiny.plain_model(), ["a"])


def test_a_layer_without_hook_z_is_named(task):
    config = tf.Lfm2Config(
        vocab_size=tiny.VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        layer_types=["full_attention", "conv"],
    )
    with pytest.raises(si.ModelError, match=r"Layer 1 .* no hook_z"):
        si.fit(tiny.pair_of(tiny.plain_model(config)).model, task, **tiny.QUICK)


def test_an_architecture_that_ignores_position_ids_is_refused():
    config = tf.BloomConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=32, n_head=4, initializer_range=0.3
    )
    with pytest.raises(si.ModelError, match=r"shared prefix|hook_z"):
        si.generate(tiny.pair_of(tiny.plain_model(config)).model, ["a"])


def test_a_space_that_would_be_its_own_token_is_left_out(model):
    prompter = Prompter(model, si.Template())
    assert (
        prompter.text("c", [("a", "12"), ("b", "sea")]) == "Q: a\nA:12\n\nQ: b\nA: sea\n\nQ: c\nA:"
    )
    assert prompter.decode(prompter.answer_tokens(si.Example("a", "12"))[:1]) == "1"
    assert prompter.decode(prompter.answer_tokens(si.Example("a", "sea"))) == " sea"


def test_an_answer_that_merges_with_the_prompt_keeps_all_its_text(model):
    prompter = Prompter(model, si.Template("{x}:{y}\n"))
    assert len(prompter.tokenizer.tokenize(":(")) == 1
    assert prompter.decode(prompter.answer_tokens(si.Example("a", "(b)"))) == "(b)"
