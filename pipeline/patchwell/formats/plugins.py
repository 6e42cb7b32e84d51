"""The formats that installed packages add through the entry point group `patchwell.readers`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from patchwell.core.messages import counted, dimensions
from patchwell.core.units import ANGSTROMS, unit_named
from patchwell.formats.arrays.regions import Region, region_shape
from patchwell.formats.arrays.views import View
from patchwell.formats.header import Header, UnreadableError
from patchwell.formats.image_format import ImageFormat
from patchwell.fs.paths import Location

GROUP = "patchwell.readers"

_SUFFIX = re.compile(r"(\.[^./\\\s]+){1,2}")


@dataclass(frozen=True)
class Plugins:
    """What the installed plugins offer.

    Attributes:
        formats: Those that could be loaded.
        by_suffix: The format of each suffix. That of a suffix which several claim refuses every file.
        problems: What is wrong with any of them, for the user.
    """

    formats: list[ImageFormat]
    by_suffix: dict[str, ImageFormat]
    problems: list[str]


def load_plugins(built_in_format: Callable[[str], str | None]) -> Plugins:
    """Import every plugin. One that fails stops no other.

    Args:
        built_in_format: Names the built-in format of a file's name, if it has one. No plugin can take that over.
    """
    formats = []
    problems = []
    claims: dict[str, dict[str, ImageFormat]] = defaultdict(dict)
    for entry_point in sorted(metadata.entry_points(group=GROUP), key=_label):
        label = _label(entry_point)
        try:
            image_format = _load(entry_point)
        except (Exception, SystemExit) as error:  # Importing a package may do anything.
            problems.append(f"the plugin {label} can't be loaded ({type(error).__name__}: {error}); mend or remove it")
            continue
        formats.append(image_format)
        for suffix in image_format.all_suffixes:
            if owner := built_in_format(suffix):
                problems.append(f"the plugin {label} claims {suffix}, which Patchwell goes on reading as {owner}")
            else:
                claims[suffix][label] = image_format

    by_suffix = {}
    for suffix, claimants in claims.items():
        first, *others = claimants.values()
        if others:
            clash = f"the plugins {' and '.join(claimants)} each claim {suffix}; uninstall all but one"
            problems.append(clash)
            first = ImageFormat(first.name, (suffix,), partial(_refuse, clash))
        by_suffix[suffix] = first
    return Plugins(formats, by_suffix, problems)


def _label(entry_point: metadata.EntryPoint) -> str:
    return f"{entry_point.name} of {entry_point.dist.name}" if entry_point.dist else entry_point.name


def _load(entry_point: metadata.EntryPoint) -> ImageFormat:
    image_format = entry_point.load()
    if not isinstance(image_format, ImageFormat):
        raise TypeError(f"{entry_point.value} is no patchwell.readers.ImageFormat")
    if not all(map(_SUFFIX.fullmatch, image_format.all_suffixes)):
        raise ValueError("its suffixes must be a tuple such as ('.spi', '.spi.gz')")
    if image_format.shared_suffixes and not image_format.recognises:
        raise ValueError("`shared_suffixes` needs `recognises`")
    return replace(
        image_format,
        suffixes=tuple(suffix.lower() for suffix in image_format.suffixes),
        shared_suffixes=tuple(suffix.lower() for suffix in image_format.shared_suffixes),
        read_headers=partial(_read_checked, image_format, _label(entry_point)),
    )


def _refuse(cause: str, path: Location, key: str | None) -> NoReturn:
    raise UnreadableError(cause)


def _read_checked(image_format: ImageFormat, plugin: str, path: Location, key: str | None) -> list[Header]:
    headers = image_format.read_headers(path, key)
    if not isinstance(headers, list | tuple) or not headers or not all(isinstance(each, Header) for each in headers):
        raise UnreadableError(f"the plugin {plugin} must return a list of at least one Header for it")
    return [_checked(header, plugin) for header in headers]


def _checked(header: Header, plugin: str) -> Header:
    """Refuse a header that would be misread, and put its values in the types that the rest of Patchwell expects."""
    array = _PluginArray(header.array, plugin)
    ndim = len(array.shape)
    unit = unit_named(header.unit) if header.unit else None
    if header.unit and unit not in ANGSTROMS:
        raise UnreadableError(f"the plugin {plugin} gives the unit {header.unit!r}; use one of {' '.join(ANGSTROMS)}")
    if header.axes is not None and not re.fullmatch(f"[zyxcnt]{{{ndim}}}", header.axes):
        raise UnreadableError(f"the plugin {plugin} gives the axes {header.axes!r}; it needs {ndim} of z y x c n t")
    if len(header.steps) not in (0, ndim):
        raise UnreadableError(f"the plugin {plugin} gives {len(header.steps)} steps for {ndim} axes")
    if len(array.source_chunk) != ndim or min(array.source_chunk, default=1) < 1:
        raise UnreadableError(f"the plugin {plugin} gives a source_chunk of {array.source_chunk} for {ndim} axes")
    _check_channel_names(header, array.shape, plugin)
    steps = tuple(None if step is None else float(step) for step in header.steps)
    return replace(header, array=array, steps=steps, unit=unit, warnings=tuple(header.warnings))


def _check_channel_names(header: Header, shape: tuple[int, ...], plugin: str) -> None:
    count = len(header.traits.channel_names)
    if not count:
        return
    names = counted(count, "channel name")
    if header.axes is None:
        # The option `axes` may yet make channels of any axis, or of none.
        if count not in (1, *shape):
            raise UnreadableError(f"the plugin {plugin} gives {names}, and no axis of {dimensions(shape)} is that long")
        return
    channels = math.prod(length for axis, length in zip(header.axes, shape, strict=True) if axis == "c")
    if count != channels:
        raise UnreadableError(f"the plugin {plugin} gives {names} for {counted(channels, 'channel')}")


@dataclass(frozen=True, slots=True)
class _PluginArray(View):
    """A plugin's array. Values of another shape or type than it promised would otherwise be reshaped or cast."""

    plugin: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.inner.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.inner.dtype)

    @property
    def source_chunk(self) -> tuple[int, ...]:
        return tuple(map(int, self.inner.source_chunk))

    def read(self, region: Region) -> NDArray[Any]:
        values = np.asarray(self.inner.read(region))
        if values.shape != region_shape(region) or not np.can_cast(values.dtype, self.dtype, "equiv"):
            raise UnreadableError(
                f"the plugin {self.plugin} read {values.dtype} of shape {values.shape}, "
                f"where {self.dtype} of shape {region_shape(region)} was asked for"
            )
        # Later steps may work in place, and the plugin may have handed over its own memory.
        return values.astype(self.dtype)
