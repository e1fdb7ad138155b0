"""The metrics of pairs. Each reads the logits after a prompt, or the tokens of whole answers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.code_digest import is_built_in
from site_interp.data.pairs import Pair, Pairs, each_of
from site_interp.engine.cases import Case, encoded
from site_interp.engine.metrics import (
    Metric,
    kl,
    metric_name,
    metric_values,
    nll,
    require_form,
    try_metric,
)
from site_interp.engine.rows import Logits
from site_interp.errors import OptionError
from site_interp.models.architecture import input_device
from site_interp.models.tokens import Prompter, Tokens
from site_interp.user_code import takes


def logit_diff(
    logits: Logits, targets: Int[Tensor, " pair"], wrong: Int[Tensor, " pair"]
) -> Float[Tensor, " pair"]:
    """Return the answer's logit less the wrong answer's."""
    return (logits.gather(1, targets[:, None]) - logits.gather(1, wrong[:, None]))[:, 0]


_NAMED: dict[str, Metric] = {
    "logit_diff": logit_diff,
    "nll": nll,
    "kl": kl,
    "answer_diff": logit_diff,
    "answer_nll": nll,
}
WHOLE_ANSWERS = ("answer_nll", "answer_diff")


@dataclass(frozen=True)
class PairMetric:
    """A metric of pairs, with its name and the direction in which it gets better."""

    function: Metric
    """The function of the logits after the prompt. A metric of whole answers does not call it."""
    name: str
    """The name under which results show the metric."""
    sign: int
    """The sign is 1 where higher is better, and −1 for a loss."""

    @classmethod
    def of(cls, metric: str | Metric | None, pair: Pair, prompter: Prompter) -> "PairMetric":
        """Find a metric by its name, and check that pairs like this one have what it reads."""
        has_wrong = pair.wrong is not None
        if metric is None:
            metric = "logit_diff" if has_wrong else "nll"
        if pair.answer is None and metric not in ("kl", kl):
            raise OptionError(
                "These pairs have no answers, so only the metric kl can score them. Give "
                'metric="kl" (--metric kl), or name their column with answer_column= '
                "(--answer-column)."
            )
        if metric == "later_years":
            return cls(_later_years(prompter), "later_years", 1)
        function = _NAMED.get(metric) if isinstance(metric, str) else metric
        if not callable(function):
            raise OptionError(f"metric must be {', '.join(_NAMED)} or a function; got {metric!r}.")
        require_form(function, ["wrong", "plain", "examples"])
        if takes(function, "wrong") and not has_wrong:
            raise OptionError(
                f"The metric {metric_name(metric)} needs a column of wrong answers. "
                "Add one, or use a metric that needs none, such as nll."
            )
        return cls(function, metric_name(metric), -1 if function in (nll, kl) else 1)

    @property
    def reads_whole_answers(self) -> bool:
        return self.name in WHOLE_ANSWERS and is_built_in(self.function)

    def cases_of(self, pairs: Pairs, prompter: Prompter) -> list[Case]:
        """Tokenize the pairs as this metric reads them."""
        needs_wrong = takes(self.function, "wrong")
        return encoded(pairs, prompter, needs_wrong=needs_wrong, whole=self.reads_whole_answers)

    @property
    def reads_clean_logits(self) -> bool:
        return takes(self.function, "plain")

    def __call__(
        self, logits: Logits, cases: Sequence[Case], clean: Logits | None
    ) -> Float[Tensor, " pair"]:
        """Return each pair's metric, averaged over its answers and its wrong answers."""
        answers = [case.answers or (0,) for case in cases]
        wrongs = [case.wrongs if takes(self.function, "wrong") else (0,) for case in cases]
        offered: dict[str, Any] = {"examples": [case.pair for case in cases], "plain": clean}

        def values_at(i: int, j: int) -> Tensor:
            """Return the metric of each pair's i-th answer and j-th wrong answer."""
            wrong = torch.tensor([own[j % len(own)] for own in wrongs], device=logits.device)
            targets = [own[i % len(own)] for own in answers]
            return metric_values(self.function, logits, targets, wrong=wrong, **offered)

        most_answers = max(map(len, answers))
        most_wrongs = max(map(len, wrongs))
        if most_answers == most_wrongs == 1:
            return values_at(0, 0)
        if self.function is logit_diff:
            weights = answer_weights(answers, logits) - answer_weights(wrongs, logits)
            return (logits * weights).sum(-1)
        if self.function is nll:
            return -(logits.log_softmax(-1) * answer_weights(answers, logits)).sum(-1)
        if is_built_in(self.function):  # The other built-in metrics read no answer's token.
            return values_at(0, 0)
        counts = torch.tensor([list(map(len, answers)), list(map(len, wrongs))]).to(logits.device)
        total = logits.new_zeros(len(cases))
        for i, j in itertools.product(range(most_answers), range(most_wrongs)):
            total = total + values_at(i, j) * ((i < counts[0]) & (j < counts[1]))
        return total / counts.prod(0)

    def try_on(self, model: TransformerBridge, cases: Sequence[Case]) -> None:
        """Refuse a user's metric that could not be trusted with these cases."""
        if is_built_in(self.function):
            return
        firsts = [case._replace(answers=case.answers[:1], wrongs=case.wrongs[:1]) for case in cases]

        def values(logits: Logits, numbers: list[int]) -> Tensor:
            return self(logits, [firsts[i] for i in numbers], logits / 2)

        targets = [case.answers[0] for case in cases]
        try_metric(values, targets, model.cfg.d_vocab, input_device(model))


