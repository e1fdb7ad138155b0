"""A digest of a user's code and of all that it reads, so that an edited version has another key.

A function's digest covers its bytecode, its defaults, its closure and the globals that it names. It
also covers the user's other functions, classes and modules that those lead to. Comments and line
numbers do not count. No source file is needed, so the digest works in a notebook. Code from an
installed library counts only by its name.

`survey` lists what else the code may depend on, which a run keeps track of in other ways.
"""

import dataclasses
import dis
import functools
import importlib.util
import inspect
import itertools
import json
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from site_interp.files import digest

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(k) for k in ("stdlib", "purelib", "platlib")})

_FRAMEWORKS = ("torch", "numpy", "pandas", "scipy", "transformers", "transformer_lens")

_PLAIN = (bool, int, float, complex, str, bytes, types.NoneType, types.EllipsisType)

_MODULE_PARTS = frozenset(vars(nn.Module()))

NOT_DIGESTED = {"digested": False}
"""The metadata for a field that was added to a dataclass after digests of it were stored."""

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


def code_digest(value: object) -> str:
    return digest(_Walk(value).describe(value))


@functools.cache
def package_digest() -> str:
    """Return a digest of this package's source, for a cache that must follow every change of it."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


class Survey(NamedTuple):
    """What some code depends on, as `survey` finds it."""

    modules: set[str]
    """The user's own modules that the code comes from. The set is empty for built-in code."""
    libraries: set[str]
    """The installed packages that the code names."""
    names: set[str]
    """The globals and attributes that the code names."""
    imports: str | None
    """A digest of the user's modules that the code imports in ways `code_digest` does not follow.
    """


def survey(*values: object) -> Survey:
    walks = list(map(_Walk, values))
    imported = []
    for walk, value in zip(walks, values, strict=True):
        walk.describe(value)
        for module in walk.unfollowed:  # this list grows as its modules are described
            imported.append(walk.describe(module))
    return Survey(
        {str(name) for walk in walks for name in walk.modules},
        {name for walk in walks for name in walk.libraries if _is_installed(name)},
        {name for walk in walks for name in walk.names},
        digest(imported) if imported else None,
    )


def user_modules(value: object) -> list[types.ModuleType]:
    """Return the user's modules that `value` needs. Another machine may not have them."""
    return [sys.modules[name] for name in survey(value).modules if name in sys.modules]


def _is_installed(package: str) -> bool:
    return package not in ("site_interp", "None", "") and package not in sys.stdlib_module_names


def is_built_in(value: object) -> bool:
    return _package(value) == "site_interp"


def _package(value: object) -> str:
    name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


