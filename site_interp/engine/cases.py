"""Pairs, or a task in their place, as tokens that are lined up.

Every run of tokens that the two share is lined up, and each stretch that differs from its end.
Prompts of one length are lined up by position. The exception is where stretches were replaced by
longer and by shorter ones, and the lengths only happen to come out the same.
"""

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from site_interp.data.pairs import Pair, Pairs, each_of
from site_interp.data.prompts import demonstrations, without_replacement
from site_interp.data.reading.pairs import load_pairs
from site_interp.data.task import Example, Task
from site_interp.errors import TaskError
from site_interp.models.tokens import (
    NoScoredToken,
    Prompter,
    Scored,
    Tokens,
    common_length,
    scored_tokens,
    shared_start,
    up_to_scored,
)

TASK_ITEMS = 50

Partners = tuple[tuple[int, int], ...]
"""Places in the clean and the corrupt prompt. Tokens that are not listed have no partner."""


class Case(NamedTuple):
    """A pair as tokens."""

    pair: Pair
    clean: Tokens
    corrupt: Tokens
    """The clean prompt again, where the pair has no corrupt one."""
    partners: Partners
    answers: Tokens
    """The token that is read, of each answer."""
    wrongs: Tokens
    given: int = 0
    """Of a task's item: so many of the prompts' last tokens are the start of its answer."""
    marks: tuple[Sequence[int], ...] = ()
    """Where scores are by position: the tokens at each, in the prompt that is changed."""

    @property
    def shared_length(self) -> int:
        """Of both prompts' start. It ends before the token where an edit begins to act."""
        end = -1 - self.given
        return common_length([self.clean[:end], self.corrupt[:end]])


def as_pairs(source: Any, prompter: Prompter, limit: int | None, n_shots: int, seed: int) -> Pairs:
    """A task gives its validation items. With shots, the corrupt prompt has their answers moved."""
    if not isinstance(source, Task):
        return load_pairs(source)[:limit]
    rows = []
    for number, (x, y) in enumerate(source.items("valid", limit or TASK_ITEMS)):
        shots = demonstrations(source, n_shots, seed, number)
        order = without_replacement(len(shots), len(shots), seed, f"pairs/{number}")
        donors = dict(zip(order, order[1:] + order[:1], strict=True))  # no shot keeps its own
        moved = [Example(shot.input, shots[donors[i]].output) for i, shot in enumerate(shots)]
        corrupt = prompter.text(x, moved) if shots else None
        rows.append(Pair(prompter.text(x, shots), corrupt, prompter.written(y)))
    places = tuple(f"valid example {i + 1}" for i in range(len(rows)))
    return Pairs(source.name, tuple(rows), places, space=False)


def encoded(pairs: Pairs, prompter: Prompter, needs_wrong: bool) -> list[Case]:
    """Where no token tells answer from wrong answer, a metric that `needs_wrong` is refused."""
    cases = []
    faults = {}
    words = _shared_words(pairs)

    def case_of(pair: Pair, label: str) -> Case:
        try:
            moved = _with_words_moved(pairs, pair, words)
            return _case(pairs, moved, prompter, label)._replace(pair=pair)
        except NoScoredToken:
            if needs_wrong:
                raise
            return _case(pairs, pair._replace(wrong=None), prompter, label)

    for number, pair in enumerate(pairs):
        label = f"{pairs.name}, {pairs.places[number]}"
        try:
            cases.append(case_of(pair, label))
        except NoScoredToken as fault:
            faults[number] = fault
    if faults:
        first = min(faults)
        raise TaskError(
            f"{pairs.name}: the answers cannot be scored by one token in "
            f"{pairs.named(list(faults))}. In {pairs.places[first]}, {faults[first]} Reword or "
            "leave out those pairs."
        )
    return cases


def encoded_items(task: Task, pairs: Pairs, prompter: Prompter) -> list[Case]:
    """The pairs of `as_pairs`, read past the tokens that all training answers start with."""
    shared = shared_start(prompter, task)
    cases = []
    for pair, place, example in zip(pairs, pairs.places, task.valid, strict=False):
        *lead, answer = up_to_scored(prompter, example, shared)
        label = f"{task.name}, {place}"
        clean, corrupt = (
            prompter.encode(text, label, len(lead) + 1) + tuple(lead)
            for text in (pair.clean, pair.corrupt or pair.clean)
        )
        partners = partners_of(clean, corrupt)
        cases.append(Case(pair, clean, corrupt, partners, (answer,), (), len(lead)))
    return cases


