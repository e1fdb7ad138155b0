"""Answers to inputs that have no target: all at once, or batch by batch."""

import warnings
from collections.abc import Iterable, Iterator

from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.recipe import MAX_NEW_TOKENS, TOKEN_BUDGET
from site_interp.data.scoring import answer_of
from site_interp.data.templates import TemplateLike
from site_interp.engine.decoding import Decoder, line_is_complete
from site_interp.engine.support import running
from site_interp.engine.tokens import Prompter, Tokens
from site_interp.engine.variants import of_intervention, template_of
from site_interp.errors import OptionError, TaskWarning, require_count
from site_interp.interventions.protocol import Intervention
from site_interp.progress import progress_bar

_BATCH = 256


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

    It warns if answers were cut off by `max_new_tokens`.
    """
    texts = list(inputs)
    if isinstance(inputs, str) or not all(isinstance(text, str) for text in texts):
        raise OptionError("inputs must be a list of strings.")
    found = stream_answers(
        model,
        [texts],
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
    arrivals: Iterable[list[str]],
    injection: Intervention | None,
    max_new_tokens: int,
    template: TemplateLike | None,
    allow_other_model: bool,
    token_budget: int,
    progress: bool,
) -> Iterator[list[tuple[str, str]]]:
    """Inputs with their answers, in order and in batches. Each arrival is checked whole first."""
    require_count("max_new_tokens", max_new_tokens)
    with running(model, token_budget):
        variants = of_intervention(model, injection, allow_other_model)
    prompter = Prompter(model, template_of(injection, template))
    decoder = Decoder(model, prompter, variants, line_is_complete, max_new_tokens, token_budget)
    done = cut = 0

    def prompt(text: str, item: int) -> Tokens:
        return prompter.encode(prompter.text(text), f"Input {item + 1}", max_new_tokens)

    total = sum(map(len, arrivals)) if isinstance(arrivals, list) else None
    with progress_bar("Generating", total, progress, "item") as bar:
        for texts in arrivals:
            for item, text in enumerate(texts[_BATCH:], start=done + _BATCH):
                prompt(text, item)
            for batch in (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)):
                prompts = {i: prompt(text, done + i) for i, text in enumerate(batch)}
                with running(model, token_budget):
                    rows = {row.prompt: row for some in decoder.decode(prompts) for row in some}
                full = (row for row in rows.values() if len(row.tokens) == max_new_tokens)
                cut += sum(not line_is_complete(row) for row in full)
                done += len(batch)
                bar.update(len(batch))
                yield [(text, answer_of(rows[i].text)) for i, text in enumerate(batch)]
    if cut:
        warnings.warn(
            f"{cut:,} of {done:,} answers had not ended after {max_new_tokens} tokens, and were "
            "cut there. Raise max_new_tokens (--max-new-tokens) if they are meant to be longer.",
            TaskWarning,
            stacklevel=3,
        )
