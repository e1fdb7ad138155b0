"""A user's own methods, analyses and edit classes, from the files that a flag names."""

import sys
import types
from collections.abc import Iterable
from typing import Any

import site_interp as si
from site_interp.errors import OptionError
from site_interp.files import PathLike, digest, to_path

_PREFIX = "included_"


def run_file(path: PathLike) -> types.ModuleType:
    """Run a Python file as a module, once while it stays the same. It may import its neighbours."""
    path = to_path(path).resolve()
    try:
        source = path.read_bytes()
        code = compile(source, path, "exec")
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        raise OptionError(f"{path} is not valid Python: {error}.") from error
    name = _PREFIX + digest(str(path), source)[:12]
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            exec(code, vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def defined_in(text: str, kind: type) -> list[Any]:
    """From `FILE.py`, every value of that kind; from `FILE.py:NAME`, that one."""
    file, _, name = text.rpartition(".py")
    members = vars(run_file(f"{file}.py" if file else text))
    if name := name.removeprefix(":") if file else "":
        if name not in members:
            raise OptionError(f"{file}.py defines no {name}.")
        return [members[name]]
    if found := [value for value in members.values() if isinstance(value, kind)]:
        return list(dict.fromkeys(found))
    raise OptionError(f"{text} defines no {kind.__name__}.")


def methods_named(texts: Iterable[str]) -> list[Any]:
    """Built-in methods stay names, and files give their methods."""
    return [
        method
        for text in texts
        for method in (defined_in(text, si.Method) if ".py" in text else [text])
    ]
