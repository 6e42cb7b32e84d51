"""Globs on a disk. They tell letter cases apart on every system, so that one SOURCE gives the same ids everywhere."""

import glob as shell_glob
import os
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from patchwell.fs.system import names


def glob(folder: Path, pattern: str) -> list[str]:
    """Return the paths below a folder that match a shell's pattern, with forward slashes."""
    found = shell_glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
    matches = [names.with_forward_slashes(match).rstrip("/") for match in found]
    if not names.IS_CASE_BLIND:
        return matches

    @cache
    def names_in(parent: Path) -> set[str]:
        return set(map(_composed, os.listdir(parent)))  # noqa: PTH208

    def is_spelled_so(match: str) -> bool:
        """A step without a wildcard comes back as the pattern spells it, whatever the disk has."""
        steps = match.split("/")
        return all(_composed(step) in names_in(folder.joinpath(*steps[:depth])) for depth, step in enumerate(steps))

    steps = pattern.split("/")
    return [match for match in matches if _fits(match.split("/"), steps) and is_spelled_so(match)]


def _fits(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether the steps of a path match those of a pattern, letter for letter."""
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(_fits(path[skipped:], pattern[1:]) for skipped in range(len(path) + 1))
    return bool(path) and fnmatchcase(path[0], pattern[0]) and _fits(path[1:], pattern[1:])


def _composed(name: str) -> str:
    """macOS finds a name whether its accents are composed or not, and may list it in the other form."""
    return unicodedata.normalize("NFC", name)
