"""A function vector: one vector that is added to one block's output."""

from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from site_interp.edits.batch import Change
from site_interp.edits.hooks import add_hook, shift
from site_interp.edits.injection import Alpha, Embedding, Injection, cpu_copy
from site_interp.edits.points import BLOCK_OUT
from site_interp.edits.protocol import Hook, Positions
from site_interp.errors import OptionError


class FunctionVector(Injection):
    """What `fit(..., method="fv")` returns. It is saved, evaluated and attached as any injection.

    `embedding` holds the heads' means, and `alpha` marks the heads that `vector` sums. They are a
    record, and changing them would not change the vector, so `replace`, `hard`, `complement` and
    `top` are refused.
    """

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
        self._tensors |= {"vector": cpu_copy(vector), "indirect_effect": cpu_copy(indirect_effect)}
        if self._tensors["vector"].ndim != 1 or not self._tensors["vector"].isfinite().all():
            raise OptionError("vector must be [d_model], with no NaN or infinite value.")
        if not 0 <= layer < len(self._alpha):
            raise OptionError(f"layer must lie between 0 and {len(self._alpha) - 1}, not {layer}.")
        self._layers = (int(layer),)
        self._method = "fv"

    @property
    def vector(self) -> Float[Tensor, " d_model"]:
        return self._tensors["vector"].clone()

    @property
    def layer(self) -> int:
        """The block to whose output the vector is added."""
        return self._blocks()[0]

    @property
    def indirect_effect(self) -> Float[Tensor, "layer head"]:
        """Each head's gain in the right token's probability, on prompts with shuffled labels."""
        return self._tensors["indirect_effect"].clone()

    def replace(  # type: ignore[override]
        self, *, alpha: Alpha | None = None, embedding: Embedding | None = None
    ) -> Injection:
        raise OptionError("A function vector has no gates to change. Fit it with other fv_heads.")

    def hooks(self, positions: Positions = None) -> list[Hook]:
        add = partial(add_hook, vector=self._tensors["vector"], positions=positions)
        return [(f"blocks.{self.layer}.hook_out", add)]

    def _changes(self) -> list[Change]:
        vector = self._tensors["vector"].expand(len(self._alpha), -1)
        return [Change(shift, BLOCK_OUT, self.scope, {"vector": vector}, {}, self._blocks())]

    def _stored(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, details = super()._stored()
        return tensors, details | {"layer": self.layer}

    @staticmethod
    def _stored_arguments(tensors: dict[str, Tensor], details: dict[str, Any]) -> dict[str, Any]:
        return {"layer": details["layer"]} | {k: tensors[k] for k in ("vector", "indirect_effect")}

    def _key_tensors(self) -> dict[str, Tensor]:
        return {f"added to {self.layer}": self._tensors["vector"]}

    def __repr__(self) -> str:
        return f"FunctionVector({len(self.heads())} heads, added to block {self.layer})"
