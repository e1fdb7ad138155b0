"""Stepping around TransformerLens's wrappers, in the passes in which no hook needs them.

TransformerLens wraps every layer, to give it hook points. In a pass of a few tokens, those wrappers
take longer than the layers do. So a linear layer, a norm or an MLP on which no hook lies is called
directly, and a LayerNorm whose inner values no hook reads runs torch's own kernel.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import (
    BlockBridge,
    GatedMLPBridge,
    LinearBridge,
    MLPBridge,
    NormalizationBridge,
    RMSNormalizationBridge,
)
from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent

from site_interp.models.architecture import replaced_attribute

_FOUND = "_site_interp_wrappers"
_PLAIN = (LinearBridge, NormalizationBridge, RMSNormalizationBridge, MLPBridge, GatedMLPBridge)
"""The wrappers that add nothing but hook points to the module that they wrap."""
_SWITCHES = ("use_attn_in", "use_split_qkv_input", "use_hook_mlp_in")
"""These turn on hook points that a block feeds from the input of a norm's wrapper."""


def has_hooks(*modules: nn.Module) -> bool:
    """Tell whether a hook of torch's or of TransformerLens's lies on any of these modules."""
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return any(table for module in modules for table in _hook_tables(module))


def _hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*forward, module._backward_pre_hooks, module._backward_hooks]


class _Wrapped(NamedTuple):
    """A wrapper that one of the model's own modules calls."""

    parent_table: dict[str, Any]
    """The submodules of the module that calls the wrapper."""
    name: str
    wrapper: Any
    tables: list[dict[int, Any]]
    """The tables of all the hooks that need the wrapper, but for its own forward pre-hooks."""

    def is_idle(self) -> bool:
        attributes = vars(self.wrapper)
        if any(self.tables) or self.parent_table.get(self.name) is not self.wrapper:
            return False
        if "forward" in attributes or attributes.get("_use_processed_weights"):
            return False
        owners = (getattr(h, "__self__", None) for h in attributes["_forward_pre_hooks"].values())
        return all(isinstance(owner, BlockBridge) for owner in owners)  # these serve `_SWITCHES`


@contextmanager
def without_idle_wrappers(model: TransformerBridge) -> Iterator[None]:
    """Leave out the wrappers that have nothing to do, for one pass. Add the hooks first."""
    wrapped, norms = _wrappers(model)
    needs_all = has_hooks() or any(getattr(model.cfg, switch, False) for switch in _SWITCHES)
    idle = [] if needs_all else [own for own in wrapped if own.is_idle()]
    with ExitStack() as stack:
        for norm in norms:
            if not has_hooks(norm.hook_scale, norm.hook_normalized):
                stack.enter_context(replaced_attribute(norm, "use_native_layernorm_autograd", True))
        try:
            for own in idle:
                own.parent_table[own.name] = own.wrapper.original_component
            yield
        finally:
            for own in idle:
                own.parent_table[own.name] = own.wrapper


def _wrappers(model: TransformerBridge) -> tuple[list[_Wrapped], list[Any]]:
    """Return the plain wrappers that the model's own modules call, and the LayerNorms."""
    if _FOUND not in vars(model):
        modules = list(model.original_model.modules())
        wrapped = [
            _Wrapped(parent._modules, name, child, _tables_under(child))
            for parent in modules
            if not isinstance(parent, GeneralizedComponent)
            for name, child in parent.named_children()
            if type(child) in _PLAIN
        ]
        norms = [
            norm
            for norm in modules
            if type(norm) is NormalizationBridge and type(norm.original_component) is nn.LayerNorm
        ]
        vars(model)[_FOUND] = wrapped, norms
    return vars(model)[_FOUND]


def _tables_under(wrapper: nn.Module) -> list[dict[int, Any]]:
    points = [point for point in wrapper.modules() if isinstance(point, HookPoint)]
    tables = [table for module in (wrapper, *points) for table in _hook_tables(module)]
    return [table for table in tables if table is not wrapper._forward_pre_hooks]
