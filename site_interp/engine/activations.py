"""Reading a model's activations and logits at the last token, and what its heads write."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.prompts import Template
from site_interp.edits.batch import Placed
from site_interp.edits.interventions import Intervention
from site_interp.engine.jobs import running
from site_interp.engine.metrics import readings, rows_of
from site_interp.engine.passes import StopPass
from site_interp.engine.questions import Item
from site_interp.engine.rows import prefilled, side_by_side
from site_interp.engine.token_budget import current_budget, within_memory
from site_interp.engine.tree import Pass, PrefixTree, batches
from site_interp.errors import OptionError
from site_interp.models.architecture import execution_device
from site_interp.models.bridges import model_dtype
from site_interp.models.hook_points import HEADS, activation_shape, hook_name, hooked, usual_name
from site_interp.models.tokens import Prompter, Tokens
from site_interp.progress import progress_bar

Activations = Float[Tensor, "prompt layer ..."]


def capture(
    model: TransformerBridge,
    prompts: Sequence[str],
    point: str,
    *,
    bos: bool | None = None,
    token_budget: int | None = None,
    progress: bool = True,
) -> Activations:
    """Return the activation at a hook point, in every layer, at the last token of each prompt.

        means = capture(model, prompts, "hook_mlp_out").mean(0)   # [layer, d_model]

    The result is [prompt, layer, ...], in fp32 on the CPU.

    Args:
        prompts: The texts to run. They are used as written, and no template is applied.
        point: A hook point's name within its block, such as `hook_mlp_out` or `attn.hook_z`.
        bos: Whether prompts start with the BOS token. By default the tokenizer decides.
        token_budget: The number of tokens whose keys and values are held at once. The default suits
            the model and the free memory.
    """
    with running(model, token_budget, progress):
        return _each(model, _encode(model, prompts, bos), usual_name(point))


def capture_heads(
    model: TransformerBridge,
    prompts: Sequence[str],
    *,
    bos: bool | None = None,
    token_budget: int | None = None,
    progress: bool = True,
) -> Float[Tensor, "prompt layer head d_head"]:
    """Return every head's output (`hook_z`) at the last token of each prompt.

    The result is [prompt, layer, head, d_head]. The options are those of `capture`.
    """
    return capture(model, prompts, HEADS, bos=bos, token_budget=token_budget, progress=progress)


def task_embedding(
    model: TransformerBridge,
    prompts: Sequence[str],
    *,
    bos: bool | None = None,
    token_budget: int | None = None,
    progress: bool = True,
) -> Float[Tensor, "layer head d_head"]:
    """Return every head's output at the last token, averaged over the prompts.

    The result is [layer, head, d_head]. The options are those of `capture`.
    """
    with running(model, token_budget, progress):
        return mean_activations(model, [_encode(model, prompts, bos)])[0]


@within_memory
def mean_activations(
    model: TransformerBridge, groups: Sequence[Sequence[Tokens]], point: str = HEADS
) -> Float[Tensor, "group layer ..."]:
    """Return the mean activation at the last token, for each group of tokenized prompts.

    The result is [group, layer, ...], on the CPU. Prompts that start alike share the computation of
    that start, even if they are in different groups.
    """
    with running(model):
        sizes = torch.tensor([len(group) for group in groups])
        owner = torch.arange(len(groups)).repeat_interleave(sizes)
        total = torch.zeros(len(groups), *_shape(model, point), dtype=torch.float64)
        for indices, found in _batches(model, [p for group in groups for p in group], point):
            total.index_add_(0, owner[indices], found.double())
        return (total / sizes.view(-1, *[1] * (total.ndim - 1))).float()


@within_memory
def _each(model: TransformerBridge, prompts: Sequence[Tokens], point: str) -> Activations:
    activations = torch.empty(
        len(prompts), *_shape(model, point), dtype=torch.float32, device="cpu"
    )
    for indices, found in _batches(model, prompts, point):
        activations[indices] = found
    return activations


def _shape(model: TransformerBridge, point: str) -> tuple[int, ...]:
    return model.cfg.n_layers, *activation_shape(model, point, range(model.cfg.n_layers))


def _encode(model: TransformerBridge, prompts: Sequence[str], bos: bool | None) -> list[Tokens]:
    texts = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise OptionError("prompts must be a list of one or more strings.")
    prompter = Prompter(model, Template(bos=bos))
    return [prompter.encode(text, f"Prompt {i}") for i, text in enumerate(texts, start=1)]


def _batches(
    model: TransformerBridge, prompts: Sequence[Tokens], point: str
) -> Iterator[tuple[list[int], Activations]]:
    with progress_bar("Capturing", len(prompts), "prompt") as bar:
        # Nothing is built on these prompts later, so a small tree does as well as a large one.
        for indices, size in batches(prompts, current_budget() // 2):
            with PrefixTree(model, size) as tree:
                paths, passes = tree.insert([prompts[i] for i in indices])
                ends = np.array([path[-1] for path in paths])
                for one in passes:
                    span = one.layout.span  # in a new tree, a token's number is its slot
                    inside = ((ends >= span.start) & (ends < span.stop)).nonzero()[0]
                    if len(inside):
                        found = _read(one, ends[inside] - span.start, point)
                        yield [indices[i] for i in inside], found
                        bar.update(len(inside))
                    else:
                        one.run(cache_only=True)


def _read(one: Pass, cells: np.ndarray, point: str) -> Activations:
    model = one.tree.model
    chosen = Placed(torch.from_numpy(cells))
    layers = model.cfg.n_layers
    found: list[Tensor] = []

    def read(x: Float[Tensor, "lane width ..."], hook: Any) -> None:
        found.append(x.flatten(0, 1)[chosen.on(x)].float())
        if len(found) == layers:
            raise StopPass

    with hooked(model, [(hook_name(layer, point), read) for layer in range(layers)]):
        one.run()
    return torch.stack([activation.to(found[0].device) for activation in found], dim=1).cpu()


@within_memory
def last_logits(
    model: TransformerBridge, items: Sequence[Item], edits: Sequence[Intervention | None]
) -> Float[Tensor, "edit item vocab"]:
    """Return the logits that each item's last target is read from, under each edit, on the CPU."""
    found = torch.zeros(len(edits), len(items), model.cfg.d_vocab)
    with running(model):
        groups = side_by_side(model, edits)
        steps = [rows_of(items, range(len(items)), variants) for variants in groups]
        for variants, step in zip(groups, prefilled(model, steps), strict=True):
            for reading in readings(step, variants.needs_rows):
                found[reading.variants, reading.items] = reading.logits_under(variants).cpu()
    return found


def written_by(
    model: TransformerBridge, layer: int, z: Float[Tensor, "head d_head"]
) -> Float[Tensor, " d_model"]:
    """Return what the heads' outputs `z` write to the residual stream: z · W_O, without the bias.

    The output projection is called instead of read, because its weight may be quantised.
    """
    both = torch.stack([z, torch.zeros_like(z)]).flatten(1).unsqueeze(0)
    with_bias, bias = through(model, model.blocks[layer].attn.o, both)[0].cpu().float()
    return with_bias - bias


def through(
    model: TransformerBridge, part: nn.Module, x: Float[Tensor, "1 pos d_in"]
) -> Float[Tensor, "1 pos d_out"]:
    """Call a part of the model, on that part's own device."""
    return part(x.to(execution_device(part), model_dtype(model)))
