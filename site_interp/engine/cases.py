"""A pair of prompts as tokens that are lined up. `task_cases.py` makes such cases of a task."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from site_interp.data.pairs import Pair, Pairs, Prompt, RandomTokens, TokenId, each_of, mentions_in
from site_interp.data.parts import END, LineUp, Marks, common_length, line_up_pair
from site_interp.data.prompts import without_replacement
from site_interp.errors import TaskError
from site_interp.models.scored_tokens import (
    NoScoredToken,
    Scored,
    cut_answers,
    scored_tokens,
    shared_bytes,
)
from site_interp.models.tokens import Prompter, Tokens

Endings = tuple[tuple[Tokens, float], ...]
"""Whole answers, each with the weight of its log-probability in the metric."""


class Case(NamedTuple):
    """A pair as tokens."""

    pair: Pair
    clean: Tokens
    corrupt: Tokens
    """This is the clean prompt again where the pair has no corrupt prompt."""
    line_up: LineUp
    answers: Tokens
    """The token that is read of each answer. Under `kl` a pair may have no answer."""
    wrongs: Tokens
    endings: Endings = ()
    """Only a metric of whole answers has these."""
    given: int = 0
    """The number of the prompts' last tokens that are the start of a task item's answer."""
    names_fault: str = ""
    """Why the pair's named positions cannot be used with this tokenizer, if they cannot."""

    @property
    def shared_length(self) -> int:
        """The length of the start in which both prompts have the same tokens, as partners.

        It ends before the token where an edit begins to act.
        """
        end = -1 - self.given
        length = common_length([self.clean[:end], self.corrupt[:end]])
        return common_length([self.line_up.partners, [(i, i) for i in range(length)]])

    @property
    def continuations(self) -> list[Tokens]:
        """The tokens that must follow the prompt, so that every token of every ending is read."""
        starts = {tokens[:-1] for tokens, _ in self.endings}
        shorter = {start[:length] for start in starts for length in range(len(start))}
        return sorted(starts - shorter) or [()]

    @property
    def size(self) -> int:
        """The tokens of the longer prompt, with each of its continuations."""
        continuations = self.continuations
        longest = max(len(self.clean), len(self.corrupt)) + max(map(len, continuations))
        return longest * len(continuations)


def encoded(
    pairs: Pairs, prompter: Prompter, *, needs_wrong: bool, whole: bool = False
) -> list[Case]:
    """Turn pairs into cases. `whole` is for a metric that reads every token of the answers.

    Where no one token tells an answer from its wrong answer, a metric that `needs_wrong` is
    refused. Any other metric goes on without that wrong answer.
    """
    pairs = _with_drawn_tokens(pairs, prompter)
    shared = shared_bytes(str(answer) for pair in pairs for answer in each_of(pair.answer))
    encoder = _Encoder(pairs, prompter, shared, whole)
    cases = []
    faults = {}
    for number, pair in enumerate(pairs):
        try:
            cases.append(encoder.case(number, needs_wrong or not whole))
        except NoScoredToken as fault:
            if needs_wrong:
                faults[number] = fault
            else:
                cases.append(encoder.case(number, with_wrong=False)._replace(pair=pair))
    if faults:
        first = min(faults)
        raise TaskError(
            f"{pairs.name}: the answers cannot be scored by one token in "
            f"{pairs.named(list(faults))}. In {pairs.places[first]}, {faults[first]} Use the "
            "metric answer_diff, which reads whole answers, or reword or leave out those pairs."
        )
    return cases


def require_names(cases: Iterable[Case]) -> None:
    """Refuse named positions that do not suit the model's tokenizer."""
    for case in cases:
        if case.names_fault:
            raise TaskError(case.names_fault)


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


T = TypeVar("T", bound=_HasSize)


def chunks(entries: Sequence[T], tokens: int, most: int | None = None) -> list[list[T]]:
    """Cut entries, in order, into groups whose sizes add up to no more than `tokens`.

    A larger entry goes alone. `most` limits the number of entries in a group.
    """
    found: list[list[T]] = []
    size = tokens
    for entry in entries:
        if size + entry.size > tokens or len(found[-1]) == most:
            found.append([])
            size = 0
        found[-1].append(entry)
        size += entry.size
    return found


