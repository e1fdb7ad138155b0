"""Arranging the tokens of a prefix tree into forward passes, each with its cache and its masks.

A slot is a place in the cache for one token's keys and values. A token is identified by its path:
the slots of the tokens before it, followed by its own slot. A pass cuts a run of such tokens into
lanes of equal width, which the model sees as the rows of a batch. A lane attends over the slots on
its tokens' paths, each slot once, and a mask shows each token only its own path. The model's linear
layers therefore see almost no padding, however uneven the prompts are.

Wide lanes read a shared prefix only once, but they score keys that the mask then hides. Narrow
lanes score fewer hidden keys, but they read the prefix more often. Each pass takes the width that a
simple cost model finds cheapest. The choice affects only speed and rounding.

Each layer's sliding window is written into the mask, because a 4D mask bypasses the window that
transformers would apply. Masks are additive, because some models misread a boolean mask.
"""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from site_interp.edits.batch import Placed
from site_interp.errors import ModelError
from site_interp.models.architecture import has_stray_window

Path = Int[np.ndarray, " depth"]

# Rough costs, in units of one query scored against one key.
_KEY_COST = 20  # the cost of fetching a key and its value for a lane
_TOKEN_COST = 700  # the cost of running a padding token through the linear layers

States = Float[Tensor, "lane kv_head pos d_head"]
Store = Float[Tensor, "slot kv_head d_head"]

Mask = Float[Tensor, "lane 1 width key"]


