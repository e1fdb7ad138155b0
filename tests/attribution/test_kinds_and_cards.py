"""The kinds of heads, and the cards of heads on pairs, against the plain reference."""

import re
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers as tf

import site_interp as si
from site_interp.attribution.cards import _about_cost
from site_interp.data.prompts import without_replacement
from tests import planted, tiny
from tests import reference_attention as plain
from tests import reference_patching as patching
from tests.tiny import close

PAIRS = si.load_pairs(
    [
        ("Q: 12 cat\nA:", "Q: 34 cat\nA:", "s", "c"),
        ("Q: 1234 dog\nA:", "Q: 5 dog\nA:", "c", "b"),
        ("7 Q:", "8899 Q:", "b", "s"),
    ]
)


def halves():
    """Return the random tokens of `head_kinds`. The two special tokens are never drawn."""
    draws = (without_replacement(tiny.VOCABULARY - 2, 25, 0, f"kinds/{i}") for i in range(4))
    return [[2 + number for number in drawn] for drawn in draws]


def test_the_kinds_of_attention_are_the_plain_models(each):
    shares = []
    for half in halves():
        patterns = torch.stack(plain.run(each.reference, [0, *half, *half]).patterns)
        shares += [patterns[:, :, q, [q - 24, q - 1, q - 25, 0]] for q in range(26, 51)]
    found = si.head_kinds(each.model, token_budget=128)
    columns = ["induction", "previous_token", "duplicate_token", "first_token"]
    close(torch.tensor(found[columns].to_numpy()), torch.stack(shares).mean(0).flatten(0, 1))
    assert found["name"][each.reference.heads + 2] == "L1H2"


