"""`orient`, `crop`, `resample` and `interpolation` over simulated scans, judged by nibabel, SciPy and SimpleITK."""

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from nibabel.orientations import axcodes2ornt, ornt_transform
from PIL import Image
from scipy import ndimage

import patchwell as pw
from patchwell.conversion.planning import cropping
from patchwell.formats.arrays import compressed
from patchwell.sources.grids.regridding import median_spacing
from support.dicom import dicom_tags, save_dicom
from support.inputs import noise, write_mrc, write_npy, write_picture

AFFINE = np.array([[0.75, 0, 0, -7], [0, 1, 0, 20], [0, 0, 2.5, 5], [0, 0, 0, 1]])
CODES = ["RAS", "LPS", "PIR", "SLA", "ILP", "ASL"]


def turned(image, code):
    return image.as_reoriented(ornt_transform(nibabel.io_orientation(image.affine), axcodes2ornt(code)))


def save(path, values, code="RAS", affine=AFFINE):
    """Save (z, y, x) values that lie as `affine` says, stored in the orientation `code`."""
    path.parent.mkdir(exist_ok=True)
    image = turned(nibabel.Nifti1Image(values.T, affine), code)
    image.header.set_xyzt_units("mm")
    image.to_filename(path)
    return image


def body(rng, shape=(9, 14, 17), box=np.s_[2:8, 3:10, 1:12]):
    values = np.zeros(shape, np.float32)
    values[box] = rng.integers(100, 200, values[box].shape)
    return values


def ramp(affine, shape):
    """A linear function of each voxel's place in the scanner."""
    return apply_affine(affine, np.indices(shape)[::-1].T).dot([1, 2, 3]).T.astype(np.float32)


def identity_on(item, like, **options):
    return pw.predict(item, lambda batch: batch, like=like, to_source=True, **options)


def test_orient_equals_nibabel_and_annotations_follow(tmp_path, rng):
    values = rng.integers(-999, 999, (5, 6, 7), np.int16)
    oblique = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, -0.2, 0.1)) @ AFFINE
    expected = turned(nibabel.Nifti1Image(values.T, oblique), "PSL")
    rows = ["id,x,y,z"]
    for code, mask_code in zip(CODES, CODES[::-1], strict=True):
        stored = save(tmp_path / f"raw/{code}.nii", values, code, oblique)
        save(tmp_path / f"masks/{code}.nii", np.uint8(values % 3), mask_code, oblique)
        save(tmp_path / f"paired/{code}.nii", -values, code, oblique)
        rows.append(",".join(map(str, [code, *np.argwhere(stored.dataobj == values.max())[0]])))
    (tmp_path / "picks.csv").write_text("\n".join(rows))
    annotations = {"masks": tmp_path / "masks", "paired": tmp_path / "paired", "points": tmp_path / "picks.csv"}
    for item in pw.prepare(tmp_path / "raw", tmp_path / "out", orient="psl", **annotations):
        image = item.read()[0]
        assert item.dtype == np.int16
        assert nibabel.aff2axcodes(item.affine) == tuple("PSL")
        np.testing.assert_array_equal(image, expected.get_fdata().T)
        np.testing.assert_allclose(item.affine, expected.affine, atol=1e-4)
        np.testing.assert_allclose(item.spacing, (0.75, 2.5, 1), atol=1e-6)
        np.testing.assert_array_equal(item.read_mask(), image % 3)
        np.testing.assert_array_equal(item.read_paired()[0], -image)
        assert image[*item.points.coords[0].astype(int)] == values.max()


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """One scan in several orientations, made alike. Half of the new voxels lie midway between two old ones."""
    folder = tmp_path_factory.mktemp("alike")
    values = body(np.random.default_rng(0))
    for code in CODES:
        save(folder / f"raw/{code}.nii.gz", values, code)
        save(folder / f"masks/{code}.nii.gz", np.uint8(values % 5), code)
    options = {"orient": "RAS", "crop": "nonzero", "resample": "1.25,0.5,0.375mm", "dtype": "keep"}
    return folder, values, pw.prepare(folder / "raw", folder / "out", masks=folder / "masks", **options)


