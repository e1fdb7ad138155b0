"""Testing circuits: how much of the behaviour they keep, and how much is lost without them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp import display
from site_interp.attribution.circuit import Circuit, EdgeScores, require_size
from site_interp.attribution.cut import Edges
from site_interp.attribution.edge_experiment import edge_experiment
from site_interp.attribution.edge_pass import cut_of, edge_passes
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.result import example_frame
from site_interp.attribution.runs import EMPTY, WHOLE, Runs, metric_and_kl
from site_interp.attribution.setup import Setup
from site_interp.data.edges import INPUT, Graph
from site_interp.data.prompts import without_replacement
from site_interp.engine.jobs import running
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError, require_count, require_flag
from site_interp.models.wiring import Wiring
from site_interp.progress import progress_bar

Circuits = Mapping[Any, Callable[[], Edges]]
"""Circuits by name. Each is made when it is needed, so that they are not all held at once."""
RANDOM_DRAWS = 3
SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
"""The circuit sizes at which MIB tests a ranking, as shares of all the edges."""
_REPLACED_BY = {
    "resample": "its source's output in the corrupt run",
    "mean": "its source's mean output",
    "zero": "nothing",
}


@dataclass(frozen=True, repr=False, eq=False)
class CircuitResult:
    """The result of `evaluate_circuit`. Each error is a standard error over the pairs."""

    circuit: Circuit
    """The circuit that was tested."""
    faithfulness: float
    """The share of the behaviour that the circuit keeps. It is (circuit − empty) / (full − empty)
    of the mean metric, where the empty circuit has every edge cut. It can exceed 1.
    """
    faithfulness_error: float
    """The standard error of `faithfulness`."""
    kl: float
    """The mean KL divergence between the whole model's and the circuit's next-token distributions.
    """
    kl_error: float
    """The standard error of `kl`."""
    knocked_out: float
    """The faithfulness of the model with the circuit's edges cut, and all other edges kept."""
    knocked_out_error: float
    """The standard error of `knocked_out`."""
    tests: pd.DataFrame
    """A row for each `run`: the circuit, its knock-out, random circuits of its size and their
    knock-outs, the whole model and the empty circuit. The other columns are `faithfulness` and its
    `error`, `kl` and its `kl_error`, and the mean `metric`.
    """
    nodes: pd.DataFrame
    """A row for each `node` of the circuit, which is a head, an MLP or the input.

    `lost` is the faithfulness that is lost when the edges that leave the node are cut too, and
    `error` is its standard error. `kl` is the KL divergence without the node. The table is empty
    with `by_node=False`.
    """
    running: str
    """A sentence that says which edges, heads and MLPs were left running."""
    metric: str
    """The metric's name."""
    n: int
    """The number of pairs."""
    examples: pd.DataFrame | None = None
    """The first pair, with the columns of `Attribution.examples`."""
    rounding: str = ""
    """A warning about the noise of rounding, if the model ran in 16 bits."""

    def __repr__(self) -> str:
        tests = self.tests.to_string(index=False, float_format="{:z.3f}".format)
        return (
            f"{self.running}\n{self.metric} over {self.n} pairs:\n{tests}\n{self.rounding}".strip()
        )

    def _repr_html_(self) -> str:
        table = display.table(list(self.tests), self.tests.round(3).to_numpy())
        return display.card(
            self.running, {"metric": self.metric, "pairs": self.n}, table + self.rounding
        )


