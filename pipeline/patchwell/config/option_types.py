"""The types of the options' values, each of which reads the ways that people write it.

A parser raises `ValueError` with what it expected. `parse_options` adds the option's name and value.

Sizes and times are parsed by `core.units` and not by pydantic's own types, which read `1,5GB` as 1 byte.
"""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from patchwell.core import limits
from patchwell.core.space.points import parse_radii
from patchwell.core.units import (
    LEAVE_ALONE,
    SCANNER,
    Spacing,
    format_bytes,
    listed,
    parse_bytes,
    parse_seconds,
    parse_target_sizes,
    unit_named,
    with_decimal_point,
)
from patchwell.fs.system.names import with_forward_slashes

LEAST_MEMORY = 400_000_000
_LONGEST_SIDE = 2**31 - 1
_LONGEST_SECONDS = 1e18
# The value of `resample` that takes the voxel size from the items.
MEDIAN = "median"
_CLASS_PAIR = re.compile(r"(-?[0-9]{1,16}|#[0-9a-fA-F]{6}) ?= ?(\S.*)")
_NAMED_PATH = re.compile(r"\s*(\w[\w .-]*?)\s*=\s*(\S.*)")


def lowered(value: Any) -> Any:
    """Return text in lower case and without surrounding spaces, and any other value as it is."""
    return value.strip().lower() if isinstance(value, str) else value


def names_a_file(text: str) -> bool:
    """Tell whether a value of `classes` is the path of a file, and not a list of names."""
    return text.lower().endswith((".txt", ".json"))


def _parse_sides(value: Any) -> Any:
    if isinstance(value, str):
        value = re.sub(r"[xX×]", ",", value)
    sides = listed(value)
    if not 1 <= len(sides) <= 3 or any(isinstance(side, bool) for side in sides):
        raise ValueError("expected one size, or one for each axis, such as 96 or 80,160,160")
    return sides


def _parse_target_shape(value: Any) -> Any:
    sides = [None if isinstance(side, str) and side == LEAVE_ALONE else side for side in _parse_sides(value)]
    if all(side is None for side in sides):
        raise ValueError("expected a size for at least one axis, such as _,384,384")
    return sides


def _parse_globs(value: Any) -> Any:
    # A glob may hold commas, so text is never split.
    globs = [value] if isinstance(value, str) else value
    if not isinstance(globs, list | tuple):
        return globs
    return [with_forward_slashes(glob) if isinstance(glob, str) else glob for glob in globs]


def _parse_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_point_paths(value: Any) -> Any:
    if isinstance(value, str):
        pairs = [_NAMED_PATH.fullmatch(piece) for piece in value.split(",")]
        # A folder's own name may hold an equals sign, as in split=train.
        if not all(pairs) or os.path.lexists(with_forward_slashes(value).partition("/")[0]):
            return value
        by_name = {pair[1]: pair[2] for pair in pairs if pair}
        if len(by_name) < len(pairs):
            raise ValueError("expected each class once; a glob can match several files")
        return by_name
    if isinstance(value, Mapping):
        paths: Any = {str(name): _parse_path(path) for name, path in value.items()}
        texts = [*paths, *paths.values()]
    elif isinstance(value, list | tuple):
        paths = texts = [_parse_path(path) for path in value]
    else:
        paths = _parse_path(value)
        texts = [paths]
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise ValueError("expected a path, a list of paths, or one for each class such as {'ribosome': 'a.star'}")
    return paths


def point_paths(points: str | Sequence[str] | Mapping[str, str] | None) -> list[tuple[str | None, str]]:
    """List the paths in a value of `points`, each after its class if it has one."""
    if isinstance(points, Mapping):
        return list(points.items())
    return [(None, path) for path in ([points] if isinstance(points, str) else points or ())]


def _parse_axes(axes: str) -> str:
    letters = axes.lower()
    has_repeats = len(set(letters)) < len(letters)
    if has_repeats or not set("yx") <= set(letters) <= set("ntczyx"):
        raise ValueError("expected y, x and any of n, t, c and z, each once, such as zyx or nyxc")
    return letters