def test_scans_of_any_orientation_come_out_as_simpleitk_makes_them(alike):
    sitk = pytest.importorskip("SimpleITK")
    folder, _, dataset = alike
    for item in dataset:
        assert item.shape == (12, 14, 22)
        for kind, method, got in [("raw", sitk.sitkLinear, item.read()[0]), ("masks", sitk.sitkNearestNeighbor, None)]:
            image = sitk.DICOMOrient(sitk.ReadImage(folder / f"{kind}/{item.id}.nii.gz"), "RAS")
            origin = image[1:12, 3:10, 2:8].GetOrigin()
            grid = (item.shape[::-1], sitk.Transform(), method, origin, (0.375, 0.5, 1.25), image.GetDirection())
            expected = sitk.GetArrayFromImage(sitk.Resample(image, *grid))
            np.testing.assert_allclose(item.read_mask() if got is None else got, expected, atol=1e-3)
        np.testing.assert_allclose(item.affine[:3, 3], np.multiply(origin, (-1, -1, 1)), atol=1e-4)


def test_scan_does_the_same_and_to_source_undoes_it(alike, tmp_path, monkeypatch):
    monkeypatch.setattr("patchwell.inference.way_back._RESAMPLED_VALUES", 300)
    folder, values, dataset = alike
    dataset.patches(size=5, normalize=None).preprocessing.save(like := tmp_path / "like.json")
    blurred = identity_on(dataset["RAS"], like)[0]
    assert not blurred[values == 0].any()
    assert np.corrcoef(blurred.ravel(), values.ravel())[0, 1] > 0.98
    for scanned in pw.scan(folder / "raw", like=like):
        item = dataset[scanned.id]
        np.testing.assert_array_equal(scanned.read(), item.read())
        np.testing.assert_array_equal(scanned.affine, item.affine)
        expected = turned(nibabel.Nifti1Image(blurred.T, AFFINE), item.id)
        assert scanned.source_shape == item.source_shape == expected.shape[::-1]
        np.testing.assert_allclose(identity_on(scanned, like)[0].T, expected.dataobj, atol=1e-3)


@pytest.mark.parametrize("code", ["ILP", "ASL"])
def test_windows_lie_alike_whichever_way_the_scores_go(tmp_path, rng, code):
    source = save(tmp_path / "a.nii", rng.random((9, 11, 13), np.float32), code)
    (item,) = pw.prepare(tmp_path / "a.nii", tmp_path / "out", orient="RAS")

    def model(batch):
        return batch.cumsum(axis=2).cumsum(axis=3).cumsum(axis=4)

    own = nibabel.Nifti1Image(pw.predict(item, model, size=(4, 5, 16))[0].T, item.affine)
    pw.predict(item, model, size=(4, 5, 16), to_source=True, output=tmp_path / "scores")
    pw.export(tmp_path / "scores", tmp_path / "scores.nii")
    written = nibabel.load(tmp_path / "scores.nii")
    np.testing.assert_allclose(written.get_fdata(), turned(own, code).dataobj, atol=1e-4)
    np.testing.assert_allclose(written.affine, source.affine, atol=1e-5)


def write_ramp_series(folder, depths, tilt):
    """A series whose table moves along z, with the gantry tilted about x. Return the affine of each slice."""
    down = np.array([0, np.cos(tilt), -np.sin(tilt)])
    affines = []
    for number, depth in enumerate(depths):
        affine = np.eye(4)
        affine[:3] = np.column_stack([(2, 0, 0), 2 * down, (0, 0, 1), (-10, 20, depth)]) * [[-1], [-1], [1]]
        pixels = np.rint(100 * ramp(affine, (1, 16, 6))[0]).astype(np.int16)
        position = {"ImagePositionPatient": [-10, 20, depth], "ImageOrientationPatient": [1, 0, 0, *down.round(9)]}
        save_dicom(folder / f"{number}.dcm", dicom_tags(pixels, PixelSpacing=[2, 2], **position))
        affines.append(affine)
    return affines


