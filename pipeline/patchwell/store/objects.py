"""The store's dealings with fsspec file systems. None goes by a cached listing, since other machines write too."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from patchwell.errors import PatchwellError, is_passing
from patchwell.urls import Url

_REQUESTS_AT_ONCE = 32


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Each backend's client raises types of its own."""
    try:
        yield
    except (OSError, MemoryError, PatchwellError):
        raise
    except Exception as error:
        raise OSError(errno.EIO if is_passing(error) else errno.EINVAL, str(error) or type(error).__name__) from error


@_as_os_errors()
def read(url: Url) -> bytes:
    # With a start, s3fs doesn't first ask for the size. No stored file is empty.
    return bytes(url.fs.cat_file(url.key, start=0))


def read_ranges(ranges: Sequence[tuple[Url, int, int]]) -> list[bytes | OSError]:
    """Concurrently, where the backend can. They are all of one file system."""
    fs, (urls, starts, stops) = ranges[0][0].fs, zip(*ranges, strict=True)
    keys, limit = {url: url.key for url in set(urls)}, {"batch_size": _REQUESTS_AT_ONCE} if fs.async_impl else {}
    results = fs.cat_ranges([keys[url] for url in urls], list(starts), list(stops), on_error="return", **limit)
    return [_os_error(one) if isinstance(one, Exception) else one for one in results]


def _os_error(error: Exception) -> OSError:
    try:
        with _as_os_errors():
            raise error
    except OSError as converted:
        return converted


@_as_os_errors()
def status(url: Url) -> dict[str, Any]:
    url.fs.invalidate_cache(url.key)
    return dict(url.fs.info(url.key))


@_as_os_errors()
def modified(url: Url) -> float:
    return float(url.fs.modified(url.key).timestamp())


@_as_os_errors()
def children(url: Url) -> list[str]:
    url.fs.invalidate_cache(url.key)
    try:
        paths = [path.rstrip("/") for path in url.fs.ls(url.key, detail=False)]
    except FileNotFoundError:
        return []
    return sorted(path.rpartition("/")[2] for path in paths if path != url.key)


@_as_os_errors()
def sizes_below(url: Url) -> dict[str, int]:
    url.fs.invalidate_cache(url.key)
    found, top = url.fs.find(url.key, detail=True), f"{url.key}/"
    return {path.removeprefix(top): int(one["size"]) for path, one in found.items() if path.startswith(top)}


def _make_folders(url: Url) -> None:
    if not url.fs.async_impl:  # Object stores have none, and would try to make the bucket.
        url.fs.makedirs(url.parent.key, exist_ok=True)


@_as_os_errors()
def write(url: Url, data: bytes, **conditions: str) -> None:
    _make_folders(url)
    url.fs.pipe_file(url.key, data, **conditions)


def swap(url: Url, expected: bytes | None, data: bytes) -> bool:
    """Write only if the object holds `expected`, or for None is absent. Says whether it did.

    On S3 that is one step. Elsewhere only creating is, and replacing is a look followed by a write.
    """
    try:
        if expected is None:
            write(url, data, mode="create")
            return True
        tag = status(url).get("ETag")
        if read(url) != expected:
            return False
        write(url, data, **({"IfMatch": tag} if tag and "s3" in url.fs.protocol else {}))
    except OSError:
        # Backends report a failed condition in many ways, and a write that was sent twice fails against itself.
        with suppress(FileNotFoundError):
            if (held := read(url)) != expected:
                return held == data
        raise
    return True


@_as_os_errors()
def copy(old: Url, new: Url) -> None:
    _make_folders(new)
    new.fs.cp_file(old.key, new.key)


@_as_os_errors()
def remove(url: Url) -> None:
    url.fs.invalidate_cache(url.key)
    with suppress(FileNotFoundError):
        url.fs.rm(url.key, recursive=True)


class Upload:
    """An object that appears whole once it is finished, or not at all."""

    @_as_os_errors()
    def __init__(self, url: Url) -> None:
        _make_folders(url)
        self._file: Any = url.open("wb")

    @_as_os_errors()
    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)

    @_as_os_errors()
    def finish(self) -> None:
        self._file.close()

    def close(self) -> None:
        if not self._file.closed:
            with suppress(Exception):
                self._file.discard()
            with suppress(AttributeError):
                self._file.closed = True  # Else collecting it would upload what there is.
