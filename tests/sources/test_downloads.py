"""Small simulated copies of the downloads whose annotations lie among their images."""

import json
import shutil

import nibabel
import numpy as np
import pytest

import patchwell as pw
from patchwell.conversion.dry_run import preview
from patchwell.conversion.planning.plan import plan
from patchwell.store.versions import Version
from support.inputs import noise, write_mrc, write_ome_zarr, write_picture, write_text

SHAPE = (8, 10, 12)


def box(start):
    mask = np.zeros(SHAPE, np.uint8)
    mask[start : start + 2, 2:5, 3:9] = 1
    return mask


def write_nifti(path, volume):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), path)


def dry_run(source, **options):
    return preview(plan(source, source.parent / "unwritten", pw.Options(**options)), 99)


def files_of(source, **options):
    return [item.file for item in dry_run(source, **options).items]


def write_twice(stem, volume, size=10.0):
    write_mrc(stem.parent / f"{stem.name}.mrc", volume, voxel_size=size)
    write_ome_zarr(stem.parent / f"{stem.name}.zarr", volume, scale=[size] * 3)


def annotate(spacing, number, stem, content, name="", **metadata):
    folder = spacing / f"Annotations/{number}"
    sidecar = {"annotation_object": {"name": name}, "ground_truth_status": True, **metadata}
    write_text(folder / f"{stem.rpartition('_')[0]}.json", json.dumps(sidecar))
    if isinstance(content, np.ndarray):
        write_twice(folder / stem, content.astype(np.int8))
    else:
        lines = [json.dumps({"type": "point", "location": dict(zip("zyx", point, strict=True))}) for point in content]
        write_text(folder / f"{stem}.ndjson", "\n".join(lines))


@pytest.fixture(scope="module")
def portal(tmp_path_factory):
    """The second run's name starts with the first's, and it has no masks."""
    rng = np.random.default_rng(0)
    root = tmp_path_factory.mktemp("portal") / "10000"
    write_picture(root / "Images/snapshot.png", np.zeros((4, 4), np.uint8))
    volumes = {run: noise(rng, SHAPE) for run in ("TS_1", "TS_1_2")}
    for run, volume in volumes.items():
        write_mrc(root / f"{run}/TiltSeries/100/{run}.mrc", noise(rng, (3, 8, 8)))
        write_text(root / f"{run}/Frames/{run}_001.eer", "")
        fine, coarse = (root / f"{run}/Reconstructions/VoxelSpacing{size}.000" for size in (5, 10))
        write_mrc(fine / f"Tomograms/100/{run}.mrc", noise(rng, (16, 20, 24)), voxel_size=5)
        write_twice(coarse / f"Tomograms/100/{run}", volume)
        write_mrc(coarse / f"Tomograms/101/{run}.mrc", -volume)
        write_picture(coarse / "Images/100/key-photo-original.png", np.zeros((4, 4), np.uint8))
        annotate(coarse, 100, "ribosome-1.0_point", [(1, 1, 1)], ground_truth_status=False)
        annotate(coarse, 101, "ribosome-1.0_point", [(5, 6, 7)])
    fine, coarse = (root / f"TS_1/Reconstructions/VoxelSpacing{size}.000" for size in (5, 10))
    annotate(fine, 100, "ferritin-1.0_point", [(4.5, 8.5, 12.5)])
    annotate(coarse, 102, "membrain_seg_prediction-1.0_segmentationmask", box(1), "membrane")
    annotate(coarse, 103, "nuclear_pore-1.0_segmentationmask", box(4), "Nuclear pore")
    annotate(coarse, 104, "actin-1.0_instancesegmentation", [(1, 1, 1)])
    return root, volumes


def test_the_portal(portal, tmp_path, caplog):
    root, volumes = portal
    dataset = pw.prepare(root, tmp_path / "out")
    assert dataset.ids == ["TS_1", "TS_1_2"]
    assert dataset.classes == ["background", "membrane", "nuclear_pore", "ferritin", "ribosome"]
    for item in dataset:
        np.testing.assert_allclose(item.read()[0], volumes[item.id], atol=0.01 * volumes[item.id].std())
    np.testing.assert_array_equal(dataset[0].read_mask(), box(1) + 2 * box(4))
    np.testing.assert_allclose(dataset[0].points.coords, [[2, 4, 6], [5, 6, 7]], atol=0.3)
    assert (dataset[1].points.coords.tolist(), dataset[1].points.classes.tolist()) == ([[5, 6, 7]], [4])
    for left_out in ("VoxelSpacing10.000/Tomograms/101", "Annotations/100 (ribosome)", "Annotations/104 (actin)"):
        assert left_out in caplog.text
    assert pw.prepare(root, tmp_path / "out").version == dataset.version

    other = pw.prepare(root, tmp_path / "out", exclude="*/Tomograms/100")
    assert other.ids == dataset.ids
    np.testing.assert_allclose(other[0].read(), -dataset[0].read(), atol=0.01 * volumes["TS_1"].std())


def test_a_run_of_the_portal_and_one_without_mrc_files(portal):
    root, _ = portal
    (item,) = dry_run(root / "TS_1").items
    assert (item.id, item.points, item.file) == ("TS_1", 2, "Reconstructions/VoxelSpacing10.000/Tomograms/100/TS_1.mrc")
    seen = dry_run(root, exclude="*.mrc")
    assert ([item.file[-5:] for item in seen.items], seen.masks, seen.faults) == ([".zarr"] * 2, 1, [])


