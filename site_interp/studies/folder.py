"""The run folder on disk: results by key, and the locks that let processes share the work.

A result is one file, written atomically, so a killed process leaves whole results or none. The
locks are the operating system's, and so die with their process.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from site_interp.errors import StorageError
from site_interp.files import PathLike, require_writable, to_path, write_atomically

FORMAT_VERSION = 1
_SUFFIXES = dict.fromkeys(("embeddings", "fits", "measures"), ".safetensors")


class Folder:
    def __init__(self, root: PathLike) -> None:
        self.root = to_path(root)
        marker = self.root / "run.json"
        if not marker.exists():
            require_writable(self.root)
            write_atomically(
                marker, json.dumps({"format": "site-interp run", "format_version": FORMAT_VERSION})
            )
        about = _read_json(marker)
        version = about.get("format_version")
        if about.get("format") != "site-interp run" or not isinstance(version, int):
            raise StorageError(f"{marker} does not belong to a site-interp run folder.")
        if version > FORMAT_VERSION:
            raise StorageError(
                f"The run folder {root} has format version {version}, newer than the "
                f"{FORMAT_VERSION} that this release reads. Upgrade site-interp."
            )

    def path(self, kind: str, key: str) -> Path:
        return self.root / kind / (key + _SUFFIXES.get(kind, ".json"))

    def read(self, kind: str, key: str) -> dict[str, Any] | None:
        path = self.path(kind, key)
        return _read_json(path) if path.exists() else None

    def write(self, kind: str, key: str, content: dict[str, Any]) -> None:
        write_atomically(self.path(kind, key), json.dumps(content))

    def failure(self, key: str) -> str | None:
        """Why the result with this key could not be computed."""
        return (self.read("failures", key) or {}).get("message")

    def missing(self, kind: str, keys: list[str]) -> list[str]:
        """The keys with neither a result nor a recorded failure."""
        return [k for k in keys if not any(self.path(p, k).exists() for p in (kind, "failures"))]

    def complete(
        self,
        kind: str,
        units: Mapping[str, str],
        plan: Callable[[list[str]], list[list[str]]],
        compute: Callable[[list[str]], None],
        advance: Callable[[int], object],
    ) -> None:
        """See that every key of `units` is done, by this process or another.

        `plan` groups the missing keys, and `compute` stores a group's results or failures. A key's
        unit names the lock that guards it. `advance` is told how many keys were computed here.
        """
        while missing := self.missing(kind, list(units)):
            idle = True
            for group in plan(missing):
                with self._claim(kind, {units[key] for key in group}) as held:
                    mine = self.missing(kind, [key for key in group if units[key] in held])
                    if mine:
                        compute(mine)
                        advance(len(mine))
                        idle = False
            if idle:
                time.sleep(1)

    @contextmanager
    def _claim(self, kind: str, units: set[str]) -> Iterator[set[str]]:
        """Lock the units that are free. One process claims at a time, so groups stay whole."""
        locks = self.root / "locks"
        require_writable(locks)
        held = set()
        with ExitStack() as stack:
            with FileLock(locks / "claim"):
                for unit in units:
                    with suppress(Timeout):
                        stack.enter_context(FileLock(locks / f"{kind}-{unit}", timeout=0))
                        held.add(unit)
            yield held


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({error}). Delete it to have it remade.") from error
    return content
