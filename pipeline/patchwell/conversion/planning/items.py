"""The items of a run, and the keys by which their stored voxels are found.

A key is a digest of all that decides an array's voxels. An array whose key a finished part holds isn't converted
again, so the texts that are digested here must never change.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import xxhash

from patchwell.config.options import Options
from patchwell.conversion.planning.labelling.masks_and_targets import partners_path
from patchwell.core.arrays import Booleans, Integers
from patchwell.core.kinds import ARRAY_KINDS, Kind
from patchwell.core.mask_reading import PLAIN
from patchwell.core.messages import natural_order
from patchwell.core.space.geometry import Geometry
from patchwell.formats.arrays.views import Chosen, Reoriented, leaves
from patchwell.formats.dicom.repeats import Regrouped
from patchwell.formats.picture import Picture
from patchwell.fs.paths import split_key
from patchwell.labels.masks.layers import Layered
from patchwell.sources.grids.filters import LINEAR
from patchwell.sources.grids.placing import Placed
from patchwell.sources.grids.resampling import Resampler
from patchwell.sources.source import Source, once_per_stack
from patchwell.store.parts.item_record import MaskIds, Origin
from patchwell.store.versions import Version

# The stored row of an item that the previous version doesn't have.
NEW = -1
# Beyond this, an image has a part of its own and is converted in blocks. A picture is decoded whole anyway.
_MOST_PACKED_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Items:
    """The items of a run, in the dataset's order. An item is addressed by its position in `ids`.

    Attributes:
        ids: Each item's id.
        sources: For each kind of array, each item's source. It is None if the item has none, or is kept as stored.
        keys: For each kind of array, each item's key, or 0 if it has no source. A mask's class ids aren't known yet,
            and are added by `mask_key`.
        stored_rows: Each item's row in the previous version, or `NEW`.
        packed: Whether each item's image goes into a pack with others.
    """

    ids: Sequence[str]
    sources: Mapping[str, Sequence[Source | None]]
    keys: Mapping[str, Integers]
    stored_rows: Integers
    packed: Booleans

    @classmethod
    def of(
        cls,
        ids: Sequence[str],
        by_id: Mapping[str, Mapping[str, Source]],
        options: Options,
        row_by_id: Mapping[str, int],
    ) -> "Items":
        """List these items. `by_id` has their sources, by kind and by id, and `row_by_id` their stored rows."""
        sources: dict[str, list[Source | None]] = {}
        keys: dict[str, Integers] = {}
        for kind in map(Kind, by_id):
            sources[kind] = list(map(by_id[kind].get, ids))
            keys[kind] = _keys(ids, sources[kind], kind, options)
        goes_in_pack = once_per_stack(is_packed)
        packed = np.array([image is not None and goes_in_pack(image) for image in sources[Kind.IMAGE]], bool)

        # An array that lies in its image's part is made again whenever the image is.
        image_keys = keys[Kind.IMAGE]
        for kind in map(Kind, keys):
            if kind.lies_with_image:
                own_keys = keys[kind]
                for position in np.flatnonzero(~packed & (own_keys != 0)).tolist():
                    own_keys[position] = _digest(f"{own_keys[position]} {image_keys[position]}")

        stored_rows = np.array([row_by_id.get(item, NEW) for item in ids], np.int64)
        return cls(ids=ids, sources=sources, keys=keys, stored_rows=stored_rows, packed=packed)

    @classmethod
    def joined(cls, lists: Sequence["Items"]) -> "Items":
        """Join the items of several sources, in the order of their ids. Not all need have the same kinds of array."""
        sources: dict[str, list[Source | None]] = {}
        keys: dict[str, Integers] = {}
        for kind in ARRAY_KINDS:
            if any(kind in items.keys for items in lists):
                sources[kind] = [
                    source for items in lists for source in items.sources.get(kind, [None] * len(items.ids))
                ]
                keys[kind] = np.concatenate([items.keys.get(kind, np.zeros_like(items.stored_rows)) for items in lists])
        ids = [item for items in lists for item in items.ids]
        stored_rows = np.concatenate([items.stored_rows for items in lists])
        packed = np.concatenate([items.packed for items in lists])
        order = sorted(range(len(ids)), key=lambda position: natural_order(ids[position]))
        return cls(ids=ids, sources=sources, keys=keys, stored_rows=stored_rows, packed=packed).take(order)

    def without(self, unwanted: Collection[str]) -> "Items":
        """Return the items whose ids are not among these."""
        if not unwanted:
            return self
        return self.take([position for position, item in enumerate(self.ids) if item not in unwanted])

    def take(self, kept: list[int]) -> "Items":
        """Return the items at these positions."""
        return Items(
            ids=[self.ids[position] for position in kept],
            sources={kind: [sources[position] for position in kept] for kind, sources in self.sources.items()},
            keys={kind: keys[kept] for kind, keys in self.keys.items()},
            stored_rows=self.stored_rows[kept],
            packed=self.packed[kept],
        )

    def source(self, kind: str, position: int) -> Source:
        """Return a source of an item that is known to have one."""
        source = self.sources[kind][position]
        assert source is not None
        return source

    def sources_where(self, kind: str, flags: Booleans) -> list[Source]:
        """Return the sources of the flagged items, which are known to have one."""
        return [self.source(kind, position) for position in np.flatnonzero(flags).tolist()]

    def goes_in_pack(self, kind: str, position: int) -> bool:
        """Say whether one of an item's arrays is packed. A mask goes by its image, and a paired image by itself."""
        if kind == Kind.PAIRED:
            return is_packed(self.source(kind, position))
        return bool(self.packed[position])

    def stored_keys(self, kind: str, previous: Version | None) -> Integers:
        """Return the key that each item's array has in the previous version, or 0 if it has none there."""
        if previous is None:
            return np.zeros(len(self.ids), np.int64)
        return np.where(self.stored_rows == NEW, 0, previous.keys(kind)[self.stored_rows])


