"""Finding the several mask files of one item, and the class that each is named for.

A file belongs to an item if its path has the parts of the item's id that tell it from the other items. What is left of
the path names the class: `liver` in `s01/segmentations/liver`, `liver/s01` and `s01_liver_mask`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from patchwell.core.messages import natural_order
from patchwell.labels.array_annotations import KIND_WORDS, MASK_WORDS
from patchwell.labels.matching.names import WORD, folded
from patchwell.labels.matching.reconstructions import undecorated

# The Data Portal adds a version and a kind of shape.
_PORTAL_ENDING = re.compile(r"(?i)-\d+\.\d+_\w*segmentationmask$")
_SAYS_NOTHING = MASK_WORDS | {"labelstr", "labelsts"}
# Such files are other renderings of one annotation, as in Cityscapes, and no classes.
_RENDERINGS = {"color", "colour", "labelids", "instanceids", "labeltrainids", "overlay"}
_MOST_PHRASE_WORDS = 16

# Words that follow one another in one name of a path.
Phrase = tuple[str, ...]


class ClassFile(NamedTuple):
    """A mask's name, and the class that it is named for. That is empty if its values say what it holds."""

    mask: str
    name: str


def class_files(
    image_names: Collection[str], mask_names: Collection[str], *, are_instances: bool
) -> dict[str, list[ClassFile]]:
    """Return the mask files of each image that has any, in the order of their names."""
    phrases_of_mask = {mask: set(_phrases_in(mask)) for mask in sorted(mask_names, key=natural_order)}
    in_masks = set().union(*phrases_of_mask.values())
    images_by_key = _identify(image_names, in_masks)
    keys_by_phrase = defaultdict(list)
    uses = Counter(phrase for key in images_by_key for phrase in key)
    for key in images_by_key:
        keys_by_phrase[min(sorted(key), key=uses.__getitem__, default=())].append(key)

    owners = {}
    leftovers = {}
    for mask, phrases in phrases_of_mask.items():
        keys = [key for phrase in (*phrases, ()) for key in keys_by_phrase.get(phrase, ()) if key <= phrases]
        best = _longest(keys)
        if best is None:
            continue
        leftover = _leftover(mask, best, are_instances=are_instances)
        if leftover is not None:
            owners[mask] = images_by_key[best]
            leftovers[mask] = leftover

    found = defaultdict(list)
    for mask, name in _class_names(leftovers, owners, are_instances=are_instances).items():
        for image in owners[mask]:
            found[image].append(ClassFile(mask, name))
    return {image: files for image, files in found.items() if not _are_alternatives(files, leftovers)}


def numbered_beside(mask: str, others: Collection[str]) -> Iterator[str]:
    """Yield `a_mask_1`, `a_mask_2` and so on, which hold more of what `a_mask` does."""
    if _words(mask)[-1:] and _words(mask)[-1] in MASK_WORDS:
        for number in range(1, len(others) + 2):
            found = [name for joint in "_-" if (name := f"{mask}{joint}{number}") in others]
            if not found and number > 1:
                return
            yield from found


def _words(text: str) -> Phrase:
    return tuple(WORD.findall(folded(text)))


def _phrases_in(path: str) -> Iterator[Phrase]:
    for part in _PORTAL_ENDING.sub("", path).split("/"):
        words = _words(part)
        for first in range(len(words)):
            for stop in range(first + 1, min(first + _MOST_PHRASE_WORDS, len(words)) + 1):
                yield words[first:stop]


def _identify(image_names: Collection[str], in_masks: set[Phrase]) -> dict[frozenset[Phrase], list[str]]:
    """Group the images by the phrases that their masks must have. Only the halves of a tomogram share those."""
    parts = {name: [_words(undecorated(folded(part))) for part in name.split("/")] for name in image_names}
    in_every_image = set.intersection(*({word for part in own for word in part} for own in parts.values()))
    # Such as `ct` or nnU-Net's `0000`, which say what the image is, and not which.
    idle = {word for word in in_every_image if (word,) not in in_masks} | KIND_WORDS
    phrases = {name: frozenset(_trimmed(part, idle) for part in own) - {()} for name, own in parts.items()}
    tomograms = defaultdict(list)
    for name, own in phrases.items():
        tomograms[own].append(name)
    if len(tomograms) == 1:
        return {own & in_masks: names for own, names in tomograms.items()}

    holders = defaultdict(set)
    for own in tomograms:
        for phrase in own:
            holders[phrase].add(own)
    images_by_key = {}
    for own, names in tomograms.items():
        key = frozenset(phrase for phrase in own & in_masks if len(holders[phrase]) < len(tomograms))
        if key and len(set.intersection(*sorted((holders[phrase] for phrase in key), key=len))) == 1:
            images_by_key[key] = names
    return images_by_key


