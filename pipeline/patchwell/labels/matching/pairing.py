"""Pairing masks and paired images with their items. Either is called a *partner* here.

Arrays pair by name. A list of rules is tried from the strictest on, and each pairs what the earlier ones left.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.kinds import Kind
from patchwell.core.messages import counted, dimensions, natural_order, some
from patchwell.formats.arrays.views import leaves
from patchwell.formats.picture import Picture
from patchwell.formats.registry import without_suffix
from patchwell.labels.array_annotations import ARRAY_READINGS, KIND_WORDS
from patchwell.labels.masks.layers import Layer, layered_mask
from patchwell.labels.masks.one_hot import with_class_axis
from patchwell.labels.matching.alignment import sections_are_reversed
from patchwell.labels.matching.class_files import ClassFile, class_files, numbered_beside
from patchwell.labels.matching.frames import to_partner
from patchwell.labels.matching.names import folded, letters_and_numbers, words
from patchwell.labels.matching.unpaired import is_absent, why_unpaired
from patchwell.sources.source import Source

# EXIF orientations from this one on swap a picture's width and height.
_FIRST_SIDEWAYS_ORIENTATION = 5

Key = Callable[[str], str]


@dataclass(frozen=True)
class _Rule:
    """An image and a partner belong together if their names give the same key."""

    image_key: Key
    partner_key: Key
    # Whether several images may have one partner.
    allows_sharing: bool = False
    # Whether the user should be told that this rule was used.
    is_guess: bool = False


def pair(
    images: Mapping[str, Source],
    partners: Mapping[str, Source],
    kind: Kind,
    diagnostics: Diagnostics,
    *,
    both_single: bool,
    unreadable: Collection[str] = (),
    are_instances: bool = False,
    may_lack: bool = False,
) -> dict[str, Source]:
    """Return the partner of each item, by the item's id. The rows of two stacks pair by position.

    An item that has no partner, or one of another shape, is rejected. Several masks of an item become its layers.

    Args:
        images: The items.
        partners: The arrays to pair them with.
        kind: What those are.
        diagnostics: Collects the warnings, and the items that are rejected.
        both_single: The user named one file on each side, so they belong together whatever their names.
        unreadable: The paths of the partners' files that couldn't be opened.
        are_instances: Several masks of an item may be its objects, and not its classes.
        may_lack: An item for which there is no file at all is left out, and not rejected, as long as some item has one.
    """
    image_rows = _rows_by_array(images)
    partner_rows = _rows_by_array(partners)
    lost = {without_suffix(path): path for path in unreadable if without_suffix(path) not in partner_rows}
    by_name = Diagnostics()
    if both_single and len(image_rows) == len(partner_rows) == 1:
        partner_of = dict(zip(image_rows, partner_rows, strict=True))
    else:
        partner_of = _pair_names(image_rows, partner_rows, kind, by_name)
    files_of = {name: [ClassFile(partner, "")] for name, partner in partner_of.items()}
    for name in _with_stand_ins(image_rows, partner_of, partner_rows, lost, kind):
        del files_of[name]
    several = {}
    if kind.holds_class_ids:
        several = _several_masks(image_rows, [*partner_rows, *lost], partner_of, are_instances=are_instances)
        _warn_of_several(several, diagnostics, are_instances=are_instances)
        if not several:
            _warn_of_folders(partner_of, diagnostics)
    files_of |= several
    if not set(partner_of) <= set(several):
        diagnostics.include(by_name)

    used = {file.mask for files in files_of.values() for file in files}
    spare = {name: rows[0].file.relative for name, rows in partner_rows.items() if name not in used}
    unpaired = [name for name in image_rows if name not in files_of]
    causes = why_unpaired(unpaired, image_rows, spare, kind, lambda name: _bare_path(name).split())
    lacking = set()
    if may_lack and files_of:
        in_doubt = awaited_partners(images, dict.fromkeys(unreadable, ""), kind)
        lacking = {name for name in unpaired if is_absent(causes[name]) and image_rows[name][0].id not in in_doubt}

    by_item: dict[str, Source] = {}
    for name, rows in image_rows.items():
        if name in lacking:
            continue
        found = causes.get(name) or _partners_of(rows, files_of[name], partner_rows, lost, kind)
        if not isinstance(found, str):
            by_item.update(zip((row.id for row in rows), found, strict=True))
            continue
        file = rows[0].file
        # Several items may have one folder for their path.
        which = f" ({name})" if file.members and name != file.folder else ""
        message = f"{file.path}{which}: {found}"
        diagnostics.reject(*(InputError(row.id, message) for row in rows))
    if spare:
        diagnostics.warn(f"{counted(len(spare), kind.noun)} without an item left out: {some(list(spare.values()))}")
    return by_item


def _several_masks(
    image_names: Collection[str], mask_names: Collection[str], partner_of: Mapping[str, str], *, are_instances: bool
) -> dict[str, list[ClassFile]]:
    """Find the images whose masks aren't one plain file. Files are named for classes only if they don't pair alone."""
    spare = set(mask_names).difference(partner_of.values())
    if not spare:
        return {}
    if len(partner_of) < len(image_names):
        found = class_files(image_names, mask_names, are_instances=are_instances)
        counts = [len(files) for name, files in found.items() if name not in partner_of]
        has_own_folders = all("/" in file.mask for files in found.values() for file in files)
        if max(counts, default=0) > 1 or (counts and has_own_folders and not partner_of):
            return found
    further = {name: list(numbered_beside(mask, spare)) for name, mask in partner_of.items()}
    return {name: [ClassFile(mask, "") for mask in (partner_of[name], *more)] for name, more in further.items() if more}


def _warn_of_several(several: Mapping[str, list[ClassFile]], diagnostics: Diagnostics, *, are_instances: bool) -> None:
    names = sorted({file.name for files in several.values() for file in files} - {""}, key=natural_order)
    if names:
        hint = "; if they are objects, pass mask_type=instances" if names[0][-1].isdigit() else ""
        diagnostics.warn(f"each mask is of the class that its file or folder is named for: {some(names, 12)}{hint}")
    joined = [name for name, files in several.items() if len({file.name for file in files}) < len(files)]
    if joined and not are_instances:
        diagnostics.warn("several of its masks have no class to tell them apart, so they were joined", about=joined)


def _warn_of_folders(partner_of: Mapping[str, str], diagnostics: Diagnostics) -> None:
    """Where each item has one mask, its values say what it holds. Its folder may have been meant to."""
    pairs = {(name.rpartition("/")[0], mask.rpartition("/")[0]) for name, mask in partner_of.items()}
    if len({folder for folder, _ in pairs}) == 1 and 1 < len(pairs) < len(partner_of):
        folders = sorted(folder or "." for _, folder in pairs)
        diagnostics.warn(f"each item has one mask, so the folders {some(folders)} name no classes; the values do")


def _partners_of(
    rows: Sequence[Source],
    files: Sequence[ClassFile],
    partner_rows: Mapping[str, Sequence[Source]],
    lost: Mapping[str, str],
    kind: Kind,
) -> Sequence[Source] | str:
    """Return the partner of each row of an image's array, or why there is none."""
    arrays = []
    for file in files:
        if file.mask in lost:
            return f"its {kind.noun} {lost[file.mask]} can't be read"
        own_rows = partner_rows[file.mask]
        if kind.holds_class_ids:
            own_rows = with_class_axis(rows, own_rows)
        cause = _why_misfit(rows, own_rows, kind)
        if cause:
            return cause
        if len(rows) > 1 and sections_are_reversed(rows[0], rows[-1], own_rows[0], own_rows[-1]):
            own_rows = own_rows[::-1]
        arrays.append(own_rows)
    if len(files) == 1 and not files[0].name:
        return arrays[0]
    return [
        layered_mask(image, [Layer(array[row], file.name) for file, array in zip(files, arrays, strict=True)])
        for row, image in enumerate(rows)
    ]