def _parse_mirrored_axes(axes: str) -> str:
    letters = axes.lower().replace(",", "")
    if len(set(letters)) < len(letters) or not set(letters) <= set("zyx"):
        raise ValueError("expected any of z, y and x, each once, such as y")
    return letters


def _parse_channels(value: Any) -> list[int | str]:
    channels: list[int | str] = []
    for channel in listed(value):
        text = str(channel).strip()
        is_number = text.isdecimal()
        if not text or not (is_number or isinstance(channel, str)):
            raise ValueError("expected names, or numbers from 0, such as t1,flair or 2,0")
        channels.append(int(text) if is_number else text)
    if not channels or len(set(map(lowered, channels))) < len(channels):
        raise ValueError("expected distinct channels, such as t1,flair or 2,0")
    return channels


def _parse_point_axes(axes: str) -> str:
    letters = axes.lower().replace(",", "")
    named = letters.replace("_", "")
    has_repeats = len(set(named)) < len(named)
    if has_repeats or not set("yx") <= set(named) <= set("czyx"):
        raise ValueError("expected a letter a column: x, y, z, c for the class and _ to skip, such as zyx")
    return letters


def _parse_point_unit(text: str) -> str:
    name: str = lowered(text)
    if name in SCANNER:
        return name
    unit = unit_named(text)
    if unit is None:
        raise ValueError("expected vox, A, nm, um, mm, or ras or lps for scanner millimetres")
    return unit


def _lengths_as_text(value: Any) -> str:
    if isinstance(value, str) and ";" not in value:
        return value
    # A space tells a list of two from a decimal comma.
    return ", ".join(LEAVE_ALONE if length is None else str(with_decimal_point(length)) for length in listed(value))


def _parse_spacing(value: Any) -> str:
    text = _lengths_as_text(value)
    Spacing.parse(text)
    return text


def _parse_target_spacing(value: Any) -> str:
    text = _lengths_as_text(value)
    if lowered(text) == MEDIAN:
        return MEDIAN
    parse_target_sizes(text)
    return text


def _parse_orientation(text: str) -> str:
    code = text.strip().upper()
    if len(code) != 3 or not all(set(code) & set(ends) for ends in ("LR", "PA", "IS")):
        raise ValueError("expected where x, y and z point: one each of L or R, P or A, and I or S, such as RAS")
    return code


def _parse_memory(value: Any) -> int:
    try:
        byte_count = parse_bytes(str(value))
    except OverflowError:
        raise ValueError("the number is too large") from None
    if byte_count < LEAST_MEMORY:
        raise ValueError(f"Python and the libraries alone need {format_bytes(LEAST_MEMORY)}; try 1GB")
    return byte_count


def _parse_duration(value: Any) -> str:
    text = f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value).strip()
    if parse_seconds(text) > _LONGEST_SECONDS:
        raise ValueError("the time is too long")
    return text


def _parse_address(text: str) -> str:
    if not re.fullmatch(r"(\w+://)?\S+:\d+|inproc://\S+", text):
        raise ValueError("expected a Dask scheduler's address, such as tcp://10.0.0.5:8786")
    return text


def _parse_percentiles(value: Any) -> tuple[float, float]:
    try:
        low, high = (float(with_decimal_point(bound)) for bound in listed(value))
    except (TypeError, ValueError):
        raise ValueError("expected two percentiles, such as 0.1,99.9") from None
    if not 0 <= low < high <= 100:
        raise ValueError("expected a lower and a higher percentile between 0 and 100, such as 0.1,99.9")
    return low, high


