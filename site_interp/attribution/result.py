"""The scores of an attribution."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from site_interp import display
from site_interp.attribution.setup import Setup
from site_interp.data.heads import head_name
from site_interp.errors import OptionError, require_count


@dataclass(frozen=True, repr=False, eq=False)
class Attribution:
    """What `attribute` returns. A score is positive where the component helps."""

    heads: Float[Tensor, "layer head"]
    """[layer, head], in the metric's units. Those of `gates` have none, and are not negative."""
    mlps: Float[Tensor, " layer"]
    """[layer]."""
    head_errors: Float[Tensor, "layer head"]
    """The standard error of each score over the pairs; NaN for one pair."""
    mlp_errors: Float[Tensor, " layer"]
    patched: Bool[Tensor, "layer component"]
    """[layer, head + 1]: which scores are exact. Each layer's last entry is its MLP's."""
    method: str
    metric: str
    runs: pd.DataFrame
    """A row a pair: the metric on its `clean` and `corrupt` run, and if the answer was `shown`."""
    by_position: pd.DataFrame | None
    """If asked for: `to_frame`'s columns for each `position`, with the first pair's `token`."""
    setup: Setup
    """The options that it was made with, which `faithfulness` takes too."""

    @property
    def signed(self) -> bool:
        """Whether a score's sign says if the component helps. Those of `gates` only rank."""
        return self.method != "gates"

    def top(self, k: int) -> list[tuple[int, int]]:
        """The k heads of highest absolute score, as (layer, head)."""
        require_count("k", k, 0)
        if k > self.heads.numel():
            raise OptionError(f"k is {k}, but there are only {self.heads.numel()} heads.")
        order = self.heads.abs().flatten().argsort(descending=True, stable=True)
        return [divmod(place, self.heads.shape[1]) for place in order[:k].tolist()]

    def to_frame(self) -> pd.DataFrame:
        """By absolute score: name, layer, head (none for an MLP), score, error, patched, signed."""
        scores = torch.cat([self.heads, self.mlps[:, None]], dim=1)
        errors = torch.cat([self.head_errors, self.mlp_errors[:, None]], dim=1)
        frame = component_frame(scores, errors, self.patched).assign(signed=self.signed)
        return frame.sort_values(
            "score", key=abs, ascending=False, kind="stable", ignore_index=True
        )

    def __repr__(self) -> str:
        names = " ".join(head_name(*head) for head in self.top(min(5, self.heads.numel())))
        return f"Attribution({self.method}, {self.metric}, {len(self.runs)} pairs; top: {names})"

    def _repr_html_(self) -> str:
        facts = {"metric": self.metric, "pairs": len(self.runs)}
        sign = "+" * self.signed
        rows = [
            (r.name, f"{r.score:{sign}.3f}", f"{r.error:.3f}")
            for r in self.to_frame()[:10].itertuples()
        ]
        table = display.table(["Component", "Score", "Standard error"], rows)
        return display.card(f"Attribution ({self.method})", facts, table)


def component_frame(
    scores: Float[Tensor, "layer component"],
    errors: Float[Tensor, "layer component"],
    patched: Bool[Tensor, "layer component"],
) -> pd.DataFrame:
    layers, components = scores.shape
    cells = [(layer, h) for layer in range(layers) for h in (*range(components - 1), None)]
    return pd.DataFrame(
        {
            "name": [f"MLP{layer}" if h is None else head_name(layer, h) for layer, h in cells],
            "layer": [layer for layer, _ in cells],
            "head": pd.array([head for _, head in cells], dtype="Int64"),
            "score": scores.flatten().numpy(),
            "error": errors.flatten().numpy(),
            "patched": patched.flatten().numpy(),
        }
    )
