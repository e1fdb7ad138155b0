"""Prompt templates: the paper's five, and the user's own."""

import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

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
    with whatever the checkpoint's own tokenizer adds.
    """

    pair: str = PAPER_TEMPLATES[1]
    _: KW_ONLY
    bos: bool | None = None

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

    @property
    def _parts(self) -> list[str]:
        return re.split(r"\{[xy]\}", self.pair)

    @property
    def gap(self) -> str:
        """The spaces before `{y}`. They belong to the answer, not to the query."""
        between = self._parts[1]
        return between[len(between.rstrip(" ")) :]

    def query(self, text: str) -> str:
        """The zero-shot prompt for an input."""
        before, between, _ = self._parts
        return before + text + between.rstrip(" ")

    def prompt(
        self,
        text: str,
        demonstrations: Iterable[Example] = (),
        *,
        written: Callable[[str], str] | None = None,
    ) -> str:
        """Demonstrations, then the query. `written` gives an answer as it follows its query."""
        after = self._parts[2]
        written = written or (lambda answer: self.gap + answer.strip())
        shots = (self.query(x) + written(y) + after for x, y in demonstrations)
        return "".join(shots) + self.query(text)


TemplateLike = Template | int | str


def to_template(template: TemplateLike) -> Template:
    """Accept a `Template`, one of the paper's numbers, or a pattern."""
    if isinstance(template, Template):
        return template
    numbered = {str(number): pair for number, pair in PAPER_TEMPLATES.items()}
    return Template(numbered.get(str(template), template))  # type: ignore[arg-type]
