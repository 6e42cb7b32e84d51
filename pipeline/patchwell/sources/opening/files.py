"""Opening the files that were found, and joining those that hold one slice or channel each."""

from collections.abc import Sequence
from functools import partial

from patchwell.core.messages import counted, some
from patchwell.errors import SourceError
from patchwell.formats.header import Header
from patchwell.formats.registry import read_headers
from patchwell.formats.tiff.file_sets import plane_files_of
from patchwell.fs.fingerprint import Stamp
from patchwell.sources.axes import Reading
from patchwell.sources.levels import joined_at_level
from patchwell.sources.opening.collector import Admit, Collector, Opened, read_each
from patchwell.sources.opening.dicom_folders import DicomFolders, is_dicom
from patchwell.sources.opening.stored_apart import files_stored_apart, read_apart
from patchwell.sources.searching.discovery import Found
from patchwell.sources.searching.settling import Settling
from patchwell.sources.stacks.joining import Joined, Joiner, join_id


def open_files(
    files: Sequence[Found], reading: Reading, admit: Admit = lambda _: None, settling: Settling | None = None
) -> Opened:
    """Make a `Source` of each item in the files. A file that can't be used is recorded, and stops no other.

    Args:
        files: What `find_files` found.
        reading: What the options say about axes, keys and spacing.
        admit: Is told each array's number of items, and may raise if there is no memory for them.
        settling: Holds back files that were changed recently.
    """
    dicom_files = []
    others = []
    for file in files:
        if is_dicom(file, is_only_file=len(files) == 1):
            dicom_files.append(file)
        else:
            others.append(file)
    collector = Collector(reading, admit, settling or Settling())
    _PlainFiles(collector).add(others)
    DicomFolders(collector).add(dicom_files)
    return collector.finish()


def _axes_to_join(reading: Reading) -> str:
    """Return the axes by which files are joined into items. They are empty if no files are."""
    axes = reading.axes or ""
    if not reading.any_channels:
        return axes
    # A mask lacks the channels of its image without being one of several files.
    return "" if axes.startswith("c") else axes.replace("c", "")


class _PlainFiles:
    """Opens files of any format but DICOM."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        # The paths of the files whose planes belong to an image that has been opened through another file.
        self._taken: set[str] = set()
        # The paths of the files that are read alone, because the dataset holds their image in pieces.
        self._apart: set[str] = set()
        # The header of each file that waits to be joined at a coarser level.
        self._coarse: dict[str, Header] = {}

    def add(self, files: Sequence[Found]) -> None:
        """Add the items of these files. Those that hold one slice or channel are joined."""
        axes = _axes_to_join(self._collector.reading)
        joiner = Joiner(
            axes, spacing_is_given=bool(self._collector.reading.spacing), wanted=self._collector.reading.channels
        )
        unreadable = []
        for file, result in read_each(files, self._read_headers):
            if file.relative in self._taken:
                continue
            try:
                stamp, headers = result()
            except SourceError as error:
                self._collector.reject(file.relative, error)
                unreadable.append(file)
                continue
            planes = [name for header in headers for name in plane_files_of(header)]
            self._taken.update(join_id(file.folder, name) for name in planes)
            # The XML of such an image has said which files it joins.
            if axes and not planes and len(headers) == 1 and joiner.takes(file, headers[0]):
                if headers[0].traits.level:
                    self._coarse[file.relative] = headers[0]
                continue
            with self._collector.rejecting(file.relative):
                self._collector.add(file, file.id, headers, self._collector.reading, stamp)
        for file in unreadable:
            joiner.add_unreadable(file)
        self._add_joined(joiner)

    def _read_headers(self, file: Found) -> tuple[Stamp, list[Header]]:
        path = file.path
        self._collector.watch(file)
        stamp = self._collector.stamp(path)
        if file.relative in self._taken:  # At a URL, files are read ahead.
            return stamp, []
        if file.relative in self._apart:
            return stamp, read_apart(file)
        reading = self._collector.reading
        headers = read_headers(path, reading.key, reading.level)
        if apart := files_stored_apart(file, headers, reading):
            self._apart.update(apart)
            return stamp, read_apart(file)
        return stamp, headers

    def _joined_headers(self, joined: Joined) -> list[Header]:
        first = self._coarse.get(joined.files[0].relative)
        return [joined_at_level(header, first) if first else header for header in joined.headers()]

    def _add_joined(self, joiner: Joiner) -> None:
        with_channels = []
        for joined in joiner.items():
            first = joined.files[0]
            if joined.name is None:
                with self._collector.rejecting(first.relative):
                    self._collector.add(
                        first, first.id, joined.headers(), self._collector.reading, self._collector.stamp(first.path)
                    )
            elif not joined.channel_files:
                with self._collector.rejecting(first.relative):
                    self._collector.add_together(
                        joined.files, joined.name or first.base.name, partial(self._joined_headers, joined), axes=None
                    )
            else:
                name = joined.name or first.base.name
                if self._add_channels(joined, name):
                    with_channels.append((name, joined.channel_files))
        if with_channels:
            name, channel_files = with_channels[0]
            order = "before `channels` is applied" if self._collector.reading.channels else "in this order"
            self._collector.diagnostics.warn(
                f"files were joined as the channels of {counted(len(with_channels), 'item')}: "
                f"{name} is {some(channel_files, 12)}, {order}"
            )

    def _add_channels(self, joined: Joined, name: str) -> bool:
        """Add an item that has a file for each channel, and return whether that went without an error."""
        errors_before = len(self._collector.diagnostics.errors)
        # An error goes by the item's id, since the file that it was stored under may be the one that is missing.
        with self._collector.rejecting(name):
            self._collector.add_together(joined.files, name, partial(self._joined_headers, joined), axes=None)
        return len(self._collector.diagnostics.errors) == errors_before
