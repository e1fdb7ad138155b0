"""Write `api.md` from the package's docstrings: `python docs/make_api.py`."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = ("", ".studies", ".viz", ".engine", ".explorer", ".cli")
START = """# API reference

Made from the docstrings by `python docs/make_api.py`. Change those, and not this page. `si` is
`site_interp`."""


def page() -> str:
    parts = [START]
    for suffix in MODULES:
        module = importlib.import_module(f"site_interp{suffix}")
        parts += [f"## `si{suffix}`", markdown(module.__doc__ or "")]
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                parts += entry(f"si{suffix}.{name}", value)
    return "\n\n".join(filter(None, parts)) + "\n"


def entry(name: str, value: Any) -> list[str]:
    """Read from the source, so that the page does not vary with the libraries' versions."""
    (node,) = ast.parse(inspect.getsource(value)).body
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    members = node.body if isinstance(node, ast.ClassDef) else []
    functions = {m.name: m for m in members if isinstance(m, ast.FunctionDef)}
    called = node if isinstance(node, ast.FunctionDef) else functions.get("__init__")
    parts = [f"### `{name}`"]
    if called:
        call = textwrap.fill(node.name + arguments(called), 100, subsequent_indent="    ")
        parts.append(f"```python\n{call}\n```")
    if bases := [b.__name__ for b in getattr(value, "__bases__", ()) if b not in (object, tuple)]:
        parts.append(f"Extends {', '.join(f'`{base}`' for base in bases)}.")
    lines = []
    for member, following in zip(members, [*members[1:], None], strict=False):
        if isinstance(member, ast.AnnAssign) and not ast.unparse(member).startswith("_"):
            text = ast.get_docstring(ast.Module([following], [])) if following else None
            default = re.sub(r".*default_factory=(lambda: )?(.*)\)", r"\2", source(member.value))
            default = "" if "field(" in default else default
            lines.append(item(ast.unparse(member.target) + f" = {default}" * bool(default), text))
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            is_property = any("property" in ast.unparse(d) for d in member.decorator_list)
            call = member.name + ("" if is_property else arguments(member))
            lines.append(item(call, ast.get_docstring(member)))
    listed = ["Members:", "\n".join(lines)] if lines else []
    return [*parts, markdown(ast.get_docstring(node) or ""), *listed]


def arguments(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return "(" + re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args)) + ")"


def source(node: ast.expr | None) -> str:
    return "" if node is None else ast.unparse(node)


def item(code: str, docstring: str | None) -> str:
    return f"- `{code}`" + (
        f": {textwrap.indent(markdown(docstring), '  ').lstrip()}" if docstring else ""
    )


def markdown(docstring: str) -> str:
    """Indented blocks become code, and `Args:` a list."""
    blocks = []
    for block in docstring.strip().split("\n\n"):
        if block.startswith("Args:"):
            listed = textwrap.dedent(block.removeprefix("Args:\n")).replace("\n    ", "\n  ")
            block = re.sub(r"^(\w+):", r"- `\1`:", listed, flags=re.MULTILINE)
        elif block.startswith("    "):
            block = f"```python\n{block}\n```".replace("\n    ", "\n")
        blocks.append(block)
    return "\n\n".join(blocks).replace("\n```\n\n```python\n", "\n\n")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
