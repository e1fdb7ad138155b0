"""How a model's heads and MLPs write to the residual stream, and how they read it.

A block norms the stream once, and projects it for all heads at once. To give one reader another
input, that reader needs a norm and a projection of its own. Those are here. The model is first
checked to work that way, since nothing in its configuration says so.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge
from transformers.pytorch_utils import Conv1D

from site_interp.data.edges import HEAD_READERS, Graph, Stop
from site_interp.errors import ModelError, OptionError, ran_out_of_memory
from site_interp.models.architecture import execution_device, input_device, replaced_attribute
from site_interp.models.bridges import model_dtype, plain_logits
from site_interp.models.hook_points import (
    HEADS,
    MLP_OUT,
    NamedHook,
    hook_name,
    hook_point,
    hook_points,
    hooked,
)

Key = tuple[int, str]
"""A layer, and a point in it."""
Watcher = Callable[[Key, Tensor], Tensor | None]

_LOGITS_IN = "ln_final.hook_in"
_POST_NORM_IN = "ln1_post.hook_in"
# Hook points by their own names, and not their aliases.
_INSIDE_READING = re.compile(
    r"ln1\.hook_(?!in)|ln1_post\.hook_(scale|norm)|attn\.(hook_in|[qkv][._]|hook_[qkv]|hook_rot)"
)
_ON_THE_STREAM = re.compile(
    r"blocks\.(\d+\.hook_out|[1-9]\d*\.hook_in)"
    r"|(ln1|ln2|ln_final)\.hook_in"
    r"|ln1_post|attn\.(o\.)?hook_(out|hidden)"
)
_SPLITTING_SWITCHES = ("use_split_qkv_input", "use_attn_in")
_PROBE = (3, 4, 5)


def graph_of(model: TransformerBridge) -> Graph:
    cfg = model.cfg
    return Graph(cfg.n_layers, cfg.n_heads, bool(cfg.parallel_attn_mlp), cfg.d_model)


def projection_point(layer: int, kind: str) -> str:
    """Where a layer's q, k or v come out."""
    return hook_name(layer, f"attn.{kind}.hook_out")


