"""An injection that also steers generated tokens, so that an answer goes on and ends rightly."""

from collections.abc import Mapping
from typing import Any

from jaxtyping import Float
from torch import Tensor

from site_interp.edits.batch import Change
from site_interp.edits.edit import Edit
from site_interp.edits.hooks import blend
from site_interp.edits.injection import Alpha, Embedding, Injection, cpu_copy
from site_interp.edits.protocol import Hook, Positions, Scope
from site_interp.errors import OptionError

_BESIDE_ALPHA = ("embedding", "tail_embedding", "tail_gate")


class TunedInjection(Injection):
    """What `fit(..., recipe="tuned")` returns. It is used and saved as any injection is.

    At the last prompt token, each head's z becomes (1 − α)·z + α·`embedding`, where the embedding
    is the few-shot mean plus a fitted offset. At each generated token, z is blended with
    `tail_embedding` in the same way, by α·`tail_gate`. So α is still the one switch of a head: at
    0 it is left alone at every token. `replace`, `hard`, `complement` and `top` keep the tail.
    """

    _FORMAT = 2

    def __init__(
        self,
        embedding: Embedding,
        alpha: Alpha,
        *,
        tail_embedding: Embedding,
        tail_gate: Alpha,
        earlier: Mapping[str, Float[Tensor, "checkpoint layer ..."]] | None = None,
        **record: Any,
    ) -> None:
        """`earlier` holds the three tensors beside α at each of the `checkpoints`, by name."""
        super().__init__(embedding, alpha, **record)
        tail = Injection(tail_embedding, tail_gate)
        if tail._embedding.shape != self._embedding.shape:
            raise OptionError("tail_embedding must have the shape of embedding.")
        self._tensors |= {"tail_embedding": tail._embedding, "tail_gate": tail._alpha}
        self._earlier = {name: cpu_copy(tensor) for name, tensor in (earlier or {}).items()}
        for name, tensor in self._earlier.items():
            if tensor.shape != (len(self._checkpoints), *self._tensors[name].shape):
                raise OptionError(f"earlier[{name!r}] must hold one tensor for each checkpoint.")

    @property
    def tail_embedding(self) -> Embedding:
        """[layer, head, d_head]: what generated tokens are blended with."""
        return self._tensors["tail_embedding"].clone()

    @property
    def tail_gate(self) -> Alpha:
        """[layer, head]: the share of α that applies at generated tokens."""
        return self._tensors["tail_gate"].clone()

    @property
    def scope(self) -> Scope:  # type: ignore[override]
        """It changes the last prompt token and every later one."""
        return "from_last_prompt"

    def replace(  # type: ignore[override]
        self, *, alpha: Alpha | None = None, embedding: Embedding | None = None
    ) -> "TunedInjection":
        """Other tensors with the same tail, and no record of the fit."""
        other: Any = super().replace(alpha=alpha, embedding=embedding)
        if other._embedding.shape != self._embedding.shape:
            raise OptionError(
                f"The tail needs an embedding of shape {list(self._embedding.shape)}."
            )
        other._earlier = {}
        return other

    def at_step(self, step: int) -> Injection:
        """The injection as it stood at one of its `checkpoints`."""
        found = super().at_step(step)
        place = list(self._checkpoints).index(step)
        return found._with_tensors(**{name: all_[place] for name, all_ in self._earlier.items()})

    def hooks(self, positions: Positions = None) -> list[Hook]:
        """Hooks for ONE forward pass. Tokens after each row's position count as generated."""
        return Edit.hooks(self, positions)

    def _changes(self) -> list[Change]:
        tail = {
            "embedding": self._tensors["tail_embedding"],
            "alpha": self._alpha * self._tensors["tail_gate"],
        }
        first = {"embedding": self._embedding, "alpha": self._alpha}
        return [
            Change(self._apply, self.point, "last_prompt", first, {}, self._blocks()),
            Change(self._apply, self.point, "generated", tail, {}, self._blocks()),
        ]

    @property
    def _is_usual(self) -> bool:
        return self._apply is blend

    def _stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, details = super()._stored()
        earlier = self._earlier if self._checkpoints else {}
        return tensors | {f"earlier_{k}": v for k, v in earlier.items()}, details

    @staticmethod
    def _stored_arguments(tensors: dict[str, Tensor], details: dict[str, Any]) -> dict[str, Any]:
        earlier = {k: tensors[f"earlier_{k}"] for k in _BESIDE_ALPHA if f"earlier_{k}" in tensors}
        return {k: tensors[k] for k in ("tail_embedding", "tail_gate")} | {"earlier": earlier}

    def _key_tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def __repr__(self) -> str:
        return f"Tuned{super().__repr__()}"
