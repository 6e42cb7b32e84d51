"""Headers whose voxels lie in other files. All paths count from the folder that SOURCE stands for."""

from collections.abc import Iterable

from patchwell.formats.medical.analyze import header_names
from patchwell.formats.registry import data_files, is_image_file
from patchwell.fs.paths import Location


def with_headers(base: Location, entries: list[str]) -> list[str]:
    """Put Analyze's header in place of its .img, if only that was named or matched."""
    listed = set(entries)

    def header_of(entry: str) -> str:
        names = header_names(entry)
        if not listed.isdisjoint(names):
            return entry
        return next((name for name in names if (base / name).is_file() and is_image_file(base, name)), entry)

    return [header_of(entry) for entry in entries]


class DataFileIndex:
    """The data files of the headers below a folder. Each header is read once, when it is first asked about."""

    def __init__(self, base: Location) -> None:
        self._base = base
        self._names: dict[str, tuple[str, ...]] = {}

    def names(self, header: str) -> tuple[str, ...]:
        """Name the files beside a header that hold its voxels. There are none for any other file."""
        if header not in self._names:
            self._names[header] = data_files(self._base, header)
        return self._names[header]

    def paths(self, headers: Iterable[str]) -> set[str]:
        """Return the paths of the data files of all these headers."""
        paths: set[str] = set()
        for header in headers:
            folder, slash, own_name = header.rpartition("/")
            paths.update(folder + slash + name for name in self.names(header) if name != own_name)
        return paths
