"""3D Slicer's .seg.nrrd. Its header names each segment, and segments that overlap lie in different channels."""

import re
from collections import defaultdict
from dataclasses import replace

from patchwell.errors import SourceError
from patchwell.formats.header import UnreadableError
from patchwell.formats.medical import nrrd
from patchwell.formats.registry import format_suffix, naming
from patchwell.fs.failures import unless_passing
from patchwell.labels.masks.layers import Layer
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

_SEGMENT = re.compile(r"Segment([0-9]+)_(?:ID|Name)")


def recognises(file: Found) -> bool:
    """Tell whether a file is NRRD and has segments, whatever the rest of its name."""
    if format_suffix(file.name) in nrrd.SUFFIXES:
        # One that can't be read is reported as any other mask would be.
        with unless_passing(SourceError), naming(file.path):
            return any(map(_SEGMENT.fullmatch, nrrd.read_fields(file.path)[0]))
    return False


def layers(mask: Source) -> list[Layer]:
    """Return a layer for each of a file's channels that has segments."""
    names: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
    with naming(mask.file.path):
        fields, _ = nrrd.read_fields(mask.file.path)
        for number in sorted({int(match[1]) for match in map(_SEGMENT.fullmatch, fields) if match}):
            prefix = f"Segment{number}_"
            name = fields.get(f"{prefix}Name") or fields.get(f"{prefix}ID") or f"segment {number + 1}"
            # Before Slicer 4.11, each segment had a channel to itself.
            channel = int(fields.get(f"{prefix}Layer", number))
            if not 0 <= channel < mask.native.channels:
                raise UnreadableError(f"its segment {name!r} is in layer {channel}, which it doesn't have")
            names[channel].append((int(fields.get(f"{prefix}LabelValue", 1)), name))
    return [Layer(_channel(mask, channel), names=tuple(names[channel])) for channel in sorted(names)]


def _channel(mask: Source, channel: int) -> Source:
    axes = tuple(channel if axis == "c" else axis for axis in mask.axes)
    return replace(mask, axes=axes, native=replace(mask.native, channels=1))
