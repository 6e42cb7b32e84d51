"""`copy=False` against `dtype="keep"`, and against the arrays that the sources were written from."""

import json
import multiprocessing
import os
import pickle
import shutil
import warnings

import h5py
import mrcfile
import nibabel
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec

import patchwell as pw
from patchwell.config.options import parse_options
from patchwell.formats.header import UnreadableError
from patchwell.formats.in_place.zarr_chunks import ZarrChunks
from patchwell.store.links.blocks import DecodedBlocks
from patchwell.stream.drawing.report_pictures import write_report
from support.datasets import assert_same_dataset, snapshot
from support.inputs import upload, write_gzipped, write_mrc, write_npy, write_ome_zarr, write_picture, write_zarr
from support.processes import run_python
from support.systems import changes_open_files, needs_fork, needs_links

SHAPE = (21, 34, 45)
CHUNKS = (8, 16, 16)


@pytest.fixture(autouse=True)
def _small_files_are_mapped(monkeypatch):
    monkeypatch.setattr("patchwell.reader.plain_files._LEAST_MAPPED_BYTES", 0)


@pytest.fixture
def volume(rng):
    return rng.normal(100, 20, SHAPE).astype(np.float32)


def big_endian_mrc(folder, values):
    with mrcfile.new(folder / "a.mrc") as mrc:
        mrc.set_data(values.astype(">f4"))


def permuted_mrc(folder, values):
    write_mrc(folder / "a.mrc", np.ascontiguousarray(values.transpose(2, 0, 1)), maps=1, mapr=3, mapc=2)


def hdf5(userblock=0, **layout):
    def write(folder, values):
        with h5py.File(folder / "a.h5", "w", userblock_size=userblock) as file:
            file.create_dataset("raw", data=values, **layout)

    return write


def scaled_nifti(folder, values):
    image = nibabel.Nifti1Image(values.T, np.eye(4))
    image.set_data_dtype(np.int16)
    image.to_filename(folder / "a.nii")


def slices(folder, values):
    (folder / "a").mkdir()
    for number, plane in enumerate(values):
        tifffile.imwrite(folder / f"a/{number:02}.tif", plane, compression="zlib" if number % 2 else None)


def zarr_of(**settings):
    return lambda folder, values: zarr.create_array(folder / "a.zarr", data=values, chunks=CHUNKS, **settings)


def tiff_of(**settings):
    return lambda folder, values: tifffile.imwrite(folder / "a.tif", values, photometric="minisblack", **settings)


ZYX = {"axes": "zyx"}
WRITERS = {
    "mrc": (lambda folder, values: write_mrc(folder / "a.mrc", values), {}),
    "big-endian mrc": (big_endian_mrc, {}),
    "permuted mrc": (permuted_mrc, {}),
    "fortran npy": (lambda folder, values: write_npy(folder / "a.npy", np.asfortranarray(values)), ZYX),
    "npz": (lambda folder, values: np.savez(folder / "a.npz", odd=values), ZYX),
    "nifti": (lambda folder, values: nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(folder / "a.nii"), {}),
    "scaled nifti": (scaled_nifti, {}),
    "plain hdf5": (hdf5(userblock=512), ZYX),
    "chunked hdf5": (hdf5(chunks=CHUNKS, compression="gzip", shuffle=True), ZYX),
    "zarr 2": (zarr_of(zarr_format=2, order="F", compressors=numcodecs.Blosc(), filters=numcodecs.Shuffle(4)), ZYX),
    "zarr 3": (zarr_of(filters=TransposeCodec(order=(2, 0, 1)), serializer=BytesCodec(endian="big")), ZYX),
    "sharded zarr": (zarr_of(shards=(16, 32, 32), compressors=[BloscCodec(), GzipCodec()]), ZYX),
    "ome-zarr": (lambda folder, values: write_ome_zarr(folder / "a.zarr", values, chunks=CHUNKS), {}),
    "tiled tiff": (tiff_of(tile=(16, 16), compression="zstd"), {}),
    "plain tiff": (tiff_of(byteorder=">"), {}),
    "slices": (slices, ZYX),
}


def source_of(tmp_path, form, values):
    write, options = WRITERS[form]
    (tmp_path / "in").mkdir()
    write(tmp_path / "in", values)
    return tmp_path / "in", options


