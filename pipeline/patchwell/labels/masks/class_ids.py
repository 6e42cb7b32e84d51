"""The one mapping that turns the values of all a dataset's masks into class ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from patchwell.config.sources import source_name
from patchwell.core import limits
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import some
from patchwell.labels.classes import BACKGROUND, ChosenClasses, joined_classes, warn_of_lookalikes, warn_of_unshared
from patchwell.labels.masks.codes import COLOUR, as_rgb
from patchwell.labels.masks.meanings import BRIGHT_EDGE, WHITE
from patchwell.labels.masks.values import parse_value, value_text

# The distinct values of one mask, in order. They are all that this module knows of it.
MaskValues = tuple[int, ...]

_WHITES = (WHITE, 65535)
_BINARY = {0, 1, *_WHITES}
_MANY_UNUSED_IDS = 100
_MANY_COLOURS = 256
_MANY_GREYS = 128
# A few classes often nest, as a tumour does in an organ, and so they too run from 1 to a number that varies.
_MANY_OBJECTS = 8
_SEVERAL_OBJECT_COUNTS = 3


@dataclass(frozen=True)
class MaskClasses:
    """The classes of a dataset's masks.

    Attributes:
        names: The name of each class, by id.
        ids: The class id of each value.
        refused: Why a mask with one of these sets of values can't be used.
        diagnostics: The warnings about this mapping. They belong to it, since a run may try two and keep one.
        own: For each source that has `classes` of its own, the classes in that source's order.
        joined: For each of those, the same with the dataset's ids. `ids` and `refused` are for all other sources.
    """

    names: tuple[str, ...]
    ids: Mapping[int, int]
    refused: Mapping[MaskValues, str] = field(default_factory=dict)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    own: Mapping[str, "MaskClasses"] = field(default_factory=dict)
    joined: Mapping[str, "MaskClasses"] = field(default_factory=dict)

    def numbering(self, item: str) -> "MaskClasses":
        """Return the classes whose `ids` and `refused` hold for an item's mask."""
        return self.joined.get(source_name(item), self) if self.joined else self


NO_CLASSES = MaskClasses((), {})


def plain_classes(masks: Collection[MaskValues], chosen: ChosenClasses, stored: MaskClasses) -> MaskClasses:
    """Give ids to the numbers and colours of all masks. Those in `stored` keep theirs, unless `chosen` lists values."""
    # Each mask with blurred edges is numbered as if it held plain white.
    blurred = {mask: (*mask[:-1], WHITE) for mask in masks if BRIGHT_EDGE in mask}
    doubtful = {}
    if blurred and not lists_values(chosen):
        # Beside blurred masks, greys are more likely a blur that was too small to tell than classes.
        for mask in masks:
            if mask not in blurred and not set(mask) <= _BINARY:
                doubtful[mask] = (
                    f"it holds {_some_values(mask, 6)}, but other masks are black and white with blurred edges; "
                    "list the values to keep in `classes`, such as 255"
                )
    plain = {blurred.get(mask, mask) for mask in masks if mask not in doubtful}
    stored = replace(stored, ids={value: class_id for value, class_id in stored.ids.items() if value != BRIGHT_EDGE})
    if lists_values(chosen):
        classes = _from_listed_values(plain, chosen, stored)
    else:
        classes = _from_all_values(plain, chosen, stored)
    if not blurred:
        return classes

    classes.diagnostics.warn(
        "black-and-white masks with blurred edges are read as two classes, split at half brightness"
    )
    refused = {mask: classes.refused[as_plain] for mask, as_plain in blurred.items() if as_plain in classes.refused}
    ids = {**classes.ids, BRIGHT_EDGE: classes.ids.get(WHITE, 0)}
    return replace(classes, ids=ids, refused={**classes.refused, **refused, **doubtful})


def join_by_name(shared: MaskClasses, own: Mapping[str, MaskClasses], stored: Sequence[str]) -> MaskClasses:
    """Add the classes of sources that name their own values. The `stored` names keep their order, and new ones follow.

    Raises:
        SourceError: There are too many classes in all.
    """
    names = joined_classes(shared.names, stored, *(classes.names for classes in own.values()))
    id_of = {name: class_id for class_id, name in reversed(list(enumerate(names)))}
    diagnostics = Diagnostics()
    diagnostics.include(shared.diagnostics)
    joined = {}
    for source, classes in own.items():
        ids = {value: id_of[classes.names[own_id]] for value, own_id in classes.ids.items()}
        joined[source] = MaskClasses(names, ids, classes.refused)
        for warning in classes.diagnostics.warnings:
            diagnostics.warn(f"{source}: {warning}")
    warn_of_lookalikes(names, diagnostics)
    warn_of_unshared({source: classes.names for source, classes in own.items()}, diagnostics)
    return MaskClasses(names, shared.ids, shared.refused, diagnostics, own, joined)


