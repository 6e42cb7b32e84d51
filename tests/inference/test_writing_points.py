"""`write_points` and `rle`: what other libraries make of the files, and what `prepare` reads back."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import imodmodel
import nibabel
import numpy as np
import pytest
import starfile
from scipy.spatial.transform import Rotation

import patchwell as pw
from support.inputs import noise, write_mrc, write_npy, write_text

SHAPE = (13, 20, 27)
PATHS = {"csv": "a.csv", "relion4": "a.star", "relion5": "a.star", "warp": "a.star"}
FORMATS = [*PATHS, "copick", "imod", "ndjson"]
CLASSES = ("background", "80-S ribosome", "=apo_ferritin")
XYZ = np.array([[3.25, 4.5, 6.75], [20, 15, 2], [11.5, 9, 10], [6, 17.125, 8]])
ANGLES = np.array([[30, 50, 70], [0, 0, 40], [0, 180, -100], [-170, 1e-3, 20]])
MATRICES = Rotation.from_euler("ZYZ", ANGLES, degrees=True).inv().as_matrix()
SCORES = np.array([0.875, 0.5, 0.25, -3.0])


def with_points(source, output, **options):
    """The dataset, with the points above in each of the source's items."""
    header = ["item", "class", *"xyz", "score", *(f"rotation_{row}{column}" for row in "xyz" for column in "xyz")]
    items = [file.name.partition(".")[0] for file in sorted(source.iterdir())]
    rows = [
        [item, CLASSES[1 + row // 2], *XYZ[row], SCORES[row], *MATRICES[row].ravel()]
        for item in items
        for row in range(4)
    ]
    picks = write_text(output.with_suffix(".csv"), "".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return pw.prepare(source, output, points=picks, classes=CLASSES[1:], **options)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writing") / "raw"
    for name in ("rec_TS_1", "rec_TS_2"):
        volume = noise(np.random.default_rng(0), SHAPE)
        volume[:1] = volume[:, :3] = volume[:, :, :2] = 0
        write_mrc(folder / f"{name}.mrc", volume, 8.0)
    return folder


@pytest.fixture(scope="module")
def dataset(raw):
    return with_points(raw, raw.parent / "data.zarr", resample="11A", crop="nonzero")


def read_back(source, path, output, **options):
    return pw.prepare(source, output, points=path, classes=CLASSES[1:], **options)


def assert_as_in_the_file(points, rotations=True):
    np.testing.assert_allclose(points.coords, XYZ[:, ::-1], atol=1e-4)
    assert points.classes.tolist() == [1, 1, 2, 2]
    np.testing.assert_array_equal(points.scores, SCORES)
    if rotations:
        np.testing.assert_allclose(points.rotations, MATRICES[:, ::-1, ::-1], atol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_points_read_back_in_the_files_own_voxels(raw, dataset, tmp_path, format):
    assert abs(dataset[0].points.coords - XYZ[:, ::-1]).min() > 0.5
    path = tmp_path / PATHS.get(format, "lists")
    written = pw.write_points({item.id: item.points for item in dataset}, path, format)
    assert sorted(written) == sorted(file for file in tmp_path.rglob("*") if file.is_file())
    for item in read_back(raw, path, tmp_path / "back.zarr"):
        assert_as_in_the_file(item.points, rotations=format != "imod")


def test_a_turn_and_a_mirror_are_undone(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    affine = np.array([[0, 0, -3, 0], [2, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1.0]])
    image = nibabel.Nifti1Image(noise(np.random.default_rng(0), SHAPE).T, affine)
    image.header.set_xyzt_units("mm")
    nibabel.save(image, raw / "a.nii")
    turned = with_points(raw, tmp_path / "turned.zarr", orient="RAS")
    assert np.linalg.det(turned[0].points.rotations).max() < 0
    for name, arguments in {"a.star": {"format": "relion5"}, "a.csv": {"units": "mm"}}.items():
        pw.write_points(turned, tmp_path / name, **arguments)
        assert_as_in_the_file(read_back(raw, tmp_path / name, tmp_path / f"{name}.zarr")[0].points)


def test_a_scanned_items_peak_is_written_where_it_lies_in_the_file(dataset, tmp_path):
    centre = np.array([6.5, 11.25, 14.0])
    blob = np.exp(-((np.moveaxis(np.indices(SHAPE), 0, -1) - centre) ** 2).sum(axis=-1) / 8).astype(np.float32)
    blob[:, :2] = blob[:, :, :5] = 0
    write_mrc(tmp_path / "new/TS_9_8.00Apx.mrc", blob, 8.0)
    item = pw.scan(tmp_path / "new", like=dataset.patches(8))[0]
    points = pw.find_points(np.concatenate([item.read(), 0 * item.read()]), item, radius="40A")
    pw.write_points({item.id: points}, tmp_path / "a.star", "relion5")
    table = starfile.read(tmp_path / "a.star")
    assert table["rlnTomoName"].tolist() == ["TS_9"]
    found = table[[f"rlnCenteredCoordinate{axis}Angst" for axis in "ZYX"]]
    np.testing.assert_allclose(found, [(centre - np.array(SHAPE) / 2) * 8], atol=0.5)


@pytest.mark.parametrize(
    ("arguments", "column", "expected", "names"),
    [
        ({"format": "relion5"}, "rlnCenteredCoordinate{}Angst", (XYZ - (13.5, 10, 6.5)) * 8, ("rlnTomoName", "TS_1")),
        ({"format": "relion4", "pixel_size": "2A"}, "rlnCoordinate{}", XYZ * 4, ("rlnTomoName", "TS_1")),
        ({"format": "warp"}, "rlnCoordinate{}", XYZ / SHAPE[::-1], ("rlnMicrographName", "TS_1.tomostar")),
    ],
)
def test_starfile_reads_the_particles(dataset, tmp_path, arguments, column, expected, names):
    pw.write_points(dataset[0].points, tmp_path / "a.star", **arguments)
    table = starfile.read(tmp_path / "a.star")
    np.testing.assert_allclose(table[list(map(column.format, "XYZ"))], expected, atol=1e-4)
    angles = table[["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]].to_numpy()
    np.testing.assert_allclose(angles[:3], ANGLES[:3], atol=1e-3)
    np.testing.assert_allclose(Rotation.from_euler("ZYZ", angles, degrees=True).inv().as_matrix(), MATRICES, atol=1e-5)
    assert table[names[0]].tolist() == [names[1]] * 4
    assert table["rlnAutopickFigureOfMerit"].tolist() == SCORES.tolist()
    assert table["rlnClassNumber"].tolist() == [1, 1, 2, 2]


def test_imodmodel_reads_the_model(dataset, tmp_path):
    pw.write_points(dataset[0].points, tmp_path / "a.mod")
    model = imodmodel.ImodModel.from_file(tmp_path / "a.mod")
    assert (model.header.zmax, model.header.ymax, model.header.xmax, model.header.pixelsize) == (*SHAPE, 8)
    assert tuple(imod_object.header.name for imod_object in model.objects) == CLASSES[1:]
    contours = [contour for imod_object in model.objects for contour in imod_object.contours]
    np.testing.assert_allclose(
        np.concatenate([contour.points for contour in contours]), XYZ + np.array([0.5, 0.5, 0]), atol=1e-4
    )
    assert [stored.value for contour in contours for stored in contour.extra] == SCORES.tolist()


def test_copick_has_its_layout_and_angstroms(dataset, tmp_path):
    _, file = pw.write_points(dataset[0].points, tmp_path, "copick")
    assert file == tmp_path / "ExperimentRuns/TS_1/Picks/patchwell_0_=apo-ferritin.json"
    point = json.loads(file.read_text())["points"][0]
    assert point["location"] == pytest.approx(dict(zip("xyz", XYZ[2] * 8, strict=True)))
    np.testing.assert_allclose(np.array(point["transformation_"])[:3, :3], MATRICES[2], atol=1e-6)


def test_picks_written_into_a_copick_project_are_labels_only_on_request(dataset, raw, tmp_path, caplog):
    pw.write_points(dataset, tmp_path / "overlay", "copick")
    picks = {"pickable_object_name": "ferritin", "points": [{"location": {"x": 40, "y": 40, "z": 40}}]}
    write_text(tmp_path / "static/ExperimentRuns/TS_1/Picks/alice_0_ferritin.json", json.dumps(picks))

    def counts(name, *points):
        prepared = pw.prepare(raw, tmp_path / name, points=[tmp_path / "static", *points])
        return [item.points and len(item.points) for item in prepared]

    assert counts("theirs.zarr", tmp_path / "overlay") == [1, None]
    assert "4 pick lists that Patchwell wrote left out" in caplog.text
    assert counts("all.zarr", tmp_path / "overlay/*/*/Picks/patchwell_0_*.json") == [5, 4]


def test_copicks_models_take_the_lists(dataset, tmp_path):
    models = pytest.importorskip("copick.models", reason="copick asks for zarr 2, so only `make test` installs it")
    file, _ = pw.write_points(dataset[0].points, tmp_path, "copick")
    picks = models.CopickPicksFile.model_validate_json(file.read_text())
    assert (picks.pickable_object_name, picks.run_name, picks.trust_orientation) == (CLASSES[1], "TS_1", True)
    for point, xyz, matrix, score in zip(picks.points, XYZ[:2], MATRICES[:2], SCORES[:2], strict=True):
        assert (point.location.x, point.location.y, point.location.z, point.score) == pytest.approx((*xyz * 8, score))
        np.testing.assert_allclose(point.transformation[:3, :3], matrix, atol=1e-6)


def test_names_stay_text_in_a_csv_and_an_image_without_points_stays_so(tmp_path, rng):
    names = ["#3", "'=1", "+1", "-a", "007", "=SUM(1,2)", "@a", "none here"]
    for name in names:
        write_npy(tmp_path / f"raw/{name}.npy", noise(rng, (8, 9)))
    scores = np.zeros((8, 9))
    scores[5, 7] = 1
    images = pw.prepare(tmp_path / "raw", tmp_path / "data.zarr")
    picks = {item.id: pw.find_points(scores * (item.id != "none here"), item, radius="2vox") for item in images}
    for name in ("a.csv", "models"):
        pw.write_points(picks, tmp_path / name, "csv" if name == "a.csv" else "imod")
        back = pw.prepare(tmp_path / "raw", tmp_path / f"{name}.zarr", points=tmp_path / name)
        assert {item.id: item.points.coords.tolist() for item in back} == {name: [[5, 7]] for name in names} | {
            "none here": []
        }
    with (tmp_path / "a.csv").open(newline="") as file:
        cells = {row["item"] for row in csv.DictReader(file)}
    assert cells == {"#3", "''=1", "'+1", "'-a", "007", "'=SUM(1,2)", "'@a", "none here"}


@pytest.mark.parametrize("format", ["relion5", "warp", "copick", "ndjson"])
def test_bare_and_empty_lists_are_written(raw, dataset, tmp_path, format):
    first, second = (replace(item.points, rotations=None, scores=None) for item in dataset)
    path = tmp_path / PATHS.get(format, "lists")
    pw.write_points({"rec_TS_1": first, "rec_TS_2": second.select([])}, path, format)
    first, second = (item.points for item in read_back(raw, path, tmp_path / "back.zarr"))
    assert (len(first), first.rotations, first.scores) == (4, None, None)
    assert second is None if format in PATHS else len(second) == 0


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        ({"frame": None}, {}, "of no known item"),
        ({"coords": np.zeros((4, 2))}, {}, r"coords must be numbers of shape \(4, 3\)"),
        ({"scores": np.zeros(3)}, {}, "scores must be numbers of shape"),
        ({"classes": np.array([0, 1, 2, 3])}, {}, "ids from 1 to 2"),
        ({"rotations": -MATRICES}, {}, "mirror or stretch"),
        ({"coords": np.full((4, 3), 99)}, {"format": "warp"}, "taken for pixels"),
        ({}, {"format": None}, "pass `format`"),
        ({}, {"names": {"rec_TS_2": "TS_1"}}, "both rec_TS_1 and rec_TS_2 would be 'TS_1'"),
        ({}, {"names": {"TS_7": "a"}}, "no points for TS_7"),
        ({}, {"names": {"rec_TS_2": "../a"}, "format": "imod"}, "no path below it"),
    ],
)
def test_a_refusal_leaves_nothing(dataset, tmp_path, change, arguments, message):
    picks = {"rec_TS_1": dataset[0].points, "rec_TS_2": replace(dataset[1].points, **change)}
    with pytest.raises(pw.OptionError, match=message):
        pw.write_points(picks, tmp_path / "new/a.star", **{"format": "relion5"} | arguments)
    assert not list(tmp_path.iterdir())


def test_points_under_another_items_id_are_refused(dataset, tmp_path):
    with pytest.raises(pw.OptionError, match=r"points\['TS_9'\]: these points are of the item 'rec_TS_1'"):
        pw.write_points({"TS_9": dataset[0].points}, tmp_path / "a.csv")


def test_files_are_replaced_only_on_request_and_all_together(dataset, tmp_path, monkeypatch):
    old = write_text(tmp_path / "ExperimentRuns/TS_1/Picks/patchwell_0_80-S-ribosome.json", "old")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(pw.OptionError, match="it is there already"):
        pw.write_points(dataset, tmp_path, "copick")

    def rename_until_full(path, target, rename=Path.rename):
        if "TS_2" in str(target):
            raise OSError(28, "No space left on device")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_until_full)
        with pytest.raises(pw.DatasetError, match="can't be written"):
            pw.write_points(dataset, tmp_path, "copick", overwrite=True)
    assert (sorted(tmp_path.rglob("*")), old.read_text()) == (before, "old")
    assert old in pw.write_points(dataset, tmp_path, "copick", overwrite=True)
    assert len(json.loads(old.read_text())["points"]) == 2


def test_run_lengths_count_from_one():
    mask = np.array([[1, 0, 1], [1, 0, 1]], bool)
    assert pw.rle(mask) == pw.rle(mask * np.uint8(255)) == pw.rle(mask * 1.0) == "1 2 5 2"
    assert pw.rle(mask, order="rows") == "1 1 3 2 6 1"
    assert pw.rle(np.zeros((2, 3), int)) == ""
    for wrong in (mask * 0.7, mask * np.arange(1, 4), mask[np.newaxis], mask * np.nan):
        with pytest.raises(pw.OptionError, match="mask: "):
            pw.rle(wrong)


def test_run_lengths_are_those_of_a_competition(real):
    with (real.parent / "formats/rle/tgs_salt_train_head.csv").open(newline="") as file:
        encoded = [row["rle_mask"] for row in csv.DictReader(file)]
    assert any(encoded)
    for runs in encoded:
        pixels = np.zeros(101 * 101, bool)
        for start, length in np.array(runs.split(), int).reshape(-1, 2):
            pixels[start - 1 : start - 1 + length] = True
        assert pw.rle(pixels.reshape(101, 101).T) == runs
