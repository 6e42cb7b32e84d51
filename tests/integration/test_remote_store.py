"""Datasets behind a URL, on moto's S3 server."""

import multiprocessing
import os
import pickle
import threading

import fsspec
import numpy as np
import pytest
import s3fs
import zarr
from botocore.httpsession import URLLib3Session

import patchwell as pw
from patchwell.api import prune
from patchwell.errors import BusyError
from patchwell.fs import s3_ranges
from patchwell.fs.remote import REMOTE
from patchwell.fs.url import Url
from patchwell.reader.verification import verify
from patchwell.store import locks
from patchwell.store.root import set_current_version, sole_writer
from support.inputs import noise, write_mrc, write_npy, write_picture
from support.servers import SECRET_KEY
from support.systems import needs_fork


@pytest.fixture
def s3(bucket):
    return fsspec.filesystem("s3")


@pytest.fixture
def requests(monkeypatch):
    """The ranges of each call that fetched some at once."""
    calls = []
    read_ranges = REMOTE.read_ranges

    def recording(ranges):
        if ranges:
            calls.append(ranges)
        return read_ranges(ranges)

    monkeypatch.setattr(REMOTE, "read_ranges", recording)
    return calls


@pytest.fixture
def volume(tmp_path, bucket, rng):
    """One shard of 12.6 MB, which takes an upload in parts."""
    values = noise(rng, (96, 256, 256))
    return pw.prepare(write_mrc(tmp_path / "a.mrc", values), f"{bucket}/out.zarr"), f"{bucket}/out.zarr"


def epoch_of(dataset, size=8, **options):
    batches = dataset.patches(size, length=12, **options).batches(4, epoch=0)
    return [batch[key] for batch in batches for key in sorted(batch)]


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize(("ndim", "compression"), [(3, "none"), (3, "zstd"), (2, "none"), (2, "source")])
def test_a_bucket_gives_what_a_folder_does(tmp_path, bucket, s3, rng, caplog, ndim, compression):
    for name, shape in {"a": (20, 30, 70), "b": (9, 40, 20)}.items():
        image, mask = noise(rng, shape[-ndim:]), rng.integers(2, size=shape[-ndim:], dtype=np.uint8)
        mask[..., :64] *= name == "b"
        if ndim == 2:
            write_picture(tmp_path / "raw" / f"{name}.png", (image * 30).astype(np.int8).view(np.uint8))
        else:
            write_mrc(tmp_path / "raw" / f"{name}.mrc", image)
        write_npy(tmp_path / "masks" / f"{name}.npy", mask)
    options = {"masks": tmp_path / "masks", "compression": compression, "axes": "zyx"[-ndim:]}
    local, remote = (pw.prepare(tmp_path / "raw", out, **options) for out in (tmp_path / "out", f"{bucket}/out"))
    for drawn in ({"sampler": "balanced", "augment": True}, {"normalize": "percentile", "size": 24}):
        assert_same(epoch_of(pickle.loads(pickle.dumps(remote)), **drawn), epoch_of(local, **drawn))
    assert_same([item.read() for item in remote], [item.read() for item in local])
    np.testing.assert_array_equal(remote.patch_index(4), local.patch_index(4))

    if compression == "none" and ndim == 3:
        item = remote[0]
        stored = zarr.open_group(item.zarr_path, mode="r")["0"][...]
        np.testing.assert_array_equal((stored * item.scale + item.offset).astype(np.float32), item.read()[0])
        assert SECRET_KEY.encode() not in b"".join(s3.cat(f"{bucket}/out", recursive=True, on_error="omit").values())
        assert SECRET_KEY not in caplog.text


@pytest.mark.parametrize("on_s3", [True, False])
def test_updating_verifying_and_pruning(tmp_path, bucket, rng, on_s3):
    out = f"{bucket}/out" if on_s3 else f"memory://{bucket[5:]}/out"
    fs, source, mask = Url.parse(out).fs, write_mrc(tmp_path / "a.mrc", noise(rng)), np.zeros((20, 30, 40), np.int8)
    mask[0] = 1
    first = pw.prepare(source, out, masks=write_mrc(tmp_path / "mask.mrc", mask))
    assert pw.prepare(source, out).version == first.version
    second = pw.prepare(source, out, masks=write_mrc(tmp_path / "other.mrc", mask[::-1].copy()))
    assert_same([first[0].read_mask(), second[0].read_mask(), second[0].read()], [mask, mask[::-1], first[0].read()])
    pruned = prune(out, "0")
    assert (pruned.versions, pruned.parts, verify(out).faults) == (1, 1, [])

    shard = f"{second[0].zarr_path}/0/c.0.0.0"
    data = fs.cat_file(shard)
    fs.pipe_file(shard, bytes([data[0] ^ 1]) + data[1:])
    assert verify(out).damaged_items == ["a"]
    np.testing.assert_array_equal(pw.prepare(source, out)[0].read(), first[0].read())


