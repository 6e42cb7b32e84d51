"""Simulated scans, with one mask each and with a mask for each class."""

from manual.usual import write_scans


def write_inputs():
    write_scans({"scans/{}.nii.gz": 40.5, "masks/{}.nii.gz": 1})
    write_scans({"patients/{}/ct.nii.gz": 40.5})
    for organ in ("liver", "spleen"):
        write_scans({f"patients/{{}}/segmentations/{organ}.nii.gz": 1})


def check(names):
    assert names["mask"].sum() == 8**3
    assert list(names["dataset"].classes) == ["background", "liver", "spleen"]
