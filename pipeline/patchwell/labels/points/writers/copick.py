"""Points as JSON: copick's picks, and the CryoET Data Portal's annotations."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from patchwell.core.arrays import Floats, Integers
from patchwell.core.space.points import SCORE
from patchwell.errors import OptionError
from patchwell.labels.points.writers.outgoing import OutgoingPoints

_USER = "patchwell"
# To copick, this session says that a tool made the picks.
_SESSION = "0"
OWN_PREFIX = f"{_USER}_{_SESSION}_"
_NOT_IN_A_FILE_NAME = re.compile(r'[<>:"/\\|?*]')
# The Portal numbers a run's annotations from this.
_FIRST_ANNOTATION = 100


def write_copick(lists: Sequence[OutgoingPoints]) -> Iterator[tuple[str, bytes]]:
    """Yield the path below a copick root, and the content, of a list for each run and class."""
    for outgoing in lists:
        if "/" in outgoing.name:
            raise OptionError(f"{outgoing.name!r} can't be a copick run, which is one folder; rename it with `names`")
        voxel_size = outgoing.voxel_size("angstrom")
        for _, name, rows in outgoing.by_class():
            points = []
            for point, rotation in _points(outgoing, rows, voxel_size):
                if rotation is not None:
                    pose = np.eye(4)
                    pose[:3, :3] = rotation
                    point["transformation_"] = pose.tolist()
                points.append(point)
            picks = {
                "pickable_object_name": name,
                "user_id": _USER,
                "session_id": _SESSION,
                "run_name": outgoing.name,
                "voxel_spacing": round(float(voxel_size[-1]), 3),
                "unit": "angstrom",
                "points": points,
                "trust_orientation": bool(points) and all("transformation_" in point for point in points),
            }
            # copick splits a file's name at the underscores.
            in_name = re.sub(r"[\s_]", "-", _NOT_IN_A_FILE_NAME.sub("-", name))
            yield f"ExperimentRuns/{outgoing.name}/Picks/{OWN_PREFIX}{in_name}.json", json.dumps(picks).encode()


def write_ndjson(lists: Sequence[OutgoingPoints]) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of an annotation for each item and class."""
    for outgoing in lists:
        for class_id, name, rows in outgoing.by_class():
            if "/" in name:
                raise OptionError(f"an annotation's file is named after its class, so that can't be {name!r}")
            lines = []
            shape = "point"
            for point, rotation in _points(outgoing, rows, np.ones(3)):
                if rotation is None:
                    lines.append({"type": "point", **point})
                else:
                    lines.append({"type": "orientedPoint", **point, "xyz_rotation_matrix": rotation.tolist()})
                    shape = "orientedpoint"
            path = f"{outgoing.name}/{_FIRST_ANNOTATION + class_id - 1}-{name}-1.0_{shape}.ndjson"
            yield path, "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def _points(outgoing: OutgoingPoints, rows: Integers, scale: Floats) -> Iterator[tuple[dict[str, Any], Floats | None]]:
    """Yield each point's location and any score, and any rotation over (x, y, z)."""
    locations = (outgoing.points.coords[rows] * scale)[:, ::-1].tolist()
    rotations = outgoing.rotations[rows, ::-1, ::-1].astype(np.float64)
    for location, score, rotation in zip(locations, outgoing.scores[rows].tolist(), rotations, strict=True):
        point: dict[str, Any] = {"location": dict(zip("xyz", location, strict=True))}
        if math.isfinite(score):  # JSON has no other numbers.
            point[SCORE] = score
        yield point, rotation if np.isfinite(rotation).all() else None
