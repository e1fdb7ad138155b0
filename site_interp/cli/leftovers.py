"""Removing what an earlier study left in an output folder, and nothing else.

A study lists its files, each with a digest, in a hidden file of the folder. The next one removes
those that it does not write again, unless someone has changed them since.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from site_interp.errors import StorageError
from site_interp.files import digest, write_atomically

FORMAT_VERSION = 1
_NAME = ".site-interp-files.json"


def earlier_files(folder: Path) -> dict[str, str]:
    """Each file's digest, by its path within the folder."""
    path = folder / _NAME
    if not path.exists():
        return {}
    try:
        listing = json.loads(path.read_bytes())
        if listing["format_version"] > FORMAT_VERSION:
            raise StorageError(f"{path} is from a newer release. Upgrade site-interp.")
        return dict(listing["files"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"{path} is damaged ({error!r}). Delete it, and any figures that you do not want."
        ) from error


def replace_earlier_files(folder: Path, written: Iterable[Path]) -> None:
    now = {path.relative_to(folder).as_posix(): digest(path.read_bytes()) for path in written}
    for name, before in earlier_files(folder).items():
        path = folder / name
        inside = path.resolve().is_relative_to(folder.resolve())
        if name not in now and inside and path.is_file() and digest(path.read_bytes()) == before:
            path.unlink()
            if path.parent != folder:
                with suppress(OSError):  # unless it is empty
                    path.parent.rmdir()
    listing = {"format": "site-interp files", "format_version": FORMAT_VERSION, "files": now}
    write_atomically(folder / _NAME, json.dumps(listing, indent=0))
