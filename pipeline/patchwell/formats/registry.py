"""Which format a file's name stands for. A new format is one module, and one entry in `_FORMATS`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from patchwell.core.lazy import MissingExtraError
from patchwell.errors import PatchwellError, SourceError, is_passing
from patchwell.formats import hdf5, mrc, nifti, npy, nrrd, nrrd_writing, picture
from patchwell.formats.dicom import files as dicom_files
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.tiff import series as tiff
from patchwell.formats.tiff import writing as tiff_writing
from patchwell.formats.writing import Writer
from patchwell.formats.zarr import image as zarr
from patchwell.fs.paths import Location


@dataclass(frozen=True)
class ImageFormat:
    """A file format, with its reader and its writers."""

    # As it reads after "it is not".
    name: str
    suffixes: tuple[str, ...]
    # Describes each array in a file without reading its voxels. Its second argument chooses among named arrays.
    read_headers: Callable[[Location, str | None], list[Header]] | None
    writers: tuple[Writer, ...] = ()


DICOM = "DICOM"
NRRD = "NRRD"
_ZARR = ImageFormat("zarr", zarr.SUFFIXES, zarr.read_headers)
_FORMATS = (
    ImageFormat("MRC", mrc.SUFFIXES, mrc.read_headers, mrc.WRITERS),
    ImageFormat("TIFF", tiff.SUFFIXES, tiff.read_headers, tiff_writing.WRITERS),
    _ZARR,
    ImageFormat("a picture", picture.SUFFIXES, picture.read_headers),
    ImageFormat("NIfTI", nifti.SUFFIXES, nifti.read_headers, nifti.WRITERS),
    ImageFormat(NRRD, nrrd.SUFFIXES, nrrd.read_headers, nrrd_writing.WRITERS),
    ImageFormat("a NumPy array", npy.SUFFIXES, npy.read_headers),
    ImageFormat("HDF5", hdf5.SUFFIXES, hdf5.read_headers),
    # DICOM files make sense only together, so there is no reader for one.
    ImageFormat(DICOM, dicom_files.SUFFIXES, None),
)
_BY_SUFFIX = {suffix: image_format for image_format in _FORMATS for suffix in image_format.suffixes}
_WRITERS = [writer for image_format in _FORMATS for writer in image_format.writers]

KNOWN_SUFFIXES = " ".join(suffix for suffix in _BY_SUFFIX if suffix.count(".") == 1)
WRITTEN_SUFFIXES = tuple(suffix for writer in _WRITERS for suffix in writer.suffixes)


def format_suffix(name: str) -> str:
    """Return the longest known suffix that a name ends with, in lower case. It is empty if there is none."""
    _, *endings = name.lower().rsplit(".", 2)
    for first in range(len(endings)):
        suffix = "." + ".".join(endings[first:])
        if suffix in _BY_SUFFIX:
            return suffix
    return ""


def without_suffix(name: str) -> str:
    """Take a known suffix off a name. Other dots stay, as in TS_1.5."""
    return name[: len(name) - len(format_suffix(name))]


def format_name(name: str) -> str | None:
    """Name the format that a file's name stands for, if any."""
    image_format = _BY_SUFFIX.get(format_suffix(name))
    return image_format.name if image_format else None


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
        image_format = _ZARR if path.is_dir() else _BY_SUFFIX.get(format_suffix(path.name))
        if image_format is None or image_format.read_headers is None:
            raise UnreadableError(f"it is not of a format that Patchwell reads ({KNOWN_SUFFIXES})")
        refuse_empty(path)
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
    return replace(header.coarser[level - 1](), coarser=header.coarser[level:])


def refuse_empty(path: Location) -> None:
    """Raise `UnreadableError` for a file of no bytes, which each reader would describe in its own puzzling way."""
    if not path.stat().st_size and path.is_file():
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
