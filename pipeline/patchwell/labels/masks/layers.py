"""Masks that are made of named layers, which may overlap.

Every annotation that isn't one plain mask comes this way: a file for each class, polygons, run lengths, segments.
A reader makes a `Layer` of each, and `layered_mask` joins an item's layers into a source like any other mask's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from patchwell.core.messages import natural_order
from patchwell.core.space.geometry import Box, Triple, triple
from patchwell.formats.arrays.regions import Region, region_shape, region_start
from patchwell.formats.arrays.views import Composite, leaves
from patchwell.formats.header import BlockArray, UnreadableError
from patchwell.formats.picture import Picture
from patchwell.labels.masks.codes import Codes, codes_of, tolerance_of
from patchwell.labels.masks.pictures import is_lossy
from patchwell.sources.grids.placing import IMOD_ZERO
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

_AXES = ("z", "y", "x")
# The brightest level that counts as black in a JPEG.
_JPEG_BLACK = 127


@dataclass(frozen=True, slots=True)
class Layer:
    """Some of an item's annotation. It is 0 wherever it marks nothing.

    With neither `name` nor `names`, its values are read as those of a plain mask.

    Attributes:
        source: Its voxels, on the item's native grid. `drawn` makes one from any array that reads by region.
        name: The class of all that it marks. The class counts as looked for, even if the layer is empty.
        names: In place of `name`, the class that each value stands for. These too count as looked for.
        numbers_objects: Whether the values under `name` tell objects apart, which matters only to instance masks.
            Otherwise a layer with several values has a class for each.
        reading: Whatever decides its voxels besides its file and its names, such as an option. It goes into the key.
    """

    source: Source
    name: str = ""
    names: tuple[tuple[int, str], ...] = ()
    numbers_objects: bool = False
    reading: str = ""


def drawn(image: Source, file: Found, fingerprint: int, array: BlockArray | None = None) -> Source:
    """Return the source of a layer that is drawn or decoded on an image's native grid.

    Args:
        image: The item.
        file: The annotation's file, which errors name.
        fingerprint: That file's `fs.fingerprint` digest.
        array: Whole numbers, of the (z, y, x) shape `image.native.extent`. It must pickle, and should hold only this
            item's shapes. Its `read` raises `UnreadableError` with the line or object. None is an empty layer.
    """
    return Source(
        id=image.id,
        file=file,
        fingerprint=fingerprint,
        size=0,
        native=replace(image.native, channels=1),
        array=_Empty(image.native.extent) if array is None else array,
        axes=_AXES,
        warnings=(),
        traits=image.traits,
    )


def layered_mask(image: Source, layers: Sequence[Layer], looked_for: Iterable[str] = ()) -> Source:
    """Join at least one layer into an item's mask. `looked_for` names further classes, of which the item has none."""
    return _as_source(image, Layered(tuple(layers), tuple(looked_for)))


def layers_of(mask: Source) -> tuple[Layer, ...]:
    """Return a mask's layers. A plain mask is its own only layer."""
    return mask.array.layers if isinstance(mask.array, Layered) else (Layer(mask),)


def names_in(mask: Source) -> list[str]:
    """Return the names of the classes that a mask looks for. A plain mask names none."""
    if not isinstance(mask.array, Layered):
        return []
    names = [layer.name for layer in mask.array.layers if layer.name]
    names += [name for layer in mask.array.layers for _, name in layer.names]
    return [*names, *mask.array.looked_for]


def names_in_order(masks: Iterable[Source]) -> list[str]:
    """Return all the masks' classes: as `looked_for` lists them, and then the others by name.

    A later class covers an earlier one, so annotations that were drawn over each other have to keep their order.
    """
    listed: dict[str, None] = {}
    names: set[str] = set()
    for mask in masks:
        names.update(names_in(mask))
        if isinstance(mask.array, Layered):
            listed.update(dict.fromkeys(mask.array.looked_for))
    return [*listed, *sorted(names.difference(listed), key=natural_order)]


def with_layers(image: Source, mask: Source, layers: Sequence[Layer]) -> Source:
    """Return a layered mask with other layers in place of its own."""
    assert isinstance(mask.array, Layered)
    return _as_source(image, replace(mask.array, layers=tuple(layers)))


