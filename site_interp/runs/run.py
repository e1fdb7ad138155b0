"""Embeddings, fits and evaluations that are computed once and then read from a folder."""

import copy
import dataclasses
import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
import torch

from site_interp.data.loading import list_tasks, load_task, load_tasks
from site_interp.data.prompts import Template, TemplateLike, to_template
from site_interp.data.task import Task, by_name, say_left_out
from site_interp.edits.files import Record, read_edit_file, stored_format
from site_interp.edits.injection import Embedding, Injection
from site_interp.edits.interventions import template_of
from site_interp.engine.questions import Questions, untrained
from site_interp.errors import StorageError, TaskError, require_count
from site_interp.files import PathLike, to_path
from site_interp.methods.fitting import filled
from site_interp.methods.method import Failed, FilledFit, Fit, Method
from site_interp.models.bridges import require_bridge
from site_interp.models.placement import DeviceMap, MaxMemory
from site_interp.runs.fits import fit_stages, stored_embeddings, stored_fits, stored_shared_fit
from site_interp.runs.folder import Folder
from site_interp.runs.model_source import ModelSource, note_key
from site_interp.runs.probes import READS_NO_ANSWER
from site_interp.runs.scores import stored_measures, stored_scores, trial_work
from site_interp.runs.store import Probe, Store, Trial, Work
from site_interp.settings import SHARED_STEPS, Recipe, RecipeLike, name_at, to_recipe

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


