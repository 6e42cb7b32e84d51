"""The options of a run: keyword arguments of `prepare`, flags of the command, and the flow's `options`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from patchwell.config.bounds import check_bounds
from patchwell.config.option_types import (
    AnyCase,
    Axes,
    Bytes,
    Channels,
    ColumnNames,
    DTypeName,
    Duration,
    Globs,
    Ignored,
    LabelColumns,
    MirroredAxes,
    Names,
    OrientationCode,
    PathText,
    Percentiles,
    PointAxes,
    PointPaths,
    PointUnit,
    Radii,
    SchedulerAddress,
    SideList,
    SpacingText,
    TargetShape,
    TargetSpacing,
    lowered,
    names_a_file,
)
from patchwell.core.kinds import Kind
from patchwell.core.messages import suggestion
from patchwell.core.units import with_decimal_point
from patchwell.errors import OptionError
from patchwell.fs.credentials import refuse_credentials
from patchwell.fs.paths import StrPath, located

# The value of `labels` that takes each item's class from the name of its folder.
FOLDERS = "folders"
# At the start of a path, this stands for SOURCE.
IN_SOURCE = "{source}"

_ANNOTATION_OPTIONS = (*(kind.option for kind in Kind if kind is not Kind.IMAGE), "annotated")


class Options(BaseModel):
    """How a dataset is prepared.

    Each option is also a keyword argument of `prepare`, a flag of `patchwell prepare` and a key of a recipe. Values
    may be written as on a command line, so `patch="80,160,160"` and `patch=(80, 160, 160)` mean the same.

    A rerun inherits the stored options that it doesn't mention. Pass `None` to put one back to its default.

    The option `copy` is the attribute `copy_voxels`, since every pydantic model has a method `copy`.

    Each field's description says what the option does. `patchwell prepare --help` prints them all.

    Raises:
        pydantic.ValidationError: An option is unknown or malformed, or holds a password or a key. This is a
            `ValueError`. `prepare` reports the same mistakes as an `OptionError`.

    Example:
        >>> options = Options(patch=96, points="picks.csv", radius="6vox", memory="2GB")
        >>> options.patch
        (96,)
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, serialize_by_alias=True)

    # The stored patch index.
    patch: SideList | None = Field(
        default=None,
        description="The patch size of the stored index, in voxels: one side such as 96, or one for each axis such as "
        "80,160,160. Default: 64³ for volumes and 256² for images, cut to fit the items.",
    )
    stride: SideList | None = Field(
        default=None,
        description="The step between indexed patches, written like the patch size. A smaller step makes them "
        "overlap. Default: the patch size.",
    )
    foreground: Annotated[Literal["bright", "dark"], AnyCase] | None = Field(
        default=None,
        description="Whether what matters is brighter or darker than its background. Bags, `min_foreground` and "
        "crop=foreground go by it. Pass dark for bright-field slides. Default: bright.",
    )

    # Which inputs are read, and how.
    include: Globs = Field(
        default=(),
        description="Take only the files whose path below SOURCE matches one of these globs. Default: all files.",
    )
    exclude: Globs = Field(
        default=(), description="Leave out the files whose path below SOURCE matches one of these globs."
    )
    subset: Annotated[Literal["train", "test"], AnyCase] | None = Field(
        default=None,
        description="Which part to take where SOURCE has a known layout: train or test. Default: train.",
    )
    key: str | None = Field(
        default=None,
        description="The name of the array to read from each npz or HDF5 file. Default: the file's only image.",
    )
    axes: Axes | None = Field(
        default=None,
        description="The order of the arrays' axes, such as zyx or nyxc, where n counts items, t time points and c "
        "channels. It overrides the files' headers.",
    )
    spacing: SpacingText | None = Field(
        default=None,
        description="The true voxel size, with a unit: one length such as 10A, or one for each of z, y and x such as "
        "5,0.45,0.45mm. It overrides the files' headers.",
    )
    channels: Channels | None = Field(
        default=None,
        description="The channels to keep, in this order, by name or by number from 0, such as t1,flair or 2,0. "
        "Default: all channels.",
    )
    level: int | None = Field(
        default=None,
        ge=0,
        description="Which resolution to read of slides, OME-Zarr and other pyramids: 0 is the finest, and each "
        "further number the next coarser one. Default: 0.",
    )
    monochrome1: Annotated[Literal["keep", "invert"], AnyCase] | None = Field(
        default=None,
        description="What to do with DICOM radiographs that store white as their lowest value: keep their values, or "
        "invert them, so that bone is bright in all. Default: keep.",
    )

    # Annotations.
    masks: PathText | None = Field(
        default=None,
        description="The masks, which give each voxel a class: a file, folder or glob. They are paired with the "
        "items by name. Append #KEY to choose an array in each file. Run-length tables, COCO, LabelMe, GeoJSON, DICOM "
        "SEG and RTSTRUCT are read too.",
    )
    mask_type: Annotated[Literal["classes", "instances"], AnyCase] | None = Field(
        default=None,
        description="What the masks' values are: classes, or instances for ids that number the objects of each item. "
        "Default: classes.",
    )
    ignore: Ignored | None = Field(
        default=None,
        description="The mask values, colours or class names that mean unannotated, such as 255. They are no class. "
        "Default: only -1, and nnU-Net's ignore label.",
    )
    annotated: PathText | None = Field(
        default=None,
        description="Masks of where the labels hold, as for one labelled slab: a file, folder or glob. Elsewhere, "
        "masks and points are unknown. Default: they hold everywhere.",
    )
    missing_masks: Annotated[Literal["error", "unlabelled"], AnyCase] | None = Field(
        default=None,
        description="What an item without a mask is: an error, or unlabelled and kept. Default: error.",
    )
    rle_order: Annotated[Literal["columns", "rows"], AnyCase] | None = Field(
        default=None,
        description="How a table of run lengths counts pixels: down the columns, or along the rows. Default: columns.",
    )
    trust_headers: bool = Field(
        default=False,
        description="Place a mask where its header says, even if it has its item's shape. Without this, the two are "
        "paired voxel by voxel.",
    )
    flip_masks: MirroredAxes | None = Field(
        default=None,
        description="The axes to mirror every mask along, such as y or zy. Pass '' to accept the masks as they are, "
        "without a note. Default: none.",
    )
    slice_order: Annotated[Literal["position", "number"], AnyCase] | None = Field(
        default=None,
        description="The order of a mask's slices, where neither an affine nor their names give it: that of the "
        "item's slices by position, or by number. Default: number for a file a slice, and else position.",
    )
    paired: PathText | None = Field(
        default=None,
        description="The target images, as for denoising: a file, folder or glob. They are found and paired as masks "
        "are.",
    )
    points: PointPaths | None = Field(
        default=None,
        description="The lists of points, such as picked particles: a file, folder or glob of tables, STAR files, "
        "Dynamo or TOM lists, copick or Data Portal JSON, or IMOD models. For a path to each class, pass such as "
        "ribosome=a.star,ferritin=b.star.",
    )
    labels: PathText | None = Field(
        default=None,
        description="The label of each item: a table, an array, or `folders` to take each item's class from the "
        "name of its folder.",
    )
    id_column: str | None = Field(
        default=None,
        description="The column that names each row's item, in the table of labels, or else in the lists of points, "
        "or else in the run lengths. Pass '' if there is none. Default: found by its name and its cells.",
    )
    label_column: LabelColumns | None = Field(
        default=None,
        description="The column with each row's class or label, in the table of labels, or else in the lists of "
        "points, or else in the run lengths. Labels may have several, such as a,b,c. Pass '' if there is none. "
        "Default: found by its name.",
    )
    label_type: Annotated[Literal["class", "number", "multi"], AnyCase] | None = Field(
        default=None,
        description="What `labels` holds: class for class names or ids, number for values to regress on, or multi "
        "for several classes an item. Default: class or number, as the values look.",
    )
    columns: ColumnNames | None = Field(
        default=None, description="Further columns of the table of labels to keep for each item, such as age,site."
    )
    classes: Names | None = Field(
        default=None,
        description="The classes to keep, in the order of their ids, such as a,b,c. A .txt or .json file gives names "
        "to the ids instead, and 1=liver,4=tumour to mask values. Default: all classes.",
    )
    radius: Radii | None = Field(
        default=None,
        description="The radius of the points, for drawing targets: one length such as 6vox, or one for each class "
        "such as ribosome=150A,ferritin=60A.",
    )
    point_units: PointUnit | None = Field(
        default=None,
        description="The unit of the points' coordinates: vox, A, nm, um or mm, or ras or lps for millimetres in the "
        "scanner. Default: the unit that the file states, or else vox.",
    )
    point_spacing: SpacingText | None = Field(
        default=None,
        description="The pixel size that the points were picked at, such as 2.5A. Pass it if they were picked at "
        "another binning than the items have.",
    )
    point_axes: PointAxes | None = Field(
        default=None,
        description="The order of the points' columns, such as zyx. The letter c marks the class, and _ skips a "
        "column. Default: what the file states, or else xyz.",
    )

    # How voxels are stored.
    copy_voxels: bool = Field(
        default=True,
        alias="copy",
        description="Store the voxels in the dataset. Without this, it holds only statistics, labels, folds and the "
        "index, and voxels are read from the sources, which must stay as they are. Default: they are stored.",
    )
    pyramid: bool = Field(
        default=False,
        description="Add coarser OME-Zarr levels to large images and their masks, for viewers and for patches at a "
        "coarser spacing.",
    )
    dtype: Annotated[DTypeName, AnyCase] = Field(
        default="auto",
        description="The type to store voxels in: uint8, int8, uint16, int16, float16 or float32, keep for the "
        "source's own, or auto to downcast where `max_error` allows. Default: auto.",
    )
    max_error: Annotated[float, BeforeValidator(with_decimal_point)] = Field(
        default=0.001,
        ge=0,
        allow_inf_nan=False,
        description="The error that downcasting may add, as a fraction of the item's standard deviation. "
        "Default: 0.001.",
    )
    clip: Percentiles | None = Field(
        default=None,
        description="Two percentiles to clip each item's values at, such as 0.1,99.9. Default: no clipping.",
    )
    compression: Annotated[Literal["none", "zstd", "source"], AnyCase] = Field(
        default="none",
        description="How voxels are compressed: none is the fastest to stream, zstd suits data with much background, "
        "and source keeps the bytes of JPEG and PNG files. Default: none.",
    )

    # Making scans alike.
    resample: TargetSpacing | None = Field(
        default=None,
        description="The voxel size to resample every item to, such as 20A, or _,1,1mm to leave z alone, or median "
        "for nnU-Net's choice. Masks, paired images and points follow.",
    )
    resize: TargetShape | None = Field(
        default=None,
        description="The shape to resize every item to, such as 512,768, or _,384,384 to leave z alone. Masks, paired "
        "images and points follow.",
    )
    keep_aspect: bool = Field(
        default=False, description="Make `resize` fit each item into its shape, and not squash it to that shape."
    )
    interpolation: Annotated[Literal["linear", "cubic", "sinc"], AnyCase] | None = Field(
        default=None,
        description="How images are resampled or resized: linear, cubic, or sinc, which keeps a tomogram's noise "
        "level even. Masks take the nearest voxel. Default: linear.",
    )
    orient: OrientationCode | None = Field(
        default=None,
        description="Swap and mirror each volume's axes until x, y and z point as this code says, such as RAS. "
        "Masks, paired images and points follow.",
    )
    crop: Annotated[Literal["nonzero", "foreground"], AnyCase] | None = Field(
        default=None,
        description="Crop each item to the box around its nonzero voxels, or around its foreground. Masks, paired "
        "images and points follow.",
    )

    # Folds for cross-validation.
    folds: int | None = Field(
        default=None,
        ge=2,
        le=1000,
        description="The number of cross-validation folds. Default: the folds in the `fold` column of `labels`, or "
        "else 5.",
    )
    group_by: str | None = Field(
        default=None,
        description="Which items must stay in one fold: those that agree in this column of `labels`, or in what this "
        "regular expression matches in their ids. Default: the items of one specimen.",
    )
    seed: int = Field(default=0, ge=0, description="The seed for dealing items to folds. Default: 0.")

    # How the run goes.
    memory: Bytes = Field(
        default=1_000_000_000,
        description="The most memory that the process may hold while converting, from 400MB on. Default: 1GB.",
    )
    workers: PositiveInt | None = Field(
        default=None,
        description="The number of threads to convert with. Fewer are used if `memory` has no room for them. "
        "Default: one for each core.",
    )
    scheduler: SchedulerAddress | None = Field(
        default=None,
        description="The address of a Dask scheduler to convert on, such as tcp://10.0.0.5:8786. Default: threads in "
        "this process.",
    )
    on_error: Annotated[Literal["fail", "skip"], AnyCase] = Field(
        default="fail",
        description="What to do if some inputs can't be used: fail publishes nothing, and skip publishes the rest. "
        "Default: fail.",
    )
    settle: Duration = Field(
        default="0",
        description="How long a file must have been unchanged to be taken, such as 5min. Newer files are left for a "
        "later run. Default: 0.",
    )
    keep: Duration = Field(
        default="30d",
        description="How long a version stays readable after it is replaced, such as 12h. Default: 30d.",
    )
    remove_missing: bool = Field(
        default=False, description="Drop the stored items whose source file is gone. Without this, they are kept."
    )

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        _screen(given)
        values = dict(given)
        for name, field in OPTION_FIELDS.items():
            if name in values and values[name] is None:
                values[name] = field.default
        return values


