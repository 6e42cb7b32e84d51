"""Freeing the space of replaced versions without a run."""

from patchwell.options import parse_options
from patchwell.paths import StrPath, located
from patchwell.store.pruning import Pruned, prune_dataset
from patchwell.store.root import sole_writer
from patchwell.store.versions import Version
from patchwell.units import parse_seconds

__all__ = ["Pruned", "prune"]


def prune(path: StrPath, keep: str | None = None) -> Pruned:
    """`keep` is a time such as `7d`, by default the dataset's own. Raises `OptionError` or `DatasetError`."""
    current = Version(located(path).resolve())
    options = parse_options({"keep": current.options.get("keep") if keep is None else keep})
    with sole_writer(current.root, current.name):
        return prune_dataset(current, parse_seconds(options.keep), spare_unpublished=True)
