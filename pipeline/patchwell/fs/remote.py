"""The backend for URLs. Every request to an fsspec file system is made here, or by `s3_ranges` on its behalf.

None is answered from fsspec's cache of listings, since other machines write too.
"""

import errno
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, BinaryIO

from patchwell.fs.backend import Backend, NewFile, Status
from patchwell.fs.failures import UnsupportedError, as_os_error, requesting
from patchwell.fs.ranges import Span
from patchwell.fs.s3_ranges import RANGES_AT_ONCE, try_ranges

if TYPE_CHECKING:
    from patchwell.fs.url import Url

# Each store has its own names for these.
_ETAG_FIELDS = ("ETag", "etag")
_TIME_FIELDS = ("LastModified", "last_modified", "Last-Modified", "mtime", "updated", "modify", "created")

# Their clients list a whole tree at once.
_OBJECT_STORES = ("s3", "gcs", "abfs")

_FOLDER = Status(is_folder=True)
_NO_LISTINGS = "HTTP has no listings, so only single files are read"
# An upload buffers one block. S3 takes no smaller parts than 5 MiB.
_UPLOAD_BLOCK_BYTES = 2**23


class RemoteBackend(Backend["Url"]):
    """Objects on any fsspec file system.

    Each method takes `url.fs` before it enters `requesting`, since a missing package is no fault of a request.
    """

    # Each small file costs a round trip.
    concurrency = 16

    def status(self, url: "Url") -> Status:
        fs = url.fs
        key = url.key
        is_web = _is_web(fs)
        if is_web and ("*" in key or key.lower().endswith(".zarr")):
            raise UnsupportedError(_NO_LISTINGS)
        with requesting():
            fs.invalidate_cache(key)
            entry = fs.info(key)
        if is_web and entry.get("mimetype") == "text/html":
            raise UnsupportedError("it is a web page; over HTTP, only single files are read")
        return _status_of(entry)

    def has_folders(self, url: "Url") -> bool:
        """Whether its protocol has listings, which HTTP doesn't."""
        return not _is_web(url.fs)

    def listing(self, folder: "Url", *, deep: bool) -> dict[str, Status]:
        """List a folder's entries, or with `deep` its files at any depth, by their paths below it."""
        fs = folder.fs
        key = folder.key
        if _is_web(fs):
            raise UnsupportedError(_NO_LISTINGS)
        fs.invalidate_cache(None if deep else key)
        entries = _files_below(fs, key) if deep else _entries_in(fs, key)
        fs.invalidate_cache(key)

        prefix = key.strip("/")
        if prefix:
            prefix += "/"
        found = {}
        for entry in entries:
            name = entry["name"].strip("/")
            if not name.startswith(prefix):
                continue
            # Consoles make folders of empty objects whose names end in a slash.
            is_folder_marker = entry["name"].endswith("/")
            if not is_folder_marker:
                found[name.removeprefix(prefix)] = _status_of(entry)
            elif not deep:
                found[name.removeprefix(prefix)] = _FOLDER
        return found

    def names(self, folder: "Url") -> list[str]:
        return list(self.listing(folder, deep=False))

    def sizes_below(self, folder: "Url") -> dict[str, int]:
        try:
            statuses = self.listing(folder, deep=True)
        except FileNotFoundError:
            return {}
        return {path: status.st_size for path, status in statuses.items()}

    def free_bytes(self, url: "Url") -> None:
        return None

    def read(self, url: "Url") -> bytes:
        fs = url.fs
        key = url.key
        if _is_s3(fs):
            # Without a range, s3fs first asks for the size. An empty object has no range, though.
            try:
                with requesting():
                    return bytes(fs.cat_file(key, start=0))
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        with requesting():
            return bytes(fs.cat_file(key))

    def read_ranges(self, ranges: Sequence[tuple["Url", int, int]]) -> list[bytes | OSError]:
        """Read a (url, start, stop) range of each of some objects on one file system, concurrently where it can.

        A range that fails gives its error in place of its bytes, so that the caller knows which object to name.
        """
        if not ranges:
            return []
        fs = ranges[0][0].fs
        keys = {url: url.key for url in {url for url, _, _ in ranges}}
        keyed = [(keys[url], start, stop) for url, start, stop in ranges]
        if not _is_s3(fs) or len(ranges) == 1:
            return _cat_ranges(fs, keyed)
        answers = try_ranges(fs, keyed)
        failed = [wanted for wanted, answer in zip(keyed, answers, strict=True) if answer is None]
        second_answers = iter(_cat_ranges(fs, failed))
        return [next(second_answers) if answer is None else answer for answer in answers]

    def read_spans(self, url: "Url", spans: Sequence[Span]) -> list[bytes]:
        """Read ranges of one source file, which may be of any size and on any server. The first failure is raised."""
        if _is_web(url.fs):
            return _read_from_web(url, spans)
        pieces = []
        for answer in self.read_ranges([(url, start, stop) for start, stop in spans]):
            if isinstance(answer, OSError):
                raise answer from None
            pieces.append(answer)
        return pieces

    def write(self, url: "Url", data: bytes | memoryview, /, **conditions: str) -> None:
        fs = url.fs
        with requesting():
            _make_folders(url)
            fs.pipe_file(url.key, bytes(data), **conditions)

    def open_for_writing(self, url: "Url", mode: str) -> BinaryIO:
        """Return fsspec's own file, whose errors aren't translated."""
        file: BinaryIO = url.fs.open(url.key, mode, block_size=_UPLOAD_BLOCK_BYTES)
        return file

    def new_file(self, url: "Url") -> NewFile:
        with requesting():
            _make_folders(url)
            return _Upload(self.open_for_writing(url, "wb"))

    def copy(self, old: "Url", new: "Url") -> None:
        fs = new.fs
        with requesting():
            _make_folders(new)
            fs.cp_file(old.key, new.key)

    def swap(self, url: "Url", expected: bytes | None, data: bytes, staging: "Url | None" = None) -> bool:
        """On S3 this is one step. Elsewhere only creating is, and replacing is a look followed by a write."""
        try:
            if expected is None:
                self.write(url, data, mode="create")
                return True
            etag = self.status(url).etag
            if self.read(url) != expected:
                return False
            if etag and _is_s3(url.fs):
                self.write(url, data, IfMatch=f'"{etag}"')
            else:
                self.write(url, data)
        except OSError:
            # Stores report a failed condition in many ways, and a write that was sent twice fails against itself.
            with suppress(FileNotFoundError):
                held = self.read(url)
                if held != expected:
                    return held == data
            raise
        return True

    def remove(self, url: "Url") -> None:
        fs = url.fs
        with suppress(FileNotFoundError), requesting():
            fs.invalidate_cache(url.key)
            fs.rm(url.key, recursive=True)
        # Only a look tells whether it is gone. s3fs passes over the keys that a bulk delete refuses, and fsspec calls
        # a file missing if it fails to look it up.
        with suppress(FileNotFoundError):
            if not self.status(url).is_folder or self.sizes_below(url):
                raise PermissionError(errno.EACCES, "the store didn't delete it; check the permission to delete")

    def sync_folder(self, folder: "Url") -> None:
        """An object is durable once it is written, so there is nothing to do."""


