"""Files that each hold one channel of an item: telling them by their names, and laying them on one grid."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from patchwell.core.messages import dimensions, natural_order, some
from patchwell.core.space.geometry import Triple, spatial_sides
from patchwell.core.space.transform import Transform
from patchwell.formats.arrays.views import Reoriented
from patchwell.formats.header import Header, UnreadableError, stated_names
from patchwell.sources.axes import to_world_of
from patchwell.sources.grids.orientation import find_reorientation, mirrored_axes, renamed_axes
from patchwell.sources.searching.discovery import Found
from patchwell.sources.stacks.slices import check_consecutive, stacked_header

# A channel's number as microscopes and Fiji's Split Channels write it, such as ch01 or C2-.
MARKED_NUMBER = re.compile(r"(?:(?<![a-zA-Z])(?i:ch|channel)[-_ ]?|^C(?=[0-9]+-))([0-9]+)")
_LAST_NUMBER = re.compile(r"([0-9]+)(?=[^0-9]*$)")
_LAST_WORD = re.compile(r"([^\W_]+)[\W_]*$")
_COLOURS = ("red", "green", "blue")

_TURNED = "its channels were stored in different orientations, and were turned to match the first"
_UNPLACED = "only some of its channels have an affine, so they were joined voxel by voxel"


@dataclass(frozen=True, slots=True)
class Channel:
    """One channel of an item."""

    # One file, or the slices of a volume.
    files: tuple[Found, ...]
    # The file's name without its suffix, and without a slice's number.
    stem: str
    # None if it can't be read.
    header: Header | None
    # What the stem calls the channel, such as 0 or red, once it has been split.
    name: str = ""
    # What messages call it, where its first file's name doesn't tell it from the other channels.
    title: str = ""

    @property
    def file_name(self) -> str:
        return self.title or self.files[0].name

    @property
    def label(self) -> str:
        """What users call it, such as flair or ch2. It is empty for a bare number, which only gives its position."""
        if not self.name.isdecimal():
            return self.name
        return f"ch{self.name}" if MARKED_NUMBER.search(self.stem) else ""


def channel_pattern(stems: Collection[str]) -> re.Pattern[str]:
    """Choose the part of a name that names the channel.

    It is one rule for all files, so that an incomplete item is not read by another rule than the whole ones.
    """
    marked = sum(bool(MARKED_NUMBER.search(stem)) for stem in stems)
    if 2 * marked > len(stems):
        return MARKED_NUMBER
    last_words = {match[1] for match in map(_LAST_WORD.search, stems) if match}
    if len(last_words) == 1:
        return _LAST_NUMBER
    if all(word[-1].isdigit() for word in last_words):
        # In img1c0, or in a0 beside b0, the last word names the item too.
        heads = {word.rstrip("0123456789") for word in last_words}
        if len(heads) > 1 and (last_words.issuperset(stems) or all(map(_LAST_NUMBER.search, heads))):
            return _LAST_NUMBER
    return _LAST_WORD


def split_channel(stem: str, pattern: re.Pattern[str]) -> tuple[str, str]:
    """Split a stem into the item's name and the channel's."""
    match = pattern.search(stem)
    if not match:
        return stem, ""
    item = (stem[: match.start()].rstrip("-_. (") + stem[match.end() :]).strip("-_. ")
    if match[1].isdecimal():
        return item, str(int(match[1]))
    return item, match[1].casefold()


def channel_order(name: str) -> tuple[int, str]:
    """A sort key that puts red, green and blue first, and other channels in natural order."""
    rank = _COLOURS.index(name) if name in _COLOURS else len(_COLOURS)
    return rank, natural_order(name)


def expected_channels(items: Iterable[Sequence[Channel]]) -> list[str]:
    """List in order the channels that most items of several files have. It is empty if there is no such item."""
    counts = Counter(frozenset(channel.name for channel in channels) for channels in items if len(channels) > 1)
    commonest = max(counts, key=lambda names: (counts[names], len(names)), default=())
    return sorted(commonest, key=channel_order)


def named_channels(items: Iterable[Sequence[Channel]], wanted: Sequence[int | str]) -> list[str]:
    """List in order the channels that `wanted` asks for. It is empty unless it names them all as the files do."""
    name_by_label = {channel.label: channel.name for channels in items for channel in channels}
    labels = {str(channel).casefold() for channel in wanted}
    if not labels <= name_by_label.keys():
        return []
    return sorted((name_by_label[label] for label in labels), key=channel_order)


def check_channels(channels: Sequence[Channel], expected: Sequence[str], may_have_gaps: bool) -> None:
    """Raise `UnreadableError` unless an item's channels, which are in order, are just the expected ones."""
    names = [channel.name for channel in channels]
    files = [channel.file_name for channel in channels]
    if len(set(names)) < len(names):
        raise UnreadableError(f"two of {some(files, 8)} are the same channel; `exclude` one")
    lacking = [name for name in expected if name not in names]
    if lacking:
        raise UnreadableError(f"channel {some(lacking)} is missing beside {some(files)}; other items have it")
    extra = [channel.file_name for channel in channels if channel.name not in expected]
    if extra:
        raise UnreadableError(f"other items have no channel like {some(extra)}; `exclude` leaves it out")
    if not may_have_gaps and all(name.isdecimal() for name in names):
        check_consecutive([int(name) for name in names], files, "channel")


