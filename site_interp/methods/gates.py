"""SITE's second stage: gates for several independent problems, fitted in lockstep.

A step takes each problem's next zero-shot examples and runs all their last tokens in one pass, each
with its own problem's α and its own task's embedding. The earlier tokens do not depend on α: they
are computed ahead, for as many steps as the token budget holds. Validation waits until the end,
where all the checkpoints are variants on each validation prompt.

Where the loss reads the whole answer, its tokens follow the last prompt token in the same pass,
uninjected, and the gradient reaches α through that token's keys and values.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.sampling import training_draws
from site_interp.data.task import Task
from site_interp.data.templates import Template
from site_interp.edits.architecture import head_shape
from site_interp.edits.hooks import per_token_hooks
from site_interp.edits.protocol import Hook
from site_interp.engine.memory import within_memory
from site_interp.engine.optimize import Optimized, Params, optimize_hooks
from site_interp.engine.stepping import cross_entropy, target_losses
from site_interp.engine.tree import Pass, PrefixTree, tree_size
from site_interp.engine.variants import gated
from site_interp.errors import OptionError
from site_interp.methods.budget import Budget, Gates, hard_gates
from site_interp.models.borrowing import input_device
from site_interp.models.few_rows import split_products
from site_interp.models.tokens import Prompter, Tokens
from site_interp.progress import progress_bar
from site_interp.settings.recipe import Recipe

T = TypeVar("T")


class Item(NamedTuple):
    prompt: Tokens
    targets: Tokens


@dataclass(frozen=True)
class Problem:
    """One α to fit, on one task or on several. Its examples are drawn and checked up front."""

    training: list[tuple[int, Item]]
    """In the order of use, each with the number of its task."""
    validation: list[tuple[Item, ...]]
    """For each task."""
    sparsity: float

    @classmethod
    def of(
        cls,
        model: TransformerBridge,
        tasks: Sequence[Task],
        template: Template,
        recipe: Recipe,
        seed: int,
        sparsity: float,
    ) -> "Problem":
        recipe.check_shape(*head_shape(model)[:2])
        if recipe.head_budget and sparsity:
            raise OptionError("Give a sparsity or a head_budget, not both.")
        prompter = Prompter(model, template)

        def item(task: Task, split: str, index: int) -> Item:
            example = task.items(split)[index]
            label = f"{task.name}, {split} example {index + 1},"
            targets = prompter.targets(example, recipe.loss)
            return Item(prompter.encode(prompter.text(example.input), label, len(targets)), targets)

        stream = training_draws([len(task.items("train")) for task in tasks], seed)
        draws = list(itertools.islice(stream, recipe.steps * recipe.batch_size))
        items = {(t, i): item(tasks[t], "train", i) for t, i in dict.fromkeys(draws)}
        validation = [
            tuple(item(task, "valid", i) for i in range(len(task.items("valid", recipe.n_valid))))
            for task in tasks
        ]
        return cls([(t, items[t, i]) for t, i in draws], validation, sparsity)


class _Row(NamedTuple):
    problem: int
    embedding: int
    item: Item


class _Part(NamedTuple):
    """One pass of a step, with the problem, embedding and target of each of the step's tokens."""

    one: Pass
    problems: Int[Tensor, " token"]
    embeddings: Int[Tensor, " token"]
    targets: Int[Tensor, " token"]
    injected: Int[Tensor, " token"]
    """1 for a prompt's last token, and 0 for a token of its answer."""


