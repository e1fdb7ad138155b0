"""Options that several commands and scripts share, and what is done with them.

Each class adds a few flags to those that it extends, and a field's docstring is its flag's help.
"""

import dataclasses
import gc
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from tyro.conf import Suppress, arg

import site_interp as si
from site_interp.cli.outputs import RESULTS, Outputs
from site_interp.data.prompts import Template, to_template
from site_interp.data.task import Task
from site_interp.errors import OptionError, require_count
from site_interp.files import require_writable, require_writable_file, same_file, to_path
from site_interp.progress import overall
from site_interp.settings import SEEDS, SHARED_STEPS, HeadSearch, ReadOptions, Recipe, RecipeName
from site_interp.user_code import defined_in, run_file

if TYPE_CHECKING:
    from site_interp.runs.plan import Plan
    from site_interp.runs.run import Run
    from site_interp.viz import Section

T = TypeVar("T")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
Holding = Literal["auto", "on", "off"]
SOME_FAILED = 3  # the exit status when some tasks failed; 1 is an error, and 2 a wrong flag


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How a model is loaded and run."""

    _group = "engine"
    revision: str | None = None
    """The model's branch, tag or commit on Hugging Face."""
    device: str | None = None
    """The device to run on: cpu, cuda, cuda:N or mps. The default is cuda, if it is available."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of the weights. auto means float32, except that a model that is large for its
    GPU keeps its checkpoint's precision.
    """
    quantization: Literal["nf4"] | None = None
    """Hold the blocks' weights in 4 bits. It needs the nf4 extra."""
    device_map: str | None = None
    """Spread the model over GPUs, the CPU and disk: auto, balanced, sequential, or JSON."""
    max_memory: tuple[str, ...] = ()
    """The most memory that --device-map may use on each device, such as 0=70GiB cpu=200GiB."""
    token_budget: int | None = None
    """The number of tokens whose keys and values are held at once. The default suits the model and
    the free memory. The budget is halved if memory runs out.
    """
    progress: bool = True
    """Show progress bars."""

    def engine(self) -> dict[str, Any]:
        return {"token_budget": self.token_budget, "progress": self.progress}

    def loading(self) -> dict[str, Any]:
        """Return the options for `load_model`."""
        require_count("token_budget", self.token_budget, optional=True)
        if not all("=" in limit for limit in self.max_memory):
            raise OptionError("--max-memory takes pairs such as 0=70GiB cpu=200GiB.")
        limits = dict(limit.split("=", 1) for limit in self.max_memory)
        return {
            "revision": self.revision,
            "device": self.device,
            "dtype": self.dtype,
            "device_map": self.device_map,
            "max_memory": limits or None,
            "quantization": self.quantization,
        }

    def load(self, model: str) -> Any:
        return si.load_model(model, **self.loading())


@dataclass(frozen=True, kw_only=True)
class EditOptions(EngineOptions):
    """The options of a command that runs a model under a saved edit."""

    injection: Path | None = None
    """An edit's file from `site-interp fit`. Without one, the model runs unchanged."""
    include: tuple[Path, ...] = ()
    """Python files to run first, which define the class of an edit of your own."""
    model: str | None = None
    """The model's Hugging Face name or folder. The default is the model that the injection was
    fitted on, or else SmolLM2-135M.
    """
    allow_other_model: bool = False
    """Apply the injection to a model that it was not fitted on."""
    allow_changed_class: bool = False
    """Open an edit even if the code of its class has changed since the edit was saved."""

    def load_edit(self) -> "si.Edit | None":
        for file in self.include:
            run_file(file)
        if self.injection is None:
            return None
        return si.Edit.load(self.injection, allow_changed_class=self.allow_changed_class)

    def model_for(self, edit: "si.Edit | None", usual: str = DEFAULT_MODEL) -> str:
        """Return the model given by --model, or else the one that the edit was fitted on."""
        if self.model or edit is None or edit.identity is None:
            return self.model or usual
        if not edit.identity.name:
            raise OptionError(
                "This file was fitted on a model in a local folder, and does not hold its path. "
                "Give --model."
            )
        return edit.identity.name


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    _group = "task"
    case_sensitive: bool | None = None
    """Whether case counts when answers are scored. By default it counts if most answers differ from
    their inputs only by case.
    """
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)

    def read_options(self) -> dict[str, Any]:
        return {"case_sensitive": self.case_sensitive, **vars(self.reading)}


