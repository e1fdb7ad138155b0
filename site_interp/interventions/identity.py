"""Telling whether two models are the same checkpoint.

Names do not tell (a folder is a copy of a hub model) and hashes tell too much (bf16 is a rounding
of fp32). So an identity holds the model's shape and a sample of weights that quantisation leaves
alone, from the token embedding and the final norm, and samples are compared within rounding.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.errors import ModelMismatchError
from site_interp.interventions.offloaded import weight_of

_TOLERANCE = 2**-7  # twice the largest relative error of rounding to bf16
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    shape: tuple[int, ...]
    """Layers, heads and d_head."""
    sample: tuple[float, ...]

    @classmethod
    def of(cls, model: Any) -> "ModelIdentity":
        """The identity of a bridge or of a plain transformers model."""
        module = getattr(model, "original_model", model)
        name = module.config.name_or_path or type(module).__name__
        return cls(name, head_shape(model), tuple(_sample(module).tolist()))

    def matches(self, other: "ModelIdentity") -> bool:
        if self.shape != other.shape or len(self.sample) != len(other.sample):
            return False
        mine, theirs = torch.tensor(self.sample), torch.tensor(other.sample)
        return torch.allclose(mine, theirs, rtol=_TOLERANCE, atol=1e-7)

    def __repr__(self) -> str:
        return f"ModelIdentity({self.name!r}, shape={self.shape})"


def head_shape(model: Any) -> tuple[int, int, int]:
    """Layers, query heads and d_head."""
    if hasattr(model, "original_model"):
        return model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_head
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    d_head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, heads, d_head


def require_shape(model: Any, shape: tuple[int, ...]) -> None:
    if shape != head_shape(model):
        raise ModelMismatchError(
            f"The embedding is for a model with (layers, heads, d_head) = {shape}, "
            f"but this model has {head_shape(model)}."
        )


def _sample(module: Any) -> Float[Tensor, " sample"]:
    table = weight_of(module.get_input_embeddings())
    assert table is not None
    # Rows from the start of the vocabulary only, so that added tokens do not move the sample.
    rows = _spread(min(len(table), 30_000), 32)
    parts = [table[rows][:, _spread(table.shape[1], 8)].flatten()]
    decoder = module.get_decoder()
    for name in _FINAL_NORMS:
        weight = weight_of(getattr(decoder, name, None))
        if weight is not None:
            parts.append(weight[_spread(len(weight), 64)])
            break
    return torch.cat([part.detach().cpu().float() for part in parts])


def _spread(size: int, count: int) -> list[int]:
    return [(2 * i + 1) * size // (2 * count) for i in range(count)]