def _with_stand_ins(
    image_names: Collection[str],
    partner_of: Mapping[str, str],
    partner_names: Collection[str],
    lost: Collection[str],
    kind: Kind,
) -> list[str]:
    """Find the images that have their partner only because another file, which may be the right one, can't be read."""
    if not lost:
        return []
    with_all = _pair_names(image_names, [*partner_names, *sorted(lost)], kind, Diagnostics())
    with_lost = _pair_names(image_names, sorted(lost), kind, Diagnostics())
    return [
        name
        for name, partner in partner_of.items()
        if with_all.get(name) != partner and (with_all.get(name) in lost or name in with_lost)
    ]


def awaited_partners(images: Mapping[str, Source], unsettled: Mapping[str, str], kind: Kind) -> dict[str, str]:
    """Find the items that would pair with a file that is still being written.

    `unsettled` has a message for each such file, by its path. The result has that message by the item's id.
    """
    image_rows = _rows_by_array(images)
    by_id = {without_suffix(path): message for path, message in unsettled.items()}
    # The file may be one slice or one channel of the partner.
    by_folder = {name.rpartition("/")[0]: message for name, message in by_id.items()}
    by_stem = {re.sub(r"[\W_]*[^\W_]+$", "", name): message for name, message in by_id.items()}

    awaited = {}
    for messages in (by_stem, by_folder, by_id):
        partner_names = [name for name in messages if name]
        for name, partner in _pair_names(image_rows, partner_names, kind, Diagnostics()).items():
            for row in image_rows[name]:
                awaited[row.id] = messages[partner]
    return awaited


def awaited_layers(images: Mapping[str, Source], unsettled: Mapping[str, str]) -> dict[str, str]:
    """As `awaited_partners`, for files that may each be one of several masks."""
    image_rows = _rows_by_array(images)
    by_id = {without_suffix(path): message for path, message in unsettled.items()}
    found = class_files(image_rows, by_id, are_instances=True)
    return {row.id: by_id[files[0].mask] for name, files in found.items() for row in image_rows[name]}


def _rows_by_array(sources: Mapping[str, Source]) -> dict[str, list[Source]]:
    rows = defaultdict(list)
    for source in sources.values():
        rows[source.array_id].append(source)
    return dict(rows)


