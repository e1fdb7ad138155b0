"""A run's embeddings and fits: read from its folder, and computed where they are missing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from site_interp.data.recipe import Recipe
from site_interp.data.task import Task
from site_interp.engine.capture import mean_heads
from site_interp.errors import FitError, NonFiniteError, TaskError
from site_interp.interventions.injection import Embedding, Injection
from site_interp.interventions.tensor_file import read_tensors, write_tensors
from site_interp.methods import site
from site_interp.methods.choice import fit_by
from site_interp.methods.embedding import embedding_prompts
from site_interp.methods.gates import Problem
from site_interp.studies.keys import embedding_key, fit_key, shared_key
from site_interp.studies.ledger import Ledger, grouped
from site_interp.studies.requests import Failed, FitJob

_EMBEDDING_VERSION = 1


def embeddings(ledger: Ledger, asked: Sequence[FitJob]) -> list[Embedding | Failed]:
    keys = [embedding_key(ledger, job) for job in asked]
    jobs = {key: job for key, job in zip(keys, asked, strict=True) if job.embedding is None}

    def compute(group: list[str]) -> None:
        model, prompts = ledger.source.bridge, {}
        for key in group:
            with ledger.recording(key):
                job = jobs[key]
                prompts[key] = embedding_prompts(
                    model, job.task, job.template, job.recipe, job.seed
                )
        if not prompts:
            return
        means = mean_heads(model, list(prompts.values()), ledger.token_budget, ledger.progress)
        for key, mean in zip(prompts, means, strict=True):
            with ledger.recording(key):
                if not mean.isfinite().all():
                    raise NonFiniteError("The heads' outputs are NaN or infinite.")
                path, about = ledger.folder.path("embeddings", key), {"task": jobs[key].task.name}
                write_tensors(path, "embedding", _EMBEDDING_VERSION, {"embedding": mean}, about)

    def read(key: str, job: FitJob) -> Embedding | Failed:
        if job.embedding is not None:
            return job.embedding
        if failed := ledger.failed(key, job.task):
            return failed
        path = ledger.folder.path("embeddings", key)
        return read_tensors(path, "embedding", _EMBEDDING_VERSION)[0]["embedding"]

    tasks = {key: job.task for key, job in jobs.items()}
    ledger.complete("embeddings", tasks, lambda ks: grouped(ks, lambda k: tasks[k].name), compute)
    return list(map(read, keys, asked))


def fits(ledger: Ledger, asked: Sequence[FitJob]) -> list[Injection | Failed]:
    keys = [j.embedding if isinstance(j.embedding, Failed) else fit_key(ledger, j) for j in asked]
    jobs = {key: job for key, job in zip(keys, asked, strict=True) if isinstance(key, str)}
    missing = [key for key in ledger.folder.missing("fits", list(jobs)) if jobs[key].method != "fv"]
    found = dict(zip(missing, embeddings(ledger, [jobs[key] for key in missing]), strict=True))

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
                ledger, group[0], jobs[group[0]], found.get(group[0], jobs[group[0]].embedding)
            )
        model, specs = ledger.source.bridge, {}
        for key in group:
            with ledger.recording(key):
                job, spec = jobs[key], _spec(jobs[key], found[key])
                # Checked alone, so that one task's fault does not stop the group that it joins.
                Problem.of(model, [job.task], job.template, job.recipe, job.seed, job.sparsity)
                specs[key] = spec
        try:
            results = site.fit_all(model, specs.values(), **_options(ledger, training(group[0])))
        except FitError as error:
            results = error.results
        for key, result in zip(specs, results, strict=True):
            with ledger.recording(key):
                if isinstance(result, Exception):
                    raise result
                _save(ledger, key, result, jobs[key].recipe, jobs[key].embedding is not None)

    ledger.complete("fits", dict.fromkeys(jobs), plan, compute)
    return [key if isinstance(key, Failed) else _load(ledger, key, jobs[key].task) for key in keys]


def shared(ledger: Ledger, asked: Sequence[FitJob], steps: int) -> dict[str, Injection | Failed]:
    """The jobs differ only in their tasks."""
    jobs = {job.task.name: job for job in asked}
    results = dict(zip(jobs, fits(ledger, asked), strict=True))
    usable = {n: i.embedding for n, i in sorted(results.items()) if isinstance(i, Injection)}
    if not usable:
        return results
    members, recipe = [jobs[n] for n in usable], dataclasses.replace(asked[0].recipe, steps=steps)
    key = shared_key(ledger, members, recipe)

    def compute(group: list[str]) -> None:
        with ledger.recording(key):
            fitted = site.fit_shared(
                ledger.source.bridge,
                [job.task for job in members],
                seed=asked[0].seed,
                embeddings=usable,
                template=asked[0].template,
                **_options(ledger, recipe),
            )
            _save(ledger, key, next(iter(fitted.values())), recipe, False)

    ledger.complete("fits", {key: None}, lambda keys: [keys], compute)
    stored = _load(ledger, key, members[0].task)
    for name, embedding in usable.items():
        task = jobs[name].task
        if isinstance(stored, Failed):
            results[name] = ledger.failed(key, task) or stored
        else:
            results[name] = _retold(stored, embedding, {"task": name, "data": task.fingerprint})
    return results


def _fit_baseline(
    ledger: Ledger, key: str, job: FitJob, embedding: Embedding | Failed | None
) -> None:
    with ledger.recording(key):
        spec = _spec(job, embedding)
        settings = (job.method, job.recipe, job.baselines, ledger.token_budget, ledger.progress)
        fit_by(ledger.source.bridge, [spec], *settings)[0].save(ledger.folder.path("fits", key))


def _options(ledger: Ledger, recipe: Recipe) -> dict[str, Any]:
    return {"token_budget": ledger.token_budget, "progress": ledger.progress, **vars(recipe)}


def _spec(job: FitJob, embedding: Embedding | Failed | None) -> site.FitSpec:
    if isinstance(embedding, Failed):
        raise TaskError(embedding.message)
    return site.FitSpec(
        job.task, seed=job.seed, sparsity=job.sparsity, embedding=embedding, template=job.template
    )


def _save(ledger: Ledger, key: str, injection: Injection, recipe: Recipe, given: bool) -> None:
    told = _retold(injection, injection.embedding, vars(recipe) | {"embedding_given": given})
    told.save(ledger.folder.path("fits", key))


def _load(ledger: Ledger, key: str, task: Task) -> Injection | Failed:
    return ledger.failed(key, task) or Injection.load(ledger.folder.path("fits", key))


def _retold(injection: Injection, embedding: Embedding, recipe: dict[str, Any]) -> Injection:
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
