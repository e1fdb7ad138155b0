"""Testing circuits: how much of the behaviour they keep, and how much is lost without them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp import display
from site_interp.attribution.batch import Experiment
from site_interp.attribution.circuit import Circuit, EdgeScores, Kept, require_size
from site_interp.attribution.edge_pass import edge_experiment, edge_passes
from site_interp.data.edges import INPUT, Graph
from site_interp.data.prompts import without_replacement
from site_interp.engine.jobs import running
from site_interp.engine.metrics import divergence, require_finite
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError, TaskError, require_count, require_flag
from site_interp.progress import progress_bar

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
"""Of all edges: the sizes at which MIB reads a ranking."""
_REPLACED_BY = {
    "resample": "its source's output in the corrupt run",
    "mean": "its source's mean output",
    "zero": "nothing",
}


@dataclass(frozen=True, repr=False, eq=False)
class CircuitResult:
    """What `evaluate_circuit` returns. Each error is the standard error over the pairs."""

    circuit: Circuit
    faithfulness: float
    """(circuit − empty) / (full − empty) of the mean metric. It can pass 1."""
    faithfulness_error: float
    kl: float
    """The next token's divergence from that of the whole model."""
    kl_error: float
    knocked_out: float
    """The faithfulness of all the other edges."""
    knocked_out_error: float
    tests: pd.DataFrame
    """Those, beside random circuits of its size, the whole model and the empty circuit."""
    nodes: pd.DataFrame
    """For each `node`, the faithfulness that is `lost` when the edges that leave it are cut too."""
    running: str
    """What was left running, in words."""
    metric: str
    n: int

    def __repr__(self) -> str:
        tests = self.tests.to_string(index=False, float_format="{:z.3f}".format)
        return f"{self.running}\n{self.metric} over {self.n} pairs:\n{tests}"

    def _repr_html_(self) -> str:
        table = display.table(list(self.tests), self.tests.round(3).to_numpy())
        return display.card(self.running, {"metric": self.metric, "pairs": self.n}, table)


@dataclass(frozen=True)
class Runs:
    """Each pair's metric and KL: with all edges, with none, and then under each circuit."""

    metrics: Float[Tensor, "run pair"]
    kls: Float[Tensor, "run pair"]

    def share(self, gains: Float[Tensor, " pair"]) -> tuple[float, float]:
        """The mean of some gains as a share of the whole model's, and its standard error."""
        whole = self.metrics[0] - self.metrics[1]
        share = gains.mean() / whole.mean()
        return share.item() + 0.0, _error((gains - share * whole) / whole.mean())

    def row(self, runs: int | slice) -> dict[str, float]:
        """Of one run, or of the mean of several."""
        n_pairs = self.metrics.shape[1]
        metric = self.metrics[runs].view(-1, n_pairs).mean(0)
        kls = self.kls[runs].view(-1, n_pairs).mean(0)
        share, error = self.share(metric - self.metrics[1])
        return {
            "faithfulness": share,
            "error": error,
            "kl": kls.mean().item(),
            "kl_error": _error(kls),
            "metric": metric.mean().item(),
        }


