"""This module holds a head's card, and writes the sentences that both kinds of card share."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from site_interp.data.heads import main_kinds

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

_NAMED_TOKENS = 4
_LEAST_CHANGE = 0.01  # A sentence names no tokens if even the largest change is smaller.
_LEAST_ATTENTION = 0.15  # A sentence names a second part only if it gets this much attention.
_ERRORS = 2  # A figure counts as shown if it lies this many standard errors from zero.
PART_NAMES = {
    "first": "the prompt's first token",
    "instruction": "the instruction",
    "inputs": "the demonstrations' inputs",
    "answers": "the demonstrations' answers",
    "template": "the template",
    "query": "the query",
    "answer": "the answer's mention",
    "other": "other tokens",
    "continuation": "the answer's own tokens",
}
_KIND_NAMES = {
    "induction": "is an induction head",
    "previous_token": "attends to the previous token",
    "duplicate_token": "attends to an earlier copy of its token",
    "first_token": "rests its attention on the first token",
    "copying": "copies the token that it reads",
    "suppressing": "suppresses the token that it reads",
}


@dataclass(frozen=True, repr=False, kw_only=True, eq=False)
class HeadCard:
    """What one head does, in a task or on some pairs. Every `error` is a standard error."""

    name: str
    """The head, such as `L9H9`."""
    subject: str
    """The name of the task or of the pairs."""
    summary: str
    """A few sentences on what the head does. They say only what was measured."""
    reads: "pd.DataFrame"
    """Where the head reads: the mean `attention` that each `part` of the prompt gets in each
    `setting`, with its `error` over `n` prompts. In a task, the settings are few-shot and zero-shot
    prompts. On pairs, they are the parts that the attention is from."""
    writes: "pd.DataFrame"
    """What the head writes: a row for each `token` that the head raises most, or lowers most.
    `change` is the rise or fall of the token's log-probability, weighted by its probability, and
    `error` is over the prompts."""
    removal: "pd.DataFrame"
    """The `cost` of each `setting` that removes the head, with its `error` over `n` prompts. A
    cost is positive where the model does worse without the head."""
    cost_unit: str
    """What a cost is measured in."""
    kinds: "pd.DataFrame"
    """The head's score, called `share`, in the test of each `kind`, with its `error` over the
    random tokens. `head_kinds` describes the tests."""
    attention: "pd.DataFrame"
    """Each `position` and `token` of one prompt, with the attention `weight` that it gets from one
    token."""
    attention_from: str
    """The token that those weights are from, in words."""
    attention_position: int
    """The position of that token."""
    pattern: "np.ndarray"
    """The head's whole attention pattern on that prompt, as [query, key]."""
    score: float = math.nan
    """On pairs, this is the head's score in the attribution."""
    error: float = math.nan
    """The standard error of that score."""
    effect: float = math.nan
    """On pairs, this is the head's exact effect in the attribution, if the head was patched."""
    direct: "pd.DataFrame | None" = None
    """On pairs, this is what the head adds directly to the `logit` of each `token`, the answer and
    the wrong answer, with its `error` over `n` pairs. The logits are centred on their mean."""
    cells: "pd.DataFrame | None" = None
    """On pairs, this is the head's score split by where it runs and what it reads, with the columns
    of `AttentionScores.to_frame`. It is a quick estimate from one gradient on the card's pairs, so
    the cells need not add up to `score`."""
    role: str = ""
    """In a task, this is the head's role: needed, spared or free."""
    alphas: "pd.DataFrame | None" = None
    """In a task, this is the head's gate `alpha` in the fit of each `task`."""
    fit: str = ""
    """In a task, this names the fit that the card describes."""

    def __repr__(self) -> str:
        return self.summary


def figure(value: float, error: float, form: str = "z.2f") -> str:
    """Write a value with its standard error, where it has one."""
    spread = "" if math.isnan(error) else f" ± {error:{form.lstrip('+')}}"
    return f"{value:{form}}{spread}"


def precise(value: float, error: float, sign: str = "") -> str:
    """Write a value and its error with two decimals, or with up to four where both are small."""
    size = abs(value) if math.isnan(error) else max(abs(value), error)
    decimals = 2 + (0 < size < 0.1) + (0 < size < 0.01)
    return figure(value, error, f"{sign}z.{decimals}f")


def is_shown(value: float, error: float, least: float = 0) -> bool:
    """Tell whether a figure differs from zero by more than its noise, and by more than `least`."""
    return abs(value) > max(_ERRORS * (0 if math.isnan(error) else error), least, 1e-4)


def in_words(items: Sequence[str]) -> str:
    """Join some items as a sentence lists them: `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def part_name(part: str, at: str = "") -> str:
    """Return the words for a part, as it is seen from the part `at`."""
    if part == "END":
        return "the last token itself" if at == "END" else "the last token"
    if part.endswith("+1"):
        return f"the token after {part_name(part.removesuffix('+1'))}"
    if re.fullmatch(r"diff\d+", part):
        return f"{part} (where the prompts differ)"
    return PART_NAMES.get(part, part)


def where_it_attends(reads: "pd.DataFrame", at: str = "END") -> str:
    """Say where a head's attention goes in one setting, as in `80% ± 2% to IO`."""
    ranked = reads.sort_values("attention", ascending=False)
    named = ranked.head(max(1, (ranked["attention"] >= _LEAST_ATTENTION).sum()))
    return in_words(
        [
            f"{figure(row.attention, row.error, '.0%')} to {part_name(row.part, at)}"
            for row in named.itertuples()
        ]
    )


def what_it_writes(writes: "pd.DataFrame", beside: str) -> str:
    """Say which tokens the head raises and lowers. `beside` names what else it could output."""
    largest = writes["change"].abs().max()
    comparison = f"For comparison, the head's output was replaced by {beside}."
    if not largest >= _LEAST_CHANGE:
        return f"{comparison} No token's probability clearly differs between the two runs."
    sentences = [comparison]
    for sign, word in ((1, "more"), (-1, "less")):
        sizes = sign * writes.set_index("token")["change"]
        if tokens := list(sizes[sizes >= largest / 10].nlargest(_NAMED_TOKENS).index):
            listed = in_words([quoted(token) for token in tokens])
            sentences.append(f"With its own output, the head makes {listed} {word} likely.")
    return " ".join(sentences)


def what_kind(kinds: "pd.DataFrame") -> str:
    """Say which of the well-known kinds the head is, from a card's `kinds`."""
    rows: Any = kinds.set_index(kinds["kind"].str.replace(" ", "_"))
    clauses = [
        f"{_KIND_NAMES[kind]} (score {figure(rows['share'][kind], rows['error'][kind])})"
        for kind in main_kinds(rows["share"])
    ]
    if not clauses:
        return "On random text, the head is none of the well-known kinds of head."
    return f"On random text, the head {in_words(clauses)}."


def quoted(token: str) -> str:
    """Return a token in quotation marks, with any line break made visible."""
    return "“" + token.replace("\n", "↵") + "”"
