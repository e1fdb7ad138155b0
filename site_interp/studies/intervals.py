"""95% intervals over the choice of test items. They leave out the noise of seeds and of prompts.

- One accuracy: Wilson's interval.
- A mean of m tasks' accuracies: the adjusted Wald interval, with 2/m successes and 2/m failures
  added to each task.
- A paired difference, for one task or a mean of m: the adjusted Wald interval, with 1/(2m) added to
  each cell of each task's two-by-two table.
- A mean of losses, or of their paired differences: Student's t.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy import stats

Verdicts = Bool[np.ndarray, " item"]
Estimate = tuple[float, float, float]
"""A value, and the low and high ends of its interval."""

_Z = float(stats.norm.ppf(0.975))


def mean_accuracy(tasks: Sequence[Verdicts]) -> Estimate:
    hits = np.array([t.sum() for t in tasks])
    n = np.array([len(t) for t in tasks])
    if len(tasks) == 1:
        return hits[0] / n[0], *_wilson(int(hits[0]), int(n[0]))
    extra = 2 / len(tasks)
    p = (hits + extra) / (n + 2 * extra)
    return _wald((hits / n).mean(), p, p * (1 - p) / (n + 2 * extra), 0)


def mean_gain(tasks: Sequence[Verdicts], baselines: Sequence[Verdicts]) -> Estimate:
    """Of each task's verdicts over its baseline's, on the same items."""
    pairs = list(zip(tasks, baselines, strict=True))
    won = np.array([(mine & ~other).sum() for mine, other in pairs])
    lost = np.array([(other & ~mine).sum() for mine, other in pairs])
    n = np.array([len(t) for t in tasks])
    extra = 0.5 / len(tasks)
    total = n + 4 * extra
    gain = (won - lost) / total
    variance = ((won + lost + 2 * extra) / total - gain**2) / total
    return _wald(((won - lost) / n).mean(), gain, variance, -1)


def mean_of(values: Float[np.ndarray, " item"]) -> Estimate:
    mean = float(values.mean())
    n = len(values)
    half = stats.t.ppf(0.975, n - 1) * values.std(ddof=1) / np.sqrt(n) if n > 1 else np.nan
    return mean, mean - half, mean + half


def _wald(value: float, adjusted: np.ndarray, variance: np.ndarray, least: int) -> Estimate:
    centre = adjusted.mean()
    half = _Z * np.sqrt(variance.sum()) / len(adjusted)
    return value, max(least, min(value, centre - half)), min(1, max(value, centre + half))


@functools.cache
def _wilson(hits: int, n: int) -> tuple[float, float]:
    interval = stats.binomtest(hits, n).proportion_ci(method="wilson")
    return interval.low, interval.high
