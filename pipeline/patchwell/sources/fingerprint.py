"""Telling whether a source has changed, without reading it."""

import os
from collections.abc import Sequence
from pathlib import Path

import xxhash


def fingerprint(path: Path, members: Sequence[str] = ()) -> tuple[int, int]:
    """A digest of the place, size and modification time of a file or of a folder's files, and their size.

    With `members`, only these files of the folder count.
    """
    names = members or [""]
    if not members and path.is_dir():
        names = sorted(
            os.path.relpath(Path(folder, name), path)
            for folder, _, held in os.walk(path, followlinks=True)
            for name in held
            if not name.startswith(".") or name.startswith(".z")
        )
    digest, size = xxhash.xxh3_64(os.fsencode(os.path.realpath(path))), 0
    for name in names:
        status = (path / name if name else path).stat()
        digest.update(os.fsencode(f"\0{name}\0{status.st_size}\0{status.st_mtime_ns}"))
        size += status.st_size
    return digest.intdigest(), size
