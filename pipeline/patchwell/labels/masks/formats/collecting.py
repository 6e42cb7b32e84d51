"""Finding the item that an annotation is about, and gathering each item's shapes into layers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import counted, dimensions, some
from patchwell.errors import SourceError
from patchwell.formats.header import UnreadableError
from patchwell.fs.failures import reaching
from patchwell.fs.paths import Location
from patchwell.labels.array_annotations import KIND_WORDS
from patchwell.labels.masks.formats.coarsening import coarsened
from patchwell.labels.masks.formats.drawing import Drawing, Shape, Stroke
from patchwell.labels.masks.layers import Layer, drawn
from patchwell.labels.matching.names import ItemNames, words
from patchwell.labels.tables.large_files import MemoryLimit, TextFile, parse_json
from patchwell.sources.levels import at_full_resolution
from patchwell.sources.searching.discovery import Found
from patchwell.sources.source import Source

# In place of a class's name, this and a number stand for that value of a plain mask.
PLAIN_VALUE = "\0"
# The first erases what was drawn before, and the second marks what nobody labelled.
BACKGROUND = f"{PLAIN_VALUE}0"
UNANNOTATED = f"{PLAIN_VALUE}-1"

_BYTES_A_SHAPE = 400
# What JSON of another structure than its format's makes Python raise.
_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


@dataclass
class _Sheet:
    """What one file says about one item."""

    image: Source
    file: Found
    fingerprint: int
    # The strokes of each class, in the order in which the classes were met.
    strokes: dict[str, list[Stroke]] = field(default_factory=dict)
    # The classes that the file lists for all its items. Unlike those of `strokes`, they take no layer.
    listed: tuple[str, ...] = ()


class Collector:
    """Is told by the readers what their files hold, and makes each item's layers of it.

    Args:
        images: The items, by id.
        diagnostics: Collects the warnings.
        memory: The room that there is for reading.
        numbers_objects: Whether each object gets a number of its own, for an instance mask.
        folders: Those in which the JSON files and tables lie.

    Attributes:
        images: The items at their full resolution, whose pixels the annotations count.
        looked_for: The classes of which every annotated item has none, unless it has shapes of them.
        faults: The error of each item whose annotation is bad.
        held_bytes: The memory that the shapes take.
    """

    def __init__(
        self,
        images: Mapping[str, Source],
        diagnostics: Diagnostics,
        memory: MemoryLimit,
        *,
        numbers_objects: bool,
        folders: Collection[Location],
    ) -> None:
        self.images = {item: at_full_resolution(image) for item, image in images.items()}
        self._as_read = images
        self.names = ItemNames(images)
        self.diagnostics = diagnostics
        self.looked_for: dict[str, None] = {}
        self.faults: dict[str, SourceError] = {}
        self.held_bytes = 0
        self._memory = memory
        self._folders = folders
        self.numbers_objects = numbers_objects
        self._fingerprint = 0
        self._file: Found
        self._sheets: defaultdict[str, list[_Sheet]] = defaultdict(list)
        self._object_numbers: defaultdict[str, dict[object, int]] = defaultdict(dict)
        self._strays: dict[str, None] = {}

    @property
    def memory(self) -> MemoryLimit:
        """The room that is left for reading a file."""
        return replace(self._memory, taken=self._memory.taken + self.held_bytes)

    def begin(self, file: Found, fingerprint: int) -> None:
        """Say which file the next calls are about."""
        self._file = file
        self._fingerprint = fingerprint

    def read_json(self, path: Location) -> Any:
        """Parse a file. Raises `SourceError` if it is no JSON, and `OptionError` if it doesn't fit in `memory`."""
        return parse_json(TextFile(path, self.memory).json_text(), path)

    def image_named(self, name: str) -> Source | None:
        """Find the item of a name in a file. Raises `UnreadableError` if the name fits several."""
        found = [item for item in self.names.matches(name) if not self._is_namesake(self.images[item], self._file)]
        if len(found) > 1:
            raise UnreadableError(f"{name!r} could be any of {some(found)}; write it with its folder")
        return self.images[found[0]] if found else None

    def image_of(self, file: Found, *, is_only_file: bool = False) -> Source | None:
        """Find the item that a file is named after, or whose name its folder has."""
        path = file.relative.rpartition(".")[0] or file.relative
        bare = _bare(path)
        for name in filter(None, (path, bare, file.folder, _bare(file.folder))):
            found = self.names.by_ending(name) or self.names.in_folder(name)
            if len(found) != 1:
                # Annotations usually lie in a folder of their own, which is no part of an id.
                found = self.names.by_ending(name.rpartition("/")[2])
            if len(found) == 1 and not self._is_namesake(self.images[found[0]], file):
                return self.images[found[0]]
        if is_only_file and len(self.images) == 1:
            return next(iter(self.images.values()))
        return None

    def _is_namesake(self, image: Source, file: Found) -> bool:
        """Tell whether an item is as train/1.png is to valid/coco.json, where both folders have both files."""
        if len(self._folders) < 2:
            return False
        path = image.file.path
        own_folder = file.path.parent
        if own_folder not in self._folders or own_folder in path.parents:
            return False
        with reaching(own_folder):
            return any(
                folder in self._folders and (own_folder / "/".join(path.parts[len(folder.parts) :])).exists()
                for folder in path.parents
            )

    def leave_out(self, name: str) -> None:
        """Record that there is no item for the annotations of this name."""
        self._strays[name] = None

    def warn(self, message: str) -> None:
        """Warn about the present file."""
        self.diagnostics.warn(message, about=[self._file.relative])

    @contextmanager
    def reading(self, where: str = "", image: Source | None = None) -> Iterator[None]:
        """Name the file, and the line or object, in whatever is wrong with it.

        With an `image`, that item alone is rejected, and reading goes on. Otherwise `SourceError` is raised.
        """
        try:
            yield
        except UnreadableError as error:
            self._fail(where, str(error), image)
        except KeyError as error:
            self._fail(where, f"it has no {error}", image)
        except _MALFORMED as error:
            self._fail(where, f"it is malformed ({error})", image)

    def cover(self, image: Source, names: Iterable[str] = ()) -> None:
        """Say that the present file annotates an item, even if with nothing, and has looked for these classes."""
        sheet = self._sheet(image)
        for name in names:
            sheet.strokes.setdefault(name, [])

    def list_classes(self, image: Source, names: tuple[str, ...]) -> None:
        """Say that the present file annotates an item, and give all the file's classes, which other files may lack."""
        self._sheet(image).listed = names

    def classes_of(self, item: str) -> list[str]:
        """Return the classes of which an item has none, unless it has shapes of them."""
        return [*self.looked_for, *(name for sheet in self._sheets.get(item, ()) for name in sheet.listed)]

    def draw(self, image: Source, name: str, shape: Shape, *, part_of: object, plane: int = 0) -> None:
        """Add a shape of a class. Those of one file with the same name and `part_of` are one object."""
        strokes = self._sheet(image).strokes
        self.held_bytes += _BYTES_A_SHAPE + shape.nbytes
        if name == BACKGROUND:
            for earlier in strokes.values():
                earlier.append(Stroke(shape, plane, 0))
            return
        value = 1
        if name.startswith(PLAIN_VALUE):
            value = int(name.removeprefix(PLAIN_VALUE))
        elif self.numbers_objects:
            numbers = self._object_numbers[image.id]
            value = numbers.setdefault((self._fingerprint, name, part_of), len(numbers) + 1)
        strokes.setdefault(name, []).append(Stroke(shape, plane, value))

    def layers(self, reading: str) -> dict[str, list[Layer]]:
        """Return each sound item's layers, and warn of what had no item. `reading` is as for a `Layer`."""
        if self._strays:
            strays = list(self._strays)
            self.diagnostics.warn(f"{counted(len(strays), 'mask')} without an item left out: {some(strays)}")
        return {
            item: [layer for sheet in sheets for layer in _layers(sheet, reading)]
            for item, sheets in self._sheets.items()
            if item not in self.faults
        }

    def _sheet(self, image: Source) -> _Sheet:
        sheets = self._sheets[image.id]
        if not sheets or sheets[-1].file is not self._file:
            sheets.append(_Sheet(self._as_read[image.id], self._file, self._fingerprint))
        return sheets[-1]

    def _fail(self, where: str, cause: str, image: Source | None) -> None:
        place = f"{self._file.path}, {where}" if where else str(self._file.path)
        error = SourceError(f"{place}: {cause}")
        if image is None:
            raise error from None
        self.faults.setdefault(image.id, error)


