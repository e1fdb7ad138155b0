"""The tuned recipe and I2CL, written plainly: one example at a time, on plain transformers."""

import math
from contextlib import ExitStack

import torch


def answer_tokens(reference, x, y, ending=""):
    """The prompt's length, and the tokens of prompt, answer and ending."""
    length = reference.tokens(reference.query(x)).shape[1]
    return length, reference.tokens(reference.query(x) + reference.answer(x, y) + ending)


def tail_mean(reference, drawn):
    """The heads' mean output at every answer token of one few-shot prompt."""
    found = []
    for place, (x, y) in enumerate(drawn):
        prompt = reference.prompt(x, drawn[:place])
        start = reference.tokens(prompt).shape[1]
        layers = []

        def record(layer, z, layers=layers, start=start):
            layers.append(z[start:].cpu())
            return z

        with torch.no_grad(), reference.before_projections(record):
            reference.last_logits(reference.tokens(prompt + reference.answer(x, y)))
        found.append(torch.stack(layers, dim=1))
    return torch.cat(found).mean(0)


def logits(reference, tokens, length, t, alpha, tail, share):
    """At every token from the prompt's last on."""

    def change(layer, z):
        rows = list(z)
        for position in range(length - 1, len(rows)):
            first = position == length - 1
            a = (alpha[layer] if first else alpha[layer] * share[layer])[:, None].to(z.device)
            rows[position] = (1 - a) * rows[position] + a * (t if first else tail)[layer].to(
                z.device
            )
        return torch.stack(rows)

    with reference.before_projections(change):
        return reference.model(input_ids=tokens, use_cache=False).logits[0, length - 1 :].cpu()


def line_loss(reference, example, tensors):
    length, tokens = answer_tokens(reference, *example, "\n")
    found = logits(reference, tokens[:, :-1], length, *tensors)
    return torch.nn.functional.cross_entropy(found, tokens[0, length:].cpu(), reduction="sum")


def generate(reference, x, tensors, new_tokens):
    tokens = reference.tokens(reference.query(x))
    length = tokens.shape[1]
    for _ in range(new_tokens):
        best = logits(reference, tokens, length, *tensors)[-1].argmax()
        tokens = torch.cat([tokens, best.view(1, 1).to(tokens.device)], dim=1)
    return tokens[0, length:].tolist()


def train(reference, batches, t, tail, decay_after):
    """After each step, the averaged (embedding, α, tail embedding, share), and the step's loss."""
    gates = [torch.zeros(t.shape[:2]), torch.full(t.shape[:2], -1.0)]
    offsets = [torch.zeros_like(t), torch.zeros_like(t)]
    params = [p.requires_grad_() for p in (*gates, *offsets)]
    adam = torch.optim.Adam([{"params": gates}, {"params": offsets}], betas=(0.8, 0.95))
    sizes = [mean.norm(dim=-1, keepdim=True) / math.sqrt(mean.shape[-1]) for mean in (t, tail)]

    def tensors(a, b, first, later):
        return t + sizes[0] * first, a.sigmoid(), tail + sizes[1] * later, b.sigmoid()

    average = [p.detach().clone() for p in params]
    found = []
    for step, batch in enumerate(batches, start=1):
        for group, rate in zip(adam.param_groups, (0.5, 0.07), strict=True):
            group["lr"] = rate * min(1, math.sqrt(decay_after / step))
        adam.zero_grad()
        loss = sum(line_loss(reference, e, tensors(*params)) for e in batch) / len(batch)
        loss.backward()
        adam.step()
        average = [0.7 * old + 0.3 * p.detach() for old, p in zip(average, params, strict=True)]
        found.append((tensors(*average), loss.item()))
    return found


def _outputs(reference):
    """Each block's attention and MLP, of a Llama."""
    blocks = reference.model.model.layers
    return [[block.self_attn.o_proj for block in blocks], [block.mlp for block in blocks]]


def _hooked(reference, change):
    stack = ExitStack()
    for kind, modules in enumerate(_outputs(reference)):
        for layer, module in enumerate(modules):
            hook = module.register_forward_hook(lambda _, args, y, at=(kind, layer): change(at, y))
            stack.enter_context(hook)
    return stack


def i2cl(reference, demonstrations, batches):
    """The means as [kind, layer, d_model], and λ and β after the last step."""
    shape = 2, len(reference.projections)
    means = torch.zeros(*shape, reference.model.config.hidden_size)

    def record(at, y):
        means[at] += y[0, -1].cpu() / len(demonstrations)

    for x, y in demonstrations:
        with torch.no_grad(), _hooked(reference, record):
            reference.last_logits(answer_tokens(reference, x, y)[1])
    weight = torch.full(shape, 0.1, requires_grad=True)
    keep = torch.ones(shape, requires_grad=True)
    adam = torch.optim.AdamW([weight, keep], lr=0.01)
    for batch in batches:
        adam.zero_grad()
        with _hooked(reference, lambda at, y: (weight[at] * means[at]).to(y) + keep[at].to(y) * y):
            loss = sum(reference.loss(example, None, None) for example in batch) / len(batch)
        loss.backward()
        adam.step()
    return means, weight.detach(), keep.detach()
