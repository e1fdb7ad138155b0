"""From a user's arguments to an experiment, and whether its pairs can show anything."""

import dataclasses
import inspect
import itertools
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.batch import Experiment, Values
from site_interp.data.pairs import Pairs
from site_interp.data.prompts import Template, TemplateLike
from site_interp.data.task import Task
from site_interp.edits.batch import Placed
from site_interp.edits.interventions import Intervention, check_edits, template_of
from site_interp.engine.cases import as_pairs, encoded, encoded_items
from site_interp.engine.metrics import Metric, require_finite
from site_interp.engine.pair_metrics import PairMetric, behaviour
from site_interp.engine.token_budget import within_memory
from site_interp.errors import (
    OptionError,
    TaskWarning,
    require_choice,
    require_count,
    require_flag,
    require_known,
)
from site_interp.models.hook_points import MLP_OUT, activation_shape
from site_interp.models.tokens import Prompter
from site_interp.models.wiring import Wiring
from site_interp.settings import Recipe
from site_interp.user_code import takes

# A behaviour is shown if, in this share of the pairs, the answer beats the wrong one, or any token.
_BEATS_WRONG = 0.7
_BEATS_ALL = 0.3


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options that say what is run and measured. `attribute` explains them."""

    metric: str | Metric | None = None
    ablation: str = "resample"
    direction: str = "noising"
    edit: Intervention | None = None
    limit: int | None = None
    n_shots: int | None = None
    seed: int = 0
    template: TemplateLike | None = None
    bos: bool | None = None
    allow_other_model: bool = False

    def __post_init__(self) -> None:
        require_choice("ablation", self.ablation, ("resample", "mean", "zero"))
        require_choice("direction", self.direction, ("noising", "denoising"))
        require_count("limit", self.limit, optional=True)
        require_count("n_shots", self.n_shots, 0, optional=True)
        require_count("seed", self.seed, 0)
        require_flag("bos", self.bos, optional=True)
        if self.direction == "denoising" and self.ablation != "resample":
            raise OptionError("Denoising runs the corrupt prompts, so its ablation is resample.")

    @classmethod
    def of(cls, options: dict[str, Any], owner: str) -> "Setup":
        require_known(options, list(vars(cls())), owner)
        return cls(**options)

    def for_test(self, source: Any, options: dict[str, Any], owner: str) -> "Setup":
        """For running the clean prompts of other pairs, with these options changed."""
        require_known(options, [name for name in vars(self) if name != "direction"], owner)
        start: dict[str, Any] = {"limit": None, "direction": "noising"}
        if not isinstance(source, Task):
            start.update(n_shots=None, template=None)
        return dataclasses.replace(self, **start | options)

    def prompter(self, model: TransformerBridge, source: Any) -> Prompter:
        """Pairs are used as they are written, so only a task's prompts have a template."""
        template = template_of([self.edit], self.template) or Template()
        bos = template.bos if self.bos is None else self.bos
        if isinstance(source, Task):
            return Prompter(model, dataclasses.replace(template, bos=bos))
        if self.template is not None or self.n_shots:
            raise OptionError("template and n_shots are for a task. Pairs are used as written.")
        return Prompter(model, Template(bos=bos))

    def experiment(
        self, model: TransformerBridge, source: Any, wiring: Wiring | None = None
    ) -> tuple[Experiment, Pairs]:
        """Use it inside `running`."""
        check_edits([self.edit], model, self.allow_other_model)
        activation_shape(model, MLP_OUT, range(model.cfg.n_layers))  # refuses a model without it
        prompter = self.prompter(model, source)
        usual_shots = Recipe.n_shots if self.edit is None else 0
        n_shots = usual_shots if self.n_shots is None else self.n_shots
        if n_shots == 1 and self.ablation == "resample" and isinstance(source, Task):
            raise OptionError("One shot has no other answer to take. Give n_shots of 2 or more.")
        pairs = as_pairs(source, prompter, self.limit, n_shots, self.seed)
        has_corrupt = pairs[0].corrupt is not None
        if self.ablation == "resample" and not has_corrupt and self.edit is None:
            raise OptionError(
                f"{pairs.name} has no corrupt prompts. Add them, or use the ablation mean or zero."
            )
        metric = PairMetric.of(self.metric, pairs[0].wrong is not None, prompter)
        if isinstance(source, Task):
            cases = encoded_items(source, pairs, prompter)
        else:
            cases = encoded(pairs, prompter, takes(metric.function, "wrong"))
        metric.try_on(model, cases)
        base = "clean" if self.direction == "noising" else "corrupt"
        edits = {"clean": self.edit, "corrupt": self.edit if has_corrupt else None}
        experiment = Experiment(model, cases, metric, self.ablation, base, edits, wiring=wiring)
        if self.ablation == "mean":
            experiment = dataclasses.replace(experiment, means=_means(model, experiment))
        return experiment, pairs


