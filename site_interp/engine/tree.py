"""The shared prefix: a tree of tokens whose keys and values are each computed once.

An edit that starts at the last prompt token leaves all earlier tokens unchanged. `prefill` computes
those earlier tokens without gradients, and prompts that start alike share the computation of their
start. `extend` then appends more tokens to any path, once for each edit, and runs them together.

    with PrefixTree(model, capacity) as tree:
        prefixes = tree.prefill([prompt[:-1] for prompt in prompts])
        _, passes = tree.extend(prefixes, [prompt[-1:] for prompt in prompts])
        for one in passes:
            logits = one.logits()   # under any hooks; one.layout.cells says which token is where

Every pass is the model's own forward pass, with a cache, a mask and position ids that are made
here. `passes.py` defines slots, paths and lanes.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.engine.passes import (
    Layout,
    Limits,
    PassCache,
    Path,
    Pool,
    StopPass,
    attention_mask,
    layer_windows,
    plan,
    shared_length,
)
from site_interp.engine.token_budget import current_budget
from site_interp.models.architecture import input_device
from site_interp.models.attention import fused_attention
from site_interp.models.bridges import model_dtype
from site_interp.models.hook_points import hooked
from site_interp.models.logits import fp32_logits
from site_interp.models.tokens import Tokens
from site_interp.models.wrappers import without_idle_wrappers

NO_PATH = np.empty(0, dtype=np.int32)


class PrefixTree:
    """A cache for `capacity` tokens of one model, run in passes that the token budget bounds."""

    def __init__(self, model: TransformerBridge, capacity: int) -> None:
        self.model = model
        self.pool = Pool(capacity)
        self.tokens = np.zeros(capacity, dtype=np.int64)
        self.used = 0
        self.windows = layer_windows(model.original_model.config)
        self.dtype = model_dtype(model)
        self.device = input_device(model)

    def __enter__(self) -> "PrefixTree":
        return self

    def __exit__(self, *error: object) -> None:
        """Free the keys and values now, so that they are gone before the next tree is filled."""
        self.pool.stores.clear()

    @property
    def room(self) -> int:
        return self.pool.capacity - self.used

    def insert(self, sequences: Sequence[Tokens]) -> tuple[list[Path], Iterator["Pass"]]:
        """Return each sequence's path, and the passes that compute them. Run those in order."""
        order = range(len(sequences))
        paths: dict[int, Path] = {}
        new: list[Path] = []
        last = last_path = NO_PATH
        for i in sorted(order, key=sequences.__getitem__):
            tokens = np.array(sequences[i], dtype=np.int32)
            common = shared_length(last, tokens)
            paths[i] = np.concatenate([last_path[:common], self._allocate(tokens[common:])])
            new += [paths[i][: end + 1] for end in range(common, len(tokens))]
            last = tokens
            last_path = paths[i]
        layouts = plan(new, self._limits())
        return [paths[i] for i in order], (Pass(self, layout) for layout in layouts)

    def prefill(self, sequences: Sequence[Tokens]) -> list[Path]:
        """Compute the sequences' keys and values, and return their paths."""
        paths, passes = self.insert(sequences)
        with torch.no_grad():
            for one in passes:
                one.run(cache_only=True)
        return paths

    def extend(
        self,
        paths: Sequence[Path],
        additions: Sequence[Tokens],
        *,
        width: int | None = None,
        gradients: bool = False,
        uncut: Sequence[int] | None = None,
    ) -> tuple[list[Path], Iterator["Pass"]]:
        """Append tokens to each path, and return the longer paths and the passes that compute them.

        Keep paths with the same prefix next to each other. If all additions have the same length,
        pass that length as `width` to give each addition a lane of its own. With `gradients`, no
        addition is split across two passes. `uncut` replaces that rule: it lists the lengths of the
        runs of new tokens that must each stay within one pass.
        """
        lengths = list(map(len, additions))
        slots = self._allocate([token for tokens in additions for token in tokens])
        ends = itertools.accumulate(lengths)
        longer = [
            np.concatenate([path, slots[end - n : end]])
            for path, n, end in zip(paths, lengths, ends, strict=True)
        ]
        new = [
            whole[: end + 1]
            for path, whole in zip(paths, longer, strict=True)
            for end in range(len(path), len(whole))
        ]
        uncut = uncut or (lengths if gradients else None)
        layouts = plan(new, self._limits(gradients), width, uncut)
        return longer, (Pass(self, layout) for layout in layouts)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Free, at the end of the block, the tokens added in it."""
        used = self.used
        try:
            yield
        finally:
            self.used = used

    def _limits(self, gradients: bool = False) -> Limits:
        return Limits.of(current_budget(), gradients, self.device.type == "cpu")

    def _allocate(self, tokens: Sequence[int] | Path) -> Path:
        slots = np.arange(self.used, self.used + len(tokens), dtype=np.int32)
        self.tokens[slots] = tokens
        self.used += len(tokens)
        return slots


@dataclass(frozen=True)
class Pass:
    """One forward pass over some tokens of a tree."""

    tree: PrefixTree
    layout: Layout

    def logits(
        self, cells: Int[np.ndarray, " read"] | None = None, *, rounded: bool = False
    ) -> Float[Tensor, "read vocab"]:
        """Run the pass, and return the logits of every token, or only of the tokens at `cells`.

        The logits are computed in fp32. With `rounded`, they are computed in the model's own dtype,
        which is quicker.
        """
        chosen = slice(self.layout.count) if cells is None else torch.from_numpy(cells)

        def keep(x: Float[Tensor, "lane width d_model"], hook: Any) -> Tensor:
            return x.flatten(0, 1)[chosen].unsqueeze(0)

        model = self.tree.model
        precision = nullcontext() if rounded else fp32_logits(model)
        with hooked(model, [("unembed.hook_in", keep)]), precision:
            return self._forward(None).logits[0]

    def run(self, *, cache_only: bool = False) -> None:
        """Run the pass until it ends or a hook raises `StopPass`.

        With `cache_only`, the pass stops as soon as the last layer's keys and values are known.
        """
        with suppress(StopPass):
            self._forward(self.tree.model.cfg.n_layers - 1 if cache_only else None)

    def _forward(self, stop_layer: int | None) -> Any:
        tree = self.tree
        layout = self.layout
        # In 16 bits, the fused kernel is slow on the few tokens of a pass with gradients.
        is_slow = torch.is_grad_enabled() and tree.dtype.itemsize < 4
        fuses = tree.device.type == "cpu" and not is_slow
        attention = fused_attention(tree.model) if fuses else nullcontext()
        with attention, without_idle_wrappers(tree.model):
            return tree.model.original_model(
                input_ids=torch.from_numpy(tree.tokens[layout.slots]).to(tree.device),
                position_ids=torch.from_numpy(layout.positions).to(tree.device),
                attention_mask=attention_mask(layout, tree.windows, tree.dtype, tree.device),
                past_key_values=PassCache(tree.pool, layout, stop_layer),
                use_cache=True,
                output_attentions=False,
                output_hidden_states=False,
            )


def tree_size(sequences: Iterable[Tokens]) -> int:
    """Return the number of tokens that a tree needs to hold these sequences."""
    ordered = sorted(set(sequences))
    return sum(map(_added, [(), *ordered], ordered))


def batches(
    sequences: Sequence[Tokens], budget: int, extras: Sequence[int] | None = None
) -> Iterator[tuple[list[int], int]]:
    """Split sequences into groups that fit the budget, and yield each group's indices and size.

    Sequences that start alike are grouped together. A sequence costs the tokens that it adds to its
    group's tree, plus its entry in `extras`. A sequence that exceeds the budget forms a group
    alone.
    """
    group: list[int] = []
    size = 0
    for i in sorted(range(len(sequences)), key=sequences.__getitem__):
        extra = extras[i] if extras else 0
        cost = _added(sequences[group[-1]] if group else (), sequences[i]) + extra
        if group and size + cost > budget:
            yield group, size
            group = []
            size = 0
            cost = len(sequences[i]) + extra
        group.append(i)
        size += cost
    if group:
        yield group, size


def _added(before: Tokens, sequence: Tokens) -> int:
    if before == sequence:
        return 0
    return len(sequence) - shared_length(np.array(before), np.array(sequence))
