"""Attention masks for a pass, with each layer's sliding window written in.

A 4D mask bypasses the window that transformers would apply, and some models misread a boolean one.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.engine.layout import Layout
from site_interp.errors import ModelError

Mask = Float[Tensor, "lane 1 width key"]


def layer_windows(config: Any) -> dict[str, int | None]:
    """The window of each kind of attention layer in a model; None where it sees everything."""
    config = config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        if "local" in getattr(config, "attention_layers", ()):
            raise ModelError("Models with GPT-Neo's local attention layers are not supported.")
        return {"any": window if getattr(config, "use_sliding_window", True) else None}
    windows = {"full_attention": None, "sliding_attention": window}
    for layer, kind in enumerate(kinds):
        if kind not in windows:
            raise ModelError(f"Layer {layer} is a {kind} layer, which is not supported.")
    return {kind: windows[kind] for kind in kinds}


def attention_mask(
    layout: Layout, windows: dict[str, int | None], dtype: torch.dtype, device: torch.device
) -> Mask | dict[str, Mask]:
    """One additive mask, or one for each kind of layer where they differ."""

    def mask(window: int | None) -> Mask:
        visible = layout.visible
        if window:
            distance = layout.positions[:, :, None] - layout.key_positions[:, None, :]
            visible = visible & (distance < window)
        hidden = ~torch.from_numpy(visible).to(device).unsqueeze(1)
        zeros = torch.zeros(hidden.shape, dtype=dtype, device=device)
        return zeros.masked_fill_(hidden, torch.finfo(dtype).min)

    masks = {kind: mask(window) for kind, window in windows.items()}
    return masks if len(masks) > 1 else next(iter(masks.values()))
