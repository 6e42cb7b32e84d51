"""Working out what each code of one mask stands for. Most stand for themselves, but not those of a blurred edge."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core import limits
from patchwell.core.compiled import kernel
from patchwell.core.mask_reading import HOLDS_INSTANCES, ONLY_REGION
from patchwell.core.messages import some
from patchwell.formats.header import UnreadableError, shared
from patchwell.labels.masks.blends import true_colours
from patchwell.labels.masks.census import Census, CodeCounts, Stack
from patchwell.labels.masks.codes import CHANNEL_BITS, COLOUR, Codes, as_rgb, tolerance_of
from patchwell.labels.masks.layers import Layer, Layered
from patchwell.labels.masks.pictures import is_lossy
from patchwell.labels.masks.values import CHANNEL, MINUS_ONE, UNKNOWN, is_named, named_value, split_named, value_text
from patchwell.sources.grids.placing import IMOD_ZERO
from patchwell.sources.source import Source

WHITE = 255
# The value of a blurred edge's brighter half. It is white, but also tells later runs that the mask was split.
BRIGHT_EDGE = COLOUR + 2**24

_HALF_BRIGHT = 128
# A black-and-white JPEG has few pixels of these levels.
_MID_GREYS = range(48, 208)
_MOST_MID_GREY_FRACTION = 0.05
# A lossless mask is blurred if it has several greys, they form no areas, and white is far commoner than most of them.
_FEWEST_GREYS = 4
_MOST_FLAT_FRACTION = 0.1
_WHITE_TO_GREY = 4
# The value of every instance that nothing gives a class.
_OBJECT = 1

# The values that a voxel has. There are several where classes overlap.
Members = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Meanings:
    """What the codes of one mask stand for.

    Attributes:
        values: All the values that the mask holds or looks for, in order.
        codes: The codes that it holds, in order.
        members: The values of each code.
        instances: The id of each code's object, or 0. Empty unless the mask holds instances.
        tolerance: How far from its code a voxel may be.
        notes: What the user should be told about how it was read.
    """

    values: tuple[int, ...]
    codes: tuple[int, ...] = ()
    members: tuple[Members, ...] = ()
    instances: tuple[int, ...] = ()
    tolerance: float = 0.0
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, mask: Source, census: Census) -> "Meanings":
        """Interpret a mask. Raises `UnreadableError`, or `SourceError` for a layer, if it can't hold classes."""
        if isinstance(mask.array, Layered):
            meanings = _of_layers(mask, mask.array, census)
        else:
            meanings = _of_layer(Layer(mask), census.layers[0])
        values = {value for value in meanings.values if value != UNKNOWN and not _is_ignored_name(value, mask)}
        if mask.mask_reading.holds_instances and ONLY_REGION not in values:
            values.add(HOLDS_INSTANCES)
        return replace(meanings, values=shared(tuple(sorted(values or {0}))))

    def without_codes(self) -> "Meanings":
        """Keep only what the dataset's classes depend on. The instances of all masks wouldn't fit in memory."""
        return Meanings(self.values, notes=self.notes)


def _is_ignored_name(value: int, mask: Source) -> bool:
    return is_named(value) and split_named(value)[0] in mask.mask_reading.ignored


def _with_values(meanings: Meanings, looked_for: Iterable[int] = ()) -> Meanings:
    held = {value for members in meanings.members for value in members}
    return replace(meanings, values=tuple(sorted({*held, *looked_for})))


def _of_layers(mask: Source, layered: Layered, census: Census) -> Meanings:
    layers = []
    for layer, counts in zip(layered.layers, census.layers, strict=False):
        source = replace(layer.source, mask_reading=mask.mask_reading)
        try:
            layers.append(_of_layer(replace(layer, source=source), counts))
        except UnreadableError as error:
            raise source.fault(str(error)) from error
    positions = [{code: position for position, code in enumerate(layer.codes)} for layer in layers]
    # A code of 0 needn't be the background: it may be ignored, or a signed byte that counts from -128.
    unmarked = {value for layer in layers if 0 in layer.codes for value in layer.members[layer.codes.index(0)]}

    def marks(stack: Stack) -> list[tuple[int, int]]:
        """Return each layer's number and the position of its code, without the region's."""
        return [(number, positions[number][code]) for number, code in stack if number < len(layers)]

    def members_of(stack: Stack) -> Members:
        if layered.region and (len(layers), 1) not in stack:
            return (UNKNOWN,)
        members = {value for number, position in marks(stack) for value in layers[number].members[position]}
        return shared(tuple(sorted(members or unmarked or {0})))

    codes = tuple(sorted(census.stacks))
    stacks = [census.stacks[code] for code in codes]
    meanings = Meanings(
        values=(),
        codes=codes,
        members=tuple(map(members_of, stacks)),
        notes=tuple(dict.fromkeys(note for layer in layers for note in layer.notes)),
    )
    if not layers:
        return replace(meanings, values=(0, ONLY_REGION))
    if mask.mask_reading.holds_instances:
        meanings = replace(meanings, instances=_joined_instances(layers, list(map(marks, stacks))))
    looked_for = [*map(named_value, layered.looked_for), *(value for layer in layers for value in layer.values)]
    if layered.looked_for and mask.mask_reading.holds_instances:
        # Where objects have named classes, a layer that is empty or only marks what is unannotated adds no class.
        looked_for = [value for value in looked_for if value != _OBJECT]
    return _with_values(meanings, looked_for)


