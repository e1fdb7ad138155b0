"""Replacing whole sets of heads: to test a ranking, or to see what the model then answers."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Experiment
from site_interp.attribution.circuit import Circuit, EdgeScores
from site_interp.attribution.circuit_evaluation import edge_curve
from site_interp.attribution.result import Attribution, example_frame
from site_interp.attribution.setup import Setup
from site_interp.data.prompts import without_replacement
from site_interp.edits.injection import highest
from site_interp.engine.jobs import running
from site_interp.engine.metrics import require_finite
from site_interp.engine.token_budget import within_memory
from site_interp.errors import (
    ModelMismatchError,
    OptionError,
    TaskError,
    require_count,
)
from site_interp.progress import progress_bar

HeadSets = Bool[Tensor, "set layer head"]


def faithfulness(
    model: TransformerBridge,
    pairs: Any,
    ranking: Attribution | EdgeScores | Float[Tensor, "layer head"],
    *,
    ks: Iterable[int] | None = None,
    draws: int = 0,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """How much of the behaviour the top `k` heads keep, when all other heads are replaced.

        faithfulness(model, held_out_pairs, found, draws=3)

    The clean prompts are run, and the MLPs are left to compute. `faithfulness` is
    (`metric` − none) / (all − none). It can pass 1, because some heads work against the answer.

    With scores of edges, `k` counts edges and all others are cut, those of MLPs too. The result
    then also has `kl`, and the standard errors `error` and `kl_error`.

    Args:
        ranking: An attribution, scores of edges, or your own [layer, head] scores. Absolute
            values count.
        ks: By default none, all, and about ten sizes between. For edges, MIB's ten sizes.
        draws: Add `random`, the mean faithfulness of so many random rankings.
        options: metric, ablation, edit and the other options of `attribute` that say what is run.
            By default they are the attribution's, but for `limit`.
    """
    require_count("draws", draws, 0)
    if ks is not None and not isinstance(ks, Iterable):
        raise OptionError(f"ks must be a list of sizes, not {ks!r}.")
    if isinstance(ranking, Circuit):
        raise OptionError("Give circuit.ranking for its curve, or test it with evaluate_circuit.")
    if isinstance(ranking, EdgeScores):
        with running(model, token_budget, progress):
            return edge_curve(model, pairs, ranking, ks, draws, options)
    start = ranking.setup if isinstance(ranking, Attribution) else Setup()
    setup = start.for_test(pairs, options, "faithfulness")
    with running(model, token_budget, progress):
        scores = head_scores(model, ranking)
        total = scores.numel()
        asked = _sizes(total) if ks is None else list(ks)
        for k in asked:
            require_count("Each of ks", k, 0)
            if k > total:
                raise OptionError(f"ks holds {k}, but there are only {total} heads.")
        orders = (
            without_replacement(total, total, setup.seed, f"ranking/{i}") for i in range(draws)
        )
        rankings = [scores.abs(), *(torch.tensor(order).view(scores.shape) for order in orders)]
        replaced = [highest(scores, k) == 0 for k in (0, total)]
        replaced += [highest(ranks, k) == 0 for ranks in rankings for k in asked]
        distinct, which = torch.stack(replaced).unique(dim=0, return_inverse=True)
        means = _mean_metric(model, setup.experiment(model, pairs)[0], distinct)[which]
    none, everything = means[:2].tolist()
    if abs(everything - none) <= 1e-5 * max(abs(everything), 1):
        raise TaskError(
            "Replacing every head does not change the metric, so there is none to keep."
        )
    metric = means[2:].view(len(rankings), len(asked))
    kept = (metric - none) / (everything - none) + 0.0  # which turns −0 into 0
    frame = pd.DataFrame({"k": asked, "faithfulness": kept[0].numpy(), "metric": metric[0].numpy()})
    return frame.assign(random=kept[1:].mean(0).numpy()) if draws else frame


@within_memory
def ablated_answers(
    model: TransformerBridge,
    pairs: Any,
    setup: Setup,
    heads: Bool[Tensor, "layer head"],
    limit: int,
) -> pd.DataFrame:
    """For the first pairs: the clean run's `metric` and likeliest `token`, and both `_ablated`."""
    with running(model):
        experiment, _ = dataclasses.replace(setup, direction="noising").experiment(model, pairs)
        masks = torch.zeros(2, *experiment.shape, dtype=torch.bool)
        masks[1, :, :-1] = heads
        metrics = []
        tokens = []
        for batch in experiment.batches(experiment.cases[:limit]):
            metrics.append(batch.patched(masks))
            tokens.append(batch.patched(masks, read=lambda logits, _: logits.argmax(-1)))
    prompter = setup.prompter(model, pairs)
    frame = example_frame(experiment.cases[:limit], prompter)[["clean", "answer"]]
    for variant, suffix in enumerate(("", "_ablated")):
        frame[f"metric{suffix}"] = torch.cat(metrics, 1)[variant].numpy()
        frame[f"token{suffix}"] = prompter.pieces(torch.cat(tokens, 1)[variant].long().tolist())
    return frame


@within_memory
def _mean_metric(model: TransformerBridge, experiment: Experiment, replaced: HeadSets) -> Tensor:
    masks = torch.cat([replaced, torch.zeros_like(replaced[..., :1])], dim=2)
    total = torch.zeros(len(masks), dtype=torch.float64)
    with progress_bar("Faithfulness", len(experiment.cases), "pair") as bar:
        for batch in experiment.batches():
            total += batch.patched(masks).sum(1)
            bar.update(len(batch.cases))
    return require_finite(total / len(experiment.cases))


def head_scores(model: TransformerBridge, ranking: Any) -> Float[Tensor, "layer head"]:
    try:
        scores = torch.as_tensor(getattr(ranking, "heads", ranking)).detach().cpu().float()
    except (TypeError, ValueError, RuntimeError):
        raise OptionError(
            "ranking must be an attribution, scores of edges, or scores as [layer, head]."
        ) from None
    shape = [model.cfg.n_layers, model.cfg.n_heads]
    if list(scores.shape) != shape:
        raise ModelMismatchError(
            f"The scores have shape {list(scores.shape)}, and the heads {shape}."
        )
    if scores.isnan().any():
        raise OptionError("The scores hold NaN.")
    return scores


def _sizes(total: int) -> list[int]:
    shares = (0, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 1)
    return sorted({round(share * total) for share in shares})
