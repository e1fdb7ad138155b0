"""`measure` and `fit_edit` on pairs."""

import pytest
import torch

import site_interp as si
from tests import reference_patching as plain
from tests.attribution.test_scores import PAIRS
from tests.tiny import close


def scaled(reference, pair, gate):
    """The last logits, with each MLP's output scaled at the last token."""

    def change(component, values):
        layer, part = component
        return torch.cat([values[:-1], gate[layer] * values[-1:]]) if part == "mlp" else values

    return plain.run(reference, pair.clean, change)[0]


def differences(reference, gate, pairs=PAIRS):
    return torch.tensor([plain.logit_diff(reference, p, scaled(reference, p, gate)) for p in pairs])


def test_measure_reads_each_metric_of_pairs(model, reference):
    edits = {"mine": si.ScaleMLPs(gate=torch.tensor([0.2, 1.5])), "plain": None}
    mine, unedited = differences(reference, [0.2, 1.5]), differences(reference, [1, 1])
    table = si.measure(model, PAIRS, edits, by_item=True)
    close(torch.tensor(table.to_numpy()).float(), torch.stack([mine, unedited], dim=1))
    assert si.measure(model, PAIRS, edits, limit=1).name == "logit_diff"
    accuracy = si.measure(model, PAIRS, edits, metric="accuracy")["mine"]
    assert accuracy == pytest.approx((mine > 0).float().mean().item())
    p, q = (scaled(reference, PAIRS[0], gate).log_softmax(-1) for gate in ([1, 1], [0.2, 1.5]))
    kl = si.measure(model, PAIRS, edits, metric="kl", limit=1)
    assert kl.tolist() == pytest.approx([(p.exp() * (p - q)).sum().item(), 0], abs=1e-4)

    def length(logits, targets, examples):
        return torch.tensor([len(pair.clean) for pair in examples])

    assert si.measure(model, PAIRS[2:], edits, metric=length)["plain"] == len(PAIRS[2].clean)


def test_fit_edit_raises_the_logit_difference_and_holds_out_the_last_pairs(
    model, reference, tmp_path
):
    options = {"make": lambda p: si.ScaleMLPs(gate=p["g"]), "params": {"g": torch.ones(2)}}
    edit = si.fit_edit(model, PAIRS[:1], loss="logit_diff", steps=10, **options)
    assert differences(reference, edit.gate.cpu())[0] > differences(reference, [1, 1])[0] + 0.3
    bare = si.fit_edit(model, PAIRS, bos=False, steps=1, **options)
    usual, told = (si.measure(model, PAIRS, {"a": bare}, bos=bos)["a"] for bos in (None, False))
    assert usual == told
    edit.save(tmp_path / "a.safetensors")
    assert si.Edit.load(tmp_path / "a.safetensors").recipe["loss"] == "logit_diff"
    history = si.fit_edit(model, PAIRS, loss="logit_diff", steps=1, n_valid=2, **options).history
    start = differences(reference, [1, 1])
    assert history["loss"][1] == pytest.approx(-start[0].item(), abs=1e-4)
    assert history["validation_loss"][0] == pytest.approx(-start[1:].mean().item(), abs=1e-4)
    with pytest.raises(si.OptionError, match="leaves none"):
        si.fit_edit(model, PAIRS, n_valid=3, **options)
    with pytest.raises(si.OptionError, match="loss must be first_token, logit_diff"):
        si.fit_edit(model, PAIRS, loss="line", **options)


def test_an_option_of_the_other_kind_is_refused(model, task):
    for source, option in [
        (PAIRS, {"n_shots": 2}),
        (PAIRS, {"split": "valid"}),
        (task, {"bos": True}),
    ]:
        with pytest.raises(si.OptionError, match=f"{next(iter(option))} is for"):
            si.measure(model, source, {"plain": None}, **option)
