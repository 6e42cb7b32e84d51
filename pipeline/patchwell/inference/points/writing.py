"""`write_points`: points as the files of other programs, on the grid of their items' own files."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from patchwell.core.arguments import flag, one_of, only_for
from patchwell.core.messages import one_line, shown, some
from patchwell.core.space.points import PointFrame, Points, turned_points
from patchwell.core.space.transform import in_slices
from patchwell.core.units import ANGSTROMS, VOXEL, Length, convert, unit_named
from patchwell.errors import OptionError
from patchwell.fs.failures import writing
from patchwell.fs.paths import StrPath, is_local, located
from patchwell.fs.system.names import as_disk_compares, fault_of_name
from patchwell.inference.points.by_item import PointsByItem, checked_points
from patchwell.inference.way_back import WayBack
from patchwell.labels.points.writers.copick import write_copick, write_ndjson
from patchwell.labels.points.writers.imod import write_imod
from patchwell.labels.points.writers.outgoing import OutgoingPoints
from patchwell.labels.points.writers.relion import write_relion4, write_relion5, write_warp
from patchwell.labels.points.writers.table import write_table

FORMATS = ("csv", "relion4", "relion5", "warp", "copick", "imod", "ndjson")
_SUFFIXES = {"csv": ".csv", "imod": ".mod", "ndjson": ".ndjson", "copick": ".json"}
# These hold for any reconstruction of a tomogram. The others count one file's voxels, and so name its item.
_BY_TOMOGRAM = ("relion4", "relion5", "warp", "copick")
_FOR_IMAGES_TOO = ("csv", "imod")
_FOLDER_WRITERS = {"copick": write_copick, "imod": write_imod, "ndjson": write_ndjson}

# Where a file goes, and its content in pieces.
_File = tuple[Path, Iterable[bytes]]


def write_points(
    points: PointsByItem,
    path: StrPath,
    format: str | None = None,
    *,
    names: Mapping[str, str] | None = None,
    units: str | None = None,
    pixel_size: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write points with their classes, scores and rotations, as another program takes them.

    Any `resample`, `resize`, `orient` or `crop` is undone, so the points lie in the items' own files. `prepare` reads
    them back as they were. The files appear all together or not at all.

    Args:
        points: What `find_points` or `Item.points` gave, by the items' ids. One item's points, or a dataset, will do.
        path: A local file for "csv", "relion4", "relion5" and "warp", and a folder for the other formats. Where those
            come to just one list, it may be that list's file.
        format: One of those, "copick", "imod" or "ndjson". By default the path's ending tells, unless it is .star.
        names: Other names for the items, by id. STAR files and copick otherwise get the tomogram's, the rest the id.
        units: For "csv", a unit such as "angstrom" or "mm" in place of voxels.
        pixel_size: For "relion4", that of the unbinned tilt series, such as "1.35A". The default is the voxel size.
        overwrite: Whether files that are there may be replaced.

    Returns:
        The files that were written.

    Raises:
        OptionError: Some points are of an unknown item, the format can't hold them, or a file is there already.
        DatasetError: A file can't be written.

    Example:
        >>> picks = {item.id: pw.find_points(pw.predict(item, run_model), item) for item in scan}
        >>> pw.write_points(picks, "particles.star", format="relion5")
    """
    target = located(path)
    if not is_local(target):
        raise OptionError(f"{target}: expected a local file or folder")
    if format is None:
        format = next((name for name, suffix in _SUFFIXES.items() if suffix == target.suffix.lower()), None)
    if format is None:
        raise OptionError(f"{target}: its name doesn't tell the format; pass `format`, one of {', '.join(FORMATS)}")
    one_of("format", format, FORMATS)
    only_for('format="csv"', format == "csv", units=units)
    only_for('format="relion4"', format == "relion4", pixel_size=pixel_size)
    flag("overwrite", overwrite)
    lists = _outgoing(checked_points("points", points), {} if names is None else names, format)

    file_writers: dict[str, Callable[[], Iterable[bytes]]] = {
        "csv": lambda: write_table(lists, _unit(units)),
        "relion4": lambda: write_relion4(lists, _angstroms(pixel_size)),
        "relion5": lambda: write_relion5(lists),
        "warp": lambda: write_warp(lists),
    }
    if format in file_writers:
        return _write_together([(target, file_writers[format]())], target, overwrite)
    files = _FOLDER_WRITERS[format](lists)
    if target.suffix.lower() != _SUFFIXES[format]:
        return _write_together(((_below(target, name), [content]) for name, content in files), target, overwrite)
    contents = [content for _, content in files]
    if len(contents) != 1:
        raise OptionError(f"{target}: these points make {len(contents):,} files in this format, so name a folder")
    return _write_together([(target, contents)], target, overwrite)


