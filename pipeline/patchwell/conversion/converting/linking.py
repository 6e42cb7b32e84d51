"""Recording where items' voxels lie in their sources, in place of storing them."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from patchwell.config.options import Options
from patchwell.conversion.converting.blocks import Blocks
from patchwell.conversion.converting.images import convert_image
from patchwell.conversion.executors.executor import Executor
from patchwell.conversion.planning.items import origin_of
from patchwell.conversion.statistics.sharded import ShardedVoxels
from patchwell.core.progress import report_progress
from patchwell.errors import SourceError
from patchwell.formats.arrays.regions import Region, cut, region_shape, region_start, relative_to
from patchwell.formats.header import PIECE_BYTES, BlockArray
from patchwell.formats.in_place.describing import describe_leaf, in_known_views
from patchwell.formats.in_place.restoring import path_of, restore_leaf, stamped_file
from patchwell.formats.in_place.trees import Description, describe_tree, leaf_regions
from patchwell.formats.registry import naming
from patchwell.fs.fingerprint import file_stamp
from patchwell.fs.paths import Location, is_local
from patchwell.sources.levels import coarser_sources
from patchwell.sources.source import Source
from patchwell.store.links.blocks import UNREADABLE, BlockGrid, checksum, each_cell
from patchwell.store.links.table import LinkWriter, letters_of
from patchwell.store.parts.image import ShardedArray, WrittenArray, WrittenLevel, WrittenVoxels
from patchwell.store.parts.layout import Layout
from patchwell.store.parts.storage import Storage
from patchwell.store.tables.ragged import Columns

# As many as a shard has.
_TASK_VALUES = 2**25

# Gives the checksums of a region of a file's grid of blocks.
_Checksummer = Callable[[BlockArray, Location, BlockGrid, Region], NDArray[np.uint64]]


def link_image(folder: Location, blocks: Blocks, *, key: int, options: Options, executor: Executor) -> WrittenArray:
    """Measure a large image, and link it and its source's coarser levels. The caller finishes the part.

    Raises:
        SourceError: The source can't be read.
        UnreadableError: It has no finite value.
    """
    source = blocks.source
    voxels = ShardedVoxels(blocks, executor)
    no_errors = np.zeros(blocks.layout.channels)
    _, record = convert_image(source, origin_of(source, key), voxels, options, lambda _: (None, no_errors))

    def linked(level_source: Source, layout: Layout, level: int) -> WrittenVoxels:
        storage = Storage(source.geometry.ndim, layout.channels, source.dtype, layout.chunk, "none")
        links = _links([level_source], partial(_checksums_in_tasks, executor))
        return WrittenVoxels(ShardedArray(folder, storage, layout, level), shards=(), links=links)

    finest = linked(source, blocks.layout, 0)
    executor.progress.add(done=blocks.layout.voxels)
    levels = []
    for level, (coarser, steps, shifts) in enumerate(executor.once(partial(coarser_sources, source)), 1):
        layout = Layout.choose(coarser.geometry, coarser.source_chunk)
        levels.append(WrittenLevel(linked(coarser, layout, level), steps, shifts))
    return WrittenArray(finest, record, voxels.quantiles(), levels)


def link_small_items(sources: Sequence[Source]) -> Columns:
    """Return the links of items that have just been read whole."""
    return _links(sources, _checksums_around_damage)


def _links(sources: Sequence[Source], checksums_of: _Checksummer) -> Columns:
    writer = LinkWriter()
    for _, rows in itertools.groupby(sources, lambda source: (source.array, letters_of(source.axes))):
        _add_rows(writer, list(rows), checksums_of)
    return writer.columns()


def _add_rows(writer: LinkWriter, rows: Sequence[Source], checksums_of: _Checksummer) -> None:
    """Link items of one array. Only the blocks from the first of them to the last get checksums."""
    array = in_known_views(rows[0].array)
    hull = []
    for length, axis in zip(array.shape, zip(*(row.axes for row in rows), strict=True), strict=True):
        positions = [position for position in axis if not isinstance(position, str)]
        hull.append(slice(min(positions), max(positions) + 1) if positions else slice(0, length))
    used = {id(leaf): region for leaf, region in leaf_regions(array, tuple(hull))}

    def link_leaf(leaf: BlockArray) -> Description:
        description = describe_leaf(leaf)
        path = path_of(description)
        if is_local(path):
            # An item's key goes by the real path, so no rerun would mend a link that led through a lost symlink.
            description["path"] = os.path.realpath(path)
        grid = BlockGrid.of(restore_leaf(description))
        cells = grid.cells_of(used.get(id(leaf), (slice(0, 0),) * len(leaf.shape)))
        stamp = file_stamp(stamped_file(description))
        # The checksums come from the array that was measured, so a fault in its description can't go unnoticed.
        return writer.leaf(description, stamp, grid, cells, checksums_of(leaf, path, grid, cells))

    with naming(rows[0].file.path):
        writer.add(describe_tree(array, link_leaf), [row.axes for row in rows])


def _checksums(leaf: BlockArray, path: Location, grid: BlockGrid, cells: Region) -> NDArray[np.uint64]:
    checksums = np.empty(region_shape(cells), np.uint64)
    for piece in cut(cells, grid.piece(PIECE_BYTES // leaf.dtype.itemsize)):
        report_progress()
        with naming(path):
            digests = list(map(checksum, grid.read(leaf, each_cell(piece))))
        checksums[relative_to(piece, region_start(cells))] = np.array(digests, np.uint64).reshape(region_shape(piece))
    return checksums


def _checksums_in_tasks(
    executor: Executor, leaf: BlockArray, path: Location, grid: BlockGrid, cells: Region
) -> NDArray[np.uint64]:
    pieces = list(cut(cells, grid.piece(_TASK_VALUES)))
    checksums = np.empty(region_shape(cells), np.uint64)
    results = executor.each_number(partial(_checksums_of_piece, leaf, path, grid, pieces), len(pieces))
    for piece, result in zip(pieces, results, strict=True):
        checksums[relative_to(piece, region_start(cells))] = result
    return checksums


def _checksums_of_piece(
    leaf: BlockArray, path: Location, grid: BlockGrid, pieces: Sequence[Region], number: int
) -> NDArray[np.uint64]:
    return _checksums(leaf, path, grid, pieces[number])


def _checksums_around_damage(leaf: BlockArray, path: Location, grid: BlockGrid, cells: Region) -> NDArray[np.uint64]:
    """Between good rows may lie a damaged chunk, whose own rows have been skipped."""
    try:
        return _checksums(leaf, path, grid, cells)
    except SourceError as error:
        if error.passing:
            raise
    blocks = list(cut(cells, [1] * len(cells)))
    if len(blocks) == 1:
        return np.full(region_shape(cells), UNREADABLE, np.uint64)
    return np.reshape([_checksums_around_damage(leaf, path, grid, block) for block in blocks], region_shape(cells))
