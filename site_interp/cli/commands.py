"""The commands that list, check and fit tasks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.fit_summary import outcome, print_validation
from site_interp.cli.options import FitOptions, Holding, PromptOptions, holds_to_labels
from site_interp.cli.user_code import methods_named
from site_interp.data.labels import labels_of
from site_interp.errors import FitError, OptionError, StorageError
from site_interp.files import require_writable, require_writable_file, to_path
from site_interp.settings.baselines import Baselines
from site_interp.settings.recipe import Recipe


@dataclass(frozen=True)
class Tasks:
    """List the tasks that load by name."""

    def execute(self) -> int:
        for task in si.list_tasks().itertuples():
            print(f"{task.name:<27}{task.origin:<10}{task.kind:<13}{task.description}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Check(PromptOptions):
    """Show a task as the model will see it, and list its faults. No weights are loaded."""

    tasks: Positional[tuple[str, ...]]
    """Names, files or folders of splits."""

    def execute(self) -> int:
        tasks = si.load_tasks(self.tasks, **self.read_options())
        template = self.full_template()
        options: dict[str, Any] = {"template": template, "seed": self.seed, "recipe": self.recipe}
        from site_interp.models.loading import load_vocabulary

        vocabulary = load_vocabulary(self.model)
        checks = [si.check(vocabulary, task, **options) for task in tasks]
        print(*checks, sep="\n\n")
        return int(not all(check.ok for check in checks))


@dataclass(frozen=True, kw_only=True)
class Fit(FitOptions):
    """Fit an edit to each task, by SITE or another method, and save it."""

    tasks: Positional[tuple[str, ...]]
    """Names, files or folders of splits."""
    out: Path = Path()
    """A folder for TASK.safetensors; with one task, it may be a .safetensors file."""
    method: str = "site"
    """A built-in method, or a .py file with your own. Others save as TASK.METHOD.safetensors."""
    sparsity: float = 0.0
    """Adds this much of the sum of α to the loss."""
    validate: bool = True
    """End with the validation scores, beside those of prompting."""
    labels: Holding = "auto"
    """Hold the answers in those scores to the task's labels. auto does so under --recipe tuned."""

    def execute(self) -> int:
        tasks = si.load_tasks(self.tasks, **self.read_options())
        template = self.full_template()
        from site_interp.engine.checking import check_before_fit
        from site_interp.methods import fitting
        from site_interp.models.loading import load_shape

        methods = methods_named([self.method])
        if len(methods) > 1:
            raise OptionError(f"{self.method} has several methods. Name one, as FILE.py:NAME.")
        start = Recipe.named(self.recipe_name or "paper")
        usual = vars(start) | vars(Baselines())
        given = {
            k: v for k, v in (vars(self.recipe) | vars(self.baselines)).items() if v != usual[k]
        }
        method, recipe = fitting.split_options(methods[0], start, given)
        paths = self._paths([task.name for task in tasks], method.name)
        asked = [
            si.FitSpec(task, method=method, seed=self.seed, sparsity=self.sparsity)
            for task in tasks
        ]
        fits = [fitting.filled(fit, recipe, template) for fit in asked]
        self.baselines.check_shape(*load_shape(self.model)[:2])
        check_before_fit(self.model, tasks, template, self.seed, fitting.recipe_to_check(fits[0]))
        if self.labels == "on" and (free := [task.name for task in tasks if not labels_of(task)]):
            raise OptionError(f"--labels on: {free[0]} has no closed set of answers.")
        model = self.load(self.model)
        failure = None
        for group in fitting.lockstep_groups(fits):
            try:
                results = si.fit_all(model, [fits[i] for i in group], **self.engine())
            except FitError as error:
                results = error.results
                failure = error
            fitted = {i: x for i, x in zip(group, results, strict=True) if isinstance(x, si.Edit)}
            for i, edit in fitted.items():
                edit.save(paths[i])
            for i, edit in fitted.items():
                print(f"{tasks[i].name}: {outcome(edit)}; in {paths[i]}", flush=True)
                if self.validate:
                    held = holds_to_labels(self.labels, edit)
                    options = {"template": template, "seed": self.seed, **self.engine()}
                    print_validation(model, tasks[i], edit, recipe, held, **options)
        if failure:
            raise failure
        return 0

    def _paths(self, names: list[str], method: str) -> list[Path]:
        """Where each injection goes, tried before the work starts."""
        if self.out.suffix == ".safetensors":
            paths = [to_path(self.out)] * len(names)
        else:
            mark = "" if method == "site" else f".{method}"
            stems = [re.sub(r"[^\w-]", "_", name)[:59] for name in names]
            paths = [to_path(self.out) / f"{stem}{mark}.safetensors" for stem in stems]
        if len({str(path).casefold() for path in paths}) < len(paths):
            raise OptionError(
                "Several tasks would be saved to one file. Give --out a folder, and tasks names "
                "that differ in a letter or digit."
            )
        require_writable(paths[0].parent)
        for path in paths:
            require_writable_file(path)
        for path in filter(Path.exists, paths):
            from site_interp.edits.edit_files import read_edit_file

            try:
                read_edit_file(path)
            except StorageError as error:
                raise OptionError(
                    f"Will not overwrite this: {error} Choose another --out."
                ) from None
        return paths
