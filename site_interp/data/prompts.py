"""Prompts: the template that writes their examples, and which examples a seed picks.

Every draw has a stream of its own, named by the seed, its purpose and its number. So a fit does not
depend on what it is batched with, global random state is never touched, and draws nest: the prompts
for M=5 are the first of those for M=50, and a 10-shot prompt starts like its 100-shot sibling.
Only `Random.random` is used, the one method that Python keeps the same across versions.
"""

import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from site_interp.data.parts import Piece, common_length
from site_interp.data.task import Example, Task, as_text
from site_interp.errors import OptionError, TaskError

PAPER_TEMPLATES = {
    1: "Q: {x}\nA: {y}\n\n",
    2: "question: {x}\nanswer: {y}\n\n",
    3: "A: {x}\nB: {y}\n\n",
    4: " {x}  -> {y}\n\n",
    5: "input: {x} output: {y}\n",
}
# These mark places in a prompt. No real text holds them.
_ANSWER_MARK = "answer5f0c7be1d24a4c39"
_INPUT_MARK = "input5f0c7be1d24a4c39"


@dataclass(frozen=True)
class Template:
    """How one input `{x}` and its output `{y}` are written. Any other brace is plain text.

        Template("English: {x}\\nFrench: {y}\\n\\n")

    `bos` says whether prompts start with the beginning-of-sequence token. By default they start
    with whatever the checkpoint's own tokenizer adds. `instruction` comes first in every prompt.

    With `chat`, each pair is a turn of the model's chat template. The user says everything up to
    the last line break between `{x}` and `{y}`, or up to `{x}` if there is none, and the assistant
    starts with the rest. So `Template("{x}\\n{y}\\n", chat=True)` is a bare conversation.
    """

    pair: str = PAPER_TEMPLATES[1]
    _: KW_ONLY
    bos: bool | None = None
    instruction: str = ""
    chat: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.pair, str) or re.findall(r"\{[xy]\}", self.pair) != ["{x}", "{y}"]:
            raise OptionError(
                f"A template is a number from 1 to 5, or text with one {{x}} and then one {{y}}; "
                f"got {self.pair!r}."
            )
        if not self._parts[2].lstrip(" ").startswith(("\n", "\r\n")):
            raise OptionError(
                f"The template {self.pair!r} needs a line break right after {{y}}, because an "
                "answer is read up to the end of its line."
            )
        if not (self.bos is None or isinstance(self.bos, bool)):
            raise OptionError(f"bos must be True, False or None, not {self.bos!r}.")
        if not isinstance(self.instruction, str) or not isinstance(self.chat, bool):
            raise OptionError("instruction must be text, and chat True or False.")
        as_text(self.pair + self.instruction, "The template", "text")

    @property
    def _parts(self) -> list[str]:
        return re.split(r"\{[xy]\}", self.pair)

    @property
    def gap(self) -> str:
        """The spaces before `{y}`. They belong to the answer, not to the query."""
        return _last_spaces(self._turns[1] if self.chat else self._parts[1])

    def gap_for(self, tokenizer: Any) -> str:
        """Return `gap`, with any spaces that the chat template puts before an answer."""
        return _last_spaces(self._chat_parts(["a"], tokenizer)[0]) if self.chat else self.gap

    def query(self, text: str, *, tokenizer: Any = None) -> str:
        """Return an input's zero-shot prompt. A chat template needs the model's `tokenizer`."""
        return self.prompt(text, tokenizer=tokenizer)

    def prompt(
        self,
        text: str,
        demonstrations: Iterable[Example] = (),
        *,
        written: Callable[[str], str] | None = None,
        tokenizer: Any = None,
    ) -> str:
        """Write the demonstrations and then the query. `written` spaces each answer, if given."""
        shots = list(demonstrations)
        parts = self._questions([*(x for x, _ in shots), text], tokenizer)
        gap = self.gap if written or not shots else self.gap_for(tokenizer)
        answers = [written(y) if written else gap + y.strip() for _, y in shots]
        return "".join(part + y for part, y in zip(parts, [*answers, ""], strict=True))

    def _questions(self, inputs: list[str], tokenizer: Any) -> list[str]:
        """Return the text that comes before each input's answer."""
        if self.chat:
            return [part.rstrip(" ") for part in self._chat_parts(inputs, tokenizer)]
        before, between, after = self._parts
        first, *later = [before + x + between.rstrip(" ") for x in inputs]
        return [self._opening + first, *(after + query for query in later)]

    @property
    def _opening(self) -> str:
        needs_break = self.instruction and not self.instruction.endswith("\n")
        return self.instruction + ("\n\n" if needs_break else "")

    def _chat_parts(self, inputs: list[str], tokenizer: Any) -> list[str]:
        """Return the text before each input's answer, cut out of a finished conversation.

        A chat template's own prompt for the next turn may differ from how it starts a finished one.
        """
        closing, start = self._turns
        messages = []
        for x in inputs:
            messages.append({"role": "user", "content": self._parts[0] + x + closing})
            messages.append({"role": "assistant", "content": start + _ANSWER_MARK})
        messages[0]["content"] = self._opening + messages[0]["content"]
        *parts, _ = _conversation(messages, tokenizer).split(_ANSWER_MARK)
        if len(parts) != len(inputs):
            raise OptionError("This chat template does not write each of the assistant's answers.")
        return parts

    @property
    def _turns(self) -> tuple[str, str]:
        """What the user says after `{x}`, and the assistant before `{y}`."""
        closing, _, start = self._parts[1].rpartition("\n")
        return closing.rstrip(), start.lstrip()


