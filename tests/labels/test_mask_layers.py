"""Masks of several files, instances, and what nobody annotated, over simulated data."""

import json

import numpy as np
import pytest
from PIL import Image

import patchwell as pw
from patchwell.conversion.dry_run import preview
from patchwell.conversion.planning.plan import plan
from patchwell.core.space.geometry import Box
from patchwell.labels.matching.class_files import class_files
from patchwell.reader.voxel_reader import VoxelReader
from patchwell.report.facts import facts
from patchwell.report.summary import summarise
from patchwell.store.versions import Version
from support.inputs import write_npy, write_picture

VOLUME, PICTURE = (6, 20, 24), (20, 24)


class Files:
    """Images `a` and `b`, as volumes with parts of their own or as small images that are packed."""

    def __init__(self, root, rng, shape):
        self.root, self.shape, self.out = root, shape, root / "out"
        for name in "ab":
            self.save(f"raw/{name}", rng.integers(256, size=shape, dtype=np.uint8))

    def save(self, name, values):
        write_npy(self.root / f"{name}.npy", values)
        return values

    def columns(self, first, stop, value=1, dtype=np.uint8):
        mask = np.zeros(self.shape, dtype)
        mask[..., 2:, first:stop] = value
        return mask

    def prepare(self, **options):
        axes = "zyx" if self.shape == VOLUME else None
        return pw.prepare(self.root / "raw", self.out, **{"masks": self.root / "masks", "axes": axes, **options})

    def picks(self, name, count=1):
        path = self.root / f"picks/{name}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        ndim = len(self.shape)
        path.write_text("\n".join([",".join("xyz"[:ndim]), *[",".join("3" * ndim)] * count]) + "\n")

    @property
    def format(self):
        return json.loads((self.out / "zarr.json").read_text())["attributes"]["patchwell"]["format"]


@pytest.fixture(params=[VOLUME, PICTURE], ids=["volumes", "packs"])
def files(request, tmp_path, rng):
    return Files(tmp_path, rng, request.param)


@pytest.fixture
def small(tmp_path, rng):
    return Files(tmp_path, rng, PICTURE)


@pytest.mark.parametrize(
    ("images", "masks", "expected"),
    [
        ("s1/ct s2/ct", "s1/segmentations/kidney_left s1/segmentations/liver", {"s1/ct": ["kidney_left", "liver"]}),
        ("TS_1 TS_10", "actin/TS_1 tube/TS_1 tube/TS_10", {"TS_1": ["actin", "tube"], "TS_10": ["tube"]}),
        (
            "c1_0000 c2_0000",
            "c1_liver_mask c1_lung_mask c2_lung_mask",
            {"c1_0000": ["liver", "lung"], "c2_0000": ["lung"]},
        ),
        ("TS_1 TS_2", "TS_1_2_liver TS_1_liver TS_1_lung TS_3_lung", {"TS_1": ["liver", "lung"]}),
        ("TS_1 TS_0", "TS_1/Annotations/100/membrane-1.0_segmentationmask", {"TS_1": ["membrane"]}),
        ("x/images/x y/images/y", "x/masks/0a1f x/masks/77c2 y/masks/e9", {"x/images/x": ["", ""], "y/images/y": [""]}),
        ("tomogram", "liver lung", {"tomogram": ["liver", "lung"]}),
        ("TS_1", "TS_2 TS_3", {}),
    ],
)
def test_files_are_named_for_their_classes(images, masks, expected):
    found = class_files(images.split(), masks.split(), are_instances=False)
    assert {image: [file.name for file in own] for image, own in found.items()} == expected


def test_a_file_for_each_class_keeps_its_overlap(files, caplog):
    liver = files.save("masks/a/liver", files.columns(2, 12, 255)) > 0
    tumour = files.save("masks/a/tumour", files.columns(8, 16)) > 0
    files.save("masks/b/tumour", files.columns(0, 0))
    dataset = files.prepare()

    ids = np.where(tumour, 2, liver)
    assert dataset.classes == ["background", "liver", "tumour"]
    np.testing.assert_array_equal(dataset["a"].read_mask(), ids)
    np.testing.assert_array_equal(dataset.images(shuffle=False)[0]["target"], ids)
    assert [item.unknown_classes for item in dataset] == [(), ("liver",)]
    assert "a: its classes overlap" in caplog.text
    assert "b: it has no mask for liver" in caplog.text
    assert files.format == 2

    version = Version(files.out)
    part, row = version.masks[0]
    codes = VoxelReader().codes(part, row, _whole(part, row))
    np.testing.assert_array_equal(part.code_table(row).has_any([1])[codes].reshape(files.shape), liver)
    assert files.prepare().version == dataset.version
    np.testing.assert_array_equal(files.prepare(classes="tumour,liver")["a"].read_mask(), np.where(liver, 2, tumour))


def _whole(part, row):
    return Box((0, 0, 0), part.extent(row))


