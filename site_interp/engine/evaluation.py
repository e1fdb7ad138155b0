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
from site_interp.data.recipe import MAX_NEW_TOKENS, TOKEN_BUDGET
from site_interp.data.scoring import Scorer, answer_of, line_ended, require_metric
from site_interp.data.task import Task, by_name
from site_interp.data.templates import Template, TemplateLike, to_template
from site_interp.engine.decoding import Decoder, Row
from site_interp.engine.exam import Exam
from site_interp.engine.support import running
from site_interp.engine.tokens import Prompter, Tokens
from site_interp.engine.variants import Variants, of_injections, of_intervention
from site_interp.errors import OptionError, require_count
from site_interp.interventions.injection import Injection, check_models
from site_interp.interventions.protocol import Intervention
from site_interp.progress import progress_bar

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
    max_new_tokens: int = MAX_NEW_TOKENS,
    allow_other_model: bool = False,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
) -> Evaluation:
    """Score greedy answers to the first `limit` items of a split.

        evaluate(model, task, injection, limit=100)
        evaluate(model, task, n_shots=10)   # a baseline

    Each item draws its own `n_shots` training demonstrations from `seed`; with `demo_sets` the
    items share that many sets, which is much cheaper. `template` defaults to the injection's.
    """
    with running(model, token_budget):
        variants = of_intervention(model, injection, allow_other_model)
        exam = Exam(
            task=task,
            template=_template(injection, template),
            split=split,
            limit=limit,
            n_shots=n_shots,
            demo_sets=demo_sets,
            seed=seed,
            max_new_tokens=max_new_tokens,
        )
        scorers = exam.scorers()
        answers = [""] * len(scorers)
        for item, row in _sit(model, exam, variants, _line_ended, token_budget, progress):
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


def generate(
    model: TransformerBridge,
    inputs: Iterable[str],
    injection: Intervention | None = None,
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    template: TemplateLike | None = None,
    allow_other_model: bool = False,
    token_budget: int = TOKEN_BUDGET,
    progress: bool = True,
) -> list[str]:
    """The greedy answer to each input: the first non-empty line after its zero-shot prompt.

    generate(model, ["hot", "tall"], injection)
    """
    require_count("max_new_tokens", max_new_tokens)
    texts = list(inputs)
    if isinstance(inputs, str) or not all(isinstance(text, str) for text in texts):
        raise OptionError("inputs must be a list of strings.")
    answers = [""] * len(texts)
    with running(model, token_budget):
        variants = of_intervention(model, injection, allow_other_model)
        prompter = Prompter(model, _template(injection, template))

        def prompt(item: int) -> Tokens:
            return prompter.encode(prompter.text(texts[item]), f"Input {item + 1}", max_new_tokens)

        decoder = Decoder(model, prompter, variants, _line_ended, max_new_tokens, token_budget)
        for item, row in _decode_all(decoder, prompt, len(texts), "Generating", progress):
            answers[item] = answer_of(row.text)
    return answers


def transfer_matrix(
    model: TransformerBridge,
    tasks: Iterable[Task],
    injections: Mapping[str, Injection],
    *,
    limit: int | None = None,
    metric: str = "accuracy",
    max_new_tokens: int = MAX_NEW_TOKENS,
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
        check_models(injections.values(), model, allow_other_model)
        options: dict[str, Any] = {"limit": limit, "max_new_tokens": max_new_tokens}
        exams = [Exam(task=t, template=injections[n].template, **options) for n, t in named.items()]
        for exam in exams:
            exam.check(model)  # a fault in the last task should not wait for all the others
        for name, exam in zip(named, exams, strict=True):
            own = injections[name]
            mixed = [own.replace(alpha=other.alpha) for other in injections.values()]
            correct, exact = verdicts(model, exam, mixed, token_budget, [settled] * len(mixed))
            rows[name] = (correct if metric == "accuracy" else exact).mean(axis=1)
            bar.update()
    frame = pd.DataFrame.from_dict(rows, orient="index", columns=list(injections))
    return frame.rename_axis(index="task", columns="alpha_from")


def verdicts(
    model: TransformerBridge,
    exam: Exam,
    injections: Sequence[Injection | None],
    token_budget: int,
    settled: Sequence[Callable[[Scorer, str], bool]],
) -> Bool[np.ndarray, "2 injection item"]:
    """Whether each answer is correct, and exact.

    An injection's rows stop as soon as its `settled` says so; a verdict that it does not wait for
    means nothing.
    """
    scorers = exam.scorers()
    found = np.zeros((2, len(injections), len(scorers)), dtype=bool)

    def enough(row: Row) -> bool:
        return settled[row.variant](scorers[row.prompt], row.text)

    with running(model, token_budget):
        variants = of_injections(model, injections)
        for item, row in _sit(model, exam, variants, enough, token_budget, False):
            scorer = scorers[item]
            found[:, row.variant, item] = scorer.correct(row.text), scorer.exact(row.text)
    return found


def _sit(
    model: TransformerBridge,
    exam: Exam,
    variants: Variants,
    enough: Callable[[Row], bool],
    token_budget: int,
    progress: bool,
) -> Iterator[tuple[int, Row]]:
    prompter = Prompter(model, exam.template)
    decoder = Decoder(model, prompter, variants, enough, exam.max_new_tokens, token_budget)
    count = len(exam.task.items(exam.split, exam.limit))
    label = f"Evaluating {exam.task.name}"
    return _decode_all(decoder, lambda item: exam.prompt(prompter, item), count, label, progress)


def _decode_all(
    decoder: Decoder, prompt: Callable[[int], Tokens], count: int, label: str, progress: bool
) -> Iterator[tuple[int, Row]]:
    for item in range(_CHUNK, count):
        prompt(item)  # an overflow anywhere should stop the job before it starts
    with progress_bar(label, count, progress, "item") as bar:
        for start in range(0, count, _CHUNK):
            prompts = {item: prompt(item) for item in range(start, min(start + _CHUNK, count))}
            for rows in decoder.decode(prompts):
                yield from ((row.prompt, row) for row in rows)
                bar.update(len(rows) // decoder.variants.count)


def _line_ended(row: Row) -> bool:
    return line_ended(row.text)


def _template(intervention: Intervention | None, given: TemplateLike | None) -> Template:
    if given is not None:
        return to_template(given)
    return Template() if intervention is None else to_template(intervention.template)
