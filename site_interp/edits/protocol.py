"""The tokens that a change may touch, and the least that a change must offer."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, get_args

from jaxtyping import Int
from torch import Tensor

from site_interp.data.templates import Template
from site_interp.errors import OptionError

Hook = tuple[str | Callable[[str], bool], Callable[..., Tensor | None]]
Positions = int | Sequence[int] | Int[Tensor, " batch"] | None
Scope = Literal["last_prompt", "from_last_prompt", "generated", "all"]


class Intervention(Protocol):
    """Any hooks, with the template that they expect and the tokens that they change.

    It is run alone, where an `Edit` runs side by side with others. `scope` is `last_prompt` (that
    token alone), `from_last_prompt` (it and every generated token), `generated` (those alone) or
    `all` (every token, so that no prefix is shared).
    """

    @property
    def template(self) -> Template: ...

    @property
    def scope(self) -> Scope: ...

    def hooks(self, positions: Positions = None) -> list[Hook]:
        """Hooks for one forward pass. `positions` holds the index of each row's newest token."""
        ...


def in_scope(scope: Scope, after: Any) -> Any:
    """Whether tokens are changed, by how far they lie after the last prompt token."""
    if scope == "all":
        return after == after
    if scope == "last_prompt":
        return after == 0
    return after >= (scope == "generated")


def require_scope(scope: object, owner: str) -> None:
    if scope not in get_args(Scope):
        scopes = ", ".join(get_args(Scope))
        raise OptionError(f"{owner}: scope must be one of {scopes}, not {scope!r}.")


def require_intervention(value: object) -> None:
    if isinstance(value, type):
        raise OptionError(f"{value.__name__} is a class. Build one from its fields first.")
    kind = type(value).__name__
    if missing := [name for name in ("hooks", "template", "scope") if not hasattr(value, name)]:
        raise OptionError(f"A {kind} is no edit or intervention: it lacks {', '.join(missing)}.")
    require_scope(value.scope, kind)  # type: ignore[attr-defined]
