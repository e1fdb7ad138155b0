"""A function vector: one vector that is added to one block's output."""

from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from site_interp.edits.hooks import add_hook, residual_name
from site_interp.edits.injection import Alpha, Embedding, Injection, owned
from site_interp.edits.protocol import Hook, Positions
from site_interp.errors import OptionError


class FunctionVector(Injection):
    """What `fit(..., method="fv")` returns. It is saved, evaluated and attached as any injection.

    `embedding` holds the heads' means, and `alpha` marks the heads that `vector` sums. They are a
    record, and changing them would not change the vector, so `replace`, `hard`, `complement` and
    `top` are refused.
    """

    __slots__ = ("_effect", "_layer", "_vector")

    def __init__(
        self,
        embedding: Embedding,
        alpha: Alpha,
        *,
        vector: Float[Tensor, " d_model"],
        layer: int,
        indirect_effect: Float[Tensor, "layer head"],
        **record: Any,
    ) -> None:
        super().__init__(embedding, alpha, **record)
        self._vector, self._effect, self._layer = owned(vector), owned(indirect_effect), int(layer)
        if self._vector.ndim != 1 or not self._vector.isfinite().all():
            raise OptionError("vector must be [d_model], with no NaN or infinite value.")
        if not 0 <= self._layer < len(self._alpha):
            raise OptionError(f"layer must lie between 0 and {len(self._alpha) - 1}, not {layer}.")
        self._method = "fv"

    @property
    def vector(self) -> Float[Tensor, " d_model"]:
        return self._vector.clone()

    @property
    def layer(self) -> int:
        """The block to whose output the vector is added."""
        return self._layer

    @property
    def indirect_effect(self) -> Float[Tensor, "layer head"]:
        """Each head's gain in the right token's probability, on prompts with shuffled labels."""
        return self._effect.clone()

    def replace(
        self, *, alpha: Alpha | None = None, embedding: Embedding | None = None
    ) -> Injection:
        raise OptionError("A function vector has no gates to change. Fit it with other fv_heads.")

    def hooks(self, positions: Positions = None) -> list[Hook]:
        add = partial(add_hook, vector=self._vector, positions=positions)
        return [(residual_name(self._layer), add)]

    def _own_tensors(self) -> dict[str, Tensor]:
        return super()._own_tensors() | {
            "vector": self.vector,
            "indirect_effect": self.indirect_effect,
        }

    def _own_details(self) -> dict[str, Any]:
        return {"layer": self._layer}

    def __repr__(self) -> str:
        return f"FunctionVector({len(self.heads())} heads, added to block {self._layer})"
