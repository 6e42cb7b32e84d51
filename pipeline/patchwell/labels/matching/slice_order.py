"""Putting the slices of a mask or a paired image in the order of its item's, where no affine gives that order."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from patchwell.core.diagnostics import Diagnostics
from patchwell.formats.arrays.views import Chosen, Stacked, leaves
from patchwell.formats.header import UnreadableError
from patchwell.formats.registry import without_suffix
from patchwell.labels.array_annotations import KIND_WORDS
from patchwell.labels.matching.names import letters_and_numbers
from patchwell.sources.source import Source
from patchwell.sources.stacks.slices import group_by_number

_BY_RANK = (
    "the slices of its mask or paired image are numbered otherwise than its own, so both were taken in the order of "
    "their numbers; slice_order=position takes its own as they lie, and slice_order=number accepts this"
)
_BY_POSITION = (
    "its slices are sorted by position, which isn't the order of their numbers, and its mask or paired image has no "
    "affine; that was taken to go by position too, so if it goes by number, pass slice_order=number"
)


def in_slice_order(image: Source, partner: Source, slice_order: str | None, diagnostics: Diagnostics) -> Source:
    """Return a partner of the item's shape with each slice where the item has that of its name or number.

    Raises:
        UnreadableError: Both have a file a slice, and these are of different slices.
    """
    if image.native.ndim == 2:
        return partner
    files = _slice_files(image)
    own_files = _slice_files(partner)
    positions = _matching(list(map(_bare_name, files)), list(map(_bare_name, own_files)))
    if positions is None and slice_order != "position":
        positions = _by_numbers(image, files, own_files, slice_order, diagnostics)
    if positions is None or positions == sorted(positions):
        return partner
    return replace(partner, array=Chosen(partner.array, partner.axes.index("z"), tuple(positions)))


def _by_numbers(
    image: Source, files: Sequence[str], own_files: Sequence[str], slice_order: str | None, diagnostics: Diagnostics
) -> list[int] | None:
    file_numbers = _numbers(files)
    stated_numbers = image.traits.slice_numbers if image.axes[0] == "z" else ()
    own_numbers = _numbers(own_files)
    for numbers in (file_numbers, stated_numbers):
        if positions := _matching(numbers, own_numbers):
            return positions

    ranks: list[int] = np.argsort(np.argsort(stated_numbers or file_numbers)).tolist()
    if not ranks or slice_order == "number":
        return ranks or None
    if not own_numbers:
        if ranks != sorted(ranks):
            diagnostics.warn(_BY_POSITION, about=[image.array_id])
        return None
    # Counting from 0 or 1 is what a program does that exports a whole stack. Other numbers name certain slices.
    if min(own_numbers) > 1 and min(file_numbers or stated_numbers) <= max(own_numbers):
        raise UnreadableError(
            f"has the slices {own_files[0]} to {own_files[-1]}, which are not its own; "
            "slice_order=number pairs them in order all the same"
        )
    diagnostics.warn(_BY_RANK, about=[image.array_id])
    return ranks


def _slice_files(source: Source) -> tuple[str, ...]:
    """Name the file of each slice. It is empty unless each has its own."""
    stack = next(leaves(source.array, Stacked), None)
    axes = source.axes
    if stack and axes[0] == "c":
        first = stack.layers[0]
        stack = first if isinstance(first, Stacked) else None
        axes = axes[1:]
    if stack and axes[0] == "z" and len(set(stack.files)) == len(stack.files):
        return stack.files
    return ()


def _bare_name(file: str) -> tuple[str, ...]:
    """Split a name into words and numbers, without leading zeros and words such as `mask`."""
    pieces = letters_and_numbers(without_suffix(file))
    return tuple(piece for piece in pieces if piece not in KIND_WORDS and piece != "dcm")


def _numbers(files: Sequence[str]) -> list[int]:
    """Return the number that counts slices in each name. It is empty if they have no such number."""
    try:
        groups = group_by_number(files)
    except UnreadableError:
        return []
    if len(groups) != 1 or len(set(groups[0].numbers)) != len(files):
        return []
    number_of = dict(zip(groups[0].files, groups[0].numbers, strict=True))
    return [number_of[file] for file in files]


def _matching(keys: Sequence[Hashable], own_keys: Sequence[Hashable]) -> list[int] | None:
    """Return where each of `keys` is among `own_keys`, if both have the same ones, each once."""
    position_of = {key: position for position, key in enumerate(own_keys)}
    if not keys or len(position_of) != len(keys) or position_of.keys() != set(keys):
        return None
    return [position_of[key] for key in keys]
