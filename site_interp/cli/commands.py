"""The commands that list, check and fit tasks."""

import re
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import FitOptions, PromptOptions
from site_interp.errors import FitError, OptionError, StorageError
from site_interp.files import require_writable, require_writable_file, to_path


@dataclass(frozen=True)
class Tasks:
    """List the tasks that load by name."""

    def execute(self) -> int:
        for task in si.list_tasks().itertuples():
            print(f"{task.name:<26}{task.origin:<9}{task.kind:<13}{task.description}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Check(PromptOptions):
    """Show a task as the model will see it, and list its faults. No weights are loaded."""

    tasks: Positional[tuple[str, ...]]
    """Names, files or folders of splits."""

    def execute(self) -> int:
        tasks, template = si.load_tasks(self.tasks, **self.read_options()), self.full_template()
        options = {"template": template, "seed": self.seed, **vars(self.recipe)}
        checks = [si.check(self.model, task, **options) for task in tasks]
        print(*checks, sep="\n\n")
        return int(not all(check.ok for check in checks))


@dataclass(frozen=True, kw_only=True)
class Fit(FitOptions):
    """Fit SITE to tasks, and save each injection."""

    tasks: Positional[tuple[str, ...]]
    """Names, files or folders of splits."""
    out: Path = Path()
    """A folder for TASK.safetensors; with one task, it may be a .safetensors file."""
    sparsity: float = 0.0
    """Adds this much of the sum of α to the loss."""

    def execute(self) -> int:
        tasks, template = si.load_tasks(self.tasks, **self.read_options()), self.full_template()
        paths = self._paths([task.name for task in tasks])
        specs = [si.FitSpec(task, seed=self.seed, sparsity=self.sparsity) for task in tasks]
        from site_interp.engine.checking import warn_about
        from site_interp.methods.site import lockstep_groups

        warn_about(self.model, tasks, template, self.seed, self.recipe)
        model, failure = self.load(self.model), None
        options = {"template": template, **self.engine(), **vars(self.recipe)}
        for group in lockstep_groups(list(zip(specs, paths, strict=True))):  # saved group by group
            try:
                results = si.fit_all(model, [spec for spec, _ in group], **options)
            except FitError as error:
                results, failure = error.results, error
            for (spec, path), injection in zip(group, results, strict=True):
                if isinstance(injection, si.Injection):
                    injection.save(path)
                    step = injection.recipe["best_step"]
                    loss = injection.history.set_index("step")["validation_loss"][step]
                    print(f"{spec.task.name}: validation loss {loss:.3f} at step {step}; in {path}")
        if failure:
            raise failure
        return 0

    def _paths(self, names: list[str]) -> list[Path]:
        """Where each injection goes, tried before the work starts."""
        if self.out.suffix == ".safetensors":
            paths = [to_path(self.out)] * len(names)
        else:
            stems = [re.sub(r"[^\w-]", "_", name)[:60] for name in names]
            paths = [to_path(self.out) / f"{stem}.safetensors" for stem in stems]
        if len({str(path).casefold() for path in paths}) < len(paths):
            raise OptionError(
                "Several tasks would be saved to one file. Give --out a folder, and tasks names "
                "that differ in a letter or digit."
            )
        require_writable(paths[0].parent)
        for path in paths:
            require_writable_file(path)
        for path in filter(Path.exists, paths):
            try:
                si.Injection.load(path)
            except StorageError as error:
                raise OptionError(
                    f"Will not overwrite this: {error} Choose another --out."
                ) from None
        return paths
