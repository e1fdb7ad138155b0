"""Reading docstrings and fields from the source, and turning them into Markdown."""

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from typing import Any


def field_docstring(kind: type, name: str) -> str:
    """Return a field's docstring in this class, or else in the nearest dataclass above it."""
    for owner in (kind, *filter(dataclasses.is_dataclass, kind.__mro__)):
        _, docstring = fields_in(owner).get(name, ("", ""))
        if docstring:
            return docstring
    return ""


@functools.cache
def fields_in(kind: Any) -> dict[str, tuple[str, str]]:
    """Return the public fields in a class's body, each with its default and its docstring."""
    members = definition(kind).body
    fields = {}
    for member, following in zip(members, [*members[1:], ast.Pass()], strict=True):
        if isinstance(member, ast.AnnAssign) and not source(member.target).startswith("_"):
            docstring = ast.get_docstring(ast.Module([following], [])) or ""
            fields[source(member.target)] = (source(member.value), docstring)
    return fields


def definition(value: Any) -> ast.ClassDef | ast.FunctionDef:
    (node,) = ast.parse(inspect.getsource(value)).body
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    return node


def source(node: ast.expr | None) -> str:
    return "" if node is None else ast.unparse(node)


def item(code: str, docstring: str | None) -> str:
    return f"- `{code}`" + (
        f": {textwrap.indent(markdown(docstring), '  ').lstrip()}" if docstring else ""
    )


def markdown(docstring: str) -> str:
    """Turn a docstring into Markdown. Indented blocks become code, and `Args:` becomes a list."""
    blocks = []
    for block in docstring.strip().split("\n\n"):
        if block.startswith("Args:"):
            listed = textwrap.dedent(block.removeprefix("Args:\n")).replace("\n    ", "\n  ")
            block = re.sub(r"^(\w+):", r"- `\1`:", listed, flags=re.MULTILINE)
        elif block.startswith("    "):
            block = f"```python\n{block}\n```".replace("\n    ", "\n")
        blocks.append(block)
    return "\n\n".join(blocks).replace("\n```\n\n```python\n", "\n\n")


def as_code(names: str) -> str:
    return ", ".join(f"`{name.strip()}`" for name in names.split(","))


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
