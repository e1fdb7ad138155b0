"""Fit edits by any method. Every fit goes through `fit_all`, which has two halves.

1. `completed` fills in each request: its method's options, its recipe, its template and its seed.
2. `run_fits` checks each task, groups the fits that can run in lockstep, calls their methods, and
   gives each edit its record.

`fit`, `fit_many` and `fit_shared` only build the requests. The `fit` command and a `Run` have work
of their own between the halves, so they call the two halves directly. Fits that run *in lockstep*
are independent, but share their forward and backward passes.
"""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.loading import usual_recipe
from site_interp.data.prompts import TemplateLike, to_template
from site_interp.data.task import Task, by_name
from site_interp.edits.edit import Edit
from site_interp.edits.injection import Embedding, Injection
from site_interp.edits.interventions import template_of
from site_interp.engine import check_before_fit, fit_record, running
from site_interp.errors import FitError, OptionError, SiteError, require_known
from site_interp.methods import function_vectors, i2cl, mtv, site, task_vectors
from site_interp.methods.method import Failed, FilledFit, Fit, Method
from site_interp.models.loading import load_vocabulary
from site_interp.progress import say
from site_interp.settings import SHARED_STEPS, Recipe, RecipeLike, in_use, to_recipe

GROUP_SIZE = 48  # the most fits in lockstep: more gains little, and a crash would lose more

METHODS = {
    module.METHOD.name: module.METHOD
    for module in (site, function_vectors, mtv, task_vectors, i2cl)
}
"""The built-in methods by name. `METHODS["fv"].with_options(fv_heads=20)` sets an option."""


