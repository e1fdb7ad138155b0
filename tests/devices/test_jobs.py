"""Every public job runs on the device, and gives what it gives on the CPU."""

import functools
import json

import pandas as pd
import pytest
import torch

import site_interp as si
from site_interp.cli import main
from site_interp.engine import activations, optimize, passes
from site_interp.models.loading import to_bridge
from tests import tiny

PAIRS = [("Q: 12 cat\nA:", "Q: 34 cat\nA:", "s", "c"), ("Q: 123 a\nA:", "Q: 5 a\nA:", "c", "b")]
EVEN = [("Q: 123:", "Q: 453:", "s", "c"), ("Q: 908:", "Q: 917:", "c", "b")]
"""Where every token has a partner, a run skips whatever its result does not need."""
FEW = {"limit": 3, "max_new_tokens": 3}
LIGHT = {"n_shots": 2, "n_valid": 3}
simulated = pytest.mark.skipif(tiny.DEVICE != "simulated", reason="a real device allows some")


@functools.cache
def on_cpu(name="llama"):
    return to_bridge(tiny.plain_model(name), tiny.tokenizer(name in tiny.WITH_BOS))


def last_alpha(injection):
    return injection.checkpoints[max(injection.checkpoints)]


def losses(model, task, edit):
    return si.measure(model, task, {"edit": edit, "plain": None}, metric="nll", limit=3).to_numpy()


def fitted_by(method, **options):
    return lambda model, task: losses(model, task, si.fit(model, task, method=method, **options))


def own_fit(model, task):
    edit = si.fit_edit(
        model,
        task,
        make=lambda p: si.ScaleMLPs(gate=2 * p["s"].sigmoid()),
        params={"s": torch.zeros(2)},
        penalty=lambda p: p["s"].square().sum(),
        steps=2,
        lr=0.1,
    )
    return losses(model, task, edit)


def tokens_of(model):
    return torch.tensor([[5, 6, 7], [8, 9, 10]], device=si.models.architecture.input_device(model))


def own_hooks(model, task):
    return si.optimize_hooks(
        model,
        params={"v": torch.zeros(32)},
        hooks=lambda p, batch: [("blocks.0.hook_resid_post", lambda x, hook: x + p["v"])],
        batches=[tokens_of(model)],
        validation=[tokens_of(model)],
        loss=lambda model, batch: model(batch).square().mean(),
        steps=2,
        lr=0.01,
    ).params["v"]


def hooked(model, task):
    edit = tiny.random_injection(model)
    store = {}
    hooks = si.injection_hooks(edit.embedding, edit.alpha) + si.capture_hooks(store, 2)
    logits = model.run_with_hooks(tokens_of(model), fwd_hooks=edit.hooks([1, 2]) + hooks)
    return torch.cat([logits.flatten(), store[1].flatten()])


def attached(model, task):
    with si.attach(model, [tiny.random_injection(model), None]):
        return model.original_model.generate(tokens_of(model), max_new_tokens=3, do_sample=False)


def attributed(**options):
    return lambda model, task: si.attribute(model, PAIRS, steps=3, **options).heads


def carded(model, task):
    found = si.attribute(model, task, edit=tiny.random_injection(model), limit=2, points=1)
    explorer = si.explorer.AttributionExplorer(model, task, found)
    explorer.ablate(found.top(2))
    card = explorer.card
    return [*card.direct["logit"], *card.kinds["share"], *explorer.answers["metric_ablated"]]


def circuit_tests(pairs, size, model, task):
    circuit = si.find_circuit(model, pairs, size=size, steps=2)
    return si.evaluate_circuit(model, pairs, circuit, draws=1, by_node=size < 10).tests["metric"]


