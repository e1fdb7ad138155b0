"""A sweep's work as steps: first some cells' fits together, and then each cell's trials."""

import gc
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from site_interp.data.task import Task
from site_interp.errors import ModelError, OutOfMemoryError, device_failed
from site_interp.methods.method import Method
from site_interp.methods.request import Fit
from site_interp.runs.requests import Trial
from site_interp.runs.run import Run
from site_interp.runs.store import Work
from site_interp.runs.sweeps.grid import Cell

TrialsOf = Callable[[Run, Task], list[Trial]]
"""A cell's trials, from a run with its seed and template whose fits are stored."""


@dataclass(frozen=True)
class Step:
    cells: Sequence[Cell]
    methods: Sequence[Method] = ()
    trials: TrialsOf | None = None

    def take(self, run: Run) -> None:
        run, requests = self._asked(run)
        (run.fits if self.trials is None else run.score)(requests)

    def pending(self, run: Run) -> Work | None:
        """Its next piece of work, for another machine to do."""
        run, requests = self._asked(run)
        return run.pending(requests)

    def _asked(self, run: Run) -> tuple[Run, list[Any]]:
        if self.trials is None:
            return run, [
                Fit(cell.task, method=method, seed=cell.seed, template=cell.template)
                for cell in self.cells
                for method in self.methods
            ]
        (cell,) = self.cells
        run = run.replace(seed=cell.seed, template=cell.template)
        return run, self.trials(run, cell.task)


class Unit:
    """The `steps` that are left for some cells of one model, in order."""

    def __init__(self, cells: list[Cell], methods: Sequence[Method], trials: TrialsOf) -> None:
        self.model = cells[0].model
        self.steps = [Step(cells, methods), *(Step([cell], trials=trials) for cell in cells)]
        self.lost: dict[Cell, str] = {}
        """Cells that do not fit in memory. That is not stored, since it depends on the machine."""

    def ran_out_of_memory(self, error: OutOfMemoryError) -> None:
        """Of the next step's cells, try each alone, or give up the only one."""
        step, *rest = self.steps
        if len(step.cells) > 1:
            self.steps = [replace(step, cells=[cell]) for cell in step.cells] + rest
        else:
            self.lost[step.cells[0]] = str(error)
            self.steps = [later for later in rest if later.cells != step.cells]


def complete_here(runs: Mapping[str, Run], units: list[Unit]) -> dict[str, str]:
    """One model at a time. Returns why each model that was given up was."""
    failures = {}
    for model, its_units in itertools.groupby(units, lambda unit: unit.model):
        source = runs[model].store.source
        try:
            for unit in its_units:
                while unit.steps:
                    try:
                        unit.steps[0].take(runs[model])
                        del unit.steps[0]
                    except OutOfMemoryError as error:
                        if not source.loaded:
                            raise
                        unit.ran_out_of_memory(error)
        except (ModelError, OutOfMemoryError) as error:
            failures[model] = str(error)
        except RuntimeError as error:
            if not device_failed(error):
                raise
            failures[model] = str(error).splitlines()[0]
        source.unload()
        gc.collect()  # a bridge is full of reference cycles
    return failures
