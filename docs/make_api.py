"""Write `api.md` from the package's docstrings: `python docs/make_api.py`.

Signatures and docstrings are read from the source, so that the page does not vary with the
libraries' versions. `api.toml` says which job each name belongs to, and lists the columns of the
DataFrames.
"""

import importlib
import inspect
from pathlib import Path

from api_parts.docstrings import anchor, as_code, markdown
from api_parts.flags import command_line, flag_list, flags_of
from api_parts.names import CONTENTS, MODULES, jobs, link_to, python_names

import site_interp as si
from site_interp.data.prompts import PAPER_TEMPLATES

PAGE = Path(__file__).with_name("api.md")
START = """# API reference

This page lists every public class and function, and every flag of the commands. `si` stands for
`site_interp`. `python docs/make_api.py` makes the page from the docstrings and `docs/api.toml`, so
change those and not the page."""
OTHER_CONTENTS = """\
| The command line | [commands](#commands), [scripts](#scripts), [shared flags](#shared-flags) |
| Settings | [methods](#methods), [recipes](#recipes), [templates](#templates) |
| Background | [tables of scores](#tables-of-scores), [packages](#packages) |"""
ABOUT_METHODS = """A method's options are flags of any command whose `--method` names that method.
They are also keywords of `si.fit`, with underscores in place of the hyphens. For a run or a study,
pass the method itself, as in `si.METHODS["fv"].with_options(fv_prompts=20)`."""
ABOUT_SCORES = """Many functions of `si.studies` return a table of scores. It has a row for each
method on each task, followed by rows of means. A mean weighs its tasks equally, and leaves out
a task that failed under any method. Accuracies are fractions. A table of scores has the columns
below, and each function adds its own. `gain` is always a difference in accuracy that is paired by
item, and `gain_low` and `gain_high` are its [95% interval](method.md#intervals)."""


def page() -> str:
    parts = [START, contents(), *python_names(), *command_line(), *methods(), *recipes()]
    parts += [*templates(), *tables_of_scores(), *packages()]
    return "\n\n".join(filter(None, parts)) + "\n"


def contents() -> str:
    rows = ["| Job | Names |", "| --- | --- |"]
    for job in jobs():
        links = ", ".join(map(link_to, job.names))
        rows.append(f"| [{job.title}](#{anchor(job.title)}) | {links} |")
    return "\n".join([*rows, OTHER_CONTENTS])


def methods() -> list[str]:
    parts = ["## Methods", ABOUT_METHODS]
    for name, method in si.METHODS.items():
        about = inspect.getdoc(inspect.getmodule(method.function)) or ""
        read = ", ".join(f"`{field}`" for field in method.reads if hasattr(si.Recipe, field))
        parts += [f"### `{name}`", markdown(about)]
        parts.append(f"The method reads these fields of the [recipe](#recipes): {read}.")
        if options := method.declared_options:
            parts += ["It has these options of its own:", flag_list(flags_of(options))]
    return parts


def recipes() -> list[str]:
    paper = vars(si.Recipe.named("paper"))
    tuned = vars(si.Recipe.named("tuned"))
    rows = [f"| `{name}` | {paper[name]} | {tuned[name]} |" for name in paper]
    table = ["| Field | `paper` | `tuned` |", "| --- | --- | --- |", *rows]
    return ["## Recipes", "[`si.Recipe`](#sirecipe) describes each field.", "\n".join(table)]


def templates() -> list[str]:
    listed = [f"{number}. `{pair!r}`" for number, pair in PAPER_TEMPLATES.items()]
    return ["## Templates", "These are the paper's five templates, by number:", "\n".join(listed)]


def tables_of_scores() -> list[str]:
    rows = [f"| {as_code(names)} | {about} |" for names, about in CONTENTS["scores"].items()]
    table = "\n".join(["| Columns | Meaning |", "| --- | --- |", *rows])
    return ["## Tables of scores", ABOUT_SCORES, table]


def packages() -> list[str]:
    parts = ["## Packages"]
    for suffix in MODULES:
        module = importlib.import_module(f"site_interp{suffix}")
        parts += [f"### `si{suffix}`", markdown(module.__doc__ or "")]
    return parts


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