def test_annotations_go_only_on_a_tomogram_of_their_alignment(portal, tmp_path):
    root = shutil.copytree(portal[0] / "TS_1_2", tmp_path / "TS_1_2")
    spacing = root / "Reconstructions/VoxelSpacing10.000"
    for number in (100, 101):
        write_text(spacing / f"Tomograms/{number}/tomogram_metadata.json", f'{{"alignment_metadata_path": "{number}"}}')
    annotate(spacing, 101, "ribosome-1.0_point", [(5, 6, 7)], alignment_metadata_path="101")
    assert "/101/" in files_of(root)[0]
    write_text(spacing / "Tomograms/100/tomogram_metadata.json", "{")
    with pytest.raises(pw.SourceError, match=r"100[/\\]tomogram_metadata\.json: it is cut short"):
        dry_run(root)


def test_total_segmentator(tmp_path, rng, caplog):
    root = tmp_path / "raw"
    for subject in ("s0001", "s0002", "s0003"):
        write_nifti(root / subject / "ct.nii.gz", rng.integers(-900, 900, SHAPE, np.int16))
        for organ, mask in {"liver": box(0), "rib_left_1": box(3), "skull": 0 * box(0)}.items():
            write_nifti(root / subject / f"segmentations/{organ}.nii.gz", mask)
    (root / "meta.csv").write_text("image_id;age;split\ns0001;60;train\ns0002;;val\ns0003;41;test\n", "utf-8-sig")
    dataset = pw.prepare(root, tmp_path / "out", labels=root / "meta.csv", label_column="", columns="age")
    assert (dataset.ids, dataset.classes) == (["s0001/ct", "s0002/ct"], ["background", "liver", "rib_left_1", "skull"])
    np.testing.assert_array_equal(dataset[1].read_mask(), box(0) + 2 * box(3))
    assert dataset[0].columns == {"age": 60}
    assert "holds out 1 scan" in caplog.text
    assert files_of(root, subset="test") == ["s0003/ct.nii.gz"]
    assert pw.prepare(root, tmp_path / "few", exclude="rib_*").classes == ["background", "liver", "skull"]

    (root / "s0002/segmentations/skull.nii.gz").write_bytes(b"cut")
    (fault,) = dry_run(root).faults
    assert str(root / "s0002/segmentations/skull.nii.gz") in fault


def write_brats(root, rng, cases, endings):
    volumes = {case: rng.integers(4, size=(len(endings), *SHAPE), dtype=np.int16) for case in cases}
    for case in cases:
        for ending, volume in zip(endings, volumes[case], strict=True):
            write_nifti(root / case / f"{case.rpartition('/')[2]}{ending}.nii.gz", volume)
    return list(volumes.values())


def test_brats_keeps_the_scans_of_a_patient_in_one_fold(tmp_path, rng):
    cases = ["BraTS-GLI-00008-000", "BraTS-GLI-00008-001", "BraTS-GLI-00009-000"]
    volumes = write_brats(tmp_path / "raw", rng, cases, ["-t1c", "-t1n", "-t2f", "-t2w", "-seg"])
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out")
    np.testing.assert_array_equal([[*item.read(), item.read_mask()] for item in dataset], volumes)
    assert dataset[0].channel_names == ("t1c", "t1n", "t2f", "t2w")
    assert dataset[0].fold == dataset[1].fold != dataset[2].fold
    assert dry_run(tmp_path / "raw", channels="t2f").channels == 1
    preprocessing = dataset.patches(4).preprocessing
    np.testing.assert_array_equal(pw.scan(tmp_path / "raw", like=preprocessing)[2].read(), dataset[2].read())


def test_earlier_brats_and_its_validation_set(tmp_path, rng):
    endings = ["_flair", "_t1", "_t1ce", "_t2"]
    root = tmp_path / "raw"
    write_brats(root, rng, ["HGG/Brats18_2013_2_1", "LGG/Brats18_2013_0_1"], [*endings, "_seg"])
    odd = root / "LGG/Brats18_2013_0_1"
    (odd / "Brats18_2013_0_1_seg.nii.gz").rename(odd / "W39_1998.09.19_Segm.nii.gz")
    seen = dry_run(root)
    assert (seen.layout, seen.item_count, seen.channels, seen.masks, seen.faults) == ("BraTS", 2, 4, 2, [])
    write_brats(tmp_path / "val", rng, ["BraTS20_Validation_001"], endings)
    seen = dry_run(tmp_path / "val")
    assert (seen.item_count, seen.channels, seen.masks) == (1, 4, 0)
    assert dry_run(tmp_path / "val", include="*flair*").layout is None


def test_a_download_that_is_read_in_the_users_own_way_stays_so(portal, tmp_path, rng):
    assert dry_run(portal[0], include="*/Tomograms/101").items[0].id.endswith("Tomograms/101/TS_1")
    root = tmp_path / "raw"
    write_brats(root, rng, ["BraTS2021_00000"], ["_t1", "_t2", "_seg"])
    assert dry_run(root, masks=root / "*/*seg*", axes="czyx").layout is None
    pw.prepare(root, tmp_path / "out", include="*t1*")
    assert len(pw.prepare(root, tmp_path / "out", include="*_t?.*")) == 2
    assert Version(tmp_path / "out").layout is None