@overload
def fit(
    model: TransformerBridge,
    task: Task,
    *,
    method: Literal["site", "mtv", "fv"] = ...,
    recipe: RecipeLike | None = ...,
    seed: int = ...,
    **options: Any,
) -> Injection: ...
@overload
def fit(model: TransformerBridge, task: Task, *, method: Any, **options: Any) -> Edit: ...
def fit(
    model: TransformerBridge,
    task: Task,
    *,
    method: Any = "site",
    recipe: RecipeLike | None = None,
    seed: int = 0,
    sparsity: float = 0.0,
    embedding: Embedding | None = None,
    template: TemplateLike = 1,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Edit:
    """Fit an edit to one task, and return it. The default method, SITE, returns an `Injection`.

        injection = fit(model, load_task("antonym"), recipe="tuned")

    The task is first checked as `check` does it. An error stops the fit, and warnings are shown.

    Args:
        method: A built-in method's name, or a `Method` of your own.
        recipe: `paper`, `tuned` or a `Recipe`. The tuned recipe trains on whole answers and is
            quicker. By default, SITE fits a task of your own by `tuned`. The default is `paper` for
            a task that loads by name, for other methods, and when you give `embedding`, `sparsity`
            or `head_budget`.
        sparsity: The weight λ of a penalty λ·Σα, which is added to SITE's loss. A positive λ pushes
            the gates α towards 0, and a negative λ pushes them towards 1.
        embedding: An embedding to inject in place of the task's own.
        options: The method's own options, and any fields of the recipe that the method reads.
    """
    asked = Fit(
        task, method=method, seed=seed, sparsity=sparsity, embedding=embedding, template=template
    )
    options.update(recipe=recipe, token_budget=token_budget, progress=progress)
    try:
        return fit_all(model, [asked], **options)[0]
    except FitError as error:
        raise error.results[0] from None


@overload
def fit_many(
    model: TransformerBridge,
    tasks: Iterable[Task],
    *,
    method: Literal["site", "mtv", "fv"] = ...,
    recipe: RecipeLike | None = ...,
    seed: int = ...,
    **options: Any,
) -> dict[str, Injection]: ...
@overload
def fit_many(
    model: TransformerBridge, tasks: Iterable[Task], *, method: Any, **options: Any
) -> dict[str, Edit]: ...
def fit_many(
    model: TransformerBridge,
    tasks: Iterable[Task],
    *,
    method: Any = "site",
    recipe: RecipeLike | None = None,
    seed: int = 0,
    sparsity: float = 0.0,
    template: TemplateLike = 1,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Fit a separate edit to each task, and return the edits by task name.

    SITE's fits run in lockstep, which means that they share their passes through the model. The
    options are the same as for `fit`.
    """
    named = by_name(tasks)
    common = {"method": method, "seed": seed, "sparsity": sparsity, "template": template}
    asked = [Fit(task, **common) for task in named.values()]
    options.update(recipe=recipe, token_budget=token_budget, progress=progress)
    return dict(zip(named, fit_all(model, asked, **options), strict=True))


def fit_shared(
    model: TransformerBridge,
    tasks: Iterable[Task],
    *,
    recipe: RecipeLike = "paper",
    seed: int = 0,
    sparsity: float = 0.0,
    embeddings: Mapping[str, Embedding] | None = None,
    template: TemplateLike = 1,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, Injection]:
    """Fit one set of gates α on all the tasks, and return an injection for each task by name.

    Each injection has the shared, task-agnostic α and its task's own embedding. Each training
    example comes from a task drawn at random, and the validation loss is the mean of the tasks'
    mean losses. If you give the recipe by name, `steps` defaults to 1000. If you have the
    embeddings already, pass them by task name in `embeddings`. Only α is fitted, because the tuned
    recipe's offset and tail would hold information about one task.
    """
    named = by_name(tasks)
    embeddings = embeddings or {}
    if unknown := [name for name in embeddings if name not in named]:
        raise OptionError(f"embeddings has {unknown[0]!r}, but the tasks are {', '.join(named)}.")
    if not isinstance(recipe, Recipe):
        options.setdefault("steps", SHARED_STEPS)
    settings = to_recipe(recipe, options)
    common: dict[str, Any] = {"method": site.SHARED, "seed": seed, "sparsity": sparsity}
    asked = [Fit(task, embedding=embeddings.get(name), **common) for name, task in named.items()]
    fitted = fit_all(
        model,
        asked,
        recipe=settings.shared(settings.steps),
        template=template,
        token_budget=token_budget,
        progress=progress,
    )
    return dict(zip(named, fitted, strict=True))


def fit_all(
    model: TransformerBridge,
    specs: Iterable[Fit],
    *,
    recipe: RecipeLike | None = None,
    template: TemplateLike = 1,
    token_budget: int | None = None,
    progress: bool = True,
    **options: Any,
) -> list[Any]:
    """Run the fits that `specs` describes, and return their edits in the same order.

        fit_all(model, [FitSpec(task, seed=seed) for seed in range(5)])

    Fits run in lockstep where they can, and each gives what `fit` would give, up to rounding.
    `template`, `recipe` and the recipe's fields in `options` apply to the fits that set no template
    or recipe of their own. A method's own options go to that method's fits. If some fits reach NaN
    or infinite values, the others are finished, and a `FitError` is raised that holds their
    results.
    """
    listed = list(specs)
    fits = completed(listed, recipe, template, options)
    with running(model, token_budget, progress):
        if recipe is None and progress:
            _say_if_tuned([fit for fit, spec in zip(fits, listed, strict=True) if not spec.recipe])
        return all_or_error(run_fits(model, fits, checked=set()))


def completed(
    specs: Sequence[Fit],
    recipe: RecipeLike | None,
    template: TemplateLike,
    options: Mapping[str, Any],
) -> list[FilledFit]:
    """Fill in each request from these settings. Refuse an option that none of the methods reads."""
    if not all(isinstance(spec, Fit) for spec in specs):
        raise OptionError("fit_all takes a list of FitSpec; for a list of tasks, use fit_many.")
    methods = [to_method(spec.method) for spec in specs]
    known = {name: None for method in methods for name in method.settings(Recipe())}
    labels = " or ".join(dict.fromkeys(method.label for method in methods))
    require_known(options, known if methods else vars(Recipe()), labels or "SITE")
    fits = []
    for spec, method in zip(specs, methods, strict=True):
        of_method = {name: value for name, value in options.items() if name in method.options}
        of_recipe = {
            name: value
            for name, value in options.items()
            if hasattr(Recipe, name) and name not in of_method
        }
        base_recipe = recipe  # None stands for the paper's recipe
        if recipe is None and method.built_in_name == "site":
            settings = {**options, "sparsity": spec.sparsity, "embedding": spec.embedding}
            base_recipe = usual_recipe(spec.task, settings)
        spec = dataclasses.replace(spec, method=method.with_options(**of_method))
        fits.append(filled(spec, to_recipe(base_recipe, of_recipe), template))
    return fits


def filled(fit: Fit, recipe: Recipe, template: TemplateLike = 1, seed: int = 0) -> FilledFit:
    """Return the request, with these settings wherever it has none of its own."""
    method = to_method(fit.method)
    if fit.sparsity and "sparsity" not in method.reads:
        raise OptionError(f"{method.label} takes no sparsity: that is for SITE alone. Omit it.")
    if fit.embedding is not None and not method.uses_embedding:
        raise OptionError(f"{method.label} takes no embedding. Leave out embedding=.")
    settings: dict[str, Any] = {
        "method": method,
        "recipe": fit.recipe or recipe,
        "template": to_template(template if fit.template is None else fit.template),
        "seed": int(seed if fit.seed is None else fit.seed),
    }
    given = {field.name: getattr(fit, field.name) for field in dataclasses.fields(Fit)}
    return FilledFit(**given | settings)


def check_fits(model: Any, fits: Sequence[FilledFit], checked: set[Hashable]) -> None:
    """Raise the first error that `check` finds in a fit's task, and give the warnings.

    The tasks in `checked` have passed already, and are skipped. Tasks that pass are added to it.
    """
    vocabulary = load_vocabulary(model)
    for fit in fits:
        subject = (fit.task.name, fit.task.fingerprint, fit.template)
        if subject in checked:
            continue
        uses_shots = "n_shots" in fit.method.reads and fit.embedding is None
        recipe = fit.recipe if uses_shots else dataclasses.replace(fit.recipe, n_shots=0)
        check_before_fit(vocabulary, [fit.task], fit.template, fit.seed, recipe)
        checked.add(subject)


def run_fits(
    model: TransformerBridge, fits: Sequence[FilledFit], checked: set[Hashable]
) -> list[Edit | SiteError]:
    """Return each fit's edit with its record, or the error of a fit that failed in its group."""
    check_fits(model, fits, checked)
    results: dict[int, Edit | SiteError] = {}
    for group in lockstep_groups(fits):
        method = fits[group[0]].method
        if method.fit_together:
            found = method.fit_together(model, [fits[i] for i in group])
        else:
            found = [method.function(model, fits[i]) for i in group]
        for i, result in zip(group, found, strict=True):
            failed = isinstance(result, SiteError)
            results[i] = result if failed else _recorded(model, fits[i], result)
    return [results[i] for i in range(len(fits))]


def all_or_error(results: Sequence[Edit | SiteError]) -> list[Edit]:
    if errors := [result for result in results if isinstance(result, SiteError)]:
        raise FitError(f"{len(errors)} of {len(results)} fits failed. {errors[0]}", results)
    return [result for result in results if isinstance(result, Edit)]


def lockstep_groups(fits: Sequence[FilledFit]) -> list[list[int]]:
    """Return the fits' indices in groups that can run in lockstep.

    The groups are as few and as even in size as `GROUP_SIZE` allows.
    """
    groups = []
    alike = defaultdict[Hashable, list[int]](list)
    for i, fit in enumerate(fits):
        if fit.method.fit_together and not isinstance(fit.stored_embedding, Failed):
            training = dataclasses.replace(fit.recipe, n_prompts=1, n_shots=0)
            alike[fit.method.fit_together, repr(fit.options), training].append(i)
        else:
            alike[i].append(i)
    for group in alike.values():
        shares_one_alpha = fits[group[0]].method.fit_together is site.fit_one_for_all
        groups += even_parts(group, 1 if shares_one_alpha else math.ceil(len(group) / GROUP_SIZE))
    return groups


def even_parts(items: list[Any], count: int) -> list[list[Any]]:
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def _say_if_tuned(fits: Sequence[FilledFit]) -> None:
    if names := dict.fromkeys(fit.task.name for fit in fits if fit.recipe.offset_lr):
        say(f'Fitting {", ".join(names)} by the tuned recipe. recipe="paper" gives the paper\'s.')


def _recorded(model: TransformerBridge, fit: FilledFit, edit: Edit) -> Edit:
    method = fit.method
    if not isinstance(edit, Edit):
        raise OptionError(
            f"The method {method.name} must return an Edit, not a {type(edit).__name__}."
        )
    if template_of([edit]) not in (None, fit.template) and edit.identity:
        raise OptionError(
            f"The method {method.name} fitted its edit on another template than was asked for. "
            "Pass on template=fit.template."
        )
    if method.built_in_name:
        settings = in_use(method.settings(fit.recipe))
    else:
        settings = {"method": method.name, **method.options}
    return edit.with_record(
        **fit_record(model, fit.task, fit.template, fit.seed, settings | edit.recipe)
    )


def to_method(method: Any) -> Method:
    """Return the `Method` for a built-in method's name, for a function, or for a `Method`."""
    if isinstance(method, Method):
        return method
    if callable(method):
        return Method(re.sub(r"\W", "", getattr(method, "__name__", "method")), method)
    if not isinstance(method, str) or method not in METHODS:
        raise OptionError(
            f"method must be one of {', '.join(METHODS)}, or your own; got {method!r}."
        )
    return METHODS[method]


def beside_site(methods: Iterable[Any]) -> list[Method]:
    """Return the methods of a comparison, each once, sorted by name and with SITE last."""
    if isinstance(methods, str | Method) or callable(methods):
        methods = [methods]
    others = [m for m in dict.fromkeys(map(to_method, methods)) if m is not METHODS["site"]]
    listed = [*sorted(others, key=lambda method: method.name), METHODS["site"]]
    labels = [method.label for method in listed]
    if twice := [
        label for label in labels if labels.count(label) > 1 or re.fullmatch(r"\d+-shot", label)
    ]:
        raise OptionError(
            f"Two columns would be named {twice[0]!r}. Give each method its own label."
        )
    return listed
