"""What counts as damage, what pruning reports, and how a lost root comes back."""

import errno
import shutil
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import patchwell as pw
from patchwell.store import publishing
from support.datasets import shard_files, snapshot
from support.inputs import noise, write_npy


class ClientError(Exception):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def missing_because(cause):
    error = FileNotFoundError()
    error.__cause__ = cause
    return error


# The error that each client raises for an HTTP status, as far as its shape goes.
CLIENTS = {
    "gcsfs": lambda status: OSError("Forbidden: path") if status == 403 else ClientError(code=status),
    "adlfs": lambda status: ClientError(status_code=status),
    "requests": lambda status: ClientError(response=SimpleNamespace(status_code=status)),
    "botocore": lambda status: ClientError(response={"ResponseMetadata": {"HTTPStatusCode": status}}),
    "http": lambda status: missing_because(ClientError(status=status)),
    "unknown": lambda status: RuntimeError("no"),
}


@pytest.fixture
def source(tmp_path, rng):
    return write_npy(tmp_path / "a.npy", noise(rng, (8, 16, 16)))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    url = f"memory://{folder.name}/out"
    pw.prepare(write_npy(folder / "a.npy", noise(np.random.default_rng(0), (8, 16, 16))), url, axes="zyx")
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def failing(patch, method, where, errors):
    """Make a method of the memory file system raise the next of `errors`, for paths that hold `where`."""
    original = getattr(MemoryFileSystem, method)

    def call(self, path, *arguments, **options):
        if where in path and (error := next(errors, None)):
            raise error
        return original(self, path, *arguments, **options)

    patch.setattr(MemoryFileSystem, method, call)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refusal_or_an_outage_marks_nothing(url, client):
    requests = [("cat_file", "/0/c."), ("info", "/0/c."), ("cat_file", "/record/"), ("ls", "/record"), ("cat_file", "")]
    for status, (method, where) in zip([401, 403, 429, 500, 503], requests, strict=True):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(pw.DatasetError, match="can't be read") as caught:  # noqa: PT012
            failing(patch, method, where, iter(lambda status=status: CLIENTS[client](status), None))
            pw.verify(url)
        assert caught.value.passing == (status >= 429 and client != "unknown")
        assert not fsspec.filesystem("memory").exists(f"{url}/damaged")


@pytest.mark.parametrize(("method", "where"), [("cat_file", "/0/c."), ("info", "/0/c."), ("cat_file", "zarr.json")])
def test_streaming_outlasts_a_passing_fault_but_not_a_refusal(url, monkeypatch, method, where):
    expected = pw.open(url, cache_size=0)[0].read()
    faults = iter([ClientError(code=503), ConnectionResetError(), ClientError(code=429)])
    failing(monkeypatch, method, where, faults)
    np.testing.assert_array_equal(pw.open(url, cache_size=0)[0].read(), expected)
    assert next(faults, None) is None

    failing(monkeypatch, method, where, iter([ClientError(code=401)]))
    with pytest.raises(pw.DatasetError, match="Permission denied: HTTP 401"):
        pw.open(url, cache_size=0)[0].read()


@pytest.mark.parametrize("answer", [None, FileNotFoundError()])
def test_a_delete_that_did_nothing_is_an_error(source, tmp_path, monkeypatch, answer):
    url = f"memory://{tmp_path.name}/out"
    for patch in (4, 8):
        pw.prepare(source, url, axes="zyx", patch=patch)

    def remove_nothing(*_, **__):
        if answer:
            raise answer

    monkeypatch.setattr(MemoryFileSystem, "rm", remove_nothing)
    with pytest.raises(pw.DatasetError, match="didn't delete it"):
        pw.prune(url, "0")


