"""The key of each stored result: a digest of all that decides it.

Keys are part of the run folder's format. A setting that is added later enters a key only where it
differs from its default, so that stored results keep their keys.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from site_interp.edits.function_vector import FunctionVector
from site_interp.edits.injection import Injection
from site_interp.edits.tensor_file import tensor_digest
from site_interp.engine.questions import Questions
from site_interp.runs.requests import FitJob
from site_interp.runs.store import Store
from site_interp.settings.recipe import MAX_NEW_TOKENS, Recipe

_ALWAYS = {"pair", "bos", "n_prompts", "n_shots", "steps", "lr", "batch_size"}
_ALWAYS |= {"checkpoint_every", "n_valid"}


def embedding_key(store: Store, job: FitJob) -> str:
    task, drawn = job.task, [job.recipe.n_prompts, job.recipe.n_shots, job.seed]
    return store.key("embedding", task.name, task.fingerprint, _settings(job.template), drawn)


def fit_key(store: Store, job: FitJob) -> str:
    more: list[object] = [{"sparsity": float(job.sparsity)}] if job.sparsity else []
    if isinstance(job.embedding, torch.Tensor):
        more.append(tensor_digest({"t": job.embedding}))
    if job.method != "site":
        made = [job.task.name, job.task.fingerprint, _settings(job.template), job.seed]
        return store.key(job.method, made, job.baselines.of(job.method, job.recipe), *more)
    return store.key("fit", embedding_key(store, job), _settings(job.recipe), *more)


def shared_key(store: Store, members: Sequence[FitJob], recipe: Recipe) -> str:
    return store.key("shared", [embedding_key(store, job) for job in members], _settings(recipe))


def evaluation_key(
    store: Store, questions: Questions, injection: Injection | None, exact: bool
) -> str:
    data, items, shots = _questions(questions)
    return store.key("evaluation", data, items, shots, _tensors(injection), exact)


def measure_key(
    store: Store, name: str, questions: Questions, injections: Sequence[Injection | None]
) -> str:
    return store.key("measure", name, _questions(questions), list(map(_tensors, injections)))


def _questions(questions: Questions) -> list[Any]:
    task = questions.task
    count = len(getattr(task, questions.split)[: questions.limit])
    split = [] if questions.split == "test" else [questions.split]
    return [
        [task.name, task.fingerprint, task.case_sensitive, task.paper_scoring],
        [count, questions.max_new_tokens or MAX_NEW_TOKENS, _settings(questions.template), *split],
        [questions.n_shots, questions.demo_sets, questions.seed] if questions.n_shots else None,
    ]


def _tensors(injection: Injection | None) -> str | None:
    if injection is None:
        return None
    injection.require_own_hooks("a Run")
    if isinstance(injection, FunctionVector):
        return tensor_digest({f"added to {injection.layer}": injection.vector})
    return tensor_digest(
        {"t": injection.embedding, "a" if injection.method == "site" else "mask": injection.alpha}
    )


def _settings(settings: Any) -> dict[str, Any]:
    return {
        field.name: getattr(settings, field.name)
        for field in dataclasses.fields(settings)
        if field.name in _ALWAYS or getattr(settings, field.name) != field.default
    }
