"""A prediction on disk: an OME-Zarr image with a channel for each score."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchwell.core.arrays import Floats
from patchwell.core.messages import as_typed
from patchwell.core.space.geometry import Geometry, triple
from patchwell.core.space.placement import Placement, terms_as_fields, terms_from_fields
from patchwell.core.space.transform import Transform
from patchwell.core.units import Spacing, unit_named
from patchwell.errors import DatasetError, OptionError
from patchwell.fs import files
from patchwell.fs.failures import reading, writing
from patchwell.fs.paths import Location, is_local
from patchwell.inference.score_slabs import PlaneReader, ScoreSlab
from patchwell.store.parts.ome import LEVEL, display_attributes, image_attributes
from patchwell.store.records import METADATA, write_group
from patchwell.store.root import is_dataset

# The shape of a chunk, by the number of dimensions.
_CHUNKS = {3: (16, 256, 256), 2: (512, 512)}
# A layer of chunks is held in memory, so chunks are made thinner if it would have more values than this.
_MOST_LAYER_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class SavedPrediction:
    """What `predict` wrote to its `output`.

    Attributes:
        array: The scores, as a zarr array of (K, *shape).
        geometry: Their shape and spacing, with K as the channels.
        placement: Where they lie.
    """

    array: Any
    geometry: Geometry
    placement: Placement


def write_prediction(
    folder: Location,
    slabs: Iterator[ScoreSlab],
    *,
    geometry: Geometry,
    placement: Placement,
    name: str,
    overwrite: bool,
) -> Any:
    """Write scores to a folder, and return their zarr array.

    With `overwrite`, they replace an earlier prediction once they are whole. A failure leaves what was there before.

    Raises:
        OptionError: Something is there that may not be replaced.
        DatasetError: It can't be written.
    """
    import zarr

    write = partial(_write_image, slabs=slabs, geometry=geometry, placement=placement, name=name)
    is_taken = files.children(folder) or (files.size_of(folder) and not folder.is_dir())
    if not is_taken:
        write(folder)
    elif not (is_local(folder) and _holds_only_a_prediction(folder)):
        raise OptionError(
            f"{folder}: it is there already; choose a new `output`, since only a local prediction can be replaced"
        )
    elif overwrite:
        _replace(folder.resolve(), write)
    else:
        raise OptionError(f"{folder}: it is there already; choose a new `output`, or pass overwrite=True")
    return zarr.open_array(_array_store(folder), mode="r")


def _holds_only_a_prediction(folder: Path) -> bool:
    if set(files.children(folder)) != {METADATA, LEVEL}:
        return False
    try:
        read_prediction(folder)
    except (DatasetError, OptionError):
        return False
    return True


def _replace(folder: Path, write: Callable[[Path], None]) -> None:
    """Write a new folder beside this one, and then swap the two."""
    with ExitStack() as stack:
        with writing(folder):
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix=".patchwell-", dir=folder.parent)))
        write(scratch / "new")
        with writing(folder):
            earlier = folder.rename(scratch / "earlier")
            try:
                (scratch / "new").rename(folder)
            except BaseException:
                earlier.rename(folder)
                raise


def _write_image(
    folder: Location, *, slabs: Iterator[ScoreSlab], geometry: Geometry, placement: Placement, name: str
) -> None:
    """The metadata is written last, so an unfinished folder is never taken for a prediction. A failure removes it."""
    planes = PlaneReader(slabs, geometry.ndim)
    # The array says this itself, since `predict` returns it without its group.
    origin = {"item": name, "to_source": placement.to_source.matrix.tolist()}
    try:
        low, high = _write_scores(folder, planes, geometry, origin)
        # A viewer shows the whole range, and not percentiles, since a class that is rare is the one to see.
        display_levels = np.nan_to_num(np.column_stack([low, low, high, high]), posinf=0, neginf=0)
        ome = image_attributes(name, geometry.spacing, geometry.ndim, has_channels=True)
        ome |= display_attributes(display_levels, geometry.shape)
        record = {
            "affine": placement.to_world.nifti.tolist() if placement.to_world else None,
            "to_source": placement.to_source.matrix.tolist(),
            **terms_as_fields(placement.terms),
            "has_spacing": geometry.spacing is not None,
        }
        write_group(folder, {"ome": ome, "patchwell": {"prediction": record}})
    except BaseException:
        with suppress(DatasetError):
            files.remove(folder)
        raise


def _array_store(folder: Location) -> Path | str:
    """Return the array's place as zarr takes it. In a text, it would read `::` as a chain of URLs."""
    place = folder / LEVEL
    return place if is_local(place) else str(place)


