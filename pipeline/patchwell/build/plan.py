"""Stage 1: from headers alone, decide what the dataset will hold and what must be converted. Writes nothing."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from patchwell.build.blocks import Blocks, fit_blocks
from patchwell.build.carry_over import carry_over
from patchwell.errors import OptionError, SourceError
from patchwell.geometry import Geometry
from patchwell.grid import Grid
from patchwell.labels.matching import Labels, match_points
from patchwell.options import Options, parse_options
from patchwell.paths import StrPath, absolute_path
from patchwell.sources.find import Found, find_files
from patchwell.sources.source import Source, open_sources
from patchwell.store.parts import Part, intact_part, part_names_by_key
from patchwell.store.root import is_dataset, version_to_replace
from patchwell.store.versions import Version
from patchwell.wording import counted, grouped_notes, natural_order, some

_USUAL_PATCH = {3: 64, 2: 256}
_MOST_FAULTS_SHOWN = 100


@dataclass(frozen=True)
class Job:
    blocks: Blocks
    recipe: dict[str, Any]
    key: str


@dataclass(frozen=True, eq=False)
class Plan:
    source: Path
    output: Path
    options: Options
    previous: Version | None
    # Each item's file below SOURCE, by id, in the dataset's order.
    files: Mapping[str, str]
    finished: Mapping[str, Part]
    jobs: Sequence[Job]
    threads: int
    grid: Grid
    labels: Labels
    notes: Sequence[str]


def plan(source: StrPath, output: StrPath, given: Options, reserved: int = 0) -> Plan:
    """`reserved` is the bytes of `memory` that the caller's own machinery takes."""
    source, output = _local_path(source, "SOURCE"), _local_path(output, "OUTPUT")
    name = version_to_replace(output)
    previous = Version(output, name) if name else None
    options = _with_inherited(given, previous)
    _check_apart(source, output)

    found, notes = find_files(source, options.include, options.exclude, skip=is_dataset)
    sources = _open_all(found, options)
    kept = carry_over(previous, source, sources, options)
    notes += kept.notes
    notes += grouped_notes((one.id, one.notes) for one in sources.values())

    geometries = {item: part.geometry for item, part in kept.parts.items()}
    geometries |= {item: one.geometry for item, one in sources.items()}
    geometries = {item: geometries[item] for item in sorted(geometries, key=natural_order)}
    _check_alike(source, geometries)
    grid = _grid(list(geometries.values()), options)
    labels = match_points(geometries, options, kept.labels)

    finished = kept.parts | _adopted(output, sources.values(), options)
    pending = [one for item, one in sources.items() if item not in finished]
    blocks, threads = fit_blocks(pending, options, reserved)
    jobs = [Job(one, *_recipe(one.source, options)) for one in blocks]
    files = {item: sources[item].file.relative if item in sources else kept.files[item] for item in geometries}
    return Plan(
        source, output, options, previous, files, finished, jobs, threads, grid, labels, [*notes, *labels.notes]
    )


def raise_faults(faults: Sequence[str]) -> None:
    """One error for every bad file of a run."""
    distinct = list(dict.fromkeys(faults))
    if len(distinct) == 1:
        raise SourceError(distinct[0])
    if distinct:
        lines = distinct[:_MOST_FAULTS_SHOWN] + (["..."] if len(distinct) > _MOST_FAULTS_SHOWN else [])
        raise SourceError(
            "\n  ".join([f"{len(distinct):,} inputs can't be used (`exclude` leaves files out):", *lines])
        )


def _local_path(path: StrPath, role: str) -> Path:
    text = os.fspath(path)
    if not text or "://" in text:
        raise OptionError(f"{role} must be a local path; URLs and empty paths are not read")
    return absolute_path(text)


def _with_inherited(given: Options, previous: Version | None) -> Options:
    named = given.model_dump(exclude_unset=True)
    if named.get("points"):
        named["points"] = _local_path(named["points"], "`points`")
    return parse_options({**(previous.options if previous else {}), **named})


def _check_apart(source: Path, output: Path) -> None:
    if source.resolve().is_relative_to(output.resolve()) or is_dataset(source):
        raise OptionError(f"{source}: SOURCE is in a Patchwell dataset; the order is SOURCE, then OUTPUT")
    for folder in output.resolve().parents:
        if any((folder / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")):
            raise OptionError(f"{output}: OUTPUT lies inside the zarr store {folder}; choose a place outside it")


def _open_all(found: Sequence[Found], options: Options) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    faults = []
    for file in found:
        try:
            for source in open_sources(file, options):
                other = sources.setdefault(source.id, source)
                if other is not source:
                    raise SourceError(f"{file.path}: its id {source.id!r} is also that of {other.file.path}")
        except SourceError as error:
            faults.append(str(error))
    raise_faults(faults)
    return sources


def _check_alike(source: Path, geometries: Mapping[str, Geometry]) -> None:
    kinds = defaultdict(list)
    for item, geometry in geometries.items():
        kinds[f"{geometry.ndim}D with {counted(geometry.channels, 'channel')}"].append(item)
    if len(kinds) > 1:
        listed = "; ".join(f"{kind}: {some(items)}" for kind, items in kinds.items())
        raise SourceError(f"{source}: its items can't share a batch ({listed}); choose with `include` or `exclude`")


def _grid(geometries: Sequence[Geometry], options: Options) -> Grid:
    ndim = geometries[0].ndim
    if ndim == 2 and len(options.patch or ()) == 3:
        raise OptionError("`patch` has three sides, but the files say that they are 2D; pass axes=zyx if they aren't")
    fitting = [min(_USUAL_PATCH[ndim], *sides) for sides in zip(*(one.shape for one in geometries), strict=True)]
    return Grid.checked(options.patch or fitting, options.stride, ndim, "patch")


def _recipe(source: Source, options: Options) -> tuple[dict[str, Any], str]:
    """All that decides a part's contents, and a digest of it."""
    shaping = options.model_dump(mode="json", include={"spacing", "dtype", "max_error", "clip"})
    recipe = {"id": source.id, "fingerprint": source.fingerprint, "axes": list(source.axes), **shaping}
    return recipe, xxhash.xxh3_64_hexdigest(json.dumps(recipe, sort_keys=True).encode())


def _adopted(output: Path, sources: Iterable[Source], options: Options) -> dict[str, Part]:
    """The parts that earlier runs finished for these sources, published or not."""
    names = part_names_by_key(output)
    adopted = {}
    for source in sources:
        recipe, key = _recipe(source, options)
        parts = (intact_part(output, name) for name in names.get(key, ()))
        if part := next((part for part in parts if part and part.recipe == recipe), None):
            adopted[source.id] = part
    return adopted