def prompt_pieces(
    template: Template, inputs: list[str], answers: list[str], tokenizer: Any
) -> list[Piece]:
    """Cut a prompt into the pieces that it is built from. The last of the `inputs` is the query.

    A chat template may trim or escape what it is given. So the prompt is also written with a mark
    in place of the inputs, and of the instruction, and the text around those marks is the template.
    """
    questions = template._questions(inputs, tokenizer)
    marked = template._questions([_INPUT_MARK] * len(inputs), tokenizer)
    pieces = []
    for number, question in enumerate(questions):
        before, given, after = _cut_at_mark(question, marked[number])
        if number == 0:
            with_mark = replace(template, instruction=_INPUT_MARK)._questions(["a"], tokenizer)[0]
            opening = with_mark.partition(_INPUT_MARK)[0]
            pieces += _opening_pieces(before, opening, template.instruction)
        else:
            pieces.append(Piece("template", before))
        is_query = number == len(answers)
        pieces += [Piece("query" if is_query else "inputs", given), Piece("template", after)]
        if not is_query:
            pieces.append(Piece("answers", answers[number]))
    return pieces


def _cut_at_mark(text: str, marked: str) -> tuple[str, str, str]:
    """Cut a text into what comes before the mark's place, what stands there, and what follows."""
    before, _, after = marked.partition(_INPUT_MARK)
    start = common_length([text, before])
    end = len(text) - common_length([text[start:][::-1], after[::-1]])
    return text[:start], text[start:end], text[end:]


def _opening_pieces(text: str, before_instruction: str, instruction: str) -> list[Piece]:
    """Cut the text before the first input into the instruction and the template around it."""
    start = common_length([text, before_instruction])
    said = instruction.strip()
    end = text.find(said, start) + len(said) if said in text[start:] else start
    return [
        Piece("template", text[:start]),
        Piece("instruction", text[start:end]),
        Piece("template", text[end:]),
    ]


def _last_spaces(text: str) -> str:
    return text[len(text.rstrip(" ")) :]


def _conversation(messages: list[dict[str, str]], tokenizer: Any) -> str:
    if tokenizer is None:
        raise OptionError("A chat template needs the model's tokenizer: pass tokenizer=.")
    if not getattr(tokenizer, "chat_template", None):
        raise OptionError(
            "chat is on, but this model has no chat template. Use its instruct version."
        )
    return tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        enable_thinking=False,  # Qwen3 would reason before it answers
        date_string="26 Jul 2024",  # Llama 3.2 would write today's
    )


TemplateLike = Template | int | str


def to_template(template: TemplateLike) -> Template:
    """Accept a `Template`, one of the paper's numbers, or a pattern."""
    if isinstance(template, Template):
        return template
    numbered = {str(number): pair for number, pair in PAPER_TEMPLATES.items()}
    return Template(numbered.get(str(template), template))  # type: ignore[arg-type]


def _stream(seed: int, purpose: str) -> random.Random:
    return random.Random(f"{int(seed)}/{purpose}")


def without_replacement(size: int, count: int, seed: int, purpose: str) -> list[int]:
    """Return the first `count` entries of a random permutation of `range(size)`."""
    stream = _stream(seed, purpose)
    moved: dict[int, int] = {}
    drawn = []
    for i in range(count):
        j = i + int(stream.random() * (size - i))
        drawn.append(moved.get(j, j))
        moved[j] = moved.get(i, i)
    return drawn


def embedding_examples(task: Task, n_prompts: int, n_shots: int, seed: int) -> list[list[Example]]:
    """Return, for each prompt of an embedding, its demonstrations and then its query."""
    need = f"a {n_shots}-shot prompt and its query need {n_shots + 1}"
    return [_draw(task, n_shots + 1, seed, f"embedding/{m}", need) for m in range(n_prompts)]


def demonstrations(task: Task, n_shots: int, seed: int, number: int) -> list[Example]:
    """Return the few-shot baseline's demonstration set with this `number`."""
    return training_sample(task, n_shots, seed, f"baseline/{number}")


def training_sample(task: Task, n_shots: int, seed: int, purpose: str) -> list[Example]:
    return _draw(task, n_shots, seed, purpose, f"{n_shots} shots need {n_shots}")


def uniforms(count: int, seed: int, purpose: str) -> list[float]:
    stream = _stream(seed, purpose)
    return [stream.random() for _ in range(count)]


def training_draws(sizes: list[int], seed: int) -> Iterator[tuple[int, int]]:
    """Yield (task, example) indices without end. Each draw picks a task, and then an example.

    Both are drawn uniformly and with replacement.
    """
    tasks = _stream(seed, "tasks")
    examples = _stream(seed, "training")
    while True:
        task = int(tasks.random() * len(sizes))
        yield task, int(examples.random() * sizes[task])


def _draw(task: Task, count: int, seed: int, purpose: str, need: str) -> list[Example]:
    if count > len(task.train):
        raise TaskError(
            f"{task.name} has {len(task.train)} training examples, but {need}. "
            "Add examples or lower n_shots."
        )
    return [task.train[i] for i in without_replacement(len(task.train), count, seed, purpose)]


def shuffled_train(task: Task, seed: int, purpose: str) -> Task:
    """Return the task with its training examples in random order.

    The first examples of a sorted file would all be alike.
    """
    order = without_replacement(len(task.train), len(task.train), seed, purpose)
    return replace(task, train=tuple(task.train[i] for i in order))
