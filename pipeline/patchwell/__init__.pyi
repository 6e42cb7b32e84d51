from .api import open, prepare, prune, verify
from .config.options import Options
from .core.space.points import Points
from .core.statistics import Stats
from .core.units import Length
from .errors import DatasetError, MissingItemError, OptionError, PatchwellError, SourceError
from .inference.export import export
from .inference.points.finding import find_points
from .inference.points.scoring import PointScores, score_points
from .inference.points.writing import write_points
from .inference.run_lengths import rle
from .inference.scan import Scan, scan
from .inference.scanned_item import ScannedItem
from .inference.sliding_window import predict
from .reader.verification import Verdict
from .report.figures.drawing import Drawing
from .store.pruning import Pruned
from .stream.augmentation.options import Augment
from .stream.bags import Bag, Bags
from .stream.batching.mixture import mix
from .stream.dataset import Dataset
from .stream.items.item import Item
from .stream.patches import Patches
from .stream.preprocessing import Preprocessing

__all__ = [
    "Augment",
    "Bag",
    "Bags",
    "Dataset",
    "DatasetError",
    "Drawing",
    "Item",
    "Length",
    "MissingItemError",
    "OptionError",
    "Options",
    "Patches",
    "PatchwellError",
    "PointScores",
    "Points",
    "Preprocessing",
    "Pruned",
    "Scan",
    "ScannedItem",
    "SourceError",
    "Stats",
    "Verdict",
    "export",
    "find_points",
    "mix",
    "open",
    "predict",
    "prepare",
    "prune",
    "rle",
    "scan",
    "score_points",
    "verify",
    "write_points",
]
