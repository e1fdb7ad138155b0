"""Several interventions that run side by side on the same prefixes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.templates import Template, TemplateLike, to_template
from site_interp.edits.function_vector import FunctionVector
from site_interp.edits.hooks import Residual, per_token_hooks, residual_name, shift
from site_interp.edits.injection import Injection, stacked
from site_interp.edits.protocol import Hook, Intervention, Scope
from site_interp.errors import OptionError
from site_interp.models.borrowing import input_device

Cells = Int[np.ndarray, "lane width"]


@dataclass(frozen=True)
class Variants:
    count: int
    hooks: Callable[[Cells, Int[np.ndarray, " lane"]], list[Hook]]
    """From the variant at each place of a pass, and the place of each lane's newest token."""
    scope: Scope = "last_prompt"
    width: int | None = None
    """1 where the hooks expect one sequence a row."""


def gated(
    embeddings: Float[Tensor, "embedding layer head d_head"],
    which: Sequence[int],
    alphas: Float[Tensor, "variant layer head"],
) -> Variants:
    """Variant v injects `embeddings[which[v]]` with `alphas[v]`."""
    embedding_of = np.array(which)

    def hooks(cells: Cells, newest: np.ndarray) -> list[Hook]:
        chosen = torch.from_numpy(embedding_of[cells]).to(embeddings.device)
        return per_token_hooks(embeddings, chosen, alphas[torch.from_numpy(cells)])

    return Variants(len(alphas), hooks)


def added(vectors: Float[Tensor, "variant d_model"], layers: Sequence[int]) -> Variants:
    """Variant v adds `vectors[v]` to the output of block `layers[v]`."""
    layer_of = torch.tensor(list(layers))

    def hooks(cells: Cells, newest: np.ndarray) -> list[Hook]:
        chosen = torch.from_numpy(cells)

        def add(x: Residual, hook: Any, *, layer: int) -> Residual:
            here = (layer_of[chosen] == layer).unsqueeze(-1).to(vectors.device)
            return shift(x, vectors[chosen] * here)

        return [(residual_name(layer), partial(add, layer=layer)) for layer in set(layers)]

    return Variants(len(vectors), hooks, "from_last_prompt")


def of_injections(model: TransformerBridge, injections: Sequence[Injection | None]) -> Variants:
    """A variant for each injection. None is the model as it is, and the others have one method."""
    if not any(injections):
        return Variants(len(injections), lambda cells, newest: [])
    if len({injection.method for injection in injections if injection}) > 1:
        raise OptionError("Injections that run side by side must be of one method.")
    some, device = next(filter(None, injections)), input_device(model)
    if isinstance(some, FunctionVector):
        rows = [row if isinstance(row, FunctionVector) else None for row in injections]
        vectors = torch.stack([row.vector if row else 0 * some.vector for row in rows])
        return added(vectors.to(device), [(row or some).layer for row in rows])
    return replace(gated(*stacked(injections, device)), scope=some.scope)


def template_of(intervention: Intervention | None, given: TemplateLike | None) -> Template:
    if given is not None:
        return to_template(given)
    return Template() if intervention is None else to_template(intervention.template)


def of_intervention(
    model: TransformerBridge, intervention: Intervention | None, allow_other_model: bool
) -> Variants:
    """The one variant of anything that follows the intervention protocol."""
    if intervention is None:
        return of_injections(model, [None])
    missing = [name for name in ("hooks", "template", "scope") if not hasattr(intervention, name)]
    if missing:
        raise OptionError(
            f"A {type(intervention).__name__} is no intervention: it lacks {', '.join(missing)}."
        )
    if intervention.scope not in get_args(Scope):
        raise OptionError(f"scope must be one of {get_args(Scope)}, not {intervention.scope!r}.")
    if isinstance(intervention, Injection):
        intervention.check_model(model, allow_other_model=allow_other_model)
        if type(intervention) in (
            Injection,
            FunctionVector,
        ):  # a subclass may have hooks of its own
            return of_injections(model, [intervention])
    return Variants(
        1, lambda cells, newest: intervention.hooks(torch.from_numpy(newest)), intervention.scope, 1
    )
