"""The paper's architectures, NF4, device maps, and models that cannot be had."""

import json
import subprocess

import bitsandbytes.functional as bnb
import pandas as pd
import pytest
import torch
import transformers as tf

import site_interp as si
from site_interp.cli import main
from site_interp.models.placement import placement
from tests import hub, paper_models, tiny
from tests.reference import Reference
from tests.tiny import close

GPUS = torch.cuda.device_count()
INPUTS = ["cat", "a much longer input"]
BASELINES = {
    "fv": {"fv_prompts": 2, "fv_effect_prompts": 1},
    "mtv": {"mtv_steps": 2, "n_prompts": 2},
}
pytestmark = pytest.mark.slow


def plain(folder, **options):
    options = {"dtype": torch.float32, "device_map": tiny.DEVICE} | options
    module = tf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)
    return Reference(module, tf.AutoTokenizer.from_pretrained(folder))


def assert_follows(model, reference, task):
    """Capture, the loss, two steps of Adam and generation all equal the plain reference's."""
    prompt = reference.prompt("cat", task.train[:2])
    embedding = si.task_embedding(model, [prompt])
    close(embedding, reference.head_outputs(prompt), 1e-3)
    one = si.Task("one", train=task.train[:1], valid=task.valid[:2], test=task.test[:2])
    fitted = si.fit(model, one, embedding=embedding, steps=2, n_shots=0, progress=False)
    assert fitted.alpha.dtype == torch.float32
    close(fitted.checkpoints[2], reference.train([[(task.train[0], embedding)]] * 2)[2], 2e-3)
    expected = [reference.reply(reference.query(x), embedding, fitted.alpha, 4) for x in INPUTS]
    assert si.generate(model, INPUTS, fitted, max_new_tokens=4) == expected
    return fitted


@pytest.mark.parametrize("name", paper_models.NAMES)
def test_each_of_the_papers_models_follows_the_reference(name, tmp_path, task, monkeypatch):
    folder = paper_models.save(name, tmp_path)
    started = []
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *args, **_: started.append(args))
    model = si.load_model(folder, device=tiny.DEVICE)
    monkeypatch.undo()
    assert not started  # so nothing was installed
    reference = plain(folder)
    assert type(model.original_model) is type(reference.model)
    assert ("Gemma" in name) == (type(reference.model) is tf.Gemma3ForConditionalGeneration)
    fitted = assert_follows(model, reference, task)

    tokens = reference.tokens(reference.query("cat"))
    with fitted.attach(reference.model):
        served = reference.last_logits(tokens)
    close(served, reference.logits(reference.query("cat"), fitted.embedding, fitted.alpha))
    template = si.Template(chat=bool(reference.tokenizer.chat_template))
    options = {"template": template, "n_shots": 1, "n_valid": 2}
    vector = si.fit(model, task, method="fv", **options, **BASELINES["fv"])
    assert vector.vector.shape == (64,) and vector.vector.any()


@pytest.mark.parametrize("name", [*paper_models.FOUR_BIT, "Gemma-3-4B-pt"])
def test_nf4_follows_the_reference_with_rounded_weights(name, tmp_path, task):
    folder = paper_models.save(name, tmp_path)
    model = si.load_model(folder, device=tiny.DEVICE, quantization="nf4")
    assert all(w.dtype == torch.uint8 or w.numel() <= 512 for w in model.blocks.parameters())
    reference = plain(folder)
    for path, weight in reference.model.get_decoder().layers.named_parameters():
        if "_proj" in path:
            weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.data, quant_type="nf4"))
    fitted = assert_follows(model, reference, task)
    fitted.check_model(plain(folder).model)  # the identity holds across NF4


@pytest.mark.parametrize("name", ["gpt2", "neox"])
def test_nf4_leaves_fused_projections_whole(name, tmp_path, task):
    model = si.load_model(tiny.save_model(tmp_path, name), device=tiny.DEVICE, quantization="nf4")
    assert torch.uint8 in {weight.dtype for weight in model.parameters()}
    mine, exact = (si.fit(m, task, **tiny.QUICK).embedding for m in (model, tiny.pair(name).model))
    assert 0 < (mine - exact).norm() < 0.5 * exact.norm()


def test_a_quantised_checkpoint_is_not_quantised_again(model_folder, tmp_path):
    bits = tf.BitsAndBytesConfig(load_in_4bit=True)
    plain(model_folder, quantization_config=bits).model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(si.ModelError, match="quantised already"):
        si.load_model(tmp_path, quantization="nf4")
    assert torch.uint8 in {weight.dtype for weight in si.load_model(tmp_path).parameters()}


def split(folder, first, second):
    """The embedding and block 0 in one place, and the rest in another."""
    names = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
    places = dict.fromkeys(names, first)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)
    return si.load_model(folder, device_map=places)


def needs(count):
    return pytest.mark.skipif(count > GPUS, reason=f"needs {count} CUDA GPUs")


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Mixtral-8x7B-v0.1"])
@pytest.mark.parametrize(
    "places",
    [
        ("cpu", "disk"),
        pytest.param(("disk", "cpu"), marks=pytest.mark.extra),
        pytest.param((0, "cpu"), marks=needs(1)),
        pytest.param((0, 1), marks=needs(2)),
    ],
    ids=str,
)
def test_a_split_model_gives_the_whole_ones_results(name, places, tmp_path, task):
    folder = paper_models.save(name, tmp_path / "model")
    model, whole = split(folder, *places), si.load_model(folder, device="cpu")
    assert len({weight.device for weight in model.original_model.parameters()}) == 2
    fitted = assert_follows(model, plain(folder), task)
    fitted.check_model(whole)
    for method, options in BASELINES.items():
        mine, its = (
            si.fit(m, task, method=method, n_shots=1, n_valid=2, **options) for m in (model, whole)
        )
        assert si.generate(model, INPUTS, mine) == si.generate(whole, INPUTS, its)
    pd.testing.assert_frame_equal(si.head_kinds(model), si.head_kinds(whole), atol=0.011)
    for own in (whole, model):
        si.Run(tmp_path / "run", own, recipe=si.Recipe(**tiny.QUICK)).injections([task])
    assert len(list((tmp_path / "run/fits").iterdir())) == 1