def class_pairs(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Return the values and names in `classes` if it is a mapping, which is written as 1=liver,2=tumour."""
    pairs = [_CLASS_PAIR.fullmatch(text) for text in classes]
    return [(pair[1], pair[2]) for pair in pairs if pair] if all(pairs) else []


def _as_pairs(mapping: Mapping[Any, Any]) -> list[str]:
    pairs = list(mapping.items())
    # nnU-Net has it the other way round.
    if all(isinstance(key, str) and not key.isdigit() and isinstance(value, Integral) for key, value in pairs):
        pairs = [(value, key) for key, value in pairs]
    texts = [f"{key}={name}" for key, name in pairs]
    if not class_pairs(texts) or not all(isinstance(name, str) for _, name in pairs):
        raise ValueError("expected a name for each mask value or colour, such as {1: 'liver', '#ff0000': 'tumour'}")
    return texts


def _parse_ignored(value: Any) -> list[str]:
    texts = [str(entry) for entry in listed(value)]
    if not texts or not all(texts) or any(re.fullmatch(r"-?\d*\.\d+|-?\d{17,}|True|False", text) for text in texts):
        raise ValueError("expected whole numbers, colours or names of classes, such as 255")
    return texts


def _parse_class_names(value: Any) -> list[str]:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and names_a_file(value)):
        return [os.fspath(value)]
    if isinstance(value, Mapping):
        value = _as_pairs(value)
    names = [str(name) for name in listed(value)]
    keys = [key for key, _ in class_pairs(names)]
    if len(set(keys)) < len(keys):
        raise ValueError("expected each value once")
    if not names or not all(names) or len(set(names)) < len(names):
        raise ValueError("expected distinct class names")
    if len(names) >= limits.CLASSES:
        raise ValueError(f"the limit is {limits.CLASSES - 1:,} classes")
    return names


def _parse_label_columns(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    # Columns are matched without their punctuation, so a name can do without its commas.
    return ",".join(str(name).replace(",", "") for name in value)


def _parse_column_names(value: Any) -> list[str]:
    names = [str(name) for name in listed(value)]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("expected distinct names of columns, such as age,site")
    return names


# `json_schema_input_type` tells Prefect's form what may be typed, which is wider than what is stored.
_Side = Annotated[int, Field(gt=0, le=_LONGEST_SIDE)]
SideList = Annotated[tuple[_Side, ...], BeforeValidator(_parse_sides, json_schema_input_type=int | str | list[int])]
Globs = Annotated[tuple[str, ...], BeforeValidator(_parse_globs, json_schema_input_type=str | list[str])]
Names = Annotated[tuple[str, ...], BeforeValidator(_parse_class_names, json_schema_input_type=str | list[str])]
Ignored = Annotated[
    tuple[str, ...], BeforeValidator(_parse_ignored, json_schema_input_type=int | str | list[int | str])
]
LabelColumns = Annotated[str, BeforeValidator(_parse_label_columns, json_schema_input_type=str | list[str])]
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_parse_column_names, json_schema_input_type=str | list[str])]
Percentiles = Annotated[
    tuple[float, float], BeforeValidator(_parse_percentiles, json_schema_input_type=str | list[float])
]
Bytes = Annotated[int, BeforeValidator(_parse_memory, json_schema_input_type=int | str)]
Duration = Annotated[str, BeforeValidator(_parse_duration, json_schema_input_type=str | int)]
Radii = Annotated[dict[str, str], BeforeValidator(parse_radii, json_schema_input_type=str | dict[str, str])]
SpacingText = Annotated[str, BeforeValidator(_parse_spacing)]
TargetSpacing = Annotated[str, BeforeValidator(_parse_target_spacing)]
TargetShape = Annotated[
    tuple[_Side | None, ...],
    BeforeValidator(_parse_target_shape, json_schema_input_type=int | str | list[int | None]),
]
OrientationCode = Annotated[str, AfterValidator(_parse_orientation)]
PathText = Annotated[str, BeforeValidator(_parse_path), Field(min_length=1)]
PointPaths = Annotated[PathText | list[str] | dict[str, str], BeforeValidator(_parse_point_paths)]
Axes = Annotated[str, AfterValidator(_parse_axes)]
Channels = Annotated[
    tuple[int | str, ...], BeforeValidator(_parse_channels, json_schema_input_type=int | str | list[int | str])
]
MirroredAxes = Annotated[str, AfterValidator(_parse_mirrored_axes)]
PointAxes = Annotated[str, AfterValidator(_parse_point_axes)]
PointUnit = Annotated[str, AfterValidator(_parse_point_unit)]
SchedulerAddress = Annotated[str, AfterValidator(_parse_address)]
DTypeName = Literal["auto", "keep", "uint8", "int8", "uint16", "int16", "float16", "float32"]
AnyCase = BeforeValidator(lowered)
