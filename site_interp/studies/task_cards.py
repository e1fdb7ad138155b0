"""This module makes a head's card in a task: its role, what it reads and writes, and its effect."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from site_interp.attribution.card_tables import (
    kinds_table,
    mean_and_error,
    on_one_prompt,
    removal_table,
    writes_table,
)
from site_interp.data import cards
from site_interp.data.cards import HeadCard, figure, is_shown
from site_interp.data.heads import ROLES, HeadLike, head_name, parse_head
from site_interp.data.parts import TASK_PARTS
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Embedding, Injection
from site_interp.engine.activations import last_logits
from site_interp.engine.jobs import running
from site_interp.engine.pair_metrics import answer_weights
from site_interp.engine.questions import Item, Questions
from site_interp.errors import OptionError
from site_interp.methods.method import Failed
from site_interp.models.tokens import Prompter
from site_interp.runs.probes import ATTENTION_BY_PART, parted_prompts
from site_interp.runs.run import Run
from site_interp.runs.store import Probe
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import sound, successes
from site_interp.studies.controls import neutral_means
from site_interp.studies.roles import fitted_roles
from site_interp.studies.short_lists import DEFAULT

_ITEMS = 32
_FEW_SHOT_ITEMS = 20
_NOT_INJECTED = "Zero-shot: not injected, so it reads the prompt"
_INJECTED = "Zero-shot: injected, so it cannot read the prompt"
_GIVEN_MEAN = "Zero-shot: given the other tasks' mean"
_WEAKENED = "The same, with all other gates halved"
_ABOUT_ROLES = {
    "needed": "a fit keeps injecting it even when every injected head is penalised",
    "spared": "a fit leaves it alone even when every injected head is rewarded",
    "free": "a penalty or a reward on the gates decides whether a fit injects it",
}


def head_card(
    run: Run,
    tasks: Sequence[Task],
    task: str,
    head: HeadLike,
    *,
    fits: Mapping[str, Injection | Failed] | None = None,
    fit_name: str | None = None,
    injected: Injection | None = None,
    search: HeadSearch = DEFAULT,
) -> HeadCard:
    """Tell what one head does in the task of that name, which is one of `tasks`.

        print(head_card(run, tasks, "antonym", "L20H5").summary)

    The card gives the head's role, where the head reads in few-shot and in zero-shot prompts, what
    it writes, its kind, and what removing it costs. Attention and the few-shot cost are measured on
    up to 20 validation items, and the zero-shot costs and `writes` on up to 32. The few-shot
    prompts share one set of demonstrations, so their errors cover only the choice of the query.

    A cost is the fall in the probability of the right first token, in percentage points. "The other
    tasks' mean" is the mean of the head's embeddings in the other `tasks`. If you list fewer than
    four tasks, the built-in tasks are added to that mean.

    Args:
        task: The task's name.
        head: The head, such as `L20H5` or `(20, 5)`.
        fits: The injections that the card describes, by task name. By default they are the run's
            own fits.
        fit_name: A name for those fits.
        injected: The injection that the head is removed from, in place of the task's fit.
        search: The settings that the role is found with.
    """
    named = by_name(tasks)
    fit_name = fit_name or ("dense" if fits is None else "given")
    fits = run.injections(tasks) if fits is None else fits
    if task not in named or task not in fits:
        raise OptionError(f"task must be one of {', '.join(named)}, not {task!r}.")
    injection = injected or sound(fits[task])
    place = parse_head(head, *injection.alpha.shape)
    role = ROLES[sound(fitted_roles(run, [named[task]], search)[task]).codes[place]]
    alphas = [(name, float(fit.alpha[place])) for name, fit in successes(fits).items()]
    mean = neutral_means(run, tasks)[task]
    few_shot_cost = _few_shot_cost(run, named[task], injection, mean, place)
    reads = _reads(run, named[task], injection, place)

    model = run.model
    prompter = Prompter(model, injection.template)
    asked = Questions(task=named[task], template=injection.template, split="valid", limit=_ITEMS)
    few_shot = dataclasses.replace(asked, n_shots=run.recipe.n_shots, seed=run.seed)
    with running(model, run.token_budget, progress=False):
        items = asked.items(model, past_shared=True)
        logits = last_logits(model, items, _zero_shot_edits(injection, mean, place))
        shown = on_one_prompt(model, prompter, few_shot.prompt(prompter, 0), place, -1)
        kinds = kinds_table(model, place)
        of_query = _query_tokens(asked, prompter, items)
    targets = [item.targets[-1] for item in items]
    right = 100 * logits.softmax(-1)[:, range(len(items)), targets]
    is_open = injection.alpha[place] > 0.5
    costs = {
        _NOT_INJECTED if is_open else _INJECTED: right[0] - right[1],
        _GIVEN_MEAN: right[0] - right[2],
        _WEAKENED: right[3] - right[4],
        f"{run.recipe.n_shots}-shot: given the other tasks' mean": few_shot_cost,
    }
    repeats = 100 * (logits[[0, 2]].softmax(-1) * (answer_weights(of_query, logits[0]) > 0)).sum(-1)
    card = HeadCard(
        name=head_name(*place),
        subject=task,
        summary="",
        reads=reads,
        writes=writes_table(logits[0], logits[2], prompter),
        removal=removal_table(costs),
        cost_unit="Fall in the right first token's probability (points)",
        kinds=kinds,
        role=role,
        alphas=pd.DataFrame(alphas, columns=["task", "alpha"]),
        fit=fit_name,
        **shown,
    )
    sentences = [
        f"{card.name} is {role} in {task}: {_ABOUT_ROLES[role]}.",
        *_about_reading(card, float(injection.alpha[place])),
        cards.what_it_writes(card.writes, "its mean on other tasks"),
        _about_answer(card, repeats[0] - repeats[1]),
        cards.what_kind(kinds),
        *_about_costs(card, run.recipe.n_shots),
    ]
    return dataclasses.replace(card, summary=" ".join(filter(None, sentences)))


def _zero_shot_edits(
    injection: Injection, mean: Embedding, head: tuple[int, int]
) -> list[Injection]:
    """Return the injection as it is, with the head's gate flipped, and with its mean there.

    The last two edits are the first and the third again, with all other gates halved.
    """
    flipped = injection.alpha.clone()
    opened = injection.alpha.clone()
    embedding = injection.embedding.clone()
    flipped[head] = float(injection.alpha[head] <= 0.5)
    opened[head] = 1
    embedding[head] = mean[head]
    halves = torch.full_like(opened, 0.5)
    halves[head] = 1
    without = injection.replace(alpha=opened, embedding=embedding)
    weakened = [edit.replace(alpha=edit.alpha * halves) for edit in (injection, without)]
    return [injection, injection.replace(alpha=flipped), without, *weakened]


def _few_shot_cost(
    run: Run, task: Task, injection: Injection, mean: Embedding, head: tuple[int, int]
) -> Float[Tensor, " item"]:
    """Return what giving the head that mean costs in few-shot prompts, with nothing injected."""
    alone = torch.zeros_like(injection.alpha)
    alone[head] = 1
    edits = [injection.top(0), injection.replace(embedding=mean, alpha=alone)]
    shots = run.recipe.n_shots
    probe = Probe(task, edits, split="valid", limit=_FEW_SHOT_ITEMS, n_shots=shots, of="nll")
    before, after = 100 * (-sound(run.measure([probe])[0])).exp()
    return before - after


def attention_probe(task: Task, edit: Injection, n_shots: int) -> Probe:
    """Return the probe of every head's attention by part, on the validation items of a card."""
    return Probe(
        task, [edit], split="valid", limit=_FEW_SHOT_ITEMS, n_shots=n_shots, of=ATTENTION_BY_PART
    )


