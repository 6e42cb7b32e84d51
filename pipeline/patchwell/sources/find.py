"""Finding the input files under a SOURCE, and giving them ids."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from patchwell.errors import SourceError
from patchwell.sources import zarr
from patchwell.sources.formats import KNOWN_SUFFIXES, format_suffix, without_suffix
from patchwell.wording import counted, natural_order, some

# Says whether a folder is to be passed over.
Skip = Callable[[Path], bool]

# What lies beside images without being one, and so needs no mention.
_SIDECAR = re.compile(
    r"(?i).*\.(com|csv|db|ini|json|log|md|mdoc|mod|ndjson|pdf|rawtlt|star|tlt|toml|tsv|txt|xf|xml|ya?ml)"
    r"|readme.*|licen[cs]e.*|.*~"
)


@dataclass(frozen=True)
class Found:
    path: Path
    # The path below SOURCE, which `include` and `exclude` match.
    relative: str

    @property
    def id(self) -> str:
        return without_suffix(re.sub(r"(?i)(\.ome)?\.zarr/", "/", self.relative))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_selected(relative: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    """Globs match the path below SOURCE, a folder on that path, or a name in it. `*` crosses folders."""
    path = PurePosixPath(relative)
    forms = [relative, *path.parts, *map(str, path.parents[:-1])]

    def matches(patterns: Sequence[str]) -> bool:
        bare = [pattern.removeprefix("./").removeprefix("**/").rstrip("/") for pattern in patterns]
        return any(fnmatchcase(form, pattern) for pattern in bare for form in forms)

    return (not include or matches(include)) and not matches(exclude)


def find_files(
    source: Path, include: Sequence[str], exclude: Sequence[str], skip: Skip
) -> tuple[list[Found], list[str]]:
    """The inputs in a file, folder or glob, in natural order, and notes on what was passed over."""
    if source.is_file() or (source.is_dir() and zarr.is_image(source)):
        return [Found(source, source.name)], []
    if source.is_dir():
        base, tops = source, [source]
    else:
        base = next(folder for folder in source.parents if folder.is_dir())
        matches = glob.glob(str(source.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
        tops = [base / match for match in matches]
        if not tops:
            raise SourceError(f"{source}: there is no such file or folder")

    paths = {path for top in tops if not _is_within_input(top, base, skip) for path in _walk(top, skip, ())}
    every = [Found(path, path.relative_to(base).as_posix()) for path in paths]
    every.sort(key=lambda file: natural_order(file.relative))
    chosen = [file for file in every if is_selected(file.relative, include, exclude)]
    inputs = [file for file in chosen if _is_input(file.path)]
    foreign = [file.relative for file in chosen if not _is_input(file.path) and not _SIDECAR.fullmatch(file.path.name)]
    if inputs:
        _check_no_tilt_series(source, inputs)
        idle = [one for one in (*include, *exclude) if not any(is_selected(file.relative, [one], []) for file in every)]
        notes = {
            f"{counted(len(foreign), 'file')} of other formats left out: {some(foreign)}": foreign,
            f"no file matches {some(idle)} in `include` or `exclude`": idle,
        }
        return inputs, [note for note, cause in notes.items() if cause]
    if any(_is_input(file.path) for file in every):
        raise SourceError(f"{source}: `include` and `exclude` leave none of its files")
    seen = f"; it has {some(foreign)}" if foreign else ""
    raise SourceError(f"{source}: it holds no file of a format that Patchwell reads ({KNOWN_SUFFIXES}){seen}")


def _check_no_tilt_series(source: Path, inputs: list[Found]) -> None:
    """A tilt series has the shape of a volume, so only its suffix gives it away."""
    tilts = [file.relative for file in inputs if format_suffix(file.relative) in (".st", ".ali")]
    if 0 < len(tilts) < len(inputs):
        raise SourceError(f"{source}: it has tilt series ({some(tilts)}) beside volumes; choose with `include`")


def _is_input(path: Path) -> bool:
    return bool(format_suffix(path.name)) or path.is_dir()


def _is_within_input(path: Path, base: Path, skip: Skip) -> bool:
    """Whether a glob has reached inside a zarr image or a skipped folder."""
    folders = [base / folder for folder in path.relative_to(base).parents[:-1]]
    return any(skip(folder) or zarr.is_image(folder) for folder in folders)


def _walk(path: Path, skip: Skip, above: tuple[Path, ...]) -> Iterator[Path]:
    if not path.is_dir() or zarr.is_image(path):
        yield path
    elif not skip(path) and path.resolve() not in above:  # A link may lead back up the tree.
        try:
            children = [child for child in path.iterdir() if not is_hidden(child.name)]
        except OSError as error:
            raise SourceError(f"{path}: it can't be listed ({error.strerror})") from error
        within = (*above, path.resolve())
        for child in children:
            yield from _walk(child, skip, within)