class Run:
    """One model and its settings, over a folder that keeps every result.

        run = Run("runs/smol", "HuggingFaceTB/SmolLM2-135M", limit=100)
        scores = studies.main_results(run, load_tasks("six"))

    `model` is a loaded model, or a name or folder that is loaded only if something must be
    computed. The options from `revision` to `quantization` are passed to `load_model`. With
    `dtype="auto"`, the folder keeps using the dtype that was first chosen for it. With
    `check_first`, a setting that the model's shape rules out is refused before the weights load.

    `limit` is the most test items that are scored for each task, and None scores all of them.
    `demo_sets` makes the items of a few-shot evaluation share that many sets of demonstrations.
    `shared_steps` is the number of steps in the task-agnostic fit.

    Each result is stored under a key that covers everything that decides it. So runs with different
    settings, and several processes, can share a folder. Each task is checked as `fit` checks it. A
    task that fails is listed in `failures`, and the other tasks go on.
    """

    def __init__(
        self,
        folder: PathLike,
        model: "PathLike | TransformerBridge",
        *,
        seed: int = 0,
        limit: int | None = 100,
        demo_sets: int | None = None,
        recipe: RecipeLike | None = None,
        shared_steps: int = SHARED_STEPS,
        template: TemplateLike = 1,
        revision: str | None = None,
        device: str | None = None,
        dtype: str = "auto",
        device_map: DeviceMap | None = None,
        max_memory: MaxMemory | None = None,
        quantization: str | None = None,
        token_budget: int | None = None,
        progress: bool = True,
        check_first: bool = False,
    ) -> None:
        require_count("seed", seed, 0)
        require_count("shared_steps", shared_steps, 0)
        require_count("token_budget", token_budget, optional=True)
        if not isinstance(model, str | os.PathLike):
            require_bridge(model)
        require_count("limit", limit, optional=True)
        require_count("demo_sets", demo_sets, optional=True)
        self.seed = int(seed)
        self.limit = limit
        self.demo_sets = demo_sets
        self.recipe = to_recipe(recipe)
        self.shared_steps = shared_steps
        self.template = to_template(template)
        opened = Folder(folder)
        loading: dict[str, Any] = {"revision": revision, "dtype": dtype, "device": device}
        loading.update(device_map=device_map, max_memory=max_memory, quantization=quantization)
        source = ModelSource(opened, model, loading)
        if check_first:
            source.check_first(self.recipe.check_shape)
        self.store = Store(opened, source, token_budget, progress)
        """The folder's results by key. A sweep uses it to share work with other machines."""

    @property
    def model(self) -> "TransformerBridge":
        """The loaded model. Reading this property loads the model if necessary."""
        return self.store.source.lend()

    @property
    def model_name(self) -> str:
        """The model's name or folder."""
        return self.store.source.name

    @property
    def token_budget(self) -> int | None:
        """The token budget that the run was given, or None for the model's default."""
        return self.store.token_budget

    @property
    def failures(self) -> dict[str, str]:
        """The reason why a result could not be computed, by the name of each task that failed."""
        return self.store.failures

    def replace(
        self,
        *,
        seed: int | None = None,
        template: TemplateLike | None = None,
        recipe: RecipeLike | None = None,
    ) -> "Run":
        """Return a copy with another seed, template or recipe, sharing the model and `failures`."""
        require_count("seed", seed, 0, optional=True)
        other = copy.copy(self)
        other.seed = self.seed if seed is None else int(seed)
        other.template = self.template if template is None else to_template(template)
        other.recipe = self.recipe if recipe is None else to_recipe(recipe)
        return other

    def injections(self, tasks: Iterable[Task], *, method: Any = "site") -> dict[str, Any]:
        """Return each task's edit under the run's settings, or a `Failed`, by task name."""
        named = by_name(tasks)
        fitted = self.fits([Fit(task, method=method) for task in named.values()])
        return dict(zip(named, fitted, strict=True))

    def embeddings(self, fits: Sequence[Fit]) -> list[Embedding | Failed]:
        """Return the task embedding of each fit, or a `Failed`.

        Embeddings of the same task share the computation of what their prompts have in common.
        """
        return stored_embeddings(self._current_store(), self._filled(fits))

    def fits(self, fits: Sequence[Fit]) -> list[Any]:
        """Return the edit of each fit, or a `Failed`. Missing edits are fitted and stored."""
        return stored_fits(self._current_store(), self._filled(fits))

    def shared(self, tasks: Iterable[Task]) -> dict[str, Injection | Failed]:
        """Fit one α on all the tasks, and return it with each task's embedding, by task name.

        A task whose own fit fails is left out of the shared fit, and its result is a `Failed`.
        """
        jobs = self._filled(Fit(task) for task in by_name(tasks).values())
        return stored_shared_fit(self._current_store(), jobs, self.shared_steps)

    def score(self, trials: Sequence[Trial]) -> pd.DataFrame:
        """Evaluate the trials, and return a DataFrame with one row for each. The columns are:

        - `task`, `kind`: the task's name and kind. The trial's `labels` follow as columns.
        - `n`: the number of items that were scored.
        - `accuracy`, `exact_accuracy`: the mean of `correct`, and the mean of `exact`.
        - `error`: the reason why the trial failed, or an empty string.
        - `correct`, `exact`: arrays with each item's verdict, by the task's scoring rule and by
          exact match.

        A failed trial has n = 0 and NaN scores. If any trial's edit was fitted on a test item, that
        item is left out of all the trials of its task.
        """
        return stored_scores(self._current_store(), *self._asked(trials))

    def measure(self, probes: Sequence[Probe]) -> list[torch.Tensor | Failed]:
        """Return each probe's tensor, or a `Failed`. `Probe` gives the tensors' shapes."""
        tasks: list[Task | Failed] = []
        asked = []
        for probe in probes:
            is_test = probe.split == "test"
            task = self._untrained(probe.task, probe.injections) if is_test else probe.task
            tasks.append(task)
            if isinstance(task, Task):
                asked.append((probe, self._probe_questions(probe, task)))
        found = iter(stored_measures(self._current_store(), asked))
        return [task if isinstance(task, Failed) else next(found) for task in tasks]

    def pending(self, requests: Sequence[Fit] | Sequence[Trial]) -> Work | None:
        """Return the next work that these fits or trials need, or None if all are stored.

        This method computes nothing. Another machine can do the work, through its own `store`.
        """
        store = self.store
        store.source.refresh()
        trials = [request for request in requests if isinstance(request, Trial)]
        fits = self._filled(request for request in requests if isinstance(request, Fit))
        evaluations, _ = trial_work(store, *self._asked(trials))
        for work in itertools.chain(fit_stages(store, fits), [evaluations]):
            if groups := store.missing(work).groups():
                return groups[0]
        return None

    def prepare_for(self, methods: Iterable[Method]) -> None:
        """Treat all later requests as parts of one job, which fits these methods.

        The methods' options are checked against the model's shape before its weights load. A result
        of code that reads files or environment variables is computed once for the whole job.
        """
        self.store.conditions.is_one_job = True
        for method in methods:
            self.store.source.check_first(method.check_shape)

    def __repr__(self) -> str:
        return f"Run({str(self.store.folder.root)!r}, {self.model_name!r}, seed={self.seed})"

    def _current_store(self) -> Store:
        """Return the store, with keys that follow any change that the user made to the model."""
        self.store.source.refresh()
        self.store.conditions.start_request()
        return self.store

    def _filled(self, fits: Iterable[Fit]) -> list[FilledFit]:
        return [filled(fit, self.recipe, self.template, self.seed) for fit in fits]

    def _asked(self, trials: Sequence[Trial]) -> tuple[list[Trial], list[Questions]]:
        """Return the trials without test items that an edit was fitted on, and their questions."""
        tested = defaultdict(list)
        for trial in trials:
            if trial.split == "test":
                tested[trial.task.name, trial.task.fingerprint].append(trial)
        changed = {}
        for alike in tested.values():
            kept = self._untrained(alike[0].task, [trial.injection for trial in alike])
            for trial in alike:
                if isinstance(kept, Failed):
                    changed[id(trial)] = dataclasses.replace(trial, injection=kept)
                elif len(kept.test) < len(trial.task.test):
                    changed[id(trial)] = dataclasses.replace(trial, task=kept)
        asked = [changed.get(id(trial), trial) for trial in trials]
        return asked, list(map(self._questions, asked))

    def _untrained(self, task: Task, edits: Sequence[Any]) -> Task | Failed:
        try:
            kept = untrained(task, "test", edits)
        except TaskError as error:
            self.failures.setdefault(task.name, str(error))
            return Failed(str(error))
        if (task.name, len(kept.test)) not in self.store.said:
            self.store.said.add((task.name, len(kept.test)))
            say_left_out(task, kept)
        return kept

    def _questions(self, trial: Trial) -> Questions:
        edits = [] if isinstance(trial.injection, Failed) else [trial.injection]
        return Questions(
            task=trial.task,
            template=template_of(edits, trial.template) or self.template,
            split=trial.split,
            limit=self.limit if trial.split == "test" else self.recipe.n_valid,
            n_shots=trial.n_shots,
            demo_sets=self.demo_sets,
            seed=self.seed,
        )

    def _probe_questions(self, probe: Probe, task: Task) -> Questions:
        return Questions(
            task=task,
            template=template_of(probe.injections) or self.template,
            split=probe.split,
            limit=probe.limit,
            n_shots=probe.n_shots,
            demo_sets=1,
            seed=self.seed,
            max_new_tokens=1 if probe.of in READS_NO_ANSWER else None,
        )


