"""Reading the images and masks of one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.kinds import Kind
from patchwell.core.lazy import lazy_property
from patchwell.core.space.points import with_z
from patchwell.reader.kernels.slabs import clear
from patchwell.reader.output_buffer import OutputBuffer
from patchwell.reader.read_requests import UNBOUNDED, Bounds, Coefficients
from patchwell.reader.voxel_reader import AS_STORED
from patchwell.store.locations import NOWHERE, ItemLocations
from patchwell.store.parts.code_table import CodeTable
from patchwell.store.parts.part import CoarserLevel
from patchwell.store.tables.mask_traits import MaskFlag
from patchwell.stream.loading.patch_boxes import PatchBoxes
from patchwell.stream.loading.warped_reading import WarpSource, nearest_finer_level, read_warped
from patchwell.stream.normalisation.normaliser import Normaliser, Place
from patchwell.stream.targets.mask_kernels import look_up

Batch = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class StoredMasks:
    """The masks of a batch's finished patches, in the numbers that they are stored as."""

    codes: NDArray[Any]
    # For each patch, what its codes stand for. With None, they are class ids.
    tables: list[CodeTable | None]


@dataclass(frozen=True, eq=False)
class PatchRequest(PatchBoxes):
    """The patches of one batch. The image and every target are made from one request, so they can't disagree."""

    @lazy_property
    def annotated(self) -> list[Booleans | None]:
        """As `insides`, without the voxels that nobody annotated."""
        version = self.selection.version
        patches = np.flatnonzero(version.mask_traits.flags[self.rows] & MaskFlag.UNANNOTATED.value)
        if not len(patches):
            return self.insides
        # Only the items that have a mask can be read.
        if (version.places(Kind.MASK).part[self.rows] == NOWHERE).any():
            masks = self.only(patches).stored_masks
            places = np.arange(len(patches))
        else:
            masks = self.stored_masks
            places = patches
        found = list(self.insides)
        for patch, place in zip(patches.tolist(), places.tolist(), strict=True):
            table = masks.tables[place]
            assert table is not None
            is_annotated = np.empty(self.size, bool)
            look_up(masks.codes[place].reshape(-1), table.class_ids >= 0, is_annotated.reshape(-1))
            inside = found[patch]
            found[patch] = is_annotated if inside is None else is_annotated & inside
        return found

    def places(self, locations: ItemLocations) -> list[Place]:
        """Where the voxels lie, for each run of patches from one item."""
        return locations.each(self.rows[self._run_starts])

    def values(
        self,
        key: str,
        places: list[Place],
        normaliser: Normaliser,
        normalise_as: list[Place] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> NDArray[Any]:
        """Read normalised images, by their own statistics or by those of other images. Padding, NaN and ±inf are 0.

        A half `dtype` is only for finite images that need no finishing, since they are rounded as they are read.
        """
        channels = places[0][0].storage.channels * normaliser.windows
        array, output = self.output(key, channels, dtype)
        last_origins = self.selection.version.shapes[self.rows] - self.size
        overhangs = ((self.origins < 0) | (self.origins > last_origins)).any(axis=1) & self._is_copied
        if overhangs.any():
            array[overhangs] = 0

        statistics_of: Sequence[Place | None] = normalise_as or [None] * len(places)
        coefficients = list(map(normaliser.coefficients, places, statistics_of))
        self._copy(places, coefficients, output, normaliser.bounds)
        if normaliser.needs_finishing:
            channels_first = np.moveaxis(array, -1, 1) if self.channels_last else array
            runs = np.repeat(np.arange(len(places)), self._run_lengths).tolist()
            for patch in np.flatnonzero(self._is_copied).tolist():
                normaliser.finish(channels_first[patch], places[runs[patch]], statistics_of[runs[patch]])
        are_finite = [part.all_finite[row] for part, row in places]
        if not all(are_finite):
            for patch in np.flatnonzero(~np.repeat(are_finite, self._run_lengths) & self._is_copied).tolist():
                _zero_non_finite(array[patch])

        if self.warps:
            levels = self._levels(places)
            read = partial(self._read_values, normaliser, places, levels, statistics_of, coefficients)
            read_warped(WarpSource(read, self.extents, np.dtype(np.float32), levels), self.warps, output)
        return array

    @lazy_property
    def stored_masks(self) -> StoredMasks:
        """The one read that all targets of a mask share. Every item must have a mask, or an annotated region."""
        places = self.places(self.selection.version.places(Kind.MASK))
        runs = zip(places, self._run_lengths, strict=True)
        tables = [table for (part, row), length in runs for table in [part.code_table(row)] * length]
        return StoredMasks(self.codes("stored masks", places, self._code_type(places)), tables)

    def codes(self, key: str, places: list[Place], dtype: DTypeLike) -> NDArray[Any]:
        """Read the stored numbers of masks. Padding is 0."""
        array, output = self.output(key, None, dtype)
        if self.warps is None:
            clear(array)
        else:
            for patch in np.flatnonzero(self._is_copied).tolist():
                clear(array[patch])
        self._copy(places, [AS_STORED] * len(places), output, UNBOUNDED)

        if self.warps:
            levels = self._levels(places)
            read = partial(self._read_codes, places, levels)
            read_warped(WarpSource(read, self.extents, self._code_type(places), levels), self.warps, output)
        return array

    def zeros_and_units(self, normaliser: Normaliser) -> tuple[Floats, Floats]:
        """For each patch and channel of a single window, the value that became 0 and the distance that became 1."""
        version = self.selection.version
        rows = self.rows if normaliser.is_by_item else self.rows[:1]
        found = np.array([normaliser.zero_and_unit(place) for place in version.images.each(rows)])
        zeros, units = np.broadcast_to(found[:, :, 0].swapaxes(0, 1), (2, len(self.rows), version.channels))
        return zeros, units

    def _copy(
        self, places: list[Place], coefficients: list[Coefficients], output: OutputBuffer, bounds: Bounds
    ) -> None:
        """Read the patches that need no interpolation."""
        runs = [
            (part, row, length, run_coefficients)
            for (part, row), length, run_coefficients in zip(places, self._run_lengths, coefficients, strict=True)
        ]
        if self.warps is None:
            self.selection.reader.read(runs, self.corners, output, bounds)
        elif self._is_copied.any():
            copied = replace(output, strides=output.strides[self._is_copied])
            self.selection.reader.read(
                list(compress(runs, self._is_copied)), self.corners[self._is_copied], copied, bounds
            )

    def _levels(self, places: list[Place]) -> dict[int, CoarserLevel]:
        """The level to read each patch from, for those whose `spacing` is coarse enough for one."""
        respacing = self.selection.respacing
        if respacing is None:
            return {}
        levels = {}
        for patch, warp in self.warped:
            part, _ = places[patch]
            if part.levels:
                # Augmentation may zoom in, and then needs finer voxels than `spacing` does.
                steps = np.minimum(with_z(respacing.steps[self.items[patch : patch + 1]], 1)[0], 1 / warp.zoom)
                if level := nearest_finer_level(part, steps):
                    levels[patch] = level
        return levels

    def _read_values(
        self,
        normaliser: Normaliser,
        places: list[Place],
        levels: dict[int, CoarserLevel],
        statistics_of: Sequence[Place | None],
        coefficients: list[Coefficients],
        patches: list[int],
        origins: Integers,
        boxes: OutputBuffer,
    ) -> None:
        runs = [(*_place_to_read(places, levels, patch), 1, coefficients[patch]) for patch in patches]
        self.selection.reader.read(runs, origins, boxes, normaliser.bounds)
        for box, patch in enumerate(patches):
            part, row = places[patch]
            if normaliser.needs_finishing:
                normaliser.finish(boxes.values_of(box), (part, row), statistics_of[patch])
            if not part.all_finite[row]:
                _zero_non_finite(boxes.values_of(box))

    def _code_type(self, places: list[Place]) -> np.dtype[Any]:
        """The narrowest type that holds these masks' codes."""
        sizes = [table.size for part, row in places if (table := part.code_table(row))]
        return np.min_scalar_type(max([1, len(self.selection.version.classes), *sizes]) - 1)

    def _read_codes(
        self,
        places: list[Place],
        levels: dict[int, CoarserLevel],
        patches: list[int],
        origins: Integers,
        boxes: OutputBuffer,
    ) -> None:
        boxes.flat.fill(0)  # A mask's empty chunks aren't stored.
        runs = [(*_place_to_read(places, levels, patch), 1, AS_STORED) for patch in patches]
        self.selection.reader.read(runs, origins, boxes)

    @lazy_property
    def _run_starts(self) -> Integers:
        """Consecutive patches from one item, as all of a bag's are, form a run that is looked up once."""
        if self.warps is not None:  # Each patch then goes its own way.
            return np.arange(len(self.rows))
        return np.flatnonzero(np.append(True, self.rows[1:] != self.rows[:-1]))

    @lazy_property
    def _run_lengths(self) -> list[int]:
        stops = np.append(self._run_starts[1:], len(self.rows))
        return list((stops - self._run_starts).tolist())


def _place_to_read(places: list[Place], levels: dict[int, CoarserLevel], patch: int) -> Place:
    return (levels[patch].part, 0) if patch in levels else places[patch]


def _zero_non_finite(values: NDArray[Any]) -> None:
    np.copyto(values, 0, where=~np.isfinite(values))