def _trimmed(words: Phrase, idle: Collection[str]) -> Phrase:
    kept = [position for position, word in enumerate(words) if word not in idle]
    return words[kept[0] : kept[-1] + 1] if kept else ()


def _longest(keys: Sequence[frozenset[Phrase]]) -> frozenset[Phrase] | None:
    """Return the key of the most words, so that TS_1_2 wins over TS_1. None if there is none, or a tie."""
    lengths = [sum(map(len, key)) for key in keys]
    if not keys or lengths.count(max(lengths)) > 1:
        return None
    return keys[lengths.index(max(lengths))]


def _leftover(mask: str, key: frozenset[Phrase], *, are_instances: bool) -> tuple[str, ...] | None:
    """Return what each part of a path has besides the item's name. None if it may be for an item that isn't there."""
    leftover = []
    for part in _PORTAL_ENDING.sub("", mask).split("/"):
        matches = list(WORD.finditer(part))
        words = tuple(folded(match[0]) for match in matches)
        is_kept = [word not in _SAYS_NOTHING for word in words]
        for phrase in key:
            first = next((first for first in range(len(words)) if words[first : first + len(phrase)] == phrase), None)
            if first is None:
                continue
            following = words[first + len(phrase) :]
            if following and following[0].isdigit() and not are_instances:
                return None
            is_kept[first : first + len(phrase)] = [False] * len(phrase)
        leftover.append(_joined(part, matches, is_kept))
    # If nothing ties the files to the only item, a number in their names may be another's.
    if not key and not are_instances and any(word.isdigit() for word in _words(leftover[-1])):
        return None
    return tuple(filter(None, leftover))


def _joined(text: str, matches: Sequence[re.Match[str]], is_kept: Sequence[bool]) -> str:
    """Return the words that are kept, with what stood between them."""
    joined = ""
    for position, match in enumerate(matches):
        if is_kept[position]:
            joined += text[matches[position - 1].end() : match.end()] if joined else match[0]
    return joined


def _class_names(
    leftovers: Mapping[str, tuple[str, ...]], owners: Mapping[str, list[str]], *, are_instances: bool
) -> dict[str, str]:
    """Name each file's class by the parts of its path that not all files have."""
    distinct = set(leftovers.values())
    common = set.intersection(*map(set, distinct)) if distinct else set()
    names = {}
    for mask, parts in leftovers.items():
        # A folder's number, such as the Data Portal's, says less than any name.
        named = [part for part in parts if not part.isdigit()] or parts
        telling = [part for part in named if part not in common]
        names[mask] = "/".join(telling or (named[-1:] if _have_one_name(distinct) else ()))
    if are_instances:
        names = {mask: re.sub(r"[\W_]*\d+$", "", name) for mask, name in names.items()}
    # Names such as hashes, of which no two items share one, tell objects apart and not classes.
    has_digits = any(character.isdigit() for name in names.values() for character in name)
    item_count = len({images[0] for images in owners.values()})
    are_unique = len(set(names.values())) == len(names) and (item_count > 1 or are_instances)
    return dict.fromkeys(names, "") if has_digits and are_unique else names


def _have_one_name(leftovers: Collection[tuple[str, ...]]) -> bool:
    first = next(iter(leftovers))
    words = [part for part in first if not part.isdigit()]
    return all([part for part in parts if not part.isdigit()] == words for parts in leftovers)


def _are_alternatives(files: Sequence[ClassFile], leftovers: Mapping[str, tuple[str, ...]]) -> bool:
    """Tell whether some files each claim to be the whole mask, as `a_mask` and `a_seg` do."""
    if sum(not leftovers[file.mask] for file in files) > 1:
        return True
    return any(_RENDERINGS.intersection(_words(file.name)) for file in files)
