"""Timing one row: each reader in a process of its own, taking turns round by round."""

import gc
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path

import ml_dtypes
import numpy as np

from measuring import Contender, evict, process_figure, size_of, warm
from peers.rows import ROWS, Reader, Row
from peers.work import Order

# The default `max_error`, in std. Here it must hold for every value.
ERROR = 1e-3


@dataclass
class Result:
    name: str
    is_peer: bool
    disk_bytes: int
    # Samples a second, and bytes from the disk for each, by round.
    rates: list[float] = field(default_factory=list)
    read_bytes: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    private_bytes: int = 0


def race(row: Row, scratch: Path) -> list[Result]:
    folders = [[make(scratch) for make in reader.files] for reader in row.readers]
    orders = [row.work.order(scratch, epoch) for epoch in range(row.rounds)]
    for folder in {folder for held in folders for folder in held} if not row.work.cold else ():
        warm(folder)
    results = [
        Result(one.name, one.is_peer, sum(map(size_of, held))) for one, held in zip(row.readers, folders, strict=True)
    ]
    with ExitStack() as stack:
        pipes = [stack.enter_context(Contender(_serve, row.key, reader.name, scratch)) for reader in row.readers]
        for reader, pipe in zip(row.readers, pipes, strict=True):
            _check(
                row, reader, scratch, orders[0], pipe.ask(("first", replace(orders[0], batches=orders[0].batches[:1])))
            )
        # Untimed, so that those that map or cache have their pages in place.
        for reader, pipe in zip(row.readers, pipes, strict=True):
            for order in orders[: 0 if row.work.cold else 1 if reader.steps else None]:
                pipe.ask(("time", replace(order, batches=order.batches[: reader.steps])))
        for order in orders:
            for reader, pipe, held, result in zip(row.readers, pipes, folders, results, strict=True):
                for folder in held if row.work.cold else ():
                    evict(folder)
                batches = order.batches[: reader.steps]
                seconds, read, result.peak_bytes, private = pipe.ask(("time", replace(order, batches=batches)))
                result.rates.append(len(batches) * row.work.batch / seconds)
                result.read_bytes.append(read / len(batches) / row.work.batch)
                result.private_bytes = max(result.private_bytes, private)
    return results


def _check(row: Row, reader: Reader, scratch: Path, order: Order, batch: dict[str, np.ndarray]) -> None:
    batch = order.batches[0] | batch
    for at in range(row.work.batch) if reader.files else ():
        sample = row.work.expected(scratch, row.work, *(batch[key][at] for key in ("item", "origin", "turns")))
        for key, values in sample.items():
            dtype = np.float32 if key == "image" else np.int64
            error = ERROR
            if key == "image" and reader is row.readers[0] and "image_dtype" in row.work.options:
                # The peers are timed as they come, in float32.
                dtype = row.work.options["image_dtype"]
                error += abs(values) * float(ml_dtypes.finfo(dtype).eps) / 2
            if (
                batch[key].dtype != dtype
                or batch[key][at].shape != values.shape
                or not (abs(batch[key][at].astype(np.float64) - values) <= error).all()
            ):
                raise SystemExit(f"{row.title}: {reader.name} gave a wrong {key}")


def _serve(key: str, name: str, scratch: Path, pipe: Connection) -> None:
    work = ROWS[key].work
    (reader,) = (reader for reader in ROWS[key].readers if reader.name == name)
    # The threads that a reader starts later inherit this.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-reader.cores :])
    batches = None
    while True:
        what, order = pipe.recv()
        batches = batches or reader.open(scratch, work)
        if what == "first":
            answer = {key: np.array(values) for key, values in list(batches(order))[-1].items()}
        else:
            read, started = process_figure("io", "read_bytes"), time.perf_counter()
            for _ in batches(order):
                pass
            seconds, read = time.perf_counter() - started, process_figure("io", "read_bytes") - read
            answer = seconds, read, *(1024 * process_figure("status", figure) for figure in ("VmHWM", "RssAnon"))
        if work.cold:  # Mapped pages can't be evicted.
            batches = None
            gc.collect()
        pipe.send(answer)
