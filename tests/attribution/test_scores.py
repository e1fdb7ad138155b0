import copy

import pytest
import torch
from jaxtyping import Float
from transformer_lens import patching

import site_interp as si
from site_interp.attribution import batch
from tests import planted, tiny
from tests import reference_patching as plain
from tests.tiny import close

PAIRS = si.load_pairs(
    [
        ("Q: 12 cat\nA:", "Q: 34 cat\nA:", "s", "c"),
        ("Q: 1234 dog\nA:", "Q: 5 dog\nA:", "c", "b"),  # the clean prompt is longer
        ("7 Q:", "8899 Q:", "b", "s"),  # and shorter, with no shared start
    ]
)
EVEN = si.load_pairs([("Q: 123:", "Q: 453:", "s", "c"), ("Q: 908:", "Q: 917:", "c", "b")])


def table(found):
    return torch.cat([found.heads, found.mlps[:, None]], dim=1).flatten()


def falls(reference, pairs=PAIRS, **options):
    """[pair, component]: how far the logit difference falls when a component is patched."""
    return torch.tensor(
        [
            [
                plain.logit_diff(reference, pair, plain.unchanged(reference, pair.clean)[0])
                - plain.logit_diff(
                    reference, pair, plain.patched(reference, *pair[:2], [c], **options)
                )
                for c in plain.components(reference)
            ]
            for pair in pairs
        ]
    )


def test_patch_equals_a_plain_loop(each):
    expected = falls(each.reference)
    for budget in (16_384, 64):
        found = si.attribute(each.model, PAIRS, method="patch", token_budget=budget)
        close(table(found), expected.mean(0), 1e-3)
        close(found.head_errors, (expected.std(0) / 3**0.5).view(2, -1)[:, :-1], 1e-3)


def test_patch_equals_transformer_lens(model, reference):
    clean, corrupt = (torch.cat([reference.tokens(pair[i]) for pair in EVEN]) for i in (0, 1))

    def metric(logits):
        rows = zip(EVEN, logits[:, -1], strict=True)
        return torch.tensor([plain.logit_diff(reference, *row) for row in rows]).mean()

    with torch.no_grad():
        cache = model.run_with_cache(clean)[1]
        mended = patching.get_act_patch_attn_head_out_all_pos(model, corrupt, cache, metric)
        expected = mended.cpu() - metric(model(corrupt))
    close(si.attribute(model, EVEN, method="patch", direction="denoising").heads, expected, 1e-3)


def test_gradient_agrees_with_finite_differences(each):
    expected = (falls(each.reference, share=0.01) - falls(each.reference, share=-0.01)) / 0.02
    found = si.attribute(each.model, PAIRS, method="gradient", token_budget=256)
    close(table(found), expected.mean(0), 5e-3)


def test_integrated_is_the_mean_slope_at_its_points(model, reference):
    pair = PAIRS[0]
    own, other = (plain.run(reference, prompt)[1] for prompt in pair[:2])

    def slope(component, along):
        point = {c: own[c] + along * (other[c] - own[c]) for c in own}
        shifts = {}

        def to_point(c, values):
            shifts[c] = point[c] - values
            return point[c]

        plain.run(reference, pair.clean, to_point)

        def metric(step):
            def change(c, values):
                return values + shifts[c] + step * (c == component) * (other[c] - own[c])

            return plain.logit_diff(reference, pair, plain.run(reference, pair.clean, change)[0])

        return (metric(-0.01) - metric(0.01)) / 0.02

    expected = [(slope(c, 0.25) + slope(c, 0.75)) / 2 for c in plain.components(reference)]
    close(
        table(si.attribute(model, PAIRS[:1], method="integrated", points=2)),
        torch.tensor(expected),
        5e-3,
    )


@pytest.mark.parametrize("method", ["integrated", "gates"])
def test_the_highest_scores_get_exact_effects_beside_them(model, reference, method):
    options = {"method": method, "steps": 4}
    bare, five, usual = (si.attribute(model, PAIRS, candidates=n, **options) for n in (0, 5, None))
    exact = falls(reference).mean(0)
    for found in (five, usual):
        close(table(found), table(bare))
        chosen = found.patched.flatten()
        close(found.effects.flatten()[chosen], exact[chosen], 1e-3)
        assert table(bare)[chosen].abs().min() >= table(bare)[~chosen].abs().max()
    assert (bare.patched.sum(), five.patched.sum(), usual.patched[:, :-1].sum()) == (0, 5, 10)
    rows = usual.to_frame()
    assert rows["effect"].notna().equals(rows["patched"]) and set(rows["method"]) == {method}


def test_the_scores_of_gates_do_not_depend_on_the_token_budget(model):
    pairs = si.load_pairs([(f"Q: {i}1 x:", f"Q: {i}2 x:", "s", "c") for i in range(20)])
    options = {"method": "gates", "steps": 6, "candidates": 0}
    whole, cut = (si.attribute(model, pairs, token_budget=n, **options) for n in (16_384, 400))
    close(table(cut), table(whole), 1e-3)
    assert table(whole).max() > 0.1


