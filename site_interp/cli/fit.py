"""The command that fits edits and saves them, and says how each does beside prompting."""

import math
import os
import re
import sys
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import FitOptions, Holding, holds_to_labels, methods_named
from site_interp.cli.outputs import Outputs
from site_interp.data.catalogue import is_in_catalogue
from site_interp.data.scoring import labels_of
from site_interp.display import shortened
from site_interp.errors import ContextError, OptionError
from site_interp.files import digest, require_writable, require_writable_file, to_path
from site_interp.settings import Recipe, name_at

if TYPE_CHECKING:
    from site_interp.methods.method import FilledFit

_WRONG_SHOWN = 3
_DEMO_SETS = 5
_FEW_ITEMS = 20


@dataclass(frozen=True, kw_only=True)
class Fit(FitOptions):
    """Fit an edit to each task, by SITE or another method, and save it."""

    tasks: Positional[tuple[str, ...]]
    """The tasks, each as a name, a file, or a folder with a file for each split."""
    out: Path = Path()
    """The folder in which each TASK.safetensors is saved. With one task, you can give the path of a
    .safetensors file instead.
    """
    method: str = "site"
    """A built-in method's name, or a .py file with your own method. The method's options then
    become flags, which --help lists. Methods other than site save to TASK.METHOD.safetensors.
    """
    sparsity: float = 0.0
    """The weight λ of a penalty λ·Σα on the gates, which is added to the loss."""
    validate: bool = True
    """Print the edit's validation scores at the end, beside the scores of prompting."""
    labels: Holding = "auto"
    """Restrict the answers in the validation scores to the task's labels. auto does so for a fit by
    the tuned recipe.
    """
    overwrite: bool = False
    """Replace a file that was changed, or that `fit` did not write from the same task."""

    def execute(self) -> int:
        tasks = si.load_tasks(self.tasks, **self.read_options())
        template = self.full_template()
        from site_interp.methods import fitting
        from site_interp.models.loading import load_shape, load_vocabulary

        methods = methods_named([self.method])
        if len(methods) > 1:
            raise OptionError(f"{self.method} has several methods. Name one, as FILE.py:NAME.")
        method = fitting.to_method(methods[0])
        asked = [
            si.FitSpec(task, method=method, seed=self.seed, sparsity=self.sparsity)
            for task in tasks
        ]
        fits = fitting.completed(asked, self.recipe_name, template, self._options_for(method))

        # Whatever can go wrong without the weights does so before they load.
        paths = self._paths([task.name for task in tasks], method.name)
        for task, path in zip(tasks, paths, strict=True):
            self._outputs(task, path).require_free([path.name])
        shape = load_shape(self.model, self.revision)[:2]
        fits[0].method.check_shape(*shape)
        fits[0].recipe.check_shape(*shape)
        checked: set[Hashable] = set()
        fitting.check_fits(load_vocabulary(self.model, self.revision), fits, checked)
        for task in tasks:
            if self.labels == "on" and not labels_of(task):
                raise OptionError(
                    f"--labels on: {task.name} has no closed set of answers. Use --labels off."
                )

        model = self.load(self.model)
        results = []
        for group in fitting.lockstep_groups(fits):  # each is saved as soon as it is done
            with si.engine.running(model, **self.engine()):
                found = fitting.run_fits(model, [fits[i] for i in group], checked)
            results += found
            by_place = zip(group, found, strict=True)
            edits = {i: edit for i, edit in by_place if isinstance(edit, si.Edit)}
            for i, edit in edits.items():
                self._outputs(tasks[i], paths[i]).write({paths[i].name: _file_of(edit)})
            for i, edit in edits.items():
                self._report(model, fits[i], edit, paths[i])
        fitting.all_or_error(results)
        return 0

    def _report(self, model: Any, fit: "FilledFit", edit: "si.Edit", path: Path) -> None:
        print(f"{fit.task.name}: {_outcome(edit)}; in {path}", flush=True)
        if fit.method.name == "site":
            print(f"  Fitted by {fit.recipe.title}.", flush=True)
        if self.validate:
            held = holds_to_labels(self.labels, edit)
            options = {"template": fit.template, "seed": self.seed, **self.engine()}
            print_validation(model, fit.task, edit, fit.recipe, held, **options)

    def _options_for(self, method: "si.Method") -> dict[str, Any]:
        """Return the flags that the method reads, and other changed flags, which get refused."""
        usual = vars(Recipe.named(self.recipe_name or "paper"))
        read = method.settings(Recipe())
        options = dict(self.method_options)
        for name, value in self.recipe_options().items():
            if name in read or value != usual[name]:
                options[name] = value
        return options

    def _outputs(self, task: "si.Task", path: Path) -> Outputs:
        """Return the guard of an edit's file, which lets only a fit of the same source replace it.

        The source is the model, together with the task's name or its file and columns.
        """
        source = task.name
        for given in map(to_path, self.tasks):
            name = given.resolve().name if given.is_dir() else given.stem
            if given.exists() and name == task.name and not is_in_catalogue(task):
                source = "./" + os.path.relpath(given.resolve(), path.parent.resolve())
        reading = self.reading
        chosen = [reading.sheet, reading.input_column, reading.output_column]
        model = name_at(self.model, self.revision)
        return Outputs(path.parent, "fit", digest(source, chosen, model)[:16], self.overwrite)

    def _paths(self, names: list[str], method: str) -> list[Path]:
        """Return the path of each edit's file, after checking that the path can be written."""
        if self.out.suffix == ".safetensors":
            paths = [to_path(self.out)] * len(names)
        else:
            mark = "" if method == "site" else f".{method}"
            stems = [re.sub(r"[^\w-]", "_", name)[:59] for name in names]
            paths = [to_path(self.out) / f"{stem}{mark}.safetensors" for stem in stems]
        if len({str(path).casefold() for path in paths}) < len(paths):
            raise OptionError(
                "Several tasks would be saved to one file. Give --out a folder, and give the tasks "
                "names that differ in a letter or digit."
            )
        require_writable(paths[0].parent)
        for path in paths:
            require_writable_file(path)
        return paths


