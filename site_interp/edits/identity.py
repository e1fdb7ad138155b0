"""Telling whether two models are the same checkpoint.

Names do not tell (a folder is a copy of a hub model) and hashes tell too much (bf16 is a rounding
of fp32). So an identity holds the model's shape and samples of its weights, which are compared
within rounding: of the token embedding, of the final norm, and of every weight in every block.
Quantised weights are too coarse to compare, and are left out.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from site_interp.edits.architecture import blocks_of, head_shape, transformers_model
from site_interp.edits.offloaded import own_weights, weight_of
from site_interp.errors import ModelMismatchError

_TOLERANCE = 2**-7  # twice the largest relative error of rounding to bf16
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")
_PER_WEIGHT = 8
# A bridge holds the parts of a fused weight a second time, under these names.
_COPIES = re.compile(r"\.(q|k|v|gate|in)(\._original_component)?$")
Samples = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    shape: tuple[int, ...]
    """Layers, heads and d_head."""
    sample: tuple[float, ...]
    blocks: tuple[Samples, ...] = field(default=(), compare=False)
    """For each block, a few values of each weight. Files of earlier releases have none."""

    @classmethod
    def of(cls, model: Any) -> "ModelIdentity":
        """The identity of a bridge or of a plain transformers model."""
        module = transformers_model(model)
        name = module.config.name_or_path or type(module).__name__
        blocks = tuple(map(_block_samples, blocks_of(model)))
        return cls(name, head_shape(model), tuple(_sample(module).tolist()), blocks)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ModelIdentity":
        blocks = tuple(tuple(map(tuple, block)) for block in stored.get("blocks", ()))
        return cls(stored["name"], tuple(stored["shape"]), tuple(stored["sample"]), blocks)

    def matches(self, other: "ModelIdentity") -> bool:
        if self.shape != other.shape or len(self.sample) != len(other.sample):
            return False
        if not _close(torch.tensor(self.sample), torch.tensor(other.sample)).all():
            return False
        return all(map(_same_block, self.blocks, other.blocks))

    def __hash__(self) -> int:
        return hash((self.name, self.sample[:4]))

    def __repr__(self) -> str:
        return f"ModelIdentity({self.name!r}, shape={self.shape})"


def require_shape(model: Any, shape: tuple[int, ...]) -> None:
    if shape != head_shape(model):
        raise ModelMismatchError(
            f"The embedding is for a model with (layers, heads, d_head) = {shape}, "
            f"but this model has {head_shape(model)}."
        )


def _close(first: Tensor, second: Tensor) -> Tensor:
    return torch.isclose(first, second, rtol=_TOLERANCE, atol=1e-7)


def _same_block(first: Samples, second: Samples) -> bool:
    """A bridge renames weights, so each of the shorter list only needs a twin in the longer."""
    fewer, more = sorted((first, second), key=len)
    if not fewer:
        return True
    twins = _close(torch.tensor(fewer).unsqueeze(1), torch.tensor(more).unsqueeze(0))
    return bool(twins.all(-1).any(-1).all())


def _block_samples(block: nn.Module) -> Samples:
    found = []
    for weight in _effective_weights(block, ""):
        if weight.is_floating_point() and weight.element_size() > 1 and weight.numel() >= 16:
            flat = weight.detach().reshape(-1)
            step = (len(flat) - 1) // _PER_WEIGHT
            found.append(flat[step // 2 :: step][:_PER_WEIGHT].float())
    rows = torch.stack([row.to(found[0].device) for row in found]).tolist() if found else []
    return tuple(dict.fromkeys(tuple(float(f"{value:.4g}") for value in row) for row in rows))


def _effective_weights(module: Any, path: str) -> Iterator[Tensor]:
    """An adapter counts as if it were merged into the weight that it adapts."""
    if _COPIES.search(path):
        return
    if "base_layer" in module._modules and hasattr(module, "get_delta_weight"):
        weight = weight_of(module.base_layer)
        if weight is not None and weight.is_floating_point():
            unmerged = [] if module.merged or module.disable_adapters else module.active_adapters
            known = getattr(module, module.adapter_layer_names[0])
            yield weight + sum(module.get_delta_weight(n) for n in unmerged if n in known)
        return
    yield from (weight for _, weight in own_weights(module))
    for name, child in module._modules.items():
        if child is not None:
            yield from _effective_weights(child, f"{path}.{name}")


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