@pytest.mark.parametrize("options", [{"orient": "SRA"}, {"resample": "1mm"}])
@pytest.mark.parametrize(
    ("depths", "tilt"), [([0, 2, 4, 8, 10, 11], 0), ([0, 2, 4, 6, 8, 10], 0.4), ([0, 2, 4, 8, 10, 11], -0.4)]
)
def test_uneven_and_tilted_slices_are_put_on_a_regular_grid(tmp_path, depths, tilt, options):
    affines = write_ramp_series(tmp_path / "ct", depths, tilt)
    point = apply_affine(affines[3], (2, 7, 0))
    (tmp_path / "ct.csv").write_text("x,y,z\n" + ",".join(map(str, point)))
    options = {"points": tmp_path / "ct.csv", "point_units": "ras", "dtype": "keep", **options}
    dataset = pw.prepare(tmp_path / "ct", tmp_path / "out", **options)
    (item,) = dataset
    axes = item.affine[:3, :3]
    np.testing.assert_allclose(axes.T @ axes, np.diag(np.square(item.spacing[::-1])), atol=1e-5)
    np.testing.assert_allclose(apply_affine(item.affine, item.points.coords[0, ::-1]), point, atol=1e-4)

    # The voxels that have slices on both sides, in the coordinates of the first slice.
    x, y, z = apply_affine(np.linalg.inv(affines[0]) @ item.affine, np.indices(item.shape)[::-1].T).T
    is_inner = (x < 5.01) & (y > 1) & (y < 14) & (z < depths[-1] + 0.01)
    assert is_inner.mean() > 0.4
    np.testing.assert_allclose(item.read()[0][is_inner], 100 * ramp(item.affine, item.shape)[is_inner], atol=1)

    restored = identity_on(item, dataset.patches(size=4, normalize=None))[0]
    slices = np.concatenate([100 * ramp(affine, (1, 16, 6)) for affine in affines])
    np.testing.assert_allclose(restored[1:-1, 3:-3, 1:-1], slices[1:-1, 3:-3, 1:-1], atol=1)


def test_orient_follows_axes_and_spacing_leaves_slices_as_they_are(tmp_path, rng):
    save(tmp_path / "a.nii", values := body(rng), "PIR")
    (item,) = pw.prepare(tmp_path / "a.nii", tmp_path / "out", axes="xzy", orient="RAS")
    np.testing.assert_array_equal(item.read()[0], values)
    write_ramp_series(tmp_path / "ct", [0, 2, 8], 0.4)
    (item,) = pw.prepare(tmp_path / "ct", tmp_path / "ct.zarr", orient="RAS", spacing="2mm")
    assert item.shape == (3, 16, 6)


def test_a_mask_is_cropped_and_straightened_with_its_series(tmp_path):
    """Each slice has a bright square at one place, so the tilt slides it along, and the mask must stay on it."""
    mask = np.zeros((6, 16, 12), np.uint8)
    mask[1:, 4:9, 3:7] = 1
    for number, depth in enumerate([0, 2, 4, 6, 10, 12]):
        position = {"ImagePositionPatient": [0, 0, depth], "ImageOrientationPatient": [1, 0, 0, 0, 0.8, 0.6]}
        pixels = mask[number] * np.int16(100)
        save_dicom(tmp_path / f"ct/{number}.dcm", dicom_tags(pixels, PixelSpacing=[1.2, 1], **position))
    masks = write_npy(tmp_path / "ct.npy", mask)
    (item,) = pw.prepare(tmp_path / "ct", tmp_path / "out", masks=masks, crop="nonzero", orient="LPS", dtype="keep")
    assert (item.shape, item.spacing) == ((6, 10, 4), pytest.approx((1.6, 1.2, 1)))
    for plane in (0, 1, 2, 4, 5):
        assert np.flatnonzero(item.read_mask()[plane, :, 0]).tolist() == list(range(plane, plane + 5))
        np.testing.assert_allclose(item.read()[0, plane], 100 * item.read_mask()[plane], atol=1e-3)