def _why_misfit(rows: Sequence[Source], partner_rows: Sequence[Source], kind: Kind) -> str | None:
    """Return why two arrays whose names pair can't go together, or None if they can."""
    image = rows[0]
    partner = partner_rows[0]
    if len(rows) != len(partner_rows):
        return f"it holds {counted(len(rows), 'item')}, but {partner.file.path} {counted(len(partner_rows), kind.noun)}"
    if image.native.shape == partner.native.shape:
        return None
    # It may yet be turned or placed by its header.
    if to_partner(image, partner, spacing_is_given=False):
        return None
    return (
        f"it is {dimensions(image.native.shape)}, but its {kind.noun} {partner.file.path} is "
        f"{dimensions(partner.native.shape)}{_exif_hint(image, partner, kind)}"
    )


def _exif_hint(image: Source, partner: Source, kind: Kind) -> str:
    image_is_turned = _is_turned_by_exif(image)
    sides_are_swapped = image.native.shape[-2:] == partner.native.shape[-2:][::-1]
    if image_is_turned == _is_turned_by_exif(partner) or not sides_are_swapped:
        return ""
    turned = "photo" if image_is_turned else kind.noun
    return f"; only the {turned} was turned by its EXIF orientation, so remove that tag or give it to both"


def _is_turned_by_exif(source: Source) -> bool:
    return any(picture.orientation >= _FIRST_SIDEWAYS_ORIENTATION for picture in leaves(source.array, Picture))


def _pair_names(
    image_names: Collection[str], partner_names: Collection[str], kind: Kind, diagnostics: Diagnostics
) -> dict[str, str]:
    """Return the partner's name for each image that has exactly one under some rule."""
    marker_words = ARRAY_READINGS[kind].marker_words
    image_words = {word for name in image_names for word in words(name) if not word.isdigit()} - marker_words

    def suits(name: str, partner: str) -> bool:
        # Beside high_1 and low_2, low_1_mask is not the mask of high_1.
        return name == partner or image_words.intersection(words(partner)) <= set(words(name))

    partner_of: dict[str, str] = {}
    for rule in _rules(image_names, partner_names, marker_words):
        taken = set() if rule.allows_sharing else set(partner_of.values())
        partners_by_key = _group_by_key(partner_names, rule.partner_key)
        found = {}
        for key, names in _group_by_key(image_names, rule.image_key).items():
            candidates = partners_by_key.get(key, [])
            if not key or len(candidates) != 1 or candidates[0] in taken:
                continue
            if len(names) > 1 and not rule.allows_sharing:
                continue
            for name in names:
                if name not in partner_of and suits(name, candidates[0]):
                    found[name] = candidates[0]
        partner_of |= found
        if found and rule.is_guess:
            name, partner = next(iter(found.items()))
            diagnostics.warn(
                f"{kind.noun}s were paired by the parts of their names that vary, as {partner} with {name}"
            )
        if len(partner_of) == len(image_names):
            break
    return partner_of


def _group_by_key(names: Collection[str], key: Key) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def _rules(
    image_names: Collection[str], partner_names: Collection[str], marker_words: frozenset[str]
) -> Iterator[_Rule]:
    """Yield the rules from the strictest on."""
    yield _Rule(str, str)
    yield _Rule(folded, folded)
    yield _Rule(_file_name, _file_name)
    yield _Rule(partial(_without_words, ()), partial(_without_words, marker_words))
    # The halves of a tomogram have one mask.
    yield _Rule(partial(_without_words, KIND_WORDS - marker_words), _bare_path, allows_sharing=True)
    yield _Rule(_bare_path, _bare_path)
    yield _Rule(_bare_name, _bare_name)
    # nnU-Net numbers an image's channel, even if it is the only one.
    yield _Rule(lambda name: _bare_name(name).removesuffix(" 0000"), _bare_name)
    # A lone `image` goes with a lone `mask`, though nothing is left of their names.
    if len(image_names) == len(partner_names) == 1 and not any(map(_bare_name, [*image_names, *partner_names])):
        yield _Rule(lambda _: "only", lambda _: "only")
    for split in (words, letters_and_numbers):
        yield _Rule(_varying_words(image_names, split), _varying_words(partner_names, split), is_guess=True)


def _file_name(name: str) -> str:
    return folded(name).rpartition("/")[2]


def _without_words(dropped: Collection[str], name: str) -> str:
    return " ".join(word for word in words(name) if word not in dropped)


def _bare_path(name: str) -> str:
    """Return the words of a path, without those such as `image` and `mask`."""
    return _without_words(KIND_WORDS, name)


def _bare_name(name: str) -> str:
    return _bare_path(_file_name(name))


def _varying_words(names: Collection[str], split: Callable[[str], list[str]]) -> Key:
    """Make a key that drops the words that all the names have.

    It pairs volume-7 with segmentation-7, and 21_training with 21_manual1.
    """
    first_name = next(iter(names), "")
    constant = {word for word in split(first_name) if not word.isdigit()}
    for name in names:
        constant.intersection_update(split(name))
    return lambda name: " ".join(word for word in split(name) if word not in constant)
