"""The key of each stored result: a digest of all that decides it.

Keys are part of the run folder's format. A setting that is added later enters a key only where it
differs from its default, so that stored results keep their keys.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from site_interp.data.recipe import MAX_NEW_TOKENS, Recipe
from site_interp.engine.exam import Exam
from site_interp.interventions.function_vector import FunctionVector
from site_interp.interventions.injection import Injection
from site_interp.interventions.tensor_file import tensor_digest
from site_interp.studies.ledger import Ledger
from site_interp.studies.requests import FitJob

_ALWAYS = {"pair", "bos", "n_prompts", "n_shots", "steps", "lr", "batch_size"}
_ALWAYS |= {"checkpoint_every", "n_valid"}


def embedding_key(ledger: Ledger, job: FitJob) -> str:
    task, drawn = job.task, [job.recipe.n_prompts, job.recipe.n_shots, job.seed]
    return ledger.key("embedding", task.name, task.fingerprint, _settings(job.template), drawn)


def fit_key(ledger: Ledger, job: FitJob) -> str:
    more: list[object] = [{"sparsity": float(job.sparsity)}] if job.sparsity else []
    if isinstance(job.embedding, torch.Tensor):
        more.append(tensor_digest({"t": job.embedding}))
    if job.method != "site":
        made = [job.task.name, job.task.fingerprint, _settings(job.template), job.seed]
        return ledger.key(job.method, made, job.baselines.of(job.method, job.recipe), *more)
    return ledger.key("fit", embedding_key(ledger, job), _settings(job.recipe), *more)


def shared_key(ledger: Ledger, members: Sequence[FitJob], recipe: Recipe) -> str:
    return ledger.key("shared", [embedding_key(ledger, job) for job in members], _settings(recipe))


def evaluation_key(ledger: Ledger, exam: Exam, injection: Injection | None, exact: bool) -> str:
    data, items, shots = _exam(exam)
    return ledger.key("evaluation", data, items, shots, _tensors(injection), exact)


def measure_key(
    ledger: Ledger, name: str, exam: Exam, injections: Sequence[Injection | None]
) -> str:
    return ledger.key("measure", name, _exam(exam), list(map(_tensors, injections)))


def _exam(exam: Exam) -> list[Any]:
    task = exam.task
    count = len(getattr(task, exam.split)[: exam.limit])
    split = [] if exam.split == "test" else [exam.split]
    return [
        [task.name, task.fingerprint, task.case_sensitive, task.paper_scoring],
        [count, exam.max_new_tokens or MAX_NEW_TOKENS, _settings(exam.template), *split],
        [exam.n_shots, exam.demo_sets, exam.seed] if exam.n_shots else None,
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
