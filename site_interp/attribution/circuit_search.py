"""Finding a circuit by learning a gate for each edge.

The integrated gradient picks the candidates, and gives their first order. Each step then draws a
budget, and sets the gates to sigmoid(score − τ) so that they sum to it. Since the budget is new at
each step, one fit ranks the edges for every size. Many faint edges would stand in for a few whole
ones. So the gates are moved most of the way to the 0 or 1 of that budget's circuit, and the sigmoid
grows steeper as the fit goes on.

The loss is the KL from the whole model, and a little of how far the metric lies from that model's.
Single steps are noisy, so the result is a moving average of the scores. One edge more or less can
still matter much. So for a given size, the fit's late stages are compared at just that size.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Experiment
from site_interp.attribution.circuit import Circuit, EdgeScores, require_size
from site_interp.attribution.circuit_evaluation import kept_of, run_circuits
from site_interp.attribution.circuit_origin import Origin
from site_interp.attribution.edge_pass import EdgePass, edge_experiment, edge_passes
from site_interp.attribution.edge_scores import POINTS, mean_scores
from site_interp.attribution.gates import drawn_batches, require_difference
from site_interp.attribution.setup import Setup, unpatched_runs, warn_if_all_zero
from site_interp.data.prompts import uniforms, without_replacement
from site_interp.edits.injection import highest
from site_interp.engine.jobs import running
from site_interp.engine.metrics import divergence
from site_interp.engine.optimize import Params, optimize_hooks
from site_interp.engine.token_budget import within_memory
from site_interp.errors import TaskError, require_count
from site_interp.methods.gates import gates_summing_to
from site_interp.models.hook_points import NamedHook
from site_interp.models.wiring import graph_of
from site_interp.settings import CIRCUIT_STEPS

_CANDIDATES = 4000
_BUDGETS = (1 / 80, 1 / 5)  # the least and the most, as shares of the candidates
_PAIRS_A_STEP = 4
_RATE = 0.15
_HARDNESS = 0.6
_AVERAGING = 0.93
_STAGES = 20  # of which the later half are compared
_METRIC_WEIGHT = 0.15  # where both it and the KL are shares of the empty circuit's
_FIRST_PAIRS = 48  # the most that pick the candidates
_TOLERANCE = 0.15
_FINE_STEPS = 4  # of √2, in one coarse step


def find_circuit(
    model: TransformerBridge,
    pairs: Any,
    *,
    size: int | None = None,
    steps: int = CIRCUIT_STEPS,
    check: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Circuit:
    """Learn which edges keep the model's next-token distribution on the clean prompts.

        circuit = find_circuit(model, pairs)
        circuit.ranking.top(300)   # another size, from the same fit

    Args:
        pairs: Pairs or a task, as for `attribute`.
        size: So many edges. Without it, a quarter of the pairs is held out, and sizes are tried
            on those in steps of √2. The result is the smallest whose faithfulness is within 0.15
            of 1, and whose KL is at most 0.15 of the empty circuit's.
        steps: Each takes four pairs.
        options: metric, ablation, edit and the other options of `attribute` that say what is run.
    """
    setup = Setup().for_test(pairs, options, "find_circuit")
    require_count("steps", steps)
    with running(model, token_budget, progress):
        if size is not None:
            require_size("size", size, graph_of(model))
        with edge_experiment(model, pairs, setup) as (experiment, listed):
            require_difference(experiment)
            if size is None and len(listed) < 4:
                raise TaskError("Choosing a size takes four pairs or more. Give size=.")
            held_out, fitted = _split(experiment, 0 if size else len(listed) // 4, setup.seed)
            runs = unpatched_runs(model, experiment, listed, check)
            origin = Origin.of(model, setup, "gates", experiment.metric.name)
            points = 0 if setup.ablation == "zero" else POINTS
            some, _ = _split(fitted, _FIRST_PAIRS, setup.seed)
            weight = _metric_weight(model, _split(some, _FIRST_PAIRS // 3, setup.seed)[0])
            start = EdgeScores(mean_scores(model, some, points), origin)
            warn_if_all_zero(start.scores, runs)
            stages = _learned(model, fitted, start, weight, steps, setup.seed)
            if size is None:
                return stages[-1].top(_smallest_size(model, held_out, stages[-1]))
            return _best_stage(model, some, stages, size, weight).top(size)


def _split(experiment: Experiment, count: int, seed: int) -> tuple[Experiment, Experiment]:
    """Up to so many of its pairs, drawn at random, and the rest."""
    total = len(experiment.cases)
    drawn = set(without_replacement(total, min(count, total), seed, f"circuit/split/{count}"))

    def part(is_drawn: bool) -> Experiment:
        cases = [case for i, case in enumerate(experiment.cases) if (i in drawn) == is_drawn]
        return dataclasses.replace(experiment, cases=cases)

    return part(True), part(False)


def _metric_weight(model: TransformerBridge, experiment: Experiment) -> float:
    """In the loss, so that the metric's units do not matter."""
    runs = run_circuits(model, experiment, list, "Cutting every edge")
    whole, empty = runs.row(0), runs.row(1)
    return _METRIC_WEIGHT * empty["kl"] / abs(whole["metric"] - empty["metric"])


