"""Recognising a rerun that has nothing to do, without opening any of its many files.

A run surveys its inputs before it plans, and stores the survey's digest at the end. If the next survey is the same,
planning would find what it found before. That holds only if the survey covers all that planning reads, so there is none
for inputs that may lead elsewhere: lists, layouts, plugins, and annotations other than labels.
"""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import xxhash

from patchwell.config.options import FOLDERS, Options
from patchwell.config.sources import Sources, parse_sources
from patchwell.conversion.planning.plan import Plan
from patchwell.conversion.planning.settings import Settings, settle
from patchwell.conversion.planning.stored_sources import stored_sources
from patchwell.conversion.publish import Outcome
from patchwell.core.kinds import ARRAY_KINDS, Kind
from patchwell.errors import DatasetError, PatchwellError
from patchwell.formats import plugins
from patchwell.formats.registry import format_name
from patchwell.fs import system
from patchwell.fs.paths import Location, is_local, split_key
from patchwell.sources.discovery import Found
from patchwell.store.last_run import LastRun
from patchwell.store.locations import read_part
from patchwell.store.parts.part import damaged_parts
from patchwell.store.root import current_version, is_dataset
from patchwell.store.versions import READING_RULES, Version

# Fewer files are planned in a moment.
_LEAST_FILES = 1000
# A file that is written twice within one tick of its file system's clock keeps its times. FAT's is the longest.
_TICK_SECONDS = 2.0


class _NoSurveyError(Exception):
    """A change to the inputs might not show in a survey."""


class Survey(NamedTuple):
    """The options that a run goes by, and a digest of them and of all the files that planning would read."""

    options: Options
    digest: str


def survey(source: Sources, root: Location, given: Options) -> Survey | None:
    """Look at the state of the inputs. Return None if they are few, or if a change to them might not show.

    It raises nothing about bad inputs or options, which are for planning to explain.
    """
    with suppress(_NoSurveyError, PatchwellError, OSError, metadata.PackageNotFoundError):
        paths, settings = _inputs(source, root, given)
        digest = xxhash.xxh3_128(ascii([settings.options.model_dump(), sorted(settings.to_store)]).encode())
        count = 0
        for state in _states(paths, passed_over=os.path.realpath(root) if is_local(root) else ""):
            digest.update(state.encode(errors="surrogatepass"))
            count += 1
        if count >= _LEAST_FILES and not metadata.entry_points(group=plugins.GROUP):
            return Survey(settings.options, f"{metadata.version('patchwell')} {READING_RULES} {digest.hexdigest()}")
    return None


def _inputs(source: Sources, root: Location, given: Options) -> tuple[list[Path], Settings]:
    """Return the files and folders that a run reads, and the options that it goes by."""
    sources = parse_sources(source)
    folder = sources[0].location
    if sources[0].name or not is_local(folder) or not folder.is_dir():
        raise _NoSurveyError
    stored = None
    if is_dataset(root) and current_version(root):
        stored = stored_sources(sources, given, Version(root, None), has_tables=False)[""]
    settings = settle(folder, given, stored)
    options = settings.options
    if settings.layout or options.masks or options.annotated or options.paired or options.points:
        raise _NoSurveyError
    paths = [folder]
    if options.labels and options.labels != FOLDERS:
        table, _ = split_key(options.labels)
        if not is_local(table) or _may_lead_elsewhere(table.name):
            raise _NoSurveyError
        paths.append(table)
    return paths, settings


def _states(paths: list[Path], passed_over: str) -> Iterator[str]:
    """Yield a text for each file and folder at or below these paths, hidden or not."""
    latest_allowed = time.time() - _TICK_SECONDS
    visited = set()
    # Each is a path as it was found, and whether it may be a link.
    waiting = [(str(path), True) for path in paths]
    while waiting:
        path, may_be_link = waiting.pop()
        status = os.stat(path)  # noqa: PTH116
        is_folder = stat.S_ISDIR(status.st_mode)
        place = os.path.realpath(path) if may_be_link or is_folder else ""
        if not is_folder:
            touched = system.change_time(path, status)
            if max(status.st_mtime, touched / 1e9) > latest_allowed:
                raise _NoSurveyError
            yield f"{path}\0{place}\0{status.st_ino} {status.st_size} {status.st_mtime_ns} {touched}\0"
        elif place != passed_over:
            if place in visited:  # A link may lead back up the tree.
                raise _NoSurveyError
            visited.add(place)
            with os.scandir(path) as entries:
                waiting += sorted((entry.path, entry.is_symlink()) for entry in entries)
            yield f"{path}\0{place}\0"


def if_unchanged(root: Location, inputs: str) -> Outcome | None:
    """Return how the run ends, if the dataset was up to date with this survey and is still whole."""
    last_run = LastRun.read(root)
    if not last_run or (last_run.inputs, last_run.version) != (inputs, current_version(root)):
        return None
    with suppress(DatasetError):
        version = Version(root, last_run.version)
        version.check()
        names = {name for kind in ARRAY_KINDS for name in version.places(kind).names}
        if names.isdisjoint(damaged_parts(root)):
            for name in names:
                read_part(root, name).check()
            return Outcome(version, converted=0, published=False, notes=last_run.notes)
    return None


def remember(inputs: str, plan: Plan, outcome: Outcome) -> None:
    """Store the survey that was taken before a run which had no bad input, if a rerun would end just as that did."""
    # The notes of an update may be about what it changed.
    has_passing_notes = bool(outcome.notes) and outcome.published and plan.replaces is not None
    files = {id(image.file): image.file for image in plan.items.sources[Kind.IMAGE] if image}
    if has_passing_notes or plan.missing or not all(map(_is_surveyed, files.values())):
        return
    with suppress(DatasetError):
        LastRun(outcome.version.name, inputs, outcome.notes).write(plan.output)


def _is_surveyed(file: Found) -> bool:
    """Say whether a file's voxels lie below SOURCE for certain."""
    # Windows' rules find more roots and separators than the others'.
    companions = map(PureWindowsPath, file.companions)
    return not _may_lead_elsewhere(file.relative) and not any(path.anchor or ".." in path.parts for path in companions)


def _may_lead_elsewhere(name: str) -> bool:
    """An HDF5 file can have its arrays in other files."""
    return format_name(name) == "HDF5"
