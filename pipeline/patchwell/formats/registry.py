"""Which format a file is of, by its name or its content. A new format is one module, and one entry in `_FORMATS`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NoReturn

from patchwell.core.lazy import MissingExtraError
from patchwell.core.space.levels import Level
from patchwell.errors import PatchwellError, SourceError, is_passing
from patchwell.formats import em, hdf5, microscopy, mrc, npy, picture, signatures
from patchwell.formats.dicom import files as dicom_files
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.image_format import ImageFormat
from patchwell.formats.medical import analyze, metaimage, mgh, nifti, nrrd, nrrd_writing
from patchwell.formats.plugins import Plugins, load_plugins
from patchwell.formats.tiff import series as tiff
from patchwell.formats.tiff import writing as tiff_writing
from patchwell.formats.writing import Writer
from patchwell.formats.zarr import image as zarr
from patchwell.fs.failures import unless_passing
from patchwell.fs.open_files import refuse_special_file
from patchwell.fs.paths import Location

DICOM = "DICOM"
NRRD = nrrd.FORMAT.name


def _refuse_lone_dicom(path: Location, key: str | None) -> NoReturn:
    raise UnreadableError("it is DICOM, whose files make sense only together and can't be read here")


_ZARR = ImageFormat("zarr", zarr.SUFFIXES, zarr.read_headers)
_FORMATS = (
    ImageFormat(
        "MRC",
        mrc.SUFFIXES,
        mrc.read_headers,
        recognises=signatures.MRC,
        # CCP4's maps, and what IMOD makes on the way to a tomogram and from it.
        shared_suffixes=(".ccp4", ".ccp4.gz", ".preali", ".join", ".sqz", ".flat"),
    ),
    ImageFormat(
        "TIFF",
        tiff.SUFFIXES,
        tiff.read_headers,
        recognises=signatures.TIFF,
        shared_suffixes=(".lsm", ".stk", ".qptiff", ".tf2", ".ptif", ".ptiff"),
    ),
    _ZARR,
    ImageFormat("a picture", picture.SUFFIXES, picture.read_headers, recognises=signatures.PICTURE),
    ImageFormat("NIfTI", nifti.SUFFIXES, nifti.read_headers, recognises=signatures.is_nifti),
    nrrd.FORMAT,
    metaimage.FORMAT,
    analyze.FORMAT,
    *microscopy.READERS,
    ImageFormat("a NumPy array", npy.SUFFIXES, npy.read_headers, recognises=signatures.NPY),
    ImageFormat("HDF5", hdf5.SUFFIXES, hdf5.read_headers, recognises=signatures.HDF5, shared_suffixes=(".hd5",)),
    ImageFormat(DICOM, dicom_files.SUFFIXES, _refuse_lone_dicom),
    # These have the weakest marks, so they are asked last.
    em.FORMAT,
    mgh.FORMAT,
)
_BUILT_IN = {suffix: image_format for image_format in _FORMATS for suffix in image_format.all_suffixes}
_WRITERS = (*mrc.WRITERS, *tiff_writing.WRITERS, *nifti.WRITERS, *nrrd_writing.WRITERS)
# These are HDF5 or TIFF inside, but what is stored there is not yet the image: it has to be scaled or developed.
_LOOKALIKES = (".mnc", ".eer", ".gel", ".dng", ".cr2", ".nef", ".arw")

WRITTEN_SUFFIXES = tuple(suffix for writer in _WRITERS for suffix in writer.suffixes)


@cache
def _plugins() -> Plugins:
    """Plugins are imported when the first file is looked at, which start-up and streaming never do."""
    return load_plugins(_built_in_name)


def _built_in_name(name: str) -> str | None:
    suffix = _longest_suffix(name, _BUILT_IN)
    return _BUILT_IN[suffix].name if suffix else None


@cache
def _by_suffix() -> Mapping[str, ImageFormat]:
    return _BUILT_IN | _plugins().by_suffix


def plugin_problems() -> list[str]:
    """Say what is wrong with the installed plugins, if anything."""
    return _plugins().problems


def describe_known_formats() -> str:
    """Return the end of a message about files that no reader takes."""
    suffixes = " ".join(suffix for suffix in _by_suffix() if suffix.count(".") == 1)
    return "; ".join([f"a format that Patchwell reads ({suffixes})", *plugin_problems()])


def format_suffix(name: str) -> str:
    """Return the longest known suffix that a name ends with, in lower case. It is empty if there is none."""
    return _longest_suffix(name, _by_suffix())


def _longest_suffix(name: str, known: Mapping[str, ImageFormat]) -> str:
    pieces = name.lower().rsplit(".", 2)
    if len(pieces) == 3 and (suffix := f".{pieces[1]}.{pieces[2]}") in known:
        return suffix
    if len(pieces) > 1 and (suffix := f".{pieces[-1]}") in known:
        return suffix
    return ""


def _format_of(name: str) -> ImageFormat | None:
    return _by_suffix().get(format_suffix(name))


def without_suffix(name: str) -> str:
    """Take a known suffix off a name. Other dots stay, as in TS_1.5."""
    return name[: len(name) - len(format_suffix(name))]


def format_name(name: str) -> str | None:
    """Name the format that a file's name stands for, if any."""
    image_format = _format_of(name)
    return image_format.name if image_format else None