def _outgoing(
    by_item: dict[str, tuple[Points, PointFrame]], names: Mapping[str, str], format: str
) -> list[OutgoingPoints]:
    """Name each item, and take its points back to its file's grid."""
    if not isinstance(names, Mapping) or not all(isinstance(name, str) and name for name in names.values()):
        raise OptionError(f"names={shown(names)}: expected names by the items' ids")
    if unknown := [str(item) for item in names if item not in by_item]:
        raise OptionError(f"names: there are no points for {some(unknown)}; the items are {some(list(by_item))}")
    ndims = {frame.geometry.ndim for _, frame in by_item.values()}
    if len(ndims) > 1:
        raise OptionError("points: some are of images and some of volumes; write them apart")
    if 2 in ndims and format not in _FOR_IMAGES_TOO:
        raise OptionError(f"format={format!r} is for volumes; the points of images go in csv or imod")

    by_name: dict[str, OutgoingPoints] = {}
    for item, (points, frame) in by_item.items():
        name = names.get(item, frame.tomogram if format in _BY_TOMOGRAM else item)
        if name in by_name:
            raise OptionError(f"both {by_name[name].item} and {item} would be {name!r}; keep one, or pass `names`")
        for text in (name, *frame.classes):
            if one_line(text) != text or "\t" in text:
                raise OptionError(f"the name {text!r} has a control character, which no list of points can hold")
        source = frame.source
        coords = in_slices(source.to_source.apply(points.coords), source.depths)
        in_file = turned_points(replace(points, coords=coords), source.to_source)
        by_name[name] = OutgoingPoints(item, name, frame.classes, in_file, WayBack(frame.geometry, source).geometry)
    return list(by_name.values())


def _unit(units: str | None) -> str | None:
    """Return a physical unit by its usual name, or None for voxels."""
    unit = VOXEL if units is None else unit_named(str(units))
    if unit is None:
        raise OptionError(f"units={shown(units)}: expected one of {', '.join([VOXEL, *ANGSTROMS])}")
    return None if unit == VOXEL else unit


def _angstroms(pixel_size: str | None) -> float | None:
    if pixel_size is None:
        return None
    with suppress(ValueError):
        length = Length.parse(str(pixel_size))
        if length.unit != VOXEL:
            return convert(length.size, length.unit, "angstrom")
    raise OptionError(f"pixel_size={shown(pixel_size)}: expected a length with a unit, such as '1.35A'")


def _below(folder: Path, name: str) -> Path:
    if not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise OptionError(f"{folder}: {name!r} is no path below it; rename its item with `names`")
    for step in name.split("/"):
        if fault := fault_of_name(step):
            raise OptionError(f"{folder}: {name!r} can't be a file, since {fault}; rename its class or its item")
    return folder / name


def _write_together(files: Iterable[_File], target: Path, overwrite: bool) -> list[Path]:
    """Write all the files in a scratch folder, and then move them into place. A failure undoes every move."""
    with writing(target):
        nearest = next(folder for folder in (target, *target.parents) if folder.is_dir())
        with TemporaryDirectory(prefix=".patchwell-", dir=nearest) as scratch, ExitStack() as undo:
            staged: dict[Path, Path] = {}
            taken = set()
            for file, pieces in files:
                if as_disk_compares(str(file)) in taken:
                    raise OptionError(f"{file}: two classes would both be written to it; rename one")
                if file.is_dir():
                    raise OptionError(f"{file}: it is a folder; name a file")
                if file.exists() and not overwrite:
                    raise OptionError(f"{file}: it is there already; choose a new name, or pass overwrite=True")
                taken.add(as_disk_compares(str(file)))
                staged[file] = Path(scratch, str(len(staged)))
                with staged[file].open("wb") as stream:
                    stream.writelines(pieces)

            for file, written in staged.items():
                for folder in reversed(file.parents):
                    if not folder.is_dir():
                        folder.mkdir()
                        undo.callback(folder.rmdir)
                if file.exists():
                    replaced = file.rename(written.with_suffix(".replaced"))
                    undo.callback(replaced.rename, file)
                written.rename(file)
                undo.callback(file.unlink)
            undo.pop_all()
    return list(staged)