def open_run(
    folder: PathLike,
    *,
    model: str | None = None,
    tasks: Iterable[PathLike | Task] = (),
    **options: Any,
) -> tuple[Run, list[Task]]:
    """Open an existing run folder, and return its `Run` and its tasks.

        run, tasks = open_run("runs", demo_sets=5)

    If the folder holds several models, recipes, templates or seeds, the run takes the combination
    with which the most tasks were fitted. Give `model` to consider only that model's fits. A folder
    holds no examples, so pass any task that does not load by name in `tasks`. Other options are
    passed to `Run`. The model is opened at the revision that the folder was made with. If the
    folder holds several revisions of the model, you must give `revision`.
    """
    if not (to_path(folder) / "run.json").is_file():
        raise StorageError(
            f"There is no run folder at {folder}: run.json is missing. "
            "Give the folder of an earlier run."
        )
    opened = Folder(folder)
    fitted = _tasks_by_setting(opened)
    settings = [setting for setting in fitted if model in (None, setting.model)]
    if not settings:
        of_model = f" of {model}" if model else ""
        raise StorageError(
            f"The run folder {folder} holds no fits{of_model}. Fit a task there with a Run first."
        )
    dense = [setting for setting in settings if not setting.recipe.head_budget]
    best = max(dense or settings, key=lambda setting: len(fitted[setting]))
    revision = options["revision"] if "revision" in options else _revision_of(opened, best.model)
    found = _precision_of(opened, name_at(best.model, revision)) or {"dtype": "float32"}
    found.update(revision=revision, recipe=best.recipe, template=best.template, seed=best.seed)
    return Run(folder, best.model, **found | options), _loaded_tasks(fitted[best], list(tasks))