def _joined_instances(layers: Sequence[Meanings], marks: Sequence[list[tuple[int, int]]]) -> tuple[int, ...]:
    """Return each code's object, of the last layer that has one there. Ids stay, unless two layers share one."""
    objects = [(number, own) for number, layer in enumerate(layers) for own in sorted(set(layer.instances) - {0})]
    are_distinct = len({own for _, own in objects}) == len(objects)
    id_of = {pair: pair[1] if are_distinct else position for position, pair in enumerate(objects, 1)}
    instances = []
    for of_code in marks:
        found = (id_of.get((number, layers[number].instances[position]), 0) for number, position in reversed(of_code))
        instances.append(next(filter(None, found), 0))
    return tuple(instances)


def _of_layer(layer: Layer, counts: CodeCounts) -> Meanings:
    source = layer.source
    reading = source.mask_reading
    codes = tuple(sorted(counts.voxels))
    channels = _one_hot_channels(source, codes)
    if channels:
        if layer.name or layer.names or reading.holds_instances:
            raise UnreadableError("its channels are one-hot, so it is neither one class nor instances")
        every_channel = range(CHANNEL, CHANNEL + source.native.channels)
        return _with_values(Meanings((), codes, channels), every_channel)

    values, notes = _plain_values(layer, codes, counts)
    ignored = set() if layer.numbers_objects else set(reading.ignored)
    held = set(values) - {0, MINUS_ONE, *ignored}
    value_of = _named(layer, held)
    instances: tuple[int, ...] = ()
    if reading.holds_instances:
        id_of = _instance_ids(held)
        instances = tuple(id_of.get(value, 0) for value in values)
        value_of = dict.fromkeys(held, _OBJECT) | value_of

    def members_of(value: int) -> Members:
        meant = value_of.get(value, value)
        is_ignored = value in ignored or _is_ignored_name(meant, source)
        return shared((UNKNOWN if is_ignored else meant,))

    looked_for = [named_value(name) for _, name in layer.names]
    if layer.name:
        looked_for.append(named_value(layer.name))
    elif reading.holds_instances and not layer.names:
        looked_for.append(_OBJECT)
    members = tuple(map(members_of, values))
    return _with_values(Meanings((), codes, members, instances, tolerance_of(source), notes), looked_for)


def _named(layer: Layer, held: set[int]) -> dict[int, int]:
    """Return the named value that each of a layer's own stands for."""
    if not layer.name:
        return {value: named_value(name) for value, name in layer.names}
    if layer.numbers_objects or layer.source.mask_reading.holds_instances:
        return dict.fromkeys(held, named_value(layer.name))
    if not all(0 < value < limits.CLASSES for value in held):
        if len(held) == 1:
            return dict.fromkeys(held, named_value(layer.name, WHITE))
        raise UnreadableError(
            f"it is named for the class {layer.name!r}, but holds {some(list(map(value_text, sorted(held))))}; "
            "leave it out with a glob in `masks`"
        )
    return {value: named_value(layer.name, value) for value in held}


def _instance_ids(values: set[int]) -> dict[int, int]:
    """An object's id is its number, or its colour as 0xRRGGBB."""
    if min(values, default=0) < 0:
        raise UnreadableError(
            f"it holds {min(values)}, which is no object's id; if it means unannotated, pass `ignore`"
        )
    if max(values, default=0) < COLOUR:
        return {value: value for value in values}
    return {value: as_rgb(value) for value in values}


