"""Masks from file to `read_mask`, over simulated data unless a test takes the `real` fixture."""

import json
import re
import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import patchwell as pw
from patchwell.sources.source import Source
from support.datasets import crop, from_part, shard_files, snapshot
from support.inputs import noise, write_mrc, write_npy, write_picture

VOLUME, PICTURE = (20, 40, 70), (70, 90)
COLOURS = np.array([[0, 0, 0], [0, 0, 255], [0, 128, 0], [255, 0, 0]], np.uint8)


def blocks(rng, shape, values=(0, 1, 2), dtype=np.uint8):
    """A mask with every value, and only the first in its upper half."""
    mask = np.kron(rng.integers(len(values), size=[-(-side // 3) for side in shape]), np.ones([3] * len(shape), int))
    mask = mask[tuple(map(slice, shape))].copy()
    mask[..., : shape[-2] // 2, :] = 0
    mask[..., -1, : len(values)] = range(len(values))
    return np.array(values, dtype)[mask]


class Folder:
    """Images and masks under names, as volumes with parts of their own or as pictures that are packed."""

    def __init__(self, root, rng, shape):
        self.root, self.rng, self.shape, self.out = root, rng, shape, root / "out"
        self.suffix, self.write = (".mrc", write_mrc) if len(shape) == 3 else (".png", write_picture)

    def image(self, name):
        return self.root / f"raw/{name}{self.suffix}"

    def mask(self, name):
        return self.root / f"masks/{name}_mask{self.suffix}"

    def set_mask(self, name, values=(0, 1, 2)):
        self.write(self.mask(name), mask := blocks(self.rng, self.shape, values))
        return mask

    def add(self, name, values=(0, 1, 2)):
        self.write(self.image(name), self.rng.integers(256, size=self.shape, dtype=np.uint8))
        return self.set_mask(name, values)

    def picks(self, **classes):
        lines = [",".join([item, name, *"555"[: len(self.shape)]]) for item, name in classes.items()]
        (path := self.root / "picks.csv").write_text(
            "\n".join([",".join(["id,class", *"xyz"[: len(self.shape)]]), *lines])
        )
        return path

    def prepare(self, **options):
        return pw.prepare(self.root / "raw", self.out, **{"masks": self.root / "masks", **options})


@pytest.fixture(params=[VOLUME, PICTURE], ids=["volumes", "pictures"])
def folder(request, tmp_path, rng, small_shards):
    return Folder(tmp_path, rng, request.param)


@pytest.fixture
def pictures(tmp_path, rng):
    return Folder(tmp_path, rng, PICTURE)


def check(dataset, **masks):
    assert dataset.ids == sorted(masks)
    for name, mask in masks.items():
        np.testing.assert_array_equal(dataset[name].read_mask(), mask)


def with_masks(root, masks, write=write_picture, suffix=".png", **options):
    for name, mask in masks.items():
        if suffix == ".mrc":
            write_mrc(root / f"raw/{name}.mrc", np.ones(mask.shape, np.float32))
        else:
            write_picture(root / f"raw/{name}.png", np.ones(mask.shape[:2], np.uint8))
        write(root / f"masks/{name}{suffix}", mask)
    return pw.prepare(root / "raw", root / "out", masks=root / "masks", **options)


def write_paletted(path, indices, palette=COLOURS):
    path.parent.mkdir(exist_ok=True)
    picture = Image.frombytes("P", indices.shape[::-1], indices.tobytes())
    picture.putpalette(palette.tobytes())
    picture.save(path)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_boxes_of_masks_equal_the_source(folder, rng, compression):
    masks = {"a": folder.add("a"), "b": folder.add("b", (0, 2, 5)), "empty": folder.add("empty", (0,))}
    dataset = folder.prepare(compression=compression)
    check(dataset, **masks)
    assert dataset.classes == ["background", *"12345"]
    for _ in range(20):
        origin, size = rng.integers(-9, folder.shape).tolist(), rng.integers(1, folder.shape).tolist()
        np.testing.assert_array_equal(dataset["b"].read_mask(origin, size), crop(masks["b"][None], origin, size)[0])


def test_masks_of_kept_picture_files_and_of_mixed_sizes(tmp_path, rng):
    masks = {name: blocks(rng, shape) for name, shape in {"a": (70, 90), "b": (9, 200), "c": (130, 17)}.items()}
    check(with_masks(tmp_path, masks, compression="source"), **masks)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_the_stored_mask_is_an_ome_zarr_label_image(tmp_path, rng, small_shards, compression):
    mask = blocks(rng, (32, 64, 128))
    item = with_masks(tmp_path, {"a": mask}, write_mrc, ".mrc", compression=compression)[0]
    image = zarr.open_group(item.zarr_path, mode="r")
    assert image["labels"].attrs["ome"] == {"version": "0.5", "labels": ["mask"]}
    ome = image["labels/mask"].attrs["ome"]
    assert ome["image-label"]["source"] == {"image": "../../"}
    assert ome["multiscales"] == image.attrs["ome"]["multiscales"]
    np.testing.assert_array_equal(image["labels/mask/0"][...], mask, strict=True)
    shards = list(Path(item.zarr_path, "labels/mask/0").glob("c.*"))
    assert len(shards) > 1
    assert sum(shard.stat().st_size for shard in shards) < 0.51 * mask.size


def test_a_large_image_has_its_mask_in_its_own_part(tmp_path, rng, small_shards, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.planning.items._MOST_PACKED_VALUES", 100)
    mask = blocks(rng, (300, 400), (0, 1, 2, 3))
    source, masks = (
        write_npy(tmp_path / "a.npy", noise(rng, (300, 400, 3))),
        write_picture(tmp_path / "m.png", COLOURS[mask]),
    )
    check(dataset := pw.prepare(source, tmp_path / "out", masks=masks), a=mask)
    np.testing.assert_array_equal(zarr.open_array(f"{dataset[0].zarr_path}/labels/mask/0", mode="r")[...], mask)


@pytest.mark.parametrize("shapes", [[(70, 90), (70, 90)], [(70, 90), (9, 200)]])
def test_zarr_reads_packed_masks(tmp_path, rng, shapes):
    masks = {name: blocks(rng, shape) for name, shape in zip("ab", shapes, strict=True)}
    table = zarr.open_group(tmp_path / "out/versions" / with_masks(tmp_path, masks).version / "mask", mode="r")
    pack = zarr.open_group(tmp_path / "out/parts" / table["parts"][...].tobytes().decode().rstrip("\0"), mode="r")
    for row, mask in zip(table["row"][...], masks.values(), strict=True):
        np.testing.assert_array_equal(from_part(pack, row, 1, mask.shape)[0], mask)


def test_ones_and_whites_are_one_class(folder):
    masks = {"a": folder.add("a", (0, 1)), "b": folder.add("b", (0, 255)), "c": folder.add("c", (255,))}
    dataset = folder.prepare()
    check(dataset, **{name: mask > 0 for name, mask in masks.items()})
    assert dataset.classes == ["background", "1"]
    folder.add("d")
    with pytest.raises(pw.SourceError, match=r"d_mask.*black and white"):
        folder.prepare()


def test_white_beside_other_classes_keeps_its_value(pictures):
    masks = {"a": pictures.add("a", (0, 1, 255)), "b": pictures.add("b", (0, 255))}
    check(pictures.prepare(), **masks)


@pytest.mark.parametrize("suffix", [".png", ".gif", ".bmp"])
def test_palettes_give_indices(tmp_path, rng, suffix):
    masks = {"a": blocks(rng, PICTURE, (0, 1, 2, 3)), "b": blocks(rng, PICTURE, (0, 1))}
    check(with_masks(tmp_path, masks, lambda *to: write_paletted(*to, COLOURS[[0, 3, 1, 2]]), suffix), **masks)


def test_renumbered_palettes_go_by_colour(pictures):
    masks = {"a": pictures.add("a", (0, 1, 2, 3)), "b": pictures.add("b", (0, 3))}
    write_paletted(pictures.mask("a"), masks["a"])
    write_paletted(pictures.mask("b"), masks["b"] // 3, COLOURS[[0, 3]])
    check(pictures.prepare(), **masks)


def test_a_later_mask_with_another_palette_changes_no_ids(pictures):
    masks = {name: pictures.add(name, (0, 3)) for name in "ab"}
    for name, mask in masks.items():
        write_paletted(pictures.mask(name), mask)
    pictures.prepare()
    late = pictures.add("c", (0, 3))
    write_paletted(pictures.mask("c"), late // 3, COLOURS[[0, 3]])
    with pytest.raises(pw.SourceError, match=r"c_mask\.png: it lacks the palette of the stored masks"):
        pictures.prepare()
    check(pictures.prepare(on_error="skip"), **masks)
    check(pictures.prepare(classes="#ff0000"), **{name: mask // 3 for name, mask in {**masks, "c": late}.items()})


def test_a_grey_palette_among_grey_pictures_gives_levels(pictures):
    masks = {"a": pictures.add("a", (0, 4)), "b": pictures.add("b", (0, 4))}
    write_paletted(pictures.mask("b"), masks["b"] // 4, np.repeat(np.uint8([0, 4]), 3))
    check(pictures.prepare(), **masks)


def test_colours_are_classes(tmp_path, rng, caplog):
    masks = {"a": blocks(rng, PICTURE, (0, 1, 2, 3)), "b": blocks(rng, PICTURE, (0, 3))}
    coloured = {"a": COLOURS[masks["a"]], "b": np.dstack([COLOURS[masks["b"]], np.full(PICTURE, 255, np.uint8)])}
    dataset = with_masks(tmp_path, coloured)
    check(dataset, **masks)
    assert dataset.classes == ["background", "#0000ff", "#008000", "#ff0000"]
    check(
        with_masks(tmp_path, {}, classes="#FF0000,#0000ff"), **{n: np.take([0, 2, 0, 1], m) for n, m in masks.items()}
    )
    check(with_masks(tmp_path, {}, classes="sky,grass,car"), **masks)
    assert "#008000 is grass" in caplog.text


def test_a_mask_drawn_in_transparency_is_noticed(tmp_path, rng, caplog):
    with_masks(tmp_path, {"a": np.dstack([np.zeros((*PICTURE, 3), np.uint8), blocks(rng, PICTURE, (0, 255))])})
    assert "transparency is not read" in caplog.text


def test_jpeg_masks_are_split_at_half_brightness(tmp_path, rng):
    mask = np.zeros(PICTURE, np.uint8)
    mask[11:43, 21:77] = 255
    check(with_masks(tmp_path, {"a": mask}, suffix=".jpg"), a=mask > 0)
    with pytest.raises(pw.SourceError, match=r"b\.jpg.*save it as PNG"):
        with_masks(tmp_path, {"b": blocks(rng, PICTURE)}, suffix=".jpg")


@pytest.mark.parametrize(
    ("stored", "dtype", "ids"),
    [
        ((-128, -127), np.int8, (0, 1)),
        ((-128, 127), np.int8, (0, 1)),
        ((-128, -127, -120), np.int8, (0, 1, 8)),
        ((0, 3, 300, 40_000), np.uint16, (0, 3, 300, 40_000)),
        ((0, 1, 2), ">i2", (0, 1, 2)),
        ((0, 1, 7), np.float32, (0, 1, 7)),
        ((0, 1, 7), np.float16, (0, 1, 7)),
    ],
)
def test_stored_types(tmp_path, rng, small_shards, stored, dtype, ids):
    mask = blocks(rng, VOLUME, range(len(ids)))
    check(with_masks(tmp_path, {"a": np.array(stored, dtype)[mask]}, write_mrc, ".mrc"), a=np.take(ids, mask))


def test_instance_masks_beside_small_ones(tmp_path, rng):
    masks = {"a": rng.permutation(6300).reshape(PICTURE).astype(np.uint16), "b": blocks(rng, PICTURE)}
    check(with_masks(tmp_path, masks), **masks)


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        ((0, 0.5), np.float32, "0.5, which is no class"),
        ((0, 100.002), np.float64, "100.002, which is no class"),
        (np.arange(1, 9) * 1e-5, np.float32, "e-0., which is no class"),
        ((0, np.nan), np.float32, "nan, which is no class"),
        ((0, -2), np.int16, "holds -2"),
        ((0, 1, -100), np.int8, "holds -100"),
        ((0, 70_000), np.int64, "holds 70000"),
    ],
)
def test_values_that_are_no_classes_are_refused(tmp_path, rng, values, dtype, cause):
    with pytest.raises(pw.SourceError, match=rf"a\.npy.*{cause}"):
        with_masks(tmp_path, {"a": blocks(rng, PICTURE, values, dtype)}, write_npy, ".npy")


@pytest.mark.parametrize(
    ("classes", "names", "ids"),
    [
        ("liver,tumour,vein", ["liver", "tumour", "vein"], [0, 1, 2, 3]),
        (["background", "liver"], ["liver", "2", "3"], [0, 1, 2, 3]),
        ([3, 1], ["3", "1"], [0, 2, 0, 1]),
        ([0, 1, 2, 3], ["1", "2", "3"], [0, 1, 2, 3]),
        ([3, 0], ["3", "0"], [2, 0, 0, 1]),
        ("3,ribosome,2", ["3", "ribosome", "2"], [0, 0, 3, 1]),
        ({"labels": {"background": 0, "vein": 3, "liver": 1}}, ["liver", "2", "vein"], [0, 1, 2, 3]),
    ],
)
def test_classes_name_or_select(pictures, tmp_path, classes, names, ids):
    if isinstance(classes, dict):
        (tmp_path / "dataset.json").write_text(json.dumps(classes))
        classes = tmp_path / "dataset.json"
    mask = pictures.add("a", (0, 1, 2, 3))
    dataset = pictures.prepare(classes=classes)
    check(dataset, a=np.take(ids, mask))
    assert dataset.classes == ["background", *names]


def test_names_that_miss_the_values_are_noticed(pictures, caplog):
    pictures.add("a")
    pictures.prepare(classes="air,liver,tumour")
    assert "no mask holds tumour of `classes`, whose names count from 1" in caplog.text
    pictures.prepare(classes="2")
    assert "values 1 are not in `classes`, so they are background" in caplog.text


@pytest.mark.parametrize("turn", [[[0, 1], [1, 1], [2, 1]], [[0, 1], [1, -1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_nifti_masks_follow_their_affine(tmp_path, rng, small_shards, turn):
    mask, affine = blocks(rng, VOLUME), np.array([[0.8, 0, 0, -20], [0, 0.7, 0, 11], [0, 0, 2.5, 3], [0, 0, 0, 1]])
    nibabel.Nifti1Image(noise(rng, VOLUME).T, affine).to_filename(tmp_path / "a.nii.gz")
    nibabel.Nifti1Image(mask.T, affine).as_reoriented(np.array(turn)).to_filename(tmp_path / "a_seg.nii.gz")
    check(pw.prepare(tmp_path / "a.nii.gz", tmp_path / "out", masks=tmp_path / "a_seg.nii.gz"), a=mask)


@pytest.mark.parametrize("where", ["", "a.h5", "*.h5"])
def test_a_mask_in_the_file_of_its_image(tmp_path, rng, where):
    (tmp_path / "raw").mkdir()
    with h5py.File(tmp_path / "raw/a.h5", "w") as file:
        file["image"], file["label"] = noise(rng, VOLUME), (mask := blocks(rng, VOLUME))
    source = tmp_path / "raw" / where
    check(pw.prepare(source, tmp_path / "out", key="image", axes="zyx", masks=f"{source}#label"), a=mask)


@pytest.mark.parametrize(
    ("axes", "shape", "mask_shape"),
    [
        ("nyx", (5, 20, 30), (5, 20, 30)),
        ("nyxc", (5, 20, 30, 3), (5, 20, 30, 1)),
        ("nczyx", (3, 2, 6, 8, 9), (3, 6, 8, 9)),
    ],
)
def test_stacks_pair_by_row(tmp_path, rng, axes, shape, mask_shape):
    masks = rng.integers(3, size=mask_shape)
    source = write_npy(tmp_path / "x.npy", noise(rng, shape))
    np.savez_compressed(tmp_path / "y.npz", masks)
    dataset = pw.prepare(source, tmp_path / "out", axes=axes, masks=tmp_path / "y.npz")
    np.testing.assert_array_equal([item.read_mask() for item in dataset], masks.squeeze())
    with pytest.raises(pw.SourceError, match=r"x\.npy: it holds \d items, but .*short\.npy 2 masks"):
        pw.prepare(source, tmp_path / "out", masks=write_npy(tmp_path / "short.npy", masks[:2]))


def test_folders_of_slices(tmp_path, rng):
    mask = blocks(rng, (11, 20, 30), (0, 1, 2, 3))
    for z, plane in enumerate(mask):
        write_picture(tmp_path / f"raw/a/slice_{z}.png", plane + 9)
        write_picture(tmp_path / f"masks/a/slice_{z}.png", COLOURS[plane])
    check(pw.prepare(tmp_path / "raw", tmp_path / "out", axes="zyx", masks=tmp_path / "masks"), a=mask)


def paired_numbers(root, images, masks, where="masks", **options):
    """For each item, the position in `masks` of the mask that it got."""
    for name in images:
        write_picture(root / f"raw/{name}.png", np.zeros((4, 4), np.uint8))
    for number, name in enumerate(masks):
        write_picture(root / f"{where}/{name}.png", np.full((4, 4), number, np.uint8))
    dataset = pw.prepare(root / "raw", root / "out", **{"masks": root / where, **options})
    return {item.id: item.read_mask().max() for item in dataset}


@pytest.mark.parametrize(
    ("images", "masks", "where"),
    [
        (["a", "a_1", "b"], ["a_mask", "a_1_seg", "B-GT"], "masks"),
        (["a", "b"], ["a_mask", "b_mask"], "raw"),
        (["seg_1", "seg_2"], ["seg_1_mask", "seg_2_mask"], "raw"),
        (["images/a", "images/b"], ["labels/a", "labels/b"], "raw"),
        (["a", "b"], ["a", "b"], "raw/drawn"),
        (["p1/image", "p2/image"], ["p1/mask", "p2/mask"], "raw"),
        (["high_1", "low_1"], ["high_1_mask", "low_1_mask"], "masks"),
        (["case_1_0000", "case_2_0000"], ["case_1", "case_2"], "masks"),
        (["21_training", "22_training"], ["21_manual1", "22_manual1"], "masks"),
        (["t001", "t010"], ["man_seg1", "man_seg10"], "masks"),
    ],
)
def test_names_that_pair(tmp_path, images, masks, where):
    assert paired_numbers(tmp_path, images, masks, where) == {name: number for number, name in enumerate(images)}


def test_halves_share_a_mask(tmp_path):
    assert paired_numbers(tmp_path, ["a", "a_even", "a_odd", "b"], ["b", "a"]) == {
        "a": 1,
        "a_even": 1,
        "a_odd": 1,
        "b": 0,
    }


def test_other_images_beside_the_masks_are_no_masks(tmp_path):
    assert paired_numbers(tmp_path, ["a"], ["test/a", "drawn/a_mask"], ".") == {"a": 1}


def test_excluding_items_from_a_shared_folder(tmp_path):
    assert paired_numbers(tmp_path, ["a", "b"], ["b_mask", "a_mask"], "raw", exclude="b*") == {"a": 1}


@pytest.mark.parametrize(
    ("images", "masks", "unpaired"),
    [
        (["a", "b"], ["a_mask", "c_mask"], "b"),
        (["high_1", "low_1"], ["high_1_mask"], "low_1"),
        (["high_1", "low_2"], ["low_1_mask", "low_2_mask"], "high_1"),
        (["p1/5", "p2/6"], ["p2/5", "p2/6"], "p1/5"),
    ],
)
def test_an_item_never_gets_the_mask_of_another(tmp_path, images, masks, unpaired):
    file = tmp_path / f"raw/{unpaired}.png"
    with pytest.raises(pw.SourceError, match=f"^{re.escape(str(file))}: it has no mask"):
        paired_numbers(tmp_path, images, masks)


@pytest.mark.parametrize(
    ("images", "masks", "cause"),
    [
        ("a b", "a_mask b_mask b_seg", r"b\.png: several masks could be its own: b_mask.png, b_seg.png"),
        ("a_1_left a_2_left", "a_1_color a_1_labelIds a_2_color a_2_labelIds", r"a_2_color.png, .*\*labelIds.png"),
        ("c1_t1 c1_t2", "c1_seg", "fits several items, as c1_seg.png fits c1_t1, c1_t2; axes=czyx"),
        ("a b", "a_mask c_mask", r"b\.png: it has no mask, .*\(c_mask.png\)"),
    ],
)
def test_why_an_item_is_unpaired(tmp_path, images, masks, cause):
    with pytest.raises(pw.SourceError, match=cause):
        paired_numbers(tmp_path, images.split(), masks.split())


@pytest.mark.parametrize("top", [2, 2035])
def test_a_scaled_header_gives_whole_numbers(tmp_path, rng, top):
    mask = blocks(rng, VOLUME, (0, 1, top), np.float64)
    nibabel.Nifti1Image(mask.T, np.eye(4), dtype=np.int16).to_filename(path := tmp_path / "m.nii")
    assert (mask != nibabel.load(path).get_fdata().T).any()
    check(pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng, VOLUME)), tmp_path / "out", masks=path), a=mask)


def soft_disc(how=Image.Resampling.LANCZOS):
    disc = np.hypot(*np.ogrid[-100:150, -130:170]) < 70
    return np.asarray(Image.fromarray(np.uint8(255) * disc).resize(PICTURE[::-1], how))


@pytest.mark.parametrize("how", [Image.Resampling.LANCZOS, Image.Resampling.BOX])
def test_blurred_edges_are_split_at_half_brightness(tmp_path, rng, caplog, how):
    masks = {"a": soft_disc(how), "b": blocks(rng, PICTURE, (0, 255))}
    check(dataset := with_masks(tmp_path, masks), **{name: mask >= 128 for name, mask in masks.items()})
    assert dataset.classes == ["background", "1"]
    assert "blurred edges" in caplog.text
    assert with_masks(tmp_path, {}).version == dataset.version
    with pytest.raises(pw.SourceError, match=r"c\.png: it holds 0, 90, but other masks"):
        with_masks(tmp_path, {"c": blocks(rng, PICTURE, (0, 90))})
    np.testing.assert_array_equal(with_masks(tmp_path, {}, classes="255")["a"].read_mask(), masks["a"] >= 128)


def test_enlarged_blurred_edges_are_no_classes(tmp_path):
    dataset = with_masks(tmp_path, {"a": soft_disc()}, resize="140,180")
    check(dataset, a=np.kron(soft_disc() >= 128, np.ones((2, 2))))


def test_greys_that_are_classes_are_not_split(tmp_path, rng):
    masks = {"instances": blocks(rng, PICTURE, [*range(0, 250, 5), *[255] * 30]), "dots": np.zeros(PICTURE, np.uint8)}
    masks["dots"].flat[:1280:5] = range(256)
    masks["scribbles"] = np.full(PICTURE, 255, np.uint8)
    masks["scribbles"][:12:2] = np.arange(6)[:, None]
    check(with_masks(tmp_path, masks), **masks)


@pytest.mark.parametrize("colour", [1, [1, 0.97, 1]])
def test_jpeg_in_tiff_is_split_too(tmp_path, caplog, colour):
    def write(path, mask):
        path.parent.mkdir()
        tifffile.imwrite(path, np.multiply.outer(mask * 255, colour).astype(np.uint8), compression="jpeg")

    check(with_masks(tmp_path, {"a": soft_disc() >= 128}, write, ".tif"), a=soft_disc() >= 128)
    assert "JPEG masks are read as two classes" in caplog.text


@pytest.mark.parametrize(
    ("axes", "shape", "dtype"),
    [("nyx", (2, 9, 8), np.uint8), ("nyx", (2, 9, 8), np.float32), ("ncyx", (2, 3, 9, 8), np.uint8)],
)
def test_one_hot_masks_give_their_argmax(tmp_path, rng, axes, shape, dtype):
    ids = rng.integers(3, size=(2, 9, 8))
    masks = write_npy(tmp_path / "y.npy", np.eye(3, dtype=dtype)[ids])
    dataset = pw.prepare(write_npy(tmp_path / "x.npy", noise(rng, shape)), tmp_path / "out", axes=axes, masks=masks)
    np.testing.assert_array_equal([item.read_mask() for item in dataset], ids)


def test_turned_photos_with_masks_are_noted(pictures, caplog):
    def turn(number):
        (exif := Image.Exif())[0x0112] = number
        write_picture(pictures.image("a"), np.zeros(PICTURE, np.uint8), exif=exif)

    mask = pictures.add("a")
    turn(3)
    check(pictures.prepare(points=pictures.picks(a="x")), a=mask)
    assert "a: turned upright by the EXIF orientation, and the masks and points" in caplog.text
    turn(6)
    with pytest.raises(pw.SourceError, match="is 70×90; only the photo was turned by its EXIF"):
        pictures.prepare()


def test_every_misfit_is_named_at_once(folder):
    masks = {name: folder.add(name) for name in "abcd"}
    folder.mask("b").unlink()
    folder.write(folder.mask("c"), masks["c"][:-1])
    folder.mask("d").write_bytes(folder.mask("d").read_bytes()[:90])
    with pytest.raises(pw.SourceError) as error:
        folder.prepare()
    for named in (f"{folder.image('b')}: it has no mask", f"its mask {folder.mask('c')} is", f"{folder.mask('d')}: "):
        assert named in str(error.value)
    check(folder.prepare(on_error="skip"), a=masks["a"])


def test_real_pairs(real, manifest, tmp_path):
    pairs = {
        "tiff/img2d.tif": "tiff/mask2d.tif",
        "jpeg/apc2016_obj3.jpg": "png/label.png",
        "nifti/example_ct_sm.nii.gz": "nifti/example_seg_fast.nii.gz",
    }
    # This mask's tomogram isn't public, so a copy of the mask stands in.
    pairs[shutil.copy(real / "mrc/tomo22_z50_ves_4_seg.mrc", tmp_path)] = "mrc/tomo22_z50_ves_4_seg.mrc"
    for number, (image, mask) in enumerate(pairs.items()):
        counts = np.bincount(pw.prepare(real / image, tmp_path / str(number), masks=real / mask)[0].read_mask().ravel())
        assert {value: counts[int(value)] for value in manifest[mask]["label_counts"]} == manifest[mask]["label_counts"]
        assert np.count_nonzero(counts) == manifest[mask]["n_label_values"]


def inodes(item):
    return [path.stat().st_ino for path in shard_files(item)]


def forbid_reading(monkeypatch, folder):
    """Of the sources below a folder."""

    def read(source, box, read=Source.read):
        assert not source.file.path.is_relative_to(folder)
        return read(source, box)

    monkeypatch.setattr(Source, "read", read)


def test_a_changed_mask_rewrites_no_image(folder, monkeypatch):
    masks = {"a": folder.add("a"), "b": folder.add("b")}
    before = folder.prepare()
    forbid_reading(monkeypatch, folder.root / "raw")
    changed = folder.set_mask("a", (0, 3))
    after = folder.prepare()
    check(after, a=changed, b=masks["b"])
    check(before, **masks)
    assert inodes(after["a"]) == inodes(before["a"]) != []
    assert after["a"].stats.percentile(30) == before["a"].stats.percentile(30)
    assert after.select("a").patch_index()["counts"].any(axis=0).tolist() == [True, False, False, True]


def test_without_links_the_image_is_copied(tmp_path, rng, small_shards, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (folder := Folder(tmp_path, rng, VOLUME)).add("a")
    before = folder.prepare()[0]
    monkeypatch.setattr("os.link", refuse)
    forbid_reading(monkeypatch, tmp_path / "raw")
    mask = folder.set_mask("a")
    check(after := folder.prepare(), a=mask)
    assert not set(inodes(after[0])) & set(inodes(before))
    np.testing.assert_array_equal(zarr.open_group(after[0].zarr_path, mode="r")["0"][...], before.read()[0])


@pytest.mark.parametrize("classes", [None, "2"])
def test_an_unchanged_rerun_reads_and_writes_nothing(folder, monkeypatch, classes):
    folder.add("a"), folder.add("b", (0, 2))
    version, files = folder.prepare(classes=classes, points=folder.picks(a="2")).version, snapshot(folder.out)
    forbid_reading(monkeypatch, folder.root)
    monkeypatch.delattr("patchwell.reader.voxel_reader.VoxelReader.read")
    assert folder.prepare().version == version
    assert snapshot(folder.out) == files


def test_ids_only_grow_even_if_the_masks_move(tmp_path, rng):
    first, second = blocks(rng, PICTURE, (0, 3)), blocks(rng, PICTURE, (0, 1, 3))
    with_masks(tmp_path, {"a": COLOURS[first]})
    expected = {"a": first // 3, "b": np.take([0, 2, 0, 1], second)}
    check(with_masks(tmp_path, {"b": COLOURS[second]}), **expected)
    dataset = pw.prepare(tmp_path / "raw", tmp_path / "out", masks=(tmp_path / "masks").rename(tmp_path / "moved"))
    check(dataset, **expected)
    assert dataset.classes == ["background", "#ff0000", "#0000ff"]


def test_masks_of_another_kind_start_afresh(pictures, tmp_path):
    pictures.add("a", (0, 255))
    pictures.prepare()
    mask = pictures.set_mask("a")
    check(pictures.prepare(masks=(tmp_path / "masks").rename(tmp_path / "finer")), a=mask)


def test_other_classes_renumber(folder, caplog):
    mask = folder.add("a")
    before = folder.prepare()
    after = folder.prepare(classes="2,1")
    check(after, a=np.take([0, 2, 1], mask))
    assert "`classes` gave new ids to 1" in caplog.text
    assert inodes(after[0]) == inodes(before[0])
    np.testing.assert_array_equal(after.patch_index()["counts"], before.patch_index()["counts"][:, [0, 2, 1]])
    check(folder.prepare(classes=None), a=mask)


def test_an_item_without_a_source_keeps_its_mask(folder):
    masks = {"a": folder.add("a"), "b": folder.add("b", (0, 4))}
    folder.prepare()
    folder.image("b").unlink(), folder.mask("b").unlink()
    masks["c"] = folder.add("c")
    check(folder.prepare(), **masks)
    with pytest.raises(pw.DatasetError, match=r"stored mask of b .* other class ids"):
        folder.prepare(classes="4,1")


@pytest.mark.parametrize("classes", [None, "1,2,3"])
@pytest.mark.parametrize("fault", ["gone", "fractions"])
def test_skipping_a_bad_mask_keeps_the_stored_item(folder, fault, classes):
    masks = {"a": folder.add("a"), "b": folder.add("b", (0, 3))}
    folder.prepare(classes=classes)
    folder.mask("b").unlink()
    if fault == "fractions":
        write_npy(folder.root / "masks/b.npy", masks["b"] / 2)
    masks["a"] = folder.set_mask("a")
    dataset = folder.prepare(on_error="skip")
    check(dataset, **masks)
    assert list(dataset.skipped) == ["b"]


def test_masks_added_and_removed_later(folder):
    mask = folder.add("a")
    plain = folder.prepare(masks=None)
    masked = folder.prepare()
    check(masked, a=mask)
    assert masked.patch_index()["counts"][:, 1:].any()
    unmasked = folder.prepare(masks=None)
    assert inodes(plain[0]) == inodes(masked[0]) == inodes(unmasked[0])
    assert unmasked.classes == []
    np.testing.assert_array_equal(unmasked.patch_index(), plain.patch_index())
    with pytest.raises(pw.OptionError, match="a has no mask"):
        unmasked[0].read_mask()


def test_masks_and_points_share_their_classes(folder):
    masks = {"a": folder.add("a", (0, 1))}
    assert folder.prepare(points=folder.picks(a="ribosome")).classes == ["background", "1", "ribosome"]
    masks["b"] = np.take([0, 1, 3], folder.add("b"))
    dataset = folder.prepare(points=folder.picks(a="ribosome", b="1"))
    check(dataset, **masks)
    assert dataset.classes == ["background", "1", "ribosome", "2"]
    assert [item.points.classes.tolist() for item in dataset] == [[2], [1]]


def test_black_and_white_masks_added_to_points(pictures):
    masks = {"a": pictures.add("a", (0, 1)), "b": pictures.add("b", (0, 255))}
    pictures.prepare(masks=None, points=pictures.picks(a="ribosome"))
    dataset = pictures.prepare()
    check(dataset, **{name: 2 * (mask > 0) for name, mask in masks.items()})
    assert dataset.classes == ["background", "ribosome", "1"]
    pictures.add("c", (0, 1, 255))
    with pytest.raises(pw.SourceError, match="black and white"):
        pictures.prepare()


def test_a_new_mask_value_never_joins_a_class_of_points(pictures, tmp_path):
    (tmp_path / "names.txt").write_text("background\nmembrane")
    pictures.add("a", (0, 1))
    pictures.prepare(classes=tmp_path / "names.txt", points=pictures.picks(a="ribosome"))
    mask = pictures.set_mask("a")
    dataset = pictures.prepare()
    check(dataset, a=np.take([0, 1, 3], mask))
    assert dataset.classes == ["background", "membrane", "ribosome", "2"]


def test_the_cure_for_channels_in_files_of_their_own_is_said_once(tmp_path):
    with pytest.raises(pw.SourceError, match="6 inputs can't be used") as raised:
        paired_numbers(tmp_path, ["c1_t1", "c1_t2", "c2_t1", "c2_t2", "c3_t1", "c3_t2"], ["c1_seg", "c2_seg", "c3_seg"])
    assert str(raised.value).count("axes=czyx") == 1


OBJECTS = [range(6), range(10), range(13), [0], [0, 1, 3]]


@pytest.mark.parametrize(
    ("masks", "options", "is_noted"),
    [
        (OBJECTS, {}, True),
        (OBJECTS, {"mask_type": "classes"}, False),
        (OBJECTS, {"mask_type": "instances"}, False),
        (OBJECTS, {"classes": list("abcdefghijkl")}, False),
        ([range(2), range(3), range(4)], {}, False),
        ([range(30), range(30), range(29)], {}, False),
        ([[0, *range(2, end)] for end in (10, 20, 30)], {}, False),
    ],
    ids=["objects", "said to be classes", "instances", "named", "nested classes", "many classes", "absent classes"],
)
def test_values_that_look_like_object_numbers_get_a_note(pictures, caplog, masks, options, is_noted):
    for name, values in zip("abcde", masks, strict=False):
        pictures.add(name, tuple(values))
    pictures.prepare(**options)
    assert ("seem to number objects" in caplog.text) == is_noted
    assert ("from 5 to 12 in each" in caplog.text) == is_noted
