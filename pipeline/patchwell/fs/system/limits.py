"""The memory and the cores that the process may use. Only Linux can give it less than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    """Return how many cores the process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_limit(system_root: Path = Path("/")) -> int:
    """Return the machine's memory, or the lowest limit of the process's control groups, as in a SLURM job."""
    import psutil  # Only a process that maps files needs it.

    limits = [psutil.virtual_memory().total]
    # psutil knows nothing of control groups.
    for file in _limit_files(system_root):
        with suppress(OSError, ValueError):  # A group without a limit has no file, or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(system_root: Path) -> Iterator[Path]:
    """Yield the file that would hold the memory limit of each control group of the process, and of those above."""
    try:
        memberships = (system_root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group_name = membership.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            tree = system_root / "sys/fs/cgroup"
            file_name = "memory.max"
        elif "memory" in controllers.split(","):
            tree = system_root / "sys/fs/cgroup/memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue
        group = Path(group_name.lstrip("/"))
        for folder in (group, *group.parents):
            yield tree / folder / file_name
