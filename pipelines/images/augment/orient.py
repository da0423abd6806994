"""Flips and quarter turns for the Numba kernel. Any mix of them is at most a transposition and two mirrorings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.jit import inline, inner_kernel
from ..colours import FLIP, TURNS, VERTICAL_FLIP
from ..simd import Memory, prefetch_run, vector_code
from ..vectors import Vector

BAND_ROWS = 32  # a column of this many rows stays in the L1 cache, whatever the width


@inline
def is_transposed(row: NDArray[np.float32]) -> bool:
    return int(row[TURNS]) % 2 == 1


@inline
def mirrorings(row: NDArray[np.float32]) -> tuple[bool, bool]:
    """From left to right, and from top to bottom: what is left to do after any transposition."""
    turns = int(row[TURNS])
    across = row[VERTICAL_FLIP if is_transposed(row) else FLIP] > 0
    down = row[FLIP if is_transposed(row) else VERTICAL_FLIP] > 0
    return across != (turns >= 2), down != (1 <= turns <= 2)


@vector_code
def _copy_four(source: Memory, start: Vector, target: Memory, position: Vector) -> None:
    target.store(position, source.load(start, 4))


@inner_kernel
def transpose(pixels: NDArray[Any], side: int, channels: int, out: NDArray[Any]) -> None:
    """Of a square of interleaved pixels. Both arrays are flat."""
    pitch = side * channels
    for top in range(0, side, BAND_ROWS):
        bottom = min(top + BAND_ROWS, side)
        # A pixel is moved with the next one's first value, which the next move overwrites. The last has no next.
        quick_until = bottom - 1 if channels == 3 else top
        for x in range(side):
            prefetch_run(pixels, bottom * pitch + x * BAND_ROWS * channels, BAND_ROWS * channels)
            column = x * channels
            line = x * pitch
            for y in range(top, quick_until):
                _copy_four(pixels, y * pitch + column, out, line + 3 * y)
            for y in range(quick_until, bottom):
                for channel in range(channels):
                    out[np.uint64(line + y * channels + channel)] = pixels[np.uint64(y * pitch + column + channel)]
