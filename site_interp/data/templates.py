"""Prompt templates: the paper's five, and the user's own."""

import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from site_interp.data.task import Example
from site_interp.errors import OptionError

PAPER_TEMPLATES = {
    1: "Q: {x}\nA: {y}\n\n",
    2: "question: {x}\nanswer: {y}\n\n",
    3: "A: {x}\nB: {y}\n\n",
    4: " {x}  -> {y}\n\n",
    5: "input: {x} output: {y}\n",
}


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

    @property
    def _parts(self) -> list[str]:
        return re.split(r"\{[xy]\}", self.pair)

    @property
    def gap(self) -> str:
        """The spaces before `{y}`. They belong to the answer, not to the query."""
        between = self._turns[1] if self.chat else self._parts[1]
        return between[len(between.rstrip(" ")) :]

    def query(self, text: str, *, tokenizer: Any = None) -> str:
        """The zero-shot prompt for an input. A chat template needs the model's `tokenizer`."""
        return self.prompt(text, tokenizer=tokenizer)

    def prompt(
        self,
        text: str,
        demonstrations: Iterable[Example] = (),
        *,
        written: Callable[[str], str] | None = None,
        tokenizer: Any = None,
    ) -> str:
        """Demonstrations, then the query. `written` gives an answer as it follows its query."""
        before, between, after = self._parts
        written = written or (lambda answer: self.gap + answer.strip())
        opening = self.instruction
        opening += "\n\n" if opening and not opening.endswith("\n") else ""
        if not self.chat:
            between = between.rstrip(" ")
            shots = (before + x + between + written(y) + after for x, y in demonstrations)
            return opening + "".join(shots) + before + text + between
        closing, start = self._turns[0], self._turns[1].rstrip(" ")
        turns = [t for x, y in demonstrations for t in (before + x + closing, start + written(y))]
        turns.append(before + text + closing)
        turns[0] = opening + turns[0]
        return _conversation(turns, tokenizer) + start

    @property
    def _turns(self) -> tuple[str, str]:
        """What the user says after `{x}`, and the assistant before `{y}`."""
        closing, _, start = self._parts[1].rpartition("\n")
        return closing.rstrip(), start.lstrip()


def _conversation(turns: list[str], tokenizer: Any) -> str:
    if tokenizer is None:
        raise OptionError("A chat template needs the model's tokenizer: pass tokenizer=.")
    if not getattr(tokenizer, "chat_template", None):
        raise OptionError(
            "chat is on, but this model has no chat template. Use its instruct version."
        )
    roles = ("user", "assistant")
    return tokenizer.apply_chat_template(
        [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)],
        tokenize=False,
        add_generation_prompt=True,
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
