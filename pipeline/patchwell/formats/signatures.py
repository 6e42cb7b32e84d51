"""Telling a format by the first bytes of a file."""

from dataclasses import dataclass

from patchwell.formats.arrays import compressed
from patchwell.fs.paths import Location


@dataclass(frozen=True)
class Signature:
    """Says whether a file has one of some marks. It serves as a format's `recognises`."""

    marks: tuple[bytes, ...]
    offset: int = 0
    # Whether the format's reader also takes files that were compressed as a whole.
    may_be_compressed: bool = False

    def __call__(self, path: Location) -> bool:
        compression = compressed.compression_of(path) if self.may_be_compressed else ""
        with compressed.open_stream(path, compression) as file:
            start = file.read(self.offset + max(map(len, self.marks)))
        return start.startswith(self.marks, self.offset)


MRC = Signature((b"MAP ", b"MAP\0"), offset=208, may_be_compressed=True)
TIFF = Signature((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))
PICTURE = Signature((b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a"))
NPY = Signature((b"\x93NUMPY",), may_be_compressed=True)
HDF5 = Signature((b"\x89HDF\r\n\x1a\n",))
_NIFTI_1 = Signature((b"n+1\0",), offset=344, may_be_compressed=True)
_NIFTI_2 = Signature((b"n+2\0",), offset=4, may_be_compressed=True)


def is_nifti(path: Location) -> bool:
    """Say whether a file is a whole NIfTI image, of either version."""
    return _NIFTI_1(path) or _NIFTI_2(path)
