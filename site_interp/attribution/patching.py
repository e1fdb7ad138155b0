"""Running a batch with any of its heads and MLPs replaced, wholly or in part.

A run leaves out all that cannot change its result:

- It starts at the first block in which it differs from the run before it. The runs are sorted so
  that neighbours agree in as many blocks as possible, and the first one follows the unpatched run.
- If it changes nothing before that block, the block's heads give their unpatched z.
- A head that is replaced at every token needs no query, key or value, and its replacement goes
  through the output projection only once. An MLP that is replaced at every token is skipped.
- After the last head that still reads the prompt, MLPs run only at the tokens that a metric reads.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from site_interp.attribution.batch import Batch
from site_interp.attribution.batch_pass import (
    COMPONENT_POINTS,
    BatchPass,
    Key,
    Outcome,
    Value,
    Values,
    by_part,
)
from site_interp.edits.batch import Placed
from site_interp.models.hook_points import BLOCK_IN, HEADS, NamedHook, hook_name
from site_interp.models.shortcuts import (
    all_of,
    mlp_only_at,
    projecting_only,
    skipping_blocks,
    writing_only,
)

Read = Callable[[Outcome, Sequence[int]], Tensor]
"""Gives a value for each run, from the runs' outcome and their cases' numbers."""


def columns(point: str) -> slice:
    """Return a point's components, among those of a layer."""
    return slice(0, -1) if point == HEADS else slice(-1, None)


def blending_hooks(
    one_pass: BatchPass,
    weights: Shaped[Tensor, "#cell layer component"],
    *,
    used: Bool[Tensor, "layer component"] | None = None,
    pinned: bool = False,
) -> list[NamedHook]:
    """Return hooks that move each component from its value towards its replacement, by its weight.

    Patching has boolean weights, gates have fitted weights, and the gradient methods take the slope
    by the weights.

    Args:
        used: The components whose weights are not all zero, if that is known.
        pinned: Start from the unpatched run's value, whatever earlier blocks have changed. The
            gradient still flows back through those blocks.
    """
    weights = weights.to(one_pass.batch.tree.device)
    weights = weights * one_pass.replaceable.on(weights)[:, None, None]

    def replace(key: Key, chosen: Tensor, x: Tensor, hook: Any) -> Tensor:
        # A skipped component gives zeros, from which an edit may make NaN. A blend would keep that.
        replacement = one_pass.replacement(key).to(x)
        return torch.where(chosen.to(x.device)[..., None], replacement, by_part(x)).view_as(x)

    def move(key: Key, weight: Tensor, x: Tensor, hook: Any) -> Tensor:
        live = by_part(x).float()
        start = one_pass.own(key).to(live) if pinned else live
        value = torch.lerp(start, one_pass.replacement(key).to(live), weight.to(live)[..., None])
        if pinned:
            value = value + (live - live.detach())  # which is zero, but carries the gradient
        return value.to(x.dtype).view_as(x)

    change = replace if weights.dtype == torch.bool else move
    return [
        (hook_name(layer, point), partial(change, (layer, point), row[:, columns(point)]))
        for layer, row in enumerate(weights.unbind(1))
        for point in COMPONENT_POINTS
        if used is None or used[layer, columns(point)].any()
    ]


