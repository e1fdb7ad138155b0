"""The cells of a sweep, and how they are dealt out."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from site_interp.data.task import Task
from site_interp.data.templates import Template
from site_interp.errors import OptionError, require_count
from site_interp.methods.fitting import GROUP_SIZE, even_parts


@dataclass(frozen=True, eq=False)
class Cell:
    model: str
    task: Task
    template: Template
    seed: int


def grid(
    models: Sequence[str],
    tasks: Sequence[Task],
    templates: Sequence[Template],
    seeds: Sequence[int],
) -> list[Cell]:
    """Model by model and task by task, so that a stretch of cells needs few of either."""
    for name, values in {"models": models, "templates": templates, "seeds": seeds}.items():
        if not values or len(set(values)) < len(values):
            raise OptionError(f"{name} must list one or more values, each once.")
    for seed in seeds:
        require_count("A seed", seed, 0)
    return [Cell(*values) for values in itertools.product(models, tasks, templates, seeds)]


def shard_of(cells: list[Cell], index: int, count: int) -> list[Cell]:
    """Shard N of N is shard 0, so a job array may count from 0 or from 1."""
    require_count("The number of shards", count)
    require_count("The shard", index, 0)
    if index > count:
        raise OptionError(f"There is no shard {index} of {count}.")
    return even_parts(cells, count)[index % count]


def units(cells: list[Cell], workers: int) -> list[list[Cell]]:
    """Cells of one model that are fitted in lockstep: as few groups as keep the workers busy."""
    models = [list(of_model) for _, of_model in itertools.groupby(cells, lambda cell: cell.model)]
    return [
        unit
        for of_model in models
        for unit in even_parts(
            of_model, max(-(-len(of_model) // GROUP_SIZE), -(-workers // len(models)))
        )
        if unit
    ]
