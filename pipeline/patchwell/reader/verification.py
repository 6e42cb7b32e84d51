"""Checking every stored byte of a dataset against its checksum."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from patchwell.core.kinds import ARRAY_KINDS
from patchwell.core.messages import counted
from patchwell.core.progress import ProgressCallback
from patchwell.errors import DatasetError, is_damage
from patchwell.fs.failures import unless_passing
from patchwell.fs.paths import Location, StrPath, located
from patchwell.store.locations import read_part
from patchwell.store.parts.folders import RECORD, damaged_parts, finished_parts, mark_part, part_path
from patchwell.store.parts.image import Image
from patchwell.store.records import check_tree
from patchwell.store.repair import repair_root
from patchwell.store.root import parts_named_by
from patchwell.store.versions import Version

_THREADS = 4


@dataclass(frozen=True)
class Verdict:
    """What `verify` found. The dataset's current version is sound if there are no `faults`.

    It holds plain values only, so `dataclasses.asdict` gives what can be written as JSON.

    Attributes:
        path: The dataset's folder or URL.
        version: The name of its current version.
        parts: How many parts were checked. A part is one large item, or a pack of small ones.
        bytes: How many bytes of voxels were read.
        damaged_items: The ids of the items whose image, mask or paired image is damaged.
        faults: For each damaged part or table of the current version, the file and what is wrong with it.
        notes: Anything else worth knowing, such as damage that only older versions have.
    """

    path: str
    version: str
    parts: int
    bytes: int
    damaged_items: list[str]
    faults: list[str]
    notes: list[str]


def verify(path: StrPath, progress: ProgressCallback | None = None) -> Verdict:
    """Read a whole dataset, and check every stored byte against its checksum.

    With `copy=False` it reads the sources, and one that has changed or is gone counts as damage.

    Damaged parts are marked, so that the next `prepare` rebuilds their items. Parts that the current version doesn't
    use are checked too, since a later run could adopt them. A lost root file is written anew.

    Args:
        path: The dataset's folder or URL.
        progress: Is called with the stage's name, the number of parts checked, and the number in all.

    Returns:
        What was found. Damage is reported there, and not raised.

    Raises:
        DatasetError: There is no dataset at `path`, it can't be opened, or some of its files are out of reach.

    Example:
        >>> verdict = pw.verify("data.zarr")
        >>> verdict.faults, verdict.damaged_items
        ([], [])
    """
    root = located(path).resolve()
    notes = repair_root(root)
    version = Version(root)
    faults = []
    if fault := _damage_found_by(version.check):
        faults.append(fault)

    used = parts_named_by(root, version.name) or set()
    checked = sorted(used.union(finished_parts(root)))
    damage, bytes_read = _check_parts(root, checked, progress)
    damaged = set(damage)
    if damaged:
        # A part that a run has pruned meanwhile isn't damaged.
        damaged &= used.union(finished_parts(root))
    faults.extend(damage[name] for name in sorted(damaged & used))

    if unused := damaged - used:
        notes.append(f"{counted(len(unused), 'damaged part')} that the current version doesn't use")
    try:
        _update_marks(root, checked, damaged)
    except DatasetError as error:
        notes.append(f"the next run won't know of the damage, since {error}")

    return Verdict(
        path=str(root),
        version=version.name,
        parts=len(checked),
        bytes=bytes_read,
        damaged_items=_items_in(version, damaged),
        faults=faults,
        notes=notes,
    )


def _check_parts(root: Location, names: list[str], progress: ProgressCallback | None) -> tuple[dict[str, str], int]:
    """Return what is wrong with each damaged part, and the number of bytes read."""
    damage = {}
    # Threads can append to a list without a lock.
    sizes: list[int] = []
    pool = ThreadPoolExecutor(_THREADS, "patchwell-verify")
    try:
        checks = {name: pool.submit(_damage_found_by, partial(_check_part, root, name, sizes.append)) for name in names}
        for done, (name, check) in enumerate(checks.items()):
            if progress:
                progress("Verifying", done, len(names))
            if fault := check.result():
                damage[name] = fault
    finally:
        pool.shutdown(cancel_futures=True)
    return damage, sum(sizes)


def _check_part(root: Location, name: str, report_progress: Callable[[int], None]) -> None:
    part = read_part(root, name)
    part.check()
    check_tree(part_path(root, name), RECORD)
    part.check_voxels(report_progress)
    if isinstance(part, Image) and part.mask:
        part.mask.check_voxels(report_progress)


def _damage_found_by(check: Callable[[], None]) -> str | None:
    """Run a check, and return its message if it finds damage. An outage is no damage, so that is raised."""
    try:
        check()
    except DatasetError as error:
        if not is_damage(error):
            raise
        return str(error)
    return None


def _update_marks(root: Location, checked: list[str], damaged: set[str]) -> None:
    """Mark the parts that are newly damaged, and unmark those that have been mended."""
    marked = damaged_parts(root).intersection(checked)
    for name in damaged ^ marked:
        mark_part(root, name, damaged=name in damaged)


def _items_in(version: Version, parts: set[str]) -> list[str]:
    """Return the ids of the items that have an array in any of these parts."""
    if not parts:
        return []
    with unless_passing(DatasetError):
        is_hit = np.zeros(version.size, bool)
        for kind in ARRAY_KINDS:
            locations = version.places(kind)
            numbers = [number for number, name in enumerate(locations.names) if name in parts]
            is_hit |= np.isin(locations.part, numbers)
        return [version.ids[row] for row in np.flatnonzero(is_hit).tolist()]
    return []  # Without the version's tables, nothing says whose the parts are.
