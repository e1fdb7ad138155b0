"""What can be asked of a run, its results by key, and the work that is still missing.

*Work* is a set of jobs, each under the key of its result. `complete` does the work in this process.
Work can also be sent to a machine that has the model. That machine calls `results_of`, and this one
passes the returned files to `receive`.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from site_interp.code_digest import survey
from site_interp.data.prompts import Template, TemplateLike
from site_interp.data.task import Task
from site_interp.edits.files import read_tensors, write_tensors
from site_interp.edits.injection import Injection
from site_interp.edits.interventions import Intervention
from site_interp.engine.effort import Effort, Lengths, seconds_of
from site_interp.engine.jobs import running
from site_interp.errors import (
    ContextError,
    ModelError,
    NonFiniteError,
    OptionError,
    SiteError,
    StorageError,
    TaskError,
)
from site_interp.files import digest, write_atomically
from site_interp.methods.fitting import even_parts
from site_interp.methods.method import Failed
from site_interp.models.architecture import Sizes, input_device
from site_interp.models.bridges import model_dtype
from site_interp.models.loading import load_config
from site_interp.models.placement import main_device, placement
from site_interp.models.tokens import Prompter
from site_interp.progress import part_of_overall, progress_bar
from site_interp.runs.conditions import KIND as CONDITIONS
from site_interp.runs.conditions import Conditions, libraries_of
from site_interp.runs.folder import Folder
from site_interp.runs.model_source import ModelSource

ATTRIBUTION = "attribution by "

_REVISION = 1  # part of every key: raise it when the same settings start to give other results
_TASK_FAULTS = (ContextError, TaskError, NonFiniteError)  # these end one task, and not the run
Jobs = dict[str, Any]
"""Jobs by the keys of their results. Each job has a `task`."""
Files = dict[tuple[str, str], bytes]
"""The contents of result files, by kind and key."""

LengthsOf = Callable[[Task, Template], Lengths]

_TENSOR_FORMAT_VERSION = 1
_TENSOR_NAMES = {"embeddings": ("embedding", "embedding"), "measures": ("measure", "values")}
"""The kind of each folder's files and the name of their tensor, by the folder's name."""


@dataclass(frozen=True)
class Trial:
    """A request for one evaluation, which you pass to `Run.score`."""

    task: Task
    """The task to evaluate."""
    injection: Intervention | Failed | None = None
    """The edit or intervention to apply. With None, the model runs unchanged."""
    _: KW_ONLY
    n_shots: int = 0
    """The number of demonstrations in each prompt."""
    template: TemplateLike | None = None
    """The prompts' template. The default is the edit's template, or else the run's."""
    split: Literal["valid", "test"] = "test"
    """The split to score: the run's `limit` test items, or its recipe's `n_valid` valid items."""
    exact: bool | None = True
    """Whether to score exact accuracy too, which generates one more token for every right answer.
    None scores it, unless the folder already holds the result without it.
    """
    labels: Mapping[str, Any] = field(default_factory=dict)
    """Values that become columns of the trial's row in the result, by column name."""


@dataclass(frozen=True)
class Probe:
    """A request to measure some items under several edits, which you pass to `Run.measure`.

    `of` says what is measured, and decides the shape of the resulting tensor:

    - `loss`, or any metric that `si.measure` takes: [edit, item]. `loss` is the loss of the
      answer's first token.
    - `gradient`, for injections: [edit, layer, head], the gradient of the mean loss with respect to
      α.
    - `attribution by patch` or `attribution by gradient`: [edit, layer, head], the fall in the
      validation items' loss when that head alone has the value that it has under the edit.
    - `attention`: [edit, layer, head, part], the share of the last token's attention that goes to
      the first token, the rest of the template, the input and the last token itself.
    - `attention by part`: [edit, item, layer, head, part], the same share for the parts first,
      instruction, inputs, answers, template, query and END.
    """

    task: Task
    """The task whose items are measured."""
    injections: Sequence[Intervention | None]
    """The edits or interventions to apply, one at a time. None stands for the unchanged model."""
    _: KW_ONLY
    split: Literal["train", "valid", "test"]
    """The split that the items come from."""
    limit: int
    """The most items to measure."""
    n_shots: int = 0
    """The number of demonstrations in each prompt. All items share one set of them."""
    of: str | Callable[..., Any] = "loss"
    """The quantity to measure, as a name from the list above or a metric's function."""


