"""Answers to inputs that have no target: all at once, or batch by batch."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.labels import Labels
from site_interp.data.reading.inputs import Input, read_inputs
from site_interp.data.scoring import answer_of
from site_interp.data.shots import Shots, shots_from
from site_interp.data.task import Example, Task
from site_interp.data.templates import Template, TemplateLike
from site_interp.edits.checking import check_edits, template_of
from site_interp.edits.protocol import Intervention
from site_interp.engine.choosing import Chooser, LabelsLike, columns_of, labels_asked
from site_interp.engine.decoding import Decoder, line_is_complete
from site_interp.engine.jobs import running
from site_interp.errors import TaskWarning, require_count, require_flag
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
    labels: LabelsLike = False,
    probabilities: bool = False,
    demonstrations: Shots | None = None,
    n_shots: int | None = None,
    seed: int = 0,
    template: TemplateLike | None = None,
    allow_other_model: bool = False,
    token_budget: int | None = None,
    progress: bool = True,
    lines: bool = False,
    **reading: Any,
) -> Any:
    """The greedy answer to each input, in a list: the first non-empty line after its prompt.

        generate(model, ["hot", "tall"], injection)
        generate(model, ["hot", "tall"], demonstrations=task)   # 10-shot, to compare
        frame["answer"] = generate(model, frame, injection, input_column="word")

    Args:
        inputs: Strings, a table such as a DataFrame, or the `pathlib.Path` of a file. Every row
            of a table has an answer, which is empty where its input is blank.
        injection: Any edit or intervention.
        max_new_tokens: The longest answer. A warning counts those that it cut off.
        labels: Hold each answer to a closed set. True takes the injection's labels, or else those
            of the task in `demonstrations`.
        probabilities: Hold to labels, and return a DataFrame: `input`, `answer`, and a column
            `p(label)` for each label.
        demonstrations: (input, answer) pairs to put before every input. Or a task, from whose
            training split `seed` draws `n_shots`, by default 10.
        template: By default the injection's.
        lines: Take each whole line of a file as an input.
        reading: The options of `load_task` for a file or table, such as `input_column`.
    """
    require_flag("probabilities", probabilities)
    options = ReadOptions.of(reading)
    task = demonstrations if isinstance(demonstrations, Task) else None
    if labels is None or labels is False:
        labels = bool(probabilities)
    held = labels_asked(labels, injection, task)
    batches = stream_answers(
        model,
        [read_inputs(inputs, options, lines)],
        injection,
        max_new_tokens=max_new_tokens,
        labels=held,
        shots=shots_from(demonstrations, n_shots, seed, options),
        template=template,
        allow_other_model=allow_other_model,
        token_budget=token_budget,
        progress=progress,
    )
    found = list(itertools.chain.from_iterable(batches))
    if not probabilities:
        return [answer for _, answer in found]
    columns = columns_of(held)
    rows = [(x.text, answer, *(x.others[name] for name in columns)) for x, answer in found]
    return pd.DataFrame(rows, columns=["input", "answer", *columns])


def stream_answers(
    model: TransformerBridge,
    arrivals: Iterable[list[Input]],
    injection: Intervention | None,
    *,
    max_new_tokens: int,
    labels: Labels,
    shots: Sequence[Example],
    template: TemplateLike | None,
    allow_other_model: bool,
    token_budget: int | None,
    progress: bool,
) -> Iterator[list[tuple[Input, str]]]:
    """Inputs with their answers, in order and in batches. Each arrival is checked whole first.

    With `labels`, their probabilities are added to each input's other columns.
    """
    require_count("max_new_tokens", max_new_tokens)
    with running(model, token_budget):
        check_edits([injection], model, allow_other_model)
    prompter = Prompter(model, template_of([injection], template) or Template())
    decoder = Decoder(model, prompter, [injection], max_new_tokens)
    chooser = Chooser(prompter, labels) if labels else None
    room = chooser.longest if chooser else max_new_tokens
    done = cut = 0

    def prompt(given: Input, item: int) -> Tokens:
        return prompter.encode(prompter.text(given.text, shots), f"Input {item + 1}", room)

    total = sum(map(len, arrivals)) if isinstance(arrivals, list) else None
    with progress_bar("Generating", total, "item", show=progress) as bar:
        for inputs in arrivals:
            for item, given in enumerate(inputs[_BATCH:], start=done + _BATCH):
                if not given.blank:
                    prompt(given, item)
            for start in range(0, len(inputs), _BATCH):
                batch = inputs[start : start + _BATCH]
                prompts = {i: prompt(x, done + i) for i, x in enumerate(batch) if not x.blank}
                with running(model, token_budget):
                    if chooser:
                        table = chooser.choose(model, list(prompts.values()), injection)
                        answered = _with_labels(batch, table.set_axis(list(prompts)))
                    else:
                        answers = decoder.decode(prompts)
                        cut += sum(
                            answer.length == max_new_tokens and not line_is_complete(answer)
                            for answer in answers
                        )
                        texts = {answer.item: answer_of(answer.text) for answer in answers}
                        answered = [(x, texts.get(i, "")) for i, x in enumerate(batch)]
                done += len(batch)
                bar.update(len(batch))
                yield answered
    if cut:
        warnings.warn(
            f"{cut:,} of {done:,} answers had not ended after {max_new_tokens} tokens, and were "
            "cut there. Raise max_new_tokens (--max-new-tokens) if they are meant to be longer.",
            TaskWarning,
            stacklevel=3,
        )


def _with_labels(batch: list[Input], table: pd.DataFrame) -> list[tuple[Input, str]]:
    """The table has a row for each input that is not blank, by its place in the batch."""
    rows = table.to_dict("index")
    answered = []
    for i, given in enumerate(batch):
        row = rows.get(i) or dict.fromkeys(table.columns)
        answer = row.pop("answer") or ""
        answered.append((given._replace(others={**given.others, **row}), answer))
    return answered
