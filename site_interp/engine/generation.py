"""Answers to inputs that have no target: all at once, or batch by batch."""

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.reading.inputs import Input, read_inputs
from site_interp.data.scoring import answer_of
from site_interp.data.templates import Template, TemplateLike
from site_interp.edits.checking import check_edits, template_of
from site_interp.edits.protocol import Intervention
from site_interp.engine.decoding import Decoder, line_is_complete
from site_interp.engine.jobs import running
from site_interp.errors import TaskWarning, require_count
from site_interp.models.tokens import Prompter, Tokens
from site_interp.progress import progress_bar
from site_interp.settings.reading import ReadOptions
from site_interp.settings.recipe import MAX_NEW_TOKENS

_BATCH = 256


def generate(
    model: TransformerBridge,
    inputs: Iterable[Any] | os.PathLike[str],
    injection: Intervention | None = None,
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    template: TemplateLike | None = None,
    allow_other_model: bool = False,
    token_budget: int | None = None,
    progress: bool = True,
    lines: bool = False,
    **reading: Any,
) -> list[str]:
    """The greedy answer to each input: the first non-empty line after its zero-shot prompt.

        generate(model, ["hot", "tall"], injection)
        frame["answer"] = generate(model, frame, injection, input_column="word")

    Args:
        inputs: Strings, a table such as a DataFrame, or the `pathlib.Path` of a file. Every row
            of a table has an answer, which is empty where its input is blank.
        injection: Any edit or intervention.
        max_new_tokens: The longest answer. A warning counts those that it cut off.
        template: By default the injection's.
        lines: Take each whole line of a file as an input.
        reading: The options of `load_task` for a file or table, such as `input_column`.
    """
    found = stream_answers(
        model,
        [read_inputs(inputs, ReadOptions.of(reading), lines)],
        injection,
        max_new_tokens,
        template,
        allow_other_model,
        token_budget,
        progress,
    )
    return [answer for batch in found for _, answer in batch]


def stream_answers(
    model: TransformerBridge,
    arrivals: Iterable[list[Input]],
    injection: Intervention | None,
    max_new_tokens: int,
    template: TemplateLike | None,
    allow_other_model: bool,
    token_budget: int | None,
    progress: bool,
) -> Iterator[list[tuple[Input, str]]]:
    """Inputs with their answers, in order and in batches. Each arrival is checked whole first."""
    require_count("max_new_tokens", max_new_tokens)
    with running(model, token_budget):
        check_edits([injection], model, allow_other_model)
    prompter = Prompter(model, template_of([injection], template) or Template())
    decoder = Decoder(model, prompter, [injection], max_new_tokens)
    done = cut = 0

    def prompt(given: Input, item: int) -> Tokens:
        return prompter.encode(prompter.text(given.text), f"Input {item + 1}", max_new_tokens)

    total = sum(map(len, arrivals)) if isinstance(arrivals, list) else None
    with progress_bar("Generating", total, "item", show=progress) as bar:
        for inputs in arrivals:
            for item, given in enumerate(inputs[_BATCH:], start=done + _BATCH):
                if not given.blank:
                    prompt(given, item)
            for batch in (
                inputs[start : start + _BATCH] for start in range(0, len(inputs), _BATCH)
            ):
                prompts = {i: prompt(x, done + i) for i, x in enumerate(batch) if not x.blank}
                with running(model, token_budget):
                    answers = {answer.item: answer for answer in decoder.decode(prompts)}
                full = (answer for answer in answers.values() if answer.length == max_new_tokens)
                cut += sum(not line_is_complete(answer) for answer in full)
                done += len(batch)
                bar.update(len(batch))
                yield [
                    (x, "" if x.blank else answer_of(answers[i].text)) for i, x in enumerate(batch)
                ]
    if cut:
        warnings.warn(
            f"{cut:,} of {done:,} answers had not ended after {max_new_tokens} tokens, and were "
            "cut there. Raise max_new_tokens (--max-new-tokens) if they are meant to be longer.",
            TaskWarning,
            stacklevel=3,
        )