def test_a_real_tilted_series_equals_simpleitk(real, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    folder = real.parent / "formats/dicom-tilted/ge_head"
    (item,) = pw.prepare(folder, tmp_path / "out", orient="LPS", include="1[34].dcm", dtype="keep")
    to_lps = np.diag([-1, -1, 1]) @ item.affine[:3]
    spacing = item.spacing[::-1]
    grid = (
        item.shape[::-1],
        sitk.Transform(),
        sitk.sitkLinear,
        to_lps[:, 3],
        spacing,
        (to_lps[:, :3] / spacing).ravel(),
    )
    assert item.shape[1] > 512
    for plane, name in enumerate(["13.dcm", "14.dcm"]):
        expected = sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(folder / name, sitk.sitkFloat32), *grid))
        np.testing.assert_allclose(item.read()[0, plane, 20:-20], expected[plane, 20:-20], atol=1)


def test_the_median_is_fixed_by_the_first_run(tmp_path, rng, caplog):
    def add(name, sizes, code):
        save(tmp_path / f"raw/{name}.nii", body(rng), code, np.diag([*sizes, 1]))

    add("a", (1, 1, 2), "PIR")
    add("b", (0.5, 2, 2.5), "SLA")
    add("c", (0.75, 1.5, 3), "RAS")
    first = pw.prepare(tmp_path / "raw", tmp_path / "out", resample="median", orient="RAS")
    assert {item.spacing for item in first} == {(2.5, 1.5, 0.75)}
    assert "resample=median is 2.5mm,1.5mm,0.75mm" in caplog.text
    add("d", (2, 2, 2), "LPS")
    second = pw.prepare(tmp_path / "raw", tmp_path / "out")
    assert [item.zarr_path for item in second][:3] == [item.zarr_path for item in first]
    assert second["d"].spacing == pw.scan(tmp_path / "raw/d.nii", like=second.patches())[0].spacing == (2.5, 1.5, 0.75)
    assert pw.prepare(tmp_path / "raw", tmp_path / "out", orient="SAR")["d"].spacing == (0.875, 1.75, 2.25)


def test_the_sources_of_a_list_share_one_median(tmp_path, rng):
    for name, size in [("a/1", 1), ("b/1", 2), ("b/2", 3)]:
        save(tmp_path / f"{name}.nii", body(rng), affine=np.diag([size, size, size, 1]))
    dataset = pw.prepare([tmp_path / "a", tmp_path / "b"], tmp_path / "out", resample="median", crop="nonzero")
    assert {item.spacing for item in dataset} == {(2, 2, 2)}
    assert dataset["b/1"].shape == (6, 7, 11)


@pytest.mark.parametrize(
    ("thicknesses", "planes", "expected"), [((2, 5, 7), 30, 2.6), ((2, 5, 7), 100, 5), ((0.5, 0.5, 5, 5, 5), 30, 1)]
)
def test_thick_slices_take_their_tenth_percentile(thicknesses, planes, expected):
    spacings = np.array([(thickness, 1, 0.8) for thickness in thicknesses])
    assert median_spacing(spacings, [(planes, 256, 256)] * len(spacings)) == pytest.approx((expected, 1, 0.8))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"resample": "_,2,2nm"}, (6, 5, 10)),
        ({"resample": (None, "5A", None)}, (6, 20, 20)),
        ({"resize": "_,8,8"}, (6, 8, 8)),
        ({"resize": (None, 8, 8), "keep_aspect": True}, (6, 4, 8)),
        ({"resize": 30, "keep_aspect": True}, (9, 15, 30)),
    ],
)
def test_axes_are_left_alone_and_aspect_is_kept(tmp_path, rng, options, shape):
    source = write_mrc(tmp_path / "a.mrc", noise(rng, (6, 10, 20)))
    dataset = pw.prepare(source, tmp_path / "out", **options)
    dataset.patches().preprocessing.save(tmp_path / "like.json")
    assert dataset[0].shape == pw.scan(source, like=tmp_path / "like.json")[0].shape == shape
    assert dataset[0].spacing == pytest.approx(np.divide((60, 100, 200), shape))


