"""Opening a run folder without knowing what was run in it."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from site_interp.data.loading import list_tasks, load_task, load_tasks
from site_interp.data.task import Task
from site_interp.edits.edit_files import read_edit_file
from site_interp.edits.record import Record
from site_interp.edits.tensor_file import stored_format
from site_interp.errors import StorageError
from site_interp.files import PathLike, to_path
from site_interp.runs.folder import Folder
from site_interp.runs.model_source import note_key
from site_interp.runs.run import Run
from site_interp.settings.recipe import Recipe


def open_run(
    folder: PathLike,
    *,
    model: str | None = None,
    tasks: Iterable[PathLike | Task] = (),
    **options: Any,
) -> tuple[Run, list[Task]]:
    """The run of a folder, and its tasks.

        run, tasks = open_run("runs", demo_sets=5)

    Where the folder holds several models, recipes, templates or seeds, it takes those with which
    the most tasks were fitted, and `model` narrows that. A folder holds no examples, so tasks that
    do not load by name are given in `tasks`. Other options are those of `Run`.
    """
    if not (to_path(folder) / "run.json").is_file():
        raise StorageError(f"{folder} is no run folder: it has no run.json.")
    opened = Folder(folder)
    fitted = defaultdict[Any, dict[str, set[str]]](lambda: defaultdict(set))
    for path in sorted(opened.root.glob("fits/*.safetensors"), key=lambda p: p.stat().st_mtime_ns):
        if stored_format(path)[0] == "edit":  # another method's, whose class may not be defined
            continue
        _, details = read_edit_file(path)
        record = Record.from_json(details)
        made = record.recipe
        fields = dataclasses.fields(Recipe)
        plain = (
            details["method"] == "site"
            and "method" not in made
            and not (made["sparsity"] or made["embedding_given"] or "shared_by" in made)
        )
        if plain and record.identity and model in (None, record.identity.name):
            recipe = Recipe(**{field.name: made.get(field.name, field.default) for field in fields})
            settings = (record.identity.name, recipe, record.template, made["seed"])
            fitted[settings][made["task"]].add(made["data"])
    if not fitted:
        raise StorageError(
            f"The run folder {folder} holds no fits{f' of {model}' if model else ''}."
        )
    (name, recipe, template, seed), stored = max(
        fitted.items(), key=lambda item: (not item[0][1].head_budget, len(item[1]))
    )
    forms = [
        (dtype, bits) for bits in (None, "nf4") for dtype in ("float32", "bfloat16", "float16")
    ]
    dtype, bits = next((f for f in forms if opened.read("models", note_key(name, *f))), forms[0])
    found = {"recipe": recipe, "template": template, "seed": seed}
    found |= {"dtype": dtype, "quantization": bits}
    return Run(folder, name, **found | options), _tasks(stored, list(tasks))


def _tasks(stored: dict[str, set[str]], sources: list[PathLike | Task]) -> list[Task]:
    given = {task.name: task for task in (load_tasks(sources) if sources else ())}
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
