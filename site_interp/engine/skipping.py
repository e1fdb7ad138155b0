"""Starting a forward pass at a later block, from a residual stream that is already known."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.architecture import input_device

_GIVES_TUPLES = "_site_interp_blocks_give_tuples"


@contextmanager
def skipping_blocks(model: TransformerBridge, count: int) -> Iterator[None]:
    """The first `count` blocks do nothing. A hook must put the right input into the next one."""
    as_tuple = _gives_tuples(model) if count else False

    def skip(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, None) if as_tuple else hidden_states

    with ExitStack() as stack:
        for block in list(model.blocks)[:count]:
            if "forward" in vars(block):
                stack.callback(vars(block).update, forward=vars(block)["forward"])
            else:
                stack.callback(vars(block).pop, "forward")
            vars(block)["forward"] = skip
        yield


def _gives_tuples(model: TransformerBridge) -> bool:
    """Architectures differ in that, so one token is run to see."""
    if _GIVES_TUPLES not in vars(model):
        outputs: list[Any] = []
        with model.blocks[0].register_forward_hook(lambda *call: outputs.append(call[2])):
            model.original_model(
                input_ids=torch.zeros(1, 1, dtype=torch.long).to(input_device(model))
            )
        vars(model)[_GIVES_TUPLES] = isinstance(outputs[0], tuple)
    return vars(model)[_GIVES_TUPLES]
