"""What Patchwell has to know of a file format to read it. Built-in formats and plugins are described alike."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from patchwell.formats.header import Header
from patchwell.fs.paths import Location


@dataclass(frozen=True)
class ImageFormat:
    """A file format, and the functions that read it.

    Each function gets the file's path. That is a `pathlib.Path`, or for a URL an object with the same `open("rb")`,
    `stat().st_size`, `name`, `parent` and `/`. They may be called on several threads at once.

    Attributes:
        name: The format's name in messages, as it reads after "it is not".
        suffixes: The endings of its files' names, such as `.spi` or `.spi.gz`. They match in any letter case, and are
            no part of an item's id.
        read_headers: Takes a path and the option `key`, and returns a `Header` for each array in the file. It reads no
            voxels. It raises `UnreadableError` to refuse the file.
        recognises: Tells from a file's content whether it is of this format. With it, a file of any name is read if it
            is named outright.
        shared_suffixes: Further endings, which other kinds of files have too. In a folder, such a file is taken only
            if `recognises` accepts it.
        data_files: Names the files beside a header that hold its voxels. They are then no items of their own, and
            an item is converted again if one of them changes.
    """

    name: str
    suffixes: tuple[str, ...]
    read_headers: Callable[[Location, str | None], list[Header]]
    _: KW_ONLY
    recognises: Callable[[Location], bool] | None = None
    shared_suffixes: tuple[str, ...] = ()
    data_files: Callable[[Location], Sequence[str]] | None = None

    @property
    def all_suffixes(self) -> tuple[str, ...]:
        """Its own suffixes and the shared ones."""
        return *self.suffixes, *self.shared_suffixes
