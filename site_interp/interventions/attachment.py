"""Keeping an injection on a model while the model's own `generate` runs.

The injection belongs to the last prompt token. With the KV cache on, that token is in the first
pass only; with it off, every pass holds it again, further from the end. No pass says which it is,
so for the length of the `with` block the generation methods are wrapped to mark where a call
begins. Outside them, a pass on an empty cache is a prompt, and one on a filled cache continues one.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from site_interp.errors import ModelError, OptionError
from site_interp.interventions.hooks import Residual, Z, blend, residual_name, shift, z_name
from site_interp.interventions.protocol import Hook

if TYPE_CHECKING:
    from site_interp.interventions.injection import Injection

_MARK = "_site_interp_attached"


def is_attached(model: Any) -> bool:
    return _MARK in vars(model)


@contextmanager
def attach(
    model: Any,
    injections: "Injection | Sequence[Injection]",
    *,
    allow_other_model: bool = False,
) -> Iterator[Any]:
    """Inject in each call to a bridge, at the tokens of its scope: one injection, or one a row.

    with attach(model, [antonym, plural]):
        model.generate(tokens, do_sample=False)
    """
    if not hasattr(model, "original_model"):
        raise ModelError(f"attach needs a TransformerLens bridge, not a {type(model).__name__}.")
    if is_attached(model):
        raise OptionError("An injection is already attached to this model.")
    rows = list(injections) if isinstance(injections, Sequence) else [injections]
    if not rows:
        raise OptionError("The list of injections is empty.")
    for injection in rows:
        injection.check_model(model, allow_other_model=allow_other_model)
    tracker = _PromptTracker(getattr(model.tokenizer, "pad_token_id", None))
    onward = torch.tensor([[injection.scope == "from_last_prompt"] for injection in rows])
    vectors = {i: own for i, own in enumerate(rows) if own.method == "fv"}
    embedding = torch.stack([injection.embedding for injection in rows])
    alpha = torch.stack([own.alpha * (own.method != "fv") for own in rows])

    def active(x: Z | Residual) -> Bool[Tensor, "batch pos"]:
        if isinstance(injections, Sequence) and len(rows) != len(x):
            raise OptionError(f"{len(rows)} injections are attached, for {len(x)} rows.")
        after = torch.arange(x.shape[1]) - tracker.ends.unsqueeze(1)
        return (after == 0) | (onward & (after > 0))

    def inject(z: Z, hook: Any, *, layer: int) -> Z | None:
        row, position = active(z).nonzero(as_tuple=True)
        if not len(row):
            return None
        own = row if len(rows) > 1 else torch.zeros_like(row)
        blended = blend(z[row, position], embedding[own, layer], alpha[own, layer])
        return z.index_put((row.to(z.device), position.to(z.device)), blended)

    def add(x: Residual, hook: Any, *, table: Float[Tensor, "batch 1 d_model"]) -> Residual:
        return shift(x, table * active(x).unsqueeze(-1))

    module = model.original_model
    gates = range(alpha.shape[1]) if len(vectors) < len(rows) else ()
    hooks: list[Hook] = [(z_name(i), functools.partial(inject, layer=i)) for i in gates]
    hooks += [
        (residual_name(i), functools.partial(add, table=t))
        for i, t in _by_layer(vectors, len(rows))
    ]
    with ExitStack() as stack:
        stack.enter_context(_instance_attribute(model, _MARK, True))
        stack.enter_context(module.register_forward_pre_hook(tracker.see, with_kwargs=True))
        for owner, name in ((model, "generate"), (model, "generate_stream"), (module, "generate")):
            if hasattr(owner, name):
                marked = tracker.marking(getattr(owner, name))
                stack.enter_context(_instance_attribute(owner, name, marked))
        stack.enter_context(model.hooks(fwd_hooks=hooks))
        yield model


def _by_layer(
    vectors: dict[int, Any], rows: int
) -> Iterable[tuple[int, Float[Tensor, "batch 1 d_model"]]]:
    """For each block, the function vector that each row adds to it, or zero."""
    tables: dict[int, Tensor] = {}
    for row, own in vectors.items():
        tables.setdefault(own.layer, torch.zeros(rows, 1, len(own.vector)))[row] = own.vector
    return tables.items()


class _PromptTracker:
    """Watches a model's passes, and says where in the current one each row's prompt ends."""

    def __init__(self, pad_token: int | None) -> None:
        self._pad_token = pad_token
        self.ends: Int[Tensor, " batch"] = torch.tensor([-1])
        """Negative where the prompt ended in an earlier pass."""
        self._generating = False
        self._ends: Int[Tensor, " batch"] | None = None

    def see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
        inputs = next(tensor for tensor in given if tensor is not None)
        batch, length = inputs.shape[:2]
        cache = kwargs.get("past_key_values")
        past = 0 if cache is None else int(cache.get_seq_length())
        if not self._generating and past:
            self.ends = torch.full((batch,), -1)
            return
        if not self._generating or self._ends is None:
            mask = kwargs.get("attention_mask")
            if mask is None and not past and inputs.ndim == 2 and self._pad_token is not None:
                mask = inputs != self._pad_token  # the bridge right-pads strings without a mask
            if isinstance(mask, Tensor) and mask.ndim == 2:
                self._ends = mask.long().cumsum(1).argmax(1).cpu()
            else:
                self._ends = torch.full((batch,), past + length - 1)
        self.ends = self._ends - past

    def marking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """`method`, with the first pass of each call taken as the prompt."""

        def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._call():
                yield from method(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._call():
                return method(*args, **kwargs)

        streams = inspect.isgeneratorfunction(inspect.unwrap(method))
        return functools.wraps(method)(stream if streams else call)

    @contextmanager
    def _call(self) -> Iterator[None]:
        self._generating, self._ends = True, None
        try:
            yield
        finally:
            self._generating = False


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
