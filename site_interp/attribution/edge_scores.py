"""A score for every edge: its source's change, times the metric's gradient at its reader's input.

No reader gets an input of its own here. An ordinary backward pass gives the gradient of each head's
q, k and v, and that is taken back through that head's projection and the norm. Only each head's z
is held. What the heads write to the stream is computed when it meets the gradients, for a few
tokens at a time.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch_pass import BatchPass, Key, Value, by_part
from site_interp.attribution.behaviour import gradient_method, unpatched_runs, warn_if_all_zero
from site_interp.attribution.circuit import EdgeScores
from site_interp.attribution.circuit_origin import Origin
from site_interp.attribution.edge_experiment import EMBEDDING, added_change, edge_experiment
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.patching import blending_hooks
from site_interp.attribution.setup import Setup
from site_interp.data.edges import HEAD_READERS, Stop
from site_interp.engine.jobs import running
from site_interp.engine.metrics import kl, require_finite
from site_interp.engine.token_budget import edge_tokens, within_memory
from site_interp.errors import OptionError, require_count
from site_interp.models.hook_points import BLOCK_IN, HEADS, MLP_OUT, NamedHook, hook_name
from site_interp.models.linear_layers import matmul
from site_interp.models.wiring import Given, Inputs, Stream, Wiring
from site_interp.progress import progress_bar

POINTS = 5


def attribute_edges(
    model: TransformerBridge,
    pairs: Any,
    *,
    method: str | None = None,
    points: int = POINTS,
    check: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> EdgeScores:
    """Score every edge, and return `EdgeScores`. A score is positive if the edge helps the answer.

        edges = attribute_edges(model, pairs)
        edges.top(160)   # a Circuit

    Args:
        pairs: Pairs or a task, as for `attribute`.
        method: `gradient` is the first-order estimate of cutting that edge alone. `integrated`
            (EAP-IG) averages the gradient over `points` inputs, from the corrupt input towards the
            clean one. Without corrupt prompts, all sources' outputs move along that line. The
            default is `integrated`, but `gradient` under zero ablation.
        options: `metric`, `ablation`, `edit` and the other options of `attribute` that say what is
            run.
    """
    setup = Setup.of(options, "attribute_edges")
    method = gradient_method(method, setup.ablation)
    require_count("points", points)
    with running(model, token_budget, progress), edge_experiment(model, pairs, setup) as made:
        experiment, wiring = made
        runs = unpatched_runs(model, experiment, check)
        (scores,) = mean_scores(model, experiment, wiring, points if method == "integrated" else 0)
    warn_if_all_zero(scores, runs)
    return EdgeScores(scores, Origin.of(model, setup, method, experiment.metric.name))


@within_memory
def mean_scores(
    model: TransformerBridge,
    experiment: Experiment,
    wiring: Wiring,
    points: int,
    parts: Sequence[str] = (),
) -> Float[Tensor, "part source reader"]:
    """Return the edges' mean scores: at the tokens of each of the `parts`, or else at all tokens.

    With no `points`, the gradient is read at the base run.
    """
    if not points and experiment.metric.function is kl and experiment.base == "clean":
        raise OptionError("kl has no gradient at the clean run. Choose another metric.")
    shares = [1 - i / points for i in range(points)] if points else [0.0]
    total = torch.zeros(len(parts) or 1, *wiring.graph.is_edge.shape)
    most_tokens = edge_tokens(model)
    with progress_bar("Scoring edges", len(experiment.cases), "pair") as bar:
        for batch, numbers in experiment.portions():
            part_of = batch.tokens.parts(parts) if parts else np.zeros(len(batch.tokens), int)
            summed = torch.zeros_like(total, device=batch.tree.device)
            for one_pass in batch.passes(numbers, gradients=True):
                groups = list(_groups(one_pass, part_of, most_tokens))
                for share in shares:
                    point = _point(one_pass, wiring, share)
                    for group in groups:
                        _add_scores(summed, one_pass, wiring, point, group)
                bar.update(len(one_pass.cases))
            total += summed.cpu()
    mean = total * experiment.direction / (len(experiment.cases) * len(shares))
    return require_finite(mean + 0.0)  # adding 0.0 turns −0 into 0


class _Group(NamedTuple):
    """Some cells of a pass, sorted by their parts."""

    cells: Int[Tensor, " cell"]
    spans: dict[int, slice]
    """Where each part's cells lie among them."""


def _groups(one_pass: BatchPass, part_of: Int[np.ndarray, " token"], most: int) -> Iterator[_Group]:
    """Yield the cells that can be replaced, at most so many at a time."""
    cells = np.flatnonzero(one_pass.replaceable.tensor[: one_pass.forward.layout.count])
    cells = cells[part_of[one_pass.token[cells]].argsort(kind="stable")]
    for first in range(0, len(cells), most):
        some = cells[first : first + most]
        parts = part_of[one_pass.token[some]]
        spans = {part: slice(*parts.searchsorted([part, part + 1])) for part in np.unique(parts)}
        yield _Group(torch.from_numpy(some).to(one_pass.batch.tree.device), spans)


class _Point(NamedTuple):
    """One run on the line from the base run to its replacement."""

    streams: dict[str, Stream]
    """The stream at each attention stop, by its hook point."""
    z: dict[int, Value]
    gradients: dict[str, Tensor]
    """The metric's gradient at each projection and at each other stop, by hook point."""


