"""Finding the faults of a task before a long fit, without running the model."""

import heapq
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from site_interp import display
from site_interp.data.loading import usual_recipe
from site_interp.data.prompts import Template, TemplateLike, embedding_examples, to_template
from site_interp.data.scoring import Scorer
from site_interp.data.task import SPLITS, Task, require_task
from site_interp.errors import ContextError, TaskError, TaskWarning, require_count
from site_interp.models.architecture import head_shape
from site_interp.models.loading import load_vocabulary
from site_interp.models.tokens import Prompter, vocabulary_of
from site_interp.settings import MAX_NEW_TOKENS, Recipe, RecipeLike, to_recipe

_SAMPLE = 2000  # at most this many answers, and this many of the longest inputs, are tokenized

_LEAST = {"train": 21, "valid": 3, "test": 6}  # the sizes of the splits of 30 examples


class Finding(NamedTuple):
    level: Literal["error", "warning", "note"]
    """How serious the finding is. An error stops a fit, and a warning makes its result doubtful."""
    topic: str
    message: str


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `check`. Print it to see the prompts, their tokens and the findings."""

    task: Task
    """The task that was checked."""
    prompt: str
    """The zero-shot prompt of the first training example."""
    prompt_tokens: list[str]
    """The tokens of that prompt, as text."""
    answer_tokens: list[str]
    """The tokens of that example's answer, as text."""
    few_shot_prompt: str
    """The first of the few-shot prompts from which the task embedding is computed. It is empty if
    the task has too few examples for such a prompt."""
    echo: float
    """The test accuracy of answering with the input."""
    majority: float
    """The test accuracy of always giving the most common training answer."""
    findings: list[Finding]
    """The faults that were found, most serious first. Each has a `level` (`error`, `warning` or
    `note`), a `topic` and a `message`. An error stops a fit, and a warning makes its result
    doubtful."""

    @property
    def ok(self) -> bool:
        """Whether the findings hold no error."""
        return all(finding.level != "error" for finding in self.findings)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(getattr(self.task, split)):,} {split}" for split in SPLITS)
        case = "counts" if self.task.case_sensitive else "is ignored"
        lines = [f"{self.task.name}: {sizes}. Case {case}.", ""]
        shown = (("Few-shot prompt", self.few_shot_prompt), ("Zero-shot prompt", self.prompt))
        for title, text in shown:
            if text:
                lines += [f"{title}:", *(f"  | {line}" for line in _shortened(text)), ""]
        for title, tokens in (("Its tokens", self.prompt_tokens), ("Answer", self.answer_tokens)):
            pieces = list(map(repr, tokens))
            pieces = pieces if len(pieces) <= 80 else [*pieces[:40], "…", *pieces[-40:]]
            lines.append(f"{title} ({len(tokens)}): {' '.join(pieces)}")
        scores = (
            f"On the test split, repeating the input would score {self.echo:.1%}.\n"
            f"Always giving the most common training answer would score {self.majority:.1%}."
        )
        found = [f"{level}: {message}" for level, _, message in self.findings]
        return "\n".join([*lines, "", scores, *(found or ["No problems found."])])

    def _repr_html_(self) -> str:
        return display.preformatted(repr(self))


def check(
    model: Any,
    task: Task,
    *,
    template: TemplateLike = 1,
    seed: int = 0,
    recipe: RecipeLike | None = None,
    **options: Any,
) -> Check:
    """Return a `Check`, which shows a task as the model will see it and lists the task's faults.

        print(check("HuggingFaceTB/SmolLM2-135M", load_task("my_task.csv")))

    `model` is a loaded model, a Hugging Face name or a folder. Only its tokenizer and configuration
    are read. The other options are those of `fit`.
    """
    require_task(task)
    require_count("seed", seed, 0)
    settings = to_recipe(recipe or usual_recipe(task, options), options)
    vocabulary = vocabulary_of(load_vocabulary(model))
    settings.check_shape(*head_shape(vocabulary.config)[:2])
    prompter = Prompter(vocabulary, to_template(template))
    example = task.items("train")[0]
    prompt = prompter.text(example.input)
    few_shot = []
    if len(task.train) > settings.n_shots:
        drawn = embedding_examples(task, settings.n_prompts, settings.n_shots, seed)
        few_shot = [prompter.text(query.input, shots) for *shots, query in drawn]
    echo, majority = _trivial_scores(task)
    findings = [
        *_sizes(task, settings),
        *_inputs(task),
        *_context(task, prompter, few_shot, settings),
        *_answers(task, prompter),
    ]
    if settings.loss == "first_token" and all(finding.topic != "context" for finding in findings):
        findings += _clashes(task, prompter)
    findings += _trivial("Echoing the input", echo, 0.5)
    findings += _trivial("The majority answer", majority, 0.7)
    return Check(
        task,
        prompt,
        prompter.pieces(prompter.tokens(prompt)),
        prompter.pieces(prompter.answer_tokens(example)),
        few_shot[0] if few_shot else "",
        echo,
        majority,
        sorted(findings, key=lambda finding: ("error", "warning", "note").index(finding.level)),
    )