def _one_hot_channels(mask: Source, codes: tuple[int, ...]) -> tuple[Members, ...]:
    """Return the channels that each code has, if the mask is one-hot. Three or four bytes are mostly colours."""
    if mask.native.channels == 1 or mask.is_picture:
        return ()
    # Equal channels are a grey mask that was saved in colour.
    if mask.dtype == np.uint8 and mask.native.channels in (3, 4) and codes[-1] < COLOUR:
        return ()
    members = []
    for code in codes:
        if code >= CHANNEL_BITS:
            flags = [code >> channel & 1 for channel in range(mask.native.channels)]
        else:
            flags = list((code - COLOUR).to_bytes(3)) if code >= COLOUR else [code] * 3
        if max(flags) > 1:
            if codes[-1] >= CHANNEL_BITS:
                raise UnreadableError("its channels are neither colours nor one-hot")
            return ()
        members.append(tuple(CHANNEL + channel for channel, flag in enumerate(flags) if flag) or (0,))
    return tuple(members)


def _plain_values(layer: Layer, codes: tuple[int, ...], counts: CodeCounts) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Return the number or the colour that each code stands for, and any note about that."""
    mask = layer.source
    voxels = counts.voxels
    if is_lossy(mask):
        return _black_or_white(codes, voxels), ()
    may_be_blurred = not (layer.names or layer.numbers_objects or mask.mask_reading.holds_instances)
    if may_be_blurred and mask.dtype == np.uint8:
        if WHITE not in mask.mask_reading.ignored and _is_blurred(counts):
            return tuple(0 if code < _HALF_BRIGHT else BRIGHT_EDGE for code in codes), ()
        true_colour = true_colours(voxels, counts.flat)
        if true_colour:
            note = "its colours have blurred edges, whose shades were given the nearest true colour"
            return tuple(true_colour.get(code, code) for code in codes), (note,)
    # IMOD writes bytes from 0 on as signed ones from -128 on. Where 0 is the background, bytes overflowed instead.
    is_shifted = mask.dtype == np.int8 and codes[0] < IMOD_ZERO // 2 and voxels.get(0, 0) <= voxels.get(IMOD_ZERO, 0)
    return (tuple(code - IMOD_ZERO for code in codes) if is_shifted else codes), ()


def _is_blurred(counts: CodeCounts) -> bool:
    """Tell a black-and-white mask of bytes with blurred edges from one whose greys are classes."""
    voxels = counts.voxels
    greys = {code: count for code, count in voxels.items() if code not in (0, WHITE)}
    if len(greys) < _FEWEST_GREYS or min(voxels) != 0 or not min(greys) < _HALF_BRIGHT <= max(greys) < WHITE:
        return False
    if sum(counts.flat[code] for code in greys) >= _MOST_FLAT_FRACTION * sum(greys.values()):
        return False
    # Thin classes and small instances form no areas either, but each is about as common as the last of them, 255.
    return voxels.get(WHITE, 0) >= _WHITE_TO_GREY * statistics.median(greys.values())


def _black_or_white(codes: tuple[int, ...], counts: Mapping[int, int]) -> tuple[int, ...]:
    levels = [_brightness(code) for code in codes]
    mid_grey_count = sum(counts[code] for code, level in zip(codes, levels, strict=True) if level in _MID_GREYS)
    if mid_grey_count > _MOST_MID_GREY_FRACTION * sum(counts.values()) or 0 < max(levels) < _HALF_BRIGHT:
        raise UnreadableError("it is not black and white, and JPEG blurs class numbers; save it as PNG")
    return tuple(WHITE if level >= _HALF_BRIGHT else 0 for level in levels)


def _brightness(code: int) -> int:
    if code < COLOUR:
        return code
    red, green, blue = (code - COLOUR).to_bytes(3)
    return (299 * red + 587 * green + 114 * blue) // 1000


def look_up(codes: Codes, known: NDArray[np.int64], stored: NDArray[Any]) -> NDArray[Any]:
    """Return what is stored for each voxel, given that for each of the mask's `known` codes.

    Raises:
        UnreadableError: A voxel has a code that the mask didn't hold when it was first read.
    """
    out = np.empty(codes.shape, stored.dtype)
    if not _look_up(np.ascontiguousarray(codes).reshape(-1), known, stored, out.reshape(-1)):
        raise UnreadableError("it changed while it was being converted; run again once it is complete")
    return out


@kernel
def _look_up(codes: Codes, known: NDArray[np.int64], ids: NDArray[Any], out: NDArray[Any]) -> bool:
    """Fill `out` with the id of each code, and return whether all were known. A run of one code takes one search."""
    run_code = known[0]
    run_id = ids[0]
    for voxel in range(len(codes)):
        if codes[voxel] != run_code:
            position = min(int(np.searchsorted(known, np.int64(codes[voxel]))), len(known) - 1)
            run_code = known[position]
            run_id = ids[position]
            if codes[voxel] != run_code:
                return False
        out[voxel] = run_id
    return True
