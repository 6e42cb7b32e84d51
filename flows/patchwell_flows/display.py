"""Results as the flows and the command show them.

Each text is made from the mapping that the same command prints with `--json`, so the two can't disagree.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from patchwell.core.messages import counted, dimensions, one_line, some
from patchwell.core.units import Spacing, format_bytes, spacing_text
from patchwell.errors import printable
from patchwell.report.facts import all_facts, amounts, facts, items_text, mask_classes_text, point_facts

if TYPE_CHECKING:
    from patchwell.conversion.publish import Outcome

# A run's report goes to the Prefect server, so it is bounded. `patchwell info --json` lists every item.
MOST_ITEMS_REPORTED = 1000
MOST_ITEMS_PRINTED = 20
_MOST_ITEMS_IN_DRY_RUN = 8
# The input of most pretrained classifiers.
_USUAL_IMAGE_SIDE = 224
# A larger picture is more likely a slide, which is streamed in patches.
_LONGEST_PHOTO_SIDE = 10_000


def run_report(outcome: "Outcome") -> dict[str, Any]:
    """Return the result of a run as plain values, which are the same from the flow and from the command."""
    from patchwell.report.summary import summarise  # `--help` imports this module, and must not wait for the store.

    return {
        **asdict(summarise(outcome.version, MOST_ITEMS_REPORTED)),
        "converted": outcome.converted,
        "published": outcome.published,
        "notes": list(outcome.notes),
        "waiting": list(outcome.waiting[:MOST_ITEMS_REPORTED]),
    }


def run_summary(report: Mapping[str, Any], output: str) -> list[str]:
    """Return lines that say what a run did, and what the dataset now holds."""
    converted = report["converted"]
    reused = report["item_count"] - converted
    if not report["published"]:
        title = f"{output} is up to date"
    elif reused > 0:
        title = f"Prepared {output} ({converted:,} converted, {reused:,} reused)"
    else:
        title = f"Prepared {output}"
    return [title, *aligned(facts(report).items()), *_note_lines(report), *_skipped_lines(report)]


def prepared_text(report: Mapping[str, Any], output: str) -> str:
    """Return what `patchwell prepare` prints: the run's summary, and code that streams from the dataset."""
    method, arguments = _suggested_call(report)
    path_literal = f'"{output}"' if re.fullmatch(r"[\w ./~-]+", output) else repr(output)
    lines = [
        *run_summary(report, output),
        "",
        "Stream it:",
        "",
        "    import patchwell as pw",
        "",
        f"    {method} = pw.open({path_literal}).{method}({arguments})",
        f"    for batch in {method}.batches(16):",
        '        print(batch["image"].shape)',
    ]
    return _joined(lines)


def _suggested_call(report: Mapping[str, Any]) -> tuple[str, str]:
    """Return the method that suits a dataset, and its arguments: `images` for labelled photos, or else `patches`."""
    patch = report["patch"]
    size = str(patch[0] if len(set(patch)) == 1 else tuple(patch))
    if any(report["points"].values()) or any(report["mask_voxels"].values()):
        return "patches", f'{size}, sampler="balanced"'
    if len(patch) == 2 and report["labelled"] and not report["paired"]:
        longest_side = max(float(side) for shape in report["shapes"] for side in shape.split("×"))
        if longest_side <= _LONGEST_PHOTO_SIDE:
            return "images", str(int(min(longest_side, _USUAL_IMAGE_SIDE)))
    return "patches", size


def info_text(summary: Mapping[str, Any]) -> str:
    """Return what `patchwell info` prints: facts about the dataset, and a table of its first items."""
    columns = ["id", "shape", "spacing", "dtype", "error", "points", "label", "fold", "path", "row"]
    rows = [_info_row(item) for item in summary["items"]]
    lines = [
        summary["path"],
        *aligned(all_facts(summary).items()),
        *_skipped_lines(summary),
        "",
        *_item_table(rows, columns, summary["item_count"]),
    ]
    return _joined(lines)


def _info_row(item: Mapping[str, Any]) -> dict[str, Any]:
    spacing = Spacing(item["spacing"], item["spacing_unit"]) if item["spacing"] else None
    return {
        **item,
        "spacing": spacing_text(spacing),
        "error": f"{item['error']:.2g}",
        "path": item["zarr_path"],
        "row": item["zarr_row"],
    }


def dry_run_text(preview: Mapping[str, Any]) -> str:
    """Return what `patchwell prepare --dry-run` prints: what was found, its first items, and any problems."""
    columns = ["id", "file", "shape", "spacing", "mask", "paired", "points", "label"]
    lines = [
        f"Dry run of {preview['source']}: nothing was written",
        *aligned(_dry_run_facts(preview).items()),
        "",
        *_item_table(preview["items"][:_MOST_ITEMS_IN_DRY_RUN], columns, preview["item_count"]),
    ]
    problems = _note_lines(preview)
    problems += [f"Bad input: {fault}" for fault in preview["faults"]]
    if preview["refusal"]:
        problems.append(f"The run would publish nothing: {preview['refusal']}")
    if problems:
        lines += ["", *problems]
    return _joined(lines)


