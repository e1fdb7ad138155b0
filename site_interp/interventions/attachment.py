"""Keeping injections on a bridge, or on a plain transformers model, while it generates."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from site_interp.errors import OptionError
from site_interp.interventions.hooks import Residual, Z, blend, residual_name, shift, z_name
from site_interp.interventions.plain import plain_hooks, transformers_model
from site_interp.interventions.protocol import Hook
from site_interp.interventions.tracker import PromptTracker

if TYPE_CHECKING:
    from site_interp.interventions.injection import Injection

_MARK = "_site_interp_attached"
Places = Int[Tensor, " token"]


def is_attached(model: Any) -> bool:
    return _MARK in vars(transformers_model(model))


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
    if is_attached(model):
        raise OptionError("An injection is already attached to this model.")
    listed = isinstance(injections, Sequence)
    rows = list(injections) if isinstance(injections, Sequence) else [injections]
    if not rows or not all(row is None or hasattr(row, "check_model") for row in rows):
        raise OptionError("attach takes an injection, or a list with one or None for each row.")
    bridged = hasattr(model, "original_model")
    for injection in dict.fromkeys(filter(None, rows)):
        injection.check_model(model if bridged else module, allow_other_model=allow_other_model)
    tracker = PromptTracker(getattr(model.tokenizer, "pad_token_id", None) if bridged else None)
    hooks = _Rows(rows, listed, tracker).hooks()
    methods = [(model, "generate"), (model, "generate_stream")] * bridged + [(module, "generate")]
    with ExitStack() as stack:
        stack.enter_context(_instance_attribute(module, _MARK, True))
        for entry in dict.fromkeys((module, module.base_model)):  # .forward() skips the first
            stack.enter_context(entry.register_forward_pre_hook(tracker.see, with_kwargs=True))
        for owner, name in methods:
            if hasattr(owner, name):
                marked = tracker.marking(getattr(owner, name), reading=owner is module)
                stack.enter_context(_instance_attribute(owner, name, marked))
        stack.enter_context(model.hooks(fwd_hooks=hooks) if bridged else plain_hooks(module, hooks))
        yield model


class _Rows:
    """The hooks of a batch's injections. In a pass with nothing to inject, they do no work."""

    def __init__(self, rows: list[Any], listed: bool, tracker: PromptTracker) -> None:
        self._rows, self._listed, self._tracker = rows, listed, tracker
        self._onward = torch.tensor([bool(row) and row.scope != "last_prompt" for row in rows])
        self._moved: dict[tuple[int, torch.device], Tensor] = {}

    def hooks(self) -> list[Hook]:
        hooks: list[Hook] = []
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
        tracker, count = self._tracker, len(self._rows)
        if device not in tracker.notes:
            after = tracker.after
            prompts = tracker.prompts or len(after)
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


@contextmanager
def _instance_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
