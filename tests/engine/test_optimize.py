import math

import pytest
import torch

import site_interp as si
from tests import tiny
from tests.tiny import close

POINT = "blocks.0.hook_resid_post"
TOKENS = [torch.tensor([row], device=tiny.DEVICE) for row in ([5, 6, 7], [8, 9, 10, 11])]


def zeros(*shape):
    return torch.zeros(*shape, device=tiny.DEVICE)


def steer(model, **changes):
    """Fit a residual vector that promotes token 42."""
    arguments = {
        "params": {"v": zeros(32)},
        "hooks": lambda p, batch: [(POINT, lambda x, hook: x + p["v"])],
        "batches": TOKENS,
        "loss": lambda model, batch: -model(batch)[0, -1].log_softmax(-1)[42],
        "steps": 6,
        "lr": 0.3,
        "checkpoint_every": 2,
    }
    return si.optimize_hooks(model, **arguments | changes)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
def test_it_equals_a_plain_loop(model, reference, optimizer):
    v = zeros(32).requires_grad_()
    plain, losses = optimizer([v], lr=0.3), []
    with reference.model.model.layers[0].register_forward_hook(lambda m, args, out: out + v):
        for tokens in TOKENS * 3:
            plain.zero_grad()
            loss = -reference.last_logits(tokens).log_softmax(-1)[42]
            (loss + 0.1 * v.square().sum()).backward()
            plain.step()
            losses.append(loss.item())
    start = zeros(32)
    with torch.no_grad():
        fitted = steer(
            model,
            params={"v": start},
            optimizer=optimizer,
            penalty=lambda p: 0.1 * p["v"].square().sum(),
        )
    close(fitted.params["v"], v.detach(), 1e-3)
    assert fitted.history["loss"][1:].tolist() == pytest.approx(losses, abs=1e-3)
    assert list(fitted.checkpoints) == [0, 2, 4, 6]
    assert not start.any() and not start.requires_grad


def test_validation_keeps_the_best_checkpoint_and_not_the_last(model):
    fitted = steer(model, score_checkpoints=lambda model, all_: torch.tensor([3, 1, 2, math.nan]))
    assert fitted.best_step == 2
    close(fitted.params["v"], fitted.checkpoints[2]["v"], 0)

    fitted = steer(model, validation=iter(TOKENS))
    with model.hooks(fwd_hooks=[(POINT, lambda x, hook: x + fitted.params["v"])]):
        loss = sum(-model(t)[0, -1].log_softmax(-1)[42].item() for t in TOKENS) / 2
    assert fitted.history["validation_loss"].min() == pytest.approx(loss)


def test_the_penalty_counts_when_the_checkpoint_is_chosen(model):
    options = {"score_checkpoints": lambda model, all_: torch.tensor([1.0, 0.9, 0.8, 0.7])}
    assert steer(model, **options).best_step == 6
    assert steer(model, **options, penalty=lambda p: 10 * p["v"].abs().sum()).best_step == 0


def test_sub_batches_add_up(model):
    def one(model, tokens):
        return model(tokens)[0, -1, 42]

    whole = steer(model, batches=[TOKENS], loss=lambda m, batch: sum(one(m, t) for t in batch))
    parts = steer(model, batches=[TOKENS], loss=one, sub_batches=list)
    close(parts.params["v"], whole.params["v"])


def test_a_problem_that_turns_non_finite_fails_alone(model):
    def loss(model, step):
        values = -model(TOKENS[0].repeat(2, 1))[:, -1].log_softmax(-1)[:, 42]
        return values * torch.tensor([math.nan if step == 3 else 1, 1], device=tiny.DEVICE)

    fitted = steer(
        model,
        params={"v": zeros(2, 1, 32)},
        batches=range(1, 7),
        loss=loss,
    )
    assert list(fitted.failures) == [0] and "step 3" in fitted.failures[0]
    assert fitted.best_step == [2, 6]
    alone = steer(model, batches=TOKENS[:1])
    close(fitted.params["v"][1, 0], alone.params["v"], 1e-3)
    close(fitted.params["v"][0, 0], alone.checkpoints[2]["v"], 1e-3)


def test_batches_are_drawn_with_the_hooks_off(model):
    def batches():
        while True:
            assert not model.hook_dict[POINT].fwd_hooks
            yield TOKENS[0]

    assert len(steer(model, batches=batches()).history) == 7


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was_found(error):
    model = tiny.pair_of(tiny.plain_model()).model
    model.add_hook(POINT, lambda x, hook: None)
    model.train()
    model.blocks[1].eval()
    for weight in list(model.parameters())[::2]:
        weight.requires_grad_()

    def state():
        return (
            [
                len(point._forward_hooks) + len(point.fwd_hooks)
                for point in model.hook_dict.values()
            ],
            [(w.requires_grad, w.grad, w.sum().item()) for w in model.parameters()],
            [module.training for module in (*model.modules(), *model.original_model.modules())],
        )

    def loss(model, batch):
        assert not model.original_model.training
        value = model(batch).mean()
        if error:
            raise error
        return value

    before = state()
    if error:
        with pytest.raises(error):
            steer(model, loss=loss)
    else:
        steer(model, loss=loss)
    assert state() == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loss": lambda model, batch: model(batch).mean() * math.inf}, "infinite at step 1"),
        ({"hooks": lambda p, batch: []}, "does not depend on params"),
        ({"hooks": lambda p, batch: [("blocks.9.nothing", print)]}, "no hook point"),
        ({"batches": iter(TOKENS)}, "ran out after 2 of 6"),
        ({"loss": lambda model, batch: model(batch)[0, :, 0]}, "one a problem"),
        ({"params": {"v": zeros(32), "unused": zeros(1)}}, "'unused' never got a gradient"),
        ({"lr": 0}, "lr"),
        ({"validation": []}, "no batches"),
    ],
)
def test_mistakes_are_named(model, changes, cause):
    with pytest.raises(si.SiteError, match=cause):
        steer(model, **changes)
