"""Paths as users give them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def absolute_path(path: StrPath, folder: StrPath = "") -> Path:
    """As a shell in `folder` would see it: an unknown `~name` stays as it is, and a link keeps its own name."""
    return Path(os.path.abspath(Path(folder, os.path.expanduser(path))))  # noqa: PTH100, PTH111


def split_key(text: str) -> tuple[Path, str | None]:
    """`file.h5#label` names one array of a file, unless a file has just that name."""
    path, mark, key = text.rpartition("#")
    return (Path(path), key) if mark and not Path(text).exists() else (Path(text), None)
