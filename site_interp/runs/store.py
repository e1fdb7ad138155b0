"""What a run has done: results and failures by key, and the work that is still missing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from site_interp.data.task import Task
from site_interp.errors import ContextError, NonFiniteError, TaskError
from site_interp.files import digest
from site_interp.progress import progress_bar
from site_interp.runs.folder import Folder
from site_interp.runs.model_source import ModelSource
from site_interp.runs.requests import Failed

_REVISION = 1  # part of every key: raise it when the same settings start to give other results
_TASK_FAULTS = (ContextError, TaskError, NonFiniteError)  # what ends one task and not the run


@dataclass
class Store:
    folder: Folder
    source: ModelSource
    token_budget: int
    progress: bool
    failures: dict[str, str] = field(default_factory=dict)

    def key(self, *parts: object) -> str:
        return digest(_REVISION, self.source.key, *parts)[:32]

    def failed(self, key: str, task: Task) -> Failed | None:
        message = self.folder.failure(key)
        if message is None:
            return None
        self.failures.setdefault(task.name, message)
        return Failed(message)

    @contextmanager
    def recording(self, *keys: str) -> Iterator[None]:
        """Store a task's fault as the outcome of these keys: the same key would fail again."""
        try:
            yield
        except _TASK_FAULTS as error:
            message = str(error)
            if isinstance(error, NonFiniteError):  # which another device might not give
                message += " To retry as it is, delete failures/ in the run folder."
            for key in keys:
                self.folder.write("failures", key, {"message": message})

    def complete(
        self,
        kind: str,
        tasks: Mapping[str, Task | None],
        plan: Callable[[list[str]], list[list[str]]],
        compute: Callable[[list[str]], None],
    ) -> None:
        """See that each key is done. Processes share the work by task or, without one, by key."""
        units = {k: self.key(t.name, t.fingerprint) if t else k for k, t in tasks.items()}
        if count := len(self.folder.missing(kind, list(units))):
            with progress_bar(kind.capitalize(), count, self.progress) as bar:
                self.folder.complete(kind, units, plan, compute, bar.update)


def grouped(keys: list[str], by: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[by(key)].append(key)
    return list(groups.values())
