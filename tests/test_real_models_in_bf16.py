"""Every job on real weights in bf16, whose rounding must not be taken for a wrong architecture.

The smaller model is the smallest that shows such faults. Each job does as little as it can.
"""

import math

import pytest
import torch
import transformers as tf

import site_interp as si
from site_interp.engine.prefix_check import check_shared_prefix

QUIET = {"check": False, "progress": False}
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("Mary met John. John waved to", "Kate met Paul. Eric waved to", "Mary", "John"),
    ("Anna met Mark. Mark waved to", "Lisa met Adam. Ryan waved to", "Anna", "Mark"),
]
pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[SMALL, pytest.param("HuggingFaceTB/SmolLM2-360M", marks=pytest.mark.extra)],
)
def smol(request):
    return si.load_model(request.param, dtype="bfloat16", device="cpu")


@pytest.fixture(scope="module")
def found(smol):
    return si.attribute(smol, PAIRS[:1], method="gradient", candidates=1, **QUIET)


def test_a_pairs_metric_is_that_of_transformers_and_its_noise_is_named(smol, found):
    name = smol.original_model.name_or_path
    plain = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    encode = tf.AutoTokenizer.from_pretrained(name).encode
    with torch.no_grad():
        logits = plain(torch.tensor([encode(PAIRS[0][0])])).logits[0, -1].float()
    right, wrong = logits[encode(" Mary John")].tolist()
    assert found.runs["clean"][0] == pytest.approx(right - wrong, abs=0.5)
    assert found.scores.isfinite().all() and found.patched.sum() == 1
    for shown in (repr(found), found._repr_html_(), si.viz.attribution(found).text):
        assert "rounding noise" in shown


def test_a_sources_edges_add_up_to_its_score(smol, found):
    edges = si.attribute_edges(smol, PAIRS[:1], method="gradient", **QUIET)
    by_source = edges.scores.sum(1)[1:]
    assert torch.dist(by_source, found.scores.flatten()) < 0.2 * found.scores.norm()


@pytest.mark.extra
def test_a_circuit_is_found_and_tested(smol):
    circuit = si.find_circuit(smol, PAIRS[:1], size=20, steps=1, **QUIET)
    result = si.evaluate_circuit(smol, PAIRS[1:], circuit, draws=0, by_node=False, progress=False)
    assert len(circuit) == 20 and math.isfinite(result.faithfulness) and result.kl > 0
    assert "rounding noise" in si.viz.circuit(result).text


def test_attention_cells_add_up_to_a_heads_score(smol, found):
    cells = si.attribute_attention(smol, PAIRS[:1], method="gradient", **QUIET).to_frame()
    sums = torch.zeros_like(found.heads)
    for (layer, head), score in cells.groupby(["layer", "head"])["score"].sum().items():
        sums[layer, head] = score
    assert torch.dist(sums, found.heads) < 0.2 * found.heads.norm()
    blind = si.knock_out(smol, PAIRS[:1], at="END", reads="answer", progress=False)
    assert blind.effect > 1


def test_an_injection_is_fitted_and_answers(smol):
    task = si.load_task("demo-ing")
    injection = si.fit(smol, task, n_prompts=1, n_shots=1, steps=1, n_valid=1, progress=False)
    assert injection.alpha.dtype == torch.float32 and (injection.alpha != 0.5).any()
    result = si.evaluate(smol, task, injection, limit=1, max_new_tokens=2, progress=False)
    answers = si.generate(smol, [task.test[0].input], injection, max_new_tokens=2, progress=False)
    assert answers == result.examples["answer"].tolist()


def test_the_checks_still_catch_a_wrong_model(smol):
    def by_place_in_the_pass(x, hook):
        return x * torch.linspace(0.5, 1.5, x.shape[1]).view(1, -1, 1, 1).to(x)

    unwired = "blocks.20.attn.o.hook_out", lambda x, hook: 1.2 * x
    with smol.hooks(fwd_hooks=[unwired]), pytest.raises(si.ModelError, match="layer 20"):
        si.attribute_edges(smol, PAIRS[:1], method="gradient", **QUIET)
    placed = "blocks.20.attn.hook_v", by_place_in_the_pass
    with smol.hooks(fwd_hooks=[placed]), pytest.raises(si.ModelError, match="layer 20"):
        check_shared_prefix(smol)


@pytest.mark.extra
def test_the_longer_jobs_on_pairs(smol, found):
    names = ["Mary", "Anna", "Lisa", "Kate", "Emma", "Jane", "Amy", "Susan", "Helen"]
    pairs = [(PAIRS[0][0].replace("Mary", x), PAIRS[1][1], x, "John") for x in names]
    story = si.explain(smol, pairs, size=3, steps=1, draws=0, **QUIET)
    assert len(story.heads) == 3 and math.isfinite(story.kl) and len(story.links.columns)
    assert "rounding noise" in str(story)
    assert si.patch_paths(smol, PAIRS[:1], to="logits", **QUIET).scores.abs().max() > 0.1
    assert si.faithfulness(smol, PAIRS[1:], found, ks=[0], progress=False)["faithfulness"][0] == 0
    assert si.pair_card(smol, PAIRS[:1], found, found.top(1)[0]).attention["weight"].sum() > 0.9
    assert si.head_kinds(smol, progress=False)["induction"].max() > 0.5
    for method in ("integrated", "gates"):
        ranked = si.attribute(smol, PAIRS, method=method, steps=2, candidates=0, **QUIET)
        assert ranked.scores.isfinite().all()


@pytest.mark.extra
@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "tuned", "steps": 1, "batch_size": 2, "n_prompts": 1},
        {"method": "mtv", "mtv_steps": 1, "n_prompts": 1},
        {"method": "task_vector", "n_prompts": 1},
        {"method": "i2cl", "i2cl_steps": 1},
    ],
    ids=lambda options: options.get("method", "tuned"),
)
def test_the_other_methods(smol, options):
    task = si.load_task("demo-ing")
    edit = si.fit(smol, task, n_shots=1, n_valid=1, progress=False, **options)
    assert si.measure(smol, task, {"edit": edit}, metric="nll", limit=2).notna().all()