def check_flat(image: Source, height: object = None, width: object = None) -> None:
    """Raise `UnreadableError` unless an item is a 2D image, of the size that its annotation states, if any."""
    shape = image.native.shape
    if len(shape) != 2:
        raise UnreadableError(f"it is drawn in 2D, but {image.id} is a volume; axes=nyx makes each slice an item")
    if not height or not width:
        return
    stated = (int(float(str(height))), int(float(str(width))))
    if stated != shape:
        hint = "; was it turned by its EXIF orientation?" if stated == shape[::-1] else ""
        raise UnreadableError(
            f"it is for an image of {dimensions(stated)}, but {image.id} is {dimensions(shape)}{hint}"
        )


def _bare(path: str) -> str:
    """Take a last word such as `annotations` off a path."""
    last_word = "".join(words(path)[-1:])
    if last_word in KIND_WORDS and path.lower().endswith(last_word):
        return path[: -len(last_word)].rstrip("_-. /")
    return path


def _layers(sheet: _Sheet, reading: str) -> Iterator[Layer]:
    if not sheet.strokes:
        yield Layer(drawn(sheet.image, sheet.file, sheet.fingerprint))
    for name, strokes in sheet.strokes.items():
        if level := sheet.image.traits.level:
            strokes = coarsened(strokes, level, sheet.image.native.extent)
        array = Drawing(sheet.image.native.extent, strokes) if strokes else None
        source = drawn(sheet.image, sheet.file, sheet.fingerprint, array)
        # Another image under the same name may lie elsewhere, which moves what is drawn by position.
        decided_by = f"{reading} {sheet.image.traits.to_world} {sheet.image.traits.slice_depths}"
        if name.startswith(PLAIN_VALUE):
            yield Layer(source, reading=decided_by)
        else:
            yield Layer(source, name, numbers_objects=True, reading=decided_by)