def warn_of_object_numbers(masks: Collection[MaskValues], diagnostics: Diagnostics) -> None:
    """Warn if most masks count from 1 without a gap, each to a number of its own. Absent classes would leave gaps."""
    foregrounds = (mask[1:] if mask[:1] == (0,) else mask for mask in masks)
    not_empty = [values for values in foregrounds if values]
    counts = [len(values) for values in not_empty if values[0] == 1 and values[-1] == len(values)]
    are_most = 2 * len(counts) > len(not_empty)
    if are_most and len(set(counts)) >= _SEVERAL_OBJECT_COUNTS and max(counts) >= _MANY_OBJECTS:
        diagnostics.warn(
            f"the masks seem to number objects, from {min(counts):,} to {max(counts):,} in each, but each number was "
            "made a class; pass mask_type=instances, or mask_type=classes if that is right"
        )


def _some_values(values: Sequence[int], most: int = 4) -> str:
    return some([value_text(value) for value in values], most)


def lists_values(chosen: ChosenClasses) -> bool:
    """Tell whether `classes` picks mask values, and doesn't just name ids."""
    return bool(chosen.name_of) or any(parse_value(name) is not None for name in chosen.selection)


def _from_listed_values(masks: Collection[MaskValues], chosen: ChosenClasses, stored: MaskClasses) -> MaskClasses:
    """Number the listed values from 1, and make the rest background. A name that is no value is left to the points."""
    names = chosen.after_background
    if chosen.name_of:
        id_of_name = {name: class_id for class_id, name in enumerate(names, 1)}
        id_of_text = {text: id_of_name.get(name, 0) for text, name in chosen.name_of if parse_value(text) is not None}
    else:
        # A first 0 is the background, as in 0,1,2.
        names = names[1:] if parse_value(names[0]) == 0 else names
        id_of_text = {name: class_id for class_id, name in enumerate(names, 1)}
    id_of = {parse_value(text): class_id for text, class_id in id_of_text.items()}
    held = {value for mask in masks for value in mask}
    classes = MaskClasses((BACKGROUND, *names), {value: id_of.get(value, 0) for value in {*held, *stored.ids}})

    absent = [text for text, class_id in id_of_text.items() if class_id and parse_value(text) not in held]
    if absent:
        classes.diagnostics.warn(f"no mask holds {some(absent)} of `classes`")
    dropped = sorted(held - {0, *id_of})
    if dropped:
        classes.diagnostics.warn(
            f"the mask values {_some_values(dropped, 8)} are not in `classes`, so they are background"
        )
    return classes


def _from_all_values(masks: Collection[MaskValues], chosen: ChosenClasses, stored: MaskClasses) -> MaskClasses:
    """Make a class of every value, and give the first of them the names in `chosen`."""
    refused = {}
    for mask in masks:
        cause = _why_refused(mask, stored)
        if cause:
            refused[mask] = cause
    usable = [mask for mask in masks if mask not in refused]
    given_names = chosen.after_background
    names, ids = _number_values(usable, len(given_names), stored)
    if len(names) > limits.CLASSES:
        cause = f"the masks have over {limits.CLASSES:,} colours in all, the limit for classes"
        return MaskClasses(stored.names, stored.ids, dict.fromkeys(masks, cause))
    names[1 : len(given_names) + 1] = given_names
    classes = MaskClasses(tuple(names), ids, refused)
    _warn_of_doubts(classes, usable, chosen)
    return classes


