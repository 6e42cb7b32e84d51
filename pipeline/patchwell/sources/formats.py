"""Which reader takes which file. A new format is one module with SUFFIXES and read_headers, listed here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from patchwell.errors import SourceError
from patchwell.sources import mrc, tiff, zarr
from patchwell.sources.header import Header, UnreadableError


class Format(Protocol):
    @property
    def SUFFIXES(self) -> tuple[str, ...]: ...  # noqa: N802

    def read_headers(self, path: Path) -> list[Header]:
        """Describe each array in a file without reading its voxels."""


_FORMATS: dict[str, Format] = {"MRC": mrc, "TIFF": tiff, "zarr": zarr}
_BY_SUFFIX = {suffix: name for name, reader in _FORMATS.items() for suffix in reader.SUFFIXES}
KNOWN_SUFFIXES = " ".join(suffix for suffix in _BY_SUFFIX if suffix.count(".") == 1)


def format_suffix(name: str) -> str:
    """The longest known suffix that a name ends with, in lower case; empty if there is none."""
    return max((suffix for suffix in _BY_SUFFIX if name.lower().endswith(suffix)), key=len, default="")


def without_suffix(name: str) -> str:
    return name[: len(name) - len(format_suffix(name))]


def _format_name(path: Path) -> str | None:
    return "zarr" if path.is_dir() else _BY_SUFFIX.get(format_suffix(path.name))


def read_headers(path: Path) -> list[Header]:
    name = _format_name(path)
    with naming(path):
        if name is None:
            raise UnreadableError(f"it is not of a format that Patchwell reads ({KNOWN_SUFFIXES})")
        if not path.stat().st_size and path.is_file():
            raise UnreadableError("the file is empty")
        return _FORMATS[name].read_headers(path)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever a reader raises into an error that names the file."""
    try:
        yield
    except UnreadableError as error:
        raise SourceError(f"{path}: {error}") from None
    except OSError as error:
        raise SourceError(f"{path}: it can't be read ({error.strerror or error})") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise nearly every type on damaged data.
        cause = str(error) or type(error).__name__
        raise SourceError(f"{path}: it is damaged or not {_format_name(path)} ({cause})") from error
