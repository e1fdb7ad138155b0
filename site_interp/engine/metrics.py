"""Metrics: a number for each example, from the model's logits at one token.

A metric is `metric(logits, targets)`, with `logits` as [token, vocab] in fp32 and `targets` the
right next tokens. It may also take `plain`, the unedited model's logits, and `examples`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from site_interp.calling import call_with
from site_interp.engine.rows import Logits
from site_interp.errors import NonFiniteError, OptionError

Metric = Callable[..., Float[Tensor, " token"]]


def nll(logits: Logits, targets: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
    """The right token's cross-entropy."""
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def kl(logits: Logits, targets: Int[Tensor, " token"], plain: Logits) -> Float[Tensor, " token"]:
    """The divergence KL(plain ‖ edited) of the next token's distribution."""
    before = plain.log_softmax(-1)
    return (before.exp() * (before - logits.log_softmax(-1))).sum(-1)


METRICS_OF_LOGITS: dict[str, Metric] = {"nll": nll, "kl": kl}


def metric_name(metric: str | Metric) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)


def metric_values(
    metric: Metric, logits: Logits, targets: Sequence[int], **offered: Any
) -> Float[Tensor, " token"]:
    values = call_with(
        metric, logits.float(), torch.tensor(targets, device=logits.device), **offered
    )
    if not torch.is_tensor(values) or values.shape != (len(targets),):
        found = list(values.shape) if torch.is_tensor(values) else type(values).__name__
        raise OptionError(
            f"A metric or loss must return a tensor with one value for each of the {len(targets)} "
            f"rows of its logits, not {found}."
        )
    return values.float()


def require_finite(values: Tensor) -> Tensor:
    """The values, or a `NonFiniteError`, which in a run fails that task alone."""
    if not values.isfinite().all():
        raise NonFiniteError(
            "A loss, gradient or activation is NaN or infinite. Try dtype float32."
        )
    return values.contiguous()
