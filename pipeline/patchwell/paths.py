"""Paths as users give them."""

import os
from pathlib import Path

from patchwell.urls import Url, is_url

StrPath = str | os.PathLike[str]
Location = Path | Url


def absolute_path(path: StrPath, folder: StrPath = "") -> Path:
    """As a shell in `folder` would see it: an unknown `~name` stays as it is, and a link keeps its own name."""
    return Path(os.path.abspath(Path(folder, os.path.expanduser(path))))  # noqa: PTH100, PTH111


def located(path: StrPath | Url, folder: StrPath = "") -> Location:
    """A URL, or else an absolute path. Raises `OptionError` for a URL that holds credentials."""
    if isinstance(path, Url):
        return path
    text = os.fspath(path)
    if text.startswith(("file://", "local://")):
        return absolute_path(text.partition("://")[2], folder)
    return Url.parse(text) if is_url(text) else absolute_path(text, folder)


def split_key(text: str) -> tuple[Path, str | None]:
    """`file.h5#label` names one array of a file, unless a file has just that name."""
    path, mark, key = text.rpartition("#")
    return (Path(path), key) if mark and not Path(text).exists() else (Path(text), None)