def test_a_changed_or_broken_class_file_is_noticed(small):
    for name in ("a/liver", "a/lung", "b/liver", "b/lung"):
        small.save(f"masks/{name}", small.columns(0, 0))
    assert not small.prepare()["b"].read_mask().any()
    assert small.format == 1
    lung = small.save("masks/b/lung", small.columns(3, 5, dtype=np.int16))
    np.testing.assert_array_equal(small.prepare()["b"].read_mask(), 2 * lung)
    (small.root / "masks/b/lung.npy").write_bytes(b"cut short")
    with pytest.raises(pw.SourceError, match=r"b[/\\]lung\.npy"):
        small.prepare()


def test_a_label_map_among_class_files_keeps_its_values_apart(small):
    small.save("masks/a/organs", small.columns(0, 4) + small.columns(4, 8, 2))
    small.save("masks/a/tumour", small.columns(9, 11))
    only_second = small.save("masks/b/organs", small.columns(4, 8, 2))
    dataset = small.prepare()
    assert dataset.classes == ["background", "organs_1", "organs_2", "tumour"]
    np.testing.assert_array_equal(dataset["b"].read_mask(), only_second)
    assert dataset["b"].unknown_classes == ("tumour",)


def test_folders_that_name_no_classes_are_noted(small, rng, caplog):
    small.save("raw/c", rng.integers(256, size=PICTURE, dtype=np.uint8))
    for name in ("benign/a", "benign/b", "malignant/c"):
        small.save(f"masks/{name}", small.columns(0, 4))
    assert small.prepare().classes == ["background", "1"]
    assert "the folders benign, malignant name no classes" in caplog.text


def test_numbered_masks_of_one_item_are_joined(small):
    both = small.save("masks/a_mask", small.columns(0, 4)) + small.save("masks/a_mask_1", small.columns(9, 11))
    small.save("masks/b_mask", small.columns(0, 4))
    np.testing.assert_array_equal(small.prepare()["a"].read_mask(), both)


@pytest.mark.parametrize("count", [2, 4])
def test_channels_that_leave_voxels_out_are_classes_from_one(small, count):
    channels = np.stack([small.columns(3 * channel, 3 * channel + 5) for channel in range(count)], axis=-1)
    small.save("masks/a", channels)
    small.save("masks/b", channels)
    np.testing.assert_array_equal(small.prepare()["a"].read_mask(), (channels * np.arange(1, count + 1)).max(axis=-1))


def test_instances_keep_their_ids_and_are_one_class(files):
    ids = files.columns(0, 3, 2**32, np.int64) + files.columns(3, 9, 2**24 + 1, np.int64) - files.columns(20, 24)
    files.save("masks/a", ids)
    many = files.save("masks/b", np.arange(np.prod(files.shape), dtype=np.uint32).reshape(files.shape) * 1000)
    dataset = files.prepare(mask_type="instances")

    np.testing.assert_array_equal(dataset["a"].read_mask(), ids)
    np.testing.assert_array_equal(dataset["b"].read_mask(), many)
    np.testing.assert_array_equal(dataset.images(shuffle=False)[1]["target"], many > 0)
    version = Version(files.out)
    assert len(dataset.classes) == 2
    assert version.index.mask_counts.row_count == 2
    assert facts(vars(summarise(version)))["instances"] == f"{many.size + 1:,}"
    pw.verify(files.out)
    with pytest.raises(pw.OptionError, match="can't hold ids up to 4,294,967,296"):
        pw.export(files.out, files.root / "a.mrc", item="a", mask=True)


def test_a_file_for_each_object(small):
    objects = [small.save(f"masks/a/cell_{number}", small.columns(4 * number, 4 * number + 4)) for number in (1, 2)]
    small.save("masks/b/cell_1", objects[0])
    dataset = small.prepare(mask_type="instances")
    assert dataset.classes == ["background", "cell"]
    np.testing.assert_array_equal(dataset["a"].read_mask(), objects[0] + 2 * objects[1])


def test_classes_map_values_to_names(small):
    mask = small.columns(0, 2, 1) + small.columns(2, 4, 2) + small.columns(4, 6, 4) + small.columns(6, 8, 9)
    small.save("masks/a", mask)
    small.save("masks/b", mask)
    dataset = small.prepare(classes={0: "air", 4: "core", 1: "core", 2: "edema", 9: "ignore"})
    assert dataset.classes == ["background", "core", "edema"]
    np.testing.assert_array_equal(dataset["a"].read_mask(), np.array([0, 1, 2, 0, 1, 0, 0, 0, 0, -1])[mask])
    assert small.prepare().version == dataset.version


