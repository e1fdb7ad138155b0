"""A score for every edge: its source's change, times the metric's gradient at its reader's input.

No reader gets an input of its own here. An ordinary backward pass gives the gradient of each head's
q, k and v, and that is taken back through that head's projection and the norm. The gradients of all
points are summed, and then meet the sources' changes in one product.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Experiment
from site_interp.attribution.circuit import EdgeScores
from site_interp.attribution.circuit_origin import Origin
from site_interp.attribution.edge_pass import EdgePass, Stream, edge_experiment, edge_passes
from site_interp.attribution.setup import Setup, unpatched_runs, warn_if_all_zero, warn_if_unsuited
from site_interp.data.edges import HEAD_READERS, Stop
from site_interp.engine.jobs import running
from site_interp.engine.metrics import kl, require_finite
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError, require_choice, require_count
from site_interp.models.hook_points import BLOCK_IN, NamedHook, hook_name
from site_interp.models.wiring import projection_point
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
    """Score every edge. A score is positive where the edge helps.

        edges = attribute_edges(model, pairs)
        edges.top(160)   # a Circuit

    Args:
        pairs: Pairs or a task, as for `attribute`.
        method: `gradient` is the first-order estimate of cutting that edge alone. `integrated`
            (EAP-IG) averages the gradient over `points` inputs, from the corrupt one towards the
            clean one. Without corrupt prompts, all sources' outputs move along that line. It is
            the default, except under zero ablation.
        options: metric, ablation, edit and the other options of `attribute` that say what is run.
    """
    setup = Setup.of(options, "attribute_edges")
    if method is None:
        method = "gradient" if setup.ablation == "zero" else "integrated"
    require_choice("method", method, ("integrated", "gradient"))
    require_count("points", points)
    warn_if_unsuited(method, setup.ablation)
    with running(model, token_budget, progress), edge_experiment(model, pairs, setup) as made:
        experiment, listed = made
        runs = unpatched_runs(model, experiment, listed, check)
        scores = mean_scores(model, experiment, points if method == "integrated" else 0)
    warn_if_all_zero(scores, runs)
    return EdgeScores(scores, Origin.of(model, setup, method, experiment.metric.name))


@within_memory
def mean_scores(
    model: TransformerBridge, experiment: Experiment, points: int
) -> Float[Tensor, "source reader"]:
    """With no `points`, the gradient is read at the base run."""
    if not points and experiment.metric.function is kl and experiment.base == "clean":
        raise OptionError("kl has no gradient at the clean run. Choose another metric.")
    shares = [1 - i / points for i in range(points)] if points else [0.0]
    total = torch.zeros((), dtype=torch.float64)
    with progress_bar("Scoring edges", len(experiment.cases), "pair") as bar:
        for batch in experiment.batches(share=0.25):  # a pass here holds every point's gradients
            for run in edge_passes(batch):
                total = total + _summed_scores(run, shares)
                bar.update(len(run.cases))
    mean = total * experiment.direction / len(experiment.cases)
    return require_finite(mean.float() + 0.0)  # which turns −0 into 0


class _Point(NamedTuple):
    """One run on the way to the other side. Both are by hook point."""

    streams: dict[str, Stream]
    gradients: dict[str, Tensor]


def _summed_scores(run: EdgePass, shares: list[float]) -> Float[Tensor, "source reader"]:
    scores = torch.zeros(run.graph.is_edge.shape, device=run.changes.device)
    run.logits(torch.zeros(scores.shape))  # for the changes and the streams
    points = [_point(run, share) for share in shares]
    for stop in run.graph.stops:
        if stop.is_attention:
            gradient = torch.cat([_through_heads(run, stop, kind, points) for kind in HEAD_READERS])
        else:
            name = run.wiring.point(stop)
            gradient = torch.stack([point.gradients[name].float() for point in points]).sum(0)
        gradient = gradient.to(scores).view(-1, run.changes[0].numel())
        by_source = run.changes[1 : stop.n_sources].flatten(1) @ gradient.T
        scores[1 : stop.n_sources, stop.readers] = by_source
        scores[0, stop.readers] = gradient @ run.gap(stop).flatten() - by_source.sum(0)
    return scores.cpu().double() / len(shares)


def _point(run: EdgePass, share: float) -> _Point:
    """The run that lies that share of the way from the base run to its replacement."""
    wiring = run.wiring
    moves_input = run.batch.experiment.has_two_inputs
    streams: dict[str, Stream] = {}
    watched: dict[str, Tensor] = {}

    def start(x: Tensor, hook: Any) -> Tensor:
        if moves_input:
            x = x + share * run.gap(run.graph.stops[0]).to(x).view_as(x)
        return x.detach().requires_grad_()

    def read(stop: Stop, x: Tensor, hook: Any) -> Tensor:
        if not moves_input:
            pinned = run.streams[wiring.key(stop)] + share * run.gap(stop)
            x = pinned.to(x).view_as(x) + (x - x.detach())  # which carries the gradient
        if stop.is_attention:
            streams[wiring.point(stop)] = x.detach().flatten(0, 1)
            return x
        return watch(wiring.point(stop), x, hook)

    def watch(name: str, x: Tensor, hook: Any) -> Tensor:
        watched[name] = x.view_as(x)  # apart from the stream that goes on past this reader
        return watched[name]

    hooks: list[NamedHook] = [(hook_name(0, BLOCK_IN), start)]
    hooks += [(wiring.point(stop), partial(read, stop)) for stop in run.graph.stops]
    for layer in range(run.graph.n_layers):
        names = [projection_point(layer, kind) for kind in HEAD_READERS]
        hooks += [(name, partial(watch, name)) for name in names]
    with torch.enable_grad():
        values = run.batch.metric(run.one_pass.logits(hooks), run.cases)
        if not values.requires_grad:
            raise OptionError("This metric has no gradient. Only patch_paths needs none.")
        found = torch.autograd.grad(values.sum(), list(watched.values()), materialize_grads=True)
    return _Point(streams, {name: g.flatten(0, 1) for name, g in zip(watched, found, strict=True)})


def _through_heads(
    run: EdgePass, stop: Stop, kind: str, points: list[_Point]
) -> Float[Tensor, "head cell d_model"]:
    """The gradient at the input of each head's q, k or v, summed over the points."""
    weight, _ = run.wiring.projection(stop.layer, kind, torch.arange(run.graph.n_heads))
    total = torch.zeros(len(weight), *run.changes.shape[1:], device=weight.device)
    for point in points:
        gradient = point.gradients[projection_point(stop.layer, kind)]
        after_norm = torch.bmm(gradient.transpose(0, 1), weight)
        with torch.enable_grad():
            copies = point.streams[run.wiring.point(stop)].expand_as(after_norm).requires_grad_()
            normed = run.wiring.normed(stop.layer, copies)
        total += torch.autograd.grad(normed, copies, after_norm)[0]
    return total
