"""The demonstrations that a user asks to have before new inputs."""

import os
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from site_interp.data.loading import load_task
from site_interp.data.reading.columns import ColumnFinder
from site_interp.data.reading.files import read_table
from site_interp.data.reading.objects import read_object
from site_interp.data.reading.splits import all_examples
from site_interp.data.reading.text import read_bytes
from site_interp.data.sampling import demonstrations
from site_interp.data.task import Example, Task
from site_interp.errors import OptionError, require_count
from site_interp.settings.reading import ReadOptions
from site_interp.settings.recipe import Recipe

Shots = Task | Iterable[Any]


def shots_from(
    given: Shots | None, n_shots: int | None, seed: int, reading: ReadOptions
) -> list[Example]:
    """Pairs as they are. From a task, the few-shot baseline's first set."""
    require_count("seed", seed, 0)
    require_count("n_shots", 0 if n_shots is None else n_shots, 0)
    if isinstance(given, Task):
        return demonstrations(given, Recipe.n_shots if n_shots is None else n_shots, seed, 0)
    if isinstance(given, str | os.PathLike):
        raise OptionError("demonstrations must be (input, answer) pairs or a Task; see load_task.")
    if n_shots:
        raise OptionError("n_shots (--n-shots) needs a task to draw from, as demonstrations.")
    if given is None or (isinstance(given, Sized) and not len(given)):
        return []
    has_columns = not isinstance(given, list | tuple) or isinstance(given[0], Mapping)
    finder = ColumnFinder(reading if has_columns else ReadOptions())
    return all_examples(read_object(given, finder, "demonstrations"))


def load_shots(source: str, n_shots: int | None, reading: ReadOptions) -> Shots:
    """A task by name or path. But a file too short to split gives its first rows."""
    path = Path(source).expanduser()
    if path.is_file():
        pairs = all_examples(read_table(read_bytes(path), path, ColumnFinder(reading)))
        wanted = Recipe.n_shots if n_shots is None else n_shots
        if 0 < len(pairs) <= 2 * wanted:
            return pairs[:wanted]
    return load_task(source, **vars(reading))
