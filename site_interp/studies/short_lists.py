"""What is the smallest set of heads that does the task?

Each λ of a path gives a fit, and its heads with α > 0.5 are a candidate. If some are longer than a
list may be, a fit to a budget of that length is one more candidate. The short list is the smallest
candidate that, injected hard, keeps the asked share of the dense fit's validation accuracy, or else
the one with the lowest validation loss. Test items play no part in the choice.
"""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from site_interp import display
from site_interp.data.task import Task, by_name
from site_interp.edits.injection import Injection
from site_interp.errors import OptionError, TaskWarning
from site_interp.methods.method import Failed, Fit
from site_interp.runs.run import Run
from site_interp.runs.store import Probe, Trial, derived
from site_interp.settings import HeadSearch
from site_interp.studies.analysis import Analysis, labelled, prompted, successes
from site_interp.studies.statistics import compare, with_intervals
from site_interp.viz.charts import BLUE, GREEN, GREY, Panels
from site_interp.viz.comparisons import Difference, by_kind, method_table
from site_interp.viz.section import Chart, Section
from site_interp.viz.tables import Table, plain_table, with_exact

DEFAULT = HeadSearch()


@dataclass(frozen=True)
class ShortList:
    """A set of heads for one task."""

    injection: Injection
    """α is 1 for the heads of the list, and 0 for the others."""
    fit: Injection
    """The sparse fit that it came from, or for a `budgeted` list the nearest longer one."""
    valid_accuracy: float
    dense_valid_accuracy: float
    keeps: bool
    """Whether it keeps the asked share of the dense fit's validation accuracy."""
    valid_loss: float
    budgeted: bool
    """Whether it was fitted to a budget of heads, and not with a λ."""
    valid_exact: float = math.nan
    """`valid_accuracy` by exact match."""
    dense_valid_exact: float = math.nan

    @property
    def heads(self) -> list[str]:
        return self.injection.heads()

    @property
    def sparsity(self) -> float:
        return self.fit.recipe["sparsity"]

    def _repr_html_(self) -> str:
        facts = {
            "λ": "none: a budget" if self.budgeted else self.sparsity,
            "validation accuracy": f"{self.valid_accuracy:.1%}",
            "dense": f"{self.dense_valid_accuracy:.1%}",
            "heads": " ".join(self.heads),
        }
        title = f"{self.fit.recipe['task']}: {len(self.heads)} heads"
        return display.card(title, facts, display.head_map(self.injection.alpha.tolist()))


def short_lists(
    run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT
) -> dict[str, ShortList | Failed]:
    """Each task's short list. Where no short candidate keeps the share, the best by loss."""
    return {
        name: found if isinstance(found, Failed) else _choose(found, search)
        for name, found in _candidates(run, tasks, search).items()
    }


def listed(run: Run, tasks: Sequence[Task], search: HeadSearch) -> list[tuple[Task, ShortList]]:
    """The tasks that have a short list, each with it."""
    found = successes(short_lists(run, tasks, search))
    return [(task, found[task.name]) for task in tasks if task.name in found]


def head_sets(
    run: Run, tasks: Sequence[Task], search: HeadSearch, given: Mapping[str, Injection] | None
) -> list[tuple[Task, Injection]]:
    """Tasks with the heads of their `given` injections, or else of their short lists, made hard."""
    if given is None:
        return [(task, short_list.injection) for task, short_list in listed(run, tasks, search)]
    if not isinstance(given, Mapping) or not all(isinstance(x, Injection) for x in given.values()):
        raise OptionError("heads must be a dict of injections by task name.")
    named = by_name(tasks)
    if unknown := [name for name in given if name not in named]:
        raise OptionError(f"heads has {unknown[0]!r}, which is none of the tasks.")
    return [(task, given[name].hard()) for name, task in named.items() if name in given]


def _choose(candidates: list[ShortList], search: HeadSearch) -> ShortList:
    longest = search.longest(candidates[0].fit.alpha.numel())
    short = [candidate for candidate in candidates if len(candidate.heads) <= longest]
    if keeping := [candidate for candidate in short if candidate.keeps]:
        return min(keeping, key=lambda candidate: (len(candidate.heads), -candidate.valid_accuracy))
    # The loss is steadier than accuracy on few items.
    return min(short, key=lambda candidate: candidate.valid_loss)


