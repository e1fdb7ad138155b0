"""Which tokens a position stands for in each pair. A position is a number, or a name."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral

from site_interp.attribution.batch import Experiment
from site_interp.data.pairs import Pairs
from site_interp.data.reading.text import listed, option
from site_interp.errors import OptionError, TaskError
from site_interp.models.tokens import Prompter, Tokens, common_length

Position = tuple[int | str, str]
"""Its number or name, and the first pair's text there."""


def with_marks(
    experiment: Experiment, pairs: Pairs, prompter: Prompter, by_name: bool
) -> tuple[Experiment, list[Position]]:
    """The experiment, in which each case knows its tokens at each of the positions."""
    first = experiment.cases[0].clean
    sides = ("clean", "corrupt") if experiment.ablation == "resample" else ("clean",)
    lengths = [{len(getattr(case, side)) for side in sides} for case in experiment.cases]
    others = [i for i, found in enumerate(lengths) if found != {len(first)}]
    if not (others or by_name):
        each = tuple([place] for place in range(len(first)))
        cases = [case._replace(marks=each) for case in experiment.cases]
        return dataclasses.replace(experiment, cases=cases), list(enumerate(prompter.pieces(first)))
    if by_name and not any(pairs.positions):
        raise OptionError(f"{pairs.name} names no positions. Give {option('positions')}.")
    if not any(pairs.positions):
        raise OptionError(
            f"Scores by position need prompts of one length, or names in {option('positions')}. "
            f"The first has {len(first)} tokens, and there is another length in "
            f"{pairs.named(others)}."
        )
    names = pairs.position_names
    cases = []
    for number, case in enumerate(experiment.cases):
        marks = [named_tokens(name, pairs, number, case.clean, prompter) for name in names]
        if experiment.base == "corrupt":
            marks = [[there for here, there in case.partners if here in mark] for mark in marks]
        cases.append(case._replace(marks=tuple(marks)))
    shown = [named_tokens(name, pairs, 0, first, prompter) for name in names]
    texts = ["".join(prompter.pieces(first[i] for i in mark)) for mark in shown]
    return dataclasses.replace(experiment, cases=cases), list(zip(names, texts, strict=True))


def named_tokens(
    name: str, pairs: Pairs, number: int, prompt: Tokens, prompter: Prompter
) -> Sequence[int]:
    """The places, in one pair's clean prompt, of all the tokens that hold a part of that word."""
    if name not in pairs.position_names:
        raise OptionError(f"{pairs.name} names {listed(pairs.position_names)}, not {name!r:.40}.")
    if name == "END":
        return [len(prompt) - 1]
    at = pairs.positions[number][name]
    if isinstance(at, slice):
        text = pairs[number].clean
        before = prompter.tokens(text[: at.start].rstrip(" "))
        through = prompter.tokens(text[: at.stop])
        whole = common_length([through, prompt])
        end = whole if whole == len(through) else whole + 1  # its end may merge with what follows
        first = min(common_length([before, prompt]), end - 1)
        while first < end - 1 and prompter.pieces([prompt[first]])[0].isspace():
            first += 1
        return range(first, min(end, len(prompt)))
    places = range(len(prompter.leading), len(prompt))
    last = {key.upper(): place for key, place in pairs.positions[number].items()}.get("END")
    if isinstance(last, int) and last not in (-1, len(places) - 1):
        raise TaskError(
            f"{pairs.name}, {pairs.places[number]}: its end is token {last}, but this model reads "
            f"{len(places)} tokens. The positions were counted with another tokenizer."
        )
    if not -len(places) <= at < len(places):
        raise TaskError(
            f"{pairs.name}, {pairs.places[number]}: {name} is token {at}, but the prompt has only "
            f"{len(places)}."
        )
    return [places[at]]


def token_at(
    position: str | int, pairs: Pairs, number: int, prompt: Tokens, prompter: Prompter
) -> int:
    """The place of that token, or of a named word's last."""
    if isinstance(position, str):
        return named_tokens(position, pairs, number, prompt, prompter)[-1]
    if not (isinstance(position, Integral) and -len(prompt) <= position < len(prompt)):
        raise OptionError(f"position is {position!r:.40}, but the prompt has {len(prompt)} tokens.")
    return position