@pytest.mark.parametrize("how", ["whole", "disk", "nf4"])
def test_a_backward_pass_holds_no_offloaded_or_unpacked_weight(how, tmp_path):
    folder = paper_models.save("Mixtral-8x7B-v0.1", tmp_path)
    options = {"device": "cpu", "quantization": "nf4" if how == "nf4" else None}
    model = split(folder, "disk", "cpu") if how == "disk" else si.load_model(folder, **options)
    alpha, held = torch.full((2, 8), 0.5, requires_grad=True), []
    hooks = si.injection_hooks(torch.ones(2, 8, 8), alpha)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: held.append(x.numel()) or x, lambda x: x
    ):
        loss = model.run_with_hooks(torch.tensor([[3]]), fwd_hooks=hooks, stop_at_layer=1).sum()
    loss.backward()
    assert alpha.grad[0].all() and (max(held) >= 64 * 64) == (how == "whole")
    assert all(w.is_meta == (how == "disk") for w in model.blocks[0].parameters())


@needs(1)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cuda_stays_near_the_cpu(model_folder, task, dtype):
    mine = si.fit(si.load_model(model_folder, device="cuda", dtype=dtype), task, **tiny.QUICK)
    exact = si.fit(si.load_model(model_folder, device="cpu"), task, **tiny.QUICK)
    tolerance = 1e-3 if dtype == "float32" else 0.1
    assert (mine.embedding - exact.embedding).norm() < tolerance * exact.embedding.norm()
    assert mine.history["loss"][1] == pytest.approx(exact.history["loss"][1], rel=tolerance)


@pytest.mark.extra
def test_the_commands_take_a_device_map_and_nf4(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = paper_models.save("Gemma-3-4B-pt", tmp_path / "model")
    quick = [f"--{name.replace('_', '-')}={value}" for name, value in tiny.QUICK.items()]
    loaded, load = [], si.load_model
    monkeypatch.setattr(
        si, "load_model", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1]
    )
    offload = ["--device-map=auto", "--max-memory", "cpu=500KB"]
    assert main(["fit", "demo-past", f"--model={folder}", *quick, "--n-valid=1", *offload]) == 0
    use = ["--injection=demo-past.safetensors", "--quantization=nf4", "--dtype=bfloat16"]
    use.append("--max-new-tokens=3")
    assert main(["evaluate", "demo-past", "--limit=2", f"--model={folder}", *use]) == 0
    assert "n = 2" in capsys.readouterr().out
    assert set(loaded[0].original_model.hf_device_map.values()) == {"cpu", "disk"}
    assert {p.dtype for p in loaded[1].parameters()} == {torch.uint8, torch.bfloat16}


def test_a_run_keeps_nf4_results_apart_and_reopens_them(model_folder, task, tmp_path):
    recipe = si.Recipe(**tiny.QUICK)
    small = si.Run(
        tmp_path, model_folder, recipe=recipe, dtype="bf16", quantization="nf4"
    ).injections([task])
    reopened, _ = si.studies.open_run(tmp_path)
    assert torch.equal(reopened.injections([task])[task.name].embedding, small[task.name].embedding)
    full = si.Run(tmp_path, model_folder, recipe=recipe).injections([task])
    assert not torch.equal(full[task.name].embedding, small[task.name].embedding)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device_map": "everywhere"}, "device_map must be"),
        ({"device_map": '{"": 99}'}, "no device cuda:99"),
        ({"max_memory": {"cpu": "1GB"}}, "needs device_map"),
        ({"device_map": "auto", "max_memory": {"cpu": "lots"}}, "sizes such as"),
        ({"quantization": "int3"}, "must be nf4"),
    ],
)
def test_bad_placement_is_refused(model_folder, options, cause):
    with pytest.raises(si.OptionError, match=cause):
        si.load_model(model_folder, **options)


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("gated/llama", "Accept its terms at https://huggingface.co/gated/llama.*hf auth login"),
        ("forbidden/llama", "HTTP 403: Enable access to gated repositories"),
        ("nobody/nothing", "Check the spelling"),
        ("/no/such/folder", "no such folder"),
        ("some/t5", "no causal language model. Use a model of"),
        ("some/ctrl", "TransformerLens does not support.*Use a model of"),
        ("some/future", "Upgrade transformers"),
        ("some/custom", "needs code of its own"),
    ],
)
def test_a_model_that_cannot_be_had_says_what_to_do(name, cure, monkeypatch, tmp_path):
    configs = {kind: {"model_type": kind} for kind in ("t5", "ctrl", "future", "custom")}
    configs["custom"]["auto_map"] = {"AutoConfig": "own.Config"}
    files = {f"some/{kind}/main/config.json": json.dumps(c).encode() for kind, c in configs.items()}
    with hub.serving(files, monkeypatch, tmp_path), pytest.raises(si.ModelError, match=cure):
        si.load_model(name)


def test_mps_is_taken_only_when_asked_for_and_then_with_its_warning(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("transformer_lens.utilities.devices._mps_warned", False)
    assert placement(None, "auto", None, None, None)["device_map"] == {"": torch.device("cpu")}
    assert list(placement(None, "auto", "auto", None, None)["max_memory"]) == ["cpu"]
    with pytest.warns(UserWarning, match="MPS"):
        placement("mps", "auto", None, None, None)
