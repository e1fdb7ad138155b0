"""SITE's first stage: a task's embedding from few-shot prompts."""

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.sampling import embedding_examples
from site_interp.data.task import Task
from site_interp.data.templates import Template
from site_interp.models.tokens import Prompter, Tokens
from site_interp.settings.recipe import Recipe


def embedding_prompts(
    model: TransformerBridge, task: Task, template: Template, recipe: Recipe, seed: int
) -> list[Tokens]:
    """The few-shot prompts whose mean activations are the task's embedding."""
    prompter = Prompter(model, template)
    drawn = embedding_examples(task, recipe.n_prompts, recipe.n_shots, seed)
    return [
        prompter.encode(
            prompter.text(query.input, shots),
            f"{task.name}, {recipe.n_shots}-shot prompt {number} (query {query.input[:40]!r}),",
        )
        for number, (*shots, query) in enumerate(drawn, start=1)
    ]