def _reads(run: Run, task: Task, injection: Injection, head: tuple[int, int]) -> pd.DataFrame:
    """Return the last token's attention by part: few-shot as it is, and zero-shot when injected."""
    shots = run.recipe.n_shots
    probes = {
        f"{shots}-shot": attention_probe(task, injection.top(0), shots),
        "Zero-shot": attention_probe(task, injection, 0),
    }
    rows = []
    for setting, shares in zip(probes, run.measure(list(probes.values())), strict=True):
        by_prompt = sound(shares)[0, :, head[0], head[1]]
        for part, own in zip(TASK_PARTS, by_prompt.T, strict=True):
            if own.any():
                rows.append((setting, part, *mean_and_error(own), len(own)))
    return pd.DataFrame(rows, columns=["setting", "part", "attention", "error", "n"])


def _query_tokens(
    asked: Questions, prompter: Prompter, items: Sequence[Item]
) -> list[tuple[int, ...]]:
    """Return the tokens of each item's query, without the token of its right answer."""
    found = []
    for prompt, item in zip(parted_prompts(asked, prompter), items, strict=True):
        tokens = {token for token, part in zip(*prompt, strict=True) if part == "query"}
        found.append(tuple(tokens - {item.targets[-1]}))
    return found


def _about_reading(card: HeadCard, alpha: float) -> list[str]:
    sentences = []
    for setting, reads in card.reads.groupby("setting", sort=False):
        attends = cards.where_it_attends(reads)
        sentences.append(
            f"In {setting.lower()} prompts, its attention from the last token goes {attends}."
        )
    fit = "The injection" if card.fit == "dense" else f"The {card.fit} fit"
    sentences.append(f"{fit} replaces {alpha:.0%} of the head's output by the task's embedding.")
    return sentences


