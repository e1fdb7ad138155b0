"""A sweep's work as small steps, each of which leaves its results in a run folder.

A step runs where the model is. For another machine, the driver first tries it on its own folder
with computing turned off. That shows whether the step is done, and which stored results it reads;
those travel with it, and the new ones travel back.
"""

import itertools
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from site_interp.errors import OutOfMemoryError, SiteError
from site_interp.files import write_atomically
from site_interp.models.fingerprints import Fingerprint, file_stamp
from site_interp.runs.folder import Folder, sealed
from site_interp.runs.requests import Fit
from site_interp.runs.run import Run
from site_interp.runs.sweeps.grid import Cell
from site_interp.settings.recipe import Method
from site_interp.studies.comparisons import main_trials

Files = dict[tuple[str, str], bytes]
"""Results by kind and key."""


@dataclass(frozen=True)
class Step:
    stage: Literal["embed", "fit", "score"]
    cells: Sequence[Cell]
    methods: Sequence[Method] = ("site",)

    def take(self, run: Run) -> None:
        if self.stage == "score":
            for cell in self.cells:
                own = run.replace(seed=cell.seed, template=cell.template)
                own.score(main_trials(own, [cell.task], self.methods))
            return
        fits = [
            Fit(cell.task, method=method, seed=cell.seed, template=cell.template)
            for cell in self.cells
            for method in self.methods
        ]
        (run.embeddings if self.stage == "embed" else run.fits)(fits)


class Unit:
    """The `steps` that are left for some cells of one model, in order."""

    def __init__(self, cells: list[Cell], methods: Sequence[Method]) -> None:
        tasks = [list(own) for _, own in itertools.groupby(cells, lambda cell: cell.task.name)]
        baselines = [method for method in dict.fromkeys(methods) if method != "site"]
        self.model = cells[0].model
        self.steps = [
            *(Step("embed", own) for own in tasks),
            Step("fit", cells),
            *(Step("fit", [cell], [method]) for cell in cells for method in baselines),
            *(Step("score", [cell], methods) for cell in cells),
        ]
        self.lost: dict[Cell, str] = {}
        """Cells that do not fit in memory. That is not stored, since it depends on the machine."""

    def ran_out_of_memory(self, error: OutOfMemoryError) -> None:
        """Of the next step's cells, try each alone, or give up the only one."""
        step, *rest = self.steps
        if len(step.cells) > 1:
            self.steps = [replace(step, cells=[cell]) for cell in step.cells] + rest
            return
        self.lost[step.cells[0]] = str(error)
        rest = [replace(own, cells=[c for c in own.cells if c not in self.lost]) for own in rest]
        self.steps = [own for own in rest if own.cells]


def inputs_of(step: Step, run: Run) -> Files | None:
    """The stored results that a step reads; None if it has nothing left to compute."""
    survey, dry = _Survey(run._store.folder.root), run.replace()
    dry._store = replace(run._store, folder=survey, progress=False, failures={})
    try:
        step.take(dry)
    except _Unfinished:
        return {
            name: _content(survey, *name) for name, path in [*survey.asked.items()] if path.exists()
        }
    return None


def _content(folder: Folder, kind: str, key: str) -> bytes:
    path = folder.path(kind, key)
    return (
        sealed(kind, key, folder.read(kind, key) or {})
        if path.suffix == ".json"
        else path.read_bytes()
    )


def store(files: Files, run: Run) -> None:
    for (kind, key), content in files.items():
        write_atomically(run._store.folder.path(kind, key), content)


class Reply(NamedTuple):
    files: Files
    model: tuple[Fingerprint, str | None] | None
    """Its fingerprint and the stamp of its files, in reply to the call that loads it."""
    warnings: list[Warning]
    error: SiteError | None


class Worker:
    """Holds one model, loaded once, and keeps nothing else from step to step."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._model, self._scratch = model, Path(tempfile.mkdtemp(prefix="site-interp-"))
        self._options: dict[str, Any] = options | {"progress": False}
        self._run: Run | None = None

    def take(self, step: Step | None, given: Files, key: str = "") -> Reply:
        """Without a step, it only loads the model."""
        model = error = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                run = self._run = self._run or Run(self._scratch, self._model, **self._options)
                store(given, run)
                if step:
                    run._store.source.use_key(key)
                    step.take(run)
                else:
                    model = Fingerprint.of(run._store.source.bridge), file_stamp(self._model)
            except SiteError as fault:
                error = fault
        found = {(path.parent.name, path.stem): path for path in self._scratch.glob("*/*.*")}
        new = {
            name: path.read_bytes() for name, path in found.items() if name not in given and step
        }
        shutil.rmtree(self._scratch, ignore_errors=True)
        said = [own.message for own in caught if isinstance(own.message, UserWarning)]
        return Reply(new, model, list(said), error)


class _Unfinished(Exception):
    pass


class _Survey(Folder):
    """A folder that notes what is asked of it, and computes nothing."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.asked: dict[tuple[str, str], Path] = {}

    def path(self, kind: str, key: str) -> Path:
        return self.asked.setdefault((kind, key), super().path(kind, key))

    def complete(self, *work: Any, **more: Any) -> None:
        raise _Unfinished
