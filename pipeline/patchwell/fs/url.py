"""A place on an fsspec file system, which is used as a `pathlib.Path` is."""

import errno
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from patchwell.errors import OptionError
from patchwell.fs.backend import Status
from patchwell.fs.credentials import refuse_credentials
from patchwell.fs.failures import requesting
from patchwell.fs.ranges import FIRST_BYTES, RangeFile, Span
from patchwell.fs.remote import REMOTE

# What to install for each scheme.
_PACKAGES = {
    "s3": "'patchwell[s3]'",
    "s3a": "'patchwell[s3]'",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "abfs": "adlfs",
    "az": "adlfs",
    "http": "aiohttp",
    "https": "aiohttp",
}
# One letter is a drive, as in C://data.
_SCHEME = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_CHAIN = re.compile(r"::[A-Za-z][\w+.-]*://")


@dataclass
class _Answers:
    """What servers have said within one `remembering`."""

    # None stands for a URL at which there is nothing.
    statuses: dict["Url", Status | None] = field(default_factory=dict)
    # By folder, and whether the listing is deep.
    listings: dict[tuple["Url", bool], dict[str, Status]] = field(default_factory=dict)
    # By thread, the first bytes of its last file. A format's reader opens a file several times for one header.
    headers: dict[int, tuple["Url", bytes]] = field(default_factory=dict)


_ANSWERS: ContextVar[_Answers | None] = ContextVar("answers", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """List each folder only once within this block, and let that listing answer for everything in the folder.

    Outside such a block, each question about a `Url` is a request.
    """
    token = _ANSWERS.set(_Answers())
    try:
        yield
    finally:
        _ANSWERS.reset(token)


def is_url(text: str) -> bool:
    """Whether a text starts with a scheme, such as `s3://`."""
    return bool(_SCHEME.match(text))


@dataclass(frozen=True, order=True)
class Url:
    """A file or folder behind a URL. The members that it shares with `pathlib.Path` mean the same.

    It holds no connection, so it can be pickled and used after a fork. Its requests fail with `OSError`.
    """

    # Such as `s3://bucket`.
    host: str
    # The names below the host.
    steps: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Read a URL. Raises `OptionError` if it holds credentials, or is a chain such as `zip://a::s3://b`."""
        refuse_credentials(text)
        if _CHAIN.search(text):
            raise OptionError(f"{text}: chained URLs are not read; give the plain URL, and unpack any archive")
        scheme, _, rest = text.partition("://")
        host, _, path = rest.partition("/")
        return cls(f"{scheme.lower()}://{host}") / path

    def __str__(self) -> str:
        return "/".join([self.host, *self.steps])

    def __truediv__(self, below: str | PurePosixPath | Path) -> "Url":
        steps = list(self.steps)
        text = below if isinstance(below, str) else below.as_posix()
        for step in text.split("/"):
            if step == "..":
                del steps[-1:]
            elif step not in ("", "."):
                steps.append(step)
        return Url(self.host, tuple(steps))

    @property
    def name(self) -> str:
        if self.steps:
            return self.steps[-1]
        return self.host.partition("://")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parts(self) -> tuple[str, ...]:
        return self.host, *self.steps

    @property
    def parent(self) -> "Url":
        return Url(self.host, self.steps[:-1])

    @property
    def parents(self) -> list["Url"]:
        return [Url(self.host, self.steps[:depth]) for depth in reversed(range(len(self.steps)))]

    @property
    def fs(self) -> Any:
        """Its fsspec file system, of which each process has its own. Raises `OptionError` if none is installed."""
        import fsspec

        scheme = self.host.partition(":")[0]
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            if scheme in _PACKAGES:
                raise OptionError(f"{self}: it needs another package: pip install {_PACKAGES[scheme]}") from None
            raise OptionError(f"{self}: {error}") from None
        # Cloudflare's R2 refuses an upload whose parts differ in size.
        options = {"fixed_upload_size": True} if scheme in ("s3", "s3a") else {}
        with requesting():  # Some file systems connect at once.
            return fsspec.core.url_to_fs(f"{self.host}/", **options)[0]

    @property
    def key(self) -> str:
        """Its path, as its file system takes and lists it."""
        from fsspec.core import strip_protocol

        return str(strip_protocol(str(self)))

    def resolve(self) -> "Url":
        return self

    def stat(self) -> Status:
        status = self._status()
        if status is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return status

    def exists(self) -> bool:
        return self._status() is not None

    def is_file(self) -> bool:
        status = self._status()
        return status is not None and not status.is_folder

    def is_dir(self) -> bool:
        if not REMOTE.has_folders(self):
            return False
        status = self._status()
        return status is not None and status.is_folder

    def _status(self) -> Status | None:
        statuses = (_ANSWERS.get() or _Answers()).statuses
        if self in statuses:
            return statuses[self]
        # Below a folder that has been looked at, its neighbours will be asked about too, so one listing serves best.
        if any(folder in statuses for folder in self.parents) and REMOTE.has_folders(self):
            with suppress(PermissionError):  # One may be allowed into a folder, but not to list those above it.
                if not self.parent.is_dir():
                    return None
                return self.parent.entries().get(self.name)
        try:
            statuses[self] = REMOTE.status(self)
        except FileNotFoundError:
            statuses[self] = None
        return statuses[self]

    def entries(self, *, deep: bool = False) -> dict[str, Status]:
        """List what is in this folder, or with `deep` its files at any depth, by their paths below it."""
        listings = (_ANSWERS.get() or _Answers()).listings
        if (self, deep) in listings:
            return listings[self, deep]
        if deep:
            # A zarr image is listed whole for its fingerprint, and then again for one of its arrays.
            for folder in self.parents:
                if (folder, True) in listings:
                    return _entries_below(listings[folder, True], self.steps[len(folder.steps) :])
        listings[self, deep] = REMOTE.listing(self, deep=deep)
        return listings[self, deep]

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.entries())

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Match as a shell does: `**` is any folders, and a hidden name matches only if the pattern has the dot."""
        if not self.is_dir():
            return
        step, _, rest = pattern.partition("/")
        if step == "**" and rest:
            yield from self.glob(rest)
        for name, status in self.entries().items():
            is_hidden = name.startswith(".") and not step.startswith(".")
            if is_hidden or not fnmatchcase(name, step):
                continue
            if not rest:
                yield self / name
            elif status.is_folder:
                yield from (self / name).glob(pattern if step == "**" else rest)

    def read_bytes(self) -> bytes:
        return REMOTE.read(self)

    def open(self, mode: str, buffering: int = -1) -> BinaryIO:
        if mode == "rb":
            return RangeFile(self._read_spans, lambda: self.stat().st_size)
        return REMOTE.open_for_writing(self, mode)

    def _read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        answers = _ANSWERS.get()
        if answers is None or list(spans) != [(0, FIRST_BYTES)]:
            return REMOTE.read_spans(self, spans)
        thread = threading.get_ident()
        url, header = answers.headers.get(thread, (None, b""))
        if url != self:
            (header,) = REMOTE.read_spans(self, spans)
            answers.headers[thread] = (self, header)
        return [header]


def _entries_below(listing: dict[str, Status], steps: tuple[str, ...]) -> dict[str, Status]:
    """Cut a deep listing down to that of one subfolder."""
    prefix = "/".join(steps) + "/"
    return {path.removeprefix(prefix): status for path, status in listing.items() if path.startswith(prefix)}
