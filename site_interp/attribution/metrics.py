"""What is measured at the last token of a pair's prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from site_interp.attribution.cases import Case
from site_interp.calling import accepts, takes
from site_interp.data.pairs import Pair
from site_interp.engine.metrics import Metric, kl, metric_name, metric_values, nll
from site_interp.engine.rows import Logits
from site_interp.errors import OptionError
from site_interp.models.tokens import Prompter


def logit_diff(
    logits: Logits, targets: Int[Tensor, " pair"], wrong: Int[Tensor, " pair"]
) -> Float[Tensor, " pair"]:
    """The answer's logit less the wrong answer's."""
    return (logits.gather(1, targets[:, None]) - logits.gather(1, wrong[:, None]))[:, 0]


@dataclass(frozen=True)
class PairMetric:
    function: Metric
    name: str
    sign: int
    """1 where higher is better, and −1 for a loss."""

    @classmethod
    def of(cls, metric: str | Metric | None, has_wrong: bool, prompter: Prompter) -> "PairMetric":
        named: dict[str, tuple[Metric, int]] = {
            "logit_diff": (logit_diff, 1),
            "nll": (nll, -1),
            "kl": (kl, -1),
        }
        if metric is None:
            metric = "logit_diff" if has_wrong else "nll"
        if metric == "later_years":
            return cls(_later_years(prompter), "later_years", 1)
        if not (callable(metric) or (isinstance(metric, str) and metric in named)):
            raise OptionError(f"metric must be {', '.join(named)} or a function; got {metric!r}.")
        function, sign = (metric, 1) if callable(metric) else named[metric]
        sign = -1 if function in (nll, kl) else sign
        if not any(accepts(function, *range(count)) for count in range(2, 6)):
            raise OptionError("A metric is a function of (logits, targets).")
        if takes(function, "wrong") and not has_wrong:
            raise OptionError(f"The metric {metric_name(metric)} needs a column of wrong answers.")
        return cls(function, metric_name(metric), sign)

    @property
    def reads_clean_logits(self) -> bool:
        return takes(self.function, "plain")

    def __call__(
        self, logits: Logits, cases: Sequence[Case], clean: Logits | None
    ) -> Float[Tensor, " pair"]:
        offered: dict[str, Any] = {"examples": [case.pair for case in cases], "plain": clean}
        if cases[0].wrong is not None:
            offered["wrong"] = torch.tensor([case.wrong for case in cases], device=logits.device)
        return metric_values(self.function, logits, [case.answer for case in cases], **offered)


def _later_years(prompter: Prompter) -> Callable[..., Tensor]:
    """For greater-than: the probability of the answer's year and later ones, less the earlier."""
    found = [prompter.continuation("the year 17", f"{year:02}") for year in range(100)]
    if any(len(tokens) > 1 for tokens in found):
        raise OptionError("later_years needs a tokenizer in which any two digits are one token.")
    years = torch.tensor(found).flatten()

    def later_years(logits: Logits, targets: Tensor, examples: list[Pair]) -> Tensor:
        if not all(pair.answer.isdecimal() for pair in examples):
            raise OptionError("later_years needs answers of two digits.")
        first = torch.tensor([int(pair.answer) for pair in examples])
        signs = torch.where(torch.arange(100) >= first[:, None], 1.0, -1.0).to(logits.device)
        return (logits.softmax(-1)[:, years.to(logits.device)] * signs).sum(-1)

    return later_years