def _candidates(
    run: Run, tasks: Sequence[Task], search: HeadSearch
) -> dict[str, list[ShortList] | Failed]:
    """Each task's candidates, scored on its validation items, or else its first failure."""
    if run.recipe.tail or run.recipe.offset_lr:
        warnings.warn(
            "Short lists are fitted with gates alone, but this recipe's dense fits also have an "
            "offset or a tail, so the two do not compare. Use the paper's recipe for them.",
            stacklevel=3,
        )
    named = by_name(tasks)
    dense = run.injections(tasks)
    found = _sparse_fits(run, named, dense, search)
    paths = successes(found)
    trials = []
    probes = []
    for name, path in paths.items():
        sets = [fit.hard() for fit in path]
        for injection in (None, dense[name], *sets):
            trials.append(Trial(named[name], injection, split="valid", exact=None))
        probes.append(Probe(named[name], sets, split="valid", limit=run.recipe.n_valid))
    measured = run.measure(probes)
    scores = run.score(trials) if trials else pd.DataFrame()
    for (name, path), losses in zip(paths.items(), measured, strict=True):
        rows = scores[scores["task"] == name]
        if isinstance(losses, Failed):
            found[name] = losses
        elif not rows["n"].all():
            found[name] = Failed(rows["error"].max())
        else:
            found[name] = _scored_path(name, path, rows, losses, search)
    return found


def _sparse_fits(
    run: Run, tasks: dict[str, Task], dense: dict[str, Injection | Failed], search: HeadSearch
) -> dict[str, Any]:
    """Each task's fits at every λ and then, if one is too long, to a budget. Or its failure."""
    paths: dict[str, Any] = {}
    for name, dense_fit in dense.items():
        paths[name] = dense_fit if isinstance(dense_fit, Failed) else []

    def extend_paths(fits: list[Fit]) -> None:
        for fit, result in zip(fits, run.fits(fits), strict=True):
            path = paths[fit.task.name]
            if isinstance(path, list):
                paths[fit.task.name] = result if isinstance(result, Failed) else [*path, result]

    recipe = search.recipe(run.recipe)
    grid = itertools.product(successes(paths), search.sparsities)
    extend_paths([Fit(tasks[name], recipe=recipe, sparsity=sparsity) for name, sparsity in grid])
    budgeted = []
    for name, path in successes(paths).items():
        if _too_long(path, search):
            budget = search.longest(path[0].alpha.numel())
            budgeted.append(Fit(tasks[name], recipe=search.recipe(run.recipe, budget)))
    extend_paths(budgeted)
    return paths


def _too_long(fits: list[Injection], search: HeadSearch) -> list[Injection]:
    return [fit for fit in fits if len(fit.heads()) > search.longest(fit.alpha.numel())]


def _scored_path(
    name: str,
    path: list[Injection],
    scores: pd.DataFrame,
    losses: Float[Tensor, "fit item"],
    search: HeadSearch,
) -> list[ShortList]:
    """`scores` has a row for no injection, one for the dense fit, and one for each of `path`."""
    unaided, dense, *sparse = scores.itertuples()
    least = search.keep * dense.accuracy - 1e-9
    if unaided.accuracy and unaided.accuracy >= least:
        warnings.warn(
            f"{name}: the model keeps {search.keep:.0%} of the dense fit's validation accuracy "
            f"with no injection at all ({unaided.accuracy:.1%}), so the list says little. To find "
            "the heads behind what a model does already, use attribute.",
            TaskWarning,
            stacklevel=4,
        )
    longer = sorted(_too_long(path, search), key=lambda fit: len(fit.heads()))
    candidates = []
    for i, (fit, score) in enumerate(zip(path, sparse, strict=True)):
        budgeted = i == len(search.sparsities)
        candidate = ShortList(
            injection=fit.hard(),
            fit=longer[0] if budgeted else fit,
            valid_accuracy=score.accuracy,
            dense_valid_accuracy=dense.accuracy,
            keeps=score.accuracy >= least,
            valid_loss=losses[i].mean().item(),
            budgeted=budgeted,
            valid_exact=score.exact_accuracy,
            dense_valid_exact=dense.exact_accuracy,
        )
        candidates.append(candidate)
    return candidates