@within_memory
def fit_gates(
    model: TransformerBridge,
    problems: Sequence[Problem],
    embeddings: Float[Tensor, "embedding layer head d_head"],
    recipe: Recipe,
    token_budget: int,
    progress: bool,
) -> Optimized:
    """Fit `params["logits"]`, a row a problem. `embeddings` has one for each of their tasks."""
    device = input_device(model)
    embeddings = embeddings.to(device)
    sparsity = torch.tensor([problem.sparsity for problem in problems], device=device)
    offsets = [0, *itertools.accumulate(len(problem.validation) for problem in problems)]
    size = recipe.batch_size
    schedule = [
        [
            _Row(number, offsets[number] + task, item)
            for number, problem in enumerate(problems)
            for task, item in problem.training[step * size : (step + 1) * size]
        ]
        for step in range(recipe.steps)
    ]

    steps = _steps(model, schedule, token_budget)
    budget = Budget(recipe.head_budget, recipe.steps) if recipe.head_budget else None
    training = budget.training if budget else torch.sigmoid

    def hooks(params: Params, part: _Part) -> list[Hook]:
        cells = torch.from_numpy(part.one.layout.cells).to(device)
        alpha = training(params["logits"])[part.problems[cells]]
        alpha = alpha * part.injected[cells][..., None, None]
        return per_token_hooks(embeddings, part.embeddings[cells], alpha)

    def loss(model: TransformerBridge, part: _Part) -> Float[Tensor, " problem"]:
        span = part.one.layout.span
        losses = cross_entropy(part.one.logits(), part.targets[span]).to(device)
        return losses.new_zeros(len(problems)).index_add(0, part.problems[span], losses) / size

    def validate(
        model: TransformerBridge, checkpoints: list[Params]
    ) -> Float[Tensor, "checkpoint problem"]:
        steps.close()  # frees the last steps' prefixes
        alphas = torch.stack([gates_of(own["logits"], recipe) for own in checkpoints])
        users = defaultdict(list)  # problems with the same validation prompts share them
        for number, problem in enumerate(problems):
            for task, items in enumerate(problem.validation):
                users[items].append((number, offsets[number] + task))
        scores = torch.zeros(len(checkpoints), len(problems))
        with progress_bar("Validating", len(users), progress, "task") as bar:
            for items, pairs in users.items():
                which = [embedding for _, embedding in pairs for _ in checkpoints]
                variants = gated(embeddings, which, torch.cat([alphas[:, n] for n, _ in pairs]))
                prompts, targets = zip(*items, strict=True)
                losses = target_losses(model, prompts, targets, variants, token_budget)
                for (n, _), means in zip(pairs, losses.mean(0).view(len(pairs), -1), strict=True):
                    scores[:, n] += means / len(problems[n].validation)
                bar.update()
        return scores

    shape = (len(problems), *embeddings.shape[1:3])
    with split_products(model.original_model):
        return optimize_hooks(
            model,
            params={"logits": torch.zeros(shape, dtype=torch.float32, device=device)},
            hooks=hooks,
            batches=steps,
            sub_batches=lambda parts: parts,
            loss=loss,
            penalty=lambda params: sparsity * params["logits"].sigmoid().sum((1, 2)),
            score_checkpoints=validate,
            steps=recipe.steps,
            lr=recipe.lr,
            optimizer=budget.optimizer if budget else torch.optim.Adam,
            checkpoint_every=recipe.checkpoint_every,
            progress=progress,
        )


def gates_of(logits: Gates, recipe: Recipe) -> Gates:
    """The α's that fitted logits stand for."""
    return hard_gates(logits, recipe.head_budget) if recipe.head_budget else logits.sigmoid()


def _steps(
    model: TransformerBridge, schedule: list[list[_Row]], token_budget: int
) -> Generator[Iterator[_Part], None, None]:
    """Each step as its passes. A step too large for the budget goes through several trees."""
    start = 0
    while start < len(schedule):
        stop = start + how_many_fit(schedule[start:], _size, token_budget)
        if _size(schedule[start:stop]) <= token_budget:
            yield from _window(model, schedule[start:stop], token_budget)
        else:
            yield _oversized(model, schedule[start], token_budget)
        start = stop


def _oversized(model: TransformerBridge, rows: list[_Row], token_budget: int) -> Iterator[_Part]:
    while rows:
        count = how_many_fit(rows, lambda some: _size([some]), token_budget)
        for parts in _window(model, [rows[:count]], token_budget):
            yield from parts
        rows = rows[count:]


def _window(
    model: TransformerBridge, steps: list[list[_Row]], token_budget: int
) -> Iterator[Iterator[_Part]]:
    """Compute the prefixes of some steps, then give out those steps."""
    prefixes = list({row.item.prompt[:-1] for rows in steps for row in rows})
    with PrefixTree(model, _size(steps), token_budget) as tree:
        paths = dict(zip(prefixes, tree.prefill(prefixes), strict=True))
        for rows in steps:
            rows = sorted(rows, key=lambda row: row.item.prompt)
            items = [row.item for row in rows]
            table = [
                (row.problem, row.embedding, target, int(place == 0))
                for row in rows
                for place, target in enumerate(row.item.targets)
            ]
            columns = torch.tensor(table, device=tree.device).unbind(1)
            with tree.scratch():
                chains = [item.prompt[-1:] + item.targets[:-1] for item in items]
                passes = tree.chains([paths[item.prompt[:-1]] for item in items], chains)
                yield (_Part(one, *columns) for one in passes)


def _size(steps: list[list[_Row]]) -> int:
    stepped = max(sum(len(row.item.targets) for row in rows) for rows in steps)
    return tree_size(row.item.prompt[:-1] for rows in steps for row in rows) + stepped


def how_many_fit(items: list[T], size: Callable[[list[T]], int], token_budget: int) -> int:
    """The most items from the start, and at least one, that fit the budget together."""
    counts = range(1, len(items) + 1)
    return max(1, bisect.bisect_right(counts, token_budget, key=lambda n: size(items[:n])))
