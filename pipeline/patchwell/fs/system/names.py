"""How paths and commands are spelled on each system, and the paths that Windows can't have."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import PureWindowsPath

IS_WINDOWS = sys.platform == "win32"
# Whether the usual file system takes `A` and `a` for one name.
IS_CASE_BLIND = sys.platform in ("win32", "darwin")

_MOST_CHARACTERS = 259
# Windows takes a path that starts so as it is, at any length.
_VERBATIM = "\\\\?\\"
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?")
_CONTROL = re.compile(r"[\x01-\x1f]")
_FORBIDDEN = re.compile(r'[<>:"|*?\\]')
_SLASH_BEFORE_DRIVE = re.compile(r"^/(?=[A-Za-z]:)")


def with_forward_slashes(text: str) -> str:
    """Spell a path or a glob as ids and datasets do. Only on Windows is a backslash a separator."""
    return text.replace("\\", "/") if IS_WINDOWS else text


def as_disk_compares(path: str) -> str:
    """Return a text that is the same for two paths if the usual file system takes them for one."""
    return path.lower() if IS_CASE_BLIND else path


def path_of_file_url(rest: str) -> str:
    """Return the path in what follows `file://`. On Windows, that has a slash before its drive."""
    return _SLASH_BEFORE_DRIVE.sub("", rest) if IS_WINDOWS else rest


def command_line(arguments: Sequence[str]) -> str:
    """Quote some arguments as this system's shell takes them."""
    return subprocess.list2cmdline(arguments) if IS_WINDOWS else shlex.join(arguments)


def with_variable(command: str, name: str, value: str) -> str:
    """Return a line that runs a command with a variable in its environment. On Windows, it is for PowerShell."""
    if IS_WINDOWS:
        quoted = value.replace("'", "''")
        return f"$env:{name} = '{quoted}'; {command}"
    return f"{name}={shlex.quote(value)} {command}"


def fault_of_name(name: str) -> str | None:
    """Say why no file or folder can have this name here, or return None if one can."""
    if not IS_WINDOWS:
        return None
    if _CONTROL.search(name):
        return (
            "it has a control character, which a backslash between double quotes makes; "
            "write forward slashes, as in C:/data/tomograms"
        )
    if forbidden := _FORBIDDEN.search(name):
        return f"Windows allows no {forbidden[0]} in a name"
    if _DEVICE.fullmatch(name):
        return f"Windows keeps the name {name} for a device"
    if name.endswith((".", " ")) and name not in (".", ".."):
        return "Windows drops a dot or a space at the end of a name"
    return None


def fault_of_path(text: str) -> str | None:
    """Say why a path can lead to no file here, or return None. It may have a glob's marks, and end in a `#key`."""
    if not IS_WINDOWS or text.startswith(_VERBATIM):
        return None
    path = PureWindowsPath(re.sub(r"[*?]", "_", text.partition("#")[0] + "_" * ("#" in text)))
    names = path.parts[1:] if path.anchor else path.parts
    return next(filter(None, map(fault_of_name, names)), None)


def fault_of_length(path: str, room: int = 0) -> str | None:
    """Say why an absolute path is too long here, or return None. `room` characters must fit behind it."""
    most = _MOST_CHARACTERS - room
    if len(path) <= most or path.startswith(_VERBATIM) or _has_long_paths():
        return None
    return (
        f"it is too long for a path on this Windows, with {len(path):,} characters where {most} fit; "
        "choose a shorter one, or turn on the setting LongPathsEnabled"
    )


@cache
def _has_long_paths() -> bool:
    if sys.platform == "win32":
        from patchwell.fs.system.win32 import has_long_paths

        return has_long_paths()
    return True
