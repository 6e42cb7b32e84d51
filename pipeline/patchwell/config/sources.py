"""SOURCE as it is given: one path, or a list of sources that each have a name and options of their own."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from patchwell.config.options import OPTION_FIELDS, Options, parse_options, with_paths_from
from patchwell.core.messages import some, suggestion
from patchwell.errors import OptionError
from patchwell.fs.paths import Location, StrPath, located

# One path, or a list of paths and of mappings such as {"source": "krios/", "name": "a", "points": "picks.csv"}.
Sources = StrPath | Sequence[StrPath | Mapping[str, Any]]
# The same in the types that JSON has, as a flow's parameter needs them.
PlainSources = str | list[str | dict[str, Any]]

# The options that each source of a list may have to itself. All others are for the whole dataset.
OWN_OPTIONS = (
    *("include", "exclude", "subset", "key", "axes", "spacing", "channels", "level", "monochrome1"),
    *("masks", "paired", "points", "labels", "id_column", "label_column", "columns", "classes"),
    *("mask_type", "ignore", "annotated", "missing_masks", "rle_order"),
    *("trust_headers", "flip_masks", "slice_order"),
    *("point_units", "point_spacing", "point_axes"),
)
ENTRY_KEYS = ("name", "source", *OWN_OPTIONS)

_MOST_SOURCES = 1000
_MOST_PATH_CHARACTERS = 4096
_NAME = re.compile(r"\w[\w .+@=,()-]{0,99}(?<! )")
_GLOB_MARK = re.compile(r"[*?\[]")
_SUFFIXES = re.compile(r"(?i)(\.ome)?\.[a-z][a-z0-9]{1,3}(\.gz|\.bz2)?$")


@dataclass(frozen=True)
class GivenSource:
    """One source of a dataset.

    Attributes:
        name: What its items' ids start with. It is empty for a SOURCE that was not given in a list.
        location: Its file, folder, glob or URL.
        options: Those of `OWN_OPTIONS` that were given for it alone.
    """

    name: str
    location: Location
    options: Options


def parse_sources(given: Sources, folder: StrPath = "", *, none_resets: bool = False) -> list[GivenSource]:
    """Check SOURCE, and make its paths absolute.

    Args:
        given: A path, or a list of sources.
        folder: Where relative paths start.
        none_resets: Let the word `none` stand for an option's default.

    Raises:
        OptionError: It is neither, a source has a bad key or value, or two sources have one name.
    """
    if not isinstance(given, list | tuple):
        return [GivenSource("", locate(given, "SOURCE", folder), Options())]
    if not 1 <= len(given) <= _MOST_SOURCES:
        raise OptionError(f"SOURCE lists {len(given):,} sources; it takes from 1 to {_MOST_SOURCES:,}")
    by_name: dict[str, GivenSource] = {}
    for number, entry in enumerate(given, 1):
        try:
            source = _parse_entry(entry if isinstance(entry, Mapping) else {"source": entry}, folder, none_resets)
        except OptionError as error:
            raise OptionError(f"source {number}: {error}") from None
        # Ids become file names, and some disks don't tell letter cases apart.
        first = by_name.setdefault(source.name.casefold(), source)
        if first is not source:
            raise OptionError(
                f"the sources {first.location} and {source.location} are both called {source.name!r}; "
                "give each a `name`, as in {'name': 'day1', 'source': 'day1/tomograms'}"
            )
    return list(by_name.values())


def plain_sources(given: Sources, folder: StrPath = "", *, none_resets: bool = False) -> PlainSources:
    """Return SOURCE in JSON's types and with absolute paths, for another process. It is as `parse_sources` else."""
    sources = parse_sources(given, folder, none_resets=none_resets)
    if not sources[0].name:
        return str(sources[0].location)
    entries: list[str | dict[str, Any]] = []
    for source in sources:
        options = source.options.model_dump(mode="json", exclude_unset=True)
        entries.append({"name": source.name, "source": str(source.location), **options})
    return entries


def with_recipe_sources(given: Sources, of_recipe: PlainSources | None) -> Sources:
    """Give each source the name and the options that a recipe has for the same place. Those given beat them.

    Raises:
        OptionError: The recipe lists sources and SOURCE is no list, so that their options would be lost.
    """
    if not isinstance(of_recipe, list):
        return given
    if not isinstance(given, list | tuple):
        raise OptionError("the recipe lists sources, so SOURCE must be a list too, such as ['krios/', 'glacios/']")
    by_place = {entry["source"]: entry for entry in of_recipe if isinstance(entry, dict)}
    entries = [entry if isinstance(entry, Mapping) else {"source": entry} for entry in given]
    return [{**by_place.get(str(locate(entry.get("source"), "`source`")), {}), **entry} for entry in entries]


def id_prefix(name: str) -> str:
    """Return what the ids of a source's items start with. Those of a lone SOURCE start with nothing."""
    return f"{name}/" if name else ""


def source_name(item: str) -> str:
    """Return the name of the source that an id would be from, in a dataset that has several."""
    name, slash, _ = item.partition("/")
    return name if slash else ""


def describe_sources(sources: Sequence[GivenSource]) -> str:
    """Return SOURCE as one line of text."""
    if not sources[0].name:
        return str(sources[0].location)
    return ", ".join(f"{source.name}={source.location}" for source in sources)


def locate(path: object, argument: str, folder: StrPath = "") -> Location:
    """Return the place that an argument names.

    Raises:
        OptionError: It is no path or URL, or can't be one.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        hint = "; save an array with numpy.save, and give the file" if hasattr(path, "shape") else ""
        raise OptionError(f"{argument} must be a path or a URL, not {type(path).__name__}{hint}")
    if not text:
        raise OptionError(f"{argument} must be a path or a URL; an empty one is not read")
    if len(text) > _MOST_PATH_CHARACTERS:
        raise OptionError(f"{argument} must be a path or a URL, and {len(text):,} characters are too many for one")
    if "\0" in text:
        raise OptionError(f"{argument} must be a path or a URL, and none holds a NUL character")
    return located(text, folder)


def _parse_entry(entry: Mapping[str, Any], folder: StrPath, none_resets: bool) -> GivenSource:
    for key in entry:
        if not isinstance(key, str):
            raise OptionError(f"its keys must be text, not {type(key).__name__}")
        if key in ENTRY_KEYS:
            continue
        if key in OPTION_FIELDS:
            raise OptionError(f"`{key}` is for the whole dataset, so give it once, outside the sources")
        hint = suggestion(key, ENTRY_KEYS) or f"; it takes {some(ENTRY_KEYS, len(ENTRY_KEYS))}"
        raise OptionError(f"a source has no key {key!r:.200}{hint}")
    if "source" not in entry:
        raise OptionError("it needs the key `source`, with its file, folder, glob or URL")

    location = locate(entry["source"], "`source`", folder)
    name = entry.get("name")
    if name is None:
        name = _default_name(location)
    if not isinstance(name, str):
        raise OptionError(f"its `name` must be text, not {type(name).__name__}; put it in quotes")
    if not _NAME.fullmatch(name):
        raise OptionError(f"{name!r:.200} can't start an id; give it a `name` of letters, digits, _ and -")
    own = parse_options({key: entry[key] for key in OWN_OPTIONS if key in entry}, none_resets=none_resets)
    return GivenSource(name, location, with_paths_from(folder, own))


def _default_name(location: Location) -> str:
    """Name a source after its file or folder, or after the folder that a glob starts in."""
    name = location.name
    for path in (location, *location.parents):
        if _GLOB_MARK.search(path.name):
            name = path.parent.name
    return _SUFFIXES.sub("", name)
