"""Opening DICOM files, a folder at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from patchwell.core.messages import some
from patchwell.formats.dicom.files import DicomSlice, has_magic, read_slices
from patchwell.formats.dicom.series import Series, series_headers, sort_into_series
from patchwell.formats.registry import DICOM, format_name, naming, refuse_empty
from patchwell.fs.failures import reaching
from patchwell.sources.discovery import Found
from patchwell.sources.opening.collector import Collector, read_each
from patchwell.sources.stacks.joining import join_id


def is_dicom(file: Found, is_only_file: bool) -> bool:
    """Tell whether a file that was found is to be read as DICOM."""
    name = format_name(file.relative)
    if name is not None:
        return name == DICOM
    # The search lets through no other file of unknown suffix, but a single SOURCE may be anything.
    with reaching(file.path):
        return file.path.is_file() and (not is_only_file or has_magic(file.path))


class DicomFolders:
    """Sorts DICOM files into series, and adds their items to a collector."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._dicom_beside_series: list[str] = []
        self._dicom_without_image: list[str] = []
        self._mixed_dicom_folders: list[str] = []

    def add(self, files: Sequence[Found]) -> None:
        """Add the items of these files, and say what was left out."""
        by_folder = defaultdict(list)
        for file in files:
            by_folder[file.folder].append(file)
        for of_folder in by_folder.values():
            self._add_folder(of_folder)
        self._warn()

    def _add_folder(self, files: list[Found]) -> None:
        """Add the DICOM files of one folder."""
        slices_by_file = []
        for file, result in read_each(files, self._read_slices):
            with self._collector.rejecting(file.relative):
                slices = result()
                slices_by_file.append(slices)
                if not slices and file.name.upper() != "DICOMDIR":
                    self._dicom_without_image.append(file.relative)
        by_name = {file.name: file for file in files}

        if self._collector.reading.axes in ("yx", "yxc"):
            for slices in slices_by_file:
                if slices:
                    self._add_series(Series(slices), by_name)
            return

        all_series, left_out = sort_into_series(slices_by_file)
        self._dicom_beside_series += [by_name[name].relative for name in left_out]
        if not self._collector.reading.axes and (left_out or any(series.name for series in all_series)):
            self._mixed_dicom_folders.append(files[0].folder or files[0].base.name)
        # Which series an unreadable file belongs to is unknown, and none must be stored a slice short.
        all_were_read = len(slices_by_file) == len(files)
        for series in all_series:
            is_lone_slice = len(series.slices) == 1 and series.slices[0].position is not None
            may_lack_slices = len(series.files) > 1 or is_lone_slice
            if all_were_read or not may_lack_slices:
                self._add_series(series, by_name)

    def _warn(self) -> None:
        warn = self._collector.diagnostics.warn
        if self._dicom_beside_series:
            warn(f"single DICOM images beside a series were left out: {some(self._dicom_beside_series)}")
        if self._mixed_dicom_folders:
            warn(
                "its DICOM files were sorted into series; axes=yx makes each file a 2D item of its own name",
                about=self._mixed_dicom_folders,
            )
        if self._dicom_without_image:
            warn(f"DICOM files that hold no image were left out: {some(self._dicom_without_image)}")

    def _read_slices(self, file: Found) -> list[DicomSlice]:
        self._collector.watch(file)
        if self._collector.settling.seconds:
            self._collector.stamp(file.path)
        with naming(file.path, DICOM):
            refuse_empty(file.path)
            return read_slices(file.path)

    def _add_series(self, series: Series, files_by_name: dict[str, Found]) -> None:
        files = [files_by_name[name] for name in series.files]
        first = files[0]
        axes = self._collector.reading.axes
        has_colours = series.slices[0].frame.shape[-1] > 1
        if len(series.slices) == 1:
            axes = None
        elif axes and has_colours and "c" not in axes:
            axes += "c"
        with self._collector.rejecting(first.relative):
            if len(files) > 1:
                name = join_id(first.folder or first.base.name, series.name)
                self._collector.add_together(files, name or first.base.name, partial(series_headers, series), axes)
            else:
                with naming(first.path, DICOM):
                    reading = replace(self._collector.reading, axes=axes)
                    self._collector.add(
                        first, first.id, series_headers(series), reading, self._collector.stamp(first.path)
                    )
