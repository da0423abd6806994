"""A JPEG's markers, read straight from its bytes: enough to tell the decoder that it may stop early."""

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...common.jit import brief_kernel

BASELINE_FRAME = 0xC0
START_OF_SCAN = 0xDA
FIRST_RESTART = 0xD0
END_OF_IMAGE = b"\xff\xd9"
ALL_COEFFICIENTS = b"\x00\x3f\x00"  # how a baseline scan's header ends: from the first to the last, with all bits


def segments(jpeg: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker of the header, and where its content starts and ends. In a regular file the last is START_OF_SCAN."""
    end = 2
    marker = None
    while marker != START_OF_SCAN and end + 4 <= len(jpeg) and jpeg[end] == 0xFF and jpeg[end + 1] != 0xFF:
        marker = jpeg[end + 1]
        start = end + 4
        end += 2 + (jpeg[end + 2] << 8 | jpeg[end + 3])
        yield marker, start, end


@brief_kernel
def _count_markers(scan: NDArray[np.uint8]) -> int:
    """Other than restarts. The coded bits have a zero after each 0xFF of their own."""
    count = 0
    for at in range(len(scan) - 1):
        following = scan[at + 1]
        count += (scan[at] == 0xFF) & (following != 0) & (following & 0xF8 != FIRST_RESTART)
    return count


def single_scan_frame(jpeg: bytes) -> int | None:
    """Where the frame header starts, if the file is baseline and its one scan runs unbroken to its end.

    Whatever else is wrong with the scan of such a file, decoders only warn of it.
    """
    found = {marker: (start, end) for marker, start, end in segments(jpeg)}
    if BASELINE_FRAME not in found or START_OF_SCAN not in found or not jpeg.endswith(END_OF_IMAGE):
        return None
    _, scan_start = found[START_OF_SCAN]
    # Other values draw a warning before the tables are checked, and libjpeg-turbo then takes an error for a warning.
    if not jpeg.endswith(ALL_COEFFICIENTS, 0, scan_start):
        return None
    frame, _ = found[BASELINE_FRAME]
    return frame if _count_markers(np.frombuffer(jpeg, np.uint8)[scan_start:]) == 1 else None


def with_height(jpeg: bytes, frame: int, height: int) -> bytes:
    """The decoder then stops at this row, and warns of the bytes that are left."""
    whole = memoryview(jpeg)
    return b"".join([whole[: frame + 1], struct.pack(">H", height), whole[frame + 3 :]])
