"""Each head's role in each task, the five tests, and what the needed and spared heads do."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

import site_interp as si
from site_interp.cli import HeadOptions, run_script
from site_interp.data.catalogue import TWELVE_SHORT


@dataclass(frozen=True, kw_only=True)
class Options(HeadOptions):
    tasks: tuple[str, ...] = ("paper",)
    details: Literal["short", "all", "none"] = "short"
    """The tasks whose roles are also compared across seeds, and tested head by head. Where none
    is among the twelve short ones, short takes all."""


def main(options: Options) -> int:
    tasks = options.load_tasks()
    run = options.open_run()
    search = options.search
    studies = si.studies
    roles = studies.head_roles(run, tasks, search)
    tests = studies.role_tests(run, tasks, search)
    short = [task for task in tasks if task.name in TWELVE_SHORT]
    detailed = {"short": short or tasks, "all": tasks, "none": []}[options.details]
    agreement = None
    details = []
    if detailed:
        agreement = studies.role_agreement(run, detailed, search, seeds=options.seeds)
        needed = studies.needed_heads(run, detailed, search)
        needs = studies.head_content(run, detailed, heads=needed)
        attention = studies.spared_attention(run, detailed, search)
        ablated = studies.necessity(run, detailed, heads=needed, draws=9)
        details = [si.viz.role_details(roles, needs, attention, ablated)]
    section = si.viz.head_roles(roles, tests, agreement)

    # The settings were chosen on the short tasks, so the others are reported apart.
    sets = {"short": short, "others": [task for task in tasks if task not in short]}
    rows = []
    for name, some in sets.items():
        if some:
            rows.append({"set": name, **summary(roles, studies.role_tests(run, some, search))})
    caption = (
        "Heads in each role, as means over the tasks, and the share (%) of SITE's mean gain over "
        "0-shot that each test keeps. In brackets: the mean of the tasks' own shares. After a "
        "slash: with random heads of the same layers. Last: the tasks in which the test fails."
    )
    section.tables["role_summary"] = si.viz.table(pd.DataFrame(rows), caption)
    return options.publish([section, *details], run.failures)


def summary(roles: pd.DataFrame, tests: pd.DataFrame) -> dict[str, object]:
    means = tests[tests["level"] == "all"].dropna(subset="random_kept")
    own = roles[roles["task"].isin(tests["task"])]
    count = own["task"].nunique()
    row: dict[str, object] = {"tasks": count}
    for role in ("needed", "spared"):
        row[role] = f"{(own['role'] == role).sum() / max(count, 1):.1f}"
    for test in means.itertuples():
        each = tests[(tests["level"] == "task") & (tests["method"] == test.method)]
        shares = [100 * share for share in (test.kept, each["kept"].mean(), test.random_kept)]
        failed = (each["verdict"] == "fails").sum()
        row[test.method] = "{:.1f} ({:.1f}) / {:.1f}; {}".format(*shares, failed)
    return row


if __name__ == "__main__":
    run_script(Options, main, __doc__, without=["method"])
