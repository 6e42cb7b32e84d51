"""Which format an annotation's file is of, and how it finds its items. A new format is one module, and a line here."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchwell.core.lazy import import_extra
from patchwell.errors import SourceError
from patchwell.formats.dicom.files import quietly, read_tags
from patchwell.formats.registry import DICOM, format_name, naming, without_suffix
from patchwell.fs.failures import unless_passing
from patchwell.labels.masks.formats import coco, copick, dicom_seg, geojson, labelme, ome_labels, rtstruct, run_lengths
from patchwell.labels.masks.formats import slicer as slicer_segments
from patchwell.labels.masks.formats.collecting import Collector
from patchwell.labels.masks.formats.dicom_pairing import Referents
from patchwell.labels.masks.layers import Layer
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

JSON_SUFFIXES = (".json", ".geojson")
TEXT_SUFFIXES = (*JSON_SUFFIXES, *run_lengths.SUFFIXES)

_DICOM_READERS = {dicom_seg.MODALITY: dicom_seg.read, rtstruct.MODALITY: rtstruct.read}
_MODALITY_TAG = 0x00080060
# What COCO, LabelMe or GeoJSON has within its first bytes, and the JSON beside a scan doesn't.
_JSON_MARKS = re.compile(r'"(images|annotations|shapes)"\s*:\s*\[|"type"\s*:\s*"Feature(Collection)?"')
_FIRST_BYTES = 2**14


class UnclaimedError(SourceError):
    """A file can't be read at all, so it is unknown which items it is about."""


@dataclass(frozen=True)
class PublishedFiles:
    """The files that say for themselves what their classes are."""

    # JSON and tables.
    texts: Sequence[Found] = ()
    dicom_objects: Sequence[Found] = ()
    # Those that open as any other array does.
    arrays: Sequence[Found] = ()
    # The other texts in the same place, which aren't read.
    passed_over: Sequence[Found] = ()

    @property
    def files(self) -> list[Found]:
        return [*self.texts, *self.dicom_objects, *self.arrays]


def is_dicom_object(file: Found) -> bool:
    """Tell whether a file is a DICOM SEG or RTSTRUCT. It reads no further than the modality."""
    if format_name(file.name) in (DICOM, None) and file.path.is_file():
        # One that can't be read is reported as any other mask would be.
        with unless_passing(SourceError), naming(file.path, DICOM), quietly(), file.path.open("rb") as stream:
            reader = import_extra("pydicom", "medical").filereader
            tags = reader.read_partial(stream, stop_when=lambda tag, *_: tag > _MODALITY_TAG, force=True)
            return tags.get("Modality") in _DICOM_READERS
    return False


def seems_annotation(file: Found) -> bool:
    """Tell from its first bytes whether a text holds shapes or run lengths."""
    name = file.name.lower()
    if name.endswith(TEXT_SUFFIXES):
        with unless_passing(SourceError), naming(file.path), file.path.open("rb") as stream:
            text = stream.read(_FIRST_BYTES).decode("utf-8-sig", "replace")
            return bool(_JSON_MARKS.search(text)) if name.endswith(JSON_SUFFIXES) else run_lengths.begins_like(text)
    return False


def is_named_array(file: Found, *, was_named_alone: bool) -> bool:
    """Tell whether an array names its classes, or its item. A label image that was named alone needs neither."""
    if ome_labels.owner(file):
        return not was_named_alone or bool(ome_labels.value_names(file))
    return bool(copick.run_of(file)) or slicer_segments.recognises(file)


