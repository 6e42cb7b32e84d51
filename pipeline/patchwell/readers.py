"""What a plugin needs to add a file format. Patchwell's own readers are made of the same parts.

A package names an `ImageFormat` in the entry point group `patchwell.readers`. The format's `read_headers` returns a
`Header` for each array in a file, and each header has a `BlockArray` that reads any `Region` of the voxels.
docs/how-to/reader-plugin.md has a complete example.
"""

from patchwell.formats.arrays.regions import Region
from patchwell.formats.header import BlockArray, Header, UnreadableError
from patchwell.formats.image_format import ImageFormat

__all__ = ["BlockArray", "Header", "ImageFormat", "Region", "UnreadableError"]
