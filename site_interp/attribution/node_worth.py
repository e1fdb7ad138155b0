"""The faithfulness that each node of a circuit adds: estimated for all, and exact for the top few.

Leaving out each node in turn takes a run for every node. One backward pass through the circuit
estimates all of those losses, and says which nodes are worth such a run.
"""

import dataclasses
from functools import partial

import pandas as pd
import torch

from site_interp.attribution.circuit_evaluation import (
    CircuitResult,
    metric_slopes,
    run_circuits,
    without_source,
)
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.runs import EMPTY, WHOLE
from site_interp.data.edges import INPUT
from site_interp.models.wiring import Wiring

PATCHED_NODES = 12


def with_node_worth(experiment: Experiment, wiring: Wiring, result: CircuitResult) -> CircuitResult:
    """Return the result with `nodes` filled in. The column `exact` marks the measured losses.

    Use it inside `running`.
    """
    model = experiment.model
    kept = result.circuit.kept(wiring.graph).numpy()
    nodes = {node: row for node, row in wiring.graph.sources.items() if kept[row].any()}
    falls = metric_slopes(model, experiment, wiring, torch.from_numpy(kept).float()).sum(1)
    # All of a circuit hangs on the input, so a slope says little about it.
    ranked = sorted(nodes, key=lambda node: (node != INPUT, -abs(falls[nodes[node]].item())))
    top = [node for node in reversed(nodes) if node in ranked[:PATCHED_NODES]]
    circuits = {node: partial(without_source, kept, nodes[node]) for node in top}
    runs = run_circuits(model, experiment, wiring, {"circuit": kept.copy, **circuits}, "Nodes")
    whole = (runs.metric(WHOLE) - runs.metric(EMPTY)).mean()
    rows = [{"node": node, **runs.lost("circuit", node), "exact": True} for node in top]
    for node in ranked[PATCHED_NODES:]:
        rows.append({"node": node, "lost": (falls[nodes[node]] / whole).item(), "exact": False})
    frame = pd.DataFrame(rows, columns=["node", "lost", "error", "kl", "exact"])
    frame = frame.sort_values("lost", ascending=False, ignore_index=True)
    return dataclasses.replace(result, nodes=frame)
