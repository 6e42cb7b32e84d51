"""From a caller's `normalize`, `percentiles` and `windows` to a `Normaliser`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from patchwell.core.arguments import only_for
from patchwell.core.arrays import Floats
from patchwell.core.messages import counted, shown
from patchwell.core.statistics import Moments
from patchwell.errors import OptionError
from patchwell.stream.normalisation.normaliser import Mode, Normaliser, are_ranges
from patchwell.stream.normalisation.voxel_figures import labelled_values
from patchwell.stream.selecting.selection import Selection

ModeName = Literal["auto", "item", "dataset", "percentile", "minmax", "ct", "nonzero", "imagenet"]
ChannelNormalisation = ModeName | Mapping[str, float | Sequence[float]] | None
Normalisation = ChannelNormalisation | Sequence[ChannelNormalisation]
Windows = Sequence[tuple[float, float]]

_DEFAULT_PERCENTILES = (0.5, 99.5)
_CT_PERCENTILES = (0.5, 99.5)
# Of red, green and blue, where white is 1.
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])
_WHITES = (1, 255)
# Cubic and sinc filters overshoot white.
_OVERSHOOT = 1.5
_OWN_FIGURES = "{'mean': m, 'std': s}"


def normaliser_for(
    selection: Selection, normalize: Normalisation, percentiles: tuple[float, float] | None, windows: Windows | None
) -> Normaliser:
    """Check a caller's arguments, and take the figures that they ask for. Raises `OptionError`."""
    given = _by_channel(normalize, selection.version.channels)
    only_for("normalize='percentile'", "percentile" in given, percentiles=percentiles)
    moments = selection.version.moments(selection.reference_rows)

    if windows is not None:
        if normalize not in ("auto", None):
            raise OptionError(f"`windows` takes the place of normalize={shown(normalize)}; give only one of them")
        ranges = _checked_ranges("windows", windows, example="[(-1000, 400), (-160, 240)]")
        return Normaliser("windows", ranges, moments.mean, moments.std)

    ranges = _checked_percentiles(_DEFAULT_PERCENTILES if percentiles is None else percentiles)
    mean = moments.mean.copy()
    std = moments.std.copy()
    for channel, entry in enumerate(given):
        if isinstance(entry, tuple):
            mean[channel], std[channel] = entry
    _warn_of_fractions(selection, given, moments)
    if colours := _channels_with("imagenet", given):
        white = _white(selection, moments.max[colours])
        mean[colours] = _IMAGENET_MEAN * white
        std[colours] = _IMAGENET_STD * white
    limits: list[tuple[float, float] | None] = [None] * len(given)
    if ct_channels := _channels_with("ct", given):
        labelled = labelled_values(selection)
        for channel in ct_channels:
            mean[channel], std[channel], limits[channel] = _ct_figures(selection, labelled[channel])

    modes = tuple(_mode_of(entry, selection, channel) for channel, entry in enumerate(given))
    mode = modes[0] if len(set(modes)) == 1 else modes
    normaliser = Normaliser(mode, ranges, mean, std, tuple(limits) if ct_channels else None)
    normaliser.measure_large_items(selection.version.images.take(selection.rows))
    return normaliser


def _by_channel(normalize: Any, channels: int) -> list[Any]:
    """Return each channel's mode: a name, None, or its mean and std."""
    if isinstance(normalize, Mapping):
        return _figures(normalize, channels)
    if not isinstance(normalize, list | tuple):
        return [_name(normalize)] * channels
    if len(normalize) != channels:
        raise OptionError(
            f"normalize={shown(normalize)}: a list has one mode for each channel, and the items have "
            f"{counted(channels, 'channel')}"
        )
    return [_figures(entry, 1)[0] if isinstance(entry, Mapping) else _name(entry) for entry in normalize]


def _name(given: Any) -> str | None:
    names = get_args(ModeName)
    if given is None or (isinstance(given, str) and given in names):
        return given
    raise OptionError(
        f"normalize={shown(given)}: expected {', '.join(map(repr, names))}, {_OWN_FIGURES} or None, or a list with "
        "one of them for each channel"
    )


