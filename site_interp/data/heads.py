"""Single heads: their names and their cards. `L12H3` is head 3 of layer 12, counted from 0."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from site_interp.errors import OptionError

if TYPE_CHECKING:
    import pandas as pd

SCORE_NAMES = {
    "patch": "exact effect",
    "gradient": "gradient estimate",
    "integrated": "integrated gradient",
    "gates": "gate score",
    "paths": "path effect",
}
"""What each method of attribution gives."""
SCORE_MEANINGS = {
    "patch": "How much worse the metric gets when this component alone is replaced.",
    "gradient": "The first-order estimate of the exact effect. It can be far off.",
    "integrated": "The metric's mean slope along this component's change, while all components "
    "are replaced together. It ranks well, but it is not the exact effect: it can be several "
    "times as large, or of the other sign.",
    "gates": "How early this component is kept when only a few can be. It has no sign or unit.",
    "paths": "How much worse the metric gets when only the chosen readers get this component's "
    "replacement, and all others what it gives now.",
}
ROLES = ("spared", "free", "needed")
"""A role's code is its place here."""
ROLE_TESTS = ("needed alone", "all but spared", "free at random", "needed off", "spared on")
"""The accuracy should stay in the first three, and fall in the others."""


def head_name(layer: int, head: int) -> str:
    return f"L{layer}H{head}"


def parse_head(name: str | tuple[int, int], layers: int, heads: int) -> tuple[int, int]:
    """The layer and head of a name, or of a (layer, head), in a model of this shape."""
    if isinstance(name, tuple) and len(name) == 2:
        name = head_name(*name)
    match = re.fullmatch(r"L(\d{1,9})H(\d{1,9})", str(name).strip(), re.IGNORECASE)
    if not match or int(match[1]) >= layers or int(match[2]) >= heads:
        last = head_name(layers - 1, heads - 1)
        raise OptionError(f"This model's heads are named L0H0 to {last}; got {name!r}.")
    return int(match[1]), int(match[2])


def score_title(method: str | None) -> str:
    return SCORE_NAMES.get(str(method), "score").capitalize()


def score_columns(rows: "pd.DataFrame") -> dict[str, list[str]]:
    """Rows of `Attribution.to_frame` as text, under headings that say what each number is."""
    method = rows["method"].iloc[0] if "method" in rows else None
    scores = _with_errors(rows["score"], rows["error"], "" if method == "gates" else "+")
    columns = {"Component": list(rows["name"]), score_title(method): scores}
    if "effect" in rows and rows["patched"].any():
        columns["Exact effect"] = _with_errors(rows["effect"], rows["effect_error"], "+")
    return columns


def _with_errors(values: Iterable[float], errors: Iterable[float], sign: str) -> list[str]:
    texts = []
    for value, error in zip(values, errors, strict=True):
        spread = "" if math.isnan(error) else f" ± {error:.3f}"
        texts.append("" if math.isnan(value) else f"{value:{sign}.3f}{spread}")
    return texts


@dataclass(frozen=True, repr=False)
class HeadCard:
    """What one head does in one task."""

    name: str
    task: str
    shots: int
    alphas: "pd.DataFrame"
    """Its `alpha` in each `task`."""
    attention: "pd.DataFrame"
    """Each `position` and `token` of a few-shot prompt, with its `weight` from the last token."""
    promoted: "pd.DataFrame"
    """The `token`s that its part of the embedding favours, each with its `logit`."""
    removal: "pd.DataFrame"
    """The right first token's mean `probability` in each `setting`, with the head and `removed`."""
    fit: str = "dense"
    """The name of the fit that it describes."""

    def __repr__(self) -> str:
        return f"HeadCard({self.name} in {self.task!r})"


@dataclass(frozen=True, repr=False, kw_only=True)
class PairCard:
    """What one head does on some pairs of prompts."""

    name: str
    pairs: str
    score: float
    error: float
    scored_by: str
    """What the score is, and the metric."""
    effect: float = math.nan
    """The exact effect of replacing the head, if it was patched."""
    attention: "pd.DataFrame"
    """Each `position` and `token` of a clean prompt, with its `weight` from one token."""
    attention_from: str = "the last token"
    direct: "pd.DataFrame"
    """What it adds directly to the `logit` of each `token`, answer and wrong, over `n` pairs."""
    kinds: "pd.DataFrame"
    """The `share` of its attention that goes where each `kind` of head looks, in repeated text."""

    def __repr__(self) -> str:
        return f"PairCard({self.name} on {self.pairs!r})"
