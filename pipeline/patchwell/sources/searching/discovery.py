"""Finding the input files under a SOURCE, which is a file, a folder or a glob, on a disk or at a URL."""

import re
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import accumulate

from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.messages import counted, natural_order, some
from patchwell.errors import SourceError
from patchwell.formats.dicom import files as dicom_files
from patchwell.formats.registry import (
    data_files,
    describe_known_formats,
    format_suffix,
    is_image_file,
    plugin_problems,
    read_headers,
    without_suffix,
)
from patchwell.formats.zarr import image as zarr
from patchwell.fs.failures import reaching, unless_passing
from patchwell.fs.files import entries as entries_of
from patchwell.fs.files import glob
from patchwell.fs.paths import Location, is_local, path_below
from patchwell.sources.searching.detached import DataFileIndex, with_headers
from patchwell.sources.searching.newer_formats import is_newer, newer_twins, unasked_newer_files

# What lies beside images without being one, and so needs no mention.
_SIDECAR = re.compile(
    r"(?i).*\.(com|csv|db|geojson|ini|json|log|md|mdoc|mod|ndjson|ome|pdf|rawtlt|star|tbl|tlt|toml|tsv|txt"
    r"|xf|xlsx|xml|ya?ml)"
    r"|readme.*|licen[cs]e.*|.*~"
)
_ZARR_GROUP = re.compile(r"(?i)(\.ome)?\.zarr/")
_TLT_ANGLE = rb"\S+"
_MDOC_ANGLE = rb"(?m)^TiltAngle *= *(\S+)"
# How scanners name DICOM files that have no suffix, such as IM0001 or 1.2.840.1.
_SLICE_NAME = r"[A-Za-z_]{0,6}[0-9][0-9._]*"

# Says whether a folder is to be passed over.
SkipFolder = Callable[[Location], bool]


@dataclass(frozen=True, slots=True)
class Found:
    """A file or a zarr folder, or several files of one folder that are read together."""

    # The folder that paths count from.
    base: Location
    # The path below `base`, which `include` and `exclude` match. Of several files, it is the first one's.
    relative: str
    # The names of the files that are read together.
    members: tuple[str, ...] = ()
    # The names of the files beside them that hold their voxels, if they are headers alone.
    companions: tuple[str, ...] = ()
    # A folder inside it that is no part of it.
    without: str = ""
    # Joining a path is slow, and most readers hold on to this one anyway.
    _path: Location | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def stamped(self) -> tuple[Location, tuple[str, ...], str]:
        """The arguments for `fingerprint` that cover all its files."""
        if not self.companions:
            return self.path, self.members, self.without
        return (self.base / self.relative).parent, (*(self.members or [self.name]), *self.companions), self.without

    @property
    def path(self) -> Location:
        """The file, or the members' folder."""
        path = self._path
        if path is None:
            path = self.base / self.relative
            path = path.parent if self.members else path
            object.__setattr__(self, "_path", path)
        return path

    @property
    def name(self) -> str:
        return self.relative.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.relative.rpartition("/")[0]

    @property
    def id(self) -> str:
        """The relative path without its suffix, and without that of any zarr group on the way."""
        return without_suffix(_ZARR_GROUP.sub("/", self.relative))


