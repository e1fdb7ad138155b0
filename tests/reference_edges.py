"""Edges, written plainly: one prompt, and each reader with an input of its own.

A head is run by itself, as the model's whole attention module with its q, k and v made from three
inputs, of which only that head's z is kept.
"""

from contextlib import ExitStack

import torch

PARTS = {  # blocks, the final norm, and in a block: its two norms, attention, and its projection
    "gpt2": ("transformer.h", "transformer.ln_f", "ln_1", "ln_2", "attn", "c_proj"),
    "gpt_neox": (
        "gpt_neox.layers",
        "gpt_neox.final_layer_norm",
        "input_layernorm",
        "post_attention_layernorm",
        "attention",
        "dense",
    ),
}
LLAMA = (
    "model.layers",
    "model.norm",
    "input_layernorm",
    "post_attention_layernorm",
    "self_attn",
    "o_proj",
)


class Edges:
    def __init__(self, reference):
        self.reference = reference
        self.model = reference.model
        self.kind = self.model.config.model_type
        blocks, final, *self.names = PARTS.get(self.kind, LLAMA)
        self.blocks = self.model.get_submodule(blocks)
        self.final = self.model.get_submodule(final)
        self.heads = reference.heads

    def start(self, prompt):
        """The embedded prompt, and the arguments that each layer's attention gets."""
        seen = []
        with ExitStack() as stack, torch.no_grad():
            stack.enter_context(
                self.blocks[0].register_forward_pre_hook(lambda _, a: seen.append(a[0]))
            )
            for block in self.blocks:
                attention = getattr(block, self.names[2])
                keep = lambda _, args, options: seen.append(dict(options))  # noqa: E731
                stack.enter_context(attention.register_forward_pre_hook(keep, with_kwargs=True))
            self.model(self.reference.tokens(prompt), use_cache=False)
        for options in seen[1:]:
            options.pop("hidden_states", None)
        return seen[0], seen[1:]

    def z(self, block, options, q, k, v):
        """Of all heads, if they had these three inputs."""
        norm, _, attention, projection = self.names
        attention = getattr(block, attention)
        q, k, v = map(getattr(block, norm), (q, k, v))
        found = []

        def fused(layer, args, y):
            shape = (3, -1) if self.kind == "gpt2" else (self.heads, 3, -1)
            parts = [
                layer.forward(x).unflatten(-1, shape)[..., i, :] for i, x in enumerate((q, k, v))
            ]
            return torch.stack(parts, dim=-2).view_as(y)

        with ExitStack() as stack:
            if self.kind in PARTS:
                layer = attention.c_attn if self.kind == "gpt2" else attention.query_key_value
                stack.enter_context(layer.register_forward_hook(fused))
            else:
                stack.enter_context(attention.k_proj.register_forward_pre_hook(lambda *_: (k,)))
                stack.enter_context(attention.v_proj.register_forward_pre_hook(lambda *_: (v,)))
            keep = lambda _, args: found.append(args[0])  # noqa: E731
            stack.enter_context(getattr(attention, projection).register_forward_pre_hook(keep))
            attention(q, **options)
        return found[0].unflatten(-1, (self.heads, -1))

    def run(self, prompt, shift=None, embedded=None, output=None, change_z=None):
        """The last logits, each source's output, and each reader's input.

        `shift(reader, outputs)` is added to that reader's input. `output(source, value)` is what
        that source then gives, and `change_z(layer, z)` is an edit.
        """
        start, options = self.start(prompt)
        outputs, inputs, biases = {}, {}, []

        def write(source, value):
            outputs[source] = output(source, value) if output else value

        def read(reader, earlier):
            stream = sum(earlier.values()) + sum(biases)
            inputs[reader] = stream + (shift(reader, earlier) if shift else 0)
            return inputs[reader]

        write("input", start if embedded is None else embedded)
        for layer, block in enumerate(self.blocks):
            before = dict(outputs)
            heads = [f"a{layer}.h{h}" for h in range(self.heads)]
            z = [
                self.z(block, options[layer], *(read(f"{head}<{x}>", before) for x in "qkv"))[
                    :, :, h
                ]
                for h, head in enumerate(heads)
            ]
            z = torch.stack(z, dim=2)
            z = change_z(layer, z) if change_z else z
            if self.kind == "gpt_neox":
                read(f"m{layer}", before)
            project = getattr(getattr(block, self.names[2]), self.names[3])
            biases.append(project(torch.zeros_like(z).flatten(2)))
            for h, head in enumerate(heads):
                alone = z * (torch.arange(self.heads, device=z.device) == h)[:, None]
                value = project(alone.flatten(2)) - biases[-1]
                if self.kind == "gemma3_text":
                    norm = block.post_attention_layernorm
                    scale = (
                        project(z.flatten(2)).square().mean(-1, keepdim=True) + norm.eps
                    ).sqrt()
                    value = value / scale * (1 + norm.weight)
                write(head, value)
            x = inputs[f"m{layer}"] if self.kind == "gpt_neox" else read(f"m{layer}", outputs)
            if self.kind == "gemma3_text":
                value = block.post_feedforward_layernorm(
                    block.mlp(block.pre_feedforward_layernorm(x))
                )
            else:
                value = block.mlp(getattr(block, self.names[1])(x))
            write(f"m{layer}", value)
        logits = self.model.get_output_embeddings()(self.final(read("logits", outputs)))
        return logits[0, -1], outputs, inputs

    def cut(self, prompt, replaced, is_cut, **options):
        """The last logits. `replaced(source, value)` is what a cut edge carries."""

        def shift(reader, outputs):
            cut = [source for source in outputs if is_cut(f"{source}->{reader}")]
            return sum(replaced(source, outputs[source]) - outputs[source] for source in cut)

        with torch.no_grad():
            return self.run(prompt, shift, **options)[0].cpu()

    def scores(self, prompt, replaced, metric, shares, moves_all=False, **options):
        """By edge: (own − replaced output) times the mean gradient at so far along the way."""
        with torch.no_grad():
            own = self.run(prompt, **options)[1]
        gaps = {source: replaced(source, value) - value for source, value in own.items()}
        scores = {}
        for share in shares:
            feeding = {}

            def pinned(source, value, share=share):
                return own[source] + share * gaps[source] + (value - value.detach())

            def note(reader, outputs, feeding=feeding):
                feeding[reader] = list(outputs)
                return 0

            embedded = (own["input"] + share * gaps["input"]).requires_grad_()
            logits, _, inputs = self.run(
                prompt, note, embedded, pinned if moves_all else None, **options
            )
            gradients = torch.autograd.grad(metric(logits), list(inputs.values()))
            for reader, gradient in zip(inputs, gradients, strict=True):
                for source in feeding[reader]:
                    edge = f"{source}->{reader}"
                    part = -(gaps[source] * gradient).sum().item() / len(shares)
                    scores[edge] = scores.get(edge, 0) + part
        return scores

    def from_prompt(self, other, partners):
        """A `replaced` that takes the other prompt's outputs, at the tokens that have partners."""
        with torch.no_grad():
            outputs = self.run(other)[1]

        def replaced(source, value):
            value = value.clone()
            value[:, list(partners)] = outputs[source][:, list(partners.values())]
            return value

        return replaced
