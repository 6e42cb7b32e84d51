"""Samples in half precision are those in float32, rounded once."""

import pickle
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import patchwell as pw
from support.inputs import noise, prepare_array, write_mrc, write_npy

halves = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halves")
    rng = np.random.default_rng(0)
    rows = ["tomogram,class,x,y,z"]
    for name in "ab":
        write_mrc(folder / "raw" / f"{name}.mrc", noise(rng, (20, 40, 70)))
        rows += [f"{name},p,{x},{x // 2},{x // 4}" for x in (4, 30, 66)]
    (folder / "picks.csv").write_text("\n".join(rows))
    pw.prepare(folder / "raw", folder / "out", points=folder / "picks.csv", radius="4vox", patch=16)
    return folder


@pytest.fixture
def dataset(job):
    return pw.open(job / "out")


def assert_rounded(half, whole, dtype):
    assert half.dtype == dtype
    assert whole.dtype == np.float32
    assert half.flags.c_contiguous
    np.testing.assert_array_equal(half.view(np.uint16), whole.astype(dtype).view(np.uint16))


def assert_same_but_rounded(make, dtype, batch_size=3):
    whole = make()
    half = make(image_dtype=np.dtype(dtype).name)
    for got, expected in [(next(half.batches(batch_size)), next(whole.batches(batch_size))), (half[1], whole[1])]:
        assert_rounded(got.pop("image"), expected.pop("image"), dtype)
        np.testing.assert_equal(got, expected)


def tripled(sample):
    assert sample["image"].dtype == np.float32
    return sample | {"image": sample["image"][..., ::-1] * 3}


def mixed(dataset, size, **options):
    plain = dataset.select([0]).patches(size, **options)
    return pw.mix([plain, dataset.select([1]).patches(size, normalize="item", transform=tripled, **options)], length=6)


TURNING = pw.Augment(flips=True, turns=True)
KINDS = {
    "patches": lambda dataset: partial(dataset.patches, (9, 21, 67), target="heatmap"),
    "padded": lambda dataset: partial(dataset.patches, (24, 5, 80)),
    "turned": lambda dataset: partial(dataset.patches, 19, augment=TURNING),
    "windows": lambda dataset: partial(dataset.patches, 16, windows=[(-1, 1), (0, 3)], channels_last=True),
    "nonzero": lambda dataset: partial(dataset.patches, 16, normalize="nonzero"),
    "warped": lambda dataset: partial(dataset.patches, 16, augment=pw.Augment(rotate=30)),
    "nnunet": lambda dataset: partial(dataset.patches, 16, augment="nnunet", channels_last=True),
    "mixup": lambda dataset: partial(dataset.patches, 16, augment=pw.Augment(mixup=1), target="heatmap"),
    "transform": lambda dataset: partial(dataset.patches, 16, transform=tripled),
    "views": lambda dataset: partial(dataset.patches, 16, augment=TURNING, views=2),
    "images": lambda dataset: dataset.images,
    "slices": lambda dataset: partial(dataset.slices, 16, context=1, channels_last=True),
    "particles": lambda dataset: partial(dataset.particles, 16),
    "mixed": lambda dataset: partial(mixed, dataset, 16),
    "mixed and large": lambda dataset: partial(mixed, dataset, (32, 64, 64)),
}


@halves
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_sample_is_rounded_once(dataset, kind, dtype):
    assert_same_but_rounded(KINDS[kind](dataset), dtype)


@halves
def test_a_batch_that_is_written_past_the_cache(dataset, dtype):
    assert_same_but_rounded(partial(dataset.patches, (20, 39, 39), augment=TURNING), dtype, batch_size=140)


@halves
def test_bags_and_scanned_samples(job, dataset, dtype):
    scan = pw.scan(job / "raw", like=dataset.bags(16))
    for bags in (dataset.bags, scan.bags, partial(dataset.bags, transform=tripled)):
        assert_rounded(bags(image_dtype=dtype)[1].take([0, 3]), bags()[1].take([0, 3]), dtype)
    assert_rounded(scan[0].bag(image_dtype=dtype).take([2]), scan[0].bag().take([2]), dtype)
    assert_same_but_rounded(pw.scan(job / "raw", like=dataset.images()).images, dtype)


@halves
def test_what_is_not_finite_is_zero(tmp_path, rng, dtype):
    values = noise(rng)
    values[3, 4, 5:7] = np.nan, np.inf
    dataset = prepare_array(tmp_path, values)
    image = dataset.images(image_dtype=dtype)[0]["image"]
    assert_rounded(image, dataset.images()[0]["image"], dtype)
    assert not image[0, 3, 4, 5:7].any()


def test_bfloat16_patches_can_be_pickled_and_drawn(dataset):
    patches = dataset.patches(16, image_dtype="bfloat16")
    assert_rounded(pickle.loads(pickle.dumps(patches))[0]["image"], dataset.patches(16)[0]["image"], ml_dtypes.bfloat16)
    assert patches.show(1)._repr_html_() == dataset.patches(16).show(1)._repr_html_()


def test_raw_values_beyond_float16_are_warned_of(tmp_path, caplog):
    source = write_npy(tmp_path / "bright.npy", np.arange(2**16, dtype=np.uint16).reshape(256, 256))
    dataset = pw.prepare(source, tmp_path / "out")
    dataset.images(image_dtype="float16")
    assert "float16 makes" not in caplog.text
    dataset.images(normalize=None, image_dtype="float16")
    assert "reach 65,535, and float16 makes infinity" in caplog.text


@pytest.mark.parametrize("given", ["float64", "uint8", "half precision", None, 16, ["float16"]])
def test_other_types_are_refused(dataset, given):
    with pytest.raises(pw.OptionError, match="expected 'float32', 'float16' or 'bfloat16'"):
        dataset.patches(16, image_dtype=given)


def test_types_can_not_be_mixed(dataset):
    with pytest.raises(pw.OptionError, match=r"'image' is float32 .* and bfloat16"):
        pw.mix([dataset.patches(16), dataset.patches(16, image_dtype="bfloat16")])
