"""How a model's heads and MLPs write to the residual stream, and how they read it.

A block norms the stream once, and projects it for all heads at once. To give one reader another
input, that reader needs a norm and a projection of its own, and those are here. Families differ:

- GPT-J, Phi and Cohere have one norm for both attention and the MLP, and OLMo-2 has none there.
- Gemma and OLMo-2 norm the sum of the heads' outputs, and Granite scales it.
- OLMo-2 and Cohere norm the queries, and the keys, of all heads with one weight.

A configuration does not say that a model works in one of these ways. So `wiring_check.py` tests
each model on a few tokens.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.edges import HEAD_READERS, Graph, Stop
from site_interp.models.architecture import has_joint_norm, replaced_attribute
from site_interp.models.bridges import model_dtype
from site_interp.models.hook_points import NamedHook, hook_name, hook_points, hooked
from site_interp.models.linear_layers import linear
from site_interp.models.matrices import Bias, Matrix, matrix_of

Stream = Float[Tensor, "cell d_model"]
Inputs = Float[Tensor, "reader cell d_model"]
Projected = Float[Tensor, "reader cell d_head"]
Z = Float[Tensor, "cell head d_head"]
Heads = Int[Tensor, " reader"] | None
"""The numbers of some heads of a layer, in order. None stands for all of its heads."""


class Given(NamedTuple):
    """What the readers at one stop get in place of the residual stream."""

    stream: Stream
    own: Mapping[str, tuple[Heads, Projected]] = {}
    """For each of q, k and v, this holds the heads that get their own values, and those values."""


def graph_of(model: TransformerBridge) -> Graph:
    cfg = model.cfg
    return Graph(cfg.n_layers, cfg.n_heads, bool(cfg.parallel_attn_mlp), cfg.d_model)


class Wiring:
    """The wiring of one model, for one job. Make it inside `running`."""

    def __init__(self, model: TransformerBridge) -> None:
        self.model = model
        self.blocks = list(model.blocks)
        self.graph = graph_of(model)
        self.dtype = model_dtype(model)
        self.d_head = model.cfg.d_head
        self._key_heads = model.cfg.n_key_value_heads or model.cfg.n_heads
        self.norms_heads = self._has("ln1_post.hook_in")
        self._norms_attention = self._has("ln1.hook_in")
        self.shares_norm = self._norms_attention and not self._has("ln2.hook_in")
        self._multiplier = getattr(self.blocks[0], "residual_contribution_scale", 1)
        parts = [block.attn.submodules.get(name) for block in self.blocks for name in "qkvo"]
        layers = [getattr(part, "original_component", None) for part in parts]
        self._forwards = {layer: layer.forward for layer in layers if layer is not None}
        attention = self.blocks[0].attn
        self._jointly_normed = {k for k in "qk" if has_joint_norm(attention, k, self.d_head)}

    def point(self, stop: Stop) -> str:
        """Return the hook point at which a stop's readers get their input."""
        if stop.layer == self.graph.n_layers:
            return "ln_final.hook_in"
        norm, part = ("ln1", "attn") if stop.is_attention else ("ln2", "mlp")
        return hook_name(stop.layer, f"{norm if self._has(f'{norm}.hook_in') else part}.hook_in")

    def projection_point(self, layer: int, kind: str) -> str:
        """Return the hook point after which each head's q, k or v is that head's alone."""
        part = f"{kind}_norm" if kind in self._jointly_normed else kind
        return hook_name(layer, f"attn.{part}.hook_out")

    def reading_hooks(self, read: Callable[[Stop, Stream], Given | None]) -> list[NamedHook]:
        """Return hooks that show `read` the stream at each stop, and pass on what it returns."""
        streams: dict[int, Stream] = {}
        waiting: dict[str, tuple[Heads, Projected]] = {}

        def at_stop(stop: Stop, x: Tensor, hook: Any) -> Tensor:
            stream = x.reshape(-1, x.shape[-1])
            is_normed = self.shares_norm and stop.layer in streams
            if is_normed:
                stream = streams.pop(stop.layer)
            elif self.shares_norm and stop.is_attention:
                streams[stop.layer] = stream
            given = read(stop, stream) or Given(stream)
            waiting.update({self.projection_point(stop.layer, k): v for k, v in given.own.items()})
            value = given.stream.to(x)
            return (self._normed(stop.layer, value) if is_normed else value).view_as(x)

        def at_projection(name: str, x: Tensor, hook: Any) -> Tensor | None:
            if name not in waiting:
                return None
            heads, values = waiting.pop(name)
            by_head = values.to(x).transpose(0, 1)
            if heads is not None:
                mixed = x.reshape(len(by_head), -1, self.d_head).clone()
                mixed[:, heads.to(x.device)] = by_head
                return mixed.view_as(x)
            return by_head.reshape(x.shape)

        stops = [(self.point(stop), partial(at_stop, stop)) for stop in self.graph.stops]
        projections = [(name, partial(at_projection, name)) for name in self.projection_points()]
        return [*stops, *projections]

    def projection_points(self) -> list[str]:
        layers = range(self.graph.n_layers)
        return [self.projection_point(layer, kind) for layer in layers for kind in HEAD_READERS]

    def projections(self, block: Any) -> list[tuple[Any, int]]:
        """Return a block's q, k, v and output projections, each with the width of its result."""
        of_keys = self._key_heads * self.d_head
        widths = [self.graph.n_heads * self.d_head, of_keys, of_keys, self.model.cfg.d_model]
        return [(block.attn.submodules[name], n) for name, n in zip("qkvo", widths, strict=True)]

    def project(self, layer: int, kind: str, heads: Heads, inputs: Inputs) -> Projected:
        """Return the q, k or v of some heads, each from its own input or all from the only one."""
        weight, bias = self._matrix(layer, kind)
        count = self.graph.n_heads if heads is None else len(heads)
        normed = self._normed(layer, inputs.to(weight))
        if kind in self._jointly_normed:
            whole = linear(normed, weight, bias)
            return self._jointly(layer, kind, heads, whole.expand(count, -1, -1))
        normed = normed.expand(count, -1, -1)
        weights = self._of_heads(weight, heads)
        values = torch.bmm(normed.reshape(len(weights), -1, normed.shape[-1]), weights.mT)
        if bias is not None:
            values = values + self._of_heads(bias, heads)[:, None]
        return values.view(count, -1, self.d_head)

    def pull_back(
        self, layer: int, kind: str, heads: Heads, inputs: Inputs, gradient: Projected
    ) -> Inputs:
        """Take a gradient by the result of `project` back to its inputs."""
        with torch.enable_grad():
            inputs = inputs.detach().requires_grad_()
            if kind in self._jointly_normed:
                result = self.project(layer, kind, heads, inputs)
            else:
                weights = self._of_heads(self._matrix(layer, kind)[0], heads)
                result = self._normed(layer, inputs.to(weights))
                gradient = torch.bmm(gradient.reshape(len(weights), -1, self.d_head), weights)
        return torch.autograd.grad(result, inputs, gradient.view_as(result))[0]

    def head_outputs(self, layer: int, heads: Heads, z: Z) -> Float[Tensor, "head cell d_model"]:
        """Return what some heads write, without any bias and before any norm of their sum."""
        weight = self._matrix(layer, "o")[0]
        weights = self._of_heads(weight.T, heads)
        z = z if heads is None else z[:, heads.to(z.device)]
        outputs = torch.bmm(z.to(weights).transpose(0, 1), weights)
        return outputs if self._multiplier == 1 else outputs * self._multiplier

    def heads_sum(self, layer: int, z: Z) -> Stream:
        """Return what all the heads write together, with the bias and before any norm."""
        weight, bias = self._matrix(layer, "o")
        total = linear(z.flatten(1).to(weight), weight, bias)
        return total if self._multiplier == 1 else total * self._multiplier

    def added_by_heads(self, layer: int, total: Float[Tensor, "*cell d_model"]) -> Tensor:
        """Return what a layer adds to the stream, where its heads write this sum."""
        if not self.norms_heads:
            return total
        return self.blocks[layer].ln1_post.original_component(total)

    def change_by_heads(self, layer: int, z: Z, change: Z) -> Stream:
        """Return how far the stream moves where a layer's z moves by `change`."""
        weight = self._matrix(layer, "o")[0]
        moved = linear(change.flatten(1).to(weight), weight) * self._multiplier
        if not self.norms_heads:
            return moved
        total = self.heads_sum(layer, z).float()
        return self.added_by_heads(layer, total + moved) - self.added_by_heads(layer, total)

    def gain(self, layer: int, like: Tensor) -> Float[Tensor, " d_model"]:
        """Return the weight of the norm of the heads' sum, which is its value at a constant."""
        return self.added_by_heads(layer, like.new_full(like.shape[-1:], 100, dtype=torch.float32))

    @contextmanager
    def ungrouped(self) -> Iterator[None]:
        """Give each query head its own copy of the keys and values that it shares with others."""
        group = self.graph.n_heads // self._key_heads

        def repeat(x: Float[Tensor, "lane width ..."], hook: Any) -> Tensor:
            by_head = x.reshape(*x.shape[:2], -1, 1, self.d_head)
            copies = by_head.expand(-1, -1, -1, group, -1)
            return copies.reshape(*x.shape[:2], -1, *x.shape[3:])

        with ExitStack() as stack:
            for layer, block in enumerate(self.blocks if group > 1 else []):
                own = block.attn.original_component
                stack.enter_context(replaced_attribute(own, "num_key_value_groups", 1))
                # TransformerLens counts a fused layer's heads itself.
                if hasattr(block.attn, "qkv"):
                    counted = block.attn.config, "n_key_value_heads", self.graph.n_heads
                    stack.enter_context(replaced_attribute(*counted))
                hooks = [(self.projection_point(layer, kind), repeat) for kind in "kv"]
                stack.enter_context(hooked(self.model, hooks))
            yield

    def _has(self, point: str) -> bool:
        return hook_name(0, point) in hook_points(self.model)

    def _normed(self, layer: int, x: Float[Tensor, "... d_model"]) -> Tensor:
        return self.blocks[layer].ln1.original_component(x) if self._norms_attention else x

    def _jointly(
        self, layer: int, kind: str, heads: Heads, whole: Float[Tensor, "reader cell d_out"]
    ) -> Projected:
        """Norm each reader's projection for all heads, and keep that reader's head of it."""
        norm = getattr(self.blocks[layer].attn, f"{kind}_norm").original_component
        normed = norm(whole.unflatten(-1, norm.weight.shape))
        by_head = normed.reshape(*whole.shape[:2], -1, self.d_head)
        readers = torch.arange(len(whole), device=whole.device)
        asked = readers if heads is None else heads.to(whole.device)
        return by_head[readers, :, asked // (self.graph.n_heads // by_head.shape[2])]

    def _of_heads(self, rows: Float[Tensor, "d_heads ..."], heads: Heads) -> Tensor:
        """Return the rows of these query heads, as [reader, d_head, ...].

        For all heads it returns a view, in which grouped heads have their shared rows once.
        """
        by_head = rows.unflatten(0, (-1, self.d_head))
        if heads is None:
            return by_head
        return by_head[heads.to(rows.device) // (self.graph.n_heads // len(by_head))]

    def _matrix(self, layer: int, name: str) -> tuple[Matrix, Bias]:
        d_in = self.graph.n_heads * self.d_head if name == "o" else self.model.cfg.d_model
        part = self.blocks[layer].attn.submodules[name].original_component
        # Some layers must be run to find their matrix, even in a pass that skips them.
        with replaced_attribute(part, "forward", self._forwards[part]):
            return matrix_of(part, d_in, self.dtype)
