"""Converting on a real scheduler and real workers, each a process on loopback."""

import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask
import distributed
import fsspec
import numpy as np
import pytest

import patchwell as pw
from patchwell.conversion.executors.connection import Connection, Graph
from patchwell.conversion.executors.worker import sealed
from patchwell.conversion.run import Stages
from support.datasets import assert_same_dataset, snapshot
from support.inputs import noise, write_gzipped, write_mrc, write_npy, write_picture
from support.processes import run_python
from support.servers import free_port, listens, running, wait_for

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
# Each task of a run that reads a file named `held` stays in it until the file `go` appears, reporting like a long one.
HOLDING = """
import os, pathlib, time
from patchwell.core.progress import report_progress
from patchwell.sources.source import Source

read = Source.read

def held_read(source, box):
    folder = source.file.path.parent.parent
    if "held" in source.id and box.voxels > 2**14:
        mark = folder / f"holding-{os.getpid()}-{time.monotonic_ns()}"
        mark.touch()
        try:
            while not (folder / "go").exists():
                report_progress(source.geometry.ndim == 2)
                time.sleep(0.02)
        finally:
            mark.unlink()
    return read(source, box)

Source.read = held_read
"""
WITHOUT_PATCHWELL = "import sys; sys.modules['patchwell'] = None"
# A crash writes every thread's stack to the log, and so does SIGUSR1, even in a process that is deadlocked.
DASK = """
import faulthandler, signal
faulthandler.enable()
faulthandler.register(signal.SIGUSR1)
{prelude}
from dask.__main__ import main
main()
"""
HANG_SECONDS = 240


class DaskProcesses:
    """Starts schedulers and workers, and keeps their logs for the report of a test that fails."""

    def __init__(self, folder):
        self._folder = folder
        self._alive = []
        self._unread_from = {}

    @contextmanager
    def start(self, name, prelude, *arguments, **more):
        log = self._folder / f"{name}.log"
        self._unread_from[log] = 0
        command = ("-c", DASK.format(prelude=prelude), *arguments, *LOOPBACK)
        with log.open("ab") as file, running(*command, stdout=file, stderr=subprocess.STDOUT, **more) as process:
            self._alive.append(process)
            try:
                yield process
            except BaseException:
                self.log_stacks()
                raise
            finally:
                self._alive.remove(process)

    def log_stacks(self):
        for process in self._alive:
            process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)

    def print_new_logs(self):
        for log, start in self._unread_from.items():
            new = log.read_bytes()[start:]
            self._unread_from[log] += len(new)
            if new:
                print(f"==> {log} <==\n{new.decode(errors='replace')}")


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    return DaskProcesses(tmp_path_factory.mktemp("logs"))


@pytest.fixture(autouse=True)
def _logs_on_failure(request, processes):
    """pytest shows what is printed here only if the test fails. A run waits for workers without limit, so a test that
    hangs is made to fail."""

    def give_up(*_):
        pytest.fail(f"still running after {HANG_SECONDS} s")

    failures = request.session.testsfailed
    handler = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(HANG_SECONDS)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)
    if request.session.testsfailed > failures:
        processes.log_stacks()
    processes.print_new_logs()


@dataclass
class Cluster:
    address: str
    client: Any
    folder: Path
    processes: DaskProcesses

    @contextmanager
    def worker(self, prelude=HOLDING, threads=2):
        name = f"worker-{free_port()}"
        home = self.folder / name
        home.mkdir()
        arguments = ("worker", self.address, "--no-nanny", "--nthreads", threads, "--name", name)
        environment = {**os.environ, "TMPDIR": str(home)}
        with self.processes.start(name, prelude, *arguments, env=environment, cwd=home) as process:
            process.has_joined = lambda: name in self.names()
            yield process
        wait_for(lambda: name not in self.names())

    def names(self):
        return self.client.run_on_scheduler(lambda dask_scheduler: [w.name for w in dask_scheduler.workers.values()])

    def tasks(self):
        return self.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