def both(tmp_path, source, **options):
    linked = pw.prepare(source, tmp_path / "linked.zarr", copy=False, **options)
    return linked, pw.prepare(source, tmp_path / "kept.zarr", dtype="keep", **options)


def assert_same_samples(linked, kept, size=12, **more):
    batches = [next(dataset.patches(size, seed=3, length=8, **more).batches(8)) for dataset in (linked, kept)]
    np.testing.assert_equal(*batches)


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_what_a_copy_does(tmp_path, volume, form, small_shards):
    source, options = source_of(tmp_path, form, volume)
    linked, kept = both(tmp_path, source, **options)
    np.testing.assert_allclose(linked[0].read()[0], volume, atol=0.01 if "scaled" in form else 0, rtol=0)
    assert_same_dataset(linked, kept)
    for dataset in (linked, pw.open(tmp_path / "linked.zarr", io="read", max_decoded=0)):
        assert_same_samples(dataset, kept, augment=pw.Augment(flips="zyx"))
        assert_same_samples(dataset, kept, size=(24, 20, 50))
    assert not list((tmp_path / "linked.zarr").glob("parts/*/0"))
    verdict = pw.verify(tmp_path / "linked.zarr")
    assert not verdict.faults
    assert verdict.bytes >= volume.nbytes // 2


@pytest.mark.parametrize("form", ["permuted mrc", "chunked hdf5", "sharded zarr", "zarr 2", "tiled tiff"])
def test_sources_at_a_url(tmp_path, volume, form):
    source, options = source_of(tmp_path, form, volume)
    url = f"memory://{tmp_path.name}/in"
    upload(source, url)
    linked, kept = both(tmp_path, url, **options)
    assert_same_samples(linked, kept)
    np.testing.assert_array_equal(linked[0].read()[0], volume)


@pytest.mark.parametrize("dtype", ["bool", "int8", ">u2", "float16", "int64", "float64"])
def test_types_and_channels_last(tmp_path, rng, dtype):
    values = (rng.integers(0, 2 if dtype == "bool" else 100, (*SHAPE, 3))).astype(dtype)
    linked, kept = both(tmp_path, write_npy(tmp_path / "a.npy", values), axes="zyxc")
    np.testing.assert_array_equal(linked[0].read(), np.moveaxis(values, -1, 0))
    assert linked[0].dtype == kept[0].dtype
    assert_same_samples(linked, kept, channels_last=True)


@pytest.mark.parametrize("channels", [None, "2,0"])
def test_channels_first_with_nan_and_absent_chunks(tmp_path, rng, channels):
    values = rng.normal(size=(3, *SHAPE)).astype(np.float32)
    values[:, :8, :16] = np.nan
    write_npy(tmp_path / "in/a.npy", values)
    zarr.create_array(tmp_path / "in/b.zarr", data=values, chunks=(2, *CHUNKS), fill_value=np.nan)
    linked, kept = both(tmp_path, tmp_path / "in", axes="czyx", channels=channels)
    for item in linked:
        np.testing.assert_array_equal(item.read(), values[[2, 0]] if channels else values)
    assert_same_samples(linked, kept)


def test_wide_rows_are_read_one_by_one(tmp_path, rng):
    values = rng.normal(size=(3, 5, 3000)).astype(np.float32)
    pw.prepare(write_mrc(tmp_path / "a.mrc", values), tmp_path / "out.zarr", copy=False)
    box = pw.open(tmp_path / "out.zarr", io="read")[0].read((1, 1, 700), (2, 3, 9))
    np.testing.assert_array_equal(box[0], values[1:, 1:4, 700:709])


