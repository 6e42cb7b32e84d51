"""A dataset or a run of the CryoET Data Portal.

A run may have several reconstructions, and several annotations of one thing. Each volume is there both as MRC and as
zarr, beside tilt series, frames and previews.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from patchwell.core.messages import natural_order, some
from patchwell.errors import SourceError
from patchwell.fs.paths import Location
from patchwell.fs.text import read_text
from patchwell.sources.downloads.cases import Case, Download, files_in, is_picked_apart
from patchwell.sources.searching.discovery import FileFilter

_RECONSTRUCTIONS = "Reconstructions"
_FILE = re.compile(
    r"(?:(?P<run>[^/]+)/)?Reconstructions/(?P<spacing>VoxelSpacing[^/]+)/(?P<kind>Tomograms|Annotations)/[^/]+/"
    r"(?P<stem>[^/]+)\.(?P<suffix>mrc|zarr|ndjson|glb|json)"
)
_ANNOTATION = re.compile(r"(?P<name>.+?)(?:-[0-9.]+)?_(?P<shape>[a-z]+)")
_MASK = "segmentationmask"
# The better first, where one annotation has both.
_POINTS = ("orientedpoint", "point")
# Looking for runs takes a request each at a URL. The only other folder of a dataset is that of its previews.
_MOST_FOLDERS_TRIED = 3


@dataclass(frozen=True)
class _Entry:
    """A tomogram or an annotation."""

    file: str
    spacing: str
    # What the JSON in its folder says. It is empty if that wasn't downloaded.
    metadata: Mapping[str, Any]
    # Only for an annotation.
    name: str = ""
    shape: str = ""

    @property
    def label(self) -> str:
        """What notes call it, which is the same in every run."""
        return "/".join(self.file.split("/")[-4:-1]) + (f" ({self.name})" if self.name else "")

    def suits(self, tomogram: "_Entry") -> bool:
        """Tell whether an annotation can be laid on a tomogram. Points are scaled to its voxel size, but no mask is."""
        alignments = {str(entry.metadata.get("alignment_metadata_path") or "") for entry in (self, tomogram)} - {""}
        if len(alignments) > 1:
            return False
        return self.shape in _POINTS or (self.shape == _MASK and self.spacing == tomogram.spacing)


def portal(source: Location, folders: Sequence[str], wanted: FileFilter, subset: str) -> Download | None:
    """Sort out SOURCE, whose `folders` are given, if it is a dataset or a run of the Portal.

    Raises:
        SourceError: A JSON file of metadata can't be read.
    """
    is_run = _RECONSTRUCTIONS in folders
    may_be_runs = folders[:_MOST_FOLDERS_TRIED]
    if subset == "test" or not (is_run or any((source / name / _RECONSTRUCTIONS).is_dir() for name in may_be_runs)):
        return None
    matches = [match for match in map(_FILE.fullmatch, files_in(source)) if match and bool(match["run"]) != is_run]
    sidecars = {match[0].rpartition("/")[0]: match[0] for match in reversed(matches) if _is_metadata(match)}
    matches_by_run = defaultdict(list)
    for match in matches:
        if match["suffix"] != "json":
            matches_by_run[match["run"] or source.name].append(match)

    cases = []
    # What each note is about, in order.
    remarks: dict[str, dict[str, None]] = defaultdict(dict)
    for run, own in matches_by_run.items():
        # MRC sorts first. It can't be short of chunks unnoticed, as a zarr that was partly downloaded can.
        once = {match[0].rpartition(".")[0]: match for match in reversed(own) if wanted.takes(match[0])}
        entries = [_entry(source, match, sidecars) for match in reversed(once.values())]
        entries.sort(key=lambda entry: natural_order(entry.file))
        if any(not entry.shape for entry in entries):
            cases.append(_case(run, entries, remarks))
    if not cases:
        return None

    annotations = source / ("" if is_run else "*") / _RECONSTRUCTIONS / "VoxelSpacing*/Annotations/*"
    options = {}
    if any(case.masks for case in cases):
        options["masks"] = str(annotations / f"*_{_MASK}.*")
        options["missing_masks"] = "unlabelled"
    if any(case.points for case in cases):
        options["points"] = str(annotations / "*point.ndjson")
    picked_apart = is_picked_apart(
        wanted,
        [[match[0] for match in own] for own in matches_by_run.values()],
        [match[0] for own in matches_by_run.values() for match in own if match["kind"] == "Annotations"],
    )
    notes = [f"{remark}: {some(list(labels))}" for remark, labels in remarks.items()]
    return Download("CryoET Data Portal", cases, options, picked_apart, notes)


def _is_metadata(match: re.Match[str]) -> bool:
    return match["suffix"] == "json" and (match["kind"] == "Annotations" or match["stem"] == "tomogram_metadata")


def _entry(source: Location, match: re.Match[str], sidecars: Mapping[str, str]) -> _Entry:
    sidecar = sidecars.get(match[0].rpartition("/")[0])
    metadata = _read_metadata(source / sidecar) if sidecar else {}
    if match["kind"] == "Tomograms":
        return _Entry(match[0], match["spacing"], metadata)
    parts = _ANNOTATION.fullmatch(match["stem"])
    name, shape = parts.groups() if parts else (match["stem"], "unknown")
    described = metadata.get("annotation_object")
    # A mask may be named after the program that made it. Its class is spelt as the lists of points spell theirs.
    if shape == _MASK and isinstance(described, dict) and described.get("name"):
        name = re.sub(r"\W+", "_", str(described["name"]).lower()).strip("_") or name
    return _Entry(match[0], match["spacing"], metadata, name, shape)


def _read_metadata(path: Location) -> Mapping[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (RecursionError, TypeError, ValueError) as error:
        raise SourceError(f"{path}: it is cut short or not the Portal's JSON ({error}); download it again") from None


def _case(run: str, entries: Sequence[_Entry], remarks: dict[str, dict[str, None]]) -> Case:
    """Take the tomogram that the most annotations were made on, and the best annotation of each class."""
    tomograms = [entry for entry in entries if not entry.shape]
    annotations = [entry for entry in entries if entry.shape]

    def worth(tomogram: _Entry) -> tuple[int, int, bool]:
        own = [entry for entry in annotations if entry.suits(tomogram) and entry.spacing == tomogram.spacing]
        masks = sum(entry.shape == _MASK for entry in own)
        return masks, len(own), bool(tomogram.metadata.get("is_visualization_default"))

    chosen = max(tomograms, key=worth)
    for other in tomograms:
        if other is not chosen:
            remarks["took one tomogram of each run; `exclude` it to get the next. Left out"][other.label] = None

    def rank(entry: _Entry) -> tuple[bool, bool, bool, bool]:
        is_truth = bool(entry.metadata.get("ground_truth_status"))
        is_recommended = bool(entry.metadata.get("is_curator_recommended"))
        return is_truth, is_recommended, entry.spacing == chosen.spacing, entry.shape == _POINTS[0]

    best: dict[tuple[bool, str], _Entry] = {}
    for entry in sorted(annotations, key=rank, reverse=True):
        remark = None
        if entry.shape not in (_MASK, *_POINTS):
            remark = "annotations that are neither points nor masks of a class were left out"
        elif not entry.suits(chosen):
            remark = "annotations of another voxel size or alignment than their run's tomogram were left out"
        elif best.setdefault((entry.shape == _MASK, entry.name), entry) is not entry:
            remark = "took one annotation of each class, and ground truth first. Left out"
        elif entry.metadata.get("ground_truth_status") is False:
            remark = "these annotations were taken, though they aren't marked as ground truth"
        if remark:
            remarks[remark][entry.label] = None
    in_order = sorted(best.values(), key=lambda entry: natural_order(entry.name))
    return Case(
        [chosen.file],
        masks={entry.file: entry.name for entry in in_order if entry.shape == _MASK},
        points={entry.file: entry.name for entry in in_order if entry.shape != _MASK},
        id=run,
    )