class Wiring:
    """Of one model, for one job. Make it inside `running`."""

    def __init__(self, model: TransformerBridge) -> None:
        self.model = model
        self.graph = graph_of(model)
        self._dtype = model_dtype(model)
        self._norms_heads = hook_name(0, _POST_NORM_IN) in hook_points(model)  # as Gemma does
        self._matrices: dict[Key, tuple[Tensor, Tensor | None]] = {}
        self._check()

    def key(self, stop: Stop) -> Key:
        """That of the stream, as the stop's readers get it."""
        if stop.layer == self.graph.n_layers:
            return stop.layer, _LOGITS_IN
        return stop.layer, "ln1.hook_in" if stop.is_attention else "ln2.hook_in"

    def point(self, stop: Stop) -> str:
        layer, point = self.key(stop)
        return point if point == _LOGITS_IN else hook_name(layer, point)

    def hooks(self, watch: Watcher) -> list[NamedHook]:
        """Call `watch` with the heads' z, each MLP's output, and the stream at each stop.

        What it returns at a stop is what the readers there get. Where the heads' sum is normed, z
        is divided by that norm's scale, so that `head_outputs` stays linear.
        """
        held: dict[int, Tensor] = {}

        def call(key: Key, x: Tensor, hook: Any) -> Tensor | None:
            return watch(key, x)

        def hold(layer: int, z: Tensor, hook: Any) -> None:
            held[layer] = z

        def scale(layer: int, total: Tensor, hook: Any) -> None:
            variance = total.float().square().mean(-1)[..., None, None]
            watch((layer, HEADS), held.pop(layer) * (variance + self.model.cfg.eps).rsqrt())

        stops = self.graph.stops
        hooks: list[NamedHook] = [(self.point(at), partial(call, self.key(at))) for at in stops]
        for layer in range(self.graph.n_layers):
            hooks.append((hook_name(layer, MLP_OUT), partial(call, (layer, MLP_OUT))))
            if self._norms_heads:
                hooks.append((hook_name(layer, HEADS), partial(hold, layer)))
                hooks.append((hook_name(layer, _POST_NORM_IN), partial(scale, layer)))
            else:
                hooks.append((hook_name(layer, HEADS), partial(call, (layer, HEADS))))
        return hooks

    def head_outputs(
        self, layer: int, z: Float[Tensor, "token head d_head"]
    ) -> Float[Tensor, "head token d_model"]:
        """What each head adds to the stream, without the projection's bias."""
        weight = self._matrix(layer, "o")[0].T.unflatten(0, z.shape[1:])
        outputs = torch.bmm(z.transpose(0, 1).to(weight), weight).float()
        if not self._norms_heads:
            return outputs
        norm = self.model.blocks[layer].ln1_post.original_component
        gain = norm(weight.new_full(weight.shape[-1:], 100))  # the norm of a constant is its gain
        return outputs * gain

    def normed(self, layer: int, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... d_model"]:
        """By the norm before a layer's attention."""
        return self.model.blocks[layer].ln1.original_component(x.to(self._dtype))

    def projection(
        self, layer: int, kind: str, heads: Int[Tensor, " reader"]
    ) -> tuple[Float[Tensor, "reader d_head d_model"], Float[Tensor, "reader 1 d_head"]]:
        """The weights and biases by which these query heads get their q, k or v."""
        weight, bias = self._matrix(layer, kind)
        if bias is None:
            bias = weight.new_zeros(len(weight))
        by_head = (-1, self.model.cfg.d_head)
        weight = weight.unflatten(0, by_head)
        owners = heads.to(weight.device) // (self.graph.n_heads // len(weight))
        return weight[owners], bias.view(by_head)[owners, None]

    @contextmanager
    def ungrouped(self) -> Iterator[None]:
        """Give each query head its own copy of the keys and values that it shares with others."""
        heads = self.graph.n_heads
        group = heads // (self.model.cfg.n_key_value_heads or heads)
        if group == 1:
            yield
            return

        def repeat(x: Float[Tensor, "lane width kv_head d_head"], hook: Any) -> Tensor:
            return x.repeat_interleave(group, dim=2)

        with ExitStack() as stack:
            for layer, block in enumerate(self.model.blocks):
                own = block.attn.original_component
                stack.enter_context(replaced_attribute(own, "num_key_value_groups", 1))
                hooks = [(projection_point(layer, kind), repeat) for kind in ("k", "v")]
                stack.enter_context(hooked(self.model, hooks))
            yield

    def require_room_for(self, edit_hooks: Sequence[NamedHook], shape: tuple[int, ...]) -> None:
        """Refuse an edit that a cut edge would go around. `shape` is that of the pass."""
        for name, function in edit_hooks:
            point = hook_point(self.model, name)
            if _INSIDE_READING.search(point.name):
                cause = "inside the norms or projections by which the heads read and write"
            elif _ON_THE_STREAM.search(point.name) and not self._only_adds(function, point, shape):
                cause = "on the stream that carries the edges, and does more than add to it"
            else:
                continue
            raise OptionError(
                f"The edit acts at {name}, {cause}. Edges cannot be followed through it; "
                "`attribute` can score heads."
            )

    def _only_adds(self, function: Callable[..., Any], point: Any, shape: tuple[int, ...]) -> bool:
        streams = torch.randn(2, *shape, self.graph.d_model, generator=torch.Generator())
        added = []
        for x in streams.to(input_device(self.model)):
            copy = x.clone()  # which the hook may change in place
            changed = function(copy, hook=point)
            added.append((copy if changed is None else changed) - x)
        return torch.allclose(added[0], added[1], rtol=1e-3, atol=1e-3)

    def _matrix(self, layer: int, name: str) -> tuple[Float[Tensor, "d_out d_in"], Tensor | None]:
        """A quantised, adapted or offloaded layer is asked for its weights, by the unit vectors."""
        part = getattr(self.model.blocks[layer].attn, name).original_component
        is_plain = type(part) in (nn.Linear, Conv1D) and type(part.weight) is nn.Parameter
        if is_plain and not part.weight.is_meta:
            return part.weight.T if type(part) is Conv1D else part.weight, part.bias
        if (layer, name) not in self._matrices:
            cfg = self.model.cfg
            width = cfg.n_heads * cfg.d_head if name == "o" else cfg.d_model
            units = torch.eye(width + 1, width, dtype=self._dtype, device=execution_device(part))
            with torch.no_grad():
                found = part(units)  # whose last row is that of the zero vector
            self._matrices[layer, name] = (found[:-1] - found[-1]).T, found[-1]
        return self._matrices[layer, name]

    def _check(self) -> None:
        """On a few tokens, rebuild each reader's input and each projection from their parts."""
        for switch in _SPLITTING_SWITCHES:
            if getattr(self.model.cfg, switch, False):
                self._refuse(f"it needs no split inputs, so call model.set_{switch}(False)")
        layers = range(self.graph.n_layers)
        projected = [projection_point(layer, kind) for layer in layers for kind in HEAD_READERS]
        for name in [*map(self.point, self.graph.stops), *projected]:
            if name not in hook_points(self.model):
                self._refuse(f"it has no {name}, so a reader has no norm or projection to itself")
        seen: dict[Any, Tensor] = {}

        def keep(key: Any, x: Tensor, hook: Any = None) -> None:
            seen[key] = x[0].float()

        plain = plain_logits(self.model, _PROBE)
        try:
            hooks = self.hooks(keep)
            hooks += [(name, partial(keep, name)) for name in projected]
            with self.ungrouped(), hooked(self.model, hooks):
                logits = plain_logits(self.model, _PROBE)
            self._require_close(logits, plain, "its grouped heads cannot be taken apart")
            self._check_sums(seen)
            self._check_projections(seen)
        except (RuntimeError, KeyError) as error:
            if ran_out_of_memory(error):
                raise
            self._refuse(f"its attention cannot be taken apart by head ({error})")

    def _check_sums(self, seen: dict[Any, Tensor]) -> None:
        device = seen[0, HEADS].device
        sources = [seen[self.key(self.graph.stops[0])]]
        for layer in range(self.graph.n_layers):
            sources += self.head_outputs(layer, seen[layer, HEADS]).to(device)
            sources.append(seen[layer, MLP_OUT].to(device))
        sums = torch.stack(sources).cumsum(0)
        for stop in self.graph.stops:
            # Biases drop out of the differences between tokens.
            stream = seen[self.key(stop)].diff(dim=0).to(device)
            cause = f"{self.point(stop)} is not the sum of the earlier heads' and MLPs' outputs"
            self._require_close(sums[stop.n_sources - 1].diff(dim=0), stream, cause)

    def _check_projections(self, seen: dict[Any, Tensor]) -> None:
        for layer in range(self.graph.n_layers):
            normed = self.normed(layer, seen[layer, "ln1.hook_in"])
            for kind in HEAD_READERS:
                weight, bias = self.projection(layer, kind, torch.arange(self.graph.n_heads))
                name = projection_point(layer, kind)
                cause = f"{name} is not a projection of the normed stream"
                self._require_close((normed @ weight.mT + bias).transpose(0, 1), seen[name], cause)

    def _require_close(self, ours: Tensor, theirs: Tensor, cause: str) -> None:
        tolerance = 0.01 if self._dtype.itemsize >= 4 else 0.1
        if (ours.float() - theirs.float()).norm() > tolerance * theirs.float().norm():
            self._refuse(cause)

    def _refuse(self, cause: str) -> NoReturn:
        name = type(self.model.original_model).__name__
        raise ModelError(f"The edges of this {name} cannot be followed: {cause}.")
