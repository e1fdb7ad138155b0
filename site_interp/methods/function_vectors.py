"""Function Vectors (Todd et al. 2023).

1. Keep the validation items whose first answer token the model gets right with demonstrations.
2. Average each head's output at the last token of few-shot prompts that ask those items.
3. On such prompts with the demonstrations' labels shuffled, put one head at a time at its mean. Its
   indirect effect is the mean gain in the right token's probability. All heads are variants on one
   prefix.
4. The vector is the sum of what the heads of highest effect write at their means. It is added to
   one block's output, at the last prompt token and at every generated token.
"""

import dataclasses
import warnings
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.sampling import training_sample, without_replacement
from site_interp.data.task import Example, Task
from site_interp.data.templates import Template
from site_interp.edits.architecture import head_shape
from site_interp.edits.function_vector import FunctionVector
from site_interp.edits.injection import Embedding, highest
from site_interp.engine.capture import mean_heads
from site_interp.engine.inspection import written_by
from site_interp.engine.probing import prompts_and_targets, require_finite
from site_interp.engine.questions import Questions
from site_interp.engine.running import running
from site_interp.engine.stepping import Logits, target_losses
from site_interp.engine.variants import added, gated, of_injections
from site_interp.errors import TaskWarning
from site_interp.methods.record import record
from site_interp.models.borrowing import input_device
from site_interp.models.tokens import Prompter, Tokens
from site_interp.settings.recipe import Baselines, Recipe


def fit_function_vector(
    model: TransformerBridge,
    task: Task,
    template: Template,
    seed: int,
    recipe: Recipe,
    options: Baselines,
    token_budget: int,
    progress: bool,
) -> FunctionVector:
    with running(model, token_budget):
        layers, heads, _ = head_shape(model)
        count = options.fv_heads or min(layers * heads, max(10, round(0.02 * layers * heads)))
        layer = layers // 3 if options.fv_layer is None else options.fv_layer
        options.check_shape(layers, heads)
        prompter = Prompter(model, template)
        questions = Questions(
            task=task,
            template=template,
            split="valid",
            limit=recipe.n_valid,
            seed=seed,
            n_shots=recipe.n_shots,
            demo_sets=options.fv_demo_sets,
        )
        kept = _known_items(model, questions, token_budget)

        def prompt(purpose: str, number: int) -> tuple[Tokens, Tokens]:
            *shots, query = drawn_examples(task, kept, recipe.n_shots, seed, purpose, number)
            label = f"{task.name}, a {recipe.n_shots}-shot prompt (query {query.input[:40]!r}),"
            tokens = prompter.encode(prompter.text(query.input, shots), label)
            return tokens, prompter.answer_tokens(query)[:1]

        clean = [prompt("means", i)[0] for i in range(options.fv_prompts)]
        prompts, targets = zip(
            *(prompt("effect", i) for i in range(options.fv_effect_prompts)), strict=True
        )
        means = require_finite(mean_heads(model, [clean], token_budget, progress)[0])
        effect = indirect_effect(model, means, prompts, targets, token_budget)
        chosen = highest(effect, count)
        vector = sum(written_by(model, i, z) for i, z in enumerate(means * chosen.unsqueeze(-1)))
        assert isinstance(vector, Tensor)
        if layer == "best":
            zero_shot = dataclasses.replace(questions, n_shots=0)
            every = added(vector.expand(layers, -1), range(layers))
            losses = target_losses(
                model, *prompts_and_targets(model, zero_shot), every, token_budget
            )
            layer = int(losses.mean(0).argmin())
    settings = options.of("fv", recipe) | {"kept": len(kept)}
    made = record(model, task, template, seed, settings)
    return FunctionVector(means, chosen, vector=vector, layer=layer, indirect_effect=effect, **made)


def indirect_effect(
    model: TransformerBridge,
    means: Embedding,
    prompts: Sequence[Tokens],
    targets: Sequence[Tokens],
    token_budget: int,
) -> Float[Tensor, "layer head"]:
    layers, heads, _ = means.shape
    alphas = torch.cat([torch.zeros(1, layers * heads), torch.eye(layers * heads)])
    device = input_device(model)
    variants = gated(
        means[None].to(device), [0] * len(alphas), alphas.view(-1, layers, heads).to(device)
    )
    chances = require_finite(-target_losses(model, prompts, targets, variants, token_budget)).exp()
    return (chances[:, 1:] - chances[:, :1]).mean(0).view(layers, heads)


def drawn_examples(
    task: Task, kept: Sequence[Example], n_shots: int, seed: int, purpose: str, number: int
) -> list[Example]:
    """One prompt's demonstrations and then its query. For the `effect`, labels are shuffled."""
    name = f"fv/{purpose}/{number}"
    shots = training_sample(task, n_shots, seed, name)
    if purpose == "effect":
        order = without_replacement(n_shots, n_shots, seed, f"{name}/labels")
        shots = [Example(x, shots[i].output) for (x, _), i in zip(shots, order, strict=True)]
    return [*shots, kept[without_replacement(len(kept), 1, seed, f"{name}/query")[0]]]


def _known_items(
    model: TransformerBridge, questions: Questions, token_budget: int
) -> Sequence[Example]:
    def right(logits: Logits, targets: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        return (logits.argmax(-1).cpu() == targets).float()

    plain, items = (
        of_injections(model, [None]),
        questions.task.items(questions.split, questions.limit),
    )
    hits = target_losses(model, *prompts_and_targets(model, questions), plain, token_budget, right)
    if kept := [item for item, hit in zip(items, hits[:, 0], strict=True) if hit]:
        return kept
    warnings.warn(
        f"{questions.task.name}: the model gets no validation item right with "
        f"{questions.n_shots} shots, so "
        "the function vector is taken from all of them.",
        TaskWarning,
        stacklevel=2,
    )
    return items
