"""Embeddings, fits and evaluations that are computed once and then read from a folder."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from site_interp.data.recipe import MAX_NEW_TOKENS, SHARED_STEPS, TOKEN_BUDGET, Recipe
from site_interp.data.scoring import Scorer
from site_interp.data.task import Task, by_name
from site_interp.data.templates import Template, TemplateLike, to_template
from site_interp.engine.capture import mean_heads
from site_interp.engine.evaluation import Exam, verdicts
from site_interp.errors import ContextError, FitError, NonFiniteError, TaskError, require_count
from site_interp.files import PathLike, digest
from site_interp.interventions.injection import Embedding, Injection
from site_interp.interventions.tensor_file import read_tensors, tensor_digest, write_tensors
from site_interp.methods import site
from site_interp.methods.embedding import embedding_prompts
from site_interp.methods.gates import Problem
from site_interp.progress import progress_bar
from site_interp.studies.folder import Folder
from site_interp.studies.model_source import ModelSource
from site_interp.studies.requests import Failed, Fit, Trial

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

_REVISION = 1  # part of every key: raise it when the same settings start to give other results
_EMBEDDING_VERSION = 1
_TASK_FAULTS = (ContextError, TaskError, NonFiniteError)  # what ends one task and not the run


class Run:
    """One model and its settings, over a folder that keeps every result.

        run = Run("runs/smol", "HuggingFaceTB/SmolLM2-135M", limit=100)
        scores = studies.main_results(run, load_tasks("six"))

    `model` is a name or folder, loaded only if something must be computed, or a bridge. A result
    is keyed by all that decides it, so runs with any settings, and several processes, can share a
    folder. A task that fails is listed in `failures`, and the others go on.
    """

    def __init__(
        self,
        folder: PathLike,
        model: "PathLike | TransformerBridge",
        *,
        seed: int = 0,
        limit: int | None = 100,
        demo_sets: int | None = None,
        recipe: Recipe | None = None,
        shared_steps: int = SHARED_STEPS,
        template: TemplateLike = 1,
        device: str | None = None,
        dtype: str = "float32",
        token_budget: int = TOKEN_BUDGET,
        progress: bool = True,
    ) -> None:
        require_count("seed", seed, 0)
        require_count("shared_steps", shared_steps, 0)
        for name, value in (("limit", limit), ("demo_sets", demo_sets)):
            require_count(name, 1 if value is None else value)
        self.seed, self.limit, self.demo_sets = int(seed), limit, demo_sets
        self.recipe, self.shared_steps = recipe or Recipe(), shared_steps
        self.template = to_template(template)
        self.token_budget, self.progress = token_budget, progress
        self.failures: dict[str, str] = {}
        """By task name, why something that was asked of the task could not be computed."""
        self._folder = Folder(folder)
        self._source = ModelSource(self._folder, model, device, dtype)

    @property
    def model(self) -> "TransformerBridge":
        return self._source.bridge

    @property
    def model_name(self) -> str:
        return self._source.name

    def injections(self, tasks: Iterable[Task]) -> dict[str, Injection | Failed]:
        """Each task's injection under the run's own settings, by name."""
        named = by_name(tasks)
        return dict(zip(named, self.fits([Fit(task) for task in named.values()]), strict=True))

    def embeddings(self, fits: Sequence[Fit]) -> list[Embedding | Failed]:
        """The embedding of each fit. Those of one task share what their prompts have in common."""
        keys = [self._embedding_key(fit) for fit in fits]
        jobs = dict(zip(keys, fits, strict=True))

        def compute(group: list[str]) -> None:
            prompts = {}
            for key in group:
                with self._recording([key]):
                    task, (template, recipe) = jobs[key].task, self._settings(jobs[key])
                    prompts[key] = embedding_prompts(self.model, task, template, recipe, self.seed)
            if not prompts:
                return
            means = mean_heads(self.model, list(prompts.values()), self.token_budget, self.progress)
            for key, mean in zip(prompts, means, strict=True):
                with self._recording([key]):
                    if not mean.isfinite().all():
                        raise NonFiniteError("The heads' outputs are NaN or infinite.")
                    path = self._folder.path("embeddings", key)
                    about = {"task": jobs[key].task.name}
                    write_tensors(path, "embedding", _EMBEDDING_VERSION, {"embedding": mean}, about)

        def read(key: str) -> Embedding:
            path = self._folder.path("embeddings", key)
            return read_tensors(path, "embedding", _EMBEDDING_VERSION)[0]["embedding"]

        self._complete(
            "embeddings", jobs, lambda k: _grouped(k, lambda key: jobs[key].task.name), compute
        )
        return [self._failed(key, jobs[key].task) or read(key) for key in keys]

    def fits(self, fits: Sequence[Fit]) -> list[Injection | Failed]:
        """The injection of each fit. Those that are not stored yet are fitted in lockstep."""
        keys = [self._key("fit", self._embedding_key(f), vars(self._settings(f)[1])) for f in fits]
        jobs = dict(zip(keys, fits, strict=True))
        missing = self._folder.missing("fits", list(jobs))
        embeddings = dict(zip(missing, self.embeddings([jobs[k] for k in missing]), strict=True))

        def training(key: str) -> Recipe:
            return dataclasses.replace(self._settings(jobs[key])[1], n_prompts=1, n_shots=0)

        def plan(keys: list[str]) -> list[list[str]]:
            alike = _grouped(sorted(keys, key=lambda key: _by_length(jobs[key].task)), training)
            return [group for keys in alike for group in site.lockstep_groups(keys)]

        def compute(group: list[str]) -> None:
            specs = {}
            for key in group:
                with self._recording([key]):
                    specs[key] = self._spec(jobs[key], embeddings[key])
            try:
                results = site.fit_all(
                    self.model, specs.values(), **self._engine(), **vars(training(group[0]))
                )
            except FitError as error:
                results = error.results
            for key, result in zip(specs, results, strict=True):
                with self._recording([key]):
                    if isinstance(result, Exception):
                        raise result
                    self._save(key, result, self._settings(jobs[key])[1])

        self._complete("fits", jobs, plan, compute)
        return [self._load(key, jobs[key].task) for key in keys]

    def shared(self, tasks: Iterable[Task]) -> dict[str, Injection | Failed]:
        """Each task's embedding with the one α that is fitted on all the tasks.

        A task whose own fit fails is left out, so that it does not take the shared one with it.
        """
        named = by_name(tasks)
        found = {
            name: own if isinstance(own, Failed) else own.embedding
            for name, own in self.injections(named.values()).items()
        }
        recipe = dataclasses.replace(self.recipe, steps=self.shared_steps)
        usable = {name: t for name, t in sorted(found.items()) if not isinstance(t, Failed)}
        members = [self._embedding_key(Fit(named[name])) for name in usable]
        key = self._key("shared", members, vars(recipe))

        def compute(group: list[str]) -> None:
            with self._recording(group):
                fitted = site.fit_shared(
                    self.model,
                    [named[name] for name in usable],
                    seed=self.seed,
                    embeddings=usable,
                    template=self.template,
                    **self._engine(),
                    **vars(recipe),
                )
                self._save(key, next(iter(fitted.values())), recipe)

        if usable:
            self._complete("fits", {key: None}, lambda keys: [keys], compute)

        def paired(name: str, embedding: Embedding | Failed) -> Injection | Failed:
            if isinstance(embedding, Failed):
                return embedding
            stored = self._load(key, named[name])
            return (
                stored
                if isinstance(stored, Failed)
                else _retold(stored, embedding, {"task": name, "data": named[name].fingerprint})
            )

        return {name: paired(name, embedding) for name, embedding in found.items()}

    def score(self, trials: Sequence[Trial]) -> pd.DataFrame:
        """A row a trial: task, kind, its labels, n, accuracy, exact_accuracy and error.

        `correct` and `exact` hold each item's verdict. A failed trial has n = 0 and NaN scores.
        """
        keys = [self._trial_key(trial) for trial in trials]
        jobs = {k: t for k, t in zip(keys, trials, strict=True) if k is not None}

        def setting(key: str) -> Hashable:
            task, template = jobs[key].task, self._template(jobs[key])
            return self._trial_key(Trial(task, n_shots=jobs[key].n_shots, template=template))

        def compute(group: list[str]) -> None:
            with self._recording(group):
                first = jobs[group[0]]
                exam = Exam(
                    task=first.task,
                    template=self._template(first),
                    limit=self.limit,
                    n_shots=first.n_shots,
                    demo_sets=self.demo_sets,
                    seed=self.seed,
                )
                injections: list[Any] = [jobs[key].injection for key in group]
                for injection in filter(None, injections):
                    injection.check_model(self.model)
                settled = [
                    Scorer.both_are_settled if jobs[key].exact else Scorer.correct_is_settled
                    for key in group
                ]
                try:
                    found = verdicts(self.model, exam, injections, self.token_budget, settled)
                except NonFiniteError:
                    if len(group) == 1:
                        raise
                    for key in group:  # so that only the trial at fault fails
                        compute([key])
                    return
                for key, correct, exact in zip(group, *found, strict=True):
                    result = {
                        "correct": _bits(correct),
                        "exact": _bits(exact if jobs[key].exact else ()),
                    }
                    self._folder.write("evaluations", key, {"task": first.task.name, **result})

        self._complete("evaluations", jobs, lambda keys: _grouped(keys, setting), compute)
        return pd.DataFrame([self._row(t, key) for t, key in zip(trials, keys, strict=True)])

    def _row(self, trial: Trial, key: str | None) -> dict[str, Any]:
        failed = trial.injection if key is None else self._failed(key, trial.task)
        stored = self._folder.read("evaluations", key) if key and not failed else None
        correct, exact = (
            np.array([bit == "1" for bit in stored[name]] if stored else [], dtype=bool)
            for name in ("correct", "exact")
        )
        return {
            "task": trial.task.name,
            "kind": trial.task.kind,
            **trial.labels,
            "n": len(correct),
            "accuracy": correct.mean() if stored else np.nan,
            "exact_accuracy": exact.mean() if len(exact) else np.nan,
            "error": failed.message if isinstance(failed, Failed) else "",
            "correct": correct,
            "exact": exact,
        }

    def _key(self, *parts: object) -> str:
        return digest(_REVISION, self._source.key, *parts)[:32]

    def _embedding_key(self, fit: Fit) -> str:
        (template, recipe), task = self._settings(fit), fit.task
        drawn = [recipe.n_prompts, recipe.n_shots, self.seed]
        return self._key("embedding", task.name, task.fingerprint, vars(template), drawn)

    def _trial_key(self, trial: Trial) -> str | None:
        task, injection = trial.task, trial.injection
        if isinstance(injection, Failed):
            return None
        data = [task.name, task.fingerprint, task.case_sensitive, task.paper_scoring]
        items = [len(task.test[: self.limit]), MAX_NEW_TOKENS, vars(self._template(trial))]
        shots = [trial.n_shots, self.demo_sets, self.seed] if trial.n_shots else None
        tensors = injection and tensor_digest({"t": injection.embedding, "a": injection.alpha})
        return self._key("evaluation", data, items, shots, tensors, trial.exact)

    def _settings(self, fit: Fit) -> tuple[Template, Recipe]:
        template = self.template if fit.template is None else to_template(fit.template)
        return template, fit.recipe or self.recipe

    def _template(self, trial: Trial) -> Template:
        if trial.template is not None:
            return to_template(trial.template)
        return trial.injection.template if isinstance(trial.injection, Injection) else self.template

    def _engine(self) -> dict[str, Any]:
        return {"token_budget": self.token_budget, "progress": self.progress}

    def _spec(self, fit: Fit, embedding: Embedding | Failed) -> site.FitSpec:
        """Checked alone, so that one task's fault does not stop the group that it joins."""
        if isinstance(embedding, Failed):
            raise TaskError(embedding.message)
        template, recipe = self._settings(fit)
        Problem.of(self.model, [fit.task], template, recipe, self.seed, 0.0)
        return site.FitSpec(fit.task, seed=self.seed, embedding=embedding, template=template)

    def _save(self, key: str, injection: Injection, recipe: Recipe) -> None:
        told = _retold(injection, injection.embedding, vars(recipe) | {"embedding_given": False})
        told.save(self._folder.path("fits", key))

    def _load(self, key: str, task: Task) -> Injection | Failed:
        return self._failed(key, task) or Injection.load(self._folder.path("fits", key))

    def _failed(self, key: str, task: Task) -> Failed | None:
        message = self._folder.failure(key)
        if message is None:
            return None
        self.failures.setdefault(task.name, message)
        return Failed(message)

    @contextmanager
    def _recording(self, keys: list[str]) -> Iterator[None]:
        """Store a task's fault as the outcome of these keys: the same key would fail again."""
        try:
            yield
        except _TASK_FAULTS as error:
            message = str(error)
            if isinstance(error, NonFiniteError):  # which another device might not give
                message += " To retry as it is, delete failures/ in the run folder."
            for key in keys:
                self._folder.write("failures", key, {"message": message})

    def _complete(
        self,
        kind: str,
        jobs: Mapping[str, Fit | Trial | None],
        plan: Callable[[list[str]], list[list[str]]],
        compute: Callable[[list[str]], None],
    ) -> None:
        """Processes share the work task by task."""
        units = {
            key: self._key(job.task.name, job.task.fingerprint) if job else key
            for key, job in jobs.items()
        }
        if count := len(self._folder.missing(kind, list(units))):
            with progress_bar(kind.capitalize(), count, self.progress) as bar:
                self._folder.complete(kind, units, plan, compute, bar.update)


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


def _grouped(keys: list[str], by: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[by(key)].append(key)
    return list(groups.values())


def _by_length(task: Task) -> tuple[int, str]:
    """Tasks of like length are fitted together, so that long prompts crowd out no short ones."""
    return -sum(len(example.input) for example in task.train[:100]), task.name


def _bits(verdicts: Iterable[bool]) -> str:
    return "".join("01"[bool(verdict)] for verdict in verdicts)
