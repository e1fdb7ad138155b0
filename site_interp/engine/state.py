"""Borrowing a model, and giving it back as it was."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformer_lens.hook_points import HookPoint, LensHandle
from transformer_lens.model_bridge import TransformerBridge

from site_interp.errors import ModelError, OptionError
from site_interp.interventions.offloaded import execution_device
from site_interp.interventions.protocol import Hook

_POINTS = "_site_interp_hook_points"


def require_bridge(model: object) -> None:
    if not isinstance(model, TransformerBridge):
        raise ModelError(
            f"Expected a TransformerLens bridge, not a {type(model).__name__}; see load_model."
        )


def input_device(model: TransformerBridge) -> torch.device:
    return execution_device(model.original_model.get_input_embeddings())


def model_dtype(model: TransformerBridge) -> torch.dtype:
    """That of the activations, whether or not the weights are quantised."""
    return model.original_model.get_input_embeddings().weight.dtype


@contextmanager
def frozen(model: TransformerBridge) -> Iterator[None]:
    """Evaluation mode and no gradients for the weights; both are restored one by one."""
    require_bridge(model)
    roots = (model, model.original_model)
    training = [module for root in roots for module in root.modules() if module.training]
    trainable = [weight for root in roots for weight in root.parameters() if weight.requires_grad]
    try:
        for module in training:
            module.training = False
        for weight in trainable:
            weight.requires_grad_(False)
        yield
    finally:
        for module in training:
            module.training = True
        for weight in trainable:
            weight.requires_grad_(True)


def hook_points(model: TransformerBridge) -> dict[str, HookPoint]:
    """`model.hook_dict`, kept: resolving its aliases anew would slow every one-token step."""
    if _POINTS not in vars(model):
        vars(model)[_POINTS] = model.hook_dict
    return vars(model)[_POINTS]


@contextmanager
def hooked(model: TransformerBridge, hooks: Iterable[Hook]) -> Iterator[None]:
    """Add forward hooks, and remove those alone afterwards."""
    with ExitStack() as stack:
        for name, function in hooks:
            if not isinstance(name, str):
                stack.enter_context(model.hooks(fwd_hooks=[(name, function)]))
                continue
            point = hook_points(model).get(name) or model.hook_dict.get(name)
            if point is None:
                raise OptionError(f"The model has no hook point {name!r}; see model.hook_dict.")
            try:
                model.check_hooks_to_add(point, name, function)
            except ValueError as error:
                raise OptionError(str(error)) from error
            stack.callback(_remove, point, point.add_hook(function))
        yield


def _remove(point: HookPoint, handle: LensHandle) -> None:
    handle.hook.remove()
    point.fwd_hooks = [other for other in point.fwd_hooks if other is not handle]
