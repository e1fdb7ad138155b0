"""Path patching: which heads and MLPs matter by what they give straight to some readers."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.attribute import over_pairs
from site_interp.attribution.batch import Batch
from site_interp.attribution.edge_pass import edge_experiment, edge_passes
from site_interp.attribution.estimates import Scores
from site_interp.attribution.result import Attribution
from site_interp.attribution.setup import Setup, unpatched_runs, warn_if_all_zero
from site_interp.data.edges import HEAD_READERS, Graph, usual_spelling
from site_interp.engine.jobs import running
from site_interp.errors import OptionError
from site_interp.models.wiring import graph_of


def patch_paths(
    model: TransformerBridge,
    pairs: Any,
    *,
    to: str | Iterable[str],
    check: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Attribution:
    """How much worse the metric gets when one head's or MLP's edges into some readers are cut.

        patch_paths(model, pairs, to="logits").top(3)
        patch_paths(model, pairs, to=["a9.h9<q>", "a9.h6<q>"])

    The scores are exact, and are 0 for what runs after those readers.

    Args:
        pairs: Pairs or a task, as for `attribute`.
        to: Readers: `logits`, an MLP such as `m8`, or a head's `<q>`, `<k>` or `<v>`. A head by
            itself stands for all three. `L9H9` is `a9.h9`.
        options: metric, ablation, edit and the other options of `attribute` that say what is run.
    """
    setup = Setup.of(options, "patch_paths")
    with running(model, token_budget, progress):
        readers = _columns(graph_of(model), to)
        with edge_experiment(model, pairs, setup) as (experiment, listed):
            runs = unpatched_runs(model, experiment, listed, check)
            scores, errors = over_pairs(model, experiment, "Patching paths", _scores, readers)
    warn_if_all_zero(scores, runs)
    unknown = torch.full_like(scores, math.nan)
    tables = scores, errors, unknown, unknown
    return Attribution._of(tables, "paths", experiment, runs, setup, setup.prompter(model, pairs))


def _columns(graph: Graph, names: str | Iterable[str]) -> list[int]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not listed:
        raise OptionError("to names no reader.")
    columns = []
    for given in listed:
        name = usual_spelling(given)
        meant = [name, *(f"{name}<{kind}>" for kind in HEAD_READERS)]
        found = [graph.readers[reader] for reader in meant if reader in graph.readers]
        if not found:
            raise OptionError(
                f"There is no reader {given!r:.40} in a model of {graph}. Readers are named like "
                "logits, m0 and a1.h0<q>."
            )
        columns += found
    return columns


def _scores(batch: Batch, readers: list[int]) -> Scores:
    layers, components = batch.experiment.shape
    changes = torch.zeros(len(batch.cases), layers * components, dtype=torch.float64)
    for run in edge_passes(batch):
        nothing = torch.zeros(run.graph.is_edge.shape)
        before = batch.metric(run.logits(nothing), run.cases)
        feeding = run.graph.is_edge[:, max(readers)].sum()
        for source in range(1, feeding):  # the first is the input
            cut = nothing.clone()
            cut[source, readers] = 1
            after = batch.metric(run.logits(cut), run.cases)
            changes[run.cases, source - 1] = (after - before).cpu().double()
    return changes.view(-1, 1, layers, components) * batch.experiment.direction
