"""nnU-Net's raw datasets, and those of the Medical Segmentation Decathlon.

nnU-Net keeps a file for each channel, or one for a colour picture. The Decathlon keeps channels along a fourth axis.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from patchwell.core.diagnostics import Diagnostics, InputError
from patchwell.core.messages import natural_order
from patchwell.core.units import Spacing
from patchwell.errors import SourceError
from patchwell.formats.header import Header, long_axis_count, shared, stated_names
from patchwell.formats.picture import Picture
from patchwell.formats.registry import format_name, format_suffix, read_headers, without_suffix
from patchwell.fs.failures import reaching, unless_passing
from patchwell.fs.files import entries
from patchwell.fs.paths import Location, is_local
from patchwell.fs.text import read_text
from patchwell.sources.downloads.cases import Case, Download
from patchwell.sources.searching.settling import Settling
from patchwell.sources.source import Source

NAME = "nnU-Net"
LISTED_NAME = "nnU-Net list"
DESCRIPTION_FILE = "dataset.json"

_CHANNEL_NUMBER = re.compile(r"_[0-9]{4}$")
# So many files are tried for one whose header can be read.
_MOST_TRIED = 8
_MOST_LISTING_BYTES = 64_000_000
_SPACING_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Description:
    """What a dataset.json says."""

    path: Location
    channel_count: int
    channel_names: tuple[str, ...]
    file_ending: str
    # Its `dataset` key, which lists the files of each case.
    cases: Any

    @classmethod
    def read(cls, path: Location) -> "Description":
        """Raises `SourceError` if the file is malformed."""
        content = _read_object(path)
        channels = content.get("channel_names") or content.get("modality") or ()
        if not isinstance(channels, Sized):
            raise SourceError(f"{path}: its `channel_names` must list the channels")
        names: tuple[str, ...] = ()
        if isinstance(channels, dict):
            names = stated_names([channels[number] for number in sorted(channels, key=natural_order)])
        return cls(path, len(channels), names, str(content.get("file_ending")).lower(), content.get("dataset"))

    def options_for(self, images: Location) -> dict[str, Any]:
        """Return the `axes` that the files of this folder need, if any."""
        with reaching(images, "listed"):
            names = sorted(name for name in entries(images) if format_suffix(name) and not name.startswith("."))
        has_channel_files = any(without_suffix(name).endswith("_0001") for name in names)
        is_numbered = all(_CHANNEL_NUMBER.search(without_suffix(name)) for name in names)
        return self._axes_option((images / name for name in names), has_channel_files and is_numbered)

    def listed(self) -> Download | None:
        """Return the cases of the `dataset` key, unless they are just where nnU-Net would look without it."""
        if not isinstance(self.cases, dict) or not self.cases or not self.channel_count:
            return None
        cases = [self._case(name, entry) for name, entry in self.cases.items()]
        if all(map(_is_in_usual_place, cases)):
            return None
        first_files = (self.path.parent / case.images[0] for case in cases)
        options = self._axes_option(first_files, has_channel_files=len(cases[0].images) > 1)
        if any(case.masks for case in cases):
            options |= {"masks": str(self.path), "classes": str(self.path)}
        return Download(LISTED_NAME, cases, options, is_rearranged=False, is_listed=True)

    def _case(self, name: str, entry: Any) -> Case:
        images = entry.get("images") if isinstance(entry, dict) else None
        if not (isinstance(images, list) and images and all(isinstance(image, str) for image in images)):
            raise SourceError(f"{self.path}: case {name!r} of its `dataset` must have a list of `images`")
        masks = {self._relative(str(entry["label"])): ""} if entry.get("label") else {}
        return Case([self._relative(image) for image in images], masks, id=name)

    def _relative(self, listed: str) -> str:
        """Return a listed path as one from the dataset's folder. On a disk it may be absolute, and use variables."""
        root = self.path.parent
        if not is_local(root):
            return listed.removeprefix("./")
        path = os.path.normpath(root.absolute() / os.path.expandvars(listed))
        if Path(path).drive.lower() != root.absolute().drive.lower():
            raise SourceError(f"{self.path}: it lists {path}, which is on another drive; move the file to this one")
        relative = os.path.relpath(path, root)
        if relative.startswith(os.pardir):  # The way up leads from where the folder really is.
            relative = os.path.relpath(path, os.path.realpath(root))
        return relative.replace(os.sep, "/")

    def _axes_option(self, files: Iterable[Location], has_channel_files: bool) -> dict[str, Any]:
        for path in islice(files, _MOST_TRIED):
            with unless_passing(SourceError):
                axes = self._axes(path, read_headers(path, None)[0], has_channel_files)
                return {"axes": axes} if axes else {}
        # No file is complete yet.
        if self.channel_count > 1:
            return {"axes": "cyx" if self.file_ending in (".png", ".bmp") else "czyx"}
        return {}

    def _axes(self, path: Location, header: Header, has_channel_files: bool) -> str | None:
        shape = header.array.shape
        long_axes = long_axis_count(shape)
        has_channels = self.channel_count > 1
        if isinstance(header.array, Picture):
            return "cyx" if has_channels else None
        if (header.axes or "").endswith("c") and shape[-1] > 1 and (has_channels or shape[-1] in (3, 4)):
            return None
        if not has_channels:
            # nnU-Net takes a TIFF's pages for slices, whatever its tags call them.
            return "zyx" if format_name(path.name) == "TIFF" and long_axes == 3 else None
        if has_channel_files:
            return "cyx" if long_axes == 2 else "czyx"
        return "cyx" if len(shape) == 3 and shape[0] == self.channel_count else "czyx"


