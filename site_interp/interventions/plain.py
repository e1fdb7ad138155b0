"""Running the package's hooks on a plain transformers model, which has no hook points.

`hook_z` is the input of a block's output projection, and the residual stream is the block's output.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from site_interp.errors import ModelError
from site_interp.interventions.hooks import residual_name, z_name
from site_interp.interventions.identity import head_shape
from site_interp.interventions.protocol import Hook

_BLOCKS = ("layers", "h")
_ATTENTIONS = ("self_attn", "attn", "attention")
_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense")


def transformers_model(model: Any) -> Any:
    """The transformers model itself, out of a bridge, an adapter or `torch.compile`."""
    if hasattr(model, "original_model"):
        return model.original_model
    module = getattr(model, "_orig_mod", model)
    module = module.get_base_model() if hasattr(module, "get_base_model") else module
    if not (isinstance(module, nn.Module) and hasattr(module, "get_decoder")):
        cure = " Pass its .model." if hasattr(model, "model") else ""
        raise ModelError(
            f"Expected a bridge or a transformers model, not a {type(model).__name__}.{cure}"
        )
    return module


@contextmanager
def plain_hooks(module: Any, hooks: Iterable[Hook]) -> Iterator[None]:
    """Add hooks on `hook_z` and on blocks' outputs, and remove those alone afterwards."""
    layers, heads, _ = head_shape(module)
    decoder = module.get_decoder()
    blocks = _child(getattr(decoder, "base_model", decoder), _BLOCKS)
    if blocks is None or len(blocks) != layers:
        raise ModelError(f"Cannot find the {layers} blocks of this {type(module).__name__}.")
    layer_of: dict[Any, int] = {f(i): i for i in range(layers) for f in (z_name, residual_name)}
    with ExitStack() as stack:
        for name, function in hooks:
            layer = layer_of[name]
            if name == residual_name(layer):
                handle = blocks[layer].register_forward_hook(partial(_after, function))
            elif projection := _child(_child(blocks[layer], _ATTENTIONS), _PROJECTIONS):
                handle = projection.register_forward_pre_hook(partial(_before, function, heads))
            else:
                raise ModelError(
                    f"Layer {layer} of this {type(module).__name__} has no attention output "
                    "projection, so it has no heads to gate."
                )
            stack.enter_context(handle)
        yield


def _child(module: Any, names: tuple[str, ...]) -> Any:
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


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
