"""Finding a circuit by learning a gate for each edge.

The integrated gradient gives the edges their first order. Each step then draws a budget, from a few
dozen edges to a fifth of the graph, and opens gates that sum to it (`ranking_fit.py`). So one fit
ranks the edges for every size.

A step runs only the edges whose gates are nearly open, and cuts the rest. At the end, edges that
would make the faithfulness dip are moved down the ranking (`balancing.py`).
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.balancing import GrowingCircuit, Order
from site_interp.attribution.batch_pass import BatchPass
from site_interp.attribution.behaviour import require_difference, unpatched_runs, warn_if_all_zero
from site_interp.attribution.circuit import Circuit, EdgeScores, require_size
from site_interp.attribution.circuit_evaluation import kept_of, run_circuits
from site_interp.attribution.circuit_origin import Origin
from site_interp.attribution.edge_experiment import edge_experiment
from site_interp.attribution.edge_pass import EdgePass, cut_of
from site_interp.attribution.edge_scores import mean_scores
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.ranking_fit import Gated, Gates, Schedule, fit_ranking
from site_interp.attribution.runs import Runs, sizes_up_to, smallest_size
from site_interp.attribution.setup import Setup
from site_interp.data.held_out import split_numbers
from site_interp.engine.jobs import running
from site_interp.errors import TaskError, require_count
from site_interp.models.wiring import Wiring, graph_of
from site_interp.settings import CIRCUIT_STEPS

_FEWEST_EDGES = 40
_MOST_EDGES = 1 / 5  # of the graph
_FIRST_PAIRS = 48  # the most that give the first order
_POINTS = 3
_SIZING_PAIRS = 48
_MORE_CANDIDATES = 2000  # the edges that a step runs, beside one and a half times its budget
_BALANCED = 32  # times a given size: larger circuits would take a large model too long
_AJAR = 1e-9  # a gate of exactly 0 would get no gradient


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
        size: The number of edges. Without it, a third of the pairs is held out, and sizes are tried
            on those pairs in steps of √2. The result is the smallest size whose faithfulness is
            within 0.15 of 1, and whose KL is at most 0.15 of the empty circuit's.
        steps: The steps of the fit. Each takes four pairs.
        options: `metric`, `ablation`, `edit` and the other options of `attribute` that say what is
            run.
    """
    setup = Setup().for_circuit(pairs, options, "find_circuit")
    require_count("steps", steps)
    with running(model, token_budget, progress):
        if size is not None:
            require_size("size", size, graph_of(model))
        with edge_experiment(model, pairs, setup, reads_all_logits=True) as (experiment, wiring):
            require_difference(experiment)
            fitted = held_out = experiment
            if size is None:
                if len(experiment.cases) < 4:
                    raise TaskError("Choosing a size takes four pairs or more. Give size=.")
                parts = split_numbers(experiment.pairs, len(experiment.cases) // 3, setup.seed)
                fitted, held_out = map(experiment.at, parts)
            runs = unpatched_runs(model, experiment, check)
            some = fitted.sample(_FIRST_PAIRS, setup.seed)
            (first,) = mean_scores(model, some, wiring, 0 if setup.ablation == "zero" else _POINTS)
            warn_if_all_zero(first, runs)
            graph = wiring.graph
            most = max(2, round(_MOST_EDGES * graph.n_edges), size or 0)
            fewest = min(_FEWEST_EDGES, max(1, most / 16))
            schedule = Schedule(steps, fewest, most, setup.seed, size)
            extremes = run_circuits(model, some, wiring, {}, "Cutting every edge")
            order = _learned_order(fitted, wiring, first, schedule, extremes)

            growing = GrowingCircuit(held_out.sample(_SIZING_PAIRS, setup.seed), wiring, order)
            sizes = sizes_up_to(graph.n_edges, 2**0.5)
            balanced = [k for k in sizes if fewest <= k <= most * 2**0.5]
            if size:  # the fit has trained that size most, so its edges stay as they are
                balanced = [size, *(k for k in balanced if size < k <= _BALANCED * size)]
            growing.balance(balanced, setup.seed)
            size = size or smallest_size(growing.runs_at, sizes) or graph.n_edges
    scores = torch.zeros(graph.is_edge.shape)
    scores.view(-1)[growing.order] = 1 + (graph.n_edges / torch.arange(1, graph.n_edges + 1)).log()
    return EdgeScores(scores, Origin.of(model, setup, "gates", experiment.metric.name)).top(size)


def _learned_order(
    experiment: Experiment,
    wiring: Wiring,
    first: Float[Tensor, "source reader"],
    schedule: Schedule,
    extremes: Runs,
) -> Order:
    """Fit the gates, and return the edges' places with the highest first."""
    graph = wiring.graph
    places = torch.from_numpy(graph.places)
    gate_of = torch.zeros(graph.is_edge.size, dtype=torch.long)
    gate_of[places] = torch.arange(graph.n_edges)

    def gating(one_pass: BatchPass, gates: Gates, budget: float) -> Gated:
        count = min(graph.n_edges, round(_MORE_CANDIDATES + 1.5 * budget))
        candidates = kept_of(graph, places[gates.topk(count, sorted=False).indices.cpu()])
        cut = cut_of(experiment, wiring, candidates, lists_kept=True)
        own = gates[gate_of[cut.places].to(gates.device)] + _AJAR
        run = EdgePass(one_pass, wiring)
        return Gated(run.hooks(cut, own * cut.weights), run.shortcuts(cut))

    start = first.flatten()[places].abs()
    scores = fit_ranking(experiment.model, experiment, start, gating, schedule, extremes)
    return places[scores.argsort(descending=True, stable=True)]