@pytest.mark.parametrize("metric", ["nll", "kl", "own"])
@pytest.mark.parametrize("direction", ["noising", "denoising"])
def test_metrics_and_directions(model, reference, metric, direction):
    def good(pair, logits):
        clean = plain.unchanged(reference, pair.clean)[0].log_softmax(0)
        logs = logits.log_softmax(0)
        right = logs[plain.first_token(reference, pair.clean, pair.answer)]
        return {"nll": right, "own": right.exp(), "kl": (clean.exp() * (logs - clean)).sum()}[
            metric
        ]

    def score(pair, component):
        base, other = pair[:2] if direction == "noising" else pair[1::-1]
        before = good(pair, plain.unchanged(reference, base)[0])
        gain = good(pair, plain.patched(reference, base, other, [component])) - before
        return gain if direction == "denoising" else -gain

    def own(logits, targets):
        return logits.softmax(-1).gather(1, targets[:, None])[:, 0]

    expected = torch.tensor([[score(p, c) for c in plain.components(reference)] for p in PAIRS])
    found = si.attribute(
        model, PAIRS, method="patch", metric=own if metric == "own" else metric, direction=direction
    )
    close(table(found), expected.mean(0), 1e-3)


@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_ablations_need_no_corrupt_prompts(model, reference, ablation):
    pairs = si.load_pairs([pair._replace(corrupt=None) for pair in EVEN])
    runs = [plain.run(reference, pair.clean) for pair in pairs]

    def fall(pair, logits, component):
        new = sum(seen[component] for _, seen in runs) / 2 * (ablation == "mean")
        after = plain.run(reference, pair.clean, lambda c, x: new if c == component else x)[0]
        return plain.logit_diff(reference, pair, logits - after)

    expected = [
        [fall(p, run[0], c) for c in plain.components(reference)]
        for p, run in zip(pairs, runs, strict=True)
    ]
    found = si.attribute(model, pairs, method="patch", ablation=ablation, token_budget=64)
    close(table(found), torch.tensor(expected).mean(0), 1e-3)
    assert table(si.attribute(model, PAIRS, ablation=ablation, candidates=2)).isfinite().all()
    with pytest.raises(si.OptionError, match="no corrupt prompts"):
        si.attribute(model, pairs)


def test_scores_by_position(model, reference):
    placed = si.attribute(model, EVEN, method="patch", by_position=True).by_position
    for position, rows in placed.groupby("position"):
        expected = falls(reference, EVEN, position=position).mean(0)
        close(torch.tensor(rows["score"].to_numpy()), expected, 1e-3)
    assert "".join(placed.drop_duplicates("position")["token"]) == "<s>Q: 123:"
    found = si.attribute(model, EVEN, method="gradient", by_position=True)
    sums = found.by_position.groupby("name", sort=False)["score"].sum()
    close(torch.tensor(sums.to_numpy()), table(found))
    uneven = si.attribute(model, PAIRS, method="gradient", by_position=True)
    sums = uneven.by_position.groupby("name", sort=False)["score"].sum()
    close(torch.tensor(sums.to_numpy()), table(uneven))
    assert {"diff1", "END"} <= set(uneven.by_position["position"])


@pytest.mark.parametrize("method", ["patch", "gradient", "integrated", "gates"])
def test_every_method_finds_the_planted_heads(method):
    pairs = si.load_pairs([(f"{x}7q", f"{x}3q", "7", "3") for x in "jqxzkv"], space=False)
    found = si.attribute(planted.pair().model, pairs, method=method, steps=45, token_budget=256)
    assert {f"L{layer}H{head}" for layer, head in found.top(2)} == set(planted.CARRIERS)
    assert found.head_errors.isfinite().all() and (found.heads[found.top(1)[0]] > 0)


def test_a_task_under_an_edit_asks_what_the_edit_works_through(model, reference, task):
    injection = tiny.random_injection(model).top(16)
    found = si.attribute(
        model, task, method="patch", edit=injection, direction="denoising", limit=3
    )
    alone = torch.eye(16).view(16, 2, 8)
    losses = [
        reference.validation_loss(task.valid[:3], injection.embedding, a) for a in (None, *alone)
    ]
    close(found.heads.flatten(), losses[0] - torch.tensor(losses[1:]), 1e-3)
    few_shot = si.attribute(model, task, n_shots=3, limit=2, method="gradient")
    assert (
        list(few_shot.runs["pair"]) == ["valid example 1", "valid example 2"]
        and few_shot.heads.any()
    )


