"""The calls that have a form for each system do the same on all of them."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from patchwell.errors import BusyError
from patchwell.fs import files, system
from patchwell.fs.mapping import map_file
from patchwell.fs.open_files import OpenFile
from patchwell.fs.system.kernel_calls import file_length, pread
from patchwell.fs.system.processes import start_shielded
from patchwell.store.locks import locked
from patchwell.stream.batching.epoch import SharedEpoch
from support.processes import serve_epoch

# Text mode would rewrite the first two, and stop at the third.
AWKWARD = b"\r\n\x1a" + bytes(range(256))
# An offset that a 32-bit number can't hold.
FAR = 2**32 + 5


@pytest.fixture
def file(tmp_path):
    files.write_file(tmp_path / "file", AWKWARD)
    return tmp_path / "file"


def test_bytes_are_never_translated(file):
    assert file.read_bytes() == files.read_file(file) == OpenFile(file).read_at(0, 1000) == AWKWARD
    assert OpenFile(file).read_at(1000, 10) == b""


def test_threads_share_a_file_without_a_position(file):
    opened = OpenFile(file)
    starts = list(range(250)) * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda start: opened.read_at(start, 5), starts)) == [AWKWARD[at : at + 5] for at in starts]


def test_python_and_kernels_reach_past_4_gib(tmp_path):
    @numba.njit
    def read(descriptor, start, out):
        return pread(descriptor, out.ctypes.data, len(out), start), file_length(descriptor)

    opened = OpenFile(tmp_path / "holes", writable=True)
    opened.write_at(FAR, AWKWARD)
    assert opened.read_at(FAR - 1, 1000) == b"\0" + AWKWARD
    out = np.zeros(1000, np.uint8)
    assert read(opened.descriptor, FAR, out) == (len(AWKWARD), FAR + len(AWKWARD))
    assert out[: len(AWKWARD)].tobytes() == AWKWARD
    assert read(opened.descriptor, 2 * FAR, out)[0] < 1


def test_a_mapping_shows_the_file_and_ends_with_its_owner(file):
    class Owner:
        pass

    owner = Owner()
    opened = OpenFile(file)
    address = map_file(owner, opened.descriptor, len(AWKWARD), bound=2**40)
    owner.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (len(AWKWARD),), "data": (address, True)}
    assert np.asarray(owner).tobytes() == AWKWARD
    del owner, opened
    assert not files.is_in_use(file.parent)


def test_the_change_time_moves_although_the_old_time_is_put_back(file):
    status = file.stat()
    before = system.change_time(file)
    time.sleep(0.05)  # A file system's clock ticks coarsely.
    file.write_bytes(AWKWARD)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before < system.change_time(file) == pytest.approx(time.time_ns(), abs=60e9)


def test_a_folder_in_place_of_a_file_is_called_one(tmp_path):
    with pytest.raises(IsADirectoryError):
        files.read_file(tmp_path)


def test_a_lock_keeps_writers_out_and_lets_readers_in(tmp_path):
    with locked(tmp_path):
        assert b"zarr_format" in (tmp_path / "lock/zarr.json").read_bytes()
        with pytest.raises(BusyError), locked(tmp_path):
            pass
    with locked(tmp_path):
        pass


def test_a_spawned_child_sees_the_epoch_change():
    epoch = SharedEpoch(10)
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    child = spawning.Process(target=serve_epoch, args=(epoch, theirs), daemon=True)
    child.start()
    for number in (13, 26):
        epoch.set(number)
        ours.send(True)
        assert ours.poll(120)
        assert ours.recv() == number
    ours.send(False)
    child.join()


def test_a_large_file_is_whole_although_the_disk_starts_early(tmp_path, monkeypatch):
    monkeypatch.setattr("patchwell.fs.local._WRITE_BEHIND_BYTES", 300)
    file = files.new_file(tmp_path / "new")
    for _ in range(5):
        file.write(AWKWARD)
    file.finish()
    file.close()
    assert files.children(tmp_path) == ["new"]
    assert files.read_file(tmp_path / "new") == AWKWARD * 5


def test_a_shielded_child_takes_over_a_listener_and_ends_with_its_input():
    script = (
        "from patchwell.fs.system import processes\n"
        "with processes.parents_listener() as listener:\n"
        "    print(listener.getsockname()[1], flush=True)\n"
        "    processes.wait_until_input_closes()"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = start_shielded([sys.executable, "-c", script], listener, [], **pipes)
    with child:
        assert int(child.stdout.readline()) == port
        assert child.poll() is None
    assert child.returncode == 0