@within_memory
def _means(model: TransformerBridge, experiment: Experiment) -> Values:
    """Over the clean prompts, for each kind of token."""
    longest = max(len(case.clean) for case in experiment.cases)
    sums: Values = {}
    counts = torch.zeros(longest)
    for batch in experiment.batches():
        counts += torch.bincount(batch.kinds, minlength=longest)
        kinds = Placed(batch.kinds)
        for key, x in batch.unpatched("clean", keeps=True).values.items():
            if key not in sums:
                sums[key] = x.new_zeros(longest, *x.shape[1:], dtype=torch.float32)
            sums[key].index_add_(0, kinds.on(x), x.float())
    divisors = Placed(counts.clamp(min=1)[:, None, None])
    return {key: x / divisors.on(x) for key, x in sums.items()}


@within_memory
def unpatched_runs(
    model: TransformerBridge, experiment: Experiment, pairs: Pairs, warn: bool
) -> pd.DataFrame:
    """A row a pair, with the metric on its `clean` and its `corrupt` run.

    With `warn`, it says if the model does not show the behaviour, or the corrupt prompts keep it.
    """
    sides = ("clean", "corrupt") if experiment.ablation == "resample" else ("clean",)
    has_wrong = all(case.wrongs for case in experiment.cases)
    found: dict[str, list[Tensor]] = {side: [] for side in sides}
    for batch in experiment.batches():
        logits = {side: batch.unpatched(side).logits for side in sides}
        for side in sides:
            metric = experiment.metric(logits[side], batch.cases, logits["clean"])
            shown = behaviour(logits[side], batch.cases, has_wrong)
            found[side].append(torch.stack([metric, *shown]).cpu())
    runs = {side: require_finite(torch.cat(parts, dim=1)) for side, parts in found.items()}

    _, strength, shown = runs["clean"]
    if warn and shown.mean() < (_BEATS_WRONG if has_wrong else _BEATS_ALL):
        how = "beats the wrong answer" if has_wrong else "is the likeliest token"
        _warn(
            f"{pairs.name}: the model hardly shows this behaviour. The answer {how} in "
            f"{shown.mean():.0%} of the clean runs, and not in {pairs.named(_where(shown == 0))}. "
            "The scores may be of noise."
        )
    if warn and "corrupt" in runs and 0 < strength.mean() < 2 * runs["corrupt"][1].mean():
        left = runs["corrupt"][1]
        what = "logit difference" if has_wrong else "answer's probability"
        _warn(
            f"{pairs.name}: the corrupt runs do not remove the behaviour. The {what} is "
            f"{strength.mean():.3g} on clean runs and {left.mean():.3g} on corrupt ones, and over "
            f"half is left in {pairs.named(_where(2 * left > strength))}. Heads that do the same "
            "on both will score zero."
        )
    columns = {side: values[0].numpy() for side, values in runs.items()}
    return pd.DataFrame({"pair": pairs.places, **columns, "shown": shown.bool().numpy()})


def warn_if_all_zero(scores: Tensor, runs: pd.DataFrame) -> None:
    """Scores that are nothing but rounding would still give a ranking."""
    if scores.abs().max() <= 1e-6 * max(1, runs["clean"].abs().mean()):
        _warn(
            "Every score is zero, so their order means nothing. Either what replaces a component "
            "is what it had (the same prompt twice, the mean of one pair, an edit of generated "
            "tokens), or the metric is flat where its gradient was read."
        )


def warn_if_unsuited(method: str, ablation: str) -> None:
    if (method, ablation) == ("integrated", "zero"):
        _warn(
            "integrated shrinks all components at once, which the model's norms then undo. Its "
            "scores under zero ablation can be far off: use patch or gradient."
        )


def _where(mask: Tensor) -> list[int]:
    return mask.nonzero().flatten().tolist()


def _warn(message: str) -> None:
    """At the user's own line."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    ours = itertools.takewhile(lambda module: module.startswith("site_interp."), modules)
    warnings.warn(message, TaskWarning, stacklevel=1 + len(list(ours)))
