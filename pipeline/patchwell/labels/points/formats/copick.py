"""Points in JSON: copick's picks, and the CryoET Data Portal's annotations."""

import math
import re
import sys
from array import array
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats
from patchwell.core.units import VOXEL, unit_named
from patchwell.errors import SourceError
from patchwell.fs.paths import Location
from patchwell.labels.points.other_columns import MOST_COLUMNS, typed
from patchwell.labels.points.point_list import COST_A_POINT, NoPointsError, PointList, PointOptions
from patchwell.labels.points.rotations import from_xyz
from patchwell.labels.tables.large_files import TextFile, parse_json

# The Portal names a file after its class, as in 100-ribosome-1.0_orientedpoint.
_PORTAL_NAME = re.compile(r"(?i)(?:[0-9]+-)?(.+?)-[0-9.]+_(?:oriented)?point")
_ABSURD = 1e30


def read_copick(path: Location, options: PointOptions) -> PointList:
    """Read a copick pick list, which holds one class of one run."""
    document = parse_json(TextFile(path, options.memory).json_text(), path)
    if not isinstance(document, dict) or "pickable_object_name" not in document:
        raise NoPointsError("it is not a copick pick list: it has no pickable_object_name")
    for key in ("pickable_object_name", "run_name", "unit"):
        if isinstance(document.get(key), list | dict):
            raise SourceError(f"{path}: its {key} must be one name")
    points = document.get("points") or []
    unit = unit_named(str(document.get("unit") or "angstrom"))
    if unit is None or not isinstance(points, list):
        raise SourceError(f"{path}: a pick list has a list of points, and a unit such as angstrom")
    poses = _Poses("transformation_", side=4)
    for number, point in enumerate(points, 1):
        poses.add(point, f"{path}, point {number}")
    listed = poses.as_list(path, unit)
    # copick itself goes by the folder, which stays right when a run is renamed.
    run = path.parent.parent.name if path.parent.name == "Picks" else document.get("run_name")
    items = [str(run)] * len(listed.coords) if run else None
    return replace(listed, items=items, classes=[str(document["pickable_object_name"])] * len(listed.coords))


def read_ndjson(path: Location, options: PointOptions) -> PointList:
    """Read one of the Portal's annotations, which has a point on each line."""
    file = TextFile(path, options.memory)
    file.require_room(COST_A_POINT * file.line_count)
    poses = _Poses("xyz_rotation_matrix", side=3)
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            where = f"{path}, line {number}"
            poses.add(parse_json(line.rstrip("\n"), where), where)
    listed = poses.as_list(path, VOXEL)
    portal_name = _PORTAL_NAME.fullmatch(path.stem)
    return replace(listed, classes=[portal_name[1]] * len(listed.coords) if portal_name else None)


class _Poses:
    """Collects points, each of which may have a matrix of `side` rows under `key`, and further values."""

    def __init__(self, key: str, side: int) -> None:
        self._key = key
        self._side = side
        self._locations = array("d")
        self._rotations = array("f")
        self._columns: dict[str, list[str]] = {}

    def add(self, point: Any, where: str) -> None:
        row = len(self._locations) // 3
        location = _location(point, where)
        if point.get(self._key) is not None:
            matrix = self._matrix(point[self._key], where)
            if self._side == 4:
                # The last column is a shift, such as refinement finds.
                location = np.add(location, matrix[2::-1, 3]).tolist()
            self._pad_rotations(row)
            self._rotations.extend(matrix[:3, :3].ravel())
        self._locations.extend(location)
        for name, value in point.items():
            has_room = name in self._columns or len(self._columns) < MOST_COLUMNS
            if name != "type" and isinstance(value, int | float | str) and has_room:
                cells = self._columns.setdefault(name, [])
                cells.extend([""] * (row - len(cells)))
                cells.append(sys.intern(str(value)))

    def as_list(self, path: Location, unit: str) -> PointList:
        """An empty list gets a row of NaN, so that it still names its item and class."""
        count = len(self._locations) // 3
        if not count:
            return PointList(path=path, coords=np.full((1, 3), math.nan), unit=unit)
        rotations = None
        if self._rotations:
            self._pad_rotations(count)
            rotations = from_xyz(np.asarray(self._rotations).reshape(-1, 3, 3))
        columns = {name: typed(cells + [""] * (count - len(cells))) for name, cells in self._columns.items()}
        coords = np.array(self._locations).reshape(-1, 3)
        return PointList(path=path, coords=coords, unit=unit, rotations=rotations, columns=columns)

    def _pad_rotations(self, count: int) -> None:
        self._rotations.extend([math.nan] * (9 * count - len(self._rotations)))

    def _matrix(self, rows: Any, where: str) -> Floats:
        with suppress(TypeError, ValueError, OverflowError):
            matrix = np.array(rows, np.float64)
            if matrix.shape == (self._side, self._side) and abs(matrix).max() < _ABSURD:
                return matrix
        raise SourceError(f"{where}: its {self._key} must be {self._side} rows of {self._side} numbers")


def _location(point: Any, where: str) -> list[float]:
    try:
        coords = [float(point["location"][axis]) for axis in "zyx"]
    except (LookupError, TypeError, ValueError, OverflowError):
        coords = [math.nan]
    if not all(map(math.isfinite, coords)):
        raise SourceError(f"{where}: expected a location with the numbers x, y and z")
    return coords
