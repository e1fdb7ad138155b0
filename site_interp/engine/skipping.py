"""Leaving out the parts of a forward pass whose results are already known, or are never read."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.architecture import input_device
from site_interp.edits.placed import Placed

_GIVES_TUPLES = "_site_interp_blocks_give_tuples"


@contextmanager
def skipping_blocks(model: TransformerBridge, count: int) -> Iterator[None]:
    """The first `count` blocks do nothing. A hook must put the right input into the next one."""
    as_tuple = _gives_tuples(model) if count else False

    def skip(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, None) if as_tuple else hidden_states

    with ExitStack() as stack:
        for block in list(model.blocks)[:count]:
            stack.enter_context(_replacing_forward(block, skip))
        yield


@contextmanager
def last_mlp_only_at(model: TransformerBridge, cells: Int[Tensor, " read"]) -> Iterator[None]:
    """The last MLP gives zeros but at these places in the pass. No other token can see that."""
    mlp = getattr(getattr(model.blocks[-1], "mlp", None), "original_component", None)
    if mlp is None or not len(cells):
        yield
        return
    whole = mlp.forward
    placed = Placed(cells)

    def some(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or x.dim() != 3:  # the other arguments may have a row for each token
            return whole(x, *args, **kwargs)
        rows = x.flatten(0, 1)
        found = whole(rows[placed.on(x)][None])
        output, *rest = found if isinstance(found, tuple) else [found]
        spread = torch.zeros_like(rows, dtype=output.dtype)
        spread[placed.on(x)] = output[0].to(x.device)
        return (spread.view_as(x), *rest) if isinstance(found, tuple) else spread.view_as(x)

    with _replacing_forward(mlp, some):
        yield


@contextmanager
def _replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if earlier is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = earlier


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