def _number_values(
    masks: Collection[MaskValues], named_count: int, stored: MaskClasses
) -> tuple[list[str], dict[int, int]]:
    """Return the names by id and the ids by value. A number is its own id where that is free, and colours count on.

    The first `named_count` ids after the background are the masks' own, since `classes` names them.
    """
    ids = {0: 0, **stored.ids}
    names = list(stored.names or [BACKGROUND])
    new_values = sorted({value for mask in masks for value in mask} - set(ids))
    all_values = {*new_values, *ids}
    has_colours = any(value >= COLOUR for value in all_values)
    # In black-and-white masks, 1, 255 and 65535 are all class 1.
    is_binary = all_values <= _BINARY and len(set(ids.values())) <= 2 and all(map(_is_binary, masks))
    id_of_name = {name: class_id for class_id, name in enumerate(names)}
    for value in new_values:
        if is_binary:
            name = "1"
        elif has_colours and value <= WHITE:
            name = f"#{as_rgb(value):06x}"
        else:
            name = value_text(value)
        class_id = len(names) if has_colours else int(name)
        if has_colours or class_id > named_count:
            # A class of points may hold the id already, or have the name of one that would be skipped.
            skipped = range(len(names), class_id)
            if name in id_of_name:
                class_id = id_of_name[name]
            elif class_id < len(names) or any(str(skipped_id) in id_of_name for skipped_id in skipped):
                class_id = len(names)
        for new_id in range(len(names), class_id + 1):
            names.append(name if new_id == class_id else str(new_id))
            id_of_name[names[-1]] = new_id
        ids[value] = class_id
    return names, ids


def _is_binary(mask: MaskValues) -> bool:
    return len(set(mask) - {0}) <= 1 and set(mask) <= _BINARY


def _why_refused(mask: MaskValues, stored: MaskClasses) -> str | None:
    out_of_range = [value for value in mask if value < 0 or limits.CLASSES <= value < COLOUR]
    if out_of_range:
        return (
            f"it holds {_some_values(out_of_range)}, and class numbers run from 0 to {limits.CLASSES - 1:,}; "
            "choose with `classes`, or pass `ignore` or mask_type=instances"
        )
    if _has_white_as_one(stored) and not _is_binary(mask):
        return (
            f"it holds {_some_values(mask, 6)}, but the stored masks are black and white, with white as class 1; "
            "list the values to keep in `classes`"
        )
    return None


def _has_white_as_one(classes: MaskClasses) -> bool:
    if len(classes.ids) > len(_BINARY) or not set(classes.ids) <= _BINARY:
        return False
    white_ids = [classes.ids[white] for white in _WHITES if white in classes.ids]
    return any(class_id == 1 or classes.names[class_id] == "1" for class_id in white_ids)


def _warn_of_doubts(classes: MaskClasses, masks: Collection[MaskValues], chosen: ChosenClasses) -> None:
    """Warn where the classes may not be what the user meant."""
    warn = classes.diagnostics.warn
    ids = classes.ids
    used_ids = set(ids.values())
    foreground = [value for value in sorted(ids) if value]
    colours = [f"{value_text(value)} is {classes.names[ids[value]]}" for value in foreground if value >= COLOUR]

    if chosen.names:
        unnamed = [value for value in foreground if ids[value] > len(chosen.after_background)]
        if unnamed:
            warn(f"`classes` has no name for the mask values {_some_values(unnamed)}")
        absent = [name for class_id, name in enumerate(chosen.after_background, 1) if class_id not in used_ids]
        if absent:
            first_id = 0 if chosen.by_id else 1
            warn(f"no mask holds {some(absent)} of `classes`, whose names count from {first_id}")
        if colours:
            warn(f"the colours took the names of `classes` in turn: {some(colours, 12)}")
    else:
        unused_count = len(classes.names) - len(used_ids)
        if unused_count >= _MANY_UNUSED_IDS:
            warn(
                f"the masks' values ({_some_values(foreground, 8)}) are kept as class ids, which leaves "
                f"{unused_count:,} ids unused; listing the values in `classes` numbers them from 1"
            )
    if len(colours) > _MANY_COLOURS:
        warn(
            f"the masks have {len(colours):,} colours, each a class; if their edges are blurred, "
            "list the true ones in `classes`"
        )
    if len(foreground) > _MANY_GREYS and max(ids) == WHITE:
        warn(
            f"the masks have {len(foreground):,} grey levels, each a class; if they are soft masks, "
            "save them in black and white, or pass them as `paired`"
        )
    if masks and not any(0 in mask for mask in masks):
        warn("no mask holds 0 or black, so no voxel is background")
    if set(masks) == {(0,)}:
        warn("every mask is all background (a mask's transparency is not read)")
