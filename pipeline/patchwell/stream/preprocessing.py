"""The record of all that turns raw files into samples, in a form that ships with a model."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from patchwell.core.limits import CHANNELS
from patchwell.core.units import ANGSTROMS, Length
from patchwell.errors import OptionError
from patchwell.fs.failures import reaching
from patchwell.fs.paths import StrPath, absolute_path
from patchwell.fs.text import read_text
from patchwell.store.parts.item_record import UNITS
from patchwell.stream.normalisation.normaliser import MODES, Mode, Normaliser, are_ranges
from patchwell.stream.selecting.selection import Selection

# These options of `prepare` change the values. The others in `reading` only say how a file is to be read.
SHAPING = ("resample", "resize", "keep_aspect", "interpolation", "orient", "crop", "clip")

_FORMAT_KEY = "patchwell_preprocessing"
_FORMAT = 1
# A release must refuse a file that it can't follow, and not predict on other values than the model was trained on.
_NEWER_FORMAT = 2
_FORMAT_1_MODES = ("item", "dataset", "percentile", "minmax", "windows", None)
_FORMAT_1_OPTIONS = {"axes", "key", "spacing", "resample", "resize", "clip"}
# A file may lack these, since the first release didn't write them.
_LATER_FIELDS = {
    *("spacing", "limits", "context", "resized_crop"),
    *("voxel_size", "voxel_size_range", "voxel_unit", "has_transform", "channel_names"),
}


@dataclass(frozen=True)
class Preprocessing:
    """Everything that turned raw files into a model's training samples.

    `Patches.preprocessing` and `Bags.preprocessing` give one. Save it beside the model's weights, and pass it to
    `scan` or `predict` as `like`, so that new data is treated in the same way.

    Attributes:
        ndim: 2 for images, or 3 for volumes.
        channels: The number of channels of an item.
        size: The size of a patch. It is None for whole items of several shapes.
        reading: The options of `prepare` that say how files are read, made alike and clipped.
        normalize: "item", "dataset", "percentile", "minmax", "windows", "ct" or "nonzero"; "fixed" for "imagenet" or a
            given mean and std; or None for no normalisation. It is a tuple if the channels differ.
        ranges: The two ends of each window, or else the two percentiles.
        mean: The training items' mean for each channel. For "ct" it is that of their labelled voxels, and for "fixed"
            the one that was given.
        std: The std that goes with it.
        classes: The names of the classes of masks and points, by id.
        label_classes: The names of the classes of whole items, by id.
        radii: The radius of each class of points, with its unit.
        stride: The distance between the patches of a bag. It is None unless the samples were bags.
        min_foreground: The fraction of foreground that a bag's patches had to have, if one was given.
        spacing: The voxel size that the patches were served at, if one was given.
        limits: If a channel's mode is "ct", the two values at which each channel is clipped, or None for it.
        context: For `slices`, the neighbours that each had on either side. `size` is then one plane deep.
        resized_crop: If `images` resized crops to fill its samples, the largest fraction of an item that they took.
        voxel_size: The training items' median voxel size along each axis, if any is known.
        voxel_size_range: Their least sizes, and their greatest.
        voxel_unit: The unit of those sizes.
        has_transform: Whether the samples went through a `transform`, which can't be saved.
        channel_names: What most training items call their channels, if they have names.

    Example:
        >>> patches.preprocessing.save("model.json")
        >>> items = pw.scan("new/", like="model.json")
    """

    ndim: int
    channels: int
    size: tuple[int, ...] | None
    reading: dict[str, Any]
    normalize: Mode | tuple[Mode, ...]
    ranges: tuple[tuple[float, ...], ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: tuple[str, ...]
    label_classes: tuple[str, ...]
    radii: dict[str, str]
    stride: tuple[int, ...] | None = None
    min_foreground: float | None = None
    spacing: str | None = None
    limits: tuple[tuple[float, float] | None, ...] | None = None
    context: int | None = None
    resized_crop: float | None = None
    # These describe the training data. A file that lacks them still equals the preprocessing that it was saved from.
    voxel_size: tuple[float, ...] | None = field(default=None, compare=False)
    voxel_size_range: tuple[tuple[float, ...], ...] | None = field(default=None, compare=False)
    voxel_unit: str | None = field(default=None, compare=False)
    has_transform: bool = field(default=False, compare=False)
    channel_names: tuple[str, ...] | None = field(default=None, compare=False)

    @property
    def radius_lengths(self) -> dict[str, Length]:
        """The `radii` as numbers: each has a `size` and a `unit`."""
        return {name: Length.parse(radius) for name, radius in self.radii.items()}

    def save(self, path: StrPath) -> None:
        """Write it as JSON.

        Args:
            path: The local file to write. One that exists is replaced.

        Raises:
            OptionError: The file can't be written.
        """
        file = absolute_path(path)
        options = {name for name, value in self.reading.items() if value}
        is_served_otherwise = self.spacing or self.resized_crop or self.context is not None
        is_newer = is_served_otherwise or self.normalize not in _FORMAT_1_MODES or options - _FORMAT_1_OPTIONS
        saved = {_FORMAT_KEY: _NEWER_FORMAT if is_newer else _FORMAT, **asdict(self)}
        with reaching(file, "written", OptionError):
            file.write_text(json.dumps(saved, indent=1) + "\n")

    @classmethod
    def load(cls, path: StrPath) -> "Preprocessing":
        """Read what `save` wrote.

        Args:
            path: The local JSON file.

        Returns:
            A preprocessing that equals the one that was saved.

        Raises:
            OptionError: The file can't be read, wasn't written by `save`, or needs a newer Patchwell.
        """
        file = absolute_path(path)
        text = read_text(file, OptionError)
        try:
            saved = json.loads(text)
            saved_format = saved[_FORMAT_KEY]
            if saved_format not in (_FORMAT, _NEWER_FORMAT):
                raise ValueError(f"its format is {saved_format}, which this Patchwell can't read; upgrade Patchwell")
            names = [known.name for known in fields(cls) if known.name in saved or known.name not in _LATER_FIELDS]
            loaded = cls(**{name: _as_tuples(saved[name]) for name in names})
            _check(loaded)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise OptionError(f"{file}: it is not as `preprocessing.save` writes it ({cause})") from None
        return loaded


def _check(loaded: Preprocessing) -> None:
    """Raise `ValueError` for the first field of a loaded file that can't be right."""
    mean = np.array(loaded.mean, np.float64)
    std = np.array(loaded.std, np.float64)
    has_every_channel = mean.shape == std.shape == (loaded.channels,)
    names = loaded.channel_names
    crop = loaded.resized_crop
    is_sound = {
        "ndim": loaded.ndim in (2, 3),
        "normalize": _has_sound_modes(loaded),
        "mean or std": has_every_channel and np.isfinite(mean + std).all() and std.min() >= 0,
        "ranges": are_ranges(np.array(loaded.ranges, np.float64)),
        "reading": isinstance(loaded.reading, dict),
        "spacing": isinstance(loaded.spacing, str | None),
        "context": loaded.context is None or (isinstance(loaded.context, int) and 0 <= loaded.context < CHANNELS),
        "resized_crop": crop is None or (isinstance(crop, int | float) and 0 < crop <= 1),
        "voxel size": _has_sound_voxel_size(loaded),
        "channel_names": names is None or (isinstance(names, tuple) and list(map(type, names)) == [str] * len(mean)),
    }
    for name, sound in is_sound.items():
        if not sound:
            raise ValueError(f"its {name} makes no sense")