@contextmanager
def scheduler(folder, processes):
    """It can't import Patchwell, and needn't."""
    port = free_port()
    with processes.start(f"scheduler-{port}", WITHOUT_PATCHWELL, "scheduler", "--port", port):
        wait_for(lambda: listens(port))
        address = f"tcp://127.0.0.1:{port}"
        with distributed.Client(address, set_as_default=False) as client:
            yield Cluster(address, client, folder, processes)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_server, processes):
    with (
        scheduler(tmp_path_factory.mktemp("cluster"), processes) as started,
        started.worker() as one,
        started.worker() as other,
    ):
        wait_for(lambda: one.has_joined() and other.has_joined())
        yield started


@pytest.fixture(scope="module")
def bare(tmp_path_factory, s3_server, processes):
    """A scheduler for tests that bring their own workers."""
    with scheduler(tmp_path_factory.mktemp("bare"), processes) as started:
        yield started


@pytest.fixture(autouse=True)
def _few_shards_and_no_retries(monkeypatch):
    # The client chooses the layout, so this holds on the workers too.
    monkeypatch.setattr("patchwell.store.parts.layout._SHARD_VALUES", 2**17)
    monkeypatch.setattr("patchwell.store.parts.layout._MOST_SHARD_VALUES", 2**17)
    monkeypatch.setattr("patchwell.conversion.run._RETRY_SECONDS", ())
    monkeypatch.setattr("patchwell.conversion.executors.cluster._FETCHING_SECONDS", 1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def volumes(folder, rng):
    """Of several shards each. The first has more than are merged at once, and one image and one mask are gzipped."""
    for name, shape in (("a", (80, 128, 128)), ("b", (32, 64, 128)), ("c", (20, 30, 40))):
        image = write_mrc(folder / "raw" / f"{name}.mrc", noise(rng, shape))
        mask = write_mrc(folder / "masks" / f"{name}.mrc", rng.integers(0, 3, shape).astype(np.int8))
        if name != "c":
            write_gzipped(image if name == "a" else mask)
    return {"masks": folder / "masks", "patch": 16, "clip": (0.1, 99.9), "folds": 2}


def pictures(folder, rng, numbers=range(12)):
    for number in numbers:
        write_picture(folder / "raw" / f"{number}.png", rng.integers(0, 256, (40, 50, 3), np.uint8))
        write_picture(folder / "masks" / f"{number}.png", rng.integers(0, 3, (40, 50), np.uint8))
    return {"masks": folder / "masks", "patch": 16, "compression": "zstd"}


def packed_stack(folder, rng):
    (folder / "raw").mkdir()
    np.savez_compressed(folder / "raw/stack.npz", noise(rng, (40, 24, 24)))
    return {"axes": "nyx"}


def shard_bytes(root):
    """The same for any names that the parts have."""
    system, path = fsspec.core.url_to_fs(str(root))
    system.invalidate_cache()
    return sorted(system.cat_file(file) for file in system.find(f"{path}/parts") if "/0/c" in file)


def assert_as_on_threads(dataset, output, folder, **options):
    assert_same_dataset(dataset, pw.prepare(folder / "raw", folder / "threads.zarr", **options))
    assert shard_bytes(output) == shard_bytes(folder / "threads.zarr") != []


def holders(folder):
    return [int(path.name.split("-")[1]) for path in folder.glob("holding-*")]


# Pictures in a folder are compared by the test of updates, and volumes in a bucket by that of a killed worker.
@pytest.mark.parametrize(
    ("make", "to_bucket"), [(volumes, False), (pictures, True), (packed_stack, False), (packed_stack, True)]
)
def test_a_cluster_stores_what_threads_do(cluster, tmp_path, out, bucket, rng, monkeypatch, make, to_bucket):
    monkeypatch.setattr("patchwell.conversion.converting.jobs.PACK_ROWS", 16)
    options, output, seen = make(tmp_path, rng), f"{bucket}/out.zarr" if to_bucket else out, []

    def progress(*state):
        seen.append(state)
        with pytest.raises(ValueError, match="No clients found"):
            distributed.default_client()

    Stages().run(tmp_path / "raw", output, pw.Options(scheduler=cluster.address, **options), progress)
    assert_as_on_threads(pw.open(output), output, tmp_path, **options)
    for stage in {state[0] for state in seen} | {"Converting", "Indexing"}:
        done, total = zip(*(state[1:] for state in seen if state[0] == stage), strict=True)
        assert list(done) == sorted(done)
        assert (done[0], done[-1]) == (0, total[-1])
    assert not [*cluster.folder.glob("*/patchwell-*"), *out.glob("parts/scratch*")]
    assert wait_for(lambda: not cluster.tasks())


def test_threads_unpack_for_a_bucket_in_the_temporary_folder(tmp_path, bucket, rng, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    options, seen = volumes(tmp_path, rng), set()
    Stages().run(tmp_path / "raw", f"{bucket}/a", pw.Options(**options), lambda *_: seen.update(temporary.iterdir()))
    assert len([path for path in seen if path.name.startswith("patchwell-")]) == 3  # The mask is read in two stages.
    assert not list(temporary.iterdir())
    assert_as_on_threads(pw.open(f"{bucket}/a"), f"{bucket}/a", tmp_path, **options)


def refuse_voxels(patch):
    def refuse(*_):
        raise AssertionError("voxels were touched in the client")

    for name in (
        "sources.source.Source.read",
        "formats.arrays.raw.RawArray.read",
        "formats.arrays.raw.RawArray.pieces",
        "store.parts.shards.ShardWriter.__init__",
        "reader.voxel_reader.VoxelReader.__init__",
    ):
        patch.setattr(f"patchwell.{name}", refuse)


def test_updates_compact_packs_and_swap_masks_on_the_workers(cluster, tmp_path, rng, monkeypatch):
    def update(folder, options):
        expected = pw.prepare(folder / "raw", folder / "threads.zarr", **options)
        with monkeypatch.context() as patch:
            refuse_voxels(patch)
            Stages().run(folder / "raw", folder / "out.zarr", pw.Options(scheduler=cluster.address, **options))
        assert_same_dataset(dataset := pw.open(folder / "out.zarr"), expected)
        assert shard_bytes(folder / "out.zarr") == shard_bytes(folder / "threads.zarr")
        return dataset

    before = update(tmp_path / "flat", pictures(tmp_path / "flat", rng))
    after = update(tmp_path / "flat", pictures(tmp_path / "flat", rng, range(9)))
    assert after["11"].zarr_path != before["11"].zarr_path
    update(tmp_path / "deep", options := volumes(tmp_path / "deep", rng))
    write_mrc(tmp_path / "deep/masks/c.mrc", np.ones((20, 30, 40), np.int8))
    assert (update(tmp_path / "deep", options)["c"].read_mask() == 1).all()


@contextmanager
def counting_relay(port):
    """Passes on all that is said to and by a port, and counts it."""
    passed = []

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                passed.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(near, *_):
        with socket.create_connection(("127.0.0.1", port)) as far:
            (back := threading.Thread(target=pump, args=(far, near), daemon=True)).start()
            pump(near, far)
            back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}", passed
        finally:
            server.shutdown()


def test_no_voxels_pass_through_the_client_or_the_scheduler(cluster, tmp_path, out, rng, monkeypatch):
    """All that the scheduler has of a task or its result comes from the client or goes to it, through the relay."""
    monkeypatch.setattr("patchwell.store.parts.layout._SHARD_VALUES", 2**22)
    monkeypatch.setattr("patchwell.store.parts.layout._MOST_SHARD_VALUES", 2**22)
    for name in "ab":  # Random bytes, which no compression would hide.
        write_mrc(tmp_path / f"raw/{name}.mrc", rng.integers(-128, 128, (128, 256, 256), np.int8))
    write_gzipped(tmp_path / "raw/a.mrc")
    refuse_voxels(monkeypatch)
    with counting_relay(int(cluster.address.rpartition(":")[2])) as (address, passed):
        Stages().run(tmp_path / "raw", out, pw.Options(scheduler=address))
    assert 0 < sum(passed) < 0.02 * sum(map(len, shard_bytes(out)))


def test_with_nothing_to_do_no_cluster_is_needed(tmp_path, out, rng):
    source = write_mrc(tmp_path / "a.mrc", noise(rng))
    pw.prepare(source, out)
    before = snapshot(out)
    pw.prepare(source, out, scheduler=f"tcp://127.0.0.1:{free_port()}")
    assert snapshot(out) == before


def test_bad_input_is_skipped_as_on_threads(cluster, tmp_path, out, rng):
    write_mrc(tmp_path / "raw/good.mrc", noise(rng))
    write_mrc(tmp_path / "raw/empty.mrc", np.full((4, 5, 6), np.nan, np.float32))
    damaged = write_gzipped(write_mrc(tmp_path / "raw/damaged.mrc", noise(rng)))
    damaged.write_bytes(damaged.read_bytes()[:-8] + bytes(4) + damaged.read_bytes()[-4:])
    dataset = pw.prepare(tmp_path / "raw", out, scheduler=cluster.address, on_error="skip")
    assert len(dataset.skipped) == 2
    assert dataset.skipped == pw.prepare(tmp_path / "raw", tmp_path / "threads.zarr", on_error="skip").skipped


def test_a_file_that_changes_is_not_taken_for_a_missing_mount(cluster, tmp_path, out, rng):
    write_mrc(tmp_path / "raw/a.mrc", noise(rng))
    growing = write_mrc(tmp_path / "raw/b.mrc", noise(rng))
    options = pw.Options(scheduler=cluster.address)
    with pytest.raises(pw.SourceError, match=r"b\.mrc: it changed"):
        Stages().run(tmp_path / "raw", out, options, lambda *_: os.utime(growing, (1, 1)))


@pytest.mark.parametrize("to_bucket", [False, True])
def test_a_killed_worker_changes_no_result(bare, tmp_path, out, bucket, rng, to_bucket):
    options, output = volumes(tmp_path, rng), f"{bucket}/out.zarr" if to_bucket else out
    # It dies with a shard half written, and with the only unpacked copy of the source if that is its own.
    dying = """
import os, signal
from patchwell.store.parts.shards import ShardWriter
ShardWriter.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""
    with bare.worker(dying) as doomed, ExitStack() as later:
        wait_for(doomed.has_joined)
        joined = []

        def progress(stage, done, total):
            if stage == "Converting" and done and not joined:
                joined.append(later.enter_context(bare.worker()))

        Stages().run(tmp_path / "raw", output, pw.Options(scheduler=bare.address, **options), progress)
        assert doomed.poll() == -signal.SIGKILL
    assert_as_on_threads(pw.open(output), output, tmp_path, **options)


def test_a_worker_that_dies_with_a_finished_pass_is_not_waited_for(bare, tmp_path, bucket, rng):
    out = f"{bucket}/out.zarr"
    write_gzipped(write_mrc(tmp_path / "raw/a.mrc", noise(rng, (32, 64, 128))))
    # With a bucket, the unpacked copy is its own, so the pass prefers it. It dies when asked for the result.
    dying = """
import os, signal
from distributed import Worker
from patchwell.store.parts.shards import ShardWriter
finish, get_data, written = ShardWriter.finish, Worker.get_data, []
ShardWriter.finish = lambda *given: written.append(1) or finish(*given)
async def last_words(worker, comm, **named):
    return os.kill(os.getpid(), signal.SIGKILL) if written else await get_data(worker, comm, **named)
Worker.get_data = last_words
"""
    with bare.worker(dying) as doomed, ExitStack() as later:
        wait_for(doomed.has_joined)
        joined, deadline = [], time.monotonic() + 90

        def progress(*_):
            assert time.monotonic() < deadline, "the run hangs"
            if doomed.poll() and not joined:
                joined.append(later.enter_context(bare.worker()))

        Stages().run(tmp_path / "raw", out, pw.Options(scheduler=bare.address), progress)
        assert joined
    assert_as_on_threads(pw.open(out), out, tmp_path)


@contextmanager
def holding_run(cluster, folder, as_command):
    """A run in a process of its own, on items that keep their tasks busy."""
    places = (folder / "raw", folder / "out.zarr")
    if as_command:
        arguments = ("-m", "patchwell_flows", "prepare", *places, "--scheduler", cluster.address)
    else:
        script = "import sys, patchwell; patchwell.prepare(*sys.argv[1:3], scheduler=sys.argv[3])"
        arguments = ("-c", script, *places, cluster.address)
    try:
        with running(*arguments, stderr=None) as process:
            yield process
    finally:
        (folder / "go").touch()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_items_fill_the_cluster_and_a_signal_ends_their_tasks(cluster, tmp_path, out, rng, stop):
    for number in range(12):
        write_mrc(tmp_path / f"raw/held_{number}.mrc", noise(rng, (20, 64, 64)))
    # The command handles SIGTERM itself. It is slow to start, and has no say in SIGKILL.
    with holding_run(cluster, tmp_path, as_command=stop == signal.SIGTERM) as process:
        wait_for(lambda: len(holders(tmp_path)) == 4)
        process.send_signal(stop)
        assert process.wait(60) != 0
        wait_for(lambda: not holders(tmp_path) and not cluster.tasks(), 60)
    assert len(pw.prepare(tmp_path / "raw", out, scheduler=cluster.address)) == 12


def test_a_long_task_reports_its_work_and_an_exception_ends_it(cluster, tmp_path, out, rng):
    write_npy(tmp_path / "raw/held.npy", noise(rng, (300, 300)))
    earlier = set(threading.enumerate())  # Such as those that read from S3, which a process keeps.

    def progress(stage, done, total):
        if done:
            raise ZeroDivisionError

    try:
        with pytest.raises(ZeroDivisionError):
            Stages().run(tmp_path / "raw", out, pw.Options(scheduler=cluster.address), progress)
        assert not holders(tmp_path)
    finally:
        (tmp_path / "go").touch()
    assert not [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("patchwell")]


def test_a_worker_runs_no_more_tasks_than_memory_has_room_for(bare, tmp_path, out, rng, caplog, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.planning.resources.memory_budget._RESIDENT_AT_REST", 360_000_000)
    write_mrc(tmp_path / "raw/a.mrc", noise(rng, (64, 128, 128)))
    alone = """
import threading, time
from patchwell.sources.source import Source
read, lock = Source.read, threading.Lock()
def read_alone(*arguments):
    assert lock.acquire(blocking=False), "two tasks at once"
    time.sleep(0.02)
    lock.release()
    return read(*arguments)
Source.read = read_alone
"""
    with ExitStack() as later:
        # As a queued job does, the worker comes after the run has begun to wait.
        starter = threading.Thread(
            target=lambda: (
                wait_for(lambda: "Waiting for a worker" in caplog.text)
                and later.enter_context(bare.worker(alone, threads=4))
            )
        )
        starter.start()
        dataset = pw.prepare(tmp_path / "raw", out, scheduler=bare.address, memory="400MB")
        starter.join()
    assert caplog.text.count("Waiting for a worker") == 1
    assert_as_on_threads(dataset, out, tmp_path)


def test_workers_have_their_profiler_guarded(cluster, tmp_path, out, rng):
    pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), out, scheduler=cluster.address)
    is_original = cluster.client.run(lambda: sys._current_frames.__name__ == "_current_frames")
    assert list(is_original.values()) == [sys.version_info >= (3, 12)] * 2


# Without the guard, Python 3.11 deadlocks here at once: every allocation starts a collection, which lets go of the GIL.
PROFILING_WHILE_THREADS_START = """
import faulthandler, gc, os, sys, threading, time
from patchwell.conversion.executors.worker import guard_profiler

def start_threads():
    while True:
        thread = threading.Thread(target=int)
        thread.start()
        thread.join()

def sample():
    return sys._current_frames()

guard_profiler()
faulthandler.dump_traceback_later(60, exit=True)
threading.Thread(target=start_threads, daemon=True).start()
gc.callbacks.append(lambda *_: time.sleep(0.001))
gc.set_threshold(1, 10**9, 10**9)
samples = [sample() for _ in range(30)]
os._exit(not gc.isenabled())
"""


def test_profiling_does_not_freeze_a_process_that_starts_threads():
    run = run_python("-c", PROFILING_WHILE_THREADS_START)
    assert run.returncode == 0, run.stderr


def test_chores_do_not_run_on_the_event_loop(cluster):
    with closing(Connection(cluster.address)) as connection:
        chore_threads = connection.everywhere(threading.get_ident)
    loop_threads = list(cluster.client.run(lambda: threading.get_ident()).values())
    assert len(chore_threads) == 2
    assert not set(chore_threads) & set(loop_threads)


def assert_refused(cluster, source, output, message):
    with pytest.raises(pw.OptionError, match=message):
        pw.prepare(source, output, scheduler=cluster.address, on_error="skip")
    with pytest.raises(pw.DatasetError, match="nothing has been published"):
        pw.open(output)


def test_a_worker_without_patchwell_is_named(bare, tmp_path, out, rng):
    with bare.worker(WITHOUT_PATCHWELL) as worker:
        wait_for(worker.has_joined)
        message = r"worker tcp://127\.0\.0\.1:\d+ can't load Patchwell"
        assert_refused(bare, write_mrc(tmp_path / "a.mrc", noise(rng)), out, message)


def test_another_version_is_named(cluster, tmp_path, out, rng, monkeypatch):
    monkeypatch.setattr("patchwell.conversion.executors.worker.own_version", lambda: "0.0.1")
    message = r"worker tcp://127\.0\.0\.1:\d+ has Patchwell .*, and this process has 0\.0\.1"
    assert_refused(cluster, write_mrc(tmp_path / "a.mrc", noise(rng)), out, message)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("unseen", ["SOURCE", "OUTPUT"])
def test_a_worker_with_a_disk_of_its_own_is_refused(cluster, tmp_path, out, rng, monkeypatch, unseen):
    # One path that leads to another folder in each process, as /scratch does on each node.
    own = Path("/proc/self/cwd")
    source = write_mrc(tmp_path / "a.mrc", noise(rng))
    monkeypatch.chdir(tmp_path)
    if unseen == "SOURCE":
        assert_refused(cluster, own / source.name, out, r"a\.mrc: the Dask worker .* can't see this file of SOURCE")
    else:
        assert_refused(cluster, source, own / out.name, r"out\.zarr: the Dask worker .* can't see OUTPUT")


def test_a_scheduler_that_does_not_answer(tmp_path, out, rng):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(pw.PatchwellError, match="no Dask scheduler answers") as raised,
    ):
        pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), out, scheduler=f"tcp://127.0.0.1:{free_port()}")
    assert raised.value.passing


def test_a_scheduler_that_dies_ends_the_run(processes, tmp_path, out, rng, caplog):
    source, port = write_mrc(tmp_path / "a.mrc", noise(rng)), free_port()
    with processes.start(f"scheduler-{port}", "", "scheduler", "--port", port) as process:
        wait_for(lambda: listens(port))
        killer = threading.Thread(target=lambda: wait_for(lambda: "Waiting for" in caplog.text) and process.kill())
        killer.start()
        with (
            dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
            pytest.raises(pw.PatchwellError, match="the connection was lost") as raised,
        ):
            pw.prepare(source, out, scheduler=f"tcp://127.0.0.1:{port}")
        killer.join()
    assert raised.value.passing


def test_the_missing_extra_is_named(tmp_path, out, rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(pw.OptionError, match=r"pip install 'patchwell\[cluster\]'"):
        pw.prepare(write_mrc(tmp_path / "a.mrc", noise(rng)), out, scheduler=f"tcp://127.0.0.1:{free_port()}")


def test_naming_a_graph_takes_no_copy_of_a_task_for_each_shard(rng):
    # The task of a slide holds the offsets of all its tiles.
    task = sealed(None, (), partial(np.sum, noise(rng, (2**15,))))
    graph = Graph()
    for shard in range(400):
        graph.add(task, shard)
    dask.tokenize.tokenize(task)  # It imports on first use.
    tracemalloc.start()
    try:
        dask.tokenize.tokenize(dict(graph))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 40 * len(task)
