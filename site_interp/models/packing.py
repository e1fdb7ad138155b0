"""Copies of a frozen model's weights, in the layouts that the CPU's routines read fastest.

A long job that cannot change the weights packs a copy into oneDNN's own layout, which gains most on
a few rows. A fit of a few rows a step holds its copy in 16 bits where that loses nothing
(`half_weights.py`).
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from site_interp.models.architecture import replaced_attribute
from site_interp.models.half_weights import fits_half, in_fp16
from site_interp.models.linear_layers import PACKED, TwoWays, is_fast, matrix_view, pack, product

_MOST_BYTES = 600 * 10**6  # of all the packed copies
_SIBLINGS = (("q", "k", "v"), ("gate", "in"))
"""TransformerLens's names for the layers of one module that read the same input."""


@contextmanager
def packed_weights(model: nn.Module, in_half: bool = False) -> Iterator[None]:
    """Inside `fast_products`, hold packed copies of as many weights as there is room for.

    Packing takes about as long as ten passes of one token. With `in_half`, a weight that fits 16
    bits is held that way, with its transpose for the gradient. That takes longer to prepare.
    """
    room = _MOST_BYTES
    layers = []
    for layer in filter(is_fast, model.modules()):
        weight = matrix_view(layer)
        room -= weight.numel() * (4 if in_half else weight.itemsize)
        if room >= 0 and PACKED not in vars(layer):
            layers.append(layer)
    copies = {}
    if in_half:
        with ThreadPoolExecutor(2) as threads:  # the routine for 16 bits uses only one core
            for some in threads.map(_in_half, _with_siblings(model, layers)):
                copies.update(some)
    else:
        copies = {layer: pack(matrix_view(layer)) for layer in layers}
    with ExitStack() as stack:
        for layer, packed in copies.items():
            stack.enter_context(replaced_attribute(layer, PACKED, packed))
        yield


def _with_siblings(model: nn.Module, layers: list[nn.Module]) -> list[list[Any]]:
    """Put the layers into groups that read the same input."""
    alone = dict.fromkeys(layers)
    groups = []
    for module in model.modules():
        parts = vars(module).get("submodules", {})
        for names in _SIBLINGS:
            group: list[Any] = [getattr(parts.get(n), "original_component", None) for n in names]
            if len(alone.keys() & group) == len(group):
                groups.append(group)
                alone = {layer: None for layer in alone if layer not in group}
    return [*groups, *([layer] for layer in alone)]


def _in_half(layers: list[Any]) -> dict[nn.Module, Any]:
    """Return the packed copy of each layer of a group."""
    weights = [matrix_view(layer).detach() for layer in layers]
    if all(map(fits_half, weights)):
        return dict(zip(layers, in_fp16(weights, [layer.bias for layer in layers]), strict=True))
    copies: dict[nn.Module, Any] = {}
    for layer, weight in zip(layers, weights, strict=True):
        copies[layer] = pack(weight)
        if weight.dtype == torch.bfloat16:
            forward = partial(product, weight=copies[layer], bias=layer.bias)
            copies[layer] = TwoWays(forward, partial(product, weight=pack(weight.T)))
    return copies