def _dry_run_facts(preview: Mapping[str, Any]) -> dict[str, str]:
    is_update = preview["to_convert"] < preview["item_count"]
    found = {"items": items_text(preview)}
    if is_update:
        found["items"] += f"; {preview['to_convert']:,} to convert"
    if preview["read_as"]:
        readings = [f"{reading} ({count:,})" for reading, count in preview["read_as"].items()]
        found["read as"] = "; ".join(readings[:4])
    if preview["masks"]:
        found["masks"] = f"{preview['masks']:,}"
    if preview["mask_classes"]:
        found["masks"] += f", for {mask_classes_text(preview['masks'], preview['mask_classes'])}"
    if preview["with_regions"]:
        found["annotated"] = f"a region of {counted(preview['with_regions'], 'item')}"
    if preview["paired"]:
        found["paired"] = f"{preview['paired']:,}"
    if preview["points"]:
        found["points"] = amounts(preview["points"])
    found |= point_facts(preview)
    if preview["labelled"]:
        classes = some(preview["label_classes"] or preview["label_vector"], 12) or "numbers"
        found["labels"] = f"{preview['labelled']:,}: {classes}"
        if preview["label_vector"]:
            found["labels"] += " (several an item)"
    if preview["columns"]:
        found["columns"] = some(preview["columns"], 12)
    found["folds"] = f"{len(preview['folds'])}, of {counted(preview['groups'], 'group')}"
    found["patch"] = dimensions(preview["patch"])
    found["size"] = _expected_size(preview, is_update)
    return found


def _expected_size(preview: Mapping[str, Any], is_update: bool) -> str:
    about = "at most about" if preview["options"].get("compression") == "zstd" else "about"
    text = f"{format_bytes(preview['source_bytes'])} -> {about} {format_bytes(preview['expected_bytes'])}"
    if is_update:
        text += " more"
    if preview["scratch_bytes"]:
        text += f", and {format_bytes(preview['scratch_bytes'])} while unpacking"
    if preview["free_bytes"] is not None:
        text += f"; {format_bytes(preview['free_bytes'])} free"
    return text


def verdict_text(verdict: Mapping[str, Any]) -> str:
    """Return what `patchwell verify` prints."""
    faults = verdict["faults"]
    condition = "damaged" if faults else "sound"
    checked = f"{counted(verdict['parts'], 'part')}, {format_bytes(verdict['bytes'])}, version {verdict['version']}"
    lines = [f"{verdict['path']} is {condition} ({checked})"]
    if verdict["damaged_items"]:
        lines.append(f"Damaged items: {some(verdict['damaged_items'], MOST_ITEMS_PRINTED)}")
    lines += [f"Fault: {fault}" for fault in faults[:MOST_ITEMS_PRINTED]]
    if len(faults) > MOST_ITEMS_PRINTED:
        lines.append(f"and {len(faults) - MOST_ITEMS_PRINTED:,} more; --json lists them")
    lines += _note_lines(verdict)
    return _joined(lines)


def report_text(file: str, findings: Sequence[str]) -> str:
    """Return what `patchwell report` prints, given the titles of the findings."""
    lines = [f"Wrote {file}, with {counted(len(findings), 'finding')}"]
    lines += [f"  {title}" for title in findings]
    return _joined(lines)


def pruned_text(pruned: Mapping[str, Any]) -> str:
    """Return what `patchwell prune` prints."""
    if pruned["versions"] or pruned["parts"]:
        removed = f"{counted(pruned['versions'], 'version')} and {counted(pruned['parts'], 'part')}"
        result = f"removed {removed}, which freed {format_bytes(pruned['freed_bytes'])}"
    else:
        result = "nothing to remove"
    return _joined([f"{pruned['path']}: {result}", *_note_lines(pruned)])


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return rows of cells as indented lines whose columns line up."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = "  ".join(map(str.ljust, row, widths))
        lines.append(f"  {padded}".rstrip())
    return lines


def _item_table(items: Sequence[Mapping[str, Any]], columns: Sequence[str], item_count: int) -> list[str]:
    """Tabulate the first few of `item_count` items, without the columns that are empty for all of them."""
    used_columns = [column for column in columns if any(item[column] is not None for item in items)]
    rows = [[_cell(item[column]) for column in used_columns] for item in items]
    lines = aligned([used_columns, *rows])
    if item_count > len(items):
        lines.append(f"  and {item_count - len(items):,} more; --json lists them")
    return lines


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, tuple | list):
        return dimensions(value)
    return str(value)


def _note_lines(result: Mapping[str, Any]) -> list[str]:
    return [f"Note: {note}" for note in result["notes"]]


def _skipped_lines(summary: Mapping[str, Any]) -> list[str]:
    causes = list(dict.fromkeys(skipped["cause"] for skipped in summary["skipped"]))
    lines = [f"Skipped: {cause}" for cause in causes[:MOST_ITEMS_PRINTED]]
    if len(causes) >= MOST_ITEMS_PRINTED:
        lines.append("Skipped: more; `patchwell info --json` lists all")
    return lines


def _joined(lines: Iterable[str]) -> str:
    return printable("\n".join(lines))
