"""Refusing a model whose heads cannot be reached, or that would not run as it was saved."""

from contextlib import ExitStack

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.architecture import head_shape, input_device
from site_interp.edits.hooks import capture_hooks, z_name
from site_interp.edits.points import hook_points
from site_interp.errors import ModelError
from site_interp.models.borrowing import hooked


def check_heads(model: TransformerBridge) -> None:
    layers, heads, d_head = head_shape(model)
    for layer in range(layers):
        if z_name(layer) not in hook_points(model):
            raise ModelError(
                f"Layer {layer} of this model has no hook_z, so it has no heads to gate."
            )
    seen: dict[int, torch.Tensor] = {}
    with hooked(model, capture_hooks(seen, layers)):
        plain_logits(model, (1, 2))
    for layer in range(layers):
        if layer not in seen or seen[layer].shape[1:] != (heads, d_head):
            raise ModelError(
                f"Layer {layer} of this model gives no hook_z of {heads} heads × {d_head}."
            )


def check_adapters(model: TransformerBridge) -> None:
    """TransformerLens cuts a fused weight apart, and from then on goes around its adapter."""
    decoder = model.original_model.get_decoder()
    unused = {part: name for name, part in decoder.named_modules() if "base_layer" in part._modules}
    if not unused:
        return

    def note(part: torch.nn.Module, args: object) -> None:
        unused.pop(part, None)

    with ExitStack() as stack, torch.no_grad():
        for part in unused:
            stack.enter_context(part.register_forward_pre_hook(note))
        plain_logits(model, (1, 2))
    if unused:
        name = next(iter(unused.values())).replace("._original_component", "")
        raise ModelError(
            f"TransformerLens would ignore the adapter on {name}. Merge it into the weights with "
            "peft's merge_and_unload(), save the result, and load that."
        )


def plain_logits(model: TransformerBridge, prompt: tuple[int, ...]) -> torch.Tensor:
    module = model.original_model
    tokens = torch.tensor([prompt], device=input_device(model))
    return module(input_ids=tokens, use_cache=False, output_attentions=False).logits[0, -1]
