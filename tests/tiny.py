"""Tiny random models, a tokenizer and tasks that need no download."""

import copy
import functools
import importlib
import os
from typing import NamedTuple

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import site_interp as si
from site_interp.models.hook_points import hooked
from site_interp.models.loading import to_bridge
from tests.reference import Reference

DEVICE = os.environ.get("SITE_INTERP_TEST_DEVICE", "cpu")
if DEVICE == "simulated":
    importlib.import_module("tests.simulated")
VOCABULARY = 320
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3}
SHAPE = _COMMON | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_GROUPED = SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gpt2": lambda: tf.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=512, **_COMMON),
    # 8 query heads over 2 key-value heads, and d_head ≠ d_model / heads
    "llama": lambda: tf.LlamaConfig(**_GROUPED | {"num_attention_heads": 8, "head_dim": 6}),
    "mistral": lambda: tf.MistralConfig(**_GROUPED, sliding_window=4),
    "gemma3": lambda: tf.Gemma3TextConfig(
        **_GROUPED,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
        tie_word_embeddings=False,
        pad_token_id=None,
    ),
    "mixtral": lambda: tf.MixtralConfig(**_GROUPED, num_local_experts=4, num_experts_per_tok=2),
    "qwen3": lambda: tf.Qwen3Config(**_GROUPED),
    "neox": lambda: tf.GPTNeoXConfig(**SHAPE),
}
# These are wired otherwise: with one norm for attention and the MLP, with norms after them, with
# norms over all heads' queries, or with a scale on what they write.
_UNPADDED = SHAPE | {"num_key_value_heads": 2, "pad_token_id": None}
OTHER_WIRINGS = {
    "gptj": lambda: tf.GPTJConfig(n_embd=32, n_layer=2, n_head=4, rotary_dim=4, **_COMMON),
    "phi": lambda: tf.PhiConfig(**_UNPADDED),
    "cohere": lambda: tf.CohereConfig(**_UNPADDED, use_qk_norm=True, logit_scale=0.5),
    "olmo2": lambda: tf.Olmo2Config(**_UNPADDED),
    "granite": lambda: tf.GraniteConfig(
        **_UNPADDED, residual_multiplier=0.3, embedding_multiplier=2.0, logits_scaling=2.0
    ),
}
WITH_BOS = ("llama", "mistral", "gemma3", "mixtral")
QUICK = {"n_prompts": 3, "n_shots": 2, "steps": 4, "checkpoint_every": 2, "n_valid": 4}


@functools.cache
def tokenizer(bos=False):
    """Byte-level BPE in which, as in SmolLM2, a space before a digit is a token by itself."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    inner.decoder = decoders.ByteLevel()
    text = [f"Q: {x}\nA: {y}\n\n" for x, y in si.load_task("demo-plural").train] + [":("] * 500
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(text, trainer)
    if bos:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def plain_model(config="llama", seed=0):
    config = (CONFIGS | OTHER_WIRINGS)[config]() if isinstance(config, str) else config
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


class Pair(NamedTuple):
    """The same weights twice: as a bridge, and as plain transformers under the reference."""

    model: object
    reference: Reference


def pair_of(module, bos=False):
    module = module.to(DEVICE)
    return Pair(to_bridge(copy.deepcopy(module), tokenizer(bos)), Reference(module, tokenizer(bos)))


@functools.cache
def pair(name):
    return pair_of(plain_model(name), bos=name in WITH_BOS)


def save_model(folder, config="llama", seed=0, bos=False):
    plain_model(config, seed).save_pretrained(folder)
    tokenizer(bos).save_pretrained(folder)
    return folder


def cut_recipes(monkeypatch, **changes):
    """For scripts that ask for the recipes by name, and have no flags to make them smaller."""
    small = QUICK | {"batch_size": 2} | changes
    named = {name: options | small for name, options in si.settings._RECIPES.items()}
    monkeypatch.setattr("site_interp.settings._RECIPES", named)


def random_injection(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = (model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head)
    return si.Injection(
        torch.randn(shape, generator=generator), torch.rand(shape[:2], generator=generator)
    )


def heads_under_each_hook(model, points, prompts):
    """Return the heads' outputs, with the activation at each of these points halved in turn."""
    si.capture_heads(model, prompts)  # the checks of a model's first job must run without a hook
    results = []
    for point in points:
        with hooked(model, [(point, lambda x, hook: 0.5 * x)]):
            results.append(si.capture_heads(model, prompts))
    return torch.stack(results)


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=tolerance, rtol=tolerance)