def patched(
    batch: Batch,
    masks: Bool[Tensor, "variant *group layer component"],
    groups: Int[np.ndarray, " token"] | None = None,
    read: Read | None = None,
) -> Float[Tensor, "variant case ..."]:
    """Return the metric, or what `read` gives, with each variant's components replaced.

    A variant has one mask for all tokens, or a mask for each of the tokens' `groups`.
    """
    if groups is None:
        masks = masks[:, None]
        groups = np.zeros(len(batch.tokens), dtype=int)
    replaces_all_tokens = bool((batch.source_rows[batch.may_differ] >= 0).all())
    may_skip = replaces_all_tokens and not batch.experiment.runs_whole
    present = np.unique(groups[batch.may_differ])
    live = ~masks[:, present].all(1) | (not may_skip)
    n_cases = len(batch.cases)
    n_layers = batch.model.cfg.n_layers
    # More runs at once would be no quicker, and all their keys and values would be held.
    most_tokens = batch.experiment.batch_tokens // 2
    together = max(1, most_tokens // int(batch.may_differ.sum()))
    chain = _chain(masks[:, present], together, batch.experiment.runs_whole)
    keys = [(layer, BLOCK_IN) for layer in range(n_layers)]
    inputs = {key: batch.own.values[key].clone() for key in keys}
    found: dict[tuple[int, int], Tensor] = {}
    for members, block, next_block in chain:
        used = masks[members].any(1).any(0)
        starts_unpatched = not used[:block].any() and not batch.experiment.runs_whole
        # Run r is case r % n_cases under member r // n_cases.
        runs = list(range(n_cases)) * len(members)
        for one_pass in batch.passes(runs, most_tokens=most_tokens):
            variants = members[one_pass.run // n_cases]
            hooks = [_unpatched_heads(one_pass, block)] if starts_unpatched else []
            hooks += blending_hooks(one_pass, masks[variants, groups[one_pass.token]], used=used)
            is_last = (variants == members[-1]).numpy()
            before = _keeping(one_pass, inputs, keys[block + 1 : next_block + 1], is_last)
            needed = live[variants.unique()].any(0)
            with _computing_only(one_pass, needed, block, next_block, starts_unpatched):
                outcome = outcome_from(block, one_pass, hooks, inputs, before)
            if one_pass.cases:
                values = (read or batch.metric)(outcome, one_pass.cases).cpu().double()
                ended = members[[run // n_cases for run in one_pass.runs]].tolist()
                found.update(zip(zip(ended, one_pass.cases, strict=True), values, strict=True))
    return torch.stack([found[key] for key in sorted(found)]).unflatten(0, (len(masks), -1))


def _chain(
    masks: Bool[Tensor, "variant group layer component"], together: int, runs_whole: bool
) -> list[tuple[Int[Tensor, " variant"], int, int]]:
    """Return the variants in the order to run, in sets of at most `together`.

    With each set come the block that it starts at, and the block that the next set starts at.
    """
    by_layer = masks.transpose(1, 2).flatten(2)
    order = sorted(range(len(masks)), key=lambda variant: by_layer[variant].numpy().tobytes())
    sets: list[list[int]] = []
    starts: list[int] = []
    before = torch.zeros_like(by_layer[0])
    for variant in order:
        differs = (by_layer[variant] != before).any(1)
        differs[-1] = True  # the last block is always run
        start = 0 if runs_whole else int(differs.int().argmax())
        if not sets or len(sets[-1]) == together or start < starts[-1]:
            sets.append([])
            starts.append(start)
        sets[-1].append(variant)
        before = by_layer[variant]
    return list(zip(map(torch.tensor, sets), starts, [*starts[1:], 0], strict=True))


def _keeping(
    one_pass: BatchPass, values: Values, keys: Sequence[Key], chosen: Bool[np.ndarray, " cell"]
) -> list[NamedHook]:
    """Return hooks that store some cells' activations among the `values` of all tokens."""
    cells = Placed(torch.from_numpy(np.flatnonzero(chosen)))

    def keep(key: Key, x: Tensor, hook: Any) -> None:
        values[key][one_pass.placed.on(x)[cells.on(x)]] = by_part(x)[cells.on(x)]

    return [(hook_name(*key), partial(keep, key)) for key in keys]


def _unpatched_heads(one_pass: BatchPass, layer: int) -> NamedHook:
    """Return a hook that gives a layer's heads their z in the unpatched run."""
    return hook_name(layer, HEADS), lambda z, hook: one_pass.own((layer, HEADS)).view_as(z)


def _computing_only(
    one_pass: BatchPass,
    live: Bool[Tensor, "layer component"],
    first: int,
    next_start: int,
    starts_unpatched: bool,
) -> AbstractContextManager[None]:
    """Return a context in which only the `live` components run.

    The next run needs the input of the block `next_start` at every token. If this run
    `starts_unpatched`, a hook gives the heads of its `first` block their z.
    """
    model = one_pass.batch.model
    reading = live[:, :-1].clone()
    if starts_unpatched:
        reading[first] = False
    last_reader = max([next_start, *reading.any(1).nonzero().flatten().tolist()])
    contexts = []
    for layer, block in list(enumerate(model.blocks))[first:]:
        contexts.append(projecting_only(model, block, reading[layer]))
        if (layer, HEADS) in one_pass.batch.source:
            replaced = partial(_replaced, one_pass, layer)
            contexts.append(writing_only(block, live[layer, :-1], replaced))
        needs_mlp = bool(live[layer, -1])
        is_trimmed = layer >= last_reader or not needs_mlp
        # `outcome_from` trims the last block.
        if is_trimmed and layer < len(live) - 1 and not one_pass.edits_inside_mlps:
            contexts.append(mlp_only_at(block, one_pass.read_cells, needs_mlp))
    return all_of(contexts)


def _replaced(
    one_pass: BatchPass, layer: int, project: Callable[[Tensor], Tensor]
) -> tuple[Value, Value]:
    """Return what replaces a layer's z in each cell, and its output projection."""
    projected = one_pass.projected((layer, "projection of z"), lambda z: project(z.flatten(1)))
    return one_pass.replacement((layer, HEADS)), projected


def outcome_from(
    block: int,
    one_pass: BatchPass,
    hooks: Sequence[NamedHook],
    known: Values | None = None,
    before: Sequence[NamedHook] = (),
) -> Outcome:
    """Run a pass from this block on, with that block's input in a `known` run.

    By default that is the unpatched run.
    """

    def enter(x: Tensor, hook: Any) -> Tensor:
        inputs = (known or one_pass.batch.own.values)[block, BLOCK_IN]
        return inputs[one_pass.placed.on(inputs)].to(x).view_as(x)

    with skipping_blocks(one_pass.batch.model, block), one_pass.trimmed():
        return one_pass.outcome(hooks, before=[(hook_name(block, BLOCK_IN), enter), *before])
