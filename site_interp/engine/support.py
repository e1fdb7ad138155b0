"""Refusing a model that the engine would get wrong."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.engine.memory import SMALLER
from site_interp.engine.state import frozen, hook_points, hooked, input_device
from site_interp.engine.tree import PrefixTree
from site_interp.errors import (
    ModelError,
    OptionError,
    OutOfMemoryError,
    ran_out_of_memory,
    require_count,
)
from site_interp.interventions.architecture import head_shape
from site_interp.interventions.following import is_attached
from site_interp.interventions.hooks import capture_hooks, z_name

_CHECKED = "_site_interp_checked"


@contextmanager
def running(model: TransformerBridge, token_budget: int) -> Iterator[None]:
    """The start of every job on the engine: a checked, frozen model, and no gradients."""
    require_count("token_budget", token_budget)
    with frozen(model), torch.inference_mode(False), torch.no_grad():
        if is_attached(model):
            raise OptionError(
                "An injection is attached to this model. Leave the `with` block, and pass the "
                "injection as an argument."
            )
        if _CHECKED not in vars(model):
            _check_heads(model)
            check_adapters(model)
            _check_shared_prefix(model)
            vars(model)[_CHECKED] = True
        yield


def _check_heads(model: TransformerBridge) -> None:
    layers, heads, d_head = head_shape(model)
    for layer in range(layers):
        if z_name(layer) not in hook_points(model):
            raise ModelError(
                f"Layer {layer} of this model has no hook_z, so it has no heads to gate."
            )
    seen: dict[int, torch.Tensor] = {}
    with hooked(model, capture_hooks(seen, layers)):
        _plain_logits(model, (1, 2))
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
        _plain_logits(model, (1, 2))
    if unused:
        name = next(iter(unused.values())).replace("._original_component", "")
        raise ModelError(
            f"TransformerLens would ignore the adapter on {name}. Merge it into the weights with "
            "peft's merge_and_unload(), save the result, and load that."
        )


def _check_shared_prefix(model: TransformerBridge) -> None:
    """Compare a small tree with plain passes. ALiBi, for one, ignores position ids silently."""
    prompts = [(3, 4, 5, 6, 7, 8, 9), (3, 4, 9), (10, 11, 3, 5)]
    tree = PrefixTree(model, 16)
    problem = f"{type(model.original_model).__name__} cannot run on a shared prefix"
    try:
        prefixes = tree.prefill([prompt[:-1] for prompt in prompts])
        _, passes = tree.extend(prefixes, [prompt[-1] for prompt in prompts], width=len(prompts))
        shared = torch.cat([one.logits() for one in passes]).float()
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        if ran_out_of_memory(error):
            raise OutOfMemoryError(f"The model has no room to run. {SMALLER}") from error
        raise ModelError(f"{problem}: {error}") from error
    plain = torch.stack([_plain_logits(model, prompt) for prompt in prompts]).float()
    # Loose enough for TF32 and for half precision; a wrong position or mask is far beyond it.
    tolerance = 0.01 if tree.dtype in (torch.float32, torch.float64) else 0.2
    if (shared - plain).norm() > tolerance * plain.norm():
        raise ModelError(
            f"{problem}: its logits differ from those of a plain pass. Either the architecture "
            "ignores position ids or masks, or a hook on the model depends on position."
        )


def _plain_logits(model: TransformerBridge, prompt: tuple[int, ...]) -> torch.Tensor:
    module, tokens = model.original_model, torch.tensor([prompt], device=input_device(model))
    return module(input_ids=tokens, use_cache=False, output_attentions=False).logits[0, -1]
