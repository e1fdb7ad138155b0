"""Few-shot prompts, and the task embedding that is their heads' mean output."""

from collections.abc import Sequence

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.sampling import embedding_examples
from site_interp.edits.identity import require_shape
from site_interp.edits.injection import Embedding
from site_interp.engine import mean_activations
from site_interp.errors import TaskError
from site_interp.methods.request import Failed, FilledFit
from site_interp.models.tokens import Prompter, Tokens


def few_shot_prompts(model: TransformerBridge, fit: FilledFit) -> list[Tokens]:
    """`n_prompts` prompts, each of `n_shots` training examples and a query from among the rest."""
    prompter = Prompter(model, fit.template)
    drawn = embedding_examples(fit.task, fit.recipe.n_prompts, fit.recipe.n_shots, fit.seed)
    return [
        prompter.encode(
            prompter.text(query.input, shots),
            f"{fit.task.name}, {len(shots)}-shot prompt {number} (query {query.input[:40]!r}),",
        )
        for number, (*shots, query) in enumerate(drawn, start=1)
    ]


def task_embeddings(model: TransformerBridge, fits: Sequence[FilledFit]) -> list[Embedding]:
    """Each fit's given or stored embedding, or else its task's, computed now."""
    found = {}
    prompts = {}
    for i, fit in enumerate(fits):
        known = fit.stored_embedding if fit.embedding is None else fit.embedding
        if isinstance(known, Failed):
            raise TaskError(known.message)
        if known is None:
            prompts[i] = few_shot_prompts(model, fit)
        else:
            require_shape(model, tuple(known.shape))
            found[i] = known
    if prompts:
        found.update(zip(prompts, mean_activations(model, list(prompts.values())), strict=True))
    return [found[i] for i in range(len(fits))]


def tail_embeddings(model: TransformerBridge, fits: Sequence[FilledFit]) -> list[Embedding]:
    """Each task's mean at the tokens of answers: of every answer in its first few-shot prompt."""
    groups = []
    for fit in fits:
        prompter = Prompter(model, fit.template)
        (drawn,) = embedding_examples(fit.task, 1, fit.recipe.n_shots, fit.seed)
        prompts = []
        for place, example in enumerate(drawn):
            answer = prompter.answer_tokens(example)
            label = f"{fit.task.name}, {place}-shot prompt (query {example.input[:40]!r}),"
            start = prompter.encode(
                prompter.text(example.input, drawn[:place]), label, len(answer) + 1
            )
            prompts += [start + answer[: i + 1] for i in range(len(answer))]
        groups.append(prompts)
    return list(mean_activations(model, groups))
