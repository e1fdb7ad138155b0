"""Finding the parts of a transformers model, whatever its family calls them."""

from typing import Any

import torch
from torch import nn

from site_interp.edits.offloaded import execution_device
from site_interp.errors import ModelError

_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense")


def transformers_model(model: Any) -> Any:
    """The transformers model itself, out of a bridge, an adapter or `torch.compile`."""
    if hasattr(model, "original_model"):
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
    """Layers, query heads and d_head, of a bridge, a transformers model or its configuration."""
    if hasattr(model, "original_model"):
        return model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head
    config = model if hasattr(model, "get_text_config") else transformers_model(model).config
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        raise ModelError(f"A {config.model_type} model has no attention heads to gate.")
    d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, heads, d_head


def blocks_of(model: Any) -> nn.ModuleList:
    module = transformers_model(model)
    layers = head_shape(model)[0]
    for part in module.get_decoder().modules():
        if isinstance(part, nn.ModuleList) and len(part) == layers:
            return part
    raise ModelError(f"Cannot find the {layers} blocks of this {type(module).__name__}.")


def output_projection(block: nn.Module) -> nn.Module | None:
    """The layer whose input is the heads' outputs."""
    for path, part in block.named_modules():
        owner, _, name = path.lower().rpartition(".")
        if name in _PROJECTIONS and "att" in owner and "cross" not in owner:
            return part
    return None


def input_device(model: Any) -> torch.device:
    return execution_device(transformers_model(model).get_input_embeddings())