JOBS = {
    "capture": lambda m, t: si.capture(m, ["a cat", "dogs"], "hook_mlp_out"),
    "task_embedding": lambda m, t: si.task_embedding(m, ["a cat", "dogs"]),
    "fit": lambda m, t: last_alpha(si.fit(m, t, sparsity=0.01, **tiny.QUICK)),
    "fit, tuned": lambda m, t: last_alpha(si.fit(m, t, recipe="tuned", batch_size=2, **tiny.QUICK)),
    "fit, head_budget": lambda m, t: si.fit(m, t, head_budget=3, **tiny.QUICK).history["loss"][1:],
    "fit_shared": lambda m, t: last_alpha(si.fit_shared(m, [t], **tiny.QUICK)[t.name]),
    "fv": fitted_by("fv", fv_prompts=2, fv_effect_prompts=1, fv_layer="best", **LIGHT),
    # With few masks, a head that is in none has a gradient of rounding alone, which Adam follows.
    "mtv": fitted_by("mtv", n_prompts=2, mtv_steps=2, **LIGHT),
    "task_vector": fitted_by("task_vector", n_prompts=2, **LIGHT),
    "i2cl": fitted_by("i2cl", i2cl_steps=2, i2cl_batch_size=2, **LIGHT),
    "fit_edit": own_fit,
    "optimize_hooks": own_hooks,
    "evaluate": lambda m, t: si.evaluate(m, t, n_shots=2, **FEW).examples.to_json(),
    "generate": lambda m, t: json.dumps(si.generate(m, ["a", "b"], tiny.random_injection(m))),
    "labels": lambda m, t: (
        si.generate(m, ["a"], labels=["s a", "s b", "c"], probabilities=True)
        .select_dtypes("number")
        .to_numpy()
    ),
    "measure": lambda m, t: si.measure(m, t, {0: tiny.random_injection(m)}, metric="kl", limit=3),
    "transfer_matrix": lambda m, t: si.transfer_matrix(
        m, [t], {t.name: tiny.random_injection(m)}, **FEW
    ).to_numpy(),
    "hooks": hooked,
    "attach": attached,
    "patch": attributed(method="patch", metric="kl"),
    "patch, even": lambda m, t: si.attribute(m, EVEN, method="patch").heads,
    "gradient": attributed(method="gradient", ablation="zero", metric="nll"),
    "integrated": attributed(ablation="mean", candidates=2),
    "gates": attributed(method="gates", direction="denoising"),
    "faithfulness": lambda m, t: si.faithfulness(m, PAIRS, torch.eye(2, 8), ks=[2])["metric"],
    "explorer": carded,
    "edges": lambda m, t: si.attribute_edges(m, PAIRS, points=2, ablation="mean").scores,
    "paths": lambda m, t: si.patch_paths(m, PAIRS, to=["a1.h0<k>", "logits"]).heads,
    "circuit": functools.partial(circuit_tests, PAIRS, 5),
    "circuit, even": functools.partial(circuit_tests, EVEN, 60),
    "whole answers": attributed(metric="answer_diff"),
    "attention": lambda m, t: (
        si.attribute_attention(m, PAIRS).to_frame().sort_values(["name", "at", "reads"])["score"]
    ),
    "knock_out": lambda m, t: [si.knock_out(m, PAIRS, at="END", reads="diff1").effect],
    "kinds": lambda m, t: si.head_kinds(m)[["induction", "previous_token"]],
    "explain": lambda m, t: si.explain(m, t, size=3, steps=2, n_shots=2, limit=2).tests["metric"],
    "measure, pairs": lambda m, t: si.measure(m, si.load_pairs(PAIRS), {"plain": None}),
}


def assert_same(found, expected):
    if isinstance(found, str):
        assert found == expected
    else:
        found, expected = (
            x.detach().cpu() if torch.is_tensor(x) else torch.tensor(pd.DataFrame(x).to_numpy())
            for x in (found, expected)
        )
        tiny.close(found, expected, 5e-3)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_gives_what_it_gives_on_the_cpu(name, model, task):
    assert_same(JOBS[name](model, task), JOBS[name](on_cpu(), task))


@pytest.mark.parametrize("name", [name for name in tiny.CONFIGS if name != "llama"])
@pytest.mark.extra
def test_each_architecture_fits_and_attributes(name, task):
    for job in (JOBS["fit"], JOBS["integrated"]):
        assert_same(job(tiny.pair(name).model, task), job(on_cpu(name), task))


@pytest.fixture
def small_device(monkeypatch):
    """One on which the tiny model is large."""
    monkeypatch.setattr("site_interp.models.placement.free_bytes", lambda device: 200_000)


def test_a_model_that_is_small_for_its_device_loads_in_float32(tmp_path):
    tiny.plain_model().bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert si.load_model(tmp_path, device=tiny.DEVICE).original_model.dtype == torch.float32


@pytest.mark.extra
def test_a_whole_study_runs_in_the_checkpoints_dtype_and_keeps_it(tmp_path, capsys, small_device):
    tiny.plain_model().bfloat16().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    flags = f"--model {tmp_path}/model --run {tmp_path}/run --out {tmp_path}/out --formats html"
    flags += " --tasks demo-plural demo-past --limit 2 --n-prompts 1 --n-shots 2 --steps 1"
    flags += " --n-valid 2 --shared-steps 1 --sparsities 0.1 --sparse-steps 1 --seeds 2"
    flags += " --head-roles --role-steps 1 --short-lists --max-heads 2"
    assert main(["study", *flags.split(), "--device", tiny.DEVICE]) == 0
    assert "in bfloat16, its checkpoint's dtype" in capsys.readouterr().err
    assert main(["study", *flags.split(), "--device", "cpu", "--dry-run"]) == 0
    assert "holds every result" in capsys.readouterr().out
    run = si.Run(tmp_path / "run", tmp_path / "model", device=tiny.DEVICE)
    assert run.model.original_model.dtype == torch.bfloat16


def test_a_folder_that_began_in_float32_stays_so_on_the_device(tmp_path, task, small_device):
    tiny.plain_model().half().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    for device in ("cpu", tiny.DEVICE):
        run = si.Run(tmp_path / "run", tmp_path / "model", device=device)
        assert run.store.key() and run.model.original_model.dtype == torch.float32
    model = si.load_model(tmp_path / "model", device=tiny.DEVICE)
    assert model.original_model.dtype == torch.float16
    assert last_alpha(si.fit(model, task, **tiny.QUICK)).std() > 0


@simulated
@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (passes.Placed, "on", lambda self, other: self.tensor, "on one device"),
        (activations, "_read", lambda one, *_: one.logits().numpy(), "to numpy"),
        (optimize._Objective, "penalty_of", lambda _, p: p["logits"].double().sum(), "float64"),
    ],
)
def test_a_fault_that_is_put_back_is_found(owner, name, fault, message, model, task, monkeypatch):
    si.capture_heads(model, ["a"])  # the first use of a model would report it in other words
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises((RuntimeError, TypeError), match=message):
        JOBS["fit"](model, task)
