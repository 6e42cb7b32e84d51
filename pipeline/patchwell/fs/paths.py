"""Locations, from the text that users give."""

import errno
import os
from pathlib import Path
from typing import TYPE_CHECKING

from patchwell.errors import OptionError
from patchwell.fs.credentials import refuse_credentials
from patchwell.fs.system import names
from patchwell.fs.url import Url, is_url

if TYPE_CHECKING:
    from typing_extensions import TypeIs

StrPath = str | os.PathLike[str]
Location = Path | Url

# The most that any system allows. Past it, Python on Windows raises `ValueError` where the others raise `OSError`.
_MOST_CHARACTERS = 32_767


def is_local(path: Location) -> "TypeIs[Path]":
    """Whether a location is on a disk. Ask only where something can't be done behind a URL, and else use `files`."""
    return isinstance(path, Path)


def absolute_path(path: StrPath, folder: StrPath = "") -> Path:
    """Return a path as a shell in `folder` would see it.

    An unknown `~name` stays as it is, and a link keeps its own name.

    Raises:
        OptionError: It is no path, or longer than any system allows.
    """
    text = os.path.abspath(Path(folder, os.path.expanduser(_text_of(path))))  # noqa: PTH100, PTH111
    if len(text) > _MOST_CHARACTERS:
        raise OptionError(f"{text}: it is too long for a path")
    return Path(text)


def _text_of(path: object) -> str:
    """Return a path's text. Raises `OptionError` for anything but a text or a `Path`."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        given = "None" if path is None else f"a value of type {type(path).__name__}"
        raise OptionError(f"a path or a URL is needed, but {given} was given; pass a str or a pathlib.Path")
    return text


def located(path: StrPath | Url, folder: StrPath = "") -> Location:
    """Return a user's text as a `Url`, or else as an absolute path. A relative path starts at `folder`.

    Raises:
        OptionError: It is no path, a path that can lead nowhere, a URL that holds credentials, or a chain of URLs.
    """
    if isinstance(path, Url):
        return path
    text = _text_of(path)
    refuse_credentials(text)
    text = without_local_scheme(text)
    if is_url(text):
        return Url.parse(text)
    # This comes first, since Windows would turn `out/nul` into its device, and `out.` into `out`.
    if fault := names.fault_of_path(text):
        raise OptionError(f"{text}: it can't be a path; {fault}")
    local = absolute_path(text, folder)
    _refuse_impossible(local)
    return local


def _refuse_impossible(path: Path) -> None:
    """Refuse the paths on which `resolve` and `exists` raise errors of their own."""
    if fault := names.fault_of_length(str(path)):
        raise OptionError(f"{path}: {fault}")
    try:
        path.stat()
    except ValueError:
        raise OptionError(f"{path}: it has a character that no path can have") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise OptionError(f"{path}: its symbolic links form a loop; mend or remove them") from None
        if error.errno == errno.ENAMETOOLONG:
            raise OptionError(f"{path}: it is too long for a path") from None


def without_local_scheme(text: str) -> str:
    """Turn a URL of a local file into its path, so that it is read as fast as any other."""
    rest = text.removeprefix("file://").removeprefix("local://")
    return text if rest == text else names.path_of_file_url(rest)


def split_key(text: str) -> tuple[Location, str | None]:
    """Split `file.h5#label` into a file and the key of an array in it, unless a local file has just that name."""
    path, mark, key = text.rpartition("#")
    if is_url(text):
        if mark:
            return Url.parse(path), key
        return Url.parse(text), None
    if mark and not Path(text).exists():
        # As a part of a Windows path, the key has had its slashes turned.
        return Path(path), names.with_forward_slashes(key)
    return Path(text), None


def is_within(path: Location, folder: Location) -> bool:
    """Whether a path is the folder or lies below it, going by their names alone."""
    return path.parts[: len(folder.parts)] == folder.parts


def path_below(folder: Location, path: Location) -> str:
    """Return the part of a path that follows one of its folders, with forward slashes."""
    return "/".join(path.parts[len(folder.parts) :])