def check_before_fit(
    model: Any, tasks: Iterable[Task], template: Template, seed: int, recipe: Recipe
) -> None:
    """Run `check` on each task. Raise the first error that it finds, or else issue its warnings."""
    vocabulary = load_vocabulary(model)
    found = [
        (f"{task.name}: {finding.message}", finding)
        for task in tasks
        for finding in check(vocabulary, task, template=template, seed=seed, recipe=recipe).findings
    ]
    for message, finding in found:
        if finding.level == "error":
            raise (ContextError if finding.topic == "context" else TaskError)(message)
    for message, finding in found:
        if finding.level == "warning":
            warnings.warn(message, TaskWarning, stacklevel=3)


def _sizes(task: Task, recipe: Recipe) -> Iterator[Finding]:
    if len(task.train) <= recipe.n_shots:
        yield Finding(
            "error",
            "size",
            f"There are {len(task.train)} training examples, and {recipe.n_shots} shots and a "
            f"query need {recipe.n_shots + 1}. Add examples or lower n_shots.",
        )
    sizes = {split: len(getattr(task, split)) for split in SPLITS}
    if small := [f"{size} in {split}" for split, size in sizes.items() if size < _LEAST[split]]:
        message = (
            f"There are too few examples for the split: {', '.join(small)}. Give 30 or more "
            "examples in all."
        )
        yield Finding("warning" if task.train and task.valid else "error", "size", message)


def _inputs(task: Task) -> Iterator[Finding]:
    known = {x.strip() for x, _ in task.train}
    if seen := [x for x, _ in task.test if x.strip() in known]:
        outcome = "scores may be too high" if task.paper_scoring else "a fit is not tested on them"
        yield Finding(
            "warning",
            "leak",
            f"{len(seen):,} of {len(task.test):,} test inputs also occur in the training split, "
            f"such as {_quoted(seen[0])}, so {outcome}.",
        )
    first: dict[str, str] = {}
    conflicts: dict[str, str] = {}
    for x, y in (*task.train, *task.valid, *task.test):
        before = first.setdefault(x.strip(), y)
        if before is not y and _normal(task, before) != _normal(task, y):
            conflicts.setdefault(x.strip(), y)
    if conflicts:
        x, y = next(iter(conflicts.items()))
        yield Finding(
            "warning",
            "conflict",
            f"Inputs with conflicting answers were found: {len(conflicts):,}, such as "
            f"{_quoted(x)}, with {_quoted(first[x])} and {_quoted(y)}. Give each input one answer.",
        )
    if spaced := [x for x, _ in (*task.train, *task.valid, *task.test) if x != x.strip()]:
        message = (
            f"Some inputs have spaces around them: {len(spaced):,}, such as {_quoted(spaced[0])}."
        )
        yield Finding(
            "warning",
            "spaces",
            f"{message} The model sees those spaces, so strip them unless they are meant.",
        )
    if "" in first:
        yield Finding(
            "warning",
            "empty",
            f"An input is empty, and its answer is {_quoted(first[''])}. Fill in the input, or "
            "remove that example.",
        )


def _context(
    task: Task, prompter: Prompter, few_shot: list[str], recipe: Recipe
) -> Iterator[Finding]:
    """Yield an error for each kind of prompt that does not fit the model's context.

    No text has more tokens than bytes, so short inputs are not tokenized.
    """
    room = prompter.context - len(prompter.tokens(prompter.text(""))) - 2 * MAX_NEW_TOKENS
    long = []
    for split in SPLITS:
        for number, (x, _) in enumerate(getattr(task, split), start=1):
            size = len(x.encode())
            if size > room:
                long.append((size, f"{split} example {number} ({_quoted(x)})", x))
    groups = {
        "zero-shot": [
            (prompter.text(x), f"The {label}", MAX_NEW_TOKENS)
            for _, label, x in heapq.nlargest(_SAMPLE, long)
        ],
        f"{recipe.n_shots}-shot": [
            (text, f"The {recipe.n_shots}-shot prompt {i}", 1) for i, text in enumerate(few_shot, 1)
        ],
    }
    for kind, prompts in groups.items():
        faults = []
        for prompt in prompts:
            try:
                prompter.encode(*prompt)
            except ContextError as error:
                faults.append(error)
        if faults:
            message = (
                f"{kind.capitalize()} prompts run past the context ({len(faults)} of them). "
                f"{faults[0]}"
            )
            yield Finding("error", "context", message)


