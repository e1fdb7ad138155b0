"""A set of cut edges, prepared once so that a run needs no further work on the host.

A cut edge adds to its reader's input the *change* of its source: what would replace that source's
output, less its output in this run. Where few edges are cut, a reader starts from the run's own
stream and adds those changes. Where few are kept, it starts from the stream that it would get with
every edge cut, and takes off the changes of the kept edges. Either way only the rarer edges are
listed, and only their sources' changes are ever computed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from site_interp.data.edges import HEAD_READERS, Graph
from site_interp.models.wiring import Heads

Edges = Bool[np.ndarray, "source reader"]


class Readers(NamedTuple):
    """The readers at one stop that have listed edges."""

    shape: tuple[int, int]
    """The number of readers, and the number of listed sources that have written by this stop."""
    kinds: list[tuple[str, Heads, int]]
    """The heads and their number for each of q, k and v. It is empty if all get the same input."""


class Writers(NamedTuple):
    """The listed sources of one layer."""

    heads: Heads
    n_heads: int
    has_mlp: bool
    mlp_at_all_tokens: bool
    """False where the MLP's output matters only at the tokens whose logits are read."""


@dataclass(frozen=True)
class Cut:
    """The listed edges of a graph, stop by stop, with their indices and weights on a device."""

    lists_kept: bool
    """Whether the listed edges are the kept ones, and not the cut ones."""
    skips: bool
    """Whether the heads and MLPs that are not listed need not run."""
    sources: Int[np.ndarray, " source"]
    """The rows of the listed sources. The first is always `input`."""
    readers: list[Readers]
    writers: list[Writers]
    weights: Tensor
    """Each stop's [reader, source] weights, flattened and joined: 1 for a listed edge, else 0."""
    places: Int[np.ndarray, " weight"]
    """The place of each weight's edge, in a flattened [source, reader]."""
    signatures: list[bytes]
    """One for each layer. Two runs agree up to the first layer whose signatures differ."""

    @classmethod
    def of(
        cls,
        graph: Graph,
        kept: Edges,
        device: torch.device,
        *,
        may_skip: bool = False,
        all_sources: bool = False,
        lists_kept: bool = False,
    ) -> "Cut":
        """Prepare the cut of all edges but the `kept` ones.

        `may_skip` says that a source without a kept edge cannot matter. `all_sources` lists every
        source, as a model that norms its heads' sum needs. `lists_kept` lists the kept edges even
        where they are the more, and gives each of them a weight of its own, for a gradient.
        """
        kept = kept & graph.is_edge
        merges = not lists_kept
        lists_kept = lists_kept or 2 * int(np.count_nonzero(kept)) <= graph.n_edges
        listed = kept if lists_kept else graph.is_edge ^ kept
        is_used = np.asarray(listed.any(1) | all_sources)
        is_used[0] = True
        rows = np.flatnonzero(is_used)
        skips = may_skip and lists_kept
        indices = _Indices(graph.n_heads)
        head_rows = is_used[1:].reshape(graph.n_layers, -1)[:, :-1]
        has_edges = np.asarray(listed.any(0))
        blocks = []
        places = []
        kinds: list[dict[str, int]] = []
        signatures = [bytes([lists_kept, skips])] * (graph.n_layers + 1)
        for stop in graph.stops:
            columns = has_edges[stop.readers]
            if stop.is_attention and skips:  # the model's own projections are then left out
                columns = np.tile(head_rows[stop.layer], len(HEAD_READERS))
            sources = rows[: np.searchsorted(rows, stop.n_sources)]
            block = listed[sources, stop.readers][:, columns].T
            is_shared = merges and not skips and columns.all() and (block == block[0]).all()
            if is_shared or not stop.is_attention:
                block = block[:1]
                kinds.append({})
            else:
                by_kind = zip(HEAD_READERS, columns.reshape(len(HEAD_READERS), -1), strict=True)
                kinds.append({kind: indices.add(own) for kind, own in by_kind if own.any()})
            blocks.append(block)
            readers = np.arange(listed.shape[1])[stop.readers][columns][: len(block)]
            places.append((readers[:, None] + sources * listed.shape[1]).ravel())
            signatures[stop.layer] += np.packbits(listed[: stop.n_sources, stop.readers]).tobytes()

        written = [indices.add(own) for own in head_rows]
        heads = indices.on(device)
        has_mlp = is_used[1:].reshape(graph.n_layers, -1)[:, -1].tolist()
        everywhere = _mlps_at_all_tokens(graph, listed) if skips else [True] * graph.n_layers
        writers = [
            Writers(*heads[number], has_mlp[layer], everywhere[layer])
            for layer, number in enumerate(written)
        ]
        if skips:
            for layer, own in enumerate(writers):
                signatures[layer] += head_rows[layer].tobytes() + bytes(own[2:])
        by_stop = [
            Readers(block.shape, [(kind, *heads[number]) for kind, number in own.items()])
            for block, own in zip(blocks, kinds, strict=True)
        ]
        weights = torch.from_numpy(np.concatenate([block.ravel() for block in blocks])).to(device)
        return cls(
            lists_kept, skips, rows, by_stop, writers, weights, np.concatenate(places), signatures
        )


class _Indices:
    """Collects sets of heads, so that all of them reach the device in one copy."""

    def __init__(self, n_heads: int) -> None:
        self._n_heads = n_heads
        self._sets: list[Int[np.ndarray, " head"]] = []

    def add(self, chosen: Bool[np.ndarray, " head"]) -> int:
        self._sets.append(np.flatnonzero(chosen))
        return len(self._sets) - 1

    def on(self, device: torch.device) -> list[tuple[Heads, int]]:
        """Return each set with its size."""
        sizes = list(map(len, self._sets))
        sets = torch.from_numpy(np.concatenate(self._sets)).to(device).split(sizes)
        return [
            (None if n == self._n_heads else own, n) for own, n in zip(sets, sizes, strict=True)
        ]


def _mlps_at_all_tokens(graph: Graph, kept: Edges) -> list[bool]:
    """Tell for each MLP whether its output reaches a key or a value, by any path of kept edges."""
    reaches = np.zeros(len(kept), dtype=bool)
    for stop in reversed(graph.stops[:-1]):
        passes_on = reaches[graph.owners(stop)]
        if stop.is_attention:
            passes_on[graph.n_heads :] = True
        reaches[: stop.n_sources] |= kept[: stop.n_sources, stop.readers][:, passes_on].any(1)
    return reaches[1:].reshape(graph.n_layers, -1)[:, -1].tolist()


def without_dead_ends(graph: Graph, kept: Edges) -> Edges:
    """Drop the edges into every node from which no path of kept edges leads to the logits."""
    kept = kept & graph.is_edge
    for stop in reversed(graph.stops[:-1]):
        kept[:, stop.readers] &= kept[graph.owners(stop)].any(1)
    return kept


def without_unfed(graph: Graph, kept: Edges) -> Edges:
    """Drop the edges out of every node to which no path of kept edges leads from the input."""
    kept = kept & graph.is_edge
    for stop in graph.stops[:-1]:
        owners = graph.owners(stop)
        fed = owners[kept[: stop.n_sources, stop.readers].any(0)]
        kept[np.setdiff1d(owners, fed)] = False
    return kept