def evaluate_circuit(
    model: TransformerBridge,
    pairs: Any,
    circuit: Circuit,
    *,
    draws: int = 3,
    by_node: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> CircuitResult:
    """Whether a circuit is enough for the behaviour, and whether the model can do without it.

        result = evaluate_circuit(model, held_out_pairs, circuit)
        result.faithfulness, result.kl, result.knocked_out

    Args:
        draws: Random circuits of as many edges, or of as many heads and MLPs.
        by_node: Also leave out each of its nodes in turn, which takes most of the time.
        options: metric, ablation, edit and the other options of `attribute` that say what is run.
            By default they are those that the circuit was found with, but for `limit`.
    """
    if not isinstance(circuit, Circuit):
        raise OptionError(f"circuit must be a Circuit, not {circuit!r:.60}.")
    require_count("draws", draws, 0)
    require_flag("by_node", by_node)
    allowed = circuit.origin is not None and circuit.origin.setup.allow_other_model
    circuit = circuit.on(model, allow_other_model=options.get("allow_other_model", allowed))
    assert circuit.origin is not None
    setup = circuit.origin.setup_for(pairs, options, "evaluate_circuit")
    graph = circuit.origin.graph
    kept = circuit.kept(graph)
    randoms = [_random_like(circuit, graph, setup.seed, draw) for draw in range(draws)]
    nodes = [node for node, row in graph.sources.items() if kept[row].any()]
    left_out = nodes[::-1] if by_node else []  # the last first, so that runs can start late

    def circuits() -> Iterator[Kept]:
        yield from randoms
        yield from (~other for other in randoms)
        yield from (~kept, kept)
        for node in left_out:
            yield kept.index_fill(0, torch.tensor(graph.sources[node]), False)

    with running(model, token_budget, progress), edge_experiment(model, pairs, setup) as made:
        runs = run_circuits(model, made[0], circuits, "Testing the circuit")
    own = 3 + 2 * draws
    rows = {"circuit": runs.row(own), "knocked out": runs.row(own - 1)}
    if draws:
        rows["random circuit"] = runs.row(slice(2, 2 + draws))
        rows["random knocked out"] = runs.row(slice(2 + draws, own - 1))
    rows |= {"whole model": runs.row(0), "empty circuit": runs.row(1)}
    losses = [runs.share(runs.metrics[own] - without) for without in runs.metrics[own + 1 :]]
    by_loss = pd.DataFrame(losses, columns=["lost", "error"], dtype=float)
    by_loss.insert(0, "node", left_out)
    by_loss["kl"] = runs.kls[own + 1 :].mean(1).numpy()
    return CircuitResult(
        circuit=circuit,
        faithfulness=rows["circuit"]["faithfulness"],
        faithfulness_error=rows["circuit"]["error"],
        kl=rows["circuit"]["kl"],
        kl_error=rows["circuit"]["kl_error"],
        knocked_out=rows["knocked out"]["faithfulness"],
        knocked_out_error=rows["knocked out"]["error"],
        tests=pd.DataFrame(rows).T.rename_axis("run").reset_index(),
        nodes=by_loss.sort_values("lost", ascending=False, ignore_index=True),
        running=_running(graph, int(kept.sum()), nodes, setup.ablation),
        metric=made[0].metric.name,
        n=runs.metrics.shape[1],
    )


def edge_curve(
    model: TransformerBridge,
    pairs: Any,
    ranking: EdgeScores,
    ks: Iterable[int] | None,
    draws: int,
    options: dict[str, Any],
) -> pd.DataFrame:
    """`faithfulness`, for edges. Use it inside `running`."""
    setup = ranking.origin.setup_for(pairs, options, "faithfulness")
    ranking.origin.require_model(model, setup.allow_other_model)
    graph = ranking.origin.graph
    sizes = sorted({int(share * graph.n_edges) for share in SHARES}) if ks is None else list(ks)
    for size in sizes:
        require_size("Each of ks", size, graph, minimum=0)
    orders = [ranking.order]
    for draw in range(draws):
        orders.append(_random_edges(graph, max(sizes, default=0), setup.seed, draw))

    def circuits() -> Iterator[Kept]:
        return (kept_of(graph, order[:size]) for size in sizes for order in orders)

    with edge_experiment(model, pairs, setup) as (experiment, _):
        runs = run_circuits(model, experiment, circuits, "Faithfulness")
    rows = []
    for number, size in enumerate(sizes):
        own = 2 + number * len(orders)
        rows.append({"k": size, **runs.row(own)})
        if draws:
            random = runs.row(slice(own + 1, own + len(orders)))
            rows[-1].update(random=random["faithfulness"], random_kl=random["kl"])
    return pd.DataFrame(rows)


@within_memory
def run_circuits(
    model: TransformerBridge,
    experiment: Experiment,
    circuits: Callable[[], Iterable[Kept]],
    label: str,
) -> Runs:
    """`circuits` is called for each pass, so that they need not all be held at once."""
    count = 2 + sum(1 for _ in circuits())
    parts = []
    with progress_bar(label, count * len(experiment.cases), "run") as bar:
        for batch in experiment.batches():
            found = torch.zeros(2, count, len(batch.cases), dtype=torch.float64)
            for run in edge_passes(batch):
                nothing = torch.zeros(run.graph.is_edge.shape, dtype=torch.bool)
                for number, kept in enumerate(itertools.chain([~nothing, nothing], circuits())):
                    logits = run.logits(1 - kept.float())
                    if number == 0:
                        whole = logits
                    values = [batch.metric(logits, run.cases), divergence(logits, whole)]
                    found[:, number, run.cases] = torch.stack(values).cpu().double()
                    bar.update(len(run.cases))
            parts.append(found)
    metrics, kls = require_finite(torch.cat(parts, dim=2))
    full, empty = metrics[:2].mean(1).tolist()
    if abs(full - empty) <= 1e-5 * max(abs(full), 1):
        raise TaskError("Cutting every edge does not change the metric, so there is none to keep.")
    return Runs(metrics, kls.clamp(min=0))


def kept_of(graph: Graph, places: Sequence[int] | Tensor) -> Kept:
    kept = torch.zeros(graph.is_edge.shape, dtype=torch.bool)
    kept.view(-1)[places] = True
    return kept


def _random_edges(graph: Graph, count: int, seed: int, draw: int) -> Tensor:
    """Their places. Fewer of one draw are the start of more."""
    order = without_replacement(graph.n_edges, count, seed, f"circuit/{draw}")
    return torch.from_numpy(graph.places[order])


def _random_like(circuit: Circuit, graph: Graph, seed: int, draw: int) -> Kept:
    if not circuit.is_of_nodes:
        return kept_of(graph, _random_edges(graph, len(circuit), seed, draw))
    n_heads = len(set(circuit.heads))
    n_mlps = graph.n_layers if circuit.mlps == "all" else len(set(circuit.mlps))
    places = without_replacement(graph.n_layers * graph.n_heads, n_heads, seed, f"heads/{draw}")
    mlps = without_replacement(graph.n_layers, n_mlps, seed, f"mlps/{draw}")
    heads = [divmod(place, graph.n_heads) for place in places]
    return Circuit(heads=heads, mlps=mlps).kept(graph)


def _running(graph: Graph, size: int, nodes: list[str], ablation: str) -> str:
    heads = sum(node.startswith("a") for node in nodes)
    mlps = sum(node.startswith("m") for node in nodes)
    return (
        f"Left running: {size:,} of {graph.n_edges:,} edges, which leave {heads} of "
        f"{graph.n_layers * graph.n_heads} heads, {mlps} of {graph.n_layers} MLPs and "
        f"{'' if INPUT in nodes else 'not '}the input. Every other edge carries "
        f"{_REPLACED_BY[ablation]}."
    )


def _error(values: Float[Tensor, " pair"]) -> float:
    return (values.std() / len(values) ** 0.5).item() if len(values) > 1 else math.nan
