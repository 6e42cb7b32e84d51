"""Write a `bcryptprimitives.dll` for a Wine that has none, such as Debian 12's.

Every extension written in Rust, such as pydantic's, takes its random bytes from `ProcessPrng` there. This library has
no code. Its one export forwards to the older `RtlGenRandom`, which takes the same arguments.
"""

import struct
import sys
from pathlib import Path

# The file has one page of headers, and one that is its only section.
PAGE = 0x1000


def export_section():
    """The export directory, its three tables of one entry each, and the names."""
    addresses = PAGE + 40
    names = addresses + 4
    ordinals = names + 4
    texts = [b"bcryptprimitives.dll\0", b"ProcessPrng\0", b"advapi32.SystemFunction036\0"]
    library = ordinals + 2
    function = library + len(texts[0])
    # An address that lies within the section is that of a text, which names the function to forward to.
    forward = function + len(texts[1])
    directory = struct.pack("<12x7I", library, 1, 1, 1, addresses, names, ordinals)
    return directory + struct.pack("<IIH", forward, function, 0) + b"".join(texts)


def headers(export_bytes):
    dos = struct.pack("<2s58xI", b"MZ", 64)
    # x86-64, one section, the size of the next header, and the flags of a library.
    coff = struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022)
    # 64 bits, no entry point, the preferred address, two alignments, and Windows 6 as the least version.
    layout = struct.pack("<H22xQIIH6xH6x", 0x20B, 0x180000000, PAGE, PAGE, 6, 6)
    # The sizes of the image and its headers, a console program that may be moved, and 16 directories.
    sizes = struct.pack("<II4xHH36xI", 2 * PAGE, PAGE, 3, 0x140, 16)
    directories = struct.pack("<II120x", PAGE, export_bytes)
    section = struct.pack("<8s4I12xI", b".edata", PAGE, PAGE, PAGE, PAGE, 0x40000040)
    return dos + coff + layout + sizes + directories + section


if __name__ == "__main__":
    exports = export_section()
    Path(sys.argv[1]).write_bytes(headers(len(exports)).ljust(PAGE, b"\0") + exports.ljust(PAGE, b"\0"))
