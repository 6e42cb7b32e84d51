"""Recognising a rerun that has nothing to do, without opening any of its many files.

A run surveys its inputs before it plans, and stores the survey's digest at the end. If the next survey is the same,
planning would find what it found before. That holds only if the survey covers all that planning reads: the options, the
layout, the installed packages, and every place that SOURCE or an option names. Where the inputs may lead beyond those
places there is no survey, and the run plans.
"""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import xxhash

from patchwell.config.option_types import point_paths
from patchwell.config.options import FOLDERS, Options, class_file
from patchwell.config.sources import Sources, parse_sources
from patchwell.conversion.planning.plan import Plan
from patchwell.conversion.planning.settings import Settings, settle
from patchwell.conversion.planning.stored_sources import stored_sources
from patchwell.conversion.publish import Outcome
from patchwell.core.kinds import ARRAY_KINDS
from patchwell.errors import DatasetError, PatchwellError
from patchwell.formats import hdf5, plugins
from patchwell.fs import system
from patchwell.fs.paths import Location, is_local, located, split_key
from patchwell.store.last_run import LastRun
from patchwell.store.locations import read_part
from patchwell.store.parts.folders import damaged_parts
from patchwell.store.root import current_version, is_dataset
from patchwell.store.versions import READING_RULES, Version

# Fewer files are planned in a moment.
_LEAST_FILES = 1000
# The folder of a glob may hold anything. Beyond so many other files for each of SOURCE's, planning is the quicker way.
_MOST_OTHERS_A_FILE = 10
# A file that is written twice within one tick of its file system's clock keeps its times. FAT's is the longest.
_TICK_SECONDS = 2.0
# These are read without a look at the files beside them, unlike a detached header or one of a set of TIFFs.
_SELF_CONTAINED = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".geojson", ".ndjson", ".star", ".npy", ".npz")
# HDF5 can keep its arrays in any other file, and copick names a segmentation's classes in some folder above it.
_LEADING_ELSEWHERE = (*hdf5.SUFFIXES, ".hd5", "-multilabel.zarr")


class _NoSurveyError(Exception):
    """A change to the inputs might not show in a survey, or a survey would save no time."""


class Survey(NamedTuple):
    """The options that a run goes by, and a digest of them and of all the files that planning would read."""

    options: Options
    digest: str


def survey(source: Sources, root: Location, given: Options) -> Survey | None:
    """Look at the state of the inputs. Return None if they are few, or if a change to them might not show.

    It raises nothing about bad inputs or options, which are for planning to explain.
    """
    with suppress(_NoSurveyError, PatchwellError, OSError, metadata.PackageNotFoundError):
        return _survey(source, root, given)
    return None


def _survey(source: Sources, root: Location, given: Options) -> Survey:
    sources = parse_sources(source)
    folder = sources[0].location
    is_list = bool(sources[0].name)
    if is_list or not is_local(folder) or not folder.is_dir():
        raise _NoSurveyError
    stored = None
    if is_dataset(root) and current_version(root):
        stored = stored_sources(sources, given, Version(root, None), has_tables=False)[""]
    settings = settle(folder, given, stored)
    layout = settings.layout
    if layout and layout.download and layout.download.is_listed:
        raise _NoSurveyError

    # What waits to settle is taken by a later run, although it hasn't changed.
    walk = _Walk(root, least_age=max(_TICK_SECONDS, settings.settling.seconds))
    walk.add(layout.folder if layout else folder, most=sys.maxsize)
    if walk.count < _LEAST_FILES or metadata.entry_points(group=plugins.GROUP):
        raise _NoSurveyError
    most = walk.count * (1 + _MOST_OTHERS_A_FILE)
    for place in _other_places(settings):
        walk.add(place, most)

    context = [folder, settings.options.model_dump(), sorted(settings.to_store), layout, _installed_packages()]
    walk.digest.update(ascii(context).encode())
    return Survey(settings.options, f"{metadata.version('patchwell')} {READING_RULES} {walk.digest.hexdigest()}")


def _other_places(settings: Settings) -> Iterator[Location]:
    """Yield the files, folders and globs that a run reads besides its items."""
    options = settings.options
    labels = None if options.labels == FOLDERS else options.labels
    for text in filter(None, (options.masks, options.annotated, options.paired, labels, class_file(options))):
        place, _ = split_key(text)
        yield place
    if options.points:
        yield from (located(text) for _, text in point_paths(options.points))
    if settings.layout and settings.layout.spacing_table:
        yield settings.layout.spacing_table


def _installed_packages() -> list[str]:
    """Name each with its version. With another package, a file that was left out may be read."""
    return sorted(record.name for folder in sys.path for record in Path(folder).glob("*.dist-info"))


class _Walk:
    """Digests the state of files and folders, hidden or not.

    A folder's own times count too. They show a file that came and went, and that the last run may have read.

    Args:
        root: The dataset, which may lie among its inputs and is passed over.
        least_age: The seconds for which everything must have been left alone.
    """

    def __init__(self, root: Location, least_age: float) -> None:
        self.digest = xxhash.xxh3_128()
        self.count = 0
        self._dataset = os.path.realpath(root) if is_local(root) else ""
        self._latest_allowed = time.time() - least_age
        self._listed: set[str] = set()

    def add(self, place: Location, most: int) -> None:
        """Add all that a file, folder or glob may stand for, unless that takes `count` beyond `most`."""
        if not is_local(place):
            raise _NoSurveyError
        if not (place.is_file() and place.name.lower().endswith(_SELF_CONTAINED)):
            place = next(filter(Path.is_dir, (place, *place.parents)), place)
        # Each is a path as it was found, and whether it may be a link.
        waiting = [(str(place), True)]
        while waiting:
            path, may_be_link = waiting.pop()
            status = os.stat(path)  # noqa: PTH116
            is_folder = stat.S_ISDIR(status.st_mode)
            real_path = os.path.realpath(path) if may_be_link or is_folder else ""
            if is_folder and real_path == self._dataset:
                continue
            self._add_state(path, real_path, status)
            # Masks may lie among the items, and a link may lead back up the tree.
            if is_folder and real_path not in self._listed:
                self._listed.add(real_path)
                with os.scandir(path) as entries:
                    waiting += sorted((entry.path, entry.is_symlink()) for entry in entries)
            if self.count > most:
                raise _NoSurveyError

    def _add_state(self, path: str, real_path: str, status: os.stat_result) -> None:
        touched = system.change_time(path, status)
        is_recent = max(status.st_mtime, touched / 1e9) > self._latest_allowed
        if is_recent or path.lower().endswith(_LEADING_ELSEWHERE):
            raise _NoSurveyError
        state = f"{path}\0{real_path}\0{status.st_ino} {status.st_size} {status.st_mtime_ns} {touched}\0"
        self.digest.update(state.encode(errors="surrogatepass"))
        self.count += 1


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
    may_note_changes = bool(outcome.notes) and outcome.published and plan.replaces is not None
    if may_note_changes or plan.missing:
        return
    with suppress(DatasetError):
        LastRun(outcome.version.name, inputs, outcome.notes).write(plan.output)
