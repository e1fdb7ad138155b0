"""The paper's 12 models in miniature: each of its own class, with its config's features."""

import copy

import torch
import transformers as tf

from tests import tiny

_SHAPE = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def _heads(groups, d_head=8):
    return {"num_attention_heads": 2 * groups, "num_key_value_heads": 2, "head_dim": d_head}


def _llama(groups):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    return tf.LlamaConfig(**_SHAPE, **_heads(groups, 32 // groups), rope_parameters=rope)


def _gemma():
    """Five sliding layers to a full one, each kind with its own RoPE, and a vision tower."""
    text = tf.Gemma3TextConfig(
        **_SHAPE | {"num_hidden_layers": 6, "tie_word_embeddings": True, "initializer_range": 0.05},
        **_heads(2, 24),
        sliding_window=4,
        query_pre_attn_scalar=24,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 4}
    vision = tf.SiglipVisionConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, vision_use_head=False
    )
    images = {"boi_token_index": 317, "eoi_token_index": 318, "image_token_index": 319}
    return tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **images)


_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_MISTRAL = _SHAPE | _heads(4) | _ROPE | {"sliding_window": None}
_BASES = {
    "Llama-3.1-8B": lambda: _llama(4),
    "Llama-3.1-70B": lambda: _llama(8),
    "Mistral-7B-v0.3": lambda: tf.MistralConfig(**_MISTRAL),
    "Mixtral-8x7B-v0.1": lambda: tf.MixtralConfig(
        **_MISTRAL, num_local_experts=8, num_experts_per_tok=2
    ),
    "Gemma-3-4B-pt": _gemma,
}
_TUNED = {
    "Llama-3.1-8B-Instruct": _BASES["Llama-3.1-8B"],
    "Llama-3.1-70B-Instruct": _BASES["Llama-3.1-70B"],
    "Mistral-7B-Instruct-v0.3": _BASES["Mistral-7B-v0.3"],
    "Mixtral-8x7B-Instruct-v0.1": _BASES["Mixtral-8x7B-v0.1"],
    "Qwen3-8B": lambda: tf.Qwen3Config(**_SHAPE, **_heads(4), **_ROPE),
    "Qwen3-32B": lambda: tf.Qwen3Config(**_SHAPE, **_heads(8), **_ROPE),  # heads × d_head > d_model
    "Gemma-3-4B-it": _gemma,
}
NAMES = sorted(_BASES | _TUNED)
FOUR_BIT = [name for name in NAMES if name.startswith(("Llama-3.1-70B", "Mixtral", "Qwen3-32B"))]


def save(name, folder):
    """As on the Hub, in bf16. A tuned model has a chat template, and samples by default."""
    module = tiny.plain_model(copy.deepcopy((_BASES | _TUNED)[name]()), seed=NAMES.index(name))
    tokenizer = copy.deepcopy(tiny.tokenizer(bos=not name.startswith("Qwen")))
    if name in _TUNED:
        tokenizer.chat_template = CHAT
        module.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[1, 0])
    module.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
