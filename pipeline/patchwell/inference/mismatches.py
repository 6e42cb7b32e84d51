"""Saying how an item differs from the data that a model was trained on."""

import numpy as np

from patchwell.core.messages import some
from patchwell.core.space.geometry import Geometry
from patchwell.core.units import Spacing, convert, spacing_text
from patchwell.stream.preprocessing import Preprocessing

# Voxel sizes within this factor of the training items' count as the same.
_SAME_SIZE = 1.05
_MOST_NAMES_SHOWN = 12

TRANSFORM_NOT_APPLIED = (
    "the training patches went through a `transform`, which `predict` doesn't apply; "
    "if it does more than augment them, do the same at the start of `fn`"
)
CROP_NOT_APPLIED = (
    "the training images were resized by a `crop`, which `predict` doesn't apply, so the model may see another scale; "
    "for a classifier use `images`, and otherwise prepare with `resize`"
)


def voxel_size_mismatch(geometry: Geometry, like: Preprocessing) -> str | None:
    """Return a warning if an item's voxels are finer or coarser than all of the training items'."""
    own = geometry.spacing
    # With a `spacing`, `predict` brings every item to the training patches' voxel size.
    if like.spacing or not (like.voxel_size_range and like.voxel_unit and own and own.unit):
        return None
    sizes = np.array([convert(size, own.unit, like.voxel_unit) for size in own.sizes])
    finest, coarsest = like.voxel_size_range
    if (sizes * _SAME_SIZE >= finest).all() and (sizes / _SAME_SIZE <= coarsest).all():
        return None
    ends = dict.fromkeys(spacing_text(Spacing(end, like.voxel_unit)) for end in (finest, coarsest))
    return (
        f"its voxel size is {spacing_text(own)}, and the model was trained at {' to '.join(ends)}; train on "
        "`patches(spacing=...)` or prepare with `resample`, or correct a wrong header with `spacing`"
    )


def class_mismatch(classes: tuple[str, ...], like: Preprocessing) -> str | None:
    """Return a warning if a prepared item's classes aren't the model's, since scores don't say which they are for."""
    own = classes[1:]
    trained = like.classes[1:]
    if not own or not trained or own == trained:
        return None
    return (
        f"its dataset's classes are {some(own, _MOST_NAMES_SHOWN)}, and the scores will be for the model's, "
        f"{some(trained, _MOST_NAMES_SHOWN)}; give the same `like` to `find_points`"
    )


def channel_order(names: tuple[str, ...] | None, like: Preprocessing) -> tuple[int, ...] | None:
    """Return the positions of an item's channels that put them as in training, or None if names can't tell.

    A channel with a training name, in any letter case, goes where that was. If there are just enough, the others fill
    the gaps in their own order.
    """
    if not names or not like.channel_names:
        return None
    unused = dict(enumerate(map(str.casefold, names)))
    positions: list[int | None] = []
    for wanted in map(str.casefold, like.channel_names):
        position = next((position for position, name in unused.items() if name == wanted), None)
        positions.append(position)
        if position is not None:
            del unused[position]
    if positions.count(None) not in (0, len(unused)):
        return None
    others = iter(unused)
    return tuple(next(others) if position is None else position for position in positions)


def channel_mismatch(names: tuple[str, ...] | None, like: Preprocessing) -> str | None:
    """Return a warning if an item's channels, as the model gets them, have other names than in training."""
    trained = like.channel_names
    if not names or not trained or list(map(str.casefold, names)) == list(map(str.casefold, trained)):
        return None
    return (
        f"its channels {some(names, _MOST_NAMES_SHOWN)} are taken for the training data's "
        f"{some(trained, _MOST_NAMES_SHOWN)}; list its own in that order with `channels`"
    )
