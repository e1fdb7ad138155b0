"""Running the package's hooks on a plain transformers model, which has no hook points.

`hook_z` is the input of a block's output projection, and the residual stream is the block's output.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from site_interp.edits.architecture import blocks_of, head_shape, output_projection
from site_interp.edits.hooks import residual_name, z_name
from site_interp.edits.protocol import Hook
from site_interp.errors import ModelError


@contextmanager
def plain_hooks(module: Any, hooks: Iterable[Hook]) -> Iterator[None]:
    """Add hooks on `hook_z` and on blocks' outputs, and remove those alone afterwards."""
    layers, heads, _ = head_shape(module)
    blocks = blocks_of(module)
    layer_of: dict[Any, int] = {f(i): i for i in range(layers) for f in (z_name, residual_name)}
    with ExitStack() as stack:
        for name, function in hooks:
            layer = layer_of[name]
            if name == residual_name(layer):
                handle = blocks[layer].register_forward_hook(partial(_after, function))
            elif projection := output_projection(blocks[layer]):
                handle = projection.register_forward_pre_hook(partial(_before, function, heads))
            else:
                raise ModelError(
                    f"Cannot find an attention output projection in layer {layer} of this "
                    f"{type(module).__name__}. If the layer has heads, attach to a bridge."
                )
            stack.enter_context(handle)
        yield


def _before(
    function: Callable[..., Any], heads: int, module: nn.Module, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    z = function(args[0].unflatten(-1, (heads, -1)), hook=None)
    return None if z is None else (z.flatten(-2), *args[1:])


def _after(function: Callable[..., Any], module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return function(output, hook=None)
    changed = function(output[0], hook=None)
    return None if changed is None else (changed, *output[1:])