def endings_of(answers: Sequence[Tokens], wrongs: Sequence[Tokens] = ()) -> Endings:
    """Weigh the answers so that they give their mean, less the mean of the wrong answers."""
    right = [(tokens, 1 / len(answers)) for tokens in answers]
    return (*right, *((tokens, -1 / len(wrongs)) for tokens in wrongs))


def _with_drawn_tokens(pairs: Pairs, prompter: Prompter) -> Pairs:
    """Give each `RandomTokens` prompt distinct tokens of this model, after its usual BOS."""
    if not isinstance(pairs[0].clean, RandomTokens):
        return pairs
    ordinary = prompter.common_words()
    rows = []
    for pair in pairs:
        prompts = each_of(pair.clean), each_of(pair.corrupt)
        numbers = sorted({*prompts[0], *prompts[1]})
        drawn = without_replacement(len(ordinary), len(numbers), numbers[0], "random tokens")
        token = {number: ordinary[i] for number, i in zip(numbers, drawn, strict=True)}
        clean, corrupt = (prompter.leading + tuple(token[n] for n in own) for own in prompts)
        rows.append(Pair(clean, corrupt, TokenId(token[pair.answer])))
    return Pairs(pairs.name, tuple(rows), pairs.places, positions=pairs.positions)


class _Side(NamedTuple):
    """One prompt of a pair, with what is read after it."""

    tokens: Tokens
    scored: Scored
    endings: Endings


