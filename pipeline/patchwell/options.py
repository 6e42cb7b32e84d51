"""The options of a run: keyword arguments of `prepare`, flags of the command, and the flow's `options`."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from patchwell.errors import OptionError
from patchwell.units import Spacing, format_bytes, parse_bytes, unit_named
from patchwell.wording import suggestion

LEAST_MEMORY = 400_000_000


def _listed(value: Any) -> Any:
    """Let a list be given as one value or as comma-separated text."""
    if isinstance(value, str):
        return [piece.strip() for piece in value.split(",")]
    return value if hasattr(value, "__len__") else [value]


def _sides(value: Any) -> Any:
    sides = _listed(re.sub(r"[x×]", ",", value) if isinstance(value, str) else value)
    if not 1 <= len(sides) <= 3 or any(isinstance(side, bool) for side in sides):
        raise ValueError("expected one size, or one for each axis, such as 96 or 80,160,160")
    return sides


def _globs(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _axes(axes: str) -> str:
    letters = axes.lower()
    if len(set(letters)) < len(letters) or not set("yx") <= set(letters) <= set("ntczyx"):
        raise ValueError("expected y, x and any of n, t, c and z, each once, such as zyx or nyxc")
    return letters


def _point_axes(axes: str) -> str:
    letters = axes.lower().replace(",", "")
    named = letters.replace("_", "")
    if len(set(named)) < len(named) or not set("yx") <= set(named) <= set("czyx"):
        raise ValueError("expected a letter a column: x, y, z, c for the class and _ to skip, such as zyx")
    return letters


def _unit(text: str) -> str:
    unit = unit_named(text)
    if unit is None:
        raise ValueError("expected vox, A, nm, um or mm")
    return unit


def _spacing(value: Any) -> str:
    text = ",".join(str(length) for length in _listed(value))
    Spacing.parse(text)
    return text


def _memory(value: Any) -> int:
    count = parse_bytes(str(value))
    if count < LEAST_MEMORY:
        raise ValueError(f"Python and the libraries alone need {format_bytes(LEAST_MEMORY)}; try 1GB")
    return count


def _percentiles(value: Any) -> tuple[float, float]:
    try:
        low, high = (float(bound) for bound in _listed(value))
    except (TypeError, ValueError):
        raise ValueError("expected two percentiles, such as 0.1,99.9") from None
    if not 0 <= low < high <= 100:
        raise ValueError("expected a lower and a higher percentile between 0 and 100, such as 0.1,99.9")
    return low, high


def _class_names(value: Any) -> list[str]:
    names = [str(name) for name in _listed(value)]
    if not names or not all(names) or len(set(names)) < len(names):
        raise ValueError("expected distinct class names")
    return names


_Sides = Annotated[tuple[PositiveInt, ...], BeforeValidator(_sides, json_schema_input_type=int | str | list[int])]
_Globs = Annotated[tuple[str, ...], BeforeValidator(_globs, json_schema_input_type=str | list[str])]
_Names = Annotated[tuple[str, ...], BeforeValidator(_class_names, json_schema_input_type=str | list[str])]
_Range = Annotated[tuple[float, float], BeforeValidator(_percentiles, json_schema_input_type=str | list[float])]
_Bytes = Annotated[int, BeforeValidator(_memory, json_schema_input_type=int | str)]
_Spacing = Annotated[str, BeforeValidator(_spacing)]


class Options(BaseModel):
    """How a dataset is prepared. A rerun inherits the stored options that it doesn't mention."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    patch: _Sides | None = Field(
        default=None, description="Patch size of the stored index: 96 or 80,160,160. Default: 64³ or 256², cut to fit."
    )
    stride: _Sides | None = Field(default=None, description="Step between indexed patches. Default: the patch size.")

    include: _Globs = Field(default=(), description="Take only files whose path below SOURCE matches a glob.")
    exclude: _Globs = Field(default=(), description="Leave out files whose path below SOURCE matches a glob.")
    axes: Annotated[str, AfterValidator(_axes)] | None = Field(
        default=None, description="The arrays' axes, such as zyx or nyxc (n counts items). Beats the header."
    )
    spacing: _Spacing | None = Field(
        default=None, description="True voxel size in z, y, x order: 10A or 5,0.45,0.45mm. Beats the header."
    )

    points: Annotated[str, BeforeValidator(_path), Field(min_length=1)] | None = Field(
        default=None, description="A table of points, or a folder of them."
    )
    id_column: str | None = Field(default=None, description="The column that names each point's item.")
    label_column: str | None = Field(default=None, description="The column that names each point's class.")
    classes: _Names | None = Field(default=None, description="The classes to keep, in order: a,b,c.")
    point_units: Annotated[str, AfterValidator(_unit)] | None = Field(
        default=None, description="The points' unit: vox, A, nm, um or mm. Default: as the columns say, else vox."
    )
    point_spacing: _Spacing | None = Field(
        default=None, description="The pixel size that the points were picked at, such as 2.5A."
    )
    point_axes: Annotated[str, AfterValidator(_point_axes)] | None = Field(
        default=None, description="The columns' order, such as zyx; c is the class and _ skips one. Default: xyz."
    )

    dtype: Literal["auto", "keep", "uint8", "int8", "uint16", "int16", "float16", "float32"] = Field(
        default="auto", description="Stored type: auto, keep, uint8, int8, uint16, int16, float16 or float32."
    )
    max_error: float = Field(
        default=0.001,
        ge=0,
        allow_inf_nan=False,
        description="Downcast error allowed, as a share of std. Default: 0.001.",
    )
    clip: _Range | None = Field(default=None, description="Clip each item at two percentiles, such as 0.1,99.9.")

    memory: _Bytes = Field(default=1_000_000_000, description="Peak resident size while converting. Default: 1GB.")
    workers: PositiveInt | None = Field(default=None, description="Threads. Default: one a core, as memory allows.")
    remove_missing: bool = Field(default=False, description="Drop stored items whose source is gone.")


def parse_options(given: Mapping[str, Any]) -> Options:
    """Check options, raising one `OptionError` that covers every fault."""
    try:
        return Options.model_validate(dict(given))
    except ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors():
            name = str(fault["loc"][0])
            if name in Options.model_fields:
                cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "should")
                faults.setdefault(name, f"{name}={given[name]!r}: {cause}")
            else:
                faults[name] = f"there is no option {name!r}{suggestion(name, Options.model_fields)}"
        raise OptionError("\n".join(faults.values())) from None
