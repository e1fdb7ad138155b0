"""An experiment on edges, and its source `input`: the embedding, and what an edit adds to it.

An edit of a head's or an MLP's output is part of that source. An edit that adds a vector to the
stream counts as `input`, for the readers that come after it. A cut edge would go around any other
edit of the stream, or of the norms and projections that read it, so such an edit is refused.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import component_hooks
from site_interp.attribution.batch_pass import BatchPass, Keep, Key
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.setup import Setup
from site_interp.data.edges import Stop
from site_interp.errors import OptionError
from site_interp.models.hook_points import BLOCK_IN, NamedHook, hook_name, hook_point
from site_interp.models.wiring import Stream, Wiring
from site_interp.models.wiring_check import check_wiring

EMBEDDING: Key = (0, "embedding")
# These match hook points by their own names, and not by their aliases.
_INSIDE = re.compile(
    r"ln1\.hook_(?!in)|ln1_post\.hook_(?!out)|attn\.(hook_in|[qkv][._]|hook_[qkv]|hook_rot)"
    r"|attn\.(o\.)?hook_(out|hidden)"
)


@contextmanager
def edge_experiment(
    model: TransformerBridge, pairs: Any, setup: Setup, **use: Any
) -> Iterator[tuple[Experiment, Wiring]]:
    """Make an experiment in which edges can be cut. `use` goes to `Setup.experiment`."""
    with with_edges(setup.experiment(model, pairs, **use)) as made:
        yield made


@contextmanager
def with_edges(experiment: Experiment) -> Iterator[tuple[Experiment, Wiring]]:
    """Turn an experiment on components into one on edges. Use it inside `running`."""
    wiring = Wiring(experiment.model)
    check_wiring(wiring)
    of_edges = experiment.watching(partial(_source_hooks, wiring), is_ungrouped=True)
    with wiring.ungrouped(), of_edges:
        yield of_edges, wiring


def added_at(stop: Stop) -> Key:
    """Return the key of all that edits have added to the stream which a stop's readers get."""
    return stop.layer, "added for attention" if stop.is_attention else "added"


def added_change(one_pass: BatchPass, stop: Stop) -> Stream | None:
    """Return the replacement of what edits have added by this stop, less the run's own."""
    key = added_at(stop)
    batch = one_pass.batch
    if key not in batch.own.values and key not in batch.source:
        return None
    own = one_pass.own(key) if key in batch.own.values else 0
    return one_pass.where_replaceable(one_pass.replacement(key) - own)[:, 0]


def _source_hooks(wiring: Wiring, one_pass: BatchPass, keep: Keep) -> list[NamedHook]:
    """Keep what the edits add now, and return hooks that keep the other sources' outputs."""
    added: dict[Key, Tensor] = {}
    for name, function in one_pass.edit_hooks:
        point = hook_point(wiring.model, name)
        for stop in (stops := _stops_reached(wiring, point.name, name)):
            if stop is stops[0]:
                vector = _vector_added(wiring, function, point, one_pass, name)
            added[added_at(stop)] = added.get(added_at(stop), 0) + vector
    for key, vector in added.items():
        keep(key, vector)
    return [(hook_name(0, BLOCK_IN), partial(keep, EMBEDDING)), *component_hooks(one_pass, keep)]


def _stops_reached(wiring: Wiring, point: str, name: str) -> list[Stop]:
    """Return the stops whose stream an edit at this hook point changes directly."""
    stops = wiring.graph.stops
    for layer in range(wiring.graph.n_layers):
        attention, mlp = stops[2 * layer : 2 * layer + 2]
        after_heads = 2 * layer + (2 if wiring.graph.parallel_attn_mlp else 1)
        reached = {
            hook_name(layer, BLOCK_IN): stops[2 * layer :] if layer else [],
            wiring.point(attention): [attention, mlp] if wiring.shares_norm else [attention],
            hook_name(layer, "hook_attn_out"): stops[after_heads:],
            hook_name(layer, "hook_resid_post"): stops[2 * layer + 2 :],
        }
        if not wiring.shares_norm:
            reached[wiring.point(mlp)] = [mlp]
        for alias, found in reached.items():
            if hook_point(wiring.model, alias).name == point:
                return found
    if point == wiring.point(stops[-1]):
        return stops[-1:]
    if _INSIDE.search(point) or point in map(wiring.point, stops):
        raise _refusal(name, "inside the norms or projections by which the heads read and write")
    return []


def _vector_added(
    wiring: Wiring, function: Callable[..., Any], point: Any, one_pass: BatchPass, name: str
) -> Float[Tensor, "lane width d_model"]:
    """Return what a hook adds to a stream of zeros, if it adds the same to a random stream."""
    shape = (*one_pass.forward.layout.cells.shape, wiring.model.cfg.d_model)
    noise = torch.randn(shape, generator=torch.Generator()).to(one_pass.batch.tree.device)
    added = []
    for stream in (torch.zeros_like(noise), noise):
        copy = stream.clone()  # which the hook may change in place
        changed = function(copy, hook=point)
        added.append((copy if changed is None else changed) - stream)
    if not torch.allclose(added[0], added[1], rtol=1e-3, atol=1e-3):
        raise _refusal(name, "on the stream that carries the edges, and does more than add to it")
    return added[0]


def _refusal(name: str, cause: str) -> OptionError:
    return OptionError(
        f"The edit acts at {name}, {cause}. Edges cannot be followed through it, but `attribute` "
        "can score heads under it."
    )
