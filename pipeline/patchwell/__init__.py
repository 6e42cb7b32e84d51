"""Turn tomograms and images into a zarr dataset that any trainer can stream."""

from importlib import import_module
from typing import TYPE_CHECKING

from patchwell.errors import DatasetError, MissingItemError, OptionError, PatchwellError, SourceError

if TYPE_CHECKING:
    from patchwell.api import open, prepare
    from patchwell.options import Options
    from patchwell.points import Points
    from patchwell.showing.drawing import Drawing
    from patchwell.stats import Stats
    from patchwell.stream.augmenting import Augment
    from patchwell.stream.bags import Bag, Bags
    from patchwell.stream.dataset import Dataset
    from patchwell.stream.item import Item
    from patchwell.stream.patches import Patches
    from patchwell.stream.preprocessing import Preprocessing
    from patchwell.tools.predict import predict
    from patchwell.tools.scan import Scan, scan
    from patchwell.tools.scanned_item import ScannedItem

__all__ = [
    "Augment",
    "Bag",
    "Bags",
    "Dataset",
    "DatasetError",
    "Drawing",
    "Item",
    "MissingItemError",
    "OptionError",
    "Options",
    "Patches",
    "PatchwellError",
    "Points",
    "Preprocessing",
    "Scan",
    "ScannedItem",
    "SourceError",
    "Stats",
    "open",
    "predict",
    "prepare",
    "scan",
]

# Loaded on first use, so that `patchwell --help` doesn't wait for numba.
_HOMES = {
    "Augment": "stream.augmenting",
    "Bag": "stream.bags",
    "Bags": "stream.bags",
    "Dataset": "stream.dataset",
    "Drawing": "showing.drawing",
    "Item": "stream.item",
    "Options": "options",
    "Patches": "stream.patches",
    "Points": "points",
    "Preprocessing": "stream.preprocessing",
    "Scan": "tools.scan",
    "ScannedItem": "tools.scanned_item",
    "Stats": "stats",
    "open": "api",
    "predict": "tools.predict",
    "prepare": "api",
    "scan": "tools.scan",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'patchwell' has no attribute {name!r}")
        return getattr(import_module(f"patchwell.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
