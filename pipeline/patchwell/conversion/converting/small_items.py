"""Converting small items, one whole item at a time, into packs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import Options
from patchwell.conversion.converting.downcast import encode
from patchwell.conversion.converting.images import convert_image
from patchwell.conversion.converting.linking import link_small_items
from patchwell.conversion.converting.masks import MaskWork, mask_fields, stored_voxels
from patchwell.conversion.input_errors import ItemErrors
from patchwell.conversion.planning.items import origin_of
from patchwell.conversion.statistics.pack_histogram import HISTOGRAM_BYTES, PackHistogram
from patchwell.conversion.statistics.whole import WholeVoxels, is_counted
from patchwell.core.diagnostics import InputError
from patchwell.core.progress import report_progress
from patchwell.core.quantiles import Quantiles
from patchwell.errors import SourceError
from patchwell.formats.header import PIECE_BYTES, UnreadableError
from patchwell.formats.picture import Picture
from patchwell.formats.registry import naming
from patchwell.fs.paths import Location
from patchwell.sources.source import Source, read_whole
from patchwell.sources.watching import Watch, changed_error
from patchwell.store.parts.item_record import ItemRecord
from patchwell.store.parts.linked import LinkedPackWriter
from patchwell.store.parts.pack import PackWriter, pack_chunk
from patchwell.store.parts.storage import Storage
from patchwell.store.tables.ragged import Columns

# This many channels, over all the packs of a job, get a histogram. A pack without one still has its items' knots.
_MOST_HISTOGRAMS = 4
# The rows of a stack that are read together, and the packs' buffers.
_FIXED_BYTES = 2 * PIECE_BYTES
# What sorting takes for each value: the copy, and the distinct values with their counts.
_SORTING_BYTES = 24

# An item's (c, z, y, x) values, and its file if that is to be stored as it is.
_Content = tuple[NDArray[Any], bytes | None]


def pack_cost(source: Source) -> int:
    """Return the bytes that a thread needs for one small item: first to read it, then to copy and sort its values."""
    values = source.geometry.values
    reading = source.read_overhead + values * source.bytes_a_value
    working = values * 4 * source.dtype.itemsize
    if not is_counted(source.dtype):
        working += values * _SORTING_BYTES
    histograms = _histograms_allowed(source.geometry.channels) * HISTOGRAM_BYTES
    return _FIXED_BYTES + histograms + max(reading, working)


def _histograms_allowed(channels: int) -> int:
    return max(channels, 2) if channels <= _MOST_HISTOGRAMS else 0


@dataclass(frozen=True)
class PackResult:
    """The names of the packs that a job finished, and the errors of its items by their position in the job."""

    names: list[str]
    errors: ItemErrors


@dataclass(frozen=True, eq=False)
class PackJob:
    """The task that converts small items of one kind. Those that end up in different types go to different packs.

    Attributes:
        root: The dataset's folder.
        item_ids: The id of each item.
        sources: Each item's source, or why it couldn't be unpacked.
        keys: Each item's key.
        compression: How the packs are compressed.
        options: The options of the run.
        share: The bytes that the thread may use.
        masks: How each item is to be stored, if the items are masks.
    """

    root: Location
    item_ids: Sequence[str]
    sources: Sequence[Source | SourceError]
    keys: Sequence[int]
    compression: str
    options: Options
    share: int
    masks: Sequence[MaskWork] | None = None

    def run(self) -> PackResult:
        """Write the packs. A bad item doesn't stop the others."""
        readable, errors = split_readable(self.item_ids, self.sources)
        while readable:
            sources = list(readable.values())
            watch = Watch(sources)
            with ExitStack() as open_files:
                is_stored = self.options.copy_voxels or self.masks
                packs = (_Packs if is_stored else _LinkedPacks)(self, sources, open_files)
                read_errors = self._fill(packs, readable)
                packs.end_reading()
                changed = list(compress(readable, watch.changed()))
                if not changed:
                    return PackResult(packs.finish(), errors | read_errors)
            # Any later run may adopt a finished pack. So these stay unfinished, and the other items are written anew.
            for position in changed:
                errors[position] = InputError.of(self.item_ids[position], changed_error(readable.pop(position)))
        return PackResult([], errors)

    def _fill(self, packs: "_Packs", sources: Mapping[int, Source]) -> ItemErrors:
        """Add the items at these positions, and return the errors of those that can't be used."""
        errors = {}
        for (position, source), content in zip(sources.items(), self._read(list(sources.values())), strict=True):
            try:
                if isinstance(content, SourceError):
                    errors[position] = InputError.of(self.item_ids[position], content)
                elif self.masks:
                    packs.add_mask(source, self.masks[position], content[0])
                else:
                    packs.add_image(source, self.keys[position], *content)
            except UnreadableError as error:
                errors[position] = InputError.of(self.item_ids[position], source.fault(str(error)))
            except SourceError as error:  # A layer names its own file.
                errors[position] = InputError.of(self.item_ids[position], error)
            del content  # Before the next is read.
            report_progress(source.geometry.voxels)
        return errors

    def _read(self, sources: Sequence[Source]) -> Iterator[_Content | SourceError]:
        if self.compression == "source":
            return map(_read_with_file, sources)
        return map(_without_file, read_rows(sources, self.share))