def _figures(given: Mapping[Any, Any], channels: int) -> list[tuple[float, float]]:
    try:
        figures = np.array([np.broadcast_to(given[key], channels) for key in ("mean", "std")], np.float64)
    except (KeyError, OverflowError, TypeError, ValueError):
        figures = np.full((2, 1), np.nan)
    if len(given) != 2 or not np.isfinite(figures).all() or figures[1].min() <= 0:
        each = f"one number or {channels}" if channels > 1 else "one number"
        raise OptionError(f"normalize={shown(given)}: expected {_OWN_FIGURES}, each {each}, and the std above 0")
    return [(mean, std) for mean, std in figures.T.tolist()]


def _channels_with(name: str, given: list[Any]) -> list[int]:
    return [channel for channel, entry in enumerate(given) if entry == name]


def _mode_of(entry: Any, selection: Selection, channel: int) -> Mode:
    if entry == "imagenet" or isinstance(entry, tuple):
        return "fixed"
    if entry != "auto":
        return entry  # type: ignore[no-any-return]
    # Tomograms each have an arbitrary scale of their own, while a photo's brightness and CT's units mean something.
    if selection.ndim == 3 and not _is_calibrated(selection, channel):
        return "item"
    return "dataset"


def _is_calibrated(selection: Selection, channel: int) -> bool:
    """nnU-Net's dataset.json says which channels are CT, where not all are."""
    version = selection.version
    if version.calibrated or not (version.layout or "").startswith("nnU-Net"):
        return version.calibrated
    names = [name.casefold() for name in version.channel_names.of_item(version.ids[0]) or ()]
    return len(set(names)) > 1 and names[channel] == "ct"


def _warn_of_fractions(selection: Selection, given: list[Any], moments: Moments) -> None:
    """Published figures are mostly for values from 0 to 1, and nothing else would show that they don't fit."""
    for channel, entry in enumerate(given):
        if isinstance(entry, tuple) and min(entry) > 0 and max(entry) < 1 and moments.std[channel] > 2:
            selection.warn(
                f"the mean and std in `normalize` are in the source's units, where the values reach "
                f"{moments.max[channel]:g}; if they are for values from 0 to 1, multiply both by the value of white"
            )
            return


def _white(selection: Selection, greatest: Floats) -> int:
    """Return the value of white, given the greatest value of each channel that is to have ImageNet's figures."""
    root = selection.version.root
    if len(greatest) != len(_IMAGENET_MEAN):
        raise OptionError(
            f"{root}: normalize='imagenet' is for red, green and blue, not {counted(len(greatest), 'channel')}; "
            f"give {_OWN_FIGURES}"
        )
    for white in _WHITES:
        if greatest.max() <= white * _OVERSHOOT:
            return white
    raise OptionError(
        f"{root}: normalize='imagenet' is for values up to 1 or 255, and these reach {greatest.max():g}; "
        f"give {_OWN_FIGURES} in their units"
    )


def _ct_figures(selection: Selection, labelled: Any) -> tuple[float, float, tuple[float, float]]:
    """Return the mean, the std and the two values to clip at. As in nnU-Net, the first two are of unclipped values."""
    values = labelled[np.isfinite(labelled)].astype(np.float64)
    if not len(values):
        raise OptionError(f"{selection.version.root}: normalize='ct' needs labelled voxels, and all of them are NaN")
    mean = float(values.mean())
    std = float(values.std())
    low, high = np.percentile(values, _CT_PERCENTILES, overwrite_input=True).tolist()
    if low == high:
        raise OptionError(
            f"{selection.version.root}: normalize='ct' would clip every voxel to {low:g}, the value of nearly all "
            "labelled ones; choose another mode"
        )
    return mean, std, (low, high)


def _checked_ranges(name: str, given: Any, example: str) -> Floats:
    try:
        ranges = np.array(given, np.float64, ndmin=2)
    except (OverflowError, TypeError, ValueError):
        ranges = np.empty((0, 0))
    if not are_ranges(ranges):
        raise OptionError(f"{name}={shown(given)}: expected a low and then a higher end, as in {example}")
    return ranges


def _checked_percentiles(given: Any) -> Floats:
    ranges = _checked_ranges("percentiles", given, example="(0.5, 99.5)")
    # A high end of 1 or less is most likely a fraction that was meant as a percentage.
    if len(ranges) > 1 or ranges.min() < 0 or not 1 < ranges.max() <= 100:
        raise OptionError(f"percentiles={shown(given)}: expected two between 0 and 100, such as (0.5, 99.5)")
    return ranges