REMOTE = RemoteBackend()


class _Upload(NewFile):
    """An object that is sent in parts."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: bytes | memoryview) -> None:
        with requesting():
            self._file.write(data)

    def finish(self) -> None:
        with requesting():
            self._file.close()

    def close(self) -> None:
        if self._file.closed:
            return
        with suppress(Exception):
            self._file.discard()
        with suppress(AttributeError):
            self._file.closed = True  # Else collecting it would upload what there is.


def _is_web(fs: Any) -> bool:
    return "http" in fs.protocol


def _is_s3(fs: Any) -> bool:
    return "s3" in fs.protocol


def _entries_in(fs: Any, key: str) -> list[Mapping[str, Any]]:
    with requesting():
        return list(fs.ls(key, detail=True))


def _files_below(fs: Any, key: str) -> list[Mapping[str, Any]]:
    """List the files at any depth."""
    if any(protocol in fs.protocol for protocol in _OBJECT_STORES):
        with requesting():
            return list(fs.find(key, detail=True).values())
    # Elsewhere `find` takes a folder that it fails to list for an empty one, and the files would seem lost.
    found = []
    for entry in _entries_in(fs, key):
        if entry["type"] != "directory":
            found.append(entry)
        elif entry["name"].strip("/") != key.strip("/"):
            with suppress(FileNotFoundError):  # It was removed meanwhile.
                found += _files_below(fs, entry["name"])
    return found


def _make_folders(url: "Url") -> None:
    fs = url.fs
    if not fs.async_impl:  # Object stores have none, and would try to make the bucket.
        fs.makedirs(url.parent.key, exist_ok=True)


def _cat_ranges(fs: Any, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | OSError]:
    if not ranges:
        return []
    keys, starts, stops = map(list, zip(*ranges, strict=True))
    limit = {"batch_size": RANGES_AT_ONCE} if fs.async_impl else {}
    with requesting():
        answers = fs.cat_ranges(keys, starts, stops, on_error="return", **limit)
    return [_translated(answer) for answer in answers]


def _translated(answer: bytes | Exception) -> bytes | OSError:
    if isinstance(answer, MemoryError):
        raise answer
    if isinstance(answer, Exception):
        return as_os_error(answer)
    return answer


def _read_from_web(url: "Url", spans: Sequence[Span]) -> list[bytes]:
    """Read through a file, which notices a server that ignores ranges. `cat_ranges` would download all for each."""
    pieces = []
    with requesting(), url.fs.open(url.key, "rb", cache_type="none") as file:
        for start, stop in spans:
            try:
                file.seek(start)
                pieces.append(file.read(stop - start))
            except ValueError:
                raise UnsupportedError("its server doesn't serve ranges; download the file") from None
    return pieces


def _status_of(entry: Mapping[str, Any]) -> Status:
    if entry["type"] == "directory":
        return _FOLDER
    if entry.get("size") is None:
        raise UnsupportedError("its server gives no size, which reading by ranges needs")
    time = next((entry[name] for name in _TIME_FIELDS if entry.get(name)), 0)
    etag = next((entry[name] for name in _ETAG_FIELDS if entry.get(name)), "")
    return Status(is_folder=False, st_size=int(entry["size"]), st_mtime=_seconds(time), etag=str(etag).strip('"'))


def _seconds(time: datetime | str | float) -> float:
    """Return a store's time as seconds since 1970, or 0 if it makes no sense. A time without a zone is in UTC."""
    if isinstance(time, datetime):
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    if not isinstance(time, str):
        return float(time)
    for parse in (datetime.fromisoformat, parsedate_to_datetime):
        with suppress(ValueError):
            return _seconds(parse(time))
    return 0.0
