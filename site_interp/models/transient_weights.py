"""Gradients through weights that are offloaded or quantised, without holding those weights.

Such a weight is fetched or unpacked for one call. Autograd would hold on to each, and so to the
whole model by the end of a pass. Instead, the call is made again in the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


def recompute_transient_weights(model: nn.Module) -> None:
    for module in model.modules():
        offloaded = any(w.is_meta and w.ndim > 1 for w in module.parameters(recurse=False))
        if offloaded or parametrize.is_parametrized(module):
            vars(module)["forward"] = partial(_recomputing, module.forward)


def _recomputing(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)):
        return forward(*args, **kwargs)

    def call(*args: Any) -> Any:
        with parametrize.cached():
            return forward(*args, **kwargs)

    with set_checkpoint_early_stop(False):  # a call that is cut short would not put its weight away
        return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)
