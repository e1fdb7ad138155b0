"""The commands that work on single tasks and injection files."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import DEFAULT_MODEL, EngineOptions, FitOptions, parse_template
from site_interp.data.recipe import MAX_NEW_TOKENS
from site_interp.errors import FitError, OptionError, StorageError
from site_interp.files import require_writable, to_path

if TYPE_CHECKING:
    from site_interp.interventions.injection import Injection


@dataclass(frozen=True)
class Tasks:
    """List the tasks that load by name."""

    def execute(self) -> int:
        for task in si.list_tasks().itertuples():
            print(f"{task.name:<26}{task.origin:<9}{task.kind:<13}{task.description}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Fit(FitOptions):
    """Fit SITE to tasks, and save each injection."""

    tasks: Positional[tuple[str, ...]]
    """Names, JSON files or folders of splits."""
    out: Path = Path()
    """A folder for TASK.safetensors; with one task, it may be a .safetensors file."""
    sparsity: float = 0.0
    """Adds this much of the sum of α to the loss."""

    def execute(self) -> int:
        from site_interp.methods.site import lockstep_groups

        tasks, template = si.load_tasks(self.tasks), parse_template(self.template, self.bos)
        paths = self._paths([task.name for task in tasks])
        specs = [si.FitSpec(task, seed=self.seed, sparsity=self.sparsity) for task in tasks]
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
        for path in filter(Path.exists, paths):
            try:
                si.Injection.load(path)
            except StorageError as error:
                raise OptionError(
                    f"Will not overwrite this: {error} Choose another --out."
                ) from None
        return paths


@dataclass(frozen=True, kw_only=True)
class _Answering(EngineOptions):
    injection: Path | None = None
    """A file from `site-interp fit`. Without one, the model runs as it is."""
    model: str | None = None
    """A Hugging Face name or a folder. By default the injection's, or else SmolLM2-135M."""
    gates: str = "soft"
    """soft, hard, complement, or a number k for the top k heads."""
    template: str | None = None
    """By default the injection's, or else 1."""
    bos: bool | None = None
    """Start prompts with BOS. By default as the injection, or else the tokenizer, has it."""
    max_new_tokens: int = MAX_NEW_TOKENS
    """The longest answer."""
    allow_other_model: bool = False
    """Apply the injection to a model that it was not fitted on."""

    def prepare(self) -> tuple[object, "Injection | None", dict]:
        """The model, the injection, and the options of `evaluate` and `generate`."""
        if self.injection is None and self.gates != "soft":
            raise OptionError("--gates needs --injection.")
        injection = self._gated(si.Injection.load(self.injection)) if self.injection else None
        own = injection.template if injection else si.Template()
        bos = own.bos if self.bos is None else self.bos
        given = self.template
        template = si.Template(own.pair, bos=bos) if given is None else parse_template(given, bos)
        fitted_on = injection.identity.name if injection and injection.identity else DEFAULT_MODEL
        options = self.engine() | {
            "template": template,
            "max_new_tokens": self.max_new_tokens,
            "allow_other_model": self.allow_other_model,
        }
        return self.load(self.model or fitted_on), injection, options

    def _gated(self, injection: "Injection") -> "Injection":
        if self.gates.isdecimal():
            return injection.top(int(self.gates))
        forms = {"soft": injection, "hard": injection.hard(), "complement": injection.complement()}
        if self.gates not in forms:
            raise OptionError(f"--gates is soft, hard, complement or a number, not {self.gates!r}.")
        return forms[self.gates]


@dataclass(frozen=True, kw_only=True)
class Evaluate(_Answering):
    """Score an injection, or a baseline, on a task's test items."""

    task: Positional[str]
    """A name, a JSON file or a folder of splits."""
    limit: int | None = None
    """Score only the first items."""
    n_shots: int = 0
    """Demonstrations in each prompt."""
    demo_sets: int | None = None
    """Share this many demonstration sets among the items, which is cheaper."""
    seed: int = 0
    """Decides the demonstrations."""

    def execute(self) -> int:
        task = si.load_task(self.task)
        model, injection, options = self.prepare()
        options |= {"n_shots": self.n_shots, "demo_sets": self.demo_sets, "seed": self.seed}
        result = si.evaluate(model, task, injection, limit=self.limit, **options)
        setting = f"{self.n_shots}-shot"
        if self.n_shots:
            setting += (
                f" ({self.demo_sets} shared sets)" if self.demo_sets else " (fresh for each item)"
            )
        if injection:
            setting += f", gates {self.gates}"
        print(
            f"{task.name}, {setting}: accuracy {result.accuracy:.1%}, "
            f"exact {result.exact_accuracy:.1%}, n = {result.n}"
        )
        return 0


@dataclass(frozen=True, kw_only=True)
class Generate(_Answering):
    """Print the answer to each input, one a line."""

    inputs: Positional[tuple[str, ...]]
    """Inputs, without the template."""

    def execute(self) -> int:
        if not self.inputs:
            raise OptionError("Give one or more inputs.")
        model, injection, options = self.prepare()
        print(*si.generate(model, self.inputs, injection, **options), sep="\n")
        return 0
