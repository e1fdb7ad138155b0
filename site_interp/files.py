"""Writing files so that a reader sees the old content or the new, and never a part."""

import hashlib
import json
import os
import tempfile
import uuid
from pathlib import Path

from site_interp.errors import StorageError

PathLike = str | os.PathLike[str]


def to_path(path: PathLike) -> Path:
    """With `~` read as the home folder."""
    return Path(os.path.expanduser(path))


def write_atomically(path: PathLike, content: bytes | str) -> None:
    """Write `content` (text as UTF-8) to `path`, making its folder if need be."""
    path = to_path(path)
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def require_writable(folder: PathLike) -> None:
    """Make `folder` and try it, so that a bad output path fails before the work and not after."""
    try:
        to_path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=to_path(folder)).close()
    except OSError as error:
        raise StorageError(f"Cannot write in the folder {folder}: {error.strerror}.") from error


def digest(*parts: object) -> str:
    """A SHA-256 of bytes and JSON values that is the same on every machine."""
    total = hashlib.sha256()
    for part in parts:
        raw = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        total.update(len(raw).to_bytes(8, "little") + raw)
    return total.hexdigest()
