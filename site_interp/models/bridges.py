"""Borrowing a bridge for a job, and giving it back as it was.

For the length of a job, the model is in evaluation mode and its weights take no gradients.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.errors import ModelError
from site_interp.models.architecture import input_device
from site_interp.models.hook_points import hook_points, lock_of
from site_interp.models.padding import watch_padding
from site_interp.models.wrappers import has_hooks

_LIBRARIES = {
    "site_interp",
    "transformer_lens",
    "transformers",
    "accelerate",
    "bitsandbytes",
    "peft",
}
_PREPARED = "_site_interp_prepared"


def require_bridge(model: object) -> None:
    if not isinstance(model, TransformerBridge):
        raise ModelError(
            f"Expected a TransformerLens bridge, not a {type(model).__name__}. Load the model "
            "with load_model."
        )


def model_dtype(model: TransformerBridge) -> torch.dtype:
    """Return the dtype of the model's activations, whether or not its weights are quantised."""
    return model.original_model.get_input_embeddings().weight.dtype


@contextmanager
def frozen(model: TransformerBridge) -> Iterator[None]:
    """Put the model in evaluation mode and freeze its weights, inside a `with` block.

    Afterwards, each module and each weight gets its own earlier setting back. Other threads that
    want to borrow the model wait until the block ends.
    """
    require_bridge(model)
    roots = (model, model.original_model)
    with lock_of(model):
        prepare(model)
        training = [module for root in roots for module in root.modules() if module.training]
        trainable = [w for root in roots for w in root.parameters() if w.requires_grad]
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


def prepare(model: TransformerBridge) -> None:
    """Set a bridge up for this package, once, whether or not `load_model` loaded it."""
    if _PREPARED in vars(model):
        return
    watch_padding(model)
    for module in model.original_model.modules():
        # With AVX-512 BF16, bitsandbytes repacks NF4 weights for a kernel without a backward pass.
        if vars(module).get("support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    vars(model)[_PREPARED] = True


def foreign_hook(model: TransformerBridge) -> str | None:
    """Say where the user has left a TransformerLens hook or a torch hook, or return None."""
    if has_hooks():  # with no module, it looks only at the global hooks
        return "on every torch module"
    for point in hook_points(model).values():
        if has_hooks(point):
            return f"on {point.name}"
    for name, module in model.original_model.named_modules():
        tables = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        hooks = [hook for table in tables for hook in table.values()]
        for hook in hooks:
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if home.partition(".")[0] not in _LIBRARIES:
                return f"on {name.replace('._original_component', '') or 'the model'}"
    return None


def check_adapters(model: TransformerBridge) -> None:
    """Refuse a model with an adapter that the forward pass never calls.

    TransformerLens splits a fused weight into its parts, and then bypasses that weight's adapter.
    """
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