@dataclass(frozen=True)
class _Encoder:
    pairs: Pairs
    prompter: Prompter
    shared: bytes
    whole: bool

    def case(self, number: int, with_wrong: bool) -> Case:
        pair = self.pairs[number]
        read = pair if with_wrong else pair._replace(wrong=None)
        label = f"{self.pairs.name}, {self.pairs.places[number]}"
        clean = corrupt = self._side(read, pair.clean, f"{label}: the clean prompt")
        if pair.corrupt is not None:
            corrupt = self._side(read, pair.corrupt, f"{label}: the corrupt prompt")
        spans = self.prompter.spans(clean.scored.prompt) if isinstance(pair.clean, str) else []
        names, fault = self._names(number, clean, spans)
        mentions = _mentions(pair, clean.tokens, spans)
        line_up = line_up_pair(clean.tokens, corrupt.tokens, names, mentions)
        answers, wrongs = clean.scored.answers, clean.scored.wrongs
        case = Case(pair, clean.tokens, corrupt.tokens, line_up, answers, wrongs, clean.endings)
        return case._replace(names_fault=fault and f"{label}: {fault}")

    def _side(self, pair: Pair, prompt: Prompt, label: str) -> _Side:
        prompter = self.prompter
        if isinstance(prompt, str):
            prompter.encode(prompt, label)  # a prompt past the context is refused before it is cut
            text = prompt
        else:
            self._require_ids(prompt, label)
            text = "".join(prompter.texts(prompt))
        answers, wrongs = each_of(pair.answer), each_of(pair.wrong)
        endings: Endings = ()
        if not answers:
            scored = Scored(text, (), (), ())
        elif isinstance(answers[0], TokenId):
            self._require_ids(answers + wrongs, label)
            scored, endings = self._of_ids(text, tuple(map(int, answers)), tuple(map(int, wrongs)))
        else:
            scored, endings = self._of_texts(text, answers, wrongs)
        new_tokens = len(scored.lead) + max((len(tokens) for tokens, _ in endings), default=1)
        if isinstance(prompt, str):
            tokens = prompter.encode(scored.prompt, label, new_tokens)
        else:
            tokens = prompter.as_given(prompt, label, new_tokens)
        return _Side(tokens + scored.lead, scored, endings)

    def _of_texts(
        self, prompt: str, answers: Sequence[str], wrongs: Sequence[str]
    ) -> tuple[Scored, Endings]:
        special = self.prompter.ends_in_special(prompt)
        texts = [self.pairs.joined(prompt, x, after_special=special) for x in (*answers, *wrongs)]
        count = len(answers)
        if not self.whole:
            scored = scored_tokens(self.prompter, prompt, texts[:count], texts[count:], self.shared)
            return scored, ()
        stem, tokens = cut_answers(self.prompter, prompt, texts)
        firsts = tuple(own[0] for own in tokens)
        scored = Scored(stem, (), firsts[:count], firsts[count:])
        return scored, endings_of(tokens[:count], tokens[count:])

    def _of_ids(self, prompt: str, answers: Tokens, wrongs: Tokens) -> tuple[Scored, Endings]:
        if set(answers) & set(wrongs):
            raise NoScoredToken("an answer is also a wrong answer.")
        if self.prompter.bytes_of(answers[0]).startswith(b" "):
            prompt = prompt.removesuffix(" ")
        endings = endings_of([(x,) for x in answers], [(x,) for x in wrongs]) if self.whole else ()
        return Scored(prompt, (), answers, wrongs), endings

    def _require_ids(self, ids: Sequence[int], label: str) -> None:
        if max(ids) >= self.prompter.size:
            raise TaskError(
                f"{label} or its answer has the token id {max(ids)}, and this model has "
                f"{self.prompter.size:,} tokens. Give the model whose tokenizer made the ids."
            )

    def _names(self, number: int, side: _Side, spans: list[tuple[int, int]]) -> tuple[Marks, str]:
        """Return the tokens of each named position, or else the reason why there are none."""
        pair = self.pairs[number]
        given = self.pairs.positions[number] if self.pairs.positions else {}
        added = len(self.prompter.leading)
        if not isinstance(pair.clean, str):
            added = len(side.tokens) - len(side.scored.lead) - len(pair.clean)
        places = range(added, len(side.tokens))
        marks: dict[str, list[int]] = {}
        for name, stretches in given.items():
            marks[name] = []
            for stretch in each_of(stretches):
                if isinstance(stretch, slice):
                    marks[name] += _tokens_in(stretch, spans)
                elif -len(places) <= stretch < len(places):
                    marks[name].append(places[stretch])
                else:
                    return {}, f"{name} is token {stretch}, but the prompt has only {len(places)}."
        if marks.pop(END, places[-1:])[-1] != places[-1]:
            return {}, "END always names the last token. Give your position another name."
        if self.pairs._counted_length is not None and not self._counts_alike(side, spans, marks):
            return {}, (
                "its word_idxs were counted with another tokenizer, since they do not fit the "
                "tokens that this model reads. Give positions= yourself, or positions=[] for none."
            )
        return marks, ""

    def _counts_alike(self, side: _Side, spans: list[tuple[int, int]], marks: Marks) -> bool:
        """Tell whether a file's token numbers suit this tokenizer.

        The prompt must have the length that the file states. Where the file states none, the
        prompt must have a token for each word and mark, up to its last named position. Every
        tokenizer that does so counts alike.
        """
        if not spans:
            return True
        own = spans[len(self.prompter.leading) :]
        if self.pairs._counted_length:
            return len(own) == self.pairs._counted_length
        last = max((place for places in marks.values() for place in places), default=0)
        text = side.scored.prompt
        ends = (end for _, end in spans[len(self.prompter.leading) : last + 1] if end < len(text))
        return not any(text[end - 1].isspace() or text[end - 1 : end + 1].isalpha() for end in ends)


def _tokens_in(stretch: slice, spans: Sequence[tuple[int, int]]) -> list[int]:
    """Return the positions of the tokens that hold any of these characters."""
    return [
        i for i, (start, end) in enumerate(spans) if start < stretch.stop and end > stretch.start
    ]


def _mentions(pair: Pair, clean: Tokens, spans: Sequence[tuple[int, int]]) -> list[int]:
    """Return the positions at which the clean prompt mentions the answer, as text or by id."""
    answers = each_of(pair.answer)
    if answers and isinstance(answers[0], TokenId):
        return [place for place, token in enumerate(clean) if token in answers]
    words = [answer.strip() for answer in answers if answer.strip()]
    found = [mention for word in words for mention in mentions_in(str(pair.clean), word)]
    return [place for mention in found for place in _tokens_in(mention, spans)]
