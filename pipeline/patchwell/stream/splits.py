"""The two sides of a fold."""

import logging
from dataclasses import dataclass

import numpy as np

from patchwell.errors import OptionError
from patchwell.store.ragged import Integers
from patchwell.store.versions import Version
from patchwell.wording import counted, some


@dataclass(frozen=True, eq=False)
class Side:
    name: str
    # Normalising either side by these alone lets nothing of the validation items into training.
    training_rows: Integers


def split_rows(version: Version, rows: Integers, name: str, fold: int) -> tuple[Integers, Side]:
    numbers, folds = version.folding.numbers, version.folds[rows]
    if name not in ("train", "val"):
        raise OptionError(f"split({name!r}): expected 'train' or 'val'")
    if fold not in numbers:
        raise OptionError(
            f"{version.root}: there is no fold {fold!r}; the folds are {some(list(map(str, numbers)), 12)}"
        )
    held_out, groups = folds == fold, len(np.unique(version.groups[rows]))
    too_few = f"{counted(groups, 'group')} of items for {len(numbers)} folds" if groups < len(numbers) else None
    if held_out.all() or not held_out.any():
        cause = f"there are only {too_few}; lower `folds`, or change `group_by`" if too_few else "try another fold"
        raise OptionError(
            f"{version.root}: fold {fold} has {'all' if held_out.any() else 'none'} of the items: {cause}"
        )
    if too_few:
        logging.getLogger("patchwell").warning("%s: there are only %s, so some folds are empty", version.root, too_few)
    return rows[held_out == (name == "val")], Side(name, rows[~held_out])
