"""Both backends behind `files` behave alike."""

import errno

import pytest

from patchwell.errors import BusyError, DatasetError, SourceError
from patchwell.fs import files
from patchwell.fs.paths import is_local
from patchwell.fs.text import read_text
from patchwell.fs.url import Url
from patchwell.store.locks import locked
from support.systems import not_on_windows


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    folder = tmp_path / "root" if request.param == "disk" else Url.parse(f"memory://{tmp_path.name}/root")
    for name, content in {"a/x.txt": b"12", "a/deep/x.txt": b"345", "b/x.txt": b""}.items():
        files.write_file(folder / name, content)
    yield folder
    files.remove(folder)


def test_listing(root):
    assert files.children(root) == ["a", "b"]
    assert files.entries(root / "a") == {"deep": True, "x.txt": False}
    assert files.sizes_below(root / "a") == {"x.txt": 2, "deep/x.txt": 3}
    assert files.children_holding(root, "x.txt") == {"a"}
    assert sorted(files.glob(root, "**/x.*")) == ["a/deep/x.txt", "a/x.txt", "b/x.txt"]


def test_what_is_absent_is_empty(root):
    assert files.size_of(root / "absent") is None
    assert files.children(root / "absent") == []
    assert files.sizes_below(root / "absent") == {}
    files.remove(root / "absent")


def test_copying_swapping_and_removing(root):
    files.link_or_copy(root / "a/x.txt", root / "c/x.txt")
    assert files.swap(root / "c/x.txt", b"12", b"new", staging=root / "c/next")
    assert files.read_file(root / "a/x.txt") == b"12"
    assert files.read_file(root / "c/x.txt") == b"new"
    assert files.children(root / "c") == ["x.txt"]
    files.remove(root / "a")
    assert files.children(root) == ["b", "c"]


def test_only_a_disk_knows_its_free_space_and_only_a_url_needs_working_memory(root):
    assert (files.free_bytes(root / "not/yet") is not None) == is_local(root)
    assert (files.working_bytes(root) == 0) == is_local(root)


def test_a_library_gets_a_local_path_or_an_open_file(root):
    handle = files.path_or_file(root / "a/x.txt")
    if is_local(root):
        assert handle == root / "a/x.txt"
    else:
        assert handle.read() == b"12"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_alike_in_every_encoding(root, encoding):
    files.write_file(root / "table.csv", "µm,€\r\nGröße\r".encode(encoding))
    assert read_text(root / "table.csv") == "µm,€\nGröße\n"


def test_an_empty_file_is_text_and_a_binary_one_is_not(root, caplog):
    assert read_text(root / "b/x.txt") == ""
    assert not caplog.records
    files.write_file(root / "binary", b"\x89PNG\0\0")
    with pytest.raises(SourceError, match="not text"):
        read_text(root / "binary")


@not_on_windows("has no flock")
def test_the_writers_lock_and_the_flock_of_earlier_releases_exclude_each_other(tmp_path):
    import fcntl

    with locked(tmp_path), (tmp_path / "lock/zarr.json").open("ab") as theirs, pytest.raises(BlockingIOError):
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with (tmp_path / "lock/zarr.json").open("ab") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BusyError, match="another run is writing it"), locked(tmp_path):
            pass


@not_on_windows("has no flock")
def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def refuse(descriptor, flags):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("portalocker.portalocker.LOCKER", refuse)
    with pytest.raises(DatasetError, match="Lustre needs the option"), locked(tmp_path):
        pass