def _has_sound_modes(loaded: Preprocessing) -> bool:
    """Whether each channel has a known mode, and limits just where that is "ct"."""
    modes = loaded.normalize
    if not isinstance(modes, tuple):
        modes = (modes,) * len(loaded.mean)
    elif "windows" in modes:
        return False
    limits = loaded.limits or (None,) * len(modes)
    if not len(modes) == len(limits) == loaded.channels:
        return False
    return all(
        are_ranges(np.array([ends], np.float64)) if mode == "ct" else mode in MODES and ends is None
        for mode, ends in zip(modes, limits, strict=True)
    )


def _has_sound_voxel_size(loaded: Preprocessing) -> bool:
    if loaded.voxel_size_range is None:
        return True
    sizes = np.array([loaded.voxel_size, *loaded.voxel_size_range])
    return bool(sizes.shape == (3, loaded.ndim) and (sizes > 0).all() and loaded.voxel_unit in ANGSTROMS)


def _as_tuples(value: Any) -> Any:
    """Turn nested lists into nested tuples, and leave anything else as it is."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def preprocessing_of(selection: Selection, size: tuple[int, ...] | None, normaliser: Normaliser) -> Preprocessing:
    """Record how patches of this size are made from these items."""
    version = selection.version
    return Preprocessing(
        ndim=selection.ndim,
        channels=version.channels,
        size=size,
        reading=dict(version.reading),
        normalize=normaliser.mode,
        ranges=_as_tuples(normaliser.ranges.tolist()),
        mean=_as_tuples(normaliser.mean.tolist()),
        std=_as_tuples(normaliser.std.tolist()),
        classes=version.classes,
        label_classes=version.label_classes,
        radii=dict(version.radii),
        spacing=selection.respacing.spacing if selection.respacing else None,
        limits=normaliser.limits,
        context=selection.context,
        channel_names=version.channel_names.usual,
    )


def with_voxel_size(preprocessing: Preprocessing, selection: Selection) -> Preprocessing:
    """Add the training items' voxel size. It is a step of its own, since it reads the record of every part."""
    images = selection.version.images.take(selection.reference_rows)
    in_angstroms = images.spacings
    is_known = np.asarray(in_angstroms.all(axis=1))
    if not is_known.any():
        return preprocessing
    unit = UNITS[np.bincount(images.unit_codes[is_known]).argmax()]
    assert unit is not None
    figures = np.percentile(in_angstroms[is_known] / ANGSTROMS[unit], [50, 0, 100], axis=0)
    # Headers hold float32, so further digits would be noise.
    median, least, greatest = (tuple(float(f"{size:.7g}") for size in sizes) for sizes in figures)
    return replace(preprocessing, voxel_size=median, voxel_size_range=(least, greatest), voxel_unit=unit)


def normaliser_of(preprocessing: Preprocessing) -> Normaliser:
    """Make the normaliser that a preprocessing was recorded from."""
    return Normaliser(
        mode=preprocessing.normalize,
        ranges=np.array(preprocessing.ranges, np.float64),
        mean=np.array(preprocessing.mean, np.float64),
        std=np.array(preprocessing.std, np.float64),
        limits=preprocessing.limits,
    )


def preprocessing_from(like: Any) -> Preprocessing:
    """Resolve a caller's `like`: a preprocessing, its file, or patches or bags. Raises `OptionError`."""
    preprocessing = getattr(like, "preprocessing", like)
    if isinstance(preprocessing, Preprocessing):
        return preprocessing
    if not isinstance(like, str) and not hasattr(like, "__fspath__"):
        raise OptionError(f"like: expected patches, bags, their preprocessing or its file, not {type(like).__name__}")
    return Preprocessing.load(like)
