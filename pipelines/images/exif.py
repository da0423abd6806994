"""A JPEG's orientation, read straight from its bytes. Pillow's parser holds the GIL several times as long."""

import struct

from .jpeg_markers import START_OF_SCAN, segments

APP1 = 0xE1
EXIF_START = b"Exif\0\0"
BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
ORIENTATION_TAG = 0x0112
SHORT = 3
ENTRY_BYTES = 12
# The bytes in one value of each of TIFF's field types.
TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8}


def jpeg_orientation(jpeg: bytes) -> int | None:
    """The EXIF orientation, which is 1 if there is none. None if the file is irregular, and needs a full parser."""
    exif = None
    mentions_orientation = False
    marker = None
    try:
        for marker, start, end in segments(jpeg):
            if marker != APP1:
                continue
            if not jpeg.startswith(EXIF_START, start):
                mentions_orientation |= jpeg.find(b"tiff:Orientation", start, end) >= 0
            elif exif is None:
                exif = memoryview(jpeg)[start + len(EXIF_START) : end]
            else:
                return None
        if marker != START_OF_SCAN:
            return None
        if exif is None:
            return 1
        # XMP may hold the orientation that the EXIF block lacks.
        return _orientation_entry(exif, default=None if mentions_orientation else 1)
    except (IndexError, KeyError, struct.error):
        return None


def _orientation_entry(exif: memoryview, default: int | None) -> int | None:
    """The block is a small TIFF file, and the tag is in its first directory."""
    order = BYTE_ORDERS[bytes(exif[:4])]
    (directory,) = struct.unpack_from(order + "I", exif, 4)
    (entries,) = struct.unpack_from(order + "H", exif, directory)
    for at in range(directory + 2, directory + 2 + entries * ENTRY_BYTES, ENTRY_BYTES):
        tag, kind, count, offset = struct.unpack_from(order + "HHII", exif, at)
        if tag == ORIENTATION_TAG:
            return struct.unpack_from(order + "H", exif, at + 8)[0] if kind == SHORT and count == 1 else None
        size = TYPE_BYTES[kind] * count
        if size > 4 and offset + size > len(exif):
            return None
    return default
