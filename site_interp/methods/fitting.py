"""Fitting by any method, after a look at the task."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.task import Task, by_name
from site_interp.data.templates import TemplateLike, to_template
from site_interp.edits.architecture import head_shape
from site_interp.edits.injection import Embedding, Injection
from site_interp.engine.checking import check_before_fit
from site_interp.errors import FitError, OptionError
from site_interp.methods.function_vectors import fit_function_vector
from site_interp.methods.mtv import fit_mtv
from site_interp.methods.site import FitSpec, fit_all, own_embeddings
from site_interp.models.borrowing import require_bridge
from site_interp.settings.recipe import TOKEN_BUDGET, Baselines, Method, Recipe, split_options


def fit(
    model: TransformerBridge,
    task: Task,
    *,
    method: Method = "site",
    seed: int = 0,
    sparsity: float = 0.0,
    embedding: Embedding | None = None,
    template: TemplateLike = 1,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
    **recipe: Any,
) -> Injection:
    """Fit SITE, or with `method` a function vector (fv) or MTV (mtv), to one task.

        injection = fit(model, load_task("antonym"), seed=0)

    `recipe` takes the fields of `Recipe`: n_prompts=50, n_shots=10, steps=400, lr=0.2,
    batch_size=1, checkpoint_every=50, n_valid=100, loss="first_token" and head_budget=None. For fv
    and mtv it takes those of `Baselines`. `sparsity` λ adds λ·Σα to SITE's loss. What `check` finds
    in the task comes first: an error stops the fit.
    """
    spec = FitSpec(task, seed=seed, sparsity=sparsity, embedding=embedding, template=template)
    try:
        return _checked(model, [spec], method, recipe, token_budget, progress)[0]
    except FitError as error:
        raise error.results[0] from None


def fit_many(
    model: TransformerBridge,
    tasks: Iterable[Task],
    *,
    method: Method = "site",
    seed: int = 0,
    sparsity: float = 0.0,
    template: TemplateLike = 1,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
    **recipe: Any,
) -> dict[str, Injection]:
    """Fit each task its own injection, SITE's in lockstep. The options are those of `fit`."""
    named = by_name(tasks)
    specs = [FitSpec(t, seed=seed, sparsity=sparsity, template=template) for t in named.values()]
    fitted = _checked(model, specs, method, recipe, token_budget, progress)
    return dict(zip(named, fitted, strict=True))


def fit_by(
    model: TransformerBridge,
    specs: list[FitSpec],
    method: Method,
    recipe: Recipe,
    baselines: Baselines,
    token_budget: int,
    progress: bool,
) -> list[Injection]:
    engine = (token_budget, progress)
    if method == "site":
        options = dataclasses.asdict(recipe)
        return fit_all(model, specs, token_budget=token_budget, progress=progress, **options)
    if any(spec.sparsity or (method == "fv" and spec.embedding is not None) for spec in specs):
        raise OptionError("sparsity is for SITE alone, and a given embedding for SITE and MTV.")
    templates = [to_template(spec.template or 1) for spec in specs]
    if method == "fv":
        return [
            fit_function_vector(model, spec.task, template, spec.seed, recipe, baselines, *engine)
            for spec, template in zip(specs, templates, strict=True)
        ]
    embeddings = own_embeddings(model, specs, templates, recipe, *engine)
    return [
        fit_mtv(model, spec.task, embedding, template, spec.seed, recipe, baselines, *engine)
        for spec, embedding, template in zip(specs, embeddings, templates, strict=True)
    ]


def _checked(
    model: TransformerBridge,
    specs: list[FitSpec],
    method: Method,
    options: dict[str, Any],
    token_budget: int,
    progress: bool,
) -> list[Injection]:
    require_bridge(model)
    recipe, baselines = split_options(method, options)
    template = to_template(1 if specs[0].template is None else specs[0].template)
    baselines.check_shape(*head_shape(model)[:2])
    drawn = recipe if specs[0].embedding is None else dataclasses.replace(recipe, n_shots=0)
    check_before_fit(model, [spec.task for spec in specs], template, specs[0].seed, drawn)
    return fit_by(model, specs, method, recipe, baselines, token_budget, progress)
