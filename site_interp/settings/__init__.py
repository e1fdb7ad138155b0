"""Options that the API, the command and the scripts share. Nothing here imports torch."""

import codecs
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from site_interp.errors import (
    OptionError,
    require_count,
    require_flag,
    require_known,
    require_positive,
    require_share,
)

MAX_NEW_TOKENS = 20
SPARE_TOKENS = 5  # room after the longest answer, for a line break or another spelling
SHARED_STEPS = 1000
CIRCUIT_STEPS = 130
EXPLAIN_STEPS = 130
CORRUPTIONS = ("answers", "query", "instruction")
SEEDS = 5

RecipeName = Literal["paper", "tuned"]
_RECIPES: dict[str, dict[str, Any]] = {
    "paper": {},
    "tuned": {
        "n_prompts": 4,
        "steps": 40,
        "lr": 0.5,
        "batch_size": 16,
        "checkpoint_every": 8,
        "n_valid": 50,
        "loss": "line",
        "tail": True,
        "offset_lr": 0.07,
        "betas": (0.8, 0.95),
        "decay_after": 8,
        "averaging": 0.7,
        "stop_loss": 0.25,
    },
}


def name_at(model: str, revision: str | None) -> str:
    """Return a name for one revision of a model. Stored digests hold it, so it must not change."""
    return f"{model}@{revision}" if revision else model


