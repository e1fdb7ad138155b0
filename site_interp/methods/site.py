"""Soft Injection of Task Embeddings.

1. The task embedding t is each head's mean output at the last token of few-shot prompts.
2. At the last token of a zero-shot prompt, each head's output z becomes (1 − α)·z + α·t. The gates
   α = sigmoid(logit) start at 0.5, and Adam fits them to the answer's first token.
3. The checkpoint with the lowest validation loss is kept.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import torch
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.task import Task, by_name, require_task
from site_interp.data.templates import Template, TemplateLike, to_template
from site_interp.edits.identity import require_shape
from site_interp.edits.injection import Embedding, Injection
from site_interp.engine.capture import mean_heads
from site_interp.engine.optimize import Optimized
from site_interp.engine.running import running
from site_interp.errors import FitError, NonFiniteError, OptionError, require_count
from site_interp.methods.embedding import embedding_prompts
from site_interp.methods.gates import Problem, fit_gates, gates_of
from site_interp.methods.record import record
from site_interp.settings.recipe import SHARED_STEPS, TOKEN_BUDGET, Recipe, to_recipe

GROUP_SIZE = 48  # the most fits in lockstep: more gains little, and a crash would lose more
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class FitSpec:
    """One fit among those of `fit_all`. Without an `embedding`, the task's own is computed."""

    task: Task
    _: KW_ONLY
    seed: int = 0
    sparsity: float = 0.0
    embedding: Embedding | None = None
    template: TemplateLike | None = None

    def __post_init__(self) -> None:
        require_task(self.task)
        require_count("seed", self.seed, 0)
        if not 0 <= self.sparsity < math.inf:
            raise OptionError(f"sparsity must be zero or more, not {self.sparsity!r}.")
        if self.embedding is not None and not torch.as_tensor(self.embedding).isfinite().all():
            raise OptionError(f"The embedding for {self.task.name} holds NaN or infinite values.")


def fit_all(
    model: TransformerBridge,
    specs: Iterable[FitSpec],
    *,
    template: TemplateLike = 1,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
    **recipe: Any,
) -> list[Injection]:
    """Run any fits in lockstep. Each gives what `fit` alone would, up to rounding.

        fit_all(model, [FitSpec(task, seed=seed) for seed in range(5)])

    Every prompt is checked before any work starts. If some fits turn non-finite, the others are
    finished, and a `FitError` carries them.
    """
    settings, listed = to_recipe(recipe), list(specs)
    if not all(isinstance(spec, FitSpec) for spec in listed):
        raise OptionError("fit_all takes a list of FitSpec; for a list of tasks, use fit_many.")
    templates = [to_template(template if s.template is None else s.template) for s in listed]
    results: dict[int, Injection | NonFiniteError] = {}
    with running(model, token_budget):
        problems = [
            Problem.of(model, [spec.task], own, settings, spec.seed, spec.sparsity)
            for spec, own in zip(listed, templates, strict=True)
        ]
        embeddings = own_embeddings(model, listed, templates, settings, token_budget, progress)
        groups = lockstep_groups(range(len(listed)))
        while groups:
            group = groups.pop(0)
            chosen, stacked = (
                [problems[i] for i in group],
                torch.stack([embeddings[i] for i in group]),
            )
            try:
                fitted = fit_gates(model, chosen, stacked, settings, token_budget, progress)
                failures = fitted.failures
            except NonFiniteError as error:
                failures = dict.fromkeys(range(len(group)), str(error))
            for row, i in enumerate(group):
                if row not in failures:
                    made = _record(model, listed[i], templates[i], settings)
                    results[i] = _injection(fitted, row, embeddings[i], settings, made)
                elif len(group) > 1:  # a NaN spreads through a shared pass, so try it alone
                    groups.append([i])
                else:
                    results[i] = NonFiniteError(f"{listed[i].task.name}: {failures[row]}")
    ordered = [results[i] for i in range(len(listed))]
    if errors := [result for result in ordered if isinstance(result, NonFiniteError)]:
        raise FitError(f"{len(errors)} of {len(ordered)} fits failed. {errors[0]}", ordered)
    return [result for result in ordered if isinstance(result, Injection)]


def fit_shared(
    model: TransformerBridge,
    tasks: Iterable[Task],
    *,
    seed: int = 0,
    sparsity: float = 0.0,
    embeddings: Mapping[str, Embedding] | None = None,
    template: TemplateLike = 1,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
    **recipe: Any,
) -> dict[str, Injection]:
    """Fit one task-agnostic α, and pair it with each task's own embedding.

    Each training example comes from a task drawn at random, and the validation loss is the mean of
    the tasks' means. `steps` defaults to 1000. `embeddings`, by task name, saves computing them.
    """
    named, own = by_name(tasks), to_template(template)
    settings = to_recipe({"steps": SHARED_STEPS, **recipe})
    specs = [
        FitSpec(task, seed=seed, sparsity=sparsity, embedding=(embeddings or {}).get(name))
        for name, task in named.items()
    ]
    with running(model, token_budget):
        problem = Problem.of(model, list(named.values()), own, settings, seed, sparsity)
        found = own_embeddings(model, specs, [own] * len(specs), settings, token_budget, progress)
        fitted = fit_gates(model, [problem], torch.stack(found), settings, token_budget, progress)
    injections = {}
    for spec, embedding in zip(specs, found, strict=True):
        made = _record(model, spec, own, settings)
        made["recipe"]["shared_by"] = list(named)
        injections[spec.task.name] = _injection(fitted, 0, embedding, settings, made)
    return injections


def lockstep_groups(items: Sequence[T]) -> list[list[T]]:
    """The fewest groups within the cap, as even as can be."""
    count = -(-len(items) // GROUP_SIZE)
    return [
        list(items[len(items) * i // count : len(items) * (i + 1) // count]) for i in range(count)
    ]


def own_embeddings(
    model: TransformerBridge,
    specs: Sequence[FitSpec],
    templates: Sequence[Template],
    recipe: Recipe,
    token_budget: int,
    progress: bool,
) -> list[Embedding]:
    """Each spec's given embedding, or else its task's."""
    found, prompts = {}, {}
    for i, (spec, template) in enumerate(zip(specs, templates, strict=True)):
        if spec.embedding is None:
            prompts[i] = embedding_prompts(model, spec.task, template, recipe, spec.seed)
        else:
            found[i] = torch.as_tensor(spec.embedding).detach().to("cpu", torch.float32)
            require_shape(model, tuple(found[i].shape))
    if prompts:
        means = mean_heads(model, list(prompts.values()), token_budget, progress)
        found.update(zip(prompts, means, strict=True))
    return [found[i] for i in range(len(specs))]


def _record(
    model: TransformerBridge, spec: FitSpec, template: Template, recipe: Recipe
) -> dict[str, Any]:
    given = {"sparsity": float(spec.sparsity), "embedding_given": spec.embedding is not None}
    return record(model, spec.task, template, spec.seed, given | dataclasses.asdict(recipe))


def _injection(
    fitted: Optimized, row: int, embedding: Embedding, recipe: Recipe, made: dict[str, Any]
) -> Injection:
    assert isinstance(fitted.best_step, list)
    history = fitted.history[fitted.history["problem"] == row]
    checkpoints = {
        step: gates_of(p["logits"][row, None], recipe)[0] for step, p in fitted.checkpoints.items()
    }
    made["recipe"]["best_step"] = fitted.best_step[row]
    return Injection(
        embedding,
        checkpoints[fitted.best_step[row]],
        history=history.drop(columns="problem").reset_index(drop=True),
        checkpoints=checkpoints,
        **made,
    )
