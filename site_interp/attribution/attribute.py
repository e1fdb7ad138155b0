"""Scoring every head and MLP, by any of the methods.

1. `Setup` turns the arguments into an `Experiment`: the pairs as tokens, the metric, the ablation.
2. The clean and the corrupt prompts are run as they are, to see that the behaviour is there.
3. The method scores each component, batch by batch of pairs (`estimates.py`, `gates.py`).
4. The highest components are patched, for their exact effects.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Batch, Experiment
from site_interp.attribution.estimates import WHOLE_PROMPT, Scores, Table, by_gradient, by_patching
from site_interp.attribution.gates import by_gates
from site_interp.attribution.positions import Position, with_marks
from site_interp.attribution.result import Attribution, component_frame
from site_interp.attribution.setup import Setup, unpatched_runs, warn_if_all_zero, warn_if_unsuited
from site_interp.data.prompts import TemplateLike
from site_interp.edits.injection import highest
from site_interp.edits.interventions import Intervention
from site_interp.engine.jobs import running
from site_interp.engine.metrics import Metric, require_finite
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError, require_choice, require_count
from site_interp.progress import progress_bar

METHODS = ("patch", "gradient", "integrated", "gates")

SHOWN_HEADS = 10

Chosen = Bool[Tensor, "layer component"]


def attribute(
    model: TransformerBridge,
    pairs: Any,
    *,
    method: str | None = None,
    metric: str | Metric | None = None,
    ablation: str = "resample",
    direction: str = "noising",
    by_position: bool | str = False,
    edit: Intervention | None = None,
    points: int = 3,
    candidates: int | None = None,
    steps: int = 100,
    limit: int | None = None,
    n_shots: int | None = None,
    seed: int = 0,
    template: TemplateLike | None = None,
    bos: bool | None = None,
    check: bool = True,
    allow_other_model: bool = False,
    token_budget: int | None = None,
    progress: bool = True,
) -> Attribution:
    """Rank heads and MLPs by how much they matter, and give the top ones' exact effects.

        found = attribute(model, load_pairs("ioi"))
        found.top(10)

    It first warns if the model does not show the behaviour, or if the corrupt prompts keep it.

    Args:
        pairs: From `load_pairs`, or anything that it takes. Or a `Task`, whose validation items are
            asked with `n_shots` demonstrations; the corrupt prompts have their answers shuffled.
        method: `patch` gives the exact effect: how much worse the metric gets when one component
            is replaced. `gradient` is its first-order estimate. `integrated` averages that
            gradient over `points` runs in which all components are replaced together, which ranks
            well but is another quantity. `gates` learns a ranking in so many `steps`. The default
            is `integrated`, but `patch` under zero ablation, where `integrated` fails.
        candidates: Patch so many of the highest components, for `effects`. By default the ten
            highest heads, and the MLPs that rank among them.
        metric: `logit_diff`, the default where there are wrong answers; `nll`, the default
            elsewhere; or `kl` from the clean run. Or `f(logits, targets)`, which gives a value for
            each pair where higher is better. Pairs reach it in any order. It may also take `wrong`
            (tokens), `plain` (the clean run's logits) and `examples` (the pairs).
        ablation: `resample` takes the corrupt run's value, `mean` the clean runs' mean, `zero` 0.
        direction: `denoising` runs the corrupt prompt with the clean value, and scores the gain.
        by_position: Also score each position by itself: all of them where the prompts have one
            length, and else those that the pairs name. `"named"` always takes the named ones.
        edit: Run under it. With no corrupt prompts, the corrupt run is the one without the edit,
            so the scores say which components the edit works through.
        limit: Use only the first pairs. By default all, or 50 items of a task.
        n_shots: By default 10, or none with an edit.
        template: For a task. By default the edit's.
        bos: Whether prompts start with that token. By default the tokenizer decides.
        check: False leaves out those warnings about the behaviour.
    """
    if method is None and ablation == "zero":
        method = "gradient" if candidates else "patch"
    if method is None:
        method = "integrated"
    require_choice("method", method, METHODS)
    warn_if_unsuited(method, ablation)
    if by_position not in (True, False, "named"):
        raise OptionError(f'by_position must be True, False or "named", not {by_position!r:.40}.')
    require_count("points", points)
    require_count("candidates", candidates, 0, optional=True)
    require_count("steps", steps, 2)
    if candidates and method == "patch":
        raise OptionError("candidates is for the other methods: patch is exact already.")
    if method == "gradient" and metric == "kl" and direction == "noising":
        raise OptionError("kl has no gradient at the clean run. Choose another method or metric.")
    if method == "gates" and by_position:
        raise OptionError("gates gives no scores by position. Choose another method.")
    setup = Setup(
        metric=metric,
        ablation=ablation,
        direction=direction,
        edit=edit,
        limit=limit,
        n_shots=n_shots,
        seed=seed,
        template=template,
        bos=bos,
        allow_other_model=allow_other_model,
    )
    with running(model, token_budget, progress):
        experiment, listed = setup.experiment(model, pairs)
        prompter = setup.prompter(model, pairs)
        positions: list[Position] = []
        if by_position:
            experiment, positions = with_marks(experiment, listed, prompter, by_position == "named")
        n_positions = len(positions)
        runs = unpatched_runs(model, experiment, listed, check)
        if method == "gates":
            scores, errors = by_gates(model, experiment, steps, seed)
        elif method == "patch":
            everything = torch.ones(experiment.shape, dtype=torch.bool)
            scores, errors = _effects(model, experiment, everything, n_positions)
        else:
            points = 0 if method == "gradient" else points  # with none, it is read at the base run
            scores, errors = over_pairs(
                model, experiment, "Estimating", by_gradient, points, n_positions
            )
        if method == "patch":
            effects, effect_errors = scores, errors
        elif candidates is None:
            chosen = _down_to_head(scores[WHOLE_PROMPT], SHOWN_HEADS)
            effects, effect_errors = _effects(model, experiment, chosen, 0, n_places=len(scores))
        else:
            chosen = highest(scores[WHOLE_PROMPT].abs(), candidates).bool()
            effects, effect_errors = _effects(model, experiment, chosen, n_positions)

    if method != "gates":
        warn_if_all_zero(scores, runs)
    tables = scores, errors, effects, effect_errors
    found = Attribution._of(tables, method, experiment, runs, setup, prompter)
    if not by_position:
        return found
    return dataclasses.replace(found, by_position=_position_frame(positions, *tables))


def with_effects(
    model: TransformerBridge, pairs: Any, found: Attribution, heads: int, **engine: Any
) -> Attribution:
    """The attribution, with the exact effects of its highest `heads` and of MLPs among them."""
    lacking = _down_to_head(found.scores, heads) & ~found.patched
    if not lacking.any():
        return found
    with running(model, **engine):
        effects, errors = _effects(model, found.setup.experiment(model, pairs)[0], lacking, 0)
    return dataclasses.replace(
        found,
        effects=effects[WHOLE_PROMPT].where(lacking, found.effects),
        effect_errors=errors[WHOLE_PROMPT].where(lacking, found.effect_errors),
    )


def _position_frame(positions: list[Position], *tables: Table) -> pd.DataFrame:
    frames = [component_frame(*(table[1 + i] for table in tables)) for i in range(len(positions))]
    frame = pd.concat(frames, keys=positions, names=["position", "token"])
    return frame.reset_index(["position", "token"]).reset_index(drop=True)


def _down_to_head(scores: Float[Tensor, "layer component"], heads: int) -> Chosen:
    """The highest components, as far down as holds so many heads."""
    is_head = torch.ones_like(scores, dtype=torch.bool)
    is_head[:, -1] = False
    order = scores.abs().flatten().argsort(descending=True, stable=True)
    heads_above = is_head.flatten()[order].cumsum(0) - is_head.flatten()[order].long()
    return highest(scores.abs(), int((heads_above < heads).sum())).bool()


def _effects(
    model: TransformerBridge,
    experiment: Experiment,
    chosen: Chosen,
    n_positions: int,
    n_places: int | None = None,
) -> tuple[Table, Table]:
    """Exact effects and their errors, in tables of so many `places`. NaN where not patched."""
    tables = torch.full((2, n_places or 1 + n_positions, *chosen.shape), math.nan)
    if chosen.any():
        found = over_pairs(model, experiment, "Patching", by_patching, chosen, n_positions)
        tables[:, : 1 + n_positions] = torch.stack(found).where(chosen, math.nan)
    return tables[0], tables[1]


@within_memory
def over_pairs(
    model: TransformerBridge,
    experiment: Experiment,
    label: str,
    score: Callable[..., Scores],
    *args: Any,
) -> tuple[Table, Table]:
    with progress_bar(label, len(experiment.cases), "pair") as bar:

        def scored(batch: Batch) -> Scores:
            found = score(batch, *args)
            bar.update(len(batch.cases))
            return found

        return _mean_and_error(map(scored, experiment.batches()))


def _mean_and_error(parts: Iterable[Scores]) -> tuple[Table, Table]:
    """From running sums, so that no pair's scores are kept."""
    count = 0
    total = squares = torch.zeros((), dtype=torch.float64)
    for part in parts:
        count += len(part)
        total = total + part.sum(0)
        squares = squares + part.square().sum(0)
    mean = require_finite(total / count)
    variance = (squares / count - mean.square()).clamp(min=0) / (count - 1)
    return mean.float(), variance.sqrt().float()
