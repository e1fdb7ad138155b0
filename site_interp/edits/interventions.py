"""The `Intervention` protocol, and functions that take interventions apart and check them.

An `Edit` is one kind of intervention, and a chain is an edit with members. The functions here take
any of those, or None for the unedited model.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, get_args

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from site_interp.code_digest import is_built_in
from site_interp.data.prompts import Template, TemplateLike, to_template
from site_interp.edits.files import Record
from site_interp.errors import ModelMismatchError, OptionError, require_choice, require_flag
from site_interp.models.architecture import input_device
from site_interp.models.hook_points import Hook, activation_shape
from site_interp.models.identity import ModelIdentity

Positions = int | Sequence[int] | Int[Tensor, " batch"] | None
Scope = Literal["last_prompt", "from_last_prompt", "generated", "all"]

# The first and the last token of each scope, counted from the last prompt token.
_REACH = {
    "last_prompt": (0, 0),
    "from_last_prompt": (0, math.inf),
    "generated": (1, math.inf),
    "all": (-math.inf, math.inf),
    "prompt": (-math.inf, 0),  # what is left of `all` without `generated`
}


class Intervention(Protocol):
    """The protocol for any object that changes a model through hooks of its own.

    An intervention states the template that it expects and the tokens that it changes. It gets
    forward passes of its own, whereas an `Edit` can share its passes with other edits.

    `scope` is `last_prompt` (the last prompt token alone), `from_last_prompt` (that token and every
    generated token), `generated` (the generated tokens alone) or `all` (every token, so that no
    computation is shared with other edits).
    """

    @property
    def template(self) -> Template: ...

    @property
    def scope(self) -> Scope: ...

    def hooks(self, positions: Positions = None) -> list[Hook]:
        """Return hooks for one forward pass. `positions` gives each row's newest token position."""
        ...


def in_scope(scope: str, after: Int[np.ndarray, "..."]) -> Bool[np.ndarray, "..."]:
    """Tell which tokens a scope covers, given their distances after the last prompt token."""
    first, last = _REACH[scope]
    return (first <= after) & (after <= last)


def require_scope(scope: object, owner: str) -> None:
    require_choice(f"{owner}: scope", scope, get_args(Scope))


def require_intervention(value: object) -> None:
    if isinstance(value, type):
        raise OptionError(
            f"{value.__name__} is a class. Build an edit from it first, by passing its fields."
        )
    kind = type(value).__name__
    if missing := [name for name in ("hooks", "template", "scope") if not hasattr(value, name)]:
        raise OptionError(
            f"A {kind} is no edit or intervention: it lacks {', '.join(missing)}. Pass an Edit, "
            "or an object that has hooks, template and scope."
        )
    require_scope(value.scope, kind)  # type: ignore[attr-defined]


def members_of(intervention: Any) -> list[Any]:
    """Return a chain's members. Any other intervention is its own member, and None has none."""
    if intervention is None:
        return []
    require_intervention(intervention)
    return intervention._members() if _is_edit(intervention) else [intervention]


def runs_alone(intervention: Any) -> bool:
    return any(not _is_edit(member) or member.runs_alone for member in members_of(intervention))


def changes_of(intervention: Any) -> list[Any]:
    """Return an intervention as the list of steps that `EditBatch` takes.

    Each member contributes its changes. A member with hooks of its own is itself a step.
    """
    steps: list[Any] = []
    for member in members_of(intervention):
        steps += [member] if runs_alone(member) else member._changes()
    return steps


def check_edits(interventions: Sequence[Any], model: Any, allow_other_model: bool = False) -> None:
    """Refuse edits whose point, shapes or `apply` do not suit the model.

    An edit that was fitted on other weights is refused too, unless `allow_other_model` is set.
    """
    require_flag("allow_other_model", allow_other_model, optional=True)
    members = [member for found in interventions for member in members_of(found)]
    edits = {id(edit): edit for edit in (*interventions, *members) if _is_edit(edit)}
    usual = []
    for edit in edits.values():
        if is_built_in(type(edit).check_model):
            usual.append(edit)
        else:
            edit.check_model(model, allow_other_model=allow_other_model)
    require_suited(usual, model, allow_other_model)


