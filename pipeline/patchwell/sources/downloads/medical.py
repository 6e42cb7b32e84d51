"""TotalSegmentator, with a mask file for each organ, and BraTS, with a file for each kind of scan."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence

from patchwell.core.messages import counted, some
from patchwell.errors import SourceError
from patchwell.formats.registry import without_suffix
from patchwell.fs.paths import Location
from patchwell.fs.text import read_text
from patchwell.sources.downloads.cases import Case, Download, files_in, is_picked_apart
from patchwell.sources.searching.discovery import FileFilter

_SUBJECT = re.compile(r"s[0-9]{4}")
_SCAN = re.compile(r"([^/]+)/(?:ct|mri)\.nii(?:\.gz)?")
_ORGAN = re.compile(r"([^/]+)/segmentations/[^/]+\.nii(?:\.gz)?")

_BRATS_CASE = re.compile(r"(?i)brats[-_0-9][^/]*")
# Until 2019, the cases lay in a folder for each grade.
_GRADES = ("HGG", "LGG")
_BRATS_FILE = re.compile(r"(?i)((?:[HL]GG/)?brats[^/]*)/([^/]+)\.nii(?:\.gz)?")
_SEQUENCE = re.compile(r"(?i).*[-_](flair|t1|t1ce|t2|t1c|t1n|t2f|t2w)")
# One mask of 2020 ends in _Segm, and isn't named after its case.
_SEGMENTATION = re.compile(r"(?i).*[-_]segm?")
# Since 2023 a case is a patient and a time point, as in BraTS-GLI-00008-001.
_PATIENT = "BraTS-[A-Za-z]+-[0-9]+"


def total_segmentator(source: Location, folders: Sequence[str], wanted: FileFilter, subset: str) -> Download | None:
    """Sort out SOURCE, whose `folders` are given, if it is TotalSegmentator's CT or MRI dataset."""
    subjects = list(filter(_SUBJECT.fullmatch, folders))
    if not any((source / subject / "segmentations").is_dir() for subject in subjects):
        return None
    scans = defaultdict(list)
    organs = defaultdict(list)
    for file in files_in(source):
        if match := _SCAN.fullmatch(file):
            scans[match[1]].append(file)
        elif match := _ORGAN.fullmatch(file):
            organs[match[1]].append(file)
    held_out = _test_subjects(source / "meta.csv") & scans.keys()
    if not scans or (subset == "test" and not held_out):
        return None

    cases = []
    for subject, files in scans.items():
        if (subject in held_out) == (subset == "test"):
            masks = {file: without_suffix(file.rpartition("/")[2]) for file in organs[subject] if wanted.takes(file)}
            cases.append(Case(files, masks))
    options = {}
    if any(case.masks for case in cases):
        options["masks"] = str(source / "*/segmentations/*.nii*")
    notes = []
    if held_out and subset != "test":
        notes.append(f"meta.csv holds out {counted(len(held_out), 'scan')} for testing, which subset=test takes")
    every_organ = [file for files in organs.values() for file in files]
    picked_apart = is_picked_apart(wanted, list(scans.values()), every_organ)
    return Download("TotalSegmentator", cases, options, picked_apart, notes)


def _test_subjects(table: Location) -> set[str]:
    if not table.is_file():
        return set()
    text = read_text(table)
    # It is published with semicolons, which a spreadsheet may have changed.
    separator = max(";,\t", key=text.partition("\n")[0].count)
    try:
        rows = csv.DictReader(io.StringIO(text, newline=""), delimiter=separator)
        return {row["image_id"] for row in rows if row.get("split") == "test"}
    except (csv.Error, KeyError) as error:
        raise SourceError(f"{table}: expected a table with the columns image_id and split ({error})") from None


def brats(source: Location, folders: Sequence[str], wanted: FileFilter, subset: str) -> Download | None:
    """Sort out SOURCE, whose `folders` are given, if it holds cases of a BraTS challenge."""
    if subset == "test" or not any(folder in _GRADES or _BRATS_CASE.fullmatch(folder) for folder in folders):
        return None
    scans = defaultdict(list)
    masks = defaultdict(list)
    others = []
    for file in files_in(source):
        match = _BRATS_FILE.fullmatch(file)
        if match and _SEQUENCE.fullmatch(match[2]):
            scans[match[1]].append(file)
        elif match and _SEGMENTATION.fullmatch(match[2]):
            masks[match[1]].append(file)
        elif ".nii" in file and wanted.takes(file):
            others.append(file)
    if max(map(len, scans.values()), default=0) < 2:
        return None

    cases = [Case(files, dict.fromkeys(filter(wanted.takes, masks[name]), "")) for name, files in scans.items()]
    options = {"axes": "czyx"}
    if any(case.masks for case in cases):
        options["masks"] = str(source / "**/*[sS]eg*.nii*")
    if all(re.fullmatch(f"{_PATIENT}-[0-9]+", name) for name in scans):
        options["group_by"] = _PATIENT
    every_mask = [file for files in masks.values() for file in files]
    # Other scans make it someone's own arrangement, such as one with predictions or a further sequence.
    is_rearranged = bool(others) or is_picked_apart(wanted, list(scans.values()), every_mask)
    notes = [f"files that are none of BraTS's own were left out: {some(others)}"] if others else []
    return Download("BraTS", cases, options, is_rearranged, notes)
