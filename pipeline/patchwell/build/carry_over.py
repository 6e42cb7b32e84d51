"""What a run keeps of the previous version although its source is gone, so that a lost mount loses no data."""

from pathlib import Path

from patchwell.build.inputs import Inputs
from patchwell.build.items import origin_of
from patchwell.errors import DatasetError
from patchwell.options import Options
from patchwell.sources.find import matches
from patchwell.store.versions import Version
from patchwell.wording import counted, some


def carry_over(
    previous: Version | None, source: Path, inputs: Inputs, options: Options
) -> tuple[list[str], list[str], list[str]]:
    """The ids to keep as they are stored: those whose source is gone, and those whose source is bad. Also notes."""
    if previous is None:
        return [], [], []
    images, faulty = inputs.sources["image"], {fault.name for fault in inputs.faults}
    absent = [(row, item) for row, item in enumerate(previous.ids) if item not in images]
    opened = {one.file.relative for one in images.values()} if absent else set()
    fingerprints = {origin_of(one, 0).fingerprint for one in images.values()} if absent else set()
    unreadable, missing, dropped = [], [], []
    for row, item in absent:
        file = previous.files[row]
        if not inputs.selection.takes(file) or matches(item, options.exclude) or file in inputs.passed_over:
            dropped.append(item)
        elif item in faulty or (faulty and file in inputs.tried and file not in opened):
            unreadable.append(item)
        # By its fingerprint, the same file may be there with another id, under another SOURCE.
        elif options.remove_missing or file in inputs.tried or _fingerprint(previous, row) in fingerprints:
            dropped.append(item)
        else:
            missing.append(item)

    notes = {
        f"SOURCE was {previous.source} before; items with the same id are replaced": previous.source != str(source),
        f"{counted(len(dropped), 'item')} dropped: {some(dropped)}": dropped,
        f"{counted(len(missing), 'item')} without a source kept as stored, whatever the options now say "
        f"(`remove_missing` drops them): {some(missing)}": missing,
    }
    return missing, unreadable, [note for note, cause in notes.items() if cause]


def _fingerprint(previous: Version, row: int) -> int | None:
    try:
        part, at = previous.images[row]
        return int(part.column("fingerprint")[at])
    except DatasetError:
        return None