@pytest.mark.parametrize("form", ["npy", "zarr"])
def test_the_rows_of_a_stack_share_one_description(tmp_path, rng, form, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.converting.jobs.PACK_ROWS", 70)
    values = rng.integers(0, 255, (200, 9, 10, 3), np.uint8)
    if form == "npy":
        source = write_npy(tmp_path / "a.npy", values)
    else:
        source = write_zarr(tmp_path / "a.zarr", values, None, chunks=(32, 9, 10, 3))
    linked, kept = both(tmp_path, source, axes="nyxc")
    assert_same_dataset(linked, kept)
    assert_same_samples(linked, kept, size=8)
    texts = list((tmp_path / "linked.zarr").glob("parts/*/record/links/0/text/c.0"))
    assert [text.read_text().count('"path"') for text in texts] == [1, 1, 1]
    assert not pw.verify(tmp_path / "linked.zarr").faults


def test_rows_around_a_damaged_chunk_are_kept(tmp_path, rng):
    values = rng.integers(0, 255, (30, 8, 8), np.uint8)
    source = write_zarr(tmp_path / "a.zarr", values, "nyx", chunks=(10, 8, 8))
    (source / "c/1/0/0").write_bytes(b"garbage")
    dataset = pw.prepare(source, tmp_path / "out.zarr", copy=False, on_error="skip")
    np.testing.assert_array_equal([item.read()[0] for item in dataset], np.delete(values, range(10, 20), 0))
    assert not pw.verify(tmp_path / "out.zarr").faults


def test_masks_paired_images_and_all_that_reads(tmp_path, volume):
    for name in "ab":
        write_mrc(tmp_path / f"in/{name}.mrc", volume)
        write_mrc(tmp_path / f"masks/{name}.mrc", (volume > 120).astype(np.int8))
        write_mrc(tmp_path / f"paired/{name}.mrc", volume * 2)
    linked, kept = both(tmp_path, tmp_path / "in", masks=tmp_path / "masks", paired=tmp_path / "paired", patch=16)
    assert_same_dataset(linked, kept)
    assert_same_samples(linked, kept, target="mask", sampler="balanced", augment=pw.Augment(rotate=30))
    assert_same_samples(linked, kept, target="paired", spacing="17A")
    np.testing.assert_array_equal(linked.bags(16)[1].take([0, 9]), kept.bags(16)[1].take([0, 9]))
    np.testing.assert_array_equal(*(pw.predict(dataset[0], lambda batch: batch) for dataset in (linked, kept)))

    findings = [write_report(tmp_path / name, tmp_path / "report.html")[1] for name in ("linked.zarr", "kept.zarr")]
    assert [finding.title for finding in findings[0]] == [finding.title for finding in findings[1]]

    write_mrc(tmp_path / "masks/a.mrc", (volume > 90).astype(np.int8))
    updated = pw.prepare(tmp_path / "in", tmp_path / "linked.zarr")
    np.testing.assert_array_equal(updated[0].read_mask(), volume > 90)
    np.testing.assert_array_equal(updated[0].read()[0], volume)
    assert not pw.verify(tmp_path / "linked.zarr").faults


def send_sample(patches, pipe):
    pipe.send(patches[1]["image"])


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("form", ["mrc", "chunked hdf5", "sharded zarr", "tiled tiff"])
def test_workers_and_threads(tmp_path, volume, form):
    source, options = source_of(tmp_path, form, volume)
    linked, kept = both(tmp_path, source, **options)
    patches = pw.open(tmp_path / "linked.zarr", max_decoded=0).patches(12, length=32)
    expected = kept.patches(12, length=32)
    for batch, wanted in zip(patches.batches(2, threads=4), expected.batches(2), strict=True):
        np.testing.assert_equal(batch, wanted)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=send_sample, args=(patches, theirs))
    child.start()
    assert ours.poll(60)
    np.testing.assert_array_equal(ours.recv(), expected[1]["image"])
    child.join()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(linked))[0].read()[0], volume)


def test_a_new_process_streams_zarr_without_the_conversion_libraries(tmp_path, volume):
    source, options = source_of(tmp_path, "sharded zarr", volume)
    patches = pw.prepare(source, tmp_path / "out.zarr", copy=False, **options).patches(12)
    (tmp_path / "sent").write_bytes(pickle.dumps((patches, patches[0]["image"])))
    script = f"""
import pickle, sys
patches, expected = pickle.load(open({str(tmp_path / "sent")!r}, "rb"))
assert (patches[0]["image"] == expected).all()
assert not {{"zarr", "tifffile", "dask", "h5py", "pydantic"}} & set(sys.modules)
"""
    run = run_python("-c", script)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("form", ["mrc", "chunked hdf5", "zarr 3", "tiled tiff", "slices"])
