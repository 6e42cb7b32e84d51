"""Converting small items into packs. Like images go together, so that each step is one call for many of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import Options
from patchwell.conversion.converting.downcast import encode
from patchwell.conversion.converting.images import are_alike, convert_images
from patchwell.conversion.converting.linking import link_small_items
from patchwell.conversion.converting.masks import MaskWork, mask_fields, stored_voxels
from patchwell.conversion.input_errors import ItemErrors
from patchwell.conversion.planning.items import origin_of
from patchwell.conversion.statistics.pack_histogram import HISTOGRAM_BYTES, PackHistogram
from patchwell.conversion.statistics.runs import is_counted
from patchwell.conversion.statistics.whole import WholeVoxels
from patchwell.core.arrays import Floats, Integers
from patchwell.core.diagnostics import InputError
from patchwell.core.progress import report_progress
from patchwell.core.quantiles import Quantiles
from patchwell.errors import SourceError
from patchwell.formats.header import PIECE_BYTES, UnreadableError
from patchwell.formats.picture import Picture
from patchwell.formats.registry import naming
from patchwell.fs.paths import Location
from patchwell.sources.source import Source
from patchwell.sources.watching import Watch, changed_error
from patchwell.sources.whole_items import read_blocks, read_whole
from patchwell.store.parts.encoding import Encoding
from patchwell.store.parts.item_record import ItemRecords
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
# Like images are converted together up to so many values, whose copies stay in the processor's cache.
_BATCH_VALUES = 2**18
# However tiny they are, each channel has its percentiles, which take about as much as so many values.
_LEAST_CHANNEL_VALUES = 128


@dataclass(frozen=True, eq=False)
class _Batch:
    """Like images: their positions in the job, their (item, c, z, y, x) values, and any files to store as they are."""

    positions: Sequence[int]
    values: NDArray[Any]
    files: Sequence[bytes] = ()

    def split(self, count: int) -> Iterator["_Batch"]:
        for first in range(0, len(self.positions), count):
            some = slice(first, first + count)
            yield _Batch(self.positions[some], self.values[some], self.files[some])

    @classmethod
    def joined(cls, batches: Sequence["_Batch"]) -> "_Batch":
        if len(batches) == 1:
            return batches[0]
        return cls(
            positions=[position for batch in batches for position in batch.positions],
            values=np.concatenate([batch.values for batch in batches]),
            files=[file for batch in batches for file in batch.files],
        )


def _batch_size(source: Source) -> int:
    """Return how many images like this one are converted together."""
    if source.traits.padding:
        return 1
    geometry = source.geometry
    return max(_BATCH_VALUES // (geometry.channels * max(geometry.voxels, _LEAST_CHANNEL_VALUES)), 1)


def pack_cost(source: Source) -> int:
    """Return the bytes that a thread needs for one small item: first to read it, then to copy and sort its values."""
    values = source.geometry.values
    reading = source.read_overhead + values * source.bytes_a_value
    # A whole batch of smaller items takes less than `read_overhead` does.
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
                read_errors = self._add_masks(packs, readable) if self.masks else self._add_images(packs, readable)
                packs.end_reading()
                changed = list(compress(readable, watch.changed()))
                if not changed:
                    return PackResult(packs.finish(), errors | read_errors)
            # Any later run may adopt a finished pack. So these stay unfinished, and the other items are written anew.
            for position in changed:
                errors[position] = InputError.of(self.item_ids[position], changed_error(readable.pop(position)))
        return PackResult([], errors)

    def _add_masks(self, packs: "_Packs", sources: Mapping[int, Source]) -> ItemErrors:
        """Add the masks at these positions, and return the errors of those that can't be used."""
        assert self.masks
        errors = {}
        all_values = read_rows(list(sources.values()), self.share)
        for (position, source), values in zip(sources.items(), all_values, strict=True):
            try:
                if isinstance(values, SourceError):
                    errors[position] = InputError.of(self.item_ids[position], values)
                else:
                    packs.add_mask(source, self.masks[position], values)
            except UnreadableError as error:
                errors[position] = InputError.of(self.item_ids[position], source.fault(str(error)))
            except SourceError as error:  # A layer names its own file.
                errors[position] = InputError.of(self.item_ids[position], error)
            del values  # Before the next is read.
            report_progress(source.geometry.voxels)
        return errors

    def _add_images(self, packs: "_Packs", sources: Mapping[int, Source]) -> ItemErrors:
        """Add the images at these positions, and return the errors of those that can't be used."""
        errors: ItemErrors = {}

        def add(batch: _Batch) -> None:
            first = batch.positions[0]
            keys = [self.keys[position] for position in batch.positions]
            try:
                packs.add_images([sources[position] for position in batch.positions], keys, batch.values, batch.files)
            except UnreadableError as error:
                if len(keys) == 1:
                    errors[first] = InputError.of(self.item_ids[first], sources[first].fault(str(error)))
                    return
            else:
                return
            # Nothing was added. Halving finds the bad images, and keeps the order of the others.
            for half in batch.split((len(keys) + 1) // 2):
                add(half)

        for batch in _in_batches(self._read(sources, errors), sources):
            add(batch)
            report_progress(len(batch.positions) * sources[batch.positions[0]].geometry.voxels)
            del batch  # Before the next is read.
        return errors

    def _read(self, sources: Mapping[int, Source], errors: ItemErrors) -> Iterator[_Batch]:
        """Yield the images as they come from their files. Those that can't be read go to `errors`."""
        positions = list(sources)
        in_order = list(sources.values())
        blocks = read_blocks(in_order, _block_bytes(in_order, self.share))
        done = 0
        while done < len(positions):
            files: list[bytes] = []
            values = _read_with_file(in_order[done], files) if self.compression == "source" else next(blocks)
            if isinstance(values, SourceError):
                errors[positions[done]] = InputError.of(self.item_ids[positions[done]], values)
                report_progress(in_order[done].geometry.voxels)
                done += 1
            else:
                yield _Batch(positions[done : done + len(values)], values, files)
                done += len(values)
            del values


def _in_batches(pieces: Iterator[_Batch], sources: Mapping[int, Source]) -> Iterator[_Batch]:
    """Cut up the rows that were read together, and join like images that were read one by one."""
    held: list[_Batch] = []
    size = 1
    for piece in pieces:
        source = sources[piece.positions[0]]
        is_single = len(piece.positions) == 1
        if held and not (is_single and are_alike(sources[held[0].positions[0]], source)):
            yield _Batch.joined(held)
            held.clear()
        if not held:
            size = _batch_size(source)
        if is_single:
            held.append(piece)
        else:
            yield from piece.split(size)
        del piece
        if len(held) == size:
            yield _Batch.joined(held)
            held.clear()
    if held:
        yield _Batch.joined(held)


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
    return read_whole(sources, _block_bytes(sources, share))


def _block_bytes(sources: Sequence[Source], share: int) -> int:
    spare_bytes = max(share - pack_cost(sources[0]), 0) if sources else 0
    return PIECE_BYTES + spare_bytes


def _read_with_file(source: Source, files: list[bytes]) -> NDArray[Any] | SourceError:
    """Read a picture and add its file to `files`. The statistics must be those of the very bytes that are stored."""
    assert isinstance(source.array, Picture)
    try:
        with naming(source.file.path):
            files.append(source.array.path.read_bytes())
            return source.array.decode(files[-1]).transpose(2, 0, 1)[None, :, None]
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

    def add_images(
        self, sources: Sequence[Source], keys: Sequence[int], values: NDArray[Any], files: Sequence[bytes]
    ) -> None:
        """Add all these like images, or raise `UnreadableError` and add none."""
        if self._options.clip and len(values) > 1:
            values = values.copy()  # They may have to be converted again without a bad one.
        voxels = WholeVoxels(np.require(values, sources[0].dtype, ["C", "W"]))
        stored: dict[np.dtype[Any], NDArray[Any]] = {}

        def store(items: Integers, encoding: Encoding) -> Floats:
            codes, squared_errors = encode(_rows_of(voxels.values, items), encoding)
            if len(items) == len(values):
                stored.clear()
                stored[encoding.dtype] = codes
            else:
                stored.setdefault(encoding.dtype, np.empty(values.shape, encoding.dtype))[items] = codes
            return squared_errors

        origins = list(map(origin_of, sources, keys))
        for group, records in convert_images(sources, origins, voxels, self._options, store):
            dtype = group.encoding.dtype
            items = group.items.tolist()
            content = [files[item] for item in items] if files else _rows_of(stored[dtype], group.items)
            self._add(dtype, [sources[item] for item in items], records, content)
            self._count(dtype, voxels, group.items)

    def _add(
        self, dtype: np.dtype[Any], sources: list[Source], records: ItemRecords, content: NDArray[Any] | list[bytes]
    ) -> None:
        self._writer(dtype).add_many(records, content)

    def _count(self, dtype: np.dtype[Any], voxels: WholeVoxels, items: Integers) -> None:
        """Add items to the histogram of their pack, unless memory allows that pack none."""
        if dtype not in self._histograms:
            channels = voxels.values.shape[1]
            if (len(self._histograms) + 1) * channels > _histograms_allowed(channels):
                return
            self._histograms[dtype] = PackHistogram(voxels, int(items[0]))
        self._histograms[dtype].add(voxels, items)

    def end_reading(self) -> None:
        """Take from the sources whatever else `finish` needs."""

    def finish(self) -> list[str]:
        """Finish every pack, and return their names."""
        return [writer.finish(self._quantiles(dtype)) for dtype, writer in self._writers.items()]

    def _quantiles(self, dtype: np.dtype[Any]) -> Sequence[Quantiles]:
        histogram = self._histograms.get(dtype)
        return histogram.quantiles() if histogram else ()


def _rows_of(values: NDArray[Any], items: Integers) -> NDArray[Any]:
    """Take some items, which are in order. Taking all of them makes no copy."""
    return values if len(items) == len(values) else values[items]


class _LinkedPacks(_Packs):
    """The packs of a job whose images stay in their sources."""

    def __init__(self, job: PackJob, sources: Sequence[Source], open_files: ExitStack) -> None:
        super().__init__(job, sources, open_files)
        self._linked: dict[np.dtype[Any], tuple[LinkedPackWriter, list[Source]]] = {}
        self._links: dict[np.dtype[Any], Columns] = {}

    def _add(
        self, dtype: np.dtype[Any], sources: list[Source], records: ItemRecords, content: NDArray[Any] | list[bytes]
    ) -> None:
        if dtype not in self._linked:
            self._linked[dtype] = (
                LinkedPackWriter(self._root, replace(self._storage, dtype=dtype), len(self._shapes)),
                [],
            )
        writer, linked_sources = self._linked[dtype]
        writer.add(records)
        linked_sources += sources

    def end_reading(self) -> None:
        self._links = {dtype: link_small_items(sources) for dtype, (_, sources) in self._linked.items()}

    def finish(self) -> list[str]:
        return [
            writer.finish(self._links[dtype], self._quantiles(dtype)) for dtype, (writer, _) in self._linked.items()
        ]