def within_region(image: Source, mask: Source | None, region: Source) -> Source:
    """Return a mask that holds only where `region` is above 0. Without a mask, it says no more than that."""
    if mask is None:
        return _as_source(image, Layered((), region=region))
    looked_for = mask.array.looked_for if isinstance(mask.array, Layered) else ()
    return _as_source(image, Layered(layers_of(mask), looked_for, region))


@dataclass(frozen=True, slots=True)
class Layered(Composite):
    """A (z, y, x) array whose code at each voxel is a digest of what all the layers hold there.

    So any number of layers takes the memory of one. The first pass over a mask finds out what each code stands for.
    """

    layers: tuple[Layer, ...]
    looked_for: tuple[str, ...] = ()
    # Where the labels hold, if not everywhere.
    region: Source | None = None

    @property
    def sources(self) -> list[Source]:
        """The layers' sources, and last any region."""
        sources = [layer.source for layer in self.layers]
        return [*sources, self.region] if self.region else sources

    @property
    def shape(self) -> Triple:
        return self.sources[0].native.extent

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64)

    @property
    def source_chunk(self) -> Triple:
        return triple(map(max, zip(*(source.source_chunk for source in self.sources), strict=True)))

    def inner_arrays(self) -> list[BlockArray]:
        return [source.array for source in self.sources]

    def with_inner_arrays(self, arrays: Sequence[BlockArray]) -> "Layered":
        sources = [replace(source, array=array) for source, array in zip(self.sources, arrays, strict=True)]
        region = sources.pop() if self.region else None
        layers = tuple(replace(layer, source=source) for layer, source in zip(self.layers, sources, strict=True))
        return Layered(layers, self.looked_for, region)

    def read(self, region: Region) -> NDArray[Any]:
        box = Box(triple(region_start(region)), triple(region_shape(region)))
        digests = np.zeros(box.shape, np.int64)
        for number, source in enumerate(self.sources):
            codes = self.codes_in(number, source, box)
            is_marked = codes != 0
            digests[is_marked] ^= digest_of(number, codes[is_marked])
        return digests

    def codes_in(self, number: int, source: Source, box: Box) -> Codes:
        """Read the codes of one of `sources`. Raises `SourceError`, which names that source's own file."""
        values = source.read(box)
        try:
            codes = codes_of(values, tolerance_of(source))
        except UnreadableError as error:
            raise source.fault(str(error)) from error
        if number < len(self.layers):
            return codes
        is_inside = codes > (_JPEG_BLACK if is_lossy(source) else 0)
        if source.dtype == np.int8:
            is_inside |= (codes > IMOD_ZERO) & (codes < IMOD_ZERO // 2)
        return np.asarray(is_inside, np.uint8)

    def describe(self) -> str:
        """Return all that decides its voxels and their meaning, for the key."""
        texts = [repr(self.looked_for)]
        for layer in self.layers:
            texts.append(repr((layer.name, layer.names, layer.numbers_objects, layer.reading)))
        for source in self.sources:
            turned = source.reorientation.matrix.tolist() if source.reorientation else None
            by_index = any(picture.indices for picture in leaves(source.array, Picture))
            inner = source.array.describe() if isinstance(source.array, Layered) else ""
            texts.append(f"{source.id} {source.fingerprint} {source.axes} {turned} {by_index} {inner}")
        return xxhash.xxh3_64_hexdigest("\0".join(texts).encode(errors="surrogatepass"))


def digest_of(number: int, codes: Codes) -> NDArray[np.int64]:
    """Return 52 well-mixed bits for each code of the layer with this number. The mixing is SplitMix64's."""
    bits = codes.astype(np.int64).view(np.uint64) + np.uint64((number + 1) * 0x9E3779B97F4A7C15 % 2**64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray((bits ^ bits >> np.uint64(31)) >> np.uint64(12), np.int64)


def _as_source(image: Source, array: Layered) -> Source:
    first = array.sources[0]
    files = {id(file): (file, fingerprint) for source in array.sources for file, fingerprint in source.files}
    del files[id(first.file)]
    mask = drawn(image, first.file, first.fingerprint, array)
    return replace(mask, size=sum(source.size for source in array.sources), other_files=tuple(files.values()))


@dataclass(frozen=True, slots=True)
class _Empty:
    shape: Triple

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8)

    @property
    def source_chunk(self) -> Triple:
        return 1, 1, 1

    def read(self, region: Region) -> NDArray[Any]:
        return np.zeros(region_shape(region), np.uint8)
