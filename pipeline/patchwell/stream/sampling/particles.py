"""Taking each point once, in the middle of its patch."""

from dataclasses import dataclass

import numpy as np

from patchwell.core.arrays import Booleans, Floats, Integers
from patchwell.core.space.points import Rotations, nearest_voxels
from patchwell.errors import OptionError
from patchwell.stream.sampling.rng import SampleRng
from patchwell.stream.sampling.samplers import Locations, Order, ParticleDraw
from patchwell.stream.selecting.selection import Selection


@dataclass(frozen=True, eq=False)
class ParticleTable:
    """A selection's points, item after item and in their lists' order."""

    items: Integers
    coords: Floats
    classes: Integers
    # None if nothing needs them.
    rotations: Rotations | None

    @classmethod
    def of(cls, selection: Selection, usable: Booleans, needs_rotations: bool) -> "ParticleTable":
        """Raises `OptionError` if there is no point, or one lacks the rotation that is needed."""
        version = selection.version
        if not (version.has_points[selection.rows] & usable).any():
            raise OptionError(f"{version.root}: `particles` needs points; prepare the dataset with `points`")
        points = version.all_points.take(selection.rows)
        if not usable[points.owners].any():
            raise OptionError(f"{version.root}: `particles` needs points, and these items' pick lists are empty")
        coords = points.coords.astype(np.float64)
        if selection.respacing:
            coords /= selection.respacing.steps[points.owners]
        rotations = _rotations(selection, points.lengths) if needs_rotations else None
        return cls(points.owners.astype(np.int64), coords, points.classes.astype(np.int64), rotations)


def _rotations(selection: Selection, lengths: Integers) -> Rotations:
    found = []
    lacking = np.zeros(len(lengths), bool)
    for item in np.flatnonzero(lengths).tolist():
        points = selection.version.points(int(selection.rows[item]))
        assert points is not None
        if points.rotations is None or np.isnan(points.rotations).any():
            lacking[item] = True
        else:
            found.append(points.rotations)
    if lacking.any():
        raise OptionError(
            f"{selection.version.root}: align=True and keys=['rotation'] need every point's rotation, and some of "
            f"{selection.names(lacking)} have none; prepare the dataset with picks that have angles"
        )
    return np.concatenate(found)


@dataclass(frozen=True, eq=False)
class ParticleSampler:
    """Puts each point's nearest voxel at `size // 2`, which is where cryo-EM programs have a box's centre."""

    order: Order
    table: ParticleTable
    size: tuple[int, ...]
    align: bool

    @property
    def length(self) -> int:
        return self.order.length

    def place(self, rng: SampleRng) -> Locations:
        numbers, valid = self.order.at(rng)
        table = self.table
        coords = table.coords[numbers]
        rotations = None if table.rotations is None else table.rotations[numbers].astype(np.float64)
        return Locations(
            items=table.items[numbers],
            origins=nearest_voxels(coords) - np.array(self.size) // 2,
            valid=valid,
            anchors=coords,
            particles=ParticleDraw(numbers, table.classes[numbers], rotations, self.align),
        )
