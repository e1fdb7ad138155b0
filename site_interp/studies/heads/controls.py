"""Does it matter what is injected, or only that the heads' own output is gone?"""

import dataclasses
from collections.abc import Callable, Sequence

import pandas as pd
import torch

from site_interp.data.heads import head_name
from site_interp.data.task import Task
from site_interp.edits.injection import Embedding, Injection
from site_interp.errors import require_known
from site_interp.methods.request import Failed, Fit
from site_interp.runs.requests import Probe, Trial
from site_interp.runs.run import Run
from site_interp.settings.head_search import HeadSearch
from site_interp.studies.analysis import Analysis
from site_interp.studies.comparisons import labelled, prompted
from site_interp.studies.heads.contrasts import neutral_means, other_embeddings, shuffled_labels
from site_interp.studies.heads.sparse import DEFAULT, listed
from site_interp.studies.intervals import Estimate, mean_of
from site_interp.studies.summaries import compare

CONTENT_ITEMS = 50
_CONTROLS = ("own", "zero", "zero-shot mean", "other task", "shuffled labels")
_CHANGES = ("released", "zeroed", "neutral")


def content_controls(
    run: Run,
    tasks: Sequence[Task],
    *,
    steps: int | None = None,
    controls: Sequence[str] = _CONTROLS[1:],
) -> pd.DataFrame:
    """α refitted, with the run's recipe, on embeddings that lack the task's content.

    In the form of `main_results`, with `gain` over the task's `own` embedding. The other task is
    the next in the list, and is named in `other_task`. With `steps`, every fit takes that many,
    the own one too. No fit has an offset or a tail, which would put the content back. `controls`
    can leave out some of the embeddings.
    """
    require_known(controls, _CONTROLS[1:], "content_controls")
    names = [name for name in _CONTROLS if name in ("own", *controls)]
    dense = run.injections(tasks)
    usable = [task for task in tasks if isinstance(dense[task.name], Injection)]
    others = other_embeddings(run, tasks)
    recipe = run.recipe.gates_alone().with_options({} if steps is None else {"steps": steps})
    zero_shot = dataclasses.replace(run.recipe, n_shots=0)
    embeddings: dict[str, Callable[[], Sequence[Embedding | Failed | None]]] = {
        "own": lambda: [None] * len(usable),
        "zero": lambda: [torch.zeros_like(dense[task.name].embedding) for task in usable],
        "zero-shot mean": lambda: run.embeddings([Fit(t, recipe=zero_shot) for t in usable]),
        "other task": lambda: [next(iter(others[task.name].values())) for task in usable],
        "shuffled labels": lambda: run.embeddings(
            [Fit(shuffled_labels(t, run.seed)) for t in usable]
        ),
    }
    asked = [
        Fit(task, recipe=recipe, embedding=embedding)
        for task, *found in zip(usable, *(embeddings[name]() for name in names), strict=True)
        for embedding in found
    ]
    refitted = iter(run.fits(asked))
    trials = []
    for task in tasks:
        dense_fit = dense[task.name]
        trials.append(prompted(task, 0))
        trials += [
            Trial(
                task,
                dense_fit if isinstance(dense_fit, Failed) else next(refitted),
                labels={"method": name},
            )
            for name in names
        ]
    frame = compare(run.score(trials), "own")
    donors = {name: next(iter(rest)) for name, rest in others.items()}
    return labelled(run, frame.assign(other_task=frame["task"].map(donors).fillna("")))


def head_content(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, *, items: int = CONTENT_ITEMS
) -> pd.DataFrame:
    """A row for each head of each short list, with its `role`.

    With the rest of the list injected, the head is `released` (left alone), `zeroed`, or given the
    other tasks' mean (`neutral`). Each column is the rise in the first token's loss over the first
    `items` test examples, with a paired 95% interval. The role is:

    - unclear: releasing it does no harm that the interval can show;
    - silenced: zeroing it gives at least half of what injecting it gives;
    - generic: zeroing does not, but the other tasks' mean does;
    - content: only the task's own embedding does.
    """
    lists = listed(run, tasks, search)
    means = neutral_means(run, tasks)
    probes = []
    for task, short_list in lists:
        variants = [short_list.injection]
        for layer, head in short_list.injection.alpha.nonzero().tolist():
            variants += _changed(short_list.injection, layer, head, means[task.name])
        probes.append(Probe(task, variants, split="test", limit=items))
    rows = []
    for (task, short_list), losses in zip(lists, run.measure(probes), strict=True):
        if isinstance(losses, Failed):
            continue
        rises = (losses[1:] - losses[0]).view(-1, len(_CHANGES), losses.shape[1]).double().numpy()
        for (layer, head), rise in zip(
            short_list.injection.alpha.nonzero().tolist(), rises, strict=True
        ):
            found = list(map(mean_of, rise))
            where = (task.name, head_name(layer, head), layer, head, losses.shape[1])
            rows.append((*where, _role(*found), *(value for row in found for value in row)))
    measures = [name + end for name in _CHANGES for end in ("", "_low", "_high")]
    return pd.DataFrame(rows, columns=["task", "name", "layer", "head", "n", "role", *measures])


def _changed(injection: Injection, layer: int, head: int, neutral: Embedding) -> list[Injection]:
    alpha = injection.alpha
    zeroed = injection.embedding
    swapped = injection.embedding
    alpha[layer, head] = 0
    zeroed[layer, head] = 0
    swapped[layer, head] = neutral[layer, head]
    return [
        injection.replace(alpha=alpha),
        *(injection.replace(embedding=t) for t in (zeroed, swapped)),
    ]


def _role(released: Estimate, zeroed: Estimate, neutral: Estimate) -> str:
    if not released[1] > 0:
        return "unclear"
    if zeroed[0] <= released[0] / 2:
        return "silenced"
    return "generic" if neutral[0] <= released[0] / 2 else "content"


def _ask(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> tuple[pd.DataFrame, ...]:
    return content_controls(run, tasks), head_content(run, tasks, search)


CONTROLS = Analysis("content_controls", _ask, draw="content_controls", group="head_roles", place=11)
