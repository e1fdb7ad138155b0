"""Faster linear layers for the few rows of a training step on a CPU.

Such a product waits on memory, and BLAS spreads it badly over threads. Cut into one block of output
features a thread, as a batched product, the same sums take less time, forward and backward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

_FEW = 64


@contextmanager
def split_products(model: nn.Module) -> Iterator[None]:
    """Use the cut product in the model's plain fp32 CPU linear layers, for the block's length."""
    threads = torch.get_num_threads()
    layers = [
        layer
        for layer in (model.modules() if threads > 1 else ())
        if type(layer) is nn.Linear
        and "forward" not in vars(layer)  # someone else's, such as accelerate's
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.is_contiguous()
        and layer.out_features % threads == 0
    ]
    try:
        for layer in layers:
            blocks = layer.weight.detach().view(threads, -1, layer.in_features).mT
            vars(layer)["forward"] = partial(_linear, layer, blocks)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear(
    layer: nn.Linear, blocks: Float[Tensor, "block d_in width"], x: Float[Tensor, "*rows d_in"]
) -> Float[Tensor, "*rows d_out"]:
    if x.numel() > _FEW * layer.in_features:
        return nn.Linear.forward(layer, x)
    rows = x.reshape(1, -1, layer.in_features).expand(len(blocks), -1, -1)
    product = torch.bmm(rows, blocks).transpose(0, 1).reshape(*x.shape[:-1], -1)
    return product if layer.bias is None else product + layer.bias
