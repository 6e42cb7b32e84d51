"""Opening DICOM files, a folder at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from patchwell.core.messages import some
from patchwell.formats.dicom import sorting
from patchwell.formats.dicom.files import has_magic
from patchwell.formats.dicom.series import Series, series_headers
from patchwell.formats.dicom.slices import DicomSlice, read_slices
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.registry import DICOM, format_name, naming, refuse_empty
from patchwell.fs.failures import reaching
from patchwell.sources.opening.collector import Collector, read_each
from patchwell.sources.opening.dicom_studies import STUDY_AXES, FoundSeries, add_studies, stored_ids
from patchwell.sources.searching.discovery import Found
from patchwell.sources.stacks.joining import join_id

_NOT_INVERTED = "it is MONOCHROME1, so low values show white; they were not inverted, which monochrome1=invert does"
_JOINED = "each slice has a series id of its own, and they were joined by their positions; axes=yx keeps them 2D"
_NOT_JOINED = (
    "they look like slices of one scan, but each has a series id of its own and is a 2D item; "
    "a new dataset joins those that lie evenly in one folder"
)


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
        self._reading = collector.reading
        # Whether these become items depends on what the other folders hold.
        self._scouts: list[FoundSeries] = []
        self._captures: list[FoundSeries] = []
        self._has_scans = False
        self._has_volumes = False
        self._channels: list[FoundSeries] = []
        self._lone_slices: list[DicomSlice] = []
        # The first item whose lowest value shows white, and the first whose doesn't.
        self._by_polarity: dict[bool, str] = {}
        self._left_out: list[str] = []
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
        self._add_or_leave_out(self._captures, has_others=self._has_volumes)
        # The scan that a scout belongs to may still be on its way.
        is_waiting = any(error.waits for error in self._collector.diagnostics.errors)
        self._add_or_leave_out(self._scouts, has_others=self._has_scans or bool(self._captures) or is_waiting)
        add_studies(self._collector, self._channels)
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

        if self._reading.axes in ("yx", "yxc"):
            for slices in filter(None, slices_by_file):
                self._add_series(self._found(Series(slices), by_name))
            return

        single_frames = [by_name[slices[0].file_name] for slices in slices_by_file if len(slices) == 1]
        has_stored_images = any(file.id in stored_ids(self._collector, [file]) for file in single_frames)
        contents = sorting.sort_into_series(slices_by_file, may_join=not has_stored_images)
        self._left_out += [by_name[name].relative for name in contents.references]
        # Which series an unreadable file belongs to is unknown, and none must be stored a slice short.
        all_were_read = len(slices_by_file) == len(files)
        volumes = [self._found(series, by_name, all_were_read) for series in contents.volumes]
        images = [self._found(series, by_name, all_were_read) for series in contents.images]
        scans = self._without_companions(volumes)
        if scans:
            self._dicom_beside_series += [image.files[0].relative for image in images]
        if not self._reading.axes and scans and (images or any(series.name for series in contents.volumes)):
            self._mixed_dicom_folders.append(files[0].folder or files[0].base.name)
        for found in scans or self._without_companions(images):
            # A dataset of nothing but scouts takes new ones too.
            self._has_scans = self._has_scans or not sorting.is_scout_or_report(found.series)
            self._add_series(found)

    def _found(self, series: Series, files_by_name: dict[str, Found], all_were_read: bool = True) -> FoundSeries:
        files = [files_by_name[name] for name in series.files]
        is_lone_slice = len(series.slices) == 1 and series.slices[0].position is not None
        may_lack_slices = len(files) > 1 or is_lone_slice
        return FoundSeries(series, files, self._name(series, files), is_whole=all_were_read or not may_lack_slices)

    def _name(self, series: Series, files: list[Found]) -> str:
        """Return the id that the dataset has for a series, or else the one that it gets among its neighbours."""
        if len(files) == 1:
            return files[0].id
        folder = files[0].folder or files[0].base.name
        first = series.slices[0]
        stored = stored_ids(self._collector, files)
        for ending in (series.name, first.series_number, first.series_uid, ""):
            name = join_id(folder, ending)
            if name in stored or f"{name}/000000" in stored:
                return name
        return join_id(folder, series.name)

    def _without_companions(self, candidates: list[FoundSeries]) -> list[FoundSeries]:
        """Set aside scouts, reports and captures, unless the dataset has them as items already."""
        scans = []
        for found in candidates:
            if stored_ids(self._collector, found.files):
                scans.append(found)
            elif sorting.is_scout_or_report(found.series):
                self._scouts.append(found)
            elif sorting.may_be_capture(found.series):
                self._captures.append(found)
            else:
                scans.append(found)
        return scans

    def _add_or_leave_out(self, companions: list[FoundSeries], has_others: bool) -> None:
        for found in companions:
            if has_others:
                self._left_out.append(found.name if len(found.files) > 1 else found.files[0].relative)
            else:
                self._add_series(found)

    def _warn(self) -> None:
        warn = self._collector.diagnostics.warn
        if self._left_out:
            warn(f"DICOM scouts, localisers, reference images and captures were left out: {some(self._left_out)}")
        if self._dicom_beside_series:
            warn(f"single DICOM images beside a series were left out: {some(self._dicom_beside_series)}")
        if self._mixed_dicom_folders:
            warn(
                "its DICOM files were sorted into series; axes=yx makes each file a 2D item of its own name",
                about=self._mixed_dicom_folders,
            )
        if self._dicom_without_image:
            warn(f"DICOM files that hold no image were left out: {some(self._dicom_without_image)}")
        if not self._reading.axes:
            for stack in sorting.stacks_among(self._lone_slices):
                warn(_NOT_JOINED, about=Series(stack).files)
        if len(self._by_polarity) > 1 and not self._reading.monochrome1:
            warn(
                f"polarities are mixed: low values show white in {self._by_polarity[True]}, and black in "
                f"{self._by_polarity[False]}; monochrome1=invert gives them one"
            )

    def _read_slices(self, file: Found) -> list[DicomSlice]:
        self._collector.watch(file)
        if self._collector.settling.seconds:
            self._collector.stamp(file.path)
        with naming(file.path, DICOM):
            refuse_empty(file.path)
            slices = read_slices(file.path)
        if self._reading.monochrome1 == "invert":
            return [dicom_slice.with_black_lowest() for dicom_slice in slices]
        return slices

    def _add_series(self, found: FoundSeries) -> None:
        slices = found.series.slices
        is_volume = len(slices) > 1
        self._has_volumes |= is_volume and slices[0].is_placed
        self._by_polarity.setdefault(slices[0].inverse_sum is not None, found.name)
        if is_volume and self._reading.axes == STUDY_AXES and not self._reading.any_channels and not slices[0].is_tile:
            self._channels.append(found)
        elif not found.is_whole:
            return
        elif len(found.files) > 1 and _is_of_several_planes(found.series):
            by_name = {file.name: file for file in found.files}
            for dicom_slice in slices:
                self._add_item(self._found(Series([dicom_slice]), by_name))
        else:
            self._add_item(found)
            if not is_volume:
                self._lone_slices += slices

    def _add_item(self, found: FoundSeries) -> None:
        first = found.files[0]
        series = found.series
        axes = self._reading.axes
        has_colours = series.slices[0].frame.shape[-1] > 1
        if len(series.slices) == 1 or axes == STUDY_AXES or _is_of_several_planes(series):
            axes = None
        elif axes and has_colours and "c" not in axes:
            axes += "c"
        with self._collector.rejecting(first.relative):
            if len(found.files) > 1:
                self._collector.add_together(found.files, found.name, lambda: self._headers(series), axes)
            else:
                with naming(first.path, DICOM):
                    reading = replace(self._reading, axes=axes)
                    self._collector.add(
                        first, first.id, self._headers(series), reading, self._collector.stamp(first.path)
                    )

    def _headers(self, series: Series) -> list[Header]:
        slices = series.slices
        if slices[0].is_tile and not (self._reading.axes or "").startswith("n"):
            raise UnreadableError(
                "it is a tiled slide, whose tiles aren't put together; convert it to OME-TIFF or OME-Zarr, "
                "or make each tile an item with axes=nyx"
            )
        if _is_of_several_planes(series):
            planes = [series_headers(Series([dicom_slice]))[0] for dicom_slice in slices]
            headers = [replace(header, name=f"{number:06}") for number, header in enumerate(planes)]
        else:
            headers = series_headers(series)
        warnings: tuple[str, ...] = ()
        if not self._reading.monochrome1 and any(dicom_slice.inverse_sum is not None for dicom_slice in slices):
            warnings += (_NOT_INVERTED,)
        if len({dicom_slice.series_uid for dicom_slice in slices}) > 1:
            warnings += (_JOINED,)
        return [replace(header, warnings=header.warnings + warnings) for header in headers]


def _is_of_several_planes(series: Series) -> bool:
    """Whether it is a localiser whose slices make no volume, and so are an image each."""
    return not sorting.has_one_direction(series) and sorting.is_scout_or_report(series)
