"""`fit_edit`, which fits the fields of any edit to a task or to pairs."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from site_interp.data.pairs import Pairs
from site_interp.data.prompts import Template, TemplateLike
from site_interp.data.task import Task
from site_interp.edits.edit import Edit
from site_interp.edits.interventions import check_edits, template_of
from site_interp.engine.jobs import running
from site_interp.engine.lockstep import Problem, fit_problems, problem_history
from site_interp.engine.metrics import TRIAL_ROWS, Metric, metric_name, nll, try_on_items
from site_interp.engine.optimize import Params, require_params
from site_interp.engine.pair_items import pair_items, require_task_or_pairs, require_unset
from site_interp.engine.questions import Questions, fit_record
from site_interp.errors import OptionError, require_count
from site_interp.models.architecture import input_device
from site_interp.models.identity import ModelIdentity
from site_interp.user_code import takes

_TARGETS = ("first_token", "answer", "line")
_PAIR_LOSSES = ("first_token", "logit_diff", "later_years")


def fit_edit(
    model: TransformerBridge,
    task: Task | Pairs,
    *,
    make: Callable[[Params], Edit],
    params: Mapping[str, Tensor],
    steps: int = 100,
    lr: float = 0.1,
    batch_size: int = 8,
    seed: int = 0,
    loss: str | Metric = "first_token",
    penalty: Callable[[Params], Tensor] | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
    n_valid: int = 0,
    checkpoint_every: int = 50,
    template: TemplateLike | None = None,
    bos: bool | None = None,
    allow_other_model: bool = False,
    token_budget: int | None = None,
    progress: bool = True,
) -> Edit:
    """Fit an edit's fields to a task or to pairs by gradient descent, and return the edit.

        edit = fit_edit(model, task, make=lambda p: ScaleMLPs(gate=2 * p["s"].sigmoid()),
                        params={"s": torch.zeros(30)}, steps=100, lr=0.1)

    Args:
        task: A task, or pairs as `measure` takes them. The last `n_valid` pairs are held out. With
            pairs, `loss="logit_diff"` raises the logit difference, and a loss function may also
            take `wrong`.
        make: A function that builds the edit, or a chain of edits, from the current parameters.
        params: The parameters' initial values. They are left unchanged, and copies of them are
            fitted on the model's device.
        batch_size: The number of zero-shot training examples in each step. They are drawn with
            replacement, according to `seed`.
        loss: `first_token`, `answer` or `line` is the cross-entropy of the answer's first token, of
            the whole answer, or of the answer and the end of its line. You can also give a function
            `f(logits, targets)`, as `measure` takes. If all training answers start with the same
            tokens, the first token is the one that follows those.
        penalty: A function of the parameters, added to the loss.
        optimizer: The optimiser's class, which is called as `optimizer(parameters, lr=lr)`.
        n_valid: Keep the checkpoint with the lowest loss on this many validation examples. With
            0, the last step is kept.
        template: The prompts' template. The default is the template that the edit is meant for.

    The returned edit has the losses by step in `history`, and the fit's settings in `recipe`. The
    fit runs `optimize_hooks`, and reuses the computation of the tokens that the edit leaves alone.
    """
    if isinstance(task, Pairs):
        require_unset("a task. Pairs are used as written", template=template)
    else:
        require_task_or_pairs(task)
        require_unset("pairs. For a task, give template=Template(bos=...)", bos=bos)
    require_count("steps", steps, 0)
    require_count("batch_size", batch_size)
    require_count("seed", seed, 0)
    require_count("n_valid", n_valid, 0)
    require_params(params)
    is_of_logits = callable(loss) and not takes(loss, "plain") and not takes(loss, "answer")
    named = _PAIR_LOSSES if isinstance(task, Pairs) else _TARGETS
    if not is_of_logits and loss not in (*named, "nll"):
        raise OptionError(f"loss must be {', '.join(named)} or a function of logits and targets.")
    targets = str(loss) if loss in _TARGETS else "first_token"

    def only(stacked: Params) -> Params:
        """Take the only row. `fit_problems` has a row for each problem, and here there is one."""
        return {name: tensor[0] for name, tensor in stacked.items()}

    with running(model, token_budget, progress):
        start = {
            name: tensor.detach().to(input_device(model))[None] for name, tensor in params.items()
        }
        first = make(only(start))
        if not isinstance(first, Edit):
            raise OptionError(f"make must return an Edit, not a {type(first).__name__}.")
        check_edits([first], model, allow_other_model)
        if first.scope == "generated" and targets == "first_token":
            raise OptionError(
                "An edit whose scope is `generated` cannot change the answer's first token. Fit "
                'it on a task, with loss="answer" or loss="line".'
            )
        drawing: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "n_valid": n_valid}
        settings = drawing | {"loss": metric_name(loss), "lr": lr}
        if isinstance(task, Pairs):
            metric = "nll" if loss == "first_token" else loss
            items, function, *_ = pair_items(model, task, [first], metric, bos, as_loss=True)
            problem = Problem.of_items(items, seed, **drawing)
            recipe = {"pairs": task.name, "seed": int(seed), **settings}
            record: dict[str, Any] = {"identity": ModelIdentity.of(model), "recipe": recipe}
            if bos is not None:
                record["template"] = dataclasses.replace(first.template, bos=bos)
        else:
            prompts = template_of([first], template) or Template()
            function = loss if callable(loss) else nll
            if callable(loss):
                some = Questions(task=task, template=prompts, split="train", limit=TRIAL_ROWS)
                try_on_items(model, loss, some.items(model, past_shared=True))
            drawing.update(seed=seed, loss=targets, past_shared=True)
            problem = Problem.of(model, [task], prompts, **drawing)
            record = fit_record(model, task, prompts, seed, settings)
        fitted = fit_problems(
            model,
            [problem],
            make=lambda stacked: [make(only(stacked))],
            params=start,
            lr=lr,
            loss=function,
            penalty=None if penalty is None else lambda stacked: penalty(only(stacked)).reshape(1),
            optimizer=optimizer,
            checkpoint_every=checkpoint_every,
        )
        history, record["recipe"]["best_step"] = problem_history(fitted, 0)
        return make(only(fitted.params)).with_record(**record, history=history)
