"""The loss on each answer's first token, and its gradient, under many injections."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.edits.injection import Injection, stacked
from site_interp.engine.memory import within_memory
from site_interp.engine.questions import Questions
from site_interp.engine.running import running
from site_interp.engine.stepping import cross_entropy, target_losses
from site_interp.engine.tree import PrefixTree, batches
from site_interp.engine.variants import gated, of_injections
from site_interp.errors import NonFiniteError
from site_interp.models.borrowing import hooked, input_device
from site_interp.models.tokens import Prompter, Tokens


def first_token_table(
    model: TransformerBridge,
    questions: Questions,
    injections: Sequence[Injection | None],
    token_budget: int,
) -> Float[Tensor, "injection item"]:
    """Each item's loss under each injection."""
    with running(model, token_budget):
        variants = of_injections(model, injections)
        return require_finite(
            target_losses(model, *prompts_and_targets(model, questions), variants, token_budget).T
        )


@within_memory
def first_token_gradients(
    model: TransformerBridge,
    questions: Questions,
    injections: Sequence[Injection | None],
    token_budget: int,
) -> Float[Tensor, "injection layer head"]:
    """The gradient of the mean loss by each injection's α."""
    with running(model, token_budget):
        prompts, targets = prompts_and_targets(model, questions)
        embeddings, which, alphas = stacked(injections, input_device(model))
        variants, count = gated(embeddings, which, alphas.requires_grad_()), len(which)
        for indices, size in batches([prompt[:-1] for prompt in prompts], token_budget, count):
            with PrefixTree(model, size, token_budget) as tree:
                prefixes = tree.prefill([prompts[i][:-1] for i in indices])
                rows = [i for i in indices for _ in range(count)]
                paths = [prefix for prefix in prefixes for _ in range(count)]
                wanted = torch.tensor([targets[i][0] for i in rows])
                for one in tree.chains(paths, [prompts[i][-1:] for i in rows]):
                    cells = one.layout.cells
                    with torch.enable_grad(), hooked(model, variants.hooks(cells % count, cells)):
                        losses = cross_entropy(one.logits(), wanted[one.layout.span])
                        losses.sum().backward(inputs=[alphas])
        assert alphas.grad is not None
        return require_finite(alphas.grad.cpu() / len(prompts))


def prompts_and_targets(
    model: TransformerBridge, questions: Questions
) -> tuple[list[Tokens], list[Tokens]]:
    """The prompts, and each answer's first token."""
    prompter, examples = (
        Prompter(model, questions.template),
        questions.task.items(questions.split, questions.limit),
    )
    prompts = [questions.prompt(prompter, item) for item in range(len(examples))]
    return prompts, [prompter.answer_tokens(example)[:1] for example in examples]


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise NonFiniteError(
            "A loss, gradient or activation is NaN or infinite. Try dtype float32."
        )
    return values.contiguous()
