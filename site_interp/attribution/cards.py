"""What one head does on some pairs: where it looks, what it writes, and what kind of head it is."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import head_detector
from transformer_lens.model_bridge import TransformerBridge

from site_interp.attribution.ablation import head_scores
from site_interp.attribution.batch import COMPONENT_POINTS, Experiment
from site_interp.attribution.positions import token_at
from site_interp.attribution.result import Attribution
from site_interp.data.heads import SCORE_NAMES, PairCard, head_name, parse_head
from site_interp.data.prompts import without_replacement
from site_interp.edits.interventions import Intervention
from site_interp.engine.jobs import running
from site_interp.engine.pair_metrics import answer_weights
from site_interp.engine.passes import StopPass
from site_interp.errors import ModelError, OptionError, require_count
from site_interp.models.architecture import input_device
from site_interp.models.hook_points import HEADS, Hook, hooked
from site_interp.models.tokens import Prompter, Tokens

_PAIRS = 16
_REPEATED = 24
_KINDS = {
    "previous token": head_detector.get_previous_token_head_detection_pattern,
    "duplicate token": head_detector.get_duplicate_token_head_detection_pattern,
    "induction": head_detector.get_induction_head_detection_pattern,
}


def pair_card(
    model: TransformerBridge,
    pairs: Any,
    found: Attribution,
    head: str | tuple[int, int],
    *,
    pair: int = 0,
    position: str | int = -1,
) -> PairCard:
    """The card of a head, such as `L9H9`, with its attention on the pair of that number, from 0.

    The attention is from the token at `position`: a number, or a name that the pairs give.

    The direct effect is the fall in the answer's centred logit when the head is zeroed and all
    other components keep their outputs. The card also shows how far the head is a previous-token,
    duplicate-token or induction head, on random tokens that are said twice.
    """
    require_count("pair", pair, 0)
    layer, index = parse_head(head, *head_scores(model, found).shape)
    with running(model):
        setup = dataclasses.replace(found.setup, ablation="zero", direction="noising")
        experiment, listed = setup.experiment(model, pairs)
        if pair >= len(listed):
            raise OptionError(f"pair is {pair}, but there are only {len(listed)}.")
        prompter = setup.prompter(model, pairs)
        prompt = experiment.cases[pair].clean
        given = experiment.cases[pair].given
        query = token_at(position, listed, pair, prompt, prompter)
        weights = _pattern(model, prompt, layer, setup.edit, given)[index, query]
        pieces = prompter.pieces(prompt)
        origin = "the last token" if position in (-1, "END") else f"{pieces[query]!r} at {position}"
        attention = {
            "position": range(len(prompt)),
            "token": pieces,
            "weight": weights,
        }
        return PairCard(
            name=head_name(layer, index),
            pairs=listed.name,
            score=found.heads[layer, index].item(),
            error=found.head_errors[layer, index].item(),
            scored_by=f"{SCORE_NAMES[found.method]}, {found.metric}",
            effect=found.effects[layer, index].item(),
            attention=pd.DataFrame(attention),
            attention_from=origin,
            direct=_direct_effects(experiment, layer, index),
            kinds=_kinds(model, prompter, layer, index),
        )


def _direct_effects(experiment: Experiment, layer: int, head: int) -> pd.DataFrame:
    """Zero the head, while every other head and MLP keeps its clean output."""
    cases = experiment.cases[:_PAIRS]
    everything = torch.ones(1, *experiment.shape, dtype=torch.bool)
    everything[0, :layer] = False
    falls: dict[str, list[Tensor]] = {"answer": []}
    if all(case.wrongs for case in cases):
        falls["wrong"] = []
    for batch in experiment.batches(cases):
        logits, own = batch.own
        batch.source = {key: x for key, x in own.items() if key[1] in COMPONENT_POINTS}
        batch.source[layer, HEADS] = own[layer, HEADS].clone()
        batch.source[layer, HEADS][:, head] = 0
        for role, found in falls.items():
            tokens = [case.answers if role == "answer" else case.wrongs for case in batch.cases]
            read = partial(_centred_logits, tokens)
            before = read(logits, range(len(logits))).cpu()
            found.append(before - batch.patched(everything, read=read)[0])
    means = [torch.cat(found).mean().item() for found in falls.values()]
    return pd.DataFrame({"token": list(falls), "logit": means, "n": len(cases)})


def _centred_logits(
    tokens: Sequence[Tokens], logits: Float[Tensor, "case vocab"], cases: Sequence[int]
) -> Float[Tensor, " case"]:
    """The mean logit of each case's tokens, over that of the whole vocabulary."""
    centred = logits - logits.mean(-1, keepdim=True)
    return (centred * answer_weights([tokens[i] for i in cases], logits)).sum(-1)


def _kinds(model: TransformerBridge, prompter: Prompter, layer: int, head: int) -> pd.DataFrame:
    """On random tokens that are said twice, the second half's attention to each kind's target."""
    special = set(prompter.tokenizer.all_special_ids)
    size = min(len(prompter.tokenizer), model.cfg.d_vocab)
    drawn = without_replacement(size, min(size, _REPEATED + len(special)), 0, "repeated")
    half = tuple(token for token in drawn if token not in special)[:_REPEATED]
    tokens = prompter.leading + half + half
    pattern = _pattern(model, tokens, layer, None)[head]
    targets = {kind: of(torch.tensor([tokens])) for kind, of in _KINDS.items()}
    shares = [(pattern * target)[-len(half) :].sum(1).mean().item() for target in targets.values()]
    return pd.DataFrame({"kind": list(targets), "share": shares})


def _pattern(
    model: TransformerBridge, tokens: Tokens, layer: int, edit: Intervention | None, given: int = 0
) -> Float[Tensor, "head query key"]:
    found: list[Tensor] = []

    def read(pattern: Float[Tensor, "1 head query key"], hook: Any) -> None:
        found.append(pattern[0].to("cpu", torch.float32))
        raise StopPass

    hooks: list[Hook] = [(f"blocks.{layer}.attn.hook_pattern", read)]
    if edit and edit.scope != "generated":
        hooks = edit.hooks(torch.tensor([len(tokens) - 1 - given])) + hooks
    with suppress(StopPass), hooked(model, hooks):
        model.original_model(input_ids=torch.tensor([tokens], device=input_device(model)))
    if not found:
        raise ModelError(f"Layer {layer} of this model gives no attention pattern.")
    return found[0]