@dataclass(frozen=True)
class FileFilter:
    """Which of the files under SOURCE are wanted."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    # The only folder below SOURCE to look in.
    within: str = ""
    # The only paths to choose from, if a layout has listed them.
    among: Container[str] | None = None
    # Whether the dataset was begun by the first release, which passed over the formats that came later.
    first_formats_only: bool = False

    def takes(self, relative: str) -> bool:
        """Whether the file at this path below SOURCE is wanted."""
        if self.within and not relative.startswith(f"{self.within}/"):
            return False
        if self.among is not None and relative not in self.among:
            return False
        if self.include and not matches(relative, self.include):
            return False
        return not matches(relative, self.exclude)


@dataclass(frozen=True)
class Listing:
    """The inputs that were found, in natural order."""

    files: list[Found]
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    # The globs of `include` and `exclude` that match no file.
    unmatched_globs: list[str] = field(default_factory=list)
    # The tables, JSON and other texts that lie beside the inputs.
    sidecars: list[Found] = field(default_factory=list)


def matches(relative: str, patterns: Sequence[str]) -> bool:
    """Whether any glob matches a path below SOURCE, a folder on that path, or a name in it. `*` crosses folders."""
    if not patterns:
        return False
    names = relative.split("/")
    candidates = [*names, *accumulate(names, "{}/{}".format)]
    globs = [pattern.removeprefix("./").removeprefix("**/").rstrip("/") for pattern in patterns]
    return any(fnmatchcase(candidate, pattern) for pattern in globs for candidate in candidates)


def find_files(source: Location, file_filter: FileFilter, skip: SkipFolder, stored: Collection[str] = ()) -> Listing:
    """List the inputs in a file, folder or glob. `stored` has the paths below it that the dataset was made from.

    Raises:
        SourceError: There is no input, or a folder can't be listed.
    """
    base, entries = list_files(source, skip, file_filter.within)
    with reaching(source):
        is_named_outright = len(entries) == 1 and base / entries[0] == source
        entries = with_headers(base, entries)
        if is_named_outright:
            # A file that the user names is taken whatever it is called.
            name = entries[0].rstrip("/")
            return Listing([Found(base, name, companions=data_files(base, name))])
        return _choose_inputs(source, base, entries, file_filter, stored)


def list_files(path: Location, skip: SkipFolder, within: str = "") -> tuple[Location, list[str]]:
    """Return the folder that paths count from, and every file and zarr image below it, in natural order.

    A zarr image's path ends in a slash. `within` names the only folder to look in.
    """
    with reaching(path):
        base, starts = _expand(path)
        if within:
            starts = [within]
        known = {"": False}
        asks_for_labels = zarr.LABELS in path.parts[len(base.parts) :]

        def is_passed_over(folder: str) -> bool:
            """A glob may reach inside a zarr image or a skipped folder. Only an image's labels may be asked for."""
            if folder not in known:
                parent = folder.rpartition("/")[0]
                known[folder] = is_hidden_in(parent, folder) or skip(base / folder) or zarr.is_image(base / folder)
            return known[folder]

        def is_hidden_in(parent: str, child: str) -> bool:
            is_asked_for = asks_for_labels and child == f"{parent}/{zarr.LABELS}" and not skip(base / parent)
            return is_passed_over(parent.rpartition("/")[0] if is_asked_for else parent)

        entries: set[str] = set()
        for start in starts:
            if not is_hidden_in(start.rpartition("/")[0], start):
                entries.update(_walk(base, start, skip, ancestors=()))
        return base, sorted(entries, key=natural_order)


def _expand(path: Location) -> tuple[Location, list[str]]:
    """Return the folder that paths count from, and what a file, folder or glob stands for below it."""
    if path.is_file() or (path.is_dir() and zarr.is_image(path)):
        return path.parent, [path.name]
    if path.is_dir():
        return path, [""]
    base = next((folder for folder in path.parents if _may_be_folder(folder) and folder.is_dir()), None)
    found = glob(base, path_below(base, path)) if base else []
    if not base or not found:
        raise SourceError(f"{path}: there is no such file or folder")
    return base, [relative.rstrip("/") for relative in found]


def _may_be_folder(folder: Location) -> bool:
    """A local folder may have a glob's marks in its own name. A server isn't asked about such a name."""
    return is_local(folder) or not re.search(r"[*?]", "/".join(folder.steps))


