"""Fit the fields of edits for several independent problems in lockstep, that is, in shared passes.

A step takes each problem's next zero-shot examples and runs all their last tokens in one pass, each
under its own problem's edit. The *prefix*, which is the tokens before those, is computed
beforehand. If the loss reads more of an answer, those tokens follow in the same pass. Validation
waits until the end, so that all the checkpoints share the prefix of each validation prompt.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.prompts import Template, training_draws
from site_interp.data.task import Task
from site_interp.edits.edit import Edit
from site_interp.engine.jobs import running
from site_interp.engine.metrics import Metric, nll, readings, row_of, score_items, values_of
from site_interp.engine.optimize import Optimized, Params, optimize_hooks
from site_interp.engine.questions import Item
from site_interp.engine.rows import Prefilled, Reading, Row, Variants, prefilled
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError
from site_interp.models.architecture import input_device
from site_interp.models.hook_points import NamedHook
from site_interp.models.packing import packed_weights
from site_interp.models.scored_tokens import shared_start, up_to_scored
from site_interp.models.tokens import Prompter
from site_interp.progress import progress_bar

Make = Callable[[Params], Sequence[Edit]]


@dataclass(frozen=True)
class Problem:
    """The examples of one fit, on one task or on several, drawn and tokenized."""

    batches: list[list[tuple[int, Item]]]
    """The items of each step, each with the number of its task."""
    validation: list[tuple[Item, ...]]
    """The validation items of each task."""

    @property
    def n_tasks(self) -> int:
        return len(self.validation)

    @classmethod
    def of(
        cls,
        model: TransformerBridge,
        tasks: Sequence[Task],
        template: Template,
        *,
        steps: int,
        batch_size: int = 1,
        n_valid: int = 0,
        loss: str = "first_token",
        seed: int = 0,
        past_shared: bool = False,
    ) -> "Problem":
        """Draw a problem. Each example comes from a task that is drawn at random, with replacement.

        With `past_shared`, the loss `first_token` skips any tokens that all training answers start
        with.
        """
        prompter = Prompter(model, template)
        skips = past_shared and loss == "first_token"
        shared = {id(task): shared_start(prompter, task) for task in tasks if skips}

        def item(task: Task, split: str, index: int) -> Item:
            example = task.items(split)[index]
            label = f"{task.name}, {split} example {index + 1},"
            if skips:
                targets = up_to_scored(prompter, example, shared[id(task)])
            else:
                targets = prompter.targets(example, loss)
            prompt = prompter.encode(prompter.text(example.input), label, len(targets))
            return Item(prompt, targets, example, skipped=len(targets) - 1 if skips else 0)

        def validation(task: Task) -> tuple[Item, ...]:
            count = len(task.items("valid", n_valid)) if n_valid else 0
            return tuple(item(task, "valid", i) for i in range(count))

        stream = training_draws([len(task.items("train")) for task in tasks], seed)
        draws = [list(itertools.islice(stream, batch_size)) for _ in range(steps)]
        distinct = dict.fromkeys(itertools.chain(*draws))
        items = {(task, index): item(tasks[task], "train", index) for task, index in distinct}
        batches = [[(task, items[task, index]) for task, index in drawn] for drawn in draws]
        return cls(batches, [validation(task) for task in tasks])

    @classmethod
    def of_items(
        cls, items: Sequence[Item], seed: int, *, steps: int, batch_size: int, n_valid: int
    ) -> "Problem":
        """Draw a problem from these items, of which the last `n_valid` are held out."""
        count = len(items) - n_valid
        if count < 1:
            raise OptionError(
                f"n_valid is {n_valid}, which leaves none of the {len(items)} pairs to train "
                "on. Give a lower n_valid."
            )
        drawn = ((0, items[index]) for _, index in training_draws([count], seed))
        batches = [list(itertools.islice(drawn, batch_size)) for _ in range(steps)]
        return cls(batches, [tuple(items[count:])])


@within_memory
def fit_problems(
    model: TransformerBridge,
    problems: Sequence[Problem],
    *,
    make: Make,
    params: Params,
    lr: float,
    loss: Metric = nll,
    make_in_training: Make | None = None,
    checkpoint_every: int = 50,
    stop_loss: float = 0.0,
    **options: Any,
) -> Optimized:
    """Fit several problems in lockstep. Each problem has its own row of every parameter.

    The problems must have equal numbers of steps.

    Args:
        make: A function that builds one edit for each task of each problem, in order.
        make_in_training: A function to use in place of `make` in the training steps, if those run a
            softer form of the edits.
        stop_loss: A problem stops training at the first checkpoint whose steps had a mean loss
            below this. Its history ends there, and its later checkpoints mean nothing.
        options: `penalty`, `optimizer` and `averaging`, as `optimize_hooks` takes them.
    """
    validates = any(problems[0].validation)
    if stop_loss and not validates:
        raise OptionError("stop_loss needs validation examples. Give n_valid too.")
    training = make_in_training or make
    fit = _Lockstep(model, problems, make, training, params, loss, checkpoint_every, stop_loss)
    with running(model), closing(fit.steps):
        fitted = optimize_hooks(
            model,
            params=params,
            hooks=fit.hooks,
            batches=fit.steps,
            sub_batches=fit.readings,
            loss=fit.step_loss,
            score_checkpoints=fit.validate if validates else None,
            steps=fit.n_steps,
            lr=lr,
            checkpoint_every=checkpoint_every,
            stop=fit.have_all_left if stop_loss else None,
            **options,
        )
    if not fit.last_steps:
        return fitted
    history = fitted.history
    kept = history["step"] <= history["problem"].map(fit.last_step)
    return dataclasses.replace(fitted, history=history[kept])


@dataclass
class _Lockstep:
    """The state of one fit of several problems. Its methods are what `optimize_hooks` calls.

    A *variant* is one task of one problem. The variants are numbered through all the problems.
    """

    model: TransformerBridge
    problems: Sequence[Problem]
    make: Make
    make_in_training: Make
    start: Params
    loss: Metric
    checkpoint_every: int
    stop_loss: float

    def __post_init__(self) -> None:
        problems = self.problems
        device = input_device(self.model)
        self.n_steps = len(problems[0].batches)
        self.items = [item for own in problems for batch in own.batches for _, item in batch]
        self.last_steps: dict[int, int] = {}  # the last step of each problem that stopped early
        self.steps = self._prefilled_steps()  # this computes nothing until the first step
        self._numbers = {id(item): number for number, item in enumerate(self.items)}
        self._owners = [n for n, own in enumerate(problems) for _ in range(own.n_tasks)]
        batch_sizes = [max(map(len, own.batches), default=1) for own in problems]
        self._batch_sizes = torch.tensor(batch_sizes, device=device)
        self._at_start = self._variants({name: x.to(device) for name, x in self.start.items()})

    def last_step(self, problem: int) -> int:
        return self.last_steps.get(problem, self.n_steps)

    def readings(self, step: Prefilled) -> Iterable[Reading]:
        return readings(step, self._at_start.needs_rows, gradients=True)

    def hooks(self, params: Params, reading: Reading) -> list[NamedHook]:
        return self._variants(params).hooks(reading.tokens)

    def step_loss(self, model: TransformerBridge, reading: Reading) -> Float[Tensor, " problem"]:
        sizes = self._batch_sizes
        losses = values_of(self.loss, reading, reading.logits(rounded=True), self.items)
        losses = losses.to(sizes.device)
        owners = torch.tensor(self._owners)[reading.variants].to(sizes.device)
        return losses.new_zeros(len(sizes)).index_add(0, owners, losses) / sizes

    def have_all_left(self, losses: Float[Tensor, "step problem"]) -> bool:
        """Stop the problems whose recent loss is low enough, and tell whether all have stopped."""
        is_low = losses[-self.checkpoint_every :].mean(0) < self.stop_loss
        for problem in is_low.nonzero().flatten().tolist():
            self.last_steps.setdefault(problem, len(losses))
        return len(self.last_steps) == len(self.problems)

    def validate(
        self, model: TransformerBridge, checkpoints: list[Params]
    ) -> Float[Tensor, "checkpoint problem"]:
        self.steps.close()  # this frees the packed weights and the last steps' prefixes
        numbers = range(len(self.problems))
        lasts = [math.ceil(self.last_step(n) / self.checkpoint_every) for n in numbers]
        edits = list(map(self.make, checkpoints))
        return _validation_losses(model, self.problems, edits, lasts, self.loss)

    def _variants(self, params: Params) -> Variants:
        return Variants(self.model, dict(enumerate(self.make_in_training(params))))

    def _prefilled_steps(self) -> Generator[Prefilled, None, None]:
        """Yield the steps. If problems may stop early, prefill one checkpoint at a time."""
        ahead = self.checkpoint_every if self.stop_loss else max(self.n_steps, 1)
        packs = _gains_from_packing(self.items, self.n_steps)
        with packed_weights(self.model.original_model, in_half=True) if packs else nullcontext():
            for start in range(0, self.n_steps, ahead):
                rows = list(map(self._rows_at, range(start, min(start + ahead, self.n_steps))))
                yield from prefilled(self.model, rows, gradients=True)

    def _rows_at(self, step: int) -> list[Row]:
        rows = []
        for number, problem in enumerate(self.problems):
            for task, item in () if number in self.last_steps else problem.batches[step]:
                variant = self._owners.index(number) + task
                shares = self._at_start.shares_prefix(variant)
                rows.append(row_of(item, self._numbers[id(item)], variant, shares))
        return rows


def _gains_from_packing(items: Sequence[Item], steps: int) -> bool:
    """Tell whether packing the weights pays off: it does for many steps on few short prompts."""
    rows = sum(len(item.targets) for item in items)
    return steps >= 100 and rows <= 64 * steps and all(len(item.prompt) <= 64 for item in items)


def problem_history(fitted: Optimized, problem: int) -> tuple[pd.DataFrame, int]:
    """Return one problem's losses by step, and its best step."""
    if isinstance(fitted.best_step, int):  # no step was taken, so no problems were told apart
        return fitted.history, fitted.best_step
    rows = fitted.history[fitted.history["problem"] == problem]
    return rows.drop(columns="problem").reset_index(drop=True), fitted.best_step[problem]


def _validation_losses(
    model: TransformerBridge,
    problems: Sequence[Problem],
    checkpoints: Sequence[Sequence[Edit]],
    lasts: Sequence[int],
    loss: Metric,
) -> Float[Tensor, "checkpoint problem"]:
    """Return each problem's loss, averaged over its tasks, and NaN after its last checkpoint.

    Problems that have the same prompts share their prefixes.
    """
    users = defaultdict(list)
    tasks = ((n, items) for n, problem in enumerate(problems) for items in problem.validation)
    for variant, (n, items) in enumerate(tasks):
        users[items].append((n, variant))
    scores = torch.zeros(len(checkpoints), len(problems))
    scores[torch.arange(len(checkpoints))[:, None] > torch.tensor(lasts)] = math.nan
    with progress_bar("Validating", len(users), "task") as bar:
        for items, pairs in users.items():
            jobs = [(c, n, variant) for n, variant in pairs for c in range(lasts[n] + 1)]
            edits = [checkpoints[c][variant] for c, _, variant in jobs]
            means = score_items(model, items, edits, loss).mean(1)
            for (c, n, _), mean in zip(jobs, means, strict=True):
                scores[c, n] += mean / problems[n].n_tasks
            bar.update()
    return scores
