"""What a run keeps of the previous version although its source is gone, so that a lost mount loses no data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from patchwell.errors import DatasetError
from patchwell.labels.matching import Labels
from patchwell.options import Options
from patchwell.sources.find import is_selected
from patchwell.sources.source import Source
from patchwell.store.parts import Part, intact_part
from patchwell.store.versions import Version
from patchwell.wording import counted, some


@dataclass(frozen=True)
class CarriedOver:
    parts: dict[str, Part] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    # All the stored classes, and the kept items' points.
    labels: Labels = field(default_factory=Labels)
    notes: list[str] = field(default_factory=list)


def carry_over(previous: Version | None, source: Path, sources: Mapping[str, Source], options: Options) -> CarriedOver:
    if previous is None:
        return CarriedOver()
    present = {one.file.relative for one in sources.values()}
    fingerprints = {one.fingerprint for one in sources.values()}
    parts, files, points, dropped = {}, {}, {}, []
    for row, (item, file, name) in enumerate(zip(previous.ids, previous.files, previous.parts, strict=True)):
        if item in sources:
            continue
        if options.remove_missing or file in present or not is_selected(file, options.include, options.exclude):
            dropped.append(item)
            continue
        part = intact_part(previous.root, name)
        if part is None:
            raise DatasetError(
                f"{previous.root}: {item} is damaged and its source {file} is gone; "
                "put the source back, or pass `remove_missing`"
            )
        if part.recipe["fingerprint"] in fingerprints:  # The same file, with another id under another SOURCE.
            dropped.append(item)
            continue
        parts[item], files[item] = part, file
        if (stored := previous.points(row)) is not None:
            points[item] = stored

    notes = {
        f"SOURCE was {previous.source} before; items with the same id are replaced": previous.source != str(source),
        f"{counted(len(dropped), 'item')} dropped: {some(dropped)}": dropped,
        f"{counted(len(parts), 'item')} without a source kept as stored, whatever the options now say "
        f"(`remove_missing` drops them): {some(list(parts))}": parts,
    }
    return CarriedOver(parts, files, Labels(previous.classes, points), [note for note, cause in notes.items() if cause])
