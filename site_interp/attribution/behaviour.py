"""Checks that pairs are informative: clean runs must show the behaviour, and corrupt runs not."""

import inspect
import itertools
import traceback
import warnings

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Batch
from site_interp.attribution.batch_pass import Outcome
from site_interp.attribution.experiment import Experiment
from site_interp.engine.metrics import require_finite
from site_interp.engine.pair_metrics import behaviour
from site_interp.engine.token_budget import within_memory
from site_interp.errors import TaskError, TaskWarning, require_choice

# The model shows a behaviour if the answer beats the wrong answer in the first share of the pairs.
# Without wrong answers, the answer must be the likeliest token in the second share.
_BEATS_WRONG = 0.7
_BEATS_ALL = 0.3


@within_memory
def unpatched_runs(model: TransformerBridge, experiment: Experiment, check: bool) -> pd.DataFrame:
    """Return a row for each pair, with the metric on its `clean` and its `corrupt` run.

    The other columns are `pair`, and `shown`, which says whether the clean run shows the behaviour.
    With `check`, warn if the model does not show the behaviour, or if the corrupt prompts keep it.
    """
    has_wrong = all(case.wrongs for case in experiment.cases)
    found: dict[str, list[Tensor]] = {"clean": [], "corrupt": []}
    for batch in experiment.batches():
        for side, run in ((batch.base, batch.own), (batch.other_side, batch.other)):
            if run:
                found[side].append(_judged(batch, run.outcome, has_wrong))
    runs = {side: require_finite(torch.cat(parts, 1)) for side, parts in found.items() if parts}
    if check and experiment.cases[0].answers:
        _warn_of(runs, experiment, has_wrong)
    columns = {side: values[0].numpy() for side, values in runs.items()}
    shown = runs["clean"][2].bool().numpy()
    return pd.DataFrame({"pair": experiment.pairs.places, **columns, "shown": shown})


def _judged(batch: Batch, outcome: Outcome, has_wrong: bool) -> Float[Tensor, "3 case"]:
    """Return the metric, how strongly each run gives its answer, and whether it does."""
    strength, shown = behaviour(outcome.logits, batch.cases, has_wrong)
    if batch.experiment.metric.reads_whole_answers:
        strength = outcome.answers if has_wrong else outcome.answers.exp()
        shown = (strength > 0).float() if has_wrong else shown
    return torch.stack([batch.metric(outcome), strength, shown]).cpu()


def _warn_of(runs: dict[str, Tensor], experiment: Experiment, has_wrong: bool) -> None:
    pairs = experiment.pairs
    _, strength, shown = runs["clean"]
    if shown.mean() < (_BEATS_WRONG if has_wrong else _BEATS_ALL):
        how = "beats the wrong answer" if has_wrong else "is the likeliest token"
        warn(
            f"{pairs.name}: the model hardly shows this behaviour. The answer {how} in "
            f"{shown.mean():.0%} of the clean runs, and not in {pairs.named(_where(shown == 0))}. "
            "The scores may measure noise."
        )
    if "corrupt" in runs and 0 < strength.mean() < 2 * runs["corrupt"][1].mean():
        left = runs["corrupt"][1]
        what = "logit difference" if has_wrong else "answer's probability"
        warn(
            f"{pairs.name}: the corrupt runs do not remove the behaviour. The {what} is "
            f"{strength.mean():.3g} on clean runs and {left.mean():.3g} on corrupt ones, and over "
            f"half is left in {pairs.named(_where(2 * left > strength))}. Heads that do the same "
            "on both prompts will score zero."
        )


def warn_if_all_zero(scores: Tensor, runs: pd.DataFrame) -> None:
    """Warn of scores that are nothing but rounding, since those would still give a ranking."""
    if scores.abs().max() <= 1e-6 * max(1, runs["clean"].abs().mean()):
        warn(
            "Every score is zero, so their order means nothing. Either what replaces a component "
            "is what it had (the same prompt twice, the mean of one pair, an edit of generated "
            "tokens), or the metric is flat where its gradient was read."
        )


def warn_if_unsuited(method: str, ablation: str) -> None:
    if (method, ablation) == ("integrated", "zero"):
        warn(
            "integrated shrinks all components at once, which the model's norms then undo. Its "
            "scores under zero ablation can be far off: use patch or gradient."
        )


def gradient_method(method: str | None, ablation: str) -> str:
    """Check a method that must read gradients, or else choose the one that suits the ablation."""
    if method is None:
        return "gradient" if ablation == "zero" else "integrated"
    require_choice("method", method, ("integrated", "gradient"))
    warn_if_unsuited(method, ablation)
    return method


def require_difference(experiment: Experiment) -> None:
    """Refuse a fit in which every replacement equals the value that it replaces."""
    if experiment.ablation == "mean":
        nothing_differs = len({case.clean for case in experiment.cases}) == 1
    else:
        one_model = experiment.edits["clean"] is experiment.edits["corrupt"]
        same = all(case.clean == case.corrupt for case in experiment.cases)
        nothing_differs = experiment.ablation == "resample" and one_model and same
    if nothing_differs:
        raise TaskError(
            "What replaces each component is what it had, so there is nothing to fit. Give corrupt "
            "prompts that differ from the clean ones."
        )


def _where(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()


def warn(message: str) -> None:
    """Give a `TaskWarning` that points at the user's own line."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    ours = itertools.takewhile(lambda module: module.startswith("site_interp."), modules)
    warnings.warn(message, TaskWarning, stacklevel=1 + len(list(ours)))
