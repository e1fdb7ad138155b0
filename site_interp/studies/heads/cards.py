"""What does one head do in one task?"""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch

from site_interp.data.heads import HeadCard, head_name, parse_head
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.engine.inspection import direct_logits, last_token_attention
from site_interp.engine.jobs import running
from site_interp.engine.questions import Questions
from site_interp.errors import OptionError, TaskError
from site_interp.methods.request import Failed
from site_interp.models.tokens import Prompter
from site_interp.runs.requests import Probe
from site_interp.runs.run import Run
from site_interp.studies.heads.contrasts import neutral_means

_ITEMS = 20
_PROMOTED = 8


def head_card(
    run: Run,
    tasks: Sequence[Task],
    task: str,
    head: str,
    *,
    fits: Mapping[str, Injection | Failed] | None = None,
    fit_name: str | None = None,
    injected: Injection | None = None,
) -> HeadCard:
    """The card of a head, such as `L12H3`, in the task of that name among `tasks`.

    `fits`, by task name, are the injections that it describes: by default the run's dense fits.
    `fit_name` names them in the title. The head is removed twice: from that injection, or from
    `injected` in its place, and from few-shot prompts as `necessity` does.
    """
    named = by_name(tasks)
    fit_name = fit_name or ("dense" if fits is None else "given")
    fits = run.injections(tasks) if fits is None else fits
    if task not in named or task not in fits:
        raise OptionError(f"task must be one of {', '.join(named)}, not {task!r}.")
    injection = fits[task]
    model = run.model
    shots = run.recipe.n_shots
    if isinstance(injection, Failed):
        raise TaskError(injection.message)
    layer, index = parse_head(head, *injection.alpha.shape)
    alphas = [
        (n, float(i.alpha[layer, index])) for n, i in fits.items() if isinstance(i, Injection)
    ]

    prompter = Prompter(model, injection.template)
    questions = Questions(
        task=named[task], template=injection.template, split="valid", n_shots=shots, seed=run.seed
    )
    prompt = questions.prompt(prompter, 0)
    with running(model, run.token_budget):
        weights = last_token_attention(model, prompt, layer)[index]
        logits = direct_logits(model, layer, index, injection.embedding[layer, index])
    best = logits[: len(prompter.tokenizer)].topk(_PROMOTED)

    return HeadCard(
        head_name(layer, index),
        task,
        shots,
        pd.DataFrame(alphas, columns=["task", "alpha"]),
        pd.DataFrame(
            {"position": range(len(prompt)), "token": prompter.pieces(prompt), "weight": weights}
        ),
        pd.DataFrame({"token": prompter.pieces(best.indices.tolist()), "logit": best.values}),
        _removal(run, tasks, named[task], injected or injection, (layer, index)),
        fit_name,
    )


def _removal(
    run: Run, tasks: Sequence[Task], task: Task, injection: Injection, where: tuple[int, int]
) -> pd.DataFrame:
    alone = torch.zeros_like(injection.alpha)
    shots = run.recipe.n_shots
    alone[where] = 1
    ablated = injection.replace(embedding=neutral_means(run, tasks)[task.name], alpha=alone)
    probes = [
        Probe(
            task,
            [injection, injection.replace(alpha=injection.alpha * (1 - alone))],
            split="valid",
            limit=_ITEMS,
        ),
        Probe(task, [injection.top(0), ablated], split="valid", limit=_ITEMS, n_shots=shots),
    ]
    settings = [("Injected", "without this head"), (f"{shots}-shot", "this head mean-ablated")]
    rows = []
    for names, losses in zip(settings, run.measure(probes), strict=True):
        if isinstance(losses, Failed):
            raise TaskError(losses.message)
        found = zip(names, (False, True), (-losses).exp().mean(1).tolist(), strict=True)
        rows += [(*row, losses.shape[1]) for row in found]
    return pd.DataFrame(rows, columns=["setting", "removed", "probability", "n"])