def _about_answer(card: HeadCard, repeats: Float[Tensor, " item"]) -> str:
    """Say how the head moves the right token's probability, and that of repeating the query."""
    given_mean = card.removal.set_index("setting").loc[_GIVEN_MEAN]
    moves = {
        "the answer's first token": (given_mean["cost"], given_mean["error"]),
        "repeating another token of the query": mean_and_error(repeats),
    }
    clauses = [
        f"{'raises' if change > 0 else 'lowers'} the probability of {what} by "
        f"{figure(abs(change), error, '.1f')} percentage points"
        for what, (change, error) in moves.items()
        if _counts(change, error)
    ]
    return f"Its own output {cards.in_words(clauses)}." if clauses else ""


def _about_costs(card: HeadCard, shots: int) -> list[str]:
    """Say what each way of removing the head does to the right first token."""
    flipped, given_mean, weakened, few_shot = card.removal.itertuples()
    action = "Not injecting" if flipped.setting == _NOT_INJECTED else "Injecting"
    right = "the probability of the answer's first token"
    sentences = [
        f"{action} this head {_moves(right, flipped)}.",
        f"Giving it its mean on other tasks {_moves('that probability', given_mean)}.",
    ]
    has_content = _counts(given_mean.cost, given_mean.error)
    has_effect = _counts(flipped.cost, flipped.error)
    if not has_content and not has_effect:
        sentences.append(f"So it has no effect alone that {flipped.n} zero-shot prompts can show.")
        if card.role == "needed":
            sentences.append("It is needed only as one of a set of heads.")
    elif flipped.setting == _NOT_INJECTED and flipped.cost > 0 and not has_content:
        sentences.append(
            "So injecting this head helps. But while the other heads are injected, its vector need "
            "not come from this task."
        )
    if _counts(weakened.cost, weakened.error) and weakened.cost > max(0, 2 * given_mean.cost):
        sentences.append(
            "Other injected heads carry the task too. When their gates are halved, giving this "
            f"head its mean on other tasks {_moves('the probability', weakened)}."
        )
    sentences.append(
        f"In {shots}-shot prompts without any injection, giving the head its mean on other tasks "
        f"{_moves('the probability', few_shot)}."
    )
    return sentences


def _moves(what: str, removal: Any) -> str:
    """Put a row of `HeadCard.removal` into words."""
    if not _counts(removal.cost, removal.error):
        change = figure(-removal.cost, removal.error, "+z.1f")
        verb = (
            "hardly changes" if is_shown(removal.cost, removal.error) else "does not clearly change"
        )
        return f"{verb} {what} ({change} points)"
    size = figure(abs(removal.cost), removal.error, ".1f")
    return f"{'lowers' if removal.cost > 0 else 'raises'} {what} by {size} points"


def _counts(points: float, error: float) -> bool:
    """Tell whether a change of probability is beyond noise, and large enough to speak of."""
    return is_shown(points, error) and abs(points) >= 0.5