def test_copying_and_suppressing_are_the_ranks_of_a_tokens_own_logit():
    module = tiny.plain_model("llama")
    with torch.no_grad():  # L1H0 copies, L1H1 suppresses, and the others are random
        module.lm_head.weight.copy_(module.model.embed_tokens.weight)
        module.model.layers[0].self_attn.o_proj.weight *= 0.01
        module.model.layers[0].mlp.down_proj.weight *= 0.01
        attention = module.model.layers[1].self_attn
        back = attention.v_proj.weight[:6].pinverse()
        attention.o_proj.weight[:, :12] = torch.cat([back, -back], dim=1)
    model, reference = tiny.pair_of(module, bos=True)
    inner = reference.model.model
    prompts = torch.tensor([[0, *half] for half in halves()], device=tiny.DEVICE)
    streams = inner(prompts, output_hidden_states=True).hidden_states[1][:, 1:].flatten(0, 1)
    tokens = prompts[:, 1:].reshape(-1, 1)
    expected = []
    for layer in inner.layers:
        values = layer.self_attn.v_proj(layer.input_layernorm(streams)).view(100, 2, 6)
        for head, output in enumerate(layer.self_attn.o_proj.weight.split(6, dim=1)):
            logits = reference.model.lm_head(inner.norm(values[:, head // 4] @ output.T))
            ends = (logits.topk(5, largest=largest).indices for largest in (True, False))
            expected.append([(own == tokens).sum().item() / 100 for own in ends])
    found = si.head_kinds(model).set_index("name")
    close(torch.tensor(found[["copying", "suppressing"]].to_numpy()), torch.tensor(expected))
    assert found["copying"]["L1H0"] == found["suppressing"]["L1H1"] > 0.3
    card = si.pair_card(model, PAIRS, si.attribute(model, PAIRS, candidates=0), "L1H1")
    assert card.kinds["share"].tolist() == pytest.approx(found.loc["L1H1"][2:].tolist(), abs=1e-5)
    assert "suppresses the token that it reads" in card.summary


def test_a_cards_tables_are_those_of_plain_runs(each):
    model, reference = each
    head = (0, 3)
    card = si.pair_card(model, PAIRS, si.attribute(model, PAIRS, candidates=0), head)
    changes, costs, weights = [], [], []
    for number, pair in enumerate(PAIRS):
        logits, outputs = patching.unchanged(reference, pair.clean)
        without = patching.patched(reference, *pair[:2], [head])
        held = dict(outputs)
        held[head] = outputs[head].clone()
        held[head][-1] = patching.unchanged(reference, pair.corrupt)[1][head][-1]
        fixed = patching.run(reference, pair.clean, lambda key, _, held=held: held[key])[0]
        diffs = [patching.logit_diff(reference, pair, x) for x in (logits, without, fixed)]
        costs.append([diffs[0] - diffs[1], diffs[0] - diffs[2]])
        gap = logits.log_softmax(0) - without.log_softmax(0)
        changes.append(torch.stack([logits.softmax(0) * gap, -without.softmax(0) * gap]))
        parts = si.line_up(model, PAIRS, pair=number).dropna(subset="position")["part"]
        patterns = plain.run(reference, reference.tokenizer.encode(pair.clean)).patterns
        weights.append(patterns[head[0]][head[1], -1, (parts == "diff1").tolist()].sum())
    costs = torch.tensor(costs)
    close(torch.tensor(card.removal["cost"].tolist()), costs.mean(0), 1e-3)
    close(torch.tensor(card.removal["error"].tolist()), costs.std(0) / 3**0.5, 1e-3)
    rise, fall = torch.stack(changes).mean(0)
    change = torch.where(rise >= fall, rise, -fall).sort(descending=True)
    close(torch.tensor(card.writes["change"].tolist()), change.values[[*range(6), *range(-6, 0)]])
    read = card.reads.set_index(["setting", "part"]).loc["From END", "diff1"]
    assert read["attention"] == pytest.approx(sum(weights).item() / 3, abs=1e-4)


def test_a_card_says_what_a_planted_head_does_and_that_an_idle_one_does_nothing():
    model = planted.pair().model
    pairs = si.load_pairs([(f"{x}1k:", f"{x}2k:", "7", "3") for x in "jqxz"], space=False)
    found = si.attribute(model, pairs, check=False)
    summary = si.pair_card(model, pairs, found, planted.READER).summary
    assert "ranks 1 of 16" in summary and "matters most at the last token" in summary
    assert "pairs, reading diff1" in summary and "mainly the value vector" in summary
    assert "makes “7” more likely" in summary and "makes logit_diff worse" in summary
    assert "no effect alone" in si.pair_card(model, pairs, found, planted.NOISY).summary


@pytest.mark.parametrize("name", ["sinks", "norms without weights"])
def test_cells_and_cards_of_other_models(name):
    shape = tiny.SHAPE | {"num_key_value_heads": 2, "pad_token_id": None}
    config = tf.OlmoConfig(**shape)
    if name == "sinks":
        config = tf.GptOssConfig(**shape, head_dim=8, num_local_experts=2, num_experts_per_tok=1)
    model = tiny.pair_of(tiny.plain_model(config)).model
    found = si.attribute(model, PAIRS[2:], points=1, check=False)
    card = si.pair_card(model, PAIRS[2:], found, "L1H1")
    assert card.cells["score"].sum() == pytest.approx(card.score, abs=1e-4)
    assert card.removal["cost"][0] == pytest.approx(card.effect, abs=1e-4)
    reads = card.reads[card.reads["setting"] == "From END"]
    assert reads["attention"].sum() == pytest.approx(1, abs=1e-4)
    assert ("first" in set(reads["part"])) == (name == "sinks")  # the first token is in diff1


def no_gradient(logits, targets):
    return (logits.argmax(-1) == targets).float()


@pytest.mark.parametrize(
    "options",
    [
        {"ablation": "mean"},
        {"ablation": "zero", "metric": "kl"},
        {"direction": "denoising", "metric": "answer_diff"},
        {"metric": no_gradient},
        {"n_shots": 2, "metric": "answer_nll"},
        {"n_shots": 0, "edit": True},
        {"limit": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_cards_cost_is_the_heads_exact_effect_under_any_options(model, task, options):
    options = {"limit": 3, "method": "patch", "check": False} | options
    if "edit" in options:
        options["edit"] = tiny.random_injection(model)
    source = task if "n_shots" in options else PAIRS
    card = si.pair_card(model, source, si.attribute(model, source, **options), "L0H3")
    exact = si.attribute(model, source, **options | {"direction": "noising"}).heads[0, 3]
    assert card.removal["cost"][0] == pytest.approx(exact.item(), abs=1e-3)
    assert "nan" not in card.summary and ("corrupt" in card.summary) <= ("ablation" not in options)
    assert card.reads.groupby("setting")["attention"].sum().tolist()[0] == pytest.approx(
        1, abs=1e-3
    )
    assert card.name in si.viz.pair_card(card).layout.title.text


@pytest.mark.parametrize(
    ("total", "direct", "verdict"),
    [
        (0.9, -0.1, "acts through later heads"),
        (0.3, 2.0, "make up for its loss"),
        (-0.3, 0.8, "make up for its loss"),
        (0.0, 0.8, "no effect alone.*make up for its loss"),
        (0.9, 0.8, r"worse by [^a-z]*$"),
    ],
)
def test_a_card_tells_an_indirect_effect_from_one_that_is_made_up_for(total, direct, verdict):
    removal = pd.DataFrame({"cost": [total, direct], "error": 0.01, "n": 16})
    assert re.search(verdict, _about_cost(SimpleNamespace(removal=removal), "logit_diff", 0.02))