def may_list_cases(path: Location) -> bool:
    """Tell, without parsing it, whether a file may have a `dataset` key. Large annotations go by that name too."""
    if not path.is_file() or path.stat().st_size > _MOST_LISTING_BYTES:
        return False
    with unless_passing(OSError):
        content = path.read_bytes()
        return b'"dataset"' in content and b'"channel_names"' in content
    return False


def _read_object(path: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except RecursionError:
        raise SourceError(f"{path}: it is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise SourceError(f"{path}: it is not valid JSON ({error})") from None


def _is_in_usual_place(case: Case) -> bool:
    usual = [f"imagesTr/{case.id}_{channel:04}" for channel in range(len(case.images))]
    has_usual_mask = all(without_suffix(mask) == f"labelsTr/{case.id}" for mask in case.masks)
    return has_usual_mask and list(map(without_suffix, case.images)) == usual


def calibrate_ct(images: dict[str, Source]) -> None:
    """Mark the items whose channels are all called CT, and replace them in `images`."""
    for item, image in images.items():
        if {name.casefold() for name in image.channel_names or ()} == {"ct"}:
            images[item] = replace(image, traits=shared(replace(image.traits, calibrated=True)))


def apply_sidecars(
    images: dict[str, Source], settling: Settling, diagnostics: Diagnostics, *, is_stored_without: bool
) -> None:
    """Give each TIFF the spacing of the `<case>.json` beside it, and replace it in `images`.

    A dataset that `is_stored_without` any spacing only gets a note, since a spacing would change its items' keys.
    """
    for item, image in images.items():
        file = image.file
        if format_name(file.name) != "TIFF":
            continue
        case = _CHANNEL_NUMBER.sub("", without_suffix(file.relative))
        sidecar = file.base / f"{case}.json"
        try:
            with reaching(sidecar):
                if not sidecar.is_file():
                    continue
            if is_stored_without:
                diagnostics.warn("the dataset has no spacing, so its sidecar was not read; a new dataset does", [item])
                continue
            settling.require(sidecar)
            sizes = _sizes(sidecar, image.native.ndim)
        except SourceError as error:
            diagnostics.reject(InputError.of(item, error))
            continue
        own = image.native.spacing
        if own and own.unit and all(map(partial(math.isclose, rel_tol=_SPACING_TOLERANCE), own.sizes, sizes)):
            continue  # The TIFF says the same, and knows the unit.
        if len(sizes) == 3 and sizes[0] == sizes[1] < sizes[2]:
            diagnostics.warn(
                "its sidecar's spacing was read as z, y, x, as nnU-Net reads it; if it is x, y, z, pass `spacing`",
                about=[item],
            )
        native = replace(image.native, spacing=Spacing(tuple(sizes), None))
        images[item] = replace(image, native=native, traits=shared(replace(image.traits, usual_unit="mm")))


def _sizes(sidecar: Location, ndim: int) -> Sequence[float]:
    """Read a spacing, in the order of the array's axes. nnU-Net gives a 2D image a third size, which comes first."""
    sizes = _read_object(sidecar).get("spacing")
    is_list = isinstance(sizes, list) and len(sizes) in (ndim, 3)
    if not (sizes and is_list and all(isinstance(size, int | float) and 0 < size < math.inf for size in sizes)):
        raise SourceError(f"{sidecar}: its `spacing` must be a list of {ndim} positive numbers")
    return [float(size) for size in sizes[-ndim:]]
