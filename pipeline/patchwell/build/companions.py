"""Masks and paired images: telling their files from the items', and laying each on its item."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from patchwell.build.budget import Budget
from patchwell.build.pictures import unify_pictures
from patchwell.errors import SourceError
from patchwell.labels.aligning import aligned
from patchwell.labels.mask_values import as_masks
from patchwell.labels.pairing import MASK_WORDS, TARGET_WORDS, pair, words
from patchwell.options import Options
from patchwell.paths import split_key
from patchwell.sources.axes import Reading
from patchwell.sources.find import Found, Selection, find_files
from patchwell.sources.header import shared
from patchwell.sources.opening import Fault, open_files
from patchwell.sources.source import Source
from patchwell.store.root import is_dataset
from patchwell.wording import counted, dimensions, grouped_notes, some

_NOUNS = {"mask": "mask", "paired": "paired image"}
_WORDS = {"mask": MASK_WORDS, "paired": TARGET_WORDS}


@dataclass(frozen=True)
class Companions:
    role: str
    files: list[Found]
    key: str | None
    # Both they and SOURCE were named as single files, so they belong together whatever their names.
    both_single: bool


def companion_path(options: Options, role: str) -> str | None:
    return options.masks if role == "mask" else options.paired


def set_apart(source: Path, files: list[Found], options: Options) -> tuple[list[Found], list[Companions]]:
    """The files that are items, and those of each companion. They may lie in one folder."""
    found = []
    for role in _NOUNS:
        if given := companion_path(options, role):
            path, key = split_key(given)
            theirs = find_files(path, Selection(), skip=is_dataset).files
            single = files[0].path == source and theirs[0].path == path
            if files[0].base.is_relative_to(theirs[0].base) or theirs[0].base.is_relative_to(files[0].base):
                files, theirs = _parted(files, theirs, role, named_array=key is not None)
            found.append(Companions(role, theirs, key, single))
    if options.labels and split_key(options.labels)[1] is None:
        labels = Path(options.labels)
        files = [file for file in files if file.name != labels.name or file.path != labels] or files
    return files, found


def _parted(ours: list[Found], theirs: list[Found], role: str, named_array: bool) -> tuple[list[Found], list[Found]]:
    def place(file: Found) -> str:
        return f"{file.base}/{file.relative}"

    our_places, their_places = set(map(place, ours)), set(map(place, theirs))
    if named_array and our_places <= their_places:  # Each file holds an image and its companion.
        return ours, theirs
    if our_places == their_places:
        everywhere = _WORDS[role].intersection(*(words(file.relative) for file in ours))
        their_places = {place(file) for file in ours if (_WORDS[role] - everywhere).intersection(words(file.relative))}
        if not 0 < len(their_places) < len(ours):
            raise SourceError(
                f"{ours[0].base}: the items and their {_NOUNS[role]}s are the same files; "
                "tell them apart with a glob, or with PATH#KEY for an array in each file"
            )
    elif our_places < their_places:
        their_places -= our_places
    return [one for one in ours if place(one) not in their_places], [
        one for one in theirs if place(one) in their_places
    ]


def add_companions(
    images: Mapping[str, Source],
    companions: Companions,
    options: Options,
    budget: Budget,
    faults: list[Fault],
    notes: list[str],
) -> dict[str, Source]:
    """Each item's mask or paired image, on the item's new grid. Adds to `faults` and `notes`."""
    noun, is_mask = _NOUNS[companions.role], companions.role == "mask"
    volumes = any(one.native.ndim == 3 for one in images.values())
    opened = open_files(companions.files, Reading(options.axes, companions.key, None, volumes, True), budget.admit)
    others, said = as_masks(opened.sources) if is_mask else (opened.sources, unify_pictures(opened.sources))
    pairs = pair(images, others, noun, companions.both_single)
    notes += [*said, *pairs.notes]
    # An unreadable one matters only if an item is left without.
    if pairs.faults:
        faults += [Fault(f"{noun} {fault.name}", fault.message) for fault in opened.faults] + pairs.faults
    elif opened.faults:
        unread = [fault.name for fault in opened.faults]
        notes.append(f"{counted(len(unread), noun)} that can't be read and that no item needs: {some(unread)}")

    laid, remarks = {}, []
    for item, other in pairs.by_item.items():
        image = images[item]
        other, note = aligned(image, other)
        remarks += [(image.array_id, [note])] if note else []
        if other.native.shape != image.native.shape:
            cause = f"it is {dimensions(image.native.shape)}, but its {noun} {other.file.path} is"
            faults.append(Fault(item, f"{image.file.path}: {cause} {dimensions(other.native.shape)}"))
            continue
        native = shared(replace(other.native, spacing=image.native.spacing))
        regrid = image.regrid and shared(image.regrid.for_companion(native, nearest=is_mask))
        laid[item] = replace(other, native=native, regrid=regrid, traits=image.traits)
    notes += grouped_notes(remarks)
    return laid