def _write_scores(
    folder: Location, planes: PlaneReader, geometry: Geometry, origin: dict[str, Any]
) -> tuple[Floats, Floats]:
    """Write the array a layer of chunks at a time, and return each channel's least and greatest finite score."""
    import zarr

    shape = geometry.shape
    channels = planes.channels
    chunk = list(map(min, _CHUNKS[geometry.ndim], shape))
    while chunk[0] > 1 and channels * chunk[0] * math.prod(shape[1:]) > _MOST_LAYER_VALUES:
        chunk[0] //= 2
    with writing(folder):
        array = zarr.create_array(
            _array_store(folder),
            shape=(channels, *shape),
            dtype=planes.dtype,
            chunks=(1, *chunk),
            dimension_names=["c", *"zyx"[-geometry.ndim :]],
            attributes={"patchwell": origin},
        )

    low = np.full(channels, np.inf)
    high = np.full(channels, -np.inf)
    for start in range(0, shape[0], chunk[0]):
        stop = min(start + chunk[0], shape[0])
        # This runs the model, whose own errors mustn't be reported as a failure to write.
        scores = planes.take(start, stop).reshape(channels, -1)
        ends = np.array(list(map(_finite_range, scores)))
        low = np.minimum(low, ends[:, 0])
        high = np.maximum(high, ends[:, 1])
        with writing(folder):
            array[:, start:stop] = scores.reshape(channels, -1, *shape[1:])
    return low, high


def _finite_range(values: NDArray[Any]) -> tuple[float, float]:
    low = float(values.min())
    high = float(values.max())
    if math.isfinite(high - low):
        return low, high
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))


def read_prediction(folder: Location) -> SavedPrediction:
    """Open what `write_prediction` wrote.

    Raises:
        OptionError: The folder is a dataset.
        DatasetError: It is no finished prediction, or can't be read.
    """
    import zarr

    if is_dataset(folder):
        raise OptionError(f"{folder}: it is a dataset, so name the item too, with {as_typed('item')}")
    with reading(folder):
        attributes = {}
        if files.size_of(folder / METADATA):
            attributes = json.loads(files.read_file(folder / METADATA)).get("attributes", {})
        record = attributes.get("patchwell", {}).get("prediction")
        if not record:
            raise DatasetError(f"{folder}: it is not the `output` of a finished `predict`")

        array = zarr.open_array(_array_store(folder), mode="r")
        channels, *shape = array.shape
        spacing = _spacing_in(attributes["ome"]) if record["has_spacing"] else None
        to_world = None
        if record["affine"] and np.isfinite(record["affine"]).all():
            to_world = Transform.from_nifti(record["affine"])
        to_source = Transform.from_matrix(record.get("to_source", np.eye(4)))
        placement = Placement(to_source, to_world, terms_from_fields(record.get))
        return SavedPrediction(array, Geometry(triple(shape), len(shape), channels, spacing), placement)


def origin_of(scores: Any) -> tuple[str, Transform] | None:
    """Return the item that a saved array was predicted for, and the map from its voxels to that item's file's.

    It is None for any array that `write_prediction` didn't write.
    """
    origin = getattr(scores, "attrs", {}).get("patchwell")
    return (origin["item"], Transform.from_matrix(origin["to_source"])) if origin else None


def _spacing_in(ome: dict[str, Any]) -> Spacing:
    image = ome["multiscales"][0]
    _, *sizes = image["datasets"][0]["coordinateTransformations"][0]["scale"]
    return Spacing(tuple(sizes), unit_named(image["axes"][-1].get("unit", "")))