@pytest.mark.parametrize("alone", [False, True])
def test_pairs_under_an_edit_are_pairs_on_the_edited_model(model, reference, alone):
    class Halved(si.ScaleMLPs):
        def hooks(self, positions=None):
            return [(f"blocks.{i}.hook_mlp_out", lambda x, hook: x / 2) for i in range(2)]

    module = copy.deepcopy(reference.model)
    for block in module.model.layers:
        block.mlp.down_proj.weight.data /= 2
    edit = (Halved if alone else si.ScaleMLPs)(gate=[0.5, 0.5], scope="all")
    for method in ("patch", "integrated"):
        expected = si.attribute(tiny.pair_of(module, bos=True).model, PAIRS, method=method)
        close(table(si.attribute(model, PAIRS, method=method, edit=edit)), table(expected), 1e-3)


@pytest.mark.parametrize("scope", ["last_prompt", "all"])
@pytest.mark.parametrize("where", ["hook_mlp_out", "attn.hook_z"])
def test_an_edit_that_is_undefined_at_zero_is_unharmed_by_skipped_components(model, where, scope):
    def results(least_norm):
        class Resized(si.Edit):
            point = where
            size: Float[torch.Tensor, "layer ..."]

            @staticmethod
            def apply(x, size):
                return size * x / x.norm(dim=-1, keepdim=True).clamp(min=least_norm)

        edit = Resized(size=torch.ones(2, *[1] * (1 + ("attn" in where))), scope=scope)
        found = si.attribute(model, EVEN, method="patch", edit=edit, token_budget=64)
        curve = si.faithfulness(model, EVEN, found, ks=[1, 5], token_budget=64)
        return torch.cat([table(found), torch.tensor(curve["metric"].tolist())])

    close(results(0), results(1e-9))


def test_faithfulness_equals_the_plain_one(model, reference):
    found = si.attribute(model, PAIRS, method="gradient")
    heads = [c for c in plain.components(reference) if c[1] != "mlp"]

    def kept(k):
        out = set(heads) - set(found.top(k))
        return sum(
            plain.logit_diff(reference, p, plain.patched(reference, *p[:2], out)) for p in PAIRS
        )

    expected = [(kept(k) - kept(0)) / (kept(16) - kept(0)) for k in (0, 3, 9, 16)]
    for ranking in (found, found.heads):
        curve = si.faithfulness(model, PAIRS, ranking, ks=[0, 3, 9, 16], draws=2)
        assert curve["faithfulness"].tolist() == pytest.approx(expected, abs=2e-3)
        assert curve["random"].tolist()[::3] == pytest.approx([0, 1], abs=1e-4)


def test_a_batch_is_bounded_by_the_budget_and_lower_blocks_are_skipped(model, monkeypatch):
    sizes, calls = [], [0, 0]
    start = batch.Batch.__init__
    monkeypatch.setattr(
        batch.Batch,
        "__init__",
        lambda *a: start(*a) or sizes.append(a[0].tree.pool.capacity + len(a[0].tokens)),
    )
    for count in (10, 30):
        si.attribute(model, list(EVEN) * count, method="gradient", token_budget=512)
        assert max(sizes) == sizes[0] <= 512

    def count(layer):
        def hook(z, hook):
            calls[layer] += z.shape[0] * z.shape[1]

        return f"blocks.{layer}.attn.hook_z", hook

    with model.hooks(fwd_hooks=[count(0), count(1)]):
        si.attribute(model, EVEN, method="patch")
    assert calls[0] < 0.7 * calls[1] and not any("forward" in vars(block) for block in model.blocks)


def test_a_card_has_the_heads_attention_direct_effect_and_kinds(model, reference):
    card = si.pair_card(model, PAIRS, si.attribute(model, PAIRS, method="gradient"), "L0H3", pair=1)
    output = reference.model(reference.tokens(PAIRS[1].clean), output_attentions=True)
    close(torch.tensor(card.attention["weight"].to_numpy()), output.attentions[0][0, 3, -1])

    def direct(pair):
        logits, seen = plain.run(reference, pair.clean)
        without = plain.run(reference, pair.clean, lambda c, x: seen[c] * (c != (0, 3)))[0]
        change = logits - without
        return (change - change.mean())[plain.first_token(reference, pair.clean, pair.answer)]

    assert card.direct["logit"][0] == pytest.approx(sum(map(direct, PAIRS)).item() / 3, abs=1e-3)
    assert card.kinds["share"].between(0, 1).all()


def test_faithfulness_reads_all_the_pairs_that_it_is_given(model, task):
    found = si.attribute(model, task, method="gradient", n_shots=2, limit=1)
    curves = [si.faithfulness(model, PAIRS, ranking, ks=[4]) for ranking in (found, found.heads)]
    assert curves[0].equals(curves[1])


def test_hooks_that_carry_a_value_to_a_later_block_see_every_block(model):
    class Carry(si.ScaleMLPs):
        def hooks(self, positions=None):
            seen = []
            return [
                ("blocks.0.hook_mlp_out", lambda x, hook: seen.append(x)),
                ("blocks.1.hook_attn_out", lambda x, hook: x + 0 * seen.pop()),
            ]

    found = si.attribute(model, PAIRS, method="patch", edit=Carry(gate=[1, 1], scope="all"))
    close(table(found), table(si.attribute(model, PAIRS, method="patch")))
