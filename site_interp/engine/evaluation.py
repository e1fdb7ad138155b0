"""Answers and their scores: for one intervention, or for many injections at once."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool
from transformer_lens.model_bridge import TransformerBridge

from site_interp import display
from site_interp.data.scoring import Scorer, answer_of, require_metric
from site_interp.data.task import Task, by_name
from site_interp.data.templates import TemplateLike
from site_interp.edits.injection import Injection, check_models
from site_interp.edits.protocol import Intervention
from site_interp.engine.decoding import Decoder, Row, line_is_complete
from site_interp.engine.questions import Questions
from site_interp.engine.running import running
from site_interp.engine.variants import Variants, of_injections, of_intervention, template_of
from site_interp.errors import OptionError
from site_interp.models.tokens import Prompter
from site_interp.progress import progress_bar
from site_interp.settings.recipe import TOKEN_BUDGET

_CHUNK = 2048  # prompts tokenized at a time, so that their tokens do not pile up


@dataclass(frozen=True)
class Evaluation:
    """The scores of one task, as fractions, and the settings behind them."""

    task: str
    accuracy: float
    """The paper's rule: the answer starts with the target."""
    exact_accuracy: float
    """The answer equals the target."""
    n: int
    n_shots: int
    demo_sets: int | None
    """How many demonstration sets the items shared; None if each drew its own."""
    examples: pd.DataFrame = dataclasses.field(repr=False, compare=False)
    """A row an item: input, target, answer, correct, exact."""

    def _repr_html_(self) -> str:
        facts = {"accuracy": f"{self.accuracy:.1%}", "exact": f"{self.exact_accuracy:.1%}"}
        first = display.table(self.examples.columns, self.examples.head().to_numpy())
        return display.card(f"{self.task}, {self.n_shots}-shot, n = {self.n}", facts, first)


def evaluate(
    model: TransformerBridge,
    task: Task,
    injection: Intervention | None = None,
    *,
    limit: int | None = None,
    n_shots: int = 0,
    demo_sets: int | None = None,
    seed: int = 0,
    split: str = "test",
    template: TemplateLike | None = None,
    max_new_tokens: int | None = None,
    allow_other_model: bool = False,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
) -> Evaluation:
    """Score greedy answers to the first `limit` items of a split.

        evaluate(model, task, injection, limit=100)
        evaluate(model, task, n_shots=10)   # a baseline

    Each item draws its own `n_shots` training demonstrations from `seed`; with `demo_sets` the
    items share that many sets, which is much cheaper. `template` defaults to the injection's.
    `max_new_tokens` defaults to 20, or to what the longest answer of a task of your own needs.
    """
    with running(model, token_budget):
        variants = of_intervention(model, injection, allow_other_model)
        questions = Questions(
            task=task,
            template=template_of(injection, template),
            split=split,
            limit=limit,
            n_shots=n_shots,
            demo_sets=demo_sets,
            seed=seed,
            max_new_tokens=max_new_tokens,
        )
        scorers = questions.scorers()
        answers = [""] * len(scorers)
        for item, row in _decode_items(
            model, questions, variants, line_is_complete, token_budget, progress
        ):
            answers[item] = answer_of(row.text)
    examples = pd.DataFrame(
        [
            (example.input, scorer.target, answer, scorer.correct(answer), scorer.exact(answer))
            for example, scorer, answer in zip(task.items(split), scorers, answers, strict=False)
        ],
        columns=["input", "target", "answer", "correct", "exact"],
    )
    scores = float(examples["correct"].mean()), float(examples["exact"].mean())
    shared = demo_sets if n_shots else None
    return Evaluation(task.name, *scores, len(examples), n_shots, shared, examples)


def transfer_matrix(
    model: TransformerBridge,
    tasks: Iterable[Task],
    injections: Mapping[str, Injection],
    *,
    limit: int | None = None,
    metric: str = "accuracy",
    max_new_tokens: int | None = None,
    allow_other_model: bool = False,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
) -> pd.DataFrame:
    """Each task (a row) with its own embedding and the α of each injection (a column).

    `injections` is keyed by name. It holds every task's own injection, and any others.
    """
    require_metric(metric)
    named = by_name(tasks)
    if not isinstance(injections, Mapping):
        raise OptionError("injections must be a dict by name, as fit_many returns.")
    if missing := [name for name in named if name not in injections]:
        raise OptionError(
            f"injections lacks {', '.join(missing)}: a row needs its task's own embedding."
        )
    settled = Scorer.correct_is_settled if metric == "accuracy" else Scorer.exact_is_settled
    rows = {}
    with (
        running(model, token_budget),
        progress_bar("Transfer", len(named), progress, "task") as bar,
    ):
        for injection in injections.values():
            injection.require_own_hooks("transfer_matrix")
        check_models(injections.values(), model, allow_other_model)
        options: dict[str, Any] = {"limit": limit, "max_new_tokens": max_new_tokens}
        question_sets = [
            Questions(task=t, template=injections[n].template, **options) for n, t in named.items()
        ]
        for questions in question_sets:
            questions.check(model)  # a fault in the last task should not wait for all the others
        for name, questions in zip(named, question_sets, strict=True):
            own = injections[name]
            mixed = [own.replace(alpha=other.alpha) for other in injections.values()]
            correct, exact = verdicts(model, questions, mixed, token_budget, [settled] * len(mixed))
            rows[name] = (correct if metric == "accuracy" else exact).mean(axis=1)
            bar.update()
    frame = pd.DataFrame.from_dict(rows, orient="index", columns=list(injections))
    return frame.rename_axis(index="task", columns="alpha_from")


def verdicts(
    model: TransformerBridge,
    questions: Questions,
    injections: Sequence[Injection | None],
    token_budget: int,
    settled: Sequence[Callable[[Scorer, str], bool]],
) -> Bool[np.ndarray, "2 injection item"]:
    """Whether each answer is correct, and exact.

    An injection's rows stop as soon as its `settled` says so; a verdict that it does not wait for
    means nothing.
    """
    scorers = questions.scorers()
    found = np.zeros((2, len(injections), len(scorers)), dtype=bool)

    def enough(row: Row) -> bool:
        return settled[row.variant](scorers[row.prompt], row.text)

    with running(model, token_budget):
        variants = of_injections(model, injections)
        for item, row in _decode_items(model, questions, variants, enough, token_budget, False):
            scorer = scorers[item]
            found[:, row.variant, item] = scorer.correct(row.text), scorer.exact(row.text)
    return found


def _decode_items(
    model: TransformerBridge,
    questions: Questions,
    variants: Variants,
    enough: Callable[[Row], bool],
    token_budget: int,
    progress: bool,
) -> Iterator[tuple[int, Row]]:
    prompter = Prompter(model, questions.template)
    limit, count = (
        questions.token_limit(prompter),
        len(questions.task.items(questions.split, questions.limit)),
    )
    decoder = Decoder(model, prompter, variants, enough, limit, token_budget)
    for item in range(_CHUNK, count):
        questions.prompt(
            prompter, item, limit
        )  # an overflow anywhere should stop the job at its start
    with progress_bar(f"Evaluating {questions.task.name}", count, progress, "item") as bar:
        for start in range(0, count, _CHUNK):
            items = range(start, min(start + _CHUNK, count))
            for rows in decoder.decode({i: questions.prompt(prompter, i, limit) for i in items}):
                yield from ((row.prompt, row) for row in rows)
                bar.update(len(rows) // variants.count)
