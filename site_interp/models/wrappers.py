"""Stepping around TransformerLens's wrappers, in the passes in which no hook needs them.

TransformerLens wraps every layer, to give it hook points. In a pass of a few tokens, those wrappers
take longer than the layers do. So a linear layer on which no hook lies is called directly, and a
LayerNorm whose inner values no hook reads runs torch's own kernel.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import LinearBridge, NormalizationBridge
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent

from site_interp.models.architecture import replaced_attribute

_FOUND = "_site_interp_wrappers"


def has_hooks(*modules: nn.Module) -> bool:
    """Tell whether a hook of torch's or of TransformerLens's lies on any of these modules."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


@contextmanager
def without_idle_wrappers(model: TransformerBridge) -> Iterator[None]:
    """Leave out the wrappers that have nothing to do, for one pass. Add the hooks first."""
    linears, norms = _wrappers(model)
    idle = [
        (siblings, name, wrapper)
        for siblings, name, wrapper, points in linears
        if siblings.get(name) is wrapper
        and not has_hooks(*points)
        and "forward" not in vars(wrapper)
    ]
    with ExitStack() as stack:
        for norm in norms:
            if not has_hooks(norm.hook_scale, norm.hook_normalized):
                stack.enter_context(replaced_attribute(norm, "use_native_layernorm_autograd", True))
        try:
            for siblings, name, wrapper in idle:
                siblings[name] = wrapper.original_component
            yield
        finally:
            for siblings, name, wrapper in idle:
                siblings[name] = wrapper


def _wrappers(model: TransformerBridge) -> tuple[list[Any], list[Any]]:
    """Return the wrapped linear layers that the model's own modules call, and the LayerNorms."""
    if _FOUND not in vars(model):
        modules = list(model.original_model.modules())
        linears = [
            (parent._modules, name, child, (child, *_hook_points(child)))
            for parent in modules
            if not isinstance(parent, GeneralizedComponent)
            for name, child in parent.named_children()
            if type(child) is LinearBridge
        ]
        norms = [
            norm
            for norm in modules
            if type(norm) is NormalizationBridge and type(norm.original_component) is nn.LayerNorm
        ]
        vars(model)[_FOUND] = linears, norms
    return vars(model)[_FOUND]


def _hook_points(wrapper: nn.Module) -> list[HookPoint]:
    return [point for point in wrapper.children() if isinstance(point, HookPoint)]
