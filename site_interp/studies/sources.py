"""Which parts of the few-shot prompts does a task's embedding come from, and through which heads?

A head's z is a sum over the tokens that it reads, so the embedding is a sum over the parts of its
prompts. The needed heads are injected alone, and all parts are scaled together from 0 to 1. A
part's **worth** in a head is the integrated gradient of the loss along that line. The exact test
injects the embedding less one part.

The second question is whether the needed heads are induction heads. It is tested as Yin and
Steinhardt (2025) do, by ablating each set in few-shot prompts without the other set's members.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from site_interp.attribution.kinds import kinds_frame
from site_interp.data.heads import KINDS, ROLES, head_name
from site_interp.data.parts import TASK_PARTS
from site_interp.data.prompts import shuffled_train
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import highest
from site_interp.errors import require_count
from site_interp.runs.probes import EMBEDDING_BY_PART, EMBEDDING_GRADIENT, HEAD_KINDS
from site_interp.runs.run import Run
from site_interp.runs.store import Probe, Trial
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import Analysis, labelled, prompted, sound, successes, together
from site_interp.studies.controls import neutral_means, same_layers
from site_interp.studies.roles import NEEDED, Roles, fitted_roles, head_roles
from site_interp.studies.short_lists import DEFAULT
from site_interp.studies.statistics import compare, means_beside

_POINTS = 8  # The gradient is integrated by Gauss-Legendre quadrature, at this many points.
_EXAMPLES = 64
ByPart = Float[Tensor, "layer head part share_and_z"]
"""In the last dimension, a part's share of the attention is followed by its share of z."""


def embedding_sources(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT
) -> pd.DataFrame:
    """Split each task's embedding by the part of the few-shot prompts that each head read it from.

        sources = embedding_sources(run, tasks)
        sources.groupby("part")["worth"].sum()

    The result has a row for each task, head and part, with these columns:

    - `task` is the task's name. A task whose fits failed is left out.
    - `name`, `layer` and `head` say which head it is, and `role` is the head's role in the task.
    - `part` is the part of the few-shot prompts, such as `answers` or `query`.
    - `attention` is the share of the last token's attention that the head gives to the part, as a
      mean over the prompts that the embedding was taken from.
    - `worth` is the part's share, in nats, of a fall in the first token's loss: that from the
      needed heads zeroed to the needed heads injected. It is measured on up to 64 training
      examples, and it is 0 for the heads that are not needed.

    `source_tests` gives the exact tests.
    """
    shares, weights = (torch.tensor(x).float() for x in np.polynomial.legendre.leggauss(_POINTS))
    named = by_name(tasks)
    split = _split_embeddings(run, tasks, search)
    probes = {}
    for name, (roles, _) in split.items():
        needed = roles.needed
        line = [needed.replace(embedding=needed.embedding * (1 + share) / 2) for share in shares]
        task = shuffled_train(named[name], run.seed, "sources")
        probes[name] = Probe(task, line, split="train", limit=_EXAMPLES, of=EMBEDDING_GRADIENT)
    rows = []
    for name, gradients in successes(together(run.measure, probes)).items():
        roles, by_part = split[name]
        slope = torch.tensordot(weights / 2, gradients, dims=1)
        worths = (-(by_part[..., 1:] * slope[:, :, None]).sum(-1) + 0.0).tolist()
        attention = by_part[..., 0].tolist()
        for (layer, head), code in np.ndenumerate(roles.codes):
            labels = name, head_name(layer, head), layer, head, ROLES[code]
            for number, part in _parts_in(by_part).items():
                rows.append(
                    (*labels, part, attention[layer][head][number], worths[layer][head][number])
                )
    columns = ["task", "name", "layer", "head", "role", "part", "attention", "worth"]
    return pd.DataFrame(rows, columns=columns)