def _shared_words(pairs: Pairs) -> str:
    """Without wrong answers, the whole words that all answers start with, as `class A` does."""
    answers = {pair.answer for pair in pairs}
    if pairs[0].wrong is not None or not all(isinstance(answer, str) for answer in answers):
        return ""
    split = [str(answer).lstrip(" ").split(" ") for answer in answers]
    count = common_length([words[:-1] for words in split]) if len(split) > 1 else 0
    return " ".join(split[0][:count])


def _with_words_moved(pairs: Pairs, pair: Pair, words: str) -> Pair:
    """From the answer's start to the prompts' ends."""
    if not words:
        return pair
    start, rest = str(pair.answer).split(words, 1)
    clean, corrupt = (text and text + pairs.joined(text, start + words) for text in pair[:2])
    return Pair(str(clean), corrupt, rest)


def _case(pairs: Pairs, pair: Pair, prompter: Prompter, label: str) -> Case:
    def encode(prompt: str, side: str) -> tuple[Tokens, Scored]:
        name = f"{label}: the {side} prompt"
        prompter.encode(prompt, name)  # one past the context is refused before it is cut up
        scored = _scored(pairs, pair, prompt, prompter, label)
        return prompter.encode(scored.prompt, name, len(scored.lead) + 1) + scored.lead, scored

    clean, scored = encode(pair.clean, "clean")
    corrupt = clean if pair.corrupt is None else encode(pair.corrupt, "corrupt")[0]
    return Case(pair, clean, corrupt, partners_of(clean, corrupt), scored.answers, scored.wrongs)


def _scored(pairs: Pairs, pair: Pair, prompt: str, prompter: Prompter, label: str) -> Scored:
    answers = each_of(pair.answer)
    wrongs = each_of(pair.wrong)
    if pairs.has_token_ids:
        return _scored_ids(
            prompter, prompt, tuple(map(int, answers)), tuple(map(int, wrongs)), label
        )
    texts = [pairs.joined(prompt, str(answer)) for answer in (*answers, *wrongs)]
    return scored_tokens(prompter, prompt, texts[: len(answers)], texts[len(answers) :])


def _scored_ids(
    prompter: Prompter, prompt: str, answers: Tokens, wrongs: Tokens, label: str
) -> Scored:
    if (highest := max(*answers, *wrongs, 0)) >= len(prompter.tokenizer):
        raise TaskError(
            f"{label} has the token id {highest}, and this model has {len(prompter.tokenizer):,} "
            "tokens. Give the model whose tokenizer made the ids."
        )
    if set(answers) & set(wrongs):
        raise NoScoredToken("an answer is also a wrong answer.")
    brings_its_space = " " in prompter.decode(answers[:1] * 2)  # some drop it at a text's start
    return Scored(prompt.removesuffix(" ") if brings_its_space else prompt, (), answers, wrongs)


def chunks(cases: Sequence[Case], tokens: int, most: int = 128) -> list[list[Case]]:
    """Runs of cases, in order, with about so many tokens each. One that is larger goes alone."""
    found: list[list[Case]] = []
    size = tokens
    for case in cases:
        length = max(len(case.clean), len(case.corrupt))
        if size + length > tokens or len(found[-1]) == most:
            found.append([])
            size = 0
        found[-1].append(case)
        size += length
    return found


def partners_of(clean: Tokens, corrupt: Tokens) -> Partners:
    """The last tokens are always partners, since the answer is read there."""
    start = common_length([clean[:-1], corrupt[:-1]])
    end = common_length([clean[start:-1][::-1], corrupt[start:-1][::-1]]) + 1
    matcher = difflib.SequenceMatcher(None, clean[start:-end], corrupt[start:-end], autojunk=False)
    partners = [(place, place) for place in range(start)]
    unmatched = 0
    only_replaces = True
    for kind, clean_from, clean_to, corrupt_from, corrupt_to in matcher.get_opcodes():
        lengths = (clean_to - clean_from, corrupt_to - corrupt_from)
        if kind != "equal":
            unmatched += max(lengths)
            only_replaces &= kind == "replace"
        for back in range(min(lengths), 0, -1):
            partners.append((start + clean_to - back, start + corrupt_to - back))
    partners += [(len(clean) - back, len(corrupt) - back) for back in range(end, 0, -1)]
    if len(clean) == len(corrupt):
        differing = sum(a != b for a, b in zip(clean[:-1], corrupt[:-1], strict=True))
        if differing <= unmatched or not only_replaces:
            return tuple((place, place) for place in range(len(clean)))
    return tuple(partners)
