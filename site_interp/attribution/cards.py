"""This module makes a head's card on pairs: where it reads, what it writes, and its effect."""

import dataclasses
from collections import defaultdict
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.ablation import head_scores
from site_interp.attribution.attention import attention_cells, strongest_cells
from site_interp.attribution.attention_cells import EDIT, hooks_with_values
from site_interp.attribution.batch import Batch
from site_interp.attribution.batch_pass import COMPONENT_POINTS, BatchPass, Key, Outcome
from site_interp.attribution.card_tables import (
    kinds_table,
    mean_and_error,
    on_one_prompt,
    removal_table,
    writes_table,
)
from site_interp.attribution.experiment import Experiment
from site_interp.attribution.patching import outcome_from, patched
from site_interp.attribution.positions import case_at, token_at, without_unusable_names
from site_interp.attribution.result import Attribution
from site_interp.data import cards
from site_interp.data.cards import HeadCard, is_shown, precise
from site_interp.data.heads import SCORE_NAMES, HeadLike, head_name, parse_head
from site_interp.data.parts import END
from site_interp.engine.jobs import running
from site_interp.engine.metrics import kl
from site_interp.engine.pair_metrics import answer_weights
from site_interp.engine.token_budget import within_memory
from site_interp.errors import OptionError
from site_interp.models.hook_points import HEADS, hook_name
from site_interp.models.shortcuts import all_of, mlp_only_at

_PAIRS = 16
_NEGLIGIBLE = 0.005  # A figure below this share of the top head's score is too small to speak of.
_REPLACEMENTS = {"resample": "its corrupt value", "mean": "its mean", "zero": "zero"}


def pair_card(
    model: TransformerBridge,
    pairs: Any,
    found: Attribution,
    head: HeadLike,
    *,
    pair: int = 0,
    position: str | int = -1,
) -> HeadCard:
    """Tell what one head does on some pairs.

        print(pair_card(model, pairs, found, "L8H6").summary)

    The card gives the head's score in `found`, where the head reads, what it writes, its kind, and
    what replacing it costs. Those are measured on the clean prompts of the first 16 pairs, with the
    options of `found`. The card's `direct` effect is the fall in the answer's centred logit when
    the head is zeroed and all other components keep their outputs.

    Args:
        found: What `attribute` returned for these pairs.
        head: The head, such as `L9H9` or `(9, 9)`.
        pair: The pair on whose clean prompt the card shows `attention`, counted from 0.
        position: The token that this attention is from. It is a number, or a part's name.
    """
    place = parse_head(head, *head_scores(model, found).shape)
    setup = dataclasses.replace(found.setup, direction="noising")
    with (
        running(model, progress=False),
        setup.experiment(model, pairs, hooks_with_values, reads_all_logits=True) as whole,
    ):
        if not isinstance(position, str) or position == END:
            whole = without_unusable_names(whole)
        case = case_at(whole, pair)
        query = token_at(position, whole, case)
        shown = on_one_prompt(
            model, whole.prompter, case.clean, place, query, setup.edit, case.given
        )
        experiment = whole.at(range(min(_PAIRS, len(whole.cases))))
        cells = _cells(experiment, place)
        measured = _measured(model, experiment, place)
        kinds = kinds_table(model, place)
    strongest = strongest_cells(cells, ["name"]).iloc[0]
    replacement = _REPLACEMENTS[setup.ablation]
    if setup.ablation == "resample" and not experiment.has_two_inputs:
        replacement = "its value without the edit"
    costs = {
        f"Replaced by {replacement}": measured["total"],
        "The same, with later heads and MLPs held fixed": measured["direct"],
    }
    direct = [(x, *mean_and_error(measured[x])) for x in ("answer", "wrong") if x in measured]
    card = HeadCard(
        name=head_name(*place),
        subject=experiment.pairs.name,
        summary="",
        reads=_reads(cells, strongest["at"], len(experiment.cases)),
        writes=writes_table(measured["with"], measured["without"], experiment.prompter),
        removal=removal_table(costs),
        cost_unit=f"How much worse {found.metric} gets",
        kinds=kinds,
        score=found.heads[place].item(),
        error=found.head_errors[place].item(),
        effect=found.effects[place].item(),
        direct=pd.DataFrame(direct, columns=["token", "logit", "error"]).assign(
            n=len(measured["total"])
        ),
        cells=cells.drop(columns="attention_error").reset_index(drop=True),
        **shown,
    )
    sizes = found.heads if found.signed else found.effects[:, :-1].nan_to_num()
    least = _NEGLIGIBLE * sizes.abs().max().item()
    sentences = [
        _about_score(card, found),
        _about_reading(card, strongest, len(experiment.cases), least),
        cards.what_it_writes(card.writes, replacement),
        _about_direct(card),
        cards.what_kind(kinds),
        _about_cost(card, found.metric, least),
        found.rounding,
    ]
    return dataclasses.replace(card, summary=" ".join(filter(None, sentences)))


