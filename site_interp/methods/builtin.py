"""The list of built-in methods. Each module has its `Method` in `METHOD`."""

import functools
import importlib
import re
from collections.abc import Iterable
from typing import Any

from site_interp.errors import OptionError
from site_interp.methods.method import Method
from site_interp.settings.baselines import Baselines

_MODULES = [
    "site",
    "function_vectors",
    "mtv",
    "task_vectors",
    "i2cl",
]


@functools.cache
def built_in_methods() -> dict[str, Method]:
    modules = (importlib.import_module(f"{__package__}.{name}") for name in _MODULES)
    return {module.METHOD.name: module.METHOD for module in modules}


def to_method(method: Any, baselines: Baselines | None = None) -> Method:
    """From a built-in method's name, a function or a `Method`, with its options in `baselines`."""
    if isinstance(method, Method):
        return method
    if callable(method):
        return Method(re.sub(r"\W", "", getattr(method, "__name__", "method")), method)
    known = built_in_methods()
    if not isinstance(method, str) or method not in known:
        raise OptionError(f"method must be one of {', '.join(known)}, or your own; got {method!r}.")
    given = vars(baselines) if baselines else {}
    return known[method].with_options(
        **{k: v for k, v in given.items() if k in known[method].options}
    )


def beside_site(methods: Iterable[Any], baselines: Baselines | None = None) -> list[Method]:
    """The methods of a comparison, each once and in the order of their names, with SITE last."""
    if isinstance(methods, str | Method) or callable(methods):
        methods = [methods]
    others = [to_method(method, baselines) for method in dict.fromkeys(methods) if method != "site"]
    listed = [*sorted(others, key=lambda method: method.name), to_method("site")]
    labels = [method.label for method in listed]
    if twice := [
        label for label in labels if labels.count(label) > 1 or re.fullmatch(r"\d+-shot", label)
    ]:
        raise OptionError(
            f"Two columns would be named {twice[0]!r}. Give each method its own label."
        )
    return listed
