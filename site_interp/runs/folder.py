"""The run folder on disk: results by key, and the locks that let processes share the work.

A result is one file, written atomically, so a killed process leaves whole results or none. The
locks are the operating system's, and so die with their process.

A folder of format 1 is upgraded when it is opened: `run.json` gains checksums, and no result is
rewritten. Some evaluations in such a folder lack exact accuracy, until you delete them so that they
are computed again. `migrations.py` says which results of earlier releases are computed again.
"""

import errno
import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from site_interp.errors import StorageError
from site_interp.files import PathLike, digest, require_writable, to_path, write_atomically

FORMAT_VERSION = 2
_TENSOR_KINDS = ("embeddings", "fits", "measures")  # the files of any other kind are JSON
_REQUIRED_FIELDS = {
    "evaluations": {"correct", "exact"},
    "failures": {"message"},
    "models": {"stamp", "key"},
    "dtypes": {"dtype"},
}
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_CURE = "Delete it to have it remade."


class Folder:
    def __init__(self, root: PathLike) -> None:
        self.root = to_path(root)
        marker = self.root / "run.json"
        if not marker.exists():
            require_writable(self.root)
            self._write_marker(None)
        about = _parse(marker, _read_bytes(marker), "Restore it, or start a new run folder.")
        version = about.get("format_version")
        if about.get("format") != "site-interp run" or not isinstance(version, int):
            raise StorageError(
                f"{marker} does not belong to a site-interp run folder. Choose another folder."
            )
        if version > FORMAT_VERSION:
            raise StorageError(
                f"The run folder {root} has format version {version}, newer than the "
                f"{FORMAT_VERSION} that this release reads. Upgrade site-interp."
            )
        self._inherited: dict[str, str] | None = about.get("inherited")
        if version == 1:
            self._upgrade()

    @property
    def began_in_format_1(self) -> bool:
        return self._inherited is not None

    def path(self, kind: str, key: str) -> Path:
        suffix = ".safetensors" if kind in _TENSOR_KINDS else ".json"
        return self.root / kind / (key + suffix)

    def read(self, kind: str, key: str) -> dict[str, Any] | None:
        """Return a JSON file's content, or None if it is missing. A wrong checksum is an error."""
        path = self.path(kind, key)
        if not path.exists():
            return None
        raw = _read_bytes(path)
        content = _parse(path, raw, _CURE)
        if "checksum" in content:
            sound = content.pop("checksum") == digest(kind, key, content)
        else:
            sound = (self._inherited or {}).get(f"{kind}/{key}") == digest(raw)[:16]
        if not sound or not _REQUIRED_FIELDS.get(kind, set()) <= content.keys():
            raise StorageError(f"{path} is damaged: it is not as it was written. {_CURE}")
        return content

    def write(self, kind: str, key: str, content: dict[str, Any]) -> None:
        sealed = content | {"checksum": digest(kind, key, content)}  # valid only for this key
        write_atomically(self.path(kind, key), json.dumps(sealed))

    def _upgrade(self) -> None:
        """Add checksums for format 1's JSON files to run.json, and leave those files untouched."""
        self._inherited = {}
        for kind in _REQUIRED_FIELDS:
            for path in self.root.glob(f"{kind}/*.json"):
                self._inherited[f"{kind}/{path.stem}"] = digest(_read_bytes(path))[:16]
        with suppress(StorageError):  # a read-only folder can still be read
            self._write_marker(self._inherited)

    def _write_marker(self, inherited: dict[str, str] | None) -> None:
        about = {"format": "site-interp run", "format_version": FORMAT_VERSION}
        write_atomically(self.root / "run.json", json.dumps(about | {"inherited": inherited}))

    def missing(self, kind: str, keys: list[str]) -> list[str]:
        """Return the keys that have neither a result nor a recorded failure."""
        absent = [key for key in keys if not self.path(kind, key).exists()]
        return [key for key in absent if not self.path("failures", key).exists()]

    @contextmanager
    def claim(self, kind: str, units: set[str]) -> Iterator[set[str]]:
        """Lock and yield the units that are free. Processes claim in turn, so groups stay whole."""
        locks = self.root / "locks"
        require_writable(locks)
        held = set()
        with ExitStack() as stack:
            try:
                with _lock(locks / "claim", timeout=-1):
                    for unit in units:
                        with suppress(Timeout):
                            stack.enter_context(_lock(locks / f"{kind}-{unit}", timeout=0))
                            held.add(unit)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                warnings.warn(
                    f"The file system of {self.root} has no locks. Results stay whole, but "
                    "processes that share this folder will repeat each other's work.",
                    stacklevel=1,
                )
                held = units
            yield held


def _lock(path: Path, timeout: float) -> BaseFileLock:
    """Return an operating-system lock. A soft lock's file would outlive a killed process."""
    return FileLock(path, timeout=timeout, fallback_to_soft=False)


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


def _parse(path: Path, raw: bytes, cure: str) -> dict[str, Any]:
    try:
        content = json.loads(raw)
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except ValueError as error:
        raise StorageError(f"{path} is damaged ({error}). {cure}") from error
    return content
