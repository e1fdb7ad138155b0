"""Keeping injections on a bridge, or on a plain transformers model, while it generates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from site_interp.edits.architecture import transformers_model
from site_interp.edits.following import NamedHook, following
from site_interp.edits.hooks import Residual, Z, blend, residual_name, shift, z_name
from site_interp.edits.tracker import PromptTracker
from site_interp.errors import OptionError

if TYPE_CHECKING:
    from site_interp.edits.injection import Injection

Places = Int[Tensor, " token"]


@contextmanager
def attach(
    model: Any,
    injections: "Injection | Sequence[Injection | None]",
    *,
    allow_other_model: bool = False,
) -> Iterator[Any]:
    """Inject in each call to a model, at the tokens of the injection's scope.

        with attach(model, [antonym, plural, None]):
            model.generate(**three_prompts)

    `model` is a bridge or a plain transformers model, and is left as it was. A list gives each row
    its own injection, or none; a prompt's beams and samples all get their prompt's.
    """
    module = transformers_model(model)
    listed = isinstance(injections, Sequence)
    rows = list(injections) if isinstance(injections, Sequence) else [injections]
    if not rows or not all(row is None or hasattr(row, "check_model") for row in rows):
        raise OptionError("attach takes an injection, or a list with one or None for each row.")
    for injection in filter(None, rows):
        injection.require_own_hooks("attach")
    bridged = hasattr(model, "original_model")
    for injection in dict.fromkeys(filter(None, rows)):
        injection.check_model(model if bridged else module, allow_other_model=allow_other_model)
    tracker = PromptTracker(model.tokenizer if bridged else module.config.get_text_config())
    with following(model, tracker, _Rows(rows, listed, tracker).hooks()):
        yield model


class _Rows:
    """The hooks of a batch's injections. In a pass with nothing to inject, they do no work."""

    def __init__(self, rows: list[Any], listed: bool, tracker: PromptTracker) -> None:
        self._rows, self._listed, self._tracker = rows, listed, tracker
        self._onward = torch.tensor([bool(row) and row.scope != "last_prompt" for row in rows])
        self._moved: dict[tuple[int, torch.device], Tensor] = {}

    def hooks(self) -> list[NamedHook]:
        hooks: list[NamedHook] = []
        gated = [row if row and row.method != "fv" else None for row in self._rows]
        if some := next(filter(None, gated), None):
            embedding = torch.stack([(row or some).embedding for row in gated], dim=1)
            alpha = torch.stack([row.alpha if row else 0 * some.alpha for row in gated], dim=1)
            hooks += [
                (z_name(layer), partial(self._inject, t, a))
                for layer, (t, a) in enumerate(zip(embedding, alpha, strict=True))
                if a.any()
            ]
        tables: dict[int, Tensor] = {}
        for i, row in enumerate(self._rows):
            if row and row.method == "fv":
                blank = torch.zeros(len(self._rows), len(row.vector))
                tables.setdefault(row.layer, blank)[i] = row.vector
        return hooks + [(residual_name(i), partial(self._add, t)) for i, t in tables.items()]

    def _inject(
        self,
        embedding: Float[Tensor, "row head d_head"],
        alpha: Float[Tensor, "row head"],
        z: Z,
        hook: Any,
    ) -> Z | None:
        if not (places := self._places(z.device)):
            return None
        where, own = places
        t, a = self._on(z.device, embedding)[own], self._on(z.device, alpha)[own]
        return z.index_put(where, blend(z[where], t, a))

    def _add(self, table: Float[Tensor, "row d_model"], x: Residual, hook: Any) -> Residual | None:
        if not (places := self._places(x.device)):
            return None
        where, own = places
        return x.index_put(where, shift(x[where], self._on(x.device, table)[own]))

    def _places(self, device: torch.device) -> tuple[tuple[Places, Places], Places] | None:
        """The pass's injected tokens, by row and position, and the injection of each."""
        tracker, count = self._tracker.current, len(self._rows)
        if device not in tracker.notes:
            after = tracker.after
            prompts = tracker.prompts
            if self._listed and count != prompts:
                raise OptionError(
                    f"{count} injections are attached, for {prompts} rows. "
                    f"A pipeline needs batch_size={count}."
                )
            own = torch.arange(count).repeat_interleave(len(after) // count)
            active = (after == 0) | (self._onward[own].unsqueeze(1) & (after > 0))
            row, position = active.nonzero(as_tuple=True)
            found = (row.to(device), position.to(device)), own[row].to(device)
            tracker.notes[device] = found if len(row) else None
        return tracker.notes[device]

    def _on(self, device: torch.device, tensor: Tensor) -> Tensor:
        if (id(tensor), device) not in self._moved:
            self._moved[id(tensor), device] = tensor.to(device)
        return self._moved[id(tensor), device]
