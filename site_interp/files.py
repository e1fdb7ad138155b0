"""Write files safely, so that each is written whole or not at all, and never over an input."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from site_interp.errors import OptionError, StorageError

PathLike = str | os.PathLike[str]
_NUMBER = re.compile(r"[+-][.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%?")


def require_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"{name} must be a name or a path, not {value!r:.60}.")


def to_path(path: PathLike) -> Path:
    """Return the path, with `~` read as the home folder."""
    require_path("A file or folder", path)
    return Path(os.path.expanduser(path))


def write_atomically(path: PathLike, content: bytes | str) -> None:
    """Write `content` (text as UTF-8) to `path`, making its folder if need be."""
    path = to_path(path)
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_to_disk(draft, content.encode() if isinstance(content, str) else content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def write_together(folder: Path, files: Mapping[str, bytes], removed: Iterable[str] = ()) -> None:
    """Write some files and remove others, or else leave the folder as it was.

    Where the new files cannot be put in place, they are kept in a temporary folder if that is
    possible, and the error names that folder.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            new, old = Path(staging, "new"), Path(staging, "old")
            _write_all(new, files)
            moves = [(folder / name, old / name) for name in (*files, *removed)]
            moves = [move for move in moves if move[0].exists()]
            for path in (source for source, _ in moves if source.is_dir()):
                raise IsADirectoryError(errno.EISDIR, f"{path.name} is a folder")
            _move_all(moves + [(new / name, folder / name) for name in files])
    except OSError as error:
        raise StorageError(
            f"Cannot write in {folder}: {error.strerror}. Its files were left as they were."
            + rescued(files)
        ) from error
    for name in removed:
        if (folder / name).parent != folder:
            with suppress(OSError):  # unless it is empty
                (folder / name).parent.rmdir()


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _write_to_disk(folder / name, content)


def _write_to_disk(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the moves. If one fails or is interrupted, undo those that were made."""
    started = 0
    try:
        for started, (source, target) in enumerate(moves, start=1):  # noqa: B007
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not source.exists():
                target.rename(source)
        raise


def rescued(files: Mapping[str, bytes]) -> str:
    """Write the files into a temporary folder, and return a sentence that names that folder.

    The sentence is empty if they cannot be written there either.
    """
    folder = None
    try:
        folder = Path(tempfile.mkdtemp(prefix="site-interp-"))
        _write_all(folder, files)
    except OSError:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return ""
    return f" The new files are in {folder}."


def require_room(folder: Path, size: int) -> None:
    """Try to write so many bytes in a folder, so that a full disk is found before the work."""
    block = bytes(2**20)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for _ in range(1 + size // len(block)):
                file.write(block)
            file.flush()
    except OSError as error:
        raise StorageError(
            f"Cannot write {1 + size // 10**6} MB in {folder}: {error.strerror}. Make room, or "
            "choose another --out."
        ) from error


def require_writable(folder: PathLike) -> None:
    """Make `folder` and try to write in it, so that a bad path fails before the work."""
    try:
        to_path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=to_path(folder)).close()
    except OSError as error:
        raise StorageError(f"Cannot write in the folder {folder}: {error.strerror}.") from error


def require_writable_file(path: PathLike) -> None:
    """Check that `path` can be written, without changing the file."""
    path = to_path(path)
    try:
        if path.exists():
            if not os.access(path, os.W_OK) or path.is_dir():
                raise StorageError(
                    f"Cannot write {path}: it is a folder, or is read-only. Choose another path."
                )
            if path.is_file():
                path.open("ab").close()  # which fails on Windows while Excel holds the file
            return
        require_writable(path.parent)
        path.touch()
        path.resolve().unlink()
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def same_file(first: PathLike, second: PathLike) -> bool:
    """Tell whether both paths exist and lead to one file or folder, by whatever links."""
    try:
        return to_path(first).samefile(to_path(second))
    except OSError:
        return False


def spreadsheet_safe(value: object) -> object:
    """Put `'` before text that a spreadsheet would run as a formula. Leave numbers alone."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky and not _NUMBER.fullmatch(str(value)) else value


def digest(*parts: object) -> str:
    """Return a SHA-256 of bytes and JSON values, which is the same on every machine."""
    total = hashlib.sha256()
    for part in parts:
        raw = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        total.update(len(raw).to_bytes(8, "little") + raw)
    return total.hexdigest()