def source_tests(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """Inject the needed heads with the embedding less one part, and score the test items.

    The result has a row for each `method`, which is `0-shot`, `whole embedding`, `less PART` for
    each part, or `answers alone`. As in `main_results`, it has these other columns:

    - `level` says whether the row is of one `task`, of one `kind` of task, or of `all` tasks.
      `tasks` counts the row's tasks, and `n` counts their test items.
    - `accuracy` and `exact_accuracy` are the two accuracies, and `gain` is the paired difference in
      accuracy from the whole embedding. Each has a 95% interval, in the two columns after it.
    - `error` says why a task failed, if it did. `model` names the model, and `demonstrations` says
      how the run draws the demonstrations of few-shot prompts.
    """
    named = by_name(tasks)
    trials = []
    for name, (roles, by_part) in _split_embeddings(run, tasks, search).items():
        needed = roles.needed
        outputs = dict(zip(TASK_PARTS, by_part[..., 1:].unbind(2), strict=True))
        edits = {"whole embedding": needed}
        for part in _parts_in(by_part).values():
            edits[f"less {part}"] = needed.replace(embedding=needed.embedding - outputs[part])
        edits["answers alone"] = needed.replace(embedding=outputs["answers"])
        trials.append(prompted(named[name], 0))
        trials += [Trial(named[name], edit, labels={"method": how}) for how, edit in edits.items()]
    if not trials:
        return pd.DataFrame()
    return labelled(run, compare(run.score(trials), "whole embedding"))


def _split_embeddings(
    run: Run, tasks: Sequence[Task], search: HeadSearch
) -> dict[str, tuple[Roles, ByPart]]:
    """Return each task's roles, and its embedding as a sum over the parts, by task name."""
    found = successes(fitted_roles(run, tasks, search))
    recipe = run.recipe
    probes = {
        task.name: Probe(
            task,
            [None],
            split="train",
            limit=recipe.n_prompts,
            n_shots=recipe.n_shots,
            of=EMBEDDING_BY_PART,
        )
        for task in tasks
        if task.name in found
    }
    return {name: (found[name], x) for name, x in successes(together(run.measure, probes)).items()}


def _parts_in(by_part: ByPart) -> dict[int, str]:
    """Return the parts that the prompts have, by their numbers among `TASK_PARTS`."""
    return {i: part for i, part in enumerate(TASK_PARTS) if by_part[:, :, i, 0].any()}


def stored_kinds(run: Run, task: Task) -> pd.DataFrame:
    """Return `head_kinds` from the run folder, where it is filed under this task."""
    probe = Probe(task, [None], split="train", limit=1, of=HEAD_KINDS)
    return kinds_frame(sound(run.measure([probe])[0]))


def kinds_by_role(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """Set the heads' roles beside their kinds, with a row for each `task` and `kind`.

    The columns `needed`, `free` and `spared` hold the mean score, from `head_kinds`, of the heads
    in each role. `auroc` is the chance that a needed head scores higher than a spared one, so 0.5
    means that the kind does not tell the two apart.
    """
    roles = head_roles(run, tasks, search).drop(columns="kind")
    heads = roles.merge(stored_kinds(run, tasks[0]), on=["name", "layer", "head"])
    rows = []
    for task, own in heads.groupby("task", sort=False):
        for kind in KINDS:
            needed, free, spared = (own[kind][own["role"] == role] for role in ROLES[::-1])
            pairs = len(needed) * len(spared)
            auroc = stats.mannwhitneyu(needed, spared).statistic / pairs if pairs else np.nan
            rows.append((task, kind, needed.mean(), free.mean(), spared.mean(), auroc))
    return pd.DataFrame(rows, columns=["task", "kind", *ROLES[::-1], "auroc"])


def induction_tests(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT, *, draws: int = 3
) -> pd.DataFrame:
    """Ablate the needed heads, and the top induction heads, in few-shot prompts.

    The top induction heads are as many as the task's needed heads. Each set is also ablated without
    the members of the other. As in `necessity`, an ablated head gets the other tasks' mean at the
    prompt's last token.

    The result has a row for each `method`, which is `intact`, `needed`, `induction`,
    `needed, not induction` or `induction, not needed`. It has the columns of `source_tests`, but
    `gain` is the difference from the intact model. `heads` is the number of heads in the set.
    `random` is the accuracy with as many random heads of the same layers ablated, as a mean of
    `draws` draws.
    """
    require_count("draws", draws)
    named = by_name(tasks)
    found = successes(fitted_roles(run, tasks, search))
    means = neutral_means(run, tasks)
    induction = torch.tensor(stored_kinds(run, tasks[0])["induction"].to_numpy())
    shots = run.recipe.n_shots
    trials = []
    randoms = []
    for name, roles in found.items():
        needed = roles.codes == NEEDED
        top = highest(induction.view(needed.shape), int(needed.sum())) > 0
        sets = {"needed": needed, "induction": top}
        sets |= {"needed, not induction": needed & ~top, "induction, not needed": top & ~needed}
        ablated = roles.needed.replace(embedding=means[name])
        trials.append(Trial(named[name], n_shots=shots, labels={"method": "intact"}))
        for method, heads in sets.items():
            labels = {"method": method, "heads": int(heads.sum())}
            trial = Trial(named[name], ablated.replace(alpha=heads), n_shots=shots, labels=labels)
            trials.append(trial)
            for draw in range(draws):
                drawn = ablated.replace(alpha=same_layers(heads.float(), run.seed, draw))
                randoms.append(dataclasses.replace(trial, injection=drawn, exact=None))
    if not trials:
        return pd.DataFrame()
    scores = run.score(trials + randoms)  # One call lets all the trials share their prompts.
    frame = compare(scores[: len(trials)].drop(columns="heads"), "intact")
    drawn_scores = scores[len(trials) :]
    frame["heads"] = means_beside(frame, drawn_scores, "heads")
    frame["random"] = means_beside(frame, drawn_scores, "accuracy")
    return labelled(run, frame)


def _ask(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT
) -> tuple[pd.DataFrame, ...] | None:
    sources = embedding_sources(run, tasks, search)
    if sources.empty:
        return None
    questions = (source_tests, kinds_by_role, induction_tests)
    return sources, *(ask(run, tasks, search) for ask in questions)


SOURCES = Analysis(
    "embedding_sources", _ask, draw="embedding_sources", group="head_roles", place=8.7
)