def joined_header(channels: Sequence[Channel], axes: str, spacing_is_given: bool) -> Header:
    """Describe channels as one array, on the voxels of the first that says how it lies in the world."""
    headers = {channel.file_name: channel.header for channel in channels if channel.header}
    placed_files = [file for file, header in headers.items() if header.traits.to_world]
    reference_file = placed_files[0] if placed_files else channels[0].file_name
    reference = headers[reference_file]
    aligned = []
    for file, header in headers.items():
        if header.traits.to_world:
            header = _reoriented(header, file, reference, reference_file)
        else:
            if not spacing_is_given:
                _check_steps(header, file, reference, reference_file)
            if placed_files:
                header = replace(header, warnings=(*header.warnings, _UNPLACED))
        aligned.append(header)
    joined = stacked_header(list(headers), aligned, axes)
    layer_axes = (joined.axes or "")[1:]
    names = stated_names([channel.label for channel in channels])
    traits = replace(reference.traits, to_world=to_world_of(reference, layer_axes), channel_names=names)
    return replace(joined, traits=traits, joins_volumes="z" in (reference.axes or ""))


def _extent(header: Header) -> Triple:
    return spatial_sides(header.axes, header.array.shape) if header.axes else (1, 1, 1)


def _reoriented(header: Header, file: str, reference: Header, reference_file: str) -> Header:
    """Turn a channel to lie on the reference's voxels."""
    wanted = reference.traits.to_world
    stored = header.traits.to_world
    if wanted is None or stored is None or wanted == stored:
        return header
    reorientation = find_reorientation(wanted, _extent(reference), stored, _extent(header))
    if reorientation == Transform.identity():
        return header
    axes = header.axes or ""
    renamed = renamed_axes(reorientation) if reorientation else {}
    new_axes = [renamed.get(axis, axis) for axis in axes]
    # An image has no z to swap with another axis.
    if reorientation is None or sorted(new_axes) != sorted(axes):
        raise UnreadableError(
            f"by their affines, {file} has another voxel size or position than {reference_file}; "
            "resample them to one grid"
        )
    order = tuple(new_axes.index(axis) if axis in "zyx" else position for position, axis in enumerate(axes))
    array = Reoriented(header.array, flipped=mirrored_axes(reorientation, axes), order=order)
    return replace(header, array=array, warnings=(*header.warnings, _TURNED))


def _check_steps(header: Header, file: str, reference: Header, reference_file: str) -> None:
    expected = _known_steps(reference)
    steps = _known_steps(header)
    common_axes = [axis for axis in expected if axis in steps]
    if not common_axes:
        return
    units_agree = not reference.unit or not header.unit or reference.unit == header.unit
    sizes_agree = all(math.isclose(expected[axis], steps[axis], rel_tol=1e-3) for axis in common_axes)
    if not (units_agree and sizes_agree):
        raise UnreadableError(
            f"{file} has voxels of {dimensions(steps.values())}{header.unit or ''}, but {reference_file} of "
            f"{dimensions(expected.values())}{reference.unit or ''}; if they lie on one grid, pass `spacing`"
        )


def _known_steps(header: Header) -> dict[str | int, float]:
    """Return the steps that are known, by the axis's name or by its position counted from the last."""
    steps: dict[str | int, float | None] = dict(header.named_steps)
    if not steps:
        steps = dict(enumerate(header.steps, -len(header.steps)))
    return {axis: step for axis, step in steps.items() if step and 0 < step < math.inf}
