"""oneDNN's products give what torch's own do. Tiny models' weights are too small to reach them."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

import site_interp as si
from site_interp.models import half_weights, linear_layers
from site_interp.models.half_weights import HalfLayer
from site_interp.models.packing import packed_weights
from tests import tiny
from tests.tiny import close

pytestmark = pytest.mark.skipif(
    not linear_layers.suits_onednn(nn.Parameter(torch.empty(256, 256))),
    reason="no oneDNN kernel here",
)


@pytest.mark.parametrize("packed", [False, True, "in half"])
@pytest.mark.parametrize("rows", [(1,), (3, 5), (2, 170), (0,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("on_intel", "avx512"), [(False, True), (True, True), (False, False)])
def test_outputs_and_gradients_of_both_orders(rows, packed, dtype, on_intel, avx512, monkeypatch):
    monkeypatch.setattr(linear_layers, "_ON_INTEL", on_intel)
    monkeypatch.setattr(linear_layers, "_HAS_AVX512", avx512)
    torch.manual_seed(0)
    layers = [nn.Linear(300, 257), nn.Tanh(), Conv1D(290, 257), nn.Linear(290, 300, bias=False)]
    model = nn.Sequential(*layers).to(dtype).requires_grad_(False)
    x = torch.randn(*rows, 600, dtype=dtype)[..., ::2].requires_grad_()

    def results():
        y = model(x)
        (first,) = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(again.sum(), x)

    expected = results() if rows != (0,) else None
    with (
        linear_layers.fast_products(model),
        packed_weights(model, packed == "in half") if packed else nullcontext(),
    ):
        if expected is None:
            assert model[0](x).shape == (0, 257)
        else:
            step = model(x).grad_fn.next_functions[0][0]
            by_onednn = avx512 or rows != (2, 170)
            assert (
                dtype != torch.float32 or (type(step).__name__ == "_ProductBackward") == by_onednn
            )
            for found, wanted in zip(results(), expected, strict=True):
                close(found, wanted, 1e-5 if dtype == torch.float32 else 2e-2)
    assert not any({"forward", linear_layers.PACKED} & vars(layer).keys() for layer in layers)


def test_a_whole_fit_is_the_same_with_packed_weights(each, task, monkeypatch):
    options = tiny.QUICK | {"recipe": "tuned", "batch_size": 2}
    expected = si.fit(each.model, task, **options).history
    monkeypatch.setattr(linear_layers, "_SMALLEST", 1)
    monkeypatch.setattr("site_interp.engine.lockstep._gains_from_packing", lambda *_: True)
    found = si.fit(each.model, task, **options).history
    assert found["loss"][1:].tolist() == pytest.approx(expected["loss"][1:], rel=2e-3)


def layers_of(dtype):
    """Return layers in fp32, whose weights were stored in this dtype."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 257), nn.Tanh(), Conv1D(290, 257))
    return model.to(dtype).float().requires_grad_(False)


def output_and_gradient(model, rows=3):
    x = torch.randn(2, rows, 600, generator=torch.Generator())[..., ::2].requires_grad_()
    y = model(x).mul_(2)
    return y, *torch.autograd.grad(y.square().sum(), x)


def held_in_half(model):
    packed = (vars(layer).get(linear_layers.PACKED) for layer in model)
    return sum(isinstance(weight, HalfLayer) for weight in packed)


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize(
    ("dtype", "scale", "halved"),
    [
        (torch.float16, 1, 2),
        (torch.bfloat16, 1, 2),
        (torch.float32, 1, 0),
        (torch.bfloat16, 2**-16, 0),
        (torch.bfloat16, 2**22, 0),
    ],
)
def test_weights_are_held_in_half_only_where_that_loses_nothing(dtype, scale, halved, rows):
    model = layers_of(dtype)
    for weight in model.parameters():
        weight *= scale
    before = [weight.clone() for weight in model.parameters()]
    expected = output_and_gradient(model, rows)
    with linear_layers.fast_products(model), packed_weights(model, in_half=True):
        assert held_in_half(model) == halved
        if scale <= 1:  # beyond which the tanh turns rounding into noise
            for found, wanted in zip(output_and_gradient(model, rows), expected, strict=True):
                close(found, wanted, 1e-5)
    assert all(map(torch.equal, model.parameters(), before))


