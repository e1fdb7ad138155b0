import itertools
import random

import numpy as np
import pytest
import torch

import site_interp as si
from site_interp.data import prompts
from tests import tiny
from tests.tiny import QUICK, close


def expected_fit(reference, tasks, seed=0, batch_size=1, sparsity=0.0):
    """The reference's embeddings, and its α and validation loss at steps 0, 2 and 4."""
    embeddings = [reference.embedding(prompts.embedding_examples(t, 3, 2, seed)) for t in tasks]
    draws = prompts.training_draws([len(task.train) for task in tasks], seed)
    batches = [
        [(tasks[t].train[i], embeddings[t]) for t, i in itertools.islice(draws, batch_size)]
        for _ in range(4)
    ]
    alphas = reference.train(batches, sparsity=sparsity)[::2]
    pairs = list(zip(tasks, embeddings, strict=True))
    losses = [
        np.mean([reference.validation_loss(task.valid[:4], t, alpha) for task, t in pairs])
        for alpha in alphas
    ]
    return embeddings, alphas, losses


def assert_fit(injection, embedding, alphas, losses, sparsity=0.0):
    close(injection.embedding, embedding)
    close(torch.stack(list(injection.checkpoints.values())), torch.stack(alphas), 1e-3)
    assert injection.history["validation_loss"].dropna().tolist() == pytest.approx(losses, abs=2e-3)
    best = np.argmin(
        [loss + sparsity * a.sum().item() for loss, a in zip(losses, alphas, strict=True)]
    )
    assert injection.recipe["best_step"] == 2 * best
    close(injection.alpha, alphas[best], 1e-3)


def test_fit_equals_algorithm_1(each, task):
    (embedding,), alphas, losses = expected_fit(each.reference, [task], seed=3)
    assert_fit(si.fit(each.model, task, seed=3, **QUICK), embedding, alphas, losses)


def test_lockstep_fits_each_equal_algorithm_1(model, reference, tasks, monkeypatch):
    monkeypatch.setattr("site_interp.methods.fitting.GROUP_SIZE", 3)
    specs = [si.FitSpec(task, seed=seed) for seed, task in enumerate(tasks)]
    specs += [si.FitSpec(tasks[2], seed=2, sparsity=0.3)]
    expected = [expected_fit(reference, [s.task], s.seed, 3, s.sparsity) for s in specs]
    for budget in (16_384, 150, 30):
        fitted = si.fit_all(model, specs, batch_size=3, token_budget=budget, **QUICK)
        for spec, injection, ((embedding,), *rest) in zip(specs, fitted, expected, strict=True):
            assert_fit(injection, embedding, *rest, spec.sparsity)


@pytest.mark.parametrize("name", ["llama", "neox"])  # without and with biases
def test_a_fit_on_two_threads_and_onednn_equals_algorithm_1(name, task, monkeypatch):
    model, reference = tiny.pair(name)
    monkeypatch.setattr("site_interp.models.linear_layers._SMALLEST", 1)
    torch.set_num_threads(2)
    try:
        injection = si.fit(model, task, **QUICK)
    finally:
        torch.set_num_threads(1)
    (embedding,), *rest = expected_fit(reference, [task])
    assert_fit(injection, embedding, *rest)
    assert not any("forward" in vars(m) for m in model.modules() if type(m) is torch.nn.Linear)


def test_fit_shared_equals_algorithm_1_over_all_tasks(model, reference, tasks):
    uneven = [si.Task("few", tasks[0].train, tasks[0].valid[:1], tasks[0].test), *tasks[1:]]
    embeddings, alphas, losses = expected_fit(reference, uneven)
    shared = si.fit_shared(model, uneven, **QUICK)
    assert list(shared) == [task.name for task in uneven]
    for injection, embedding in zip(shared.values(), embeddings, strict=True):
        assert_fit(injection, embedding, alphas, losses)


def test_fit_many_equals_fit_and_refuses_duplicate_names(model, tasks):
    many = si.fit_many(model, tasks, seed=1, template=5, **QUICK)
    for task in tasks:
        close(many[task.name].alpha, si.fit(model, task, seed=1, template=5, **QUICK).alpha, 1e-3)
        assert many[task.name].template == si.Template("input: {x} output: {y}\n")
    with pytest.raises(si.OptionError, match="Two tasks are named"):
        si.fit_many(model, [tasks[0], tasks[0]])


