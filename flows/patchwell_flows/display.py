"""Summaries and reports as text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from patchwell.units import Spacing, format_bytes, spacing_text
from patchwell.wording import counted, dimensions, one_line, printable, some

ITEMS_LISTED = 20
_ITEMS_FORECAST = 8


def run_summary(report: Mapping[str, Any], output: str) -> list[str]:
    items, converted = report["item_count"], report["converted"]
    reused = f" ({converted:,} converted, {items - converted:,} reused)" if converted < items else ""
    title = f"Prepared {output}{reused}" if report["published"] else f"{output} is up to date"
    return [title, *_facts(report), *(f"Note: {note}" for note in report["notes"]), *_skipped(report)]


def closing_summary(report: Mapping[str, Any], output: str) -> str:
    patch = report["patch"]
    size = patch[0] if len(set(patch)) == 1 else tuple(patch)
    sampler = ', sampler="balanced"' if any([*report["points"].values(), *report["mask_voxels"].values()]) else ""
    literal = f'"{output}"' if re.fullmatch(r"[\w ./~-]+", output) else repr(output)
    lines = [
        *run_summary(report, output),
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
    items = [item | {"spacing": _spacing(item), "error": f"{item['error']:.2g}"} for item in summary["items"]]
    table = _table(
        items, ["id", "shape", "spacing", "dtype", "error", "points", "label", "fold"], summary["item_count"]
    )
    figures = ", ".join(
        f"{name} {some([f'{value:.6g}' for value in summary[name]]).replace(',', ' /')}"
        for name in ("mean", "std", "min", "max")
    )
    extra = [("values", figures), ("source", summary["source"]), ("version", summary["version"])]
    return printable("\n".join([summary["path"], *_facts(summary, extra), *_skipped(summary), "", *table]))


def forecast(found: Mapping[str, Any]) -> str:
    count, fresh = found["item_count"], found["to_convert"]
    unpacking = f", and {format_bytes(found['scratch_bytes'])} while unpacking" if found["scratch_bytes"] else ""
    about = "at most about" if found["options"].get("compression") == "zstd" else "about"
    facts = {
        "items": _items(found) + (f"; {fresh:,} to convert" if fresh < count else ""),
        "read as": "; ".join(f"{kind} ({n:,})" for kind, n in list(found["read_as"].items())[:4]),
        "masks": found["masks"] and f"{found['masks']:,}",
        "paired": found["paired"] and f"{found['paired']:,}",
        "points": _amounts(found["points"]),
        "labels": found["labelled"] and f"{found['labelled']:,}: {some(found['label_classes'], 12) or 'numbers'}",
        "folds": f"{len(found['folds'])}, of {counted(found['groups'], 'group')}",
        "patch": dimensions(found["patch"]),
        "size": f"{format_bytes(found['source_bytes'])} -> {about} {format_bytes(found['expected_bytes'])}"
        f"{' more' if fresh < count else ''}{unpacking}; {format_bytes(found['free_bytes'])} free",
    }
    columns = ["id", "file", "shape", "spacing", "mask", "paired", "points", "label"]
    lines = [
        f"Dry run of {found['source']}: nothing was written",
        *aligned([fact for fact in facts.items() if fact[1]]),
        "",
        *_table(found["items"][:_ITEMS_FORECAST], columns, count),
        *([""] if found["notes"] or found["faults"] or found["refusal"] else []),
        *(f"Note: {note}" for note in found["notes"]),
        *(f"Bad input: {fault}" for fault in found["faults"]),
        *([f"The run would publish nothing: {found['refusal']}"] if found["refusal"] else []),
    ]
    return printable("\n".join(lines))


def verdict_text(verdict: Mapping[str, Any]) -> str:
    faults, items = verdict["faults"], verdict["damaged_items"]
    checked = f"{counted(verdict['parts'], 'part')}, {format_bytes(verdict['bytes'])}, version {verdict['version']}"
    lines = [
        f"{verdict['path']} is {'damaged' if faults else 'sound'} ({checked})",
        *([f"Damaged items: {some(items, ITEMS_LISTED)}"] if items else []),
        *(f"Fault: {fault}" for fault in faults[:ITEMS_LISTED]),
        *([f"and {len(faults) - ITEMS_LISTED:,} more; --json lists them"] if len(faults) > ITEMS_LISTED else []),
        *(f"Note: {note}" for note in verdict["notes"]),
    ]
    return printable("\n".join(lines))


def pruned_text(pruned: Mapping[str, Any]) -> str:
    removed = f"{counted(pruned['versions'], 'version')} and {counted(pruned['parts'], 'part')}"
    result = f"removed {removed}, which freed {format_bytes(pruned['freed_bytes'])}"
    title = f"{pruned['path']}: {result if pruned['versions'] or pruned['parts'] else 'nothing to remove'}"
    return printable("\n".join([title, *(f"Note: {note}" for note in pruned["notes"])]))


def _table(items: Sequence[Mapping[str, Any]], columns: Sequence[str], count: int) -> list[str]:
    def cell(value: Any) -> str:
        return "-" if value is None else dimensions(value) if isinstance(value, tuple | list) else str(value)

    used = [name for name in columns if any(item[name] is not None for item in items)]
    more = [f"  and {count - len(items):,} more; --json lists them"] if count > len(items) else []
    return aligned([used, *([cell(item[name]) for name in used] for item in items)]) + more


def _items(summary: Mapping[str, Any]) -> str:
    kind, shapes = "volume" if len(summary["patch"]) == 3 else "image", list(summary["shapes"])
    sizes = ", ".join(shapes[:2]) + (" and other sizes" if shapes[2:] else "")
    return f"{counted(summary['item_count'], kind)} of {sizes}, {counted(summary['channels'], 'channel')}"


def _amounts(counts: Mapping[str, int]) -> str:
    return some([f"{name} {count:,}" for name, count in counts.items()], 12)


def _facts(summary: Mapping[str, Any], extra: Sequence[tuple[str, str]] = ()) -> list[str]:
    before, after, dtypes, worst = (summary[name] for name in ("source_bytes", "stored_bytes", "dtypes", "worst_error"))
    kept = "".join(f", compression={kind}" for kind in summary["compression"] if kind != "none")
    patch, stride = dimensions(summary["patch"]), dimensions(summary["stride"])
    labels = {f"{name}:": count for name, count in summary["labels"].items()}
    facts = {
        "items": _items(summary),
        "spacing": some(list(summary["spacings"]), 2),
        "size": f"{format_bytes(before)} -> {format_bytes(after)} ({after / max(before, 1):.0%}){kept}",
        "dtype": ", ".join(f"{name} ({count:,})" if len(dtypes) > 1 else name for name, count in dtypes.items()),
        "worst error": f"{worst:.2g} std" if worst else "0 (exact)",
        "mask voxels": _amounts({f"{name}:": count for name, count in summary["mask_voxels"].items()}),
        "paired": summary["paired"] and f"{summary['paired']:,}",
        "points": _amounts(summary["points"]),
        "labels": _amounts(labels) or (summary["labelled"] and counted(summary["labelled"], "number")),
        "folds": f"{' + '.join(f'{n:,}' for n in summary['folds'].values())} in {counted(summary['groups'], 'group')}",
        "patch index": f"{summary['patches']:,} of {patch}, stride {stride}",
    }
    return aligned([*(fact for fact in facts.items() if fact[1]), *extra])


def _skipped(summary: Mapping[str, Any]) -> list[str]:
    causes = list(dict.fromkeys(one["cause"] for one in summary["skipped"]))
    more = ["Skipped: more; `patchwell info --json` lists all"] if len(causes) >= ITEMS_LISTED else []
    return [f"Skipped: {cause}" for cause in causes[:ITEMS_LISTED]] + more


def _spacing(item: Mapping[str, Any]) -> str:
    return spacing_text(item["spacing"] and Spacing(item["spacing"], item["spacing_unit"]))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
