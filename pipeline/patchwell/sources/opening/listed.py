"""Items whose files are named one by one, and may lie in several folders."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.registry import data_files, naming, read_headers
from patchwell.fs.paths import Location
from patchwell.sources.axes import Reading
from patchwell.sources.opening.collector import Admit, Collector, Opened
from patchwell.sources.searching.discovery import Found
from patchwell.sources.searching.settling import Settling
from patchwell.sources.stacks.channels import Channel, joined_header
from patchwell.sources.stacks.joining import join_id
from patchwell.sources.stacks.slices import is_one_layer


@dataclass(frozen=True, slots=True)
class _Scattered(Found):
    """Files of several folders that are read together. `members` are their paths below the folder that has them all."""

    above: str = ""
    # The paths of the files that hold the voxels of detached headers, from the same folder.
    data: tuple[str, ...] = ()

    @property
    def folder(self) -> str:
        return self.above

    @property
    def path(self) -> Location:
        return self.base / self.above

    @property
    def stamped(self) -> tuple[Location, tuple[str, ...], str]:
        return self.path, (*self.members, *self.data), ""


def listed_file(base: Location, relative: str) -> Found:
    """Take a file that is named by its path, with those that hold its voxels if it is a detached header."""
    return Found(base, relative, companions=data_files(base, relative))


def common_folder(files: Iterable[Found]) -> str:
    """Return the innermost folder that holds all these files."""
    levels = zip(*(folder.split("/") for folder in {file.folder for file in files}), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def add_as_one(collector: Collector, files: Sequence[Found], name: str, header: Header) -> None:
    """Add the item that was joined from these files, which the collector has been watching."""
    first = files[0]
    above = common_folder(files)
    members = tuple(dict.fromkeys(file.relative.removeprefix(f"{above}/") for file in files))
    data_paths = [join_id(file.folder, name) for file in files for name in file.companions]
    data = tuple(path.removeprefix(f"{above}/") for path in data_paths)
    together = Found(first.base, first.relative, members, companions=data)
    if any(file.folder != above for file in files):
        together = _Scattered(first.base, first.relative, members, above=above, data=data)
    folder, names, _ = together.stamped
    reading = replace(collector.reading, axes=None)
    collector.add(together, name, [header], reading, collector.stamp(folder, names))


def open_channel_lists(lists: Iterable[Sequence[Found]], reading: Reading, admit: Admit, settling: Settling) -> Opened:
    """Make an item of each list of files, which are its channels in order. Its id is that of the first."""
    collector = Collector(reading, admit, settling)
    axes = reading.axes or "czyx"
    for files in lists:
        with collector.rejecting(files[0].relative):
            channels = [_channel(collector, file, axes) for file in files]
            with naming(files[0].path):
                header = joined_header(channels, axes, spacing_is_given=bool(reading.spacing))
            add_as_one(collector, files, files[0].id, header)
    return collector.finish()


def _channel(collector: Collector, file: Found, axes: str) -> Channel:
    with naming(file.path):
        collector.watch(file)
        collector.stamp(file.path)
        headers = read_headers(file.path, collector.reading.key, collector.reading.level)
        if len(headers) != 1 or not axes.startswith("c") or not is_one_layer(headers[0], axes):
            raise UnreadableError(f"it is listed as one channel, which with axes={axes} it is not")
    return Channel((file,), file.id, headers[0], title=file.relative)