@dataclass
class _PathLabels:
    """The columns that `sparse_path` adds to a trial. The defaults are a failed task's."""

    sparsity: float = 0.0
    heads: int = 0
    names: str = ""
    chosen: bool = False
    keeps: bool = False
    budgeted: bool = False
    valid_accuracy: float = math.nan
    valid_exact: float = math.nan


def sparse_path(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """A row for each task's dense fit (`sparsity` 0) and each candidate, with its test accuracy.

    1. SITE is fitted several times with λ·Σα added to its loss. These are the sparse fits, and
       plain SITE is the dense one.
    2. Each sparse fit's heads with α > 0.5 are a candidate. A penalty cannot aim at a length, so if
       some candidates are too long, one more is fitted to a `head_budget`.
    3. The list is the smallest candidate that is short enough and, injected fully, keeps enough of
       the dense fit's validation accuracy. If none does, the lowest validation loss decides.

    `heads` counts a candidate's heads, `names` lists them, and `chosen` marks the short list. A
    candidate that is `budgeted` stands at the λ of the nearest longer one.
    """
    dense = run.injections(tasks)
    trials = []
    for task, found in zip(tasks, _candidates(run, tasks, search).values(), strict=True):
        if isinstance(found, Failed):
            trials.append(Trial(task, found, labels=vars(_PathLabels())))
            continue
        chosen = _choose(found, search)
        labels = _PathLabels(
            heads=chosen.fit.alpha.numel(),
            keeps=True,
            valid_accuracy=chosen.dense_valid_accuracy,
            valid_exact=chosen.dense_valid_exact,
        )
        trials.append(Trial(task, dense[task.name], labels=vars(labels)))
        for candidate in found:
            labels = _PathLabels(
                sparsity=candidate.sparsity,
                heads=len(candidate.heads),
                names=" ".join(candidate.heads),
                chosen=candidate is chosen,
                keeps=candidate.keeps,
                budgeted=candidate.budgeted,
                valid_accuracy=candidate.valid_accuracy,
                valid_exact=candidate.valid_exact,
            )
            trials.append(Trial(task, candidate.injection, exact=None, labels=vars(labels)))
    return labelled(run, with_intervals(run.score(trials)))


def sparse_heads(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> pd.DataFrame:
    """The short list beside the dense fit, and beside as many of the dense fit's top heads.

    In the form of `main_results`. `gain` is over the dense fit, and `heads` is the list's length.
    """
    dense = run.injections(tasks)
    lists = short_lists(run, tasks, search)
    sizes = {name: len(short_list.heads) for name, short_list in successes(lists).items()}
    trials = []
    for task in tasks:
        short_list = lists[task.name]
        as_many = partial(Injection.top, k=sizes.get(task.name, 0))
        methods = {
            "dense": dense[task.name],
            "top dense α": derived(dense[task.name], as_many),
            "short list": short_list if isinstance(short_list, Failed) else short_list.injection,
        }
        trials.append(prompted(task, 0))
        trials += [Trial(task, edit, labels={"method": name}) for name, edit in methods.items()]
    frame = compare(run.score(trials), "dense")
    counts = pd.Series(sizes, dtype=float)
    means = counts.groupby({task.name: task.kind for task in tasks}).mean().to_dict()
    pooled = frame["kind"].map(means | {"all": counts.mean()})
    heads = frame["task"].map(counts).where(frame["level"] == "task", pooled)
    return labelled(run, frame.assign(heads=heads))


def _ask(run: Run, tasks: Sequence[Task], search: HeadSearch = DEFAULT) -> tuple[pd.DataFrame, ...]:
    return sparse_heads(run, tasks, search), sparse_path(run, tasks, search)


_ABOUT = """\
SITE usually leaves many gates wide open. To find a few that are enough, it was fitted again \
with a penalty on open gates (λ), at several strengths. Each such sparse fit gives a set of \
heads, and validation accuracy picks one small set: the short list.

The bars compare it with SITE, and with as many of the heads that SITE's α ranks highest. The \
small plots follow each task's accuracy as the set grows. Their axes differ."""


def draw_sparse_heads(scores: pd.DataFrame, path: pd.DataFrame) -> Section:
    """From `studies.sparse_heads` and `studies.sparse_path`."""
    names = {"dense": "SITE", "top dense α": "SITE's top heads"}
    charts = {"sparse_heads_by_kind": by_kind(scores, names)}
    tables = {}
    if path["chosen"].any():
        charts["sparse_path"] = _path_chart(path[path["n"] > 0])
        tables["short_lists"] = _lists_table(path)
    gain = Difference("short list", "gain", "short list - SITE")
    tables["sparse_heads"] = method_table(scores, gain, names=names)
    tables["sparse_heads_exact"] = method_table(scores, exact_alone=True, names=names)
    return Section("A short list of heads", charts, tables, _ABOUT, "sparse_heads")


def _path_chart(path: pd.DataFrame) -> Chart:
    panels = Panels(path["task"], "Heads injected", "Accuracy (%)", height=220)
    for task, rows in path.groupby("task", sort=False):
        _add_path(panels, task, rows.sort_values("heads"))
    panels.figure.update_yaxes(nticks=5)
    text = "Each candidate set, injected hard. The short list is chosen on validation accuracy."
    return Chart(panels.finish(legend_traceorder="normal"), text, path)


def _add_path(panels: Panels, task: str, rows: pd.DataFrame) -> None:
    dense = rows[rows["sparsity"] == 0].iloc[0]
    sparse = rows[rows["sparsity"] > 0]
    chosen = rows[rows["chosen"]]
    x = sparse["heads"]
    hover = "Heads: %{x}<br>Accuracy: %{y:.1f}%"
    add = partial(panels.add, task, x=x, mode="lines", hovertemplate=hover)
    add(
        "95% interval",
        x=[*x, *x[::-1]],
        y=[*100 * sparse["low"], *100 * sparse["high"][::-1]],
        fill="toself",
        fillcolor="rgba(0,158,115,0.12)",
        line_width=0,
        hovertemplate=None,
        hoverinfo="skip",
    )
    level = [100 * dense["accuracy"]] * 2
    dashed = {"color": BLUE, "dash": "dash"}
    add(
        "SITE, test",
        x=[x.min(), x.max()],
        y=level,
        line=dashed,
        hovertemplate="Accuracy: %{y:.1f}%",
    )
    dotted = {"color": GREY, "dash": "dot", "width": 1.5}
    add("Sparse fits, validation", y=100 * sparse["valid_accuracy"], line=dotted)
    tested = 100 * sparse["accuracy"]
    add("Sparse fits, test", y=tested, mode="lines+markers", line_color=GREEN, marker_size=4)
    diamond = {"color": "black", "symbol": "diamond", "size": 9}
    add("Short list", x=chosen["heads"], y=100 * chosen["accuracy"], mode="markers", marker=diamond)


def _lists_table(path: pd.DataFrame) -> Table:
    dense = path[path["sparsity"] == 0].set_index("task").filter(like="valid_")
    rows = path[path["chosen"]].join(dense.add_prefix("dense_"), on="task")
    columns = {
        "Task": rows["task"],
        "Heads": rows["heads"],
        "λ": rows["sparsity"].map("{:g}".format).mask(rows["budgeted"], "budget"),
        "SITE (%)": with_exact(rows["dense_valid_accuracy"], rows.get("dense_valid_exact")),
        "Short list (%)": with_exact(rows["valid_accuracy"], rows.get("valid_exact")),
        "Keeps the share": rows["keeps"].map({True: "yes", False: "no"}),
    }
    return plain_table(
        f"Each task's short list, of the model's {path['heads'].max()} heads, and the validation "
        "accuracy that chose it, with exact accuracy after a slash. The mean length is "
        f"{rows['heads'].mean():.1f}. The CSV names the heads.",
        columns,
        rows,
    )


SPARSE = Analysis("sparse_heads", _ask, draw=draw_sparse_heads, group="short_lists", place=9)
