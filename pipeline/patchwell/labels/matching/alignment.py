"""Laying a mask or a paired image on its item's voxels, by all that the two say of where they lie."""

from dataclasses import replace

import numpy as np

from patchwell.config.options import Options
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.kinds import Kind
from patchwell.core.messages import dimensions
from patchwell.core.space.transform import Transform
from patchwell.errors import SourceError
from patchwell.formats import mrc, picture
from patchwell.formats.header import UnreadableError, shared
from patchwell.formats.medical import analyze, nifti
from patchwell.formats.tiff import series as tiff
from patchwell.labels.array_annotations import ARRAY_READINGS
from patchwell.labels.masks.layers import Layered, layers_of, with_layers
from patchwell.labels.matching.frames import exact_turn, share_within, to_partner
from patchwell.labels.matching.slice_order import in_slice_order
from patchwell.sources.grids.placing import placed
from patchwell.sources.source import Source

_IDENTITY = Transform.identity()
_ROWS_FROM_THE_TOP = (*tiff.SUFFIXES, *picture.SUFFIXES)
# Headers are rounded, so a mask that lies in its item may seem to stick out by a little.
_NEARLY_ALL = 0.999

_WAS_TURNED = "its mask or paired image was stored in another orientation, and was turned to match"
_LIES_ELSEWHERE = "its {} lies elsewhere by its header, but has the same shape, so they were paired voxel by voxel"
_ROWS_MAY_DIFFER = (
    "of it and its mask, one is MRC and the other TIFF or pictures, and their rows were taken to be in the same order; "
    "Fiji and IMOD may reverse them, which flip_masks=y undoes, and flip_masks='' accepts them"
)
_ONE_AFFINE = (
    "of it and its mask, only one has an affine, so they were paired voxel by voxel; "
    "`flip_masks` mirrors the masks, and flip_masks='' accepts them"
)
_SIDES_MAY_DIFFER = (
    "of it and its mask, one is Analyze, whose x was taken to run from right to left as in SPM, and the mask was laid "
    "by that; if it lies mirrored, `flip_masks` undoes it, and flip_masks='' accepts it"
)


def laid_on(image: Source, as_stored: Source, kind: Kind, options: Options, diagnostics: Diagnostics) -> Source:
    """Put a partner, or each of its layers, on its image's grid. Raises `SourceError` if it doesn't fit there."""
    if isinstance(as_stored.array, Layered):
        layers = [
            replace(layer, source=laid_on(image, layer.source, kind, options, diagnostics))
            for layer in layers_of(as_stored)
        ]
        return with_layers(image, as_stored, layers)
    _warn_of_header(as_stored, kind, diagnostics)
    try:
        partner = _aligned(image, _on_level_of(image, as_stored, kind), diagnostics, kind, options)
    except UnreadableError as error:
        raise SourceError(
            f"{image.file.path}: it is {dimensions(image.native.shape)}, "
            f"but its {kind.noun} {as_stored.file.path} {error}"
        ) from None
    return _on_grid_of(image, partner)


def _warn_of_header(partner: Source, kind: Kind, diagnostics: Diagnostics) -> None:
    """Pass on what a partner's own header gave cause to say, as far as it concerns one of its kind."""
    irrelevant = ARRAY_READINGS[kind].irrelevant_warnings
    for warning in partner.warnings:
        if not any(phrase in warning for phrase in irrelevant):
            diagnostics.warn(warning, about=[f"{kind.noun} {partner.array_id}"])


def _on_level_of(image: Source, partner: Source, kind: Kind) -> Source:
    """Show a mask that has its item's full resolution on the coarser level at which the item is read."""
    level = image.traits.level
    if level is None or partner.native.extent != level.full_shape or level.full_shape == image.native.extent:
        return partner
    if not kind.holds_class_ids:
        raise UnreadableError("has no level of that shape; use `resample` in place of `level`")
    return _on_grid_of(image, placed(partner, image.native.extent, level.to_full))


def _on_grid_of(image: Source, partner: Source) -> Source:
    """Give a partner its image's spacing and place in the world. `alike` later gives it its image's resampler."""
    native = shared(replace(partner.native, spacing=image.native.spacing))
    traits = image.traits
    if traits.padding != partner.traits.padding:
        traits = replace(traits, padding=partner.traits.padding)
    return replace(partner, native=native, traits=traits)