def is_image_file(folder: Location, name: str) -> bool:
    """Tell whether a file that a search found is for a reader. It is opened only if its suffix leaves a doubt."""
    image_format = _format_of(name)
    if image_format is None:
        return False
    return format_suffix(name) in image_format.suffixes or _recognises(image_format, folder / name)


def data_files(folder: Location, name: str) -> tuple[str, ...]:
    """Name the files beside a header that hold its voxels. What is wrong with a header is for its reader to say."""
    image_format = _format_of(name)
    if image_format and image_format.data_files:
        with unless_passing(SourceError), naming(folder / name):
            refuse_empty(folder / name)
            return tuple(image_format.data_files(folder / name))
    return ()


def _recognises(image_format: ImageFormat, path: Location) -> bool:
    if image_format.recognises:
        with unless_passing(SourceError), naming(path):
            refuse_empty(path)
            return image_format.recognises(path)
    return False


def format_by_content(path: Location) -> ImageFormat | None:
    """Find the format of a file whatever its name, if one recognises it."""
    # A plugin's format may be a special kind of a built-in one, so it is asked first.
    candidates = list(_plugins().formats)
    if not path.name.lower().endswith(_LOOKALIKES):
        candidates += _FORMATS
    return next((image_format for image_format in candidates if _recognises(image_format, path)), None)


def takes_key(name: str) -> bool:
    """Tell whether a file's name stands for a format whose arrays are chosen by key."""
    return format_suffix(name) in (*hdf5.SUFFIXES, ".npz")


def writer_for(name: str) -> Writer | None:
    """Find the writer that a new file's name asks for, if any."""
    return next((writer for writer in _WRITERS if name.lower().endswith(writer.suffixes)), None)


def read_headers(path: Location, key: str | None, level: int = 0) -> list[Header]:
    """Describe each array in a file or a zarr folder, without reading its voxels. Raises `SourceError`.

    `level` chooses among the resolutions of a pyramid, where 0 is the finest.
    """
    with naming(path):
        named = _ZARR if path.is_dir() else _format_of(path.name)
        refuse_empty(path)
        image_format = named or format_by_content(path)
        if image_format is None:
            raise UnreadableError(f"it is not of {describe_known_formats()}")
    try:
        return _read_as(image_format, path, key, level)
    except SourceError as error:
        if error.passing or named in (None, _ZARR) or not _is_built_in(image_format) or _recognises(image_format, path):
            raise
        actual = format_by_content(path)
        if actual is None:
            raise
    warning = f"its suffix stands for {image_format.name}, but by its content it was read as {actual.name}"
    return [replace(header, warnings=(*header.warnings, warning)) for header in _read_as(actual, path, key, level)]


def _is_built_in(image_format: ImageFormat) -> bool:
    """A plugin's refusal is final, since its files may well be TIFF or HDF5 inside."""
    return image_format in _FORMATS


def _read_as(image_format: ImageFormat, path: Location, key: str | None, level: int) -> list[Header]:
    with naming(path, image_format.name):
        try:
            return [_at_level(header, level) for header in image_format.read_headers(path, key)]
        except MemoryError:  # Libraries allocate for whatever a header claims.
            raise UnreadableError("its header describes more than fits in memory") from None


def _at_level(header: Header, level: int) -> Header:
    if not level:
        return header
    if level > len(header.coarser):
        held = f"levels 0 to {len(header.coarser)}" if header.coarser else "only one resolution"
        raise UnreadableError(f"it has {held}, so no level {level}; choose another `level`, or use `resample`")
    coarse = header.coarser[level - 1]()
    traits = replace(coarse.traits, level=Level.between(header.array.shape, coarse.array.shape))
    return replace(coarse, traits=traits, coarser=header.coarser[level:])


def refuse_empty(path: Location) -> None:
    """Raise `UnreadableError` for a file of no bytes, which each reader would describe in its own puzzling way."""
    status = path.stat()
    if isinstance(status, os.stat_result):
        # Opening a pipe would wait for ever.
        refuse_special_file(status.st_mode)
    if not status.st_size and path.is_file():
        raise UnreadableError("the file is empty")


@contextmanager
def naming(path: Location, expected: str | None = None) -> Iterator[None]:
    """Turn whatever a reader raises into a `SourceError` that names the file.

    `expected` names the format, where the file's suffix doesn't.
    """
    try:
        yield
    except MissingExtraError as error:
        raise SourceError(f"{path}: {error}") from None
    except (MemoryError, PatchwellError):
        raise
    except Exception as error:  # Decoders raise nearly every type on damaged data.
        outage = _passing_cause(error)
        if outage:
            cause = getattr(outage, "strerror", None) or type(outage).__name__
            raise SourceError(f"{path}: it can't be read ({cause})", passing=True) from error
        if isinstance(error, UnreadableError):
            raise SourceError(f"{path}: {error}") from None
        if isinstance(error, RecursionError):
            raise SourceError(f"{path}: its metadata is nested too deeply") from None
        if isinstance(error, OSError) and error.errno:
            raise SourceError(f"{path}: it can't be read ({error.strerror})") from error
        cause = str(error) or type(error).__name__
        expected = expected or format_name(path.name) or _ZARR.name
        raise SourceError(f"{path}: it is damaged or not {expected} ({cause})") from error


def _passing_cause(error: BaseException | None) -> BaseException | None:
    """Find a disk's or a network's error among the causes, since decoders wrap it in one of their own."""
    while error and not is_passing(error):
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or context
    return error