@dataclass(frozen=True, kw_only=True)
class PromptOptions(TaskOptions):
    _group = "prompt"
    model: str = DEFAULT_MODEL
    """The model's Hugging Face name or folder."""
    seed: int = 0
    """The seed that decides the prompts, the training examples and the demonstrations."""
    template: str = "1"
    """The template of an example: one of the paper's, 1 to 5, or your own, such as
    'In: {x}\\nOut: {y}\\n'.
    """
    instruction: str = ""
    """Text to put before every prompt."""
    chat: bool = False
    """Write prompts in the model's chat template."""
    bos: bool | None = None
    """Whether prompts start with the beginning-of-sequence token. The default follows the model's
    tokenizer.
    """
    recipe_name: Annotated[RecipeName | None, arg(name="recipe")] = None
    """The recipe that the fitting flags start from. tuned trains on whole answers, and is quicker.
    The default is paper, but `fit` and `check` use tuned for a task of your own.
    """
    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    recipe_flags: Suppress[tuple[str, ...]] = ()
    """The fields of the recipe that were given as flags."""

    def recipe_options(self) -> dict[str, Any]:
        return {name: getattr(self.recipe, name) for name in self.recipe_flags}

    def full_template(self) -> Template:
        return template_for(None, self.template, self.instruction, bos=self.bos, chat=self.chat)


@dataclass(frozen=True, kw_only=True)
class FitOptions(PromptOptions, EngineOptions):
    method_options: Suppress[dict[str, Any]] = dataclasses.field(default_factory=dict)
    """The methods' own options that were given as flags."""

    def options_among(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.method_options.items() if name in names}


@dataclass(frozen=True, kw_only=True)
class RunOptions(FitOptions):
    _group = "study"
    run: Path = Path("runs")
    """The run folder, which keeps every result. Run again to resume, or to redraw."""
    limit: int | None = 100
    """The most test items to score for each task. None scores all of them."""

    def open_run(self, model: str | None = None, **options: Any) -> "Run":
        """Open the run that these options describe. Give `model` to open it for another model."""
        settings = self.run_options()
        settings.update(seed=self.seed, template=self.full_template())
        run = si.Run(self.run, model or self.model, **settings | options)
        run.prepare_for(self.methods())
        return run

    def methods(self) -> list["si.Method"]:
        """Return the methods that the command will fit beside SITE."""
        return []

    def run_options(self) -> dict[str, Any]:
        """Return the options of `Run` that do not vary in a sweep."""
        options = self.loading() | self.engine()
        options.update(limit=self.limit, recipe=self.recipe, check_first=True)
        return options


@dataclass(frozen=True, kw_only=True)
class StudyOptions(RunOptions):
    """The options that every analysis takes."""

    _group = "study"
    tasks: tuple[str, ...] = ("paper",)
    """The tasks, as names, files, folders, or the groups paper (all 57), twelve, six and builtin.
    """
    out: Path = Path("results")
    """The folder for the figures and tables."""
    demo_sets: int | None = None
    """Share this many demonstration sets among the few-shot baseline's items, which is cheaper."""
    method: tuple[str, ...] = ("site",)
    """The methods to compare with SITE: built-in names, or .py files with your own methods. Their
    options then become flags, which --help lists.
    """
    shared_steps: int = SHARED_STEPS
    """The number of steps in the task-agnostic fit, which fits one set of gates on all the tasks.
    """
    formats: tuple[Literal["html", "png", "svg", "pdf"], ...] = ("html", "png")
    """The file formats of the figures."""
    folders: bool = False
    """Give each analysis a folder in --out, and write no table twice."""
    overwrite: bool = False
    """Replace files in --out that were changed, or that site-interp did not write."""

    def methods(self) -> list["si.Method"]:
        """Return the methods of --method. A file is replaced by the methods that it defines."""
        from site_interp.methods.fitting import beside_site, to_method

        found = []
        for method in map(to_method, methods_named(self.method)):
            own = self.options_among(method.options)
            found.append(method.with_options(**own) if own else method)
        beside_site(found)  # a wrong name should not wait for the other methods' fits
        return found

    def load_tasks(self) -> list[Task]:
        return si.load_tasks(self.tasks, **self.read_options())

    def open_run(self, model: str | None = None, **options: Any) -> "Run":
        self._check_out()
        study = {"demo_sets": self.demo_sets, "shared_steps": self.shared_steps}
        return super().open_run(model, **study | options)

    def publish(self, sections: Iterable["Section"], failures: dict[str, str]) -> int:
        """Write the figures and tables, list the failed tasks, and return the exit status."""
        from site_interp.viz.export import contents

        files = contents(sections, self.formats, self.folders)
        self._outputs().write(files)
        print(f"Wrote {len(files)} files to {self.out}")
        return exit_status(failures)

    def require_free(self, *stems: str) -> None:
        """Refuse, before any work, to overwrite results with these names.

        `publish` makes the same check later, for every file that it writes.
        """
        places = [f"{stems[0]}/{stem}" if self.folders else stem for stem in stems]
        kinds = ("csv", "md", "tex", *self.formats)
        self._outputs().require_free(f"{place}.{kind}" for place in places for kind in kinds)

    def _outputs(self) -> Outputs:
        return Outputs(to_path(self.out), "script", RESULTS, self.overwrite)

    def _result_files(self) -> list[Path]:
        """Return the files in --out that have the suffix of a result."""
        suffixes = (".csv", ".md", ".tex", ".html", ".png", ".svg", ".pdf")
        found = list(to_path(self.out).glob("*"))
        if self.folders:
            found += to_path(self.out).glob("*/*")
        return [path for path in found if path.suffix.lower() in suffixes]

    def _check_out(self) -> None:
        """Refuse an --out that is unwritable, or where a result could overwrite a task's file."""
        require_writable(self.out)
        for path in self._result_files():
            if any(same_file(path, source) for source in self.tasks):
                raise OptionError(
                    f"--out holds the task {path}, which a result could overwrite. Give --out a "
                    "folder of its own."
                )
            if path.is_dir():
                require_writable_file(path)


