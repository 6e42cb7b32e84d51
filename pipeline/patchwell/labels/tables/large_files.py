"""Sizing up a file of labels before it is read, so that one that `memory` can't hold is refused at once."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from patchwell.core import limits
from patchwell.core.lazy import lazy_property
from patchwell.core.units import memory_option
from patchwell.errors import OptionError, SourceError
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location, is_local
from patchwell.fs.text import read_bytes, read_text

LONGEST_LINE = 1_000_000
# What Python takes while tables are read, which is before the compiled kernels are loaded.
_RESIDENT_WHILE_READING = 150_000_000
# A refusal also asks for room to convert in, which spares the user a second one.
_RESIDENT_WHILE_CONVERTING = 400_000_000
# A smaller file is never what is wrong with a small `memory`.
_NEGLIGIBLE_FILE = 500_000
_NEGLIGIBLE_COST = 4_000_000
# Bytes of memory. Decoding makes several copies, and one wide character widens all the others.
_COST_A_DECODED_BYTE = 6
_COST_A_JSON_VALUE = 50
_COST_A_JSON_CONTAINER = 100
_PIECE = 2**18


@dataclass(frozen=True)
class MemoryLimit:
    """The room that there is for reading labels.

    Attributes:
        total: The option `memory`, in bytes. None is no limit.
        taken: The bytes that the list of items and the caller's own machinery take.
    """

    total: int | None = None
    taken: int = 0

    def fits(self, cost: int) -> bool:
        """Tell whether there is room for so many bytes."""
        if self.total is None or cost <= _NEGLIGIBLE_COST:
            return True
        return _RESIDENT_WHILE_READING + self.taken + cost <= self.total

    def require(self, path: Location, cost: int) -> None:
        """Raise `OptionError` unless there is room for a file that takes `cost` bytes to read."""
        if not self.fits(cost):
            enough = memory_option(_RESIDENT_WHILE_CONVERTING + self.taken + cost)
            raise OptionError(f"{path}: reading it needs {enough}")


NO_LIMIT = MemoryLimit()


class TextFile:
    """A text file, sized up in one quick pass. A small file isn't looked at, and counts as costing nothing.

    Raises:
        SourceError: It can't be read.
        OptionError: It lies at a URL, and doesn't even fit in `memory` as it is.
    """

    def __init__(self, path: Location, memory: MemoryLimit) -> None:
        self.path = path
        self._memory = memory
        self._byte_counts = np.zeros(256, np.int64)
        self._download = b""
        self._can_stream = False
        with reaching(path):
            size = path.stat().st_size
        # One that is over the limit is refused when it is read.
        if not _NEGLIGIBLE_FILE < size <= limits.TABLE_BYTES:
            return
        if not is_local(path):  # Not every server that hands out a table can serve it in pieces.
            memory.require(path, size)
            self._download = read_bytes(path)
        with reaching(path), self._open() as file:
            self._count_bytes(file)

    @property
    def size(self) -> int:
        """The number of bytes."""
        return int(self._byte_counts.sum())

    @property
    def line_count(self) -> int:
        """The number of lines, whichever system ended them."""
        return max(self.count(b"\n"), self.count(b"\r"))

    def count(self, characters: bytes) -> int:
        """Return how often any of these characters occurs."""
        return int(self._byte_counts[list(characters)].sum())

    def require_room(self, cost: int) -> None:
        """Raise `OptionError` unless there is room for `lines`, and for `cost` bytes that are made of them."""
        # More memory wouldn't help such a file, so its line is the cause to name.
        if self.size > LONGEST_LINE * (self.line_count + 1):
            raise _endless(str(self.path))
        decoding = 0 if self._can_stream else _COST_A_DECODED_BYTE * self.size
        self._memory.require(self.path, len(self._download) + decoding + cost)

    def json_text(self, cost: int = 0) -> str:
        """Return the whole text, or raise `OptionError` unless there is room to parse it and for `cost` bytes more."""
        values = _COST_A_JSON_VALUE * self.count(b",:") + _COST_A_JSON_CONTAINER * self.count(b"[{")
        return self.whole_text(values + cost)

    def whole_text(self, cost: int) -> str:
        """Return the whole text, or raise `OptionError` unless there is room for it and for `cost` bytes more."""
        self._memory.require(self.path, _COST_A_DECODED_BYTE * self.size + cost)
        return read_text(self.path)

    def lines(self) -> Iterator[str]:
        """Yield the lines of what `read_text` gives, with their ends. A large file in UTF-8 is never held whole."""
        if not self._can_stream:
            yield from split_lines(self.path, self._text)
            return
        try:
            with reaching(self.path), io.TextIOWrapper(self._open(), "utf-8") as file:
                for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                    if len(line) > LONGEST_LINE:
                        raise _endless(f"{self.path}, line {number}")
                    yield line.replace("\N{BYTE ORDER MARK}", "")
        except UnicodeDecodeError:
            raise SourceError(f"{self.path}: it changed while it was read; run again") from None

    @lazy_property
    def _text(self) -> str:
        return read_text(self.path)

    def _open(self) -> BinaryIO:
        return io.BytesIO(self._download) if self._download else self.path.open("rb")

    def _count_bytes(self, file: BinaryIO) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")()
        is_utf8 = True
        while piece := file.read(_PIECE):
            self._byte_counts += np.bincount(np.frombuffer(piece, np.uint8), minlength=256)
            try:
                decoder.decode(piece)
            except UnicodeDecodeError:
                is_utf8 = False
        unfinished_character, _ = decoder.getstate()
        # `read_text` has rules for a NUL and for the mark that ends a DOS file.
        self._can_stream = is_utf8 and not unfinished_character and not self.count(b"\0\x1a")


def split_lines(path: Location, text: str) -> Iterator[str]:
    """Yield the lines of a file's text with their ends, or raise `SourceError` at one that is absurdly long.

    `io.StringIO` would copy the text, at four bytes a character.
    """
    start = 0
    number = 1
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if end - start > LONGEST_LINE:
            raise _endless(f"{path}, line {number}")
        yield text[start:end]
        start = end
        number += 1


def parse_json(text: str, where: Location | str, **settings: Any) -> Any:
    """Parse as `json.loads` does with these settings, or raise a `SourceError` that starts with `where`."""
    try:
        return json.loads(text, **settings)
    except RecursionError:
        raise SourceError(f"{where}: it is nested too deeply") from None
    except ValueError as error:
        raise SourceError(f"{where}: it is cut short or not valid JSON ({error})") from None


def _endless(where: str) -> SourceError:
    return SourceError(f"{where}: a line has over {LONGEST_LINE:,} characters; a table has a row on each line")
