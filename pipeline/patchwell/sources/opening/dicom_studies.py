"""Joining the series of a DICOM study as the channels of one item."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from patchwell.core.messages import counted, natural_order, some
from patchwell.formats.dicom.series import Series, series_headers
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.registry import DICOM, naming
from patchwell.sources.opening.collector import Collector
from patchwell.sources.opening.listed import add_as_one, common_folder
from patchwell.sources.searching.discovery import Found
from patchwell.sources.stacks.channels import (
    Channel,
    channel_order,
    check_channels,
    expected_channels,
    joined_header,
    named_channels,
)

STUDY_AXES = "czyx"


@dataclass(frozen=True)
class FoundSeries:
    """A series, with its files and the id that it has as an item by itself."""

    series: Series
    files: list[Found]
    name: str
    # False if its folder has a file that can't be read, which may be one of its slices.
    is_whole: bool = True


@dataclass(frozen=True)
class _Study:
    members: list[FoundSeries]
    channels: list[Channel]
    # Why a channel has no header, by its name.
    faults: dict[str, str]

    @property
    def files(self) -> list[Found]:
        return [file for member in self.members for file in member.files]


def stored_ids(collector: Collector, files: Sequence[Found]) -> set[str]:
    """Return the ids that the dataset has for these files already."""
    return {item for file in files for item in collector.reading.stored_ids.get(file.relative, ())}


def add_studies(collector: Collector, volumes: Sequence[FoundSeries]) -> None:
    """Add an item for each study, with a channel for each of its volumes."""
    studies = [_study(members) for members in _by_study(volumes)]
    all_channels = [study.channels for study in studies]
    named = named_channels(all_channels, collector.reading.channels)
    expected = named or expected_channels(all_channels)
    folders = [common_folder(study.files) or study.files[0].base.name for study in studies]
    uses = Counter(folders)
    joined = {}
    for study, folder in zip(studies, folders, strict=True):
        if not all(member.is_whole for member in study.members):
            continue
        name = folder if uses[folder] == 1 else study.members[0].name
        stored = stored_ids(collector, study.files)
        if len(stored) == 1:  # A new series, or a new study beside it, doesn't rename it.
            (name,) = stored
        # A study may lack a series that isn't wanted, or have it on another grid.
        channels = [channel for channel in study.channels if channel.name in named] or study.channels
        files = [file for channel in channels for file in channel.files]
        with collector.rejecting(name), naming(files[0].base / common_folder(files), DICOM):
            header = _header(channels, expected, study.faults, bool(collector.reading.spacing))
            add_as_one(collector, files, name, header)
            joined[name] = [channel.file_name for channel in channels]
    if joined:
        name, titles = next(iter(joined.items()))
        collector.diagnostics.warn(
            f"DICOM series were joined as the channels of {counted(len(joined), 'item')}: {name} is {some(titles, 12)}"
        )


def _by_study(volumes: Sequence[FoundSeries]) -> list[list[FoundSeries]]:
    """Group series by their study, in the order of their numbers. Where its id was erased, folders stand in."""
    in_folder = Counter(volume.files[0].folder for volume in volumes)
    studies = defaultdict(list)
    for volume in sorted(volumes, key=lambda volume: natural_order(volume.series.slices[0].series_number)):
        first = volume.series.slices[0]
        folder = volume.files[0].folder
        home = folder if in_folder[folder] > 1 else folder.rpartition("/")[0]
        studies[first.patient, first.study_uid or home].append(volume)
    return list(studies.values())


def _study(members: list[FoundSeries]) -> _Study:
    """Name each volume by its description. Further ones of that description get _2, _3 and so on."""
    channels = []
    faults = {}
    uses: Counter[str] = Counter()
    for member in members:
        first = member.series.slices[0]
        description = (first.description or first.modality or "series").casefold()
        headers: Sequence[Header | None]
        fault = ""
        try:
            headers = series_headers(member.series, as_channels=True)
        except UnreadableError as error:
            headers = [None]
            fault = str(error)
        for header in headers:
            uses[description] += 1
            name = description if uses[description] == 1 else f"{description}_{uses[description]}"
            channels.append(Channel(tuple(member.files), name, header, name, title=f"{name} ({member.name})"))
            if fault or first.frame.shape[-1] > 1:
                faults[name] = fault or "it is in colour"
    return _Study(members, sorted(channels, key=lambda channel: channel_order(channel.name)), faults)


def _header(channels: list[Channel], expected: list[str], faults: dict[str, str], spacing_is_given: bool) -> Header:
    traits = [channel.header.traits for channel in channels if channel.header]
    try:
        for channel in channels:
            if channel.name in faults:
                raise UnreadableError(f"{channel.file_name}: {faults[channel.name]}")
        check_channels(channels, expected or [channels[0].name], may_have_gaps=True)
        if len({tuple(round(depth, 2) for depth in own.slice_depths) for own in traits}) > 1:
            raise UnreadableError("its series differ in the gaps between their slices; is a slice missing?")
        header = joined_header(channels, STUDY_AXES, spacing_is_given)
    except UnreadableError as error:
        names = some([channel.name for channel in channels], 12)
        raise UnreadableError(f"{error}. `channels` chooses among its series: {names}") from None
    calibrated = all(own.calibrated for own in traits)
    padding = traits[0].padding if len({own.padding for own in traits}) == 1 else None
    return replace(header, name="", traits=replace(header.traits, calibrated=calibrated, padding=padding))
