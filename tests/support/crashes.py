"""Updates that are interrupted at a counted moment, and what must hold afterwards."""

import errno
import os
import shutil
import signal
import sys
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import patchwell as pw
from patchwell.conversion.converting import large_items as imaging
from patchwell.conversion.converting import masks as masking
from patchwell.conversion.converting import small_items as packing
from patchwell.conversion.run import Stages
from patchwell.reader.verification import verify
from patchwell.store.locations import masks_in, read_part
from patchwell.store.parts.folders import listed_parts
from patchwell.store.parts.shards import ShardWriter
from support.datasets import contents
from support.inputs import noise, write_gzipped, write_mrc, write_picture

DISK_FULL = 28


def volumes(folder, rng, is_update):
    """The update adds items, a gzipped one and a class, and changes an image and a mask."""
    for name in "bdef" if is_update else "abc":
        path = write_mrc(folder / f"raw/{name}.mrc", noise(rng, (32, 32, 64)))
        if name == "e":
            write_gzipped(path)
    for name in "cdef" if is_update else "abc":
        write_mrc(folder / f"masks/{name}.mrc", rng.integers(0, 3 + is_update, (32, 32, 64)).astype(np.int8))


def pictures(folder, rng, is_update):
    """The update fills several packs, and leaves an old one thin enough to be compacted."""
    for number in range(1, 10) if is_update else range(4):
        write_picture(folder / f"raw/{number}.png", rng.integers(0, 256, (40, 50, 3), np.uint8))
        write_picture(folder / f"masks/{number}.png", rng.integers(0, 3 + is_update, (40, 50), np.uint8))


def use_small_parts(patch):
    patch.setattr("patchwell.store.parts.layout._SHARD_VALUES", 2**15)
    patch.setattr("patchwell.store.parts.layout._MOST_SHARD_VALUES", 2**15)
    patch.setattr("patchwell.conversion.converting.jobs.PACK_ROWS", 4)


class Update:
    """A published dataset, and changed sources. Each stage has the same number of events every time."""

    def __init__(self, folder, make):
        self.folder, self.before, rng = folder, folder / "before.zarr", np.random.default_rng(0)
        self.options = pw.Options(masks=folder / "masks", patch=16, folds=2, workers=1, keep="0")
        make(folder, rng, False)
        self.run(self.before)
        make(folder, rng, True)
        # This also warms up the process that the others are forked from.
        self.run(whole := shutil.copytree(self.before, folder / "whole.zarr"))
        self.old, self.new = contents(pw.open(self.before)), contents(pw.open(whole))
        self.old_version, self.old_keys = pw.open(self.before).version, finished_keys(self.before)

        with (folder / "events").open("w+", buffering=1) as log:
            counted = shutil.copytree(self.before, folder / "counted.zarr")
            assert self.in_child(counted, lambda stage, _: log.write(f"{stage}\n")) == 0
        self.events = Counter((folder / "events").read_text().split())

    def run(self, output, stages=None):
        return (stages or Stages()).run(self.folder / "raw", output, self.options)

    def moments(self, **by_stage):
        """Seeded, and one from each equal stretch of a stage's events."""
        rng = np.random.default_rng(0)
        regions = {stage: np.array_split(range(self.events[stage]), count) for stage, count in by_stage.items()}
        return [(stage, int(rng.choice(one))) for stage in by_stage for one in regions[stage]]

    def in_child(self, output, on_event):
        """Runs the update in a forked process, and returns how that ended."""
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        status = 1
        try:
            self.run(output, watched([self.folder, output], on_event))
            status = 0
        except BaseException as error:
            if isinstance(error, pw.DatasetError) and os.strerror(errno.ENOSPC) in str(error):
                status = DISK_FULL
            else:
                traceback.print_exc()
        finally:
            os._exit(status)

    def interrupted(self, output, moment, interrupt):
        shutil.copytree(self.before, output)
        return self.in_child(output, lambda *event: event == moment and interrupt())

    def check_recovery(self, output):
        """Returns whether the interrupted run had published, and how many images and masks it had finished."""
        dataset, finished, made = pw.open(output), finished_keys(output), set()
        has_published = dataset.version != self.old_version
        np.testing.assert_equal(contents(dataset), self.new if has_published else self.old)

        with pytest.MonkeyPatch.context() as patch:
            for module in (imaging, packing):
                spy(patch, module, "origin_of", lambda _, key: made.add(key))
            for module in (masking, packing):
                spy(patch, module, "mask_fields", lambda _, work, codes: made.add(work.key))
            outcome = self.run(output)
        assert made == finished_keys(output) - finished
        assert outcome.published != has_published
        np.testing.assert_equal(contents(pw.open(output)), self.new)
        assert verify(output).faults == []
        assert not [path for path in output.rglob("*") if "scratch" in path.name or path.suffix == ".staged"]
        return has_published, len(finished - self.old_keys)


def finished_keys(root):
    keys = set()
    for name, _ in listed_parts(root):
        with suppress(pw.DatasetError):
            part = read_part(root, name)
            part.check()
            keys.update(key for one in (part, masks_in(part)) if one for key in one.keys.tolist())
    return keys


def spy(patch, owner, name, before):
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: (before(*arguments), real(*arguments))[1])


def watched(folders, on_event):
    """Stages that tell of each dealing with a file, by stage and number. It changes the process for good."""
    counts, current, patch = Counter(), ["plan"], pytest.MonkeyPatch()

    def event(*_):
        counts[current[0]] += 1
        on_event(current[0], counts[current[0]] - 1)

    def audited(name, arguments):
        if name in ("os.rename", "os.remove", "os.rmdir", "os.link") or (
            name in ("open", "os.mkdir") and str(arguments[0]).startswith(tuple(map(str, folders)))
        ):
            event()

    def opened(path, *arguments, real=Path.open, **more):
        file = real(path, *arguments, **more)
        event()  # A new file is empty now.
        return file

    def stage(name):
        def run(*arguments):
            current[0] = name
            result = getattr(Stages(), name)(*arguments)
            current[0] = "prune" if name == "publish" else name
            return result

        return run

    sys.addaudithook(audited)
    patch.setattr(Path, "open", opened)
    spy(patch, os, "fsync", event)
    spy(patch, ShardWriter, "add_bytes", event)
    return Stages(**{field.name: stage(field.name) for field in fields(Stages)})


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def refuse_writes():
    """From now on the process finds the disk full: files can be made, and take no bytes."""

    def sync(descriptor):
        try:
            os.ftruncate(descriptor, 0)
        except OSError:  # A folder.
            return
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = sync


def fill(path):
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))


def check_full_disk(update, disk, make_full):
    """`make_full` may write the file `filler`. Removing that frees the disk, and is no clean-up of the dataset."""
    statuses = []
    for moment in update.moments(convert=5, publish=3):
        statuses.append(update.interrupted(disk / "out.zarr", moment, make_full))
        (disk / "filler").unlink(missing_ok=True)
        has_published, _ = update.check_recovery(disk / "out.zarr")
        assert statuses[-1] == (0 if has_published else DISK_FULL), moment
        shutil.rmtree(disk / "out.zarr")
    assert statuses.count(DISK_FULL) >= 7


if __name__ == "__main__":
    scratch, small_disk = map(Path, sys.argv[1:])
    use_small_parts(pytest.MonkeyPatch())
    for maker in (volumes, pictures):
        check_full_disk(Update(scratch / maker.__name__, maker), small_disk, lambda: fill(small_disk / "filler"))