@dataclass(frozen=True)
class Limits:
    """The most tokens, keys and attention scores that one pass may hold."""

    tokens: int
    keys: int
    scores: int

    @classmethod
    def of(cls, token_budget: int, gradients: bool = False, on_cpu: bool = False) -> "Limits":
        """Return the limits for a token budget.

        A pass with gradients keeps every layer's activations, so its limits are lower. A CPU is
        fastest on passes whose activations need no fresh memory pages from the system. A GPU is
        fastest on large passes, so its limit on attention scores is much higher.
        """
        budget = token_budget
        if gradients and on_cpu:
            return cls(tokens=max(1, budget // 64), keys=budget // 8, scores=8 * budget)
        if gradients:
            return cls(tokens=max(1, budget // 32), keys=budget // 8, scores=16 * budget)
        if on_cpu:
            return cls(tokens=max(1, budget // 16), keys=budget, scores=20 * budget)
        return cls(tokens=max(1, budget // 8), keys=budget, scores=256 * budget)


@dataclass(frozen=True)
class Layout:
    """The arrangement of one pass's tokens in lanes. The last token is repeated as padding."""

    span: slice
    """The range of the planned tokens that the pass holds."""
    cells: Int[np.ndarray, "lane width"]
    """The index of the planned token at each place of each lane."""
    slots: Int[np.ndarray, "lane width"]
    positions: Int[np.ndarray, "lane width"]
    keys: Int[np.ndarray, "lane key"]
    key_positions: Int[np.ndarray, "lane key"]
    visible: Bool[np.ndarray, "lane width key"]

    @property
    def count(self) -> int:
        """The number of tokens in the pass, without the padding."""
        return self.span.stop - self.span.start


def plan(
    paths: Sequence[Path],
    limits: Limits,
    width: int | None = None,
    runs: Sequence[int] | None = None,
) -> Iterator[Layout]:
    """Yield the layouts of the passes that compute these tokens.

    Each token must be listed after its ancestors. `width` fixes the width of the lanes. `runs`
    holds the lengths of consecutive runs of tokens that must each stay within one pass.
    """
    if runs is None:  # `ends` holds the places where a pass may end
        ends = np.append(np.arange(0, len(paths), width or 1), len(paths))
    else:
        ends = np.cumsum([0, *runs])
    depth = np.array([len(path) for path in paths], dtype=np.int64)
    # Count the keys that each token adds to a lane which holds the token before it.
    added = depth - np.array([0, *map(shared_length, paths, paths[1:])])
    total = np.concatenate([[0], added.cumsum()])

    def lane_keys(start: int, stop: int, wide: int) -> tuple[int, int]:
        """Return the number of lanes of that width, and the most keys that any of them reads."""
        first = np.arange(start, stop, wide)
        sizes = depth[first] + total[np.minimum(first + wide, stop)] - total[first + 1]
        return len(first), int(sizes.max())

    def cost(start: int, stop: int, wide: int) -> int:
        lanes, keys = lane_keys(start, stop, wide)
        return lanes * (keys * (wide + _KEY_COST) + wide * _TOKEN_COST)

    def cut(first: int, last: int) -> Iterator[Layout]:
        """Yield one pass between these two ends if it is within the limits, or else several."""
        start = int(ends[first])
        stop = int(ends[last])
        count = stop - start
        whole = last - first == 1
        parts = _ceil(count, limits.tokens)
        if parts == 1 or whole:
            even = sorted({_ceil(count, _ceil(count, 2**power)) for power in range(10)})
            wide = width or min(even, key=lambda wide: cost(start, stop, wide))
            lanes, keys = lane_keys(start, stop, wide)
            fits = lanes * keys <= limits.keys and lanes * keys * wide <= limits.scores
            if fits or whole:
                yield _lay_out(paths, start, stop, wide)
                return
        size = _ceil(last - first, max(parts, 2))
        for begin in range(first, last, size):
            yield from cut(begin, min(begin + size, last))

    if paths:
        yield from cut(0, len(ends) - 1)


def shared_length(first: Path, second: Path) -> int:
    """Return the length of the longest common prefix of two arrays."""
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).nonzero()[0]
    return int(differs[0]) if len(differs) else length


def _lay_out(paths: Sequence[Path], start: int, stop: int, width: int) -> Layout:
    lanes = _ceil(stop - start, width)
    cells = np.minimum(start + np.arange(lanes * width), stop - 1).reshape(lanes, width)
    positions = np.array([len(paths[cell]) - 1 for cell in cells.flat]).reshape(lanes, width)
    table = np.full((lanes, width, positions.max() + 1), -1, dtype=np.int32)
    for row, cell in zip(table.reshape(lanes * width, -1), cells.flat, strict=True):
        row[: len(paths[cell])] = paths[cell]

    used = [_slots_of(lane) for lane in table]
    sizes = np.array([len(slots) for slots, _ in used])
    keys = np.empty((lanes, sizes.max()), dtype=np.int64)
    key_positions = np.zeros_like(keys)
    for lane, (slots, places) in enumerate(used):
        keys[lane] = slots[0]  # padding must be a slot that has been written
        keys[lane, : len(slots)] = slots
        key_positions[lane, : len(slots)] = places
    visible = np.take_along_axis(table, key_positions[:, None, :], axis=2) == keys[:, None, :]
    visible &= (np.arange(sizes.max()) < sizes[:, None])[:, None, :]
    written = np.take_along_axis(table, positions[:, :, None], axis=2)[:, :, 0].astype(np.int64)
    return Layout(slice(start, stop), cells, written, positions, keys, key_positions, visible)


def _slots_of(lane: Int[np.ndarray, "width depth"]) -> tuple[Path, Path]:
    """Return the distinct slots on a lane's paths, and the token position of each slot."""
    new = lane >= 0
    new[1:] &= lane[1:] != lane[:-1]
    slots, first = np.unique(lane[new], return_index=True)
    return slots, new.nonzero()[1][first]


def _ceil(top: int, bottom: int) -> int:
    return math.ceil(top / bottom)


class StopPass(Exception):
    """A hook raises this to end a forward pass whose remaining layers are not needed."""


class Pool:
    """Every layer's keys and values, allocated at first use on that layer's device."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.stores: dict[tuple[int, str], Store] = {}

    def store(self, layer: int, kind: str, like: Store) -> Store:
        if (layer, kind) not in self.stores:
            self.stores[layer, kind] = _allocate_store(self.capacity, like)
        return self.stores[layer, kind]


def _allocate_store(slots: int, like: Store) -> Store:
    """Allocate an uninitialised store of keys or values.

    On a CPU, the memory comes straight from the system. malloc would keep freed stores, and the
    process would slowly grow.
    """
    if not like.is_cpu:
        return like.new_empty(slots, *like.shape[1:])
    pages = mmap.mmap(-1, slots * like[0].nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which are faster to fill
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=like.dtype).view(slots, *like.shape[1:])


class PassCache(DynamicCache):
    """A cache that writes a pass's keys and values to the pool, and gives each lane those it reads.

    Writing comes first, so a token can attend to an ancestor in another lane of the same pass.
    Gradients flow through this pass's keys and values, but never into earlier passes.
    """

    packs_prompts = True  # this tells hooks that a row's last position is not a prompt's end

    def __init__(self, pool: Pool, layout: Layout, stop_layer: int | None = None) -> None:
        super().__init__()
        self._pool = pool
        self._stop_layer = stop_layer
        self._lanes = len(layout.keys)
        slots = layout.slots.ravel()[: layout.count]
        cell_of = np.full(pool.capacity, -1)
        cell_of[slots] = np.arange(len(slots))
        sources = cell_of[layout.keys.ravel()]
        places = (sources >= 0).nonzero()[0]
        self._is_one_full_lane = layout.cells.shape == (1, layout.count)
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
        new = states.transpose(1, 2).flatten(0, 1)
        store = self._pool.store(layer, kind, new)
        written = store[self._written]
        written.copy_(new.detach()[: len(written)])
        read = store.index_select(0, keys.on(store))
        if new.requires_grad and self._is_one_full_lane:  # its last keys are the pass's own
            earlier = read[: -len(written)].transpose(0, 1)[None]
            return torch.cat([earlier, states], dim=2)
        if new.requires_grad:
            read.index_put_((places.on(new),), _rows_at(new, sources.on(new)))
        return read.unflatten(0, (self._lanes, -1)).transpose(1, 2)


def _rows_at(x: Store, index: Int[Tensor, " row"]) -> Store:
    """Pick rows, which may repeat, so that their gradients add up in the same order each time.

    The gradient of `index_select` is deterministic on a CPU, and that of indexing on a GPU.
    """
    return x.index_select(0, index) if x.is_cpu else x[index]


def layer_windows(config: Any) -> dict[str, int | None]:
    """Return the window of each kind of attention layer, or None where it sees everything."""
    config = config.get_text_config()
    if has_stray_window(config):
        return {"any": None}
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        if "local" in getattr(config, "attention_layers", ()):
            raise ModelError(
                "Models with GPT-Neo's local attention layers are not supported. Use a model of "
                "another family."
            )
        return {"any": window if getattr(config, "use_sliding_window", True) else None}
    windows = {"full_attention": None, "sliding_attention": window}
    for layer, kind in enumerate(kinds):
        if kind not in windows:
            raise ModelError(
                f"Layer {layer} is a {kind} layer, which is not supported. Use a model whose "
                "layers all have full or sliding-window attention."
            )
    return {kind: windows[kind] for kind in kinds}


def attention_mask(
    layout: Layout, windows: dict[str, int | None], dtype: torch.dtype, device: torch.device
) -> Mask | dict[str, Mask]:
    """Return one additive mask, or a dict of masks if the model has several kinds of layer."""

    def mask(window: int | None) -> Mask:
        visible = layout.visible
        if window:
            distance = layout.positions[:, :, None] - layout.key_positions[:, None, :]
            visible = visible & (distance < window)
        hidden = ~torch.from_numpy(visible).to(device).unsqueeze(1)
        zeros = torch.zeros(hidden.shape, dtype=dtype, device=device)
        return zeros.masked_fill_(hidden, torch.finfo(dtype).min)

    masks = {kind: mask(window) for kind, window in windows.items()}
    return masks if len(masks) > 1 else next(iter(masks.values()))
