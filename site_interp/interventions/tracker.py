"""Knowing where the prompts end in each pass of a model's own `generate`.

With the KV cache on, the last prompt token is in the first pass only; with it off, every pass holds
it again, further from the end. No pass says which it is, so the generation methods are wrapped to
mark where a call begins. Outside them, a pass on an empty cache is a prompt, and one on a filled
cache continues one.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

Ends = Int[Tensor, " batch"]


class PromptTracker(threading.local):
    """Watches a model's passes. Each thread has its own view, so calls may overlap."""

    def __init__(self, pad_token: int | None) -> None:
        """`pad_token` is for a bridge, which right-pads strings without a mask."""
        self._pad_token = pad_token
        self._generating = False
        self._ends: Ends | None = None
        self.prompts: int | None = None
        """Those of the current call, where beams or samples may have made more rows of them."""
        self.after: Int[Tensor, "batch pos"] = torch.zeros(0, 0)
        """How far each token of the current pass lies after its row's last prompt token."""
        self.notes: dict[Any, Any] = {}
        """Whatever the hooks worked out for the current pass."""

    def see(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A forward pre-hook."""
        inputs = _first(kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *args[:1])
        if inputs is None:
            return  # the model says what is wrong
        batch, length = inputs.shape[:2]
        cache = kwargs.get("past_key_values")
        past = 0 if cache is None else int(cache.get_seq_length())
        if not self._generating and past:
            self._ends = torch.full((batch,), -1)
        elif not self._generating or self._ends is None:
            mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
            if mask is None and not past and inputs.ndim == 2 and self._pad_token is not None:
                mask = inputs != self._pad_token
            self._ends = _last_tokens(mask, batch, past + length)
        ends = self._ends.repeat_interleave(batch // len(self._ends))
        self.after, self.notes = torch.arange(past, past + length) - ends.unsqueeze(1), {}

    def marking(self, method: Callable[..., Any], *, reading: bool) -> Callable[..., Any]:
        """`method`, with the first pass of each call taken as the prompt.

        When `reading`, the prompt is read from the arguments of transformers' `generate`, since its
        first pass may hold less than that (a chunk) or more (an assistant's guesses).
        """

        def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._call(None):
                yield from method(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._call(_prompt_ends(args, kwargs) if reading else None):
                return method(*args, **kwargs)

        streams = inspect.isgeneratorfunction(inspect.unwrap(method))
        return functools.wraps(method)(stream if streams else call)

    @contextmanager
    def _call(self, ends: Ends | None) -> Iterator[None]:
        if self._generating:  # a bridge may hand its call on to the model
            yield
            return
        self._generating, self._ends, self.prompts = True, ends, None if ends is None else len(ends)
        try:
            yield
        finally:
            self._generating, self.prompts = False, None


def _prompt_ends(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ends | None:
    inputs = _first(*map(kwargs.get, ("inputs_embeds", "inputs", "input_ids")), *args[:1])
    if inputs is None or inputs.ndim < 2:
        return None
    return _last_tokens(kwargs.get("attention_mask"), *inputs.shape[:2])


def _last_tokens(mask: Any, batch: int, length: int) -> Ends:
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.long().cumsum(1).argmax(1).cpu()
    return torch.full((batch,), length - 1)


def _first(*values: Any) -> Tensor | None:
    return next((value for value in values if isinstance(value, Tensor)), None)