def test_ranges_are_joined_fetched_together_and_kept(volume, requests, tmp_path):
    def epoch(**options):
        dataset = pw.open(volume[1], **options)
        dataset[0].read(0, 1)  # Opening a shard fetches its index.
        requests.clear()
        return [batch["image"] for batch in dataset.patches(32, length=8).batches(4, threads=0)]

    first = epoch(cache=tmp_path / "own")
    # A patch touches up to 18 chunks.
    assert 1 <= len(requests) <= 2
    assert 1 < len(requests[0]) <= 4 * 3
    assert sum(stop - start for _, start, stop in requests[0]) < 8e6
    assert_same(epoch(cache=tmp_path / "own"), first)
    assert requests == []
    for nothing_kept in ({"cache_size": 0}, {"cache": "/dev/null/cache"}):
        assert_same(epoch(**nothing_kept), first)
        assert len(requests) == 2


@pytest.fixture
def through_s3fs(monkeypatch):
    """The first byte of each range that s3fs itself was asked for."""
    starts = []
    cat_file = s3fs.S3FileSystem._cat_file

    async def recording(self, path, start, end, **options):
        starts.append(start)
        return await cat_file(self, path, start=start, end=end, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", recording)
    s3_ranges._sender_for.cache_clear()
    yield starts
    s3_ranges._sender_for.cache_clear()


def test_many_ranges_take_one_signature_and_failures_are_left_to_s3fs(bucket, s3, rng, through_s3fs, monkeypatch):
    data, url = rng.bytes(1000), Url.parse(f"{bucket}/a b+é")
    REMOTE.write(url, data)
    sent = []
    send = URLLib3Session.send
    monkeypatch.setattr(URLLib3Session, "send", lambda self, request: sent.append(request) or send(self, request))
    spans = [(0, 10), (5, 700), (990, 2000)]
    assert REMOTE.read_spans(url, spans) == [data[start:stop] for start, stop in spans]
    assert (len(sent), through_s3fs) == (3, [])
    (authorization,) = {request.headers["Authorization"] for request in sent}
    assert "Credential=dummy/" in authorization
    assert "range" not in authorization

    found, lost = REMOTE.read_ranges([(url, 1, 4), (url.parent / "absent", 7, 9)])
    assert (found, type(lost), 7 in through_s3fs) == (data[1:4], FileNotFoundError, True)


@pytest.mark.parametrize("served", [None, "bytes=1-10", "bytes=0-4", "bytes=0-20"])
def test_an_answer_that_is_not_the_range_is_not_taken(bucket, rng, through_s3fs, monkeypatch, served):
    data, url = rng.bytes(1000), Url.parse(f"{bucket}/a")
    REMOTE.write(url, data)
    send = URLLib3Session.send

    def misunderstood(self, request):
        del request.headers["Range"]
        request.headers |= {"Range": served} if served else {}
        return send(self, request)

    monkeypatch.setattr(URLLib3Session, "send", misunderstood)
    assert REMOTE.read_spans(url, [(0, 10), (50, 60)]) == [data[:10], data[50:60]]
    assert sorted(through_s3fs) == [0, 50]


@needs_fork
def test_forked_workers_stream_after_the_parent_has(volume):
    expected, dataset = epoch_of(volume[0]), pw.open(volume[1], cache_size=0)
    epoch_of(dataset)

    def child():
        assert_same(epoch_of(dataset), expected)

    workers = [multiprocessing.get_context("fork").Process(target=child) for _ in range(2)]
    for worker in workers:
        worker.start()
    assert_same(epoch_of(dataset), expected)
    for worker in workers:
        worker.join(60)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_shortened_or_deleted_shard_makes_reading_raise(volume, s3):
    held, shard = pw.open(volume[1], cache_size=0), f"{volume[0][0].zarr_path}/0/c.0.0.0"
    held[0].read(0, 1)
    volume[0][0].read()  # What the cache holds mustn't hide it from a new reader.
    for damage, cause in [(lambda: s3.pipe_file(shard, bytes(99)), "has 99 bytes"), (lambda: s3.rm(shard), "missing")]:
        damage()
        for dataset in (held, pw.open(volume[1])):
            with pytest.raises(pw.DatasetError, match=cause):
                dataset[0].read()


def test_what_is_no_dataset_is_named_and_left_alone(tmp_path, bucket, s3, rng):
    s3.pipe_file(f"{bucket}/theirs/notes.txt", b"mine")
    with pytest.raises(pw.DatasetError, match="holds something other"):
        pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), f"{bucket}/theirs")
    for name, cause in [("theirs", "not a Patchwell dataset"), ("absent", "no such dataset")]:
        with pytest.raises(pw.DatasetError, match=cause):
            pw.open(f"{bucket}/{name}")
    with pytest.raises(pw.OptionError, match="password or token") as refusal:
        pw.open(bucket.replace("//", f"//dummy:{SECRET_KEY}@"))
    assert SECRET_KEY not in str(refusal.value)
    with pytest.raises(pw.OptionError, match="for a glob"):
        pw.prepare(tmp_path / "a.mrc", f"{bucket}/run[1].zarr")
    assert len(s3.find(bucket)) == 1


