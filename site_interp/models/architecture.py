"""Finding the parts, sizes and weights of a transformers model, whatever its family calls them.

A `device_map` may keep a weight on disk, or off its GPU. Such a weight is a placeholder on the meta
device, which accelerate fills for each forward pass.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from site_interp.errors import ModelError

_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense")


def is_bridge(model: Any) -> bool:
    """Tell whether a model is a TransformerLens bridge, without importing TransformerLens."""
    return hasattr(model, "original_model")


def transformers_model(model: Any) -> Any:
    """Return the transformers model inside a bridge, an adapter or a `torch.compile` wrapper."""
    if is_bridge(model):
        return model.original_model
    module = getattr(model, "_orig_mod", model)
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    if not (isinstance(module, nn.Module) and hasattr(module, "get_decoder")):
        cure = " Pass its .model." if hasattr(model, "model") else ""
        raise ModelError(
            f"Expected a bridge or a transformers model, not a {type(model).__name__}.{cure}"
        )
    return module


def head_shape(model: Any) -> tuple[int, int, int]:
    """Return (layers, query heads, d_head) of a bridge, a transformers model or a configuration."""
    if is_bridge(model):
        return model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head
    config = model if hasattr(model, "get_text_config") else transformers_model(model).config
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        raise ModelError(
            f"A {config.model_type} model has no attention heads to gate. Use a transformer model."
        )
    d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, heads, d_head


def has_stray_window(config: Any) -> bool:
    """Tell whether a configuration has a `sliding_window` that its model's code never reads."""
    config = config.get_text_config()
    if not getattr(config, "sliding_window", None):
        return False
    modeling = importlib.import_module(
        type(config).__module__.replace("configuration_", "modeling_")
    )
    return not hasattr(modeling, "create_sliding_window_causal_mask")


def has_joint_norm(attention: Any, kind: str, d_head: int) -> bool:
    """Tell whether a bridge's attention norms all heads' queries (`q`) or keys (`k`) together."""
    norm = getattr(attention.submodules.get(f"{kind}_norm"), "original_component", None)
    weight = getattr(norm, "weight", None)
    return weight is not None and weight.numel() > d_head


def blocks_of(model: Any) -> nn.ModuleList:
    module = transformers_model(model)
    layers = head_shape(model)[0]
    for part in module.get_decoder().modules():
        if isinstance(part, nn.ModuleList) and len(part) == layers:
            return part
    raise ModelError(
        f"Cannot find the {layers} blocks of this {type(module).__name__}. Use a model whose "
        "decoder holds its blocks in one ModuleList, as Llama and GPT-2 do."
    )


def output_projection(block: nn.Module) -> nn.Module | None:
    """Return a block's attention output projection, whose input is the heads' outputs, or None."""
    for path, part in block.named_modules():
        owner, _, name = path.lower().rpartition(".")
        if name in _PROJECTIONS and "att" in owner and "cross" not in owner:
            return part
    return None


def input_device(model: Any) -> torch.device:
    return execution_device(transformers_model(model).get_input_embeddings())


def weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield every weight of a module and its children, with the last part of the weight's name."""
    for owner in module.modules():
        yield from own_weights(owner)


def own_weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    for name, weight in module._parameters.items():
        if weight is not None:
            yield name, _fetched(module, name) if weight.is_meta else weight


def _fetched(module: Any, name: str) -> Tensor:
    return module._hf_hook.weights_map[name].to(module._parameters[name].dtype)


def weight_of(module: Any) -> Tensor | None:
    """Return the `weight` of an embedding or a norm, or None if it has none."""
    found = weights(module) if isinstance(module, nn.Module) else ()
    return next((weight for name, weight in found if name == "weight"), None)


def execution_device(module: Any) -> torch.device:
    """Return the device on which a module computes, even if its weights are offloaded."""
    owner, weight = next((m, w) for m in module.modules() for w in m.parameters(recurse=False))
    if not weight.is_meta:
        return weight.device
    return torch.empty(0, device=owner._hf_hook.execution_device).device


@dataclass(frozen=True)
class Sizes:
    """The dimensions of a model, from which its time and memory are estimated."""

    layers: int
    heads: int
    key_heads: int
    d_head: int
    d_model: int
    d_mlp: int
    """The MLP's width. In a mixture of experts, it is summed over the experts that a token uses."""
    vocabulary: int
    number_bytes: int
    norms_heads: bool = False
    """Whether a block normalises the sum of its heads' outputs, as Gemma-2 and OLMo-2 do."""

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Sizes":
        text = config.get_text_config()

        def first(*names: str, default: int) -> int:
            values = (getattr(text, name, None) for name in names)
            return next((value for value in values if isinstance(value, int)), default)

        layers, heads, d_head = head_shape(config)
        d_model = text.hidden_size
        d_mlp = first("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * d_model)
        return cls(
            layers=layers,
            heads=heads,
            key_heads=first("num_key_value_heads", default=heads),
            d_head=d_head,
            d_model=d_model,
            d_mlp=d_mlp * first("num_experts_per_tok", default=1),
            vocabulary=text.vocab_size,
            number_bytes=dtype.itemsize,
            norms_heads=text.model_type.startswith(("gemma2", "gemma3", "olmo2", "olmo3")),
        )

    @property
    def d_heads(self) -> int:
        return self.heads * self.d_head

    @property
    def block_weights(self) -> int:
        """The number of weights that a token meets in all the blocks, assuming gated MLPs."""
        attention = 2 * (self.heads + self.key_heads) * self.d_head
        return self.layers * self.d_model * (attention + 3 * self.d_mlp)

    @property
    def unembedding_weights(self) -> int:
        return self.d_model * self.vocabulary


@contextmanager
def replaced_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute inside a `with` block, bypassing torch's `__setattr__`."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if attributes.get(name) is value:  # otherwise the user has replaced it in the meantime
            del attributes[name]
            attributes.update(before)
