"""Scores that are learned, as gates between each component's two values.

Each step draws a budget k. The gates are sigmoid(score − τ), with τ such that they sum to k. An
open gate gives the component its clean value, and a shut one its corrupt or ablated value. The loss
is how far the metric then lies from the clean run's, so a head that works against the answer counts
too. Since k is new at each step, one fit ranks the components for every size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Batch, BatchPass, Experiment
from site_interp.attribution.estimates import Table, differentiable
from site_interp.data.prompts import uniforms, without_replacement
from site_interp.engine.optimize import Params, optimize_hooks
from site_interp.engine.token_budget import within_memory
from site_interp.errors import TaskError
from site_interp.methods.gates import gates_summing_to
from site_interp.models.hook_points import NamedHook

_PAIRS_A_STEP = 8
_RATE = 0.1
_STRETCHES = 10


class _Part(NamedTuple):
    batch: Batch
    one_pass: BatchPass
    budget: float
    wanted: Float[Tensor, " case"]


@within_memory
def by_gates(
    model: TransformerBridge, experiment: Experiment, steps: int, seed: int
) -> tuple[Table, Table]:
    """The scores, of which the lowest is 0, and their standard errors.

    A score is the sum of its moves over ten stretches of the fit. Each stretch drew its own pairs,
    so the error is that of such a sum.
    """
    layers, components = experiment.shape
    require_difference(experiment)

    def parts(step: int) -> Iterator[_Part]:
        name = f"gates/step/{step}"
        budget = (layers * components - 1) ** uniforms(1, seed, f"{name}/k")[0]
        for batch, numbers in draw(name):
            yield from _parts(batch, numbers, budget)

    def hooks(params: Params, part: _Part) -> list[NamedHook]:
        gates = gates_summing_to(params["scores"][None], part.budget)[0]
        replaced = 1 - gates if experiment.base == "clean" else gates
        return part.one_pass.edit_hooks + part.batch.blending_hooks(part.one_pass, replaced[None])

    def loss(model: Any, part: _Part) -> Tensor:
        ended = part.one_pass.reading.items
        values = differentiable(part.batch.metric(part.one_pass.reading.logits().float(), ended))
        return (values - part.wanted[ended]).abs().sum() / _PAIRS_A_STEP

    with drawn_batches(experiment, _PAIRS_A_STEP, seed) as draw:
        fitted = optimize_hooks(
            model,
            params={"scores": torch.zeros(layers, components)},
            hooks=hooks,
            batches=range(steps),
            sub_batches=parts,
            loss=loss,
            steps=steps,
            lr=_RATE,
            checkpoint_every=math.ceil(steps / _STRETCHES),
        )
    path = torch.stack([params["scores"] for params in fitted.checkpoints.values()])
    moves = path.diff(dim=0)
    spread = (moves - moves.mean(0)).square().sum(0) * len(moves) / (len(moves) - 1)
    errors = spread.sqrt() if len(experiment.cases) > 1 else spread * math.nan
    scores = path[-1] - path[-1].min()
    return scores[None], errors[None]


def _parts(batch: Batch, numbers: Sequence[int], budget: float) -> Iterator[_Part]:
    batch.prepare()
    wanted = batch.metric(batch.clean_logits, range(len(batch.cases)))
    for one_pass in batch.passes(batch.base, numbers, gradients=True):
        yield _Part(batch, one_pass, budget, wanted)


@contextmanager
def drawn_batches(
    experiment: Experiment, size: int, seed: int
) -> Iterator[Callable[[str], Iterator[tuple[Batch, Sequence[int]]]]]:
    """A function that draws so many pairs for a step, as batches and the pairs' numbers in each.

    The token budget decides how they are batched, and never which they are. Where all the pairs
    fit into one batch, that one is kept.
    """
    count = len(experiment.cases)

    def draw(step: str) -> Iterator[tuple[Batch, Sequence[int]]]:
        numbers = without_replacement(count, min(count, size), seed, step)
        if only_batch is not None:
            yield only_batch, numbers
            return
        for batch in experiment.batches([experiment.cases[i] for i in numbers]):
            yield batch, range(len(batch.cases))

    with closing(experiment.batches()) as batches:
        only_batch = next(batches) if experiment.fits_one_batch else None
        yield draw


def require_difference(experiment: Experiment) -> None:
    if _nothing_differs(experiment):
        raise TaskError("What replaces each component is what it had, so there is nothing to fit.")


def _nothing_differs(experiment: Experiment) -> bool:
    if experiment.ablation == "mean":
        return len({case.clean for case in experiment.cases}) == 1
    one_model = experiment.edits["clean"] is experiment.edits["corrupt"]
    same = all(case.clean == case.corrupt for case in experiment.cases)
    return experiment.ablation == "resample" and one_model and same
