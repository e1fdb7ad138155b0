"""The `heads` command, which prints each task's head roles or its short list of heads."""

import dataclasses
import math
import sys
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tyro.conf import Positional

import site_interp as si
from site_interp.cli.options import RunOptions, exit_status
from site_interp.data.heads import head_name
from site_interp.data.task import Task
from site_interp.errors import require_count
from site_interp.settings import SEEDS, HeadSearch

if TYPE_CHECKING:
    import pandas as pd

    from site_interp.runs.run import Run

_HEADS_SHOWN = 10
_FEW_ITEMS = 20
_NEEDS = {
    "content": "need this task's embedding",
    "generic": "work on the other tasks' mean",
    "silenced": "only have to be silenced",
    "": "show no clear need",
}
_PARTS = {
    "input": "the input",
    "template": "the template",
    "first token": "the first token",
    "last token": "the last token",
    "": "no one part",
}


@dataclass(frozen=True, kw_only=True)
class Heads(RunOptions):
    """Print the heads that a task needs injected, the heads that it needs left alone, and tests.

    The first kind of head is called needed, and the second spared. Every other head is free. The
    tests check these roles on the task's test items.
    """

    tasks: Positional[tuple[str, ...]]
    """The tasks to study. Each is a name, a file, a folder, or the name of a group of tasks."""
    search: HeadSearch = dataclasses.field(default_factory=HeadSearch)
    seeds: int = SEEDS
    """The number of seeds whose roles are compared, counted up from --seed. 1 skips that step."""
    short_list: bool = False
    """In place of the roles, print the fewest heads that keep most of SITE's accuracy."""

    def execute(self) -> int:
        require_count("seeds", self.seeds)
        tasks = si.load_tasks(self.tasks, **self.read_options())
        run = self.open_run()
        if self.short_list:
            self._print_short_lists(run, tasks)
        else:
            self._print_roles(run, tasks)
        return exit_status(run.failures)

    def _print_roles(self, run: "Run", tasks: list[Task]) -> None:
        studies = si.studies
        roles = studies.head_roles(run, tasks, self.search)
        tasks = [task for task in tasks if task.name in set(roles["task"])]
        if not tasks:
            return
        tests = studies.role_tests(run, tasks, self.search).query("level == 'task'")
        needed = studies.needed_heads(run, tasks, self.search)
        needs = studies.head_content(run, tasks, heads=needed)
        attention = studies.spared_attention(run, tasks, self.search)
        agreement = None
        if self.seeds > 1:
            agreement = studies.role_agreement(run, tasks, self.search, seeds=self.seeds)
        for name, own in roles.groupby("task", sort=False):
            counts = [
                f"{(own['role'] == role).sum()} {role}" for role in ("needed", "spared", "free")
            ]
            print(f"{name}: of {len(own)} heads, {', '.join(counts)}")
            print("  Needed heads stay injected under a penalty on every gate.")
            _print_groups(needs[needs["task"] == name], "need", _NEEDS)
            print(
                "  Spared heads stay uninjected under a reward for every gate. "
                "They attend mostly to:"
            )
            _print_groups(attention[attention["task"] == name], "attends_to", _PARTS)
            _print_tests(tests[tests["task"] == name])
            if agreement is not None:
                for row in agreement[agreement["task"] == name].dropna().itertuples():
                    print(
                        f"  {row.seeds} seeds agree on the {row.role} heads at κ = {row.kappa:.2f}."
                    )

    def _print_short_lists(self, run: "Run", tasks: list[Task]) -> None:
        path = si.studies.sparse_path(run, tasks, self.search)
        plain = run.score([si.studies.Trial(task, split="valid", exact=False) for task in tasks])
        scores = si.studies.head_scores(run, tasks, self.search)
        effects = scores[scores["score"] == "causal effect"]
        for name, n_valid in zip(plain["task"], plain["n"], strict=True):
            rows = path[path["task"] == name]
            if rows["chosen"].any():
                self._print(rows, n_valid)
                _print_effects(effects[effects["task"] == name])

    def _print(self, path: "pd.DataFrame", n_valid: int) -> None:
        dense = path.iloc[0]
        chosen = path[path["chosen"]].iloc[0]
        how = "fitted to that budget" if chosen["budgeted"] else f"at λ = {chosen['sparsity']:g}"
        print(
            f"{chosen['task']}: {chosen['heads']} of {dense['heads']} heads, {how}\n"
            f"  {chosen['names'] or '(none)'}\n"
            f"  validation {chosen['valid_accuracy']:.1%} (dense {dense['valid_accuracy']:.1%}), "
            f"n = {n_valid}\n"
            f"  test {chosen['accuracy']:.1%} (dense {dense['accuracy']:.1%}), n = {chosen['n']}"
        )
        if not math.isnan(exact := chosen["exact_accuracy"]):
            print(f"  exact match on test {exact:.1%} (dense {dense['exact_accuracy']:.1%})")
        if n_valid < _FEW_ITEMS:
            cause = f"only {n_valid} validation items chose the list"
            print(f"warning: {chosen['task']}: {cause}, so the choice is noisy.", file=sys.stderr)
        if not chosen["keeps"]:
            share = f"{self.search.keep:.0%} of the dense fit's validation accuracy"
            longer = path[path["keeps"] & (path["sparsity"] > 0)]["heads"]
            cause = f"no set on the path keeps {share}. Try lower --sparsities, or a lower --keep."
            if len(longer):
                cause = (
                    f"it takes {longer.min()} heads to keep {share}. Raise --max-heads to allow "
                    "that many."
                )
            cause += f" This is the best set of up to {self.search.longest(dense['heads'])}."
            print(f"warning: {chosen['task']}: {cause}", file=sys.stderr)


def _print_groups(heads: "pd.DataFrame", column: str, headings: dict[str, str]) -> None:
    for value, heading in headings.items():
        if names := " ".join(heads["name"][heads[column] == value]):
            line = f"{heading}: {names}"
            print(textwrap.fill(line, 100, initial_indent=" " * 4, subsequent_indent=" " * 6))


def _print_tests(tests: "pd.DataFrame") -> None:
    heading = f"On {tests['n'].max()} test items"
    print(f"  {heading:<22}accuracy  95% interval   exact  random heads  verdict")
    for row in tests[tests["n"] > 0].itertuples():
        interval = f"{row.low:.0%} to {row.high:.0%}"
        drawn = "" if math.isnan(row.random) else f"{row.random:.0%}"
        scores = f"{row.accuracy:>8.0%}{interval:>14}{row.exact_accuracy:>8.0%}{drawn:>14}"
        print(f"    {row.method:<20}{scores}  {row.verdict}".rstrip())
    if (tests["verdict"] == "fails").any():
        print("  Not every test holds, so do not rely on these roles.")
    elif (tests["verdict"] == "").all():
        print("  SITE gains nothing over 0-shot, so no test supports these roles.")


def _print_effects(effects: "pd.DataFrame") -> None:
    print("  These heads lower the first token's loss most when each is injected alone:")
    for row in effects.nlargest(_HEADS_SHOWN, "value").itertuples():
        print(f"    {head_name(row.layer, row.head):<8}{row.value:+.3f}")
