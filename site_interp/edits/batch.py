"""Hooks that give each token of a pass its own edit.

An edit consists of one or more `Change`s. Changes that differ only in their tensors form a group,
whose tensors are stacked. In each layer, a group's hook takes the tokens that the group covers,
looks up each token's tensors, and calls `apply` once for all of them. A variant is one of the edits
that share a pass. The engine, `attach` and `Edit.hooks` all get their hooks here.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from site_interp.code_digest import is_built_in
from site_interp.edits.hooks import row_positions
from site_interp.edits.interventions import Intervention, Positions, in_scope
from site_interp.errors import OptionError
from site_interp.models.hook_points import (
    Hook,
    NamedHook,
    hook_name,
    matching_hook_names,
    require_changeable,
)
from site_interp.models.padding import bridge_of

# This is True while the engine asks an intervention for its hooks at a generated token. An edit in
# that intervention is told only the token's position, but must also know that it was generated.
_GENERATING = ContextVar("generating", default=False)
_LARGE = 4  # a field over this many times the activation's size is not copied for each token


@dataclass(frozen=True, eq=False)
class Change:
    """A function that changes the activation at one hook point, with the tensors that it reads."""

    apply: Callable[..., Tensor]
    point: str
    scope: str
    tensors: Mapping[str, Shaped[Tensor, "layer ..."]]
    constants: Mapping[str, Any]
    layers: tuple[int, ...]
    """The blocks that the change acts in."""

    def applied(self, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return `apply`'s result, which is computed in at least fp32 and cast to x's dtype."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        fields = {  # gather, scatter and masks do not broadcast their indices
            name: tensor if tensor.is_floating_point() else tensor.expand(len(x), *tensor.shape[1:])
            for name, tensor in tensors.items()
        }
        if is_built_in(self.apply):
            return self.apply(wide, **fields, **self.constants).to(x.dtype)
        # A user's `apply` may work in place, so it gets a copy of x, and the backward pass saves
        # copies of the tensors that it needs.
        copies = saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)
        with nullcontext() if torch._C._are_functorch_transforms_active() else copies:
            return self.apply(wide.clone(), **fields, **self.constants).to(x.dtype)


@dataclass(frozen=True, eq=False)
class TokenMap:
    """What a pass's hooks must know of its tokens."""

    variant: Int[np.ndarray, "batch pos"]
    """The number of each token's edit."""
    after: Int[np.ndarray, "batch pos"]
    """How far each token lies after its row's last prompt token."""
    cache: dict[Any, Any] = field(default_factory=dict)
    """The values that each group has derived from this map, kept for use in all its layers."""


Locator = Callable[[Tensor, Any], TokenMap]


class EditBatch:
    """Several variants, each a list of changes or of interventions with hooks of their own."""

    def __init__(
        self, variants: Sequence[Sequence["Change | Intervention"]], model: Any = None
    ) -> None:
        """Group the variants' steps. `model` is needed only for steps with hooks of their own."""
        # `places[place][kind][variant]` is the step at that place in the variant's list.
        places: dict[int, dict[Hashable, dict[int, Any]]] = defaultdict(dict)
        for variant, steps in enumerate(variants):
            for place, step in enumerate(steps):
                places[place].setdefault(_kind(step), {})[variant] = step
        self._groups: list[_Stacked | _Foreign] = []
        for kinds in places.values():
            for alike in kinds.values():
                if isinstance(next(iter(alike.values())), Change):
                    self._groups.append(_Stacked(alike, len(variants)))
                else:
                    self._groups.append(_Foreign(alike, len(variants), model))

    def hooks(self, locate: Locator) -> list[NamedHook]:
        """Return hooks for any pass. Each hook calls `locate(x, hook)` for its pass's tokens."""
        return [hook for group in self._groups for hook in group.hooks(locate)]

    def hooks_for(self, tokens: TokenMap) -> list[NamedHook]:
        """Return the hooks for one pass, without those that would do nothing in it."""
        active = [group for group in self._groups if len(group.covered(tokens))]
        return [hook for group in active for hook in group.hooks(lambda x, hook: tokens, tokens)]


def hooks_at_step(
    intervention: Intervention, newest: Int[Tensor, " batch"], generated: bool
) -> list[Hook]:
    """Return an intervention's hooks for a pass whose newest tokens are at the positions `newest`.

    `generated` says whether those tokens were generated. Otherwise they are last prompt tokens.
    """
    if not in_scope(intervention.scope, np.array(int(generated))):
        return []
    before = _GENERATING.set(generated)
    try:
        return list(intervention.hooks(newest))
    finally:
        _GENERATING.reset(before)


