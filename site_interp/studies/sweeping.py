"""The main results over models × tasks × templates × seeds."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from site_interp.data.task import Task, by_name
from site_interp.data.templates import PAPER_TEMPLATES, Template, TemplateLike, to_template
from site_interp.edits.code_digest import user_modules
from site_interp.errors import ModelError, OptionError
from site_interp.files import PathLike
from site_interp.methods.builtin import beside_site
from site_interp.methods.request import Fit
from site_interp.progress import overall
from site_interp.runs.planning import Plan, announce
from site_interp.runs.requests import Trial
from site_interp.runs.run import Run
from site_interp.runs.sweeps.cluster import connected, sending_by_value
from site_interp.runs.sweeps.dispatch import Dispatcher
from site_interp.runs.sweeps.grid import Cell, grid, shard_of, units
from site_interp.runs.sweeps.steps import Unit, complete_here
from site_interp.settings.workers import Workers
from site_interp.studies.comparisons import main_results, main_trials


def sweep(
    folder: PathLike,
    models: Iterable[PathLike],
    tasks: Iterable[Task],
    *,
    templates: Iterable[TemplateLike] = (1,),
    seeds: Iterable[int] = (0,),
    methods: Sequence[Any] = (),
    shard: tuple[int, int] | None = None,
    ray: str | None = None,
    workers: Workers | None = None,
    dry_run: bool = False,
    **options: Any,
) -> tuple[pd.DataFrame, dict[str, str]]:
    """`main_results` for each model, `template` and `seed`, and what failed.

        scores, failures = sweep("runs", [base, instruct], tasks, seeds=range(3), ray="auto")

    `shard=(i, n)` does the i-th of n parts alone. `ray` is a cluster's address, `auto` or `local`,
    and `workers` says what its actors ask for. Other options are those of `Run`. What the folder
    holds is not computed again, and a model that fails does not stop the others. It first prints
    its plan and an estimate of the time; with `dry_run`, that is all, and the results are empty.
    """
    if isinstance(models, str) or isinstance(templates, str) or {"seed", "template"} & set(options):
        raise OptionError("A sweep takes lists of models, templates and seeds.")
    if ray is None and workers not in (None, Workers()):
        raise OptionError("Workers, and their CPUs and GPUs, are for a sweep on Ray (--ray).")
    compared = beside_site(methods, options.get("baselines"))
    names = [os.fspath(model) for model in models]
    cells = grid(names, [*by_name(tasks).values()], [*map(to_template, templates)], list(seeds))
    cells = shard_of(cells, *shard) if shard else cells
    opened = {name: Run(folder, name, **options) for name in names}

    def trials(run: Run, task: Task) -> list[Trial]:
        return main_trials(run, [task], methods)

    plan = Plan()
    shown = dry_run or options.get("progress", True)
    for name, run in opened.items() if shown else ():
        try:
            with plan.rehearsing(run) as rehearsal:
                for some in units([cell for cell in cells if cell.model == name], 1):
                    for step in Unit(some, compared, trials).steps:
                        step.take(rehearsal)
        except (ModelError, OptionError) as error:  # a worker may have what this machine lacks
            plan.uncounted.append(f"{name}. {error}")
    announce(plan, dry_run)
    if dry_run:
        return pd.DataFrame(), {}

    if ray is None:
        work = [Unit(some, compared, trials) for some in units(cells, 1)]
        with overall(plan.seconds):
            failures = complete_here(opened, work)
    else:
        asked = workers or Workers()
        if asked.gpus_per_worker == 0 and not (options.get("device") or options.get("device_map")):
            options["device"] = "cpu"  # Ray does not hide the GPUs that an actor did not ask for
        modules = [
            module
            for method in compared
            for part in (method.fit, method)
            for module in user_modules(part)
        ]
        with connected(ray, asked, options.get("device")) as cluster, sending_by_value(modules):
            work = [Unit(some, compared, trials) for some in units(cells, cluster.count)]
            dispatcher = Dispatcher(cluster, opened, options)
            with overall(plan.seconds):
                dispatcher.complete(work)
        failures = dispatcher.failures
    failures |= {_label(cell): why for unit in work for cell, why in unit.lost.items()}
    scores, more = _collect(opened, cells, methods)
    return scores, failures | more


def _collect(
    runs: dict[str, Run], cells: list[Cell], methods: Sequence[Any]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The scores of the cells that are done, and the faults of their tasks."""
    settings = defaultdict[Any, dict[str, Cell]](dict)
    frames = []
    failures = {}
    for cell in cells:
        run = runs[cell.model].replace(seed=cell.seed, template=cell.template)
        if run.store.source.known_key() and _is_done(run, cell.task, methods):
            settings[cell.model, cell.template, cell.seed][cell.task.name] = cell
    for (model, template, seed), by_task in settings.items():
        run = runs[model].replace(seed=seed, template=template)
        frame = main_results(run, [cell.task for cell in by_task.values()], methods)
        frame.insert(1, "template", _name(template))
        frame.insert(2, "seed", seed)
        frames.append(frame)
        for row in frame[(frame["level"] == "task") & (frame["n"] == 0)].itertuples():
            failures[_label(by_task[row.task])] = row.error
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(), failures


def _is_done(run: Run, task: Task, methods: Sequence[Any]) -> bool:
    fits = [Fit(task, method=method) for method in beside_site(methods, run.baselines)]
    return not run.pending(fits) and not run.pending(main_trials(run, [task], methods))


def _label(cell: Cell) -> str:
    return f"{cell.task.name} on {cell.model}, template {_name(cell.template)}, seed {cell.seed}"


def _name(template: Template) -> str:
    """The paper's number or the pair, and whatever else was set."""
    numbers = {pair: str(number) for number, pair in PAPER_TEMPLATES.items()}
    usual = vars(Template(template.pair))
    more = [f"{name}={value!r}" for name, value in vars(template).items() if value != usual[name]]
    return ", ".join([numbers.get(template.pair, repr(template.pair)), *more])