@pytest.fixture
def root(bucket, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)
    return Url.parse(f"{bucket}/out")


def test_a_live_lease_keeps_a_second_writer_out_and_is_then_free(root):
    with sole_writer(root, None), pytest.raises(BusyError, match="another run is writing it"), sole_writer(root, None):
        pass
    with sole_writer(root, None):
        assert b"lease" in REMOTE.read(root / "lock/zarr.json")
    assert b"lease" not in REMOTE.read(root / "lock/zarr.json")


@needs_fork
def test_the_lease_of_a_killed_writer_expires(root, tmp_path, rng, monkeypatch):
    def killed():
        with sole_writer(root, None):
            os._exit(0)

    (writer := multiprocessing.get_context("fork").Process(target=killed)).start()
    writer.join(60)
    assert b"lease" in REMOTE.read(root / "lock/zarr.json")
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.3)
    assert pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), str(root)).ids == ["a"]


def test_a_writer_that_lost_its_lease_neither_publishes_nor_deletes(root, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", threading.TIMEOUT_MAX)
    theirs = root / "parts/a-0000000000000001-00000000/0/c.0"
    with sole_writer(root, None):
        before = REMOTE.read(root / "zarr.json")
        REMOTE.write(root / "lock/zarr.json", b"another's lease")
        REMOTE.write(theirs, b"unfinished")
        with pytest.raises(BusyError, match="another has taken over"):
            set_current_version(root, "20260101T000000Z-00000000")
    held = [REMOTE.read(url) for url in (root / "zarr.json", root / "lock/zarr.json", theirs)]
    assert held == [before, b"another's lease", b"unfinished"]


def test_a_swap_fails_if_another_writes_between_its_look_and_its_write(root, monkeypatch):
    url, write = root / "zarr.json", REMOTE.write
    assert (REMOTE.swap(url, None, b"first"), REMOTE.swap(url, None, b"second")) == (True, False)
    assert (REMOTE.swap(url, b"other", b"second"), REMOTE.swap(url, b"first", b"second")) == (False, True)

    def overtaken(url, data, **conditions):
        write(url, b"theirs")
        write(url, data, **conditions)

    monkeypatch.setattr(REMOTE, "write", overtaken)
    assert (REMOTE.swap(url, b"second", b"ours"), REMOTE.read(url)) == (False, b"theirs")


def test_an_upload_has_parts_of_one_size(bucket, s3, monkeypatch):
    sizes = []
    call = s3fs.S3File._call_s3

    def recording(self, method, *arguments, **options):
        if method == "upload_part":
            sizes.append(len(options["Body"]))
        return call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3File, "_call_s3", recording)
    file = REMOTE.new_file(Url.parse(f"{bucket}/shard"))
    for _ in range(3):
        file.write(bytes(6_000_000))
    file.finish()
    assert sizes == [2**23, 2**23, 18_000_000 - 2**24]
    assert s3.size(f"{bucket}/shard") == 18_000_000


def test_prune_fails_if_a_bulk_delete_refuses_the_keys(tmp_path, bucket, rng, monkeypatch):
    source = write_mrc(tmp_path / "a.mrc", noise(rng, (8, 16, 16)))
    for patch in (4, 8):
        pw.prepare(source, f"{bucket}/out", patch=patch)
    call = s3fs.S3FileSystem._call_s3

    async def refusing(self, method, *arguments, **options):
        if method == "delete_objects":
            return {"Errors": [{"Key": entry["Key"], "Code": "AccessDenied"} for entry in options["Delete"]["Objects"]]}
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", refusing)
    with pytest.raises(pw.DatasetError, match="didn't delete it"):
        pw.prune(f"{bucket}/out", "0")