def test_blurred_colours_get_their_true_classes(tmp_path, caplog):
    y, x = np.mgrid[:256, :256]
    ids = (np.hypot(y - 100, x - 90) < 60) * 1
    ids[np.hypot(y - 150, x - 160) < 60] = 2
    colours = np.array([[0, 0, 0], [0, 200, 0], [255, 0, 40]], np.uint8)[ids]
    write_picture(tmp_path / "masks/a.png", np.array(Image.fromarray(colours).resize((64, 64), Image.BILINEAR)))
    write_picture(tmp_path / "raw/a.png", (x + y)[:64, :64].astype(np.uint8))
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", masks=tmp_path / "masks")
    assert dataset.classes == ["background", "#00c800", "#ff0028"]
    assert (dataset[0].read_mask() == ids[2::4, 2::4]).mean() > 0.99
    assert "blurred edges" in caplog.text


def test_ignored_values_are_no_class(files, caplog):
    mask = files.columns(0, 2) + files.columns(12, 24, 255)
    files.save("masks/a", mask)
    files.save("masks/b", files.columns(0, 2))
    dataset = files.prepare(ignore=255, patch=2)

    assert dataset.classes == ["background", "1"]
    np.testing.assert_array_equal(dataset["a"].read_mask(), np.where(mask == 255, -1, mask.astype(int)))
    np.testing.assert_array_equal(dataset.images(shuffle=False)[0]["target"], mask == 1)
    assert "unannotated voxels" in caplog.text
    patches = dataset.patches(2, sampler="balanced", background=0, length=20)
    assert all(patches[number]["target"].any() for number in range(20))
    assert len(files.prepare(ignore=None).classes) == 256
    assert files.prepare(ignore=255).classes == ["background", "1"]


def test_the_dry_run_lists_no_ignored_class(small):
    for name in "ab":
        small.save(f"masks/{name}/liver", small.columns(0, 4))
        small.save(f"masks/{name}/unsure", small.columns(8, 12))
    options = pw.Options(masks=small.root / "masks", ignore="unsure")
    assert preview(plan(small.root / "raw", small.out, options), 0).mask_classes == {"liver": 2}
    assert small.prepare(ignore="unsure").classes == ["background", "liver"]


def test_labels_hold_only_where_annotated(files, caplog):
    mask = files.save("masks/a", files.columns(0, 12, 2))
    files.save("masks/b", mask)
    slab = files.save("slabs/a", files.columns(6, 18, 255))
    dataset = files.prepare(annotated=files.root / "slabs", crop="nonzero")
    np.testing.assert_array_equal(dataset["a"].read_mask(), np.where(slab, mask.astype(int), -1))
    np.testing.assert_array_equal(dataset["b"].read_mask(), mask)
    assert "b: `annotated` has no file" in caplog.text


def test_annotated_covers_points_without_making_masks(files):
    files.picks("ribosome/a")
    files.picks("ribosome/b")
    slab = files.save("slabs/a", files.columns(0, 9))
    dataset = files.prepare(masks=None, points=files.root / "picks", annotated=files.root / "slabs")

    assert dataset.classes == ["background", "ribosome"]
    assert "target" not in dataset.images()[0]
    with pytest.raises(pw.OptionError, match="has no mask"):
        dataset["a"].read_mask()
    part, row = Version(files.out).places("mask")[0]
    class_ids = VoxelReader().class_ids(part, row, _whole(part, row))
    np.testing.assert_array_equal(class_ids.reshape(files.shape), np.where(slab, 0, -1))
    assert files.prepare(masks=None).version == dataset.version


def test_items_without_masks_may_be_kept_but_not_those_with_broken_ones(files):
    files.save("masks/a", files.columns(0, 4))
    with pytest.raises(pw.SourceError, match="missing_masks=unlabelled"):
        files.prepare()
    dataset = files.prepare(missing_masks="unlabelled")
    assert (len(dataset), len(dataset.images()), files.format) == (2, 1, 1)
    (files.root / "masks/b.npy").write_bytes(b"cut short")
    with pytest.raises(pw.SourceError, match=r"b\.npy"):
        files.prepare()


def test_a_class_without_a_list_is_unknown_and_an_empty_list_means_none(small, rng):
    small.save("raw/c", rng.integers(256, size=PICTURE, dtype=np.uint8))
    for name in ("ribosome/a", "ribosome/b", "ribosome/c", "ferritin/a"):
        small.picks(name)
    small.picks("ferritin/c", count=0)
    expected = [(), ("ferritin",), ()]
    assert [item.unknown_classes for item in small.prepare(masks=None, points=small.root / "picks")] == expected
    assert facts(vars(summarise(Version(small.out))))["unknown"] == "ferritin in 1 item"

    for path in ("raw/b.npy", "picks/ribosome/b.csv"):
        (small.root / path).unlink()
    assert [item.unknown_classes for item in small.prepare(masks=None)] == expected


def test_mask_options_need_masks(small):
    with pytest.raises(pw.OptionError, match="`ignore` says how masks are read"):
        small.prepare(masks=None, ignore=255)