HOOKS = [None, "new input", "input in place", "its data", "its history", "peek", "output in place"]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_layers_that_read_one_input_are_joined_and_hooks_still_act(name, hook, monkeypatch):
    monkeypatch.setattr(linear_layers, "_SMALLEST", 1)
    model = tiny.pair_of(tiny.plain_model(tiny.CONFIGS[name]()).half().float()).model
    q, k, v = (model.blocks[1].attn.submodules[kind].original_component for kind in "qkv")

    def results():
        x = torch.randn(2, 3, q.in_features, generator=torch.Generator()).requires_grad_()
        given = x.tanh() * 1
        if hook == "peek":
            with torch.no_grad():
                k(given)
        outputs = [q(given).square()]
        if hook == "its data":
            given.data.mul_(2)
        if hook == "its history":
            given.add_(x - x.detach())
        if hook == "input in place":
            given.detach().mul_(2)
        outputs.append(k(2 * given if hook == "new input" else given))
        outputs.append(v(given).mul_(2) if hook == "output in place" else v(given))
        y = torch.cat([*outputs, q(given)], -1)
        (first,) = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(again.sum(), x)

    expected = results()
    with linear_layers.fast_products(model), packed_weights(model, in_half=True):
        assert len({vars(layer)[linear_layers.PACKED].joined for layer in (q, k, v)}) == 1
        for found, wanted in zip(results(), expected, strict=True):
            close(found, wanted)


def test_outputs_that_no_layer_took_are_freed():
    first, _, _ = half_weights.in_fp16([torch.ones(8, 8)] * 3, [None] * 3)
    joined = weakref.ref(first.joined)
    output = first.output(torch.ones(1, 8, requires_grad=True))
    del first, _
    assert output.requires_grad
    assert joined() is None


@pytest.mark.parametrize(
    ("space", "name"),
    [("mkldnn", name) for name in linear_layers._ROUTINES]
    + [("quantized", name) for name in half_weights._ROUTINES],
)
def test_torchs_own_product_serves_where_a_private_routine_is_missing(space, name, monkeypatch):
    routines = getattr(torch.ops, space)
    others = {*linear_layers._ROUTINES, *half_weights._ROUTINES} - {name}
    rest = {other: getattr(routines, other) for other in others if hasattr(routines, other)}
    monkeypatch.setattr(torch.ops, space, SimpleNamespace(**rest))
    model = layers_of(torch.bfloat16)
    expected = output_and_gradient(model)
    with linear_layers.fast_products(model), packed_weights(model, in_half=True):
        assert not held_in_half(model)
        for found, wanted in zip(output_and_gradient(model), expected, strict=True):
            close(found, wanted, 1e-5)
    x = torch.randn(4, 300)
    close(linear_layers.linear(x, model[0].weight), x @ model[0].weight.T, 1e-5)


def test_a_weight_that_changes_or_trains_inside_a_job_is_seen():
    layer = nn.Linear(256, 256).requires_grad_(False)
    x = torch.randn(2, 256)
    with linear_layers.fast_products(layer):
        layer.weight.data.zero_()
        close(layer(x), layer.bias.expand(2, -1))
        layer.requires_grad_(True)(x).sum().backward()
    close(layer.weight.grad[0], x.sum(0))


def test_hooks_in_place_and_torchs_transforms_work_as_without_it():
    layer = nn.Linear(256, 256).requires_grad_(False)
    x, tangent = torch.randn(2, 2, 3, 256)

    def results():
        given = x.clone().requires_grad_()
        layer(given).mul_(2).square().sum().backward()
        slope = torch.func.grad(lambda x: layer(x).square().sum())(x)
        return given.grad, slope, torch.func.jvp(layer, (x,), (tangent,))[1]

    expected = results()
    with linear_layers.fast_products(layer):
        for found, wanted in zip(results(), expected, strict=True):
            close(found, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gpt2s_gelu_keeps_its_values_and_gradients(dtype):
    layer = NewGELUActivation()
    x = torch.linspace(-12, 12, 999, dtype=dtype).requires_grad_()

    def results():
        return layer(x), *torch.autograd.grad(layer(x).sum(), x)

    expected = results()
    with linear_layers.fast_products(layer):
        assert ("Gelu" in type(layer(x).grad_fn).__name__) == (dtype == torch.float32)
        for found, wanted in zip(results(), expected, strict=True):
            close(found, wanted)
    assert "forward" not in vars(layer)
