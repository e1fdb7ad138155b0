"""The reference's entries for the commands, the scripts and their flags."""

import ast
import dataclasses
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import tyro

import site_interp as si
from api_parts.docstrings import field_docstring, item, markdown, source
from site_interp.cli.entry import _COMMANDS, _fields_by_group
from site_interp.user_code import run_file

ROOT = Path(__file__).resolve().parents[2]
ABOUT_FLAGS = """Each flag is shown with its default. To turn off a flag that is on by default, put
`--no-` before its name, as in `--no-progress`."""


class Flag(NamedTuple):
    """One flag. `usage` is the flag's name with its default, and `about` is its help text."""

    name: str
    usage: str
    about: str


Groups = dict[str, list[Flag]]


def command_line() -> list[str]:
    shared = shared_flags()
    parts = ["## Commands", ABOUT_FLAGS]
    for name, kind in _COMMANDS.items():
        parts += [f"### `site-interp {name}`", markdown(inspect.getdoc(kind) or "")]
        parts += usage(flags_by_group(kind), shared)
    parts += ["## Scripts", "From a checkout, run each as `python analyses/NAME.py`."]
    for path in sorted(ROOT.glob("analyses/*.py")):
        parts += script(path, shared)
    parts.append("## Shared flags")
    for title, flags in shared.items():
        parts += [f"### {title.capitalize()} flags", flag_list(flags)]
    return parts


def shared_flags() -> Groups:
    """Return each group of shared flags in full, with its usual defaults."""
    shared = flags_by_group(si.cli.HeadOptions) | flags_by_group(si.cli.StudyOptions)
    del shared[""]
    return shared | {"workers": flags_by_group(_COMMANDS["sweep"])["workers"]}


def flags_by_group(kind: Any, without: Iterable[str] = ()) -> Groups:
    """Return the flags as `--help` groups them. A command's own flags have an empty title."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    hidden = [*without, *getattr(kind, "_unused", ())]
    groups: Groups = {"": []}
    for title, listed in _fields_by_group(kind, hidden).items():
        for field in (fields[name] for name in listed):
            if dataclasses.is_dataclass(field.type):
                groups[field.name] = flags_of(default_of(field))
            elif tyro.conf.Suppress not in markers(field):
                groups.setdefault(title, []).append(flag(kind, field, default_of(field)))
    return groups


def flags_of(options: Any) -> list[Flag]:
    fields = dataclasses.fields(options)
    return [flag(type(options), field, getattr(options, field.name)) for field in fields]


def flag(kind: Any, field: dataclasses.Field[Any], default: Any) -> Flag:
    about = field_docstring(kind, field.name)
    if choices := choices_of(field.type):
        about += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
    if tyro.conf.Positional in markers(field):
        return Flag(field.name, field.name.upper(), about.strip())
    renamed = [marker.name for marker in markers(field) if getattr(marker, "name", None)]
    name = "--" + (renamed[0] if renamed else field.name).replace("_", "-")
    return Flag(name, f"{name} {as_typed(default)}".strip(), about.strip())


def markers(field: dataclasses.Field[Any]) -> tuple[Any, ...]:
    return getattr(field.type, "__metadata__", ())


def default_of(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def choices_of(annotation: Any) -> list[Any]:
    inner = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(inner)
    if bool in inner and type(None) in inner:
        return [True, False]
    if int in inner:  # any number will do too
        return []
    if get_origin(annotation) is Annotated:
        inner = inner[:1]
    return [choice for part in inner for choice in choices_of(part)]


def as_typed(value: Any) -> str:
    if isinstance(value, bool):
        return "(on)" if value else "(off)"
    if isinstance(value, tuple):
        return " ".join(map(as_typed, value))
    return str(value).removeprefix(f"{ROOT}/")


def usage(groups: Groups, shared: Groups) -> list[str]:
    """List a command's own flags, and how it departs from each shared group that it takes."""
    own = flag_list(groups.pop(""))
    links = []
    for title, flags in groups.items():
        link = f"[{title}](#{title}-flags)"
        taken = [one.name for one in flags]
        usual = [one.usage for one in shared[title]]
        lacking = [f"`{one.name}`" for one in shared[title] if one.name not in taken]
        changed = [f"`{one.usage}`" for one in flags if one.usage not in usual]
        if lacking:
            link += f" (without {', '.join(lacking)})"
        if changed:
            link += f" (with {', '.join(changed)})"
        links.append(link)
    shared_line = f"Shared flags: {'; '.join(links)}." if links else ""
    return [own, shared_line]


def flag_list(flags: Iterable[Flag]) -> str:
    return "\n".join(item(one.usage, one.about) for one in flags)


def script(path: Path, shared: Groups) -> list[str]:
    """Describe a script by its call to `run_script`. A file without that call is left out."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and source(call.func) == "run_script":
            kind = getattr(run_file(path), source(call.args[0]))
            keywords = {given.arg: ast.literal_eval(given.value) for given in call.keywords}
            about = (ast.get_docstring(tree) or "").splitlines()[0]
            groups = flags_by_group(kind, keywords.get("without", ()))
            return [f"### `{path.name}`", about, *usage(groups, shared)]
    return []
