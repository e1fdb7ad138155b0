"""Finding a circuit by learning a gate for each edge.

The integrated gradient picks the candidates, and gives their first order. Each step then draws a
budget, sets the gates to sigmoid(score − τ) so that they sum to it, and lowers the KL from the
whole model. Since the budget is new at each step, one fit ranks the edges for every size. Each gate
is moved half way to a draw of 0 or 1, or else many faint edges would stand in for a few whole ones.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Experiment
from site_interp.attribution.circuit import Circuit, EdgeScores, Kept, require_size
from site_interp.attribution.circuit_evaluation import kept_of, run_circuits
from site_interp.attribution.circuit_origin import Origin
from site_interp.attribution.edge_pass import EdgePass, edge_experiment, edge_passes
from site_interp.attribution.edge_scores import POINTS, mean_scores
from site_interp.attribution.gates import drawn_batches, require_difference
from site_interp.attribution.setup import Setup, unpatched_runs, warn_if_all_zero
from site_interp.data.prompts import uniforms, without_replacement
from site_interp.engine.jobs import running
from site_interp.engine.metrics import kl
from site_interp.engine.optimize import Params, optimize_hooks
from site_interp.engine.token_budget import within_memory
from site_interp.errors import TaskError, require_count
from site_interp.methods.gates import gates_summing_to
from site_interp.models.hook_points import NamedHook
from site_interp.models.wiring import graph_of

_CANDIDATES = 4000
_BUDGETS = (1 / 80, 1 / 5)  # the least and the most, as shares of the candidates
_PAIRS_A_STEP = 4
_RATE = 0.15
_FAITHFULNESS = (0.85, 1.15)
_KL_SHARE = 0.1
_SIZES_AT_ONCE = 4


def find_circuit(
    model: TransformerBridge,
    pairs: Any,
    *,
    size: int | None = None,
    steps: int = 200,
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
            on those in steps of √2. The result is the smallest whose faithfulness is from 0.85 to
            1.15, and whose KL is at most a tenth of the empty circuit's.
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
            fitted, held_out = (experiment, None) if size else _split(experiment, setup.seed)
            runs = unpatched_runs(model, experiment, listed, check)
            origin = Origin.of(model, setup, "gates", experiment.metric.name)
            points = 0 if setup.ablation == "zero" else POINTS
            start = EdgeScores(mean_scores(model, fitted, points), origin)
            warn_if_all_zero(start.scores, runs)
            ranking = EdgeScores(_learned(model, fitted, start, steps, setup.seed), origin)
            return ranking.top(size or _smallest_size(model, held_out, ranking))


def _split(experiment: Experiment, seed: int) -> tuple[Experiment, Experiment]:
    """The pairs to fit on, and those that are held out."""
    count = len(experiment.cases)
    if count < 4:
        raise TaskError(f"Choosing a size takes four pairs or more, not {count}. Give size=.")
    held = set(without_replacement(count, count // 4, seed, "circuit/held out"))

    def part(is_held: bool) -> Experiment:
        cases = [case for i, case in enumerate(experiment.cases) if (i in held) == is_held]
        return dataclasses.replace(experiment, cases=cases)

    return part(False), part(True)


@within_memory
def _learned(
    model: TransformerBridge, experiment: Experiment, start: EdgeScores, steps: int, seed: int
) -> Float[Tensor, "source reader"]:
    """Positive scores. The edges that were no candidates keep their order, below the others."""
    graph = start.origin.graph
    candidates = start.order[: max(_CANDIDATES, graph.n_edges // 32)]
    ranks = torch.arange(1, graph.n_edges + 1, dtype=torch.float64)
    least, most = (max(1, share * len(candidates)) for share in _BUDGETS)

    def parts(step: int) -> Iterator[tuple[int, EdgePass, Tensor]]:
        for batch, numbers in draw(f"circuit/step/{step}"):
            wanted = batch.clean_logits
            for run in edge_passes(batch, numbers):
                yield step, run, wanted[run.cases]

    def hooks(params: Params, part: tuple[int, EdgePass, Tensor]) -> list[NamedHook]:
        step, run, _ = part
        first, *tosses = uniforms(1 + len(candidates), seed, f"circuit/step/{step}/gates")
        budget = least * (most / least) ** first
        gates = gates_summing_to(params["scores"].cpu()[None, None], budget)[0, 0]
        drawn = (torch.tensor(tosses) < gates).float()
        gates = gates + (drawn - gates.detach()) / 2  # the gradient goes straight through
        cut = torch.ones(graph.is_edge.size).index_put((candidates,), 1 - gates)
        return run.one_pass.edit_hooks + run.hooks(cut.view(graph.is_edge.shape))

    def loss(model: Any, part: tuple[int, EdgePass, Tensor]) -> Tensor:
        _, run, wanted = part
        return kl(run.one_pass.reading.logits().float(), wanted, wanted).sum() / _PAIRS_A_STEP

    with drawn_batches(experiment, _PAIRS_A_STEP, seed) as draw:
        fitted = optimize_hooks(
            model,
            params={"scores": -2 * ranks[: len(candidates)].log().float()},
            hooks=hooks,
            batches=range(steps),
            sub_batches=parts,
            loss=loss,
            steps=steps,
            lr=_RATE,
            checkpoint_every=steps,
        )
    learned = fitted.params["scores"].cpu()
    values = (1 / ranks).float()
    values[: len(candidates)] = 1 + learned - learned.min()
    return torch.zeros(graph.is_edge.size).index_put((start.order,), values).view_as(start.scores)


def _smallest_size(model: TransformerBridge, held_out: Any, ranking: EdgeScores) -> int:
    graph = ranking.origin.graph
    sizes = sorted({min(round(10 * 2 ** (i / 2)), graph.n_edges) for i in range(-6, 50)})
    for first in range(0, len(sizes), _SIZES_AT_ONCE):
        some = sizes[first : first + _SIZES_AT_ONCE]
        circuits: list[Kept] = [kept_of(graph, ranking.order[:size]) for size in some]
        runs = run_circuits(model, held_out, circuits.copy, f"Trying up to {some[-1]:,} edges")
        for number, size in enumerate(some, start=2):
            row = runs.row(number)
            is_faithful = _FAITHFULNESS[0] <= row["faithfulness"] <= _FAITHFULNESS[1]
            if is_faithful and row["kl"] <= _KL_SHARE * runs.row(1)["kl"]:
                return size
    return graph.n_edges
