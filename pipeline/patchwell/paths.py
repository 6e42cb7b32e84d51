"""Paths as users give them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def absolute_path(path: StrPath) -> Path:
    """As a shell would see it: an unknown `~name` stays as it is, and a link keeps its own name."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
