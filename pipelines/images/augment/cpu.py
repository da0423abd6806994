"""The colour chain as one Numba kernel. It works on planar float32 strips that stay in the L1 cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.jit import fast_kernel, inner_kernel
from ..colours import AMOUNTS, BRIGHTNESS, CONTRAST, HUE, LUMA, OPERATIONS, SATURATION, SIGMA, SLOTS, SOLARISE
from ..simd import CACHE_LINE, fence
from .blur import BLURRED_ROWS, Scratch, blur_rows, prepare_blur
from .orient import is_transposed, transpose
from .planes import pack, unpack
from .shades import LANES, channel_sum, saturate, scale, solarise, turn_hue

Floats = NDArray[np.float32]
f32 = np.float32  # a bare literal would widen the arithmetic to float64
STRIP_PIXELS = 896


@inner_kernel
def _apply_slots(strip: Floats, row: Floats, first: int, last: int, mean: float) -> None:
    pitch = strip.shape[2]
    for slot in range(first, last):
        operation = row[OPERATIONS + slot]
        amount = row[AMOUNTS + slot]
        if operation == HUE:
            thirds = round(3 * amount)
            turn_hue(strip, strip.size, pitch, thirds % 3, f32(6 * amount - 2 * thirds))
        elif operation == SATURATION:
            saturate(strip, strip.size, pitch, amount)
        elif operation in (BRIGHTNESS, CONTRAST):
            lift = (1 - amount) * mean if operation == CONTRAST else 0
            scale(strip, strip.size, amount, f32(lift))


@inner_kernel
def _luma_sum(strip: Floats) -> float:
    """Of other bands than RGB, the sum of their mean."""
    _, channels, pitch = strip.shape
    total = 0.0
    for channel in range(channels):
        weight = LUMA[channel] if channels == 3 else 1 / channels
        total += weight * channel_sum(strip, strip.size, pitch, channels, channel)
    return total


@inner_kernel
def _finish(strip: Floats, row: Floats, gain: Floats, bias: Floats, out: Floats) -> None:
    if row[SOLARISE]:
        solarise(strip, strip.size)
    pack(strip, gain, bias, out)


@inner_kernel
def _colour_view(
    pixels: NDArray[Any], row: Floats, level: np.float32, scratch: Scratch, gain: Floats, bias: Floats, out: Floats
) -> None:
    height, width, _ = pixels.shape
    planes = scratch.padded[len(scratch.weights) - 1 :][:height]
    strip_rows = max(STRIP_PIXELS // width, 1)
    # Contrast needs the mean of what comes before it, which splits the chain into two sweeps.
    split = 0
    luma = 0.0
    while split < SLOTS and row[OPERATIONS + split] != CONTRAST:
        split += 1
    for sweep in range(2 if split < SLOTS else 1):
        first = split if sweep else 0
        last = SLOTS if sweep else split
        for top in range(0, height, strip_rows):
            strip = planes[top : top + strip_rows]
            if sweep == 0:
                unpack(pixels, level, row, top, strip)
            _apply_slots(strip, row, first, last, luma / (height * width))
            if last < SLOTS:
                luma += _luma_sum(strip)
            elif not row[SIGMA]:
                _finish(strip, row, gain, bias, out[top : top + strip_rows])
    if row[SIGMA]:
        radius = prepare_blur(scratch, height, row[SIGMA])
        for top in range(0, height, BLURRED_ROWS):  # each pair is finished at once, so that writing overlaps the sums
            blur_rows(scratch, top, width, radius)
            _finish(scratch.blurred, row, gain, bias, out[top : top + BLURRED_ROWS])


@fast_kernel
def _aligned(shape: tuple[int, int, int]) -> Floats:
    """Starting on a cache line, since a load that spans two costs double."""
    size = shape[0] * shape[1] * shape[2]
    memory = np.zeros(size + CACHE_LINE // 4, f32)
    first = (CACHE_LINE - np.int64(memory.ctypes.data) % CACHE_LINE) // 4
    return memory[first : first + size].reshape(shape)


@fast_kernel
def colour_views(
    crops: NDArray[Any],
    rows: Floats,
    white: int,
    radius: int,
    gain: Floats,
    bias: Floats,
    out: Floats,
    first: int,
    last: int,
) -> None:
    """Colour crops[first:last] into `out`. Both are (views, height, width, channels)."""
    _, height, width, channels = crops.shape
    pitch = -(-width // LANES) * LANES
    margin = (radius // LANES + 1) * LANES
    scratch = Scratch(
        padded=_aligned((height + 2 * radius + BLURRED_ROWS, channels, pitch)),
        weights=np.empty(radius + 1, f32),
        tall=_aligned((BLURRED_ROWS, channels, pitch + 2 * margin)),
        blurred=_aligned((BLURRED_ROWS, channels, pitch)),
    )
    transposed = np.empty((height, width, channels), crops.dtype)
    for view in range(first, last):
        pixels = crops[view]
        if is_transposed(rows[view]):
            transpose(pixels.reshape(-1), width, channels, transposed.reshape(-1))
            pixels = transposed
        _colour_view(pixels, rows[view], f32(1 / white), scratch, gain, bias, out[view])
    fence(out)
