"""Running a page of the manual as a reader would, in the current folder."""

import re
import shlex
import shutil
from pathlib import Path

import nibabel
import numpy as np
from typer.testing import CliRunner

import patchwell as pw
from patchwell_flows.cli.commands import app
from patchwell_flows.cli.simulation import simulate_tomograms
from support.inputs import write_npy

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    """Each one's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def write_scans(value_by_path):
    """For two patients, NIfTI files that have a block of one value in empty space."""
    for pattern, value in value_by_path.items():
        for patient in ("s01", "s02"):
            path = Path(pattern.format(patient))
            path.parent.mkdir(parents=True, exist_ok=True)
            values = np.pad(np.full((8, 8, 8), value, np.float32), 4)
            nibabel.Nifti1Image(values, np.diag([-1.0, -1.0, 2.0, 1.0])).to_filename(path)


def run_page(page, bucket=None):
    """Its Python, and its `patchwell` commands, in order. Returns the names that they define."""
    simulate_tomograms(Path("tomograms"), 2, (64, 80, 80)).rename("picks.csv")
    pw.prepare("tomograms", "data.zarr", points="picks.csv")
    pw.prepare(write_npy(Path("stack.npy"), np.random.default_rng(0).random((4, 8, 8))), "images.zarr", axes="nyx")
    for session in ("krios", "glacios"):
        shutil.copytree("tomograms", session)
    if "brats.zarr" in (ROOT / page).read_text("utf-8"):
        mask = np.random.default_rng(0).choice([0, 1, 2, 4], (32, 32, 32))
        pw.prepare(
            write_npy(Path("mri/a.npy"), mask * 0.5), "brats.zarr", masks=write_npy(Path("seg/a.npy"), mask), axes="zyx"
        )
    if "scans.zarr" in (ROOT / page).read_text("utf-8"):
        write_scans({"scans/{}.nii.gz": 40.5, "masks/{}.nii.gz": 1})
    if "organs.zarr" in (ROOT / page).read_text("utf-8"):
        write_scans({"patients/{}/ct.nii.gz": 40.5, "patients/{}/segmentations/liver.nii.gz": 1})
    names = {}
    for language, text in blocks_of(page):
        text = text.replace("s3://lab", str(bucket))
        if language == "python":
            exec(text, names)
        for program, *arguments in (shlex.split(line, comments=True) for line in text.splitlines() if language == "sh"):
            if program == "patchwell":
                result = CliRunner().invoke(app, arguments, env={"PREFECT_API_URL": ""}, catch_exceptions=False)
                assert result.exit_code == 0, result.output
    return names
