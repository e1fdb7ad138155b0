"""A stored result belongs to exactly what produced it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import site_interp as si
from site_interp.studies import Probe, Trial
from tests import tiny

SETTINGS = {"recipe": si.Recipe(**tiny.QUICK), "limit": 4, "shared_steps": 4, "progress": False}
STORED = Path(__file__).parents[1] / "stored"
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"


def fits(folder):
    return len(list(folder.glob("fits/*")))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("kind", ["lens", "torch", "attach", "autocast"])
def test_a_run_refuses_a_model_that_is_being_changed(kind, warm, tmp_path, model_folder, task):
    run = si.Run(tmp_path, model_folder, **SETTINGS)
    if warm:
        run.score([Trial(task)])
    model, before = run.model, set(tmp_path.rglob("*.json"))
    change = {
        "lens": lambda: model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 0 * x)]),
        "torch": lambda: model.original_model.model.layers[0].register_forward_hook(
            lambda *a: None
        ),
        "attach": lambda: tiny.random_injection(model).attach(model),
        "autocast": lambda: torch.autocast("cpu"),
    }
    with change[kind]():
        for asked in (run, si.Run(tmp_path, model, **SETTINGS)):
            for job in (asked.injections, lambda tasks, own=asked: own.score([*map(Trial, tasks)])):
                with pytest.raises(si.OptionError, match=r"has a hook|autocast"):
                    job([task])
    assert set(tmp_path.rglob("*.json")) == before and run.score([Trial(task)])["n"][0] == 4


def test_a_subclass_with_its_own_hooks_is_never_taken_for_its_tensors(tmp_path, model, task):
    class Quiet(si.Injection):
        def hooks(self, positions=None):
            return []

    plain, run = tiny.random_injection(model), si.Run(tmp_path, model, **SETTINGS)
    own = Quiet(plain.embedding, plain.alpha)
    probes = [Probe(task, [edit], split="valid", limit=2) for edit in (plain, own, None)]
    injected, quiet, unedited = run.measure(probes)
    tiny.close(quiet, unedited)
    assert (injected - quiet).abs().max() > 0.01
    run.score([Trial(task, plain), Trial(task, own)])
    assert len(list(tmp_path.glob("evaluations/*"))) == 2


def swap_layers(module, tokenizer):
    first, second = (layer.mlp.parameters() for layer in module.model.layers)
    for a, b in zip(first, second, strict=True):
        a.data, b.data = b.data, a.data


def scale_a_column(module, tokenizer):
    module.get_output_embeddings().weight.data[:, 3] *= 50


def negate_a_weight(module, tokenizer):
    next(module.model.layers[0].mlp.parameters()).data.neg_()


def edit_the_chat_template(module, tokenizer):
    tokenizer.chat_template = CHAT


CHANGES = [swap_layers, scale_a_column, negate_a_weight, edit_the_chat_template]


def save_changed(folder, change):
    module, tokenizer = tiny.plain_model(), tiny.tokenizer.__wrapped__()
    change(module, tokenizer)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_fitted_again_and_a_copy_is_not(change, tmp_path, task):
    model, folder = tiny.save_model(tmp_path / "model"), tmp_path / "run"
    run = si.Run(folder, model, **SETTINGS)
    run.injections([task])
    si.Run(folder, shutil.copytree(model, tmp_path / "copy"), **SETTINGS).injections([task])
    assert fits(folder) == 1
    change(run.model.original_model, run.model.tokenizer)  # in memory
    run.injections([task])
    assert fits(folder) == 2
    save_changed(model, change)
    si.Run(tmp_path / "run", model, **SETTINGS).injections([task])
    assert fits(folder) == 2 and len(list(folder.glob("embeddings/*"))) == 2


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace('"correct": "0', '"correct": "1'),
        lambda text: "{}",
        lambda text: text.replace("correct", "corect"),
        lambda text: text.replace("checksum", "checksun") + " ",
    ],
    ids=range(4),
)
def test_damage_to_an_evaluation_is_named(damage, released, tmp_path, model, task, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if released:
        shutil.copytree(STORED / "run-1", "run")
    source = "tiny-model" if released else model
    si.Run("run", source, **SETTINGS).score([Trial(task)])
    for path in Path("run/evaluations").iterdir():
        path.write_text(damage(path.read_text()))
    with pytest.raises(si.StorageError, match=r"evaluations.*damaged.*Delete it"):
        si.Run("run", source, **SETTINGS).score([Trial(task)])


@pytest.mark.parametrize("kind", ["failures", "models"])
def test_damage_to_any_other_file_is_named(kind, tmp_path, model_folder):
    long = si.load_task([("1" * 300, str(i)) for i in range(20)], name="long")
    si.Run(tmp_path, model_folder, **SETTINGS).injections([long])
    for path in (tmp_path / kind).iterdir():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"key": "0", "message": "?"}))
    with pytest.raises(si.StorageError, match=f"{kind}.*damaged"):
        si.Run(tmp_path, model_folder, **SETTINGS).injections([long])
