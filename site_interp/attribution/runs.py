"""Faithfulness, which means one thing for heads, edges and explanations alike.

It is (this run − empty) / (whole − empty) of the mean metric. The *whole* run replaces nothing, and
the *empty* run replaces everything that is being ranked. Errors are standard errors over the pairs,
by the delta method.
"""

import bisect
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.attribution.batch import Batch
from site_interp.attribution.batch_pass import Outcome
from site_interp.engine.metrics import divergence, require_finite
from site_interp.errors import TaskError

WHOLE = "whole"
EMPTY = "empty"
_TOLERANCE = 0.15
Values = Float[Tensor, " pair"]


def metric_and_kl(batch: Batch, outcome: Outcome, cases: Sequence[int]) -> Float[Tensor, "run 2"]:
    """Return each run's metric, and its KL divergence from the clean run if that is measured."""
    values = batch.metric(outcome, cases)
    kls = torch.zeros_like(values)
    if batch.experiment.reads_all_logits:
        kls = divergence(outcome.logits, batch.clean.logits[list(cases)]).clamp(min=0)
    return torch.stack([values, kls], dim=1)


@dataclass(frozen=True)
class Runs:
    """Each pair's metric and KL in some named runs, among which are `WHOLE` and `EMPTY`."""

    values: dict[Hashable, Float[Tensor, "pair 2"]]

    @classmethod
    def joined(cls, batches: Sequence[dict[Hashable, Tensor]], what: str) -> "Runs":
        """Join the runs of each batch. `what` names the empty run's action, for an error."""
        values = {
            name: torch.cat([one[name].cpu().double() for one in batches]) for name in batches[0]
        }
        runs = cls({name: require_finite(own) for name, own in values.items()})
        whole, empty = (runs.metric(name).mean().item() for name in (WHOLE, EMPTY))
        if abs(whole - empty) <= 1e-5 * max(abs(whole), 1):
            raise TaskError(f"{what} does not change the metric, so there is no behaviour to keep.")
        return runs

    @property
    def n(self) -> int:
        return len(self.values[WHOLE])

    def metric(self, name: Hashable) -> Values:
        return self.values[name][:, 0]

    def share(self, gains: Values) -> tuple[float, float]:
        """Return the mean of some gains as a share of the whole model's, and its standard error."""
        whole = self.metric(WHOLE) - self.metric(EMPTY)
        share = gains.mean() / whole.mean()
        return share.item() + 0.0, standard_error((gains - share * whole) / whole.mean())

    def lost(self, name: Hashable, without: Hashable) -> dict[str, float]:
        """Return the faithfulness that one run loses beside another, and the poorer run's KL."""
        lost, error = self.share(self.metric(name) - self.metric(without))
        row = self.row(without)
        return {"lost": lost, "error": error, "kl": row["kl"], "kl_error": row["kl_error"]}

    def row(self, name: Hashable) -> dict[str, float]:
        return self.mean_row([name])

    def mean_row(self, names: Iterable[Hashable]) -> dict[str, float]:
        """Return the faithfulness, the KL and the metric, as means over these runs."""
        metric, kls = torch.stack([self.values[name] for name in names]).mean(0).T
        share, error = self.share(metric - self.metric(EMPTY))
        return {
            "faithfulness": share,
            "error": error,
            "kl": kls.mean().item(),
            "kl_error": standard_error(kls),
            "metric": metric.mean().item(),
        }

    def tests(self, name: str, kind: str, draws: int) -> pd.DataFrame:
        """Return a row for the run `name`, and one for each of its controls.

        `kind` is the word for what was kept running, such as `circuit`.
        """
        rows = {own: self.row(own) for own in (name, "knocked out")}
        for random in (f"random {kind}", "random knocked out") if draws else ():
            rows[random] = self.mean_row((random, draw) for draw in range(draws))
        rows |= {"whole model": self.row(WHOLE), f"empty {kind}": self.row(EMPTY)}
        return pd.DataFrame(rows).T.rename_axis("run").reset_index()


def standard_error(values: Values) -> float:
    return (values.std() / len(values) ** 0.5).item() if len(values) > 1 else math.nan


def sizes_up_to(most: int, step: float) -> list[int]:
    """Return sizes from 1 to `most` that grow by a factor of `step`."""
    powers = range(math.floor(math.log(0.1, step)), math.ceil(math.log(most / 10, step)) + 1)
    return sorted({min(max(1, round(10 * step**power)), most) for power in powers} | {most})


def is_close(runs: Runs, name: Hashable, most_kl: float) -> bool:
    """Tell whether a run's KL is at most `most_kl`, and at most 0.15 of the empty run's."""
    return runs.row(name)["kl"] <= min(most_kl, _TOLERANCE * runs.row(EMPTY)["kl"])


def keeps_behaviour(runs: Runs, name: Hashable, most_kl: float) -> bool:
    """Tell whether a run is close by its KL, and its faithfulness is within 0.15 of 1."""
    return is_close(runs, name, most_kl) and abs(runs.row(name)["faithfulness"] - 1) <= _TOLERANCE


def smallest_size(
    run_size: Callable[[int], Runs], sizes: Sequence[int], most_kl: float = math.inf
) -> int | None:
    """Return the smallest of these sizes that keeps the behaviour, or None if none does.

    `run_size` names its run by the size. The KL falls as the size grows, so bisection finds the
    first size that is worth trying.
    """
    runs_at = functools.cache(run_size)
    first = bisect.bisect_left(sizes, True, key=lambda k: is_close(runs_at(k), k, most_kl))
    return next((k for k in sizes[first:] if keeps_behaviour(runs_at(k), k, most_kl)), None)
