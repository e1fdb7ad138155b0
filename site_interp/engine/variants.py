"""Edits that run side by side on the same prefixes."""

from collections.abc import Mapping, Sequence

from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.batch import EditBatch, NamedHook, TokenMap
from site_interp.edits.checking import runs_alone, steps_of
from site_interp.edits.protocol import Intervention


class Variants:
    """Variant v is `edits[v]`, and None is the model as it is."""

    def __init__(self, model: TransformerBridge, edits: Mapping[int, Intervention | None]) -> None:
        self.numbers = list(edits)
        self.needs_rows = any(map(runs_alone, edits.values()))
        """Whether some hooks expect one sequence in each row of a pass."""
        self._shares = {v: edit is None or edit.scope != "all" for v, edit in edits.items()}
        self._batch = EditBatch([steps_of(edits.get(v)) for v in range(max(edits) + 1)], model)

    def shares_prefix(self, variant: int) -> bool:
        return self._shares[variant]

    def hooks(self, tokens: TokenMap) -> list[NamedHook]:
        return self._batch.hooks_for(tokens)


def side_by_side(model: TransformerBridge, edits: Sequence[Intervention | None]) -> list[Variants]:
    """All that can share passes, and then each one with hooks of its own."""
    alone = {v: edit for v, edit in enumerate(edits) if runs_alone(edit)}
    together = {v: edit for v, edit in enumerate(edits) if v not in alone}
    groups = [together, *({v: edit} for v, edit in alone.items())]
    return [Variants(model, group) for group in groups if group]
