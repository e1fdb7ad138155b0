"""A run's embeddings and fits: read from its folder, and computed where they are missing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from site_interp.data.task import Task
from site_interp.edits.injection import Embedding, Injection
from site_interp.edits.tensor_file import read_tensors, write_tensors
from site_interp.engine.capture import mean_heads
from site_interp.errors import FitError, NonFiniteError, TaskError
from site_interp.methods import site
from site_interp.methods.embedding import embedding_prompts
from site_interp.methods.fitting import fit_by
from site_interp.methods.gates import Problem
from site_interp.runs.keys import embedding_key, fit_key, shared_key
from site_interp.runs.requests import Failed, FitJob
from site_interp.runs.store import Store, grouped
from site_interp.settings.recipe import Recipe

_EMBEDDING_VERSION = 1


def embeddings(store: Store, asked: Sequence[FitJob]) -> list[Embedding | Failed]:
    keys = [embedding_key(store, job) for job in asked]
    jobs = {key: job for key, job in zip(keys, asked, strict=True) if job.embedding is None}

    def compute(group: list[str]) -> None:
        model, prompts = store.source.bridge, {}
        for key in group:
            with store.recording(key):
                job = jobs[key]
                prompts[key] = embedding_prompts(
                    model, job.task, job.template, job.recipe, job.seed
                )
        if not prompts:
            return
        means = mean_heads(model, list(prompts.values()), store.token_budget, store.progress)
        for key, mean in zip(prompts, means, strict=True):
            with store.recording(key):
                if not mean.isfinite().all():
                    raise NonFiniteError("The heads' outputs are NaN or infinite.")
                path, about = store.folder.path("embeddings", key), {"task": jobs[key].task.name}
                write_tensors(path, "embedding", _EMBEDDING_VERSION, {"embedding": mean}, about)

    def read(key: str, job: FitJob) -> Embedding | Failed:
        if job.embedding is not None:
            return job.embedding
        if failed := store.failed(key, job.task):
            return failed
        path = store.folder.path("embeddings", key)
        return read_tensors(path, "embedding", _EMBEDDING_VERSION)[0]["embedding"]

    tasks = {key: job.task for key, job in jobs.items()}
    store.complete("embeddings", tasks, lambda ks: grouped(ks, lambda k: tasks[k].name), compute)
    return list(map(read, keys, asked))


def fits(store: Store, asked: Sequence[FitJob]) -> list[Injection | Failed]:
    keys = [j.embedding if isinstance(j.embedding, Failed) else fit_key(store, j) for j in asked]
    jobs = {key: job for key, job in zip(keys, asked, strict=True) if isinstance(key, str)}
    missing = [key for key in store.folder.missing("fits", list(jobs)) if jobs[key].method != "fv"]
    found = dict(zip(missing, embeddings(store, [jobs[key] for key in missing]), strict=True))

    def training(key: str) -> Recipe:
        return dataclasses.replace(jobs[key].recipe, n_prompts=1, n_shots=0)

    def plan(keys: list[str]) -> list[list[str]]:
        alone = [[key] for key in keys if jobs[key].method != "site"]
        gated = [key for key in keys if jobs[key].method == "site"]
        alike = grouped(sorted(gated, key=lambda key: _by_length(jobs[key].task)), training)
        return [group for keys in alike for group in site.lockstep_groups(keys)] + alone

    def compute(group: list[str]) -> None:
        if jobs[group[0]].method != "site":
            return _fit_baseline(
                store, group[0], jobs[group[0]], found.get(group[0], jobs[group[0]].embedding)
            )
        model, specs = store.source.bridge, {}
        for key in group:
            with store.recording(key):
                job, spec = jobs[key], _spec(jobs[key], found[key])
                # Checked alone, so that one task's fault does not stop the group that it joins.
                Problem.of(model, [job.task], job.template, job.recipe, job.seed, job.sparsity)
                specs[key] = spec
        try:
            results = site.fit_all(model, specs.values(), **_options(store, training(group[0])))
        except FitError as error:
            results = error.results
        for key, result in zip(specs, results, strict=True):
            with store.recording(key):
                if isinstance(result, Exception):
                    raise result
                _save(store, key, result, jobs[key].recipe, jobs[key].embedding is not None)

    store.complete("fits", dict.fromkeys(jobs), plan, compute)
    return [key if isinstance(key, Failed) else _load(store, key, jobs[key].task) for key in keys]


def shared(store: Store, asked: Sequence[FitJob], steps: int) -> dict[str, Injection | Failed]:
    """The jobs differ only in their tasks."""
    jobs = {job.task.name: job for job in asked}
    results = dict(zip(jobs, fits(store, asked), strict=True))
    usable = {n: i.embedding for n, i in sorted(results.items()) if isinstance(i, Injection)}
    if not usable:
        return results
    members, recipe = [jobs[n] for n in usable], dataclasses.replace(asked[0].recipe, steps=steps)
    key = shared_key(store, members, recipe)

    def compute(group: list[str]) -> None:
        with store.recording(key):
            fitted = site.fit_shared(
                store.source.bridge,
                [job.task for job in members],
                seed=asked[0].seed,
                embeddings=usable,
                template=asked[0].template,
                **_options(store, recipe),
            )
            _save(store, key, next(iter(fitted.values())), recipe, False)

    store.complete("fits", {key: None}, lambda keys: [keys], compute)
    stored = _load(store, key, members[0].task)
    for name, embedding in usable.items():
        task = jobs[name].task
        if isinstance(stored, Failed):
            results[name] = store.failed(key, task) or stored
        else:
            results[name] = _with_record(
                stored, embedding, {"task": name, "data": task.fingerprint}
            )
    return results


def _fit_baseline(
    store: Store, key: str, job: FitJob, embedding: Embedding | Failed | None
) -> None:
    with store.recording(key):
        spec = _spec(job, embedding)
        settings = (job.method, job.recipe, job.baselines, store.token_budget, store.progress)
        fit_by(store.source.bridge, [spec], *settings)[0].save(store.folder.path("fits", key))


def _options(store: Store, recipe: Recipe) -> dict[str, Any]:
    return {"token_budget": store.token_budget, "progress": store.progress, **vars(recipe)}


def _spec(job: FitJob, embedding: Embedding | Failed | None) -> site.FitSpec:
    if isinstance(embedding, Failed):
        raise TaskError(embedding.message)
    return site.FitSpec(
        job.task, seed=job.seed, sparsity=job.sparsity, embedding=embedding, template=job.template
    )


def _save(store: Store, key: str, injection: Injection, recipe: Recipe, given: bool) -> None:
    told = _with_record(injection, injection.embedding, vars(recipe) | {"embedding_given": given})
    told.save(store.folder.path("fits", key))


def _load(store: Store, key: str, task: Task) -> Injection | Failed:
    return store.failed(key, task) or Injection.load(store.folder.path("fits", key))


def _with_record(injection: Injection, embedding: Embedding, recipe: dict[str, Any]) -> Injection:
    """The same fit with another embedding, or with more of its recipe."""
    return Injection(
        embedding,
        injection.alpha,
        template=injection.template,
        identity=injection.identity,
        recipe=injection.recipe | recipe,
        history=injection.history,
        checkpoints=injection.checkpoints,
    )


def _by_length(task: Task) -> tuple[int, str]:
    """Tasks of like length are fitted together, so that long prompts crowd out no short ones."""
    return -sum(len(example.input) for example in task.train[:100]), task.name