@dataclass
class Reader:
    """Hands each file to its format's module.

    Attributes:
        collector: Takes what the files hold.
        run_options: How to read tables of run lengths.
        is_only_file: Whether there is one file, which is then of the only item whatever its name.
    """

    collector: Collector
    run_options: run_lengths.RunOptions
    is_only_file: bool
    _referents: Referents = field(init=False)
    _items_by_path: dict[str, list[Source]] = field(default_factory=lambda: defaultdict(list))
    _copick_objects: dict[str, dict[int, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._referents = Referents(self.collector)

    def read_text(self, file: Found) -> None:
        """Read a table or a JSON file. Raises `SourceError` for a fault that isn't about one item alone."""
        collector = self.collector
        if not file.name.lower().endswith(JSON_SUFFIXES):
            run_lengths.read(file, collector, self.run_options)
            return
        try:
            content = collector.read_json(file.path)
        except SourceError as error:
            raise UnclaimedError(str(error), passing=error.passing) from error
        if coco.recognises(content):
            coco.read(content, collector)
            return
        reader = next((module for module in (labelme, geojson) if module.recognises(content)), None)
        if reader is None:
            raise UnclaimedError(f"{file.path}: it is not COCO, LabelMe or GeoJSON")
        image = collector.image_of(file) or self._image_stated_in(content)
        image = image or collector.image_of(file, is_only_file=self.is_only_file)
        if image:
            reader.read(content, image, collector)
        else:
            collector.leave_out(file.relative)

    def _image_stated_in(self, content: Any) -> Source | None:
        """LabelMe's `imagePath` comes second, since it goes stale when files are renamed."""
        if not isinstance(content, dict) or not content.get("imagePath"):
            return None
        with self.collector.reading():
            return self.collector.image_named(str(content["imagePath"]).replace("\\", "/").rpartition("/")[2])

    def read_dicom(self, file: Found) -> None:
        """Read a DICOM object. Raises `UnclaimedError` if it doesn't get as far as its items."""
        with quietly():
            try:
                with naming(file.path, DICOM):
                    tags = read_tags(file.path)
                    images = self._referents.of(file, tags, is_only_file=self.is_only_file)
            except SourceError as error:
                raise UnclaimedError(str(error), passing=error.passing) from error
            if not images:
                self.collector.leave_out(file.relative)
                return
            try:
                with naming(file.path, DICOM):
                    _DICOM_READERS[tags.Modality](file, tags, images, self.collector)
            except SourceError as error:
                for image in images:
                    self.collector.faults.setdefault(image.id, error)

    def items_of_array(self, file: Found) -> list[Source]:
        """Return the items that an array is the mask of: one, or the rows of one array."""
        collector = self.collector
        if owner := ome_labels.owner(file):
            if not self._items_by_path:
                for image in collector.images.values():
                    self._items_by_path[str(image.file.path)].append(image)
            return self._items_by_path.get(str(owner)) or self._rows_named(without_suffix(owner.name))
        if run := copick.run_of(file):
            items = collector.names.by_ending(run) or collector.names.in_folder(run)
            images = [collector.images[item] for item in items]
            return [image for image in images if copick.has_voxel_size_of(file, image)]
        found = collector.image_of(file, is_only_file=self.is_only_file)
        return [found] if found else []

    def _rows_named(self, name: str) -> list[Source]:
        images = [self.collector.images[item] for item in self.collector.names.matches(name)]
        return images if len({image.array_id for image in images}) == 1 else []

    def namer_of(self, file: Found) -> Callable[[Source], list[Layer]]:
        """Return what turns an array, once it lies on its item, into named layers."""
        if ome_labels.owner(file):
            return ome_labels.layers
        if not copick.run_of(file):
            return slicer_segments.layers
        runs = str(file.path.parents[2])
        if runs not in self._copick_objects:
            self._copick_objects[runs] = copick.configured_objects(file)
        return lambda mask: copick.layers(mask, self._copick_objects[runs])


def text_files(files: Sequence[Found]) -> PublishedFiles:
    """Pick the annotations from a folder's files: its JSON, or else its tables."""
    for suffixes in (JSON_SUFFIXES, (".csv", ".tsv"), run_lengths.SUFFIXES):
        chosen = [file for file in files if file.name.lower().endswith(suffixes)]
        if chosen:
            others = [file for file in files if not file.name.lower().endswith(suffixes)]
            return PublishedFiles(texts=chosen, passed_over=others)
    return PublishedFiles()