def one_pass_hooks(
    changes: Sequence[Change], positions: Positions, check: Callable[[Any], None]
) -> list[Hook]:
    """Return hooks that apply these changes in one forward pass.

    `positions` are the prompts' last tokens. Inside `hooks_at_step`, they may be generated tokens.
    `check` is called with the bridge when the first hook runs.
    """
    offset = 1 if _GENERATING.get() else 0
    is_checked = False

    def locate(x: Tensor, hook: Any) -> TokenMap:
        nonlocal is_checked
        if not is_checked and (bridge := bridge_of(hook)) is not None:
            check(bridge)
            is_checked = True
        ends = row_positions(x, hook, positions).numpy() % x.shape[1]
        after = np.arange(x.shape[1]) - ends[:, None] + offset
        return TokenMap(np.zeros_like(after), after)

    return list(EditBatch([changes]).hooks(locate))


def _kind(step: "Change | Intervention") -> Hashable:
    if not isinstance(step, Change):
        return id(step)
    shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in step.tensors.items())
    return step.apply, step.point, step.scope, step.layers, repr(step.constants), shapes


class _Group:
    """Steps of one kind, keyed by variant. There are `count` variants, and some may have none."""

    def __init__(self, steps: Mapping[int, Any], count: int) -> None:
        self.first = next(iter(steps.values()))
        self.member = np.full(count, -1)  # each variant's number in the group
        self.member[list(steps)] = range(len(steps))

    def covered(self, tokens: TokenMap) -> Int[np.ndarray, " token"]:
        """Return the places, in the flattened pass, of the tokens that this group changes."""
        if self not in tokens.cache:
            mine = (self.member[tokens.variant] >= 0) & in_scope(self.first.scope, tokens.after)
            tokens.cache[self] = mine.ravel().nonzero()[0]
        return tokens.cache[self]


class _Stacked(_Group):
    """Changes of one kind. A tensor that several of them share is held once."""

    def __init__(self, steps: Mapping[int, Change], count: int) -> None:
        super().__init__(steps, count)
        # For each field, `_tables` stacks its distinct tensors, and `_entries` says which of them
        # each member has.
        self._tables: dict[str, Shaped[Tensor, "layer entry ..."]] = {}
        self._entries: dict[str, Int[np.ndarray, " member"]] = {}
        for name in self.first.tensors:
            tensors = [change.tensors[name] for change in steps.values()]
            distinct = {id(tensor): tensor for tensor in tensors}
            numbers = {key: number for number, key in enumerate(distinct)}
            device = tensors[0].device
            self._tables[name] = torch.stack([t.to(device) for t in distinct.values()], dim=1)
            self._entries[name] = np.array([numbers[id(tensor)] for tensor in tensors])
        self._by_layer: dict[Any, dict[str, Sequence[Tensor]]] = {}

    def hooks(self, locate: Locator, known: TokenMap | None = None) -> list[NamedHook]:
        def change(layer: int, x: Tensor, hook: Any) -> Tensor | None:
            tokens = locate(x, hook)
            return self._changed(x, layer, tokens) if len(self.covered(tokens)) else None

        point = self.first.point
        return [(hook_name(layer, point), partial(change, layer)) for layer in self.first.layers]

    def _changed(self, x: Tensor, layer: int, tokens: TokenMap) -> Tensor:
        if x.device not in self._by_layer:
            self._by_layer[x.device] = {k: v.to(x.device).unbind() for k, v in self._tables.items()}
        if (self, x.device) not in tokens.cache:
            tokens.cache[self, x.device] = self._calls(tokens, x)
        tables = {name: layers[layer] for name, layers in self._by_layer[x.device].items()}
        flat = x.flatten(0, 1)
        for places, entries in tokens.cache[self, x.device]:
            tensors = {name: table[entries[name]] for name, table in tables.items()}
            if places is None:
                flat = self.first.applied(flat, tensors)
            else:
                flat = flat.index_put((places,), self.first.applied(flat[places], tensors))
        return flat.view_as(x)

    def _calls(self, tokens: TokenMap, x: Tensor) -> list[tuple[Tensor | None, dict[str, Any]]]:
        """Return, for each call of `apply`, its tokens (None for all) and their table entries."""
        covered = self.covered(tokens)
        members = self.member[tokens.variant.ravel()[covered]]
        size = _LARGE * x[0, 0].numel()
        differing = [table for table in self._tables.values() if table.shape[1] > 1]
        if any(table[0, 0].numel() > size for table in differing):
            choices = [members == member for member in np.unique(members)]
        else:
            choices = [np.ones(len(members), dtype=bool)]
        calls = []
        for chosen in choices:
            places = None
            if chosen.sum() < tokens.variant.size:
                places = torch.from_numpy(covered[chosen]).to(x.device)
            entries = {
                name: _index(found[members[chosen]], x.device)
                for name, found in self._entries.items()
            }
            calls.append((places, entries))
        return calls