@pytest.mark.parametrize("fate", ["changed", "is gone"])
@changes_open_files
def test_a_source_that_changes_after_opening_is_an_error(tmp_path, volume, form, fate):
    source, options = source_of(tmp_path, form, volume)
    dataset = pw.prepare(source, tmp_path / "out.zarr", copy=False, **options)
    dataset[0].read()
    shutil.rmtree(source)
    if fate == "changed":
        source_of(tmp_path, form, volume + 1)
    for opened in (dataset, pw.open(tmp_path / "out.zarr")):
        with pytest.raises(pw.DatasetError, match=f"in/a.*{fate}.*copy=False"):
            opened[0].read()
    verdict = pw.verify(tmp_path / "out.zarr")
    assert verdict.damaged_items == ["a"]
    assert fate in verdict.faults[0]
    if fate == "changed":
        np.testing.assert_array_equal(pw.prepare(source, tmp_path / "out.zarr")[0].read()[0], volume + 1)


@changes_open_files
def test_a_mapped_file_that_shrinks_is_an_error(tmp_path, volume):
    source = write_mrc(tmp_path / "a.mrc", volume)
    dataset = pw.prepare(source, tmp_path / "out.zarr", copy=False)
    dataset[0].read()
    os.truncate(source, 2000)
    with pytest.raises(pw.DatasetError, match="has changed"):
        dataset[0].read()


@pytest.mark.parametrize("fate", ["removed", "swapped", "cut"])
def test_one_bad_zarr_chunk_is_an_error_only_where_it_lies(tmp_path, volume, fate):
    source = write_zarr(tmp_path / "a.zarr", volume, chunks=CHUNKS)
    dataset = pw.prepare(source, tmp_path / "out.zarr", copy=False)
    chunk = source / "c/1/1/1"
    if fate == "removed":
        chunk.unlink()
    else:
        chunk.write_bytes((source / "c/0/0/0").read_bytes()[: 50 if fate == "cut" else None])
    np.testing.assert_array_equal(dataset[0].read((0, 0, 0), CHUNKS)[0], volume[:8, :16, :16])
    with pytest.raises(pw.DatasetError, match="has changed"):
        dataset[0].read()
    assert pw.verify(tmp_path / "out.zarr").damaged_items == ["a"]


@pytest.mark.parametrize("io", ["map", "read"])
@changes_open_files
def test_another_file_of_the_same_size_and_time_is_an_error(tmp_path, volume, io):
    source = write_mrc(tmp_path / "a.mrc", volume)
    other = write_mrc(tmp_path / "b.mrc", volume + 1)
    shutil.copystat(source, other)
    pw.prepare(source, tmp_path / "out.zarr", copy=False)
    dataset = pw.open(tmp_path / "out.zarr", io=io)
    dataset[0].read()
    shutil.copy2(other, source)
    for opened in (dataset, pw.open(tmp_path / "out.zarr", io=io)):
        with pytest.raises(pw.DatasetError, match=r"has changed.*verify` and then"):
            opened[0].read()


@needs_links
def test_a_symlink_that_led_to_the_sources_may_go(tmp_path, volume):
    write_mrc(tmp_path / "in/a.mrc", volume)
    (tmp_path / "latest").symlink_to(tmp_path / "in")
    pw.prepare(tmp_path / "latest", tmp_path / "out.zarr", copy=False)
    (tmp_path / "latest").unlink()
    np.testing.assert_array_equal(pw.prepare(tmp_path / "in", tmp_path / "out.zarr")[0].read()[0], volume)


@pytest.mark.parametrize("level", [0, 5])
def test_a_cut_blosc_chunk_is_a_bad_input(tmp_path, volume, level):
    source = tmp_path / "a.zarr"
    zarr.create_array(source, data=volume, chunks=CHUNKS, compressors=BloscCodec(clevel=level))
    os.truncate(source / "c/1/1/1", 1000)
    with pytest.raises(pw.SourceError, match=r"a\.zarr.*cut short"):
        pw.prepare(source, tmp_path / "out.zarr", axes="zyx")


