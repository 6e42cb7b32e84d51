"""The files of light microscopes' own software. Their libraries come with the extra `microscopy`.

- `czi`: Zeiss.
- `nd2`: Nikon.
- `lif`: Leica.
"""

from patchwell.formats.image_format import ImageFormat
from patchwell.formats.microscopy import czi, lif, nd2
from patchwell.formats.signatures import Signature

READERS = (
    ImageFormat("CZI", (".czi",), czi.read_headers, recognises=Signature((b"ZISRAWFILE",))),
    ImageFormat("ND2", (".nd2",), nd2.read_headers, recognises=Signature((b"\xda\xce\xbe\x0a",))),
    ImageFormat("LIF", (".lif",), lif.read_headers),
)
