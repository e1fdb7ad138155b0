"""Find, from pairs alone, which heads act at which token, what they read and whom they feed.

A *node* is a head at one part of the prompt. A set of nodes runs with every other head, at every
other part, replaced. The MLPs are left to compute.

1. `attribute_attention` scores each node, and says what it reads.
2. Gates learn a ranking of the nodes (`ranking_fit.py`), and the top nodes are kept.
3. Nodes that run at the same part, read the same part and have the same sign form a *group*.
4. The edge scores from one group into another add up to a *link* (`links.py`).
5. The set is tested on pairs that played no part in any of that.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.ablation import run_head_sets
from site_interp.attribution.attention import POINTS, attention_cells, strongest_cells
from site_interp.attribution.attention_cells import hooks_with_values
from site_interp.attribution.batch_pass import BatchPass
from site_interp.attribution.behaviour import require_difference, unpatched_runs, warn_if_all_zero
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.explanation import Explanation
from site_interp.attribution.links import links_between
from site_interp.attribution.patching import blending_hooks
from site_interp.attribution.positions import texts_of_parts
from site_interp.attribution.ranking_fit import Gated, Gates, Schedule, fit_ranking
from site_interp.attribution.result import example_frame
from site_interp.attribution.runs import Runs, keeps_behaviour, sizes_up_to, smallest_size
from site_interp.attribution.setup import Setup
from site_interp.data.held_out import split_numbers
from site_interp.data.prompts import without_replacement
from site_interp.data.task import Task
from site_interp.engine.jobs import running
from site_interp.errors import OptionError, TaskError, require_count
from site_interp.settings import EXPLAIN_STEPS

Nodes = Bool[Tensor, "part layer head"]
_FEWEST_PAIRS = 4
_MOST_TESTED = 64
_SCORED_PAIRS = 48
_SIZING_PAIRS = 64
_FEW_PAIRS = 24  # for the links, and for the units of the loss
_BUDGETS = (12, 80)  # the fewest and the most nodes that the fit trains
_MOST_KL = 0.16  # nats, at the default size
# Nodes are fewer and larger than edges. Holding the metric as hard would cost them much KL.
_WEIGHTS: dict[str, Any] = {"miss_weight": 0.05, "push_weight": 0.3}
_READABLE = 40  # nodes, where no small set keeps the behaviour
_LARGE = 0.1  # of the highest score: a node above this is listed if the set leaves it out


def explain(
    model: TransformerBridge,
    pairs: Any,
    *,
    size: int | None = None,
    steps: int = EXPLAIN_STEPS,
    draws: int = 3,
    check: bool = True,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Explanation:
    """Find a small set of heads at parts of the prompt that does the job, and group and link them.

        story = explain(model, load_pairs("ioi"))
        print(story)

    A third of the pairs, and at most 64, is held out for the tests. A task is explained on its
    validation items, and tested on its test items.

    Args:
        pairs: Pairs or a task, as for `attribute`.
        size: The number of nodes, where a node is a head at one part. Without it, you get the
            smallest top set of the ranking that keeps the behaviour on the pairs of the fit, less
            any small groups that it can do without. A set keeps the behaviour if its faithfulness
            is within 0.15 of 1, and its KL is at most 0.16 and at most 0.15 of the empty set's. If
            no set of up to 80 nodes does, the result has 40 nodes and says so.
        steps: The steps of the fit. Each takes four pairs.
        draws: How many random sets of the same size are tested beside it.
        options: `metric`, `ablation`, `edit` and the other options of `attribute` that say what is
            run.
    """
    setup = Setup().for_circuit(pairs, options, "explain")
    require_count("size", size, optional=True)
    require_count("steps", steps)
    require_count("draws", draws, 0)
    with running(model, token_budget, progress):
        with setup.experiment(model, pairs, hooks_with_values, reads_all_logits=True) as whole:
            require_difference(whole)
            fitted, tested = _split(whole, pairs, setup)
            parts = whole.parts()
            possible = _possible_nodes(fitted, parts)
            if size is not None and size > possible.sum():
                raise OptionError(
                    f"size is {size}, but there are only {int(possible.sum())} nodes."
                )
            runs = unpatched_runs(model, fitted, check)
            sample = fitted.sample(_SCORED_PAIRS, setup.seed)
            cells = attention_cells(sample, 0 if setup.ablation == "zero" else POINTS)
            warn_if_all_zero(torch.tensor(cells["score"].to_numpy()), runs)
            nodes = _node_frame(cells, parts, possible)
            order = _learned_order(fitted, parts, possible, nodes, size, steps, setup.seed)
            sets = partial(_top_nodes, possible, order)
            sizing = fitted.sample(_SIZING_PAIRS, setup.seed)
            chosen = size or _chosen_size(sizing, parts, sets, len(order))
            ranked = nodes.iloc[order].reset_index(drop=True)
            count = chosen or min(_READABLE, len(order))
            large = _LARGE * ranked["score"].abs().max()
            heads = _grouped(ranked[:count])
            if chosen and not size:
                heads = _without_idle_groups(sizing, parts, possible, heads, large)
        with tested:
            test_runs = _tested(tested, parts, possible, heads, draws, setup.seed)
        linked = fitted.sample(_FEW_PAIRS, setup.seed)
        links, no_links = links_between(linked, setup, heads, parts)

    left_out = ranked[count:]
    left_out = left_out[left_out["score"].abs() >= large]
    tests = test_runs.tests("explanation", "set", draws)
    own = tests.iloc[0]
    return Explanation(
        heads=heads,
        groups=_groups_frame(heads, test_runs),
        links=links,
        faithfulness=own["faithfulness"],
        faithfulness_error=own["error"],
        kl=own["kl"],
        kl_error=own["kl_error"],
        tests=tests,
        left_out=left_out.sort_values("score", key=abs, ascending=False, ignore_index=True),
        cells=cells.merge(heads[["name", "at"]]),
        parts=texts_of_parts(whole),
        examples=example_frame(tested.cases[:1], whole.prompter),
        metric=whole.metric.name,
        n=test_runs.n,
        n_fitted=len(fitted.cases),
        size_rule="given" if size else "smallest" if chosen else "readable",
        notes=tuple(filter(None, [no_links, whole.rounding])),
    )


def _split(whole: Experiment, source: Any, setup: Setup) -> tuple[Experiment, Experiment]:
    """Return the experiment to fit on, and the experiment to test on."""
    if isinstance(source, Task):
        return whole, setup.experiment(whole.model, source, held_out=True, reads_all_logits=True)
    if len(whole.cases) < _FEWEST_PAIRS:
        raise TaskError(
            f"{whole.pairs.name} has {len(whole.cases)} pairs. Finding an explanation on some, and "
            "testing it on others, takes four at the least."
        )
    count = min(len(whole.cases) // 3, _MOST_TESTED)
    fitted, tested = split_numbers(whole.pairs, count, setup.seed)
    return whole.at(fitted), whole.at(tested)


def _possible_nodes(experiment: Experiment, parts: Sequence[str]) -> Nodes:
    """Tell which nodes can matter: those at a part that some replaceable token belongs to."""
    found = np.zeros(len(parts), dtype=bool)
    for batch in experiment.batches():
        found[batch.tokens.parts(parts)[batch.may_differ & (batch.source_rows >= 0)]] = True
    layers, components = experiment.shape
    return torch.from_numpy(found)[:, None, None].expand(-1, layers, components - 1)


def _node_frame(cells: pd.DataFrame, parts: Sequence[str], possible: Nodes) -> pd.DataFrame:
    """Return a row for each possible node, in order, with its score and what it reads."""
    strongest = strongest_cells(cells, ["name", "at"]).drop(columns=["score", "error"])
    part, layer, head = possible.nonzero().T.numpy()
    nodes = pd.DataFrame({"layer": layer, "head": head, "at": np.array(parts)[part]})
    nodes = nodes.merge(strongest.rename(columns={"total": "score"}), how="left")
    nodes["name"] = "L" + nodes["layer"].astype(str) + "H" + nodes["head"].astype(str)
    nodes = nodes.fillna({"reads": nodes["at"], "score": 0.0, "attention": 0.0})
    return nodes[["name", "layer", "head", "at", "reads", "score", "attention"]]


def _learned_order(
    experiment: Experiment,
    parts: Sequence[str],
    possible: Nodes,
    nodes: pd.DataFrame,
    size: int | None,
    steps: int,
    seed: int,
) -> list[int]:
    """Rank the possible nodes by gates, and return their numbers, the highest first."""
    model = experiment.model
    layers, components = experiment.shape
    members = torch.eye(len(parts))[:, possible[:, 0, 0]]

    def gating(one_pass: BatchPass, gates: Gates, budget: float) -> Gated:
        at = members[one_pass.sequences.parts(parts)[one_pass.token]].to(gates.device)
        replaced = 1 - (at @ gates.view(members.shape[1], -1)).view(-1, layers, components - 1)
        hooks = blending_hooks(one_pass, torch.nn.functional.pad(replaced, (0, 1)), used=only_heads)
        return Gated(hooks, one_pass.trimmed())

    only_heads = (torch.arange(components) < components - 1).expand(layers, -1)
    most = min(max(_BUDGETS[1], 2 * (size or 0)), len(nodes) / 2)
    schedule = Schedule(steps, min(_BUDGETS[0], size or most, most / 4), most, seed, **_WEIGHTS)
    extremes = run_head_sets(model, experiment.sample(_FEW_PAIRS, seed), {})
    first = torch.tensor(nodes["score"].abs().to_numpy())
    scores = fit_ranking(model, experiment, first, gating, schedule, extremes)
    return scores.argsort(descending=True, stable=True).tolist()


def _top_nodes(possible: Nodes, order: Sequence[int], size: int) -> Nodes:
    chosen = torch.zeros(len(order), dtype=torch.bool)
    chosen[list(order[:size])] = True
    return torch.zeros(possible.shape, dtype=torch.bool).masked_scatter(possible, chosen)


def _chosen_size(experiment: Experiment, parts: Sequence[str], sets: Any, total: int) -> int | None:
    def run_size(size: int) -> Runs:
        return run_head_sets(experiment.model, experiment, {size: sets(size)}, parts, "Sizing")

    return smallest_size(run_size, sizes_up_to(min(_BUDGETS[1], total), 2**0.125), _MOST_KL)


def _without_idle_groups(
    experiment: Experiment, parts: Sequence[str], possible: Nodes, heads: pd.DataFrame, large: float
) -> pd.DataFrame:
    """Drop each group with a small score that the set can do without, the smallest first."""
    scores = heads.groupby("group")["score"].sum().abs().sort_values()
    for group in scores.index[scores < large]:
        rest = heads[heads["group"] != group]
        sets = {group: _set_of(possible, parts, rest)}
        runs = run_head_sets(experiment.model, experiment, sets, parts, "Pruning")
        if keeps_behaviour(runs, group, _MOST_KL):
            heads = rest
    return _grouped(heads)


def _set_of(possible: Nodes, parts: Sequence[str], rows: pd.DataFrame) -> Nodes:
    nodes = torch.zeros(possible.shape, dtype=torch.bool)
    nodes[list(map(parts.index, rows["at"])), list(rows["layer"]), list(rows["head"])] = True
    return nodes


def _grouped(nodes: pd.DataFrame) -> pd.DataFrame:
    """Number the groups from 1, by their mean layer, and sort the nodes by group."""
    keys = [nodes["at"], nodes["reads"], nodes["score"] < 0]
    depth = nodes.groupby(keys)["layer"].transform("mean")
    first = nodes.assign(number=range(len(nodes))).groupby(keys)["number"].transform("min")
    ordered = nodes.assign(depth=depth, first=first).sort_values(
        ["depth", "first", "layer", "head"]
    )
    ordered["group"] = 1 + pd.factorize(ordered["first"])[0]
    columns = ["name", "layer", "head", "at", "reads", "score", "group", "attention"]
    return ordered[columns].reset_index(drop=True)


def _tested(
    experiment: Experiment,
    parts: Sequence[str],
    possible: Nodes,
    heads: pd.DataFrame,
    draws: int,
    seed: int,
) -> Runs:
    """Run the set, its knock-out, random sets, and the set without each group."""
    # The test's prompts may have a part that those of the fit lack. No node lies there.
    parts = [*parts, *(part for part in experiment.parts() if part not in parts)]
    possible = torch.nn.functional.pad(possible, (0, 0, 0, 0, 0, len(parts) - len(possible)))

    set_of = partial(_set_of, possible, parts)
    sets: dict[Any, Nodes] = {"explanation": set_of(heads), "knocked out": ~set_of(heads)}
    for draw in range(draws):
        order = without_replacement(int(possible.sum()), int(possible.sum()), seed, f"nodes/{draw}")
        sets["random set", draw] = _top_nodes(possible, order, len(heads))
        sets["random knocked out", draw] = ~sets["random set", draw]
    sets |= {group: set_of(heads[heads["group"] != group]) for group in heads["group"].unique()}
    return run_head_sets(experiment.model, experiment, sets, parts, "Testing")


def _groups_frame(heads: pd.DataFrame, runs: Runs) -> pd.DataFrame:
    rows = []
    for group, own in heads.groupby("group"):
        about = {"group": group, "at": own["at"].iloc[0], "reads": own["reads"].iloc[0]}
        about |= {"heads": " ".join(own["name"]), "score": own["score"].sum()}
        rows.append(about | runs.lost("explanation", group))
    return pd.DataFrame(rows)