def test_a_shard_that_is_still_shared_does_not_count_as_freed(source, tmp_path):
    out = tmp_path / "out"
    for class_id in (1, 2):
        masks = write_npy(tmp_path / f"mask{class_id}.npy", np.tril(np.full((8, 16, 16), class_id, np.uint8)))
        pw.prepare(source, out, axes="zyx", masks=masks)

    def bytes_on_disk():
        return sum({path.stat().st_ino: path.stat().st_size for path in snapshot(out)}.values())

    before = bytes_on_disk()
    pruned = pw.prune(out, "0")
    assert (pruned.versions, pruned.parts, pruned.freed_bytes) == (1, 1, before - bytes_on_disk())


def test_no_flipped_byte_of_a_zstd_shard_is_served(tmp_path, rng):
    source = write_npy(tmp_path / "a.npy", noise(rng, (2, 4, 8)))
    item = pw.prepare(source, tmp_path / "out", axes="zyx", compression="zstd")[0]
    (shard,) = shard_files(item)
    sound = shard.read_bytes()
    assert len(sound) > 128
    for position in range(len(sound)):
        shard.write_bytes(sound[:position] + bytes([sound[position] ^ 0x81]) + sound[position + 1 :])
        with pytest.raises(pw.DatasetError, match="damaged"):
            pw.open(tmp_path / "out")[0].read()


@pytest.mark.parametrize("on_disk", [True, False])
def test_verify_writes_a_lost_root_anew_and_everything_else_says_so(source, tmp_path, on_disk):
    out = f"file://{tmp_path.as_posix()}/out" if on_disk else f"memory://{tmp_path.name}/out"
    store = fsspec.filesystem("file" if on_disk else "memory")
    for patch in (4, 8, 6):
        pw.prepare(source, out, axes="zyx", patch=patch)
    root = store.cat_file(f"{out}/zarr.json")
    for remains in (None, b"", b"\0" * 50, root[:-9], b"[" * 100_000, root.replace(b'"version": "', b'"version": "x')):
        if remains is None:
            store.rm(f"{out}/zarr.json")
        else:
            store.pipe_file(f"{out}/zarr.json", remains)
        if not remains:
            for call in (pw.open, pw.prune, lambda out: pw.prepare(source, out, remove_missing=True)):
                with pytest.raises(pw.DatasetError, match=r"`patchwell verify .*out` writes it anew"):
                    call(out)
        verdict = pw.verify(out)
        assert (verdict.faults, store.cat_file(f"{out}/zarr.json")) == ([], root)
        assert "written anew" in verdict.notes[0]
    assert pw.verify(out).notes == []


def test_a_repair_passes_over_an_unfinished_version_but_not_a_damaged_one(source, tmp_path):
    out = tmp_path / "out"
    for patch in (4, 8):
        current = pw.prepare(source, out, axes="zyx", patch=patch).version
    (out / "versions/29990101T000000Z-00000000/items").mkdir(parents=True)
    shutil.rmtree(out / "versions" / current / "items/id")
    (out / "zarr.json").unlink()
    verdict = pw.verify(out)
    assert (verdict.version, len(verdict.faults)) == (current, 1)


def test_a_repair_prefers_what_was_published_after_a_killed_run(source, tmp_path, monkeypatch):
    def kill(*_):
        raise OSError(errno.EINTR, "killed")

    out = tmp_path / "out"
    pw.prepare(source, out, axes="zyx")
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "set_current_version", kill)
        with pytest.raises(OSError, match="killed"):
            pw.prepare(source, out, patch=4)
    current = pw.prepare(source, out, patch=6).version
    (out / "zarr.json").unlink()
    assert pw.verify(out).version == current


def test_a_new_volume_is_an_empty_output_and_a_foreign_entry_is_named(source, tmp_path):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    (tmp_path / "volume/thesis.tex").touch()
    with pytest.raises(pw.DatasetError, match=r"something other than a Patchwell dataset \(thesis\.tex\)"):
        pw.prepare(source, tmp_path / "volume", axes="zyx")
    (tmp_path / "volume/thesis.tex").rename(tmp_path / "volume/.gitkeep")
    assert pw.prepare(source, tmp_path / "volume", axes="zyx").ids == ["a"]
