"""Finding the item that a name in a label file refers to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection

from patchwell.core.lazy import lazy_property
from patchwell.formats.registry import without_suffix
from patchwell.labels.matching.reconstructions import undecorated

WORD = re.compile(r"[^\W_]+")
ZERO_PADDED = re.compile(r"0[0-9]+")
_WHOLE_FLOAT = re.compile(r"([0-9]+)[.,]0")
# It looks like any other space, and comes with text that was pasted from a page.
_NO_BREAK_SPACE = re.compile(r"[\u00a0\u202f]")


def folded(name: str) -> str:
    """Return a name in the form that it is compared in, whatever its letter case and whichever system wrote it."""
    # macOS stores accents as separate characters, and Windows paths have backslashes.
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/")


def words(name: str) -> list[str]:
    """Split a name into its runs of letters and digits, in lower case."""
    return WORD.findall(folded(name))


def letters_and_numbers(name: str) -> list[str]:
    """Split numbers from letters and drop their leading zeros, so that image007 can find mask7."""
    return [piece.lstrip("0") or "0" for piece in re.findall(r"[^\W\d_]+|\d+", folded(name))]


def mentions(text: str, name: str) -> bool:
    """Tell whether `name` stands in the text as a whole, and not as TS_1 does in TS_10."""
    text = folded(text)
    name = folded(name)
    start = text.find(name)
    while start >= 0:
        end = start + len(name)
        if not text[start - 1 : start].isalnum() and not text[end : end + 1].isalnum():
            return True
        start = text.find(name, start + 1)
    return False


def without_decimals(name: str) -> str:
    """Turn `1.0` into `1`. pandas saves a column of whole numbers that way once it has a gap."""
    whole = _WHOLE_FLOAT.fullmatch(name)
    return whole[1] if whole else name


def _path_parts(name: str) -> list[str]:
    """Split a path into its folded folders and file name. There is always at least one part."""
    return [part for part in _NO_BREAK_SPACE.sub(" ", folded(name)).split("/") if part not in ("", ".")] or [""]


def _end_alike(parts: list[str], other_parts: list[str]) -> bool:
    """Tell whether the longer of two paths ends with the shorter."""
    shorter = min(len(parts), len(other_parts))
    return parts[-shorter:] == other_parts[-shorter:]


def _split_ids(joined: str) -> list[str]:
    """Split ids that were joined with a NUL before each."""
    return joined.split("\0")[1:]


class ItemNames:
    """Looks up items by name. A name may be an id, a file's name or path, or a folder in an id, in any letter case."""

    def __init__(self, ids: Collection[str]) -> None:
        self._ids = ids
        self._allows_lost_zeros = False

    def allow_lost_zeros(self) -> None:
        """Let 7 stand for 007, as it does once a spreadsheet has saved it."""
        self._allows_lost_zeros = True

    def matches(self, name: str) -> list[str]:
        """Return the ids that fit best: none, one, or several if the name is ambiguous."""
        found = self.by_ending(name) or self.in_folder(name) or self.by_series(name)
        if found:
            return found
        if self._allows_lost_zeros:
            padded = self._padded_by_number.get(name, [])
            if len(padded) == 1:
                return self.matches(padded[0])
        whole = without_decimals(name)
        return self.matches(whole) if whole != name else []

    def by_ending(self, name: str) -> list[str]:
        """Return the ids that end with the name, or that it ends with."""
        stem = without_suffix(name)
        for exact in (name, stem):
            if exact in self._ids:
                return [exact]
        parts = _path_parts(stem)
        if parts[-1] not in self._by_file_name:
            whole = without_decimals(name)
            return self.by_ending(whole) if whole != name else []
        candidates = _split_ids(self._by_file_name[parts[-1]])
        return [item for item in candidates if _end_alike(_path_parts(item), parts)]

    def in_folder(self, name: str) -> list[str]:
        """Return the ids that lie in a folder of this name, or that are rows of a file of this name."""
        parts = _path_parts(without_suffix(name))
        candidates = self._by_folder.get(parts[-1], [])
        if len(parts) == 1:
            return list(candidates)
        path = f"/{'/'.join(parts)}/"
        return [item for item in candidates if path in f"/{'/'.join(_path_parts(item))}"]

    def by_series(self, name: str, *, decorated_only: bool = False) -> list[str]:
        """Return the ids that end like the name, but for what reconstruction adds to a tilt series' name.

        With `decorated_only`, an id that adds nothing is left out.
        """
        series = undecorated(_path_parts(without_suffix(name))[-1])
        found = _split_ids(self._by_series.get(series, ""))
        if decorated_only:
            return [item for item in found if _path_parts(item)[-1] != series]
        return found

    @lazy_property
    def _by_file_name(self) -> dict[str, str]:
        # The ids are joined in one string. Nearly every key has one id, and a list for each would double the memory.
        index: dict[str, str] = {}
        for item in self._ids:
            file_name = _path_parts(item)[-1]
            index[file_name] = f"{index.get(file_name, '')}\0{item}"
        return index

    @lazy_property
    def _by_series(self) -> dict[str, str]:
        by_file_name = self._by_file_name
        added: dict[str, str] = {}
        for file_name, joined_ids in by_file_name.items():
            series = undecorated(file_name)
            if series != file_name:
                added[series] = added.get(series, by_file_name.get(series, "")) + joined_ids
        if not added:
            return by_file_name  # A copy would cost memory.
        return by_file_name | added

    @lazy_property
    def _by_folder(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for item in self._ids:
            for folder in set(_path_parts(item)[:-1]):
                index[folder].append(item)
        return index

    @lazy_property
    def _padded_by_number(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for part in {*self._by_file_name, *self._by_folder}:
            if ZERO_PADDED.fullmatch(part):
                index[part.lstrip("0") or "0"].append(part)
        return index