class _Walk:
    def __init__(self, root: object) -> None:
        # The package that the root comes from counts as the user's, even if it is installed.
        self._home = _package(root) if _package(root) not in _FRAMEWORKS else ""
        self._seen: dict[int, tuple[int, object]] = {}
        self.modules: set[str] = set()
        self.libraries: set[str] = set()
        self.names: set[str] = set()
        self.unfollowed: list[types.ModuleType] = []

    def describe(self, value: Any) -> Any:
        """Return a description of the value that is made of JSON values."""
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, Tensor):
            flat = value.detach().cpu().to_dense().contiguous().reshape(-1)
            return [
                str(value.dtype),
                list(value.shape),
                digest(flat.view(torch.uint8).numpy().tobytes()),
            ]
        if type(value) is tuple:
            return list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.describe(item)) for item in sorted(value, key=repr))
        is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
        if is_code and not self._is_users(value):
            return self._library_name(value)
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = (len(self._seen), value)  # held, so that its id is not reused
        return self._contents(value)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CodeType):
            self.names.update(value.co_names)
            constants = list(map(self.describe, value.co_consts))
            return [value.co_code.hex(), value.co_names, value.co_varnames, constants]
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if not _is_bookkeeping(k, v)}
            return [value.__name__, self.describe(value.__bases__), self._sorted(members)]
        if isinstance(value, types.ModuleType):
            return self._sorted({k: v for k, v in vars(value).items() if not k.startswith("__")})
        if isinstance(value, staticmethod | classmethod):
            return self.describe(value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self.describe(getattr(value, "fget", None) or value.func)  # type: ignore[union-attr]
        if isinstance(value, types.MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, nn.Module):
            module = getattr(value, "original_model", value)
            parts = tuple((type(part), self._settings(part)) for part in module.modules())
            return self.describe((parts, *module.parameters(), *module.buffers()))
        users = self._is_users(type(value))
        if callable(value) and not users and "__wrapped__" in getattr(value, "__dict__", ()):
            return self.describe(value.__wrapped__)
        if isinstance(value, list | Mapping):
            items = tuple(value.items() if isinstance(value, Mapping) else value)
            attributes = getattr(value, "__dict__", 0) if users else 0
            return self.describe((items, type(value), attributes))
        if isinstance(value, pd.DataFrame | pd.Series):
            return value.to_csv()
        return self._object(value)

    def _settings(self, module: nn.Module) -> tuple[Any, ...]:
        """Return a module's attributes other than tensors.

        For a library's module, only the public attributes with plain values are returned.
        """
        found = {k: v for k, v in vars(module).items() if k not in _MODULE_PARTS}
        if not self._is_users(type(module)):
            found = {k: v for k, v in found.items() if k[0] != "_" and isinstance(v, _PLAIN)}
        return tuple(sorted(found.items(), key=lambda item: item[0]))

    def _object(self, value: Any) -> Any:
        """Describe an object by what pickle would keep of it."""
        try:
            reduced: Any = value.__reduce_ex__(4)
        except (TypeError, RuntimeError, pickle.PicklingError):  # a file, a lock or the like
            return self.describe(type(value))
        if isinstance(reduced, str):
            return reduced
        maker, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
        items = [tuple(found) for found in (list_items, dict_items) if found]
        if dataclasses.is_dataclass(value) and type(state) is dict:
            later = [f.name for f in dataclasses.fields(value) if f.metadata == NOT_DIGESTED]
            state = {name: part for name, part in state.items() if name not in later}
        if hasattr(type(value), "_digested_state"):
            state = value._digested_state(state)
        state = self._sorted(state) if type(state) is dict else self.describe(state)
        return [self.describe((maker, arguments, *items)), state]

    def _function(self, function: types.FunctionType) -> Any:
        steps = list(_instructions(function.__code__))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = dict(function.__globals__)
        for name, cell in cells:
            with suppress(ValueError):  # not yet assigned
                scope[name] = cell.cell_contents
        read = {}
        self._note_imports(function, steps)
        for step, following in itertools.pairwise(steps):
            if step.opname == "IMPORT_NAME" and (module := self._users_module(step.argval)):
                read[f"import {step.argval}"] = module
            if step.opname not in _LOADS or step.argval not in scope:
                continue
            value = scope[step.argval]
            member = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            if inspect.ismodule(value) and self._is_users(value) and member in vars(value):
                # The rest of the module is skipped.
                read[f"{step.argval}.{member}"] = vars(value)[member]
            elif not (type(value) is list and member == "append"):  # a log cannot change a result
                read[step.argval] = value
        defaults = (function.__defaults__, *sorted((function.__kwdefaults__ or {}).items()))
        return [self.describe((function.__code__, defaults, vars(function))), self._sorted(read)]

    def _note_imports(self, function: types.FunctionType, steps: list[dis.Instruction]) -> None:
        """Note the function's imports of libraries, and of user modules that the digest skips."""
        steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            package = step.argval.partition(".")[0]
            is_followed = not level.argval and self._users_module(step.argval) is not None
            is_home = package == self._home and package != "site_interp"
            if not (level.argval or is_followed or is_home):
                self.libraries.add(package)
                continue
            with suppress(ImportError, ValueError):
                written = "." * level.argval + step.argval
                name = importlib.util.resolve_name(written, function.__globals__.get("__package__"))
                module = importlib.import_module(name)
                found = [] if is_followed else [module]
                for member in members.argval or ():
                    if hasattr(module, "__path__") and importlib.util.find_spec(f"{name}.{member}"):
                        found.append(importlib.import_module(f"{name}.{member}"))
                self.unfollowed += [new for new in found if new not in self.unfollowed]

    def _sorted(self, members: Mapping[str, Any]) -> Any:
        return [[name, self.describe(members[name])] for name in sorted(members, key=str)]

    def _library_name(self, value: Any) -> Any:
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        name = getattr(value, "__qualname__", value.__name__)
        self.libraries.add(_package(value))
        self.names.add(name)
        return [_package(value), name, self.describe(wrapped)]

    def _is_users(self, value: Any) -> bool:
        package = _package(value)
        if package == "builtins" and _was_executed(value):
            self.modules.add("None")  # the class's functions have None as their module
            return True
        if package == "site_interp" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None)
        if package not in (self._home, "__main__") and not _is_users_file(file):
            return False
        self.modules.add(value.__name__ if inspect.ismodule(value) else value.__module__)
        return True

    def _users_module(self, name: str) -> types.ModuleType | None:
        """Import and return the user's module of this name, or return None if it is not theirs.

        An import inside a function may not have run yet, so the module may not be loaded.
        """
        with suppress(ImportError, ValueError):
            found = importlib.util.find_spec(name.partition(".")[0])
            if found is None or found.origin in ("built-in", "frozen"):
                return None
            if _is_users_file(found.origin):
                return importlib.import_module(name)
        return None


def _was_executed(value: object) -> bool:
    """Tell whether `exec` defined this class without a module, which makes it look built in."""
    members = vars(value).values() if isinstance(value, type) else ()
    functions = (getattr(member, "__func__", member) for member in members)
    return any(isinstance(function, types.FunctionType) for function in functions)


def _is_users_file(path: str | None) -> bool:
    if path is None:  # a notebook, or a folder without an __init__.py
        return True
    return not path.startswith(_LIBRARY_FOLDERS) and "site-packages" not in Path(path).parts


def _is_bookkeeping(name: str, value: object) -> bool:
    """Tell whether Python itself adds this member to a class. Such members vary between copies."""
    is_slot = isinstance(value, types.MemberDescriptorType)
    return (
        name == "_abc_impl" or is_slot or (name.startswith("__") and not inspect.isroutine(value))
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
