"""The options of a run: keyword arguments of `prepare`, flags of the command, and the flow's `options`."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from patchwell import limits
from patchwell.errors import OptionError
from patchwell.paths import StrPath, located
from patchwell.radii import parse_radii
from patchwell.text import listed, with_decimal_point
from patchwell.units import SCANNER, Spacing, format_bytes, parse_bytes, parse_seconds, unit_named
from patchwell.urls import refuse_credentials
from patchwell.wording import suggestion

LEAST_MEMORY = 400_000_000
FOLDERS = "folders"
IN_SOURCE = "{source}"


def _sides(value: Any) -> Any:
    sides = listed(re.sub(r"[xX×]", ",", value) if isinstance(value, str) else value)
    if not 1 <= len(sides) <= 3 or any(isinstance(side, bool) for side in sides):
        raise ValueError("expected one size, or one for each axis, such as 96 or 80,160,160")
    return sides


def _globs(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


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
    unit = _lower(text) if _lower(text) in SCANNER else unit_named(text)
    if unit is None:
        raise ValueError("expected vox, A, nm, um, mm, or ras or lps for scanner millimetres")
    return unit


def _spacing(value: Any) -> str:
    lengths = [str(with_decimal_point(length)) for length in listed(value)]
    # A space tells a list of two from a decimal comma.
    text = value if isinstance(value, str) and ";" not in value else ", ".join(lengths)
    Spacing.parse(text)
    return text


def _memory(value: Any) -> int:
    count = parse_bytes(str(value))
    if count < LEAST_MEMORY:
        raise ValueError(f"Python and the libraries alone need {format_bytes(LEAST_MEMORY)}; try 1GB")
    return count


def _duration(value: Any) -> str:
    text = f"{value.total_seconds():f}s" if isinstance(value, timedelta) else str(value).strip()
    parse_seconds(text)
    return text


def _address(text: str) -> str:
    if not re.fullmatch(r"(\w+://)?\S+:\d+|inproc://\S+", text):
        raise ValueError("expected a Dask scheduler's address, such as tcp://10.0.0.5:8786")
    return text


def _percentiles(value: Any) -> tuple[float, float]:
    try:
        low, high = (float(with_decimal_point(bound)) for bound in listed(value))
    except (TypeError, ValueError):
        raise ValueError("expected two percentiles, such as 0.1,99.9") from None
    if not 0 <= low < high <= 100:
        raise ValueError("expected a lower and a higher percentile between 0 and 100, such as 0.1,99.9")
    return low, high


def _class_names(value: Any) -> list[str]:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _names_a_file(value)):
        return [os.fspath(value)]
    names = [str(name) for name in listed(value)]
    if not names or not all(names) or len(set(names)) < len(names):
        raise ValueError("expected distinct class names")
    if len(names) >= limits.CLASSES:
        raise ValueError(f"the limit is {limits.CLASSES - 1:,} classes")
    return names


def _refuse_secrets(given: Mapping[str, Any]) -> None:
    """Before any other check, since their messages quote the value."""
    for name, value in given.items():
        for text in [name, *(value if isinstance(value, list | tuple) else [value])]:
            refuse_credentials(str(text))


def _names_a_file(text: str) -> bool:
    return text.lower().endswith((".txt", ".json"))


_Sides = Annotated[tuple[PositiveInt, ...], BeforeValidator(_sides, json_schema_input_type=int | str | list[int])]
_Globs = Annotated[tuple[str, ...], BeforeValidator(_globs, json_schema_input_type=str | list[str])]
_Names = Annotated[tuple[str, ...], BeforeValidator(_class_names, json_schema_input_type=str | list[str])]
_Range = Annotated[tuple[float, float], BeforeValidator(_percentiles, json_schema_input_type=str | list[float])]
_Bytes = Annotated[int, BeforeValidator(_memory, json_schema_input_type=int | str)]
_Duration = Annotated[str, BeforeValidator(_duration, json_schema_input_type=str | int)]
_Spacing = Annotated[str, BeforeValidator(_spacing)]
_Path = Annotated[str, BeforeValidator(_path), Field(min_length=1)]
_Radii = Annotated[dict[str, str], BeforeValidator(parse_radii, json_schema_input_type=str | dict[str, str])]
_DType = Literal["auto", "keep", "uint8", "int8", "uint16", "int16", "float16", "float32"]
_AnyCase = BeforeValidator(_lower)


class Options(BaseModel):
    """How a dataset is prepared. A rerun inherits the stored options that it doesn't mention."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    patch: _Sides | None = Field(
        default=None, description="Patch size of the stored index: 96 or 80,160,160. Default: 64³ or 256², cut to fit."
    )
    stride: _Sides | None = Field(default=None, description="Step between indexed patches. Default: the patch size.")

    include: _Globs = Field(default=(), description="Take only files whose path below SOURCE matches a glob.")
    exclude: _Globs = Field(default=(), description="Leave out files whose path below SOURCE matches a glob.")
    subset: Annotated[Literal["train", "test"], _AnyCase] | None = Field(
        default=None, description="The part of a known layout to take: train or test. Default: train."
    )
    key: str | None = Field(default=None, description="Which array of an npz or HDF5 file.")
    axes: Annotated[str, AfterValidator(_axes)] | None = Field(
        default=None, description="The arrays' axes, such as zyx or nyxc (n counts items). Beats the header."
    )
    spacing: _Spacing | None = Field(
        default=None, description="True voxel size in z, y, x order: 10A or 5,0.45,0.45mm. Beats the header."
    )

    masks: _Path | None = Field(default=None, description="Mask images: a file, folder or glob, then #KEY if needed.")
    paired: _Path | None = Field(default=None, description="Target images, as for denoising; given like masks.")
    points: _Path | None = Field(default=None, description="Point lists: a file, folder or glob.")
    labels: _Path | None = Field(default=None, description="A table or array with a label for each item, or `folders`.")
    id_column: str | None = Field(default=None, description="The column that names each row's item.")
    label_column: str | None = Field(default=None, description="The column with each row's class or label.")
    label_type: Annotated[Literal["class", "number"], _AnyCase] | None = Field(
        default=None, description="What `labels` holds: class, or number to regress on. Default: as the values look."
    )
    classes: _Names | None = Field(
        default=None, description="The classes to keep, in order: a,b,c. Or a .txt or .json file of names by id."
    )
    radius: _Radii | None = Field(default=None, description="The points' radius: 6vox, or ribosome=150A,ferritin=60A.")
    point_units: Annotated[str, AfterValidator(_unit)] | None = Field(
        default=None,
        description="The points' unit: vox, A, nm, um, mm, or ras or lps (scanner mm). Default: the columns', or vox.",
    )
    point_spacing: _Spacing | None = Field(
        default=None, description="The pixel size that the points were picked at, such as 2.5A."
    )
    point_axes: Annotated[str, AfterValidator(_point_axes)] | None = Field(
        default=None, description="The columns' order, such as zyx; c is the class and _ skips one. Default: xyz."
    )

    dtype: Annotated[_DType, _AnyCase] = Field(
        default="auto", description="Stored type: auto, keep, uint8, int8, uint16, int16, float16 or float32."
    )
    max_error: Annotated[float, BeforeValidator(with_decimal_point)] = Field(
        default=0.001,
        ge=0,
        allow_inf_nan=False,
        description="Downcast error allowed, as a share of std. Default: 0.001.",
    )
    clip: _Range | None = Field(default=None, description="Clip each item at two percentiles, such as 0.1,99.9.")
    compression: Annotated[Literal["none", "zstd", "source"], _AnyCase] = Field(
        default="none", description="none, zstd, or source to keep the bytes of JPEG and PNG files. Default: none."
    )
    resample: _Spacing | None = Field(default=None, description="The voxel size to resample to, such as 20A.")
    resize: _Sides | None = Field(default=None, description="The shape to resize each item to, such as 512,768.")

    folds: int | None = Field(default=None, ge=2, le=1000, description="How many. Default: a `fold` column's, else 5.")
    group_by: str | None = Field(
        default=None, description="What stays in one fold: a column of `labels`, or a regular expression on the id."
    )
    seed: int = Field(default=0, ge=0, description="Seeds the folds. Default: 0.")

    memory: _Bytes = Field(default=1_000_000_000, description="Peak resident size while converting. Default: 1GB.")
    workers: PositiveInt | None = Field(default=None, description="Threads. Default: one a core, as memory allows.")
    scheduler: Annotated[str, AfterValidator(_address)] | None = Field(
        default=None, description="A Dask scheduler to convert on, such as tcp://10.0.0.5:8786. Default: threads here."
    )
    on_error: Annotated[Literal["fail", "skip"], _AnyCase] = Field(
        default="fail", description="With bad inputs, publish nothing (fail) or the rest (skip). Default: fail."
    )
    settle: _Duration = Field(
        default="0", description="How long a file must be unchanged to be taken, such as 5min. Default: 0."
    )
    keep: _Duration = Field(default="30d", description="How long a replaced version stays readable. Default: 30d.")
    remove_missing: bool = Field(default=False, description="Drop stored items whose source is gone.")

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        _refuse_secrets(given)
        resets = [name for name in cls.model_fields if name in given and given[name] is None]
        return {**given, **{name: cls.model_fields[name].default for name in resets}}


