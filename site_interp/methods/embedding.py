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
