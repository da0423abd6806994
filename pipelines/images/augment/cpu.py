"""The colour chain as one Numba kernel. It works on planar float32 strips that stay in the L1 cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.jit import fast_kernel, inline, inner_kernel
from ..colours import (
    AMOUNTS,
    BRIGHTNESS,
    CONTRAST,
    HUE,
    LUMA,
    NEGLIGIBLE_SIGMAS,
    OPERATIONS,
    SATURATION,
    SIGMA,
    SLOTS,
    SOLARISE,
)
from ..simd import blend_runs, prefetch_run
from .orient import is_transposed, mirrorings, transpose

Floats = NDArray[np.float32]
f32 = np.float32  # a bare literal would widen the arithmetic to float64
RED, GREEN, BLUE = (f32(weight) for weight in LUMA)
STRIP_PIXELS = 448


@inline
def _clamp(value: Any) -> Any:
    return min(max(value, f32(0)), f32(1))


@inner_kernel
def _turn_hue(red: Floats, green: Floats, blue: Floats, turns: Any) -> None:
    for i in range(len(red)):
        r = red[i]
        g = green[i]
        b = blue[i]
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        unless_red = b - r + f32(2) * chroma if value == g else r - g + f32(4) * chroma
        rise = g - b if value == r else unless_red
        sixths = rise / max(chroma, f32(1e-12)) + f32(6) * turns
        sixths -= f32(6) * np.floor(sixths * f32(1 / 6))
        red[i] = value - chroma * _clamp(f32(2) - abs(sixths - f32(3)))
        green[i] = value - chroma * _clamp(abs(sixths - f32(2)) - f32(1))
        blue[i] = value - chroma * _clamp(abs(sixths - f32(4)) - f32(1))


@inner_kernel
def _saturate(red: Floats, green: Floats, blue: Floats, amount: Any) -> None:
    for i in range(len(red)):
        r = red[i]
        g = green[i]
        b = blue[i]
        grey = (f32(1) - amount) * (RED * r + GREEN * g + BLUE * b)
        red[i] = _clamp(amount * r + grey)
        green[i] = _clamp(amount * g + grey)
        blue[i] = _clamp(amount * b + grey)


@inner_kernel
def _apply_slots(planes: Floats, start: int, stop: int, row: Floats, first: int, last: int, mean: Any) -> None:
    for slot in range(first, last):
        operation = row[OPERATIONS + slot]
        amount = row[AMOUNTS + slot]
        if operation == HUE:
            _turn_hue(planes[0, start:stop], planes[1, start:stop], planes[2, start:stop], amount)
        elif operation == SATURATION:
            _saturate(planes[0, start:stop], planes[1, start:stop], planes[2, start:stop], amount)
        elif operation in (BRIGHTNESS, CONTRAST):
            lift = (f32(1) - amount) * mean if operation == CONTRAST else f32(0)
            for channel in range(len(planes)):
                strip = planes[channel, start:stop]
                for i in range(len(strip)):
                    strip[i] = _clamp(amount * strip[i] + lift)


@inner_kernel
def _luma_sum(planes: Floats, start: int, stop: int) -> float:
    """Of other bands than RGB, the sum of their mean."""
    total = 0.0
    for channel in range(len(planes)):
        strip = planes[channel, start:stop]
        part = f32(0)
        for i in range(len(strip)):
            part += strip[i]
        total += float(part) * (LUMA[channel] if len(planes) == 3 else 1 / len(planes))
    return total


@inline
def _pixel(packed: NDArray[Any], x: int, level_size: Any) -> Any:
    red = level_size * f32(packed[3 * x])
    green = level_size * f32(packed[3 * x + 1])
    blue = level_size * f32(packed[3 * x + 2])
    return red, green, blue


@inner_kernel
def _unpack(packed: NDArray[Any], level_size: Any, flip: bool, planes: Floats, start: int, width: int) -> None:
    """One row, from interleaved integers to planes."""
    channels = len(planes)
    last = np.uint64(width - 1)
    if channels != 3:
        for channel in range(channels):
            line = planes[channel, start:]
            for x in range(width):
                line[last - np.uint64(x) if flip else np.uint64(x)] = level_size * f32(packed[channels * x + channel])
        return
    # With the stride and the direction known when compiling, LLVM vectorises these.
    red = planes[0, start:]
    green = planes[1, start:]
    blue = planes[2, start:]
    if flip:
        for x in range(width):
            at = last - np.uint64(x)
            red[at], green[at], blue[at] = _pixel(packed, x, level_size)
    else:
        for x in range(width):
            red[x], green[x], blue[x] = _pixel(packed, x, level_size)


@inner_kernel
def _pack(planes: Floats, start: int, stop: int, fold: Any, gain: Floats, bias: Floats, packed: Floats) -> None:
    """Solarise, normalise and interleave. min(x, fold − x) solarises at fold 1 and keeps x at fold 3."""
    channels = len(planes)
    if channels == 3:
        red = planes[0, start:stop]
        green = planes[1, start:stop]
        blue = planes[2, start:stop]
        gains = (gain[0], gain[1], gain[2])
        biases = (bias[0], bias[1], bias[2])
        for i in range(len(red)):
            r = red[i]
            g = green[i]
            b = blue[i]
            packed[3 * i] = min(r, fold - r) * gains[0] + biases[0]
            packed[3 * i + 1] = min(g, fold - g) * gains[1] + biases[1]
            packed[3 * i + 2] = min(b, fold - b) * gains[2] + biases[2]
    else:
        for channel in range(channels):
            strip = planes[channel, start:stop]
            for i in range(len(strip)):
                packed[channels * i + channel] = min(strip[i], fold - strip[i]) * gain[channel] + bias[channel]


@inner_kernel
def _blur_and_pack(
    planes: Floats, sigma: Any, scratch: Any, fold: Any, gain: Floats, bias: Floats, out: Floats
) -> None:
    """Separable, with reflected borders. Each row is finished at once, so that writing overlaps the next one's sums."""
    shifts, starts, weights, tall, line = scratch
    channels, width = line.shape
    height = planes.shape[1] // width
    radius = min(len(shifts) // 2, int(NEGLIGIBLE_SIGMAS * sigma + 0.5))
    shifts = shifts[: 2 * radius + 1]
    starts = starts[: 2 * radius + 1]
    total = 0.0
    for tap in shifts:
        weights[tap] = np.exp(-0.5 * ((tap - radius) / sigma) ** 2)
        total += weights[tap]
    for tap in shifts:
        weights[tap] /= total
    for y in range(height):
        for tap in range(len(shifts)):
            starts[tap] = (height - 1 - abs(height - 1 - abs(y + tap - radius))) * width
        for channel in range(channels):
            prefetch_run(out, (y * channels + channel) * width, width)
            blend_runs(planes[channel], starts, weights, width, tall[channel], radius)
            for x in range(1, radius + 1):
                tall[channel, radius - x] = tall[channel, radius + x]
                tall[channel, radius + width - 1 + x] = tall[channel, radius + width - 1 - x]
        for channel in range(channels):
            blend_runs(tall[channel], shifts, weights, width, line[channel], 0)
        _pack(line, 0, width, fold, gain, bias, out[y * width * channels :])


@inner_kernel
def _colour_view(
    pixels: NDArray[Any],
    row: Floats,
    level_size: Any,
    planes: Floats,
    scratch: Any,
    gain: Floats,
    bias: Floats,
    out: Floats,
) -> None:
    area = planes.shape[1]
    channels, width = scratch[-1].shape
    strip = max(STRIP_PIXELS // width, 1) * width
    fold = f32(1) if row[SOLARISE] else f32(3)
    mirrors, upends = mirrorings(row)
    ahead = -4 * width if upends else 4 * width
    # Contrast needs the mean of what comes before it, which splits the chain into two sweeps.
    split = 0
    luma = 0.0
    while split < SLOTS and row[OPERATIONS + split] != CONTRAST:
        split += 1
    for sweep in range(2 if split < SLOTS else 1):
        for start in range(0, area, strip):
            stop = min(start + strip, area)
            if not row[SIGMA] and (sweep == 1 or split == SLOTS):
                prefetch_run(out, stop * channels, (stop - start) * channels)
            if sweep == 0:
                for left in range(start, stop, width):
                    source = area - width - left if upends else left
                    prefetch_run(pixels, (source + ahead) * channels, width * channels)
                    _unpack(pixels[source * channels :], level_size, mirrors, planes, left, width)
                _apply_slots(planes, start, stop, row, 0, split, f32(0))
            else:
                _apply_slots(planes, start, stop, row, split, SLOTS, f32(luma / area))
            if sweep == 0 and split < SLOTS:
                luma += _luma_sum(planes, start, stop)
            elif not row[SIGMA]:
                _pack(planes, start, stop, fold, gain, bias, out[start * channels :])
    if row[SIGMA]:
        _blur_and_pack(planes, row[SIGMA], scratch, fold, gain, bias, out)


@fast_kernel
def _aligned(rows: int, columns: int) -> Floats:
    """Starting on a cache line, since a load that spans two costs double."""
    memory = np.empty(rows * columns + 16, f32)
    first = (64 - np.int64(memory.ctypes.data) % 64) // 4
    return memory[first : first + rows * columns].reshape(rows, columns)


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
    taps = 2 * radius + 1
    planes = _aligned(channels, height * width)
    line = _aligned(channels, width)
    shifts = np.arange(taps)
    starts = np.arange(taps)
    weights = np.empty(taps, f32)
    tall = np.empty((channels, width + taps), f32)
    scratch = (shifts, starts, weights, tall, line)
    transposed = np.empty(height * width * channels, crops.dtype)
    for view in range(first, last):
        pixels = crops[view].reshape(-1)
        if is_transposed(rows[view]):
            transpose(pixels, width, channels, transposed)
            pixels = transposed
        _colour_view(pixels, rows[view], f32(1 / white), planes, scratch, gain, bias, out[view].reshape(-1))