def _aligned(image: Source, partner: Source, diagnostics: Diagnostics, kind: Kind, options: Options) -> Source:
    """Return `partner` on the item's native grid, and warn of whatever that took or assumed.

    One that has the item's voxels in another order is turned. A mask of another shape is placed by its header. One of
    the same shape is paired voxel by voxel wherever its header puts it, unless `options` trust that.

    Raises:
        UnreadableError: It can't be laid on the item. The cause is worded to follow "its mask PATH".
    """
    mapping = to_partner(image, partner, spacing_is_given=bool(options.spacing))
    turn = exact_turn(image, partner, mapping) if mapping else None
    has_same_shape = image.native.shape == partner.native.shape
    is_mask = kind.holds_class_ids
    if turn == _IDENTITY:
        pass
    elif turn:
        # Converters from DICOM reverse the rows, so a mask drawn on their output is upside down.
        diagnostics.warn(_WAS_TURNED, about=[image.array_id])
        _warn_of_assumed_sides(image, partner, diagnostics, kind, options)
        partner = partner.reoriented(turn)
    elif mapping and is_mask and (options.trust_headers or not has_same_shape):
        _warn_of_assumed_sides(image, partner, diagnostics, kind, options)
        partner = _placed(image, partner, mapping, diagnostics, is_trusted=options.trust_headers)
    elif not has_same_shape:
        raise UnreadableError(f"is {dimensions(partner.native.shape)}")
    elif mapping:
        cure = "; `trust_headers` places it by its header" if is_mask else ""
        diagnostics.warn(_LIES_ELSEWHERE.format(kind.noun) + cure, about=[image.array_id])
    else:
        if is_mask and options.flip_masks is None:
            _warn_of_unknown_order(image, partner, diagnostics)
        partner = in_slice_order(image, partner, options.slice_order, diagnostics)
    return _flipped(partner, options.flip_masks) if is_mask and options.flip_masks else partner


def sections_are_reversed(first: Source, last: Source, partner_first: Source, partner_last: Source) -> bool:
    """Tell whether the sections that `axes` cuts from two volumes run in opposite directions between the same ends."""
    if first.native.ndim == 3 or first.to_world == last.to_world:
        return False
    for image, partner in ((first, partner_last), (last, partner_first)):
        mapping = to_partner(image, partner, spacing_is_given=True)
        if mapping is None or abs(mapping.shifts[0]) >= 0.5:
            return False
    return True


def _placed(image: Source, mask: Source, mapping: Transform, diagnostics: Diagnostics, *, is_trusted: bool) -> Source:
    extent = image.native.extent
    own_extent = mask.native.extent
    own_shape = dimensions(mask.native.shape)
    if mapping == _IDENTITY and sorted(extent) == sorted(own_extent) and not is_trusted:
        raise UnreadableError(
            f"is {own_shape} with the same affine, as if saved with its axes swapped; `trust_headers` cuts it to fit"
        )
    share_on_item = share_within(mapping.inverse(), own_extent, extent)
    # One image crosses another in no more than a line, unless they are parallel.
    is_slanted = image.native.ndim == 2 and (abs(mapping.matrix[0, 1:3]) @ extent[1:] + abs(mapping.shifts[0])) >= 0.5
    if not share_on_item or is_slanted:
        raise UnreadableError(f"is {own_shape}, and its header puts it outside; is it the mask of another scan?")

    steps = []
    is_on_voxels = np.allclose(mapping.matrix, mapping.matrix.round(), atol=0.01) and not image.traits.slice_depths
    if not is_on_voxels or (abs(mapping.matrix[:3, :3].round()).sum(axis=0) != 1).any():
        steps.append("resampled")
    if share_on_item < _NEARLY_ALL:
        steps.append("cut")
    if share_within(mapping, extent, own_extent) < _NEARLY_ALL:
        if mask.native.channels > 1 and not is_trusted:
            raise UnreadableError(
                f"is {own_shape} with {mask.native.channels} channels, and padding would leave a background channel "
                "empty; save it as class numbers, or pass `trust_headers` if no channel is the background"
            )
        steps.append("padded with background")
    done = " and ".join(steps) or "resampled"
    diagnostics.warn(f"its mask lies on another grid, and was {done} as the headers say", about=[image.array_id])
    return placed(mask, extent, mapping, image.traits.slice_depths)


def _warn_of_unknown_order(image: Source, mask: Source, diagnostics: Diagnostics) -> None:
    """Warn where programs are known to differ in which way round they save a mask of one format for another."""
    names = [source.file.relative.lower() for source in (image, mask)]
    if bool(image.traits.to_world) != bool(mask.traits.to_world):
        if any(name.endswith(nifti.SUFFIXES) for name in names):
            diagnostics.warn(_ONE_AFFINE, about=[image.array_id])
        return
    if any(name.endswith(mrc.SUFFIXES) for name in names) and any(name.endswith(_ROWS_FROM_THE_TOP) for name in names):
        diagnostics.warn(_ROWS_MAY_DIFFER, about=[image.array_id])


def _warn_of_assumed_sides(image: Source, mask: Source, diagnostics: Diagnostics, kind: Kind, options: Options) -> None:
    """Warn if a mask is moved by an affine that is only a convention. Two Analyze files share it, so it cancels."""
    only_one_is_assumed = (analyze.SIDES_ASSUMED in image.warnings) != (analyze.SIDES_ASSUMED in mask.warnings)
    if only_one_is_assumed and kind.holds_class_ids and options.flip_masks is None:
        diagnostics.warn(_SIDES_MAY_DIFFER, about=[image.array_id])


def _flipped(mask: Source, axes: str) -> Source:
    if "z" in axes and mask.native.ndim == 2:
        raise UnreadableError(f"is 2D, which flip_masks={axes} doesn't suit")
    extent = mask.native.extent
    return placed(mask, extent, Transform.reorienting((0, 1, 2), [axis in axes for axis in "zyx"], extent))