def evaluate_circuit(
    model: TransformerBridge,
    pairs: Any,
    circuit: Circuit,
    *,
    draws: int = RANDOM_DRAWS,
    by_node: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> CircuitResult:
    """Test whether a circuit is enough for the behaviour, and whether the model needs it.

        result = evaluate_circuit(model, held_out_pairs, circuit)
        result.faithfulness, result.kl, result.knocked_out

    The result is a `CircuitResult`. Under mean and zero ablation, the edges that lie on no path
    from the input to the logits are cut too, as in MIB.

    Args:
        pairs: Pairs that played no part in finding the circuit. A task gives its test items.
        draws: The number of random circuits to compare with. Each has as many edges as the circuit,
            or as many heads and MLPs.
        by_node: Also leave out each of the circuit's nodes in turn, which takes most of the time.
        options: `metric`, `ablation`, `edit` and the other options of `attribute` that say what is
            run. Except for `limit`, they default to the options that the circuit was found with.
    """
    if not isinstance(circuit, Circuit):
        raise OptionError(f"circuit must be a Circuit, not {circuit!r:.60}.")
    require_count("draws", draws, 0)
    require_flag("by_node", by_node)
    allowed = circuit.origin is not None and circuit.origin.setup.allow_other_model
    circuit = circuit.on(model, allow_other_model=options.get("allow_other_model", allowed))
    assert circuit.origin is not None
    setup = circuit.origin.setup_for(pairs, options, "evaluate_circuit")
    with running(model, token_budget, progress), held_out_experiment(model, pairs, setup) as made:
        return circuit_tests(*made, circuit, setup.seed, draws, by_node)


def held_out_experiment(
    model: TransformerBridge, pairs: Any, setup: Setup
) -> AbstractContextManager[tuple[Experiment, Wiring]]:
    """Make the experiment in which circuits are tested. Use it inside `running`."""
    return edge_experiment(model, pairs, setup, held_out=True, reads_all_logits=True)


def circuit_tests(
    experiment: Experiment,
    wiring: Wiring,
    circuit: Circuit,
    seed: int,
    draws: int = RANDOM_DRAWS,
    by_node: bool = False,
) -> CircuitResult:
    """Run the tests of `evaluate_circuit` in an experiment. Use it inside `running`."""
    graph = wiring.graph
    kept = circuit.kept(graph).numpy()
    nodes = [node for node, row in graph.sources.items() if kept[row].any()]
    left_out = nodes[::-1] if by_node else []  # the last first, so that runs can start late
    randoms = [_random_like(circuit, graph, seed, draw) for draw in range(draws)]
    circuits: dict[Any, Any] = {"knocked out": kept.__invert__}
    circuits |= {("random knocked out", i): own.__invert__ for i, own in enumerate(randoms)}
    circuits |= {("random circuit", i): own.copy for i, own in enumerate(randoms)}
    circuits["circuit"] = kept.copy
    circuits |= {node: partial(without_source, kept, graph.sources[node]) for node in left_out}
    runs = run_circuits(experiment.model, experiment, wiring, circuits, "Testing the circuit")
    alone = runs.row("circuit")
    knocked_out = runs.row("knocked out")
    losses = [{"node": node, **runs.lost("circuit", node)} for node in left_out]
    by_loss = pd.DataFrame(losses, columns=["node", "lost", "error", "kl"])
    return CircuitResult(
        circuit=circuit,
        faithfulness=alone["faithfulness"],
        faithfulness_error=alone["error"],
        kl=alone["kl"],
        kl_error=alone["kl_error"],
        knocked_out=knocked_out["faithfulness"],
        knocked_out_error=knocked_out["error"],
        tests=runs.tests("circuit", "circuit", draws),
        nodes=by_loss.sort_values("lost", ascending=False, ignore_index=True),
        running=_running(graph, int(kept.sum()), nodes, experiment.ablation),
        metric=experiment.metric.name,
        n=runs.n,
        examples=example_frame(experiment.cases[:1], experiment.prompter),
        rounding=experiment.rounding,
    )


def edge_curve(
    model: TransformerBridge,
    pairs: Any,
    ranking: EdgeScores,
    ks: Iterable[int] | None,
    draws: int,
    options: dict[str, Any],
) -> pd.DataFrame:
    """Compute `faithfulness` for a ranking of edges. Use it inside `running`."""
    setup = ranking.origin.setup_for(pairs, options, "faithfulness")
    ranking.origin.require_model(model, setup.allow_other_model)
    graph = ranking.origin.graph
    sizes = sorted({int(share * graph.n_edges) for share in SHARES}) if ks is None else list(ks)
    for size in sizes:
        require_size("Each of ks", size, graph, minimum=0)
    with held_out_experiment(model, pairs, setup) as made:
        return curve_at(*made, ranking, sizes, setup.seed, draws)


def curve_at(
    experiment: Experiment,
    wiring: Wiring,
    ranking: EdgeScores,
    sizes: Sequence[int],
    seed: int,
    draws: int = 0,
) -> pd.DataFrame:
    """Return a row for the ranking's circuit of each size, as `faithfulness` does."""
    graph = wiring.graph
    orders = [ranking.order]
    for draw in range(draws):
        orders.append(_random_edges(graph, max(sizes, default=0), seed, draw))
    circuits = {
        (size, number): partial(kept_of, graph, order[:size])
        for size in sizes
        for number, order in enumerate(orders)
    }
    runs = run_circuits(experiment.model, experiment, wiring, circuits, "Faithfulness")
    rows = []
    for size in sizes:
        rows.append({"k": size, **runs.row((size, 0))})
        if draws:
            random = runs.mean_row((size, 1 + draw) for draw in range(draws))
            rows[-1].update(random=random["faithfulness"], random_kl=random["kl"])
    return pd.DataFrame(rows)


@within_memory
def run_circuits(
    model: TransformerBridge, experiment: Experiment, wiring: Wiring, circuits: Circuits, label: str
) -> Runs:
    """Run each circuit on every pair, in their order, after the whole model and the empty one."""
    circuits = {EMPTY: partial(kept_of, wiring.graph, []), **circuits}
    cuts = {name: cut_of(experiment, wiring, make()) for name, make in circuits.items()}
    found = []
    with progress_bar(label, len(cuts) * len(experiment.cases), "run") as bar:
        for batch, numbers in experiment.portions():
            whole = metric_and_kl(batch, batch.own.outcome, range(len(batch.cases)))
            values: dict[Hashable, Tensor] = {name: whole.clone() for name in [WHOLE, *cuts]}
            for run in edge_passes(batch, wiring, numbers):
                cases = torch.tensor(run.cases, device=whole.device)
                for name, cut in cuts.items():
                    values[name][cases] = metric_and_kl(batch, run.outcome(cut), run.cases)
                    bar.update(len(run.cases))
            found.append({name: own.cpu()[list(numbers)] for name, own in values.items()})
    return Runs.joined(found, "Cutting every edge")


@within_memory
def metric_slopes(
    model: TransformerBridge,
    experiment: Experiment,
    wiring: Wiring,
    gates: Float[Tensor, "source reader"],
    draw: tuple[int, int, str] | None = None,
) -> Float[Tensor, "source reader"]:
    """Return the mean metric's slope by each edge's gate, for the edges whose gates are not 0.

    The mean is over all pairs, or over those that `experiment.drawn(*draw)` gives.
    """
    cut = cut_of(experiment, wiring, (gates > 0).numpy(), lists_kept=True)
    weights = (gates.flatten()[cut.places].to(cut.weights.device) * cut.weights).requires_grad_()
    count = 0
    for batch, cases in experiment.drawn(*draw or (len(experiment.cases), 0, "slopes")):
        count += len(cases)
        for run in edge_passes(batch, wiring, cases):
            with torch.enable_grad(), run.shortcuts(cut):
                values = batch.metric(run.one_pass.outcome(run.hooks(cut, weights)), run.cases)
                if values.requires_grad:
                    values.sum().backward(inputs=[weights])
    slopes = torch.zeros(gates.numel())
    if weights.grad is not None:
        slopes[cut.places] = (weights.grad * cut.weights).cpu() / count
    return slopes.view_as(gates)


def kept_of(graph: Graph, places: Sequence[int] | Tensor) -> Edges:
    """Return the circuit of the edges at these places in a flattened [source, reader]."""
    kept = np.zeros(graph.is_edge.shape, dtype=bool)
    kept.ravel()[np.asarray(places, dtype=int)] = True
    return kept


def without_source(kept: Edges, source: int) -> Edges:
    rest = kept.copy()
    rest[source] = False
    return rest


def _random_edges(graph: Graph, count: int, seed: int, draw: int) -> Tensor:
    """Return random edges' flat indices. For one `draw`, a smaller set is the start of a larger."""
    order = without_replacement(graph.n_edges, count, seed, f"circuit/{draw}")
    return torch.from_numpy(graph.places[order])


def _random_like(circuit: Circuit, graph: Graph, seed: int, draw: int) -> Edges:
    if not circuit.is_of_nodes:
        return kept_of(graph, _random_edges(graph, len(circuit), seed, draw))
    n_heads = len(set(circuit.heads))
    n_mlps = graph.n_layers if circuit.mlps == "all" else len(set(circuit.mlps))
    places = without_replacement(graph.n_layers * graph.n_heads, n_heads, seed, f"heads/{draw}")
    mlps = without_replacement(graph.n_layers, n_mlps, seed, f"mlps/{draw}")
    heads = [divmod(place, graph.n_heads) for place in places]
    return Circuit(heads=heads, mlps=mlps).kept(graph).numpy()


def _running(graph: Graph, size: int, nodes: list[str], ablation: str) -> str:
    heads = sum(node.startswith("a") for node in nodes)
    mlps = sum(node.startswith("m") for node in nodes)
    return (
        f"Left running: {size:,} of {graph.n_edges:,} edges, which leave {heads} of "
        f"{graph.n_layers * graph.n_heads} heads, {mlps} of {graph.n_layers} MLPs and "
        f"{'' if INPUT in nodes else 'not '}the input. Every other edge carries "
        f"{_REPLACED_BY[ablation]}."
    )
