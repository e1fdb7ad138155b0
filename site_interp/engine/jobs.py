"""Setting up a job: the model is checked and frozen, a token budget is set, gradients are off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.hooks import capture_hooks
from site_interp.engine.prefix_check import check_shared_prefix
from site_interp.engine.token_budget import budget_for, budgeted
from site_interp.errors import ModelError, OptionError
from site_interp.models.architecture import head_shape
from site_interp.models.bridges import check_adapters, frozen, plain_logits, require_bridge
from site_interp.models.hook_points import HEADS, hook_name, hook_points, hooked, is_attached
from site_interp.models.linear_layers import fast_products
from site_interp.progress import showing_progress

_CHECKED = "_site_interp_checked"
_BORROWED = ContextVar[object]("borrowed", default=None)


@contextmanager
def running(
    model: TransformerBridge, token_budget: int | None = None, progress: bool = True
) -> Iterator[None]:
    """Prepare a model for the engine inside a `with` block, and restore the model afterwards.

    The model is put in evaluation mode, its weights are frozen, and gradients are off. At its first
    use, the model is checked to work with the engine. `token_budget` is the number of tokens whose
    keys and values are held at once. If it is None, a nested block keeps the budget of the block
    around it.
    """
    require_bridge(model)
    with ExitStack() as stack:
        stack.enter_context(budgeted(budget_for(model, token_budget)))
        stack.enter_context(showing_progress(progress))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if _BORROWED.get() is not model:
            stack.enter_context(frozen(model))
            stack.enter_context(fast_products(model.original_model))
            stack.callback(_BORROWED.reset, _BORROWED.set(model))
        if is_attached(model):
            raise OptionError(
                "An edit is attached to this model. Leave the `with` block, and pass the edit as "
                "an argument."
            )
        if _CHECKED not in vars(model):
            check_heads(model)
            check_adapters(model)
            check_shared_prefix(model)
            vars(model)[_CHECKED] = True
        yield


def check_heads(model: TransformerBridge) -> None:
    layers, heads, d_head = head_shape(model)
    for layer in range(layers):
        if hook_name(layer, HEADS) not in hook_points(model):
            raise ModelError(
                f"Layer {layer} of this model has no hook_z, so it has no heads to gate. Use a "
                "model with attention in every layer."
            )
    seen: dict[int, torch.Tensor] = {}
    with hooked(model, capture_hooks(seen, layers)):
        plain_logits(model, (1, 2))
    for layer in range(layers):
        if layer not in seen or seen[layer].shape[1:] != (heads, d_head):
            raise ModelError(
                f"Layer {layer} of this model gives no hook_z of {heads} heads × {d_head} "
                "dimensions. Use a model whose layers all have heads of that shape."
            )
