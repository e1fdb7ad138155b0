"""What `fit` says of each result: how it does on validation, beside prompting."""

import math
import sys
from typing import Any

import site_interp as si
from site_interp.errors import ContextError
from site_interp.settings.recipe import Recipe

_WRONG = 3
_DEMO_SETS = 5
_FEW_ITEMS = 20


def outcome(edit: "si.Edit") -> str:
    step = edit.recipe.get("best_step")
    losses = edit.history.get("validation_loss", {})
    if step in losses and not math.isnan(losses[step]):
        return f"validation loss {losses[step]:.3f} at step {step}"
    heads = f": {' '.join(edit.heads())}" if isinstance(edit, si.Injection) else ""
    return f"{edit!r}{heads}"


def print_validation(
    model: Any, task: "si.Task", edit: "si.Edit", recipe: Recipe, held: bool, **options: Any
) -> None:
    """With `held`, the edit and the baselines are all held to the edit's labels."""
    options |= {"split": "valid", "limit": recipe.n_valid, "labels": held and edit.labels}
    fitted = si.evaluate(model, task, edit, **options)
    prompted = {}
    for shots in dict.fromkeys((0, min(recipe.n_shots, len(task.train)))):
        try:
            prompted[f"{shots}-shot"] = si.evaluate(
                model, task, n_shots=shots, demo_sets=_DEMO_SETS, **options
            )
        except ContextError as error:
            _warn(task, f"there is no {shots}-shot score to compare with. {error}")

    how = f", all held to its {len(fitted.labels)} labels" if held else ""
    print(f"  On {fitted.n} validation examples{how}:")
    print(f"    {'':<9}{'accuracy':>9}{'exact':>9}{'token F1':>10}")
    for name, scores in (prompted | {"fitted": fitted}).items():
        print(
            f"    {name:<9}{scores.accuracy:>9.1%}{scores.exact_accuracy:>9.1%}{scores.f1:>10.1%}"
        )
    wrong = fitted.examples[~fitted.examples["exact"]]
    if len(wrong):
        print(f"  Wrong answers ({min(_WRONG, len(wrong))} of {len(wrong)}):")
    for row in wrong.head(_WRONG).itertuples():
        print(f"    {_short(row.input)} gave {_short(row.answer)}, not {_short(row.target)}")
    if fitted.n < _FEW_ITEMS:
        print("  So few examples make these figures rough. `evaluate` scores the test split.")
    sys.stdout.flush()

    name, best = max(prompted.items(), key=lambda item: _merit(item[1]))
    if _merit(best) > _merit(fitted):
        what = "by exact match" if best.exact_accuracy > fitted.exact_accuracy else "by token F1"
        cure = "Prompt instead, or add examples."
        if isinstance(edit, si.Injection) and not isinstance(edit, si.TunedInjection):
            cure = "Try --recipe tuned, which trains on whole answers."
        _warn(task, f"{name} prompting does better than this fit {what}. {cure}")


def _merit(scores: "si.Evaluation") -> tuple[float, float]:
    return scores.exact_accuracy, scores.f1


def _short(text: str) -> str:
    return repr(text[:50] + "…" * (len(text) > 50))


def _warn(task: "si.Task", message: str) -> None:
    print(f"warning: {task.name}: {message}", file=sys.stderr)
