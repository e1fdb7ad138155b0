"""The reference's entries for the public classes and functions, grouped by job."""

import ast
import dataclasses
import fnmatch
import functools
import importlib
import inspect
import re
import textwrap
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import site_interp as si
from api_parts.docstrings import (
    anchor,
    as_code,
    definition,
    field_docstring,
    fields_in,
    item,
    markdown,
)

MODULES = ("", ".studies", ".viz", ".engine", ".explorer", ".cli")
CONTENTS = tomllib.loads((Path(__file__).parents[1] / "api.toml").read_text(encoding="utf-8"))


class Job(NamedTuple):
    """One section of the page. `names` are the public names in it, such as `si.viz.save`."""

    title: str
    about: str
    names: list[str]


def link_to(name: str) -> str:
    """Link to a name's entry. GitHub numbers an anchor that an earlier heading has taken."""
    listed = [other for job in jobs() for other in job.names]
    earlier = sum(anchor(other) == anchor(name) for other in listed[: listed.index(name)])
    return f"[`{name}`](#{anchor(name)}{f'-{earlier}' if earlier else ''})"


@functools.cache
def public_names() -> dict[str, Any]:
    """Return every public class and function, by a name such as `si.viz.save`."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"site_interp{suffix}")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                found[f"si{suffix}.{name}"] = value
    return found


@functools.cache
def jobs() -> list[Job]:
    """Sort the public names into the jobs of `api.toml`. Any that it lacks come last."""
    left = list(public_names())
    found = []
    for job in CONTENTS["jobs"]:
        names = []
        for pattern in job["names"].split():
            matched = [name for name in left if fnmatch.fnmatchcase(name, f"si.{pattern}")]
            assert matched, f"api.toml lists si.{pattern}, which is not public or is listed twice."
            names += matched
            left = [name for name in left if name not in matched]
        found.append(Job(job["title"], job["about"], names))
    return [*found, Job("Other names", "", left)] if left else found


def python_names() -> list[str]:
    parts = []
    for job in jobs():
        parts += [f"## {job.title}", job.about]
        for name in job.names:
            parts.append(f"### `{name}`")
            if (usual := usual_name(public_names()[name])) == name:
                parts += entry(name)
            else:
                parts.append(f"This is the same as {link_to(usual)}.")
    return parts


def usual_name(value: Any) -> str:
    """Return the first public name of a class or function, or an empty string."""
    return next((name for name, own in public_names().items() if own is value), "")


def entry(name: str) -> list[str]:
    """Describe a class or function under its public name, which may differ from the source's."""
    value = public_names()[name]
    node = definition(value)
    about = markdown(ast.get_docstring(node) or "")
    if isinstance(node, ast.FunctionDef):
        return [signature(name, node, value), about, returned(name, value)]
    functions = {own.name: own for own in node.body if isinstance(own, ast.FunctionDef)}
    parts = [signature(name, functions["__init__"], value)] if "__init__" in functions else []
    parts.append(about)
    if bases := [base for base in value.__bases__ if usual_name(base)]:
        parts.append(f"It extends {', '.join(link_to(usual_name(b)) for b in bases)}.")
    fields = field_items(value, name)
    methods = []
    for own, function in functions.items():
        if own.startswith("_"):
            continue
        text = with_columns(ast.get_docstring(function) or "", f"{name}.{own}")
        if any("property" in ast.unparse(decorator) for decorator in function.decorator_list):
            fields.append(item(own, text))
        else:
            methods.append(item(own + arguments(function, value), text))
    for title, lines in (("Fields:", fields), ("Methods:", methods)):
        parts += [title, "\n".join(lines)] if lines else []
    return parts


def signature(name: str, function: ast.FunctionDef, owner: Any) -> str:
    call = textwrap.fill(name + arguments(function, owner), 100, subsequent_indent="    ")
    return f"```python\n{call}\n```"


def returned(name: str, function: Any) -> str:
    """Say what a function returns, where that is a DataFrame or a class on this page."""
    if columns := columns_of(name):
        return f"It returns a DataFrame with {columns}."
    result = usual_name(inspect.signature(function).return_annotation)
    return f"It returns an instance of {link_to(result)}." if result else ""


def columns_of(name: str) -> str:
    """Name the columns of the DataFrame that a function, method or field gives, if any."""
    section = "studies" if name.startswith("si.studies.") else "si"
    listed = CONTENTS["columns"][section].get(name.removeprefix("si.").removeprefix("studies."))
    if listed is None:
        return ""
    if listed.startswith("SCORES, "):
        own = as_code(listed.removeprefix("SCORES, "))
        return f"the columns of a [table of scores](#tables-of-scores), and also {own}"
    return f"the columns {as_code(listed)}"


def with_columns(docstring: str, name: str) -> str:
    """Add a DataFrame's columns to its docstring, unless the docstring names them all."""
    columns = columns_of(name)
    if all(column in docstring for column in re.findall(r"`.+?`", columns)):
        return docstring
    return f"{docstring}\n\nThe DataFrame has {columns}.".strip()


def field_items(kind: type, public_name: str) -> list[str]:
    """List a class's public fields, with those of its dataclass bases that have no entry."""
    declared: dict[str, tuple[str, str]] = {}
    for owner in reversed(owners_of_fields(kind)):
        declared |= fields_in(owner)
    lines = []
    for name, (value, _) in declared.items():
        default = re.sub(r".*default_factory=(lambda: )?(.*)\)", r"\2", value)
        code = f"{name} = {default}" if default and "field(" not in default else name
        about = with_columns(field_docstring(kind, name), f"{public_name}.{name}")
        lines.append(item(code, about))
    return lines


def owners_of_fields(kind: type) -> list[type]:
    bases = [b for b in kind.__bases__ if dataclasses.is_dataclass(b) and not usual_name(b)]
    return [kind, *(owner for base in bases for owner in owners_of_fields(base))]


def arguments(function: ast.FunctionDef, owner: Any) -> str:
    """Write a function's arguments without types, and with the values of named numbers."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))
    for name, value in vars(inspect.getmodule(inspect.unwrap(owner))).items():
        if name.isupper() and isinstance(value, int | float | si.HeadSearch):
            shown = "si.HeadSearch()" if isinstance(value, si.HeadSearch) else str(value)
            text = re.sub(rf"={name}\b", f"={shown}", text)
    return f"({text})"