def require_suited(edits: Sequence[Any], model: Any, allow_other_model: bool) -> None:
    """Run the built-in checks of these edits. The caller checks the members of any chain."""
    kinds = {}  # a study has thousands of edits, of a few kinds
    for edit in edits:
        if edit._members() == [edit]:  # the edit is not a chain
            shapes = tuple(tensor.shape for tensor in edit._tensors.values())
            kinds[type(edit), getattr(edit, "point", None), edit._blocks(), shapes] = edit
    for edit in kinds.values():
        edit._check_shape(model)
        if edit.runs_alone:
            continue
        for change in edit._changes():
            if change.layers:
                features = activation_shape(model, change.point, change.layers)
                _try_change(type(edit).__name__, change, features, input_device(model))
    identities = {id(edit.identity): edit.identity for edit in edits if edit.identity}
    if allow_other_model or not identities:
        return
    given = ModelIdentity.of(model)
    for identity in identities.values():
        if not identity.matches(given):
            raise ModelMismatchError(
                f"The edit was fitted on {identity.label}, and the weights of {given.label} "
                "differ. To apply it anyway, pass allow_other_model=True (--allow-other-model)."
            )


def template_of(interventions: Iterable[Any], given: TemplateLike | None = None) -> Template | None:
    """Return the given template, or else the one that the interventions state, or else None."""
    if given is not None:
        return to_template(given)
    stated = {_stated_template(found) for found in interventions if members_of(found)} - {None}
    if len(stated) > 1:
        raise OptionError(
            "These edits are meant for different templates. Choose one with template=."
        )
    return stated.pop() if stated else None


def record_of(intervention: Any) -> Record:
    """Return an edit's record, or an empty record for anything else."""
    return intervention._record if _is_edit(intervention) else Record()


def _is_edit(value: Any) -> bool:
    """Tell by its class whether a value is an `Edit`.

    Attributes cannot decide this, because a wrapper may forward an edit's and have other hooks.
    """
    return hasattr(type(value), "_members")


def _stated_template(intervention: Any) -> Template | None:
    template = to_template(intervention.template)
    unsaid = _is_edit(intervention) and intervention._record.template is None
    return None if unsaid and template == Template() else template


def _try_change(owner: str, change: Any, features: tuple[int, ...], device: torch.device) -> None:
    """Call `apply` on made-up tokens, together and one by one, and refuse it if they interact."""
    x = torch.randn(3, *features, generator=torch.Generator().manual_seed(0)).to(device)
    layers = [change.layers[i % len(change.layers)] for i in range(len(x))]
    tensors = {name: tensor.detach()[layers].to(device) for name, tensor in change.tensors.items()}

    def call(tokens: slice, entries: slice) -> Tensor:
        fields = {name: tensor[entries].clone() for name, tensor in tensors.items()}
        result = change.applied(x[tokens].clone(), fields)
        if not all(torch.equal(fields[name], tensors[name][entries]) for name in fields):
            raise ValueError("it changes a field in place")
        return result

    shapes = "".join(f", {name} {list(tensor.shape)}" for name, tensor in tensors.items())
    problem = f"{owner}.apply, given x {list(x.shape)}{shapes} (3 tokens, and no layer axis),"
    every = slice(None)
    each = [slice(i, i + 1) for i in range(len(x))]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            together = call(every, every)
            steady = torch.equal(together, call(every, every))  # false if it draws noise
            pairs = [(together, [call(one, one) for one in each])]
            problem += " or fields with one row for all tokens,"
            pairs.append((call(every, each[0]), [call(one, each[0]) for one in each]))
    except (RuntimeError, TypeError, IndexError, AttributeError, ValueError) as error:
        raise OptionError(f"{problem} fails: {error}") from error
    for whole, alone in pairs:
        if whole.shape != x.shape or any(token.shape != x[:1].shape for token in alone):
            raise OptionError(f"{problem} must return x's shape, not {list(whole.shape)}.")
        if steady and (whole - torch.cat(alone)).norm() > 1e-3 * whole.norm() + 1e-6:
            raise OptionError(
                f"{problem} mixes the tokens. Compute each token on its own: index and reduce "
                "with axes counted from the last, such as dim=-1."
            )
