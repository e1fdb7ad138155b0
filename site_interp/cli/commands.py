"""The commands that list, check and fit tasks."""

import re
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import FitOptions, PromptOptions
from site_interp.errors import FitError, OptionError, StorageError
from site_interp.files import require_writable, require_writable_file, to_path
from site_interp.settings.recipe import Baselines, Method, Recipe, split_options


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
        tasks, template = si.load_tasks(self.tasks, **self.read_options()), self.full_template()
        options = {"template": template, "seed": self.seed, **vars(self.recipe)}
        from site_interp.models.loading import load_vocabulary

        vocabulary = load_vocabulary(self.model)
        checks = [si.check(vocabulary, task, **options) for task in tasks]
        print(*checks, sep="\n\n")
        return int(not all(check.ok for check in checks))


@dataclass(frozen=True, kw_only=True)
class Fit(FitOptions):
    """Fit SITE, a function vector or MTV to tasks, and save each injection."""

    tasks: Positional[tuple[str, ...]]
    """Names, files or folders of splits."""
    out: Path = Path()
    """A folder for TASK.safetensors; with one task, it may be a .safetensors file."""
    method: Method = "site"
    """fv and mtv take the options named after them, and save as TASK.METHOD.safetensors."""
    sparsity: float = 0.0
    """Adds this much of the sum of α to the loss."""

    def execute(self) -> int:
        tasks, template = si.load_tasks(self.tasks, **self.read_options()), self.full_template()
        usual, given = vars(Recipe()) | vars(Baselines()), vars(self.recipe) | vars(self.baselines)
        settings = split_options(self.method, {k: v for k, v in given.items() if v != usual[k]})
        paths = self._paths([task.name for task in tasks])
        specs = [
            si.FitSpec(task, seed=self.seed, sparsity=self.sparsity, template=template)
            for task in tasks
        ]
        from site_interp.engine.checking import check_before_fit
        from site_interp.methods.fitting import fit_by
        from site_interp.methods.site import lockstep_groups
        from site_interp.models.loading import load_shape

        self.baselines.check_shape(*load_shape(self.model)[:2])
        check_before_fit(self.model, tasks, template, self.seed, self.recipe)
        model, failure = self.load(self.model), None
        jobs = list(zip(specs, paths, strict=True))
        for group in lockstep_groups(jobs) if self.method == "site" else [[job] for job in jobs]:
            try:
                chosen = [spec for spec, _ in group]
                results = fit_by(model, chosen, self.method, *settings, **self.engine())
            except FitError as error:
                results, failure = error.results, error
            for (spec, path), injection in zip(group, results, strict=True):
                if isinstance(injection, si.Injection):
                    injection.save(path)
                    print(f"{spec.task.name}: {_outcome(injection)}; in {path}")
        if failure:
            raise failure
        return 0

    def _paths(self, names: list[str]) -> list[Path]:
        """Where each injection goes, tried before the work starts."""
        if self.out.suffix == ".safetensors":
            paths = [to_path(self.out)] * len(names)
        else:
            mark = "" if self.method == "site" else f".{self.method}"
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
            try:
                si.Injection.load(path)
            except StorageError as error:
                raise OptionError(
                    f"Will not overwrite this: {error} Choose another --out."
                ) from None
        return paths


def _outcome(injection: "si.Injection") -> str:
    if isinstance(injection, si.FunctionVector):
        return f"{' '.join(injection.heads())}, added to block {injection.layer}"
    step = injection.recipe["best_step"]
    loss = injection.history.set_index("step")["validation_loss"][step]
    return f"validation loss {loss:.3f} at step {step}"