def _file_of(edit: "si.Edit") -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        edit.save(path := Path(scratch, "edit.safetensors"))
        return path.read_bytes()


def _outcome(edit: "si.Edit") -> str:
    step = edit.recipe.get("best_step")
    losses = edit.history.get("validation_loss", {})
    if step in losses and not math.isnan(losses[step]):
        return f"validation loss {losses[step]:.3f} at step {step}"
    heads = f": {' '.join(edit.heads())}" if isinstance(edit, si.Injection) else ""
    return f"{edit!r}{heads}"


def print_validation(
    model: Any, task: "si.Task", edit: "si.Edit", recipe: Recipe, held: bool, **options: Any
) -> None:
    """Print the validation scores of the edit and of prompting, and warn if prompting is better.

    With `held`, all the answers are restricted to the edit's labels.
    """
    options.update(split="valid", limit=recipe.n_valid, labels=edit.labels if held else False)
    fitted = si.evaluate(model, task, edit, **options)
    prompted = {}
    for shots in dict.fromkeys((0, min(recipe.n_shots, len(task.train)))):
        try:
            prompted[f"{shots}-shot"] = si.evaluate(
                model, task, n_shots=shots, demo_sets=_DEMO_SETS, **options
            )
        except ContextError as error:
            _warn(task, f"there is no {shots}-shot score to compare with. {error}")
    _print_scores(fitted, prompted, held)

    name, best = max(prompted.items(), key=lambda item: _merit(item[1]))
    if _merit(best) > _merit(fitted):
        what = "by exact match" if best.exact_accuracy > fitted.exact_accuracy else "by token F1"
        cure = "Prompt instead, or add examples."
        if isinstance(edit, si.Injection) and not isinstance(edit, si.TunedInjection):
            cure = "Try --recipe tuned, which trains on whole answers."
        _warn(task, f"{name} prompting does better than this fit {what}. {cure}")


def _print_scores(
    fitted: "si.Evaluation", prompted: dict[str, "si.Evaluation"], held: bool
) -> None:
    how = f", all held to its {len(fitted.labels)} labels" if held else ""
    print(f"  On {fitted.n} validation examples{how}:")
    print(f"    {'':<9}{'accuracy':>9}{'exact':>9}{'token F1':>10}")
    for name, scores in (prompted | {"fitted": fitted}).items():
        print(
            f"    {name:<9}{scores.accuracy:>9.1%}{scores.exact_accuracy:>9.1%}{scores.f1:>10.1%}"
        )
    wrong = fitted.examples[~fitted.examples["exact"]]
    if len(wrong):
        print(f"  Wrong answers ({min(_WRONG_SHOWN, len(wrong))} of {len(wrong)}):")
    for row in wrong.head(_WRONG_SHOWN).itertuples():
        print(f"    {_short(row.input)} gave {_short(row.answer)}, not {_short(row.target)}")
    if fitted.n < _FEW_ITEMS:
        print("  So few examples make these figures rough. `evaluate` scores the test split.")
    sys.stdout.flush()


def _merit(scores: "si.Evaluation") -> tuple[float, float]:
    return scores.exact_accuracy, scores.f1


def _short(text: str) -> str:
    return repr(shortened(text, 50))


def _warn(task: "si.Task", message: str) -> None:
    print(f"warning: {task.name}: {message}", file=sys.stderr)
