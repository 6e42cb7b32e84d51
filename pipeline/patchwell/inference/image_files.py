"""Writing an image file piece by piece, so that it appears whole or not at all."""

import gzip
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from patchwell.core.lazy import MissingExtraError
from patchwell.core.messages import counted, dimensions
from patchwell.core.space.geometry import Box, Geometry
from patchwell.core.space.placement import Placement
from patchwell.core.statistics import Moments, pooled
from patchwell.core.units import spacing_text
from patchwell.errors import OptionError
from patchwell.formats.registry import WRITTEN_SUFFIXES, writer_for
from patchwell.formats.writing import ExportHeader, ValueSummary, Writer
from patchwell.fs.failures import writing
from patchwell.fs.paths import Location, is_local

# The least and the greatest value.
ValueRange = tuple[float, float]
# Boxes of whole rows, each with its (c, z, y, x) values.
Bands = Iterable[tuple[Box, NDArray[Any]]]


@dataclass(frozen=True)
class NewFile:
    """A file that is yet to be written, and the writer that its name asks for."""

    path: Path
    writer: Writer

    @classmethod
    def checked(cls, path: Location, overwrite: bool = False, cure: str = "choose a new name") -> "NewFile":
        """Raise `OptionError` unless the file is local, of a format that can be written, and new or to be replaced."""
        writer = writer_for(path.name)
        if writer is None or not is_local(path):
            raise OptionError(f"{path}: expected a local file whose name ends in one of {', '.join(WRITTEN_SUFFIXES)}")
        if path.is_dir():
            raise OptionError(f"{path}: it is there already, as a folder; choose a new name")
        if path.exists() and not overwrite:
            raise OptionError(f"{path}: it is there already; {cure}")
        return cls(path, writer)

    def holds_whole_numbers(self, integer_range: ValueRange | None) -> bool:
        """Tell whether the format has an integer type for this range."""
        return _written_type(self.writer, integer_range).kind != "f"

    def write(self, bands: Bands, geometry: Geometry, placement: Placement, integer_range: ValueRange | None) -> str:
        """Write the file in a scratch folder beside it, move it into place, and say what it holds.

        Args:
            bands: The values. What making them raises is passed on as it is.
            geometry: Their shape, channels and spacing.
            placement: Where they lie.
            integer_range: Their range, if all are whole numbers.

        Raises:
            OptionError: The format can't hold them.
            DatasetError: The file can't be written.
        """
        if placement.to_world and geometry.spacing and not geometry.spacing.unit:
            # Many NIfTI files leave out that their unit is the millimetre.
            geometry = replace(geometry, spacing=replace(geometry.spacing, unit="mm"))
        header = ExportHeader(geometry, _written_type(self.writer, integer_range), placement)

        with ExitStack() as stack:
            with writing(self.path):
                scratch = stack.enter_context(TemporaryDirectory(prefix=".patchwell-", dir=self.path.parent))
                written = Path(scratch, "plain")
                data_start = self._begin(written, header)
            moments = None
            for box, values in bands:
                with writing(self.path), written.open("r+b") as file:
                    self._put(file, data_start, header, box, values)
                if self.writer.finish:
                    moments = _including(moments, values)
            with writing(self.path):
                if self.writer.finish:
                    self.writer.finish(written, _summary(moments))
                if self.path.suffix.lower() == ".gz":
                    written = _gzipped(written)
                written.replace(self.path)

        shape = f"{dimensions(geometry.shape)} {header.dtype}, {counted(geometry.channels, 'channel')}"
        return f"Wrote {self.path}: {self.writer.name}, {shape}, voxel size {spacing_text(geometry.spacing)}"

    def _begin(self, written: Path, header: ExportHeader) -> int:
        try:
            return self.writer.begin(written, header)
        except (OptionError, MissingExtraError) as error:
            raise OptionError(f"{self.path}: {error}") from None

    def _put(self, file: BinaryIO, data_start: int, header: ExportHeader, box: Box, values: NDArray[Any]) -> None:
        depth, height, width = header.geometry.extent
        for channel, plane_in_band in np.ndindex(values.shape[:2]):
            z = box.start[0] + plane_in_band
            plane = channel * depth + z if self.writer.channels_apart else z * len(values) + channel
            file.seek(data_start + (plane * height + box.start[1]) * width * header.dtype.itemsize)
            file.write(np.ascontiguousarray(values[channel, plane_in_band], header.dtype).data)


def _written_type(writer: Writer, integer_range: ValueRange | None) -> np.dtype[Any]:
    low, high = integer_range or (-math.inf, math.inf)
    for name in writer.integer_types:
        if np.iinfo(name).min <= low and high <= np.iinfo(name).max:
            return np.dtype(name)
    return np.dtype(np.float32)


def _including(moments: Moments | None, values: NDArray[Any]) -> Moments | None:
    """Add the finite ones of some (c, z, y, x) values to the moments so far."""
    rows = list(_plane_moments(values))
    if moments is not None:
        rows.insert(0, (moments.count, 0, moments.mean, moments.std, moments.min, moments.max))
    return pooled(Moments(*np.array(rows).T)) if rows else None


def _plane_moments(values: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    for channel, z in np.ndindex(values.shape[:2]):
        plane = values[channel, z]
        finite = plane[np.isfinite(plane)].astype(np.float64)
        if len(finite):
            yield len(finite), 0, finite.mean(), finite.std(), finite.min(), finite.max()


def _summary(moments: Moments | None) -> ValueSummary:
    if moments is None:
        return ValueSummary(min=0.0, max=0.0, mean=0.0, std=0.0)
    return ValueSummary(float(moments.min), float(moments.max), float(moments.mean), float(moments.std))


def _gzipped(plain: Path) -> Path:
    compressed = plain.with_name("compressed")
    with (
        plain.open("rb") as source,
        compressed.open("wb") as target,
        # Noise gains nothing from a higher level.
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=target) as stream,
    ):
        shutil.copyfileobj(source, stream)
    return compressed