def _walk(base: Location, relative: str, skip: SkipFolder, ancestors: tuple[Location, ...]) -> Iterator[str]:
    path = base / relative
    if not path.is_dir():
        yield relative
        return
    if relative and zarr.is_image(path):
        yield f"{relative}/"
        return
    if skip(path) or path.resolve() in ancestors:  # A link may lead back up the tree.
        return
    with reaching(path, "listed"):
        children = {name: is_folder for name, is_folder in entries_of(path).items() if not _is_hidden(name)}
    prefix = f"{relative}/" if relative else ""
    ancestors = (*ancestors, path.resolve())
    for name, is_folder in children.items():
        if is_folder:
            yield from _walk(base, prefix + name, skip, ancestors)
        else:
            yield prefix + name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _choose_inputs(
    source: Location, base: Location, entries: list[str], file_filter: FileFilter, stored: Collection[str]
) -> Listing:
    stored = set(stored)
    diagnostics = Diagnostics()
    inputs = []
    sidecars = []
    other_formats = []
    for entry in entries:
        file = Found(base, entry.rstrip("/"))
        if not file_filter.takes(file.relative):
            continue
        if _is_input(base, entry) or (entry in stored and format_suffix(entry)):
            inputs.append(file)
        elif _is_sidecar(entry):
            sidecars.append(file)
        elif entry in stored:
            # Its plugin has gone, and its items must not go with it.
            diagnostics.reject(InputError(entry, f"{file.path}: it is no longer of {describe_known_formats()}"))
        else:
            other_formats.append(entry)

    ids = {file.relative: file.id for file in inputs}
    left_out = newer_twins(ids, stored, diagnostics)
    if file_filter.first_formats_only:
        left_out |= unasked_newer_files(ids.keys() - left_out, stored, file_filter.include, diagnostics)
    detached = DataFileIndex(base)
    left_out |= detached.paths(ids.keys() - left_out)
    inputs = [
        Found(base, file.relative, companions=detached.names(file.relative))
        for file in inputs
        if file.relative not in left_out
    ]
    sidecars = [file for file in sidecars if file.relative not in left_out]
    if other_formats:
        # The voxels of a header that is left out aren't worth a note either.
        of_any_header = detached.paths(filter(is_newer, entries))
        other_formats = [entry for entry in other_formats if entry not in of_any_header]

    if not inputs:
        if any(_is_input(base, entry) for entry in entries):
            raise SourceError(f"{source}: `include` and `exclude` leave none of its files")
        message = f"{source}: it holds no file of {describe_known_formats()}"
        if other_formats:
            message += f"; it has {some(other_formats)}"
        raise SourceError(message)

    inputs = _of_one_kind(inputs, stored, diagnostics)
    for problem in plugin_problems():
        diagnostics.warn(problem)
    if other_formats:
        diagnostics.warn(f"{counted(len(other_formats), 'file')} of other formats left out: {some(other_formats)}")
    unmatched_globs = [
        pattern
        for pattern in (*file_filter.include, *file_filter.exclude)
        if not any(matches(entry.rstrip("/"), [pattern]) for entry in entries)
    ]
    return Listing(inputs, diagnostics, unmatched_globs, sidecars)


def _is_sidecar(relative: str) -> bool:
    return bool(_SIDECAR.fullmatch(relative.rpartition("/")[2]))


def _is_input(base: Location, entry: str) -> bool:
    if entry.endswith("/") or is_image_file(base, entry):
        return True
    if format_suffix(entry) or _is_sidecar(entry):
        return False
    return dicom_files.has_magic(base / entry) or _is_cut_dicom_slice(base / entry)


def _is_cut_dicom_slice(path: Location) -> bool:
    """Recognise a DICOM file that was cut before its magic word, which would leave a series short without a sign."""
    with unless_passing(OSError):
        if path.stat().st_size > dicom_files.MAGIC_END or not re.fullmatch(_SLICE_NAME, path.name):
            return False
        neighbours = sorted(neighbour.name for neighbour in path.parent.iterdir())
        return any(dicom_files.has_magic(path.parent / name) for name in neighbours[:3])
    return False


def _of_one_kind(inputs: list[Found], stored: Collection[str], diagnostics: Diagnostics) -> list[Found]:
    """Reject the tilt series among other files. For a dataset of tilt series, reject the other files."""
    tilt_series = {file.relative for file in inputs if _is_tilt_series(file)}
    if len(tilt_series) in (0, len(inputs)):
        return inputs
    others = {file.relative for file in inputs} - tilt_series
    strays = tilt_series
    cause = "it is a tilt series beside volumes"
    if others.isdisjoint(stored) and not tilt_series.isdisjoint(stored):
        strays = others
        cause = "it is no tilt series, as the dataset's items are"
    for file in inputs:
        if file.relative in strays:
            diagnostics.reject(InputError(file.relative, f"{file.path}: {cause}; choose with `include` or `exclude`"))
    return [file for file in inputs if file.relative not in strays]


def _is_tilt_series(file: Found) -> bool:
    """A tilt series has the shape of a volume, so only its name or the file of its angles gives it away."""
    suffix = format_suffix(file.relative).removesuffix(".gz").removesuffix(".bz2")
    if suffix != ".mrc":
        return suffix in (".st", ".ali", ".preali")
    if file.id.endswith(("_ali", "_preali")) or (file.base / f"{file.id}.rawtlt").exists():
        return True
    # These also lie beside reconstructions, so there has to be an angle for each section.
    angle_files = {f"{file.id}.tlt": _TLT_ANGLE, f"{file.relative}.mdoc": _MDOC_ANGLE, f"{file.id}.mdoc": _MDOC_ANGLE}
    for name, pattern in angle_files.items():
        if not (file.base / name).is_file():
            continue
        with unless_passing(OSError, SourceError):
            angles = re.findall(pattern, (file.base / name).read_bytes())
            if len(set(angles)) > 1 and len(angles) == read_headers(file.path, None)[0].array.shape[0]:
                return True
    return False