# By the names that users know them by.
OPTION_FIELDS = {field.alias or name: field for name, field in Options.model_fields.items()}


def given_names(options: Options) -> set[str]:
    """Return the names of the options that were given, as users know them."""
    return {Options.model_fields[name].alias or name for name in options.model_fields_set}


def parse_options(given: Mapping[str, Any], *, none_resets: bool = False) -> Options:
    """Check options that are given by name.

    Args:
        given: The value of each option that is set.
        none_resets: Let the word `none` stand for an option's default. Flags and TOML need it, as they have no null.

    Raises:
        OptionError: Options are unknown or malformed. The message has a line for each.
    """
    _screen(given)
    values = dict(given)
    if none_resets:
        for name, value in given.items():
            if lowered(value) in ("none", ["none"]):
                values[name] = None
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        raise OptionError(_explain(error, values)) from None


def class_file(options: Options) -> str | None:
    """Return the path that `classes` gives, if it names a file in place of a list."""
    if options.classes and len(options.classes) == 1 and names_a_file(options.classes[0]):
        return options.classes[0]
    return None


def with_paths_from(folder: StrPath, options: Options, source: str | None = None) -> Options:
    """Make the options' paths absolute, so that a later run from elsewhere can inherit them.

    Relative paths count from `folder`. Those that start with `IN_SOURCE` stay as they are until `source` is known.
    """

    def absolute(path: str) -> str:
        if not path.startswith(IN_SOURCE):
            return str(located(path, folder))
        return str(located(source + path.removeprefix(IN_SOURCE))) if source else path

    given = options.model_dump(exclude_unset=True)
    path_options = list(_ANNOTATION_OPTIONS)
    if class_file(options):
        given["classes"] = class_file(options)
        path_options.append("classes")
    for name in path_options:
        path = given.get(name)
        if not path:
            continue
        if name == "labels" and lowered(path) == FOLDERS:
            given[name] = FOLDERS
        elif isinstance(path, dict):
            given[name] = {key: absolute(text) for key, text in path.items()}
        elif isinstance(path, list):
            given[name] = list(map(absolute, path))
        else:
            given[name] = absolute(path)
    return parse_options(given)


def _screen(given: Mapping[str, Any]) -> None:
    """Refuse absurd values, passwords and keys. This comes before the other checks, whose messages quote the value."""
    for name, value in given.items():
        check_bounds("an option's name", name)
        refuse_credentials(str(name))
        check_bounds(name, value)
        values = value if isinstance(value, list | tuple) else [value]
        if isinstance(value, Mapping):
            values = [*value, *value.values()]
        for text in values:
            refuse_credentials(str(text))


def _explain(error: ValidationError, given: Mapping[str, Any]) -> str:
    """Reword pydantic's report as one line for each option."""
    lines: dict[str, str] = {}
    for detail in error.errors():
        name = str(detail["loc"][0])
        if name in OPTION_FIELDS:
            cause = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
            lines.setdefault(name, f"{name}={given[name]!r:.200}: {cause}")
        else:
            lines[name] = f"there is no option {name!r}{suggestion(name, OPTION_FIELDS)}"
    return "\n".join(lines.values())
