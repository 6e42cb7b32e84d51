"""Running a model over an item of any size, window by window.

The windows are taken in layers along the item's first axis, which is z for a volume and y for an image. If the
scores go back to the file's grid, the layers follow the file's first axis. Only one layer's sums are kept, and scores
are passed on as soon as no further window reaches them.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from patchwell.core.arguments import Sides, flag, per_axis, whole_number
from patchwell.core.messages import dimensions, shown, warn
from patchwell.core.space.geometry import Geometry
from patchwell.core.space.grid import Grid
from patchwell.core.space.placement import Placement
from patchwell.errors import OptionError
from patchwell.formats.registry import writer_for
from patchwell.fs.failures import writing
from patchwell.fs.paths import StrPath, located
from patchwell.inference.image_files import NewFile
from patchwell.inference.mismatches import (
    CROP_NOT_APPLIED,
    TRANSFORM_NOT_APPLIED,
    channel_mismatch,
    class_mismatch,
    voxel_size_mismatch,
)
from patchwell.inference.saved_scores import write_prediction
from patchwell.inference.score_slabs import ScoreSlab, as_classes, integer_range_of, peeked, to_array, with_boxes
from patchwell.inference.way_back import WayBack
from patchwell.inference.windowing.blending import Blender
from patchwell.inference.windowing.models import Ensemble, Model
from patchwell.inference.windowing.respaced_reader import RespacedReader
from patchwell.inference.windowing.slice_reader import SliceReader
from patchwell.inference.windowing.windows import Windows
from patchwell.stream.items.base_item import BaseItem, reader_of
from patchwell.stream.items.item_reader import ItemReader, PreparedReader
from patchwell.stream.loading.buffer_pool import check_fits
from patchwell.stream.preprocessing import Preprocessing, normaliser_of, preprocessing_from


def predict(
    item: BaseItem,
    fn: Model | Sequence[Model],
    *,
    size: Sides | None = None,
    overlap: float | Sides = 0.25,
    batch_size: int = 4,
    channels_last: bool = False,
    like: Any = None,
    to_source: bool | None = None,
    output: StrPath | None = None,
    mirror: str | None = None,
    argmax: bool = False,
    overwrite: bool = False,
) -> Any:
    """Run a model over overlapping windows of an item, and blend its scores into one array.

    The windows are normalised as the training patches were. Where they overlap, each counts most at its middle. If
    the patches had a `spacing`, the windows have it too, and the scores are brought back to the item's grid. If
    they were `slices`, the windows are 2D, and the model is run on every slice with its neighbours.

    Args:
        item: One item of a dataset or of a scan.
        fn: The model. It takes a float32 NumPy batch of (n, C, *size), and returns scores of (n, K, *size), or of
            (n, *size) if there is one score a voxel. Scores that are coarser by a whole factor are interpolated. The
            scores of a list of functions are averaged. Each is called on the caller's thread.
        size: The size of a window. The default is the training patches' size.
        overlap: How much neighbouring windows share. A float is a fraction of each side, and integers are voxels.
        batch_size: The most windows that `fn` gets at once.
        channels_last: Whether C and K are the last axes, for `fn` and in the returned array.
        like: For a prepared item, the patches that the model was trained on, their `preprocessing`, or its file.
            The default is what `patches` does by default. A scanned item has the `like` of its scan.
        to_source: Whether to map the scores back to the file's own grid, undoing any `resize`, `resample`,
            `orient` or `crop`. Where the item was cropped, every score is 0. By default they are mapped back only if
            `output` names a file.
        output: A `.nii`, `.nii.gz`, `.mrc`, `.tif`, `.ome.tif` or `.nrrd` file to write, which overlays the source. Any
            other name is a new folder for an OME-Zarr image. Memory then doesn't grow with the item's depth.
        mirror: Axes such as `"zyx"`. The scores are averaged over all the mirror images along them.
        argmax: Whether to give the number of each voxel's highest score. The scores are then never held whole.
        overwrite: Whether `output` may replace a file, or a local folder that `predict` wrote, once the new one is
            whole. No other folder is replaced.

    Returns:
        A float32 array of (K, *shape), or of (*shape, K) with `channels_last`. With `argmax` it has the item's shape,
        and the smallest unsigned type that holds the classes. For a file as `output`, that file's path. For a folder, a
        `zarr.Array` of (K, *shape), or of (1, *shape) with `argmax`.

    Raises:
        OptionError: An argument is wrong, `like` doesn't suit the item, `output` exists already or its format can't
            hold the scores, or `fn` returns the wrong shape or integers.
        SourceError: A scanned item's file can't be read.
        DatasetError: A prepared item can't be read, or `output` can't be written.

    Example:
        >>> scores = pw.predict(dataset["TS_01"], [model_a, model_b], like=patches, mirror="zyx")
        >>> pw.predict(pw.scan("ct.nii.gz", like=patches)[0], model_a, argmax=True, output="organs.nii.gz")
    """
    if not isinstance(item, BaseItem):
        raise OptionError(f"predict takes one item of a dataset or of a scan, not {type(item).__name__}")
    reader = reader_of(item)
    ndim = reader.geometry.ndim
    preprocessing = reader.preprocessing(None if like is None else preprocessing_from(like))
    context = preprocessing.context
    model_ndim = ndim if context is None else 2
    if size is None:
        size = (preprocessing.size or reader.geometry.shape)[-model_ndim:]
    window = per_axis("size", size, model_ndim)
    check_fits("a window of this `size`", (reader.geometry.channels, *window))
    one_plane = (1,) * (ndim - model_ndim)
    grid = Grid(one_plane + window, one_plane + _stride(window, overlap))
    batch_size = whole_number("batch_size", batch_size, least=1)
    ensemble = Ensemble(fn, mirror, window, flag("channels_last", channels_last), reader.id)
    argmax = flag("argmax", argmax)
    place = None if output is None else located(output)
    overwrite = flag("overwrite", overwrite)
    file = None
    if place and writer_for(place.name):
        file = NewFile.checked(place, overwrite, cure="choose a new name, or pass overwrite=True")
    to_source = file is not None if to_source is None else flag("to_source", to_source)
    _warn_of_mismatches(reader, preprocessing)

    served: ItemReader | RespacedReader = reader
    if preprocessing.spacing:
        served = RespacedReader(reader, preprocessing.spacing, to_file=to_source)
    geometry = served.geometry
    placement = served.placement
    way_back = WayBack.of(geometry, served.source_grid) if to_source or preprocessing.spacing else None
    windows = Windows(geometry, grid, way_back.order, way_back.mirrored) if way_back else Windows(geometry, grid)
    if way_back:
        geometry = way_back.geometry
        placement = placement.of_grid(way_back.to_item)

    fed = SliceReader(served, context) if context else served
    with (
        closing(windows.batches(fed, normaliser_of(preprocessing), batch_size)) as batches,
        closing(Blender(windows, ensemble, ndim)) as blender,
    ):
        keeps_scores = place is None and not argmax
        if keeps_scores and not (way_back or channels_last):
            return blender.whole(batches)
        channels, _, blended = peeked(blender.slabs(batches, may_use_file=not keeps_scores))
        if argmax:
            _check_for_argmax(channels, preprocessing, reader.id)
        slabs = _finished(blended, way_back, argmax)
        if file:
            return _write_file(file, slabs, geometry, placement)
        if place:
            return write_prediction(
                place, slabs, geometry=geometry, placement=placement, name=reader.id, overwrite=overwrite
            )
        if argmax:
            return to_array(slabs, geometry, channels_last=False)[0]
        return to_array(slabs, geometry, channels_last)


def _warn_of_mismatches(reader: ItemReader, preprocessing: Preprocessing) -> None:
    if preprocessing.has_transform:
        warn(f"{reader.id}: {TRANSFORM_NOT_APPLIED}")
    if preprocessing.resized_crop and preprocessing.size not in (None, reader.geometry.shape):
        warn(f"{reader.id}: {CROP_NOT_APPLIED}")
    # A scan has said the rest of all its items at once.
    if not isinstance(reader, PreparedReader):
        return
    sizes = voxel_size_mismatch(reader.geometry, preprocessing)
    names = channel_mismatch(reader.channel_names, preprocessing)
    classes = class_mismatch(reader.selection.version.classes, preprocessing)
    for mismatch in filter(None, (sizes, names, classes)):
        warn(f"{reader.id}: {mismatch}")


def _check_for_argmax(channels: int, preprocessing: Preprocessing, item_id: str) -> None:
    if channels == 1:
        raise OptionError("`argmax` needs several scores a voxel, and fn returns one; return the background's too")
    if channels == len(preprocessing.classes) - 1:
        warn(
            f"{item_id}: fn returns {channels} scores a voxel for as many classes, so the numbers that `argmax` gives "
            "aren't their ids; return the background's score first"
        )


def _finished(slabs: Iterator[ScoreSlab], way_back: WayBack | None, argmax: bool) -> Iterator[NDArray[Any]]:
    """Yield blended scores on the grid and in the form that were asked for."""
    if way_back:
        yield from way_back.follow(slabs, argmax)
    else:
        yield from as_classes(slabs) if argmax else slabs


def _write_file(file: NewFile, slabs: Iterator[NDArray[Any]], geometry: Geometry, placement: Placement) -> Path:
    channels, dtype, slabs = peeked(slabs)
    with writing(file.path):
        file.path.parent.mkdir(parents=True, exist_ok=True)
    bands = with_boxes(slabs, geometry.ndim)
    file.write(bands, replace(geometry, channels=channels), placement, integer_range_of(dtype))
    return file.path


def _stride(size: tuple[int, ...], overlap: Any) -> tuple[int, ...]:
    """Return the distance between windows that share `overlap`, which is a fraction or a number of voxels."""
    if isinstance(overlap, Real) and not isinstance(overlap, Integral):
        fraction = float(overlap)
        if 0 <= fraction < 1:
            return tuple(side - int(side * fraction) for side in size)
    else:
        shared = per_axis("overlap", overlap, len(size), positive=False)
        stride = tuple(side - voxels for side, voxels in zip(size, shared, strict=True))
        if min(shared) >= 0 and min(stride) > 0:
            return stride
    raise OptionError(
        f"overlap={shown(overlap)}: expected a share from 0 to below 1, or fewer voxels than {dimensions(size)}"
    )