def answer_weights(answers: Sequence[Tokens], like: Logits) -> Float[Tensor, "pair vocab"]:
    """Return weights over the vocabulary, whose weighted sum is a mean over a pair's answers."""
    rows = [row for row, tokens in enumerate(answers) for _ in tokens]
    columns = [token for tokens in answers for token in tokens]
    shares = torch.tensor([1 / len(answers[row]) for row in rows])
    places = torch.tensor([rows, columns], dtype=torch.long).to(like.device)
    return torch.zeros_like(like).index_put_(tuple(places), shares.to(like), accumulate=True)


def behaviour(
    logits: Logits, cases: Sequence[Case], has_wrong: bool
) -> tuple[Float[Tensor, " case"], Tensor]:
    """Return how strongly each run gives its answer, and whether it does (1) or not (0).

    With wrong answers, the strength is the logit difference, which must be positive. Without them,
    it is the answer's probability, and the answer must be the likeliest token.
    """
    answers = answer_weights([case.answers for case in cases], logits)
    if not has_wrong:
        likeliest = logits.argmax(-1, keepdim=True)
        shown = answers.gather(1, likeliest)[:, 0] > 0
        return (logits.softmax(-1) * (answers > 0)).sum(-1), shown.float()
    wrongs = answer_weights([case.wrongs for case in cases], logits)
    difference = (logits * (answers - wrongs)).sum(-1)
    return difference, (difference > 0).float()


def _later_years(prompter: Prompter) -> Callable[..., Tensor]:
    """Return the metric of greater-than.

    It is the probability of the answer's year and of later years, less that of the earlier years.
    """
    found = [prompter.continuation("the year 17", f"{year:02}") for year in range(100)]
    if any(len(tokens) > 1 for tokens in found):
        raise OptionError(
            "later_years needs a tokenizer in which any two digits are one token. "
            "With this model, use the metric answer_diff."
        )
    years = torch.tensor(found).flatten()

    def later_years(logits: Logits, targets: Tensor, examples: list[Pair]) -> Tensor:
        earliest = [str(min(each_of(pair.answer))) for pair in examples]
        if not all(len(year) == 2 and year.isdecimal() for year in earliest):
            raise OptionError(
                "later_years needs answers of two digits. For other answers, use another metric."
            )
        first = torch.tensor(list(map(int, earliest)))
        signs = torch.where(torch.arange(100) >= first[:, None], 1.0, -1.0).to(logits.device)
        return (logits.softmax(-1)[:, years.to(logits.device)] * signs).sum(-1)

    return later_years