@pytest.mark.parametrize(
    "settings",
    [
        {"zarr_format": 2, "order": "F", "compressors": numcodecs.Blosc(), "fill_value": None},
        {"zarr_format": 2, "compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"serializer": BytesCodec(endian="big"), "fill_value": 7},
        {"compressors": BloscCodec(), "chunk_key_encoding": {"name": "v2", "separator": "."}},
    ],
)
def test_plain_zarrs_are_read_as_zarr_reads_them(tmp_path, volume, settings):
    array = zarr.create_array(tmp_path / "a.zarr", shape=SHAPE, dtype=">i2", chunks=CHUNKS, **settings)
    array[9:] = volume[9:]
    for dataset in both(tmp_path, tmp_path / "a.zarr", axes="zyx"):
        np.testing.assert_array_equal(dataset[0].read()[0], array[...])


def test_verify_finds_a_change_behind_an_unchanged_time(tmp_path, volume):
    source = write_npy(tmp_path / "a.npy", volume)
    pw.prepare(source, tmp_path / "out.zarr", copy=False, axes="zyx", patch=8)
    status = source.stat()
    write_npy(source, volume[::-1])
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert pw.verify(tmp_path / "out.zarr").damaged_items == ["a"]
    expected = pw.prepare(source, tmp_path / "kept.zarr", dtype="keep", axes="zyx", patch=8)
    assert_same_dataset(pw.prepare(source, tmp_path / "out.zarr"), expected)


def test_a_rerun_inherits_the_option_and_copy_true_converts(tmp_path, volume):
    source = write_mrc(tmp_path / "in/a.mrc", volume).parent
    output = tmp_path / "out.zarr"
    before = snapshot(source)
    linked = pw.prepare(source, output, copy=False)
    assert json.loads((output / "zarr.json").read_text())["attributes"]["patchwell"]["format"] == 2
    assert pw.prepare(source, output).version == linked.version
    pw.prepare(source, output, copy=True, keep="0")
    pw.prune(output, "0")
    assert snapshot(source) == before
    shutil.rmtree(source)
    assert pw.open(output)[0].dtype == np.uint16
    np.testing.assert_allclose(pw.open(output)[0].read()[0], volume, atol=0.01)


@pytest.mark.parametrize(
    "option",
    [
        {"resample": "20A"},
        {"resize": "8,8,8"},
        {"orient": "RAS"},
        {"crop": "nonzero"},
        {"clip": "1,99"},
        {"dtype": "uint8"},
        {"pyramid": True},
    ],
)
def test_options_that_need_a_copy_are_refused(tmp_path, volume, option):
    with pytest.raises(pw.OptionError, match=f"copy=False.*`{next(iter(option))}`"):
        pw.prepare(write_mrc(tmp_path / "a.mrc", volume), tmp_path / "out.zarr", copy=False, **option)


def test_formats_that_cant_be_read_by_region_are_refused(tmp_path, volume):
    packed = write_gzipped(write_mrc(tmp_path / "a.mrc", volume))
    picture = write_picture(tmp_path / "b.png", volume[0].astype(np.uint8))
    for source, reason in [(packed, "compressed as a whole"), (picture, "decoded whole")]:
        with pytest.raises(pw.SourceError, match=f"{source.name}: copy=False.*{reason}.*copy=True"):
            pw.prepare(source, tmp_path / "out.zarr", copy=False)


def test_a_description_cant_name_the_pickle_codec(tmp_path):
    metadata = {"zarr_format": 2, "shape": [1], "chunks": [1], "dtype": "<f4", "order": "C", "fill_value": 0}
    with pytest.raises(UnreadableError, match="pickle"):
        ZarrChunks(tmp_path, metadata | {"compressor": {"id": "pickle"}})


def test_the_cache_keeps_its_bound_and_what_was_used_last():
    cache = DecodedBlocks(35_000)
    for key in range(10):
        cache.put({key: np.zeros(10_000, np.uint8)})
        assert cache.get(0) is not None
        assert cache.held_bytes <= 35_000
    assert [key for key in range(10) if cache.get(key) is not None] == [0, 8, 9]


def test_the_option_is_called_copy_and_the_method_stays():
    options = parse_options({"copy": "false"})
    assert options.model_dump(exclude_unset=True) == {"copy": False}
    with warnings.catch_warnings(action="ignore"):
        assert options.copy() == options
    with pytest.raises(pw.OptionError, match="no option 'copy_voxels'"):
        parse_options({"copy_voxels": False})