def _point(one_pass: BatchPass, wiring: Wiring, share: float) -> _Point:
    """Make the run that lies this share of the way from the base run to its replacement."""
    experiment = one_pass.batch.experiment
    point = _Point({}, {}, {})
    watched: dict[str, Tensor] = {}

    def start(x: Tensor, hook: Any) -> Tensor:
        moved = x + share * _change(one_pass, EMBEDDING).to(x).view_as(x)
        return moved.detach().requires_grad_()

    def read(stop: Stop, stream: Stream) -> Given:
        if (added := added_change(one_pass, stop)) is not None:
            stream = stream + share * added.to(stream)
        if stop.is_attention:
            point.streams[wiring.point(stop)] = stream.detach()
            return Given(stream)
        return Given(watch(wiring.point(stop), stream, None))

    def watch(name: str, x: Tensor, hook: Any) -> Tensor:
        watched[name] = x.view_as(x)  # apart from the stream that goes on past this reader
        return watched[name]

    def keep_z(layer: int, z: Tensor, hook: Any) -> None:
        point.z[layer] = by_part(z).detach()

    hooks: list[NamedHook] = [(hook_name(0, BLOCK_IN), start), *wiring.reading_hooks(read)]
    hooks += [(name, partial(watch, name)) for name in wiring.projection_points()]
    if not experiment.has_two_inputs:
        hooks += blending_hooks(one_pass, torch.full((1, *experiment.shape), share), pinned=True)
    if wiring.norms_heads:
        layers = range(wiring.graph.n_layers)
        hooks += [(hook_name(layer, HEADS), partial(keep_z, layer)) for layer in layers]
    with torch.enable_grad(), one_pass.trimmed():
        values = one_pass.batch.metric(one_pass.outcome(hooks), one_pass.cases)
        if not values.requires_grad:
            raise OptionError(
                "This metric has no gradient. Choose a differentiable metric, or use patch_paths, "
                "which needs no gradient."
            )
        found = torch.autograd.grad(values.sum(), list(watched.values()), materialize_grads=True)
    for name, gradient in zip(watched, found, strict=True):
        point.gradients[name] = gradient.reshape(len(one_pass.token), -1)
    return point


def _change(one_pass: BatchPass, key: Key) -> Value:
    return one_pass.where_replaceable(one_pass.replacement(key).float() - one_pass.own(key).float())


def _add_scores(
    scores: Float[Tensor, "part source reader"],
    one_pass: BatchPass,
    wiring: Wiring,
    point: _Point,
    group: _Group,
) -> None:
    cells = group.cells
    changes = scores.new_empty(scores.shape[1], len(cells), wiring.model.cfg.d_model)
    changes[0] = _at(_change(one_pass, EMBEDDING), cells)[:, 0]
    by_layer = changes[1:].unflatten(0, (wiring.graph.n_layers, -1))
    for layer, rows in enumerate(by_layer):
        rows[:-1] = wiring.head_outputs(layer, None, _at(_change(one_pass, (layer, HEADS)), cells))
        rows[-1] = _at(_change(one_pass, (layer, MLP_OUT)), cells)[:, 0]
        if wiring.norms_heads:
            rows[:-1] = _through_norm(wiring, layer, _at(point.z[layer], cells), rows[:-1])
    for stop in wiring.graph.stops:
        gradients = _gradient_at(stop, wiring, point, cells).to(changes)
        added = added_change(one_pass, stop)
        for part, span in group.spans.items():
            gradient = gradients[:, span].flatten(1)
            products = matmul(gradient, changes[: stop.n_sources, span].flatten(1).T)
            scores[part, : stop.n_sources, stop.readers] += products.T
            if added is not None:
                of_edits = _at(added, cells[span]).to(gradient).flatten()
                scores[part, 0, stop.readers] += gradient @ of_edits


def _at(x: Tensor, cells: Int[Tensor, " cell"]) -> Tensor:
    return x[cells.to(x.device)]


def _through_norm(wiring: Wiring, layer: int, z: Value, outputs: Inputs) -> Inputs:
    """Return how the norm of the heads' sum moves, to first order, with each of these outputs."""
    total = wiring.heads_sum(layer, z).float()
    gain = wiring.gain(layer, total).to(outputs)
    total = total.to(outputs)
    size = total.square().mean(-1, keepdim=True) + wiring.model.cfg.eps
    along = (outputs * total).mean(-1, keepdim=True) / size
    return (outputs - along * total) * size.rsqrt() * gain


def _gradient_at(stop: Stop, wiring: Wiring, point: _Point, cells: Int[Tensor, " cell"]) -> Inputs:
    """Return the metric's gradient at the input of each of a stop's readers."""
    if not stop.is_attention:
        return _at(point.gradients[wiring.point(stop)], cells)[None]
    inputs = _at(point.streams[wiring.point(stop)], cells).expand(wiring.graph.n_heads, -1, -1)
    by_kind = []
    for kind in HEAD_READERS:
        gradient = _at(point.gradients[wiring.projection_point(stop.layer, kind)], cells)
        by_head = gradient.unflatten(1, (-1, wiring.d_head)).transpose(0, 1)
        by_kind.append(wiring.pull_back(stop.layer, kind, None, inputs, by_head))
    return torch.cat(by_kind)