@dataclass(frozen=True, kw_only=True)
class PlannedOptions(StudyOptions):
    dry_run: bool = False
    """Print the plan and an estimate of its time, and stop. No weights are loaded."""

    @contextmanager
    def leaving_no_folders(self) -> Iterator[Self]:
        """In a dry run, temporary folders stand in for those that would be made."""
        with tempfile.TemporaryDirectory() as scratch:
            moved: dict[str, Any] = {}
            for name in ("run", "out"):
                if self.dry_run and not to_path(getattr(self, name)).exists():
                    moved[name] = Path(scratch, name)
            yield dataclasses.replace(self, **moved)

    def on_each_model(self, models: Sequence[str], ask: Callable[["Run"], T]) -> dict[str, T]:
        """Print the plan of `ask(run)` for each model, and then do it under one progress bar.

        To find the plan, `ask` is first called on made-up results, so it must have no side effects.
        A dry run stops after the plan, and returns an empty dict.
        """
        plan = self._announced_plan(models, ask)
        if self.dry_run:
            return {}
        answers = {}
        with overall(plan.seconds):
            for model in models:
                answers[model] = ask(self.open_run(model))
                gc.collect()  # a bridge is full of reference cycles
        return answers

    def _announced_plan(
        self, models: Sequence[str], ask: Callable[["Run"], object], uncounted: Iterable[str] = ()
    ) -> "Plan":
        from site_interp.runs.plan import Plan, announce

        plan = Plan()
        if self.progress or self.dry_run:
            plan.uncounted += uncounted
            with self.leaving_no_folders() as options:
                for model in models:
                    with plan.rehearsing(options.open_run(model)) as run:
                        ask(run)
        announce(plan, self.dry_run)
        return plan


@dataclass(frozen=True, kw_only=True)
class HeadOptions(StudyOptions):
    """The options that an analysis of head roles takes."""

    tasks: tuple[str, ...] = ("twelve",)
    search: HeadSearch = dataclasses.field(default_factory=HeadSearch)
    seeds: int = SEEDS
    """The number of seeds whose heads are compared. The seeds count up from --seed."""

    def __post_init__(self) -> None:
        require_count("seeds", self.seeds, 2)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(StudyOptions):
    """The options that an analysis of several models takes."""

    compare: tuple[str, ...] = ()
    """More models to run, for a bar chart that compares the models."""

    def models(self) -> list[str]:
        return list(dict.fromkeys((self.model, *self.compare)))


def holds_to_labels(choice: Holding, edit: "si.Edit | None") -> bool:
    """Tell whether answers are restricted to labels. `auto` means a tuned fit that has labels."""
    if choice == "auto":
        return isinstance(edit, si.TunedInjection) and bool(edit.labels)
    return choice == "on"


def template_for(
    edit: "si.Edit | None", pair: str | None, instruction: str | None, **flags: Any
) -> Template:
    """Return the edit's template, or else the default one, changed by each flag that was given."""
    given = {name: value for name, value in flags.items() if value is not None}
    if pair is not None:
        given["pair"] = to_template(_unescaped(pair)).pair
    if instruction is not None:
        given["instruction"] = _unescaped(instruction)
    return dataclasses.replace(edit.template if edit else Template(), **given)


def _unescaped(text: str) -> str:
    """Replace `\\n` and `\\t`, as typed on a command line, by a line break and a tab."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def exit_status(failures: dict[str, str]) -> int:
    """Print the failed tasks, and return the command's exit status."""
    for name, message in failures.items():
        print(f"failed: {name}: {message}", file=sys.stderr)
    return SOME_FAILED if failures else 0


def methods_named(texts: Iterable[str]) -> list[Any]:
    """Return the methods that the texts name. A name is kept, and a file gives its methods."""
    methods: list[Any] = []
    for text in texts:
        methods += defined_in(text, si.Method) if ".py" in text else [text]
    return methods
