"""Saying why an item found no mask or paired image, and what would mend it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from patchwell.core.kinds import Kind
from patchwell.core.messages import some
from patchwell.formats.registry import without_suffix

# An error lists no more than these, and each takes a search.
_MOST_EXPLAINED = 1000


def why_unpaired(
    unpaired: Sequence[str],
    every_image: Collection[str],
    spare: Mapping[str, str],
    kind: Kind,
    split: Callable[[str], list[str]],
) -> dict[str, str]:
    """Return a cause for each image that has no partner.

    Args:
        unpaired: The names of those images.
        every_image: The names of all images.
        spare: The path of each partner that has no image, by name.
        kind: What the partners are.
        split: Gives the words of a name, without those such as `mask` that only say what the file is.
    """
    if not unpaired:
        return {}
    left_over = ""
    if spare:
        left_over = f", and the names of those left over don't match ({some(list(spare.values()), 3)})"
    absent = (
        f"it has no {kind.noun}{left_over}; widen `{kind.option}`, or choose the images with `include` or `exclude`"
    )
    if kind.holds_class_ids:
        absent += "; missing_masks=unlabelled keeps it without one"
    causes = dict.fromkeys(unpaired, absent)
    if not spare:
        return causes

    spare_by_name = {}
    spare_by_word = defaultdict(set)
    for name, path in spare.items():
        words = split(name)
        spare_by_name[" ".join(words)] = path
        for word in words:
            spare_by_word[word].add(name)

    # A word such as leftImg8bit, which every image has and no mask, says nothing.
    ignored_words = set(split(unpaired[0])).difference(spare_by_word)
    for name in every_image:
        if not ignored_words:
            break
        ignored_words.intersection_update(split(name))

    # Images whose names differ only in the last word may be the channels of one case.
    images_by_case = defaultdict(list)
    for name in unpaired:
        images_by_case[" ".join(split(name)[:-1])].append(name)

    # All such images get the same cause, with one case as its example, so that an error says it once.
    may_be_channels = ""
    for name in unpaired[:_MOST_EXPLAINED]:
        words = split(name)
        holders = [spare_by_word.get(word, set()) for word in set(words) - ignored_words]
        candidates = sorted(spare[partner] for partner in _intersection(holders))
        case = " ".join(words[:-1])
        if len(candidates) > 1:
            causes[name] = (
                f"several {kind.noun}s could be its own: {some(candidates)}; choose one kind with a glob in "
                f"`{kind.option}`, such as **/*{_example_ending(candidates)}, or merge them into one file"
            )
        elif case in spare_by_name and len(images_by_case[case]) > 1:
            may_be_channels = may_be_channels or (
                f"one {kind.noun} fits several items, as {spare_by_name[case]} fits {some(images_by_case[case])}; "
                "axes=czyx or cyx joins them as channels, and `include` chooses one"
            )
            causes[name] = may_be_channels
    return causes


def is_absent(cause: str) -> bool:
    """Tell whether a cause says that no file can be the image's partner, and not that several may be."""
    return cause.startswith("it has no ")


def _intersection(sets: list[set[str]]) -> set[str]:
    if not sets:
        return set()
    # Starting with the smallest keeps this quick.
    return set.intersection(*sorted(sets, key=len))


def _example_ending(paths: Sequence[str]) -> str:
    """Return the last word and the suffix of one of the files. Prefer one whose name says that it holds class ids."""
    path = next((path for path in paths if "labelids" in path.lower()), paths[0])
    name = path.rpartition("/")[2]
    stem = without_suffix(name)
    last_separator = max(stem.rfind("_"), stem.rfind("-"))
    return name[last_separator + 1 :]
