"""Sorting the files that lack an axis into the items that they make up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.registry import without_suffix
from patchwell.sources.searching.discovery import Found
from patchwell.sources.stacks.channels import (
    MARKED_NUMBER,
    Channel,
    channel_order,
    channel_pattern,
    check_channels,
    expected_channels,
    joined_header,
    named_channels,
    split_channel,
)
from patchwell.sources.stacks.slices import NumberedFiles, group_by_number, is_one_layer, volume_header


@dataclass(frozen=True, slots=True)
class _Layer:
    """A file that holds one slice or one channel."""

    file: Found
    # None if it can't be read.
    header: Header | None


_LayersByName = dict[str, _Layer]


@dataclass(frozen=True)
class Joined:
    """The files of one item."""

    files: list[Found]
    # None for a file that is an item by itself. Empty for an item that takes the name of SOURCE.
    name: str | None
    # Raises `UnreadableError` if the files make no item.
    make_header: Callable[[], Header]
    # The first file of each channel, in order, if the files are channels.
    channel_files: tuple[str, ...] = ()

    def headers(self) -> list[Header]:
        """Describe the joined array, as a reader describes a file's."""
        return [self.make_header()]


class Joiner:
    """Is offered every file, keeps those that lack the first of `axes`, and then sorts them into items."""

    def __init__(self, axes: str, spacing_is_given: bool, wanted: Sequence[int | str]) -> None:
        self._wanted = wanted
        self._axes = axes
        self._spacing_is_given = spacing_is_given
        # By folder.
        self._layers: defaultdict[str, _LayersByName] = defaultdict(dict)
        # The files that lack both c and z, by folder and channel.
        self._planes: defaultdict[tuple[str, str], _LayersByName] = defaultdict(dict)

    def takes(self, file: Found, header: Header) -> bool:
        """Keep a file if it is only a part of an item, and return whether it is."""
        if is_one_layer(header, self._axes):
            self._layers[file.folder][file.name] = _Layer(file, header)
            return True
        if self._axes != "czyx":
            return False
        channel = MARKED_NUMBER.search(file.name)
        if channel and is_one_layer(header, "cyx"):
            self._planes[file.folder, channel[1]][file.name] = _Layer(file, header)
            return True
        return False

    def add_unreadable(self, file: Found) -> None:
        """Let an unreadable file hold back its item, which must not be stored a slice or a channel short."""
        channel = MARKED_NUMBER.search(file.name)
        if channel and (file.folder, channel[1]) in self._planes:
            self._planes[file.folder, channel[1]][file.name] = _Layer(file, None)
        elif file.folder in self._layers:
            self._layers[file.folder][file.name] = _Layer(file, None)

    def items(self) -> Iterator[Joined]:
        """Yield the items that the kept files make up, but for those with an unreadable file."""
        if self._axes.startswith("c"):
            yield from self._items_of_channels()
        else:
            for folder, layers in self._layers.items():
                yield from self._items_of_slices(folder, layers)

    def _items_of_slices(self, folder: str, layers: _LayersByName) -> Iterator[Joined]:
        try:
            groups = group_by_number(list(layers))
        except UnreadableError as error:
            yield _refused(layers, folder, error)
            return
        # A folder's only volume takes the folder's name.
        has_one_volume = sum(len(group.files) > 1 for group in groups) == 1
        for group in groups:
            files = [layers[name].file for name in group.files]
            headers = _all_headers(group, layers)
            if not headers:
                continue
            if len(files) == 1:
                yield _alone(files[0], headers[0])
            else:
                name = folder if has_one_volume else join_id(folder, group.name)
                yield Joined(files, name, partial(volume_header, group, headers, self._axes))

    def _items_of_channels(self) -> Iterator[Joined]:
        all_channels = [
            Channel((layer.file,), without_suffix(name), layer.header)
            for layers in self._layers.values()
            for name, layer in layers.items()
        ]
        for (folder, _), planes in self._planes.items():
            try:
                all_channels += [_channel_of_planes(group, planes) for group in group_by_number(list(planes))]
            except UnreadableError as error:
                yield _refused(planes, folder, error)

        channels_by_item = _group_by_item(all_channels)
        named = named_channels(channels_by_item.values(), self._wanted)
        expected = named or expected_channels(channels_by_item.values())
        for (folder, item), found in channels_by_item.items():
            # An item may lack a channel that isn't wanted, or have it on another grid.
            channels = [channel for channel in found if channel.name in named] or found
            headers = [channel.header for channel in channels if channel.header]
            if len(headers) < len(channels):
                continue
            files = [file for channel in channels for file in channel.files]
            if len(files) == 1 and not expected:
                yield _alone(files[0], headers[0])
            else:
                make_header = partial(self._channels_header, channels, expected, may_have_gaps=bool(named))
                channel_files = tuple(channel.file_name for channel in channels)
                yield Joined(files, join_id(folder, item), make_header, channel_files)

    def _channels_header(self, channels: list[Channel], expected: list[str], may_have_gaps: bool) -> Header:
        check_channels(channels, expected or [channels[0].name], may_have_gaps)
        return joined_header(channels, self._axes, self._spacing_is_given)


def join_id(parent: str, name: str) -> str:
    """Join two parts of an id with a slash. Either may be empty."""
    if parent and name:
        return f"{parent}/{name}"
    return parent or name


def _group_by_item(channels: list[Channel]) -> dict[tuple[str, str], list[Channel]]:
    """Name the channels, and list them in order under their folder and their item's name."""
    pattern = channel_pattern([channel.stem for channel in channels if channel.header])
    by_item = defaultdict(list)
    for channel in channels:
        item, name = split_channel(channel.stem, pattern)
        by_item[channel.files[0].folder, item].append(replace(channel, name=name))
    for item_channels in by_item.values():
        item_channels.sort(key=lambda channel: channel_order(channel.name))
    return by_item


def _all_headers(group: NumberedFiles, layers: _LayersByName) -> list[Header]:
    """Return the header of each file in a group, or none at all if one can't be read."""
    headers = [layers[name].header for name in group.files]
    readable = [header for header in headers if header]
    return readable if len(readable) == len(headers) else []


def _channel_of_planes(group: NumberedFiles, planes: _LayersByName) -> Channel:
    files = tuple(planes[name].file for name in group.files)
    headers = _all_headers(group, planes)
    if not headers:
        return Channel(files, group.name, None)
    if len(files) == 1:
        raise UnreadableError(f"{group.files[0]} is a single plane; pass axes=cyx if the items are 2D")
    return Channel(files, group.name, volume_header(group, headers, "zyx"))


def _alone(file: Found, header: Header) -> Joined:
    return Joined([file], None, lambda: header)


def _refused(layers: _LayersByName, folder: str, error: UnreadableError) -> Joined:
    """Stand in for the item that these files fail to make, so that the error is recorded like any other."""

    def refuse() -> Header:
        raise error

    return Joined([layer.file for layer in layers.values()], folder, refuse)
