"""What `evaluate` and `generate` ask of an intervention."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from jaxtyping import Int
from torch import Tensor

from site_interp.data.templates import Template

Hook = tuple[str | Callable[[str], bool], Callable[..., Tensor | None]]
Positions = int | Sequence[int] | Int[Tensor, " batch"] | None
Scope = Literal["last_prompt", "from_last_prompt", "all"]


class Intervention(Protocol):
    """Hooks, the template that they expect, and the tokens that they change.

    `scope` is `last_prompt` (that token alone), `from_last_prompt` (it and every generated token)
    or `all` (every token, so that no prefix is shared).
    """

    @property
    def template(self) -> Template: ...

    @property
    def scope(self) -> Scope: ...

    def hooks(self, positions: Positions = None) -> list[Hook]:
        """Hooks for one forward pass. `positions` holds the index of each row's newest token."""
        ...
