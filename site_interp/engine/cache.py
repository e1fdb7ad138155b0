"""Keys and values by slot, and the view of them that a model gets for one pass."""

import mmap
from contextlib import suppress
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache

from site_interp.edits.placed import Placed
from site_interp.engine.layout import Layout

States = Float[Tensor, "lane kv_head pos d_head"]
Store = Float[Tensor, "slot kv_head d_head"]


class StopPass(Exception):
    """Ends a forward pass whose remaining work nobody would read."""


class Pool:
    """Every layer's keys and values. Each is allocated at first use, on its layer's device."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.stores: dict[tuple[int, str], Store] = {}

    def store(self, layer: int, kind: str, like: Store) -> Store:
        if (layer, kind) not in self.stores:
            self.stores[layer, kind] = _allocate(self.capacity, like)
        return self.stores[layer, kind]


def _allocate(slots: int, like: Store) -> Store:
    """On a CPU, straight from the system: malloc keeps freed stores, and the process creeps up."""
    if not like.is_cpu:
        return like.new_empty(slots, *like.shape[1:])
    pages = mmap.mmap(-1, slots * like[0].nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has these pages, which fill much sooner
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(slots, *like.shape[1:])


class PassCache(DynamicCache):
    """Writes a pass's keys and values to the pool, and hands each lane the slots that it reads.

    Writing comes first, so a token can attend to an ancestor in another lane of the same pass.
    Gradients flow through this pass's keys and values, and never into earlier passes.
    """

    packs_prompts = True  # tells hooks that a row's last position means nothing

    def __init__(self, pool: Pool, layout: Layout, stop_layer: int | None = None) -> None:
        super().__init__()
        self._pool = pool
        self._stop_layer = stop_layer
        self._lanes = len(layout.keys)
        slots = layout.slots.ravel()[: layout.span.stop - layout.span.start]
        cell_of = np.full(pool.capacity, -1)
        cell_of[slots] = np.arange(len(slots))
        sources = cell_of[layout.keys.ravel()]
        places = (sources >= 0).nonzero()[0]
        self._written = slice(slots[0], slots[0] + len(slots))  # a pass's slots follow each other
        indices = (layout.keys.ravel(), places, sources[places])
        self._indices = [Placed(torch.from_numpy(index)) for index in indices]

    def update(
        self, key_states: States, value_states: States, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[States, States]:
        states = self._swap(key_states, layer_idx, "k"), self._swap(value_states, layer_idx, "v")
        if layer_idx == self._stop_layer:
            raise StopPass
        return states

    def _swap(self, states: States, layer: int, kind: str) -> States:
        keys, places, sources = self._indices
        new = einops.rearrange(states, "lane head pos d -> (lane pos) head d")
        store = self._pool.store(layer, kind, new)
        written = store[self._written]
        written.copy_(new.detach()[: len(written)])
        read = store.index_select(0, keys.on(store))
        if new.requires_grad:
            read.index_put_((places.on(new),), new.index_select(0, sources.on(new)))
        return read.unflatten(0, (self._lanes, -1)).transpose(1, 2)
