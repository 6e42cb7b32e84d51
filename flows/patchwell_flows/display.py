"""Summaries and reports as text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from patchwell.units import format_bytes
from patchwell.wording import counted, dimensions, some

_ITEMS_LISTED = 20


def printable(text: str) -> str:
    """Names come from users' files, and must neither steer the terminal nor fail to print."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def closing_summary(report: Mapping[str, Any], output: str) -> str:
    items, converted = len(report["items"]), report["converted"]
    reused = f" ({converted:,} converted, {items - converted:,} reused)" if converted < items else ""
    title = f"Prepared {output}{reused}" if report["published"] else f"{output} is up to date"
    patch = report["patch"]
    size = patch[0] if len(set(patch)) == 1 else tuple(patch)
    sampler = ', sampler="balanced"' if any(report["points"].values()) else ""
    literal = f'"{output}"' if re.fullmatch(r"[\w ./~-]+", output) else repr(output)
    lines = [
        title,
        *_facts(report),
        *(f"Note: {note}" for note in report["notes"]),
        "",
        "Stream it:",
        "",
        "    import patchwell as pw",
        "",
        f"    patches = pw.open({literal}).patches({size}{sampler})",
        "    for batch in patches.batches(16):",
        '        print(batch["image"].shape)',
    ]
    return printable("\n".join(lines))


def description(summary: Mapping[str, Any]) -> str:
    items = summary["items"]
    rows = [("id", "shape", "spacing", "dtype", "error", "points")] + [
        (
            item["id"],
            dimensions(item["shape"]),
            _spacing(item),
            item["dtype"],
            f"{item['error']:.2g}",
            "-" if item["points"] is None else f"{item['points']:,}",
        )
        for item in items[:_ITEMS_LISTED]
    ]
    more = [f"  and {len(items) - _ITEMS_LISTED:,} more; --json lists all"] if len(items) > _ITEMS_LISTED else []
    figures = ", ".join(
        f"{name} {some([f'{value:.6g}' for value in summary[name]]).replace(',', ' /')}"
        for name in ("mean", "std", "min", "max")
    )
    extra = [("values", figures), ("source", summary["source"]), ("version", summary["version"])]
    return printable("\n".join([summary["path"], *_facts(summary, extra), "", *_aligned(rows), *more]))


def _facts(summary: Mapping[str, Any], extra: Sequence[tuple[str, str]] = ()) -> list[str]:
    items, before, after = summary["items"], summary["source_bytes"], summary["stored_bytes"]
    shapes = list(dict.fromkeys(dimensions(item["shape"]) for item in items))
    kind = "volume" if len(summary["patch"]) == 3 else "image"
    dtypes = Counter(item["dtype"] for item in items)
    worst = summary["worst_error"]
    points = [f"{name} {count:,}" for name, count in summary["points"].items()]
    facts = [
        ("items", f"{counted(len(items), kind)} of {some(shapes, 2)}, {counted(summary['channels'], 'channel')}"),
        ("spacing", some(list(dict.fromkeys(map(_spacing, items))), 2)),
        ("size", f"{format_bytes(before)} -> {format_bytes(after)} ({after / max(before, 1):.0%})"),
        ("dtype", ", ".join(f"{name} ({count:,})" if len(dtypes) > 1 else name for name, count in dtypes.items())),
        ("worst error", f"{worst:.2g} std" if worst else "0 (exact)"),
        *([("points", some(points, 12))] if points else []),
        (
            "patch index",
            f"{summary['patches']:,} of {dimensions(summary['patch'])}, stride {dimensions(summary['stride'])}",
        ),
    ]
    return _aligned([*facts, *extra])


def _spacing(item: Mapping[str, Any]) -> str:
    if item["spacing"] is None:
        return "unknown"
    sizes = [float(f"{size:.6g}") for size in item["spacing"]]
    return f"{dimensions(sizes[:1] if len(set(sizes)) == 1 else sizes)} {item['spacing_unit'] or '(no unit)'}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