class _Setting(NamedTuple):
    model: str
    recipe: Recipe
    template: Template | None
    seed: int


def _tasks_by_setting(folder: Folder) -> dict[_Setting, dict[str, set[str]]]:
    """Return the names and fingerprints of the tasks with a plain SITE fit, by setting.

    The settings are in the order of their oldest fits.
    """
    fitted: dict[_Setting, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    paths = folder.root.glob("fits/*.safetensors")
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns):
        if stored_format(path)[0] == "edit":  # another method's edit, maybe of an undefined class
            continue
        _, details = read_edit_file(path)
        record = Record.from_json(details)
        made = record.recipe
        if details["method"] != "site" or "method" in made or not record.identity:
            continue
        if made["sparsity"] or made["embedding_given"] or "shared_by" in made:
            continue
        recipe = Recipe(**{name: made[name] for name in vars(Recipe()) if name in made})
        setting = _Setting(record.identity.name, recipe, record.template, made["seed"])
        fitted[setting][made["task"]].add(made["data"])
    return fitted


def _revision_of(folder: Folder, model: str) -> str | None:
    """Return the revision at which the folder's model was loaded, or None for the default one."""
    notes = [folder.read("models", path.stem) for path in folder.root.glob("models/*.json")]
    revisions = {note.get("revision") for note in notes if note and note.get("name") == model}
    if len(revisions) > 1:
        raise StorageError(
            f"The run folder {folder.root} holds several revisions of {model}: "
            f"{', '.join(sorted(map(repr, revisions)))}. Give one as revision=."
        )
    # Earlier releases put the revision only into a note's key, from which it cannot be read back.
    if revisions == {None} and not _precision_of(folder, model):
        raise StorageError(
            f"The run folder {folder.root} was made with a revision of {model}, but does not say "
            "which one. Give it as revision=."
        )
    return next(iter(revisions), None)


def _precision_of(folder: Folder, model: str) -> dict[str, Any]:
    """Return the first dtype and quantization, if any, with which the folder noted the model."""
    for quantization in (None, "nf4"):
        for dtype in ("float32", "bfloat16", "float16"):
            if folder.read("models", note_key(model, dtype, quantization)):
                return {"dtype": dtype, "quantization": quantization}
    return {}


def _loaded_tasks(stored: dict[str, set[str]], sources: list[PathLike | Task]) -> list[Task]:
    given = {task.name: task for task in load_tasks(sources)} if sources else {}
    known = set(list_tasks()["name"])
    lacking = []
    for name in sorted(stored.keys() - given.keys()):
        if name in known and (task := load_task(name)).fingerprint in stored[name]:
            given[name] = task
        elif not name.endswith("(shuffled labels)"):
            lacking.append(name)
    if lacking:
        cure = f"{', '.join(lacking)} cannot be loaded by name. Give the files in tasks=."
        if not given:
            raise StorageError(cure)
        warnings.warn(cure, stacklevel=3)
    return list(given.values())
