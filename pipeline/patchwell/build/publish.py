"""Stage 4: write the version's tables and make it the current one."""

from collections.abc import Mapping
from dataclasses import dataclass

from patchwell.build.plan import Plan
from patchwell.store.parts import Part
from patchwell.store.patch_index import ItemIndex
from patchwell.store.versions import Entry, Version, publish_version
from patchwell.wording import grouped_notes


@dataclass(frozen=True)
class Outcome:
    version: Version
    converted: int
    # False if the dataset was already up to date.
    published: bool
    notes: tuple[str, ...]


def publish(plan: Plan, parts: Mapping[str, Part], indices: Mapping[str, ItemIndex]) -> Outcome:
    """The caller holds the dataset's lock."""
    labels = plan.labels
    entries = [
        Entry(item, file, parts[item], labels.points.get(item), indices[item]) for item, file in plan.files.items()
    ]
    # Inherited, one clean-up would have every later run drop items whenever a mount is lost.
    options = plan.options.model_dump(mode="json", exclude_defaults=True, exclude={"remove_missing"})
    version = publish_version(plan.output, plan.previous, str(plan.source), options, labels.classes, plan.grid, entries)
    notes = (*plan.notes, *grouped_notes((entry.id, entry.part.notes) for entry in entries))
    return Outcome(version, len(plan.jobs), version is not plan.previous, notes)
