"""Downloads that open as they are. A layout says where the items lie, and fills in options."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from patchwell.config.options import Options
from patchwell.core.diagnostics import Diagnostics
from patchwell.core.messages import some
from patchwell.errors import OptionError, SourceError
from patchwell.formats.registry import without_suffix
from patchwell.fs.failures import reaching, unless_passing
from patchwell.fs.files import entries
from patchwell.fs.paths import Location
from patchwell.fs.text import read_text
from patchwell.sources.downloads import nnunet
from patchwell.sources.downloads.cases import Download
from patchwell.sources.downloads.medical import brats, total_segmentator
from patchwell.sources.downloads.portal import portal
from patchwell.sources.searching.discovery import FileFilter, Found

_COPICK_RUNS = "ExperimentRuns"
_COPICK_PICKS = "*/Picks/*.json"
# A tomogram lies directly in a VoxelSpacing folder, beside any features that were computed from it.
_COPICK_TOMOGRAM = re.compile(r"VoxelSpacing[^/]*/(?![^/]*_features)[^/]+$")
_DEFAULT_RECONSTRUCTION = "denoised"
_CZII_RADII = {
    "apo-ferritin": "60A",
    "beta-amylase": "65A",
    "beta-galactosidase": "90A",
    "ribosome": "150A",
    "thyroglobulin": "130A",
    "virus-like-particle": "135A",
}


@dataclass(frozen=True)
class KnownLayout:
    """A download that was recognised."""

    name: str
    # The one folder that holds the items.
    folder: Location
    # The options that it fills in, unless the user sets them.
    options: Mapping[str, Any] = field(default_factory=dict)
    # A table that gives each item's voxel size.
    spacing_table: Location | None = None
    # Whether each item is one reconstruction of a copick run, and is named after the run.
    by_run: bool = False
    # The names of the items' channels.
    channel_names: tuple[str, ...] = ()
    # The files to take, where they lie among others.
    download: Download | None = None
    # Whether sidecars give the spacing of TIFFs, and channels called CT are calibrated.
    is_nnunet: bool = False


def known_layout(source: Location, options: Options, stored_name: str | None = None) -> KnownLayout | None:
    """Recognise SOURCE as a known download, or as the folder of its items.

    `stored_name` is the layout that the dataset took SOURCE for, "" if it took it for none, and None if SOURCE is new.

    Raises:
        OptionError: `subset` is set, and SOURCE is no known layout that has that set.
    """
    with reaching(source):
        layout = None
        if source.is_dir():
            layout = (
                _nnunet_list(source, options, stored_name)
                or _recognise(source, options.subset)
                or _download(source, options, stored_name)
            )
    if layout is None and options.subset:
        raise OptionError(f"{source}: it is no known layout with a {options.subset} set; choose files with `include`")
    return layout


def _recognise(source: Location, subset: str | None) -> KnownLayout | None:
    parents: list[Location] = []
    for parent in source.parents[:2]:
        # The user may be allowed into SOURCE alone. At a URL, this look lets a listing answer all that follow.
        with suppress(PermissionError):
            if parent.is_dir():
                parents.append(parent)
    subsets = [subset] if subset else ["train", "test"]
    for recogniser in (_copick, _byu, _carvana, _cassava, _nnunet):
        layout = recogniser(source, subsets[0])
        if layout:
            return layout
        for parent, candidate_subset in product(parents, subsets):
            with suppress(PermissionError):
                layout = recogniser(parent, candidate_subset)
                if layout and source in (layout.folder, _outermost(layout.folder)):
                    return layout
    return None


def _download(source: Location, options: Options, stored_name: str | None) -> KnownLayout | None:
    """Sort out a download whose annotations lie among its images, unless it is read in the user's own way."""
    is_own_way = bool(options.masks or options.paired or options.points or options.key) and not options.subset
    if stored_name == "" or (is_own_way and not stored_name):
        return None
    with reaching(source, "listed"):
        folders = sorted(name for name, is_folder in entries(source).items() if is_folder and name[0] != ".")
    wanted = FileFilter(options.include, options.exclude)
    for sort_out in (total_segmentator, brats, portal):
        with suppress(PermissionError):
            download = sort_out(source, folders, wanted, options.subset or "train")
            if download and (download.name == stored_name or options.subset or not download.is_rearranged):
                return KnownLayout(download.name, source, download.options, download=download)
    return None


def _copick(root: Location, subset: str) -> KnownLayout | None:
    runs = _copick_runs(root, subset)
    if runs is None:
        return None
    pick_folders = [runs]
    if runs.parent.name == "static":
        pick_folders.append(runs.parent.parent / "overlay" / _COPICK_RUNS)
    stems = {str(folder): [file.stem for file in folder.glob(_COPICK_PICKS)] for folder in pick_folders}
    picks = [folder for folder in stems if stems[folder]]
    if not picks:
        return KnownLayout("copick", runs, by_run=True)
    objects = {stem.rpartition("_")[2] for folder in picks for stem in stems[folder]}
    radii = {name: radius for name, radius in _CZII_RADII.items() if name in objects}
    radii |= copick_objects(runs.parents[:3], _radii_by_name)
    options: dict[str, Any] = {"points": picks if len(picks) > 1 else picks[0]}
    if radii:
        options["radius"] = radii
    return KnownLayout("copick", runs, options, by_run=True)