def split_readable(
    item_ids: Sequence[str], sources: Sequence[Source | SourceError]
) -> tuple[dict[int, Source], ItemErrors]:
    """Separate the sources of a job from the errors that stand in for some. Both are by position in the job."""
    readable = {}
    errors = {}
    for position, source in enumerate(sources):
        if isinstance(source, SourceError):
            errors[position] = InputError.of(item_ids[position], source)
        else:
            readable[position] = source
    return readable, errors


def read_rows(sources: Sequence[Source], share: int) -> Iterator[NDArray[Any] | SourceError]:
    """Yield each item's values, or why they can't be read. Rows of a stack are read together, within `share`."""
    spare_bytes = max(share - pack_cost(sources[0]), 0) if sources else 0
    return read_whole(sources, PIECE_BYTES + spare_bytes)


def _without_file(values: NDArray[Any] | SourceError) -> _Content | SourceError:
    return values if isinstance(values, SourceError) else (values, None)


def _read_with_file(source: Source) -> _Content | SourceError:
    """Read a picture file once, since the statistics must be those of the very bytes that are stored."""
    assert isinstance(source.array, Picture)
    try:
        with naming(source.file.path):
            data = source.array.path.read_bytes()
            return source.array.decode(data).transpose(2, 0, 1)[:, None], data
    except SourceError as error:
        return error


class _Packs:
    """The packs that a job is writing, one for each stored type."""

    def __init__(self, job: PackJob, sources: Sequence[Source], open_files: ExitStack) -> None:
        self._root = job.root
        self._open_files = open_files
        self._options = job.options
        if job.compression == "source":
            self._options = job.options.model_copy(update={"dtype": "keep"})
        self._shapes = np.array([source.geometry.shape for source in sources])
        geometry = sources[0].geometry
        self._storage = Storage(
            ndim=geometry.ndim,
            channels=1 if job.masks else geometry.channels,
            dtype=np.dtype(np.uint8),  # Each writer has its own in place of this.
            chunk=pack_chunk(self._shapes),
            compression=job.compression,
            is_mask=bool(job.masks),
        )
        self._writers: dict[np.dtype[Any], PackWriter] = {}
        self._histograms: dict[np.dtype[Any], PackHistogram] = {}

    def _writer(self, dtype: np.dtype[Any]) -> PackWriter:
        if dtype not in self._writers:
            writer = PackWriter(self._root, replace(self._storage, dtype=dtype), self._shapes)
            self._open_files.callback(writer.close)
            self._writers[dtype] = writer
        return self._writers[dtype]

    def add_mask(self, source: Source, work: MaskWork, values: NDArray[Any]) -> None:
        codes = work.for_whole(source, values)
        voxels = stored_voxels(codes, values)  # First, so that a bad mask opens no pack.
        self._writer(voxels.dtype).add(mask_fields(source, work, codes), voxels)

    def add_image(self, source: Source, key: int, values: NDArray[Any], file: bytes | None) -> None:
        voxels = WholeVoxels(np.require(values, source.dtype, ["C", "W"]))
        store = partial(encode, voxels.values)
        stored, record = convert_image(source, origin_of(source, key), voxels, self._options, store)
        self._add(source, record, stored, file)
        self._count(voxels, stored.dtype)

    def _add(self, source: Source, record: ItemRecord, stored: NDArray[Any], file: bytes | None) -> None:
        self._writer(stored.dtype).add(record, stored if file is None else file)

    def _count(self, voxels: WholeVoxels, dtype: np.dtype[Any]) -> None:
        """Add an item to the histogram of its pack, unless memory allows that pack none."""
        if dtype not in self._histograms:
            channels = len(voxels.values)
            if (len(self._histograms) + 1) * channels > _histograms_allowed(channels):
                return
            self._histograms[dtype] = PackHistogram(voxels)
        self._histograms[dtype].add(voxels)

    def end_reading(self) -> None:
        """Take from the sources whatever else `finish` needs."""

    def finish(self) -> list[str]:
        """Finish every pack, and return their names."""
        return [writer.finish(self._quantiles(dtype)) for dtype, writer in self._writers.items()]

    def _quantiles(self, dtype: np.dtype[Any]) -> Sequence[Quantiles]:
        histogram = self._histograms.get(dtype)
        return histogram.quantiles() if histogram else ()


class _LinkedPacks(_Packs):
    """The packs of a job whose images stay in their sources."""

    def __init__(self, job: PackJob, sources: Sequence[Source], open_files: ExitStack) -> None:
        super().__init__(job, sources, open_files)
        self._linked: dict[np.dtype[Any], tuple[LinkedPackWriter, list[Source]]] = {}
        self._links: dict[np.dtype[Any], Columns] = {}

    def _add(self, source: Source, record: ItemRecord, stored: NDArray[Any], file: bytes | None) -> None:
        dtype = stored.dtype
        if dtype not in self._linked:
            self._linked[dtype] = (
                LinkedPackWriter(self._root, replace(self._storage, dtype=dtype), len(self._shapes)),
                [],
            )
        writer, sources = self._linked[dtype]
        writer.add(record)
        sources.append(source)

    def end_reading(self) -> None:
        self._links = {dtype: link_small_items(sources) for dtype, (_, sources) in self._linked.items()}

    def finish(self) -> list[str]:
        return [
            writer.finish(self._links[dtype], self._quantiles(dtype)) for dtype, (writer, _) in self._linked.items()
        ]