def is_packed(source: Source) -> bool:
    """Say whether a source shares a part with others: pictures do, and so do small images and rows of a stack."""
    geometry = source.geometry
    if geometry.ndim == 2 and source.is_picture:
        return True
    comes_in_numbers = geometry.ndim == 2 or source.counted_by == "n"
    return comes_in_numbers and geometry.values <= _MOST_PACKED_VALUES


def is_linked(kind: str, options: Options) -> bool:
    """Say whether the voxels of this kind of array stay in their sources. Masks are labels, and are always stored."""
    return not options.copy_voxels and kind != Kind.MASK


def compression_of(source: Source, kind: str, options: Options) -> str:
    """Return the compression that a source is stored with.

    compression=source keeps a picture's own file. What has no such file gets zstd instead, and so does a mask,
    whose values are rewritten.
    """
    if is_linked(kind, options):
        return "none"
    if options.compression != "source":
        return options.compression
    if kind != Kind.MASK and isinstance(source.array, Picture):
        return "source"
    return "zstd"


def origin_of(source: Source, key: int) -> Origin:
    """Return what a part records about where an array came from."""
    # The fingerprint is stored in a signed column, so it gives up one bit.
    return Origin(key, source.fingerprint >> 1, source.size, source.geometry, source.source_grid, source.crop_key)


def crop_key(image: Source, options: Options) -> int:
    """Return a digest of all that decides the box that an image is cropped to. It has no resampler yet."""
    return _digest(f"{options.crop} {_keys([image.id], [image], Kind.IMAGE, options)[0]}")


def mask_key(source_key: int, ids: MaskIds) -> int:
    """Return the key of a mask whose values get these class ids."""
    return _digest(f"{source_key} {ids.ids}")


def _keys(ids: Iterable[str], sources: Iterable[Source | None], kind: Kind, options: Options) -> Integers:
    common = _options_text(kind, options)
    holds_class_ids = kind.holds_class_ids

    @once_per_stack
    def reading_text(source: Source) -> str:
        flipped = source.array.flipped if isinstance(source.array, Reoriented) else ()
        reads_indices = holds_class_ids and any(picture.indices for picture in leaves(source.array, Picture))
        grid = _grid_text(source.native, source.resampler)
        if source.crop_key:
            grid += f" {source.crop_key}"
        for chosen in leaves(source.array, Chosen):
            grid += f" chosen {chosen.axis} {chosen.positions}"
        # The first release mixed the acquisitions of such a series, under the same id and files.
        if any(leaves(source.array, Regrouped)):
            grid += " regrouped"
        if holds_class_ids:
            grid += "".join(f" placed {view.describe()}" for view in leaves(source.array, Placed))
        if isinstance(source.array, Layered):
            grid += f" layers {source.array.describe()}"
        if source.mask_reading != PLAIN:
            grid += f" ignoring {source.mask_reading.ignored}, instances {source.mask_reading.holds_instances}"
        return f"{flipped} {reads_indices} {grid}"

    def key_of(item: str, source: Source | None) -> int:
        if source is None:
            return 0
        return _digest(f"{common} {item} {source.id} {source.fingerprint} {source.axes} {reading_text(source)}")

    return np.fromiter(map(key_of, ids, sources), np.int64)


def _options_text(kind: Kind, options: Options) -> str:
    """Describe the options that decide the voxels of every array of one kind."""
    if is_linked(kind, options):
        shaping = {"copy_voxels"}
    elif kind.holds_class_ids:
        shaping = {"compression"}
    else:
        shaping = {"compression", "dtype", "max_error", "clip"}
    if kind is Kind.IMAGE and options.foreground == "dark":
        shaping.add("foreground")
    if kind is Kind.IMAGE and options.level:
        shaping.add("level")
    if not kind.holds_class_ids and options.monochrome1 == "invert":
        shaping.add("monochrome1")
    if kind is Kind.IMAGE:
        array_in_file = options.key
    else:
        _, array_in_file = split_key(str(partners_path(options, kind)))
    if kind is Kind.MASK and options.annotated:
        array_in_file = f"{array_in_file} within {split_key(options.annotated)[1]}"
    return json.dumps([kind.value, array_in_file, options.model_dump(mode="json", include=shaping)], sort_keys=True)


@lru_cache(maxsize=256)
def _grid_text(native: Geometry, resampler: Resampler | None) -> str:
    """Describe a source's grid, and how it is resampled."""
    spacing = None
    if native.spacing:
        spacing = [list(map(float, native.spacing.sizes)), native.spacing.unit]
    mapping: list[object] | None = None
    if resampler:
        shifts = resampler.to_old.shifts
        # Stored keys were made with `0` for a resampling, which shifts nothing, and with `0.0` in a resizing.
        mapping = [resampler.to_old.steps, shifts if any(shifts) else (0, 0, 0)]
        filter_name = LINEAR if resampler.nearest else resampler.interpolation
        if not resampler.source_grid.is_only_scaled or filter_name != LINEAR:
            # Working out a tilt takes LAPACK, whose last digits differ between machines.
            matrix = resampler.to_old.matrix.round(7) + 0.0
            mapping = [matrix.tolist(), resampler.after.extent, resampler.depths, filter_name]
    return json.dumps([native.shape, native.channels, spacing, mapping])


def _digest(text: str) -> int:
    """Return a digest of 63 bits, which fits a signed column. It is never 0, which stands for no key."""
    digest = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 1
    return digest or 1
