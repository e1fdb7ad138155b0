"""The weights of a model that a `device_map` keeps partly on disk, or off its GPU.

Such a weight is a placeholder on the meta device, which accelerate fills for each forward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Every weight of a module and its children, one at a time, under its last name."""
    for owner in module.modules():
        yield from own_weights(owner)


def own_weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    for name, weight in module._parameters.items():
        if weight is not None:
            stored = weight.is_meta
            yield name, module._hf_hook.weights_map[name].to(weight.dtype) if stored else weight


def weight_of(module: Any) -> Tensor | None:
    """The `weight` of an embedding or a norm, if it has one."""
    found = weights(module) if isinstance(module, nn.Module) else ()
    return next((weight for name, weight in found if name == "weight"), None)


def execution_device(module: Any) -> torch.device:
    """Where a module with weights computes."""
    owner, weight = next((m, w) for m in module.modules() for w in m.parameters(recurse=False))
    if not weight.is_meta:
        return weight.device
    return torch.empty(0, device=owner._hf_hook.execution_device).device
