"""Finding the item that a name in a label file refers to."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from patchwell.sources.formats import without_suffix


def _steps(name: str) -> list[str]:
    # macOS stores accents as separate characters, and Windows paths have backslashes.
    folded = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return [step for step in folded.split("/") if step not in ("", ".")] or [""]


class ItemNames:
    """A name may be an id, a file's name or path, or a folder in an id, in any letter case."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._steps = {item: _steps(item) for item in ids}
        self._with_step: defaultdict[str, list[str]] = defaultdict(list)
        for item, steps in self._steps.items():
            for step in set(steps):
                self._with_step[step].append(item)

    def matches(self, name: str) -> list[str]:
        """The ids that fit best: none, one, or several if the name is ambiguous."""
        steps = _steps(without_suffix(name))
        return self.by_ending(name) or (self._with_step.get(steps[0], []) if len(steps) == 1 else [])

    def by_ending(self, name: str) -> list[str]:
        """The ids that end with the name, or that it ends with."""
        bare = without_suffix(name)
        for exact in (name, bare):
            if exact in self._steps:
                return [exact]
        steps = _steps(bare)
        return [
            item
            for item in self._with_step.get(steps[-1], [])
            if all(ours == theirs for ours, theirs in zip(self._steps[item][::-1], steps[::-1], strict=False))
        ]