def class_file(options: Options) -> str | None:
    """The file of names that `classes` gives in place of a list."""
    first, *others = options.classes or [""]
    return first if not others and _names_a_file(first) else None


def with_paths_from(folder: StrPath, options: Options, source: str | None = None) -> Options:
    """Make the options' paths absolute, so that a later run from elsewhere can inherit them.

    Those that start with IN_SOURCE wait until `source` is known.
    """
    given = options.model_dump(exclude_unset=True) | ({"classes": file} if (file := class_file(options)) else {})
    for name in ("masks", "paired", "points", "labels", *(["classes"] if file else [])):
        if name == "labels" and _lower(options.labels) == FOLDERS:
            given[name] = FOLDERS
        elif (given.get(name) or "").startswith(IN_SOURCE):
            given[name] = str(located(source + given[name].removeprefix(IN_SOURCE))) if source else given[name]
        elif given.get(name):
            given[name] = str(located(given[name], folder))
    return parse_options(given)


def parse_options(given: Mapping[str, Any], *, none_resets: bool = False) -> Options:
    """Check options, raising one `OptionError` that covers every fault.

    Flags and TOML have no null, so with `none_resets` the word `none` stands for an option's default.
    """
    _refuse_secrets(given)
    if none_resets:
        given = {name: None if _lower(value) in ("none", ["none"]) else value for name, value in given.items()}
    try:
        return Options.model_validate(dict(given))
    except ValidationError as error:
        faults: dict[str, str] = {}
        for fault in error.errors():
            name = str(fault["loc"][0])
            if name in Options.model_fields:
                cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "should")
                faults.setdefault(name, f"{name}={given[name]!r:.200}: {cause}")
            else:
                faults[name] = f"there is no option {name!r}{suggestion(name, Options.model_fields)}"
        raise OptionError("\n".join(faults.values())) from None
