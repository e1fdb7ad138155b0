"""What only real checkpoints show. They are downloaded once."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from scipy.integrate import trapezoid

import site_interp as si
from site_interp.models.identity import ModelIdentity
from tests.reference import Reference
from tests.tiny import close

NAME = "HuggingFaceTB/SmolLM2-135M"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def smol():
    return si.load_model(NAME, device="cpu")


@pytest.mark.extra
def test_smollm2_matches_the_reference_and_learns_a_task(smol):
    plain = tf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    reference, task = (
        Reference(plain, tf.AutoTokenizer.from_pretrained(NAME)),
        si.load_task("demo-ing"),
    )
    close(si.capture_heads(smol, ["Q: 12\nA:"])[0], reference.head_outputs("Q: 12\nA:"), 1e-3)
    injection = si.fit(smol, task, n_prompts=2, steps=15, batch_size=4, lr=0.4, n_valid=5)
    result = si.evaluate(smol, task, injection, limit=10, max_new_tokens=4)
    prompt = reference.query(task.test[0].input)
    assert result.examples["answer"][0] == reference.reply(
        prompt, injection.embedding, injection.alpha, 4
    )
    assert result.accuracy > si.evaluate(smol, task, limit=10, max_new_tokens=4).accuracy + 0.4


def test_the_identity_tells_base_from_instruct_and_not_fp32_from_bf16(smol):
    def identity(name):
        return ModelIdentity.of(tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))

    assert ModelIdentity.of(smol).matches(identity(NAME))
    tensors = torch.zeros(30, 9, 64), torch.zeros(30, 9)
    with pytest.raises(si.ModelMismatchError, match="Instruct"):
        si.generate(smol, ["a"], si.Injection(*tensors, identity=identity(NAME + "-Instruct")))


@pytest.mark.extra
def test_smollm2_learns_in_nf4_and_its_injection_serves_the_full_model(smol):
    small, task = si.load_model(NAME, device="cpu", quantization="nf4"), si.load_task("demo-ing")
    assert (
        small.original_model.get_memory_footprint()
        < 0.4 * smol.original_model.get_memory_footprint()
    )
    injection = si.fit(small, task, n_prompts=1, steps=10, batch_size=4, lr=0.5, n_valid=5)
    assert injection.alpha.dtype == torch.float32
    options = {"limit": 10, "max_new_tokens": 3}
    unaided = si.evaluate(small, task, **options).accuracy
    for model in (small, smol):
        assert si.evaluate(model, task, injection, **options).accuracy > unaided + 0.3


@pytest.mark.extra
def test_smollm2_split_between_cpu_and_disk_gives_the_same_fit(smol):
    split = si.load_model(NAME, device_map="auto", max_memory={"cpu": "350MB"})
    assert set(split.original_model.hf_device_map.values()) == {"cpu", "disk"}
    task, recipe = (
        si.load_task("demo-ing"),
        {"n_prompts": 1, "n_shots": 2, "steps": 2, "n_valid": 2},
    )
    mine, whole = (si.fit(model, task, **recipe) for model in (split, smol))
    close(mine.checkpoints[2], whole.checkpoints[2], 1e-3)
    answers = [si.generate(model, ["walk"], mine, max_new_tokens=2) for model in (split, smol)]
    assert answers[0] == answers[1]


@pytest.fixture
def mib(paper_data):
    """GPT-2, and MIB's pairs and scores, which lie beside the tasks' folder."""
    folder = Path(os.environ["SITE_INTERP_DATA"]).parent
    if not (folder / "circuits/ioi-eap-ig.json").exists():
        pytest.skip("MIB's files are not there")
    pairs = si.load_pairs(folder / "pairs/ioi-gpt2.csv", corrupt_column="corrupted_hard")
    published = si.Circuit.load(folder / "circuits/ioi-eap-ig.json").ranking
    return si.load_model("openai-community/gpt2"), pairs, published


@pytest.mark.extra
def test_gpt2s_edges_agree_with_mibs_published_scores(mib):
    model, pairs, published = mib
    edges = si.attribute_edges(model, pairs[:64], bos=True)
    ours, theirs = (found.scores.flatten()[edges.order] for found in (edges, published))
    correlation = np.corrcoef(ours, -theirs)[0, 1]
    curve = si.faithfulness(model, pairs[64:112], edges)
    cmd = trapezoid((1 - curve["faithfulness"]).abs(), curve["k"] / 32_491)
    print(f"Correlation {correlation:.3f}, CMD {cmd:.3f}\n{curve}")
    assert correlation >= 0.95 and cmd <= 0.03


@pytest.mark.extra
@pytest.mark.parametrize("bos", [True, False])
def test_162_of_gpt2s_edges_do_ioi(mib, bos):
    """The README says that they keep over 90% of the behaviour."""
    model, pairs, _ = mib
    circuit = si.find_circuit(model, pairs[:64], size=162, bos=bos)
    result = si.evaluate_circuit(model, pairs[112:260], circuit, draws=0, by_node=False)
    print(result)
    assert result.kl <= 0.15 and 0.9 < result.faithfulness <= 1.1
