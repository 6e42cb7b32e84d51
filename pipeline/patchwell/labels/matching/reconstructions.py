"""Telling from their names which items are reconstructions of one tomogram."""

import re
from functools import lru_cache

# How the two halves of a tomogram are marked.
HALF = r"even|evn|odd|half[-_]?(?:map[-_]?)?[12]"
# What RELION, Warp, IMOD, AreTomo and denoisers add to the name of a tilt series.
_VERSION = (
    rf"{HALF}|[0-9.]+apx|(?:full_)?rec|vol|bin(?:ned)?[0-9]+|raw|wbp|sirt|sart|filtered|denoised?"
    r"|(?:ctf)?deconv(?:olved)?|(?:ctf|isonet)?[-_]?corrected"
)
_DECORATION = re.compile(rf"(?i)^rec_|(?:\.tomostar|\.mrc|[-_. ](?:{_VERSION})|(?<=[0-9])(?:{HALF}))$")
_VERSION_ALONE = re.compile(rf"(?i){_VERSION}")
# The first group is a binning, and the second a pixel size.
_BINNING = re.compile(r"(?i)_bin(?:ned)?([0-9]+)|_([0-9]+(?:\.[0-9]+)?)apx")


def binned_differently(name: str, other_name: str) -> bool:
    """Tell whether both names state a binning, or both a pixel size, and not the same one."""
    binning = _BINNING.search(name)
    other_binning = _BINNING.search(other_name)
    if binning is None or other_binning is None:
        return False
    for stated, other_stated in zip(binning.groups(), other_binning.groups(), strict=True):
        if stated and other_stated and float(stated) != float(other_stated):
            return True
    return False


def undecorated(name: str) -> str:
    """Strip what reconstruction added to a tilt series' name, so that `rec_TS_1_bin4` becomes `TS_1`."""
    while True:
        shorter = _DECORATION.sub("", name)
        if shorter in ("", name):
            return name
        name = shorter


def tomogram_of(item: str) -> str:
    """Return the tomogram that an id is of: `TS_1` for `rec_TS_1_half1`, `deconv/TS_1_10.00Apx` and `TS_1/denoised`."""
    # The number of a stack's row is no decoration.
    parts = [part if part.isdigit() else _specimen_part(part) for part in item.split("/")]
    tomogram = "/".join([part for part in parts if part is not None])
    # Most ids stay as they are, and a copy of each would cost memory.
    return item if tomogram in ("", item) else tomogram


@lru_cache(maxsize=64)
def _specimen_part(name: str) -> str | None:
    """Return what the name of a file or folder says of the tomogram, or None if it only names a version."""
    name = undecorated(name)
    return None if _VERSION_ALONE.fullmatch(name) else name