@within_memory
def _learned(
    model: TransformerBridge,
    experiment: Experiment,
    start: EdgeScores,
    weight: float,
    steps: int,
    seed: int,
) -> list[EdgeScores]:
    """The rankings in the later half of the fit."""
    graph = start.origin.graph
    candidates = start.order[: max(_CANDIDATES, graph.n_edges // 9)]
    ranks = torch.arange(1.0, len(candidates) + 1)
    least, most = (max(1, share * len(candidates)) for share in _BUDGETS)

    def parts(step: int) -> Iterator[tuple[int, EdgePass, Tensor]]:
        for batch, numbers in draw(f"circuit/step/{step}"):
            wanted = batch.clean_logits
            for run in edge_passes(batch, numbers):
                yield step, run, wanted[run.cases]

    def hooks(params: Params, part: tuple[int, EdgePass, Tensor]) -> list[NamedHook]:
        step, run, _ = part
        budget = least * (most / least) ** uniforms(1, seed, f"circuit/step/{step}/gates")[0]
        scores = params["scores"].cpu() * (1 + step / steps)
        gates = gates_summing_to(scores[None, None], budget)[0, 0]
        hard = highest(scores.detach(), round(budget))
        gates = gates + _HARDNESS * (hard - gates.detach())  # the gradient goes straight through
        cut = torch.ones(graph.is_edge.size).index_put((candidates,), 1 - gates)
        return run.one_pass.edit_hooks + run.hooks(cut.view(graph.is_edge.shape))

    def loss(model: Any, part: tuple[int, EdgePass, Tensor]) -> Tensor:
        _, run, wanted = part
        with run.one_pass.trimmed():
            logits = run.one_pass.reading.logits().float()
        missed = run.batch.metric(logits, run.cases) - run.batch.metric(wanted, run.cases)
        return (divergence(logits, wanted) + weight * missed.abs()).sum() / _PAIRS_A_STEP

    with drawn_batches(experiment, _PAIRS_A_STEP, seed) as draw:
        fitted = optimize_hooks(
            model,
            params={"scores": -2 * ranks.log()},
            hooks=hooks,
            batches=range(steps),
            sub_batches=parts,
            loss=loss,
            steps=steps,
            lr=_RATE,
            checkpoint_every=math.ceil(steps / _STAGES),
            averaging=min(_AVERAGING, 1 - 1 / steps),
        )
    late = [params for step, params in fitted.checkpoints.items() if step > steps / 2]
    return [_ranking(start, params["scores"]) for params in late]


def _ranking(start: EdgeScores, learned: Float[Tensor, " candidate"]) -> EdgeScores:
    """Its scores are positive. The edges that were no candidates keep their order, at the end."""
    values = 1 / torch.arange(1.0, len(start.order) + 1)
    values[: len(learned)] = 1 + learned - learned.min()
    scores = torch.zeros(start.scores.numel()).index_put((start.order,), values)
    return EdgeScores(scores.view_as(start.scores), start.origin)


def _best_stage(
    model: TransformerBridge, fitted: Experiment, stages: list[EdgeScores], size: int, weight: float
) -> EdgeScores:
    """That whose circuit of this size has the lowest loss, on pairs of the fit."""
    circuits = [kept_of(stage.origin.graph, stage.order[:size]) for stage in stages]
    runs = run_circuits(model, fitted, circuits.copy, "Comparing stages")
    losses = runs.kls[2:] + weight * (runs.metrics[2:] - runs.metrics[0]).abs()
    return stages[int(losses.mean(1).argmin())]


def _smallest_size(model: TransformerBridge, held_out: Experiment, ranking: EdgeScores) -> int:
    """Sizes are tried in coarse steps, and then finely from the last whose KL is too high."""
    graph = ranking.origin.graph
    sizes = sorted({min(round(10 * 2 ** (i / 2)), graph.n_edges) for i in range(-6, 50)})

    def tried(some: list[int]) -> list[tuple[bool, bool]]:
        """For each: whether its KL is low enough, and whether its faithfulness is near 1."""
        circuits = [kept_of(graph, ranking.order[:size]) for size in some]
        runs = run_circuits(model, held_out, circuits.copy, "Choosing a size")
        empty, *rows = map(runs.row, range(1, 2 + len(some)))
        most_kl = _TOLERANCE * empty["kl"]
        return [(row["kl"] <= most_kl, abs(row["faithfulness"] - 1) <= _TOLERANCE) for row in rows]

    coarse = tried(sizes[_FINE_STEPS - 1 : -_FINE_STEPS : _FINE_STEPS])
    too_small = len(list(itertools.takewhile(lambda verdicts: not verdicts[0], coarse)))
    for first in range(too_small * _FINE_STEPS, len(sizes), _FINE_STEPS):
        some = sizes[first : first + _FINE_STEPS]
        for size, verdicts in zip(some, tried(some), strict=True):
            if all(verdicts):
                return size
    return graph.n_edges