def derived(
    fitted: Injection | Failed, change: Callable[[Injection], Injection]
) -> Injection | Failed:
    """Return `change(fitted)`, or return `fitted` unchanged if it is a failure."""
    return fitted if isinstance(fitted, Failed) else change(fitted)


class Load(NamedTuple):
    what: str
    """The jobs' name in a plan, in the plural."""
    effort: Effort


class Kind(NamedTuple):
    """One kind of result."""

    name: str
    """The name of the folder that holds these results."""
    groups: Callable[[Jobs], list[list[str]]]
    """A function that groups the keys whose results are best computed together."""
    compute: Callable[["Store", Jobs], None]
    """A function that computes and stores a group's results."""
    load: Callable[[LengthsOf, Jobs], Load]
    """A function that names a group's jobs, and estimates their work."""
    code: Callable[[Any], list[Any]] | None = None
    """A function that returns the user's own code that a job runs."""


class Work(NamedTuple):
    kind: Kind
    jobs: Jobs

    def only(self, keys: Iterable[str]) -> "Work":
        return Work(self.kind, {key: self.jobs[key] for key in keys})

    def groups(self) -> list["Work"]:
        return [self.only(keys) for keys in self.kind.groups(self.jobs)]


class Estimator:
    """An estimator of the time of work. It reads the model's configuration and tokenizer only."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._lengths: dict[tuple[str, Template], Lengths] = {}

    @cached_property
    def setting(self) -> tuple[Sizes, torch.device, torch.dtype]:
        source = self._source
        if source.loaded:
            dtype = model_dtype(source.bridge)
            config = source.bridge.original_model.config
            return Sizes.of(config, dtype), input_device(source.bridge), dtype
        loading = source.loading
        config = load_config(source.name, loading.pop("revision"))
        options = placement(**loading, config=config)
        return Sizes.of(config, options["dtype"]), main_device(options), options["dtype"]

    def lengths(self, task: Task, template: Template) -> Lengths:
        key = task.fingerprint, template
        if key not in self._lengths:
            prompter = Prompter(self._source.vocabulary, template)
            self._lengths[key] = Lengths.of(task, prompter, self.setting[0])
        return self._lengths[key]

    def seconds(self, load: Load) -> float:
        return seconds_of(load.effort, *self.setting)


@dataclass
class Store:
    """A run folder together with the model that computes what it lacks."""

    folder: Folder
    source: ModelSource
    token_budget: int | None
    progress: bool
    failures: dict[str, str] = field(default_factory=dict)
    checked: set[Hashable] = field(default_factory=set)
    """The tasks in which `check` has found no error."""
    said: set[Hashable] = field(default_factory=set)
    """The tasks for which the user has been told that test items are left out."""

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.folder)

    @cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.source)

    def seconds_of(self, group: Work) -> float:
        """Estimate a group's seconds. Return 0 if the model cannot be read, as on a Ray driver."""
        try:
            return self.estimator.seconds(group.kind.load(self.estimator.lengths, group.jobs))
        except (ModelError, OptionError):
            return 0

    def key(self, *parts: object) -> str:
        return digest(_REVISION, self.source.key, *parts)[:32]

    def failed(self, key: str, task: Task) -> Failed | None:
        """Return why the result with this key could not be computed, or None if it did not fail."""
        failure = self.folder.read("failures", key)
        if failure is None:
            return None
        self.failures.setdefault(task.name, failure["message"])
        return Failed(failure["message"])

    def record_failure(self, key: str, error: SiteError) -> None:
        """Store a task's failure as its result, because the same key would fail again."""
        message = str(error)
        if isinstance(error, NonFiniteError):  # another device might give finite values
            message += " To retry as it is, delete failures/ in the run folder."
        self.folder.write("failures", key, {"message": message})

    def write_tensor(self, folder: str, key: str, task: Task, values: Tensor) -> None:
        kind, name = _TENSOR_NAMES[folder]
        path = self.folder.path(folder, key)
        details = {"task": task.name, "key": key}
        write_tensors(path, kind, _TENSOR_FORMAT_VERSION, {name: values}, details)

    def read_tensor(self, folder: str, key: str, task: Task) -> Tensor | Failed:
        if failed := self.failed(key, task):
            return failed
        kind, name = _TENSOR_NAMES[folder]
        path = self.folder.path(folder, key)
        tensors, details = read_tensors(path, kind, _TENSOR_FORMAT_VERSION)
        if details.get("key", key) != key or details["task"] != task.name:
            raise misplaced(path)
        return tensors[name]

    def missing(self, work: Work) -> Work:
        return work.only(self.folder.missing(work.kind.name, list(work.jobs)))

    def complete(self, work: Work) -> None:
        """Make sure that each job is done, by this process or another. They split it by task."""
        left = self.missing(work)
        if not left.jobs:
            return
        with progress_bar(work.kind.name.capitalize(), len(left.jobs), show=self.progress) as bar:
            while left.jobs:
                done = 0
                for group in left.groups():
                    if count := self._compute_unclaimed(group):
                        bar.update(count)
                        done += count
                if not done:  # other processes hold all that is left
                    time.sleep(1)
                left = self.missing(left)

    def _compute_unclaimed(self, group: Work) -> int:
        """Do the jobs whose tasks no other process has locked, and return how many those were."""
        tasks = {key: job.task for key, job in group.jobs.items()}
        locks = {key: self.key(task.name, task.fingerprint) for key, task in tasks.items()}
        with self.folder.claim(group.kind.name, set(locks.values())) as held:
            mine = self.missing(group.only(key for key, lock in locks.items() if lock in held))
            if mine.jobs:
                with part_of_overall(lambda: self.seconds_of(mine)):
                    self._compute(mine)
        return len(mine.jobs)

    def results_of(self, work: Work) -> Files:
        """Compute one group, and take its files out of this folder."""
        self._compute(work)
        files = {}
        for kind in (CONDITIONS, work.kind.name, "failures"):
            for key in work.jobs:
                if (path := self.folder.path(kind, key)).exists():
                    files[kind, key] = path.read_bytes()
                    path.unlink()
        return files

    def receive(self, files: Files) -> None:
        for (kind, key), content in files.items():
            if kind == CONDITIONS:
                noted = json.loads(content)
                del noted["checksum"]
                self.conditions.note(key, noted)
            elif not (path := self.folder.path(kind, key)).exists():
                write_atomically(path, content)

    def _compute(self, work: Work) -> None:
        """Compute a group. If it fails, halve it repeatedly until only the faulty jobs fail."""
        self._note_conditions(work)
        try:
            with running(self.source.bridge, self.token_budget, self.progress):
                work.kind.compute(self, work.jobs)
            return
        except _TASK_FAULTS as error:
            if len(work.jobs) == 1:
                self.record_failure(next(iter(work.jobs)), error)
                return
        for half in filter(None, even_parts(list(self.missing(work).jobs), 2)):
            self._compute(work.only(half))

    def _note_conditions(self, work: Work) -> None:
        """Note the versions of the libraries that the user's code in each job names."""
        for key, job in work.jobs.items():
            code = survey(*work.kind.code(job)) if work.kind.code else survey()
            if code.modules:
                self.conditions.note(key, libraries_of(code))


def grouped(jobs: Jobs, by: Callable[[Any], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for key, job in jobs.items():
        groups[by(job)].append(key)
    return list(groups.values())


def one_by_one(jobs: Jobs) -> list[list[str]]:
    return [[key] for key in jobs]


def misplaced(path: Path) -> StorageError:
    return StorageError(
        f"{path} holds another result than the one that belongs there. Delete it to have it remade."
    )