def _cells(experiment: Experiment, head: tuple[int, int]) -> pd.DataFrame:
    """Split the head's score, by one gradient that is read halfway to the replacement."""
    layer, index = head
    points = 0 if experiment.ablation == "zero" else 1
    try:
        cells = attention_cells(experiment, points, range(layer, layer + 1))
    except OptionError:  # The user's metric has no gradient, so KL stands in for it.
        divergence = dataclasses.replace(experiment.metric, function=kl, name="kl", sign=-1)
        with experiment.watching(hooks_with_values, metric=divergence) as by_kl:
            cells = attention_cells(by_kl, 1, range(layer, layer + 1))
    return cells[cells["head"] == index]


def _reads(cells: pd.DataFrame, at: str, n: int) -> pd.DataFrame:
    """Return `HeadCard.reads`: the attention from the part `at`, and from the last token."""
    rows = cells[cells["at"].isin([at, END]) & (cells["reads"] != EDIT)]
    rows = rows.assign(is_main=rows["at"] == at)
    rows = rows.sort_values(["is_main", "attention"], ascending=False)
    columns = {"setting": "From " + rows["at"], "part": rows["reads"]}
    columns |= {"attention": rows["attention"], "error": rows["attention_error"], "n": n}
    return pd.DataFrame(columns).reset_index(drop=True)


@within_memory
def _measured(
    model: TransformerBridge, experiment: Experiment, head: tuple[int, int]
) -> dict[str, Tensor]:
    """Return, for each pair, the logits with and without the head, and the head's effects."""
    mask = torch.zeros(1, *experiment.shape, dtype=torch.bool)
    mask[0][head] = True
    found = defaultdict(list)
    for batch in experiment.batches():
        own = batch.own.outcome
        both = patched(batch, mask, read=lambda outcome, _: torch.column_stack(outcome))[0]
        both = both.to(own.logits.dtype).to(own.logits.device)
        without = Outcome(both[:, :-1], both[:, -1])
        direct, zeroed = (_with_others_fixed(batch, head, zeroes) for zeroes in (False, True))
        found["with"].append(own.logits)
        found["without"].append(without.logits)
        for name, outcome in (("total", without), ("direct", direct)):
            found[name].append(experiment.direction * (batch.metric(outcome) - batch.metric(own)))
        falls = own.logits - zeroed.logits
        for name in ("answer", "wrong"):
            if all(getattr(case, f"{name}s") for case in experiment.cases):
                weights = answer_weights([getattr(case, f"{name}s") for case in batch.cases], falls)
                found[name].append((falls * weights).sum(-1) - falls.mean(-1))
    return {name: torch.cat(parts).cpu() for name, parts in found.items()}