def test_a_seed_decides_the_fit_and_global_state_is_untouched(model_folder, task):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    model = si.load_model(model_folder, device="cpu")
    first, again, other = (si.fit(model, task, seed=seed, **QUICK) for seed in (0, 0, 1))
    si.evaluate(model, task, n_shots=2, limit=2)
    assert state() == before
    assert torch.equal(first.checkpoints[4], again.checkpoints[4])
    assert not torch.equal(first.embedding, other.embedding)
    assert not torch.equal(first.checkpoints[4], other.checkpoints[4])


def test_it_fits_where_the_user_turned_gradients_off(model, task):
    expected = si.fit(model, task, **QUICK).checkpoints[4]
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            close(si.fit(model, task, **QUICK).checkpoints[4], expected)


def test_a_non_finite_fit_spares_its_neighbours(model, task):
    huge = torch.full((2, 8, 6), 3e38)
    with pytest.raises(si.FitError, match="1 of 2 fits failed") as caught:
        si.fit_all(model, [si.FitSpec(task, embedding=huge), si.FitSpec(task)], **QUICK)
    failed, spared = caught.value.results
    assert isinstance(failed, si.NonFiniteError)
    close(spared.alpha, si.fit(model, task, **QUICK).alpha)
    with pytest.raises(si.NonFiniteError, match="demo-plural"):
        si.fit(model, task, embedding=huge, **QUICK)


def test_an_interrupted_fit_leaves_only_the_users_hook(task):
    model, passes = tiny.pair_of(tiny.plain_model()).model, itertools.count()

    def mine(z, hook):
        if z.requires_grad and next(passes) == 2:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.attn.hook_z", mine)
    model.train()
    with pytest.raises(KeyboardInterrupt):
        si.fit(model, task, **QUICK)
    points = set(model.hook_dict.values())
    assert [handle.user_hook for point in points for handle in point.fwd_hooks] == [mine]
    assert model.training and model.original_model.training


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_shots": 500}, "135 training examples.*need 501"),
        ({"n_shots": 100}, "100-shot prompt 1.*context holds 512"),
        ({"step": 3}, "Unknown option 'step'"),
        ({"lr": -1}, "lr"),
        ({"sparsity": float("nan")}, "sparsity"),
        ({"embedding": torch.zeros(3, 3, 3)}, r"\(3, 3, 3\)"),
    ],
)
def test_mistakes_are_named(model, task, options, cause):
    with pytest.raises(si.SiteError, match=cause):
        si.fit(model, task, **QUICK | options)


def test_a_fit_to_a_budget_follows_the_reference(model, reference, task):
    embedding = tiny.random_injection(model).embedding
    one = si.Task("one", train=task.train[:1], valid=task.valid[:2], test=task.test[:2])
    recipe = {"head_budget": 5, "steps": 10, "lr": 0.7, "checkpoint_every": 1, "n_shots": 0}
    specs = [si.FitSpec(one, embedding=embedding), si.FitSpec(task, embedding=-embedding)]
    fitted = si.fit_all(model, specs, **recipe)[0]
    expected = reference.train_to_budget([task.train[0]] * 10, embedding, 5, 0.7)
    masks = [fitted.checkpoints[step] for step in range(1, 11)]
    # Adam's first step moves every logit by ±lr, so heads tie there and rounding picks among them.
    for mask, logits in zip(masks, expected, strict=True):
        assert mask.sum() == 5 and logits[mask == 1].min() > logits[mask == 0].max() - 1e-3
    losses = [reference.loss(task.train[0], embedding, mask).item() for mask in masks[4:-1]]
    assert fitted.history["loss"][6:].tolist() == pytest.approx(losses, abs=1e-3)


def test_every_route_to_a_fit_applies_the_same_checks(model, task):
    broken = si.Task("broken", [*task.train, ("x", "a\nb")], task.valid, task.test)
    for route in (si.fit_many, si.fit_shared):
        with pytest.raises(si.TaskError, match="line break"):
            route(model, [broken], **tiny.QUICK)
    with pytest.raises(si.TaskError, match="line break"):
        si.fit_all(model, [si.FitSpec(broken)], **tiny.QUICK)
    with pytest.raises(si.OptionError, match="Unknown option 'steps'"):
        si.fit_all(model, [si.FitSpec(task, method="fv")], steps=3)
    with pytest.raises(si.OptionError, match="demo-plurals"):
        si.fit_shared(model, [task], embeddings={"demo-plurals": torch.zeros(2, 8, 6)})


def test_a_head_budget_holds_in_a_fit_of_no_steps(model, task):
    fitted = si.fit(model, task, head_budget=3, **QUICK | {"steps": 0})
    assert len(fitted.heads()) == 3
