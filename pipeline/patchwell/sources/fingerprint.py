"""Telling whether a source has changed, without reading it."""

import os
from pathlib import Path

import xxhash


def fingerprint(path: Path) -> tuple[str, int]:
    """A digest of the place, size and modification time of a file or of a folder's files, and their size."""
    files = [path]
    if path.is_dir():
        files = sorted(
            Path(folder, name)
            for folder, _, names in os.walk(path, followlinks=True)
            for name in names
            if not name.startswith(".") or name.startswith(".z")
        )
    digest, size = xxhash.xxh3_128(os.fsencode(path.resolve())), 0
    for file in files:
        status = file.stat()
        digest.update(os.fsencode(f"\0{file.relative_to(path)}\0{status.st_size}\0{status.st_mtime_ns}"))
        size += status.st_size
    return digest.hexdigest(), size
