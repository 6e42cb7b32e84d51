"""What is taken from a download. Paths are those below SOURCE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchwell.core.lazy import lazy_property
from patchwell.fs.paths import Location
from patchwell.sources.searching.discovery import FileFilter, list_files


@dataclass(frozen=True)
class Case:
    """The files of one item.

    Attributes:
        images: Its file, or that of each channel.
        masks: The class of each mask file. It is empty if the mask's values say what it holds.
        points: The class of each list of points.
        id: The item's id, if that is not to come from its path.
    """

    images: Sequence[str]
    masks: Mapping[str, str] = field(default_factory=dict)
    points: Mapping[str, str] = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True)
class Download:
    """A download that was sorted out.

    Attributes:
        name: What its layout is called.
        cases: What `include`, `exclude` and `subset` leave of it.
        options: The options that it fills in.
        is_rearranged: It isn't meant as it was published, as when `include` takes its images without the rest.
        notes: What to tell the user of the files that were left out.
        is_listed: Its files aren't searched for, since they may lie anywhere. A case's are its channels, in order.
    """

    name: str
    cases: Sequence[Case]
    options: Mapping[str, Any]
    is_rearranged: bool
    notes: Sequence[str] = ()
    is_listed: bool = False

    @lazy_property
    def case_of(self) -> dict[str, Case]:
        """The case of each file that is taken as an image."""
        return {file: case for case in self.cases for file in case.images}


def files_in(source: Location) -> list[str]:
    """List every file and zarr image, in natural order. Other zarr groups, such as datasets, are passed over."""
    _, entries = list_files(source, skip=lambda folder: (folder / "zarr.json").is_file())
    return [entry.rstrip("/") for entry in entries]


def is_picked_apart(wanted: FileFilter, images: Sequence[Sequence[str]], annotations: Sequence[str]) -> bool:
    """Tell whether a filter takes no annotation, or where there are none, no case with all its `images`."""
    if annotations:
        return not any(map(wanted.takes, annotations))
    return not any(all(map(wanted.takes, files)) for files in images)
