"""The key of each stored result: a digest of all that decides it.

Keys are part of the run folder's format. A setting that is added later enters a key only where it
differs from its default, so that stored results keep their keys.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from site_interp.edits.chaining import edit_key
from site_interp.edits.code_digest import code_digest, is_built_in
from site_interp.edits.protocol import Intervention
from site_interp.edits.tensor_file import tensor_digest
from site_interp.engine.questions import Questions
from site_interp.methods.builtin import to_method
from site_interp.methods.request import FilledFit
from site_interp.runs.requests import Probe
from site_interp.runs.store import Store
from site_interp.settings.recipe import MAX_NEW_TOKENS, in_use

_ALWAYS = {"pair", "bos", "n_prompts", "n_shots", "steps", "lr", "batch_size"}
_ALWAYS |= {"checkpoint_every", "n_valid"}


def embedding_key(store: Store, fit: FilledFit) -> str:
    drawn = [fit.recipe.n_prompts, fit.recipe.n_shots, fit.seed]
    return store.key(
        "embedding", fit.task.name, fit.task.fingerprint, _settings(fit.template), drawn
    )


def fit_key(store: Store, fit: FilledFit) -> str:
    method = fit.method
    more: list[object] = [{"sparsity": float(fit.sparsity)}] if fit.sparsity else []
    if isinstance(fit.embedding, torch.Tensor):
        more.append(tensor_digest({"t": fit.embedding}))
    if method.fit is to_method("site").fit:  # the first method, whose key has a form of its own
        return store.key("fit", embedding_key(store, fit), _settings(fit.recipe), *more)
    settings: object = in_use(method.settings(fit.recipe))
    if not is_built_in(method.fit):
        task_rules = (fit.task.case_sensitive, fit.task.paper_scoring)
        settings = [
            code_digest(part) for part in (method.fit, method.fit_together, settings, task_rules)
        ]
    if method.uses_embedding and not {"n_prompts", "n_shots"} <= set(method.reads):
        more.append(embedding_key(store, fit))
    made = [fit.task.name, fit.task.fingerprint, _settings(fit.template), fit.seed]
    return store.key(method.name, made, settings, *more)


def shared_key(store: Store, members: Sequence[FilledFit]) -> str:
    return store.key(
        "shared", [embedding_key(store, fit) for fit in members], _settings(members[0].recipe)
    )


def evaluation_key(
    store: Store, questions: Questions, edit: Intervention | None, exact: bool
) -> str:
    return store.key("evaluation", *questions_key(questions), edit_key(edit), exact)


def measure_key(store: Store, questions: Questions, probe: Probe) -> str:
    metric = probe.of if isinstance(probe.of, str) else ["code", code_digest(probe.of)]
    return store.key(
        "measure", metric, questions_key(questions), list(map(edit_key, probe.injections))
    )


def questions_key(questions: Questions) -> list[Any]:
    task = questions.task
    count = len(getattr(task, questions.split)[: questions.limit])
    split = [] if questions.split == "test" else [questions.split]
    return [
        [task.name, task.fingerprint, task.case_sensitive, task.paper_scoring],
        [count, questions.max_new_tokens or MAX_NEW_TOKENS, _settings(questions.template), *split],
        [questions.n_shots, questions.demo_sets, questions.seed] if questions.n_shots else None,
    ]


def _settings(settings: Any) -> dict[str, Any]:
    return {
        field.name: getattr(settings, field.name)
        for field in dataclasses.fields(settings)
        if field.name in _ALWAYS or getattr(settings, field.name) != field.default
    }