def settle_counts(options: Any, *names: str, minimum: int = 1, optional: bool = False) -> None:
    """Check that these fields of a frozen dataclass are counts, and store each as a plain int.

    A run's keys need plain ints.
    """
    for name in names:
        value = getattr(options, name)
        require_count(name, value, minimum, optional=optional)
        vars(options)[name] = None if value is None else int(value)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a SITE fit. The defaults are the paper's recipe.

    `Recipe.named("tuned")` gives this project's tuned recipe, which trains on whole answers.
    """

    n_prompts: int = 50
    """The number of few-shot prompts that are averaged into the task embedding (the paper's M)."""
    n_shots: int = 10
    """The number of demonstrations in each few-shot prompt (the paper's N)."""
    steps: int = 400
    """The number of Adam steps. A fit with a stop_loss may stop earlier."""
    lr: float = 0.2
    """The learning rate of the gates."""
    batch_size: int = 1
    """The number of training examples in each step."""
    checkpoint_every: int = 50
    """The number of steps between checkpoints."""
    n_valid: int = 100
    """The number of validation examples on which the best checkpoint is chosen."""
    loss: Literal["first_token", "answer", "line"] = "first_token"
    """The tokens that the loss covers: the answer's first token (first_token), all its tokens
    (answer), or all its tokens and the end of its line (line).
    """
    head_budget: int | None = None
    """Choose exactly this many heads, each injected fully, in place of soft gates. Such a fit has
    an optimiser schedule of its own, so it ignores betas, decay_after and stop_loss.
    """
    tail: bool = False
    """Inject into generated tokens too, by a fitted share of each head's gate α. This has no effect
    when the loss is first_token.
    """
    offset_lr: float = 0.0
    """The learning rate of an offset to each head's embedding, in units of that embedding's root
    mean square. With 0, no offset is fitted.
    """
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam's two decay rates, β₁ and β₂."""
    decay_after: int | None = None
    """After this step, the learning rates fall as one over the square root of the step."""
    averaging: float = 0.0
    """Above 0, checkpoints hold a moving average of the parameters. This is the share of the old
    average that each step keeps.
    """
    stop_loss: float = 0.0
    """Stop at the first checkpoint whose steps had a mean training loss below this."""

    @classmethod
    def named(cls, name: str, **options: Any) -> "Recipe":
        """Return the recipe `paper` or `tuned`, with any `options` in place of its own values."""
        if not isinstance(name, str) or name not in _RECIPES:
            raise OptionError(f"recipe must be paper, tuned or a Recipe, not {name!r:.60}.")
        return cls(**_RECIPES[name]).with_options(options)

    @property
    def title(self) -> str:
        """The recipe's name in messages, which also says whether any option was changed."""
        name = "tuned" if self.offset_lr else "paper"
        title = "the tuned recipe" if self.offset_lr else "the paper's recipe"
        return title if self == Recipe.named(name) else f"{title}, with other options"

    def with_options(self, options: Mapping[str, Any]) -> "Recipe":
        """Return a copy of the recipe with other values for some fields."""
        require_known(options, vars(self), "SITE")
        return replace(self, **options)

    def gates_alone(self) -> "Recipe":
        """Return a copy that fits only the gates α, and takes every step at the full rate."""
        return replace(self, **LATER_DEFAULTS)

    def shared(self, steps: int) -> "Recipe":
        """Return the recipe for a task-agnostic α, which several tasks share.

        It has no offset or tail, because those would hold information about one task. It never
        stops early, so checkpoints that were close together for early stopping are spread out.
        """
        every = max(self.checkpoint_every, steps // 8 if self.stop_loss else 1)
        return replace(
            self, steps=steps, checkpoint_every=every, tail=False, offset_lr=0, stop_loss=0
        )

    def __post_init__(self) -> None:
        if self.loss not in ("first_token", "answer", "line"):
            raise OptionError(f"loss must be first_token, answer or line, not {self.loss!r}.")
        settle_counts(self, "n_prompts", "batch_size", "checkpoint_every", "n_valid")
        settle_counts(self, "n_shots", "steps", minimum=0)
        settle_counts(self, "head_budget", "decay_after", optional=True)
        require_positive("lr", self.lr)
        vars(self)["lr"] = float(self.lr)
        require_flag("tail", self.tail)
        vars(self)["tail"] = bool(self.tail)
        for name in ("offset_lr", "stop_loss"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise OptionError(f"{name} must be zero or more, not {value!r}.")
            vars(self)[name] = float(value)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise OptionError(f"betas must be two numbers, not {self.betas!r}.")
        for beta in self.betas:
            require_share("Each of betas", beta)
        vars(self)["betas"] = tuple(map(float, self.betas))
        require_share("averaging", self.averaging)
        vars(self)["averaging"] = float(self.averaging)

    def check_shape(self, layers: int, heads: int) -> None:
        """Refuse a `head_budget` above the number of heads in a model of this shape."""
        if (self.head_budget or 0) > layers * heads:
            raise OptionError(
                f"head_budget is {self.head_budget}, but there are only {layers * heads} heads. "
                "Ask for fewer."
            )


RecipeLike = Recipe | RecipeName
LATER_DEFAULTS = {
    name: getattr(Recipe, name)
    for name in ("tail", "offset_lr", "betas", "decay_after", "averaging", "stop_loss")
}
"""The fields that the first release lacked, with the values that reproduce its behaviour."""


def to_recipe(recipe: RecipeLike | None, options: Mapping[str, Any] | None = None) -> Recipe:
    """Return the `Recipe` for a name or a recipe, with `options` applied. None means `paper`."""
    if not isinstance(recipe, Recipe):
        recipe = Recipe.named("paper" if recipe is None else recipe)
    return recipe.with_options(options) if options else recipe


def in_use(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the `LATER_DEFAULTS` that are unchanged, so that stored keys and records still match."""
    return {k: v for k, v in settings.items() if (k, v) not in LATER_DEFAULTS.items()}


@dataclass(frozen=True, kw_only=True)
class HeadSearch:
    """The settings of the searches for a task's head roles and for its short list of heads.

    Both searches use the embedding of the task's dense fit, which is the ordinary SITE fit without
    a penalty on the gates.
    """

    pressure: float = 0.01
    """The weight λ in the two fits that find head roles. One fit adds λ·Σα to its loss, and the
    other subtracts it.
    """
    role_steps: int = 40
    """The number of Adam steps in each of the two fits that find head roles."""
    role_lr: float = 0.5
    """The learning rate of the fits that find head roles."""
    role_batch_size: int = 12
    """The number of training examples in each step of the fits that find head roles."""
    keep: float = 0.98
    """The share of the dense fit's validation accuracy that a short list must keep."""
    max_heads: int | None = None
    """The most heads in a short list. The default is a tenth of the heads, and at least 10."""
    sparsities: tuple[float, ...] = (0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.08)
    """The values of λ that the search for a short list tries. Each value gives one sparse fit,
    which adds λ·Σα to its loss.
    """
    sparse_steps: int = 100
    """The number of Adam steps in each sparse fit."""
    sparse_lr: float = 0.3
    """The learning rate of the sparse fits."""
    sparse_batch_size: int = 8
    """The number of training examples in each step of the sparse fits."""
    seed_prompts: int = 10
    """When seeds are compared, each further seed's embedding averages at most this many prompts."""

    def __post_init__(self) -> None:
        if not (isinstance(self.keep, Real) and 0 < float(self.keep) <= 1):
            raise OptionError(f"keep must be above 0 and at most 1, not {self.keep!r}.")
        require_positive("pressure", self.pressure)
        require_positive("role_lr", self.role_lr)
        settle_counts(self, "role_steps", "role_batch_size", "seed_prompts")
        require_count("max_heads", self.max_heads, optional=True)
        path = list(self.sparsities) if isinstance(self.sparsities, Iterable) else []
        if not path or not all(isinstance(v, Real) and 0 < float(v) < math.inf for v in path):
            raise OptionError(f"sparsities must list positive numbers, not {self.sparsities!r}.")
        vars(self)["sparsities"] = tuple(sorted(set(map(float, path))))
        settle_counts(self, "sparse_steps", "sparse_batch_size")
        require_positive("sparse_lr", self.sparse_lr)

    def longest(self, total: int) -> int:
        """Return the most heads that a short list may have, in a model with `total` heads."""
        return self.max_heads or max(10, total // 10)

    def role_recipe(self, dense: Recipe) -> Recipe:
        """Return the recipe of the fits that find head roles, which fit only α.

        Roles are read from the last step, so only one example is validated.
        """
        return replace(
            dense.gates_alone(),
            head_budget=None,
            steps=self.role_steps,
            lr=self.role_lr,
            batch_size=self.role_batch_size,
            checkpoint_every=self.role_steps,
            n_valid=1,
        )

    def recipe(self, dense: Recipe, head_budget: int | None = None) -> Recipe:
        """Return the recipe of the sparse fits, which fit only α and have four checkpoints.

        A `head_budget` doubles the number of steps.
        """
        steps = self.sparse_steps * (2 if head_budget else 1)
        return replace(
            dense.gates_alone(),
            head_budget=head_budget,
            steps=steps,
            lr=self.sparse_lr,
            batch_size=self.sparse_batch_size,
            checkpoint_every=math.ceil(steps / 4),
        )


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a file. If a file is ambiguous, an error names the option to give."""

    input_column: str | None = None
    """The column that holds the inputs. It is needed if the column has none of the usual names."""
    output_column: str | None = None
    """The column that holds the answers."""
    split_column: str | None = None
    """The column that says train, valid or test. The default is a column named split, if any."""
    header: bool = True
    """Whether a row names the columns. Without one, they are named 1, 2, 3 and so on."""
    delimiter: str | None = None
    """The character between columns. The default is whichever of comma, semicolon and tab fits."""
    encoding: str | None = None
    """The text encoding. The default is UTF-8, or UTF-16 if the file has that byte order mark."""
    sheet: str | None = None
    """The sheet to read from an xlsx file."""
    key: str | None = None
    """The key of a JSON object under which the records are listed, if it has several lists."""
    first_answer: bool = False
    """Where an example of a task lists several right answers, take the first one."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ReadOptions":
        require_known(given, vars(cls()), "A file")
        return cls(**given)

    def __post_init__(self) -> None:
        require_flag("header", self.header)
        require_flag("first_answer", self.first_answer)
        if self.delimiter in ("\\t", "tab"):
            vars(self)["delimiter"] = "\t"
        mark = self.delimiter
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            raise OptionError(f"delimiter must be one character, such as | or \\t, not {mark!r}.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, TypeError, UnicodeError):
            raise OptionError(
                f"There is no text encoding named {self.encoding!r}. Give one such as utf-8."
            ) from None


@dataclass(frozen=True, kw_only=True)
class Workers:
    """The number of workers in a sweep on Ray, and the resources that each worker asks for.

    Each worker is a Ray actor that loads one model once, and sends results back as they finish. If
    a worker dies, another takes over. If three die at the same step, the sweep gives up on that
    model. If the driver (the process that started the sweep) dies, delete the folders whose names
    start with `site-interp-` from the nodes' temporary folders. With `--ray local`, Ray listens
    only on the loopback interface, requires a token and sends no usage reports.
    """

    workers: int | None = None
    """The number of workers at once. The default is as many as the GPUs allow, or else one on each
    node.
    """
    gpus_per_worker: float | None = None
    """The GPUs for each worker. The default is 1 if the cluster has GPUs. With more than one, the
    model is spread over them.
    """
    cpus_per_worker: int | None = None
    """The CPUs for each worker. The default is an even share of a node's CPUs."""

    def __post_init__(self) -> None:
        for name in ("workers", "cpus_per_worker"):
            require_count(name, getattr(self, name), optional=True)
        gpus = self.gpus_per_worker or 0
        if not 0 <= gpus < math.inf or (gpus > 1 and gpus % 1):
            raise OptionError(f"gpus_per_worker must be a whole number or below 1, not {gpus!r}.")