def _index(entries: Int[np.ndarray, " token"], device: torch.device) -> slice | Tensor:
    """Return an index into a table. One entry for all tokens is a slice, which avoids a copy."""
    if (entries == entries[0]).all():
        return slice(int(entries[0]), int(entries[0]) + 1)
    return torch.from_numpy(entries).to(device)


class Placed:
    """A tensor that the hooks of many layers read, with a cached copy on each device.

    A copy from the CPU makes a GPU finish all the work that it has queued. So a pass copies the
    tensor once for each device, instead of once in every layer.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies = {tensor.device: tensor}

    def on(self, other: Tensor) -> Tensor:
        """Return the tensor on the device of `other`."""
        if other.device not in self._copies:
            self._copies[other.device] = self.tensor.to(other.device)
        return self._copies[other.device]


class _Foreign(_Group):
    """The hooks of an intervention, which expect one sequence in each row of a pass.

    The hooks are told the position of each row's newest token. If a pass has another layout, each
    token in the intervention's scope is shown to them as a row of its own.
    """

    def __init__(self, steps: Mapping[int, Intervention], count: int, model: Any) -> None:
        super().__init__(steps, count)
        self._model = model

    def hooks(self, locate: Locator, known: TokenMap | None = None) -> list[NamedHook]:
        """Return hooks for any pass or, if the pass is `known`, only the hooks that it needs."""
        if known is None:
            start = torch.zeros(1, dtype=torch.long)
            names = self._by_name(start, False) | self._by_name(start, True)
        else:
            names = {k: v for _, functions in self._parts(known) for k, v in functions.items()}

        def change(name: str, x: Tensor, hook: Any) -> Tensor:
            return self._changed(name, x, hook, locate(x, hook))

        return [(name, partial(change, name)) for name in names]

    def _changed(self, name: str, x: Tensor, hook: Any, tokens: TokenMap) -> Tensor:
        by_row = self._by_row(tokens)
        has_two_positions = name.endswith(("hook_pattern", "attn_scores"))
        if not by_row and (x.shape[:2] != tokens.after.shape or has_two_positions):
            raise OptionError(
                f"{name} does not hold one activation for each token, so hooks on it cannot be "
                "kept to their scope here. evaluate, generate and measure can run them."
            )
        rows = x if by_row else x.flatten(0, 1)[:, None]
        for chosen, functions in self._parts(tokens):
            whole = by_row and len(chosen.tensor) == len(tokens.after)
            index = chosen.on(x)
            part = rows if whole else rows[index]
            for function in functions.get(name, ()):
                changed = function(part, hook=hook)
                if changed is not None and changed is not part:
                    require_changeable(name)
                part = part if changed is None else changed
            rows = part if whole else rows.index_put((index,), part)
        return rows if by_row else rows.view_as(x)

    def _by_row(self, tokens: TokenMap) -> bool:
        return self.first.scope == "all" or tokens.after.shape[1] == 1

    def _parts(self, tokens: TokenMap) -> list[tuple[Placed, dict[str, list[Any]]]]:
        """Return the rows that end a prompt and the generated rows, each group with its hooks."""
        if (self, "parts") not in tokens.cache:
            width = tokens.after.shape[1] if self._by_row(tokens) else 1
            rows = np.unique(self.covered(tokens) // width)
            first = tokens.after.reshape(-1, width)[:, 0]
            parts = []
            for generated in (False, True):
                chosen = rows[(first[rows] > 0) == generated]
                if len(chosen):
                    newest = torch.from_numpy((-first[chosen]).clip(0, width - 1))
                    functions = self._by_name(newest, generated)
                    parts.append((Placed(torch.from_numpy(chosen)), functions))
            tokens.cache[self, "parts"] = parts
        return tokens.cache[self, "parts"]

    def _by_name(self, newest: Tensor, generated: bool) -> dict[str, list[Callable[..., Any]]]:
        found = defaultdict(list)
        for name, function in hooks_at_step(self.first, newest, generated):
            matches = [name] if isinstance(name, str) else matching_hook_names(self._model, name)
            for match in matches:
                found[match].append(function)
        return found
