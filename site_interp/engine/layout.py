"""Arranging the tokens of a prefix tree into forward passes.

A token is known by its path: the cache slots of the tokens before it, then its own. A pass cuts a
run of such tokens into lanes of one width, which the model sees as a batch. A lane attends over the
slots on its tokens' paths, each slot once, and a mask shows each token its own path. So the model's
linear layers see next to no padding, however uneven the prompts are.

Wide lanes read a shared prefix once, but score keys that the mask then hides; narrow lanes do the
opposite. Each pass takes the width that a simple cost model finds cheapest. The choice changes
speed and rounding, and nothing else.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

Path = Int[np.ndarray, " depth"]

# Rough costs, in units of one query scored against one key.
_KEY_COST = 20  # fetching a key and its value for a lane
_TOKEN_COST = 700  # a padding token's way through the linear layers


@dataclass(frozen=True)
class Limits:
    """The most that one pass may hold."""

    tokens: int
    keys: int
    scores: int

    @classmethod
    def of(cls, token_budget: int, gradients: bool = False, on_cpu: bool = False) -> "Limits":
        """A pass with gradients keeps every layer's activations, and so gets less.

        A CPU is fastest on passes whose activations need no fresh pages from the system. A GPU is
        fastest on full ones, so there long prompts may score many more keys.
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
    """One pass. The last lane is filled up by repeating the last token."""

    span: slice
    """Which of the planned tokens it holds."""
    cells: Int[np.ndarray, "lane width"]
    """The planned token in each place."""
    slots: Int[np.ndarray, "lane width"]
    positions: Int[np.ndarray, "lane width"]
    keys: Int[np.ndarray, "lane key"]
    key_positions: Int[np.ndarray, "lane key"]
    visible: Bool[np.ndarray, "lane width key"]


def plan(
    paths: Sequence[Path],
    limits: Limits,
    width: int | None = None,
    runs: Sequence[int] | None = None,
) -> Iterator[Layout]:
    """Passes over tokens that are listed after their ancestors. A given `width` is kept.

    `runs` holds the lengths of the runs of tokens that must each stay within one pass.
    """
    ends = np.r_[0 : len(paths) : width or 1, len(paths)] if runs is None else np.cumsum([0, *runs])
    depth = np.array([len(path) for path in paths], dtype=np.int64)
    # Keys that each token adds to a lane that holds the token before it.
    added = depth - np.array([0, *map(shared_length, paths, paths[1:])])
    total = np.concatenate([[0], added.cumsum()])

    def lane_keys(start: int, stop: int, wide: int) -> tuple[int, int]:
        first = np.arange(start, stop, wide)
        sizes = depth[first] + total[np.minimum(first + wide, stop)] - total[first + 1]
        return len(first), int(sizes.max())

    def cost(start: int, stop: int, wide: int) -> int:
        lanes, keys = lane_keys(start, stop, wide)
        return lanes * (keys * (wide + _KEY_COST) + wide * _TOKEN_COST)

    def cut(first: int, last: int) -> Iterator[Layout]:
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
    """The length of the start that two arrays have in common."""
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
    """The distinct slots on a lane's paths, and the position of each."""
    new = lane >= 0
    new[1:] &= lane[1:] != lane[:-1]
    slots, first = np.unique(lane[new], return_index=True)
    return slots, new.nonzero()[1][first]


def _ceil(top: int, bottom: int) -> int:
    return -(-top // bottom)