def _copick_runs(root: Location, subset: str) -> Location | None:
    projects = [root / subset / "static", root / subset]
    # A project that is not split is what was asked for, unless that was the test set.
    if subset == "train" or "test" in root.parts[-2:]:
        projects += [root / "static", root]
    for project in projects:
        if any((project / _COPICK_RUNS).glob("*/VoxelSpacing*")):
            return project / _COPICK_RUNS
    return None


def copick_objects(folders: Sequence[Location], read: Callable[[Any], dict[Any, str]]) -> dict[Any, str]:
    """Apply `read` to the objects of the nearest copick configuration that it can read, which may have any name."""
    for folder, pattern in product(folders, ("*.json", "*.config")):
        with unless_passing(OSError):
            for name in sorted(file.name for file in folder.glob(pattern)):
                with unless_passing(SourceError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
                    return read(json.loads(read_text(folder / name))["pickable_objects"])
    return {}


def _radii_by_name(objects: Any) -> dict[str, str]:
    return {entry["name"]: f"{entry['radius']}A" for entry in objects if entry.get("radius")}


def _byu(root: Location, subset: str) -> KnownLayout | None:
    table = root / "train_labels.csv"
    tomograms = root / subset
    if not table.is_file() or not any(tomograms.glob("*/slice_*.jpg")):
        return None
    if subset == "test":
        return KnownLayout("BYU motors", tomograms, {"axes": "zyx"})
    return KnownLayout("BYU motors", tomograms, {"axes": "zyx", "points": str(table)}, spacing_table=table)


def _carvana(root: Location, subset: str) -> KnownLayout | None:
    # Each of the competition's archives may have been unpacked into a folder of its own name.
    images = _innermost(root / subset)
    masks = _innermost(root / "train_masks")
    if not any(masks.glob("*_[0-9][0-9]_mask.gif")) or not any(images.glob("*_[0-9][0-9].jpg")):
        return None
    options = {"group_by": "([^/]+)_[0-9]+$", "compression": "source"}
    if subset == "train":
        options["masks"] = str(masks)
    return KnownLayout("Carvana", images, options)


def _innermost(folder: Location) -> Location:
    return folder / folder.name if (folder / folder.name).is_dir() else folder


def _outermost(folder: Location) -> Location:
    return folder.parent if folder.parent.name == folder.name else folder


def _cassava(root: Location, subset: str) -> KnownLayout | None:
    images = root / f"{subset}_images"
    class_names = root / "label_num_to_disease_map.json"
    if not (images.is_dir() and class_names.is_file()):
        return None
    options = {}
    if subset == "train":
        options = {"labels": str(root / "train.csv"), "classes": str(class_names)}
    options["compression"] = "source"
    return KnownLayout("Cassava", images, options)


def _nnunet(root: Location, subset: str) -> KnownLayout | None:
    ending = "Tr" if subset == "train" else "Ts"
    images = root / f"images{ending}"
    masks = root / f"labels{ending}"
    description_file = root / nnunet.DESCRIPTION_FILE
    if not (images.is_dir() and description_file.is_file()):
        return None
    description = nnunet.Description.read(description_file)
    options = description.options_for(images)
    if masks.is_dir():
        options["masks"] = str(masks)
        options["classes"] = str(description_file)
    return KnownLayout(nnunet.NAME, images, options, channel_names=description.channel_names, is_nnunet=True)


def _nnunet_list(source: Location, options: Options, stored_name: str | None) -> KnownLayout | None:
    """Recognise a dataset.json that lists its cases' files. A dataset that was made in another way stays so."""
    description_file = source / nnunet.DESCRIPTION_FILE
    if options.subset == "test" or stored_name not in (None, nnunet.LISTED_NAME):
        return None
    if not nnunet.may_list_cases(description_file):
        return None
    description = nnunet.Description.read(description_file)
    download = description.listed()
    if download is None:
        return None
    names = description.channel_names
    return KnownLayout(download.name, source, download.options, channel_names=names, download=download, is_nnunet=True)


def choose_reconstruction(runs: Location, files: Sequence[Found], diagnostics: Diagnostics) -> list[Found]:
    """Of a copick project's files, keep the same reconstruction of each run: the only one, or the denoised one.

    Raises:
        SourceError: That leaves none, or several.
    """
    tomograms = [file for file in files if is_reconstruction(file.relative)]
    available = sorted(set(map(_reconstruction_name, tomograms)))
    defaults = [name for name in available if without_suffix(name).endswith(f"/{_DEFAULT_RECONSTRUCTION}")]
    candidates = defaults or available
    if len(candidates) != 1:
        raise SourceError(f"{runs}: choose one reconstruction with `include`; it has {some(available, 12) or 'none'}")
    (chosen,) = candidates
    kept = [file for file in tomograms if _reconstruction_name(file) == chosen]

    others = [name for name in available if name != chosen]
    if others:
        diagnostics.warn(f"took {chosen} of each run; `include` chooses another of {some(others)}")
    lacking = sorted(set(map(run_name, tomograms)) - set(map(run_name, kept)))
    if lacking:
        diagnostics.warn(f"runs without {chosen} were left out: {some(lacking)}")
    return kept


def is_reconstruction(relative: str) -> bool:
    """Whether a path below SOURCE is that of a tomogram in a copick project."""
    return bool(_COPICK_TOMOGRAM.search(relative))


def _reconstruction_name(file: Found) -> str:
    """Such as VoxelSpacing10.000/denoised.zarr."""
    return "/".join(file.relative.split("/")[-2:])


def run_name(file: Found) -> str:
    """Name the copick run that a tomogram belongs to."""
    return (file.base / file.relative).parent.parent.name