def _answers(task: Task, prompter: Prompter) -> Iterator[Finding]:
    places = {
        example: f"{split} example {number}"
        for split in SPLITS
        for number, example in enumerate(getattr(task, split), start=1)
        if "\n" in example.output or len(example.output.encode()) >= MAX_NEW_TOKENS
    }
    if broken := [example for example in places if "\n" in example.output.strip()]:
        yield Finding(
            "error",
            "line break",
            f"Answers with a line break were found: {len(broken):,}, such as "
            f"{_quoted(broken[0].output)} ({places[broken[0]]}). An answer is read up to the end "
            "of its line, so these cannot be scored. Put each answer on one line.",
        )
    longest = heapq.nlargest(_SAMPLE, places, key=lambda example: len(example.output.encode()))
    counts = {example: len(prompter.answer_tokens(example)) for example in longest}
    if over := [example for example, count in counts.items() if count > MAX_NEW_TOKENS]:
        worst = max(over, key=counts.__getitem__)
        count = f"at least {_SAMPLE:,}" if len(over) == _SAMPLE else f"{len(over):,}"
        handling = "answers get the room that they need, and so take longer"
        if task.paper_scoring:
            handling = "on the paper's tasks, such an answer counts as wrong"
        yield Finding(
            "warning",
            "long answer",
            f"An answer has {counts[worst]} tokens, over the usual limit of {MAX_NEW_TOKENS}: "
            f"{handling}. The answer is {_quoted(worst.output)} ({places[worst]}), the longest of "
            f"{count} over that limit.",
        )


def _clashes(task: Task, prompter: Prompter) -> Iterator[Finding]:
    examples = task.train[:_SAMPLE]
    groups = defaultdict[int, Counter[str]](Counter)
    for example in examples:
        groups[prompter.answer_tokens(example)[0]][example.output.strip()] += 1
    lost = {token: answers.total() - max(answers.values()) for token, answers in groups.items()}
    if share := sum(lost.values()) / len(examples):
        token = max(lost, key=lost.__getitem__)
        (first, _), (second, _) = groups[token].most_common(2)
        labels = 5 * sum(map(len, groups.values())) <= len(examples)  # answers recur, as labels do
        yield Finding(
            "warning" if labels or share >= 0.25 else "note",
            "first token",
            f"The first-token loss cannot tell {_quoted(first)} from {_quoted(second)}: both start "
            f"with {prompter.pieces([token])[0]!r}. With only first tokens to go by, "
            f"{share:.0%} of the training answers would be wrong. To train on all their tokens, "
            'pass recipe="tuned" (--recipe tuned) or loss="answer" (--loss answer).',
        )


def _trivial(strategy: str, score: float, most: float) -> Iterator[Finding]:
    if score >= most:
        message = (
            f"{strategy} already scores {score:.0%}, so compare any accuracy with that baseline."
        )
        yield Finding("warning", "trivial", message)


def _trivial_scores(task: Task) -> tuple[float, float]:
    ((common, _),) = Counter(y.strip() for _, y in task.train).most_common(1)
    scorers = [(Scorer.of(task, y), x) for x, y in task.test]
    echo = sum(scorer.correct(x) for scorer, x in scorers)
    majority = sum(scorer.correct(common) for scorer, _ in scorers)
    return echo / max(1, len(scorers)), majority / max(1, len(scorers))


def _normal(task: Task, answer: str) -> str:
    return answer.strip() if task.case_sensitive else answer.strip().casefold()


def _quoted(text: str) -> str:
    return repr(display.shortened(text, 40))


def _shortened(text: str) -> list[str]:
    """Return a prompt's lines for display, shortened and with control characters escaped."""
    spelled = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    lines = [display.shortened(line, 150) for line in spelled.split("\n")]
    return lines if len(lines) <= 14 else [*lines[:6], "…", *lines[-6:]]