@pytest.mark.parametrize("size", [(9, 14), (40, 61)])
def test_cubic_equals_pillow_and_bytes_do_not_wrap(tmp_path, rng, size):
    picture = rng.choice(np.uint8([0, 255]), (23, 31))
    (item,) = pw.prepare(write_picture(tmp_path / "a.png", picture), tmp_path / "o", resize=size, interpolation="cubic")
    expected = Image.fromarray(np.float32(picture)).resize(size[::-1], Image.Resampling.BICUBIC)
    np.testing.assert_allclose(item.read()[0], np.clip(expected, 0, 255), atol=0.501)


def test_sinc_keeps_noise_even_where_linear_is_noted(tmp_path, rng, caplog):
    wave = np.sin(np.arange(90) * 1.2, dtype=np.float32)
    source = write_npy(tmp_path / "a.npy", np.vstack([wave, noise(rng, (3000, 90))]))
    options = {"spacing": "10.2A", "resample": "_,10A", "dtype": "keep"}
    linear = pw.prepare(source, tmp_path / "out", **options)[0].read()[0, 1:].std(axis=0)
    assert "swing in bands, between 0.71 and 1.00" in caplog.text
    caplog.clear()
    sinc = pw.prepare(source, tmp_path / "out", interpolation="sinc")[0].read()[0, :, 8:-8]
    assert "bands" not in caplog.text
    swing = sinc[1:].std(axis=0)
    assert swing.max() / swing.min() < 1.1 < 1.35 < linear.max() / linear.min()
    np.testing.assert_allclose(sinc[0], np.sin(np.arange(92) * 1.2 / 1.02)[8:-8], atol=0.005)


def test_bands_are_not_noted_for_clinical_scans_or_by_scan(tmp_path, rng, caplog):
    source = write_npy(tmp_path / "a.npy", noise(rng, (30, 90)))
    pw.prepare(source, tmp_path / "ct", spacing="1.02mm", resample="1mm")
    assert "bands" not in caplog.text
    dataset = pw.prepare(source, tmp_path / "micrograph", spacing="10.2A", resample="10A")
    assert "bands" in caplog.text
    caplog.clear()
    pw.scan(source, like=dataset.patches(8))
    assert "bands" not in caplog.text