def _with_others_fixed(batch: Batch, head: tuple[int, int], zeroes: bool) -> Outcome:
    """Replace or zero one head, while every other head and MLP keeps its unpatched output."""
    layer, index = head

    def fixed(one_pass: BatchPass, key: Key, x: Tensor, hook: Any) -> Tensor:
        value = one_pass.own(key)
        if key == (layer, HEADS):
            change = one_pass.where_replaceable(one_pass.replacement(key) - value)
            value[:, index] = 0 if zeroes else value[:, index] + change[:, index]
        return value.to(x).view_as(x)

    later = range(layer, batch.model.cfg.n_layers)
    outcomes: dict[int, tuple[Tensor, ...]] = {}
    for one_pass in batch.passes():
        keys = [(i, point) for i in later for point in COMPONENT_POINTS]
        hooks = [(hook_name(*key), partial(fixed, one_pass, key)) for key in keys]
        # These MLPs' outputs are overwritten. `outcome_from` itself cuts the last MLP short.
        unread = [] if one_pass.edits_inside_mlps else list(batch.model.blocks)[layer:-1]
        with all_of(mlp_only_at(block, one_pass.read_cells, False) for block in unread):
            outcome = outcome_from(0 if batch.experiment.runs_whole else layer, one_pass, hooks)
        outcomes.update(zip(one_pass.cases, zip(*outcome, strict=True), strict=True))
    return Outcome.of(outcomes)


def _about_score(card: HeadCard, found: Attribution) -> str:
    rank = int((found.heads.abs() > abs(card.score)).sum()) + 1
    return (
        f"On {card.subject}, the {SCORE_NAMES[found.method]} of {card.name} is "
        f"{precise(card.score, card.error, '+')}, which ranks {rank} of {found.heads.numel()} "
        "heads by absolute value."
    )


def _about_reading(card: HeadCard, cell: pd.Series, n: int, least: float) -> str:
    """Say where the head attends, and which of that attention matters most."""
    at = cell["at"]
    attends = cards.where_it_attends(card.reads[card.reads["setting"] == f"From {at}"], at)
    if not is_shown(cell["score"], cell["error"], least):
        return f"From {cards.part_name(at)}, its attention goes {attends}."
    text = f"It matters most at {cards.part_name(at)}, where its attention goes {attends}."
    score = precise(cell["score"], cell["error"], "+")
    cause = f"reading {cards.part_name(cell['reads'], at)}"
    if cell["reads"] == EDIT:
        cause = "the edit's own change of its output"
    text += f" In a quick estimate on {n} pairs, {cause} adds most to its score ({score})."
    # Mean and zero ablation have no corrupt run, and give nothing by pattern.
    assert card.cells is not None
    if cell["reads"] == EDIT or not card.cells["by_pattern"].any():
        return text
    if abs(cell["by_pattern"]) > abs(cell["by_value"]):
        return f"{text} What differs in the corrupt run is mainly where the head attends."
    return f"{text} What differs in the corrupt run is mainly the value vector that the head reads."


def _about_direct(card: HeadCard) -> str:
    assert card.direct is not None
    names = {"answer": "the answer's logit", "wrong": "the wrong answer's logit"}
    clauses = [
        f"{precise(row.logit, row.error, '+')} to {names[row.token]}"
        for row in card.direct.itertuples()
    ]
    return f"Its output directly adds {cards.in_words(clauses)}." if clauses else ""


def _about_cost(card: HeadCard, metric: str, least: float) -> str:
    """Say what replacing the head costs, and whether later components hide or carry its effect."""
    total, direct = card.removal.itertuples()
    alone, fixed = (precise(abs(row.cost), row.error) for row in (total, direct))
    way = "worse" if total.cost > 0 else "better"
    text = f"Replacing this head alone makes {metric} {way} by {alone}."
    has_effect = is_shown(total.cost, total.error, least)
    if not has_effect:
        cost = precise(total.cost, total.error, "+")
        why = (
            "to speak of" if is_shown(total.cost, total.error) else f"that {total.n} pairs can show"
        )
        text = f"It has no effect alone {why}: replacing it costs {cost}."
    if has_effect and abs(direct.cost) < abs(total.cost) / 2:
        return (
            f"{text} The head acts through later heads and MLPs. If their outputs are held fixed, "
            f"{metric} changes by only {fixed}."
        )
    share = total.cost / direct.cost if is_shown(direct.cost, direct.error, least) else None
    if share is not None and share < 2 / 3:
        fixed_way = "worse" if direct.cost > 0 else "better"
        return (
            f"{text} Later heads and MLPs make up for its loss. If their outputs are held fixed, "
            f"{metric} gets {fixed_way} by {fixed}."
        )
    return text
