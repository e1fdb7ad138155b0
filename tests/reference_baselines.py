"""Function Vectors and MTV, written plainly: one head, or one mask, and one full pass at a time."""

from contextlib import contextmanager

import torch


def probability(reference, prompt, target, embedding=None, alpha=None):
    with torch.no_grad():
        return reference.logits(prompt, embedding, alpha).softmax(-1)[target].item()


def indirect_effect(reference, means, drawn, heads=None):
    """`drawn` holds each prompt's demonstrations, labels shuffled, and then its query."""
    effect = torch.zeros(means.shape[:2])
    for *shots, (x, y) in drawn:
        prompt, target = (
            reference.prompt(x, shots),
            reference.first_token(x, reference.answer(x, y)),
        )
        before = probability(reference, prompt, target)
        for head in heads or range(effect.numel()):
            alone = torch.zeros(effect.numel())
            alone[head] = 1
            after = probability(reference, prompt, target, means, alone.view_as(effect))
            effect.view(-1)[head] += (after - before) / len(drawn)
    return effect


def function_vector(reference, means, effect, count):
    vector, heads = 0, effect.shape[1]
    for index in effect.flatten().topk(count).indices.tolist():
        layer, head = divmod(index, heads)
        projection = reference.projections[layer]
        weight = projection.weight if type(projection).__name__ == "Conv1D" else projection.weight.T
        vector = vector + means[layer, head] @ weight.cpu().float().unflatten(0, (heads, -1))[head]
    return vector


@contextmanager
def adding(reference, vector, layer, start):
    base = reference.model.base_model
    blocks = base.h if hasattr(base, "h") else base.layers

    def add(module, args, output):
        x = (output[0] if isinstance(output, tuple) else output).clone()
        x[:, start:] += vector.to(x)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    handle = blocks[layer].register_forward_hook(add)
    try:
        yield
    finally:
        handle.remove()


def generate(reference, prompt, changed, new_tokens):
    """Without a cache. `changed(start)` changes every position from the prompt's last on."""
    tokens = reference.tokens(prompt)
    length = tokens.shape[1]
    with torch.no_grad(), changed(length - 1):
        for _ in range(new_tokens):
            tokens = torch.cat([tokens, reference.last_logits(tokens).argmax().view(1, 1)], dim=1)
    return tokens[0, length:].tolist()


def mtv_probabilities(reference, embedding, examples, draw, lr=0.1):
    """`draw(step, probabilities)` gives a step's masks."""
    logits = torch.full(embedding.shape[:2], -1.0, requires_grad=True)
    adam = torch.optim.Adam([logits], lr=lr)
    for step, example in enumerate(examples):
        p = logits.sigmoid().clamp(0.001, 0.999)
        masks = draw(step, p.detach())
        with torch.no_grad():
            losses = torch.stack([reference.loss(example, embedding, mask) for mask in masks])
        scores = (losses - losses.mean()) / (losses.std() + 0.001)
        adam.zero_grad()
        sum(
            score * (mask * p.log() + (1 - mask) * (1 - p).log()).sum()
            for mask, score in zip(masks, scores, strict=True)
        ).backward()
        adam.step()
    return logits.detach().sigmoid().clamp(0.001, 0.999)