@pytest.mark.parametrize("axes", ["czyx", "ncyx"])
@pytest.mark.parametrize("mode", ["nonzero", "foreground"])
def test_crop_equals_scipy_and_unpacks_a_stream_once(tmp_path, rng, monkeypatch, mode, axes):
    monkeypatch.setattr("patchwell.sources.source._PIECE_VALUES", 50)
    monkeypatch.setattr("patchwell.formats.arrays.raw._ROW_BYTES", 80)
    values = np.stack([body(rng), body(rng, box=np.s_[1:4, 5:12, 4:9])])
    if axes == "ncyx":
        values = values[:, 2:4]
    wanted = values > 0
    values[0, 0, 0, 0] = np.nan
    if mode == "foreground":
        values += rng.random(values.shape, np.float32) - 1000
    np.savez_compressed(tmp_path / "a.npz", values)
    ndim = 3 if axes == "czyx" else 2
    options = {"axes": axes, "crop": mode, "dtype": "keep"}
    openings = []
    find_boxes, open_stream = cropping._find_boxes, compressed.open_stream

    def counting(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(compressed, "open_stream", lambda *given: openings.append(given) or open_stream(*given))
            return find_boxes(*arguments)

    monkeypatch.setattr(cropping, "_find_boxes", counting)
    dataset = pw.prepare(tmp_path / "a.npz", tmp_path / "out", **options)
    for item, whole, flags in zip(dataset, *([[values], [wanted]] if ndim == 3 else [values, wanted]), strict=True):
        (box,) = ndimage.find_objects(np.uint8(flags.any(axis=0)))
        np.testing.assert_array_equal(item.read(), whole[:, *box])
    again = pw.prepare(tmp_path / "a.npz", tmp_path / "out")
    assert (len(openings), again[0].zarr_path) == (1, dataset[0].zarr_path)


def test_a_changed_file_gets_a_new_box_and_lost_points_are_noted(tmp_path, rng, caplog):
    (tmp_path / "a.txt").write_text("5 6 7\n16 13 0\n")
    options = {"axes": "zyx", "crop": "nonzero", "points": tmp_path / "a.txt"}
    (item,) = pw.prepare(write_npy(tmp_path / "a.npy", body(rng)), tmp_path / "out", **options)
    assert item.points.coords.tolist() == [[5, 3, 4], [-2, 10, 15]]
    assert "`crop` left some points outside" in caplog.text
    (item,) = pw.prepare(write_npy(tmp_path / "a.npy", 0 * body(rng)), tmp_path / "out")
    assert item.shape == (9, 14, 17)


@pytest.mark.parametrize("axes", ["zyx", "nyx"])
@pytest.mark.parametrize("options", [{}, {"dtype": "int16"}])
@pytest.mark.parametrize("top", [0, np.inf])
def test_an_exact_zero_survives_downcasting(tmp_path, rng, axes, options, top):
    values = np.minimum(noise(rng, (2, 20, 30)) - 0.3, top, dtype=np.float32)
    values[:, :3] = 0
    dataset = pw.prepare(write_npy(tmp_path / "a.npy", values), tmp_path / "out", axes=axes, **options)
    stored = np.reshape([item.read() for item in dataset], values.shape)
    assert dataset[0].dtype.kind in "iu"
    assert not stored[values == 0].any()
    np.testing.assert_allclose(stored, values, atol=0.51 * max(item.scale[0] for item in dataset) + 1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"orient": "RAL"}, "one each of"),
        ({"orient": "RAS"}, "a.npy: its header doesn't say which way it lies"),
        ({"orient": "RAS", "axes": "nyx"}, "is for volumes"),
        ({"resample": "median"}, "its voxel size is unknown"),
        ({"resample": "_,_,_"}, "lengths with a unit"),
        ({"resize": (None, None)}, "at least one axis"),
        ({"keep_aspect": True}, "give `resize` too"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, rng, options, cause):
    with pytest.raises(pw.PatchwellError, match=cause):
        pw.prepare(write_npy(tmp_path / "a.npy", body(rng)), tmp_path / "out", **{"axes": "zyx"} | options)


def test_scaling_scans_of_mixed_orientations_gets_a_note(tmp_path, rng, caplog):
    for code in CODES[:2]:
        save(tmp_path / f"raw/{code}.nii", body(rng), code)
    pw.prepare(tmp_path / "raw", tmp_path / "out", resample="5,2,2mm", orient="RAS")
    assert "orientations" not in caplog.text
    pw.prepare(tmp_path / "raw", tmp_path / "out", orient=None)
    assert "different orientations (LPS, RAS)" in caplog.text


def test_a_channel_that_scan_leaves_out_has_no_say_in_the_crop(tmp_path, rng):
    for name in ("t1", "t2"):
        save(tmp_path / f"raw/a_{name}.nii", body(rng))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", axes="czyx", crop="nonzero")
    save(tmp_path / "raw/a_adc.nii", body(rng) + 1)
    np.testing.assert_array_equal(pw.scan(tmp_path / "raw", like=dataset.patches(4))[0].read(), dataset[0].read())


def test_points_that_move_after_an_upgrade_get_a_note_once(tmp_path, rng, caplog, monkeypatch):
    for name in "ab":
        save(tmp_path / f"raw/{name}.nii", body(rng))

    def notes_with_pick_at(x):
        caplog.clear()
        (tmp_path / "picks.csv").write_text(f"image,x,y,z\na,1,2,3\nb,{x},2,3\n")
        pw.prepare(tmp_path / "raw", tmp_path / "out", points=tmp_path / "picks.csv")
        return [message[:3] for message in caplog.messages if "since an earlier release" in message]

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("patchwell.store.publishing.READING_RULES", 1)
        notes_with_pick_at(1)
    assert [notes_with_pick_at(x) for x in (1, 2, 3)] == [[], ["b: "], []]
