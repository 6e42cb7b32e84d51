"""The results as Markdown tables and verdicts."""

import math
from statistics import median

from measuring import print_table, verdict
from patchwell.core.units import format_bytes
from peers.processes import Timing
from peers.racing import Result
from peers.rows import Row

_MOST_READ = 2.5


def _size(count: float) -> str:
    return format_bytes(count) if count else ""


def report_race(row: Row, results: list[Result]) -> list[bool]:
    print(f"\n### {row.title}\n")
    ours = results[0]
    cells = [
        [one.name, f"{median(one.rates):,.0f}", f"{min(one.rates):,.0f} to {max(one.rates):,.0f}"]
        + [f"{median(ours.rates) / median(one.rates):.2f}×" if one is not ours else ""]
        + [_size(size) for size in (one.peak_bytes, one.private_bytes, one.disk_bytes)]
        + [_size(median(one.read_bytes))] * row.work.cold
        for one in results
    ]
    headings = ["Reader", "A second", "Spread", "Patchwell's speed", "Peak", "Private", "On disk"]
    print_table(headings + ["Read a patch"] * row.work.cold, cells)
    best = max((one for one in results if one.is_peer), key=lambda one: median(one.rates))
    ratio = median(ours.rates) / median(best.rates)
    verdicts = [verdict(row.title, f"{ratio:.2f}× {best.name}", f"{row.target:g}×", ratio >= row.target)]
    for limit in (one for one in results if not one.disk_bytes):
        print(f"        That is {median(ours.rates) / median(limit.rates):.0%} of {limit.name}.")
    if row.key == "cold96":
        share = median(ours.read_bytes) / (2 * math.prod(row.work.size))
        verdicts.append(
            verdict("Bytes read", f"{share:.2f}× the patch's", f"{_MOST_READ}× at most", share <= _MOST_READ)
        )
    return verdicts


def _report_timings(title: str, timings: list[Timing]) -> list[float]:
    print(f"\n### {title}\n")
    cells = [
        [
            one.name,
            f"{median(one.seconds):.2f}",
            f"{min(one.seconds):.2f} to {max(one.seconds):.2f}",
            *map(_size, (one.peak_bytes, one.disk_bytes)),
        ]
        for one in timings
    ]
    print_table(["Command", "Seconds", "Spread", "Peak", "On disk"], cells)
    return [median(one.seconds) for one in timings]


def report_converting(timings: list[Timing]) -> list[bool]:
    ours, dask, _, copy = _report_timings("Converting the seven tomograms", timings)
    return [
        verdict("Converting", f"{dask / ours:.2f}× as fast as dask.array", "3×", dask >= 3 * ours),
        verdict("Converting", f"{ours / copy:.2f}× the time of the copy", "1.5× at most", ours <= 1.5 * copy),
    ]


def report_starting(timings: list[Timing]) -> list[bool]:
    ours, numpy, batch = _report_timings("Start-up", timings)
    return [
        verdict("patchwell --help", f"{ours / numpy:.2f}× `import numpy`", "3× at most", ours <= 3 * numpy),
        verdict("The first batch", f"{batch:.2f} s", "2 s at most", batch <= 2),
    ]
